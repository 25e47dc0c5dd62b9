"""Propagation of scribbles to similar regions of the same image.

Kernel ridge regression corrects the foreground scores near the scribbles. A scribble on a misclassified
object also changes all regions that are more similar to it than to the opposite label, so that it adds or
removes a whole object that it only touches.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from scipy.special import expit

from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.features.thresholding import normalize_by_otsu, shift_to_boundary_threshold
from cosegment.tasks.numerics.arrays import EPSILON, compute_centroids, normalize_l2, to_float32
from cosegment.tasks.numerics.ridge import compute_cosine_kernel, solve_ridge
from cosegment.tasks.supervision.kernel_regression import COLOR_KERNEL_SCALES, FEATURE_KERNEL_SCALE
from cosegment.tasks.supervision.seeds import compute_seed_coverage

MAX_SCRIBBLES_PER_LABEL = 8  # Only the longest scribbles change whole objects. The others act locally.
COLOR_WEIGHT = 0.45  # Weight in the kernel. Color is informative, since lighting is constant in one image.
SPATIAL_SCALE_FACTOR = 2.0  # Kernel width per length of the longest scribble, which spans the error.
FULL_WEIGHT_COVERAGE = 0.3  # Fraction of a region. Less coverage can be accidental, and is weighted down.
RESIDUAL_RIDGE = 0.35  # Noise variance of a scribbled region's target.
MIN_COVERAGE = 0.03  # Fraction of a region that a scribble must cover for the region to be a seed.
# Scribble lengths, as fractions of the image size, at which the local correction and the removal of an object
# have half their effect. Most short scribbles only trim a halo.
CORRECTION_HALF_EFFECT_LENGTH = 0.15
REMOVAL_HALF_EFFECT_LENGTH = 0.4
MAX_SCORE_INCREASE = 0.65  # Largest score change of the object under a foreground scribble.
MAX_SCORE_DECREASE = 1.5  # Largest score change of the object under a background scribble.
FOREGROUND_COSINE_MARGIN = 0.42  # Required over the adjacent background, which also resembles the object.
COSINE_TEMPERATURE = 0.07  # Cosine difference over which a region changes from one label to the other.
MIN_CORE_SCORE = 0.3  # Regions that keep a higher score define the appearance of the foreground.
MIN_RESCALED_SCORE = 0.1  # Scores are clipped to this before they are normalized again.
BOUNDARY_THRESHOLD = 0.45  # Below 0.5, because a removal also erodes the remaining foreground.
# Weights of feature similarity and geodesic distance when scribbles have both labels. These terms suit
# scribbles that follow the shape of the object, and are less accurate for two straight lines.
SIMILARITY_WEIGHT = 0.8
GEODESIC_WEIGHT = 0.5
SAME_OBJECT_COSINE_RANGE = (0.5, 0.6)  # Cosine to a scribble, from a different object to the same object.


@dataclass(frozen=True)
class _Scribble:
    """Connected component of seeds with the same label."""

    coverage: np.ndarray  # Covered fraction of each region, of shape (n_regions,).
    length: float  # Diagonal of the bounding box, as a fraction of the image size.

    def compute_mean(self, values: np.ndarray) -> np.ndarray:
        """Return the mean under the scribble of `values`, of shape (n_regions, ...)."""
        return self.coverage @ values / self.coverage.sum()

    def compute_length_weight(self, half_effect_length: float) -> float:
        """Return a weight that rises with the length from 0 to 1, and is 0.5 at `half_effect_length`."""
        return 1 / (1 + (half_effect_length / self.length) ** 2)


def propagate_scribbles(
    regions: RegionGraph, scores: np.ndarray, seeds: np.ndarray, is_present: bool = True
) -> np.ndarray:
    """Correct the foreground scores of the regions that resemble the scribbled regions.

    Parameters
    ----------
    regions : RegionGraph
        Regions of the image.
    scores : ndarray of shape (n_regions,)
        Foreground scores before the correction.
    seeds : ndarray of shape (H, W), dtype uint8
        Scribbles: 0 for unknown, 1 for foreground and 2 for background.
    is_present : bool, default=True
        Whether the object was detected in the image. If False, `scores` probably selects another object, and
        is kept only on regions that resemble the foreground scribbles.

    Returns
    -------
    ndarray of shape (n_regions,), dtype float32
        Corrected scores.
    """
    features = to_float32(regions.features)
    foreground_image, background_image = compute_seed_coverage(seeds, regions.labels.shape)
    foreground_coverage = _compute_region_coverage(regions.labels, foreground_image)
    background_coverage = _compute_region_coverage(regions.labels, background_image)
    if not is_present:
        similarity = _compute_similarity_to_mean(features, foreground_coverage)
        scores = scores * np.interp(similarity, SAME_OBJECT_COSINE_RANGE, (0, 1))

    coverage = foreground_coverage + background_coverage
    seed_indices = np.flatnonzero(coverage)
    if not len(seed_indices):
        return scores.astype(np.float32)
    foreground_scribbles = _find_longest_scribbles(regions.labels, foreground_image)
    background_scribbles = _find_longest_scribbles(regions.labels, background_image)
    longest = max(foreground_scribbles + background_scribbles, key=lambda scribble: scribble.length)

    scores = _add_label_affinity(regions, features, scores, foreground_coverage, background_coverage)
    initial_scores = scores.clip(0, 1)

    # Local correction: regress the residuals of the scribbled regions.
    positions = compute_centroids(regions.labels) / (SPATIAL_SCALE_FACTOR * longest.length)
    spatial_kernel = _compute_gaussian_kernel(positions, seed_indices)
    kernel = _compute_appearance_kernel(regions, features, seed_indices) * spatial_kernel
    length_weight = longest.compute_length_weight(CORRECTION_HALF_EFFECT_LENGTH) if is_present else 1
    ridge = RESIDUAL_RIDGE * np.maximum(FULL_WEIGHT_COVERAGE / coverage[seed_indices], 1) / length_weight
    residuals = foreground_coverage[seed_indices] / coverage[seed_indices] - initial_scores[seed_indices]
    scores = scores + kernel @ solve_ridge(kernel[seed_indices], residuals, ridge)

    # Object-level correction: add or remove the whole object under each scribble.
    background_weights = regions.area * (0.5 - scores).clip(0, 0.5) * spatial_kernel.max(axis=1)
    background_similarity = _compute_similarity_to_mean(features, background_weights)
    core_similarity = _compute_similarity_to_mean(features, regions.area * _compute_core_weights(scores))
    increases = [
        _compute_score_increase(scribble, features, background_similarity, initial_scores)
        for scribble in foreground_scribbles
        if is_present
    ]
    decreases = [
        _compute_score_decrease(scribble, features, core_similarity, initial_scores)
        for scribble in background_scribbles
    ]
    scores = (scores + np.max(increases or 0, axis=0) - np.max(decreases or 0, axis=0)).astype(np.float32)

    # The scores were normalized to the removed object, beside which the true object can have low scores.
    rescale_weight = max(
        (_compute_error_weight(scribble.compute_mean(initial_scores)) for scribble in background_scribbles),
        default=0,
    )
    return scores + np.float32(rescale_weight) * (_rescale_scores(regions, scores) - scores)


def _rescale_scores(regions: RegionGraph, scores: np.ndarray) -> np.ndarray:
    """Normalize `scores` again, so that the highest remaining regions become foreground."""
    normalized_scores = normalize_by_otsu(scores.clip(MIN_RESCALED_SCORE), regions.area)
    return shift_to_boundary_threshold(normalized_scores, regions.adjacency, BOUNDARY_THRESHOLD)


def _compute_similarity_to_mean(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the cosine between each row of `features` and their weighted mean."""
    return features @ normalize_l2(weights @ features)


def _compute_score_increase(
    scribble: _Scribble, features: np.ndarray, background_similarity: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """Return the per-region score increase that adds the object under a foreground scribble."""
    similarity = features @ normalize_l2(scribble.compute_mean(features))
    strength = MAX_SCORE_INCREASE * _compute_error_weight(1 - scribble.compute_mean(scores))
    return strength * expit(
        (similarity - background_similarity - FOREGROUND_COSINE_MARGIN) / COSINE_TEMPERATURE
    )


def _compute_score_decrease(
    scribble: _Scribble, features: np.ndarray, core_similarity: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """Return the per-region score decrease that removes the object under a background scribble."""
    similarity = features @ normalize_l2(scribble.compute_mean(features))
    length_weight = scribble.compute_length_weight(REMOVAL_HALF_EFFECT_LENGTH)
    strength = MAX_SCORE_DECREASE * length_weight * scribble.compute_mean(scores)
    return strength * expit((similarity - core_similarity) / COSINE_TEMPERATURE + 1)


def _compute_error_weight(error: np.ndarray) -> float:
    """Map the mean score error under a scribble to a weight that is 0 at no error and 1 from 0.25 on."""
    return min(1, 4 * float(error))


def _compute_core_weights(scores: np.ndarray) -> np.ndarray:
    """Return per-region weights that are largest on the most confident foreground."""
    # If no score exceeds MIN_CORE_SCORE, this term selects the highest ones.
    fallback_weights = 1e-6 * np.exp(8 * scores.clip(None, 1))
    return (scores - MIN_CORE_SCORE).clip(0) ** 2 + fallback_weights


def _add_label_affinity(
    regions: RegionGraph,
    features: np.ndarray,
    scores: np.ndarray,
    foreground_coverage: np.ndarray,
    background_coverage: np.ndarray,
) -> np.ndarray:
    """Move each score toward the nearer label if both labels' scribbles mostly agree with `scores`.

    Scribbles that agree with the scores describe the whole object. Those that disagree mark a local error.
    """
    agreeing_coverage = np.where(scores > 0.5, foreground_coverage, background_coverage)
    agreement = np.average(agreeing_coverage, weights=regions.area)
    agreement /= np.average(foreground_coverage + background_coverage, weights=regions.area)
    foreground_indices = np.flatnonzero(foreground_coverage > MIN_COVERAGE)
    background_indices = np.flatnonzero(background_coverage > MIN_COVERAGE)
    if not (agreement > 0.5 and len(foreground_indices) and len(background_indices)):
        return scores
    weight = min(1, 4 * agreement - 2)  # Rises from 0 to 1 between agreements of 0.5 and 0.75.
    return scores + weight * _compute_label_affinity(
        regions, features, foreground_indices, background_indices
    )


def _compute_label_affinity(
    regions: RegionGraph, features: np.ndarray, foreground_indices: np.ndarray, background_indices: np.ndarray
) -> np.ndarray:
    """Return values that are positive for regions nearer the foreground seeds than the background seeds."""
    foreground_similarity = (features @ features[foreground_indices].T).max(axis=1)
    background_similarity = (features @ features[background_indices].T).max(axis=1)
    similarity_margin = foreground_similarity - background_similarity

    edge_costs = np.log(regions.adjacency.affinity) ** 2 + EPSILON
    graph = csr_array((edge_costs, regions.adjacency.pairs), shape=(len(features), len(features)))
    foreground_distance = dijkstra(graph, directed=False, indices=foreground_indices, min_only=True)
    background_distance = dijkstra(graph, directed=False, indices=background_indices, min_only=True)
    total_distance = background_distance + foreground_distance + EPSILON
    geodesic_margin = (background_distance - foreground_distance) / total_distance
    return SIMILARITY_WEIGHT * similarity_margin + GEODESIC_WEIGHT * geodesic_margin


def _compute_appearance_kernel(
    regions: RegionGraph, features: np.ndarray, seed_indices: np.ndarray
) -> np.ndarray:
    """Return the feature and color kernel of the regions and seeds, of shape (n_regions, n_seeds)."""
    color_kernel = _compute_gaussian_kernel(regions.color / COLOR_KERNEL_SCALES, seed_indices)
    feature_kernel = compute_cosine_kernel(features, features[seed_indices], FEATURE_KERNEL_SCALE)
    return feature_kernel * (1 - COLOR_WEIGHT + COLOR_WEIGHT * color_kernel)


def _compute_gaussian_kernel(points: np.ndarray, seed_indices: np.ndarray) -> np.ndarray:
    """Return the unit-variance Gaussian kernel between `points` and `points[seed_indices]`."""
    squared_distances = ((points[:, None] - points[seed_indices]) ** 2).sum(axis=2)
    return np.exp(-squared_distances / 2)


def _compute_region_coverage(labels: np.ndarray, coverage_image: np.ndarray) -> np.ndarray:
    """Return the covered fraction of each region, given each pixel's coverage from 0 to 255."""
    return np.bincount(labels.ravel(), coverage_image.ravel()) / (255 * np.bincount(labels.ravel()))


def _find_longest_scribbles(labels: np.ndarray, coverage_image: np.ndarray) -> list[_Scribble]:
    """Return the longest connected components of `coverage_image`, at most `MAX_SCRIBBLES_PER_LABEL`."""
    _, components, stats, _ = cv2.connectedComponentsWithStats(coverage_image)
    lengths = np.hypot(stats[1:, cv2.CC_STAT_WIDTH], stats[1:, cv2.CC_STAT_HEIGHT]) / np.sqrt(labels.size)
    scribbles = []
    for index in np.argsort(-lengths, kind="stable")[:MAX_SCRIBBLES_PER_LABEL]:
        coverage = _compute_region_coverage(labels, coverage_image * (components == index + 1))
        scribbles.append(_Scribble(coverage, lengths[index]))
    return scribbles
