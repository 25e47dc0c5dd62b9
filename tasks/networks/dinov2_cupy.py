"""The DINOv2 transformer on a GPU, in float32 over a batch of images."""

from collections.abc import Mapping, Sequence

import numpy as np

from cosegment.tasks.networks.cupy_operations import CupyOperations
from cosegment.tasks.networks.dinov2 import ForwardFunction
from cosegment.tasks.networks.transformer import Transformer
from cosegment.tasks.numerics.device import Array, Device


def create_cupy_forward(weights: Mapping[str, np.ndarray], gpu: Device) -> ForwardFunction:
    """Copy the published `weights` to `gpu`, and return the transformer's forward function."""
    device_weights = {name: gpu.xp.asarray(array) for name, array in weights.items()}
    identity = gpu.xp.eye(weights["layernorm.bias"].size, dtype=np.float32)
    transformer = Transformer(device_weights, identity)

    def run_transformer(embeddings: Array, lengths: Sequence[int]) -> Sequence[Array]:
        is_padding = np.arange(max(lengths)) >= np.array(lengths)[:, None, None, None]
        attention_mask = gpu.xp.asarray(np.where(is_padding, np.float32(-np.inf), np.float32(0)))
        return transformer.forward(CupyOperations(gpu, attention_mask), embeddings)

    return run_transformer
