"""Propagation of an annotated frame's mask to other frames, by kernel ridge regression on patch tokens.

A video shows the same instance throughout, so an annotated frame resolves details that regions cannot: for
example, that a helmet belongs to the object and its shadow does not.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.numerics.arrays import normalize_l2, resize_bicubic
from cosegment.tasks.numerics.ridge import compute_cosine_kernel, solve_ridge
from cosegment.tasks.refinement.pixel_prior import refine_on_tokens
from cosegment.tasks.supervision.seeds import compute_seed_coverage
from cosegment.tasks.video.tracking import compute_search_mask

FEATURE_KERNEL_SCALE = 0.3  # Cosine distance by which a part's features change as the object rotates.
EXEMPLAR_RIDGE = 0.1  # Noise variance of a patch's foreground fraction.


@stored_type("Exemplar")
class Exemplar:
    """Kernel regression fitted to the tokens of an annotated frame.

    Attributes
    ----------
    quantized_features : ndarray of shape (n_tokens, n_channels), dtype int8
        Training tokens.
    dual_coefficients : ndarray of shape (n_tokens, 2)
        The first column predicts the foreground fraction. The second predicts the constant 1, which
        measures how well the training tokens cover a query.
    """

    quantized_features: np.ndarray = stored_as("directions")
    dual_coefficients: np.ndarray = stored_as("weights")

    def refine_scores(self, scores: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Refine scores with the exemplar, or with `refine_on_tokens` where it has no similar token.

        Parameters
        ----------
        scores : ndarray of shape (H, W)
            Foreground score of each pixel.
        tokens : ndarray of shape (h, w, n_channels)
            Unit-length patch tokens of the frame.

        Returns
        -------
        ndarray of shape (H, W)
            Refined scores.
        """
        features = tokens.reshape(-1, tokens.shape[2])
        kernel = compute_cosine_kernel(features, normalize_l2(self.quantized_features), FEATURE_KERNEL_SCALE)
        predictions = (kernel @ self.dual_coefficients).reshape(*tokens.shape[:2], 2)
        exemplar_scores, coverage = cv2.split(resize_bicubic(predictions, scores.shape))
        refined_scores = exemplar_scores + (1 - coverage) * refine_on_tokens(scores, tokens)
        # Similar tokens far from the current foreground belong to another instance.
        return refined_scores * compute_search_mask(scores > 0.5, scores.shape)


def fit_exemplar(views: Sequence[tuple[FeatureMap, np.ndarray]]) -> Exemplar:
    """Fit an exemplar to one annotated frame.

    Parameters
    ----------
    views : sequence of (FeatureMap, ndarray of shape (H, W))
        Tokens and seeds of each crop of the frame. Patches without seeds are ignored.

    Returns
    -------
    Exemplar
    """
    feature_batches = []
    fraction_batches = []
    for feature_map, seeds in views:
        coverage = compute_seed_coverage(seeds, feature_map.quantized_features.shape)
        foreground_coverage, background_coverage = np.array(coverage, np.float32)
        total_coverage = foreground_coverage + background_coverage
        has_seeds = total_coverage > 0
        feature_batches.append(feature_map.quantized_features[has_seeds])
        fraction_batches.append(foreground_coverage[has_seeds] / total_coverage[has_seeds])

    quantized_features = np.concatenate(feature_batches)
    features = normalize_l2(quantized_features)
    fractions = np.concatenate(fraction_batches)
    kernel = compute_cosine_kernel(features, features, FEATURE_KERNEL_SCALE)
    targets = np.c_[fractions, np.ones_like(fractions)]
    return Exemplar(quantized_features, solve_ridge(kernel, targets, EXEMPLAR_RIDGE))
