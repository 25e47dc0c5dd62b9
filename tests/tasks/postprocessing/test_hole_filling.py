from types import SimpleNamespace

import numpy as np
import pytest

from cosegment.tasks.postprocessing.hole_filling import fill_textured_holes, should_fill_holes

BACKGROUND, BEZEL, TEXTURE = range(3)


def create_screen(interior, has_gap):
    """Return the categories and regions of a 20×20 grid with a bezel around a 7×7 interior."""
    categories = np.full((20, 20), BACKGROUND)
    categories[5:14, 5:14] = BEZEL
    categories[6:13, 6:13] = interior
    categories[5, 9] = BACKGROUND if has_gap else BEZEL
    labels = np.arange(400).reshape(20, 20).repeat(16, 0).repeat(16, 1)
    regions = SimpleNamespace(labels=labels, features=np.eye(3, dtype=np.float16)[categories.ravel()])
    return categories, regions


def compute_filled_mask(interior, has_gap):
    categories, regions = create_screen(interior, has_gap)
    return fill_textured_holes(np.float32(categories.ravel() == BEZEL), regions).reshape(
        20, 20
    ) > 0.5, categories


@pytest.mark.parametrize("has_gap", [False, True])
def test_fill_textured_holes_fills_texture_but_not_background(has_gap):
    for interior in TEXTURE, BACKGROUND:
        mask, categories = compute_filled_mask(interior, has_gap)
        assert np.array_equal(mask, categories != BACKGROUND)


def test_should_fill_holes_is_false_only_if_annotation_excludes_texture():
    for interior, annotated, expected in (
        (TEXTURE, [BEZEL], False),
        (TEXTURE, [BEZEL, TEXTURE], True),
        (BACKGROUND, [BEZEL], True),
    ):
        categories, regions = create_screen(interior, False)
        regions.area = np.ones(categories.size)
        assert should_fill_holes([(np.float32(np.isin(categories, annotated).ravel()), regions)]) == expected


@pytest.mark.parametrize("value", [0, 1])
def test_fill_textured_holes_empty_or_full_mask_is_unchanged(value):
    regions = SimpleNamespace(labels=np.array([[0, 1]]), features=np.eye(2))
    assert (fill_textured_holes(np.full(2, value, np.float32), regions) == value).all()
