import numpy as np

from cosegment.core.bounding_box import BoundingBox
from cosegment.tasks.numerics.arrays import normalize_l2
from cosegment.tasks.numerics.ridge import LinearModel
from cosegment.tasks.refinement.pixel_prior import (
    compute_color_log_odds,
    refine_on_tokens,
    refine_on_tokens_supervised,
)
from cosegment.tasks.refinement.roi import compute_roi_box
from cosegment.tasks.supervision.seeds import compute_foreground_fractions, resize_seeds

LEFT_HALF = np.broadcast_to(np.arange(64) < 32, (48, 64))


def test_refine_on_tokens_corrects_patch_that_contradicts_its_features():
    noise = np.random.default_rng(0).normal(0, 0.05, (12, 16, 8))
    tokens = normalize_l2(np.eye(8)[LEFT_HALF[::4, ::4].astype(int)] + noise)
    scores = LEFT_HALF.astype(np.float32)
    scores[8:16, 8:16] = 0
    assert np.array_equal(refine_on_tokens(scores, tokens) > 0.5, LEFT_HALF)


def test_refine_on_tokens_supervised_adds_uncertain_part_and_keeps_filled_hole():
    categories = np.zeros((12, 16), int)
    categories[:, :8] = 1
    categories[:2, 8:12] = 2
    categories[6:9, 2:5] = 3
    tokens = np.eye(4, dtype=np.float32)[categories]
    pixel_categories = categories.repeat(4, 0).repeat(4, 1)
    scores = np.float32([0, 1, 0.3, 1])[pixel_categories]
    model = LinearModel(np.float32([0, 1, 1, 0]), 0)
    for weight, has_thin_part in (0, False), (1, True):
        mask = refine_on_tokens_supervised(model, weight, scores, tokens)[2::4, 2::4] > 0.5
        assert np.array_equal(mask, np.array([False, True, has_thin_part, True])[categories])


def test_color_log_odds_are_positive_for_foreground_colors():
    image = np.where(LEFT_HALF[..., None], (200, 30, 30), (30, 30, 200)).astype(np.uint8)
    oversized_prior = np.broadcast_to(np.where(np.arange(64) < 34, 0.98, 0.02), LEFT_HALF.shape).astype(
        np.float32
    )
    assert np.array_equal(compute_color_log_odds(image, oversized_prior) > 0, LEFT_HALF)


def test_compute_roi_box_adds_margin_within_image():
    mask = np.zeros((100, 200), bool)
    assert compute_roi_box(mask) == BoundingBox(0, 100, 0, 200)
    mask[2:52, 100:150] = True
    assert compute_roi_box(mask) == BoundingBox(0, 62, 90, 160)


def test_resize_seeds_preserves_thin_scribble():
    input_seeds = np.zeros((2000, 3000), np.uint8)
    input_seeds[505] = 1
    input_seeds[1505] = 2
    seeds = resize_seeds(input_seeds, (200, 300))
    assert (seeds[50] == 1).all() and (seeds[150] == 2).all() and np.count_nonzero(seeds) == 600


def test_compute_foreground_fractions_counts_only_seed_pixels():
    labels = np.repeat([[0, 1, 2]], 4, axis=0)
    input_seeds = np.array([[1, 0, 1], [0, 0, 2], [0, 0, 2], [0, 0, 2]], np.uint8)
    np.testing.assert_array_equal(compute_foreground_fractions(labels, input_seeds), [1, np.nan, 0.25])
