"""The meaning of the values in the lines of a YOLO data set.

After the class index, Ultralytics writes a geometry, then optionally a score, then optionally an integer
track ID. The geometry is a box (center and size), a box with keypoints, an oriented box (four corners) or a
polygon. A single line does not identify its layout, so the data set's YAML file decides, and otherwise the
properties that all lines of a directory share.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cosegment.core.errors import CosegmentError, format_option
from cosegment.storage.annotations.yolo_config import YoloConfig

logger = logging.getLogger("cosegment")

BOX_VALUE_COUNT = 4
MAX_TRAILING_VALUE_COUNT = 2  # A score and a track ID.
COORDINATE_TOLERANCE = 0.003  # Of the image size. About one pixel, which covers rounded coordinates.
BOX_TOLERANCE = 0.02  # Of the image size, by which a box may exceed the image, or a keypoint its box.
MAX_KEYPOINT_COUNT = 133  # Of COCO-WholeBody. Longer lines are not inspected for keypoints.
MIN_KEYPOINT_SPAN = 0.6  # Of the box size. A convex polygon spans less of a box around its first vertex.
MAX_INSPECTED_LINES = 100  # For keypoints. The cost per line is quadratic in its length.

type GeometryType = Literal["box", "oriented_box", "polygon"]


@dataclass(frozen=True)
class YoloLine:
    """One object in a label file.

    Attributes
    ----------
    location : str
        File and line number, for messages.
    class_index : int
        Zero-based class index.
    values : ndarray of shape (n_values,)
        The remaining fields, at least four.
    ends_with_integer : bool
        Whether the last field has the form of a track ID: digits only.
    """

    location: str
    class_index: int
    values: np.ndarray
    ends_with_integer: bool


@dataclass(frozen=True)
class YoloLayout:
    """The layout that the lines of one directory share.

    Attributes
    ----------
    keypoint_value_count : int
        Number of keypoint values after the box, or 0.
    has_score_and_track : bool
        Whether lines with an even number of values end with a score and a track ID.
    has_oriented_boxes : bool
        Whether four points are the corners of a box rather than a polygon.
    """

    keypoint_value_count: int = 0
    has_score_and_track: bool = False
    has_oriented_boxes: bool = False

    def extract_geometry(self, line: YoloLine) -> tuple[GeometryType, np.ndarray]:
        """Return the type of `line` and its (n_points, 2) points. Those of a box are its center and size."""
        value_count = len(line.values)
        if self.keypoint_value_count:
            coordinate_count = BOX_VALUE_COUNT
            trailing_start = BOX_VALUE_COUNT + self.keypoint_value_count
            if value_count > BOX_VALUE_COUNT and not (
                0 <= value_count - trailing_start <= MAX_TRAILING_VALUE_COUNT
            ):
                raise ValueError(
                    f"kpt_shape requires {trailing_start} values after the class index; got {value_count}"
                )
        else:
            trailing_count = value_count % 2
            if self.has_score_and_track and not trailing_count and value_count > BOX_VALUE_COUNT:
                trailing_count = MAX_TRAILING_VALUE_COUNT
            coordinate_count = trailing_start = value_count - trailing_count
        for value in line.values[trailing_start:]:
            if not (0 <= value <= 1 or value.is_integer()):
                raise ValueError(
                    f"the value {value:g} after the coordinates is neither a score nor a track ID"
                )
        points = line.values[:coordinate_count].reshape(-1, 2)
        if coordinate_count == BOX_VALUE_COUNT:
            return "box", points
        return "oriented_box" if self.has_oriented_boxes and len(points) == 4 else "polygon", points


def infer_yolo_layout(
    lines: Sequence[YoloLine], config: YoloConfig, location: str, as_masks: bool
) -> YoloLayout:
    """Determine the layout of the `lines` of one directory.

    Parameters
    ----------
    lines : sequence of YoloLine
        The lines of all label files in the directory.
    config : YoloConfig
        The description of the data set.
    location : str
        The directory, for messages.
    as_masks : bool
        Whether polygons become masks, so that they differ from oriented boxes.

    Returns
    -------
    YoloLayout

    Raises
    ------
    CosegmentError
        If the lines may have keypoints, and `config` does not declare them.
    """
    if config.keypoint_value_count:
        return YoloLayout(config.keypoint_value_count)
    if config.task not in ("segment", "obb") and (value_count := _infer_keypoint_value_count(lines, config)):
        return YoloLayout(value_count)
    has_score_and_track = _has_score_and_track(lines, config)
    if config.task or not as_masks:
        return YoloLayout(0, has_score_and_track, config.task == "obb")

    trailing_count = MAX_TRAILING_VALUE_COUNT if has_score_and_track else 0
    if not all(len(line.values) - 8 in (1, trailing_count) for line in lines):
        return YoloLayout(0, has_score_and_track)
    corners = np.array([line.values[:8].reshape(4, 2) for line in lines])
    has_oriented_boxes = _are_rotated_boxes(corners)
    if has_oriented_boxes:
        logger.warning(
            "%s: the shapes are rotated rectangles, so they are read as boxes. "
            "If they are masks, add 'task: segment' to data.yaml.",
            location,
        )
    else:
        logger.warning(
            "%s: every shape is a rectangle or another quadrilateral, and is filled as a mask. "
            "If they are boxes, pass them as %s.",
            location,
            format_option("boxes"),
        )
    return YoloLayout(0, has_score_and_track, has_oriented_boxes)


def _has_score_and_track(lines: Sequence[YoloLine], config: YoloConfig) -> bool:
    """Return whether the last two values of the even-length lines are a score and a track ID."""
    even_lines = [line for line in lines if len(line.values) > BOX_VALUE_COUNT and len(line.values) % 2 == 0]
    if not even_lines or not all(line.ends_with_integer and 0 <= line.values[-2] <= 1 for line in even_lines):
        return False
    if config.task == "detect" or any(line.values[-1] > 1 for line in even_lines):
        return True
    # The IDs 0 and 1 are also the coordinates of a vertex on the image border.
    return not all(_ends_with_vertex(line.values, config) for line in even_lines)


def _ends_with_vertex(values: np.ndarray, config: YoloConfig) -> bool:
    """Return whether the last two `values` continue a polygon, rather than follow a box or a polygon."""
    points = values.reshape(-1, 2)
    if len(points) == 3:
        return config.task == "segment" or not _is_box_in_image(values)
    if len(points) == 5 and (points[0] != points[-1]).any() and _are_rotated_boxes(points[None, :4]):
        return False
    edge_lengths = np.linalg.norm(points - np.roll(points, 1, axis=0), axis=1)
    # Edges 0 and -1 touch the last point. A corner of a rectangle makes them as long as the others.
    return bool(min(edge_lengths[0], edge_lengths[-1]) <= edge_lengths[1:-1].max() + COORDINATE_TOLERANCE)


def _is_box_in_image(values: np.ndarray) -> bool:
    """Return whether the first four `values` are the center and size of a box within the image."""
    return bool((np.abs(values[:2] - 0.5) + values[2:4] / 2 <= 0.5 + BOX_TOLERANCE).all())


def _are_rotated_boxes(corners: np.ndarray) -> bool:
    """Return whether most of (n_shapes, 4, 2) `corners` are parallelograms, and some of those are rotated.

    Normalizing by the image size turns a rectangle into a parallelogram. Clipping distorts the others.
    """
    diagonal_offsets = corners[:, 0] + corners[:, 2] - corners[:, 1] - corners[:, 3]
    is_parallelogram = np.abs(diagonal_offsets).max(axis=1) <= COORDINATE_TOLERANCE
    is_rotated = np.abs(corners[:, 1] - corners[:, 0]).min(axis=1) > COORDINATE_TOLERANCE
    return bool(is_parallelogram.mean() >= 0.5 and (is_parallelogram & is_rotated).any())


def _infer_keypoint_value_count(lines: Sequence[YoloLine], config: YoloConfig) -> int:
    """Return the number of keypoint values if visibility flags identify them, or 0 if there are none."""
    value_count = len(lines[0].values) - BOX_VALUE_COUNT
    if value_count < 3 or any(len(line.values) != len(lines[0].values) for line in lines):
        return 0
    values = np.array([line.values for line in lines[:MAX_INSPECTED_LINES]])
    flags = values[:, BOX_VALUE_COUNT + 2 :: 3]
    if value_count % 3 == 0 and np.isin(flags, (0, 1, 2)).all() and (flags == 2).any() and value_count > 3:
        return value_count
    shapes = [
        (keypoint_count, dimension_count)
        for dimension_count in (3, 2)
        if 3 <= (keypoint_count := value_count // dimension_count) <= MAX_KEYPOINT_COUNT
        and np.mean([_is_pose(row, keypoint_count, dimension_count) for row in values]) > 0.5
    ]
    if shapes or config.task == "pose":
        raise CosegmentError(
            f"{lines[0].location}: the values after the first four may be keypoints or polygon vertices. "
            "Add 'kpt_shape: [KEYPOINT_COUNT, 2 or 3]' or 'task: segment' to a data.yaml beside the labels."
        )
    return 0


def _is_pose(values: np.ndarray, keypoint_count: int, dimension_count: int) -> bool:
    """Return whether `values` are plausible as a box with keypoints, and implausible as a polygon."""
    keypoint_values = values[BOX_VALUE_COUNT : BOX_VALUE_COUNT + keypoint_count * dimension_count]
    keypoints = keypoint_values.reshape(-1, dimension_count)[:, :2]
    offsets = keypoints[(keypoints > 0).any(axis=1)] - values[:2]  # A missing keypoint is at the origin.
    size = values[2:4]
    if not len(offsets) or not _is_box_in_image(values) or (np.abs(offsets) > size / 2 + BOX_TOLERANCE).any():
        return False
    if not ((offsets.min(axis=0) < 0) & (offsets.max(axis=0) > 0)).all():
        return False
    vertices = values[: len(values) // 2 * 2].reshape(-1, 2)
    # Grouping a polygon's values by three mixes x with y, which makes the span meaningless.
    fills_box = dimension_count == 2 and bool((np.ptp(offsets, axis=0) > MIN_KEYPOINT_SPAN * size).all())
    return fills_box or _is_self_intersecting(vertices)


def _is_self_intersecting(vertices: np.ndarray) -> bool:
    """Return whether two edges of the polygon with (n_vertices, 2) `vertices` cross."""
    starts = vertices[:, 0] + 1j * vertices[:, 1]
    ends = np.roll(starts, -1)
    directions = np.conj(ends - starts)[:, None]
    start_sides = (directions * (starts - starts[:, None])).imag
    end_sides = (directions * (ends - starts[:, None])).imag
    separates = start_sides * end_sides < -1e-12  # The line of edge i separates the endpoints of edge j.
    return bool((separates & separates.T).any())
