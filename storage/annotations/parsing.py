"""Parsing and validation that the vector annotation formats have in common."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.types import NormalizedBox
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.limits import ImageSize, validate_image_size

MAX_JSON_BYTES = 1 << 30  # Twice the size of the COCO training annotations.
MAX_POLYGON_PERIMETER = 5_000_000  # Pixels. Rasterization needs memory in proportion to the perimeter.
MAX_COORDINATE_RATIO = 10  # Multiple of the longer image edge. Tools allow points somewhat out of bounds.
MAX_NORMALIZED_COORDINATE = 1.05


def load_json(file: File) -> Any:
    """Parse a JSON file.

    Parameters
    ----------
    file : File
        UTF-8, UTF-16 or UTF-32 text of at most `MAX_JSON_BYTES`.

    Returns
    -------
    object
        The parsed document.

    Raises
    ------
    CosegmentError
        If the file is too large or malformed, or an object has two different values for one key.
    """
    try:
        return json.loads(file.read_bytes(MAX_JSON_BYTES), object_pairs_hook=_build_json_object)
    except (ValueError, RecursionError) as error:
        raise CosegmentError(f"{file.display_path}: not valid JSON: {error}") from None


@contextmanager
def translate_parse_errors(location: str) -> Iterator[None]:
    """Raise errors from missing or mistyped fields as a `CosegmentError` that starts with `location`."""
    try:
        yield
    except KeyError as error:
        raise CosegmentError(f"{location}: {error} is missing") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise CosegmentError(f"{location}: malformed: {error}") from None


def parse_identifier(value: Any) -> str:
    """Convert a name or ID to a canonical string, so that 7, 7.0 and "7" are equal."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise TypeError(f"expected a name or a number, found {json.dumps(value)[:40]}")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    identifier = str(value).strip()
    if not identifier:
        raise ValueError("a name or a number is empty")
    return identifier


def parse_image_size(height: Any, width: Any, location: str) -> ImageSize | None:
    """Return a validated (height, width), or None if either is missing or 0."""
    if height in (None, 0) or width in (None, 0):
        return None
    size = int(parse_identifier(height)), int(parse_identifier(width))
    validate_image_size(size, location)
    return size


def parse_points(coordinates: Any, size: ImageSize) -> np.ndarray:
    """Convert flat or nested coordinates to a validated (n_points, 2) array of x and y."""
    points = np.array(coordinates, np.float64).reshape(-1, 2)
    if not (np.abs(points) <= MAX_COORDINATE_RATIO * max(size)).all():
        raise ValueError("a point is not a number, or lies far outside the image")
    perimeter = np.abs(points - np.roll(points, 1, axis=0)).sum()
    if perimeter > MAX_POLYGON_PERIMETER:
        raise ValueError(f"a polygon's perimeter is over the limit of {MAX_POLYGON_PERIMETER:,} pixels")
    return points


def validate_pixel_units(coordinate_arrays: Sequence[np.ndarray]) -> None:
    """Raise `ValueError` if the coordinates of all shapes in an image are fractions from 0 to 1.

    They are not scaled, since the tools that normalize a box also disagree on the order of its values.
    """
    coordinates = np.concatenate([[], *map(np.ravel, coordinate_arrays)])
    if (np.abs(coordinates) <= MAX_NORMALIZED_COORDINATE).all() and (coordinates % 1).any():
        raise ValueError(
            "the coordinates are fractions from 0 to 1, but this format requires pixels. "
            "Multiply them by the image's width and height"
        )


def compute_normalized_box(points: np.ndarray, size: ImageSize) -> NormalizedBox:
    """Return the bounding box of (n_points, 2) coordinates, as fractions of the image size."""
    corners = np.array([points.min(0), points.max(0)]) / size[::-1]
    left, top, right, bottom = corners.ravel().tolist()
    return left, top, right, bottom


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict, and raise `ValueError` if a duplicate key has different values."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise ValueError(f"the key {key!r} has two values")
    return fields
