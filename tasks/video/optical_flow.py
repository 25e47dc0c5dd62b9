"""Camera-compensated optical flow, as a cue for the foreground and its boundary."""

from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.features.thresholding import normalize_by_otsu
from cosegment.tasks.numerics.arrays import (
    EPSILON,
    add_log_odds,
    downsample_to_max_size,
    resize_image,
    resize_nearest,
)
from cosegment.tasks.random_walker.histogram_bins import compute_flow_bins
from cosegment.tasks.random_walker.problem import HistogramBins

MIN_FLOW_IMAGE_SIZE = 64  # Pixels. DIS needs several patches across each level of its pyramid.
CAMERA_SAMPLES_PER_AXIS = 40  # Samples along the long side, which suffice for twelve coefficients.
CAMERA_FIT_ITERATIONS = 8  # Reweighting iterations, after which the fit has nearly converged.
# Squared distance from the center, which is 1 at the image border. The object is seldom farther out.
BORDER_MIN_SQUARED_DISTANCE = 0.6
MEDIAN_ERROR_FACTOR = 1.5  # Converts the median error to the scale of the robust loss.
FLOW_NOISE_PIXELS = 0.05  # Lower bound on that scale, in pixels.
MIN_SIGNIFICANT_SPEED = 0.001  # Fraction of the long side per frame. Slower relative motion can be noise.
MOTION_LOG_ODDS_WEIGHT = 0.3  # Color has weight 1. Flow has less, because it extends beyond boundaries.
MIN_MOTION_FREQUENCY = 0.01  # Bounds the log-odds of a motion that occurs with only one label.


@stored_type("Motion")
class ResidualFlow:
    """Optical flow of a frame minus the flow that the camera's motion causes.

    Attributes
    ----------
    flows : ndarray of shape (1 or 2, h, w, 2), dtype float16
        Flow from the previous frame and to the next frame, where those exist. It points forward in time, and
        its unit is a pixel of this array.
    """

    flows: np.ndarray = stored_as("flows")

    def compute_bins(self, shape: tuple[int, ...]) -> HistogramBins:
        """Return the histogram bins of the last flow field, resized to `shape`."""
        bins = compute_flow_bins(self.flows[-1].astype(np.float32))
        return HistogramBins(resize_nearest(bins.indices, shape), bins.count)

    def compute_motion_scores(self, labels: np.ndarray, area: np.ndarray) -> np.ndarray:
        """Compute the confidence that each region moves relative to the scene.

        Parameters
        ----------
        labels : ndarray of shape (H, W)
            Region index of each pixel.
        area : ndarray of shape (n_regions,)
            Area of each region, as a fraction of the frame.

        Returns
        -------
        ndarray of shape (n_regions,), dtype float32
            Scores from 0 to 1. All are near 0 in a static frame.
        """
        magnitudes = np.linalg.norm(self.flows.astype(np.float32), axis=-1)
        pixel_speeds = resize_image(magnitudes.mean(axis=0) / max(self.flows.shape[1:3]), labels.shape)
        speeds = np.bincount(labels.ravel(), pixel_speeds.ravel()) / np.bincount(labels.ravel())
        scores = normalize_by_otsu(speeds, area).clip(0, 1)
        foreground_speed = (area * scores) @ speeds / (area @ scores + EPSILON)
        significance = np.clip((foreground_speed - np.median(speeds)) / MIN_SIGNIFICANT_SPEED, 0, 1)
        return (scores * significance).astype(np.float32)

    def refine_prior(self, prior: np.ndarray) -> np.ndarray:
        """Raise a prior where a pixel moves with the foreground, and lower it elsewhere.

        Parameters
        ----------
        prior : ndarray of shape (H, W)
            Foreground probability of each pixel.

        Returns
        -------
        ndarray of shape (H, W)
        """
        soft_mask = (2 * resize_image(prior, self.flows.shape[1:3]) - 0.5).clip(0, 1)
        flows = self.flows.astype(np.float32)
        log_odds = np.mean(
            [_compute_bin_log_odds(compute_flow_bins(flow), soft_mask) for flow in flows], axis=0
        )
        return add_log_odds(prior, MOTION_LOG_ODDS_WEIGHT * resize_image(log_odds, prior.shape))


def compute_residual_flow(
    image: np.ndarray, neighbors: Sequence[tuple[int, np.ndarray]], max_size: int
) -> ResidualFlow:
    """Compute the camera-compensated flow of a frame with Dense Inverse Search (DIS).

    Parameters
    ----------
    image : ndarray of shape (H, W, 3), dtype uint8
        RGB frame.
    neighbors : sequence of (int, ndarray)
        Frame offset, which is -1 or 1, and RGB image of each adjacent frame.
    max_size : int
        Long side at which flow is computed, in pixels.

    Returns
    -------
    ResidualFlow
    """
    height, width = downsample_to_max_size(image, max_size).shape[:2]
    height = max(height, MIN_FLOW_IMAGE_SIZE)
    width = max(width, MIN_FLOW_IMAGE_SIZE)

    def convert_to_gray(frame: np.ndarray) -> np.ndarray:
        return resize_image(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), (height, width))

    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    gray_image = convert_to_gray(image)
    residual_flows = []
    for offset, neighbor in neighbors:
        flow = offset * estimator.calc(gray_image, convert_to_gray(neighbor), None)  # type: ignore[call-overload]
        # The finest scale of this DIS preset is half the input resolution.
        flow = resize_image(flow, (height // 2, width // 2)) / 2
        residual_flows.append(flow - estimate_camera_flow(flow))
    return ResidualFlow(np.array(residual_flows, np.float16))


def estimate_camera_flow(flow: np.ndarray) -> np.ndarray:
    """Fit a quadratic motion model to the periphery of a flow field.

    The model covers pan, roll, zoom and a ground plane. It is fitted by iteratively reweighted least squares
    with the Geman-McClure loss.

    Parameters
    ----------
    flow : ndarray of shape (h, w, 2)
        Optical flow, in pixels.

    Returns
    -------
    ndarray of shape (h, w, 2)
        Flow of the fitted model.
    """
    shape = flow.shape[:2]
    monomials = _compute_quadratic_monomials(shape)
    term_count = monomials.shape[-1]
    stride = max(1, min(max(shape) // CAMERA_SAMPLES_PER_AXIS, min(shape) // term_count))
    sample_grid = np.s_[stride // 2 :: stride, stride // 2 :: stride]
    design = monomials[sample_grid].reshape(-1, term_count)
    observed = flow[sample_grid].reshape(-1, 2)

    squared_distance = np.maximum(design[:, 3], design[:, 5])  # max(x², y²)
    is_peripheral = squared_distance > BORDER_MIN_SQUARED_DISTANCE
    errors = np.linalg.norm(observed - np.median(observed[is_peripheral], axis=0), axis=1)
    for _ in range(CAMERA_FIT_ITERATIONS):
        scale = MEDIAN_ERROR_FACTOR * np.median(errors[is_peripheral]) + FLOW_NOISE_PIXELS
        weights = squared_distance / (1 + (errors / scale) ** 2) ** 2
        weighted_design = design.T * weights
        coefficients = np.linalg.lstsq(weighted_design @ design, weighted_design @ observed, rcond=None)[0]
        errors = np.linalg.norm(observed - design @ coefficients, axis=1)
    return monomials @ coefficients


@lru_cache(maxsize=2)
def _compute_quadratic_monomials(shape: tuple[int, ...]) -> np.ndarray:
    """Return 1, x, y, x², xy and y², of shape (h, w, 6), for coordinates from -1 to 1."""
    axes = [np.linspace(-1, 1, length, dtype=np.float32) for length in shape]
    y, x = np.meshgrid(*axes, indexing="ij")
    return np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=-1)


def _compute_bin_log_odds(bins: HistogramBins, soft_mask: np.ndarray) -> np.ndarray:
    """Return for each pixel the log ratio of its bin's frequency inside and outside `soft_mask`."""

    def compute_frequencies(weights: np.ndarray) -> np.ndarray:
        histogram = np.bincount(bins.indices.ravel(), weights.ravel(), bins.count)
        return histogram / (histogram.sum() + EPSILON) + MIN_MOTION_FREQUENCY

    log_odds = np.log(compute_frequencies(soft_mask) / compute_frequencies(1 - soft_mask))
    return log_odds.astype(np.float32)[bins.indices]
