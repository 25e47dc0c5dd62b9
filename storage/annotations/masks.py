"""Interpretation of the pixel values of mask images as classes, background and void."""

from collections.abc import Mapping
from dataclasses import replace

import cv2
import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.core.run_length import RunLengthArray
from cosegment.storage.annotations import voc
from cosegment.storage.annotations.class_names import ClassNameTable
from cosegment.storage.annotations.class_selector import ClassSelector
from cosegment.storage.annotations.color_quantization import (
    FOOTPRINT_3X3,
    MAX_COMPRESSION_NOISE,
    MIN_FOREGROUND_BRIGHTNESS,
    has_single_gray_level,
    has_speckle_noise,
    is_antialiased,
    quantize_antialiased_mask,
)
from cosegment.storage.annotations.raster import Raster, find_unique_values
from cosegment.storage.annotations.types import (
    GRAY_COLOR_MULTIPLIER,
    UNNAMED_CATEGORY,
    VOID_ID,
    WHITE,
    Category,
    LabelMap,
    distinguish_similar_names,
    get_raster_dtype,
    pack_rgb,
    unpack_rgb,
)
from cosegment.storage.images.label_png import VOC_PALETTE, parse_class_names_json

MAX_CLASSES_PER_MASK = 32  # A file with more distinct values is an instance map.
MAX_LAYER_COLORS = 8  # A transparent image with more colors is a cutout, not a class map.
WHITE_16_BIT = 65535
MIN_WHITE_16_BIT = 0.9 * WHITE_16_BIT  # A 16-bit mask with a lower maximum holds IDs, not gray levels.
TRIMAP_UNKNOWN_VALUES = (127, 128)
MAX_TEXTURE_FRACTION = 0.3  # Of a mask's pixels that may differ from both neighbors. A photograph has more.
MIN_BORDER_FRACTION = 0.75  # Of the image border. An object may cover one edge, or three in a close-up.

_VOC_COLORS = pack_rgb(VOC_PALETTE).tolist()
_VOC_ID_BY_COLOR = {
    _VOC_COLORS[class_id]: class_id for class_id in (*range(len(voc.CLASS_NAMES)), voc.VOID_INDEX)
}
_BACKGROUND_CATEGORY = Category.from_class_id(0)

type ValueToClass = dict[int, Category | None]  # The class of each pixel value, or None for void.


def parse_mask_raster(raster: Raster, class_names: ClassNameTable, selector: ClassSelector) -> LabelMap:
    """Split a mask image into regions and assign a class to each.

    Parameters
    ----------
    raster : Raster
        The mask image.
    class_names : ClassNameTable
        Names for its values or colors.
    selector : ClassSelector
        The `label` option. A selected value is a class even if it would otherwise be void or noise.

    Returns
    -------
    LabelMap

    Raises
    ------
    CosegmentError
        If the image is a photograph.
    """
    classes: ValueToClass
    if embedded_names := parse_class_names_json(raster.class_names_json):
        class_ids = find_unique_values(raster.values).tolist()
        named_classes = distinguish_similar_names(
            {class_id: Category(name, class_id) for class_id, name in embedded_names.items()}
        )
        classes = {class_id: named_classes.get(class_id, Category("", class_id)) for class_id in class_ids}
        classes[voc.VOID_INDEX] = None
        return _build_label_map(raster.display_name, raster.values, classes)
    if raster.is_boolean:
        return _build_label_map(raster.display_name, raster.values, {1: UNNAMED_CATEGORY})
    if raster.alpha is not None:
        return _parse_transparent_mask(raster, class_names, selector)

    values, classes = _parse_opaque_mask(raster, class_names, selector)
    label_map = _build_label_map(raster.display_name, values, classes)
    background_category = next(
        (category for category in classes.values() if category and category.class_id == 0),
        _BACKGROUND_CATEGORY,
    )
    border_value = _find_border_value(values) if len(classes) > 1 else 0
    border_id = border_value if border_value in label_map.categories else 0
    return replace(label_map, background_category=background_category, border_id=border_id)


def _parse_transparent_mask(raster: Raster, class_names: ClassNameTable, selector: ClassSelector) -> LabelMap:
    """Read a few flat colors other than black as classes, and any other image as a cutout."""
    is_opaque = raster.compute_opaque_mask()
    packed_colors = pack_rgb(raster.to_rgb()[is_opaque])
    unique_colors = find_unique_values(packed_colors) if len(packed_colors) else packed_colors
    if not 0 < len(unique_colors) <= MAX_LAYER_COLORS or unique_colors[0] == 0:
        return _build_label_map(raster.display_name, is_opaque.view(np.uint8), {1: UNNAMED_CATEGORY})
    if raster.palette is not None and _has_voc_palette(raster.values, raster.palette):
        flattened = Raster(raster.display_name, raster.values * is_opaque, raster.palette)
    else:
        flattened = Raster(raster.display_name, raster.to_rgb() * is_opaque[..., None])
    values, classes = _parse_opaque_mask(flattened, class_names, selector)
    return _build_label_map(raster.display_name, values, classes)


def _parse_opaque_mask(
    raster: Raster, class_names: ClassNameTable, selector: ClassSelector
) -> tuple[np.ndarray, ValueToClass]:
    """Return the (H, W) values of a palette, grayscale or RGB mask, and the class of each value."""
    if raster.palette is not None:
        indices = find_unique_values(raster.values).tolist()
        if _has_voc_palette(raster.values, raster.palette):
            classes = {index: _get_voc_category(index, indices, class_names, selector) for index in indices}
            return raster.values, classes
        if len(indices) > 1 and not np.ptp(raster.palette[indices], axis=0).any():
            # All entries have the same color, so only the indices carry information.
            return _parse_grayscale_mask(Raster(raster.display_name, raster.values), class_names, selector)
    elif raster.values.ndim == 2:
        return _parse_grayscale_mask(raster, class_names, selector)
    return _parse_color_mask(raster, class_names, selector)


def _parse_color_mask(
    raster: Raster, class_names: ClassNameTable, selector: ClassSelector
) -> tuple[np.ndarray, ValueToClass]:
    """Return the (H, W) values of a mask whose colors identify the classes, and the class of each value."""
    colors = raster.to_rgb()
    packed_colors = pack_rgb(colors)
    unique_colors = find_unique_values(packed_colors).tolist()
    if all(color % GRAY_COLOR_MULTIPLIER == 0 for color in unique_colors):
        gray_raster = replace(raster, values=colors[..., 0], palette=None)
        return _parse_grayscale_mask(gray_raster, class_names, selector)
    if _VOC_ID_BY_COLOR.keys() >= set(unique_colors) and not raster.is_lossy:
        class_ids = [_VOC_ID_BY_COLOR[color] for color in unique_colors]
        return packed_colors, {
            color: _get_voc_category(_VOC_ID_BY_COLOR[color], class_ids, class_names, selector)
            for color in unique_colors
        }

    selects_values = selector.is_pixel_value or selector.selects_all
    may_be_noisy = len(unique_colors) <= MAX_CLASSES_PER_MASK and not selects_values
    is_noisy = raster.is_lossy or (may_be_noisy and has_speckle_noise(packed_colors, colors))
    if is_noisy or (
        colors.max() >= MIN_FOREGROUND_BRIGHTNESS
        and is_antialiased(packed_colors, colors.sum(axis=2, dtype=np.uint16))
    ):
        return _parse_antialiased_mask(colors, raster.display_name)
    _reject_photograph(packed_colors, unique_colors, raster.display_name)
    if raster.palette is None:
        return packed_colors, {
            color: class_names.resolve_category(Category("", None if color else 0, color))
            for color in unique_colors
        }

    # Black is the background at any index, since PNG optimizers reorder palettes. Without black, index 0 is.
    indices = find_unique_values(raster.values).tolist()
    has_black = 0 in unique_colors
    classes: ValueToClass = {}
    for index, color in zip(indices, pack_rgb(raster.palette[indices]).tolist(), strict=True):
        if color == 0:
            class_id = 0
        elif index == 0 and has_black:
            class_id = None
        else:
            class_id = index
        classes[index] = class_names.resolve_category(Category("", class_id, color))
    if _has_void_index(raster.values, indices, selector):
        classes[voc.VOID_INDEX] = None
    return raster.values, classes


def _parse_grayscale_mask(
    raster: Raster, class_names: ClassNameTable, selector: ClassSelector
) -> tuple[np.ndarray, ValueToClass]:
    """Return the (H, W) values of a single-channel mask, and the class of each value."""
    values = raster.values
    unique_values = find_unique_values(values).tolist()
    min_value = unique_values[0]
    max_value = unique_values[-1]
    inner_values = unique_values[1:-1]
    if max_value and set(unique_values) <= {0, WHITE_16_BIT}:
        raster_8_bit = Raster(raster.display_name, (values >> 8).astype(np.uint8))
        return _parse_grayscale_mask(raster_8_bit, class_names, selector)

    is_trimap = min_value == 0 and max_value == WHITE and set(inner_values) <= set(TRIMAP_UNKNOWN_VALUES)
    has_many_values = len(unique_values) > MAX_CLASSES_PER_MASK
    is_gray_range = min_value >= 0 and (max_value <= WHITE or MIN_WHITE_16_BIT < max_value <= WHITE_16_BIT)
    if raster.is_lossy or (is_gray_range and (max_value >= MIN_FOREGROUND_BRIGHTNESS or has_many_values)):
        gray = (values >> 8 if max_value > WHITE else values).astype(np.uint8)
        colors = cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB)
        selects_gray_level = selector.selects_all or selector.class_id not in (None, 0, WHITE)
        may_be_noisy = not (selects_gray_level or has_many_values or is_trimap)
        is_noisy = raster.is_lossy or (
            may_be_noisy and (has_single_gray_level(gray) or has_speckle_noise(values, colors))
        )
        if is_noisy or is_antialiased(values, gray):
            return _parse_antialiased_mask(colors, raster.display_name)
    _reject_photograph(values, unique_values, raster.display_name)

    void_values = set()
    if _has_void_index(values, unique_values, selector):
        void_values = {voc.VOID_INDEX}
    elif is_trimap:
        void_values = {value for value in inner_values if _should_remain_void(values, value, selector)}
    classes: ValueToClass = {}
    for value in unique_values:
        if value < 0:
            classes[value] = None
        else:
            category = class_names.resolve_category(Category.from_class_id(value))
            classes[value] = None if value in void_values and not category.name else category
    return values, classes


def _parse_antialiased_mask(colors: np.ndarray, name: str) -> tuple[np.ndarray, ValueToClass]:
    """Quantize an (H, W, 3) mask, and return its color indices and the class of each index."""
    quantized = quantize_antialiased_mask(colors)
    if quantized is None:
        raise _make_photograph_error(name)
    color_indices, palette = quantized
    foreground_classes = dict(enumerate(map(_make_approximate_category, palette), 1)) or {1: UNNAMED_CATEGORY}
    classes: ValueToClass = {VOID_ID: None, 0: _BACKGROUND_CATEGORY, **foreground_classes}
    return color_indices, {index: classes[index] for index in find_unique_values(color_indices).tolist()}


def _make_approximate_category(color: int) -> Category:
    """Return the class of a color that was estimated from noisy pixels. A gray level is its class ID."""
    rgb = unpack_rgb(color)
    is_gray = np.ptp(rgb) < MAX_COMPRESSION_NOISE // 4
    category = Category.from_class_id(int(rgb.max())) if is_gray else Category(color=color)
    return replace(category, is_approximate=True)


def _has_voc_palette(indices: np.ndarray, palette: np.ndarray) -> bool:
    """Return whether all palette entries that occur in `indices` have their PASCAL VOC color."""
    used_indices = find_unique_values(indices)
    return bool((palette[used_indices] == VOC_PALETTE[used_indices]).all())


def _get_voc_category(
    class_id: int, used_ids: list[int], class_names: ClassNameTable, selector: ClassSelector
) -> Category | None:
    """Return the class of a PASCAL VOC palette index, or None for void.

    Other tools use this palette too, so the VOC names apply only if there is no class name file and all
    `used_ids` are VOC IDs.
    """
    is_void_index = class_id == voc.VOID_INDEX
    if is_void_index and selector.class_id != class_id and voc.VOID_INDEX - 1 not in used_ids:
        return None
    uses_voc_names = not class_names.categories and all(
        used_id < len(voc.CLASS_NAMES) or used_id == voc.VOID_INDEX for used_id in used_ids
    )
    name = voc.CLASS_NAMES[class_id] if uses_voc_names and not is_void_index else ""
    return class_names.resolve_category(Category(name, class_id, _VOC_COLORS[class_id]))


def _has_void_index(values: np.ndarray, unique_values: list[int], selector: ClassSelector) -> bool:
    """Return whether 255 means void, which it does if all other values are low class IDs."""
    is_class_map = (
        2 < len(unique_values) <= MAX_CLASSES_PER_MASK + 2
        and unique_values[-1] == voc.VOID_INDEX
        and unique_values[-2] < MIN_FOREGROUND_BRIGHTNESS
    )
    return is_class_map and _should_remain_void(values, voc.VOID_INDEX, selector)


def _should_remain_void(values: np.ndarray, void_value: int, selector: ClassSelector) -> bool:
    """Return False if `selector` makes `void_value` a class.

    "all" does so unless the value covers most of the contours of the other classes.
    """
    if not selector.selects_all:
        return selector.class_id != void_value
    foreground = ((values > 0) & (values != void_value)).view(np.uint8)
    contour_values = values[cv2.dilate(foreground, FOOTPRINT_3X3) > foreground]
    return bool(2 * np.count_nonzero(contour_values == void_value) > len(contour_values))


def _reject_photograph(values: np.ndarray, unique_values: list[int], name: str) -> None:
    """Raise `CosegmentError` if the image has many distinct values, little black and much texture."""
    if (
        len(unique_values) > MAX_CLASSES_PER_MASK
        and np.mean(values == 0) < MAX_TEXTURE_FRACTION
        and min(values.shape) > 1
    ):
        centers = values[:-1, :-1]
        is_textured = (centers != values[1:, :-1]) & (centers != values[:-1, 1:])
        if np.mean(is_textured) > MAX_TEXTURE_FRACTION:
            raise _make_photograph_error(name)


def _make_photograph_error(name: str) -> CosegmentError:
    """Return the error for a photograph that was passed as a mask."""
    return CosegmentError(f"{name}: this looks like a photograph, not a mask with a black background")


def _find_border_value(values: np.ndarray) -> int:
    """Return the value that covers over `MIN_BORDER_FRACTION` of the image border, or 0 if none does."""
    border = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    median = np.sort(border)[len(border) // 2]
    return int(median) if np.mean(border == median) > MIN_BORDER_FRACTION else 0


def _build_label_map(name: str, values: np.ndarray, classes: ValueToClass) -> LabelMap:
    """Build a label map with one region for each value. Values missing from `classes` are background.

    The pixels are run-length encoded, since all masks stay in memory until the classes are selected.
    """
    runs = RunLengthArray.from_array(values)
    unique_values, run_indices = np.unique(runs.values, return_inverse=True)
    region_ids = []
    categories = {}
    for value in unique_values.tolist():
        category = classes.get(value, _BACKGROUND_CATEGORY)
        if category is None:
            region_id = VOID_ID
        elif category.class_id == 0:
            region_id = 0
        else:
            region_id = value or int(unique_values[-1]) + 1  # Palette index 0 may be a class.
            categories[region_id] = category
        region_ids.append(region_id)

    def rasterize_regions(output_values: Mapping[int, int], fill_value: int) -> np.ndarray:
        dtype = get_raster_dtype(output_values, fill_value)
        lookup_table = np.array([output_values.get(region_id, fill_value) for region_id in region_ids], dtype)
        return replace(runs, values=lookup_table[run_indices]).to_array()

    return LabelMap(name, categories, rasterize_regions)
