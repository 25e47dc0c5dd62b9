"""Suppression of salient objects that are dissimilar to the annotated foreground.

Without annotations, a set of riders yields both people and horses. A few annotated images are not enough to
segment the people in the others, but they are enough to rank the objects within each image.
"""

from collections.abc import Iterable

import numpy as np

from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.features.thresholding import apply_soft_threshold
from cosegment.tasks.numerics.arrays import EPSILON, to_float32
from cosegment.tasks.numerics.ridge import LinearModel, compute_cosine_kernel, fit_ridge

RANKER_RIDGE = 10.0  # Strong, because the ranker must generalize from a few images.
SMOOTHING_KERNEL_SCALE = 0.18  # Cosine distance over which scores are averaged, so parts follow their object.
SCORE_OFFSET = 0.15  # Added to every ranking score, after division by the number of annotated images.
SOFT_MAXIMUM_EXPONENT = 6  # High enough to select the best object even beside a much larger one.
MIN_RELATIVE_SCORE = 0.65  # Fraction of the best object's score. A higher value removes parts such as legs.


def fit_region_ranker(annotated_images: Iterable[tuple[RegionGraph, np.ndarray]]) -> LinearModel:
    """Fit a linear model that ranks regions by similarity to the annotated foreground.

    Parameters
    ----------
    annotated_images : iterable of (RegionGraph, ndarray of shape (n_regions,))
        Regions of each annotated image, and their foreground fractions.

    Returns
    -------
    LinearModel
    """
    batches = ((regions.features, fractions, 1) for regions, fractions in annotated_images)
    return fit_ridge(batches, RANKER_RIDGE)


def suppress_distractors(
    regions: RegionGraph, scores: np.ndarray, ranker: LinearModel, annotated_image_count: int
) -> np.ndarray:
    """Zero the scores of foreground regions that rank well below the image's best object.

    Parameters
    ----------
    regions : RegionGraph
        Regions of the image.
    scores : ndarray of shape (n_regions,)
        Foreground scores.
    ranker : LinearModel
        Result of `fit_region_ranker`.
    annotated_image_count : int
        Number of annotated images. Suppression is more conservative when there are few.

    Returns
    -------
    ndarray of shape (n_regions,)
        Copy of `scores` without the distractors.
    """
    soft_mask = apply_soft_threshold(scores)
    foreground_indices = np.flatnonzero(soft_mask)
    features = to_float32(regions.features[foreground_indices])
    mass = (regions.area * soft_mask)[foreground_indices]

    kernel = compute_cosine_kernel(features, features, SMOOTHING_KERNEL_SCALE) * mass
    ranking_scores = kernel @ ranker.predict(features) / kernel.sum(axis=1)
    ranking_scores = (ranking_scores + SCORE_OFFSET / annotated_image_count).clip(0)

    # The weighted Lehmer mean is a soft maximum.
    normalizer = mass @ ranking_scores**SOFT_MAXIMUM_EXPONENT + EPSILON
    max_score = mass @ ranking_scores ** (SOFT_MAXIMUM_EXPONENT + 1) / normalizer

    filtered_scores = scores.copy()
    filtered_scores[foreground_indices[ranking_scores < MIN_RELATIVE_SCORE * max_score]] = 0
    return filtered_scores
