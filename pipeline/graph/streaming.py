"""Streamed inference for large groups.

A model is fitted to a subset of reference images. Each other image gets a single task, which runs the
inference graph in memory and stores only the mask.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from toolz import groupby

from cosegment.core.errors import CosegmentError
from cosegment.core.schema import stored_as, stored_type
from cosegment.core.settings import CouplingSettings
from cosegment.pipeline.graph.builder import build_group_graph, resolve_backbone_weights, resolve_job_weights
from cosegment.pipeline.graph.grouping import ImageGroup
from cosegment.pipeline.graph.plan import GroupPlan
from cosegment.pipeline.job import Job
from cosegment.pipeline.records import ImageInput, MaskRecord, OriginalImage, WorkingImage
from cosegment.pipeline.stage import Graph, stage
from cosegment.pipeline.stages.decode import FILE_NAME_PLACEHOLDER, decode_working_image
from cosegment.pipeline.stages.prescan import ImageScan, scan_image
from cosegment.storage.models.weights import PretrainedWeights
from cosegment.storage.store.in_memory import InMemoryStore
from cosegment.storage.store.serialization import Ref, Unhashed
from cosegment.storage.store.store import Store
from cosegment.tasks.functional_maps.kernel_herding import select_reference_images

MAX_CANDIDATES_PER_REFERENCE = 20  # Bounds the cost of reference selection, which is quadratic.


def add_scan_tasks(graph: Graph, job: Job, groups: Collection[str]) -> dict[int, Ref[ImageScan | None]]:
    """Add a scan task for each readable entry of `groups`, and return the results by entry index."""
    # Inference selects no references, so it needs no descriptors.
    weights = None if job.model_keys else resolve_backbone_weights(job)
    encoder_settings = None if job.model_keys else job.settings.encoder
    scans = {}
    for index, entry in enumerate(job.entries):
        if entry.group in groups and not entry.skip_reason:
            original = OriginalImage.from_entry(entry, graph.store)
            scans[index] = graph.add_task(
                scan_image, original, job.settings.working_side, weights, encoder_settings
            )
    return scans


def select_streamed_entries(job: Job, scans: Mapping[int, ImageScan]) -> dict[int, ImageScan]:
    """Return the scans of the entries to stream, by entry index.

    Selected references, annotated images and duplicates of either are not streamed.
    """
    streamed_scans: dict[int, ImageScan] = {}
    for indices in groupby(lambda index: job.entries[index].group, scans).values():
        reference_keys = {scans[index].image_key for index in indices if job.entries[index].annotation.type}
        if not job.model_keys:
            descriptors = {scans[index].image_key: scans[index].global_descriptor for index in indices}
            reference_keys |= _select_reference_keys(descriptors, job.settings.references)
        streamed_scans |= {
            index: scans[index] for index in indices if scans[index].image_key not in reference_keys
        }
    return streamed_scans


def _select_reference_keys(descriptors: Mapping[str, np.ndarray], count: int) -> set[str]:
    """Select `count` representative images from their descriptors by image key."""
    # Keys are hashes of the pixels, so the smallest keys are an unbiased sample.
    candidate_keys = sorted(descriptors)[: MAX_CANDIDATES_PER_REFERENCE * count]
    candidates = np.array([descriptors[key] for key in candidate_keys])
    return {candidate_keys[index] for index in select_reference_images(candidates, count)}


@stored_type("Recipe")
class StreamingPlan:
    """The inference configuration for a group's streamed images.

    Attributes
    ----------
    job : Unhashed
        A job without entries that applies the group's model.
    weights : tuple of PretrainedWeights
        Weights that every worker must have.
    fingerprint : str
        Mask key of a placeholder image, which hashes the model, the settings and all stage versions.
    """

    job: Unhashed[Job] = stored_as("job")
    weights: tuple[PretrainedWeights, ...] = stored_as("weights")
    fingerprint: str = stored_as("key")

    @classmethod
    def from_job(cls, job: Job, group: str, reference_plan: GroupPlan | None, store: Store) -> StreamingPlan:
        """Create the plan of `group` from its computed `reference_plan`, or else from the job's model."""
        model_key = reference_plan.fit_result.load().model.key if reference_plan else job.model_keys[group]
        class_ids = {name: class_id for class_id, name in job.get_class_names(group).items()}
        inference_job = Job(
            entries=(),
            preset=job.preset,
            settings=replace(job.settings, coupling=CouplingSettings("none")),
            store_url="",
            weights_directory=job.weights_directory,
            model_keys={"": model_key},
            class_ids={"": class_ids},
        )
        graph = Graph(store)
        placeholder = OriginalImage(store.get_ref(""), Unhashed(None))
        decode_key = graph.add_task(decode_working_image, placeholder, job.settings.working_side).key
        plan = _build_image_graph(graph, store.get_ref(decode_key), placeholder, inference_job)
        return cls(Unhashed(inference_job), resolve_job_weights(job), plan.masks[0].key)

    def run_inference(self, original: OriginalImage) -> GroupPlan:
        """Compute one image's records in memory. They live as long as the returned plan."""
        store = original.content.store
        assert isinstance(store, Store)
        graph = Graph(InMemoryStore(store.url, store.session_id))
        job = self.job.value
        decode_ref = graph.add_task(decode_working_image, original, job.settings.working_side)
        graph.compute()
        decoded = decode_ref.load()
        if not decoded.working_image:
            # The scan succeeded on a machine with different decoders.
            name = original.source_path.value or "An image"
            raise CosegmentError(decoded.error_message.replace(FILE_NAME_PLACEHOLDER, name))
        plan = _build_image_graph(graph, decoded.working_image, original, job)
        graph.compute()
        return plan


def _build_image_graph(
    graph: Graph, image: Ref[WorkingImage], original: OriginalImage, job: Job
) -> GroupPlan:
    """Add the tasks of a group that consists of one unannotated image."""
    group = ImageGroup("", (ImageInput(image, original),), ([0],))
    return build_group_graph(graph, group, job)


@stage("stream", version=2, supports_gpu=True)
def segment_streamed_image(original: OriginalImage, plan: StreamingPlan) -> MaskRecord:
    """Segment one image, and store none of its intermediate records."""
    for weights in plan.weights:
        weights.get_verified_path()  # Raises if this worker has different weights.
    return plan.run_inference(original).masks[0].load()
