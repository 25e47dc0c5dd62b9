"""Seeded random weights for a narrow SAM 2, which runs the real code quickly and needs no download."""

from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file

STAGE_WIDTHS = 4, 8, 16, 32
STAGE_DEPTHS = 1, 2, 7, 2
DECODER_WIDTH = 32
LOGIT_SCALE = 20  # Makes the mask logits as confident as those of the trained network.


def list_layer_shapes():
    """Yield the name and the weight shape of each layer whose bias matches its weight's first axis."""
    width = DECODER_WIDTH
    yield "vision_encoder.backbone.patch_embed.projection", (STAGE_WIDTHS[0], 3, 7, 7)
    block_widths = [STAGE_WIDTHS[0], *np.repeat(STAGE_WIDTHS, STAGE_DEPTHS).tolist()]
    for index, (input_width, output_width) in enumerate(pairwise(block_widths)):
        block = f"vision_encoder.backbone.blocks.{index}"
        yield f"{block}.layer_norm1", (input_width,)
        yield f"{block}.attn.qkv", (3 * output_width, input_width)
        yield f"{block}.attn.proj", (output_width, output_width)
        yield f"{block}.layer_norm2", (output_width,)
        yield f"{block}.mlp.proj_in", (2 * output_width, output_width)
        yield f"{block}.mlp.proj_out", (output_width, 2 * output_width)
        if input_width != output_width:
            yield f"{block}.proj", (output_width, input_width)
    for index, stage_width in enumerate(reversed(STAGE_WIDTHS)):
        yield f"vision_encoder.neck.convs.{index}", (width, stage_width, 1, 1)
    yield "mask_decoder.conv_s0", (width // 8, width, 1, 1)
    yield "mask_decoder.conv_s1", (width // 4, width, 1, 1)
    yield "mask_decoder.upscale_layer_norm", (width // 4,)
    yield "mask_decoder.transformer.layer_norm_final_attn", (width,)

    attention_names = ["final_attn_token_to_image"]
    for block in "layers.0", "layers.1":
        for name in "self_attn", "cross_attn_token_to_image", "cross_attn_image_to_token":
            attention_names.append(f"{block}.{name}")
        for index in range(1, 5):
            yield f"mask_decoder.transformer.{block}.layer_norm{index}", (width,)
        for layer in "proj_in", "proj_out":
            yield f"mask_decoder.transformer.{block}.mlp.{layer}", (width, width)
    for name in attention_names:
        for projection in "qkvo":
            yield f"mask_decoder.transformer.{name}.{projection}_proj", (width, width)
    head_widths = {f"output_hypernetworks_mlps.{index}": width // 8 for index in range(4)}
    for head, output_width in (head_widths | {"iou_prediction_head": 4}).items():
        yield f"mask_decoder.{head}.proj_in", (width, width)
        yield f"mask_decoder.{head}.layers.0", (width, width)
        yield f"mask_decoder.{head}.proj_out", (output_width, width)


def create_random_sam2_weights():
    width = DECODER_WIDTH
    shapes = {
        "no_memory_embedding": (1, 1, width),
        "shared_image_embedding.positional_embedding": (2, width // 2),
        "prompt_encoder.shared_embedding.positional_embedding": (2, width // 2),
        "prompt_encoder.no_mask_embed.weight": (1, width),
        "prompt_encoder.not_a_point_embed.weight": (1, width),
        "prompt_encoder.point_embed.weight": (4, width),
        "mask_decoder.obj_score_token.weight": (1, width),
        "mask_decoder.iou_token.weight": (1, width),
        "mask_decoder.mask_tokens.weight": (4, width),
        "mask_decoder.upscale_conv1.weight": (width, width // 4, 2, 2),
        "mask_decoder.upscale_conv1.bias": (width // 4,),
        "mask_decoder.upscale_conv2.weight": (width // 4, width // 8, 2, 2),
        "mask_decoder.upscale_conv2.bias": (width // 8,),
        "vision_encoder.backbone.pos_embed": (1, STAGE_WIDTHS[0], 7, 7),
        "vision_encoder.backbone.pos_embed_window": (1, STAGE_WIDTHS[0], 8, 8),
    }
    for name, shape in list_layer_shapes():
        shapes[f"{name}.weight"] = shape
        shapes[f"{name}.bias"] = shape[:1]
    random = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        # Small biases keep the masks dependent on the image.
        scale = 0.05 if name.endswith("bias") else np.prod(shape[1:]) ** -0.5
        weights[name] = random.normal(scale=scale, size=shape).astype(np.float32)
    for index in range(4):
        weights[f"mask_decoder.output_hypernetworks_mlps.{index}.proj_out.weight"] *= LOGIT_SCALE
    return weights


def write_random_sam2_weights(weights_directory):
    """Write the file that `--outliner sam2 --weights weights_directory` reads."""
    (weights_directory / "sam2").mkdir(parents=True, exist_ok=True)
    save_file(create_random_sam2_weights(), weights_directory / "sam2/model.safetensors")
