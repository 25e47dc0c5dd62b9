"""The prompt encoder and the mask decoder of SAM 2."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cosegment.tasks.networks.operations import LayerNorm, Linear, TensorOperations
from cosegment.tasks.networks.sam2_encoder import EMBEDDING_STRIDE
from cosegment.tasks.numerics.device import CPU, Array, Device

# The names of all tensors that this module reads start with one of these.
DECODER_PREFIXES = ("prompt_encoder.", "mask_decoder.", "shared_image_embedding.")
HEAD_COUNT = 8
BLOCK_COUNT = 2
MASK_COUNT = 4  # One mask for an unambiguous prompt, then three alternatives.
IOU_TOKEN_INDEX = 1
FIRST_MASK_TOKEN_INDEX = 2
TRANSFORMER_EPSILON = 1e-5
UPSAMPLING_EPSILON = 1e-6
# Rows of the prompt encoder's point embeddings.
BACKGROUND_POINT, FOREGROUND_POINT, TOP_LEFT_CORNER, BOTTOM_RIGHT_CORNER = range(4)


@dataclass(frozen=True)
class Prompt:
    """A selection of one object. Coordinates are fractions of the image's width and height.

    Attributes
    ----------
    box : sequence of float, optional
        Left, top, right and bottom.
    foreground_points, background_points : sequence of (float, float)
        The x and y of points on the object, and of points outside it.
    """

    box: Sequence[float] | None = None
    foreground_points: Sequence[Sequence[float]] = ()
    background_points: Sequence[Sequence[float]] = ()

    @classmethod
    def from_box(cls, corners: np.ndarray, image_shape: tuple[int, ...]) -> Prompt:
        """Create the prompt for `corners` (left, top, right, bottom), in pixels of `image_shape`."""
        return cls(box=(corners / np.tile(image_shape[1::-1], 2)).tolist())


def encode_prompt(weights: Mapping[str, np.ndarray], prompt: Prompt, input_size: int) -> np.ndarray:
    """Return the decoder's input tokens (1, n_tokens, C): its output tokens, then those of `prompt`."""
    points = [*prompt.foreground_points, *prompt.background_points]
    point_types = [FOREGROUND_POINT] * len(prompt.foreground_points)
    point_types += [BACKGROUND_POINT] * len(prompt.background_points)
    if prompt.box is not None:
        points += [prompt.box[:2], prompt.box[2:]]
        point_types += [TOP_LEFT_CORNER, BOTTOM_RIGHT_CORNER]
    coordinates = np.array(points) + 0.5 / input_size  # The network was trained on pixel centers.
    frequencies = weights["prompt_encoder.shared_embedding.positional_embedding"]
    point_tokens = _encode_positions(coordinates, frequencies)
    point_tokens += weights["prompt_encoder.point_embed.weight"][point_types]
    output_tokens = [
        weights[f"mask_decoder.{name}.weight"] for name in ("obj_score_token", "iou_token", "mask_tokens")
    ]
    padding_token = weights["prompt_encoder.not_a_point_embed.weight"]
    return np.concatenate([*output_tokens, point_tokens, padding_token])[None]


def _encode_positions(coordinates: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Return the Fourier features (n, C) of `coordinates` (n, 2), which are x and y from 0 to 1."""
    phases = 2 * np.pi * (2 * coordinates - 1) @ frequencies
    return np.hstack([np.sin(phases), np.cos(phases)], dtype=np.float32)


class Sam2Decoder[Tensor]:
    """The mask decoder for one input size: a two-way transformer, an upsampler and the output heads.

    Parameters
    ----------
    operations : TensorOperations
    weights : mapping of str to ndarray
        The published weights.
    input_size : int
        Edge length of the image encoder's input, in pixels.
    device : Device
        Receives the weights.
    """

    def __init__(
        self,
        operations: TensorOperations[Tensor],
        weights: Mapping[str, np.ndarray],
        input_size: int,
        device: Device = CPU,
    ) -> None:
        self._operations = operations
        self._size = input_size // EMBEDDING_STRIDE
        self._weights = {
            name.removeprefix("mask_decoder."): device.xp.asarray(array)
            for name, array in weights.items()
            if name.startswith("mask_decoder.")
        }
        centers = (np.arange(self._size) + 0.5) / self._size
        coordinates = np.stack(np.meshgrid(centers, centers), axis=-1).reshape(-1, 2)
        frequencies = weights["shared_image_embedding.positional_embedding"]
        self._image_positions = device.xp.asarray(_encode_positions(coordinates, frequencies))

    def forward(
        self, input_tokens: Tensor, stride_4: Tensor, stride_8: Tensor, stride_16: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Decode one prompt.

        Parameters
        ----------
        input_tokens : tensor of shape (1, n_tokens, C)
            The result of `encode_prompt`.
        stride_4, stride_8, stride_16 : tensor
            The results of `Sam2Encoder.forward`.

        Returns
        -------
        mask_logits : tensor of shape (input_size / 4, input_size / 4, MASK_COUNT)
        iou_logits : tensor of shape (1, 1, MASK_COUNT)
        """
        operations = self._operations
        image = operations.reshape(stride_16, 1, self._size**2, -1)
        tokens, image = self._run_transformer(input_tokens, image)

        upsampled = operations.add(self._upsample_grid(image, self._size, "upscale_conv1"), stride_8)
        upsampled = operations.apply_gelu(
            self._normalize(upsampled, "upscale_layer_norm", UPSAMPLING_EPSILON)
        )
        upsampled = operations.add(self._upsample_grid(upsampled, 2 * self._size, "upscale_conv2"), stride_4)
        pixel_features = operations.apply_gelu(upsampled)

        classifiers = []
        for index in range(MASK_COUNT):
            head_name = f"output_hypernetworks_mlps.{index}"
            classifier = self._apply_head(tokens, FIRST_MASK_TOKEN_INDEX + index, head_name)
            classifiers.append(operations.reshape(classifier, -1, 1))
        mask_logits = operations.multiply_matrices(
            pixel_features, operations.concatenate(classifiers, axis=1)
        )
        return mask_logits, self._apply_head(tokens, IOU_TOKEN_INDEX, "iou_prediction_head")

    def _run_transformer(self, input_tokens: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        """Update the tokens and the image features. `input_tokens` also serve as the tokens' positions."""
        add = self._operations.add

        def attend_to_image(tokens: Tensor, image: Tensor, image_keys: Tensor, name: str) -> Tensor:
            return add(tokens, self._apply_attention(add(tokens, input_tokens), image_keys, image, name))

        tokens = input_tokens
        for index in range(BLOCK_COUNT):
            block = f"transformer.layers.{index}"
            if index == 0:
                tokens = self._apply_attention(tokens, tokens, tokens, f"{block}.self_attn")
            else:
                keys = add(tokens, input_tokens)
                tokens = add(tokens, self._apply_attention(keys, keys, tokens, f"{block}.self_attn"))
            tokens = self._normalize(tokens, f"{block}.layer_norm1")
            image_keys = add(image, self._image_positions)
            tokens = attend_to_image(tokens, image, image_keys, f"{block}.cross_attn_token_to_image")
            tokens = self._normalize(tokens, f"{block}.layer_norm2")
            tokens = add(tokens, self._apply_mlp(tokens, f"{block}.mlp", "proj_in", "proj_out"))
            tokens = self._normalize(tokens, f"{block}.layer_norm3")
            keys = add(tokens, input_tokens)
            update = self._apply_attention(image_keys, keys, tokens, f"{block}.cross_attn_image_to_token")
            image = self._normalize(add(image, update), f"{block}.layer_norm4")
        image_keys = add(image, self._image_positions)
        tokens = attend_to_image(tokens, image, image_keys, "transformer.final_attn_token_to_image")
        return self._normalize(tokens, "transformer.layer_norm_final_attn"), image

    def _get_parameters(self, name: str) -> tuple[Array, Array]:
        return self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]

    def _apply_linear(self, x: Tensor, name: str) -> Tensor:
        weight, bias = self._get_parameters(name)
        return self._operations.apply_linear(x, Linear(weight.T, bias))

    def _normalize(self, x: Tensor, name: str, epsilon: float = TRANSFORMER_EPSILON) -> Tensor:
        scale, bias = self._get_parameters(name)
        return self._operations.apply_layer_norm(x, LayerNorm(len(scale), epsilon, (scale, bias)))

    def _apply_attention(self, query: Tensor, key: Tensor, value: Tensor, name: str) -> Tensor:
        attention = self._operations.apply_attention(
            self._apply_linear(query, f"{name}.q_proj"),
            self._apply_linear(key, f"{name}.k_proj"),
            self._apply_linear(value, f"{name}.v_proj"),
            HEAD_COUNT,
        )
        return self._apply_linear(attention, f"{name}.o_proj")

    def _apply_mlp(self, x: Tensor, name: str, *layer_names: str) -> Tensor:
        for layer_name in layer_names[:-1]:
            x = self._operations.apply_relu(self._apply_linear(x, f"{name}.{layer_name}"))
        return self._apply_linear(x, f"{name}.{layer_names[-1]}")

    def _apply_head(self, tokens: Tensor, token_index: int, name: str) -> Tensor:
        token = self._operations.slice_axis(tokens, 1, token_index, token_index + 1)
        return self._apply_mlp(token, name, "proj_in", "layers.0", "proj_out")

    def _upsample_grid(self, x: Tensor, size: int, name: str) -> Tensor:
        """Apply a 2 by 2 transposed convolution of stride 2 to `size` squared tokens."""
        operations = self._operations
        kernel, bias = self._get_parameters(name)
        weight = kernel.reshape(*kernel.shape[:2], 4).swapaxes(1, 2).reshape(len(kernel), -1)
        blocks = operations.reshape(operations.multiply_matrices(x, weight), size, size, 2, -1)
        grid = operations.reshape(operations.swap_middle_axes(blocks), 2 * size, 2 * size, -1)
        return operations.add(grid, bias)
