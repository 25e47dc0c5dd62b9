"""Stages that extract backbone features, superpixel graphs, the codebook and probe functions."""

import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from cosegment.core.settings import CodebookSettings, EncoderSettings, RegionSettings
from cosegment.pipeline.records import WorkingImage
from cosegment.pipeline.stage import run_on_device, stage
from cosegment.storage.models.weights import PretrainedWeights
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.features.codebook import Codebook, FunctionalSpace, build_functional_space, fit_codebook
from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.features.regions import RegionGraph, build_region_graph
from cosegment.tasks.features.sift_gist import compute_dense_sift, compute_gist
from cosegment.tasks.networks.dinov2 import Dinov2Encoder, EncoderOutput, create_onnx_forward, extract_patches
from cosegment.tasks.networks.dinov2_cupy import create_cupy_forward
from cosegment.tasks.numerics.device import CPU, Device

# Attention memory grows with token pairs. This is 24 images at default settings, or about 1 GB.
MAX_TOKEN_PAIRS_PER_BATCH = 24 * 700**2

_backbone_lock = threading.Lock()


def extract_features(
    image: np.ndarray, patch_count: int, weights: PretrainedWeights, settings: EncoderSettings
) -> FeatureMap:
    """Run the backbone on a uint8 image (h, w, 3) with about `patch_count` patches, inside a stage."""

    def encode_batch(device: Device, batch: Sequence[np.ndarray]) -> list[EncoderOutput]:
        with _backbone_lock:
            backbone = _load_backbone(weights, settings.quantised, device)
        return backbone.encode_patches(batch)

    batch_fraction = patch_count**2 / MAX_TOKEN_PAIRS_PER_BATCH
    output = run_on_device(encode_batch, extract_patches(image, patch_count), weights, batch_fraction)
    return output.to_feature_map()


@lru_cache(maxsize=16)
def _load_backbone(weights: PretrainedWeights, is_quantized: bool, device: Device) -> Dinov2Encoder:
    """Load the backbone once for each process and device. GPUs ignore `is_quantized`."""
    if device is not CPU:
        tensors = weights.load_tensors()
        return Dinov2Encoder(tensors, create_cupy_forward(tensors, device), device)

    def build_model() -> bytes:
        # Importing ONNX takes about a second, and is needed only if the model is not cached.
        from cosegment.tasks.networks.dinov2_onnx import build_onnx_model

        return build_onnx_model(weights.load_tensors(), is_quantized)

    precision = "8-bit" if is_quantized else "float32"
    onnx_model = weights.get_cached_artifact(f"{compute_feature_map.version}-{precision}.onnx", build_model)
    return Dinov2Encoder(weights.load_tensors("embeddings."), create_onnx_forward(onnx_model))


@stage("features", version=2, supports_gpu=True)
def compute_feature_map(
    image: Ref[WorkingImage], weights: PretrainedWeights | None, settings: EncoderSettings
) -> FeatureMap:
    """Compute backbone features, or dense SIFT and GIST if `weights` is None."""
    pixels = image.load().pixels
    if weights is None:
        return FeatureMap.from_features(compute_dense_sift(pixels), compute_gist(pixels))
    return extract_features(pixels, settings.patches, weights, settings)


@stage("regions", version=1)
def extract_regions(
    image: Ref[WorkingImage], feature_map: Ref[FeatureMap], settings: RegionSettings
) -> RegionGraph:
    """Compute an image's superpixel graph and Laplacian basis."""
    return build_region_graph(image.load().pixels, feature_map.load(), settings)


@stage("codebook", version=9)
def build_codebook(region_graphs: tuple[Ref[RegionGraph], ...], settings: CodebookSettings) -> Codebook:
    """Fit the codebook to the regions of a sample of images."""
    return fit_codebook([regions.load() for regions in region_graphs], settings)


@stage("probes", version=9)
def project_probes(regions: Ref[RegionGraph], codebook: Ref[Codebook]) -> FunctionalSpace:
    """Project the codebook's probe functions onto an image's basis."""
    return build_functional_space(regions.load(), codebook.load())
