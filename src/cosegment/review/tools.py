"""The editor's tools. Each is a pure function from an `EditState` and a gesture to the next state.

A tool raises a `CosegmentError` that says why a gesture does not apply.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.review.scribble_layer import EXACT_BRUSH_VALUE, Stroke, extract_seeds
from cosegment.storage.annotations.alignment import FOREGROUND
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.instances import brush_editing, instance_editing
from cosegment.tasks.instances.edit_state import EditState
from cosegment.tasks.instances.extraction import MAX_INSTANCE_ID

LINE_WIDTH = 3  # Pixels, regardless of the brush. A thinner line would not separate diagonal neighbors.
MIN_BOX_SIZE = 4  # Pixels per edge. A shorter drag is a click.


@dataclass(frozen=True)
class ToolContext:
    """What the tools read from the run, for one image.

    Attributes
    ----------
    class_ids : collection of int
        Classes that the image can contain.
    max_reserved_id : int
        Highest instance ID of any frame of a video, in which an ID identifies one object. Otherwise 0.
    predict_stroke : callable or None
        Maps the mask, the earlier seeds, and a stroke's footprint and seed value to the predicted mask.
        If None, a stroke changes only the pixels that it covers.
    segment_box : callable
        Maps a box (left, top, right, bottom) to the mask of the object in it.
    split_mask : callable
        Maps a mask to an instance map of any resolution.
    load_regions : callable
        Returns the image's superpixels, or None if the preset computes none.
    predict_box : callable
        Maps a pixel's x and y to a network's box for the object there. After None, the superpixels decide.
    """

    class_ids: Collection[int]
    max_reserved_id: int
    predict_stroke: Callable[[np.ndarray, np.ndarray, np.ndarray, int], np.ndarray] | None
    segment_box: Callable[[tuple[int, int, int, int]], np.ndarray]
    split_mask: Callable[[np.ndarray], np.ndarray]
    load_regions: Callable[[], RegionGraph | None]
    predict_box: Callable[[int, int], tuple[int, int, int, int] | None] = lambda x, y: None


def draw_stroke(state: EditState, stroke: Stroke, context: ToolContext) -> EditState:
    """Paint or erase under the stroke and, unless it is exact, in the connected area that it predicts."""
    if not stroke.intersects_image(state.mask.shape):
        return state
    footprint = stroke.rasterize(state.mask.shape).view(bool)
    proposal = None
    if context.predict_stroke and not stroke.is_exact:
        seeds = extract_seeds(state.scribbles)
        proposal = context.predict_stroke(state.mask, seeds, footprint, stroke.seed_value)
    if stroke.seed_value == FOREGROUND:
        class_id = _get_selected_class_id(stroke, context)
        new_id = _get_unused_instance_id(state, context)
        state = brush_editing.paint_foreground(
            state, footprint, proposal, class_id, new_id, context.split_mask
        )
    else:
        state = brush_editing.erase_background(state, footprint, proposal)
    return state.add_scribble(footprint, EXACT_BRUSH_VALUE if stroke.is_exact else stroke.seed_value)


def add_instance(state: EditState, stroke: Stroke, context: ToolContext) -> EditState:
    """Add the object at a click, or in the box that the stroke's endpoints span.

    It replaces each instance of which it covers more than half.
    """
    class_id = _get_selected_class_id(stroke, context)
    endpoints = stroke.points[[0, -1]]
    is_click = np.ptp(endpoints, axis=0).max() < max(MIN_BOX_SIZE, stroke.width / 2)
    if is_click:
        mask = _segment_at_point(state, endpoints[0], context)
    else:
        mask = _segment_in_box(state, endpoints, class_id, context)
    if not mask.any():
        raise CosegmentError("No new object was detected there. Paint it with the Object brush.")
    return instance_editing.add_instance(state, mask, _get_unused_instance_id(state, context), class_id)


def delete_instances(state: EditState, stroke: Stroke, context: ToolContext) -> EditState:
    """Delete the instances that the stroke touches."""
    return state.remove_pixels(np.isin(state.instance_map, _find_selected_instances(state, stroke)))


def relabel_instances(state: EditState, stroke: Stroke, context: ToolContext) -> EditState:
    """Assign the selected class to the instances that the stroke touches."""
    class_id = _get_selected_class_id(stroke, context)
    is_selected = np.isin(state.instance_map, _find_selected_instances(state, stroke))
    if (state.class_map[is_selected] == class_id).all():
        raise CosegmentError("The object already has this class. Select another class from the list.")
    return state.assign_pixels(is_selected, state.instance_map[is_selected], class_id)


def split_instance(state: EditState, stroke: Stroke, context: ToolContext) -> EditState:
    """Split the largest instance that the stroke divides."""
    line_mask = _rasterize_line(state, stroke)
    new_id = _get_unused_instance_id(state, context)
    for instance_id in _find_selected_instances(state, stroke):
        instance_map = instance_editing.split_instance(state.instance_map, instance_id, line_mask, new_id)
        if instance_map is not state.instance_map:
            return replace(state, instance_map=instance_map)
    raise CosegmentError("To split an object, draw a line completely across it.")


def join_instances(state: EditState, stroke: Stroke, context: ToolContext) -> EditState:
    """Merge the instances that the stroke touches into the largest of them."""
    largest_id, *other_ids = _find_selected_instances(state, stroke)
    if not other_ids:
        raise CosegmentError("To join objects, draw a line from one to the other.")
    class_id = int(state.class_map[state.instance_map == largest_id][0])
    return state.assign_pixels(np.isin(state.instance_map, other_ids), largest_id, class_id)


def _segment_at_point(state: EditState, point: np.ndarray, context: ToolContext) -> np.ndarray:
    """Return the (H, W) mask of the object at `point` (x, y), outside all other present or deleted ones."""
    height, width = state.mask.shape
    x, y = np.floor(point).astype(int).tolist()
    if not (0 <= y < height and 0 <= x < width):
        raise CosegmentError(f"The point ({x}, {y}) is outside the image.")
    if state.mask[y, x]:
        raise CosegmentError("There is already an object here. To replace it, drag a box around it.")
    is_available = ~state.mask & np.isin(state.deleted_map, (0, state.deleted_map[y, x]))
    box = context.predict_box(x, y)
    if box is None:
        regions = context.load_regions()
        if regions is None:
            raise CosegmentError("This preset cannot segment from a click. Drag a box around the object.")
        box = instance_editing.estimate_box_at_point(regions, is_available, x, y)
    return context.segment_box(box) & is_available


def _segment_in_box(state: EditState, corners: np.ndarray, class_id: int, context: ToolContext) -> np.ndarray:
    """Return the (H, W) mask of the object between two opposite `corners`, of shape (2, 2).

    Instances of other classes than `class_id` that occlude the object are excluded.
    """
    clipped_corners = np.sort(corners, axis=0).clip(0, state.mask.shape[::-1])
    left, top, right, bottom = clipped_corners.round().astype(int).ravel().tolist()
    if min(right - left, bottom - top) < MIN_BOX_SIZE:
        raise CosegmentError(
            f"The box must cover at least {MIN_BOX_SIZE} × {MIN_BOX_SIZE} pixels of the image; "
            f"got {right - left} × {bottom - top}."
        )
    box = (left, top, right, bottom)
    occluder_ids = instance_editing.find_occluding_instances(state.instance_map, box)
    is_occluded = np.isin(state.instance_map, occluder_ids) & (state.class_map != class_id)
    return context.segment_box(box) & ~is_occluded


def _rasterize_line(state: EditState, stroke: Stroke) -> np.ndarray:
    """Return the (H, W) boolean mask of the stroke at `LINE_WIDTH`."""
    return replace(stroke, width=LINE_WIDTH).rasterize(state.mask.shape).view(bool)


def _find_selected_instances(state: EditState, stroke: Stroke) -> list[int]:
    """Return the IDs of the instances that the stroke touches, largest first."""
    line_mask = _rasterize_line(state, stroke)
    instance_ids = instance_editing.find_overlapping_instances(state.instance_map, line_mask)
    if not instance_ids:
        raise CosegmentError("There is no object under the pointer.")
    return instance_ids


def _get_selected_class_id(stroke: Stroke, context: ToolContext) -> int:
    """Return the stroke's class ID, or the only class ID of a single-class run."""
    if len(context.class_ids) == 1:
        return min(context.class_ids)
    if stroke.class_id not in context.class_ids:
        raise CosegmentError(f"The run has no class {stroke.class_id}. Reload the page.")
    return stroke.class_id


def _get_unused_instance_id(state: EditState, context: ToolContext) -> int:
    """Return the next instance ID."""
    max_id = max(int(state.instance_map.max()), context.max_reserved_id)
    if max_id == MAX_INSTANCE_ID:
        raise CosegmentError(f"An image can contain at most {MAX_INSTANCE_ID} objects.")
    return max_id + 1


# The tools, by their name in the URL.
TOOLS = {
    "draw": draw_stroke,
    "add": add_instance,
    "delete": delete_instances,
    "relabel": relabel_instances,
    "split": split_instance,
    "join": join_instances,
}
