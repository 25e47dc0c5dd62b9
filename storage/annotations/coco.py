"""Parsing of COCO JSON: polygons, run-length encodings (RLE) and bounding boxes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from cosegment.core.run_length import RunLengthArray
from cosegment.storage.annotations.class_names import is_background_name
from cosegment.storage.annotations.parsing import (
    compute_normalized_box,
    parse_identifier,
    parse_image_size,
    parse_points,
    translate_parse_errors,
    validate_pixel_units,
)
from cosegment.storage.annotations.skip_log import SkippedAnnotationLog
from cosegment.storage.annotations.types import (
    Category,
    LabelMap,
    ShapeMode,
    distinguish_similar_names,
    get_raster_dtype,
)
from cosegment.storage.images.limits import ImageSize

# Each character of a compressed RLE holds five data bits and a continuation flag.
_RLE_DATA_BITS = 5
_RLE_DATA_MASK = 0x1F
_RLE_SIGN_BIT = 0x10
_RLE_CONTINUATION_BIT = 0x20
_RLE_MAX_SHIFT = 35  # Bits. No valid run length needs more.


@dataclass(frozen=True)
class CocoAnnotation:
    """The COCO annotations of one image.

    Attributes
    ----------
    display_path : str
        Path of the JSON file, for messages.
    image_file_name : str
        File name of the annotated image.
    image_record : dict
        The image's entry in "images".
    shapes : list of dict
        The image's entries in "annotations".
    categories : mapping of str to Category
        The class of each category ID.
    """

    display_path: str
    image_file_name: str
    image_record: dict[str, Any]
    shapes: list[dict[str, Any]]
    categories: Mapping[str, Category]

    @property
    def has_keypoints(self) -> bool:
        """Whether all shapes belong to the keypoint task, which repeats some of the instances."""
        return all("keypoints" in shape for shape in self.shapes)

    def to_label_map(
        self, image_size: ImageSize, skip_log: SkippedAnnotationLog, shape_mode: ShapeMode
    ) -> LabelMap:
        """Convert to a label map with one region for each shape.

        Only the requested regions are rasterized, so other shapes cannot occlude them. `image_size`
        applies if the file stores no size.
        """
        location = self.display_path
        if self.image_file_name:
            location += f", image {self.image_file_name}"
        shapes = dict(enumerate(self.shapes, 1))
        with translate_parse_errors(location):
            record = self.image_record
            size = parse_image_size(record.get("height"), record.get("width"), location) or image_size
            categories = {region_id: self._get_category(shape) for region_id, shape in shapes.items()}
            boxes = {
                region_id: compute_normalized_box(_compute_box_corners(shape, size), size)
                for region_id, shape in shapes.items()
                if shape_mode == "boxes" or (shape_mode == "drawn" and _is_box(shape))
            }
            validate_pixel_units(
                [_list_coordinates(shape, region_id in boxes) for region_id, shape in shapes.items()]
            )
            crowd_ids = frozenset(region_id for region_id, shape in shapes.items() if _is_crowd(shape))

        def rasterize_regions(values: Mapping[int, int], fill_value: int) -> np.ndarray:
            """Draw smaller regions over larger ones, since COCO defines no drawing order."""
            canvas = np.full(size, fill_value, get_raster_dtype(values, fill_value))
            masks = {}
            areas = {}
            for region_id in sorted(values.keys() & (shapes.keys() - boxes.keys())):
                shape = shapes[region_id]
                shape_name = f"{location}, annotation {shape.get('id', region_id)}"
                with translate_parse_errors(shape_name):
                    mask = RunLengthArray.from_array(_decode_segmentation(shape.get("segmentation"), size))
                masks[region_id] = mask
                areas[region_id] = int(mask.lengths @ mask.values)
                if not areas[region_id]:
                    skip_log.add(shape_name, "it has no area")
            for region_id in sorted(masks, key=lambda region_id: -areas[region_id]):
                canvas[masks[region_id].to_array()] = values[region_id]
            return canvas

        display_path = f"{self.display_path} ({self.image_file_name})"
        return LabelMap(
            display_path,
            categories,
            rasterize_regions,
            has_instance_ids=True,
            boxes=boxes,
            crowd_ids=crowd_ids,
        )

    def _get_category(self, shape: dict[str, Any]) -> Category:
        """Return the class of `shape`. An unlisted category is named after its ID."""
        category_id = parse_identifier(shape["category_id"])
        default = Category(category_id, int(category_id) if category_id.isdecimal() else None)
        return self.categories.get(category_id, default)


def is_coco_document(document: Any) -> bool:
    """Return whether parsed JSON has a top-level key of the COCO format."""
    return isinstance(document, dict) and ("annotations" in document or "images" in document)


def has_coco_shapes(document: dict[str, Any]) -> bool:
    """Return False for the COCO tasks without boxes or masks: captions, tags, panoptic and image info."""
    shapes = document.get("annotations")
    if not shapes or not isinstance(shapes, list):
        return "annotations" in document
    return any(not isinstance(shape, dict) or "bbox" in shape or "segmentation" in shape for shape in shapes)


def parse_coco_document(
    document: dict[str, Any], display_path: str, skip_log: SkippedAnnotationLog
) -> Iterator[CocoAnnotation]:
    """Yield the annotations of each listed image. Those of unlisted images are added to `skip_log`."""
    with translate_parse_errors(display_path):
        image_records = {parse_identifier(record["id"]): record for record in document["images"]}
        if len(image_records) < len(document["images"]):
            raise ValueError("two images have the same id")
        categories = _parse_categories(document)
        shapes_by_image = defaultdict(list)
        for shape in document["annotations"]:
            shapes_by_image[parse_identifier(shape["image_id"])].append(shape)
        if shapes_by_image and not shapes_by_image.keys() & image_records.keys():
            raise ValueError("no annotation has the id of an image")
        for image_id in sorted(shapes_by_image.keys() - image_records.keys()):
            skip_log.add(
                f"{display_path}, the annotations of image {image_id}", "the file lists no such image"
            )
        for image_id, record in image_records.items():
            file_name = parse_identifier(record["file_name"])
            yield CocoAnnotation(display_path, file_name, record, shapes_by_image[image_id], categories)


def _parse_categories(document: dict[str, Any]) -> dict[str, Category]:
    """Return the classes by category ID. An unlisted category is named after its ID.

    If the IDs start at 0, all class IDs are one higher, because class 0 is the background. An unused category
    0 does not count if it stands for the background, or for the supercategory as in Roboflow's exports.
    """
    entries = document.get("categories") or []
    used_ids = {
        parse_identifier(shape["category_id"]) for shape in document["annotations"] if "category_id" in shape
    }
    names = {category_id: category_id for category_id in used_ids}
    names |= {parse_identifier(entry["id"]): parse_identifier(entry["name"]) for entry in entries}
    if "0" in names.keys() - used_ids:
        is_supercategory = any(
            entry.get("supercategory") == names["0"] and parse_identifier(entry["id"]) != "0"
            for entry in entries
        )
        if is_supercategory or is_background_name(names["0"]):
            del names["0"]
    offset = int("0" in names)
    categories = {
        key: Category(name, int(key) + offset, category_id=int(key)) if key.isdecimal() else Category(name)
        for key, name in names.items()
    }
    return distinguish_similar_names(categories)


def _is_crowd(shape: dict[str, Any]) -> bool:
    """Return whether `shape` is a crowd. CVAT, which adds "attributes", flags every brush mask."""
    return shape.get("iscrowd") in (1, "1") and "attributes" not in shape


def _lacks_segmentation(shape: dict[str, Any]) -> bool:
    """Return whether "segmentation" is missing or empty."""
    return shape.get("segmentation") in (None, [], [[]], {})


def _list_coordinates(shape: dict[str, Any], is_box: bool) -> np.ndarray:
    """Return coordinates that reveal the unit of `shape`. An RLE is in pixels, so it yields a large one."""
    coordinates = shape.get("bbox") if is_box and shape.get("bbox") else shape.get("segmentation")
    try:
        return np.hstack(coordinates or []).astype(float)
    except TypeError, ValueError:  # A malformed segmentation is reported if its class is selected.
        return np.array([math.inf])


def _is_box(shape: dict[str, Any]) -> bool:
    """Return whether `shape` is only a box. COCO Annotator adds a polygon to boxes, but sets "isbbox"."""
    return bool(shape.get("bbox")) and (_lacks_segmentation(shape) or shape.get("isbbox") is True)


def _compute_box_corners(shape: dict[str, Any], size: ImageSize) -> np.ndarray:
    """Return [[left, top], [right, bottom]] from "bbox", or else from the segmentation.

    CVAT rotates a box about its center, by "attributes.rotation" degrees. The result then encloses that box.
    """
    if shape.get("bbox"):
        if np.size(shape["bbox"]) != 4:
            raise ValueError(f"bbox must be [x, y, width, height]; got {shape['bbox']}")
        top_left, extent = parse_points(shape["bbox"], size)
        attributes = shape.get("attributes")
        rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
        if rotation and extent.all() and _lacks_segmentation(shape):
            angle = math.radians(float(rotation))
            center = top_left + extent / 2
            extent = np.abs(extent * math.cos(angle)) + np.abs(extent[::-1] * math.sin(angle))
            top_left = center - extent / 2
        return parse_points([top_left, top_left + extent], size)
    points = np.argwhere(_decode_segmentation(shape.get("segmentation"), size))[:, ::-1]
    return np.array([points.min(0), points.max(0) + 1]) if len(points) else np.zeros((2, 2))


def _decode_segmentation(segmentation: Any, size: ImageSize) -> np.ndarray:
    """Convert an RLE, a polygon or a list of polygons to a boolean mask of shape `size`."""
    if not segmentation:
        raise ValueError("an annotation has no segmentation")
    if isinstance(segmentation, dict):
        return _decode_rle(segmentation, size)
    if not isinstance(segmentation[0], list):  # A single polygon without the enclosing list.
        segmentation = [segmentation]
    vertex_arrays = [parse_points(polygon, size) for polygon in segmentation]
    polygons = [vertices.ravel().tolist() for vertices in vertex_arrays if len(vertices) >= 3]
    if not polygons:
        return np.zeros(size, bool)
    return _decode_rle(coco_mask.merge(coco_mask.frPyObjects(polygons, *size)), size)


def _decode_rle(rle: dict[str, Any], size: ImageSize) -> np.ndarray:
    """Decode a column-major RLE whose first run is background.

    pycocotools is not used here, because it pads an incomplete RLE with uninitialized memory.
    """
    if tuple(int(length) for length in rle["size"]) != size:
        raise ValueError(f"the run lengths are for the size {rle['size']}, not {list(size)}")
    counts = rle["counts"]
    if isinstance(counts, str):
        counts = counts.encode()
    if isinstance(counts, bytes):
        counts = _decompress_run_lengths(counts)
    run_lengths = [int(count) for count in counts]
    if sum(run_lengths) != size[0] * size[1] or min(run_lengths) < 0:
        raise ValueError("the run lengths do not add up to the size of the image")
    is_foreground = np.arange(len(run_lengths)) % 2 == 1
    return np.repeat(is_foreground, run_lengths).reshape(size, order="F")


def _decompress_run_lengths(compressed: bytes) -> list[int]:
    """Decode COCO's variable-length signed integers. From the fourth on, each is a delta to run i - 2."""
    run_lengths: list[int] = []
    value = shift = 0
    for character in compressed:
        code = character - ord("0")
        if not 0 <= code < 64 or shift > _RLE_MAX_SHIFT:
            raise ValueError("the run lengths are corrupt")
        value |= (code & _RLE_DATA_MASK) << shift
        shift += _RLE_DATA_BITS
        if not code & _RLE_CONTINUATION_BIT:
            if code & _RLE_SIGN_BIT:
                value -= 1 << shift
            if len(run_lengths) > 2:
                value += run_lengths[-2]
            run_lengths.append(value)
            value = shift = 0
    return run_lengths
