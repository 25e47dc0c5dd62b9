"""Interactive operations on whole instances. No function modifies its input."""

import cv2
import numpy as np
from scipy.ndimage import find_objects
from skimage.filters import threshold_otsu

from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.instances.edit_state import EditState
from cosegment.tasks.instances.extraction import fill_nearest_label, label_components
from cosegment.tasks.numerics.arrays import resize_nearest, to_float32


def find_overlapping_instances(instance_map: np.ndarray, mask: np.ndarray) -> list[int]:
    """Find the instances that overlap a mask.

    Parameters
    ----------
    instance_map : ndarray of shape (H, W), dtype uint16
        Instance ID of each pixel.
    mask : ndarray of shape (H, W), dtype bool
        Pixels to test, such as a brush stroke.

    Returns
    -------
    list of int
        Instance IDs in order of decreasing area.
    """
    areas = np.bincount(instance_map.ravel())
    instance_ids = np.unique(instance_map[mask & (instance_map > 0)]).tolist()
    return sorted(instance_ids, key=lambda instance_id: -areas[instance_id])


def find_occluding_instances(instance_map: np.ndarray, box: tuple[int, int, int, int]) -> list[int]:
    """Find the instances that lie in front of the object in a box, such as a cat on a sofa.

    Parameters
    ----------
    instance_map : ndarray of shape (H, W), dtype uint16
        Instance ID of each pixel.
    box : tuple of int
        Left, top, right and bottom, in pixels.

    Returns
    -------
    list of int
        IDs of the instances that lie mostly inside `box` and whose bounding box has less than half its area.
    """
    left, top, right, bottom = box
    box_area = (right - left) * (bottom - top)
    areas = np.bincount(instance_map.ravel())
    overlaps = np.bincount(instance_map[top:bottom, left:right].ravel(), minlength=len(areas))
    return [
        instance_id
        for instance_id, slices in enumerate(find_objects(instance_map), start=1)
        if 2 * overlaps[instance_id] > areas[instance_id] and 2 * instance_map[slices].size < box_area
    ]


def add_instance(state: EditState, mask: np.ndarray, new_id: int, class_id: int) -> EditState:
    """Add an instance on top of the others, and remove any of which it covers more than half.

    Parameters
    ----------
    state : EditState
        State before the edit.
    mask : ndarray of shape (H, W), dtype bool
        Pixels of the new instance.
    new_id, class_id : int
        ID and class of the new instance.

    Returns
    -------
    EditState
    """
    areas = np.bincount(state.instance_map.ravel())
    overlaps = np.bincount(state.instance_map[mask], minlength=len(areas))
    is_covered = (2 * overlaps > areas)[state.instance_map]
    return state.remove_pixels(is_covered & ~mask).assign_pixels(mask, new_id, class_id)


def split_instance(
    instance_map: np.ndarray, instance_id: int, line_mask: np.ndarray, new_id: int
) -> np.ndarray:
    """Split an instance along a line.

    If the line cuts the instance, the smaller side becomes the new instance. Otherwise the components
    that the line touches do, unless they are the whole instance.

    Parameters
    ----------
    instance_map : ndarray of shape (H, W), dtype uint16
        Instance ID of each pixel.
    instance_id : int
        Instance to split.
    line_mask : ndarray of shape (H, W), dtype bool
        Pixels of the line.
    new_id : int
        ID of the new instance.

    Returns
    -------
    ndarray of shape (H, W), dtype uint16
    """
    instance_mask = instance_map == instance_id
    cut_mask = instance_mask & line_mask
    components = label_components(instance_mask & ~line_mask)
    is_near_cut = cv2.dilate(cut_mask.view(np.uint8), np.ones((3, 3), np.uint8)) > 0
    adjacent_labels = find_overlapping_instances(components, is_near_cut)
    if len(adjacent_labels) > 1:
        markers = components * np.isin(components, adjacent_labels[:2])
        new_mask = fill_nearest_label(markers, instance_mask) == adjacent_labels[1]
    else:
        components = label_components(instance_mask)
        new_mask = np.isin(components, components[cut_mask])
    if np.array_equal(new_mask, instance_mask):
        return instance_map
    return np.where(new_mask, np.uint16(new_id), instance_map)


def estimate_box_at_point(
    regions: RegionGraph, is_available: np.ndarray, x: int, y: int
) -> tuple[int, int, int, int]:
    """Estimate the bounding box of the object at a point, from the connected pixels with similar features.

    Parameters
    ----------
    regions : RegionGraph
        Regions of the image.
    is_available : ndarray of shape (H, W), dtype bool
        Pixels that the object can occupy.
    x, y : int
        Column and row of the point in `is_available`.

    Returns
    -------
    tuple of int
        Left, top, right and bottom, in pixels.
    """
    labels = resize_nearest(regions.labels, is_available.shape)
    features = to_float32(regions.features)
    cosines = features @ features[labels[y, x]]
    # Threshold twice, because the first threshold separates only the least similar regions, such as sky.
    threshold = threshold_otsu(cosines[cosines >= threshold_otsu(cosines)])
    is_similar = cosines >= min(threshold, cosines[labels[y, x]])
    components = label_components(is_similar[labels] & is_available)
    left, top, width, height = cv2.boundingRect((components == components[y, x]).view(np.uint8))
    return left, top, left + width, top + height
