"""Data types to which all annotation formats are converted."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from cosegment.storage.images.source import normalize_filename

VOID_ID = -1  # Region ID of undecided pixels in a `LabelMap`. Files store them as `voc.VOID_INDEX`.
WHITE = 255
GRAY_COLOR_MULTIPLIER = 0x010101  # Converts a gray level to 0xRRGGBB.

type NormalizedBox = tuple[float, float, float, float]  # Left, top, right, bottom, as fractions of the size.

# "drawn" keeps each shape's type, "areas" fills all shapes, and "boxes" uses their bounding boxes.
type ShapeMode = Literal["drawn", "areas", "boxes"]


@dataclass(frozen=True)
class Category:
    """An annotated class, with whichever identifiers the annotation files provide.

    Attributes
    ----------
    name : str
        Class name, or "".
    class_id : int or None
        Pixel value or palette index, or the ID in a COCO or YOLO file, plus one if that numbers from 0.
    color : int or None
        Color in a mask image, as 0xRRGGBB.
    is_approximate : bool
        True if `color` was estimated from noisy pixels.
    category_id : int or None
        ID as written in a COCO file, which the COCO export restores.
    is_name_exact : bool
        True if a variant spelling of `name` is another class. See `distinguish_similar_names`.
    """

    name: str = ""
    class_id: int | None = None
    color: int | None = None
    is_approximate: bool = False
    category_id: int | None = None
    is_name_exact: bool = False

    @classmethod
    def from_class_id(cls, class_id: int) -> Self:
        """Create the unnamed class of a value in a grayscale mask."""
        return cls("", class_id, class_id * GRAY_COLOR_MULTIPLIER if class_id <= WHITE else None)

    @property
    def key(self) -> str:
        """Identity of the class across files: its normalized name, or else its ID or color."""
        if self.name:
            return self.name if self.is_name_exact else normalize_class_name(self.name)
        return str(self.class_id) if self.color is None or self.is_gray else f"#{self.color:06x}"

    def has_name(self, name: str) -> bool:
        """Return whether the class is named, and `name` is an accepted spelling of its name."""
        return bool(self.name) and self.key == (name if self.is_name_exact else normalize_class_name(name))

    @property
    def is_gray(self) -> bool:
        """Whether `color` is the gray level that equals `class_id`."""
        return self.class_id is not None and self.color == self.class_id * GRAY_COLOR_MULTIPLIER

    def __str__(self) -> str:
        if self == UNNAMED_CATEGORY:
            return "the object"
        if self.name and self.color is not None:
            return f"{self.class_id} ({self.name})"
        return self.name or self.key


UNNAMED_CATEGORY = Category()  # The foreground of an annotation without classes, such as a cutout.


@dataclass(frozen=True)
class LabelMap:
    """One image's annotation as numbered regions, before classes are selected.

    Region 0 is the background, and `VOID_ID` is undecided.

    Attributes
    ----------
    display_path : str
        Location for messages.
    categories : mapping of int to Category
        Class of each region other than background and void.
    rasterize : callable
        ``rasterize(values, fill_value)`` returns an array of the annotation's size, with
        ``values[region_id]`` in the listed regions and `fill_value` elsewhere.
    background_category : Category or None
        Class of region 0 in a mask image that may be inverted.
    border_id : int
        The region that covers most of the border of such an image.
    has_instance_ids : bool
        True if each region is one instance, False if it is a whole class.
    boxes : mapping of int to NormalizedBox
        Regions that have a box instead of pixels.
    stroke_ids : frozenset of int
        Regions that are lines or points. Includes 0 if there are background strokes.
    instance_label_map : LabelMap or None
        Instances from a separate file.
    crowd_ids : frozenset of int
        Regions that cover several instances of their class.
    invalid_categories : frozenset of Category
        Classes of the boxes that were dropped because they have no area.
    is_stretched : bool
        True if an exporter resized the annotation without preserving the aspect ratio.
    """

    display_path: str
    categories: Mapping[int, Category]
    rasterize: Callable[[Mapping[int, int], int], np.ndarray]
    background_category: Category | None = None
    border_id: int = 0
    has_instance_ids: bool = False
    boxes: Mapping[int, NormalizedBox] = field(default_factory=dict)
    stroke_ids: frozenset[int] = frozenset()
    instance_label_map: LabelMap | None = None
    crowd_ids: frozenset[int] = frozenset()
    invalid_categories: frozenset[Category] = frozenset()
    is_stretched: bool = False


@dataclass(frozen=True)
class Annotation:
    """One image's annotation of the selected classes, at the size of the image.

    Attributes
    ----------
    annotation_type : {"mask", "boxes", "scribbles"}
        Form of the annotation.
    seeds : ndarray of shape (H, W), uint8
        Seeds for the union of the selected classes.
    id_map : ndarray of shape (H, W)
        Region ID of each pixel, or 0 outside the selected classes.
    categories : mapping of int to Category
        Class of each region.
    instance_map : ndarray of shape (H, W) or None
        Instance IDs, if the annotation distinguishes instances.
    boxes : mapping of int to tuple of int
        (left, top, right, bottom) in pixels, for each region that is a box.
    is_multiclass : bool
        True if the annotations of the image's group have several classes.
    crowd_ids : frozenset of int
        The regions in `id_map` that cover several instances of their class.
    """

    annotation_type: Literal["mask", "boxes", "scribbles"]
    seeds: np.ndarray
    id_map: np.ndarray
    categories: Mapping[int, Category]
    instance_map: np.ndarray | None
    boxes: Mapping[int, tuple[int, ...]]
    is_multiclass: bool
    crowd_ids: frozenset[int] = frozenset()


def normalize_class_name(name: str) -> str:
    """Fold case, Unicode forms and trailing periods, which vary as users retype a name per shape."""
    return normalize_filename(unicodedata.normalize("NFKC", name)).rstrip(". ")


def distinguish_similar_names[K](categories: Mapping[K, Category]) -> dict[K, Category]:
    """Keep the classes of one declared list apart, even if their names differ only as "A" and "A." do."""
    name_counts = Counter(map(normalize_class_name, {category.name for category in categories.values()}))
    return {
        key: replace(category, is_name_exact=name_counts[normalize_class_name(category.name)] > 1)
        for key, category in categories.items()
    }


def get_raster_dtype(values: Mapping[int, int], fill_value: int) -> np.dtype:
    """Return the smallest dtype for the result of ``LabelMap.rasterize(values, fill_value)``."""
    return np.min_scalar_type(max([fill_value, *values.values()]))


def pack_rgb(colors: np.ndarray) -> np.ndarray:
    """Pack (..., 3) RGB colors into integers 0xRRGGBB."""
    red, green, blue = np.moveaxis(colors, -1, 0)
    return red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue


def unpack_rgb(packed_colors: np.ndarray | int) -> np.ndarray:
    """Unpack integers 0xRRGGBB into (..., 3) RGB colors."""
    return np.asarray(packed_colors)[..., None] >> np.array([16, 8, 0]) & 0xFF
