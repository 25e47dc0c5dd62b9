"""The reduction between solver rounds: compute each image's target from all foreground histograms.

Given its target, each image is solved independently, so workers exchange only histograms.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from cosegment.core.schema import stored_as, stored_type

type HistogramModel = Literal["l2", "scale-free"]


@stored_type("Target")
class HistogramTarget:
    """The penalty on one image's foreground histogram h.

    Attributes
    ----------
    model : {"l2", "scale-free"}
        The penalty is ``weight · ‖h − h̄‖² + offset`` or ``weight · (1 − cos ∠(h, h̄))``, respectively.
    histogram : ndarray of shape (n_bins,)
        The target h̄.
    weight, offset : float
    """

    model: HistogramModel = stored_as("model")
    histogram: np.ndarray = stored_as("histogram")
    weight: float = stored_as("weight")
    offset: float = stored_as("offset", default=0.0)


def normalize_histogram(histogram: np.ndarray) -> np.ndarray:
    """Scale `histogram` to unit length. An empty histogram stays zero."""
    return histogram / (np.linalg.norm(histogram) or 1.0)


def compute_common_target(
    model: HistogramModel,
    histograms: Sequence[np.ndarray],
    weight: float,
    image_weights: Sequence[float] | None = None,
) -> HistogramTarget:
    """Compute the target h̄ that minimizes the sum of the images' penalties.

    Parameters
    ----------
    model : {"l2", "scale-free"}
        h̄ is the mean histogram or the mean direction, respectively.
    histograms : sequence of ndarray of shape (n_bins,)
        Foreground histogram of each image.
    weight : float
        The coupling weight λ.
    image_weights : sequence of float, optional
        Weights of the mean, so that annotated or confident images can dominate it. Uniform by default.

    Returns
    -------
    HistogramTarget
        Its weight is 0 if all `image_weights` are 0.
    """
    if model == "scale-free":
        histograms = [normalize_histogram(histogram) for histogram in histograms]
    rows = np.array(histograms)
    row_weights = np.ones(len(rows)) if image_weights is None else np.asarray(image_weights, float)
    if not row_weights.any():
        return HistogramTarget(model, np.zeros(rows.shape[1]), 0.0)
    # Sorting before summation makes the rounding independent of the image order.
    weighted_sum = np.sort(rows * row_weights[:, None], axis=0).sum(axis=0)
    return HistogramTarget(model, weighted_sum / np.sort(row_weights).sum(), weight)


def compute_chain_targets(
    histograms: Sequence[np.ndarray],
    weight: float,
    previous_histogram: np.ndarray | None = None,
    next_histogram: np.ndarray | None = None,
) -> list[HistogramTarget]:
    """Compute targets for consecutive video frames under the penalty ``weight · Σ ‖hᵢ − hᵢ₊₁‖²``.

    Each term equals the minimum over m of ``2‖hᵢ − m‖² + 2‖hᵢ₊₁ − m‖²``, attained at the midpoint.
    With the midpoints fixed, the frames are independent and every round lowers the energy.

    Parameters
    ----------
    histograms : sequence of ndarray of shape (n_bins,)
        Foreground histogram of each frame.
    weight : float
        The coupling weight λ.
    previous_histogram, next_histogram : ndarray of shape (n_bins,), optional
        Histograms of the frames before and after `histograms`, which other shards solve.

    Returns
    -------
    list of HistogramTarget
        One "l2" target per frame.
    """
    chain = [previous_histogram, *histograms, next_histogram]
    targets = []
    for previous, current, following in zip(chain, histograms, chain[2:], strict=False):
        neighbors = [neighbor for neighbor in (previous, following) if neighbor is not None]
        midpoints = np.array([(current + neighbor) / 2 for neighbor in neighbors])
        center = midpoints.mean(axis=0) if neighbors else current
        scatter = sum(float(np.sum((midpoint - center) ** 2)) for midpoint in midpoints)
        targets.append(HistogramTarget("l2", center, 2 * weight * len(midpoints), 2 * weight * scatter))
    return targets
