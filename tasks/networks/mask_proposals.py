"""The candidate masks that SAM 2 predicts for one prompt."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

MAX_LOGIT = 8.0  # Logits are clipped to this magnitude before they are averaged.
SELECTION_TEMPERATURE = 0.05  # Proposals that score within about this much of the best one are blended.


@dataclass(frozen=True)
class MaskProposals:
    """Candidate masks for one prompt.

    Attributes
    ----------
    logits : ndarray of shape (n_proposals, size, size)
        Foreground logits on a square grid that covers the whole image. The first proposal assumes that the
        prompt is unambiguous, and the others are alternatives, such as a part or the whole.
    predicted_iou : ndarray of shape (n_proposals,)
        The network's estimate of each proposal's IoU with the ground truth.
    """

    logits: np.ndarray
    predicted_iou: np.ndarray

    def blend_logits(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the softmax weights of `scores` (n_proposals,), and the weighted mean of the logits."""
        weights = softmax(scores / SELECTION_TEMPERATURE).astype(np.float32)
        clipped_logits = self.logits.astype(np.float32).clip(-MAX_LOGIT, MAX_LOGIT)
        return weights, np.tensordot(weights, clipped_logits, 1)
