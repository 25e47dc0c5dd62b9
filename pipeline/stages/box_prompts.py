"""Stages that convert bounding boxes to instance masks and seeds."""

from functools import partial

import numpy as np

from cosegment.core.settings import EncoderSettings, RandomWalkerSettings
from cosegment.pipeline.records import OriginalImage
from cosegment.pipeline.stage import stage
from cosegment.pipeline.stages.features import extract_features
from cosegment.pipeline.stages.random_walker import solve_priors
from cosegment.pipeline.stages.sam2 import Sam2Input
from cosegment.storage.models.weights import PretrainedWeights
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.model.box_segmentation import convert_boxes_to_instances, convert_class_map_to_seeds
from cosegment.tasks.supervision.annotations import InstanceAnnotation


@stage("box_masks", version=5, supports_gpu=True)
def segment_boxes(
    original: OriginalImage,
    annotation: Ref[InstanceAnnotation],
    backbone_weights: PretrainedWeights | None,
    encoder_settings: EncoderSettings,
    walker_settings: RandomWalkerSettings,
    sam2_input: Sam2Input | None,
) -> InstanceAnnotation:
    """Segment one instance in each box of `annotation`."""
    encode = None
    if backbone_weights:
        encode = partial(extract_features, weights=backbone_weights, settings=encoder_settings)
    propose = sam2_input.predict_masks if sam2_input else None
    solve = partial(solve_priors, settings=walker_settings)
    return convert_boxes_to_instances(
        original.load_pixels(), annotation.load(), encoder_settings.patches, encode, propose, solve
    )


@stage("box_masks", version=1)
def convert_box_masks_to_seeds(
    box_masks: Ref[InstanceAnnotation], scribbles: Ref[np.ndarray] | None
) -> np.ndarray:
    """Convert the result of `segment_boxes` to seeds (H, W), overridden by any scribbles."""
    return convert_class_map_to_seeds(box_masks.load().class_map, scribbles.load() if scribbles else None)
