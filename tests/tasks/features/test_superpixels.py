import cv2
import numpy as np
import pytest
import scipy.linalg
import skimage.data
import skimage.measure

from cosegment.tasks.features.laplacian_basis import compute_laplacian_basis
from cosegment.tasks.features.superpixels import (
    compute_region_histograms,
    compute_superpixels,
    convert_rgb_to_lab,
)


def create_noise_image(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@pytest.fixture(scope="module")
def image():
    return cv2.resize(skimage.data.astronaut(), (160, 120), interpolation=cv2.INTER_AREA)


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (2, 2), (4000, 3), (3, 4000), (19, 23), (120, 160)])
@pytest.mark.parametrize("contrast", [0, 1])
def test_superpixels_are_connected_and_near_requested_count(shape, contrast):
    regions = compute_superpixels(create_noise_image(*shape) * contrast, 100)
    assert skimage.measure.label(regions.labels + 1, connectivity=1).max() == regions.count
    assert regions.area.min() > 0
    assert regions.count == pytest.approx(min(100, shape[0] * shape[1]), rel=0.2)


def test_superpixels_follow_object_boundary():
    disk = cv2.circle(np.zeros((90, 120), np.uint8), (50, 40), 27, 1, -1)
    regions = compute_superpixels(create_noise_image(90, 120) // 16 + disk[..., None] * 150, 60)
    assert np.isin(regions.pool_features(disk), (0, 1)).all()


def test_superpixel_statistics_match_direct_computation(image):
    regions = compute_superpixels(image, 50)
    labels = regions.labels
    for region_index in range(regions.count):
        region_mask = labels == region_index
        assert regions.area[region_index] == pytest.approx(region_mask.mean())
        assert regions.color[region_index] == pytest.approx(
            convert_rgb_to_lab(image)[region_mask].mean(0), abs=1e-2
        )
        assert regions.centroid[region_index] * 160 == pytest.approx(
            np.argwhere(region_mask).mean(0) + 0.5, abs=1e-3
        )
        assert (
            regions.boundary_lengths[region_index].sum()
            == np.diff(region_mask, axis=0).sum() + np.diff(region_mask, axis=1).sum()
        )
        assert regions.border_pixel_counts[:, region_index].tolist() == [
            side.sum() for side in (*region_mask[[0, -1]], *region_mask.T[[0, -1]])
        ]


@pytest.mark.parametrize("shape", [(9, 12, 3), (1, 1, 2), (7, 5)])
def test_pool_features_on_coarse_grid_matches_resizing_first(image, shape):
    regions = compute_superpixels(image, 50)
    grid = np.random.default_rng(1).random(shape, np.float32)
    resized = cv2.resize(grid, (160, 120))
    expected = [resized[regions.labels == region_index].mean(0) for region_index in range(regions.count)]
    np.testing.assert_allclose(regions.pool_features(grid), expected, atol=1e-4)
    np.testing.assert_allclose(regions.pool_features(resized), expected, atol=1e-4)


def test_region_histograms_equal_pooled_one_hot_bins(image):
    regions = compute_superpixels(image, 50)
    bins = image[..., 0] // 64
    np.testing.assert_allclose(
        compute_region_histograms(regions.labels, bins, 4), regions.pool_features(np.eye(4)[bins]), atol=1e-6
    )


def test_laplacian_basis_solves_generalized_eigenproblem(image):
    regions = compute_superpixels(image, 80)
    basis = compute_laplacian_basis(regions.boundary_lengths, regions.area, 12)
    laplacian = np.diag(regions.boundary_lengths.sum(1)) - regions.boundary_lengths
    eigenvalues, eigenvectors = scipy.linalg.eigh(laplacian.astype(float), np.diag(regions.area))
    np.testing.assert_allclose(basis.eigenvalues, eigenvalues[:12], atol=1e-5 * eigenvalues[-1])
    np.testing.assert_allclose(np.abs(basis.project(eigenvectors[:, :12])), np.eye(12), atol=1e-3)
    np.testing.assert_allclose(basis.vectors[:, 0], 1, atol=1e-3)


@pytest.mark.parametrize("shape", [(1, 1), (2, 3)])
def test_laplacian_basis_of_tiny_image_is_complete_and_padding_sorts_last(shape):
    regions = compute_superpixels(create_noise_image(*shape))
    basis = compute_laplacian_basis(regions.boundary_lengths, regions.area, 30)
    region_values = np.arange(regions.count) + 1.0
    np.testing.assert_allclose(basis.expand(basis.project(region_values)), region_values, atol=1e-4)
    assert basis.eigenvalues[regions.count :].min() > basis.eigenvalues[: regions.count].max()
