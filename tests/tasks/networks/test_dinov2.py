import subprocess
import sys

import numpy as np
import pytest
from scipy.special import erf, log_softmax, softmax
from skimage import data

from cosegment.tasks.networks.dinov2 import (
    Dinov2Encoder,
    compute_grid_shape,
    create_onnx_forward,
    extract_patches,
)
from cosegment.tasks.networks.dinov2_cupy import create_cupy_forward
from cosegment.tasks.networks.dinov2_onnx import build_onnx_model
from cosegment.tasks.numerics.arrays import normalize_l2

GRID_SHAPE = 12, 16
IMAGE = data.chelsea()[60 : 60 + 14 * GRID_SHAPE[0], 100 : 100 + 14 * GRID_SHAPE[1]]
PATCHES = extract_patches(IMAGE, GRID_SHAPE[0] * GRID_SHAPE[1])


@pytest.fixture(scope="module")
def weights(backbone_weights):
    return backbone_weights.load_tensors()


@pytest.fixture(scope="module")
def float_encoder(weights):
    return Dinov2Encoder(weights, create_onnx_forward(build_onnx_model(weights, quantized=False)))


def run_reference_transformer(weights, x):
    """Run a direct float64 implementation, and return the tokens and the last class-token log attention."""

    def apply_layer_norm(x, name):
        scaled = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def apply_linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    for block in (f"encoder.layer.{index}" for index in range(12)):
        q, k, v = (
            apply_linear(apply_layer_norm(x, f"{block}.norm1"), f"{block}.attention.attention.{name}")
            .reshape(len(x), -1, 64)
            .swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        scores = q @ k.swapaxes(1, 2) / 8
        attended = (softmax(scores, axis=2) @ v).swapaxes(0, 1).reshape(x.shape)
        x = x + weights[f"{block}.layer_scale1.lambda1"] * apply_linear(
            attended, f"{block}.attention.output.dense"
        )
        hidden = apply_linear(apply_layer_norm(x, f"{block}.norm2"), f"{block}.mlp.fc1")
        hidden *= (1 + erf(hidden / 2**0.5)) / 2
        x = x + weights[f"{block}.layer_scale2.lambda1"] * apply_linear(hidden, f"{block}.mlp.fc2")
    return apply_layer_norm(x, "layernorm"), log_softmax(scores[:, 0].T, axis=0)


def test_onnx_encoder_matches_reference_transformer(weights, float_encoder):
    embedded = float_encoder.embed_patches([PATCHES])[0].astype(float)
    tokens, attention = run_reference_transformer(weights, embedded)
    actual = float_encoder.encode_patches([PATCHES])[0]
    np.testing.assert_allclose(actual.last_tokens, tokens, atol=5e-3)
    np.testing.assert_allclose(actual.attention, attention, atol=5e-3)


def test_gpu_encoder_with_mixed_sizes_matches_onnx_encoder(weights, float_encoder, gpu):
    patch_grids = [extract_patches(data.coffee(), 40), PATCHES, extract_patches(data.astronaut(), 1)]
    batch = Dinov2Encoder(weights, create_cupy_forward(weights, gpu), gpu).encode_patches(patch_grids)
    for patches, actual in zip(patch_grids, batch, strict=True):
        (expected,) = float_encoder.encode_patches([patches])
        assert actual.grid_shape == expected.grid_shape
        for name in ("penultimate_tokens", "last_tokens", "attention"):
            np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=5e-3)


def test_quantized_encoder_is_close_to_float_encoder(weights, float_encoder):
    quantized_encoder = Dinov2Encoder(weights, create_onnx_forward(build_onnx_model(weights, quantized=True)))
    actual = quantized_encoder.encode_patches([PATCHES])[0].last_tokens
    expected = float_encoder.encode_patches([PATCHES])[0].last_tokens
    cosines = (normalize_l2(actual) * normalize_l2(expected)).sum(1)
    assert cosines.mean() > 0.985
    assert cosines.min() > 0.8


@pytest.mark.parametrize("shape", [(1, 1), (3, 4000), (4000, 3), (375, 500), (100, 900)])
def test_grid_shape_has_about_requested_patch_count_for_any_aspect_ratio(shape):
    rows, columns = compute_grid_shape(shape, 700)
    assert 630 <= rows * columns <= 770
    assert (rows >= columns) == (shape[0] >= shape[1]) or shape[0] == shape[1]


def test_onnx_runtime_writes_no_device_id_or_telemetry(weights, tmp_path):
    model_path = tmp_path / "encoder.onnx"
    home = tmp_path / "home"
    model_path.write_bytes(build_onnx_model(weights, quantized=False))
    home.mkdir()
    program = (
        "import sys; from cosegment.tasks.networks.dinov2 import create_onnx_forward;"
        "create_onnx_forward(open(sys.argv[1], 'rb').read())"
    )
    subprocess.run([sys.executable, "-c", program, model_path], env={"HOME": str(home)}, check=True)
    assert not list(home.iterdir())
