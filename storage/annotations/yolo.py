"""Parsing of YOLO text annotations."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cosegment.storage.annotations.object_list import MAX_OBJECT_LIST_BYTES, convert_object_list
from cosegment.storage.annotations.parsing import parse_identifier, translate_parse_errors
from cosegment.storage.annotations.skip_log import SkippedAnnotationLog
from cosegment.storage.annotations.types import Category, LabelMap, ShapeMode
from cosegment.storage.annotations.yolo_config import YoloConfig
from cosegment.storage.annotations.yolo_layout import BOX_VALUE_COUNT, YoloLayout, YoloLine, infer_yolo_layout
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.limits import ImageSize

# Of the image size. Tools allow points outside the image, but larger values must be pixel coordinates.
MAX_OUT_OF_BOUNDS_FRACTION = 0.5


@dataclass
class YoloDirectory:
    """The label files of one directory, which share a layout.

    Attributes
    ----------
    display_path : str
        Path of the directory, for messages.
    config : YoloConfig
        The description of the data set.
    lines : list of YoloLine
        The lines of the files that have been added.
    """

    display_path: str
    config: YoloConfig
    lines: list[YoloLine] = field(default_factory=list)
    _layout: YoloLayout | None = None

    def add_file(self, file: File, lines: list[YoloLine]) -> YoloAnnotation:
        """Add the `lines` of `file`, and return its annotation."""
        self.lines += lines
        return YoloAnnotation(file.display_path, file.name, lines, self)

    def get_layout(self, shape_mode: ShapeMode) -> YoloLayout:
        """Return the layout. It is inferred on the first call, so all files must be added by then."""
        if self._layout is None:
            self._layout = infer_yolo_layout(
                self.lines, self.config, self.display_path, shape_mode == "drawn"
            )
        return self._layout


@dataclass(frozen=True)
class YoloAnnotation:
    """The objects in one label file.

    Attributes
    ----------
    display_path : str
        Path of the label file, for messages.
    image_file_name : str
        Name of the label file, since the format does not store that of the image.
    shapes : list of YoloLine
        The objects.
    directory : YoloDirectory
        The directory that contains the file.
    """

    display_path: str
    image_file_name: str
    shapes: list[YoloLine]
    directory: YoloDirectory

    @property
    def categories(self) -> dict[str, Category]:
        """The declared classes, by class ID."""
        return self.directory.config.categories

    def to_label_map(
        self, image_size: ImageSize, skip_log: SkippedAnnotationLog, shape_mode: ShapeMode
    ) -> LabelMap:
        """Convert to a label map with one region for each line."""
        objects = [
            _convert_line(line, self.directory.get_layout(shape_mode), image_size) for line in self.shapes
        ]
        return convert_object_list(
            self.display_path, objects, self.categories, image_size, skip_log, shape_mode
        )


def parse_yolo_lines(file: File) -> list[YoloLine] | None:
    """Split a label file into numbers. Return None if `file` is not YOLO text."""
    text_lines = file.read_text(MAX_OBJECT_LIST_BYTES).splitlines()
    rows = [(line_number, line.split()) for line_number, line in enumerate(text_lines, 1) if line.strip()]
    if rows and not all(map(_is_numeric, rows[0][1])):
        return None
    lines = []
    for line_number, (class_field, *fields) in rows:
        location = f"{file.display_path}, line {line_number}"
        with translate_parse_errors(location):
            if len(fields) < BOX_VALUE_COUNT or not parse_identifier(float(class_field)).isdecimal():
                raise ValueError("a YOLO line must be a class ID followed by a box or a polygon")
            values = np.array(fields, float)
        lines.append(YoloLine(location, int(float(class_field)), values, fields[-1].isdecimal()))
    return lines


def _convert_line(line: YoloLine, layout: YoloLayout, image_size: ImageSize) -> dict[str, Any]:
    """Convert `line` to an object for `convert_object_list`."""
    with translate_parse_errors(line.location):
        geometry_type, points = layout.extract_geometry(line)
        if not (np.abs(points - 0.5) <= 0.5 + MAX_OUT_OF_BOUNDS_FRACTION).all():
            raise ValueError("YOLO coordinates must be fractions of the image size, from 0 to 1")
    points = points * image_size[::-1]
    shape: dict[str, Any] = {"category_id": line.class_index + 1}
    if geometry_type == "box":
        center, extent = points
        return shape | {"bbox": [*(center - extent / 2), *extent]}
    if geometry_type == "oriented_box":
        shape |= {"bbox": [*points.min(axis=0), *np.ptp(points, axis=0)], "isbbox": True}
    return shape | {"polygons": [points]}


def _is_numeric(field: str) -> bool:
    """Return whether `field` contains only characters that occur in numbers."""
    return not field.strip("0123456789+-.,eE")
