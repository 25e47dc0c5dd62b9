"""SAM 2.1 tiny (Ravi et al., 2024): the embedding of an image, and mask proposals for prompts on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import expit

from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.networks.cupy_operations import CupyOperations
from cosegment.tasks.networks.mask_proposals import MaskProposals
from cosegment.tasks.networks.sam2_decoder import Prompt, Sam2Decoder, encode_prompt
from cosegment.tasks.networks.sam2_encoder import PATCH_STRIDE, Sam2Encoder
from cosegment.tasks.numerics.arrays import EPSILON
from cosegment.tasks.numerics.device import CPU, Array, Device

MAX_FEATURE_CODE = 255

# The `forward` method of `Sam2Encoder` or `Sam2Decoder`, as a function of arrays on one device.
type NetworkFunction = Callable[..., Sequence[Array]]


@stored_type("Sam2Features")
class QuantizedFeatures:
    """A feature map with 8 bits per value, and a range for each channel.

    Attributes
    ----------
    codes : ndarray of shape (size, size, C), uint8
    scale, offset : ndarray of shape (C,), float32
        A value is ``code * scale + offset``.
    """

    codes: np.ndarray = stored_as("codes")
    scale: np.ndarray = stored_as("scale")
    offset: np.ndarray = stored_as("offset")

    @classmethod
    def from_array(cls, features: np.ndarray) -> QuantizedFeatures:
        """Quantize float32 `features` of shape (size, size, C)."""
        offset = features.min(axis=(0, 1))
        scale = np.maximum((features.max(axis=(0, 1)) - offset) / MAX_FEATURE_CODE, np.float32(EPSILON))
        return cls(np.rint((features - offset) / scale).astype(np.uint8), scale, offset)

    def dequantize(self) -> np.ndarray:
        """Return the float32 features."""
        return self.codes * self.scale + self.offset


@stored_type("Sam2Embedding")
class Sam2Embedding:
    """All that the mask decoder needs of an image. It takes 4 bytes per pixel of the encoder's input.

    Attributes
    ----------
    levels : tuple of QuantizedFeatures
        Features at strides 4, 8 and 16.
    """

    levels: tuple[QuantizedFeatures, ...] = stored_as("levels")

    @classmethod
    def from_features(cls, levels: Sequence[Array], device: Device = CPU) -> Sam2Embedding:
        """Quantize the result of `Sam2Encoder.forward`, which is on `device`."""
        return cls(tuple(QuantizedFeatures.from_array(device.to_numpy(features)) for features in levels))

    @property
    def input_size(self) -> int:
        """Edge length of the encoder's input, in pixels."""
        return PATCH_STRIDE * len(self.levels[0].codes)


@dataclass(frozen=True)
class Sam2Predictor:
    """The prompt encoder and the mask decoder for one input size. On the CPU, it is thread-safe.

    Attributes
    ----------
    weights : mapping of str to ndarray
        The published weights. Only those that `encode_prompt` reads are required.
    run_decoder : NetworkFunction
        Runs the mask decoder on `device`.
    device : Device
    """

    weights: Mapping[str, np.ndarray]
    run_decoder: NetworkFunction
    device: Device = CPU

    def predict_masks(self, embedding: Sam2Embedding, prompts: Sequence[Prompt]) -> list[MaskProposals]:
        """Return the proposals for each of `prompts`, on the image of `embedding`."""
        to_device = self.device.xp.asarray
        features = [to_device(level.dequantize()) for level in embedding.levels]
        proposals = []
        for prompt in prompts:
            tokens = to_device(encode_prompt(self.weights, prompt, embedding.input_size))
            mask_logits, iou_logits = map(self.device.to_numpy, self.run_decoder(tokens, *features))
            logits = mask_logits.transpose(2, 0, 1).astype(np.float16, order="C")
            proposals.append(MaskProposals(logits, expit(iou_logits.ravel())))
        return proposals


def create_cupy_encoder(weights: Mapping[str, np.ndarray], input_size: int, gpu: Device) -> NetworkFunction:
    """Copy the image encoder's `weights` to `gpu`, and return its forward function."""
    return partial(Sam2Encoder(weights, input_size, gpu).forward, CupyOperations(gpu))


def create_cupy_decoder(weights: Mapping[str, np.ndarray], input_size: int, gpu: Device) -> NetworkFunction:
    """Copy the mask decoder's `weights` to `gpu`, and return its forward function."""
    return Sam2Decoder(CupyOperations(gpu), weights, input_size, gpu).forward
