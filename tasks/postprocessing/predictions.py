"""Region-level predictions, which are the input of the pixel-level stages."""

import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.numerics.ridge import LinearModel
from cosegment.tasks.postprocessing.linear_refiner import LinearRefiner


@stored_type("Findings")
class RegionPredictions:
    """Per-region scores, presence and confidence for one or more images.

    Attributes
    ----------
    foreground_scores : tuple of ndarray of shape (n_regions,)
        Segmentation function of each image. It exceeds 0.5 on the foreground of any class.
    unrefined_scores : tuple of ndarray of shape (n_regions,)
        Scores from the functional maps, before linear refinement.
    is_present : ndarray of shape (n_images,), dtype bool
        Whether each image contains the object.
    confidence : ndarray of shape (n_images,)
        Confidence of each prediction, from 0 to 1.
    annotation_order : tuple of int
        Image indices, starting with the image that is most useful to annotate.
    is_inverted : bool
        Whether the requested mask is the complement of what the scores select.
    is_mixed : bool
        Whether the images clearly have no single class in common.
    class_ids : tuple of int
        Class IDs of a multiclass model. Empty for a single class.
    rare_class_ids : tuple of int
        Classes that occur in few images of the set.
    class_scores : tuple of ndarray of shape (n_regions, 1 + n_classes)
        Background score and class scores of each image.
    class_scorer : LinearModel or None
        Maps features to such scores.
    supervised_refiner : LinearRefiner or None
        Refiner of a single-class model with annotations. It is also applied to the backbone's tokens.
    """

    foreground_scores: tuple[np.ndarray, ...] = stored_as("functions")
    unrefined_scores: tuple[np.ndarray, ...] = stored_as("mapped")
    is_present: np.ndarray = stored_as("present")
    confidence: np.ndarray = stored_as("confidence")
    annotation_order: tuple[int, ...] = stored_as("suggestions")
    is_inverted: bool = stored_as("inverted")
    is_mixed: bool = stored_as("mixed", default=False)
    class_ids: tuple[int, ...] = stored_as("classes", default=())
    rare_class_ids: tuple[int, ...] = stored_as("rare", default=())
    class_scores: tuple[np.ndarray, ...] = stored_as("scores", default=())
    class_scorer: LinearModel | None = stored_as("fit", default=None)
    supervised_refiner: LinearRefiner | None = stored_as("taught", default=None)
