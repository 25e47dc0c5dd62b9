"""Normalize region scores to 0 on the background, 1 on the foreground and 0.5 at the boundary."""

import numpy as np

from cosegment.tasks.features.regions import RegionAdjacency

THRESHOLD_COUNT = 16  # Candidate thresholds.
THRESHOLD_SEARCH_RADIUS = 0.2  # Candidates lie this far on either side of the default threshold.
# Exponent of a soft minimum over the candidates. A hard minimum is unstable under JPEG noise.
SOFT_MINIMUM_EXPONENT = 6
SOFT_THRESHOLD_SLOPE = 3.0  # A score saturates one sixth of its range from the threshold.
MIN_RELATIVE_RANGE = 1e-6  # A smaller range of values is rounding error.


def normalize_by_otsu(values: np.ndarray, area: np.ndarray) -> np.ndarray:
    """Rescale region scores by their area-weighted Otsu split.

    Parameters
    ----------
    values, area : ndarray of shape (K,)
        Score and area of each region.

    Returns
    -------
    ndarray of shape (K,)
        The lower class has mean 0, and the core of the upper class is at 1. Constant input gives zeros.
    """
    if np.ptp(values) <= MIN_RELATIVE_RANGE * np.abs(values).max():
        return np.zeros_like(values, np.float32)
    order = np.argsort(values)
    cumulative_area = np.cumsum(area[order], dtype=float)
    cumulative_sum = np.cumsum((area * values)[order], dtype=float)
    lower_area = cumulative_area[:-1]
    upper_area = cumulative_area[-1] - lower_area
    lower_mean = cumulative_sum[:-1] / lower_area
    upper_mean = (cumulative_sum[-1] - cumulative_sum[:-1]) / upper_area
    split = np.argmax(lower_area * upper_area * (upper_mean - lower_mean) ** 2)
    scaled = (values - float(lower_mean[split])) / float(upper_mean[split] - lower_mean[split])
    # The upper class of a small object is mostly its blurred surroundings, so weight it by the score.
    return scaled / np.average(scaled, weights=area * scaled**2 * (scaled > 0.5))


def apply_soft_threshold(values: np.ndarray) -> np.ndarray:
    """Map normalized scores to 0 or 1, with a linear ramp around 0.5."""
    return (0.5 + SOFT_THRESHOLD_SLOPE * (values - 0.5)).clip(0, 1)


def shift_to_boundary_threshold(
    values: np.ndarray, adjacency: RegionAdjacency, default_threshold: float
) -> np.ndarray:
    """Shift normalized scores so that the 0.5 level set follows the boundaries of lowest affinity.

    Parameters
    ----------
    values : ndarray of shape (K,)
        Result of `normalize_by_otsu`.
    adjacency : RegionAdjacency
    default_threshold : float
        Center of the search. It is above 0.5 for patch features, which extend past the object boundary,
        and below 0.5 for a color prior, which misses low-contrast parts.

    Returns
    -------
    ndarray of shape (K,)
    """
    thresholds = np.linspace(
        default_threshold - THRESHOLD_SEARCH_RADIUS,
        default_threshold + THRESHOLD_SEARCH_RADIUS,
        THRESHOLD_COUNT,
        dtype=np.float32,
    )
    is_first_above, is_second_above = values[adjacency.pairs, None] > thresholds
    is_cut = is_first_above != is_second_above
    cut_length = adjacency.boundary_length @ is_cut
    if not cut_length.any():
        return values
    cut_weight = (adjacency.boundary_length * adjacency.affinity) @ is_cut
    inverse_affinity = np.divide(cut_length, cut_weight, where=cut_length > 0, out=np.zeros_like(cut_length))
    weights = (inverse_affinity / inverse_affinity.max()) ** SOFT_MINIMUM_EXPONENT
    return values + np.float32(0.5 - np.average(thresholds, weights=weights))
