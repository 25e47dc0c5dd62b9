"""Read and write `model.zarr`, which holds fitted models as arrays that xarray opens.

See `docs/reference/model.md`.
"""

import json
import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import zarr
from zarr.codecs import ZstdCodec
from zarr.errors import ZarrUserWarning
from zarr.storage import MemoryStore

from cosegment.core.errors import CosegmentError, format_option
from cosegment.core.schema import stored_as, stored_type
from cosegment.storage.models.model_validation import validate_array_shapes, validate_attributes
from cosegment.storage.output.directory import OutputDirectory
from cosegment.storage.store.zarr_format import METADATA_FILE, encode_group_metadata

MODEL_DIRECTORY = "model.zarr"
MODEL_FORMAT_VERSION = 1
MODEL_FORMAT_ATTRIBUTE = "cosegment_model"
MAX_CHUNK_BYTES = 2**24  # Arrays are chunked along the first axis. A chunk has at least one row.

# The stored name of each array, and its space-separated dimension names. Both are part of the file format.
ARRAY_DIMENSIONS = {
    "photo": "photo",
    "basis": "photo region mode",
    "eigenvalues": "photo mode",
    "area": "photo region",
    "functions": "photo region",
    "present": "photo",
    "splitting": "shape_cue",
    "scores": "photo region class",
    "classes_numbers": "object_class",
    "classes_frequency": "object_class",
    "classes_looks": "object_class channel",
    "classes_fit_slope": "channel class",
    "classes_fit_offset": "class",
    "classes_coefficients": "photo mode class",
    "latent": "photo mode latent_mode",
    "maps": "edge row column",
    "source": "edge",
    "target": "edge",
    "weight": "edge",
    "outline_size": "photo side",
    "outline_runs": "photo",
    "outline_region": "run",
    "outline_length": "run",
    "descriptor": "photo descriptor_channel",
    "probes": "photo mode probe",
    "unlabelled": "photo mode",
    "coefficients": "photo mode",
    "vocabulary_words": "word word_channel",
    "vocabulary_commonness": "word",
    "vocabulary_axes": "channel axis",
    "vocabulary_cue_weights": "cue",
    "pixels_classifier_token_layer": "token_input hidden",
    "pixels_classifier_filter_weights": "filter hidden",
    "pixels_classifier_hidden_layer": "hidden_input hidden",
    "pixels_classifier_output_layer": "hidden_input output",
    "sharpening_fit_slope": "channel",
    "witnesses_features": "witness channel",
    "witnesses_photos": "witness",
    "standard_objects": "prototype channel",
    "standard_descriptors": "prototype descriptor_channel",
    "standard_marked": "marked channel",
    "teaching_ranking_slope": "channel",
    "teaching_regression_weights": "example",
    "teaching_regression_examples_features": "example channel",
    "teaching_regression_examples_colour": "example colour",
    "teaching_regression_examples_salient": "example",
}

# Format 1 does not write an array that has no elements. Only these arrays can be empty.
OMITTED_WHEN_EMPTY = frozenset(
    name
    for name in ARRAY_DIMENSIONS
    if name.startswith(("standard_", "witnesses_", "teaching_regression_"))
    or name in ("vocabulary_commonness", "vocabulary_axes", "vocabulary_cue_weights")
)


@stored_type("ModelFile")
class SerializedModel:
    """The fitted model of one group, in its stored form.

    Attributes
    ----------
    image_names : tuple of str
        Names of the images, along the "photo" dimension.
    arrays : dict of str to ndarray
        Arrays by their names in `ARRAY_DIMENSIONS`.
    attributes : dict
        JSON-serializable settings and scalars.
    """

    image_names: tuple[str, ...] = stored_as("photos")
    arrays: dict[str, np.ndarray] = stored_as("arrays")
    attributes: dict[str, Any] = stored_as("attributes")


def concatenate_padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate arrays along the first axis, and pad the second axis with NaN.

    Parameters
    ----------
    arrays : sequence of ndarray
        Arrays whose shapes may differ in the first two axes, because images differ in their region counts.

    Returns
    -------
    ndarray
        The concatenation, with the longest second axis among `arrays`.
    """
    trailing_shapes = {array.shape[1:] for array in arrays}
    if len(trailing_shapes) == 1:
        return np.concatenate(arrays)
    row_count = sum(map(len, arrays))
    padded = np.full((row_count, *max(trailing_shapes)), np.nan, arrays[0].dtype)
    start = 0
    for array in arrays:
        padded[start : start + len(array), : array.shape[1]] = array
        start += len(array)
    return padded


def escape_image_name(name: str) -> str:
    """Return `name` as a model stores it, with the surrogates of a non-UTF-8 file name escaped."""
    return name.encode(errors="backslashreplace").decode()


def write_models(output_directory: OutputDirectory, models: Mapping[str, SerializedModel]) -> None:
    """Replace the content of `model.zarr`.

    Parameters
    ----------
    output_directory : OutputDirectory
        Directory that contains `model.zarr`.
    models : mapping of str to SerializedModel
        Models by group name. If the only name is empty, that model is the root group. Otherwise each model
        is a subgroup. An empty mapping removes `model.zarr`.
    """
    has_subgroups = any(models)
    files: dict[str, bytes | memoryview] = {}
    for group, model in models.items():
        directory = f"{MODEL_DIRECTORY}/{_get_group_directory(group)}" if has_subgroups else MODEL_DIRECTORY
        files |= {f"{directory}/{name}": data for name, data in _encode_model(model).items()}
    if has_subgroups:
        group_directories = {group: _get_group_directory(group) for group in models}
        root_attributes = {MODEL_FORMAT_ATTRIBUTE: MODEL_FORMAT_VERSION, "groups": group_directories}
        files[f"{MODEL_DIRECTORY}/{METADATA_FILE}"] = encode_group_metadata(root_attributes)

    output_directory.prune_directory(MODEL_DIRECTORY, files)
    for relative_path, data in files.items():
        output_directory.write_file(relative_path, data)


def read_models(path: Path) -> dict[str, SerializedModel]:
    """Read saved models, and verify their checksums.

    Parameters
    ----------
    path : Path
        An output directory, a `model.zarr` directory, or one of its groups.

    Returns
    -------
    dict of str to SerializedModel
        Models by group name. A model without a group has an empty name.

    Raises
    ------
    CosegmentError
        If the model is missing or corrupt, or has an unsupported format version.
    """
    for directory in (path, *path.parents[:2]):
        OutputDirectory(directory).complete_commit()
    root = path / MODEL_DIRECTORY if (path / MODEL_DIRECTORY).is_dir() else path
    try:
        attributes = json.loads((root / METADATA_FILE).read_bytes())["attributes"]
        version = attributes[MODEL_FORMAT_ATTRIBUTE]
    except OSError, ValueError, LookupError, TypeError:
        raise CosegmentError(
            f"{path}: no {MODEL_DIRECTORY} found. "
            f"Every run writes one, except with {format_option('preset', 'paper-walker')}. "
            "If an earlier release wrote this directory, run again."
        ) from None
    if version != MODEL_FORMAT_VERSION:
        raise CosegmentError(
            f"{root} has format {version}, and this release reads format {MODEL_FORMAT_VERSION}. "
            "Upgrade Cosegment."
        )
    if "groups" not in attributes:
        return {"": _read_model(root)}
    groups = attributes["groups"]
    if not (groups and isinstance(groups, dict)):
        raise CosegmentError(f"{root} is corrupt (its groups are {groups!r}). Run again to restore it.")
    return {group: _read_model(root / _get_group_directory(group)) for group in groups}


def _encode_model(model: SerializedModel) -> dict[str, memoryview]:
    """Return the files of a model's Zarr group. The group metadata, which marks it complete, is last."""
    buffers: dict[str, Any] = {}
    store = MemoryStore(buffers)
    checksums = {name: _compute_checksum(array) for name, array in model.arrays.items()}
    attributes = {MODEL_FORMAT_ATTRIBUTE: MODEL_FORMAT_VERSION, **model.attributes, "checksums": checksums}
    group = zarr.create_group(store, attributes=attributes)

    image_names = np.array([escape_image_name(name) for name in model.image_names], np.dtypes.StringDType())
    for name, array in {"photo": image_names, **model.arrays}.items():
        row_bytes = max(array[:1].nbytes, 1)
        rows_per_chunk = max(1, min(len(array), MAX_CHUNK_BYTES // row_bytes))
        group.create_array(
            name,
            data=array,
            chunks=(rows_per_chunk, *array.shape[1:]),
            dimension_names=ARRAY_DIMENSIONS[name].split(),
            # Floating-point arrays barely compress.
            compressors=ZstdCodec(level=1) if array.dtype.kind in "iu" else None,
            chunk_key_encoding={"name": "default", "separator": "."},
            # Testing whether a chunk is empty takes longer than writing it.
            config={"write_empty_chunks": True},
        )
    # Consolidated metadata is not in the Zarr v3 specification, but xarray warns without it.
    with warnings.catch_warnings(action="ignore", category=ZarrUserWarning):
        zarr.consolidate_metadata(store)
    file_names = sorted(buffers, key=lambda name: name == METADATA_FILE)
    return {name: buffers[name].as_numpy_array().data for name in file_names}


def _read_model(path: Path) -> SerializedModel:
    """Read the model in the Zarr group at `path`, or raise `CosegmentError` if it is corrupt."""
    try:
        group = zarr.open_group(path, mode="r")
        attributes: dict[str, Any] = dict(group.attrs)
        validate_attributes(attributes)
        zarr_arrays = dict(group.arrays())
        validate_array_shapes(path, zarr_arrays, ARRAY_DIMENSIONS)
        checksums = attributes.pop("checksums")
        if mismatched_names := zarr_arrays.keys() ^ {"photo", *checksums}:
            raise ValueError(f"the array {min(mismatched_names)!r} is missing or has no checksum")
        arrays = {name: np.asarray(array[...]) for name, array in zarr_arrays.items()}
        for name, checksum in checksums.items():
            if _compute_checksum(arrays[name]) != checksum:
                raise ValueError(f"the checksum of {name} does not match")
        image_names = tuple(arrays.pop("photo").tolist())
    except (OSError, ValueError, LookupError, TypeError, ArithmeticError, RuntimeError) as error:
        raise CosegmentError(f"{path} is corrupt ({error}). Run again to restore it.") from None
    return SerializedModel(image_names, arrays, attributes)


def _compute_checksum(array: np.ndarray) -> int:
    """Return the CRC-32 of the array's bytes in row-major order."""
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _get_group_directory(group: str) -> str:
    """Return a valid Zarr node name for `group`, which may be empty, unprintable or reserved by Zarr."""
    name = group
    if not group.isprintable() or "\\" in group:
        name = quote(group, safe=" ", errors="surrogateescape")
    if name in ("", METADATA_FILE) or name.startswith("__"):
        return f"group {name}".strip()
    return name
