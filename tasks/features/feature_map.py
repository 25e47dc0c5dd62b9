"""Dense image features on a grid: DINOv2's patch tokens, or dense SIFT."""

from typing import Self

import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.numerics.arrays import EPSILON, normalize_l2


@stored_type("Encoding")
class FeatureMap:
    """Local and global features of one image.

    Attributes
    ----------
    quantized_features : ndarray of shape (h, w, C)
        int8. Only each vector's direction is meaningful.
    descriptor : ndarray of shape (n_descriptor_channels,)
        Global descriptor of unit length: the class token, or GIST.
    attention : ndarray of shape (h, w, n_heads) or None
        Log attention weights of the class token.
    """

    quantized_features: np.ndarray = stored_as("directions")
    descriptor: np.ndarray = stored_as("descriptor")
    attention: np.ndarray | None = stored_as("attention", default=None)

    @classmethod
    def from_features(
        cls, features: np.ndarray, descriptor: np.ndarray, attention: np.ndarray | None = None
    ) -> Self:
        """Quantize floating-point `features` of shape (h, w, C), and normalize `descriptor`."""
        scales = np.abs(features).max(-1, keepdims=True) / np.iinfo(np.int8).max + np.float32(EPSILON)
        return cls(np.rint(features / scales).astype(np.int8), normalize_l2(descriptor), attention)

    def to_unit_features(self) -> np.ndarray:
        """Return the features as float32 unit vectors of shape (h, w, C)."""
        return normalize_l2(self.quantized_features)
