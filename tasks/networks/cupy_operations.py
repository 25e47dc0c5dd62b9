"""`TensorOperations` that compute on a GPU, in float32."""

from collections.abc import Sequence

from cosegment.tasks.networks.operations import LayerNorm, Linear
from cosegment.tasks.numerics.device import Array, Device, get_cuda_kernel


class CupyOperations:
    """`TensorOperations` on CuPy arrays.

    Parameters
    ----------
    gpu : Device
    attention_mask : array of shape (n_sequences, 1, 1, n_tokens), optional
        Added to the attention scores, so that minus infinity excludes a padding token.
    """

    def __init__(self, gpu: Device, attention_mask: Array | None = None) -> None:
        self._xp = gpu.xp
        self._launch_gelu = get_cuda_kernel(gpu, "apply_gelu")
        self._attention_mask = attention_mask

    def add(self, x: Array, y: Array) -> Array:
        return x + y

    def multiply_matrices(self, x: Array, matrix: Array) -> Array:
        return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], -1)

    def apply_linear(self, x: Array, layer: Linear) -> Array:
        product = self.multiply_matrices(x, layer.weight)
        product += layer.bias
        return product

    def apply_gelu_linear(self, x: Array, layer: Linear) -> Array:
        return self.apply_linear(self.apply_gelu(x), layer)

    def apply_gelu(self, x: Array) -> Array:
        x = self._xp.ascontiguousarray(x)
        self._launch_gelu(x.size, x)
        return x

    def apply_relu(self, x: Array) -> Array:
        return self._xp.maximum(x, 0)

    def apply_layer_norm(self, x: Array, norm: LayerNorm) -> Array:
        x = x - x.mean(axis=-1, keepdims=True)
        x /= self._xp.sqrt((x * x).mean(axis=-1, keepdims=True) + norm.epsilon)
        if not norm.scale_and_bias:
            return x
        scale, bias = norm.scale_and_bias
        return x * scale + bias

    def apply_attention(self, query: Array, key: Array, value: Array, head_count: int) -> Array:
        q, k, v = (x.reshape(*x.shape[:2], head_count, -1).swapaxes(1, 2) for x in (query, key, value))
        scores = (q * q.shape[-1] ** -0.5) @ k.swapaxes(2, 3)
        if self._attention_mask is not None:
            scores += self._attention_mask
        scores -= scores.max(axis=-1, keepdims=True)
        self._xp.exp(scores, out=scores)
        head_outputs = scores @ v / scores.sum(axis=-1, keepdims=True)
        return head_outputs.swapaxes(1, 2).reshape(query.shape)

    def reshape(self, x: Array, *shape: int) -> Array:
        return x.reshape(shape)

    def swap_middle_axes(self, x: Array) -> Array:
        return x.swapaxes(1, 2)

    def slice_axis(self, x: Array, axis: int, start: int, stop: int) -> Array:
        return x[(slice(None),) * axis + (slice(start, stop),)]

    def pad_grid(self, x: Array, padding: int) -> Array:
        height, width, channel_count = x.shape
        padded = self._xp.zeros((height + padding, width + padding, channel_count), x.dtype)
        padded[:height, :width] = x
        return padded

    def reduce_max(self, x: Array, axis: int) -> Array:
        return x.max(axis=axis)

    def concatenate(self, tensors: Sequence[Array], axis: int) -> Array:
        return self._xp.concatenate(tensors, axis=axis)
