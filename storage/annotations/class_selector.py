"""Parsing of the `label` option."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from PIL import ImageColor

from cosegment.storage.annotations.types import normalize_class_name, pack_rgb

ALL_CLASSES = "all"


@dataclass(frozen=True)
class ClassSelector:
    """The user's selection among the annotated classes.

    Attributes
    ----------
    text : str
        A class name, a class ID, a color or "all". Empty if the user selected nothing.
    """

    text: str = ""

    @classmethod
    def from_label(cls, label: str | int | None) -> Self:
        """Create a selector from the value of the `label` option."""
        return cls("" if label is None else str(label).strip())

    @property
    def selects_all(self) -> bool:
        """Whether all classes are merged into one."""
        return normalize_class_name(self.text) == ALL_CLASSES

    @property
    def class_id(self) -> int | None:
        """`text` as an integer, or None if it is not one."""
        return int(self.text) if self.text.isdecimal() else None

    @cached_property
    def color(self) -> int | None:
        """`text` as 0xRRGGBB, or None if it is not a CSS color."""
        with suppress(ValueError):
            return int(pack_rgb(np.array(ImageColor.getrgb(self.text)[:3])))
        return None

    @property
    def is_pixel_value(self) -> bool:
        """Whether `text` is an ID or a color rather than a class name."""
        return self.class_id is not None or self.color is not None
