"""Resampling of seed images to lower resolutions and to regions."""

import numpy as np

from cosegment.tasks.numerics.arrays import resize_image
from cosegment.tasks.random_walker.problem import BACKGROUND, FOREGROUND


def compute_seed_coverage(seeds: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Compute how much of each pixel of a smaller image the seeds of each label cover.

    Parameters
    ----------
    seeds : ndarray of shape (H, W), dtype uint8
        0 for unknown, 1 for foreground and 2 for background.
    shape : tuple of int
        Output shape, which starts with (h, w).

    Returns
    -------
    list of two ndarray of shape (h, w), dtype uint8
        Foreground coverage and background coverage, from 0 to 255.
    """
    return [resize_image((seeds == label) * np.uint8(255), shape) for label in (FOREGROUND, BACKGROUND)]


def compute_foreground_fractions(labels: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Compute the fraction of each region's seeds that are foreground.

    Parameters
    ----------
    labels : ndarray of shape (h, w)
        Region index of each pixel.
    seeds : ndarray of shape (H, W), dtype uint8
        0 for unknown, 1 for foreground and 2 for background.

    Returns
    -------
    ndarray of shape (n_regions,), dtype float32
        Fractions from 0 to 1, or NaN for a region without seeds.
    """
    foreground_coverage, background_coverage = compute_seed_coverage(seeds, labels.shape)
    foreground_sums = np.bincount(labels.ravel(), foreground_coverage.ravel())
    totals = foreground_sums + np.bincount(labels.ravel(), background_coverage.ravel())
    fractions = np.divide(foreground_sums, totals, where=totals > 0, out=np.full(len(totals), np.nan))
    return fractions.astype(np.float32)


def resize_seeds(seeds: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Downsample a seed image without losing thin scribbles.

    Parameters
    ----------
    seeds : ndarray of shape (H, W), dtype uint8
        0 for unknown, 1 for foreground and 2 for background.
    shape : tuple of int
        Output shape, which starts with (h, w).

    Returns
    -------
    ndarray of shape (h, w), dtype uint8
        Majority label of the seeds in each pixel, or 0 if it has none.
    """
    foreground_coverage, background_coverage = compute_seed_coverage(seeds, shape)
    conditions = [foreground_coverage > background_coverage, background_coverage > 0]
    return np.select(conditions, [np.uint8(FOREGROUND), np.uint8(BACKGROUND)], np.uint8(0))


def compute_border_fractions(labels: np.ndarray) -> np.ndarray:
    """Compute the fraction of the image border that lies in each region.

    Parameters
    ----------
    labels : ndarray of shape (h, w)
        Region index of each pixel.

    Returns
    -------
    ndarray of shape (n_regions,)
        Fractions that sum to 1.
    """
    border_labels = np.r_[labels[0], labels[-1], labels[:, 0], labels[:, -1]]
    return np.bincount(border_labels, minlength=labels.max() + 1) / len(border_labels)
