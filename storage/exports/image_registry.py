"""The persistent ID and splits of each exported image, which is identified by its content."""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from cosegment.core.parallel import map_in_threads
from cosegment.storage.annotations.parsing import load_json, translate_parse_errors
from cosegment.storage.filesystem import write_log
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.near_duplicates import compute_signature
from cosegment.storage.output.directory import OutputDirectory

IMAGE_REGISTRY_FILE = f"{write_log.STATE_DIRECTORY}/training.json"
# JavaScript and float64 represent such an ID exactly. A million images collide with probability 0.0001.
IMAGE_ID_BIT_COUNT = 52

type ImageLoader = Callable[[str], np.ndarray]  # Returns the uint8 RGB array (H, W, 3) for an image name.


class RegisteredImage(msgspec.Struct, eq=False):
    """An image that has been exported. The field names are stored.

    Attributes
    ----------
    id : int
        ID in exported datasets.
    name : str
        Name in the last export.
    keys : list of str
        Content keys. Empty for an image of release 0.1.0 that has not been exported since.
    signature : str
        Hexadecimal result of `compute_signature`, or an empty string until a split needs it.
    splits : dict of str to str
        Split name for each validation fraction.
    """

    id: int
    name: str
    keys: list[str] = []
    signature: str = ""
    splits: dict[str, str] = {}


class ImageRegistry:
    """The images that an output directory has exported. Entries persist after an image leaves the dataset.

    Parameters
    ----------
    output_directory : OutputDirectory
        Directory whose registry is loaded, and written by `save`.

    Attributes
    ----------
    images : list of RegisteredImage
        All entries.
    """

    def __init__(self, output_directory: OutputDirectory) -> None:
        self._output_directory = output_directory
        file = File.from_path(output_directory.path / IMAGE_REGISTRY_FILE)
        with translate_parse_errors(file.display_path):
            document = load_json(file) if file.exists() else {}
            entries = document["images"] if "images" in document else _migrate_entries(document)
            self.images = msgspec.convert(entries, list[RegisteredImage])

    def register_images(
        self, keys_by_name: Mapping[str, Sequence[str]], load_image: ImageLoader, needs_signatures: bool
    ) -> dict[str, RegisteredImage]:
        """Find or create the entry of each image of a dataset. Duplicates get distinct entries.

        Parameters
        ----------
        keys_by_name : mapping of str to sequence of str
            Content keys of each image. The first one determines the ID of a new image, so that separate
            output directories agree on it.
        load_image : callable
            Loads an image by name.
        needs_signatures : bool
            Whether every returned entry must have a signature.

        Returns
        -------
        dict of str to RegisteredImage
            The entries, in the order of `keys_by_name`.
        """
        signatures: dict[str, str] = {}

        def compute_signatures(names: Iterable[str]) -> None:
            def compute_item(name: str) -> tuple[str, str]:
                return name, compute_signature(load_image(name)).tobytes().hex()

            signatures.update(
                map_in_threads(compute_item, [name for name in names if name not in signatures])
            )

        entries = _match_entries(keys_by_name, {entry: entry.keys for entry in self.images})
        new_names = [name for name in keys_by_name if name not in entries]
        # An entry without keys is identified by its signature, or by its name if it was never split.
        keyless_entries = [entry for entry in self.images if not entry.keys]
        if any(entry.signature for entry in keyless_entries):
            compute_signatures(new_names)
        entries |= _match_entries(
            {name: [signatures.get(name, ""), f"name {name}"] for name in new_names},
            {entry: [entry.signature or f"name {entry.name}"] for entry in keyless_entries},
        )

        used_ids = {entry.id for entry in self.images}
        for name, keys in keys_by_name.items():
            if name not in entries:
                entries[name] = RegisteredImage(_allocate_id(keys[0], used_ids), name)
                self.images.append(entries[name])
            entries[name].name = name
            entries[name].keys = list(dict.fromkeys([*entries[name].keys, *keys]))
        if needs_signatures:
            compute_signatures(name for name, entry in entries.items() if not entry.signature)
        for name, signature in signatures.items():
            entries[name].signature = signature
        return {name: entries[name] for name in keys_by_name}

    def merge_images(self, images: Iterable[RegisteredImage]) -> None:
        """Add the splits of another registry's `images`. An existing assignment is never changed."""
        entries_by_key = {key: entry for entry in self.images for key in entry.keys}
        used_ids = {entry.id for entry in self.images}
        for image in images:
            entry = next((entries_by_key[key] for key in image.keys if key in entries_by_key), None)
            if entry is None:
                entry = RegisteredImage(_allocate_id(image.keys[0], used_ids), image.name, list(image.keys))
                self.images.append(entry)
            entry.signature = entry.signature or image.signature
            entry.splits = image.splits | entry.splits

    def save(self) -> None:
        """Write the registry to the output directory."""
        document = {"images": [msgspec.structs.asdict(image) for image in self.images]}
        self._output_directory.write_file(IMAGE_REGISTRY_FILE, json.dumps(document).encode())


def _match_entries(
    keys_by_name: Mapping[str, Sequence[str]], keys_by_entry: Mapping[RegisteredImage, Sequence[str]]
) -> dict[str, RegisteredImage]:
    """Pair names and entries that have a key in common, one to one. Duplicates keep their own entries."""
    entries_by_key = defaultdict(list)
    for entry, keys in keys_by_entry.items():
        for key in keys:
            entries_by_key[key].append(entry)
    matches: dict[str, RegisteredImage] = {}
    unmatched_entries = set(keys_by_entry)
    for requires_same_name, (name, keys) in itertools.product((True, False), keys_by_name.items()):
        for entry in itertools.chain.from_iterable(entries_by_key[key] for key in keys):
            is_available = name not in matches and entry in unmatched_entries
            if is_available and (entry.name == name or not requires_same_name):
                matches[name] = entry
                unmatched_entries.remove(entry)
                break
    return matches


def _allocate_id(key: str, used_ids: set[int]) -> int:
    """Return the first ID in the hash sequence of `key` that is not in `used_ids`, and add it there."""
    digests = (hashlib.sha256(f"{key} {attempt}".encode()).digest() for attempt in itertools.count())
    image_ids = (int.from_bytes(digest) % 2**IMAGE_ID_BIT_COUNT for digest in digests)
    image_id = next(image_id for image_id in image_ids if image_id not in used_ids)
    used_ids.add(image_id)
    return image_id


def _migrate_entries(document: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Convert the registry of release 0.1.0, which has a table by image name for each attribute."""
    splits_by_fraction = document.get("sides", {})
    return [
        {
            "id": image_id,
            "name": name,
            "signature": document.get("sketches", {}).get(name, ""),
            "splits": {
                fraction: splits[name] for fraction, splits in splits_by_fraction.items() if name in splits
            },
        }
        for name, image_id in document.get("ids", {}).items()
    ]
