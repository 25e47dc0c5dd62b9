"""Parsing of LabelMe JSON, which has one file of shapes per image."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from cosegment.core.errors import CosegmentError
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
    VOID_ID,
    Category,
    LabelMap,
    ShapeMode,
    get_raster_dtype,
    normalize_class_name,
)
from cosegment.storage.images.codecs import decode_grayscale
from cosegment.storage.images.limits import ImageSize

STROKE_RADIUS_FRACTION = 0.008  # Of the longer image edge. This approximates a typical brush.

_RESERVED_IDS = {"_background_": 0, "__ignore__": VOID_ID}  # LabelMe's names for holes and void regions.
_STROKE_TYPES = ("point", "points", "line", "linestrip")


@dataclass(frozen=True)
class LabelMeAnnotation:
    """The LabelMe shapes of one image.

    Attributes
    ----------
    display_path : str
        Path of the JSON file, for messages.
    image_file_name : str
        File name of the image when it was annotated.
    height, width : object
        Unvalidated values of "imageHeight" and "imageWidth".
    shapes : list of dict
        Shapes in drawing order.
    """

    display_path: str
    image_file_name: str
    height: Any
    width: Any
    shapes: list[dict[str, Any]]

    def to_label_map(
        self, image_size: ImageSize, skip_log: SkippedAnnotationLog, shape_mode: ShapeMode
    ) -> LabelMap:
        """Convert to a label map with one region for each shape or group of shapes.

        Later shapes occlude earlier ones, as in LabelMe's export. `image_size` applies if the file
        stores no size.
        """
        region_ids_by_group: dict[tuple[str, str], int] = {}
        drawn_shapes = []
        categories = {}
        boxes = {}
        box_points = []
        stroke_ids = set()
        with translate_parse_errors(self.display_path):
            size = parse_image_size(self.height, self.width, self.display_path) or image_size
            for region_id, shape in enumerate(self.shapes, 1):
                class_name = parse_identifier(shape["label"])
                class_key = normalize_class_name(class_name)
                is_stroke = _is_stroke(shape)
                if is_stroke and shape_mode == "areas":
                    skip_log.add(_describe_shape(shape, self.display_path), "it has no area")
                    continue
                is_drawn_box = shape_mode == "drawn" and _get_shape_type(shape) == "rectangle"
                is_box = is_drawn_box or (shape_mode == "boxes" and not is_stroke)
                if shape.get("group_id") is not None and not (is_box or is_stroke):
                    group_key = class_key, parse_identifier(shape["group_id"])
                    region_id = region_ids_by_group.setdefault(group_key, region_id)
                region_id = _RESERVED_IDS.get(class_key, region_id)
                if region_id > 0:
                    categories[region_id] = Category(class_name)
                if is_box and region_id > 0:
                    box_points.append(_compute_bounding_points(shape, size))
                    boxes[region_id] = compute_normalized_box(box_points[-1], size)
                else:
                    drawn_shapes.append((region_id, shape))
                if is_stroke:
                    stroke_ids.add(region_id)
            validate_pixel_units(box_points)

        def rasterize_regions(values: Mapping[int, int], fill_value: int) -> np.ndarray:
            """Draw the shapes in order. A malformed shape is an error only if its region is in `values`."""
            dtype = get_raster_dtype(values, fill_value)
            canvas = Image.new("L" if dtype == np.uint8 else "I", size[::-1], fill_value)
            for region_id, shape in drawn_shapes:
                if _is_stroke(shape) and region_id not in values:
                    continue
                shape_name = _describe_shape(shape, self.display_path)
                try:
                    with translate_parse_errors(shape_name):
                        self._draw_shape(canvas, shape, values.get(region_id, fill_value))
                except CosegmentError:
                    if region_id in values:
                        raise
                    skip_log.add(shape_name, "it cannot be drawn")
            return np.array(canvas, dtype)

        return LabelMap(
            self.display_path,
            categories,
            rasterize_regions,
            has_instance_ids=True,
            boxes=boxes,
            stroke_ids=frozenset(stroke_ids),
        )

    def _draw_shape(self, canvas: Image.Image, shape: dict[str, Any], value: int) -> None:
        """Fill `shape` with `value` on `canvas`."""
        points = parse_points(shape["points"], (canvas.height, canvas.width))
        draw = ImageDraw.Draw(canvas)
        match _get_shape_type(shape):
            case "polygon" | "oriented_rectangle" | "rotation" | "quadrilateral":
                draw.polygon(points.ravel().tolist(), fill=value, outline=value)
            case "rectangle":
                draw.rectangle([*points.min(axis=0), *points.max(axis=0)], fill=value)
            case "circle":
                center, perimeter_point = points
                draw.circle(center.tolist(), float(np.linalg.norm(perimeter_point - center)), fill=value)
            case "mask":
                mask = decode_grayscale(base64.b64decode(shape["mask"]), self.display_path) > 0
                canvas.paste(value, (int(points[0, 0]), int(points[0, 1])), Image.fromarray(mask))
            case shape_type if shape_type in _STROKE_TYPES:
                radius = max(1, round(STROKE_RADIUS_FRACTION * max(canvas.size)))
                for point in points.tolist():
                    draw.circle(point, radius, fill=value)
                if shape_type.startswith("line"):
                    draw.line(points.ravel().tolist(), fill=value, width=2 * radius)
            case shape_type:
                raise ValueError(f"unknown shape type {shape_type!r}")


def is_labelme_document(document: Any) -> bool:
    """Return whether parsed JSON has the top-level key of the LabelMe format."""
    return isinstance(document, dict) and "shapes" in document


def parse_labelme_document(
    document: dict[str, Any], display_path: str, skip_log: SkippedAnnotationLog
) -> LabelMeAnnotation:
    """Extract the usable shapes from `document`, without the copy of the image that it may contain."""
    shapes = []
    with translate_parse_errors(display_path):
        for shape in document["shapes"]:
            if _get_shape_type(shape) == "polygon" and len(shape.get("points") or ()) < 3:
                skip_log.add(_describe_shape(shape, display_path), "it has no area")
            else:
                shapes.append(shape)
    has_only_reserved_areas = all(
        normalize_class_name(str(shape.get("label"))) in _RESERVED_IDS and not _is_stroke(shape)
        for shape in shapes
    )
    if has_only_reserved_areas:
        skip_log.add(display_path, "it has no shapes of any class")
        shapes = []
    image_file_name = str(document.get("imagePath") or "")
    return LabelMeAnnotation(
        display_path, image_file_name, document.get("imageHeight"), document.get("imageWidth"), shapes
    )


def _compute_bounding_points(shape: dict[str, Any], size: ImageSize) -> np.ndarray:
    """Return (n_points, 2) coordinates that have the same bounding box as `shape`."""
    points = parse_points(shape["points"], size)
    if _get_shape_type(shape) != "circle":
        return points
    radius = np.linalg.norm(points[1] - points[0])
    return points[0] + radius * np.array([[-1], [1]])


def _describe_shape(shape: dict[str, Any], display_path: str) -> str:
    """Return the file, type and class of `shape`, for messages."""
    return f"{display_path}, the {_get_shape_type(shape)} {shape.get('label')!r}"


def _is_stroke(shape: dict[str, Any]) -> bool:
    """Return whether `shape` consists of lines or points."""
    return _get_shape_type(shape) in _STROKE_TYPES


def _get_shape_type(shape: dict[str, Any]) -> str:
    """Return the lowercase "shape_type", which defaults to "polygon"."""
    return parse_identifier(shape.get("shape_type") or "polygon").lower()
