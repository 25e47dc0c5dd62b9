"""The tasks that video adds to the graph, which relate each frame to other frames."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cosegment.pipeline.job import Job
from cosegment.pipeline.records import ImageInput, WorkingImage
from cosegment.pipeline.stage import Graph
from cosegment.pipeline.stages import video
from cosegment.pipeline.stages.instances import InstanceExtractor
from cosegment.pipeline.stages.random_walker import PriorInputs, WalkResult
from cosegment.storage.store.serialization import Ref
from cosegment.tasks.features.regions import RegionGraph
from cosegment.tasks.random_walker.coupling import HistogramTarget
from cosegment.tasks.video.optical_flow import ResidualFlow

# A frame uses the nearest exemplar that contains the object. It needs several, because some may be empty.
MAX_EXEMPLARS_PER_FRAME = 4

type FlowRefs = Sequence[Ref[ResidualFlow] | None]
type MotionScoreRefs = tuple[Ref[np.ndarray], ...]


def add_flow_tasks(graph: Graph, frames: Sequence[Ref[WorkingImage]], job: Job) -> FlowRefs:
    """Add each frame's optical flow. The list holds only None if the job does not use flow."""
    if not (job.is_video and job.settings.video.flow and len(frames) > 1):
        return [None] * len(frames)
    return [
        graph.add_task(video.compute_frame_flow, *window, job.settings.video.flow_side)
        for window in _iterate_windows(frames)
    ]


def add_motion_score_tasks(
    graph: Graph, flows: FlowRefs, region_graphs: Sequence[Ref[RegionGraph]]
) -> MotionScoreRefs:
    """Add the region motion scores of each frame that has optical flow."""
    return tuple(
        graph.add_task(video.score_region_motion, flow, regions)
        for flow, regions in zip(flows, region_graphs, strict=True)
        if flow
    )


def add_exemplar_tasks(
    graph: Graph, frames: Sequence[ImageInput], prior_inputs: list[PriorInputs]
) -> list[PriorInputs]:
    """Add an exemplar for each frame with a mask, and return `prior_inputs` with the nearest exemplars."""
    exemplars = {
        index: graph.add_task(video.build_frame_exemplar, frame, prior_inputs[index])
        for index, frame in enumerate(frames)
        if frame.annotation.type in ("mask", "boxes")
    }

    def attach_exemplars(inputs: PriorInputs) -> PriorInputs:
        indices = sorted(exemplars, key=lambda index: abs(index - inputs.image_index))
        nearest = tuple(exemplars[index] for index in indices[:MAX_EXEMPLARS_PER_FRAME])
        # Objects in video are often a few regions wide, so region boundaries would degrade the exemplar's.
        return replace(inputs, exemplars=nearest, region_score_weight=0.0)

    return [attach_exemplars(inputs) for inputs in prior_inputs]


def add_tracking_task(
    graph: Graph, frames: Sequence[ImageInput], extractors: list[InstanceExtractor]
) -> list[InstanceExtractor]:
    """Add the task that tracks annotated instances, and return `extractors` with its result."""
    annotated_frames = tuple(
        (frame, extractor)
        for frame, extractor in zip(frames, extractors, strict=True)
        if frame.annotation.determines_mask
    )
    regions = tuple(extractor.prior_inputs.regions for extractor in extractors if extractor.prior_inputs)
    if not (annotated_frames and regions):
        return extractors
    tracked_instances = graph.add_task(video.track_annotated_instances, annotated_frames, regions)
    return [replace(extractor, tracked_instances=tracked_instances) for extractor in extractors]


def add_chain_target_tasks(
    graph: Graph, walks: Sequence[Ref[WalkResult]], weight: float
) -> list[Ref[HistogramTarget]]:
    """Add the histogram target that couples each frame to its adjacent frames."""
    return [
        graph.add_task(video.compute_frame_histogram_target, *window, weight)
        for window in _iterate_windows(walks)
    ]


def _iterate_windows[T](items: Sequence[T]) -> Iterator[tuple[T | None, T, T | None]]:
    """Yield (previous, current, next) for each item, with None beyond either end."""
    return zip([None, *items[:-1]], items, [*items[1:], None], strict=True)
