"""Application of an output directory's corrections to a result that was computed without them."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cosegment.inputs.annotations import SeedAnnotation
from cosegment.inputs.corrections import is_correction_applied, read_corrected_seeds
from cosegment.output.instance_files import get_full_size_instances
from cosegment.pipeline.job import ImageResult, Job, JobResult
from cosegment.pipeline.records import MaskRecord, load_display_image, serialize_instances
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.pipeline.runtime.executor import execute_job
from cosegment.storage.annotations.alignment import FOREGROUND
from cosegment.storage.store.store import Store
from cosegment.tasks.instances.extraction import extract_instances
from cosegment.tasks.instances.watershed import split_mask
from cosegment.tasks.supervision.annotations import InstanceAnnotation, apply_corrected_labels

if TYPE_CHECKING:
    from cosegment.pipeline.interactive.finished_run import FinishedRun


def apply_corrections_to_result(job: Job, job_result: JobResult, output_path: Path) -> JobResult:
    """Apply each correction in an output directory to its own image, without propagating it.

    Parameters
    ----------
    job : Job
        The finished job.
    job_result : JobResult
        Its result.
    output_path : Path
        The output directory.

    Returns
    -------
    JobResult
        A copy of `job_result`. The corrected masks are saved in the store.
    """
    get_finished_run = cache(partial(open_finished_run, job, job_result))
    images = list(job_result.images)
    for index, entry in enumerate(job.entries):
        image_key = images[index].display_key
        correction = read_corrected_seeds(job, entry, output_path, image_key) if image_key else None
        if correction is None or is_correction_applied(entry, correction):
            continue
        seeds = correction.encoded_seeds.to_array()
        if correction.annotation_type == "scribbles":
            mask = get_finished_run().compute_mask(index, seeds, correction.annotation_type)
        else:
            mask = seeds == FOREGROUND
        class_names = job.get_class_names(entry.group)
        images[index] = _save_corrected_mask(
            images[index], Store(job.store_url), mask, correction, class_names
        )
    return replace(job_result, images=tuple(images))


def open_finished_run(job: Job, job_result: JobResult) -> FinishedRun:
    """Open a finished run for interactive refinement.

    A run of another release keeps its masks. Its job is executed again, since refinement needs the
    segmentation functions of this release.
    """
    from cosegment.pipeline.interactive.finished_run import FinishedRun

    finished_run = FinishedRun(job, job_result)
    if finished_run.is_outdated():
        with Cluster() as cluster:
            execute_job(replace(job, device="auto"), cluster)
    return finished_run


def _save_corrected_mask(
    image: ImageResult,
    store: Store,
    mask: np.ndarray,
    correction: SeedAnnotation,
    class_names: dict[int, str],
) -> ImageResult:
    """Save a corrected boolean `mask` (H, W) with its instances, and return the updated image result."""
    previous_record = store.load(str(image.mask))
    confidence = image.confidence if correction.annotation_type == "scribbles" else 1.0
    has_foreground = bool(mask.any())
    previous_instances = get_full_size_instances(replace(previous_record, pixels=mask), class_names)
    annotation = InstanceAnnotation(previous_instances.to_class_map(), previous_instances.instance_map)
    corrected_annotation = apply_corrected_labels(annotation, correction.corrected_labels)
    working_shape = load_display_image(store, image.display_key).pixels.shape[:2]
    default_class_map = np.full(working_shape, min(class_names), np.uint8)
    confidence_map = np.full(working_shape, confidence)
    instances = extract_instances(mask, default_class_map, confidence_map, corrected_annotation, split_mask)
    record = MaskRecord(mask, confidence, has_foreground, instances)
    return replace(
        image,
        mask=store.save_by_content(record).key,
        label=correction.annotation_type,
        area=int(np.count_nonzero(mask)) / mask.size,
        confidence=confidence,
        found=has_foreground,
        suggestion=None,
        instances=serialize_instances(instances),
    )
