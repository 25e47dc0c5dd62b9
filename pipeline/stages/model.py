"""Stages that fit a segmentation model to a group, and that run inference on one image."""

import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.core.settings import JointSettings, Settings
from cosegment.pipeline.stage import stage, store_child_record
from cosegment.pipeline.stages.functional_maps import ImageGraphRecord, MapBatchRefs
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.features.codebook import Codebook, FunctionalSpace
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.model import fit, predict
from cosegment.tasks.model.clustering import ClassAnchor
from cosegment.tasks.model.predict import SegmentationModel
from cosegment.tasks.postprocessing.predictions import RegionPredictions
from cosegment.tasks.supervision.annotations import AnnotatedImage


@stored_type("Mapped")
class MapNetworkRefs:
    """References to the regions and functional maps of a group.

    Attributes
    ----------
    codebook, regions, graph_record, map_batches
        Results of the feature and map stages.
    motion_scores : tuple of Ref or None
        Motion score of each frame's regions. None for still images, and empty without optical flow.
    """

    codebook: Ref[Codebook] = stored_as("vocabulary")
    regions: tuple[Ref[RegionGraph], ...] = stored_as("regions")
    graph_record: Ref[ImageGraphRecord] = stored_as("links")
    map_batches: MapBatchRefs = stored_as("batches")
    motion_scores: tuple[Ref[np.ndarray], ...] | None = stored_as("moving")

    def load_image_set(self) -> fit.ImageSet:
        """Load the inputs of model fitting. Region graphs stay references, to bound memory."""
        record = self.graph_record.load()
        motion_scores = None if self.motion_scores is None else [ref.load() for ref in self.motion_scores]
        spaces = [space.load() for space in record.spaces]
        network = record.load_network(self.map_batches)
        return fit.ImageSet(self.codebook.load(), self.regions, spaces, network, motion_scores)


@stored_type("Found")
class FitResult:
    """Predictions on regions, and the model that made them.

    `merge_weights` duplicates the model's attribute, so that per-image tasks need not load the model.
    """

    predictions: RegionPredictions = stored_as("findings")
    model: Ref[SegmentationModel] = stored_as("model")
    merge_weights: np.ndarray = stored_as("splitting")


@stage("fit", version=12, is_barrier=True)
def fit_foreground(
    map_network: MapNetworkRefs,
    settings: JointSettings,
    all_present: bool,
    annotations: tuple[AnnotatedImage, ...] = (),
    unsupervised_fit: Ref[FitResult] | None = None,
) -> FitResult:
    """Fit a single-class model. With `annotations`, the fit starts from `unsupervised_fit`."""
    unsupervised_predictions = unsupervised_fit.load().predictions if unsupervised_fit else None
    model, predictions = fit.fit_model(
        map_network.load_image_set(), settings, all_present, annotations, unsupervised_predictions
    )
    return FitResult(predictions, store_child_record(model), model.merge_weights)


@stage("fit_classes", version=7, is_barrier=True)
def fit_multiclass(
    map_network: MapNetworkRefs,
    class_ids: tuple[int, ...],
    discover_classes: bool,
    anchors: tuple[ClassAnchor, ...],
    all_present: bool,
    annotations: tuple[AnnotatedImage, ...],
    unsupervised_fit: Ref[FitResult],
) -> FitResult:
    """Fit a model of several annotated or discovered classes, starting from `unsupervised_fit`."""
    initial_fit = unsupervised_fit.load()
    model, predictions = fit.fit_model_with_classes(
        map_network.load_image_set(),
        class_ids,
        discover_classes,
        all_present,
        annotations,
        initial_fit.model.load(),
        initial_fit.predictions,
        anchors,
    )
    return FitResult(predictions, store_child_record(model), model.merge_weights)


@stage("codebook", version=1)
def extract_model_codebook(model: Ref[SegmentationModel]) -> Codebook:
    """Copy a model's codebook to a separate record, for the probe stage."""
    return model.load().codebook


@stage("predict", version=11)
def predict_image(
    model: Ref[SegmentationModel], regions: Ref[RegionGraph], space: Ref[FunctionalSpace], settings: Settings
) -> FitResult:
    """Predict the region scores of one new image."""
    loaded_model = model.load()
    predictions = predict.predict_regions(loaded_model, regions.load(), space.load(), settings)
    return FitResult(predictions, model, loaded_model.merge_weights)
