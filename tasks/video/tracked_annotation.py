"""Conversion of tracked instances to the instance annotation of one frame."""

import numpy as np

from cosegment.tasks.instances.extraction import Instances
from cosegment.tasks.numerics.arrays import resize_nearest
from cosegment.tasks.supervision.annotations import (
    CorrectedLabels,
    InstanceAnnotation,
    apply_corrected_labels,
)


def merge_tracked_instances(
    annotation: InstanceAnnotation | None,
    tracked: Instances,
    region_labels: np.ndarray,
    shape: tuple[int, ...],
) -> InstanceAnnotation | None:
    """Add tracked instance IDs to a frame whose annotation has none.

    Parameters
    ----------
    annotation : InstanceAnnotation or None
        The frame's annotation. Its instance IDs and classes take precedence.
    tracked : Instances
        Tracking result, whose `instance_map` has shape (n_regions,).
    region_labels : ndarray of shape (h, w)
        Region index of each pixel.
    shape : tuple of int
        Height and width of the full-resolution frame.

    Returns
    -------
    InstanceAnnotation or None
        The annotation to extract instances with.
    """
    if annotation and annotation.instance_map is not None:
        return annotation
    instance_map = resize_nearest(tracked.instance_map[region_labels], shape)
    tracked_annotation = InstanceAnnotation(tracked.class_ids[instance_map], instance_map)
    labels = CorrectedLabels(annotation.class_map) if annotation else None
    return apply_corrected_labels(tracked_annotation, labels)
