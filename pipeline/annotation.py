"""The annotation of one image, as jobs and task graphs refer to it."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.pipeline.migrations import PackedLabelsRef
from cosegment.storage.store.serialization import Ref
from cosegment.storage.store.store import Store
from cosegment.tasks.supervision.annotations import (
    AnnotationType,
    CorrectedLabels,
    InstanceAnnotation,
    is_mask_type,
)


@stored_type("Annotation")
class ImageAnnotation:
    """References to the records of an annotation. With all defaults, the image is unannotated.

    Attributes
    ----------
    type : {"mask", "mended", "scribbles", "boxes"} or None
        Source of the seeds.
    seeds : Ref or None
        Array of shape (H, W), uint8: 0 is unknown, 1 is foreground and 2 is background.
    instances : Ref or None
        Classes, instances and bounding boxes of the input annotation.
    has_boxes : bool
        Whether `instances` includes bounding boxes.
    corrected_labels : Ref or None
        Classes and instances of a correction, which override `instances`.
    """

    type: AnnotationType | None = stored_as("type", default=None)
    seeds: Ref[np.ndarray] | None = stored_as("seeds", default=None)
    instances: Ref[InstanceAnnotation] | None = stored_as("instances", default=None)
    has_boxes: bool = stored_as("has_boxes", default=False)
    corrected_labels: Ref[CorrectedLabels] | PackedLabelsRef | None = stored_as(
        "corrected_labels", default=None
    )

    @property
    def is_mask(self) -> bool:
        """Whether the user supplied or corrected the whole mask."""
        return is_mask_type(self.type)

    @property
    def determines_mask(self) -> bool:
        """Whether the seeds are the final mask. Otherwise the mask is predicted, subject to any scribbles."""
        return self.is_mask or self.type == "boxes"

    @property
    def keys(self) -> tuple[str, str, str]:
        """The keys of `seeds`, `instances` and `corrected_labels`, with "" for None."""
        return _get_key(self.seeds), _get_key(self.instances), _get_key(self.corrected_labels)

    def load_corrected_labels(self) -> CorrectedLabels | None:
        """Load the classes and instances of the correction, if it has any."""
        return self.corrected_labels.load() if self.corrected_labels else None

    def bind_store(self, store: Store) -> Self:
        """Return a copy whose references load through `store`, and so use its cache."""

        def bind_ref(ref: Any) -> Any:
            if isinstance(ref, PackedLabelsRef):
                return PackedLabelsRef(bind_ref(ref.array))
            return store.get_ref(ref.key) if ref else None

        return replace(
            self,
            seeds=bind_ref(self.seeds),
            instances=bind_ref(self.instances),
            corrected_labels=bind_ref(self.corrected_labels),
        )


NO_ANNOTATION = ImageAnnotation()


def _get_key(ref: Ref[Any] | PackedLabelsRef | None) -> str:
    return ref.key if ref else ""
