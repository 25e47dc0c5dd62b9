"""The histogram target that couples all images of a group."""

from collections.abc import Sequence

import numpy as np

from cosegment.core.settings import CouplingSettings
from cosegment.tasks.random_walker.coupling import HistogramTarget, compute_common_target

# The squared distance of two histograms is about this factor smaller than their cosine distance.
L2_HISTOGRAM_WEIGHT_SCALE = 100


def compute_group_target(
    histograms: list[np.ndarray], image_weights: Sequence[float] | None, settings: CouplingSettings
) -> HistogramTarget:
    """Compute the mean foreground histogram h̄, with a penalty weight that is comparable across norms.

    Parameters
    ----------
    histograms : list of ndarray
        Foreground histogram of each image.
    image_weights : array-like of shape (n_images,) or None
        Weight of each image in the mean. None gives equal weights.
    settings : CouplingSettings
        Penalty type and weight. `settings.histogram` must not be "none".

    Returns
    -------
    HistogramTarget
        Target for the next round of coupled walks.
    """
    assert settings.histogram != "none"
    scale = L2_HISTOGRAM_WEIGHT_SCALE if settings.histogram == "l2" else 1
    penalty_weight = settings.histogram_weight * scale
    return compute_common_target(settings.histogram, histograms, penalty_weight, image_weights)
