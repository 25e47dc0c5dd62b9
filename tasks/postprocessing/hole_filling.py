"""Filling of textured holes, such as the content of a screen or a printed label.

A true gap in an object shows the surrounding background. A hole that is dissimilar to everything outside the
object is therefore part of the object.
"""

from collections.abc import Iterable

import cv2
import numpy as np

from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.numerics.arrays import to_float32

PIXEL_STRIDE = 4  # Subsampling of the label image, in pixels. A region is many times wider.
GAP_CLOSING_RADIUS = 0.07  # Fraction of the long side. Dilation by it closes breaks in a thin bezel.
TEXTURED_HOLE_COSINE = 0.4  # A hole whose similarity to the exterior is lower is filled completely.
BACKGROUND_HOLE_COSINE = 0.55  # A hole whose similarity to the exterior is higher is unchanged.
MAX_FILLED_AREA_FRACTION = 0.05  # Fraction of the annotated foreground. Smaller holes are annotation noise.

_EXTERIOR_LABEL = 1


def fill_textured_holes(scores: np.ndarray, regions: RegionGraph) -> np.ndarray:
    """Raise the scores in each hole that is dissimilar to the exterior of the object.

    Parameters
    ----------
    scores : ndarray of shape (n_regions,)
        Foreground scores.
    regions : RegionGraph
        Regions of the image.

    Returns
    -------
    ndarray of shape (n_regions,)
        Copy of `scores` with the textured holes filled.
    """
    labels = regions.labels[::PIXEL_STRIDE, ::PIXEL_STRIDE]
    mask = scores[labels] > 0.5
    filled_scores = scores.copy()
    for radius in (0, round(GAP_CLOSING_RADIUS * max(labels.shape))):
        footprint = np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)
        dilated = cv2.dilate(mask.view(np.uint8), footprint)
        # Padding connects the whole exterior into the first component. The other components are holes.
        padded = cv2.copyMakeBorder(1 - dilated, 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=(1,))
        label_count, components = cv2.connectedComponents(padded, connectivity=4)
        components = components[1:-1, 1:-1]
        hole_labels = range(_EXTERIOR_LABEL + 1, label_count)
        is_exterior = components == _EXTERIOR_LABEL
        if not hole_labels or not is_exterior.any():
            continue

        exterior_features = to_float32(regions.features[np.unique(labels[is_exterior])])
        for hole_label in hole_labels:
            hole = components == hole_label
            hole_features = regions.features[np.unique(labels[hole])]
            similarity = (hole_features @ exterior_features.T).max(axis=1).mean()
            fill_weight = np.interp(similarity, (TEXTURED_HOLE_COSINE, BACKGROUND_HOLE_COSINE), (1, 0))
            region_indices = np.unique(labels[cv2.dilate(hole.view(np.uint8), footprint) > 0])
            filled_scores[region_indices] += fill_weight * (1 - filled_scores[region_indices]).clip(0)
    return filled_scores


def should_fill_holes(annotated_images: Iterable[tuple[np.ndarray, RegionGraph]]) -> bool:
    """Return whether hole filling is consistent with the annotations.

    Parameters
    ----------
    annotated_images : iterable of (ndarray of shape (n_regions,), RegionGraph)
        Foreground scores and regions of each annotated image.

    Returns
    -------
    bool
        True if filling adds at most `MAX_FILLED_AREA_FRACTION` to the annotated foreground.
    """
    areas = [
        (regions.area @ scores, regions.area @ fill_textured_holes(scores, regions))
        for scores, regions in annotated_images
    ]
    annotated_area, filled_area = np.sum(areas, axis=0)
    return bool(filled_area <= (1 + MAX_FILLED_AREA_FRACTION) * annotated_area)
