"""The random-walker problem of one image, and its edge weights."""

from dataclasses import dataclass

import cv2
import numpy as np

# Values of a seed map. 0 is unlabeled.
FOREGROUND = 1
BACKGROUND = 2

SMOOTHING_SIGMA = 1.0  # Pixels. Without smoothing, noise and fine texture stop a scribble from spreading.
# One unit is a just-noticeable difference. Shading changes lightness, so it has 0.3 of the chroma weight.
LAB_SCALES = (2.4, 8, 8)
MIN_EXPONENT = -40  # exp(-40) is far below any weight floor, and avoids slow subnormal numbers.


@dataclass(frozen=True)
class EdgeWeights:
    """Weights of a 4-connected pixel grid.

    Attributes
    ----------
    right, down : ndarray of shape (H, W)
        Weight between each pixel and its neighbor. Zero in the last column and row, respectively.
    """

    right: np.ndarray
    down: np.ndarray


@dataclass(frozen=True)
class HistogramBins:
    """The histogram bin of each pixel: `indices` has shape (H, W) and values below `count`."""

    indices: np.ndarray
    count: int


@dataclass(frozen=True)
class RandomWalkerProblem:
    """Minimize ``xᵀLx + Σ confidence (x − prior)²`` subject to 0 ≤ x ≤ 1 and the seeds.

    Attributes
    ----------
    weights : EdgeWeights
        Define the Laplacian L.
    prior : ndarray of shape (H, W) or float
        Foreground probability.
    confidence : ndarray of shape (H, W) or float
        Weight of the prior.
    seeds : ndarray of shape (H, W), optional
        x is fixed at 1 where this is `FOREGROUND`, and at 0 where it is `BACKGROUND`.
    bins : tuple of HistogramBins
        The histogram h = Hx concatenates the sums of x in these bins, divided by the image area.
    """

    weights: EdgeWeights
    prior: np.ndarray | float = 0.0
    confidence: np.ndarray | float = 0.0
    seeds: np.ndarray | None = None
    bins: tuple[HistogramBins, ...] = ()


def compute_edge_weights(image: np.ndarray, contrast: float = 2.0, floor: float = 1e-4) -> EdgeWeights:
    """Compute ``exp(−contrast · d² / mean(d²)) + floor`` for the color difference d between neighbors.

    Parameters
    ----------
    image : ndarray of shape (H, W, 3)
        uint8 RGB, or the result of `convert_to_smoothed_lab`.
    contrast : float
        The sensitivity β to image edges.
    floor : float
        Minimum weight, which keeps every region connected to the seeds.

    Returns
    -------
    EdgeWeights
    """
    padded = cv2.copyMakeBorder(image, 0, 1, 0, 1, cv2.BORDER_REPLICATE)
    neighbors = padded[:-1, 1:], padded[1:, :-1]
    exponents = np.stack([_compute_squared_distance(image, neighbor) for neighbor in neighbors])
    # Differences below one level are quantization noise, and a constant image defines no scale.
    exponents *= -contrast / max(float(exponents.mean()), 1.0)
    np.maximum(exponents, MIN_EXPONENT, out=exponents)
    weights = np.exp(exponents, out=exponents)
    weights += floor
    right, down = weights
    right[:, -1] = 0
    down[-1] = 0
    return EdgeWeights(right, down)


def convert_to_smoothed_lab(image: np.ndarray) -> np.ndarray:
    """Convert uint8 RGB to smoothed, scaled Lab. Without a prior, its weights propagate seeds further."""
    smoothed = cv2.GaussianBlur(image.astype(np.float32) / 255, (0, 0), SMOOTHING_SIGMA)
    return cv2.cvtColor(smoothed, cv2.COLOR_RGB2Lab) * np.array(LAB_SCALES, np.float32)


def _compute_squared_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    difference = cv2.absdiff(first, second).astype(np.float32)
    difference *= difference
    return difference[..., 0] + difference[..., 1] + difference[..., 2]


def seed_border_as_background(seeds: np.ndarray) -> np.ndarray:
    """Return `seeds` with the unlabeled image border as background, unless it has background seeds."""
    if (seeds == BACKGROUND).any():
        return seeds
    result = np.where(seeds == FOREGROUND, seeds, np.uint8(BACKGROUND))
    result[1:-1, 1:-1] = seeds[1:-1, 1:-1]
    return result
