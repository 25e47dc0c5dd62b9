"""Supervised model that predicts initial foreground scores from a few annotated images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cosegment.core.lazy import Lazy
from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.features.thresholding import apply_soft_threshold
from cosegment.tasks.numerics.ridge import LinearModel
from cosegment.tasks.postprocessing.predictions import RegionPredictions
from cosegment.tasks.random_walker.problem import FOREGROUND
from cosegment.tasks.supervision.annotations import AnnotatedImage
from cosegment.tasks.supervision.distractor_suppression import fit_region_ranker, suppress_distractors
from cosegment.tasks.supervision.kernel_regression import KernelRegressor, RegionSamples, fit_kernel_regressor
from cosegment.tasks.supervision.scribble_propagation import propagate_scribbles
from cosegment.tasks.supervision.seeds import compute_border_fractions, compute_foreground_fractions

INVERSION_BORDER_FRACTION = 0.9  # Masks that cover more of the image border are the complement of an object.
HALF_WEIGHT_IMAGE_COUNT = 2  # Annotated images at which the regression and the maps have equal weight.


@dataclass(frozen=True)
class RegionTargets:
    """Per-region training targets from the annotations.

    Attributes
    ----------
    annotated_fractions : dict of int to ndarray of shape (n_regions,)
        Foreground fraction of each region by image index, or NaN where a region has no seeds.
    positive_indices : tuple of int
        Images that have foreground seeds.
    mask_indices : tuple of int
        Positive images whose annotation is a mask.
    is_inverted : bool
        Whether the masks are the complement of an object. `annotated_fractions` then describes that object.
    """

    annotated_fractions: dict[int, np.ndarray]
    positive_indices: tuple[int, ...]
    mask_indices: tuple[int, ...]
    is_inverted: bool


@stored_type("Teaching")
class SupervisedModel:
    """Model that generalizes the annotations to any image.

    Attributes
    ----------
    regressor : KernelRegressor
        Maps regions to foreground scores.
    ranker : LinearModel or None
        Ranks the salient objects of an image. None if all annotations are masks, or if they are inverted.
    annotated_image_count : int
        Number of annotated images.
    """

    regressor: KernelRegressor = stored_as("regression")
    ranker: LinearModel | None = stored_as("ranking")
    annotated_image_count: int = stored_as("labelled")

    @property
    def weight(self) -> float:
        """Weight of this model against the functional maps, which rises with the number of annotations."""
        return self.annotated_image_count / (self.annotated_image_count + HALF_WEIGHT_IMAGE_COUNT)

    def predict_scores(self, regions: RegionGraph, unsupervised_scores: np.ndarray) -> np.ndarray:
        """Predict the foreground scores of an image.

        Parameters
        ----------
        regions : RegionGraph
            Regions of the image.
        unsupervised_scores : ndarray of shape (n_regions,)
            Foreground scores without annotations.

        Returns
        -------
        ndarray of shape (n_regions,)
            About 1 on regions that resemble the annotated foreground, and about 0 elsewhere.
        """
        samples = _build_samples(regions, unsupervised_scores, self.ranker, self.annotated_image_count)
        return self.regressor.predict(samples)


def compute_annotated_fractions(
    annotation: AnnotatedImage, regions: RegionGraph, unsupervised: RegionPredictions
) -> np.ndarray:
    """Convert one annotation to per-region foreground fractions.

    Parameters
    ----------
    annotation : AnnotatedImage
        Annotation of the image.
    regions : RegionGraph
        Regions of the image.
    unsupervised : RegionPredictions
        Predictions for the set without annotations. Scribbles are corrections of these.

    Returns
    -------
    ndarray of shape (n_regions,)
        Fractions from 0 to 1, or NaN where the annotation is not scribbles and a region has no seeds.
    """
    seeds = annotation.seeds.load()
    if annotation.annotation_type != "scribbles":
        return compute_foreground_fractions(regions.labels, seeds)
    scores = unsupervised.foreground_scores[annotation.image_index]
    is_present = unsupervised.is_present[annotation.image_index]
    return apply_soft_threshold(propagate_scribbles(regions, scores, seeds, is_present))


def compute_region_targets(
    annotations: Sequence[AnnotatedImage],
    regions: Sequence[Lazy[RegionGraph]],
    unsupervised: RegionPredictions,
) -> RegionTargets:
    """Convert the annotations of a set to per-region training targets.

    Parameters
    ----------
    annotations : sequence of AnnotatedImage
        Annotations of some of the images.
    regions : sequence of Lazy[RegionGraph]
        Regions of each image.
    unsupervised : RegionPredictions
        Predictions without annotations. Scribbles are corrections of these.

    Returns
    -------
    RegionTargets
    """
    fractions = {}
    positive_indices = []
    mask_indices = []
    for annotation in annotations:
        index = annotation.image_index
        fractions[index] = compute_annotated_fractions(annotation, regions[index].load(), unsupervised)
        if (annotation.seeds.load() == FOREGROUND).any():
            positive_indices.append(index)
            if annotation.annotation_type == "mask":
                mask_indices.append(index)

    border_coverage = [
        np.nan_to_num(fractions[index]) @ compute_border_fractions(regions[index].load().labels)
        for index in mask_indices
    ]
    is_inverted = bool(mask_indices and np.mean(border_coverage) > INVERSION_BORDER_FRACTION)
    if is_inverted:
        fractions = {index: 1 - fractions[index] for index in positive_indices}
    return RegionTargets(fractions, tuple(positive_indices), tuple(mask_indices), is_inverted)


def fit_supervised_model(
    annotations: Sequence[AnnotatedImage],
    targets: RegionTargets,
    regions: Sequence[Lazy[RegionGraph]],
    unsupervised: RegionPredictions,
    diversity: float,
) -> tuple[SupervisedModel, list[np.ndarray]]:
    """Fit a model to the annotations, and apply it to every image of the set.

    Parameters
    ----------
    annotations : sequence of AnnotatedImage
        Annotations of some of the images.
    targets : RegionTargets
        Result of `compute_region_targets`.
    regions : sequence of Lazy[RegionGraph]
        Regions of each image.
    unsupervised : RegionPredictions
        Predictions without annotations.
    diversity : float
        Diversity of the set, from 0 to 1.

    Returns
    -------
    model : SupervisedModel
        Fitted model.
    scores : list of ndarray of shape (n_regions,)
        Its foreground scores for each image.
    """
    unsupervised_scores = list(unsupervised.unrefined_scores)
    for annotation in annotations:
        index = annotation.image_index
        if annotation.annotation_type == "mask" and index not in targets.mask_indices:
            # The mask is empty, so whatever is salient in this image is not the object.
            unsupervised_scores[index] = np.zeros_like(unsupervised_scores[index])

    ranker = None
    has_only_masks = all(annotation.annotation_type == "mask" for annotation in annotations)
    if not has_only_masks and not targets.is_inverted:
        ranker = fit_region_ranker(
            (regions[index].load(), fractions) for index, fractions in targets.annotated_fractions.items()
        )

    def load_samples(index: int) -> RegionSamples:
        return _build_samples(regions[index].load(), unsupervised_scores[index], ranker, len(annotations))

    has_masks = bool(targets.mask_indices)
    regressor = fit_kernel_regressor(targets.annotated_fractions, load_samples, has_masks, diversity)
    scores = [regressor.predict(load_samples(index)) for index in range(len(regions))]
    return SupervisedModel(regressor, ranker, len(annotations)), scores


def _build_samples(
    regions: RegionGraph,
    unsupervised_scores: np.ndarray,
    ranker: LinearModel | None,
    annotated_image_count: int,
) -> RegionSamples:
    """Return the regression inputs of an image, with distractors suppressed if there is a `ranker`."""
    if ranker:
        unsupervised_scores = suppress_distractors(
            regions, unsupervised_scores, ranker, annotated_image_count
        )
    return RegionSamples.from_regions(regions, unsupervised_scores)
