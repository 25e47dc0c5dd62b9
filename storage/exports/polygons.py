"""Convert masks to polygons that rasterize to the same pixels, for formats that do not support holes."""

from collections import defaultdict
from collections.abc import Iterator

import cv2
import numpy as np

MIN_VERTEX_COUNT = 3  # A point or a line repeats its vertices to form a valid polygon.


def trace_polygons(mask: np.ndarray) -> Iterator[np.ndarray]:
    """Trace one polygon for each connected component of a mask.

    Parameters
    ----------
    mask : ndarray of shape (H, W), dtype bool
        Foreground mask.

    Yields
    ------
    ndarray of shape (n_vertices, 2)
        Integer (x, y) coordinates of boundary pixels. The path includes the boundaries of the holes.
    """
    contours, hierarchy = cv2.findContours(mask.astype(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    contours_by_component: defaultdict[int, list[np.ndarray]] = defaultdict(list)
    for index, contour in enumerate(contours):
        parent_index = hierarchy[0, index, 3]
        outer_index = index if parent_index < 0 else parent_index
        contours_by_component[outer_index].append(contour[:, 0])
    for component_contours in contours_by_component.values():
        has_holes = len(component_contours) > 1
        path = _bridge_holes(component_contours, mask) if has_holes else component_contours[0]
        vertices = _remove_collinear_points(path)
        yield np.resize(vertices, (max(len(vertices), MIN_VERTEX_COUNT), 2))


def _bridge_holes(contours: list[np.ndarray], mask: np.ndarray) -> np.ndarray:
    """Join the outer and hole contours of a component into one closed path of shape (n_points, 2).

    A zero-width vertical bridge connects the top of each hole to the contour directly above it. The bridge
    crosses only foreground, so it adds no pixels.
    """
    # Start each contour at its top. The outer contour sorts first.
    rotated_contours = (np.roll(contour, -contour[:, 1].argmin(), axis=0) for contour in contours)
    outer_contour, *hole_contours = sorted(
        rotated_contours, key=lambda contour: (contour[0, 1], -cv2.contourArea(contour))
    )

    # Points are represented by their flat indices, y * width + x.
    width = mask.shape[1]
    strides = (1, width)
    loops_by_anchor: defaultdict[int, list[list[int]]] = defaultdict(list)
    for contour in hole_contours:
        x, y = contour[0].tolist()
        background_rows = np.flatnonzero(~mask[:y, x])
        anchor_row = int(background_rows[-1]) + 1 if len(background_rows) else 0
        anchor = anchor_row * width + x
        loops_by_anchor[anchor].append([*(contour @ strides).tolist(), y * width + x, anchor])

    path = []
    stack = (outer_contour[::-1] @ strides).tolist()
    while stack:
        point = stack.pop()
        path.append(point)
        for loop in loops_by_anchor.pop(point, ()):
            stack += reversed(loop)
    rows, columns = np.divmod(path, width)
    return np.column_stack((columns, rows))


def _remove_collinear_points(path: np.ndarray) -> np.ndarray:
    """Return the points of a closed path of shape (n_points, 2) at which its direction changes."""
    directions = np.sign(np.roll(path, -1, axis=0) - path)
    is_corner = (directions != np.roll(directions, 1, axis=0)).any(axis=1)
    return path[is_corner | (len(path) == 1)]
