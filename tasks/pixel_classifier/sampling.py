"""Training examples: pixels sampled from annotated tiles, with augmentation."""

import zlib

import cv2
import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.numerics.arrays import resize_image, resize_nearest
from cosegment.tasks.pixel_classifier.filters import STRUCTURE_RESPONSES, compute_filter_responses
from cosegment.tasks.pixel_classifier.separation import compute_normalized_depth
from cosegment.tasks.pixel_classifier.tiling import Tile

UNKNOWN = 255  # The class index of a pixel that is not annotated.
AUGMENTATION_SCALES = (1.0, 0.55, 0.75, 1.3, 1.75)  # The rescaled copies also get a random gamma and gain.
STITCHED_SCALES = (0.75, 1.3)  # These copies also get the straight brightness steps of a stitched image.
MAX_BRIGHTNESS_STEP = 16  # Gray levels.
MAX_LOG_GAIN = 0.6  # Natural logarithm of the largest gain and gamma; exposure varies widely within a set.
MAX_LOG_COLOR_GAIN = 0.1  # The same for the gain of a single channel.
BOUNDARY_KERNEL = np.ones((5, 5), np.uint8)
# Fractions of the samples: uniform, near a boundary, in the foreground, and on strong image structure.
# The last kind supplies the hard negatives, such as a stain that is no defect.
SAMPLING_FRACTIONS = (0.25, 0.3, 0.2, 0.25)


@stored_type("AnnotatedTile")
class AnnotatedTile:
    """A tile of an annotated image.

    Attributes
    ----------
    tile : Tile
    rgb : ndarray of shape (H, W, 3), uint8
    feature_map : FeatureMap
        The backbone's tokens of `rgb`.
    class_indices : ndarray of shape (H, W), uint8
        0 for background, 1 + the index of the class for foreground, or `UNKNOWN`.
    instance_map : ndarray of shape (H, W), uint16
        Instance IDs, or 0 where none is known.
    """

    tile: Tile = stored_as("tile")
    rgb: np.ndarray = stored_as("rgb")
    feature_map: FeatureMap = stored_as("feature_map")
    class_indices: np.ndarray = stored_as("class_indices")
    instance_map: np.ndarray = stored_as("instance_map")


@stored_type("PixelSamples")
class PixelSamples:
    """Training examples from one tile.

    Attributes
    ----------
    feature_map : FeatureMap
        The tile's tokens, which are interpolated at `positions`.
    positions : ndarray of shape (n, 2), float32
        Row and column, as fractions of the tile's height and width.
    responses : ndarray of shape (n, n_filters), float16
    class_indices : ndarray of shape (n,), uint8
    depths : ndarray of shape (n,), float32
        Normalized depth within the pixel's instance, or NaN if the instance is unknown.
    """

    feature_map: FeatureMap = stored_as("feature_map")
    positions: np.ndarray = stored_as("positions")
    responses: np.ndarray = stored_as("responses")
    class_indices: np.ndarray = stored_as("class_indices")
    depths: np.ndarray = stored_as("depths")


def sample_pixels(tile: AnnotatedTile, shape: tuple[int, ...], count: int) -> PixelSamples:
    """Draw about `count` annotated pixels from augmented copies of `tile`.

    Parameters
    ----------
    tile : AnnotatedTile
    shape : tuple of int
        Height and width at which the classifier will filter the tile.
    count : int
    """
    rng = np.random.default_rng(zlib.crc32(tile.rgb.tobytes()))  # Independent of the order of the images.
    copies = []
    for scale in AUGMENTATION_SCALES:
        height, width = (max(1, round(length * scale)) for length in shape[:2])
        rgb = resize_image(tile.rgb, (height, width))
        if scale != 1:
            rgb = _jitter_exposure(rgb, rng)
        if scale in STITCHED_SCALES:
            rgb = _add_brightness_steps(rgb, rng)
        responses = compute_filter_responses(rgb)
        class_indices = resize_nearest(tile.class_indices, rgb.shape)
        instance_map = resize_nearest(tile.instance_map, rgb.shape)
        depths = compute_normalized_depth(instance_map)
        depths[(instance_map == 0) & (class_indices > 0)] = np.nan

        density = _compute_sampling_density(class_indices, instance_map, responses).ravel()
        # Resizing can drop a thin scribble.
        indices = np.zeros(0, int)
        if density.any():
            indices = rng.choice(density.size, count // len(AUGMENTATION_SCALES), p=density / density.sum())
        rows, columns = np.divmod(indices, width)
        positions = np.column_stack([(rows + 0.5) / height, (columns + 0.5) / width]).astype(np.float32)
        sampled_responses = responses[:, rows, columns].T.astype(np.float16)
        copies.append((positions, sampled_responses, class_indices[rows, columns], depths[rows, columns]))
    return PixelSamples(tile.feature_map, *map(np.concatenate, zip(*copies, strict=True)))


def _jitter_exposure(rgb: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a random gamma, gain and white balance."""
    gamma, gain = np.exp(rng.uniform(-MAX_LOG_GAIN, MAX_LOG_GAIN, 2))
    channel_gains = gain * np.exp(rng.uniform(-MAX_LOG_COLOR_GAIN, MAX_LOG_COLOR_GAIN, 3))
    table = 255 * np.linspace(0, 1, 256)[:, None, None] ** gamma * channel_gains
    return cv2.LUT(rgb, table.clip(0, 255).astype(np.uint8))


def _add_brightness_steps(rgb: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Brighten the pixels below a random row, and those to the right of a random column."""
    row, column = rng.integers(rgb.shape[:2])
    offsets = np.zeros((*rgb.shape[:2], 1))
    offsets[row:] += rng.uniform(0, MAX_BRIGHTNESS_STEP)
    offsets[:, column:] += rng.uniform(0, MAX_BRIGHTNESS_STEP)
    return (rgb + offsets).clip(0, 255).astype(np.uint8)


def _compute_sampling_density(
    class_indices: np.ndarray, instance_map: np.ndarray, responses: np.ndarray
) -> np.ndarray:
    """Return the mixture of `SAMPLING_FRACTIONS`, which is 0 on unknown pixels."""
    is_known = class_indices != UNKNOWN
    is_boundary = np.zeros_like(is_known)
    for labels in class_indices, instance_map:
        is_boundary |= cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, BOUNDARY_KERNEL) > 0
    # Each foreground class gets the same number of samples, however small it is.
    balanced_foreground = (class_indices > 0) / np.bincount(class_indices.ravel())[class_indices]
    structure = np.square(responses[STRUCTURE_RESPONSES]).sum(axis=0) ** 2

    density = np.zeros(is_known.shape)
    components = is_known, is_boundary, balanced_foreground, structure
    for fraction, component in zip(SAMPLING_FRACTIONS, components, strict=True):
        weights = component * is_known
        if weights.any():
            density += fraction * weights / weights.sum()
    return density
