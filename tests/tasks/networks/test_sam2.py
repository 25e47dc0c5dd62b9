"""SAM 2 on each device and precision. test_transformers_oracle.py checks the float32 ONNX models."""

import numpy as np
import pytest
from random_sam2 import create_random_sam2_weights
from skimage import data

from cosegment.tasks.metrics.binary import compute_iou
from cosegment.tasks.networks.onnx_session import create_onnx_function
from cosegment.tasks.networks.sam2 import (
    QuantizedFeatures,
    Sam2Embedding,
    Sam2Predictor,
    create_cupy_decoder,
    create_cupy_encoder,
)
from cosegment.tasks.networks.sam2_decoder import Prompt
from cosegment.tasks.networks.sam2_encoder import extract_patches
from cosegment.tasks.networks.sam2_onnx import build_decoder_model, build_encoder_model

CUP_BOX = Prompt(box=(0.28, 0.04, 0.7, 0.75))
SPOON_POINTS = Prompt(foreground_points=[(0.6, 0.7)], background_points=[(0.4, 0.5)])


def run_onnx_encoder(weights, input_size, is_quantized):
    run_encoder = create_onnx_function(build_encoder_model(weights, input_size, is_quantized))
    return run_encoder(extract_patches(data.coffee(), input_size))


def create_onnx_predictor(weights, input_size):
    return Sam2Predictor(weights, create_onnx_function(build_decoder_model(weights, input_size)))


def test_gpu_network_matches_onnx_network(gpu):
    weights = create_random_sam2_weights()
    input_size = 256  # The windows of the last two stages need padding.
    expected_features = run_onnx_encoder(weights, input_size, is_quantized=False)
    patches = gpu.xp.asarray(extract_patches(data.coffee(), input_size))
    actual_features = create_cupy_encoder(weights, input_size, gpu)(patches)
    for actual, expected in zip(actual_features, expected_features, strict=True):
        np.testing.assert_allclose(gpu.to_numpy(actual), expected, atol=5e-3)

    embedding = Sam2Embedding.from_features(actual_features, gpu)
    prompts = [CUP_BOX, SPOON_POINTS]
    gpu_predictor = Sam2Predictor(weights, create_cupy_decoder(weights, input_size, gpu), gpu)
    actual_proposals = gpu_predictor.predict_masks(embedding, prompts)
    expected_proposals = create_onnx_predictor(weights, input_size).predict_masks(embedding, prompts)
    for actual, expected in zip(actual_proposals, expected_proposals, strict=True):
        assert expected.logits.astype(float).std() > 0.5
        np.testing.assert_allclose(actual.logits, expected.logits, rtol=2e-3, atol=0.02)
        np.testing.assert_allclose(actual.predicted_iou, expected.predicted_iou, atol=1e-4)


def test_quantized_encoder_gives_same_masks_as_float_encoder(sam2_weights):
    weights = sam2_weights.load_tensors()
    predictor = create_onnx_predictor(weights, 512)
    embeddings = [Sam2Embedding.from_features(run_onnx_encoder(weights, 512, flag)) for flag in (True, False)]
    actual_proposals, expected_proposals = (
        predictor.predict_masks(embedding, [CUP_BOX, SPOON_POINTS]) for embedding in embeddings
    )
    for actual, expected in zip(actual_proposals, expected_proposals, strict=True):
        best_index = expected.predicted_iou.argmax()
        expected_mask = expected.logits[best_index] > 0
        assert 0.01 < expected_mask.mean() < 0.5
        assert compute_iou(actual.logits[best_index] > 0, expected_mask) > 95


@pytest.mark.parametrize("seed", range(3))
def test_quantized_features_are_within_half_step_of_each_channel(seed):
    channel_scales = np.array([0, 1e-2, 1, 1e3], np.float32)
    features = np.random.default_rng(seed).standard_normal((8, 8, 4), np.float32) * channel_scales
    errors = np.abs(QuantizedFeatures.from_array(features).dequantize() - features)
    assert (errors <= 0.501 * np.ptp(features, axis=(0, 1)) / 255).all()
