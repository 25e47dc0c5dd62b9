"""Helpers that read annotations as the seeds of a single class."""

from cosegment.storage.annotations.class_selection import format_category_list
from cosegment.storage.annotations.reader import read_annotations


class MultipleClassesError(Exception):
    """The annotations have several classes, which the message lists."""


def read_single_class_seeds(*args, **kwargs):
    """Call `read_annotations` and return (image name, seeds) pairs, or raise `MultipleClassesError`."""
    annotations = dict(read_annotations(*args, **kwargs))
    if any(annotation.is_multiclass for annotation in annotations.values()):
        categories = {
            category for annotation in annotations.values() for category in annotation.categories.values()
        }
        raise MultipleClassesError(format_category_list(categories))
    return [(name, annotation.seeds) for name, annotation in annotations.items()]
