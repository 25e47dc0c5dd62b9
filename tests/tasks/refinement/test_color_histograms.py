import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from cosegment.tasks.refinement.color_histograms import ColorBins, compute_median_colors


@pytest.mark.parametrize(("bin_width", "stride"), [(10, 1), (20, 2)])
def test_compute_histograms_matches_numpy_histogramdd(bin_width, stride):
    rng = np.random.default_rng(bin_width)
    image = rng.integers(0, 256, (31, 45, 3), np.uint8)
    sample = image[::stride, ::stride]
    edges = [np.arange(0, 256 + bin_width, bin_width)] * 3
    weights = rng.random((2, *sample.shape[:2]), np.float32)

    bins = ColorBins.from_image(image, bin_width)
    for counts, pixel_weights in zip(bins.compute_histograms(weights, 0.5, stride), weights, strict=True):
        expected = gaussian_filter(
            np.histogramdd(sample.reshape(-1, 3), edges, weights=pixel_weights.ravel())[0], 0.5
        )
        np.testing.assert_allclose(
            bins.map_to_pixels(counts), expected[*np.moveaxis(image // bin_width, 2, 0)], rtol=1e-6
        )


@pytest.mark.parametrize("foreground_count", [1, 2, 7, 34])
def test_compute_median_colors_matches_numpy_median(foreground_count):
    rng = np.random.default_rng(foreground_count)
    image = rng.integers(0, 256, (5, 7, 3), np.uint8)
    mask = rng.permutation(35).reshape(5, 7) < foreground_count
    assert np.array_equal(
        compute_median_colors(image, mask), [np.median(image[selection], 0) for selection in (~mask, mask)]
    )
