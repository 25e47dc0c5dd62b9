"""Annotations of a single image: seeds, class maps and instance maps."""

from dataclasses import replace
from typing import Literal

import numpy as np

from cosegment.core.lazy import Lazy
from cosegment.core.schema import stored_as, stored_type

# "mended" is a complete mask that was corrected in the review page. Schemas inspect this alias at run time.
AnnotationType = Literal["mask", "mended", "scribbles", "boxes"]


def is_mask_type(annotation_type: AnnotationType | None) -> bool:
    """Return whether an annotation of this type is a whole mask that the user supplied or corrected."""
    return annotation_type in ("mask", "mended")


@stored_type("Parts")
class InstanceAnnotation:
    """Class and instance information of an annotation.

    Attributes
    ----------
    class_map : ndarray of shape (H, W), dtype uint8
        Class ID of each pixel, or 0 where it is unspecified.
    instance_map : ndarray of shape (H, W), dtype uint16, or None
        Instance ID of each pixel, or 0 where it is unspecified.
    boxes : ndarray of shape (n_boxes, 6)
        Instances that have no pixels yet, as instance ID, class ID, left, top, right and bottom.
    confidence : ndarray or None
        Confidence by instance ID, if the instances were segmented from boxes.
    """

    class_map: np.ndarray = stored_as("classes")
    instance_map: np.ndarray | None = stored_as("instances", default=None)
    boxes: np.ndarray = stored_as("boxes", default_factory=lambda: np.zeros((0, 6), int))
    confidence: np.ndarray | None = stored_as("confidence", default=None)


@stored_type("CorrectedLabels")
class CorrectedLabels:
    """The classes and instances that a user has assigned in a correction.

    Attributes
    ----------
    class_map : ndarray of shape (H, W), dtype uint8
        Class ID of each pixel, or 0 for background.
    instance_map : ndarray of shape (H, W), dtype uint16, or None
        Instance ID of each pixel, or None if the correction specifies only classes.
    """

    class_map: np.ndarray = stored_as("classes")
    instance_map: np.ndarray | None = stored_as("instances", default=None)


def apply_corrected_labels(
    annotation: InstanceAnnotation | None, labels: CorrectedLabels | None
) -> InstanceAnnotation | None:
    """Apply a correction's classes and instances to an annotation.

    Parameters
    ----------
    annotation : InstanceAnnotation or None
        Original annotation.
    labels : CorrectedLabels or None
        If they include instances, they replace the annotation. Otherwise they replace its classes, and each
        instance keeps only the pixels whose class is unchanged.

    Returns
    -------
    InstanceAnnotation or None
        Corrected annotation, or `annotation` if `labels` is None.
    """
    if labels is None:
        return annotation
    if labels.instance_map is not None or annotation is None or annotation.instance_map is None:
        return InstanceAnnotation(labels.class_map, labels.instance_map)
    is_unchanged = annotation.class_map == labels.class_map
    instance_map = annotation.instance_map * is_unchanged
    return replace(annotation, class_map=labels.class_map, instance_map=instance_map)


@stored_type("Marked")
class AnnotatedImage:
    """Annotation of one image of a set.

    Attributes
    ----------
    image_index : int
        Index of the image in the set.
    seeds : Lazy[ndarray] of shape (H, W), dtype uint8
        0 for unknown, 1 for foreground and 2 for background.
    annotation_type : {"mask", "mended", "scribbles", "boxes"}
        Source of the seeds.
    instance_annotation : Lazy[InstanceAnnotation] or None
        Classes and instances from the input annotation.
    corrected_labels : Lazy[CorrectedLabels] or None
        Classes and instances of a correction, which override `instance_annotation`.
    """

    image_index: int = stored_as("index")
    seeds: Lazy[np.ndarray] = stored_as("marks")
    annotation_type: AnnotationType = stored_as("label")
    instance_annotation: Lazy[InstanceAnnotation] | None = stored_as("given", default=None)
    corrected_labels: Lazy[CorrectedLabels] | None = stored_as("painted", default=None)

    def load_instance_annotation(self) -> InstanceAnnotation | None:
        """Load the classes and instances, with any correction applied."""
        annotation = self.instance_annotation.load() if self.instance_annotation else None
        labels = self.corrected_labels.load() if self.corrected_labels else None
        return apply_corrected_labels(annotation, labels)
