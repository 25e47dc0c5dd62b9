"""Brush strokes as pure functions of an `EditState`.

A stroke comes with a proposal: the mask that the model predicts for it. Whatever that is, a stroke changes
pixels in only one direction, and only those that are connected to it.
"""

from collections.abc import Callable
from math import hypot

import cv2
import numpy as np

from cosegment.tasks.instances.edit_state import EditState
from cosegment.tasks.instances.extraction import fill_nearest_label, label_components
from cosegment.tasks.numerics.arrays import resize_nearest

# A stroke relabels a whole instance if their overlap exceeds this fraction of both the instance's diagonal
# and the stroke's area.
MIN_RELABEL_OVERLAP = 1 / 3
MAX_REMNANT_FRACTION = 0.02  # Fraction of the erased area. A fragment that is smaller is erased with it.
NEIGHBORHOOD = np.ones((3, 3), np.uint8)

type Window = tuple[slice, slice]


def erase_background(state: EditState, footprint: np.ndarray, proposal: np.ndarray | None) -> EditState:
    """Apply a background stroke, which only removes pixels, and only from the instances that it touches.

    Parameters
    ----------
    state : EditState
        State before the stroke.
    footprint : ndarray of shape (H, W), dtype bool
        Pixels under the brush.
    proposal : ndarray of shape (H, W), dtype bool, or None
        Predicted foreground. If None, only `footprint` changes.

    Returns
    -------
    EditState
        State with the new labels. The caller adds the scribble.
    """
    if proposal is None:
        return state.remove_pixels(footprint)
    is_editable = _select_touched_labels(state.instance_map, footprint) & (state.scribbles == 0)
    is_erased = _select_connected(is_editable & ~proposal, footprint) & state.mask
    return state.remove_pixels(is_erased | _find_remnants(state.mask, is_erased, is_editable))


def paint_foreground(
    state: EditState,
    footprint: np.ndarray,
    proposal: np.ndarray | None,
    class_id: int,
    new_instance_id: int,
    split_mask: Callable[[np.ndarray], np.ndarray],
) -> EditState:
    """Apply a foreground stroke, which only adds pixels, and creates at most one instance.

    Parameters
    ----------
    state : EditState
        State before the stroke.
    footprint : ndarray of shape (H, W), dtype bool
        Pixels under the brush.
    proposal : ndarray of shape (H, W), dtype bool, or None
        Predicted foreground. If None, only `footprint` changes.
    class_id : int
        Class of the brush.
    new_instance_id : int
        Unused instance ID.
    split_mask : callable
        Maps a boolean mask to an instance map of any resolution.

    Returns
    -------
    EditState
        State with the new labels. The caller adds the scribble.
    """
    is_painted = footprint
    if proposal is not None:
        state = _relabel_spanned_instances(state, footprint, class_id)
        candidates = proposal & ~state.mask
        window = _find_window(candidates | footprint)
        deleted_map = state.deleted_map[window]
        is_restorable = (deleted_map == 0) | _select_touched_labels(deleted_map, footprint[window])
        candidates[window] &= is_restorable & (state.scribbles[window] == 0)
        is_painted = _select_connected(candidates, footprint)
    is_added = is_painted & (state.class_map != class_id)
    if not is_added.any():
        return state

    window = _find_window(is_added)
    added = is_added[window]
    class_instances = state.instance_map[window] * (state.class_map[window] == class_id)
    adjacent_instances = class_instances * _dilate(added)
    if not adjacent_instances.any():
        return state.assign_pixels(is_added, new_instance_id, class_id)
    instance_ids = fill_nearest_label(adjacent_instances, added)
    # A stroke that starts on an instance extends it. One beside it may mark a second, touching object.
    if proposal is not None and not (state.class_map[footprint] == class_id).any():
        neighbors = state.instance_map * _select_labels(state.instance_map, adjacent_instances)
        is_separate = _find_separate_object(neighbors, is_added, footprint, split_mask)
        instance_ids[is_separate[window]] = new_instance_id
    return state.assign_pixels(is_added, instance_ids[added], class_id)


def _find_separate_object(
    neighbors: np.ndarray,
    is_added: np.ndarray,
    footprint: np.ndarray,
    split_mask: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return the added pixels that form an object under `footprint`, apart from the instances `neighbors`."""
    union = is_added | (neighbors > 0)
    coarse_segments = split_mask(union)
    segments = resize_nearest(coarse_segments, union.shape)
    segment_id = int(np.bincount(segments[footprint]).argmax())
    coarse_neighbors = resize_nearest(neighbors, coarse_segments.shape)
    neighbor_areas = np.bincount(coarse_neighbors.ravel())
    overlaps = np.bincount(coarse_neighbors[coarse_segments == segment_id], minlength=len(neighbor_areas))
    is_mostly_added = 2 * overlaps[0] > overlaps.sum()
    contains_neighbor = (2 * overlaps > neighbor_areas)[1:].any()
    is_separate = segment_id > 0 and is_mostly_added and not contains_neighbor
    return (segments == segment_id) & is_added & is_separate


def _relabel_spanned_instances(state: EditState, footprint: np.ndarray, class_id: int) -> EditState:
    """Assign `class_id` to each instance of another class along which the stroke runs."""
    has_other_class = state.class_map[footprint] != class_id
    covered_ids = state.instance_map[footprint]
    for instance_id in np.unique(covered_ids[has_other_class & (covered_ids > 0)]).tolist():
        if np.mean(covered_ids == instance_id) <= MIN_RELABEL_OVERLAP:
            continue
        instance_mask = state.instance_map == instance_id
        overlap_diagonal = _measure_diagonal(instance_mask & footprint)
        if overlap_diagonal > MIN_RELABEL_OVERLAP * _measure_diagonal(instance_mask):
            state = state.assign_pixels(instance_mask, instance_id, class_id)
    return state


def _find_remnants(mask: np.ndarray, is_erased: np.ndarray, is_editable: np.ndarray) -> np.ndarray:
    """Return the small, wholly editable components of `mask` that erasing `is_erased` would cut off."""
    is_remnant = np.zeros_like(mask)
    if not is_erased.any():
        return is_remnant
    window = _find_window(is_editable | is_erased)
    components = label_components(mask[window] & ~is_erased[window])
    is_small = np.bincount(components.ravel()) < MAX_REMNANT_FRACTION * np.count_nonzero(is_erased)
    is_small[components[~is_editable[window]]] = False
    is_small[0] = False
    if is_small.any():
        is_adjacent = _select_touched_labels(components, _dilate(is_erased[window]))
        is_remnant[window] = is_adjacent & is_small[components]
    return is_remnant


def _select_connected(candidates: np.ndarray, footprint: np.ndarray) -> np.ndarray:
    """Return `footprint` with the pixels of the boolean mask `candidates` that are connected to it."""
    selection = candidates | footprint
    window = _find_window(selection)
    selection[window] = _select_touched_labels(label_components(selection[window]), footprint[window])
    return selection


def _select_touched_labels(label_map: np.ndarray, footprint: np.ndarray) -> np.ndarray:
    """Return the pixels of `label_map` whose nonzero label occurs under the boolean mask `footprint`."""
    return _select_labels(label_map, label_map[footprint])


def _select_labels(label_map: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the pixels of `label_map` whose label is nonzero and occurs in the array `labels`."""
    # With few labels, which is the usual case, this method compares the image with each of them.
    return np.isin(label_map, np.unique(labels[labels > 0]), kind="sort")


def _find_window(mask: np.ndarray) -> Window:
    """Return the bounding box of a boolean mask, with a margin of one pixel."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    return slice(max(top - 1, 0), top + height + 1), slice(max(left - 1, 0), left + width + 1)


def _dilate(mask: np.ndarray) -> np.ndarray:
    """Return a boolean mask with its 8-connected neighbors."""
    return cv2.dilate(mask.view(np.uint8), NEIGHBORHOOD).view(bool)


def _measure_diagonal(mask: np.ndarray) -> float:
    """Return the diagonal of the bounding box of `mask`, in pixels."""
    _, _, width, height = cv2.boundingRect(mask.view(np.uint8))
    return hypot(width, height)
