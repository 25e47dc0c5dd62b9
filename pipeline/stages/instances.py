"""The final stages, which assign pixel classes and divide each mask into instances."""

from functools import partial

import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.core.settings import RandomWalkerSettings
from cosegment.pipeline.records import ImageInput, MaskRecord, WorkingImage
from cosegment.pipeline.stage import stage
from cosegment.pipeline.stages.random_walker import PriorInputs, WalkResult, solve_priors
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.instances.extraction import Instances, extract_instances, remove_small_components
from cosegment.tasks.instances.watershed import DEFAULT_MERGE_WEIGHTS, split_mask
from cosegment.tasks.model.confidence import compute_mask_confidence
from cosegment.tasks.model.pixel_predictions import classify_pixels, compute_pixel_confidence
from cosegment.tasks.numerics.arrays import resize_nearest
from cosegment.tasks.numerics.quantization import (
    PROBABILITY_SCALE,
    dequantize_probabilities,
    quantize_probabilities,
)
from cosegment.tasks.random_walker.problem import FOREGROUND
from cosegment.tasks.refinement.upsampling import upsample_mask
from cosegment.tasks.supervision.annotations import (
    CorrectedLabels,
    InstanceAnnotation,
    apply_corrected_labels,
)
from cosegment.tasks.video.tracked_annotation import merge_tracked_instances


@stored_type("Contest")
class ClassAssignment:
    """The class of each pixel, given that it is foreground. With one class, both shapes are (1, 1).

    Attributes
    ----------
    class_map : ndarray of shape (h, w), uint8
        Class IDs.
    confidence : ndarray of shape (h, w), uint8
        Quantized potential of that class, as a fraction of the sum over classes.
    """

    class_map: np.ndarray = stored_as("classes")
    confidence: np.ndarray = stored_as("share")

    @classmethod
    def from_class_id(cls, class_id: int) -> ClassAssignment:
        """Assign one class to every pixel, with full confidence."""
        return cls(np.full((1, 1), class_id, np.uint8), np.full((1, 1), PROBABILITY_SCALE, np.uint8))


@stored_type("Divider")
class InstanceExtractor:
    """The inputs that are needed to divide an image's mask into instances.

    Attributes
    ----------
    working_image : Ref
        The image.
    prior_inputs : PriorInputs or None
        The model's predictions, if the method fits a model.
    class_assignment : int or Ref
        The only class ID, or the class of each pixel.
    instance_annotation : Ref or None
        Annotated classes and instances.
    tracked_instances : Ref or None
        For video, the tracked instances of every frame.
    """

    working_image: Ref[WorkingImage] = stored_as("picture")
    prior_inputs: PriorInputs | None = stored_as("clues")
    class_assignment: int | Ref[ClassAssignment] = stored_as("classes")
    instance_annotation: Ref[InstanceAnnotation] | None = stored_as("parts")
    tracked_instances: Ref[tuple[Instances, ...]] | None = stored_as("followed", default=None)

    def extract_instances(
        self,
        mask: np.ndarray,
        labels: CorrectedLabels | None,
        confidence: np.ndarray | float,
        class_map: np.ndarray | None = None,
    ) -> Instances:
        """Divide a foreground mask into instances.

        Parameters
        ----------
        mask : ndarray of shape (H, W), bool
            Foreground at full resolution.
        labels : CorrectedLabels or None
            Classes and instances of a correction.
        confidence : float or ndarray of shape (h, w)
            Foreground confidence at working resolution.
        class_map : ndarray of any 2-D shape, optional
            Class IDs that replace those of `class_assignment`.
        """
        shape = self.working_image.load().pixels.shape[:2]
        annotation = self.instance_annotation.load() if self.instance_annotation else None
        annotation = apply_corrected_labels(annotation, labels)
        if isinstance(self.class_assignment, Ref):
            assignment = self.class_assignment.load()
        else:
            assignment = ClassAssignment.from_class_id(self.class_assignment)
        if not annotation and assignment.confidence.size > 1:
            confidence = dequantize_probabilities(confidence * resize_nearest(assignment.confidence, shape))

        prior_inputs = self.prior_inputs
        if prior_inputs and self.tracked_instances:
            tracked = self.tracked_instances.load()[prior_inputs.image_index]
            if len(tracked.instance_map):
                region_labels = prior_inputs.regions.load().labels
                annotation = merge_tracked_instances(annotation, tracked, region_labels, mask.shape)
        rare_class_ids = prior_inputs.predictions.rare_class_ids if prior_inputs else ()
        merge_weights = (
            prior_inputs.fit_result.load().merge_weights if prior_inputs else DEFAULT_MERGE_WEIGHTS
        )
        return extract_instances(
            mask,
            resize_nearest(assignment.class_map if class_map is None else class_map, shape),
            np.broadcast_to(confidence, shape),
            annotation,
            partial(split_mask, merge_weights=merge_weights),
            rare_class_ids,
        )


@stage("class_assignment", version=5, supports_gpu=True)
def assign_pixel_classes(
    image: Ref[WorkingImage], prior_inputs: PriorInputs, settings: RandomWalkerSettings
) -> ClassAssignment:
    """Solve a random walk for each candidate class, and assign each pixel the highest potential's class."""
    predictions = prior_inputs.predictions
    feature_map = None
    if predictions.class_scorer and prior_inputs.feature_map:
        feature_map = prior_inputs.feature_map.load()
    solve = None if settings.pixel_stage == "none" else partial(solve_priors, settings=settings)
    region_labels = prior_inputs.regions.load().labels
    class_map, confidence = classify_pixels(
        image.load().pixels, predictions, prior_inputs.image_index, region_labels, feature_map, solve
    )
    return ClassAssignment(class_map, quantize_probabilities(confidence))


@stage("mask", version=10)
def finalize_mask(image: ImageInput, walk: Ref[WalkResult], extractor: InstanceExtractor) -> MaskRecord:
    """Upsample the potentials to a full-resolution mask, and divide it into instances."""
    working_image = image.working_image.load()
    seeds = image.annotation.seeds.load() if image.annotation.seeds else None
    potentials = walk.load().dequantize_potentials()
    prior_inputs = extractor.prior_inputs
    is_present = not prior_inputs or bool(prior_inputs.predictions.is_present[prior_inputs.image_index])
    image_confidence = prior_inputs.predictions.confidence[prior_inputs.image_index] if prior_inputs else 1
    mask_confidence = compute_mask_confidence(image_confidence, is_present, potentials)
    pixel_confidence: np.ndarray | float = compute_pixel_confidence(image_confidence, potentials)

    if seeds is not None and image.annotation.determines_mask:
        mask = seeds == FOREGROUND
        mask_confidence = 1
        pixel_confidence = 1
    elif not is_present:
        mask = np.zeros(working_image.original_size, bool)
    else:
        is_full_size = working_image.pixels.shape[:2] == working_image.original_size
        original_pixels = working_image.pixels if is_full_size else image.original.load_pixels()
        mask = upsample_mask(potentials, original_pixels, seeds)
    mask = working_image.apply_alpha_mask(mask)

    labels = image.annotation.load_corrected_labels()
    instances = extractor.extract_instances(mask, labels, pixel_confidence)
    if seeds is None:
        mask = remove_small_components(mask, instances)
    elif image.annotation.type == "boxes":
        mask_confidence = instances.confidence[instances.class_ids > 0].min(initial=1)
    return MaskRecord(mask, float(mask_confidence), bool(mask.any()), instances)
