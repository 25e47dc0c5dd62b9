"""The classifier's working scale, and overlapping tiles of an image at that scale."""

import math
from collections.abc import Sequence
from itertools import product

import cv2
import numpy as np

from cosegment.core.schema import stored_as, stored_type

MAX_SMALL_THICKNESS = 0.04  # Fraction of the long side, about one patch; thicker objects are large.
TARGET_THICKNESS = 10.0  # Pixels; small objects are shrunk no further, so that their boundaries survive.
MIN_UPSCALING = 1.25  # Relative to the working image; a smaller gain is not worth encoding tiles.
TILE_SIZE_RANGE = (320, 512)  # Pixels; smaller tiles cost too many passes of the backbone.
TILE_OVERLAP = 48  # Pixels; three times the filter bank's context.

type Shape = tuple[int, int]


@stored_type("Tile")
class Tile:
    """A rectangle of an image of shape `image_shape`."""

    top: int = stored_as("top")
    left: int = stored_as("left")
    shape: Shape = stored_as("shape")
    image_shape: Shape = stored_as("image_shape")

    def crop(self, image: np.ndarray) -> np.ndarray:
        """Return a view of the tile in an array of shape `image_shape`."""
        return image[self.top : self.top + self.shape[0], self.left : self.left + self.shape[1]]

    def resample(self, image: np.ndarray, interpolation: int = cv2.INTER_NEAREST) -> np.ndarray:
        """Return the tile of `image`, which shows the whole image at any resolution."""
        y_step, x_step = np.divide(image.shape[:2], self.image_shape)
        transform = np.array(
            [[x_step, 0, (self.left + 0.5) * x_step - 0.5], [0, y_step, (self.top + 0.5) * y_step - 0.5]]
        )
        flags = interpolation | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(
            image, transform, self.shape[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE
        )

    def compute_blend_weights(self) -> np.ndarray:
        """Return float32 weights that fall linearly across each overlap, and sum to 1 over all tiles."""
        ramp = (np.arange(TILE_OVERLAP, dtype=np.float32) + 0.5) / TILE_OVERLAP
        factors = []
        for start, length, total in zip((self.top, self.left), self.shape, self.image_shape, strict=True):
            factor = np.ones(length, np.float32)
            if start > 0:
                factor[:TILE_OVERLAP] = ramp
            if start + length < total:
                factor[-TILE_OVERLAP:] = ramp[::-1]
            factors.append(factor)
        return np.outer(*factors)


@stored_type("WorkingScale")
class WorkingScale:
    """The resolution at which the classifier sees an image.

    Attributes
    ----------
    factor : float
        Classifier pixels per original pixel, at most 1. It is 0 for large objects, which are classified in
        the working image, whatever the original size.
    tile_size : int
        Maximum edge length of a tile, in classifier pixels.
    thickness : float
        Median thickness of the annotated objects, in classifier pixels.
    """

    factor: float = stored_as("factor")
    tile_size: int = stored_as("tile_size")
    thickness: float = stored_as("thickness")

    @classmethod
    def for_working_image(cls, thickness: float = TILE_SIZE_RANGE[1]) -> WorkingScale:
        """Return the scale for large objects."""
        return cls(0.0, TILE_SIZE_RANGE[1], thickness)

    @property
    def has_small_objects(self) -> bool:
        return self.factor > 0

    def compute_tiles(self, original_shape: Shape, working_shape: Shape) -> list[Tile]:
        """Cover an image with tiles. The working image is a single tile if its resolution suffices."""
        if self.factor * max(original_shape) <= MIN_UPSCALING * max(working_shape):
            return [Tile(0, 0, working_shape, working_shape)]
        height, width = (max(1, round(length * self.factor)) for length in original_shape)
        rows = _divide_axis(height, self.tile_size)
        columns = _divide_axis(width, self.tile_size)
        return [
            Tile(top, left, (bottom - top, right - left), (height, width))
            for (top, bottom), (left, right) in product(rows, columns)
        ]


def measure_thickness(mask: np.ndarray) -> float:
    """Return twice the area over the perimeter of a non-empty mask: a line's width, a disk's radius."""
    interior = cv2.erode(mask.view(np.uint8), np.ones((3, 3), np.uint8), borderValue=0)
    area = np.count_nonzero(mask)
    return float(2 * area / (area - np.count_nonzero(interior)))


def select_working_scale(
    thicknesses: Sequence[float], original_shapes: Sequence[Shape], working_size: int
) -> WorkingScale:
    """Choose the working scale from the annotated images that contain an object.

    Parameters
    ----------
    thicknesses : sequence of float
        `measure_thickness` of each image's foreground, in original pixels.
    original_shapes : sequence of (int, int)
        Height and width of each image.
    working_size : int
        Maximum long side of a working image.
    """
    if not thicknesses:
        return WorkingScale.for_working_image()
    long_sides = np.max(original_shapes, axis=1)
    working_factors = np.minimum(1, working_size / long_sides)
    if np.median(thicknesses / long_sides) > MAX_SMALL_THICKNESS:
        return WorkingScale.for_working_image(float(np.median(thicknesses * working_factors)))
    thickness = float(np.median(thicknesses))
    factor = float(np.clip(TARGET_THICKNESS / thickness, np.median(working_factors), 1))
    # Tiles as large as the annotated images give tokens of the scale that the classifier was fitted to.
    edge_length = factor * np.median(np.sqrt(np.prod(original_shapes, axis=1)))
    return WorkingScale(factor, int(np.clip(edge_length, *TILE_SIZE_RANGE)), factor * thickness)


def _divide_axis(length: int, tile_size: int) -> list[tuple[int, int]]:
    """Cover `length` with the fewest intervals of at most `tile_size` that overlap by `TILE_OVERLAP`."""
    count = max(1, math.ceil((length - TILE_OVERLAP) / (tile_size - TILE_OVERLAP)))
    starts = [index * (length - TILE_OVERLAP) // count for index in range(count + 1)]
    return [(starts[index], starts[index + 1] + TILE_OVERLAP) for index in range(count)]
