"""Alpha matting and foreground color estimation along the boundary of a binary mask.

A boundary pixel is a blend, I = αF + (1 − α)B. F and B are estimated from the pixels on either side, and α is
the projection of I onto the line between them. Only tiles that the boundary crosses are solved, so the cost
is proportional to the boundary's length, not to the image's area. Hair and fur extend beyond that band,
and are recovered from a downsampled image.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from cosegment.tasks.numerics.arrays import EPSILON, downsample_to_max_size, resize_image
from cosegment.tasks.refinement.closed_form_matting import estimate_alpha_closed_form

RELATIVE_BAND_RADIUS = 1 / 800  # Half-width of the unknown band per long side, about a lens's blur.
MIN_BAND_RADIUS = 2  # Lower bound on that half-width, in pixels.
TILE_SIZE = 192  # Pixels. It is large relative to a tile's margin and small relative to an image.
UNKNOWN_PIXEL_WEIGHT = 0.01  # Weight in F and B of pixels in the band, which are all that a thin part has.
TEXTURE_WEIGHT = 4.0  # Color has half weight where F and B are two standard deviations apart.
COLOR_NOISE_VARIANCE = 15.0**2  # Squared RGB distance that sensor noise and compression can reach.
PROJECTION_EPSILON = 1e-3  # Squared RGB distance that keeps the projection finite where F equals B.
ALPHA_DEAD_ZONE = 0.08  # An α this close to 0 or 1 is noise, and is rounded.
FINE_DETAIL_MAX_IMAGE_SIZE = 800  # Long side in pixels at which fine detail is solved. It bounds the cost.
FINE_DETAIL_RELATIVE_RADIUS = 1 / 60  # Maximum distance from the boundary, as a fraction of the long side.
FINE_DETAIL_PURITY_EXPONENT = 8  # Exponent of α that restricts the estimates of F and B to unblended pixels.
MIN_ALPHA_CHANGE = 0.05  # Smaller changes from the fine detail are ignored, because the band's α is sharper.

type TileSlices = tuple[slice, slice]


@dataclass(frozen=True)
class _Matte:
    """Matting result of one tile."""

    alpha: np.ndarray  # Shape (h, w), uint8.
    foreground: np.ndarray  # Shape (h, w, 3), uint8.
    unknown_mask: np.ndarray  # Shape (h, w), bool. True where `alpha` and `foreground` were estimated.


def estimate_alpha(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Estimate the opacity of the foreground.

    Parameters
    ----------
    image : ndarray of shape (H, W, 3), dtype uint8
        RGB image.
    mask : ndarray of shape (H, W), dtype bool
        Foreground mask.

    Returns
    -------
    ndarray of shape (H, W), dtype uint8
        Alpha matte.
    """
    return np.ascontiguousarray(extract_foreground_rgba(image, mask)[..., 3])


def extract_foreground_rgba(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Extract the foreground with its opacity and unblended colors.

    Parameters
    ----------
    image : ndarray of shape (H, W, 3), dtype uint8
        RGB image.
    mask : ndarray of shape (H, W), dtype bool
        Foreground mask.

    Returns
    -------
    ndarray of shape (H, W, 4), dtype uint8
        RGBA image. It contains no background color, even in transparent pixels.
    """
    rgba = cv2.cvtColor(image, cv2.COLOR_RGB2RGBA)
    rgba.view(np.uint32)[..., 0] *= mask  # The uint32 view clears all four channels in one operation.
    for tile, matte in _iter_boundary_mattes(image, mask):
        rgba[tile][matte.unknown_mask] = np.dstack([matte.foreground, matte.alpha])[matte.unknown_mask]
    _refine_fine_detail(rgba, image)
    return rgba


def _refine_fine_detail(rgba: np.ndarray, image: np.ndarray) -> None:
    """Update `rgba` in place where closed-form matting of a downsampled `image` finds a different opacity."""
    alpha = downsample_to_max_size(cv2.extractChannel(rgba, 3), FINE_DETAIL_MAX_IMAGE_SIZE) / np.float32(255)
    radius = round(FINE_DETAIL_RELATIVE_RADIUS * max(alpha.shape))
    unknown_mask = _compute_fine_detail_band(alpha > 0.5, radius)
    if not unknown_mask.any():
        return

    small_image = downsample_to_max_size(image, FINE_DETAIL_MAX_IMAGE_SIZE)
    detail_alpha = _remove_alpha_noise(estimate_alpha_closed_form(small_image, alpha, unknown_mask))
    colors = small_image.astype(np.float32)
    foreground_weights = detail_alpha**FINE_DETAIL_PURITY_EXPONENT + EPSILON
    background_weights = (1 - detail_alpha) ** FINE_DETAIL_PURITY_EXPONENT + EPSILON
    foreground, foreground_variance = _compute_local_moments(colors, foreground_weights, 2 * radius, np.s_[:])
    background, background_variance = _compute_local_moments(colors, background_weights, 2 * radius, np.s_[:])
    reliability = _compute_color_reliability(
        foreground - background, (foreground_variance + background_variance) / 2
    )

    alpha_change = unknown_mask * (detail_alpha - alpha) * reliability
    alpha_change = np.rint(255 * alpha_change * (np.abs(alpha_change) > MIN_ALPHA_CHANGE)).astype(np.int16)
    alpha_change = resize_image(alpha_change, image.shape)

    height, width = image.shape[:2]
    rows, columns = np.divmod(np.flatnonzero(alpha_change != 0), width)
    small_rows = rows * alpha.shape[0] // height
    small_columns = columns * alpha.shape[1] // width
    new_alpha = (rgba[rows, columns, 3] + alpha_change[rows, columns]).clip(0, 255)
    new_colors = _estimate_foreground_color(
        image[rows, columns],
        new_alpha,
        foreground[small_rows, small_columns],
        background[small_rows, small_columns],
    )
    rgba[rows, columns] = np.c_[new_colors, new_alpha] * (new_alpha[:, None] > 0)


def _compute_fine_detail_band(mask: np.ndarray, radius: int) -> np.ndarray:
    """Return the pixels within `radius` of the boundary of `mask`, except the cores of its thin parts."""
    inner_distance = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3)
    outer_distance = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3)
    # Without known pixels along its medial axis, a thin part would become transparent.
    is_core = inner_distance > cv2.dilate(inner_distance, np.ones((2 * radius + 1, 2 * radius + 1))) / 2
    return (np.maximum(inner_distance, outer_distance) <= radius) & ~is_core


def _iter_boundary_mattes(image: np.ndarray, mask: np.ndarray) -> Iterator[tuple[TileSlices, _Matte]]:
    """Yield the slices and the matte of each tile that is near the boundary of `mask`."""
    band_radius = max(MIN_BAND_RADIUS, round(max(mask.shape) * RELATIVE_BAND_RADIUS))
    margin = 4 * band_radius + 1  # Covers the band and the radius of the color windows.
    for top in range(0, mask.shape[0], TILE_SIZE):
        for left in range(0, mask.shape[1], TILE_SIZE):
            top_margin = min(top, margin)
            left_margin = min(left, margin)
            bottom = top + TILE_SIZE
            right = left + TILE_SIZE
            padded = np.s_[top - top_margin : bottom + margin, left - left_margin : right + margin]
            if not mask[padded].any() or mask[padded].all():
                continue
            matte = _solve_tile(
                image[padded].astype(np.float32), np.ascontiguousarray(mask[padded]), band_radius
            )
            inner = np.s_[top_margin : top_margin + TILE_SIZE, left_margin : left_margin + TILE_SIZE]
            tile = np.s_[top:bottom, left:right]
            yield tile, _Matte(matte.alpha[inner], matte.foreground[inner], matte.unknown_mask[inner])


def _solve_tile(colors: np.ndarray, mask: np.ndarray, band_radius: int) -> _Matte:
    """Estimate α and F within `band_radius` of the boundary of `mask`. `colors` is float32 RGB."""
    disk = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * band_radius + 1, 2 * band_radius + 1))
    known_foreground = cv2.erode(mask.view(np.uint8), disk) > 0
    known_background = cv2.erode((~mask).view(np.uint8), disk) > 0
    unknown_mask = ~(known_foreground | known_background)
    window_radius = 3 * band_radius
    foreground, foreground_variance = _compute_local_moments(
        colors, known_foreground + UNKNOWN_PIXEL_WEIGHT * mask, window_radius, unknown_mask
    )
    background, background_variance = _compute_local_moments(
        colors, known_background + UNKNOWN_PIXEL_WEIGHT * ~mask, window_radius, unknown_mask
    )

    observed = colors[unknown_mask]
    difference = foreground - background
    squared_distance = np.square(difference).sum(axis=1)
    projection = ((observed - background) * difference).sum(axis=1) / (squared_distance + PROJECTION_EPSILON)
    color_alpha = _remove_alpha_noise(projection)
    blur_size = (2 * band_radius - 1, 2 * band_radius - 1)
    mask_alpha = cv2.GaussianBlur(mask.astype(np.float32), blur_size, band_radius / 3)[unknown_mask]
    variance = TEXTURE_WEIGHT * (foreground_variance + background_variance)
    reliability = _compute_color_reliability(difference, variance)

    alpha = mask * np.uint8(255)
    alpha[unknown_mask] = np.rint(255 * (reliability * color_alpha + (1 - reliability) * mask_alpha))
    # Closing keeps a bright line just inside a dark boundary opaque.
    alpha[mask] = cv2.morphologyEx(alpha, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))[mask]
    unblended = np.zeros(colors.shape, np.uint8)
    unblended[unknown_mask] = _estimate_foreground_color(
        observed, alpha[unknown_mask], foreground, background
    )
    return _Matte(alpha, unblended, unknown_mask)


def _compute_color_reliability(difference: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Return how well color determines α, from 0 to 1, given F − B of shape (..., 3) and their variance."""
    squared_distance = np.square(difference).sum(axis=-1)
    return squared_distance**2 / (squared_distance**2 + (variance + COLOR_NOISE_VARIANCE) ** 2)


def _remove_alpha_noise(alpha: np.ndarray) -> np.ndarray:
    """Stretch `alpha` so that values within `ALPHA_DEAD_ZONE` of 0 or 1 saturate."""
    return np.clip((alpha - ALPHA_DEAD_ZONE) / (1 - 2 * ALPHA_DEAD_ZONE), 0, 1)


def _estimate_foreground_color(
    observed: np.ndarray, alpha: np.ndarray, foreground: np.ndarray, background: np.ndarray
) -> np.ndarray:
    """Return F + α(I − αF − (1 − α)B), after Forte (ICIP 2021).

    Colors have shape (n_pixels, 3), and `alpha` has shape (n_pixels,). All values are from 0 to 255.
    """
    opacity = alpha[:, None] / np.float32(255)
    residual = observed - opacity * foreground - (1 - opacity) * background
    return np.rint((foreground + opacity * residual).clip(0, 255))


def _compute_local_moments(
    colors: np.ndarray, weights: np.ndarray, radius: int, selection: np.ndarray | slice
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean color and total variance in the window around each pixel of `selection`."""
    weights = weights.astype(np.float32)
    window_size = (2 * radius + 1, 2 * radius + 1)
    mean_weight = cv2.blur(weights, window_size)[selection]
    mean = cv2.blur(colors * weights[..., None], window_size)[selection] / mean_weight[..., None]
    squared_norms = np.einsum("ijk,ijk->ij", colors, colors)
    mean_square = cv2.blur(squared_norms * weights, window_size)[selection] / mean_weight
    return mean, np.maximum(mean_square - np.square(mean).sum(axis=-1), 0)
