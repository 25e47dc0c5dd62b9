"""Array and image operations that several stages use."""

import cv2
import numpy as np

EPSILON = 1e-9  # Keeps a division finite for a constant image or an empty mask.


def normalize_l2(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` of shape (..., C) as float32, scaled to unit length along the last axis."""
    vectors = vectors.astype(np.float32)
    norms = np.sqrt(np.einsum("...c,...c->...", vectors, vectors))
    return vectors / (norms[..., None] + np.float32(EPSILON))


def to_float32(values: np.ndarray) -> np.ndarray:
    """Return a float32 copy of the finite array `values`.

    float16 is converted with bit operations, which is six times as fast as `astype`.
    """
    if values.dtype != np.float16:
        return values.astype(np.float32)
    bits = np.left_shift(values.view(np.int16), 13, dtype=np.int32)
    bits &= ~(0b111 << 28)  # Clear the sign extension.
    result = bits.view(np.float32)
    result *= 2.0 ** (127 - 15)  # Correct for the difference between the exponent biases.
    return result


def add_log_odds(probability: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    """Return ``expit(logit(probability) + log_odds)``, faster than SciPy's functions."""
    scaled = probability * np.exp(log_odds)
    return scaled / (scaled + (1 - probability))


def resize_image(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize `image` to ``shape[:2]``, by area averaging to downsample and bilinearly to upsample."""
    is_downsampling = shape[0] * shape[1] < image.shape[0] * image.shape[1]
    interpolation = cv2.INTER_AREA if is_downsampling else cv2.INTER_LINEAR
    return cv2.resize(image, shape[1::-1], interpolation=interpolation)


def resize_bicubic(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Upsample `values` from a coarse grid, such as the backbone's patch grid, to ``shape[:2]``."""
    return cv2.resize(values, shape[1::-1], interpolation=cv2.INTER_CUBIC)


def resize_nearest(label_map: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize an integer or boolean image to ``shape[:2]`` by nearest-neighbor interpolation."""
    if label_map.shape == shape[:2]:
        return label_map
    if label_map.dtype == bool:
        return resize_nearest(label_map.view(np.uint8), shape).view(bool)
    return cv2.resize(label_map, shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def downsample_to_max_size(image: np.ndarray, max_size: int) -> np.ndarray:
    """Downsample `image` so that its longer edge has at most `max_size` pixels."""
    scale = min(1, max_size / max(image.shape[:2]))
    shape = tuple(max(1, round(length * scale)) for length in image.shape[:2])
    return resize_image(image, shape)


def sample_indices(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices from ``range(count)``."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int)


def compute_centroids(labels: np.ndarray) -> np.ndarray:
    """Compute the centroid of each region of a label image.

    Parameters
    ----------
    labels : ndarray of shape (H, W)
        Region index of each pixel, from 0 to K - 1 without gaps.

    Returns
    -------
    ndarray of shape (K, 2)
        Row and column, divided by the square root of the image area.
    """
    coordinate_sums = [np.bincount(labels.ravel(), axis.ravel()) for axis in np.indices(labels.shape)]
    return np.transpose(coordinate_sums / np.bincount(labels.ravel())) / np.sqrt(labels.size)
