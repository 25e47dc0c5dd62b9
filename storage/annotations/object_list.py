"""Conversion of per-image object lists, as in YOLO text and PASCAL VOC XML, through COCO."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from cosegment.storage.annotations.coco import CocoAnnotation
from cosegment.storage.annotations.parsing import parse_points, translate_parse_errors
from cosegment.storage.annotations.skip_log import SkippedAnnotationLog
from cosegment.storage.annotations.types import Category, LabelMap, ShapeMode
from cosegment.storage.images.limits import ImageSize

MAX_OBJECT_LIST_BYTES = 1 << 26


def convert_object_list(
    display_path: str,
    objects: list[dict[str, Any]],
    categories: Mapping[str, Category],
    size: ImageSize,
    skip_log: SkippedAnnotationLog,
    shape_mode: ShapeMode,
) -> LabelMap:
    """Convert the objects in one image to a label map with one region for each.

    Parameters
    ----------
    display_path : str
        Path of the annotation file, for messages.
    objects : list of dict
        COCO annotations in pixels. Instead of "segmentation" they have "polygons", a list of vertex arrays.
    categories : mapping of str to Category
        The class of each "category_id".
    size : ImageSize
        Size of the image that the coordinates refer to.
    skip_log : SkippedAnnotationLog
        Receives the objects that are not used.
    shape_mode : ShapeMode
        How the objects are interpreted.

    Returns
    -------
    LabelMap
    """
    with translate_parse_errors(display_path):
        shapes = [
            shape | {"segmentation": _encode_polygons(shape["polygons"], size)}
            if shape.get("polygons")
            else shape
            for shape in objects
        ]
    coco = CocoAnnotation(display_path, "", {}, shapes, categories)
    return replace(coco.to_label_map(size, skip_log, shape_mode), display_path=display_path)


def _encode_polygons(polygons: list[np.ndarray], size: ImageSize) -> dict[str, Any]:
    """Encode polygons as one COCO RLE. Contour pixels are included, as in YOLO trainers, unlike in COCO."""
    mask = np.zeros(size, np.uint8)
    for polygon in polygons:
        cv2.fillPoly(mask, [parse_points(polygon, size).astype(np.int32)], [1])
    return dict(coco_mask.encode(np.asfortranarray(mask, np.uint8)))
