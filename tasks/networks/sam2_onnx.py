"""SAM 2's image encoder and mask decoder as ONNX models, built from the published weights."""

from collections.abc import Mapping

import numpy as np

from cosegment.tasks.networks.onnx_operations import OnnxOperations
from cosegment.tasks.networks.sam2_decoder import Sam2Decoder
from cosegment.tasks.networks.sam2_encoder import PATCH_SIZE, PATCH_STRIDE, Sam2Encoder


def build_encoder_model(weights: Mapping[str, np.ndarray], input_size: int, is_quantized: bool) -> bytes:
    """Serialize `Sam2Encoder.forward`. With `is_quantized`, its blocks' linear layers use 8-bit integers."""
    operations = OnnxOperations(is_quantized)
    outputs = Sam2Encoder(weights, input_size).forward(operations, "patches")
    grid_size = input_size // PATCH_STRIDE
    return operations.serialize_model({"patches": (grid_size, grid_size, 3 * PATCH_SIZE**2)}, outputs)


def build_decoder_model(weights: Mapping[str, np.ndarray], input_size: int) -> bytes:
    """Serialize `Sam2Decoder.forward` in float32."""
    operations = OnnxOperations(is_quantized=False)
    width = weights["mask_decoder.iou_token.weight"].size
    input_shapes: dict[str, tuple[int | str, ...]] = {"tokens": (1, "token_count", width)}
    for stride, channel_count in (4, width // 8), (8, width // 4), (16, width):
        input_shapes[f"stride_{stride}"] = input_size // stride, input_size // stride, channel_count
    outputs = Sam2Decoder(operations, weights, input_size).forward(*input_shapes)
    return operations.serialize_model(input_shapes, outputs)
