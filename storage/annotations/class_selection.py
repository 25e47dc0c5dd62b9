"""Selection of the annotated classes to segment, with errors where the annotations are ambiguous."""

import difflib
import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cosegment.core.errors import CosegmentError, format_option
from cosegment.storage.annotations import voc
from cosegment.storage.annotations.alignment import (
    BACKGROUND,
    FOREGROUND,
    UNKNOWN,
    align_box_to_image,
    align_to_image,
)
from cosegment.storage.annotations.class_selector import ALL_CLASSES, ClassSelector
from cosegment.storage.annotations.types import (
    UNNAMED_CATEGORY,
    VOID_ID,
    WHITE,
    Annotation,
    Category,
    LabelMap,
    normalize_class_name,
)
from cosegment.storage.images.source import ImageSource

logger = logging.getLogger("cosegment")

MAX_LISTED_CLASSES = 20  # Classes in one message.
MAX_INSTANCE_ID = 2**16 - 2  # A 16-bit ID map needs one more value for void pixels.
_BINARY_FOREGROUND_KEYS = {"1", str(WHITE)}  # The two usual foreground values of a binary mask.


@dataclass(frozen=True)
class ClassSelection:
    """A partition of the annotated classes into foreground and background.

    Attributes
    ----------
    selected : tuple of Category
        Classes to segment.
    ignored : tuple of Category
        Classes that are treated as background.
    background_selector : ClassSelector or None
        If it matches the background of a mask image, that background is selected instead.
    merged_category : Category or None
        The class into which `selected` is merged. None if the classes stay separate.
    """

    selected: tuple[Category, ...]
    ignored: tuple[Category, ...] = ()
    background_selector: ClassSelector | None = None
    merged_category: Category | None = None

    def get_selected_ids(self, label_map: LabelMap) -> list[int]:
        """Return the region IDs of `label_map` that are foreground."""
        if (
            self.background_selector
            and label_map.background_category
            and _is_selected(label_map.background_category, self.background_selector)
        ):
            return [0]
        keys = {category.key for category in (*self.selected, UNNAMED_CATEGORY)}
        return [region_id for region_id, category in label_map.categories.items() if category.key in keys]

    def build_annotation(self, label_map: LabelMap, image: ImageSource) -> Annotation:
        """Rasterize the selected classes of `label_map` at the size of `image`.

        Strokes (lines and points) are ignored if a selected region is a box. Together with filled
        regions, they are used only if most of their pixels lie outside those regions.
        """
        name = label_map.display_path
        is_stretched = label_map.is_stretched
        selected_ids = self.get_selected_ids(label_map)
        output_ids = _remap_to_16_bits(selected_ids, name)
        void_value = max(output_ids.values(), default=0) + 1
        stroke_ids = label_map.stroke_ids.intersection(selected_ids)
        area_values = {region_id: output_ids[region_id] for region_id in output_ids.keys() - stroke_ids}
        id_map = label_map.rasterize({VOID_ID: void_value} | area_values, 0)

        is_scribble = False
        other_seeds: np.ndarray | int = BACKGROUND
        if label_map.stroke_ids and not label_map.boxes.keys() & selected_ids:
            strokes = label_map.rasterize({region_id: output_ids[region_id] for region_id in stroke_ids}, 0)
            is_scribble = not area_values or bool(strokes.any() and np.mean(id_map[strokes > 0] == 0) > 0.5)
            if is_scribble:
                id_map = np.where(strokes > 0, strokes, id_map)
                drawn_ids = {*label_map.categories, *label_map.stroke_ids}
                other_seeds = label_map.rasterize(dict.fromkeys(drawn_ids, BACKGROUND), UNKNOWN)
        seeds = np.where(id_map > 0, np.uint8(FOREGROUND), other_seeds)
        seeds[id_map == void_value] = UNKNOWN
        id_map = align_to_image(id_map * (id_map != void_value), image, name, is_stretched)

        instance_map = id_map if label_map.has_instance_ids and not is_scribble else None
        if instances := label_map.instance_label_map:
            instance_ids = _remap_to_16_bits(instances.categories, instances.display_path)
            instance_map = align_to_image(
                instances.rasterize(instance_ids, 0), image, instances.display_path, is_stretched
            )
        boxes = {
            output_ids[region_id]: align_box_to_image(
                label_map.boxes[region_id], seeds.shape, image, name, is_stretched
            )
            for region_id in selected_ids
            if region_id in label_map.boxes
        }
        categories = {
            output_ids[region_id]: self.merged_category or label_map.categories[region_id]
            for region_id in selected_ids
        }
        pixel_annotation_type: Literal["scribbles", "mask"] = "scribbles" if is_scribble else "mask"
        return Annotation(
            annotation_type="boxes" if boxes else pixel_annotation_type,
            seeds=align_to_image(seeds, image, name, is_stretched),
            id_map=id_map,
            categories=categories,
            instance_map=instance_map,
            boxes=boxes,
            is_multiclass=self.merged_category is None,
            crowd_ids=frozenset(
                output_ids[region_id] for region_id in label_map.crowd_ids & output_ids.keys()
            ),
        )


def select_classes(
    label_maps: Sequence[LabelMap], selector: ClassSelector, group: str = ""
) -> ClassSelection:
    """Select the classes to segment in one group of images.

    Parameters
    ----------
    label_maps : sequence of LabelMap
        The annotations of the group.
    selector : ClassSelector
        The `label` option.
    group : str, optional
        Group name. If `selector` is empty and a class has this name, that class is selected.

    Returns
    -------
    ClassSelection

    Raises
    ------
    CosegmentError
        If `selector` is empty and the masks may be either binary or multiclass.
    """
    categories = {category for label_map in label_maps for category in label_map.categories.values()}
    categories -= {UNNAMED_CATEGORY}
    if selector.selects_all:
        return ClassSelection(_deduplicate_categories(categories), merged_category=UNNAMED_CATEGORY)
    if not selector.text and any(category.has_name(group) for category in categories):
        selector = ClassSelector(group)
    if not selector.text:
        keys = {category.key for category in categories}
        if len(keys) < 2 or keys == _BINARY_FOREGROUND_KEYS:
            merged_category = _merge_categories(categories, selector)
            return ClassSelection(_deduplicate_categories(categories), merged_category=merged_category)
        _validate_multiclass_masks(label_maps, categories)
        return ClassSelection(_deduplicate_categories(categories))

    selected = match_categories(categories, selector)
    if not selector.is_pixel_value:
        # A name cannot select among unnamed colors, but it applies if there is only one.
        colors = {category for category in categories if _is_mask_color(category) and category.class_id != 1}
        has_one_color = len(_deduplicate_categories(colors)) == 1
        if has_one_color and (not selected or all(color.is_gray for color in colors)):
            selected |= colors
        _warn_about_similar_names(selector, categories - selected)
    selected_keys = {category.key for category in selected}
    ignored = [category for category in categories if category.key not in selected_keys]
    return ClassSelection(
        selected=_deduplicate_categories(selected),
        ignored=_deduplicate_categories(ignored),
        background_selector=None if any(category.name for category in selected) else selector,
        merged_category=_merge_categories(selected, selector),
    )


def match_categories(categories: Collection[Category], selector: ClassSelector) -> set[Category]:
    """Return the classes that `selector` names, or else those that it matches by ID, color or VOC name."""
    named = {category for category in categories if category.has_name(selector.text)}
    return named or {category for category in categories if _is_selected(category, selector)}


def validate_mask_polarity(label_map: LabelMap, selector: ClassSelector) -> None:
    """Raise `CosegmentError` if a mask may be either inverted or a close-up, judging by its border."""
    border_category = label_map.categories.get(label_map.border_id)
    if border_category is None or selector.is_pixel_value or not _is_mask_color(border_category):
        return
    is_white = border_category == UNNAMED_CATEGORY or border_category.class_id == WHITE
    inner_categories = [category for category in label_map.categories.values() if category != border_category]
    if is_white or not inner_categories:
        inner_label = str(inner_categories[0]) if inner_categories else "0"
        outer_label = str(WHITE if is_white else border_category)
        raise CosegmentError(
            f"{label_map.display_path}: the mask is {'white' if is_white else outer_label} along the image "
            f"border. Pass {_format_label_option(inner_label)} if the foreground is the inner region, "
            f"or {_format_label_option(outer_label)} if it is the outer region."
        )


def make_unknown_class_error(selector: ClassSelector, selections: Iterable[ClassSelection]) -> CosegmentError:
    """Return the error for a `selector` that matches no annotation. It lists the available classes."""
    categories = [
        category for selection in selections for category in (*selection.selected, *selection.ignored)
    ]
    message = f"{format_option('label', selector.text)}: no mask has this class."
    if categories:
        message += f" They have: {format_category_list(categories)}."
        has_names = any(category.name for category in categories)
        is_voc_class = normalize_class_name(selector.text) in voc.CLASS_NAMES
        if not (selector.is_pixel_value or has_names or is_voc_class):
            message += f" {selector.text!r} is not a PASCAL VOC class,"
            message += " and no classes.txt or labelmap.txt names them."
    return CosegmentError(message)


def format_category_list(categories: Collection[Category]) -> str:
    """Join up to `MAX_LISTED_CLASSES` distinct classes with commas."""
    distinct = _deduplicate_categories(categories)
    ellipsis = ", …" if len(distinct) > MAX_LISTED_CLASSES else ""
    return ", ".join(map(str, distinct[:MAX_LISTED_CLASSES])) + ellipsis


def _is_selected(category: Category, selector: ClassSelector) -> bool:
    """Return whether `selector` matches `category` by name, ID, color or PASCAL VOC name."""
    if category.has_name(selector.text):
        return True
    if selector.class_id is not None:
        return selector.class_id == (
            category.class_id if category.category_id is None else category.category_id
        )
    if selector.color is not None:
        return category.color == selector.color
    class_id = category.class_id or 0
    has_voc_id = not category.name and 0 < class_id < len(voc.CLASS_NAMES)
    return has_voc_id and voc.CLASS_NAMES[class_id] == normalize_class_name(selector.text)


def _is_mask_color(category: Category) -> bool:
    """Return whether `category` could be the foreground of a binary mask: 1, white or an unnamed color."""
    if category.name:
        return False
    return category.is_approximate or category.key in _BINARY_FOREGROUND_KEYS or not category.key.isdecimal()


def _deduplicate_categories(categories: Iterable[Category]) -> tuple[Category, ...]:
    """Return one category for each key, sorted by ID and then by descending color."""
    ordered = sorted(
        categories, key=lambda category: (category.class_id or 0, -(category.color or 0), category.key)
    )
    return tuple({category.key: category for category in ordered}.values())


def _merge_categories(categories: Collection[Category], selector: ClassSelector) -> Category:
    """Return one class with the name and ID from the annotations, or else the name from `selector`."""
    # The foreground value of a binary mask identifies no class.
    candidates = [
        category for category in _deduplicate_categories(categories) if not _is_mask_color(category)
    ]
    default = candidates[0] if candidates else UNNAMED_CATEGORY
    representative = next((category for category in candidates if category.name), default)
    default_name = "" if selector.is_pixel_value else selector.text
    return Category(
        representative.name or default_name, representative.class_id, category_id=representative.category_id
    )


def _remap_to_16_bits(region_ids: Collection[int], display_path: str) -> dict[int, int]:
    """Map each ID to itself if all are from 1 to `MAX_INSTANCE_ID`, and otherwise to its rank."""
    if len(region_ids) > MAX_INSTANCE_ID:
        raise CosegmentError(
            f"{display_path}: has {len(region_ids):,} objects, over the limit of {MAX_INSTANCE_ID:,}"
        )
    all_in_range = all(0 < region_id <= MAX_INSTANCE_ID for region_id in region_ids)
    return {
        region_id: region_id if all_in_range else rank for rank, region_id in enumerate(sorted(region_ids), 1)
    }


def _validate_multiclass_masks(label_maps: Sequence[LabelMap], categories: Collection[Category]) -> None:
    """Raise `CosegmentError` if masks with several values may be binary masks.

    That is so if white never occurs together with another class, or if there are two unnamed values
    and no background.
    """
    white_masks = [
        label_map
        for label_map in label_maps
        if any(category.key == str(WHITE) for category in label_map.categories.values())
    ]
    is_white_isolated = all(
        category.key == str(WHITE) for label_map in white_masks for category in label_map.categories.values()
    )
    has_names = any(category.name for category in categories)
    if white_masks and is_white_isolated:
        problem = f"{white_masks[0].display_path}: the mask is plain white, but the annotations have"
    elif len(categories) == 2 and not has_names and not any(map(_has_background, label_maps)):
        problem = f"{label_maps[0].display_path}: the mask has no background, only"
    else:
        return
    raise CosegmentError(
        f"{problem} several classes: {format_category_list(categories)}. Select one with "
        f"{format_option('label')}, or merge them with {format_option('label', ALL_CLASSES)}."
    )


def _has_background(label_map: LabelMap) -> bool:
    """Return whether `label_map` has background pixels. One with instance IDs is assumed to."""
    return label_map.has_instance_ids or bool(label_map.rasterize({0: 1}, 0).any())


def _warn_about_similar_names(selector: ClassSelector, ignored: Collection[Category]) -> None:
    """Log a warning if the name of an ignored class may be a misspelling of the selected name."""
    selected_name = normalize_class_name(selector.text)
    ignored_names = {category.key for category in ignored if category.name}
    similar_names = {name for name in ignored_names if selected_name in name}
    similar_names.update(difflib.get_close_matches(selected_name, ignored_names))
    if similar_names:
        logger.warning(
            "Only %r is foreground. These classes are treated as background: %s",
            selected_name,
            sorted(similar_names),
        )


def _format_label_option(value: str) -> str:
    """Format the `label` option. A color is always quoted, since "#" starts a comment in a shell."""
    option = format_option("label", int(value) if value.isdecimal() else value)
    return option.replace(f" {value}", f" '{value}'") if value.startswith("#") else option
