"""Both networks against their implementations in `transformers`. Run this file with `make oracle`."""

import numpy as np
import pytest
from scipy.special import expit
from skimage import data

from cosegment.tasks.networks import dinov2, sam2_encoder
from cosegment.tasks.networks.dinov2 import IMAGENET_MEAN, IMAGENET_STD
from cosegment.tasks.networks.dinov2_onnx import build_onnx_model
from cosegment.tasks.networks.onnx_session import create_onnx_function
from cosegment.tasks.networks.sam2_decoder import Prompt, encode_prompt
from cosegment.tasks.networks.sam2_onnx import build_decoder_model, build_encoder_model
from cosegment.tasks.numerics.arrays import normalize_l2, resize_image

torch = pytest.importorskip("torch", reason="run `make oracle`")
transformers = pytest.importorskip("transformers", reason="run `make oracle`")

PROMPTS = [
    Prompt(box=(0.28, 0.04, 0.7, 0.75)),
    Prompt(foreground_points=[(0.6, 0.7)]),
    Prompt(foreground_points=[(0.5, 0.3), (0.4, 0.6)], background_points=[(0.2, 0.7)]),
    Prompt(box=(0.1, 0.15, 0.82, 0.98), foreground_points=[(0.2, 0.7)], background_points=[(0.5, 0.3)]),
]


def convert_to_pixel_values(image):
    return torch.tensor((image - IMAGENET_MEAN) / IMAGENET_STD).permute(2, 0, 1)[None]


def load_reference_sam2(weights, input_size):
    config = transformers.Sam2Config()
    config.prompt_encoder_config.image_size = input_size
    config.vision_config.backbone_feature_sizes = [[input_size // stride] * 2 for stride in (4, 8, 16)]
    config.mask_decoder_config.dynamic_multimask_via_stability = False
    return transformers.Sam2Model.from_pretrained(weights.get_verified_path().parent, config=config).eval()


def run_reference_decoder(model, embeddings, prompt, input_size):
    """Return the logits (4, size, size) and predicted IoUs: the single mask, then the three alternatives."""
    inputs = {}
    if prompt.box:
        inputs["input_boxes"] = torch.tensor([[prompt.box]]) * input_size
    if points := [*prompt.foreground_points, *prompt.background_points]:
        labels = [1] * len(prompt.foreground_points) + [0] * len(prompt.background_points)
        inputs["input_points"] = torch.tensor([[points]]) * input_size
        inputs["input_labels"] = torch.tensor([[labels]])
    outputs = [model(image_embeddings=embeddings, multimask_output=flag, **inputs) for flag in (False, True)]
    logits = np.concatenate([output.pred_masks[0, 0].numpy() for output in outputs])
    return logits, np.concatenate([output.iou_scores[0, 0].numpy() for output in outputs])


def test_dinov2_in_float32_matches_transformers(backbone_weights):
    weights = backbone_weights.load_tensors()
    forward = dinov2.create_onnx_forward(build_onnx_model(weights, quantized=False))
    image = data.chelsea()[60 : 60 + 14 * 12, 100 : 100 + 14 * 16]
    (actual,) = dinov2.Dinov2Encoder(weights, forward).encode_patches(
        [dinov2.extract_patches(image, 12 * 16)]
    )
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    with torch.inference_mode():
        expected = model(convert_to_pixel_values(image)).last_hidden_state[0].numpy()
    assert (normalize_l2(expected) * normalize_l2(actual.last_tokens)).sum(1).min() > 0.9999


@pytest.mark.parametrize("input_size", [512, 1024])
def test_sam2_in_float32_matches_transformers(sam2_weights, input_size):
    weights = sam2_weights.load_tensors()
    run_encoder = create_onnx_function(build_encoder_model(weights, input_size, is_quantized=False))
    run_decoder = create_onnx_function(build_decoder_model(weights, input_size))
    image = resize_image(data.coffee(), (input_size, input_size))
    features = run_encoder(sam2_encoder.extract_patches(image, input_size))
    model = load_reference_sam2(sam2_weights, input_size)
    with torch.inference_mode():
        embeddings = model.get_image_embeddings(convert_to_pixel_values(image))
        for prompt in PROMPTS:
            expected_logits, expected_ious = run_reference_decoder(model, embeddings, prompt, input_size)
            mask_logits, iou_logits = run_decoder(encode_prompt(weights, prompt, input_size), *features)
            np.testing.assert_allclose(mask_logits.transpose(2, 0, 1), expected_logits, atol=0.02)
            np.testing.assert_allclose(expit(iou_logits.ravel()), expected_ious, atol=1e-3)
