"""RGB histograms and medians.

The loops are Numba kernels, because many short NumPy calls would make threads contend for the GIL.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter

from cosegment.tasks.numerics.jit import compile_kernel


@dataclass(frozen=True)
class ColorBins:
    """Assignment of an image's pixels to cubic RGB bins.

    Attributes
    ----------
    indices : ndarray of shape (H, W), dtype uint16
        Flat bin index of each pixel.
    bins_per_channel : int
        Number of bins along each axis of the RGB cube.
    """

    indices: np.ndarray
    bins_per_channel: int

    @classmethod
    def from_image(cls, image: np.ndarray, bin_width: int) -> ColorBins:
        """Quantize a uint8 RGB `image` to bins of `bin_width` levels."""
        indices = np.empty(image.shape[:2], np.uint16)
        bins_per_channel = 255 // bin_width + 1
        _assign_bins(image, np.arange(256) // bin_width, bins_per_channel, indices)
        return cls(indices, bins_per_channel)

    def compute_histograms(self, weights: Sequence[np.ndarray], sigma: float, stride: int = 1) -> np.ndarray:
        """Compute a smoothed color histogram for each weight image.

        Parameters
        ----------
        weights : sequence of ndarray
            Weight images, each with the shape of ``indices[::stride, ::stride]``.
        sigma : float
            Standard deviation of the Gaussian smoothing, in bins.
        stride : int, default=1
            Subsampling of the pixels.

        Returns
        -------
        ndarray of shape (len(weights), bins_per_channel**3)
        """
        histograms = np.zeros((len(weights), self.bins_per_channel**3))
        _accumulate_histograms(self.indices, stride, np.array(weights), histograms)
        cubes = histograms.reshape(-1, self.bins_per_channel, self.bins_per_channel, self.bins_per_channel)
        return gaussian_filter(cubes, (0, sigma, sigma, sigma)).reshape(histograms.shape)

    def map_to_pixels(self, bin_values: np.ndarray) -> np.ndarray:
        """Return a float32 image of shape (H, W) in which each pixel has the value of its bin."""
        return bin_values.astype(np.float32).take(self.indices)


@compile_kernel()
def _assign_bins(
    image: np.ndarray, lookup_table: np.ndarray, bins_per_channel: int, indices: np.ndarray
) -> None:
    """Write each pixel's flat bin index to `indices`. `lookup_table` maps a channel value to its bin."""
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            red = lookup_table[image[y, x, 0]]
            green = lookup_table[image[y, x, 1]]
            blue = lookup_table[image[y, x, 2]]
            indices[y, x] = (red * bins_per_channel + green) * bins_per_channel + blue


@compile_kernel()
def _accumulate_histograms(
    indices: np.ndarray, stride: int, weights: np.ndarray, histograms: np.ndarray
) -> None:
    """Add each image of `weights` to the corresponding row of `histograms`."""
    for row in range(len(weights)):
        for y in range(weights.shape[1]):
            for x in range(weights.shape[2]):
                histograms[row, indices[stride * y, stride * x]] += weights[row, y, x]


def compute_median_colors(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Compute the per-channel median color outside and inside a mask.

    Parameters
    ----------
    image : ndarray of shape (H, W, 3), dtype uint8
        RGB image.
    mask : ndarray of shape (H, W), dtype bool
        Foreground mask, which must be neither empty nor full.

    Returns
    -------
    ndarray of shape (2, 3)
        Background median and foreground median.
    """
    counts = np.zeros((2, 3, 256), int)
    _count_channel_values(image, mask.view(np.uint8), counts)
    cumulative_counts = counts.cumsum(axis=2)
    half_counts = cumulative_counts[..., -1:] / 2
    lower_medians = (cumulative_counts < half_counts).sum(axis=2)
    upper_medians = (cumulative_counts <= half_counts).sum(axis=2)
    return (lower_medians + upper_medians) / 2


@compile_kernel()
def _count_channel_values(image: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> None:
    """Increment ``counts[label, channel, value]`` for each pixel and channel."""
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            for channel in range(3):
                counts[labels[y, x], channel, image[y, x, channel]] += 1
