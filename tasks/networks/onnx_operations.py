"""`TensorOperations` that build an ONNX model, optionally with 8-bit linear layers."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from cosegment.tasks.networks.operations import LayerNorm, Linear

MAX_QUANTIZED_WEIGHT = 63  # 7 bits. With 8, the integer multiply-add of AVX2 saturates.
GELU_SCALE_OFFSET = 0.2  # Just above the magnitude of GELU's minimum, so that each token's scale is positive.
CONTRIB_DOMAIN = "com.microsoft"


class OnnxOperations:
    """`TensorOperations` that append nodes to a graph. A tensor is the name of an input or a node's output.

    Parameters
    ----------
    is_quantized : bool
        Whether linear layers use 8-bit integers instead of float32.
    """

    def __init__(self, is_quantized: bool) -> None:
        self._nodes: list[Any] = []
        self._initializers: list[Any] = []
        self._is_quantized = is_quantized
        self._quantize_once = cache(self._quantize_tensor)  # Queries, keys and values share their input.

    def serialize_model(
        self, input_shapes: Mapping[str, Sequence[int | str]], outputs: Sequence[str]
    ) -> bytes:
        """Serialize the graph. In `input_shapes`, a string names a dimension of variable size."""
        input_infos = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
            for name, shape in input_shapes.items()
        ]
        output_infos = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self._nodes, "network", input_infos, output_infos, self._initializers)
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid(CONTRIB_DOMAIN, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def add(self, x: str, y: str | np.ndarray) -> str:
        return self._add_node("Add", x, y)

    def multiply_matrices(self, x: str, matrix: str | np.ndarray) -> str:
        return self._add_node("MatMul", x, matrix)

    def apply_linear(self, x: str, layer: Linear) -> str:
        return self._apply_weight(x, layer.weight, layer.bias)

    def apply_gelu_linear(self, x: str, layer: Linear) -> str:
        # A few tokens are outliers, so each token is scaled to the same range before quantization.
        hidden = self.apply_gelu(x)
        token_max = self._add_node("ReduceMax", hidden, np.array([-1]))
        token_scale = self.add(token_max, np.array([GELU_SCALE_OFFSET], np.float32))
        product = self._apply_weight(self._add_node("Div", hidden, token_scale), layer.weight)
        return self.add(self._add_node("Mul", product, token_scale), layer.bias)

    def apply_gelu(self, x: str) -> str:
        return self._add_node("Gelu", x, domain=CONTRIB_DOMAIN)

    def apply_relu(self, x: str) -> str:
        return self._add_node("Relu", x)

    def apply_layer_norm(self, x: str, norm: LayerNorm) -> str:
        parameters = norm.scale_and_bias or [np.ones(norm.width, np.float32)]
        return self._add_node("LayerNormalization", x, *parameters, epsilon=norm.epsilon)

    def apply_attention(self, query: str, key: str, value: str, head_count: int) -> str:
        return self._add_node(
            "MultiHeadAttention", query, key, value, num_heads=head_count, domain=CONTRIB_DOMAIN
        )

    def reshape(self, x: str, *shape: int) -> str:
        return self._add_node("Reshape", x, np.array(shape))

    def swap_middle_axes(self, x: str) -> str:
        return self._add_node("Transpose", x, perm=[0, 2, 1, 3])

    def slice_axis(self, x: str, axis: int, start: int, stop: int) -> str:
        return self._add_node("Slice", x, np.array([start]), np.array([stop]), np.array([axis]))

    def pad_grid(self, x: str, padding: int) -> str:
        return self._add_node("Pad", x, np.array([0, 0, 0, padding, padding, 0]))

    def reduce_max(self, x: str, axis: int) -> str:
        return self._add_node("ReduceMax", x, np.array([axis]), keepdims=0)

    def concatenate(self, tensors: Sequence[str], axis: int) -> str:
        return self._add_node("Concat", *tensors, axis=axis)

    def _add_node(self, op_type: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Append a node whose inputs are tensor names or constant arrays, and return its output's name."""
        output = f"value{len(self._nodes)}"
        input_names = [value if isinstance(value, str) else self._add_initializer(value) for value in inputs]
        self._nodes.append(helper.make_node(op_type, input_names, [output], **attributes))
        return output

    def _add_initializer(self, array: np.ndarray) -> str:
        name = f"constant{len(self._initializers)}"
        self._initializers.append(numpy_helper.from_array(array, name))
        return name

    def _apply_weight(self, x: str, weight: np.ndarray, *bias: np.ndarray) -> str:
        if not self._is_quantized:
            product = self.multiply_matrices(x, weight)
            return self.add(product, *bias) if bias else product
        weight_scale = np.abs(weight).max(axis=0) / MAX_QUANTIZED_WEIGHT + np.finfo(np.float32).tiny
        quantized_weight = np.rint(weight / weight_scale).astype(np.int8)
        quantized_x, x_scale, x_zero_point = self._quantize_once(x)
        inputs = quantized_x, quantized_weight, x_scale, weight_scale, x_zero_point, "", *bias
        return self._add_node("MatMulIntegerToFloat", *inputs, domain=CONTRIB_DOMAIN)

    def _quantize_tensor(self, x: str) -> list[str]:
        """Return the names of the quantized values, the scale and the zero point of `x`."""
        outputs = [f"{x} {suffix}" for suffix in ("bytes", "scale", "zero")]
        self._nodes.append(helper.make_node("DynamicQuantizeLinear", [x], outputs))
        return outputs
