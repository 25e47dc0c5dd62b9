"""Validation of the metadata in `model.zarr`, before any array is allocated."""

import math
from collections.abc import Mapping
from compression import zstd
from pathlib import Path
from typing import Annotated, Any

import msgspec
import zarr

from cosegment.storage.images.limits import MAX_CLASS_ID

_ZSTD_HEADER_BYTES = 18  # Maximum size of a frame header, which records the decompressed size.
_STRING_LENGTH_BYTES = 4  # Prefix of each element of a string array.


class _ModelAttributes(msgspec.Struct, forbid_unknown_fields=True):
    """The attributes of a model's Zarr group, under their stored names."""

    cosegment_model: int
    preset: str
    settings: dict[str, bool | int | float | str]
    weights: str | None
    channels: list[int] | None
    classes: Annotated[
        dict[Annotated[int, msgspec.Meta(ge=1, le=MAX_CLASS_ID)], str], msgspec.Meta(min_length=1)
    ]
    same_as: dict[str, str]
    figures: dict[str, bool | int | float]
    checksums: dict[str, int]
    merge_classes: dict[str, list[str]] = {}
    category_ids: dict[str, int] = {}
    identities: dict[str, int] = {}


def validate_attributes(attributes: Mapping[str, Any]) -> None:
    """Raise `ValueError` if a model's attribute is missing, unknown or of the wrong type."""
    msgspec.convert(attributes, _ModelAttributes, str_keys=True)


def validate_array_shapes(
    path: Path, arrays: Mapping[str, zarr.Array], dimensions: Mapping[str, str]
) -> None:
    """Check the declared shapes of a model's arrays against each other and against their chunk files.

    Parameters
    ----------
    path : Path
        Directory of the model's Zarr group.
    arrays : mapping of str to zarr.Array
        The group's arrays by name. None is read.
    dimensions : mapping of str to str
        Space-separated dimension names of each array of the format.

    Raises
    ------
    ValueError
        If an array is unknown, disagrees with another about a dimension, or is larger than its data.
    """
    dimension_sizes: dict[str, int] = {}
    for name, array in arrays.items():
        if name not in dimensions:
            raise ValueError(f"it has the unknown array {name!r}")
        dimension_names = dimensions[name].split()
        if array.ndim != len(dimension_names):
            raise ValueError(f"{name} has {array.ndim} dimensions, expected {len(dimension_names)}")
        item_bytes = _STRING_LENGTH_BYTES if array.dtype.kind == "T" else array.dtype.itemsize
        element_count = math.prod(array.shape)
        declared_bytes = item_bytes * max(element_count, math.prod(array.chunks)) if element_count else 0
        stored_bytes = sum(_get_decoded_size(file, array) for file in (path / name).glob("c.*"))
        if declared_bytes > stored_bytes:
            raise ValueError(f"{name} has shape {array.shape}, but its chunks hold only {stored_bytes} bytes")
        for dimension, size in zip(dimension_names, array.shape, strict=True):
            if size != (expected := dimension_sizes.setdefault(dimension, size)):
                raise ValueError(
                    f"{name} has size {size} in the dimension {dimension!r}, expected {expected}"
                )


def _get_decoded_size(chunk_path: Path, array: zarr.Array) -> int:
    """Return the number of bytes that a chunk file of `array` decompresses to."""
    if not array.compressors:
        return chunk_path.stat().st_size
    with chunk_path.open("rb") as file:
        header = file.read(_ZSTD_HEADER_BYTES)
    try:
        return zstd.get_frame_info(header).decompressed_size or 0
    except zstd.ZstdError:
        raise ValueError(f"{chunk_path.name} of {array.basename} is not a zstd frame") from None
