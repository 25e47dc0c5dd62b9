from types import SimpleNamespace

import numpy as np
import pytest

from cosegment.tasks.numerics.arrays import normalize_l2
from cosegment.tasks.postprocessing.cooccurrence import fit_cooccurrence_filter

BACKGROUND, RIDER, HORSE, BIKE = range(4)


def filter_categories(*images, strength=1):
    """Return the categories that remain foreground. Each image has ten regions per category."""
    rng = np.random.default_rng(0)
    categories = [np.repeat([BACKGROUND, *image], 10) for image in images]
    features = [
        normalize_l2(np.eye(32)[values] + rng.normal(0.05, 0.05, (len(values), 32))) for values in categories
    ]
    regions = [
        SimpleNamespace(features=values, area=np.full(len(values), 1 / len(values))) for values in features
    ]
    lazy_regions = [SimpleNamespace(load=lambda values=values: values) for values in regions]
    scores = [np.float32(values != BACKGROUND) for values in categories]
    if cooccurrence_filter := fit_cooccurrence_filter(scores, lazy_regions, strength):
        scores = [
            cooccurrence_filter.apply(lazy_regions[index].load(), image_scores, index)
            for index, image_scores in enumerate(scores)
        ]
    return [set(values[image_scores > 0.5]) for values, image_scores in zip(categories, scores, strict=True)]


@pytest.mark.parametrize("repeats", [1, 12])
def test_filter_object_in_some_images_is_removed(repeats):
    images = [[RIDER, HORSE], [RIDER, BIKE], [RIDER], [RIDER, HORSE], [RIDER]] * repeats
    assert filter_categories(*images) == [{RIDER}] * len(images)


def test_filter_object_in_all_images_is_kept():
    assert filter_categories(*[[RIDER, HORSE]] * 4) == [{RIDER, HORSE}] * 4


def test_filter_atypical_or_empty_image_is_unchanged():
    assert filter_categories([RIDER], [RIDER], [BIKE], []) == [{RIDER}, {RIDER}, {BIKE}, set()]


def test_filter_without_reference_or_strength_removes_nothing():
    assert filter_categories([RIDER, HORSE], []) == [{RIDER, HORSE}, set()]
    assert filter_categories([RIDER, HORSE], [RIDER], [RIDER], strength=0)[0] == {RIDER, HORSE}
