"""Per-image data of a review."""

from dataclasses import dataclass

import numpy as np

from cosegment.output.snapshot import MaskSnapshot
from cosegment.pipeline.job import ImageResult
from cosegment.storage.output.corrections import Correction

NO_CORRECTION = Correction(None, None)


@dataclass
class ImageState:
    """The mutable state of one image.

    Attributes
    ----------
    result : ImageResult
        Manifest entry of the displayed mask.
    mask_digest : str or None
        SHA-256 of the mask file as it was written. A file that differs was edited in another program.
    correction : Correction
        Contents of the correction files when `version` was recorded.
    propagated_correction : Correction or None
        Correction that was input to the current run, or None if its files have since changed.
    uncorrected_snapshot : MaskSnapshot or None
        Mask to restore when the correction is removed, or None if it must be recomputed.
    version : str or None
        Signature of the image's files when they were last written or synchronized.
    revision : int
        Revision number at that time.
    """

    result: ImageResult
    mask_digest: str | None
    correction: Correction = NO_CORRECTION
    propagated_correction: Correction | None = NO_CORRECTION
    uncorrected_snapshot: MaskSnapshot | None = None
    version: str | None = None
    revision: int = 0

    @property
    def is_pending(self) -> bool:
        """Whether the correction differs from the one that was input to the current run."""
        return self.correction != self.propagated_correction


@dataclass(frozen=True)
class DecodedPng:
    """A cache entry: the bytes of a PNG file, and its (H, W) pixels."""

    png: bytes
    pixels: np.ndarray
