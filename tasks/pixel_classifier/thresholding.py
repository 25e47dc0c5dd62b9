"""Pseudo-annotations for unannotated images of many small objects on a plain background.

Superpixels cannot represent such objects, but a threshold finds most of them. The classifier that is fitted
to the thresholded images also finds the faint ones, and works on images that no single threshold suits.
"""

import cv2
import numpy as np

from cosegment.tasks.pixel_classifier.separation import compute_normalized_depth, separate_instances

# The medians for nuclei are 10, 0.07 and 15. No set of natural images in the benchmarks is below 0.28.
MIN_OBJECT_COUNT = 4  # Weighted by area, so that noise beside one large region does not count.
MAX_OBJECT_EXTENT = 0.2  # Fraction of the long side; the mean over the foreground pixels.
MIN_CONTRAST = 5.0  # Standard deviations of the background.
QUANTIZATION_NOISE = 0.5  # Gray levels.
MIN_PROMINENCE = 15  # Of 255; see `separate_instances`.


def threshold_small_objects(rgb: np.ndarray) -> np.ndarray | None:
    """Return the boolean mask of Otsu's threshold (1979), or None unless it shows many small objects.

    The objects may be brighter or darker than the background.
    """
    gray = cv2.GaussianBlur(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), (0, 0), 1)
    is_bright = cv2.threshold(gray, 0, 1, cv2.THRESH_OTSU)[1].view(bool)
    if is_bright.all() or not is_bright.any():
        return None
    for mask in is_bright, ~is_bright:
        statistics = cv2.connectedComponentsWithStats(mask.view(np.uint8))[2][1:].astype(float)
        areas = statistics[:, cv2.CC_STAT_AREA]
        extents = statistics[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1)
        object_count = areas.sum() ** 2 / (areas @ areas)
        extent = np.average(extents, weights=areas) / max(gray.shape)
        if object_count >= MIN_OBJECT_COUNT and extent <= MAX_OBJECT_EXTENT:
            background = gray[~mask]
            contrast = abs(gray[mask].mean() - background.mean()) / (background.std() + QUANTIZATION_NOISE)
            return mask if contrast >= MIN_CONTRAST else None
    return None


def split_by_watershed(mask: np.ndarray) -> np.ndarray:
    """Return instance IDs (H, W) of type uint16, from a watershed on the distance transform of `mask`."""
    components = cv2.connectedComponents(mask.view(np.uint8))[1]
    depth = cv2.GaussianBlur(255 * compute_normalized_depth(components), (0, 0), 1).astype(np.uint8)
    return separate_instances(mask.view(np.uint8), depth, MIN_PROMINENCE).astype(np.uint16)
