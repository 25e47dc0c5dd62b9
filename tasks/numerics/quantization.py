"""Conversion between probabilities and their 8-bit stored form."""

import numpy as np

PROBABILITY_SCALE = 255  # The uint8 value that represents probability 1.


def quantize_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Round probabilities in [0, 1] to uint8 values in [0, 255]."""
    return np.rint(probabilities * PROBABILITY_SCALE).astype(np.uint8)


def dequantize_probabilities(quantized: np.ndarray) -> np.ndarray:
    """Convert uint8 values in [0, 255] to float32 probabilities in [0, 1]."""
    return quantized / np.float32(PROBABILITY_SCALE)
