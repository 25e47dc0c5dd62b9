"""Fitting of a segmentation model to a set of images, which also predicts their region scores.

Equation numbers refer to Wang, Huang and Guibas, "Image Co-Segmentation via Consistent Functional Maps".
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cosegment.core.lazy import Lazy
from cosegment.core.parallel import parallel_map
from cosegment.core.settings import JointSettings
from cosegment.tasks.features.codebook import Codebook, FunctionalSpace, compute_diversity
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.features.thresholding import normalize_by_otsu
from cosegment.tasks.functional_maps.network import MapNetwork
from cosegment.tasks.functional_maps.normalized_cut import compute_unanchored_masks
from cosegment.tasks.functional_maps.segmentation import (
    Guidance,
    SegmentationFunctions,
    apply_annotated_fractions,
    solve_segmentation_functions,
)
from cosegment.tasks.instances.watershed import fit_merge_weights
from cosegment.tasks.model import visibility
from cosegment.tasks.model.clustering import (
    ClassAnchor,
    align_clusters_to_anchors,
    align_clusters_to_annotations,
    cluster_objects,
    is_mixed_set,
)
from cosegment.tasks.model.confidence import (
    rank_images_for_annotation,
)
from cosegment.tasks.model.multiclass import ClassFractions, compute_class_fractions, fit_multiclass_model
from cosegment.tasks.model.predict import (
    SegmentationModel,
    build_binary_predictions,
    build_multiclass_predictions,
    detect_presence,
)
from cosegment.tasks.model.presence import (
    PresenceClassifier,
    compute_foreground_descriptor,
    fit_presence_classifier,
)
from cosegment.tasks.postprocessing.cooccurrence import CooccurrenceFilter, fit_cooccurrence_filter
from cosegment.tasks.postprocessing.hole_filling import fill_textured_holes, should_fill_holes
from cosegment.tasks.postprocessing.linear_refiner import (
    LinearRefiner,
    fit_linear_refiner,
    fit_supervised_refiner,
)
from cosegment.tasks.postprocessing.predictions import RegionPredictions
from cosegment.tasks.supervision.annotations import AnnotatedImage
from cosegment.tasks.supervision.seeds import compute_border_fractions, compute_foreground_fractions
from cosegment.tasks.supervision.supervised_model import (
    RegionTargets,
    SupervisedModel,
    compute_region_targets,
    fit_supervised_model,
)
from cosegment.tasks.video import tracking


@dataclass(frozen=True)
class ImageSet:
    """Images that are connected by functional maps.

    Attributes
    ----------
    codebook : Codebook
        Codebook of the set.
    regions : sequence of Lazy[RegionGraph]
        Regions of each image.
    spaces : sequence of FunctionalSpace
        Functional space of each image.
    network : MapNetwork
        Functional maps between the images.
    motion_scores : list of ndarray of shape (n_regions,), or None
        Motion scores of each frame of a video. Empty for a video without optical flow, and None for images.
    """

    codebook: Codebook
    regions: Sequence[Lazy[RegionGraph]]
    spaces: Sequence[FunctionalSpace]
    network: MapNetwork
    motion_scores: SegmentationFunctions | None = None

    @property
    def is_video(self) -> bool:
        """Whether the images are the frames of a video."""
        return self.motion_scores is not None

    def map_images(self, function: Callable[[int, RegionGraph], np.ndarray]) -> SegmentationFunctions:
        """Return ``function(image_index, regions)`` for each image, computed in parallel."""
        image_indices = range(len(self.regions))
        return list(parallel_map(lambda index: function(index, self.regions[index].load()), image_indices))


def fit_model(
    images: ImageSet,
    settings: JointSettings,
    all_present: bool,
    annotations: Sequence[AnnotatedImage] = (),
    unsupervised: RegionPredictions | None = None,
) -> tuple[SegmentationModel, RegionPredictions]:
    """Fit a single-class model of the annotated object, or of the object that the images have in common.

    Parameters
    ----------
    images : ImageSet
        Training images and their functional maps.
    settings : JointSettings
        Settings of the joint segmentation.
    all_present : bool
        Whether every image is assumed to contain the object.
    annotations : sequence of AnnotatedImage, default=()
        Annotations of some of the images.
    unsupervised : RegionPredictions, optional
        Predictions of the same fit without annotations. They are computed if needed and not given.

    Returns
    -------
    model : SegmentationModel
        Fitted model.
    predictions : RegionPredictions
        Predictions for the training images.
    """
    targets = RegionTargets({}, (), (), False)
    supervised_model = None
    cooccurrence_filter = None
    baseline = None  # Predictions without annotations, if a supervised model corrects them.
    if not settings.anchored:
        targets, unrefined_scores = _segment_unanchored(images, annotations, settings)
    elif annotations:
        baseline = unsupervised or fit_model(images, settings, all_present)[1]
        targets = compute_region_targets(annotations, images.regions, baseline)
        supervised_model, unrefined_scores = _segment_supervised(
            images, annotations, targets, baseline, settings
        )
    else:
        unrefined_scores = _segment_unsupervised(images, settings)
        cooccurrence_filter, unrefined_scores = _filter_cooccurring_objects(images, unrefined_scores)
    linear_refiner, scores = _refine_scores(images, unrefined_scores, targets, baseline, settings)
    fills_holes, scores = _fill_holes(images, scores, targets, bool(annotations))
    presence_classifier, predictions = _build_predictions(
        images, scores, unrefined_scores, targets, all_present
    )

    unsupervised_scores = baseline.unrefined_scores if baseline else unrefined_scores
    model = SegmentationModel(
        images.codebook,
        descriptors=np.array([space.descriptor for space in images.spaces]),
        probes=np.array([space.probes for space in images.spaces]),
        eigenvalues=np.array([space.basis.eigenvalues for space in images.spaces]),
        unsupervised_coefficients=_project_masks(images, unsupervised_scores),
        coefficients=_project_masks(images, unrefined_scores),
        supervised_model=supervised_model,
        linear_refiner=linear_refiner,
        presence_classifier=presence_classifier,
        cooccurrence_filter=cooccurrence_filter,
        is_inverted=targets.is_inverted,
        merge_weights=fit_merge_weights(annotations, compute_diversity(images.spaces)),
        is_mixed=predictions.is_mixed,
        should_fill_holes=fills_holes,
    )
    return model, replace(predictions, supervised_refiner=linear_refiner if supervised_model else None)


def fit_model_with_classes(
    images: ImageSet,
    class_ids: Sequence[int],
    discover_classes: bool,
    all_present: bool,
    annotations: Sequence[AnnotatedImage],
    model: SegmentationModel,
    unsupervised: RegionPredictions,
    anchors: Sequence[ClassAnchor] = (),
) -> tuple[SegmentationModel, RegionPredictions]:
    """Extend an unsupervised model to several annotated or discovered classes.

    Parameters
    ----------
    images : ImageSet
        Training images and their functional maps.
    class_ids : sequence of int
        IDs of the classes.
    discover_classes : bool
        Whether the classes are found by clustering. Annotations then correct the clusters.
    all_present : bool
        Whether every image is assumed to contain an object.
    annotations : sequence of AnnotatedImage
        Annotations of some of the images.
    model : SegmentationModel
        Model from `fit_model` without annotations.
    unsupervised : RegionPredictions
        Predictions of that fit.
    anchors : sequence of (int, int, float, float), default=()
        Points of earlier classes, which determine the ID of each cluster. See `align_clusters_to_anchors`.

    Returns
    -------
    model : SegmentationModel
        Multiclass model.
    predictions : RegionPredictions
        Predictions for the training images.
    """
    annotated_fractions = {}
    for annotation in annotations:
        index = annotation.image_index
        annotated_fractions[index] = compute_class_fractions(
            annotation, images.regions[index].load(), unsupervised, class_ids
        )
    pseudo_labels: ClassFractions = {}
    if discover_classes:
        pseudo_labels = cluster_objects(images.regions, unsupervised.foreground_scores, len(class_ids))
        pseudo_labels = align_clusters_to_anchors(pseudo_labels, images.regions, class_ids, anchors)
        pseudo_labels = align_clusters_to_annotations(pseudo_labels, annotated_fractions)

    multiclass_model, class_scores = fit_multiclass_model(
        class_ids, images.regions, images.spaces, images.network, annotated_fractions, pseudo_labels
    )
    areas = [space.area for space in images.spaces]
    predictions = build_multiclass_predictions(class_scores, areas, multiclass_model, all_present)

    foreground_descriptors = _compute_foreground_descriptors(images, predictions.foreground_scores)
    annotation_order = rank_images_for_annotation(
        images.network.graph, foreground_descriptors, predictions.confidence, list(annotated_fractions)
    )
    merge_weights = fit_merge_weights(annotations, compute_diversity(images.spaces))
    model = replace(model, multiclass_model=multiclass_model, merge_weights=merge_weights)
    return model, replace(predictions, annotation_order=tuple(annotation_order))


def _segment_unsupervised(images: ImageSet, settings: JointSettings) -> SegmentationFunctions:
    """Solve Eq. 13, anchored to motion if there is optical flow and otherwise to the object prior."""
    if images.motion_scores:
        return tracking.segment_moving_object(images.network, images.spaces, images.motion_scores, settings)
    priors = [normalize_by_otsu(space.prior, space.area) for space in images.spaces]
    guidance = Guidance(priors, settings.prior_share, {}) if settings.prior_share else None
    return solve_segmentation_functions(images.network, images.spaces, priors, settings, guidance)


def _segment_supervised(
    images: ImageSet,
    annotations: Sequence[AnnotatedImage],
    targets: RegionTargets,
    unsupervised: RegionPredictions,
    settings: JointSettings,
) -> tuple[SupervisedModel, SegmentationFunctions]:
    """Fit a supervised model, and solve Eq. 13 anchored to its predictions."""
    diversity = compute_diversity(images.spaces)
    model, model_scores = fit_supervised_model(annotations, targets, images.regions, unsupervised, diversity)
    anchors = [
        normalize_by_otsu(image_scores, space.area)
        for image_scores, space in zip(model_scores, images.spaces, strict=True)
    ]
    guidance = Guidance(anchors, model.weight, targets.annotated_fractions)
    scores = solve_segmentation_functions(images.network, images.spaces, anchors, settings, guidance)
    scores = apply_annotated_fractions(scores, targets.annotated_fractions)
    if images.is_video and targets.positive_indices:
        scores = tracking.track_foreground(
            scores, model_scores, lambda index: images.regions[index].load().labels, targets.positive_indices
        )
    return model, scores


def _segment_unanchored(
    images: ImageSet, annotations: Sequence[AnnotatedImage], settings: JointSettings
) -> tuple[RegionTargets, SegmentationFunctions]:
    """Solve Eq. 13 as published, which finds a common partition that need not be an object."""
    annotated_fractions = {}
    for annotation in annotations:
        labels = images.regions[annotation.image_index].load().labels
        annotated_fractions[annotation.image_index] = compute_foreground_fractions(
            labels, annotation.seeds.load()
        )
    border_fractions = [compute_border_fractions(regions.load().labels) for regions in images.regions]
    masks = compute_unanchored_masks(
        images.network, images.spaces, border_fractions, annotated_fractions, settings.agreement
    )
    scores = apply_annotated_fractions([mask.astype(np.float32) for mask in masks], annotated_fractions)
    positive_indices = tuple(
        index for index, fractions in annotated_fractions.items() if (fractions > 0).any()
    )
    return RegionTargets(annotated_fractions, positive_indices, (), False), scores


def _filter_cooccurring_objects(
    images: ImageSet, scores: SegmentationFunctions
) -> tuple[CooccurrenceFilter | None, SegmentationFunctions]:
    """Fit the co-occurrence filter, and return it with the filtered scores."""
    # In images of one scene every part recurs, and a poor match only indicates another viewpoint.
    strength = _has_linked_images(images) * images.codebook.diversity**2
    cooccurrence_filter = fit_cooccurrence_filter(scores, images.regions, strength)
    if cooccurrence_filter is None:
        return None, scores
    filtered_scores = images.map_images(
        lambda index, regions: cooccurrence_filter.apply(regions, scores[index], index)
    )
    return cooccurrence_filter, filtered_scores


def _refine_scores(
    images: ImageSet,
    scores: SegmentationFunctions,
    targets: RegionTargets,
    unsupervised: RegionPredictions | None,
    settings: JointSettings,
) -> tuple[LinearRefiner | None, SegmentationFunctions]:
    """Fit the linear refiner, and apply it to the unannotated images.

    If `unsupervised` is given, the fit emphasizes the regions that the annotations add to those predictions.
    """
    is_enabled = settings.anchored and _has_linked_images(images)
    weight = is_enabled * settings.sharpening * compute_diversity(images.spaces)
    if not weight:
        return None, scores
    if unsupervised:
        refiner = fit_supervised_refiner(
            scores, images.regions, weight, targets.annotated_fractions, unsupervised.foreground_scores
        )
    else:
        refiner = fit_linear_refiner(scores, images.regions, weight)
    refined_scores = list(scores)
    for index, regions in enumerate(images.regions):
        if index not in targets.annotated_fractions:
            refined_scores[index] = refiner.refine_scores(regions.load(), scores[index])
    return refiner, refined_scores


def _fill_holes(
    images: ImageSet, scores: SegmentationFunctions, targets: RegionTargets, has_annotations: bool
) -> tuple[bool, SegmentationFunctions]:
    """Return whether textured holes belong to the object, and the scores with them filled if so."""
    if not images.codebook.has_backbone:
        return False, scores
    if has_annotations:
        annotated_images = (
            (scores[index], images.regions[index].load()) for index in targets.annotated_fractions
        )
        # In a video, the annotated frames already determine the interior of the object.
        if images.is_video or not should_fill_holes(annotated_images):
            return False, scores
    filled_scores = images.map_images(lambda index, regions: fill_textured_holes(scores[index], regions))
    return True, apply_annotated_fractions(filled_scores, targets.annotated_fractions)


def _has_linked_images(images: ImageSet) -> bool:
    """Return whether set-wide models apply: unlinked images are independent, and a video is one scene."""
    return not images.is_video and len(images.network.graph.sources) > 0


def _project_masks(images: ImageSet, scores: Sequence[np.ndarray]) -> np.ndarray:
    """Return the basis coefficients of the thresholded `scores`, of shape (n_images, basis_size)."""
    return np.array(
        [
            space.basis.project(image_scores > 0.5)
            for space, image_scores in zip(images.spaces, scores, strict=True)
        ]
    )


def _compute_foreground_descriptors(images: ImageSet, scores: Sequence[np.ndarray]) -> np.ndarray:
    """Return the mean foreground feature of each image, of shape (n_images, n_channels)."""
    descriptors = [
        compute_foreground_descriptor(regions.load(), image_scores)
        for regions, image_scores in zip(images.regions, scores, strict=True)
    ]
    return np.array(descriptors)


def _build_predictions(
    images: ImageSet,
    scores: SegmentationFunctions,
    unrefined_scores: SegmentationFunctions,
    targets: RegionTargets,
    all_present: bool,
) -> tuple[PresenceClassifier, RegionPredictions]:
    """Fit the presence classifier, and compute each image's presence, confidence and annotation rank."""
    foreground_descriptors = _compute_foreground_descriptors(images, scores)
    image_descriptors = np.array([space.descriptor for space in images.spaces])
    has_masks = bool(targets.mask_indices)
    classifier, presence_scores = fit_presence_classifier(
        images.regions, foreground_descriptors, image_descriptors, targets.positive_indices, has_masks
    )
    if images.motion_scores is not None:
        anchor_frames = visibility.select_anchor_frames(
            foreground_descriptors, scores, images.motion_scores, targets.positive_indices
        )
        presence_scores = visibility.compute_visibility_scores(
            foreground_descriptors, scores, lambda index: images.regions[index].load(), anchor_frames
        )
    presence_scores[list(targets.positive_indices)] = 1
    is_present = detect_presence(presence_scores, all_present, targets.is_inverted)

    # Only backbone features separate classes, and annotations or motion already select one class.
    can_be_mixed = images.codebook.has_backbone and not targets.annotated_fractions and not images.is_video
    is_mixed = can_be_mixed and is_mixed_set(foreground_descriptors[is_present])
    predictions = build_binary_predictions(
        scores, unrefined_scores, images.spaces, presence_scores, all_present, targets.is_inverted, is_mixed
    )
    annotation_order = rank_images_for_annotation(
        images.network.graph, foreground_descriptors, predictions.confidence, targets.positive_indices
    )
    return classifier, replace(predictions, annotation_order=tuple(annotation_order))
