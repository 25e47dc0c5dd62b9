"""Axis-aligned bounding boxes, and their conversion to the layouts of file formats and libraries."""

from typing import Self

import numpy as np

from cosegment.core.schema import stored_as, stored_type


@stored_type("Box")
class BoundingBox:
    """Axis-aligned rectangle in pixels. `bottom` and `right` are exclusive."""

    top: int = stored_as("top")
    bottom: int = stored_as("bottom")
    left: int = stored_as("left")
    right: int = stored_as("right")

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> Self:
        """Return the tight box of the foreground in `mask` (H, W), or an all-zero box if it is empty."""
        rows = np.flatnonzero(mask.any(axis=1))
        columns = np.flatnonzero(mask.any(axis=0))
        if not len(rows):
            return cls(0, 0, 0, 0)
        return cls(int(rows[0]), int(rows[-1]) + 1, int(columns[0]), int(columns[-1]) + 1)

    @classmethod
    def from_slices(cls, rows: slice, columns: slice) -> Self:
        """Convert the slices that `scipy.ndimage.find_objects` returns."""
        return cls(rows.start, rows.stop, columns.start, columns.stop)

    @classmethod
    def from_xyxy(cls, left: int, top: int, right: int, bottom: int) -> Self:
        """Convert the corner layout of annotations."""
        return cls(top, bottom, left, right)

    @property
    def width(self) -> int:
        """Width in pixels."""
        return self.right - self.left

    @property
    def height(self) -> int:
        """Height in pixels."""
        return self.bottom - self.top

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices."""
        return np.s_[self.top : self.bottom, self.left : self.right]

    @property
    def xyxy(self) -> tuple[int, int, int, int]:
        """Left, top, right and bottom."""
        return self.left, self.top, self.right, self.bottom

    @property
    def xywh(self) -> tuple[int, int, int, int]:
        """Left, top, width and height."""
        return self.left, self.top, self.width, self.height

    def crop(self, image: np.ndarray) -> np.ndarray:
        """Return a view of the part of `image` inside the box."""
        return image[self.slices]

    def expand(self, margin: int) -> BoundingBox:
        """Return the box with `margin` pixels added on each side."""
        return BoundingBox(self.top - margin, self.bottom + margin, self.left - margin, self.right + margin)

    def clip(self, image_shape: tuple[int, ...]) -> BoundingBox:
        """Return the part of the box inside an image of shape (H, W, ...)."""
        height, width = image_shape[:2]
        return BoundingBox(
            max(self.top, 0), min(self.bottom, height), max(self.left, 0), min(self.right, width)
        )
