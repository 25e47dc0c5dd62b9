"""The state of one image under interactive editing. Each tool is a pure function of this state."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cosegment.tasks.instances.extraction import MAX_INSTANCE_ID


@dataclass(frozen=True)
class EditState:
    """The labels and scribbles of one image. All arrays have shape (H, W), and are never modified.

    Attributes
    ----------
    class_map : ndarray of uint8
        Class ID of each pixel, or 0 for background.
    instance_map : ndarray of uint16
        Instance ID of each pixel, or 0 for background. Each instance has one class.
    deleted_map : ndarray of uint16
        On the background that edits have removed from instances, one ID for each instance and edit.
        Only a gesture on such an area can restore it.
    scribbles : ndarray of uint8
        Nonzero where the user has painted. Only painting over these pixels changes them.
    """

    class_map: np.ndarray
    instance_map: np.ndarray
    deleted_map: np.ndarray
    scribbles: np.ndarray

    @cached_property
    def mask(self) -> np.ndarray:
        """The boolean foreground mask."""
        return self.class_map > 0

    def assign_pixels(self, pixels: np.ndarray, instance_ids: np.ndarray | int, class_id: int) -> EditState:
        """Return the state in which the boolean mask `pixels` is foreground of class `class_id`.

        `instance_ids` is one ID for all of them, or one for each in row-major order.
        """
        indices = np.flatnonzero(pixels)
        added_indices = indices[~self.mask.take(indices)]
        return EditState(
            _replace_pixels(self.class_map, indices, class_id),
            _replace_pixels(self.instance_map, indices, instance_ids),
            _replace_pixels(self.deleted_map, added_indices, 0),
            _replace_pixels(self.scribbles, added_indices, 0),
        )

    def remove_pixels(self, pixels: np.ndarray) -> EditState:
        """Return the state in which the boolean mask `pixels` is background."""
        indices = np.flatnonzero(pixels & self.mask)
        _, instance_ranks = np.unique(self.instance_map.take(indices), return_inverse=True)
        deleted_ids = np.minimum(instance_ranks + int(self.deleted_map.max()) + 1, MAX_INSTANCE_ID)
        return EditState(
            _replace_pixels(self.class_map, indices, 0),
            _replace_pixels(self.instance_map, indices, 0),
            _replace_pixels(self.deleted_map, indices, deleted_ids),
            _replace_pixels(self.scribbles, indices, 0),
        )

    def add_scribble(self, footprint: np.ndarray, value: int) -> EditState:
        """Return the state in which `scribbles` has `value` under the boolean mask `footprint`."""
        return replace(self, scribbles=_replace_pixels(self.scribbles, np.flatnonzero(footprint), value))

    def has_same_labels(self, other: EditState) -> bool:
        """Return whether `other` has the same classes and instances."""
        has_same_classes = np.array_equal(self.class_map, other.class_map)
        return has_same_classes and np.array_equal(self.instance_map, other.instance_map)


def _replace_pixels(image: np.ndarray, indices: np.ndarray, values: np.ndarray | int) -> np.ndarray:
    """Return `image` with `values` at the flat `indices`. It is copied only if that changes it."""
    if (image.take(indices) == values).all():
        return image
    result = image.copy()
    result.put(indices, values)
    return result
