"""Merging, renaming and dropping of annotated classes: the `merge_classes` option."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from cosegment.core.errors import CosegmentError, format_name_list, format_option
from cosegment.storage.annotations.class_selection import format_category_list, match_categories
from cosegment.storage.annotations.class_selector import ClassSelector
from cosegment.storage.annotations.types import UNNAMED_CATEGORY, Category, LabelMap, normalize_class_name

logger = logging.getLogger("cosegment")

BACKGROUND_TARGET = "background"  # Classes that are merged into it are dropped.
OTHER_CLASSES = "*"  # The classes that no other source or target names.

type ClassMerges = Mapping[str, Sequence[str]]  # The names, IDs or colors of the sources, by target name.


def merge_label_map_classes(
    label_maps: Sequence[LabelMap], merges: ClassMerges, declared_categories: Collection[Category] | None
) -> list[LabelMap]:
    """Replace each source class by its target class.

    If no class stays unchanged, the targets get the IDs from 1, in the order of `merges`. Otherwise a target
    takes the ID of the class that has its name, or else the lowest ID among its sources.

    Parameters
    ----------
    label_maps : sequence of LabelMap
        The annotations.
    merges : ClassMerges
        The `merge_classes` option.
    declared_categories : collection of Category or None
        The classes in class lists, which are valid sources even if no annotation has them. None disables the
        validation of the sources.

    Returns
    -------
    list of LabelMap
        One for each of `label_maps`.

    Raises
    ------
    CosegmentError
        If a class has two targets, no source matches a class, or all classes are dropped.
    """
    categories = {category for label_map in label_maps for category in label_map.categories.values()}
    categories -= {UNNAMED_CATEGORY}
    if declared_categories is not None:
        _validate_sources(merges, {*categories, *declared_categories})
    targets_by_key = _assign_targets(merges, categories)
    targets = [target for target in merges if normalize_class_name(target) != BACKGROUND_TARGET]
    is_complete = all(category.key in targets_by_key for category in categories)
    merged_categories = {}
    for rank, target in enumerate(targets, 1):
        sources = [category for category in categories if targets_by_key.get(category.key) == target]
        merged_categories[target] = Category(target, rank) if is_complete else _inherit_id(target, sources)

    def map_category(category: Category) -> Category | None:
        target = targets_by_key.get(category.key)
        return category if target is None else merged_categories.get(target)

    if categories and not any(map(map_category, categories)):
        raise CosegmentError(
            f"{format_option('merge_classes')} drops all classes: {format_category_list(categories)}."
        )
    merged_label_maps = []
    for label_map in label_maps:
        mapped_categories = {
            region_id: mapped_category
            for region_id, category in label_map.categories.items()
            if (mapped_category := map_category(category))
        }
        merged_label_maps.append(replace(label_map, categories=mapped_categories))
    return merged_label_maps


def _assign_targets(merges: ClassMerges, categories: Collection[Category]) -> dict[str, str]:
    """Return the target by category key.

    A source's name takes precedence over a target's name, which takes precedence over an ID, a color and "*".
    So annotations that are already merged keep their classes, although their IDs have changed.
    """
    targets_by_name = {normalize_class_name(target): target for target in merges}
    targets_by_key: dict[str, str] = {}
    default_target = None
    for target, sources in merges.items():
        if OTHER_CLASSES in sources:
            default_target = target
        for source in sources:
            for category in match_categories(categories, ClassSelector(source)):
                if category.key in targets_by_name and category.key != normalize_class_name(source):
                    continue
                previous_target = targets_by_key.setdefault(category.key, target)
                if previous_target != target:
                    raise CosegmentError(
                        f"{format_option('merge_classes')} merges the class {category} into both "
                        f"{previous_target} and {target}."
                    )
    targets_by_key = targets_by_name | targets_by_key
    if default_target is not None:
        for category in categories:
            targets_by_key.setdefault(category.key, default_target)
    return targets_by_key


def _inherit_id(target: str, sources: Iterable[Category]) -> Category:
    """Return the class `target` with the IDs of the source that has its name, or else the lowest IDs."""
    target_key = normalize_class_name(target)
    representative = min(
        (source for source in sources if source.class_id is not None),
        key=lambda source: (source.key != target_key, source.class_id, repr(source)),
        default=UNNAMED_CATEGORY,
    )
    return Category(target, representative.class_id, category_id=representative.category_id)


def _validate_sources(merges: ClassMerges, categories: Collection[Category]) -> None:
    """Log the sources that match none of `categories`. Raise `CosegmentError` if that holds for all.

    Formats without a class list do not reveal the classes that the annotated images lack.
    """
    sources = [source for sources in merges.values() for source in sources if source != OTHER_CLASSES]
    unknown_sources = [
        source for source in sources if not match_categories(categories, ClassSelector(source))
    ]
    if not unknown_sources:
        return
    message = (
        f"{format_option('merge_classes')}: no annotation has the class {format_name_list(unknown_sources)}. "
        f"They have: {format_category_list(categories) or 'no classes'}."
    )
    if len(unknown_sources) == len(sources):
        raise CosegmentError(message)
    logger.warning("%s", message)
