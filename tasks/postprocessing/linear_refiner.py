"""Self-training of one linear model on the foreground scores of a whole set.

The functional maps restrict an image's scores to a few smooth basis functions and to its nearest neighbors.
The linear model is fitted to the regions of many images, so its scores are sharper and it corrects errors
that occur in only a few images.
"""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from cosegment.core.lazy import Lazy
from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.features.thresholding import (
    apply_soft_threshold,
    normalize_by_otsu,
    shift_to_boundary_threshold,
)
from cosegment.tasks.numerics.arrays import sample_indices
from cosegment.tasks.numerics.ridge import LinearModel, fit_ridge

MAX_TRAINING_IMAGES = 128  # This many images suffice for the fit, whatever the size of the set.
UNSUPERVISED_RIDGE = 1.0  # Negligible for a large set. It keeps the fit to a small set well posed.
BOUNDARY_THRESHOLD = 0.55  # Above 0.5, because foreground features extend beyond the object's boundary.
UNCERTAIN_SCORE_RANGE = (0.15, 0.7)  # Thin parts and the halo around an object both score in this range.
SUPERVISED_RIDGE = 0.1  # Low, to keep the low-variance directions that separate thin parts from background.
ADDED_REGION_WEIGHT = 80  # Maximum total weight of the regions that annotations add, per training image.
HALF_WEIGHT_REGION_COUNT = 20  # Number of added regions at which they get half of that total.


@stored_type("Sharpening")
class LinearRefiner:
    """Linear model that refines per-region foreground scores.

    Attributes
    ----------
    linear_model : LinearModel
        Maps features to about 1 on the foreground and about 0 on the background.
    weight : float
        Weight of the linear model's scores against those of the functional maps, from 0 to 1.
    """

    linear_model: LinearModel = stored_as("fit")
    weight: float = stored_as("share")

    def predict_scores(self, regions: RegionGraph) -> np.ndarray:
        """Return the foreground scores of the linear model alone, of shape (n_regions,)."""
        scores = normalize_by_otsu(self.linear_model.predict(regions.features), regions.area)
        return shift_to_boundary_threshold(scores, regions.adjacency, BOUNDARY_THRESHOLD)

    def refine_scores(self, regions: RegionGraph, scores: np.ndarray) -> np.ndarray:
        """Interpolate by `weight` from `scores`, of shape (n_regions,), to the linear model's scores."""
        return scores + np.float32(self.weight) * (self.predict_scores(regions) - scores)


def fit_linear_refiner(
    scores: Sequence[np.ndarray], regions: Sequence[Lazy[RegionGraph]], weight: float
) -> LinearRefiner:
    """Fit a refiner to the foreground scores of a sample of the images.

    Parameters
    ----------
    scores : sequence of ndarray of shape (n_regions,)
        Foreground scores of each image.
    regions : sequence of Lazy[RegionGraph]
        Regions of each image.
    weight : float
        Value of `LinearRefiner.weight`.

    Returns
    -------
    LinearRefiner
    """
    training_indices = sample_indices(len(scores), MAX_TRAINING_IMAGES)

    def fit_to_targets(targets: Iterable[np.ndarray]) -> LinearRefiner:
        batches = (
            (regions[index].load().features, apply_soft_threshold(target), 1)
            for index, target in zip(training_indices, targets, strict=True)
        )
        return LinearRefiner(fit_ridge(batches, UNSUPERVISED_RIDGE), weight)

    initial_refiner = fit_to_targets(scores[index] for index in training_indices)
    # A second fit to the refined scores removes what the first learned from the noise of single images.
    return fit_to_targets(
        initial_refiner.refine_scores(regions[index].load(), scores[index]) for index in training_indices
    )


def fit_supervised_refiner(
    scores: Sequence[np.ndarray],
    regions: Sequence[Lazy[RegionGraph]],
    weight: float,
    annotated_indices: Collection[int],
    unsupervised_scores: Sequence[np.ndarray],
) -> LinearRefiner:
    """Fit a refiner to a set in which some images are annotated.

    A thin part that the method misses, such as legs, is missed in every image, and those images would
    outweigh any annotation. So uncertain regions of unannotated images get zero weight, and the regions
    that annotations add weigh about as much as the foreground of all other images.

    Parameters
    ----------
    scores : sequence of ndarray of shape (n_regions,)
        Foreground scores of each image, with the annotations applied.
    regions : sequence of Lazy[RegionGraph]
        Regions of each image.
    weight : float
        Value of `LinearRefiner.weight`.
    annotated_indices : collection of int
        Indices of the annotated images.
    unsupervised_scores : sequence of ndarray of shape (n_regions,)
        Foreground scores of each image without annotations.

    Returns
    -------
    LinearRefiner
    """
    training_indices = sorted({*sample_indices(len(scores), MAX_TRAINING_IMAGES), *annotated_indices})
    squared_increases = {
        index: (scores[index] - apply_soft_threshold(unsupervised_scores[index])).clip(0) ** 2
        for index in annotated_indices
    }
    added_region_count = sum(increase.sum() for increase in squared_increases.values())
    added_weight = (
        ADDED_REGION_WEIGHT * len(training_indices) / (added_region_count + HALF_WEIGHT_REGION_COUNT)
    )

    def build_batch(index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        features = regions[index].load().features
        image_scores = scores[index]
        if index in annotated_indices:
            return features, image_scores, 1 + added_weight * squared_increases[index]
        low, high = UNCERTAIN_SCORE_RANGE
        is_confident = (image_scores < low) | (image_scores > high)
        return features, apply_soft_threshold(image_scores), is_confident

    return LinearRefiner(fit_ridge(map(build_batch, training_indices), SUPERVISED_RIDGE), weight)
