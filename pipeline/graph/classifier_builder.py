"""The tasks that fit, cross-validate and apply the pixel classifier."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from cosegment.core.settings import Settings
from cosegment.pipeline.annotation import NO_ANNOTATION
from cosegment.pipeline.records import ImageInput, MaskRecord
from cosegment.pipeline.stage import Graph
from cosegment.pipeline.stages import instances, pixel_inference, pixel_training
from cosegment.pipeline.stages.model import FitResult
from cosegment.pipeline.stages.pixel_tiles import MapResult, TileSource
from cosegment.pipeline.stages.pixel_training import HeldOutImage, PixelFit
from cosegment.pipeline.stages.random_walker import PriorInputs
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.numerics.arrays import sample_indices

MAX_TRAINING_IMAGES = 64  # Bounds the cost of fitting; the classifier is too small to gain from more.
MAX_FOLD_COUNT = 5
THRESHOLD_IMAGE_COUNT = 8  # Images that are tested for many small objects, in a run without annotations.
PIXELS_PER_TILE_TASK = 2**22  # Of the original; about 30 tiles at full resolution.
MIN_TILE_TASK_COUNT = 6  # An image of fewer tasks, such as a 24-megapixel photo, takes only one.


@dataclass(frozen=True)
class ClassifierGraphBuilder:
    """Adds the pixel classifier's tasks for one group, whose images are `sources`."""

    graph: Graph
    sources: Sequence[TileSource]
    class_ids: tuple[int, ...]
    settings: Settings

    def add_fit_tasks(
        self,
        prior_inputs: Sequence[PriorInputs],
        add_fold_fit: Callable[[Collection[int]], Ref[FitResult]],
        add_map_result: Callable[[ImageInput, PriorInputs], MapResult],
    ) -> Ref[PixelFit] | None:
        """Add the tasks that fit the pixel stage, or return None if nothing can supervise it.

        Parameters
        ----------
        prior_inputs : sequence of PriorInputs
            For each image, with the maps' fit to all annotations.
        add_fold_fit : callable
            Adds the maps' fit without the annotations of the given images.
        add_map_result : callable
            Adds the segmentation of an image by the maps alone.
        """
        annotations = [source.image.annotation for source in self.sources]
        annotated = [index for index, annotation in enumerate(annotations) if annotation.type]
        # A mask that was derived from boxes is itself a prediction.
        training = [index for index in annotated if annotations[index].type != "boxes"]
        if len(training) < 2:
            return self._add_threshold_tasks(training, prior_inputs) if training == annotated else None
        training = [training[index] for index in sample_indices(len(training), MAX_TRAINING_IMAGES)]
        with_masks = [index for index in training if annotations[index].is_mask]
        validation = with_masks if len(with_masks) >= 2 else training

        def add_map_mask(image: ImageInput, result: MapResult) -> Ref[MaskRecord]:
            return self.graph.add_task(instances.finalize_mask, image, result.walk, result.extractor)

        masks = {}
        for index in training:
            image = self.sources[index].image
            masks[index] = add_map_mask(image, add_map_result(image, prior_inputs[index]))
        scale = self.graph.add_task(
            pixel_training.select_scale,
            tuple(masks[index] for index in validation),
            self.settings.working_side,
        )
        samples = {
            index: self.graph.add_task(
                pixel_training.sample_training_image,
                self.sources[index],
                mask,
                scale,
                self.class_ids,
                len(masks),
            )
            for index, mask in masks.items()
        }

        held_out_images = []
        for fold_index in range(min(MAX_FOLD_COUNT, len(validation))):
            fold = validation[fold_index::MAX_FOLD_COUNT]
            fold_fit = add_fold_fit(fold)
            fold_samples = tuple(samples[index] for index in training if index not in fold)
            classifier = self.graph.add_task(
                pixel_training.train_classifier, fold_samples, scale, len(self.class_ids)
            )
            for index in fold:
                image = replace(self.sources[index].image, annotation=NO_ANNOTATION)
                result = add_map_result(image, replace(prior_inputs[index], fit_result=fold_fit))
                logits = self.graph.add_task(
                    pixel_training.classify_held_out_image, classifier, samples[index], scale
                )
                held_out_images.append(
                    HeldOutImage(samples[index], logits, result, add_map_mask(image, result))
                )
        return self.graph.add_task(
            pixel_training.calibrate_classifier,
            tuple(held_out_images),
            tuple(samples.values()),
            scale,
            self.class_ids,
            self.settings.random_walker,
        )

    def add_mask_tasks(
        self, image_index: int, map_result: MapResult, pixel_fit: Ref[PixelFit], pixel_count: int
    ) -> Ref[MaskRecord]:
        """Add an image's final mask, and tasks for batches of its tiles if `pixel_count` is large."""
        inputs = pixel_inference.ClassifierInputs(
            self.sources[image_index],
            map_result,
            pixel_fit,
            self.class_ids,
            self.settings.random_walker,
            self.settings.all_present,
        )
        batch_count = pixel_count // PIXELS_PER_TILE_TASK
        results = []
        if batch_count >= MIN_TILE_TASK_COUNT:
            batches = self.graph.add_task(pixel_inference.split_image, inputs, batch_count)
            for batch_index in range(batch_count):
                results.append(
                    self.graph.add_task(pixel_inference.walk_tile_batch, inputs, batches, batch_index)
                )
        return self.graph.add_task(pixel_inference.finalize_classified_mask, inputs, tuple(results))

    def _add_threshold_tasks(
        self, annotated: Sequence[int], prior_inputs: Sequence[PriorInputs]
    ) -> Ref[PixelFit] | None:
        """Add the fit to thresholded images, which a single annotated image can only veto."""
        if len(self.class_ids) > 1:
            return None
        indices = sample_indices(len(self.sources), THRESHOLD_IMAGE_COUNT)
        sample = tuple(self.sources[index] for index in indices)
        annotated_image = self.sources[annotated[0]].image if annotated else None
        fit = self.graph.add_task(
            pixel_training.fit_to_threshold, sample, annotated_image, self.settings.working_side
        )
        if annotated:
            return fit
        return self.graph.add_task(
            pixel_training.check_salience, fit, tuple(prior_inputs[index] for index in indices)
        )
