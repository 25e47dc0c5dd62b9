"""Chroma keying, for images in which color alone separates foreground from background.

Tokens identify the object, but a patch is too coarse for the inside of a handle, the soil between leaves or
a hundred small cells. If one direction in RGB space separates the image cleanly, and the result agrees with
the token-based prior, the key decides such pixels. In other images its log-odds are 0.
"""

import cv2
import numpy as np

from cosegment.tasks.features.thresholding import apply_soft_threshold
from cosegment.tasks.numerics.arrays import EPSILON
from cosegment.tasks.refinement.color_histograms import ColorBins, compute_median_colors

PIXEL_STRIDE = 3  # Subsampling of the pixels to which the discriminant is fitted.
DISCRIMINANT_ITERATIONS = 4  # Refits of the discriminant to its own output, which has converged by then.
MIN_COLOR_VARIANCE = 2.0**2  # Variance assumed for a noise-free image, in squared 8-bit levels.
OFF_AXIS_VARIANCE_WEIGHT = 0.03  # Fraction of the background's total variance that also lowers the contrast.
TRANSITION_HALF_WIDTH = 0.15  # Projections this close to 0 are a blend. The two mean colors are 1 apart.
COLOR_BIN_WIDTH = 10  # 8-bit levels. It is fine enough to separate a white label from a white wall.
HISTOGRAM_SIGMA = 0.6  # Smoothing of the color histograms, in bins.
MIN_RECOVERABLE_PROBABILITY = 0.05  # The key cannot raise a lower prior above 0.5.
MAX_LOG_ODDS = 8.0  # Overrides the most confident prior, because tokens do not resolve gaps in an object.

# The key's weight rises from 0 to 1 between the first and the second value of each range.
CONTRAST_RANGE = (5.5, 7.0)  # Distance between the mean colors, in standard deviations of the background.
EDGE_WIDTH_RANGE = (1.2, 0.9)  # Transition width in pixels. No threshold outlines an object that fades out.
DISAGREEMENT_RANGE = (0.25, 0.12)  # Fraction of the object on which the key contradicts the prior.
COVERAGE_RANGE = (0.15, 0.3)  # Keyed fraction of the prior's foreground. Less is a print on a pale object.

# These detect many objects that are smaller than a patch and are distributed over the image.
SMALL_OBJECTS_MAX_AREA = 2e-3  # Area-weighted mean component area, as a fraction of the image.
SMALL_OBJECTS_MIN_EXTENT = 0.8  # Range of the centroids, as a fraction of the width and of the height.
SMALL_OBJECTS_EXTENT_QUANTILES = (0.02, 0.98)  # Quantiles that define that range, to ignore outliers.
SMALL_OBJECTS_COLOR_QUANTILE = 0.99  # Quantile of the distance to the background color that is foreground.


def compute_chroma_key_log_odds(image: np.ndarray, prior: np.ndarray) -> np.ndarray | float:
    """Compute the foreground log-odds that a chroma key adds to a prior.

    Parameters
    ----------
    image : ndarray of shape (H, W, 3), dtype uint8
        RGB image.
    prior : ndarray of shape (H, W)
        Foreground probability from the tokens.

    Returns
    -------
    ndarray of shape (H, W) or float
        Log-odds of each pixel, or 0.0 if the image has too little color contrast.
    """
    prior_mask = prior > 0.5
    sampled_image = image[::PIXEL_STRIDE, ::PIXEL_STRIDE]
    sampled_mask = prior_mask[::PIXEL_STRIDE, ::PIXEL_STRIDE]
    projection = _detect_small_objects(image, sampled_image, sampled_mask)
    if projection is not None:
        return MAX_LOG_ODDS * (projection / TRANSITION_HALF_WIDTH).clip(-1, 1)

    coefficients, intercept, contrast = _fit_discriminant(sampled_image, sampled_mask)
    if contrast <= CONTRAST_RANGE[0]:
        return 0.0
    projection = image @ coefficients + intercept
    key_mask = projection > 0
    foreground_ratio = _compute_foreground_ratio(image, prior)

    boundary = cv2.morphologyEx(key_mask.view(np.uint8), cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8))
    edge_width = np.sum(np.abs(projection) < TRANSITION_HALF_WIDTH) / (boundary.sum() + EPSILON)
    added_fraction = np.sum(key_mask & (prior < MIN_RECOVERABLE_PROBABILITY)) / (key_mask.sum() + EPSILON)
    is_removed = prior_mask & (projection < -TRANSITION_HALF_WIDTH) & (foreground_ratio > 0.5)
    removed_fraction = np.sum(is_removed) / prior_mask.sum()
    key_weight = min(
        _rescale_to_unit_interval(contrast, CONTRAST_RANGE),
        _rescale_to_unit_interval(edge_width, EDGE_WIDTH_RANGE),
        _rescale_to_unit_interval(added_fraction + 2 * removed_fraction, DISAGREEMENT_RANGE),
        _rescale_to_unit_interval(key_mask[prior_mask].mean(), COVERAGE_RANGE),
    )

    soft_sign = (projection / TRANSITION_HALF_WIDTH).clip(-1, 1)
    foreground_magnitude = np.float32(np.log(1 / MIN_RECOVERABLE_PROBABILITY - 1))
    # Only a color that occurs mostly outside the object can be background.
    background_magnitude = MAX_LOG_ODDS * (2 - 4 * foreground_ratio).clip(0, 1)
    return key_weight * soft_sign * np.where(key_mask, foreground_magnitude, background_magnitude)


def _detect_small_objects(
    image: np.ndarray, sampled_image: np.ndarray, sampled_mask: np.ndarray
) -> np.ndarray | None:
    """Return the discriminant's projection of `image` if it shows many small objects, and otherwise None.

    Tokens do not resolve such objects, so the prior's `sampled_mask` then has the background's median color.
    """
    if sampled_mask.all() or not sampled_mask.any():
        return None
    background_color, foreground_color = compute_median_colors(sampled_image, sampled_mask)
    color_distances = np.linalg.norm(sampled_image - background_color, axis=2)
    object_distance = np.quantile(color_distances, SMALL_OBJECTS_COLOR_QUANTILE)
    if np.linalg.norm(foreground_color - background_color) >= TRANSITION_HALF_WIDTH * object_distance:
        return None
    coefficients, intercept, contrast = _fit_discriminant(
        sampled_image, color_distances > object_distance / 2
    )
    if contrast < CONTRAST_RANGE[1]:
        return None

    projection = image @ coefficients + intercept
    _, _, stats, centroids = cv2.connectedComponentsWithStats((projection > 0).view(np.uint8))
    areas = stats[1:, cv2.CC_STAT_AREA] / projection.size
    centroid_bounds = np.quantile(centroids[1:], SMALL_OBJECTS_EXTENT_QUANTILES, axis=0)
    extent = np.ptp(centroid_bounds, axis=0) / projection.shape[::-1]
    is_small = areas @ areas < SMALL_OBJECTS_MAX_AREA * areas.sum()
    return projection if is_small and extent.min() > SMALL_OBJECTS_MIN_EXTENT else None


def _fit_discriminant(image: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Fit Fisher's linear discriminant in RGB to `mask`, and refit it to its own output.

    Returns the 3 coefficients, the intercept and the contrast. The projection is -0.5 at the mean
    background color and 0.5 at the mean foreground color. The contrast is 0 if the colors are not separable.
    """
    mean_color = np.array(cv2.mean(image)[:3], np.float32)
    colors = image.reshape(-1, 3) - mean_color
    covariance = colors.T @ colors / len(colors) + MIN_COLOR_VARIANCE * np.eye(3, dtype=np.float32)
    precision = np.linalg.inv(covariance)

    is_foreground = mask.ravel()
    for _ in range(DISCRIMINANT_ITERATIONS):
        fraction = float(is_foreground.mean())
        normalizer = len(colors) * fraction * (1 - fraction) + EPSILON
        mean_difference = is_foreground.astype(np.float32) @ colors / normalizer
        squared_distance = mean_difference @ mean_difference
        if not 0 < fraction < 1 or squared_distance < MIN_COLOR_VARIANCE:
            return mean_difference, 0, 0
        coefficients = precision @ mean_difference / (mean_difference @ precision @ mean_difference)
        is_foreground = colors @ coefficients > 0.5 - fraction
    if is_foreground.all() or not is_foreground.any():
        return mean_difference, 0, 0

    background_colors = colors[~is_foreground]
    off_axis_variance = OFF_AXIS_VARIANCE_WEIGHT * background_colors.var(axis=0).sum() + MIN_COLOR_VARIANCE
    variance = (background_colors @ coefficients).var() + off_axis_variance / squared_distance
    intercept = fraction - 0.5 - float(mean_color @ coefficients)
    return coefficients, intercept, float(variance**-0.5)


def _compute_foreground_ratio(image: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return for each pixel the fraction of the pixels of its color that lie in the foreground."""
    bins = ColorBins.from_image(image, COLOR_BIN_WIDTH)
    weights = [apply_soft_threshold(prior), np.ones_like(prior)]
    foreground_histogram, total_histogram = bins.compute_histograms(weights, sigma=HISTOGRAM_SIGMA)
    return bins.map_to_pixels(foreground_histogram / (total_histogram + EPSILON))


def _rescale_to_unit_interval(value: float, value_range: tuple[float, float]) -> float:
    """Map `value_range`, which can be descending, linearly to [0, 1] and clip `value` to it."""
    start, stop = value_range
    return float(np.clip((value - start) / (stop - start), 0, 1))
