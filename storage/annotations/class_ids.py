"""Assignment of the class names and IDs that a run uses in all of its output."""

import itertools
from collections.abc import Iterable, Mapping

from cosegment.core.errors import CosegmentError, format_option
from cosegment.storage.annotations.class_selector import ALL_CLASSES
from cosegment.storage.annotations.types import UNNAMED_CATEGORY, Category
from cosegment.storage.images.limits import MAX_CLASS_ID


def assign_class_ids(
    categories_by_group: Mapping[str, Iterable[Category]],
) -> dict[str, dict[str, tuple[str, int]]]:
    """Assign an output name and an ID from 1 to `MAX_CLASS_ID` to each class.

    A class keeps the ID that it has in the annotations if that is valid and unused. The other classes
    get the unused IDs in order of name. The only class of a group is named after the group.

    Parameters
    ----------
    categories_by_group : mapping of str to iterable of Category
        The annotated classes of each group.

    Returns
    -------
    dict
        ``result[group][category.key]`` is the pair (name, class ID).

    Raises
    ------
    CosegmentError
        If there are more than `MAX_CLASS_ID` classes and some group has several.
    """
    names_by_group: dict[str, dict[str, str]] = {}
    requested_ids = set()
    for group, categories in categories_by_group.items():
        categories_by_key = {
            category.key: category
            for category in sorted(categories, key=repr)
            if category != UNNAMED_CATEGORY
        }
        if not categories_by_key:
            categories_by_key = {UNNAMED_CATEGORY.key: UNNAMED_CATEGORY}
        is_multiclass = len(categories_by_key) > 1
        names_by_group[group] = {}
        for key, category in categories_by_key.items():
            name = (category.name or key) if is_multiclass else (group or category.name or "object")
            names_by_group[group][key] = name
            requested_ids.add((name, category.class_id or 0))

    class_ids: dict[str, int] = {}
    for name, class_id in sorted(requested_ids):
        if 0 < class_id <= MAX_CLASS_ID and class_id not in class_ids.values():
            class_ids.setdefault(name, class_id)
    unused_ids = sorted(set(range(1, MAX_CLASS_ID + 1)).difference(class_ids.values()))
    unassigned_names = sorted({name for name, _ in requested_ids} - class_ids.keys())
    if len(unassigned_names) > len(unused_ids) and any(len(names) > 1 for names in names_by_group.values()):
        raise CosegmentError(
            f"The annotations have {len(unassigned_names) + len(class_ids)} classes, and the limit is "
            f"{MAX_CLASS_ID}. Select one with {format_option('label')}, or merge them with "
            f"{format_option('label', ALL_CLASSES)}."
        )
    # The number of single-class groups is unlimited. The excess ones share a value in their class maps.
    class_ids |= zip(
        unassigned_names, itertools.chain(unused_ids, itertools.repeat(MAX_CLASS_ID)), strict=False
    )
    return {
        group: {key: (name, class_ids[name]) for key, name in names.items()}
        for group, names in names_by_group.items()
    }
