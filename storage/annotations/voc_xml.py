"""Parsing of PASCAL VOC XML, with the polygons and rotated boxes that annotation tools add to it."""

import math
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.object_list import MAX_OBJECT_LIST_BYTES, convert_object_list
from cosegment.storage.annotations.parsing import (
    parse_identifier,
    parse_image_size,
    translate_parse_errors,
    validate_pixel_units,
)
from cosegment.storage.annotations.skip_log import SkippedAnnotationLog
from cosegment.storage.annotations.types import LabelMap, ShapeMode
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.limits import ImageSize


@dataclass(frozen=True)
class VocAnnotation:
    """The objects in one XML file.

    Attributes
    ----------
    display_path : str
        Path of the XML file, for messages.
    image_file_name : str
        File name of the annotated image.
    height, width : float
        Unvalidated size of the image, or 0.
    shapes : list of dict
        Objects for `convert_object_list`.
    """

    display_path: str
    image_file_name: str
    height: float
    width: float
    shapes: list[dict[str, Any]]

    def to_label_map(
        self, image_size: ImageSize, skip_log: SkippedAnnotationLog, shape_mode: ShapeMode
    ) -> LabelMap:
        """Convert to a label map with one region for each object. `image_size` applies if it has no size."""
        with translate_parse_errors(self.display_path):
            size = parse_image_size(self.height, self.width, self.display_path) or image_size
        return convert_object_list(self.display_path, self.shapes, {}, size, skip_log, shape_mode)


def parse_voc_xml(file: File) -> VocAnnotation | None:
    """Parse the objects in `file`. Return None if it is valid XML but not a VOC annotation."""
    try:
        root = ElementTree.fromstring(file.read_bytes(MAX_OBJECT_LIST_BYTES))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise CosegmentError(f"{file.display_path}: not valid XML: {error}") from None
    if root.tag != "annotation":
        return None
    with translate_parse_errors(file.display_path):
        elements = [element for element in root.iterfind("object") if element.findtext("deleted") != "1"]
        validate_pixel_units(
            [_parse_corners(box) for element in elements for box in element.iterfind("bndbox")]
        )
        shapes = [_parse_object(element) for element in elements]
        height = float(root.findtext("size/height") or root.findtext("imagesize/nrows") or 0)
        width = float(root.findtext("size/width") or root.findtext("imagesize/ncols") or 0)
    image_file_name = (root.findtext("filename") or file.name).strip()
    return VocAnnotation(file.display_path, image_file_name, height, width, shapes)


def _parse_object(element: Element) -> dict[str, Any]:
    """Convert an <object> element to an object for `convert_object_list`."""
    polygons = [_parse_polygon(polygon) for polygon in element.iterfind("polygon")]
    shape: dict[str, Any] = {
        "category_id": parse_identifier(element.findtext("name", "")),
        "polygons": [vertices for vertices in polygons if len(vertices) >= 3],
        "isbbox": element.findtext("type") == "bounding_box",  # LabelMe XML stores a box as a polygon.
    }
    if (rotated_box := element.find("robndbox")) is not None:  # roLabelImg and LabelImg2.
        x, y, width, height, angle = _parse_numbers(rotated_box, "cx", "cy", "w", "h", "angle")
        shape["bbox"] = [x - width / 2, y - height / 2, width, height]
        shape["attributes"] = {"rotation": math.degrees(angle)}
    elif (box := element.find("bndbox")) is not None:
        start, end = np.sort(_parse_corners(box), axis=0)
        # Coordinates are one-based and inclusive. Tools write equal bounds for a click without a drag.
        shape["bbox"] = [*(start - 1), *np.where(end > start, end - start + 1, 0)]
        rotation = element.findtext("attributes/attribute[name='rotation']/value")  # CVAT.
        shape["attributes"] = {"rotation": rotation}
    elif shape["polygons"]:
        vertices = np.concatenate(shape["polygons"])
        shape["bbox"] = [*vertices.min(axis=0), *(np.ptp(vertices, axis=0) + 1)]
    else:
        raise ValueError(f"an object of {shape['category_id']} has neither a bndbox nor a polygon")
    return shape


def _parse_corners(box: Element) -> np.ndarray:
    """Return [[xmin, ymin], [xmax, ymax]] of a <bndbox> element."""
    return np.reshape(_parse_numbers(box, "xmin", "ymin", "xmax", "ymax"), (2, 2))


def _parse_polygon(polygon: Element) -> np.ndarray:
    """Return the zero-based (n_vertices, 2) coordinates of a <polygon> element."""
    if points := polygon.findall("pt"):  # LabelMe XML.
        return np.array([_parse_numbers(point, "x", "y") for point in points])
    # Roboflow and supervision write one-based <x1>, <y1>, <x2> and so on.
    vertex_count = sum(child.tag.startswith("x") for child in polygon)
    tags = (f"{axis}{index}" for index in range(1, vertex_count + 1) for axis in "xy")
    return np.reshape(_parse_numbers(polygon, *tags), (-1, 2)).round() - 1


def _parse_numbers(element: Element, *tags: str) -> list[float]:
    """Return the numbers in the children `tags` of `element`. Raise `KeyError` for a missing one."""
    texts = {child.tag: child.text or "" for child in element}
    return [float(texts[tag]) for tag in tags]
