"""Per-pixel foreground prior from region scores and the image's own tokens and colors."""

from collections.abc import Callable

import cv2
import numpy as np

from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.features.thresholding import apply_soft_threshold
from cosegment.tasks.numerics.arrays import EPSILON, add_log_odds, resize_bicubic, resize_image
from cosegment.tasks.numerics.ridge import LinearModel, fit_ridge
from cosegment.tasks.refinement.chroma_key import compute_chroma_key_log_odds
from cosegment.tasks.refinement.color_histograms import ColorBins
from cosegment.tasks.refinement.roi import RoiFeatures

MAX_PRIOR_PROBABILITY = 0.98  # Below 1, so that color and edges can still override the prior.
UNCERTAIN_PATCH_WEIGHT = 0.1  # Weight of a boundary patch in the token fit, relative to a confident patch.
REFIT_RIDGE = 2.0  # Strong enough that the token fit smooths the regions' errors instead of reproducing them.
MAX_SUPERVISED_SCORE_CHANGE = 0.4  # Enough to move a boundary, but not to reopen a filled hole.
CALIBRATION_RIDGE = 0.01  # Keeps the calibration of the supervised scores finite in a uniform image.
REGION_SCORE_WEIGHT = 0.3  # Weight beside the token fit. Regions follow edges better than patches.
REGION_BLUR_KERNEL_SIZE = (5, 5)  # Pixels, which is about the error of a region's boundary.
REGION_BLUR_RELATIVE_SIGMA = 0.008  # Fraction of the long side. Without tokens, it smooths the region steps.
COLOR_BIN_WIDTH = 20  # 8-bit levels. A surface spans a few bins, and most of those are populated.
HISTOGRAM_SIGMA = 0.5  # Smoothing of the color histograms, in bins.
HISTOGRAM_STRIDE = 2  # Subsampling of the pixels that the color histograms count.
BOUNDARY_BAND_RELATIVE_SIGMA = 0.03  # Fraction of the long side. Colors count within this band.
DISTANT_PIXEL_WEIGHT = 0.05  # Histogram weight of the pixels outside that band.
MIN_COLOR_FREQUENCY = 1e-5  # Bounds the log-odds of a color that occurs with only one label.

# Maps scores of shape (H, W) and tokens of shape (h, w, n_channels) to refined scores of shape (H, W).
type ScoreRefiner = Callable[[np.ndarray, np.ndarray], np.ndarray]


def compute_pixel_prior(
    image: np.ndarray,
    scores: np.ndarray,
    feature_map: FeatureMap | None,
    roi: RoiFeatures | None,
    refine_scores: ScoreRefiner,
    region_weight: float,
) -> np.ndarray:
    """Compute the foreground probability of each pixel.

    Parameters
    ----------
    image : ndarray of shape (H, W, 3), dtype uint8
        RGB image at working resolution.
    scores : ndarray of shape (H, W)
        Foreground score of each pixel's region.
    feature_map : FeatureMap or None
        Tokens of the image, or None without a backbone.
    roi : RoiFeatures or None
        Tokens of a crop around a small object.
    refine_scores : callable
        Refines scores with tokens, such as `refine_on_tokens`.
    region_weight : float
        Weight of the thresholded `scores` against the refined scores, from 0 to 1.

    Returns
    -------
    ndarray of shape (H, W)
    """
    if feature_map is None:
        sigma = REGION_BLUR_RELATIVE_SIGMA * max(scores.shape)
        refined_scores = cv2.GaussianBlur(scores.clip(0, 1), (0, 0), sigma)
    else:
        refined_scores = refine_scores(scores, feature_map.to_unit_features())
        if roi:
            roi_scores = refine_scores(roi.box.crop(scores), roi.feature_map.to_unit_features())
            roi.box.crop(refined_scores)[:] = roi_scores
        region_scores = cv2.blur(apply_soft_threshold(scores), REGION_BLUR_KERNEL_SIZE)
        refined_scores += region_weight * (region_scores - refined_scores)
    prior = refined_scores.clip(1 - MAX_PRIOR_PROBABILITY, MAX_PRIOR_PROBABILITY)
    log_odds = compute_color_log_odds(image, prior) + compute_chroma_key_log_odds(image, prior)
    return add_log_odds(prior, log_odds)


def refine_on_tokens(scores: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Approximate thresholded scores by a linear function of the image's tokens.

    Parameters
    ----------
    scores : ndarray of shape (H, W)
        Foreground score of each pixel.
    tokens : ndarray of shape (h, w, n_channels)
        Unit-length patch tokens.

    Returns
    -------
    ndarray of shape (H, W)
        Predictions of the ridge regression, upsampled bicubically.
    """
    targets = resize_image(apply_soft_threshold(scores), tokens.shape).ravel()
    weights = UNCERTAIN_PATCH_WEIGHT + (1 - UNCERTAIN_PATCH_WEIGHT) * (2 * targets - 1) ** 2
    features = tokens.reshape(len(targets), -1)
    features = features - weights @ features / weights.sum()
    mean_target = weights @ targets / weights.sum()
    model = fit_ridge([(features, targets - mean_target, weights)], REFIT_RIDGE)
    patch_scores = model.predict(features) + mean_target
    return resize_bicubic(patch_scores.reshape(tokens.shape[:2]), scores.shape)


def refine_on_tokens_supervised(
    model: LinearModel, weight: float, scores: np.ndarray, tokens: np.ndarray
) -> np.ndarray:
    """Move scores toward a supervised model's token scores, and then apply `refine_on_tokens`.

    On tokens, the model resolves thin parts for which regions are too coarse.

    Parameters
    ----------
    model : LinearModel
        Model that was fitted to the whole set.
    weight : float
        Weight of `model`, from 0 to 1.
    scores : ndarray of shape (H, W)
        Foreground score of each pixel.
    tokens : ndarray of shape (h, w, n_channels)
        Unit-length patch tokens.

    Returns
    -------
    ndarray of shape (H, W)
    """
    patch_scores = model.predict(tokens)[..., None]
    targets = resize_image(scores, tokens.shape).ravel()
    calibration = fit_ridge([(patch_scores.reshape(-1, 1), targets, 1)], CALIBRATION_RIDGE)
    model_scores = resize_bicubic(calibration.predict(patch_scores), scores.shape)
    score_change = (model_scores - scores).clip(-MAX_SUPERVISED_SCORE_CHANGE, MAX_SUPERVISED_SCORE_CHANGE)
    adjusted_scores = scores + np.float32(weight) * score_change
    refined_scores = refine_on_tokens(adjusted_scores, tokens)
    return refined_scores + np.float32(weight / 2) * (apply_soft_threshold(adjusted_scores) - refined_scores)


def compute_color_log_odds(image: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Compute foreground log-odds from color histograms of the pixels near the boundary.

    Parameters
    ----------
    image : ndarray of shape (H, W, 3), dtype uint8
        RGB image.
    prior : ndarray of shape (H, W)
        Foreground probability of each pixel.

    Returns
    -------
    ndarray of shape (H, W), dtype float32
        Log ratio of the foreground and background frequencies of each pixel's color.
    """
    bins = ColorBins.from_image(image, COLOR_BIN_WIDTH)
    sampled_prior = np.ascontiguousarray(prior[::HISTOGRAM_STRIDE, ::HISTOGRAM_STRIDE])
    blurred = cv2.GaussianBlur(sampled_prior, (0, 0), BOUNDARY_BAND_RELATIVE_SIGMA * max(sampled_prior.shape))
    band_weights = np.minimum(1, 8 * blurred * (1 - blurred)) + DISTANT_PIXEL_WEIGHT
    weights = [band_weights * sampled_prior, band_weights * (1 - sampled_prior)]
    histograms = bins.compute_histograms(weights, sigma=HISTOGRAM_SIGMA, stride=HISTOGRAM_STRIDE)
    frequencies = histograms / (histograms.sum(axis=1, keepdims=True) + EPSILON) + MIN_COLOR_FREQUENCY
    foreground_frequencies, background_frequencies = frequencies
    return bins.map_to_pixels(np.log(foreground_frequencies / background_frequencies))
