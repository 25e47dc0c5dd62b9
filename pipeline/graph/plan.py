"""References to the results of a group's task graph."""

from collections.abc import Sequence
from dataclasses import dataclass

from cosegment.pipeline.job import ClassValidation, Job
from cosegment.pipeline.records import GroupSummary, MaskRecord
from cosegment.pipeline.stages.instances import InstanceExtractor
from cosegment.pipeline.stages.model import FitResult, MapNetworkRefs
from cosegment.pipeline.stages.pixel_training import PixelFit
from cosegment.pipeline.stages.random_walker import PriorInputs
from cosegment.storage.models.model_zarr import SerializedModel
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.features.codebook import FunctionalSpace
from cosegment.tasks.features.feature_map import FeatureMap


@dataclass(frozen=True)
class GroupPlan:
    """References to a group's results. Except for `model_shards`, sequences have one item per image.

    Attributes
    ----------
    masks, summary
        The final results.
    instance_extractors : sequence of InstanceExtractor
        Divide corrected masks into instances.
    prior_inputs, feature_maps : sequence
        Empty for a method without functional maps.
    unsupervised_prior_inputs : sequence of PriorInputs
        Like `prior_inputs`, with a fit that is independent of the run's annotations.
    map_network, model_shards
        If the run fits a model, its training data and its serialized arrays.
    spaces : sequence of Ref
        If the run applies a model, the functional space of each image.
    final_fit, pixel_fit : Ref or None
        The fit with the complete model, if the run fits one, and the fit of any pixel classifier.
    """

    masks: tuple[Ref[MaskRecord], ...]
    summary: Ref[GroupSummary]
    instance_extractors: Sequence[InstanceExtractor] = ()
    prior_inputs: Sequence[PriorInputs] = ()
    feature_maps: Sequence[Ref[FeatureMap]] = ()
    unsupervised_prior_inputs: Sequence[PriorInputs] = ()
    map_network: MapNetworkRefs | None = None
    model_shards: Sequence[Ref[SerializedModel]] = ()
    spaces: Sequence[Ref[FunctionalSpace]] = ()
    final_fit: Ref[FitResult] | None = None
    pixel_fit: Ref[PixelFit] | None = None

    @property
    def fit_result(self) -> Ref[FitResult]:
        """In a training run, `final_fit`. Otherwise the fit that the first image's prior uses."""
        return self.final_fit or self.prior_inputs[0].fit_result

    def load_validation(self, group_name: str, job: Job) -> list[ClassValidation]:
        """Return the cross-validation of each class, or nothing if the group has fewer than two masks."""
        if not self.pixel_fit or not (fit := self.pixel_fit.load()).class_iou:
            return []
        rows = zip(job.get_class_names(group_name), fit.class_iou, fit.class_image_counts, strict=True)
        return [
            {
                "group": group_name,
                "class": class_id,
                "iou": None if iou is None else round(100 * iou, 1),
                "masks": mask_count,
                "pixel_classifier": fit.model is not None,
            }
            for class_id, iou, mask_count in rows
        ]
