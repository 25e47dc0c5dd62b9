"""Encoding and reading of the class and instance maps in an output directory."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cosegment.core.run_length import RunLengthArray
from cosegment.output.manifest import Manifest
from cosegment.pipeline.job import ImageResult
from cosegment.pipeline.records import MaskRecord
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.codecs import encode_image, read_header
from cosegment.storage.images.label_png import decode_label_map, encode_class_map
from cosegment.storage.images.limits import ImageSize
from cosegment.storage.output.directory import INSTANCES_DIRECTORY, OutputDirectory, get_relative_mask_path
from cosegment.tasks.instances.extraction import MAX_INSTANCE_ID, Instances, label_components
from cosegment.tasks.numerics.arrays import resize_nearest


def get_full_size_instances(record: MaskRecord, class_names: Mapping[int, str]) -> Instances:
    """Return the instances of `record` at the resolution of its mask.

    If it has none, each connected component becomes an instance of the first class in `class_names`.
    """
    if record.instances and record.instances.class_ids.any():
        return record.instances.restrict_to_mask(record.pixels)
    return Instances.from_components(record.pixels, min(class_names), record.confidence)


def encode_instance_files(instances: Instances, class_names: Mapping[int, str]) -> tuple[bytes, bytes]:
    """Encode the PNG files for classes/ and instances/, in that order."""
    runs = RunLengthArray.from_array(instances.instance_map)  # One lookup per run is faster than per pixel.
    class_map = replace(runs, values=instances.class_ids[runs.values]).to_array()
    return encode_class_map(class_map, class_names), encode_image(instances.instance_map)


def read_instance_files(
    output_directory: OutputDirectory, manifest: Manifest, image: ImageResult, mask: np.ndarray
) -> Instances:
    """Read the instances of an image from an output directory.

    Parameters
    ----------
    output_directory : OutputDirectory
        The directory to read.
    manifest : Manifest
        Its manifest, which provides the class names.
    image : ImageResult
        The image's entry in `manifest`.
    mask : ndarray of shape (H, W), bool
        The current foreground mask, which the user may have edited.

    Returns
    -------
    Instances
        The instances, adjusted to `mask`. A component that overlaps none of them is a new instance.
    """
    instances = _decode_listed_instances(output_directory, image) if image.instances else None
    if instances:
        instances = _add_painted_instances(instances, mask)
    record = MaskRecord(mask, image.confidence, True, instances)
    return get_full_size_instances(record, manifest.get_class_names(image.group))


def read_generated_size(output_directory: OutputDirectory, name: str) -> ImageSize | None:
    """Return the height and width of image `name` from its instance map, unless that is edited or missing."""
    relative_path = get_relative_mask_path(name, INSTANCES_DIRECTORY)
    if not output_directory.is_unmodified(relative_path):
        return None
    file = File.from_path(output_directory.get_path(relative_path))
    with file.open() as stream:
        size, _ = read_header(stream, file.display_path)
    return size


def _add_painted_instances(instances: Instances, mask: np.ndarray) -> Instances:
    """Add an instance, with the class of the nearest one, for each component of `mask` that overlaps none."""
    has_instance = resize_nearest(instances.instance_map, mask.shape) > 0
    if not (mask & ~has_instance).any():
        return instances
    components = label_components(mask)
    is_painted = mask & ~np.isin(components, components[has_instance])
    _, first_pixels, component_indices = np.unique(
        components[is_painted], return_index=True, return_inverse=True
    )
    filled = instances.restrict_to_mask(mask)
    new_class_ids = filled.to_class_map()[is_painted][first_pixels]
    instance_map = filled.instance_map.copy()
    instance_map[is_painted] = np.minimum(len(instances.class_ids) + component_indices, MAX_INSTANCE_ID)
    class_ids = np.concatenate([instances.class_ids, new_class_ids])
    confidence = np.concatenate([instances.confidence, np.ones(len(new_class_ids), np.float32)])
    return Instances(instance_map, class_ids, confidence)


def _decode_listed_instances(output_directory: OutputDirectory, image: ImageResult) -> Instances | None:
    """Decode an image's instance map, keeping the IDs that `image` lists. Return None if none remains."""
    file = File.from_path(output_directory.get_path(get_relative_mask_path(image.name, INSTANCES_DIRECTORY)))
    runs = RunLengthArray.from_array(decode_label_map(file.read_bytes(), file.display_path))
    run_ids = runs.values.astype(np.uint16)
    id_count = 1 + max(int(run_ids.max()), *(instance["number"] for instance in image.instances))
    class_ids = np.zeros(id_count, np.uint8)
    confidences = np.zeros(id_count, np.float32)
    for instance in image.instances:
        class_ids[instance["number"]] = instance["class"]
        confidences[instance["number"]] = instance["confidence"]
    listed_ids = run_ids * (class_ids > 0)[run_ids]
    if not listed_ids.any():
        return None
    return Instances(replace(runs, values=listed_ids).to_array(), class_ids, confidences)
