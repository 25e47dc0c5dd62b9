"""Edge-aware upsampling of random walker potentials to a full-resolution mask."""

import math

import cv2
import numpy as np

from cosegment.tasks.random_walker.kernels import jit_kernel
from cosegment.tasks.random_walker.problem import BACKGROUND, FOREGROUND

FILTER_RADIUS = 2  # Working pixels. The nearest ones alone mix the colors of both sides of the boundary.
COLOR_NOISE_LEVEL = 20.0  # RGB distance below which position decides, so that noise leaves boundaries smooth.
MAX_SAMPLES_PER_AXIS = 3  # Samples for a working pixel's color. An exact mean would read the whole image.


def upsample_mask(potentials: np.ndarray, image: np.ndarray, seeds: np.ndarray | None = None) -> np.ndarray:
    """Threshold potentials at 0.5, at the resolution of the image.

    Pixels near the boundary are classified by joint bilateral upsampling (Kopf et al., 2007).

    Parameters
    ----------
    potentials : ndarray of shape (h, w)
        Foreground probability at working resolution.
    image : ndarray of shape (H, W, 3), dtype uint8
        Full-resolution RGB image.
    seeds : ndarray of shape (H, W), dtype uint8, optional
        Seeds, which override the result.

    Returns
    -------
    ndarray of shape (H, W), dtype bool
    """
    mask: np.ndarray = (potentials > 0.5).astype(np.uint8)
    if image.shape[:2] != potentials.shape:
        height, width = potentials.shape
        sample_count = min(MAX_SAMPLES_PER_AXIS, math.ceil(max(image.shape[:2]) / max(height, width)))
        samples = cv2.resize(
            image, (sample_count * width, sample_count * height), interpolation=cv2.INTER_LINEAR
        )
        colors = cv2.resize(samples, (width, height), interpolation=cv2.INTER_AREA)
        guide = np.dstack([colors, potentials - 0.5]).astype(np.float32)
        boundary_pixels = np.argwhere(cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)))
        mask = cv2.resize(mask, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        _filter_boundary_pixels(boundary_pixels, guide, image, mask)
    if seeds is not None:
        mask |= seeds == FOREGROUND
        mask &= seeds != BACKGROUND
    return mask.view(bool)


@jit_kernel
def _filter_boundary_pixels(
    boundary_pixels: np.ndarray, guide: np.ndarray, image: np.ndarray, mask: np.ndarray
) -> None:
    """Write the sign of the joint bilateral filter to `mask`, within each of the working `boundary_pixels`.

    `guide` has shape (h, w, 4), and holds each working pixel's RGB color and its potential minus 0.5.
    """
    height, width = guide.shape[:2]
    y_scale = mask.shape[0] / height
    x_scale = mask.shape[1] / width
    for row, column in boundary_pixels:
        for y in range(round(row * y_scale), round((row + 1) * y_scale)):
            v = (y + 0.5) / y_scale - 0.5
            top = max(int(v) + 1 - FILTER_RADIUS, 0)
            bottom = min(int(v) + 1 + FILTER_RADIUS, height)
            for x in range(round(column * x_scale), round((column + 1) * x_scale)):
                u = (x + 0.5) / x_scale - 0.5
                left = max(int(u) + 1 - FILTER_RADIUS, 0)
                right = min(int(u) + 1 + FILTER_RADIUS, width)
                red = image[y, x, 0]
                green = image[y, x, 1]
                blue = image[y, x, 2]
                total = 0.0
                for i in range(top, bottom):
                    for j in range(left, right):
                        spatial_weight = max(FILTER_RADIUS - abs(i - v), 0) * max(
                            FILTER_RADIUS - abs(j - u), 0
                        )
                        squared_distance = (guide[i, j, 0] - red) ** 2 + (guide[i, j, 1] - green) ** 2
                        squared_distance += (guide[i, j, 2] - blue) ** 2
                        total += (
                            guide[i, j, 3] * spatial_weight / (squared_distance + COLOR_NOISE_LEVEL**2) ** 2
                        )
                mask[y, x] = total > 0
