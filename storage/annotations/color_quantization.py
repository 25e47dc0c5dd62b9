"""Detection of antialiased or noisy masks, and their quantization to a few dominant colors."""

import cv2
import numpy as np

from cosegment.storage.annotations.raster import find_unique_values
from cosegment.storage.annotations.types import VOID_ID, pack_rgb, unpack_rgb

MAX_COMPRESSION_NOISE = 40  # 8-bit levels by which lossy compression can change a flat color.
MAX_ROUNDING_ERROR = 5  # The same at the highest quality.
MAX_FLAT_GRADIENT = 2  # 8-bit levels by which a flat 5 × 5 neighborhood may vary.
MIN_FOREGROUND_BRIGHTNESS = 100  # Lower values are IDs, even where they resemble an antialiased edge.
MIN_ANTIALIASED_VALUE_COUNT = 5  # A trimap, or a class with a void contour, has fewer distinct values.
MAX_STEP_EDGE_FRACTION = 0.1  # Fraction of an antialiased contour that may resemble a step edge.
MIN_COLOR_FRACTION = 0.005  # Of all flat foreground pixels. A smaller region is a plateau in a gradient.
MAX_DISTINCT_HUE_COSINE = 0.8  # Below this cosine, noise cannot explain the difference of two RGB vectors.
MAX_MIDTONE_FRACTION = 0.3  # Fraction of a mask that soft edges can cover. A photograph has more midtones.
COLOR_SAMPLE_SIZE = 1024  # Pixels along the longer edge that suffice to find the dominant colors.
MAX_HUE_SAMPLE_COUNT = 100_000  # Pixels from which median colors are estimated.
FOOTPRINT_3X3 = np.ones((3, 3), np.uint8)


def is_antialiased(values: np.ndarray, brightness: np.ndarray) -> bool:
    """Return whether the distinct values of a mask come from antialiasing rather than from IDs.

    In an antialiased mask, most values fill no 3 × 3 patch, and the brightness rises gradually from the
    background. `values` holds gray levels or packed colors. Both arrays have shape (H, W).
    """
    value_count = len(find_unique_values(values))
    if value_count < MIN_ANTIALIASED_VALUE_COUNT or min(values.shape) < 3:
        return False
    centers = values[1:-1, 1:-1]
    equal_counts = np.zeros(centers.shape, np.uint8)  # In each 3 × 3 neighborhood, including its center.
    for row, column in np.ndindex(3, 3):
        equal_counts += values[row:, column:][: centers.shape[0], : centers.shape[1]] == centers
    flat_values = np.unique(centers[equal_counts == FOOTPRINT_3X3.size])
    if value_count - len(flat_values) < max(3, len(flat_values)):
        return False

    center_brightness = brightness[1:-1, 1:-1]
    local_min = cv2.erode(brightness, FOOTPRINT_3X3)[1:-1, 1:-1]
    local_max = cv2.dilate(brightness, FOOTPRINT_3X3)[1:-1, 1:-1]
    min_brightness = int(brightness.min())
    max_brightness = int(brightness.max())
    is_interior = local_min > min_brightness
    high_contrast_count = np.count_nonzero(is_interior & (local_max - local_min > max_brightness // 2))
    if 2 * high_contrast_count > np.count_nonzero(is_interior) > value_count:
        return False  # The interior varies too much to be a single color.

    is_transition = ~np.isin(centers, flat_values)
    is_contour = ~is_interior & (center_brightness > min_brightness)
    is_contour &= is_transition | (center_brightness <= MAX_ROUNDING_ERROR)
    if not is_contour.any():
        is_contour = is_transition
    is_step_edge = is_contour & (equal_counts > 1) & (center_brightness > max_brightness // 4)
    is_step_edge &= local_max - center_brightness <= max_brightness // 32
    return bool(np.count_nonzero(is_step_edge) < MAX_STEP_EDGE_FRACTION * np.count_nonzero(is_contour))


def has_single_gray_level(gray: np.ndarray) -> bool:
    """Return whether an (H, W) uint8 mask has one foreground level plus outliers or rounding errors."""
    levels = find_unique_values(gray)
    max_level = int(gray.max())
    if not ((levels > max_level // 4) & (levels < max_level)).any():
        return False
    is_flat = cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, FOOTPRINT_3X3) == 0
    flat_levels = find_unique_values(gray * is_flat)
    is_intermediate = (flat_levels > MAX_ROUNDING_ERROR) & (flat_levels < max_level - MAX_ROUNDING_ERROR)
    return bool(flat_levels[-1] > MAX_ROUNDING_ERROR and not is_intermediate.any())


def has_speckle_noise(values: np.ndarray, colors: np.ndarray) -> bool:
    """Return whether a mask is one bright color on black, plus speckles that are dark or near that color.

    `values` has shape (H, W) and identifies each pixel's color. `colors` has shape (H, W, 3).
    """
    unique_values = find_unique_values(values)
    if len(unique_values) < 3 or unique_values[0] != 0:
        return False
    foreground_value = max(unique_values[1:], key=lambda value: np.count_nonzero(values == value))
    is_foreground = values == foreground_value
    foreground_color = colors[np.unravel_index(is_foreground.argmax(), values.shape)].astype(int)
    is_speckle = ~is_foreground & (values > 0)
    speckle_areas = cv2.connectedComponentsWithStats(is_speckle.view(np.uint8))[2][1:, cv2.CC_STAT_AREA]
    if foreground_color.max() < MIN_FOREGROUND_BRIGHTNESS or speckle_areas.max() > FOOTPRINT_3X3.size:
        return False
    speckle_colors = colors[is_speckle]
    is_dark = speckle_colors.max(1) <= foreground_color.max() // 2
    is_near_foreground = np.abs(speckle_colors - foreground_color).max(1) <= MAX_COMPRESSION_NOISE
    return bool((is_dark | is_near_foreground).all())


def quantize_antialiased_mask(colors: np.ndarray) -> tuple[np.ndarray, list[int]] | None:
    """Quantize an antialiased or noisy mask to its dominant colors.

    With one color, the mask is thresholded at half its maximum brightness. With several, each pixel
    gets the nearest one, and thin fringes that only resemble a color become `VOID_ID`.

    Parameters
    ----------
    colors : ndarray of shape (H, W, 3), uint8
        The mask in RGB.

    Returns
    -------
    tuple or None
        The (H, W) one-based color indices, with 0 for black, and the palette as 0xRRGGBB values. The
        palette is empty if the foreground is nowhere flat. None if the image is a photograph.
    """
    brightness = _compute_channel_max(colors)
    max_brightness = int(brightness.max())
    step = max(colors.shape) // COLOR_SAMPLE_SIZE + 1
    sample = np.ascontiguousarray(colors[::step, ::step])
    sample_brightness = brightness[::step, ::step]
    palette = _find_dominant_colors(sample)
    if len(palette) < 2:
        is_bright = sample_brightness > max(max_brightness // 2, MIN_FOREGROUND_BRIGHTNESS)
        palette = _find_two_hues(sample, is_bright) or palette

    _, distances = _assign_nearest_color(sample, palette)
    is_midtone = (distances > max_brightness // 6) & (sample_brightness < max_brightness * 2 // 3)
    if np.mean(is_midtone) > MAX_MIDTONE_FRACTION:
        return None
    if len(palette) < 2:
        return (brightness > max_brightness // 2).view(np.uint8), palette
    color_indices = _assign_nearest_color(colors, palette)[0]
    for color_index in range(1, len(palette) + 1):
        region = (color_indices == color_index).view(np.uint8)
        thick_region = cv2.dilate(cv2.erode(region, FOOTPRINT_3X3), FOOTPRINT_3X3, iterations=2)
        color_indices[region > thick_region] = VOID_ID
    return color_indices, palette


def _assign_nearest_color(colors: np.ndarray, palette: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's nearest palette index, from 1 with 0 for black, and its Chebyshev distance."""
    color_indices = np.zeros(colors.shape[:2], np.int16)
    min_distances = _compute_channel_max(colors)
    for color_index, packed_color in enumerate(palette, 1):
        rgb = unpack_rgb(packed_color).astype(np.uint8)
        distances = _compute_channel_max(cv2.absdiff(colors, np.broadcast_to(rgb, colors.shape)))
        color_indices[distances < min_distances] = color_index
        min_distances = np.minimum(min_distances, distances)
    return color_indices, min_distances


def _find_dominant_colors(colors: np.ndarray) -> list[int]:
    """Return the packed colors other than black that fill flat regions, most frequent first."""
    gradient = _compute_channel_max(cv2.morphologyEx(colors, cv2.MORPH_GRADIENT, FOOTPRINT_3X3, iterations=2))
    is_flat_foreground = (gradient <= MAX_FLAT_GRADIENT) & (
        _compute_channel_max(colors) > MAX_COMPRESSION_NOISE
    )
    packed_colors, counts = np.unique(pack_rgb(colors[is_flat_foreground]), return_counts=True)
    min_count = max(FOOTPRINT_3X3.size, MIN_COLOR_FRACTION * counts.sum())
    palette = []
    while len(packed_colors):
        color = int(packed_colors[counts.argmax()])
        is_similar = (
            np.abs(unpack_rgb(packed_colors) - unpack_rgb(color)).max(axis=1) <= MAX_COMPRESSION_NOISE
        )
        if counts[is_similar].sum() >= min_count:
            palette.append(color)
        packed_colors = packed_colors[~is_similar]
        counts = counts[~is_similar]
    return palette


def _find_two_hues(colors: np.ndarray, is_bright: np.ndarray) -> list[int]:
    """Return the median color of the bright regions and that of a second hue, or [] if there is none.

    This finds small regions that `_find_dominant_colors` misses because noise leaves none of them flat.
    """
    interior = colors[cv2.erode(is_bright.view(np.uint8), FOOTPRINT_3X3, iterations=2) > 0]
    interior = interior[:: len(interior) // MAX_HUE_SAMPLE_COUNT + 1].astype(np.float32)
    if not len(interior):
        return []
    median_color = np.median(interior, axis=0)
    thresholds = MAX_DISTINCT_HUE_COSINE * np.linalg.norm(interior, axis=1) * np.linalg.norm(median_color)
    other_colors = interior[interior @ median_color < thresholds]
    if len(other_colors) < FOOTPRINT_3X3.size:
        return []
    return pack_rgb(np.array([median_color, np.median(other_colors, axis=0)], np.uint8)).tolist()


def _compute_channel_max(colors: np.ndarray) -> np.ndarray:
    """Return the maximum over the last axis of an (..., 3) array."""
    return np.maximum(np.maximum(colors[..., 0], colors[..., 1]), colors[..., 2])
