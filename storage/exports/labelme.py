"""Export in the LabelMe polygon format."""

import json
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from cosegment.storage.exports.polygons import trace_polygons
from cosegment.storage.exports.sample import ExportSample, encode_jpegs
from cosegment.storage.output.directory import LABELME_DIRECTORY, OutputDirectory

LABELME_VERSION = "5.0.0"  # Version of the file format.


def write_labelme_dataset(output_directory: OutputDirectory, samples: Iterable[ExportSample]) -> Path:
    """Write `labelme/`, with a JPEG and a JSON file per image, and return its path."""

    def generate_files() -> Iterator[tuple[str, bytes]]:
        for sample, jpeg in encode_jpegs(samples):
            document = _encode_document(sample)
            yield f"{LABELME_DIRECTORY}/{sample.name}.jpg", jpeg
            yield f"{LABELME_DIRECTORY}/{sample.name}.json", document

    return output_directory.replace_directory(LABELME_DIRECTORY, generate_files())


def _encode_document(sample: ExportSample) -> bytes:
    """Return a sample's LabelMe JSON. The polygons of one instance share a group ID."""
    shapes = [
        {
            "label": instance.class_name,
            "points": np.add(polygon, (instance.box.left, instance.box.top)).tolist(),
            "group_id": instance.instance_id,
            "shape_type": "polygon",
            "flags": {},
        }
        for instance in sample.sort_instances_by_area()
        for polygon in trace_polygons(instance.cropped_mask)
    ]
    height, width = sample.size
    document: dict[str, object] = {
        "version": LABELME_VERSION,
        "flags": {},
        "shapes": shapes,
        "imageData": None,
        "imagePath": f"{posixpath.basename(sample.name)}.jpg",
        "imageHeight": height,
        "imageWidth": width,
    }
    return json.dumps(document).encode()
