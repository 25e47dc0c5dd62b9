"""Detection of a foreground that comes from the prior alone, in images without a salient object."""

from collections.abc import Iterable

import numpy as np

from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.numerics.arrays import normalize_l2, to_float32

# The medians are 0.85 and 1 for plain machined surfaces, and below 0.5 and 0.1 for ordinary photos.
MIN_BACKGROUND_SIMILARITY = 0.75  # Cosine between the mean features of the foreground and the background.
MIN_BOTTOM_COVERAGE = 0.6  # Fraction of the bottom edge, the only one that the prior does not penalize.


def lacks_salient_object(images: Iterable[tuple[RegionGraph, np.ndarray]]) -> bool:
    """Return whether the typical foreground resembles its background and lies along the bottom edge.

    Parameters
    ----------
    images : iterable of (RegionGraph, ndarray of shape (n_regions,))
        The regions and the foreground scores of some images.
    """
    statistics = []
    for regions, scores in images:
        is_foreground = scores > 0.5
        weights = regions.area * np.array([is_foreground, ~is_foreground])
        foreground, background = normalize_l2(weights @ to_float32(regions.features))
        statistics.append((foreground @ background, is_foreground[regions.labels[-1]].mean()))
    similarity, bottom_coverage = np.median(statistics, axis=0)
    return bool(similarity > MIN_BACKGROUND_SIMILARITY and bottom_coverage > MIN_BOTTOM_COVERAGE)
