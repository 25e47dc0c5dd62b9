"""The identities of the classes that an output directory has seen.

A class's name and ID are attributes that may change from run to run. Its identity is an opaque string, and it
is recognized in a later run by its anchors: points of particular images that belonged to the class. run.json
maps the identities to the class IDs of its run. This registry is independent of which run is published.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from cosegment.storage.annotations.parsing import load_json, translate_parse_errors
from cosegment.storage.annotations.types import normalize_class_name
from cosegment.storage.filesystem import write_log
from cosegment.storage.filesystem.files import File
from cosegment.storage.output.corrections import (
    CORRECTION_DIRECTORIES,
    get_relative_correction_path,
    list_correction_names,
)
from cosegment.storage.output.directory import OutputDirectory, compute_file_digest

CLASS_REGISTRY_FILE = f"{write_log.STATE_DIRECTORY}/classes.json"
RELEASED_NAMES_FILE = (
    f"{write_log.STATE_DIRECTORY}/kinds.json"  # Release 0.1.0's names of discovered classes.
)
CLASS_MAPPING_FILE = "class-mapping.json"  # The user writes it, to resolve an ambiguity.
BACKGROUND_NAME = "background"  # In the mapping file, it discards the pixels of a class.
SOLE_CLASS_ID = -1  # Stands for the only class of any single-class group.
IDENTITY_LENGTH = 16  # Hexadecimal digits.
ANCHORS_PER_IMAGE = 4  # For each class. Several points tolerate a mask whose boundary has moved.
ANCHOR_DECIMALS = 6  # Enough to address any pixel of the largest supported image.

type Anchor = tuple[float, float]  # Row and column, as fractions of the image's height and width.


class RegisteredClass(msgspec.Struct):
    """The last known attributes of a class. The field names are stored.

    Attributes
    ----------
    name : str
        Name of the class.
    class_id : int
        Its ID.
    is_discovered : bool
        Whether clustering found it.
    anchors : dict
        Points of the class, by content key or working image key. An empty list stands for the whole image.
    """

    name: str
    class_id: int
    is_discovered: bool
    anchors: dict[str, list[Anchor]] = {}

    @property
    def is_named(self) -> bool:
        """Whether the name is more than the default of a discovered class, which identifies nothing."""
        return not re.fullmatch(r"object( \d+)?" if self.is_discovered else r"object \d+", self.name)

    def find_anchors(self, image_keys: Iterable[str]) -> list[Anchor] | None:
        """Return the anchors in the image with these keys, or None if it has none."""
        return next((self.anchors[key] for key in image_keys if key in self.anchors), None)


class ClassRegistry(msgspec.Struct):
    """The classes of an output directory's runs, and those of its corrections. The field names are stored.

    Attributes
    ----------
    classes : dict of str to RegisteredClass
        Classes by identity.
    corrections : dict
        By the digest of a correction file, the identity for each class name that has pixels in it. A file
        without an entry was written for the current run.
    """

    classes: dict[str, RegisteredClass] = {}
    corrections: dict[str, dict[str, str]] = {}

    @classmethod
    def load(cls, output_path: Path) -> Self:
        """Read the registry of an output directory, or migrate the class names of release 0.1.0."""
        file = File.from_path(output_path / CLASS_REGISTRY_FILE)
        if file.exists():
            with translate_parse_errors(file.display_path):
                return msgspec.convert(load_json(file), cls)
        file = File.from_path(output_path / RELEASED_NAMES_FILE)
        with translate_parse_errors(file.display_path):
            return cls(
                {
                    derive_identity(name, class_id): RegisteredClass(
                        name, int(class_id), True, {key: [] for key in image_keys}
                    )
                    for name, (class_id, image_keys) in (load_json(file) if file.exists() else {}).items()
                }
            )

    def save(self, output_directory: OutputDirectory) -> None:
        """Write the registry, unless the directory has never had several classes."""
        if self.classes or (output_directory.path / CLASS_REGISTRY_FILE).exists():
            output_directory.write_file(CLASS_REGISTRY_FILE, json.dumps(msgspec.to_builtins(self)).encode())
            output_directory.remove_file(RELEASED_NAMES_FILE)

    def find_corrected_identities(self, output_directory: OutputDirectory) -> set[str]:
        """Return the identities of the classes that have pixels in a correction that is not orphaned."""
        digests = (
            compute_file_digest(output_directory.path / get_relative_correction_path(directory, name))
            for directory in CORRECTION_DIRECTORIES
            for name in list_correction_names(output_directory, directory)
        )
        return {identity for digest in digests for identity in self.corrections.get(digest, {}).values()}


def load_cached_registry(output_path: Path) -> ClassRegistry:
    """Return the stored registry for reading only. It is parsed once for all corrections."""
    return _load_registry_version(output_path, compute_file_digest(output_path / CLASS_REGISTRY_FILE))


@lru_cache(1)
def _load_registry_version(output_path: Path, _digest: str) -> ClassRegistry:
    """Load a registry. The digest of its file is part of the cache key."""
    return ClassRegistry.load(output_path)


def load_class_mapping(output_path: Path) -> dict[str, str]:
    """Read the user's mapping from the name of an earlier class to that of the class that replaces it."""
    file = File.from_path(output_path / CLASS_MAPPING_FILE)
    with translate_parse_errors(file.display_path):
        return msgspec.convert(load_json(file), dict[str, str]) if file.exists() else {}


def format_mapping_advice(output_path: Path, name: str, example_name: str) -> str:
    """Return instructions for mapping the class `name` to another class, such as `example_name`."""
    example = json.dumps({name: example_name}, ensure_ascii=False)
    return (
        f"name the class that replaces it in {output_path / CLASS_MAPPING_FILE}, such as {example}, "
        f'or "{BACKGROUND_NAME}" to discard its pixels. Then run again.'
    )


def derive_identity(seed: str, class_id: int) -> str:
    """Return the identity of a new class. `seed` must determine which class has `class_id`."""
    return hashlib.sha256(ascii((seed, class_id)).encode()).hexdigest()[:IDENTITY_LENGTH]


def find_class_id(name: str, ids_by_name: Mapping[str, int]) -> int | None:
    """Return the ID for `name`, or else for its only variant in spelling, or None."""
    if name in ids_by_name:
        return ids_by_name[name]
    key = normalize_class_name(name)
    class_ids = {class_id for other, class_id in ids_by_name.items() if normalize_class_name(other) == key}
    return class_ids.pop() if len(class_ids) == 1 else None


def sample_anchors(class_mask: np.ndarray) -> list[Anchor]:
    """Return points that are evenly spaced among the pixels of a boolean mask (H, W), which has some."""
    pixel_indices = np.flatnonzero(class_mask)
    ranks = (2 * np.arange(ANCHORS_PER_IMAGE) + 1) * len(pixel_indices) // (2 * ANCHORS_PER_IMAGE)
    pixels = np.column_stack(np.unravel_index(pixel_indices[ranks], class_mask.shape))
    return [
        (row, column) for row, column in ((pixels + 0.5) / class_mask.shape).round(ANCHOR_DECIMALS).tolist()
    ]


def read_anchor_classes(class_map: np.ndarray, anchors: list[Anchor]) -> list[int]:
    """Return the values of `class_map` (H, W) at `anchors`, or all its distinct values if there are none."""
    if not anchors:
        return np.unique(class_map).tolist()
    rows, columns = (np.array(anchors) * class_map.shape).astype(int).T
    return class_map[rows, columns].tolist()
