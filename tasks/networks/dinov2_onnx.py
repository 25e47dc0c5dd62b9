"""The DINOv2 transformer as an ONNX model, built from the published weights."""

from collections.abc import Mapping

import numpy as np

from cosegment.tasks.networks.onnx_operations import OnnxOperations
from cosegment.tasks.networks.operations import create_rotation
from cosegment.tasks.networks.transformer import Transformer


def build_onnx_model(weights: Mapping[str, np.ndarray], quantized: bool) -> bytes:
    """Serialize `Transformer.forward` as an ONNX model.

    Parameters
    ----------
    weights : mapping of str to ndarray
        The published weights.
    quantized : bool
        Whether linear layers use 8-bit integers instead of float32.

    Returns
    -------
    bytes
        A model whose input and four outputs all have shape (1, n_tokens, C).
    """
    width = weights["layernorm.bias"].size
    operations = OnnxOperations(quantized)
    outputs = Transformer(weights, create_rotation(width)).forward(operations, "embedded")
    return operations.serialize_model({"embedded": (1, "tokens", width)}, outputs)
