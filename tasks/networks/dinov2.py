"""The DINOv2 backbone (Oquab et al., 2023): patch extraction, embedding and feature maps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image
from scipy.special import log_softmax

from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.networks.onnx_session import create_onnx_function
from cosegment.tasks.networks.transformer import HEAD_DIMENSION
from cosegment.tasks.numerics.arrays import normalize_l2
from cosegment.tasks.numerics.device import CPU, Array, Device

PATCH_SIZE = 14  # Edge length in pixels.
# The input normalization of DINOv2's training, for 8-bit values.
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32) * 255
# The last block separates classes best. The penultimate block localizes boundaries better.
PENULTIMATE_BLOCK_WEIGHT = 0.5
POSITION_CACHE_SIZE = 16  # A set has few aspect ratios, and each position embedding takes about 1 MB.

# `Transformer.forward` as a function of padded embeddings (n_images, n_tokens, C) and the unpadded lengths.
type ForwardFunction = Callable[[Array, Sequence[int]], Sequence[Array]]


@dataclass(frozen=True)
class EncoderOutput:
    """The backbone's outputs for one image: the class token, then the patches in row-major order.

    Attributes
    ----------
    grid_shape : tuple of int
        Rows and columns (h, w) of the patch grid.
    penultimate_tokens, last_tokens : ndarray of shape (1 + h * w, C)
        Normalized outputs of the last two blocks.
    attention : ndarray of shape (1 + h * w, n_heads)
        Log attention weights of the class token in the last block.
    """

    grid_shape: tuple[int, int]
    penultimate_tokens: np.ndarray
    last_tokens: np.ndarray
    attention: np.ndarray

    def to_feature_map(self) -> FeatureMap:
        """Blend the patch tokens of the last two blocks into a feature map."""
        penultimate = normalize_l2(self.penultimate_tokens[1:])
        features = normalize_l2(self.last_tokens[1:]) + PENULTIMATE_BLOCK_WEIGHT * penultimate
        attention = self.attention[1:].reshape(*self.grid_shape, -1)
        return FeatureMap.from_features(
            features.reshape(*self.grid_shape, -1), self.last_tokens[0], attention
        )


class Dinov2Encoder:
    """The backbone on one device. On the CPU, it is thread-safe.

    Parameters
    ----------
    weights : mapping of str to ndarray
        The published weights. Only those of the embeddings are read.
    forward : ForwardFunction
        Runs the transformer blocks on `device`.
    device : Device
    """

    def __init__(
        self, weights: Mapping[str, np.ndarray], forward: ForwardFunction, device: Device = CPU
    ) -> None:
        self._forward = forward
        self._device = device
        to_device = device.xp.asarray
        self._mean = to_device(np.tile(IMAGENET_MEAN, PATCH_SIZE**2))
        self._std = to_device(np.tile(IMAGENET_STD, PATCH_SIZE**2))
        projection = weights["embeddings.patch_embeddings.projection.weight"]
        self._projection = to_device(projection.transpose(2, 3, 1, 0).reshape(-1, len(projection)))
        positions = weights["embeddings.position_embeddings"][0]
        self._class_token = to_device(weights["embeddings.cls_token"][0] + positions[:1])
        grid_size = round(np.sqrt(len(positions) - 1))
        bias = weights["embeddings.patch_embeddings.projection.bias"]
        self._position_grid = to_device(positions[1:].reshape(grid_size, grid_size, -1) + bias)
        self._get_positions = lru_cache(POSITION_CACHE_SIZE)(self._resample_positions)

    def encode_patches(self, patch_grids: Sequence[np.ndarray]) -> list[EncoderOutput]:
        """Run the backbone on the results of `extract_patches` for a batch of images."""
        lengths = [1 + grid.shape[0] * grid.shape[1] for grid in patch_grids]
        penultimate, last, queries, keys = self._forward(self.embed_patches(patch_grids), lengths)
        products = (queries[:, :1] * keys).reshape(*keys.shape[:2], -1, HEAD_DIMENSION)
        logits = products.sum(axis=3) / HEAD_DIMENSION**0.5
        penultimate, last, logits = map(self._device.to_numpy, (penultimate, last, logits))
        return [
            EncoderOutput(
                grid.shape[:2],
                penultimate[index, :length],
                last[index, :length],
                log_softmax(logits[index, :length], axis=0),
            )
            for index, (grid, length) in enumerate(zip(patch_grids, lengths, strict=True))
        ]

    def embed_patches(self, patch_grids: Sequence[np.ndarray]) -> Array:
        """Return the transformer's input (n_images, n_tokens, C), padded to the longest sequence."""
        xp = self._device.xp
        image_count = len(patch_grids)
        max_length = max(grid.shape[0] * grid.shape[1] for grid in patch_grids)
        pixels = np.zeros((image_count, max_length, len(self._projection)), np.uint8)
        embeddings = xp.zeros((image_count, 1 + max_length, self._projection.shape[1]), np.float32)
        for index, grid in enumerate(patch_grids):
            rows, columns, _ = grid.shape
            pixels[index, : rows * columns] = grid.reshape(rows * columns, -1)
            embeddings[index, 1 : 1 + rows * columns] = self._get_positions(rows, columns)
        patches = (xp.asarray(pixels).reshape(-1, pixels.shape[2]) - self._mean) / self._std
        embeddings[:, 1:] += (patches @ self._projection).reshape(image_count, max_length, -1)
        embeddings[:, :1] = self._class_token
        return embeddings

    def _resample_positions(self, rows: int, columns: int) -> Array:
        """Interpolate the position embeddings to shape (rows * columns, C)."""
        grid_size = len(self._position_grid)
        row_matrix = self._device.xp.asarray(_build_bicubic_matrix(rows, grid_size))
        column_matrix = self._device.xp.asarray(_build_bicubic_matrix(columns, grid_size))
        resampled_rows = (row_matrix @ self._position_grid.reshape(grid_size, -1)).reshape(
            rows, grid_size, -1
        )
        return (column_matrix @ resampled_rows).reshape(rows * columns, -1)


def create_onnx_forward(serialized_model: bytes) -> ForwardFunction:
    """Load the result of `build_onnx_model` into a single-threaded session that takes one image per call."""
    run_model = create_onnx_function(serialized_model)
    return lambda embeddings, _: run_model(embeddings)


def extract_patches(image: np.ndarray, patch_count: int) -> np.ndarray:
    """Resize an image and split it into patches.

    Parameters
    ----------
    image : ndarray of shape (H, W, 3)
        uint8 RGB.
    patch_count : int
        Approximate number of patches.

    Returns
    -------
    ndarray of shape (rows, columns, PATCH_SIZE * PATCH_SIZE * 3)
    """
    rows, columns = compute_grid_shape(image.shape, patch_count)
    size = columns * PATCH_SIZE, rows * PATCH_SIZE
    resized = np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BICUBIC))
    return resized.reshape(rows, PATCH_SIZE, columns, -1).swapaxes(1, 2).reshape(rows, columns, -1)


def compute_grid_shape(image_shape: tuple[int, ...], patch_count: int) -> tuple[int, int]:
    """Return the rows and columns of about `patch_count` patches, with the image's aspect ratio."""
    rows = int(np.clip(round(np.sqrt(patch_count * image_shape[0] / image_shape[1])), 1, patch_count))
    return rows, max(1, round(patch_count / rows))


def _build_bicubic_matrix(output_size: int, input_size: int) -> np.ndarray:
    """Return the (output_size, input_size) matrix that resamples one axis."""
    identity = np.eye(input_size, dtype=np.float32)
    return cv2.resize(identity, (input_size, output_size), interpolation=cv2.INTER_CUBIC)
