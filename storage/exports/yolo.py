"""Export in the YOLO segmentation format: images, polygon labels and `data.yaml`."""

import itertools
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import yaml
from scipy.spatial import KDTree

from cosegment.storage.exports.polygons import trace_polygons
from cosegment.storage.exports.sample import SPLIT_NAMES, ExportInstance, ExportSample, encode_jpegs
from cosegment.storage.images.source import MAX_NAME_BYTES, normalize_filename
from cosegment.storage.output.directory import YOLO_DIRECTORY, OutputDirectory

SUBPIXEL_OFFSET = 0.25  # Pixels. A vertex then maps to the same pixel whether a reader rounds or truncates.


def write_yolo_dataset(
    output_directory: OutputDirectory, samples: Iterable[ExportSample], use_split_directories: bool
) -> Path:
    """Write a YOLO dataset.

    Parameters
    ----------
    output_directory : OutputDirectory
        Directory that receives `yolo/`.
    samples : iterable of ExportSample
        Images, each with a `split_name`.
    use_split_directories : bool
        If True, each split has a subdirectory, which all readers support. If False, the images share one
        directory, and a text file lists each split.

    Returns
    -------
    Path
        Path of the dataset directory.
    """

    def generate_files() -> Iterator[tuple[str, bytes]]:
        class_names: dict[int, str] = {}
        used_stems: set[str] = set()
        labels_by_stem: dict[str, list[tuple[int, str]]] = {}
        lines_by_split: defaultdict[str, list[str]] = defaultdict(list)
        for sample, jpeg in encode_jpegs(samples):
            class_names |= sample.class_names
            stem = _reserve_unique_stem(sample.name, used_stems)
            if use_split_directories:
                stem = posixpath.join(sample.split_name, stem)
            lines_by_split[sample.split_name].append(f"./images/{stem}.jpg\n")
            labels_by_stem[stem] = [
                (instance.class_id, _format_polygon(instance, sample.size)) for instance in sample.instances
            ]
            yield f"{YOLO_DIRECTORY}/images/{stem}.jpg", jpeg

        if use_split_directories:
            split_paths = {split_name: f"images/{split_name}" for split_name in SPLIT_NAMES}
        else:
            split_paths = {split_name: f"{split_name}.txt" for split_name in SPLIT_NAMES}
            for split_name, path in split_paths.items():
                yield f"{YOLO_DIRECTORY}/{path}", os.fsencode("".join(lines_by_split[split_name]))

        # YOLO class indices start at 0. If there is only one class, its index is 0 regardless of its ID.
        first_class_id = min(class_names) if len(class_names) == 1 else 1
        for stem, labels in labels_by_stem.items():
            lines = (f"{class_id - first_class_id} {polygon}\n" for class_id, polygon in labels)
            yield f"{YOLO_DIRECTORY}/labels/{stem}.txt", "".join(lines).encode()
        yield f"{YOLO_DIRECTORY}/data.yaml", _encode_configuration(split_paths, class_names, first_class_id)

    return output_directory.replace_directory(YOLO_DIRECTORY, generate_files())


def _encode_configuration(
    split_paths: dict[str, str], class_names: dict[int, str], first_class_id: int
) -> bytes:
    """Return the content of `data.yaml`, with placeholder names for unused class indices."""
    class_ids = range(first_class_id, max(class_names, default=0) + 1)
    names = [class_names.get(class_id, f"unused {index}") for index, class_id in enumerate(class_ids)]
    configuration = {**split_paths, "task": "segment", "nc": len(names), "names": names}
    return yaml.safe_dump(configuration, sort_keys=False, allow_unicode=True).encode()


def _format_polygon(instance: ExportInstance, image_size: tuple[int, ...]) -> str:
    """Return an instance's polygon as x and y coordinates, normalized by `image_size` (height, width).

    The format allows one polygon per instance, so a zero-width bridge joins each further connected component
    to the nearest vertex of the path.
    """
    path, *components = sorted(trace_polygons(instance.cropped_mask), key=len, reverse=True)
    for component in components:
        distances, path_indices = KDTree(path).query(component)
        nearest_index = distances.argmin()
        anchor_index = path_indices[nearest_index]
        loop = np.roll(component, -nearest_index, axis=0)
        path = np.r_[path[: anchor_index + 1], loop, loop[:1], path[anchor_index:]]
    coordinates = (np.add(path, (instance.box.left, instance.box.top)) + SUBPIXEL_OFFSET) / image_size[::-1]
    return " ".join(f"{coordinate:.6f}" for coordinate in coordinates.flat)


def _reserve_unique_stem(name: str, used_stems: set[str]) -> str:
    """Flatten `name` to a file stem that is not in `used_stems`, and add its normalized form to them."""
    base_stem = name.replace("/", "_").encode()[-MAX_NAME_BYTES:].decode(errors="ignore")
    stem = base_stem
    suffix_numbers = itertools.count(2)
    while normalize_filename(stem) in used_stems:
        stem = f"{base_stem}-{next(suffix_numbers)}"
    used_stems.add(normalize_filename(stem))
    return stem
