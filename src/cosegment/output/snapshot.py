"""The encoded result files of one image."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from cosegment.output import report
from cosegment.output.instance_files import encode_instance_files
from cosegment.pipeline.job import ImageResult
from cosegment.tasks.instances.extraction import Instances


@dataclass(frozen=True)
class MaskSnapshot:
    """The contents of one image's result files, and its manifest entry.

    Attributes
    ----------
    mask_png : bytes
        File in `masks/`.
    class_png, instance_png : bytes
        Files in `classes/` and `instances/`. They are empty in an output directory of the first release.
    result : ImageResult
        Entry in `run.json`.
    thumbnail : bytes or None
        Overlay for the report. If present, it saves decoding the mask to render one.
    """

    mask_png: bytes
    class_png: bytes
    instance_png: bytes
    result: ImageResult
    thumbnail: bytes | None = None

    @classmethod
    def from_instances(
        cls,
        result: ImageResult,
        mask_png: bytes,
        instances: Instances,
        class_names: Mapping[int, str],
        display_pixels: np.ndarray,
    ) -> Self:
        """Encode the label maps of full-size `instances`, and their overlay on `display_pixels`."""
        class_png, instance_png = encode_instance_files(instances, class_names)
        thumbnail = report.render_thumbnail(display_pixels, instances, len(class_names) > 1)
        return cls(mask_png, class_png, instance_png, result, thumbnail)

    @property
    def mask_digest(self) -> str:
        """The hexadecimal SHA-256 of `mask_png`."""
        return hashlib.sha256(self.mask_png).hexdigest()
