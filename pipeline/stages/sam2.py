"""SAM 2's image embeddings, and refinement of instance boundaries with its mask proposals."""

import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.core.settings import RandomWalkerSettings
from cosegment.pipeline.records import ImageInput, MaskRecord, OriginalImage
from cosegment.pipeline.stage import run_on_device, stage
from cosegment.pipeline.stages.random_walker import WalkResult, solve_image_walk
from cosegment.storage.models.weights import PretrainedWeights
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.networks.mask_proposals import MaskProposals
from cosegment.tasks.networks.onnx_session import create_onnx_function
from cosegment.tasks.networks.sam2 import (
    NetworkFunction,
    Sam2Embedding,
    Sam2Predictor,
    create_cupy_decoder,
    create_cupy_encoder,
)
from cosegment.tasks.networks.sam2_decoder import DECODER_PREFIXES, Prompt
from cosegment.tasks.networks.sam2_encoder import extract_patches
from cosegment.tasks.numerics.arrays import resize_nearest
from cosegment.tasks.numerics.device import CPU, Device
from cosegment.tasks.numerics.quantization import quantize_probabilities
from cosegment.tasks.refinement.sam2_prior import refine_prior_with_proposals, select_box_prompts

_load_lock = threading.Lock()


@stored_type("Sam2Input")
class Sam2Input:
    """What a stage needs to prompt SAM 2 on one image.

    Attributes
    ----------
    embedding : Ref
        The result of `compute_embedding`.
    weights : PretrainedWeights
    """

    embedding: Ref[Sam2Embedding] = stored_as("embedding")
    weights: PretrainedWeights = stored_as("weights")

    def predict_masks(self, prompts: Sequence[Prompt]) -> list[MaskProposals]:
        """Run the mask decoder on each of `prompts`, inside a stage."""

        def predict_batch(device: Device, embeddings: Sequence[Sam2Embedding]) -> list[list[MaskProposals]]:
            (embedding,) = embeddings
            with _load_lock:
                predictor = _load_predictor(self.weights, embedding.input_size, device)
            return [predictor.predict_masks(embedding, prompts)]

        return run_on_device(predict_batch, self.embedding.load(), self.weights, batch_fraction=1)


@stage("sam2_embedding", version=1, supports_gpu=True)
def compute_embedding(
    image: OriginalImage, weights: PretrainedWeights, input_size: int, is_quantized: bool
) -> Sam2Embedding:
    """Run SAM 2's image encoder at `input_size` pixels. No mask or annotation affects the result."""

    def encode_batch(device: Device, batch: Sequence[np.ndarray]) -> list[Sam2Embedding]:
        (patches,) = batch
        with _load_lock:
            run_encoder = _load_encoder(weights, input_size, is_quantized, device)
        return [Sam2Embedding.from_features(run_encoder(device.xp.asarray(patches)), device)]

    patches = extract_patches(image.load_pixels(), input_size)
    return run_on_device(encode_batch, patches, weights, batch_fraction=1)


@stage("sam2", version=4, supports_gpu=True)
def refine_boundaries(
    image: ImageInput,
    walk: Ref[WalkResult],
    mask: Ref[MaskRecord],
    sam2_input: Sam2Input,
    settings: RandomWalkerSettings,
) -> WalkResult:
    """Repeat the random walk with a prior that combines its potentials and SAM 2's proposals."""
    working_image = image.working_image.load()
    instances = mask.load().instances
    assert instances
    instance_map = resize_nearest(instances.instance_map, working_image.pixels.shape[:2])
    instance_ids, boxes = select_box_prompts(instance_map)
    if not len(instance_ids):
        return walk.load()
    potentials = walk.load().dequantize_potentials()
    proposals = sam2_input.predict_masks([Prompt.from_box(box, instance_map.shape) for box in boxes])
    prior = refine_prior_with_proposals(potentials, instance_map, instance_ids, proposals)
    quantized_prior = quantize_probabilities(working_image.apply_alpha_mask(prior))
    return solve_image_walk(image, quantized_prior, None, settings, is_coupled=False)


@lru_cache(maxsize=16)
def _load_encoder(
    weights: PretrainedWeights, input_size: int, is_quantized: bool, device: Device
) -> NetworkFunction:
    """Load the image encoder once for each process and device. GPUs ignore `is_quantized`."""
    if device is not CPU:
        return create_cupy_encoder(weights.load_tensors(), input_size, device)

    def build_model() -> bytes:
        # Importing ONNX takes about a second, and is needed only if the model is not cached.
        from cosegment.tasks.networks.sam2_onnx import build_encoder_model

        return build_encoder_model(weights.load_tensors(), input_size, is_quantized)

    precision = "8-bit" if is_quantized else "float32"
    name = f"encoder-{compute_embedding.version}-{input_size}-{precision}.onnx"
    return create_onnx_function(weights.get_cached_artifact(name, build_model))


@lru_cache(maxsize=16)
def _load_predictor(weights: PretrainedWeights, input_size: int, device: Device) -> Sam2Predictor:
    """Load the prompt encoder and the mask decoder once for each process and device."""
    tensors = weights.load_tensors(DECODER_PREFIXES)
    if device is not CPU:
        return Sam2Predictor(tensors, create_cupy_decoder(tensors, input_size, device), device)

    def build_model() -> bytes:
        from cosegment.tasks.networks.sam2_onnx import build_decoder_model

        return build_decoder_model(tensors, input_size)

    name = f"decoder-{refine_boundaries.version}-{input_size}.onnx"
    return Sam2Predictor(tensors, create_onnx_function(weights.get_cached_artifact(name, build_model)))
