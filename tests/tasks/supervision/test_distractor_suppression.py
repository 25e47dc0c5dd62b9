import numpy as np
import pytest

from cosegment.tasks.supervision.distractor_suppression import fit_region_ranker, suppress_distractors


@pytest.fixture
def ranker(create_region_row):
    """Ranker fitted to five images in which category "a" is the foreground."""
    fractions = np.repeat(np.float32([1, 0]), 4)
    return fit_region_ranker([(create_region_row("aaaacccc"), fractions)] * 5)


def test_suppress_distractors_removes_dissimilar_object_unless_it_is_the_only_one(create_region_row, ranker):
    scores = suppress_distractors(create_region_row("aabbc"), np.float32([1, 1, 1, 1, 0]), ranker, 5)
    assert scores.tolist() == [1, 1, 0, 0, 0]
    assert suppress_distractors(create_region_row("bbcc"), np.float32([1, 1, 0, 0]), ranker, 5).tolist() == [
        1,
        1,
        0,
        0,
    ]
    assert not suppress_distractors(create_region_row("bbcc"), np.zeros(4, np.float32), ranker, 5).any()
