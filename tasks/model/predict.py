"""The fitted segmentation model, and region-level inference on a new image."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.core.settings import Settings
from cosegment.tasks.features.codebook import Codebook, FunctionalSpace
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.features.thresholding import normalize_by_otsu
from cosegment.tasks.functional_maps.admm import solve_pairwise_map
from cosegment.tasks.functional_maps.image_graph import find_nearest_references
from cosegment.tasks.functional_maps.segmentation import (
    SELF_LOOP_WEIGHT,
    decode_segmentation_function,
    get_boundary_threshold,
)
from cosegment.tasks.instances.watershed import DEFAULT_MERGE_WEIGHTS
from cosegment.tasks.model.confidence import compute_image_confidence, compute_stability
from cosegment.tasks.model.multiclass import (
    MulticlassModel,
    compute_foreground_margin,
    compute_top_class_margin,
)
from cosegment.tasks.model.presence import PresenceClassifier
from cosegment.tasks.pixel_classifier.segmentation import PixelModel
from cosegment.tasks.postprocessing.cooccurrence import CooccurrenceFilter
from cosegment.tasks.postprocessing.hole_filling import fill_textured_holes
from cosegment.tasks.postprocessing.linear_refiner import LinearRefiner
from cosegment.tasks.postprocessing.predictions import RegionPredictions
from cosegment.tasks.supervision.supervised_model import SupervisedModel

MIN_PEAK_SCORE = 0.75  # With `all_present`, an image's scores are shifted until their maximum reaches this.


@stored_type("Model")
class SegmentationModel:
    """Functional spaces of the reference images, and the models fitted to them. It contains no pixels.

    Attributes
    ----------
    codebook : Codebook
        Codebook of the reference images.
    descriptors : ndarray of shape (n_references, n_channels)
        Global descriptor of each reference.
    probes : ndarray of shape (n_references, basis_size, n_probes)
        Basis coefficients of each reference's probe functions.
    eigenvalues : ndarray of shape (n_references, basis_size)
        Laplacian eigenvalues of each reference.
    unsupervised_coefficients : ndarray of shape (n_references, basis_size)
        Basis coefficients of each reference's mask without annotations.
    coefficients : ndarray of shape (n_references, basis_size)
        The same with annotations, if there were any.
    supervised_model : SupervisedModel or None
        Model of the annotations.
    linear_refiner : LinearRefiner or None
        Linear model that refines the transported scores.
    presence_classifier : PresenceClassifier
        Decides whether an image contains the object.
    cooccurrence_filter : CooccurrenceFilter or None
        Suppresses co-occurring objects, in a model without annotations.
    is_inverted : bool
        Whether the requested mask is the complement of the modeled object.
    multiclass_model : MulticlassModel or None
        If set, it alone determines the scores.
    merge_weights : ndarray of shape (7,)
        Weights with which masks are split into instances.
    is_mixed : bool
        Whether the references clearly have no single class in common.
    should_fill_holes : bool
        Whether filling textured holes is consistent with the annotations.
    pixel_model : PixelModel or None
        The pixel classifier, if it improves on the maps.
    has_no_object : bool
        Whether the reference images have no salient object, so that all masks are empty.
    """

    codebook: Codebook = stored_as("vocabulary")
    descriptors: np.ndarray = stored_as("descriptor")
    probes: np.ndarray = stored_as("probes")
    eigenvalues: np.ndarray = stored_as("eigenvalues")
    unsupervised_coefficients: np.ndarray = stored_as("unlabelled")
    coefficients: np.ndarray = stored_as("coefficients")
    supervised_model: SupervisedModel | None = stored_as("teaching")
    linear_refiner: LinearRefiner | None = stored_as("sharpening")
    presence_classifier: PresenceClassifier = stored_as("standard")
    cooccurrence_filter: CooccurrenceFilter | None = stored_as("witnesses")
    is_inverted: bool = stored_as("inverted")
    multiclass_model: MulticlassModel | None = stored_as("classes", default=None)
    merge_weights: np.ndarray = stored_as("splitting", default_factory=lambda: DEFAULT_MERGE_WEIGHTS)
    is_mixed: bool = stored_as("mixed", default=False)
    should_fill_holes: bool = stored_as("pictures", default=False)
    pixel_model: PixelModel | None = stored_as("pixels", default=None, added_in="0.2.0")
    has_no_object: bool = stored_as("no_object", default=False, added_in="0.2.0")


def predict_regions(
    model: SegmentationModel, regions: RegionGraph, space: FunctionalSpace, settings: Settings
) -> RegionPredictions:
    """Predict the region scores of a new image, by one transport from its nearest references.

    Parameters
    ----------
    model : SegmentationModel
        Fitted model.
    regions : RegionGraph
        Regions of the image.
    space : FunctionalSpace
        Functional space of the image, computed with the model's codebook.
    settings : Settings
        Settings of the method.

    Returns
    -------
    RegionPredictions
        Predictions for the one image.
    """
    reference_indices, weights = find_nearest_references(
        model.descriptors, space.descriptor, settings.network.neighbours
    )
    target = (space.probes, space.basis.eigenvalues)
    sources = [(model.probes[index], model.eigenvalues[index]) for index in reference_indices]
    maps = [
        solve_pairwise_map(source, target, settings.maps, settings.network.rescaled) for source in sources
    ]

    def transport_coefficients(coefficients: np.ndarray) -> np.ndarray:
        terms = (
            weight * functional_map @ coefficients[index]
            for index, weight, functional_map in zip(reference_indices, weights, maps, strict=True)
        )
        return sum(terms, np.zeros_like(coefficients[0]))

    def transport_scores(
        coefficients: np.ndarray, anchor: np.ndarray, anchor_weight: float, is_supervised: bool
    ) -> np.ndarray:
        transported = SELF_LOOP_WEIGHT * space.basis.project(anchor) + transport_coefficients(coefficients)
        threshold = get_boundary_threshold(settings.joint, is_supervised)
        return decode_segmentation_function(space, transported, threshold, anchor, anchor_weight)

    if multiclass_model := model.multiclass_model:
        class_scores = multiclass_model.predict_scores(
            regions, transport_coefficients(multiclass_model.coefficients)
        )
        return build_multiclass_predictions(
            [class_scores], [space.area], multiclass_model, settings.all_present
        )

    prior = normalize_by_otsu(space.prior, space.area)
    unrefined_scores = transport_scores(
        model.unsupervised_coefficients, prior, settings.joint.prior_share, is_supervised=False
    )
    if model.cooccurrence_filter:
        unrefined_scores = model.cooccurrence_filter.apply(regions, unrefined_scores)
    if supervised_model := model.supervised_model:
        anchor = normalize_by_otsu(supervised_model.predict_scores(regions, unrefined_scores), space.area)
        unrefined_scores = transport_scores(
            model.coefficients, anchor, supervised_model.weight, is_supervised=True
        )

    scores = unrefined_scores
    refiner = model.linear_refiner
    if refiner:
        # The refiner was not fitted to this image, so it gets half of its weight.
        refiner = replace(refiner, weight=refiner.weight / 2)
        scores = refiner.refine_scores(regions, scores)
    fills_holes = model.should_fill_holes if supervised_model else model.codebook.has_backbone
    if fills_holes:
        scores = fill_textured_holes(scores, regions)

    presence_scores = np.array([model.presence_classifier.score_image(regions)])
    predictions = build_binary_predictions(
        [scores],
        [unrefined_scores],
        [space],
        presence_scores,
        settings.all_present,
        model.is_inverted,
        model.is_mixed,
    )
    return replace(predictions, supervised_refiner=refiner if supervised_model else None)


def detect_presence(presence_scores: np.ndarray, all_present: bool, is_inverted: bool) -> np.ndarray:
    """Return whether each image has a mask. The complement of an absent object is the whole image."""
    return (presence_scores > 0) | all_present | is_inverted


def build_binary_predictions(
    scores: Sequence[np.ndarray],
    unrefined_scores: Sequence[np.ndarray],
    spaces: Sequence[FunctionalSpace],
    presence_scores: np.ndarray,
    all_present: bool,
    is_inverted: bool,
    is_mixed: bool,
) -> RegionPredictions:
    """Derive presence and confidence from the scores of a single-class model, for fitting and inference.

    Parameters
    ----------
    scores, unrefined_scores : sequence of ndarray of shape (n_regions,)
        Foreground scores of each image, after and before refinement.
    spaces : sequence of FunctionalSpace
        Functional space of each image.
    presence_scores : ndarray of shape (n_images,)
        Positive where an image contains the object.
    all_present : bool
        Whether every image is assumed to contain the object.
    is_inverted, is_mixed : bool
        As in `SegmentationModel`.

    Returns
    -------
    RegionPredictions
        Its annotation order is the input order.
    """
    is_present = detect_presence(presence_scores, all_present, is_inverted)
    stability = [
        compute_stability([refined, unrefined], space.area)
        for refined, unrefined, space in zip(scores, unrefined_scores, spaces, strict=True)
    ]
    return RegionPredictions(
        foreground_scores=tuple(scores),
        unrefined_scores=tuple(unrefined_scores),
        is_present=is_present,
        confidence=compute_image_confidence(np.array(stability), presence_scores, is_present, is_mixed),
        annotation_order=tuple(range(len(scores))),
        is_inverted=is_inverted,
        is_mixed=is_mixed,
    )


def build_multiclass_predictions(
    class_scores: Sequence[np.ndarray], areas: Sequence[np.ndarray], model: MulticlassModel, all_present: bool
) -> RegionPredictions:
    """Derive foreground scores, presence and confidence from class scores.

    An image has high confidence if the best class of each foreground region has a large margin.

    Parameters
    ----------
    class_scores : sequence of ndarray of shape (n_regions, 1 + n_classes)
        Background score and class scores of each image.
    areas : sequence of ndarray of shape (n_regions,)
        Region areas of each image.
    model : MulticlassModel
        Model that produced the scores.
    all_present : bool
        Whether every image is assumed to contain an object.

    Returns
    -------
    RegionPredictions
    """
    foreground_scores = [compute_foreground_margin(scores) for scores in class_scores]
    if all_present:
        foreground_scores = [
            scores + np.float32(max(0, MIN_PEAK_SCORE - scores.max())) for scores in foreground_scores
        ]
    peak_margins = np.array([2 * scores.max() - 1 for scores in foreground_scores])
    is_present = peak_margins > 0
    stability = [
        compute_stability([scores, compute_top_class_margin(image_class_scores)], area)
        for scores, image_class_scores, area in zip(foreground_scores, class_scores, areas, strict=True)
    ]
    return RegionPredictions(
        foreground_scores=tuple(foreground_scores),
        unrefined_scores=(),
        is_present=is_present,
        confidence=compute_image_confidence(np.array(stability), 2 * peak_margins, is_present),
        annotation_order=(0,),
        is_inverted=False,
        class_ids=tuple(model.class_ids.tolist()),
        rare_class_ids=model.rare_class_ids,
        class_scores=tuple(class_scores),
        class_scorer=model.class_scorer,
    )
