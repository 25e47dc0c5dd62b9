"""Export in the COCO instance segmentation format."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from cosegment.core.errors import format_name_list
from cosegment.core.parallel import map_in_threads
from cosegment.storage.exports.sample import ExportInstance, ExportSample, encode_jpegs
from cosegment.storage.filesystem.urls import is_local_url
from cosegment.storage.output.directory import (
    COCO_DIRECTORY,
    COCO_FILE,
    COCO_UPRIGHT_DIRECTORY,
    OutputDirectory,
)

logger = logging.getLogger("cosegment")

DEFAULT_SPLIT_NAME = "default"  # The subset name of Datumaro and CVAT for a dataset without a split.
ANNOTATION_IDS_PER_IMAGE = 100_000  # An annotation ID is the image ID followed by a five-digit index,
ANNOTATION_ID_MODULUS = 2**53 - 111  # modulo the largest prime that JavaScript and float64 represent exactly.


def write_coco_file(output_directory: OutputDirectory, samples: Iterable[ExportSample]) -> Path:
    """Write `coco.json`, with one annotation per instance, and return its path.

    Masks are run-length encoded, which preserves holes and disconnected components exactly.

    The file refers to the original images. Some loaders apply the EXIF orientation and others ignore it, so
    no mask fits a rotated original in all of them. Such an image refers to an upright copy instead. The
    copies are part of a complete dataset, for loaders that reject paths outside the image directory.
    """
    samples = list(samples)
    orientations = map_in_threads(ExportSample.read_orientation, samples)
    rotated_names = {
        sample.name
        for sample, orientation in zip(samples, orientations, strict=True)
        if orientation in range(2, 9)
    }
    upright_directory = write_coco_dataset(
        output_directory, samples if rotated_names else (), COCO_UPRIGHT_DIRECTORY
    )
    if rotated_names:
        logger.warning(
            "%s refers to upright copies in %s for the images with an EXIF orientation: %s",
            COCO_FILE,
            upright_directory,
            format_name_list(sorted(rotated_names)),
        )

    document = _CocoDocument()
    category_names: dict[int, str] = {}
    for sample in samples:
        category_names |= _get_category_names(sample)
        is_rotated = sample.name in rotated_names
        document.add_sample(
            sample, _format_copy_path(sample, upright_directory) if is_rotated else sample.file_name
        )
    output_directory.write_file(COCO_FILE, document.to_json(category_names))
    return output_directory.path / COCO_FILE


def write_coco_dataset(
    output_directory: OutputDirectory, samples: Iterable[ExportSample], directory: str = COCO_DIRECTORY
) -> Path:
    """Write `directory`, with an image directory and an annotation file per split, and return its path."""

    def generate_files() -> Iterator[tuple[str, bytes]]:
        documents: defaultdict[str, _CocoDocument] = defaultdict(_CocoDocument)
        category_names: dict[int, str] = {}
        for sample, jpeg in encode_jpegs(samples):
            category_names |= _get_category_names(sample)
            documents[sample.split_name or DEFAULT_SPLIT_NAME].add_sample(sample, f"{sample.name}.jpg")
            yield f"{directory}/{_get_image_path(sample)}", jpeg
        # Datumaro, and thus CVAT, reserves category 0 for "no class", and drops its labels.
        id_offset = int(0 in category_names)
        for split_name, document in documents.items():
            content = document.to_json(category_names, id_offset)
            yield f"{directory}/annotations/instances_{split_name}.json", content

    return output_directory.replace_directory(directory, generate_files())


def _get_image_path(sample: ExportSample) -> str:
    """Return the path of a sample's JPEG within a dataset directory."""
    return f"images/{sample.split_name or DEFAULT_SPLIT_NAME}/{sample.name}.jpg"


def _format_copy_path(sample: ExportSample, dataset_directory: Path) -> str:
    """Return the path of a sample's JPEG in `dataset_directory`, relative to the root of the originals.

    The path is absolute if the originals are remote.
    """
    path = (dataset_directory / _get_image_path(sample)).resolve()
    if not is_local_url(sample.source_path):
        return str(path)
    image_root = Path(sample.source_path.rsplit("/", sample.name.count("/") + 1)[0] or "/")
    return os.path.relpath(path, image_root.resolve())


class _CocoDocument:
    """The image and annotation records of one COCO file."""

    def __init__(self) -> None:
        self.images: list[dict[str, object]] = []
        self.annotations: list[dict[str, Any]] = []

    def add_sample(self, sample: ExportSample, file_name: str) -> None:
        """Add an image record, and an annotation record for each instance."""
        height, width = sample.size
        self.images.append({"id": sample.image_id, "file_name": file_name, "height": height, "width": width})
        for index, instance in enumerate(sample.instances, 1):
            annotation: dict[str, object] = {
                "id": (sample.image_id * ANNOTATION_IDS_PER_IMAGE + index) % ANNOTATION_ID_MODULUS,
                "image_id": sample.image_id,
                "category_id": sample.category_ids.get(instance.class_name, instance.class_id),
                "segmentation": {"size": [height, width], "counts": _encode_rle(instance, height, width)},
                "area": int(np.count_nonzero(instance.cropped_mask)),
                "bbox": instance.box.xywh,
                "iscrowd": 0,
                "score": instance.confidence,
            }
            self.annotations.append(annotation)

    def to_json(self, category_names: dict[int, str], id_offset: int = 0) -> bytes:
        """Encode the document with the categories in `category_names`, and add `id_offset` to their IDs."""
        annotations = [
            record | {"category_id": record["category_id"] + id_offset} for record in self.annotations
        ]
        categories = [
            {"id": category_id + id_offset, "name": name, "supercategory": ""}
            for category_id, name in sorted(category_names.items())
        ]
        document = {
            "info": {"description": "Masks from Cosegment"},
            "licenses": [],
            "categories": categories,
            "images": self.images,
            "annotations": annotations,
        }
        return json.dumps(document).encode()


def _get_category_names(sample: ExportSample) -> dict[int, str]:
    """Return the names of the classes of `sample` by COCO category ID."""
    return {sample.category_ids.get(name, class_id): name for class_id, name in sample.class_names.items()}


def _encode_rle(instance: ExportInstance, height: int, width: int) -> str:
    """Return an instance's compressed, column-major COCO RLE. Only its bounding box's columns are scanned."""
    left, top, _, box_height = instance.box.xywh
    row_padding = (top, height - top - box_height)
    column_pixels = np.pad(instance.cropped_mask, (row_padding, (0, 0))).ravel(order="F")
    run_starts = left * height + np.flatnonzero(np.diff(column_pixels, prepend=False, append=False))
    run_lengths = np.trim_zeros(np.diff(run_starts, prepend=0, append=height * width), "b")
    rle = coco_mask.frPyObjects({"size": [height, width], "counts": run_lengths.tolist()}, height, width)
    return rle["counts"].decode()
