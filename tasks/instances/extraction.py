"""Extraction of instances, each with an ID, a class and a confidence, from a foreground mask."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import cv2
import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.numerics.arrays import resize_nearest
from cosegment.tasks.supervision.annotations import InstanceAnnotation

MAX_INSTANCE_ID = 2**16 - 1  # Largest value of a 16-bit image.
MIN_RELATIVE_MASS = 0.01  # Fraction of the largest instance's confidence sum. Smaller instances are noise.
MIN_RELATIVE_MASS_UNCERTAIN = 0.2  # The same, for low-confidence instances of rare classes.
LOW_CONFIDENCE_RATIO = 0.8  # Fraction of the highest mean confidence below which an instance is uncertain.
MIN_INSTANCE_AREA = 16  # Pixels at working resolution. It is reduced when all instances are small.
MAX_DISCARDED_FRACTION = 0.2  # Fraction of the mask. Above it, small instances are the subject and are kept.

_CLASS_ID_COUNT = 256  # Values of a uint8 class map.


@stored_type("Instances")
class Instances:
    """Instances in one image.

    Attributes
    ----------
    instance_map : ndarray of shape (h, w), dtype uint16
        Instance ID of each pixel, or 0 for background, at any resolution of the image.
    class_ids : ndarray of shape (1 + n_instances,), dtype uint8
        Class by instance ID, or 0 for an unused ID.
    confidence : ndarray of shape (1 + n_instances,)
        Confidence by instance ID, from 0 to 1.
    """

    instance_map: np.ndarray = stored_as("numbers")
    class_ids: np.ndarray = stored_as("classes")
    confidence: np.ndarray = stored_as("confidence")

    @classmethod
    def from_components(cls, mask: np.ndarray, class_id: int, confidence: float) -> Instances:
        """Create one instance of `class_id` for each connected component of a boolean `mask`."""
        instance_map = label_components(mask)
        class_ids = np.r_[0, np.full(instance_map.max(), class_id)].astype(np.uint8)
        return cls(instance_map, class_ids, np.full(len(class_ids), confidence, np.float32))

    def restrict_to_mask(self, mask: np.ndarray) -> Instances:
        """Resample the instances to a boolean `mask` of any size, whose new pixels join the nearest one."""
        instance_map = fill_nearest_label(self.instance_map, mask)
        is_used = _find_used_labels(instance_map, len(self.class_ids))
        return replace(self, instance_map=instance_map, class_ids=self.class_ids * is_used)

    def to_class_map(self) -> np.ndarray:
        """Return the class ID of each pixel of `instance_map`."""
        return self.class_ids[self.instance_map]


def extract_instances(
    mask: np.ndarray,
    predicted_classes: np.ndarray,
    pixel_confidence: np.ndarray,
    annotation: InstanceAnnotation | None,
    split_mask: Callable[[np.ndarray], np.ndarray],
    rare_class_ids: Sequence[int] = (),
) -> Instances:
    """Divide a foreground mask into instances.

    Parameters
    ----------
    mask : ndarray of shape (H, W), dtype bool
        Foreground mask.
    predicted_classes : ndarray of shape (h, w), dtype uint8
        Class ID of each pixel at working resolution.
    pixel_confidence : ndarray of shape (h, w)
        Confidence of each pixel, from 0 to 1.
    annotation : InstanceAnnotation or None
        Annotated classes and instances, which are preserved exactly. If None, small instances get no ID.
    split_mask : callable
        Maps the mask of one class, of shape (h, w), to an instance map with IDs in order of decreasing area.
    rare_class_ids : sequence of int, default=()
        Classes whose low-confidence instances must be larger to be kept.

    Returns
    -------
    Instances
    """
    if not (annotation or mask.any()):
        background_confidence = np.full(1, pixel_confidence.max(), np.float32)
        return Instances(np.zeros(mask.shape, np.uint16), np.zeros(1, np.uint8), background_confidence)

    annotated_map = None
    if annotation:
        class_map = resize_nearest(predicted_classes, mask.shape)
        class_map = np.where(annotation.class_map > 0, annotation.class_map, class_map) * mask
        if annotation.instance_map is not None:
            annotated_map = annotation.instance_map * mask
    else:
        working_mask = resize_nearest(mask, predicted_classes.shape)
        if working_mask.any():
            mask = working_mask
        class_map = resize_nearest(predicted_classes, mask.shape) * mask

    # In an annotation, small fragments belong to the nearest instance.
    min_relative_area = MIN_RELATIVE_MASS if annotation else 0.0
    instance_map, class_ids = _label_instances(
        class_map, annotated_map, split_mask, predicted_classes.shape, min_relative_area
    )
    id_count = len(class_ids)

    working_map = resize_nearest(instance_map, pixel_confidence.shape)
    is_foreground = working_map > 0
    confidence_sums = np.bincount(working_map[is_foreground], pixel_confidence[is_foreground], id_count)
    areas = np.bincount(working_map[is_foreground], minlength=id_count)
    confidence = np.full(id_count, pixel_confidence.max(), float)
    np.divide(confidence_sums, areas, where=areas > 0, out=confidence)

    if not annotation:
        keep = _select_instances(areas, confidence_sums, np.isin(class_ids, rare_class_ids))
        new_ids = (np.cumsum(keep) * keep).astype(np.uint16)
        kept_ids = np.r_[0, np.flatnonzero(keep)]
        instance_map = new_ids[instance_map]
        class_ids = class_ids[kept_ids]
        confidence = confidence[kept_ids]
    elif annotation.confidence is not None and annotated_map is not None:
        box_ids = np.flatnonzero(_find_used_labels(annotated_map, len(annotation.confidence)))
        confidence[box_ids] = annotation.confidence[box_ids]

    is_used = _find_used_labels(instance_map, len(class_ids))
    return Instances(instance_map, class_ids * is_used, confidence.astype(np.float32))


def _label_instances(
    class_map: np.ndarray,
    annotated_map: np.ndarray | None,
    split_mask: Callable[[np.ndarray], np.ndarray],
    working_shape: tuple[int, ...],
    min_relative_area: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return an instance map for `class_map`, and the class of each instance ID.

    Instances in `annotated_map` keep their IDs and extend over their connected components. The other pixels
    of each class are split at `working_shape`, and fragments of at most `min_relative_area` of the largest
    instance join the nearest one.
    """
    instance_map = np.zeros(class_map.shape, np.uint16)
    class_ids = np.zeros(1 if annotated_map is None else int(annotated_map.max()) + 1, np.uint8)
    for class_id in np.flatnonzero(_find_used_labels(class_map, _CLASS_ID_COUNT)).astype(np.uint8):
        is_unassigned = class_map == class_id
        if annotated_map is not None:
            # An annotated instance that spans several classes keeps its ID in the first of them.
            markers = annotated_map * is_unassigned * (class_ids == 0)[annotated_map]
            if markers.any():
                components = label_components(is_unassigned)
                is_connected = np.isin(components, components[markers > 0])
                instance_map |= fill_nearest_label(markers, is_connected)
                class_ids[_find_used_labels(markers, len(class_ids))] = class_id
                is_unassigned &= ~is_connected
        if not is_unassigned.any():
            continue

        split_map = split_mask(resize_nearest(is_unassigned, working_shape))
        areas = np.bincount(split_map.ravel(), minlength=2)[1:]
        instance_count = max(1, int(np.sum(areas > min_relative_area * areas[0])))
        instance_count = min(instance_count, MAX_INSTANCE_ID + 1 - len(class_ids))
        if split_map.any():
            split_map = fill_nearest_label(split_map * (split_map <= instance_count), is_unassigned)
        else:
            split_map = is_unassigned.astype(np.uint16)
        instance_map[is_unassigned] = split_map[is_unassigned] + (len(class_ids) - 1)
        class_ids = np.r_[class_ids, np.full(instance_count, class_id)]
    return instance_map, class_ids


def _select_instances(
    areas: np.ndarray, confidence_sums: np.ndarray, is_rare_class: np.ndarray
) -> np.ndarray:
    """Return a boolean array that is False for instances that are too small to keep.

    All arrays are indexed by instance ID. `areas` holds pixel counts, and `confidence_sums` the sum of the
    per-pixel confidence in each instance.
    """
    mean_confidence = confidence_sums / areas.clip(1)
    is_uncertain = is_rare_class & (mean_confidence < LOW_CONFIDENCE_RATIO * mean_confidence.max())
    min_mass = np.where(is_uncertain, MIN_RELATIVE_MASS_UNCERTAIN, MIN_RELATIVE_MASS) * confidence_sums.max()
    min_area = np.clip(areas.max() / MIN_INSTANCE_AREA, 1, MIN_INSTANCE_AREA)
    keep = (confidence_sums >= min_mass) & (areas >= min_area)

    discarded_mass = confidence_sums[~keep & ~is_rare_class].sum()
    if discarded_mass > MAX_DISCARDED_FRACTION * confidence_sums.sum():
        keep |= ~is_rare_class & (areas > 0)
    return keep


def remove_small_components(mask: np.ndarray, instances: Instances) -> np.ndarray:
    """Remove the connected components of a mask that contain no instance.

    Parameters
    ----------
    mask : ndarray of shape (H, W), dtype bool
        Foreground mask.
    instances : Instances
        Result of `extract_instances` for `mask`, in which small components have no ID.

    Returns
    -------
    ndarray of shape (H, W), dtype bool
    """
    working_mask = resize_nearest(mask, instances.instance_map.shape)
    if not (working_mask & (instances.instance_map == 0)).any():
        return mask
    components = label_components(working_mask)
    has_instance = _find_used_labels(components * (instances.instance_map > 0), int(components.max()) + 1)
    nearest_components = fill_nearest_label(components, np.ones_like(working_mask))
    return mask & resize_nearest(has_instance[nearest_components], mask.shape)


def label_components(mask: np.ndarray) -> np.ndarray:
    """Label the 8-connected components of a mask.

    Parameters
    ----------
    mask : ndarray of shape (H, W), dtype bool
        Foreground mask.

    Returns
    -------
    ndarray of shape (H, W), dtype uint16
        Labels from 1, clipped to `MAX_INSTANCE_ID`, and 0 for background.
    """
    if not mask.any():
        return np.zeros(mask.shape, np.uint16)
    _, components = cv2.connectedComponents(mask.view(np.uint8))
    return np.minimum(components, MAX_INSTANCE_ID).astype(np.uint16)


def fill_nearest_label(label_map: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Assign the nearest nonzero label to each pixel of a mask.

    Parameters
    ----------
    label_map : ndarray of shape (h, w)
        Labels at any resolution, with 0 for unlabeled pixels.
    mask : ndarray of shape (H, W), dtype bool
        Pixels to label.

    Returns
    -------
    ndarray of shape (H, W)
        Labels inside `mask`, and 0 outside it.
    """
    resized_map = resize_nearest(label_map, mask.shape) * mask
    if np.count_nonzero(resized_map) == np.count_nonzero(mask) or not label_map.any():
        return resized_map
    # OpenCV numbers the labeled pixels from 1, in row-major order.
    _, nearest_pixels = cv2.distanceTransformWithLabels(
        (label_map == 0).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    filled_map = label_map[label_map > 0][nearest_pixels - 1]
    return resize_nearest(filled_map, mask.shape) * mask


def _find_used_labels(label_map: np.ndarray, label_count: int) -> np.ndarray:
    """Return a boolean array of shape (label_count,) that is True for the nonzero labels in `label_map`."""
    labels = label_map.ravel()
    is_used = np.zeros(label_count, bool)
    # Indexing with only the first pixel of each run is faster than indexing with all pixels.
    is_run_start = labels[1:] != labels[:-1]
    is_used[labels[0]] = True
    is_used[labels[1:][is_run_start]] = True
    is_used[0] = False
    return is_used
