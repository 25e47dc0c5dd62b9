"""Seed values, and alignment of annotations to the size and orientation of their image."""

import numpy as np
from PIL import Image

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.types import NormalizedBox
from cosegment.storage.images.codecs import TRANSPOSED_ORIENTATIONS, apply_orientation
from cosegment.storage.images.limits import ImageSize
from cosegment.storage.images.source import ImageSource

# Values of a seed array, to which every annotation format is converted.
UNKNOWN = 0
FOREGROUND = 1
BACKGROUND = 2


def convert_mask_to_seeds(mask: np.ndarray) -> np.ndarray:
    """Convert a boolean mask to uint8 seeds that are `FOREGROUND` or `BACKGROUND` at every pixel."""
    return np.where(mask, np.uint8(FOREGROUND), np.uint8(BACKGROUND))


def align_to_image(
    values: np.ndarray, image: ImageSource, name: str, is_stretched: bool = False
) -> np.ndarray:
    """Rotate and resize an annotation to match its image.

    Parameters
    ----------
    values : ndarray of shape (h, w)
        Seeds or IDs, possibly drawn on a scaled copy or before the EXIF orientation was applied.
    image : ImageSource
        The annotated image, of size (H, W).
    name : str
        Annotation name for error messages.
    is_stretched : bool, default=False
        Whether `values` covers the whole upright image, regardless of its aspect ratio.

    Returns
    -------
    ndarray of shape (H, W)
        `values`, resampled by nearest neighbor.

    Raises
    ------
    CosegmentError
        If the aspect ratios differ, unless `is_stretched`.
    """
    height, width = image.read_size()
    if values.shape == (height, width):
        return values
    orientation = find_matching_orientation(values.shape, image, name, is_stretched)
    oriented = apply_orientation(Image.fromarray(values), orientation)
    return np.array(oriented.resize((width, height), Image.Resampling.NEAREST))


def align_box_to_image(
    box: NormalizedBox, annotation_size: ImageSize, image: ImageSource, name: str, is_stretched: bool
) -> tuple[int, ...]:
    """Convert `box` to (left, top, right, bottom) in image pixels, clipped and at least one pixel large."""
    corners = np.reshape(box, (2, 2))
    orientation = find_matching_orientation(annotation_size, image, name, is_stretched)
    if orientation in TRANSPOSED_ORIENTATIONS:
        is_axis_flipped = orientation in (6, 7), orientation in (7, 8)
        corners = np.abs(is_axis_flipped - corners[:, ::-1])
    extent = np.array(image.read_size()[::-1])
    start, end = np.rint(np.sort(corners, axis=0) * extent).astype(int)
    start = start.clip(0, extent - 1)
    end = end.clip(start + 1, extent)
    return (*start.tolist(), *end.tolist())


def find_matching_orientation(
    annotation_size: ImageSize, image: ImageSource, name: str, is_stretched: bool = False
) -> int:
    """Return the EXIF orientation that gives an annotation the aspect ratio of `image`.

    It is either 1 or the orientation of `image`. If neither matches, return 1 if `is_stretched`, and
    otherwise raise `CosegmentError`.
    """
    image_size, orientation = image.header
    if has_same_aspect_ratio(annotation_size, image_size) or annotation_size == image.stored_size:
        return 1
    if orientation in TRANSPOSED_ORIENTATIONS and has_same_aspect_ratio(annotation_size[::-1], image_size):
        return orientation
    if is_stretched:
        return 1
    raise CosegmentError(
        f"{name}: the annotation is {annotation_size[1]} × {annotation_size[0]} pixels, "
        f"but the image {image.name} is {image_size[1]} × {image_size[0]}"
    )


def has_same_aspect_ratio(first: ImageSize, second: ImageSize) -> bool:
    """Return whether scaling the larger size gives the smaller one, to within a pixel."""
    smaller, larger = sorted((first, second), key=max)
    scaled = (length * max(smaller) / max(larger) for length in larger)
    return all(abs(actual - expected) < 1 for actual, expected in zip(scaled, smaller, strict=True))
