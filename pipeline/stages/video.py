"""Video stages: optical flow, the frame graph, exemplars, tracking and temporal coupling."""

import numpy as np

from cosegment.pipeline.records import ImageInput, WorkingImage
from cosegment.pipeline.stage import stage
from cosegment.pipeline.stages.functional_maps import ImageGraphRecord
from cosegment.pipeline.stages.instances import InstanceExtractor
from cosegment.pipeline.stages.random_walker import PriorInputs, WalkResult
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.features.codebook import FunctionalSpace
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.instances.extraction import Instances
from cosegment.tasks.random_walker.coupling import HistogramTarget, compute_chain_targets
from cosegment.tasks.random_walker.problem import BACKGROUND, FOREGROUND
from cosegment.tasks.supervision.seeds import resize_seeds
from cosegment.tasks.video import tracking
from cosegment.tasks.video.exemplar import Exemplar, fit_exemplar
from cosegment.tasks.video.instance_tracking import track_instances
from cosegment.tasks.video.optical_flow import ResidualFlow, compute_residual_flow


@stage("optical_flow", version=2)
def compute_frame_flow(
    previous_frame: Ref[WorkingImage] | None,
    frame: Ref[WorkingImage],
    next_frame: Ref[WorkingImage] | None,
    max_size: int,
) -> ResidualFlow:
    """Compute a frame's residual optical flow, at a longer edge of at most `max_size` pixels."""
    offsets_and_frames = ((-1, previous_frame), (1, next_frame))
    neighbors = [(offset, neighbor.load().pixels) for offset, neighbor in offsets_and_frames if neighbor]
    return compute_residual_flow(frame.load().pixels, neighbors, max_size)


@stage("image_graph", version=1)
def link_frames(
    spaces: tuple[Ref[FunctionalSpace], ...], neighbor_count: int, is_rescaled: bool
) -> ImageGraphRecord:
    """Build the image graph of a video."""
    descriptors = np.array([space.load().descriptor for space in spaces])
    graph = tracking.build_frame_graph(descriptors, neighbor_count)
    return ImageGraphRecord(graph.normalize_weights() if is_rescaled else graph, spaces, is_rescaled)


@stage("motion", version=1)
def score_region_motion(flow: Ref[ResidualFlow], regions: Ref[RegionGraph]) -> np.ndarray:
    """Compute the motion score of each region of a frame."""
    region_graph = regions.load()
    return flow.load().compute_motion_scores(region_graph.labels, region_graph.area)


@stage("exemplars", version=1)
def build_frame_exemplar(frame: ImageInput, prior_inputs: PriorInputs) -> Exemplar | None:
    """Fit an exemplar to an annotated frame and its region of interest. An empty mask gives None."""
    assert frame.annotation.seeds and prior_inputs.feature_map
    seeds = resize_seeds(frame.annotation.seeds.load(), frame.working_image.load().pixels.shape)
    if prior_inputs.predictions.is_inverted:
        seeds = np.array([0, BACKGROUND, FOREGROUND], np.uint8)[seeds]
    if FOREGROUND not in seeds:
        return None
    views = [(prior_inputs.feature_map.load(), seeds)]
    roi_features = prior_inputs.roi_features.load() if prior_inputs.roi_features else None
    if roi_features:
        views.append((roi_features.feature_map, roi_features.box.crop(seeds)))
    return fit_exemplar(views)


@stage("tracking", version=1)
def track_annotated_instances(
    annotated_frames: tuple[tuple[ImageInput, InstanceExtractor], ...], regions: tuple[Ref[RegionGraph], ...]
) -> tuple[Instances, ...]:
    """Track instances from the frames that have instance IDs, or else from the first nonempty mask."""
    keyframes_with_ids: dict[int, Instances] = {}
    keyframes_without_ids: dict[int, Instances] = {}
    for frame, extractor in annotated_frames:
        assert frame.annotation.seeds and extractor.prior_inputs
        foreground_scores = extractor.prior_inputs.predictions.foreground_scores
        annotation = extractor.instance_annotation
        has_instance_ids = annotation and annotation.load().instance_map is not None
        if keyframes_without_ids and not has_instance_ids:
            continue
        mask = frame.annotation.seeds.load() == FOREGROUND
        if mask.any():
            labels = frame.annotation.load_corrected_labels()
            keyframes = keyframes_with_ids if has_instance_ids else keyframes_without_ids
            keyframes[extractor.prior_inputs.image_index] = extractor.extract_instances(mask, labels, 1)
    return track_instances(regions, foreground_scores, keyframes_with_ids or keyframes_without_ids)


@stage("histogram", version=1)
def compute_frame_histogram_target(
    previous_walk: Ref[WalkResult] | None,
    walk: Ref[WalkResult],
    next_walk: Ref[WalkResult] | None,
    weight: float,
) -> HistogramTarget:
    """Compute a frame's histogram target, which depends only on the adjacent frames."""
    previous_histogram = previous_walk.load().solution.histogram if previous_walk else None
    next_histogram = next_walk.load().solution.histogram if next_walk else None
    histograms = [walk.load().solution.histogram]
    return compute_chain_targets(histograms, weight, previous_histogram, next_histogram)[0]
