"""Recording of the classes of an output directory's current run, before another run replaces it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.output.class_registry import (
    SOLE_CLASS_ID,
    Anchor,
    ClassRegistry,
    RegisteredClass,
    find_class_id,
    sample_anchors,
)
from cosegment.output.manifest import Manifest
from cosegment.pipeline.job import Job, JobEntry, get_primary_identities
from cosegment.storage.annotations.alignment import FOREGROUND
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.label_png import decode_label_map, read_embedded_class_names
from cosegment.storage.output.corrections import CORRECTION_DIRECTORIES, ORPHAN_DIRECTORY
from cosegment.storage.output.directory import CLASSES_DIRECTORY, compute_file_digest, get_relative_mask_path

MAX_ANCHOR_IMAGES = 64  # For each class and group. It bounds the size of the registry and the decoding time.
MAX_ABSENT_ANCHOR_KEYS = 2 * MAX_ANCHOR_IMAGES  # Of images that have left the run. An image has two keys.


def register_classes(registry: ClassRegistry, manifest: Manifest) -> None:
    """Record the name and the ID that each class has in `manifest`."""
    is_discovered = bool(manifest.request.objects)
    identities = manifest.get_class_identities()
    for class_id, identity in get_primary_identities(identities).items():
        anchors = registry.classes[identity].anchors if identity in registry.classes else {}
        registry.classes[identity] = RegisteredClass(
            manifest.classes[class_id], class_id, is_discovered, anchors
        )
    if not manifest.class_identities:
        # Release 0.1.0 stored the names of the current classes twice.
        for identity, record in list(registry.classes.items()):
            if identity not in identities and record.name in manifest.classes.values():
                del registry.classes[identity]


def register_anchors(registry: ClassRegistry, manifest: Manifest, job: Job | None, output_path: Path) -> None:
    """Record anchors of the classes of `manifest`. Its `job` is None if the store is missing."""
    identities = get_primary_identities(manifest.get_class_identities())
    anchors: dict[int, dict[str, list[Anchor]]] = {class_id: {} for class_id in identities}
    image_counts = Counter[tuple[str, int]]()
    entries = {entry.name: entry for entry in job.entries} if job else {}
    annotated_entries = {name: entry for name, entry in entries.items() if entry.input_annotation.type}
    # Prefer the images that a model is fitted to, since only those determine the clusters.
    for image in sorted(manifest.photos, key=lambda image: (bool(image.preview), image.display_key)):
        class_ids = identities.keys() & manifest.groups.get(image.group, ())
        if not annotated_entries:
            class_ids &= {instance["class"] for instance in image.instances}
        if all(image_counts[image.group, class_id] >= MAX_ANCHOR_IMAGES for class_id in class_ids):
            continue
        if not image.mask or (annotated_entries and image.name not in annotated_entries):
            continue
        image_keys = [str(image.picture), *([entries[image.name].content_key] if entries else [])]
        with suppress(CosegmentError):  # The user may have deleted the file.
            if annotated_entries:
                class_map = load_annotated_class_map(annotated_entries[image.name])
            else:
                file = File.from_path(output_path / get_relative_mask_path(image.name, CLASSES_DIRECTORY))
                class_map = decode_label_map(file.read_bytes(), file.display_path)
            for class_id in class_ids:
                if (
                    image_counts[image.group, class_id] < MAX_ANCHOR_IMAGES
                    and (class_mask := class_map == class_id).any()
                ):
                    anchors[class_id] |= dict.fromkeys(image_keys, sample_anchors(class_mask))
                    image_counts[image.group, class_id] += 1

    run_keys = {str(image.picture) for image in manifest.photos} | {
        entry.content_key for entry in entries.values()
    }
    for class_id, identity in identities.items():
        record = registry.classes[identity]
        absent_anchors = (item for item in record.anchors.items() if item[0] not in run_keys)
        record.anchors = anchors[class_id] | dict(islice(absent_anchors, MAX_ABSENT_ANCHOR_KEYS))


def bind_correction_classes(registry: ClassRegistry, manifest: Manifest | None, output_path: Path) -> None:
    """Record the class identities of each new correction file, which belongs to the run of `manifest`."""
    identities = get_primary_identities(manifest.get_class_identities()) if manifest else {}
    ids_by_name = get_ids_by_name(manifest) if manifest else {}
    bindings = {}
    for directory in (*CORRECTION_DIRECTORIES, ORPHAN_DIRECTORY):
        for path in (output_path / directory).rglob("*.png") if registry.classes else ():
            digest = compute_file_digest(path)
            if digest in registry.corrections:
                bindings[digest] = registry.corrections[digest]
            elif identities:
                class_ids = {name: find_class_id(name, ids_by_name) for name in _iter_used_class_names(path)}
                bindings[digest] = {
                    name: identities[class_id]
                    for name, class_id in class_ids.items()
                    if class_id in identities
                }
    registry.corrections = bindings


def get_ids_by_name(manifest: Manifest) -> dict[str, int]:
    """Return the class IDs of a run by name. A discovered class also has its default name."""
    default_ids = {
        f"object {class_id}": class_id for class_id in manifest.classes if manifest.request.objects
    }
    return default_ids | {name: class_id for class_id, name in manifest.classes.items()}


def load_annotated_class_map(entry: JobEntry, is_single_class: bool = False) -> np.ndarray:
    """Return the class IDs (H, W) of an image's input annotation, with its bounding boxes filled.

    If `is_single_class` is true, the foreground is `SOLE_CLASS_ID`.
    """
    annotation = entry.input_annotation
    if annotation.instances is None:
        assert annotation.seeds
        return (annotation.seeds.load() == FOREGROUND) * np.int16(SOLE_CLASS_ID)
    instances = annotation.instances.load()
    class_map = instances.class_map.astype(np.int16)
    for _, class_id, left, top, right, bottom in sorted(
        instances.boxes.tolist(), key=_get_box_area, reverse=True
    ):
        class_map[top:bottom, left:right] = class_id
    return (class_map > 0) * np.int16(SOLE_CLASS_ID) if is_single_class else class_map


def _get_box_area(box: list[int]) -> int:
    """Return the area of a row of `InstanceAnnotation.boxes`."""
    *_, left, top, right, bottom = box
    return (right - left) * (bottom - top)


def _iter_used_class_names(path: Path) -> Iterator[str]:
    """Yield the names of the classes that have pixels in a correction file, or in the mask that it embeds."""
    from cosegment.storage.annotations.embedded_mask import read_unverified_mask_png

    with suppress(CosegmentError):
        content = File.from_path(path).read_bytes()
        mask_png = read_unverified_mask_png(content) or content
        if class_names := read_embedded_class_names(mask_png):
            values = np.unique(decode_label_map(mask_png, str(path))).tolist()
            yield from (class_names[value] for value in values if value in class_names)
