import numpy as np
import pytest
from scipy.spatial.distance import cdist

from cosegment.tasks.metrics.binary import Scores, average_scores, compute_boundary_f_score, score_mask


def create_box_mask(top, left, height, width, size=100):
    mask = np.zeros((size, size), bool)
    mask[top : top + height, left : left + width] = True
    return mask


def convert_to_trimap(mask):
    return np.where(mask, 1, 2).astype(np.uint8)


def test_score_mask_computes_iou_and_pixel_accuracy():
    scores = score_mask(create_box_mask(10, 10, 20, 20), convert_to_trimap(create_box_mask(10, 20, 20, 20)))
    assert scores.j == pytest.approx(100 * 200 / 600)
    assert scores.p == pytest.approx(96)


def test_score_mask_ignores_void_pixels():
    ground_truth = convert_to_trimap(create_box_mask(10, 10, 20, 20))
    ground_truth[50:] = 0
    assert score_mask(
        create_box_mask(10, 10, 20, 20) | create_box_mask(60, 60, 9, 9), ground_truth
    ) == Scores(100, 100, 100)
    assert score_mask(create_box_mask(0, 0, 0, 0), ground_truth).p == pytest.approx(100 * (1 - 400 / 5000))


def test_score_mask_with_empty_mask_is_perfect_only_for_empty_ground_truth():
    empty = create_box_mask(0, 0, 0, 0)
    nonempty = create_box_mask(10, 10, 20, 20)
    assert score_mask(empty, convert_to_trimap(empty)) == Scores(100, 100, 100)
    assert score_mask(empty, convert_to_trimap(nonempty)) == Scores(0, 96, 0)
    assert score_mask(nonempty, convert_to_trimap(empty)) == Scores(0, 96, 0)


@pytest.mark.parametrize("seed", range(5))
def test_boundary_f_score_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    predicted, ground_truth = (
        create_box_mask(*rng.integers(10, 18, 2), *rng.integers(30, 38, 2)) for _ in range(2)
    )

    def list_boundary_pixels(mask):
        return [(y, x) for y, x in np.ndindex(99, 99) if 0 < mask[y : y + 2, x : x + 2].sum() < 4]

    is_within_tolerance = (
        cdist(list_boundary_pixels(predicted), list_boundary_pixels(ground_truth)) <= 2
    )  # 0.008 of the diagonal, rounded up.
    precision, recall = is_within_tolerance.any(axis=1).mean(), is_within_tolerance.any(axis=0).mean()
    assert compute_boundary_f_score(predicted, ground_truth) == pytest.approx(
        200 * precision * recall / (precision + recall)
    )


def test_average_scores_averages_each_field():
    assert average_scores([Scores(0, 10, 20), Scores(100, 30, 20)]) == Scores(50, 20, 20)
