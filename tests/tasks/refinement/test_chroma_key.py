import cv2
import numpy as np
import pytest
from scipy.special import logit

from cosegment.tasks.refinement.chroma_key import compute_chroma_key_log_odds

Y, X = np.mgrid[:150, :200]
RADIUS = np.hypot(Y - 75, X - 70)
DISK = RADIUS < 40
RING = (RADIUS < 40) & (RADIUS > 22)
SMALL_DISK = np.hypot(Y - 75, X - 160) < 11
SMALL_OBJECTS = (Y % 11 < 4) & (X % 11 < 4)
RED = (170, 40, 30)
GRAY = (215, 215, 210)


def composite_image(opacity, foreground=RED, background=GRAY):
    blend = np.array(background) + opacity[..., None] * (np.array(foreground) - background)
    return np.random.default_rng(0).normal(blend, 2).clip(0, 255).astype(np.uint8)


def create_prior(prior_mask):
    return np.float32(prior_mask).clip(0.02, 0.98)


def apply_chroma_key(image, prior_mask):
    return logit(create_prior(prior_mask)) + compute_chroma_key_log_odds(image, create_prior(prior_mask)) > 0


@pytest.mark.parametrize("seed", range(4))
def test_chroma_key_removes_background_of_any_color_inside_ring(seed):
    foreground = np.random.default_rng(seed).integers(0, 256, 3)
    assert np.array_equal(
        apply_chroma_key(composite_image(RING, foreground, (foreground + 128) % 256), DISK), RING
    )


def test_chroma_key_adds_same_color_object_unless_prior_excludes_it():
    image = composite_image(DISK | SMALL_DISK)
    assert np.array_equal(apply_chroma_key(image, DISK + 0.2 * SMALL_DISK), DISK | SMALL_DISK)
    assert np.array_equal(apply_chroma_key(image, DISK), DISK)


def test_chroma_key_keeps_white_label_on_gray_background():
    image = composite_image(DISK)
    image[RADIUS < 8] = 250
    assert np.array_equal(apply_chroma_key(image, DISK), DISK)


def test_chroma_key_detects_many_small_objects_despite_wrong_prior():
    assert np.array_equal(apply_chroma_key(composite_image(SMALL_OBJECTS), DISK), SMALL_OBJECTS)


def test_chroma_key_keeps_large_object_among_small_objects():
    image = np.where(DISK[..., None], composite_image(DISK, (30, 60, 200)), composite_image(SMALL_OBJECTS))
    assert np.array_equal(apply_chroma_key(image, DISK), DISK)


def test_chroma_key_keeps_printed_object_of_background_color():
    assert np.array_equal(apply_chroma_key(composite_image(SMALL_OBJECTS & DISK), DISK), DISK)


def test_chroma_key_blurred_boundary_gives_zero_log_odds():
    assert not np.any(
        compute_chroma_key_log_odds(
            composite_image(cv2.GaussianBlur(np.float32(DISK), (0, 0), 4)), create_prior(DISK)
        )
    )


def test_chroma_key_cluttered_background_gives_zero_log_odds():
    clutter = np.random.default_rng(0).integers(0, 256, (15, 20, 3)).repeat(10, 0).repeat(10, 1)
    assert not np.any(
        compute_chroma_key_log_odds(composite_image(RING, background=clutter), create_prior(DISK))
    )


@pytest.mark.parametrize("prior_mask", [DISK, DISK & False, DISK | True])
@pytest.mark.parametrize("size", [1, 200])
def test_chroma_key_uniform_image_gives_zero_log_odds(prior_mask, size):
    image = np.full((150, 200, 3), 90, np.uint8)
    assert not np.any(
        compute_chroma_key_log_odds(image[:size, :size], create_prior(prior_mask)[:size, :size])
    )
