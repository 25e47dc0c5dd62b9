"""Suppression of objects that only co-occur with the common foreground object.

A functional map sends every region somewhere. A rider's motorbike is more similar to the people in the other
images than to their backgrounds, so the maps keep it. It has no good match in most of those images, which is
what this filter tests.
"""

from collections.abc import Sequence

import numpy as np

from cosegment.core.lazy import Lazy
from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.features.regions import REGION_KERNEL_SCALE, RegionGraph
from cosegment.tasks.features.thresholding import apply_soft_threshold
from cosegment.tasks.numerics.arrays import EPSILON, sample_indices, to_float32
from cosegment.tasks.numerics.ridge import compute_cosine_kernel

MAX_REFERENCE_IMAGES = 24  # Images that every image is compared with.
MAX_REGIONS_PER_IMAGE = 64  # Foreground regions sampled from each reference image.
MIN_CANDIDATE_SCORE = 0.2  # A region with a lower foreground score is already background.
MIN_SIMILARITY = 0.01  # Lower bound on a cosine similarity, so that its powers and ratios are positive.
SOFT_MAXIMUM_EXPONENT = 8  # Exponent of the weighted mean that selects an image's best-matched part.
# Similarity relative to the best-matched part. A region is fully suppressed below it and unchanged above it.
RELATIVE_SIMILARITY_RANGE = (0.65, 0.85)


@stored_type("Witnesses")
class CooccurrenceFilter:
    """Filter that suppresses foreground regions that match the reference images poorly.

    Attributes
    ----------
    features : ndarray of shape (n_samples, n_channels)
        Foreground features sampled from the reference images.
    image_indices : ndarray of shape (n_samples,)
        Source image of each row of `features`, ascending.
    strength : float
        Largest fraction of a region's score that is removed, from 0 to 1.
    """

    features: np.ndarray = stored_as("features")
    image_indices: np.ndarray = stored_as("photos")
    strength: float = stored_as("share")

    def apply(self, regions: RegionGraph, scores: np.ndarray, image_index: int = -1) -> np.ndarray:
        """Lower the scores of regions that match the references much worse than the image's best part.

        Parameters
        ----------
        regions : RegionGraph
            Regions of the image.
        scores : ndarray of shape (n_regions,)
            Foreground scores.
        image_index : int, default=-1
            Index of the image in the training set, so that it is not compared with itself.

        Returns
        -------
        ndarray of shape (n_regions,)
            Filtered scores.
        """
        if not (scores > 0.5).any():
            return scores
        is_candidate = scores > MIN_CANDIDATE_SCORE
        features = to_float32(regions.features[is_candidate])
        mass = (regions.area * apply_soft_threshold(scores))[is_candidate]

        reference_indices, row_offsets = np.unique(self.image_indices, return_index=True)
        max_cosines = np.maximum.reduceat(features @ self.features.T, row_offsets, axis=1)
        similarity = max_cosines[:, reference_indices != image_index].mean(axis=1)

        # Average over similar regions, so that a boundary or an unusual part is kept with its object.
        kernel = compute_cosine_kernel(features, features, REGION_KERNEL_SCALE) * (mass + EPSILON)
        similarity = kernel @ similarity.clip(MIN_SIMILARITY) / kernel.sum(axis=1)

        max_similarity = np.average(similarity, weights=mass * similarity**SOFT_MAXIMUM_EXPONENT)
        suppression = np.interp(similarity / max_similarity, RELATIVE_SIMILARITY_RANGE, (1, 0))
        filtered_scores = scores.copy()
        filtered_scores[is_candidate] *= 1 - self.strength * suppression
        return filtered_scores


def fit_cooccurrence_filter(
    scores: Sequence[np.ndarray], regions: Sequence[Lazy[RegionGraph]], strength: float
) -> CooccurrenceFilter | None:
    """Sample reference features from the foreground of a set of images.

    Parameters
    ----------
    scores : sequence of ndarray of shape (n_regions,)
        Foreground scores of each image.
    regions : sequence of Lazy[RegionGraph]
        Regions of each image.
    strength : float
        Largest fraction of a region's score that the filter removes, from 0 to 1.

    Returns
    -------
    CooccurrenceFilter or None
        None if `strength` is 0, or if fewer than two images have foreground.
    """
    positive_indices = np.flatnonzero([(image_scores > 0.5).any() for image_scores in scores])
    if not strength or len(positive_indices) < 2:
        return None
    reference_indices = positive_indices[sample_indices(len(positive_indices), MAX_REFERENCE_IMAGES)]
    samples = []
    for index in reference_indices:
        features = regions[index].load().features[scores[index] > 0.5]
        samples.append(features[sample_indices(len(features), MAX_REGIONS_PER_IMAGE)])
    image_indices = reference_indices.repeat([len(sample) for sample in samples])
    return CooccurrenceFilter(np.concatenate(samples, dtype=np.float32), image_indices, strength)
