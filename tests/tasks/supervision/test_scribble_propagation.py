import numpy as np
import pytest

from cosegment.tasks.supervision.scribble_propagation import propagate_scribbles


def draw_scribble(regions, rows, columns, label):
    seeds = np.zeros(regions.labels.shape, np.uint8)
    seeds[rows, columns] = label
    return seeds


def find_foreground(scores):
    return np.flatnonzero(scores > 0.5).tolist()


def test_foreground_scribble_adds_only_similar_regions(create_region_row):
    regions = create_region_row("aaaabbcc")
    corrected = propagate_scribbles(
        regions, np.zeros(8), draw_scribble(regions, slice(2, 6), slice(0, 16), 1)
    )
    assert find_foreground(corrected) == [0, 1, 2, 3]


def test_background_scribble_keeps_distant_similar_object(create_region_row):
    regions = create_region_row("aa" + "c" * 20 + "aa")
    scores = np.r_[1, 1, np.zeros(20), 1, 1]
    corrected = propagate_scribbles(regions, scores, draw_scribble(regions, slice(2, 6), slice(0, 16), 2))
    assert find_foreground(corrected) == [22, 23]


def test_background_scribble_removes_distractor_and_restores_low_scoring_object(create_region_row):
    regions = create_region_row("a" * 8 + "c" * 7 + "bb" + "c" * 7)
    scores = np.r_[np.ones(8), np.zeros(7), 0.4, 0.4, np.zeros(7)]
    corrected = propagate_scribbles(regions, scores, draw_scribble(regions, slice(2, 6), slice(12, 52), 2))
    assert find_foreground(corrected) == [15, 16]


def test_scribble_with_low_coverage_leaves_region_unchanged(create_region_row):
    regions = create_region_row("aabbcccc")
    corrected = propagate_scribbles(
        regions, np.zeros(8), draw_scribble(regions, slice(2, 5), slice(0, 17), 1)
    )
    assert find_foreground(corrected) == [0, 1]


@pytest.mark.parametrize(("columns", "label"), [(slice(0, 16), 1), (slice(24, 32), 2)])
def test_scribble_that_agrees_with_scores_changes_nothing(create_region_row, columns, label):
    regions = create_region_row("aabb")
    scores = np.float32([1, 1.2, 0.4, 0])
    assert np.array_equal(
        propagate_scribbles(regions, scores, draw_scribble(regions, 3, columns, label)), scores
    )


def test_propagate_scribbles_absent_object_keeps_only_regions_like_foreground_seeds(create_region_row):
    regions = create_region_row("aabbc")
    scores = np.float32([1, 1, 1, 1, 0])
    assert find_foreground(
        propagate_scribbles(regions, scores, draw_scribble(regions, 3, slice(0, 8), 1), is_present=False)
    ) == [0, 1]
    assert not find_foreground(
        propagate_scribbles(regions, scores, draw_scribble(regions, 3, slice(0, 8), 2), is_present=False)
    )


@pytest.mark.parametrize("seed", range(20))
def test_propagate_scribbles_random_input_gives_finite_scores(create_region_row, seed):
    rng = np.random.default_rng(seed)
    region_count = rng.integers(1, 12)
    regions = create_region_row("".join(rng.choice(list("abc"), region_count)))
    seeds = rng.integers(0, 4, regions.labels.shape, np.uint8) * (
        rng.random(regions.labels.shape) < seed / 19
    )
    scores = rng.choice([0, 1], region_count) * rng.random(region_count) * (seed % 3)
    corrected = propagate_scribbles(regions, scores, seeds, is_present=seed % 2 == 0)
    assert (
        corrected.dtype == np.float32 and corrected.shape == (region_count,) and np.isfinite(corrected).all()
    )
