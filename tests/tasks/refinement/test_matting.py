import cv2
import numpy as np
import pytest

from cosegment.tasks.refinement import matting

FOREGROUND_COLOR = np.array((200, 60, 40))
BACKGROUND_COLOR = np.array((30, 200, 60))


@pytest.fixture
def disk_image_and_alpha():
    """A blurred disk that crosses several tiles, and its ground truth opacity."""
    y, x = np.ogrid[:400, :450]
    alpha = np.clip((150 - np.hypot(y - 200, x - 220)) / 2 + 0.5, 0, 1)
    noise = np.random.default_rng(0).normal(0, 3, (400, 450, 3))
    image = alpha[..., None] * FOREGROUND_COLOR + (1 - alpha[..., None]) * BACKGROUND_COLOR + noise
    return image.round().astype(np.uint8), alpha


@pytest.mark.parametrize("offset", [0, 1])
def test_estimate_alpha_mask_offset_by_one_pixel_recovers_opacity(disk_image_and_alpha, offset):
    image, alpha = disk_image_and_alpha
    mask = np.roll(alpha > 0.5, offset, axis=1)
    is_boundary = (alpha > 0) & (alpha < 1)
    assert np.abs(matting.estimate_alpha(image, mask) / 255 - alpha)[is_boundary].mean() < 0.06
    assert np.abs(mask - alpha)[is_boundary].mean() > 0.2


def test_extract_foreground_rgba_contains_no_background_color(disk_image_and_alpha):
    image, alpha = disk_image_and_alpha
    rgba = matting.extract_foreground_rgba(image, alpha > 0.5)
    is_translucent = (rgba[..., 3] > 25) & (rgba[..., 3] < 230)
    assert np.abs(image[is_translucent] - FOREGROUND_COLOR).mean() > 40
    assert np.abs(rgba[is_translucent][:, :3] - FOREGROUND_COLOR).mean() < 5
    assert rgba[rgba[..., 3] == 0][:, 1].max() < 100


def test_extract_foreground_rgba_is_independent_of_tile_size(disk_image_and_alpha, monkeypatch):
    image, alpha = disk_image_and_alpha
    tiled = matting.extract_foreground_rgba(image, alpha > 0.5)
    monkeypatch.setattr(matting, "TILE_SIZE", 1000)
    assert np.abs(tiled.astype(int) - matting.extract_foreground_rgba(image, alpha > 0.5)).max() <= 1


def test_estimate_alpha_uninformative_color_follows_mask(disk_image_and_alpha):
    mask = disk_image_and_alpha[1] > 0.5
    for image in (
        np.zeros_like(disk_image_and_alpha[0]),
        np.random.default_rng(0).integers(0, 256, disk_image_and_alpha[0].shape, np.uint8),
    ):
        assert ((matting.estimate_alpha(image, mask) > 127) == mask).all()


def test_estimate_alpha_thin_line_is_preserved():
    mask = cv2.line(np.zeros((50, 50), np.uint8), (5, 5), (45, 30), 1) > 0
    image = np.where(mask[..., None], FOREGROUND_COLOR, BACKGROUND_COLOR).astype(np.uint8)
    assert (matting.estimate_alpha(image, mask) == mask * 255).all()


@pytest.mark.parametrize("value", [False, True])
def test_extract_foreground_rgba_empty_or_full_mask_is_unchanged(disk_image_and_alpha, value):
    assert (
        matting.extract_foreground_rgba(disk_image_and_alpha[0], np.full((400, 450), value))[..., 3]
        == 255 * value
    ).all()


@pytest.mark.parametrize("max_image_size", [800, 225])
def test_extract_foreground_rgba_recovers_fur_beyond_boundary(monkeypatch, max_image_size):
    monkeypatch.setattr(matting, "FINE_DETAIL_MAX_IMAGE_SIZE", max_image_size)
    y, x = np.ogrid[:60, :450]
    fur = (x >= 203) & (x < 206) & (y // 6 % 2 == 0)
    alpha = np.where(x < 200, 1, 0.4 * (x < 206) * (y // 6 % 2 == 0))
    image = (
        (alpha[..., None] * FOREGROUND_COLOR + (1 - alpha[..., None]) * BACKGROUND_COLOR)
        .round()
        .astype(np.uint8)
    )
    rgba = matting.extract_foreground_rgba(image, alpha > 0.5)
    assert np.abs(rgba[fur][:, 3] / 255 - 0.4).mean() < 0.15
    assert np.abs(rgba[fur][:, :3] - FOREGROUND_COLOR).mean() < 15
    assert not rgba[:, 210:].any()


def test_estimate_alpha_small_object_stays_opaque(disk_image_and_alpha):
    mask = cv2.circle(np.zeros((400, 450), np.uint8), (30, 30), 5, 1, -1) > 0
    assert (matting.estimate_alpha(disk_image_and_alpha[0], mask)[29:32, 29:32] > 240).all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 90), (90, 2)])
def test_estimate_alpha_narrow_image_follows_mask(disk_image_and_alpha, shape):
    mask = np.indices(shape).sum(0) < 40
    assert (
        (matting.estimate_alpha(disk_image_and_alpha[0][: shape[0], : shape[1]], mask) > 127) == mask
    ).all()
