"""Detection of near-duplicate images, for dataset splits and for corrections.

Both compare the same signature. A split needs only similarity, which tolerates a shift or a crop. A
correction needs a copy that differs only by recompression or rescaling, which adds fine noise everywhere,
most of it near strong edges. A different image has a larger difference somewhere, so that test uses the
maximum local difference, whereas a perceptual hash would use the mean. It cannot detect a difference that is
fainter than the noise, such as a thin scratch, so it never proves that two images are the same.
"""

import io

import numpy as np
from PIL import Image

from cosegment.storage.images.codecs import compute_reduced_size, open_image

SIGNATURE_SIZE = 12, 12  # Pixels. Coarse enough to tolerate a small shift or crop. Split registries store it.
MIN_SIMILAR_CORRELATION = 0.8  # Between signatures. A benchmark measures false and missed pairs.
NEIGHBOR_COUNT = 8  # Neighbors per image. Transitive merging connects larger sets of similar images.

COMPARISON_MAX_SIZE = 512  # Longest edge, in pixels, at which images are compared.
BLUR_SIGMA = 1.5  # Pixels. Averages out JPEG noise, but not a displaced edge.
YCRCB_WEIGHTS = 1, 1 / 3, 1 / 3  # Codecs quantize chroma more coarsely than luma.
JPEG_NOISE_LEVEL = 3  # 8-bit levels by which typical JPEG compression changes a flat region, after the blur.
NOISE_DOUBLING_CONTRAST = 64  # Edge contrast, in 8-bit levels, at which the noise doubles.
EDGE_FOOTPRINT = np.ones((9, 9), np.uint8)  # Extent of JPEG ringing around an edge.
MAX_NOISE_CONTRAST_FRACTION = 1 / 8  # Of the image's range. Limits the tolerance for low-contrast images.
LOSSY_FORMATS = "JPEG", "MPO", "WEBP", "AVIF", "HEIF", "JPEG2000"

type SimilarPair = tuple[float, int, int]  # A signature distance and two image indices.


def compute_signature(image: np.ndarray) -> np.ndarray:
    """Return a flattened grayscale thumbnail of a uint8 image, as a uint8 array of shape (n_pixels,)."""
    thumbnail = Image.fromarray(image).convert("L").resize(SIGNATURE_SIZE, Image.Resampling.BILINEAR)
    return np.asarray(thumbnail).ravel()


def find_similar_pairs(signatures: np.ndarray) -> list[SimilarPair]:
    """Find pairs of highly correlated signatures, regardless of brightness and contrast.

    Parameters
    ----------
    signatures : ndarray of shape (n_images, n_pixels)
        Results of `compute_signature`.

    Returns
    -------
    list of (float, int, int)
        Distance between the normalized signatures, and the two image indices. Self-pairs are included.
    """
    from scipy.spatial import KDTree  # Slow to import, and most runs compare no images.

    centered = signatures - signatures.mean(axis=1, keepdims=True)
    normalized = centered / np.maximum(np.linalg.norm(centered, axis=1, keepdims=True), 1)
    # For unit vectors, squared distance = 2 - 2 * correlation.
    max_distance = (2 - 2 * MIN_SIMILAR_CORRELATION) ** 0.5
    distances, neighbors = KDTree(normalized).query(
        normalized, NEIGHBOR_COUNT + 1, distance_upper_bound=max_distance
    )
    return [
        (distances[index, rank], int(index), int(neighbors[index, rank]))
        for index, rank in np.argwhere(distances < np.inf)
    ]


def is_duplicate_candidate(first_signature: np.ndarray, second_signature: np.ndarray) -> bool:
    """Return whether two signatures agree within JPEG noise. This cheap test rules out most pairs."""
    return bool(np.abs(first_signature.astype(int) - second_signature).max() <= JPEG_NOISE_LEVEL)


def is_near_duplicate(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether recompression or rescaling could explain the difference of two uint8 RGB images."""
    is_candidate = is_duplicate_candidate(compute_signature(first), compute_signature(second))
    return is_candidate and compute_max_difference(first, second) <= 1


def describe_encoding(content: np.ndarray, name: str) -> str:
    """Describe an image's size and lossy compression. Lossless files of one size have the same description.

    Parameters
    ----------
    content : ndarray of shape (n,) or (H, W, C), uint8
        File bytes, or pixels.
    name : str
        Name of the image in error messages.
    """
    if content.ndim > 1:
        return f"{content.shape[1]}x{content.shape[0]}"
    with open_image(io.BytesIO(content.tobytes()), name) as image:
        size = f"{image.width}x{image.height}"
        if image.format not in LOSSY_FORMATS:
            return size
        quantization_sums = [sum(table) for table in getattr(image, "quantization", {}).values()]
        return f"{size} {image.format} {quantization_sums}"


def compute_max_difference(first: np.ndarray, second: np.ndarray) -> float:
    """Compute the largest local difference between two images, relative to compression noise.

    Parameters
    ----------
    first, second : ndarray of shape (H, W, 3), uint8
        RGB images. The larger one is resized to the smaller.

    Returns
    -------
    float
        At most 1 for near-duplicates, and infinity if the aspect ratios differ.
    """
    import cv2

    smaller, larger = sorted((first, second), key=np.size)
    reduced_size = compute_reduced_size(larger.shape[:2], max(smaller.shape[:2]))
    if np.abs(np.subtract(reduced_size, smaller.shape[:2])).max() > 1:
        return np.inf
    resized = np.asarray(Image.fromarray(larger).resize(smaller.shape[1::-1], Image.Resampling.BICUBIC))
    reference = cv2.cvtColor(smaller.astype(np.float32), cv2.COLOR_RGB2YCrCb)
    candidate = cv2.cvtColor(resized.astype(np.float32), cv2.COLOR_RGB2YCrCb)

    channel_differences = np.abs(cv2.GaussianBlur(reference - candidate, (0, 0), BLUR_SIGMA))
    difference = (channel_differences * np.array(YCRCB_WEIGHTS, np.float32)).max(axis=2)
    local_contrast = np.minimum(
        cv2.morphologyEx(reference, cv2.MORPH_GRADIENT, EDGE_FOOTPRINT),
        cv2.morphologyEx(candidate, cv2.MORPH_GRADIENT, EDGE_FOOTPRINT),
    ).max(axis=2)
    global_contrast = max(np.ptp(reference, axis=(0, 1)).max(), 1)
    noise_level = min(JPEG_NOISE_LEVEL, MAX_NOISE_CONTRAST_FRACTION * global_contrast)
    tolerance = noise_level * (1 + local_contrast / NOISE_DOUBLING_CONTRAST)
    return float((difference / tolerance).max())
