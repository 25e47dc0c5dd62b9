import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from cosegment.tasks.pixel_classifier.filters import (
    apply_gaussian,
    compute_derivatives,
    compute_filter_responses,
)


def create_texture(shape, seed=0):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(*shape, 3)), (2, 2, 0))
    return (128 + 200 * noise).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("sigma", [1.0, 5.6, 16.0])
def test_apply_gaussian_any_sigma_matches_scipy(sigma):
    image = np.zeros((201, 203), np.float32)
    image[90:110, 95:105] = 1
    expected = gaussian_filter(image, sigma)
    assert np.abs(apply_gaussian(image, sigma) - expected).max() < 0.02 * expected.max()


def test_compute_derivatives_quadratic_surface_gives_analytic_values():
    y, x = np.mgrid[-5:6, -5:6].astype(np.float32)
    surface = 2 * x**2 + 3 * x * y - y**2 + 3 * x + 4 * y
    gradient, larger, smaller = (response[5, 5] for response in compute_derivatives(surface, 2.0))
    assert gradient == pytest.approx(2 * 5)
    assert [smaller, larger] == pytest.approx(4 * np.linalg.eigvalsh([[4, 3], [3, -2]]))


def test_compute_filter_responses_transposed_image_gives_transposed_responses():
    rgb = create_texture((70, 90))
    transposed = compute_filter_responses(np.ascontiguousarray(rgb.swapaxes(0, 1)))
    np.testing.assert_allclose(transposed.swapaxes(1, 2), compute_filter_responses(rgb), atol=1e-2)


def test_compute_filter_responses_crop_matches_whole_image_in_its_interior():
    rgb = create_texture((256, 256))
    cropped = compute_filter_responses(np.ascontiguousarray(rgb[:, 64:]))
    np.testing.assert_allclose(cropped[:, :, 64:], compute_filter_responses(rgb)[:, :, 128:], atol=0.02)


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (3, 2)])
def test_compute_filter_responses_tiny_black_image_is_finite(shape):
    assert np.isfinite(compute_filter_responses(np.zeros((*shape, 3), np.uint8))).all()
