"""Assignment of the category IDs that the COCO export writes."""

from collections.abc import Iterable, Mapping

from cosegment.storage.annotations.types import Category


def assign_category_ids(
    categories_by_group: Mapping[str, Iterable[Category]],
    classes_by_group: Mapping[str, Mapping[str, tuple[str, int]]],
) -> dict[str, int]:
    """Assign a distinct COCO category ID to each class. Unlike a class ID, it may be 0 or above 254.

    A class keeps the ID that it has in a COCO file, or else gets its class ID. If that is in use, it gets one
    above all others.

    Parameters
    ----------
    categories_by_group : mapping of str to iterable of Category
        The annotated classes of each group.
    classes_by_group : mapping
        The result of `assign_class_ids`.

    Returns
    -------
    dict of str to int
        The category ID of each class name. Empty if all equal the class IDs.
    """
    requested_ids = sorted(
        (category.category_id, classes_by_group[group][category.key][0])
        for group, categories in categories_by_group.items()
        for category in categories
        if category.category_id is not None
    )
    class_ids = dict(entry for classes in classes_by_group.values() for entry in classes.values())
    are_distinct = len(set(class_ids.values())) == len(class_ids)
    if are_distinct and all(class_ids[name] == category_id for category_id, name in requested_ids):
        return {}
    requested_ids += sorted((class_id, name) for name, class_id in class_ids.items())
    category_ids: dict[str, int] = {}
    for category_id, name in requested_ids:
        if category_id not in category_ids.values():
            category_ids.setdefault(name, category_id)
    for name in sorted(class_ids.keys() - category_ids.keys()):
        category_ids[name] = max(category_ids.values()) + 1
    return category_ids
