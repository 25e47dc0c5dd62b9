"""Scenarios for ablations.py, scored by IoU on regions. Skipping the pixel stage keeps them fast."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from harness import VOID_VALUE, Benchmark, ImageClass, compute_mean, sample_evenly
from review import compute_corrective_stroke

from cosegment.core.settings import JointSettings
from cosegment.pipeline.interactive.finished_run import FinishedRun
from cosegment.pipeline.runtime import run_registry
from cosegment.review.scribble_layer import BRUSH_SEED_VALUES, Stroke
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.features.thresholding import apply_soft_threshold
from cosegment.tasks.instances import mask_editing
from cosegment.tasks.metrics.binary import compute_iou
from cosegment.tasks.model import presence
from cosegment.tasks.model.fit import ImageSet, fit_model
from cosegment.tasks.numerics.arrays import resize_image
from cosegment.tasks.postprocessing.predictions import RegionPredictions
from cosegment.tasks.random_walker.problem import BACKGROUND, FOREGROUND
from cosegment.tasks.supervision.annotations import AnnotatedImage
from cosegment.tasks.supervision.scribble_propagation import propagate_scribbles

CORRECTED_IMAGE_COUNT = 5

# A class as it is, with outliers from other classes, or with the data set's scribbles.
type InputType = Literal["plain", "outliers", "scribbles"]


@dataclass(frozen=True)
class LoadedValue[T]:
    """A lazy value that is already in memory."""

    value: T

    def load(self) -> T:
        return self.value


@dataclass
class Case:
    """A class with its functional maps.

    The cached properties are first computed without patches, so every ablation gets the same inputs.
    """

    images: ImageSet
    ground_truths: list[np.ndarray]  # At the resolution of the region labels; all False for an outlier.
    inlier_indices: list[int]  # Sorted by image name.
    dataset_scribbles: dict[int, np.ndarray] = field(default_factory=dict)
    prediction_cache: dict[tuple, RegionPredictions] = field(default_factory=dict)

    @classmethod
    def from_class(
        cls, benchmark: Benchmark, image_class: ImageClass, outliers: Mapping[str, Path], **options: Any
    ) -> Self:
        """Segment `image_class`, with some images replaced by `outliers`, and load the run's records."""
        benchmark.segment(
            image_class.images | outliers, settings={"pixel_stage": "none", "least_zoom": 0}, **options
        )
        run = FinishedRun(*run_registry.load_finished_job(benchmark.options["store"]))
        handles = {entry.name: run.get_image_handle(index) for index, entry in enumerate(run.job.entries)}
        images = run.get_image_handle(0).plan.map_network.load_image_set()
        graphs = [regions.load() for regions in images.regions]
        ground_truths = [np.zeros(graph.labels.shape, bool) for graph in graphs]
        inliers = {name: handles[name].image_index for name in image_class.images if name not in outliers}
        for name, index in inliers.items():
            resized = resize_image(image_class.read_ground_truth(name), ground_truths[index].shape)
            ground_truths[index] = resized > VOID_VALUE
        regions = [
            LoadedValue(replace(graph, features=graph.features.astype(np.float32))) for graph in graphs
        ]
        scribbles = {
            handle.image_index: handle.image.annotation.seeds.load()
            for handle in handles.values()
            if handle.image.annotation.seeds
        }
        return cls(replace(images, regions=regions), ground_truths, list(inliers.values()), scribbles)

    def get_regions(self, index: int) -> RegionGraph:
        return self.images.regions[index].load()

    @cached_property
    def outlier_indices(self) -> list[int]:
        return sorted(set(range(len(self.ground_truths))) - set(self.inlier_indices))

    def predict_regions(self, annotations: Sequence[AnnotatedImage] = ()) -> RegionPredictions:
        """Fit a model with `annotations`, and return its predictions."""
        unsupervised = self.unsupervised if annotations else None
        _, predictions = fit_model(self.images, JointSettings(), False, annotations, unsupervised)
        return predictions

    @cached_property
    def unsupervised(self) -> RegionPredictions:
        return self.predict_regions()

    def compute_region_iou(self, index: int, scores: np.ndarray) -> float:
        """Return the IoU of one image's thresholded region `scores`."""
        return compute_iou((scores > 0.5)[self.get_regions(index).labels], self.ground_truths[index])

    def evaluate_fit(self, annotations: Sequence[AnnotatedImage] = ()) -> float:
        """Return the mean IoU of the unannotated images."""
        predictions = self.predict_regions(annotations)
        annotated = {annotation.image_index for annotation in annotations}
        return compute_mean(
            self.compute_region_iou(index, get_region_mask(predictions, index))
            for index in range(len(self.ground_truths))
            if index not in annotated
        )

    def annotate_masks(self, count: int, empty_count: int = 0) -> list[AnnotatedImage]:
        """Annotate `count` evenly spaced inliers with their masks, and `empty_count` outliers as empty."""
        indices = sample_evenly(self.inlier_indices, count) + self.outlier_indices[:empty_count]
        return [
            AnnotatedImage(index, convert_mask_to_seeds(self.ground_truths[index]), "mask")
            for index in indices
        ]

    def get_unsupervised_mask(self, index: int) -> np.ndarray:
        return get_region_mask(self.unsupervised, index)[self.get_regions(index).labels]

    @cached_property
    def corrective_seeds(self) -> dict[int, np.ndarray]:
        """One stroke in the largest error region of each inlier."""
        return {
            index: rasterize_corrective_stroke(self.get_unsupervised_mask(index), self.ground_truths[index])
            for index in self.inlier_indices
        }

    @cached_property
    def simulated_scribbles(self) -> dict[int, np.ndarray]:
        """One foreground and one background stroke for each inlier with a nonempty mask."""
        scribbles = {}
        for index in self.inlier_indices:
            mask = self.ground_truths[index]
            if mask.any():
                foreground = rasterize_corrective_stroke(np.zeros_like(mask), mask)
                background = rasterize_corrective_stroke(np.ones_like(mask), mask)
                scribbles[index] = foreground + background
        return scribbles

    def propagate_seeds(self, index: int, seeds: np.ndarray) -> np.ndarray:
        """Return one image's region scores after propagating `seeds` within it."""
        scores = self.unsupervised.foreground_scores[index]
        return propagate_scribbles(
            self.get_regions(index), scores, seeds, self.unsupervised.is_present[index]
        )

    def correct_mask(self, index: int) -> np.ndarray:
        """Return the mask after its corrective stroke, computed as for a file in scribbles/."""
        labels = self.get_regions(index).labels
        mask = self.get_unsupervised_mask(index)
        seeds = self.corrective_seeds[index]
        old_scores = self.propagate_seeds(index, np.zeros_like(seeds))
        new_scores = self.propagate_seeds(index, seeds)
        new_mask = mask_editing.apply_seeds((new_scores > 0.5)[labels], seeds)
        score_change = apply_soft_threshold(new_scores) - apply_soft_threshold(old_scores)
        update_mask = mask_editing.compute_update_mask(mask, new_mask, score_change[labels], seeds)
        return mask_editing.merge_masks(mask, update_mask, new_mask)

    @cached_property
    def corrections(self) -> list[AnnotatedImage]:
        """The least confident inliers, each corrected with one stroke. At least one remains unannotated."""
        indices = sorted(self.inlier_indices, key=self.unsupervised.confidence.__getitem__)[:-1]
        return [
            AnnotatedImage(index, convert_mask_to_seeds(self.correct_mask(index)), "mended")
            for index in indices[:CORRECTED_IMAGE_COUNT]
        ]

    def fit_presence_classifier(
        self,
        predictions: RegionPredictions,
        indices: Sequence[int],
        annotations: Sequence[AnnotatedImage] = (),
    ) -> tuple[presence.PresenceClassifier, np.ndarray]:
        """Return the classifier that is fitted to the images at `indices`, and their presence scores."""
        foreground_descriptors = [
            presence.compute_foreground_descriptor(
                self.get_regions(index), predictions.foreground_scores[index]
            )
            for index in indices
        ]
        return presence.fit_presence_classifier(
            [self.images.regions[index] for index in indices],
            np.array(foreground_descriptors),
            np.array([self.images.spaces[index].descriptor for index in indices]),
            [indices.index(annotation.image_index) for annotation in annotations],
            any(annotation.annotation_type == "mask" for annotation in annotations),
        )

    def evaluate_presence(
        self, annotations: Sequence[AnnotatedImage] = (), indices: Sequence[int] = ()
    ) -> float:
        """Return the mean IoU after classifying presence among `indices` (default: all images).

        The predictions are cached, because presence ablations do not change the foreground scores.
        """
        key = tuple((annotation.image_index, annotation.annotation_type) for annotation in annotations)
        if key not in self.prediction_cache:
            self.prediction_cache[key] = self.predict_regions(annotations)
        predictions = self.prediction_cache[key]
        indices = indices or range(len(self.ground_truths))
        _, presence_scores = self.fit_presence_classifier(predictions, indices, annotations)
        is_present = dict(zip(indices, presence_scores > 0, strict=True))
        unannotated = is_present.keys() - {annotation.image_index for annotation in annotations}
        return compute_mean(
            self.compute_region_iou(index, predictions.foreground_scores[index] * is_present[index])
            for index in unannotated
        )


def get_region_mask(predictions: RegionPredictions, index: int) -> np.ndarray:
    return (predictions.foreground_scores[index] > 0.5) & predictions.is_present[index]


def convert_mask_to_seeds(mask: np.ndarray) -> LoadedValue[np.ndarray]:
    return LoadedValue(np.where(mask, np.uint8(FOREGROUND), np.uint8(BACKGROUND)))


def rasterize_corrective_stroke(mask: np.ndarray, ground_truth: np.ndarray) -> np.ndarray:
    """Return the seeds of one stroke in the largest error region of `mask`, or zeros if it has no errors."""
    if np.array_equal(mask, ground_truth):
        return np.zeros(mask.shape, np.uint8)
    request = compute_corrective_stroke(mask, ground_truth)
    stroke = Stroke(np.array(request["points"]), request["width"], BRUSH_SEED_VALUES[request["brush"]])
    return stroke.rasterize(mask.shape) * np.uint8(stroke.seed_value)


def evaluate_inverted_mask(case: Case) -> float:
    """Annotate one image's background as foreground, and return the IoU of the other backgrounds."""
    (annotated,) = sample_evenly(case.inlier_indices, 1)
    seeds = convert_mask_to_seeds(~case.ground_truths[annotated])
    predictions = case.predict_regions([AnnotatedImage(annotated, seeds, "mask")])
    ious = []
    for index in case.inlier_indices:
        if index != annotated:
            region_mask = get_region_mask(predictions, index) ^ predictions.is_inverted
            ious.append(compute_iou(region_mask[case.get_regions(index).labels], ~case.ground_truths[index]))
    return compute_mean(ious)


def evaluate_corrections(case: Case, indices: Iterable[int]) -> float:
    """Return the mean IoU of the images at `indices` after one stroke each, or NaN if there are none."""
    ious = [compute_iou(case.correct_mask(index), case.ground_truths[index]) for index in indices]
    return compute_mean(ious) if ious else np.nan


def evaluate_rejected_corrections(case: Case) -> float:
    """Evaluate corrections on the inliers that were classified as absent."""
    return evaluate_corrections(
        case, (index for index in case.inlier_indices if not case.unsupervised.is_present[index])
    )


def evaluate_scribbles(case: Case, scribbles: Mapping[int, np.ndarray]) -> float:
    return compute_mean(
        case.compute_region_iou(index, case.propagate_seeds(index, seeds))
        for index, seeds in scribbles.items()
    )


def evaluate_outlier_majority(case: Case) -> float:
    """Evaluate presence with one mask, in a set with twice as many outliers as unannotated inliers."""
    (annotation,) = case.annotate_masks(1)
    inlier_count = max(1, len(case.outlier_indices) // 2)
    inliers = [index for index in case.inlier_indices if index != annotation.image_index][:inlier_count]
    return case.evaluate_presence([annotation], [annotation.image_index, *inliers, *case.outlier_indices])


def evaluate_duplicates(case: Case) -> float:
    """Evaluate presence in a set of which half are copies of one image."""
    copies = sample_evenly(case.inlier_indices, 1) * len(case.inlier_indices)
    return case.evaluate_presence((), case.inlier_indices + copies)


def evaluate_inference(case: Case, reference_count: int | None = None) -> float:
    """Fit the presence classifier to every second inlier, and evaluate it on all other images."""
    classifier, _ = case.fit_presence_classifier(
        case.unsupervised, case.inlier_indices[::2][:reference_count]
    )
    ious = []
    for index in case.inlier_indices[1::2] + case.outlier_indices:
        is_present = classifier.score_image(case.get_regions(index)) > 0
        ious.append(case.compute_region_iou(index, case.unsupervised.foreground_scores[index] * is_present))
    return compute_mean(ious)


class Scenario(NamedTuple):
    input_type: InputType
    evaluate: Callable[[Case], float]


SCENARIOS = {
    "unsupervised": Scenario("plain", Case.evaluate_fit),
    "1 mask": Scenario("plain", lambda case: case.evaluate_fit(case.annotate_masks(1))),
    "5 masks": Scenario("plain", lambda case: case.evaluate_fit(case.annotate_masks(5))),
    "inverted mask": Scenario("plain", evaluate_inverted_mask),
    "empty masks": Scenario(
        "outliers", lambda case: case.evaluate_fit(case.annotate_masks(1, empty_count=2))
    ),
    "1 stroke": Scenario("plain", lambda case: case.evaluate_fit(case.corrections[:1])),
    "5 strokes": Scenario("plain", lambda case: case.evaluate_fit(case.corrections)),
    "edited image": Scenario("plain", lambda case: evaluate_corrections(case, case.inlier_indices)),
    "edited rejected image": Scenario("outliers", evaluate_rejected_corrections),
    "two strokes": Scenario("plain", lambda case: evaluate_scribbles(case, case.simulated_scribbles)),
    "scribbles": Scenario("scribbles", lambda case: evaluate_scribbles(case, case.dataset_scribbles)),
    "no outliers": Scenario("plain", Case.evaluate_presence),
    "no outliers, 5 masks": Scenario("plain", lambda case: case.evaluate_presence(case.annotate_masks(5))),
    "no outliers, 1 stroke": Scenario("plain", lambda case: case.evaluate_presence(case.corrections[:1])),
    "outliers": Scenario("outliers", Case.evaluate_presence),
    "mostly outliers": Scenario("outliers", evaluate_outlier_majority),
    "duplicates": Scenario("plain", evaluate_duplicates),
    "new images": Scenario("outliers", evaluate_inference),
    "new images, 3 references": Scenario("outliers", lambda case: evaluate_inference(case, 3)),
}
