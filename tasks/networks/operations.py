"""The layers and tensor operations in which the networks are defined, for both ONNX Runtime and CuPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cosegment.tasks.numerics.device import Array


@dataclass(frozen=True)
class Linear:
    """The affine layer ``x @ weight + bias``."""

    weight: Array
    bias: Array


@dataclass(frozen=True)
class LayerNorm:
    """Normalization over the last axis, of size `width`. `scale_and_bias` is empty if they are folded."""

    width: int
    epsilon: float
    scale_and_bias: tuple[Array, ...] = ()


class TensorOperations[Tensor](Protocol):
    """Operations on float32 tensors whose last axis is the channel axis."""

    def add(self, x: Tensor, y: Tensor | Array) -> Tensor: ...

    def multiply_matrices(self, x: Tensor, matrix: Tensor | Array) -> Tensor:
        """Multiply by a 2-D `matrix`. Unlike `apply_linear`, this is never quantized."""

    def apply_linear(self, x: Tensor, layer: Linear) -> Tensor: ...

    def apply_gelu_linear(self, x: Tensor, layer: Linear) -> Tensor:
        """Apply GELU and then `layer`. `x` may be overwritten."""

    def apply_gelu(self, x: Tensor) -> Tensor:
        """Apply GELU. `x` may be overwritten."""

    def apply_relu(self, x: Tensor) -> Tensor: ...

    def apply_layer_norm(self, x: Tensor, norm: LayerNorm) -> Tensor: ...

    def apply_attention(self, query: Tensor, key: Tensor, value: Tensor, head_count: int) -> Tensor:
        """Apply scaled dot-product attention to tensors of shape (n_sequences, n_tokens, C)."""

    def reshape(self, x: Tensor, *shape: int) -> Tensor: ...

    def swap_middle_axes(self, x: Tensor) -> Tensor:
        """Swap axes 1 and 2 of a 4-D tensor."""

    def slice_axis(self, x: Tensor, axis: int, start: int, stop: int) -> Tensor: ...

    def pad_grid(self, x: Tensor, padding: int) -> Tensor:
        """Append `padding` rows and columns of zeros to a tensor of shape (H, W, C)."""

    def reduce_max(self, x: Tensor, axis: int) -> Tensor: ...

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor: ...


def create_rotation(width: int) -> np.ndarray:
    """Return a seeded random (width, width) rotation about the all-ones axis.

    It commutes with layer normalization and folds exactly into linear layers. In a residual stream, it
    spreads the few outlier channels that would otherwise dominate the range of 8-bit activations.
    """
    samples = np.random.default_rng(0).normal(size=(2, width, width))
    samples[:, :, 0] = 1
    first, second = (q * np.sign(q[0, 0]) for q in np.linalg.qr(samples).Q)
    return (first @ second.T).astype(np.float32)
