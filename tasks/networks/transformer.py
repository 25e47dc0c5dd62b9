"""The DINOv2 transformer, defined once over `TensorOperations` for both ONNX Runtime and CuPy."""

from collections.abc import Mapping
from dataclasses import dataclass

from cosegment.tasks.networks.operations import LayerNorm, Linear, TensorOperations
from cosegment.tasks.numerics.device import Array

HEAD_DIMENSION = 64  # The same in every DINOv2 model size.
LAYER_NORM_EPSILON = 1e-6  # As in DINOv2's configuration.


@dataclass(frozen=True)
class TransformerBlock:
    """A transformer block whose LayerNorm parameters and LayerScales are folded into its linear layers."""

    query: Linear
    key: Linear
    value: Linear
    attention_output: Linear
    mlp_input: Linear
    mlp_output: Linear


class Transformer:
    """The transformer blocks, with a rotated residual stream.

    Parameters
    ----------
    weights : mapping of str to array
        The published weights.
    rotation : array of shape (C, C)
        A rotation about the all-ones axis. It commutes with layer normalization, so it changes no output.
    """

    def __init__(self, weights: Mapping[str, Array], rotation: Array) -> None:
        self.rotation = rotation
        width = len(rotation)
        self.head_count = width // HEAD_DIMENSION
        self.norm = LayerNorm(width, LAYER_NORM_EPSILON)
        scale_and_bias = weights["layernorm.weight"], weights["layernorm.bias"]
        self.final_norm = LayerNorm(width, LAYER_NORM_EPSILON, scale_and_bias)
        depth = sum(name.endswith("norm1.bias") for name in weights)
        self.blocks = [_fold_block(weights, f"encoder.layer.{index}", rotation) for index in range(depth)]

    def forward[Tensor](
        self, operations: TensorOperations[Tensor], embeddings: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the normalized outputs of the last two blocks, and the last block's queries and keys."""
        x = operations.multiply_matrices(embeddings, self.rotation)
        for block in self.blocks:
            block_input = x
            normalized = operations.apply_layer_norm(x, self.norm)
            query = operations.apply_linear(normalized, block.query)
            key = operations.apply_linear(normalized, block.key)
            value = operations.apply_linear(normalized, block.value)
            attention = operations.apply_attention(query, key, value, self.head_count)
            x = operations.add(x, operations.apply_linear(attention, block.attention_output))
            hidden = operations.apply_linear(operations.apply_layer_norm(x, self.norm), block.mlp_input)
            x = operations.add(x, operations.apply_gelu_linear(hidden, block.mlp_output))
        penultimate, last = (
            operations.apply_layer_norm(
                operations.multiply_matrices(tokens, self.rotation.T), self.final_norm
            )
            for tokens in (block_input, x)
        )
        return penultimate, last, query, key


def _fold_block(weights: Mapping[str, Array], prefix: str, rotation: Array) -> TransformerBlock:
    """Fold `rotation`, the LayerNorm parameters and the LayerScales into the block named `prefix`."""

    def get_weight(name: str) -> Array:
        return weights[f"{prefix}.{name}"]

    def fold_input_layer(norm: str, layer: str) -> Linear:
        weight = get_weight(f"{layer}.weight").T
        bias = get_weight(f"{norm}.bias") @ weight + get_weight(f"{layer}.bias")
        return Linear(rotation.T @ (get_weight(f"{norm}.weight")[:, None] * weight), bias)

    def fold_output_layer(layer: str, layer_scale: str) -> Linear:
        transform = get_weight(f"{layer_scale}.lambda1")[:, None] * rotation
        return Linear(get_weight(f"{layer}.weight").T @ transform, get_weight(f"{layer}.bias") @ transform)

    return TransformerBlock(
        query=fold_input_layer("norm1", "attention.attention.query"),
        key=fold_input_layer("norm1", "attention.attention.key"),
        value=fold_input_layer("norm1", "attention.attention.value"),
        attention_output=fold_output_layer("attention.output.dense", "layer_scale1"),
        mlp_input=fold_input_layer("norm2", "mlp.fc1"),
        mlp_output=fold_output_layer("mlp.fc2", "layer_scale2"),
    )
