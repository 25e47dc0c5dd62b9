"""Interactive refinement of one image of a finished run. Only that image's random walk is repeated."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from cosegment.core.run_length import RunLengthArray
from cosegment.pipeline.graph.builder import (
    add_sam2_embedding_task,
    build_group_graph,
    resolve_backbone_weights,
)
from cosegment.pipeline.graph.grouping import ImageGroup, build_image_groups
from cosegment.pipeline.graph.plan import GroupPlan
from cosegment.pipeline.graph.streaming import StreamingPlan
from cosegment.pipeline.job import Job, JobResult
from cosegment.pipeline.records import ImageInput, MaskRecord, OriginalImage, WorkingImage, load_display_image
from cosegment.pipeline.runtime.worker import limit_native_threads
from cosegment.pipeline.stage import Graph
from cosegment.pipeline.stages.box_prompts import segment_boxes
from cosegment.pipeline.stages.random_walker import PriorInputs, solve_priors
from cosegment.storage.store.store import Store
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.features.thresholding import apply_soft_threshold
from cosegment.tasks.instances import mask_editing
from cosegment.tasks.instances.extraction import Instances
from cosegment.tasks.instances.watershed import DEFAULT_MERGE_WEIGHTS, split_mask
from cosegment.tasks.networks.sam2_decoder import Prompt
from cosegment.tasks.numerics.arrays import resize_nearest
from cosegment.tasks.random_walker.problem import FOREGROUND
from cosegment.tasks.refinement.pixel_segmentation import segment_pixels
from cosegment.tasks.refinement.sam2_prior import select_box_at_point
from cosegment.tasks.refinement.upsampling import upsample_mask
from cosegment.tasks.supervision.annotations import (
    AnnotationType,
    CorrectedLabels,
    InstanceAnnotation,
    is_mask_type,
)
from cosegment.tasks.supervision.scribble_propagation import propagate_scribbles

STREAMED_IMAGE_CACHE_SIZE = 16  # Streamed images whose records stay in memory, at 1 to 2 MB each.
# Full-resolution images that stay in memory. Decoding a large one costs more than the rest of an edit.
ORIGINAL_IMAGE_CACHE_SIZE = 2


@dataclass(frozen=True)
class ImageHandle:
    """The index of an image in its group and in that group's plan."""

    group: ImageGroup
    plan: GroupPlan
    image_index: int

    @property
    def image(self) -> ImageInput:
        """The image and its annotation."""
        return self.group.images[self.image_index]

    @property
    def prior_inputs(self) -> PriorInputs | None:
        """Prior inputs that are independent of this image's annotation. None without functional maps."""
        group_inputs = (
            self.plan.unsupervised_prior_inputs if self.image.annotation.seeds else self.plan.prior_inputs
        )
        return group_inputs[self.image_index] if group_inputs else None

    def get_foreground_scores(self) -> np.ndarray:
        """Return the scores (n_regions,) of `prior_inputs`, inverted if the annotations require it."""
        assert self.prior_inputs
        scores = self.prior_inputs.foreground_scores
        is_inverted = self.plan.prior_inputs[self.image_index].predictions.is_inverted
        return 1 - scores if is_inverted else scores

    def load_mask_record(self) -> MaskRecord:
        """Load the mask that the run computed."""
        return self.plan.masks[self.image_index].load()


class FinishedRun:
    """A run whose records are in the store. Methods identify an image by its index in `job.entries`.

    Parameters
    ----------
    job : Job
        Input of the run.
    job_result : JobResult
        Result of the run.
    """

    def __init__(self, job: Job, job_result: JobResult) -> None:
        self.job = job
        self.job_result = job_result
        self.store = Store(job.store_url).start_session()
        self._groups = {group.name: group for group in build_image_groups(job, job_result.images, self.store)}
        self._image_indices = {
            entry_index: image_index
            for group in self._groups.values()
            for image_index, entry_indices in enumerate(group.entry_indices)
            for entry_index in entry_indices
        }
        self._get_plan = lru_cache(None)(self._build_plan)
        self._get_streamed_handle = lru_cache(STREAMED_IMAGE_CACHE_SIZE)(self._recompute_streamed_image)
        self.load_original_pixels = lru_cache(ORIGINAL_IMAGE_CACHE_SIZE)(self._decode_original_pixels)

    def load_display_image(self, entry_index: int) -> WorkingImage:
        """Load the working image for display. For a streamed image, this is its JPEG preview."""
        return load_display_image(self.store, self.job_result.images[entry_index].display_key)

    def get_image_handle(self, entry_index: int) -> ImageHandle:
        """Return an image's handle. For a streamed image, this recomputes its intermediate records."""
        if entry_index not in self._image_indices:
            return self._get_streamed_handle(entry_index)
        group = self.job.entries[entry_index].group
        return ImageHandle(self._groups[group], self._get_plan(group), self._image_indices[entry_index])

    def load_input_seeds(self, entry_index: int) -> np.ndarray | None:
        """Load the seeds (H, W) of the input annotation, before any correction."""
        seeds = self.job.entries[entry_index].input_annotation.seeds
        return self.store.load(seeds.key) if seeds else None

    def is_outdated(self) -> bool:
        """Return whether the run has the task keys of another release, so that records are missing."""
        for entry_index in self._image_indices:
            handle = self.get_image_handle(entry_index)
            if handle.plan.masks[handle.image_index].key != self.job_result.images[entry_index].mask:
                return True
        return False

    def compute_mask(
        self, entry_index: int, seeds: np.ndarray | None, annotation_type: AnnotationType | None
    ) -> np.ndarray:
        """Compute the mask (H, W) that `seeds` (H, W) give one image, with all other images held fixed."""
        if seeds is not None and annotation_type != "scribbles":
            return seeds == FOREGROUND
        handle = self.get_image_handle(entry_index)
        run_seeds = self.job.entries[entry_index].annotation.seeds
        if run_seeds and seeds is not None and np.array_equal(seeds, self.store.load(run_seeds.key)):
            return handle.load_mask_record().pixels
        mask = self._compute_unseeded_mask(entry_index)
        if seeds is None:
            return mask
        return mask_editing.apply_seeds(self._apply_scribbles(entry_index, mask, seeds), seeds)

    def predict_stroke(
        self, entry_index: int, mask: np.ndarray, seeds: np.ndarray, footprint: np.ndarray, seed_value: int
    ) -> np.ndarray:
        """Predict the mask after one more stroke. It differs from `mask` only around that stroke.

        Parameters
        ----------
        entry_index : int
            Index of the image.
        mask : ndarray of shape (H, W), bool
            Current mask, with the effects of all earlier edits.
        seeds : ndarray of shape (H, W), uint8
            Seeds of the earlier strokes.
        footprint : ndarray of shape (H, W), bool
            Pixels under the new stroke.
        seed_value : int
            `FOREGROUND` or `BACKGROUND`.

        Returns
        -------
        ndarray of shape (H, W), bool
            The predicted mask. Pixels that have input scribbles keep their value.
        """
        handle = self.get_image_handle(entry_index)
        shape = self.load_display_image(entry_index).pixels.shape
        input_seeds = self.load_input_seeds(entry_index)
        if input_seeds is not None and input_seeds.all():
            input_seeds = None
        if input_seeds is not None:
            seeds = np.where(seeds > 0, seeds, input_seeds)
        new_seeds = mask_editing.downsample_scribbles(footprint.view(np.uint8), shape) * np.uint8(seed_value)
        all_seeds = np.where(new_seeds > 0, new_seeds, mask_editing.downsample_scribbles(seeds, shape))
        scores = None
        min_prior: np.ndarray | float = 0.0
        with limit_native_threads():
            if handle.prior_inputs:
                regions = handle.prior_inputs.regions.load()
                model_scores = handle.get_foreground_scores()
                initial_scores = mask_editing.raise_scores_to_mask(regions.labels, model_scores, mask)
                # Without a detection, only regions that resemble a foreground stroke keep their scores.
                is_present = seed_value != FOREGROUND or self._is_object_present(entry_index)
                scores = propagate_scribbles(regions, initial_scores, new_seeds, is_present)
                if seed_value != FOREGROUND:
                    score_change = _compute_score_change(handle.prior_inputs, initial_scores, scores, shape)
                    min_prior = mask_editing.compute_min_prior(mask, score_change)
            predicted_mask, potentials = self._segment_scores(entry_index, scores, all_seeds, min_prior)
        update_mask = mask_editing.compute_update_mask(mask, potentials > 0.5, np.zeros(shape[:2]), new_seeds)
        predicted_mask = mask_editing.merge_masks(mask, update_mask, predicted_mask)
        return predicted_mask if input_seeds is None else np.where(input_seeds > 0, mask, predicted_mask)

    def split_mask(self, entry_index: int, mask: np.ndarray) -> np.ndarray:
        """Split `mask` (H, W) into instances as the run would, at no more than working resolution."""
        handle = self.get_image_handle(entry_index)
        prior_inputs = handle.plan.instance_extractors[handle.image_index].prior_inputs
        weights = prior_inputs.fit_result.load().merge_weights if prior_inputs else DEFAULT_MERGE_WEIGHTS
        return split_mask(resize_nearest(mask, self.load_display_image(entry_index).pixels.shape), weights)

    def load_regions(self, entry_index: int) -> RegionGraph | None:
        """Load an image's superpixels, or return None if the preset computes none."""
        prior_inputs = self.get_image_handle(entry_index).prior_inputs
        return prior_inputs.regions.load() if prior_inputs else None

    def predict_box(self, entry_index: int, x: int, y: int) -> tuple[int, int, int, int] | None:
        """Return SAM 2's box (left, top, right, bottom) for the object at a pixel, or None if it finds none.

        The result is also None if the run does not use SAM 2.
        """
        graph = Graph(self.store)
        sam2_input = add_sam2_embedding_task(
            graph, self.get_image_handle(entry_index).image.original, self.job
        )
        if not sam2_input:
            return None
        height, width = self.load_display_image(entry_index).original_size
        with limit_native_threads():
            graph.compute()
            (proposals,) = sam2_input.predict_masks([Prompt(foreground_points=[(x / width, y / height)])])
        box = select_box_at_point(proposals, x, y, (height, width))
        return (box.left, box.top, box.right, box.bottom) if box else None

    def segment_box(self, entry_index: int, box: tuple[int, int, int, int]) -> np.ndarray:
        """Return the mask (H, W) that a box annotation (left, top, right, bottom) would give."""
        size = self.load_display_image(entry_index).original_size
        boxes = np.array([[1, 1, *box]])  # Instance ID, class ID and corners.
        annotation = InstanceAnnotation(np.zeros(size, np.uint8), np.zeros(size, np.uint16), boxes)
        graph = Graph(self.store)
        original = self.get_image_handle(entry_index).image.original
        box_masks = graph.add_task(
            segment_boxes,
            original,
            self.store.save_by_content(annotation),
            resolve_backbone_weights(self.job),
            self.job.settings.encoder,
            self.job.settings.random_walker,
            add_sam2_embedding_task(graph, original, self.job),
        )
        with limit_native_threads():
            graph.compute()
        return box_masks.load().class_map > 0

    def compute_instances(
        self,
        entry_index: int,
        mask: np.ndarray,
        annotation_type: AnnotationType | None,
        labels: CorrectedLabels | None,
    ) -> Instances:
        """Divide `mask` (H, W) into instances, subject to a correction's `labels`."""
        if labels and labels.instance_map is not None and np.array_equal(labels.instance_map > 0, mask):
            return _convert_labels_to_instances(labels.class_map, labels.instance_map)
        handle = self.get_image_handle(entry_index)
        entry = self.job.entries[entry_index]
        if (
            annotation_type == entry.annotation.type
            and labels is None
            and entry.annotation.corrected_labels is None
        ):
            record = handle.load_mask_record()
            if record.instances and np.array_equal(mask, record.pixels):
                return record.instances
        confidence = 1 if is_mask_type(annotation_type) else self.get_confidence(entry_index)
        extractor = handle.plan.instance_extractors[handle.image_index]
        return extractor.extract_instances(mask, labels, confidence)

    def get_confidence(self, entry_index: int) -> float:
        """Return the run's confidence in an image, ignoring that image's annotation."""
        handle = self.get_image_handle(entry_index)
        prior_inputs = handle.prior_inputs
        if handle.image.annotation.seeds and prior_inputs:
            return float(prior_inputs.predictions.confidence[prior_inputs.image_index])
        return self.job_result.images[entry_index].confidence

    def _build_plan(self, group: str) -> GroupPlan:
        """Rebuild a group's task graph to obtain the keys of its records."""
        return build_group_graph(Graph(self.store), self._groups[group], self.job)

    def _decode_original_pixels(self, entry_index: int) -> np.ndarray:
        """Decode an image to uint8 pixels with shape (H, W, 3)."""
        return OriginalImage.from_entry(self.job.entries[entry_index], self.store).load_pixels()

    def _recompute_streamed_image(self, entry_index: int) -> ImageHandle:
        """Recompute the records that streaming did not store, as a group of one image."""
        entry = self.job.entries[entry_index]
        original = OriginalImage.from_entry(entry, self.store)
        reference_plan = self._get_plan(entry.group) if entry.group in self._groups else None
        streaming_plan = StreamingPlan.from_job(self.job, entry.group, reference_plan, self.store)
        with limit_native_threads():
            plan = streaming_plan.run_inference(original)
        image = ImageInput(plan.instance_extractors[0].working_image, original)
        group = ImageGroup(entry.group, (image,), ([entry_index],))
        stored_mask = self.store.get_ref(str(self.job_result.images[entry_index].mask))
        return ImageHandle(group, replace(plan, masks=(stored_mask,)), 0)

    def _is_object_present(self, entry_index: int) -> bool:
        """Return whether the run detects the object in an image, ignoring that image's annotation."""
        handle = self.get_image_handle(entry_index)
        if handle.image.annotation.seeds is None:
            return self.job_result.images[entry_index].found
        prior_inputs = handle.prior_inputs
        return bool(prior_inputs and prior_inputs.predictions.is_present[prior_inputs.image_index])

    def _compute_unseeded_mask(self, entry_index: int) -> np.ndarray:
        """Compute an image's mask (H, W) without its seeds. Bounding boxes still apply."""
        handle = self.get_image_handle(entry_index)
        if handle.image.annotation.seeds is None:
            return handle.load_mask_record().pixels
        box_masks = handle.plan.instance_extractors[handle.image_index].instance_annotation
        if handle.image.annotation.has_boxes and box_masks:
            return box_masks.load().class_map > 0
        if not self._is_object_present(entry_index):
            return np.zeros(self.load_display_image(entry_index).original_size, bool)
        with limit_native_threads():
            mask, _ = self._segment_scores(entry_index, handle.get_foreground_scores(), None)
        return mask

    def _apply_scribbles(self, entry_index: int, mask: np.ndarray, scribbles: np.ndarray) -> np.ndarray:
        """Update the run's `mask` (H, W) where the `scribbles` (H, W) of a file without a mask affect it."""
        handle = self.get_image_handle(entry_index)
        shape = self.load_display_image(entry_index).pixels.shape
        seeds = mask_editing.downsample_scribbles(scribbles, shape)
        scores = None
        score_change = np.zeros(shape[:2])
        with limit_native_threads():
            if handle.prior_inputs:
                regions = handle.prior_inputs.regions.load()
                initial_scores = handle.get_foreground_scores()
                is_present = self._is_object_present(entry_index)
                scores = propagate_scribbles(regions, initial_scores, seeds, is_present)
                score_change = _compute_score_change(
                    handle.prior_inputs, initial_scores * is_present, scores, shape
                )
            predicted_mask, potentials = self._segment_scores(entry_index, scores, seeds)
        update_mask = mask_editing.compute_update_mask(mask, potentials > 0.5, score_change, seeds)
        return mask_editing.merge_masks(mask, update_mask, predicted_mask)

    def _segment_scores(
        self,
        entry_index: int,
        region_scores: np.ndarray | None,
        seeds: np.ndarray | None,
        min_prior: np.ndarray | float = 0.0,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask (H, W) and the potentials (h, w) of an uncoupled walk from `region_scores`."""
        handle = self.get_image_handle(entry_index)
        settings = self.job.settings.random_walker
        pixels = handle.image.working_image.load().pixels
        original_pixels = self.load_original_pixels(entry_index)
        prior = None
        if region_scores is not None and handle.prior_inputs:
            if settings.pixel_stage == "none":
                potentials = handle.prior_inputs.rasterize_scores(region_scores, pixels.shape).clip(
                    min_prior, 1
                )
                return upsample_mask(potentials, original_pixels), potentials
            prior = handle.prior_inputs.compute_prior(pixels, region_scores).clip(min_prior)
        solve = partial(solve_priors, settings=settings, seeds=seeds)
        return segment_pixels(original_pixels, pixels, prior, solve)


def _compute_score_change(
    prior_inputs: PriorInputs, initial_scores: np.ndarray, scores: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the change of the thresholded region scores, as an image with the size of `shape`."""
    region_change = apply_soft_threshold(scores) - apply_soft_threshold(initial_scores)
    return prior_inputs.rasterize_scores(region_change, shape)


def _convert_labels_to_instances(class_map: np.ndarray, instance_map: np.ndarray) -> Instances:
    """Return the instances that a user has specified completely, with confidence 1."""
    runs = RunLengthArray.from_array(instance_map)  # One assignment per run is faster than per pixel.
    class_ids = np.zeros(int(runs.values.max()) + 1, np.uint8)
    class_ids[runs.values] = class_map.ravel()[np.cumsum(runs.lengths) - 1]
    class_ids[0] = 0
    return Instances(instance_map, class_ids, np.ones(len(class_ids), np.float32))
