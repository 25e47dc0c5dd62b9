"""Local updates of a displayed mask after new scribbles.

Pixels that the scribbles do not affect must stay exactly as the user saw them, even where a new solution of
the whole image differs.
"""

import cv2
import numpy as np

from cosegment.tasks.numerics.arrays import resize_nearest
from cosegment.tasks.random_walker.problem import BACKGROUND, FOREGROUND

MIN_SCORE_CHANGE = 0.05  # A smaller change of a region's score is only the tail of a scribble's kernel.
RETAINED_SCORE = 0.9  # Score of foreground that is in the displayed mask although the model rejects it.
FULL_EFFECT_SCORE_CHANGE = 0.5  # Decrease of a score at which the displayed mask stops supporting a pixel.
DILATION_KERNEL = np.ones((5, 5), np.uint8)  # Working pixels within which upsampling can move a boundary.


def downsample_scribbles(scribbles: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Downsample a sparse seed image by visiting only its nonzero pixels.

    Parameters
    ----------
    scribbles : ndarray of shape (H, W), dtype uint8
        Seeds, with 0 for unknown.
    shape : tuple of int
        Output shape, which starts with (h, w).

    Returns
    -------
    ndarray of shape (h, w), dtype uint8
    """
    downsampled = np.zeros(shape[:2], np.uint8)
    points = cv2.findNonZero(scribbles)
    if points is not None:
        x, y = points.reshape(-1, 2).T.astype(int)
        rows = y * shape[0] // scribbles.shape[0]
        columns = x * shape[1] // scribbles.shape[1]
        downsampled[rows, columns] = scribbles[y, x]
    return downsampled


def compute_update_mask(
    current_mask: np.ndarray, new_mask: np.ndarray, score_change: np.ndarray, seeds: np.ndarray
) -> np.ndarray:
    """Select the pixels at which a new solution replaces the current mask.

    These are the connected components of the masks' difference that contain a new seed or a score change in
    the same direction.

    Parameters
    ----------
    current_mask : ndarray of shape (H, W)
        Displayed mask.
    new_mask : ndarray of shape (h, w), dtype bool
        New solution at working resolution.
    score_change : ndarray of shape (h, w)
        Change of the foreground score that the new seeds caused.
    seeds : ndarray of shape (h, w), dtype uint8
        New seeds.

    Returns
    -------
    ndarray of shape (h, w), dtype bool
    """
    working_mask = resize_nearest(current_mask, new_mask.shape) > 0
    is_raised = (seeds == FOREGROUND) | (score_change > MIN_SCORE_CHANGE)
    is_lowered = (seeds == BACKGROUND) | (score_change < -MIN_SCORE_CHANGE)
    added = _select_components(new_mask & ~working_mask, is_raised)
    removed = _select_components(working_mask & ~new_mask, is_lowered)
    is_changed = added | removed | (seeds > 0)
    return cv2.dilate(is_changed.view(np.uint8), DILATION_KERNEL) > 0


def merge_masks(current_mask: np.ndarray, update_mask: np.ndarray, new_mask: np.ndarray) -> np.ndarray:
    """Combine two masks.

    Parameters
    ----------
    current_mask : ndarray of shape (H, W)
        Values outside `update_mask`.
    update_mask : ndarray of shape (h, w), dtype bool
        Pixels to replace, at any resolution.
    new_mask : ndarray of shape (H, W), dtype bool
        Values inside `update_mask`.

    Returns
    -------
    ndarray of shape (H, W), dtype bool
    """
    update_mask = resize_nearest(update_mask, current_mask.shape)
    merged = cv2.copyTo(new_mask.view(np.uint8), update_mask.view(np.uint8), current_mask.astype(np.uint8))
    return merged.view(bool)


def apply_seeds(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return `mask` with foreground seeds set and background seeds cleared. Both have shape (H, W)."""
    return (mask | (seeds == FOREGROUND)) & (seeds != BACKGROUND)


def raise_scores_to_mask(region_labels: np.ndarray, scores: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Give `RETAINED_SCORE` to the regions that lie mostly in a mask but score as background.

    Parameters
    ----------
    region_labels : ndarray of shape (h, w)
        Region index of each pixel.
    scores : ndarray of shape (n_regions,)
        Foreground scores of the model.
    mask : ndarray of shape (H, W), dtype bool
        Displayed mask, which may contain objects that the user has added.

    Returns
    -------
    ndarray of shape (n_regions,)
    """
    is_foreground = resize_nearest(mask, region_labels.shape)
    areas = np.bincount(region_labels.ravel(), minlength=len(scores))
    foreground_areas = np.bincount(region_labels[is_foreground], minlength=len(scores))
    return np.where((2 * foreground_areas > areas) & (scores < 0.5), np.float32(RETAINED_SCORE), scores)


def compute_min_prior(mask: np.ndarray, score_change: np.ndarray) -> np.ndarray:
    """Compute a lower bound on the prior that retains the foreground where a stroke has lowered no score.

    Parameters
    ----------
    mask : ndarray of shape (H, W), dtype bool
        Displayed mask.
    score_change : ndarray of shape (h, w)
        Change of the foreground score that a background stroke caused.

    Returns
    -------
    ndarray of shape (h, w)
    """
    effect = (-score_change / FULL_EFFECT_SCORE_CHANGE).clip(0, 1)
    return RETAINED_SCORE * (1 - effect) * resize_nearest(mask, score_change.shape)


def _select_components(mask: np.ndarray, markers: np.ndarray) -> np.ndarray:
    """Return the 4-connected components of `mask` that contain a pixel of the boolean array `markers`."""
    _, components = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
    return np.isin(components, components[mask & markers])
