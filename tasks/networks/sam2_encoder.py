"""The image encoder of SAM 2.1 tiny: a Hiera transformer (Ryali et al., 2023) and a feature pyramid.

Tensors have shape (size, size, C). As in DINOv2, the residual stream is rotated, and the rotation and the
LayerNorm parameters are folded into the linear layers.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cosegment.tasks.networks.dinov2 import IMAGENET_MEAN, IMAGENET_STD
from cosegment.tasks.networks.operations import LayerNorm, Linear, TensorOperations, create_rotation
from cosegment.tasks.numerics.arrays import resize_bicubic, resize_image
from cosegment.tasks.numerics.device import CPU, Array, Device

PATCH_SIZE = 7  # Edge length of the overlapping patches, in pixels.
PATCH_STRIDE = 4
EMBEDDING_STRIDE = 16  # Pixels per token of the coarsest output.
LAYER_NORM_EPSILON = 1e-6
# The attention window of each block of each stage, in input tokens. None is global attention.
WINDOW_SIZES = ((8,), (8, 4), (4, 14, None, 14, None, 14, None), (14, 7))
HEAD_COUNTS = (1, 2, 4, 8)  # By stage.
BACKBONE_PREFIX = "vision_encoder.backbone"


@dataclass(frozen=True)
class HieraBlock:
    """A transformer block. If it has a `shortcut` layer, it halves the grid and doubles the channels."""

    input_size: int
    window_size: int
    head_count: int
    attention_norm: LayerNorm
    shortcut: Linear | None
    output_rotation: Array
    query: Linear
    key: Linear
    value: Linear
    attention_output: Linear
    mlp_norm: LayerNorm
    mlp_input: Linear
    mlp_output: Linear

    def forward[Tensor](self, operations: TensorOperations[Tensor], x: Tensor) -> Tensor:
        """Apply windowed attention and the MLP."""
        normalized = operations.apply_layer_norm(x, self.attention_norm)
        query = operations.apply_linear(normalized, self.query)
        key = operations.apply_linear(normalized, self.key)
        value = operations.apply_linear(normalized, self.value)
        key_grid = query_grid = _WindowGrid(self.input_size, self.window_size, self.mlp_norm.width)
        if self.shortcut:
            x = key_grid.apply_max_pool(operations, operations.apply_linear(normalized, self.shortcut))
            x = operations.multiply_matrices(x, self.output_rotation)  # It does not commute with the pooling.
            query = key_grid.apply_max_pool(operations, query)
            query_grid = _WindowGrid(self.input_size // 2, self.window_size // 2, self.mlp_norm.width)
        windows = operations.apply_attention(
            query_grid.split_windows(operations, query),
            key_grid.split_windows(operations, key),
            key_grid.split_windows(operations, value),
            self.head_count,
        )
        attention = query_grid.merge_windows(operations, windows)
        x = operations.add(x, operations.apply_linear(attention, self.attention_output))
        hidden = operations.apply_linear(operations.apply_layer_norm(x, self.mlp_norm), self.mlp_input)
        return operations.add(x, operations.apply_gelu_linear(hidden, self.mlp_output))


class Sam2Encoder:
    """The image encoder for one input size.

    Parameters
    ----------
    weights : mapping of str to ndarray
        The published weights.
    input_size : int
        Edge length of the square input in pixels, a multiple of 32.
    device : Device
        Receives the folded weights.
    """

    def __init__(self, weights: Mapping[str, np.ndarray], input_size: int, device: Device = CPU) -> None:
        self._weights = weights
        self._device = device
        self._get_rotation = cache(create_rotation)
        self._embedding_size = input_size // EMBEDDING_STRIDE
        grid_size = input_size // PATCH_STRIDE
        self._patch_embedding = self._fold_patch_embedding(grid_size)
        self._stages: list[list[HieraBlock]] = []
        block_index = 0
        for window_sizes, head_count in zip(WINDOW_SIZES, HEAD_COUNTS, strict=True):
            self._stages.append([])
            for window_size in window_sizes:
                block = self._fold_block(block_index, grid_size, window_size or grid_size, head_count)
                self._stages[-1].append(block)
                block_index += 1
                if block.shortcut:
                    grid_size //= 2
        self._pyramid = self._fold_pyramid()

    def forward[Tensor](self, operations: TensorOperations[Tensor], patches: Tensor) -> list[Tensor]:
        """Map the result of `extract_patches` to the decoder's features at strides 4, 8 and 16."""

        def apply_float_linear(x: Tensor, layer: Linear) -> Tensor:
            return operations.add(operations.multiply_matrices(x, layer.weight), layer.bias)

        x = apply_float_linear(patches, self._patch_embedding)
        levels = []
        for blocks, lateral_layer in zip(self._stages, self._pyramid, strict=True):
            for block in blocks:
                x = block.forward(operations, x)
            levels.append(apply_float_linear(x, lateral_layer))

        # Broadcasting upsamples the last level by nearest-neighbor interpolation.
        size = self._embedding_size
        fine = operations.reshape(levels[2], size // 2, 2, size // 2, 2, -1)
        coarse = operations.reshape(levels[3], size // 2, 1, size // 2, 1, -1)
        return [*levels[:2], operations.reshape(operations.add(fine, coarse), size, size, -1)]

    def _get_layer(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the (C_in, C_out) weight and the bias of a linear layer or a 1 by 1 convolution."""
        bias = self._weights[f"{name}.bias"]
        return self._weights[f"{name}.weight"].reshape(len(bias), -1).T, bias

    def _create_linear(self, weight: np.ndarray, bias: np.ndarray) -> Linear:
        return Linear(self._device.xp.asarray(weight), self._device.xp.asarray(bias))

    def _fold_patch_embedding(self, grid_size: int) -> Linear:
        """Return the patch projection, with the position embeddings (size, size, C) as its bias."""
        weight, bias = self._get_layer(f"{BACKBONE_PREFIX}.patch_embed.projection")
        global_positions = self._weights[f"{BACKBONE_PREFIX}.pos_embed"][0].transpose(1, 2, 0)
        window_positions = self._weights[f"{BACKBONE_PREFIX}.pos_embed_window"][0].transpose(1, 2, 0)
        window_count = grid_size // len(window_positions)
        positions = resize_bicubic(global_positions, (grid_size, grid_size))
        positions += np.tile(window_positions, (window_count, window_count, 1))
        rotation = self._get_rotation(len(bias))
        return self._create_linear(weight @ rotation, (positions + bias) @ rotation)

    def _fold_block(self, index: int, input_size: int, window_size: int, head_count: int) -> HieraBlock:
        prefix = f"{BACKBONE_PREFIX}.blocks.{index}"

        def fold_input_layer(norm: str, weight: np.ndarray, bias: np.ndarray | int = 0) -> Linear:
            scaled_weight = self._weights[f"{prefix}.{norm}.weight"][:, None] * weight
            folded_bias = self._weights[f"{prefix}.{norm}.bias"] @ weight + bias
            return self._create_linear(self._get_rotation(len(weight)).T @ scaled_weight, folded_bias)

        def rotate_output(weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rotation = self._get_rotation(len(bias))
            return weight @ rotation, bias @ rotation

        joint_weight, joint_bias = self._get_layer(f"{prefix}.attn.qkv")
        query_weight, key_weight, value_weight = np.split(joint_weight, 3, axis=1)
        query_bias, _, value_bias = np.split(joint_bias, 3)
        input_width, output_width = query_weight.shape
        shortcut = None
        if input_width != output_width:
            shortcut = fold_input_layer("layer_norm1", *self._get_layer(f"{prefix}.proj"))

        # The key bias cancels in the softmax, and the value bias moves to the output layer. A padding token
        # then has zero keys and values, so the padding can follow the linear layers, which saves their work.
        output_weight, output_bias = self._get_layer(f"{prefix}.attn.proj")
        output_bias = output_bias + value_bias @ output_weight
        return HieraBlock(
            input_size=input_size,
            window_size=window_size,
            head_count=head_count,
            attention_norm=LayerNorm(input_width, LAYER_NORM_EPSILON),
            shortcut=shortcut,
            output_rotation=self._device.xp.asarray(self._get_rotation(output_width)),
            query=fold_input_layer("layer_norm1", query_weight, query_bias),
            key=fold_input_layer("layer_norm1", key_weight),
            value=fold_input_layer("layer_norm1", value_weight),
            attention_output=self._create_linear(*rotate_output(output_weight, output_bias)),
            mlp_norm=LayerNorm(output_width, LAYER_NORM_EPSILON),
            mlp_input=fold_input_layer("layer_norm2", *self._get_layer(f"{prefix}.mlp.proj_in")),
            mlp_output=self._create_linear(*rotate_output(*self._get_layer(f"{prefix}.mlp.proj_out"))),
        )

    def _fold_pyramid(self) -> list[Linear]:
        """Return each stage's lateral layer, merged with the decoder's steps that no prompt affects."""
        layers = []
        for level in range(len(WINDOW_SIZES)):
            weight, bias = self._get_layer(f"vision_encoder.neck.convs.{len(WINDOW_SIZES) - 1 - level}")
            if level < 2:
                projection, projection_bias = self._get_layer(f"mask_decoder.conv_s{level}")
                weight = weight @ projection
                bias = bias @ projection + projection_bias
            elif level == 2:
                bias = bias + self._weights["no_memory_embedding"].ravel()
                bias += self._weights["prompt_encoder.no_mask_embed.weight"].ravel()
            layers.append(self._create_linear(self._get_rotation(len(weight)).T @ weight, bias))
        return layers


def extract_patches(image: np.ndarray, input_size: int) -> np.ndarray:
    """Resize and normalize a uint8 RGB `image`, and return its patches (size, size, 3 * PATCH_SIZE**2)."""
    pixels = (resize_image(image, (input_size, input_size)) - IMAGENET_MEAN) / IMAGENET_STD
    padding = PATCH_SIZE // 2
    padded = np.pad(pixels, ((padding, padding), (padding, padding), (0, 0)))
    patches = sliding_window_view(padded, (PATCH_SIZE, PATCH_SIZE), axis=(0, 1))
    strided_patches = patches[::PATCH_STRIDE, ::PATCH_STRIDE]
    return strided_patches.reshape(*strided_patches.shape[:2], -1)


@dataclass(frozen=True)
class _WindowGrid:
    """A tensor shape (size, size, width), and its partition into windows of `window_size` squared tokens."""

    size: int
    window_size: int
    width: int

    @property
    def window_count(self) -> int:
        """Number of windows along one axis. The last one may be padded."""
        return -(-self.size // self.window_size)

    def split_windows[Tensor](self, operations: TensorOperations[Tensor], x: Tensor) -> Tensor:
        """Return a tensor of shape (n_windows, window_size**2, width)."""
        if padding := -self.size % self.window_size:
            x = operations.pad_grid(x, padding)
        x = operations.reshape(x, self.window_count, self.window_size, self.window_count, -1)
        return operations.reshape(operations.swap_middle_axes(x), -1, self.window_size**2, self.width)

    def merge_windows[Tensor](self, operations: TensorOperations[Tensor], windows: Tensor) -> Tensor:
        """Invert `split_windows`."""
        padded_size = self.window_count * self.window_size
        x = operations.reshape(windows, self.window_count, self.window_count, self.window_size, -1)
        x = operations.reshape(operations.swap_middle_axes(x), padded_size, padded_size, self.width)
        if padded_size > self.size:
            for axis in range(2):
                x = operations.slice_axis(x, axis, 0, self.size)
        return x

    def apply_max_pool[Tensor](self, operations: TensorOperations[Tensor], x: Tensor) -> Tensor:
        """Return the maximum of each 2 by 2 tokens, one axis at a time."""
        rows = operations.reduce_max(operations.reshape(x, self.size // 2, 2, -1), axis=1)
        pooled = operations.reduce_max(operations.reshape(rows, -1, 2, self.width), axis=1)
        return operations.reshape(pooled, self.size // 2, self.size // 2, self.width)
