"""Creation of a job from images and annotations."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.core.parallel import map_in_threads
from cosegment.core.settings import Settings
from cosegment.pipeline.annotation import ImageAnnotation
from cosegment.pipeline.job import DeviceOption, Job, JobEntry
from cosegment.pipeline.records import OriginalImage, compute_content_key, compute_etag_key
from cosegment.storage.filesystem.files import File
from cosegment.storage.filesystem.retry import map_requests
from cosegment.storage.filesystem.urls import is_local_url
from cosegment.storage.images.limits import MAX_IMAGE_FILE_BYTES
from cosegment.storage.store.serialization import Ref
from cosegment.storage.store.store import Store
from cosegment.tasks.supervision.annotations import AnnotationType, CorrectedLabels, InstanceAnnotation

# This many threads hide an object store's latency, while their full-size seeds stay small in memory.
MAX_CONCURRENT_INPUTS = 8


@dataclass(frozen=True)
class JobInput:
    """One image with its optional annotation.

    Attributes
    ----------
    name, group : str
        As in `JobEntry`.
    source : File, ndarray or CosegmentError
        The image file, its uint8 RGB or RGBA pixels, or the error that prevented reading it.
    seeds : ndarray of shape (H, W), uint8, or None
        As in `ImageInput`.
    annotation_type : str or None
        Type of annotation that `seeds` derive from.
    source_path : str
        The file that an array was decoded from.
    instance_annotation : InstanceAnnotation or None
        Classes, instances and bounding boxes.
    """

    name: str
    source: File | np.ndarray | CosegmentError
    group: str = ""
    seeds: np.ndarray | None = None
    annotation_type: AnnotationType | None = None
    source_path: str = ""
    instance_annotation: InstanceAnnotation | None = None


def create_job(
    inputs: Iterable[JobInput],
    *,
    store_url: str,
    preset: str,
    settings: Settings,
    device: DeviceOption = "auto",
    is_video: bool = False,
    weights_directory: str | None = None,
) -> Job:
    """Compute each image's content key, and store the data that exists only in memory.

    Parameters
    ----------
    inputs : iterable of JobInput
        Consumed lazily, `MAX_CONCURRENT_INPUTS` at a time.
    store_url : str
        Path or URL of the store, which is created if necessary.
    preset, settings, device, is_video, weights_directory
        As in `Job`.

    Returns
    -------
    Job
        A job with one entry for each input, in order.
    """
    store = Store.open(store_url, create=True)
    create_entry = partial(_create_entry, store=store)
    # Waiting leaves no thread writing to the store after `inputs` has raised.
    entries = tuple(map_in_threads(create_entry, inputs, MAX_CONCURRENT_INPUTS, wait_on_exit=True))
    return Job(entries, preset, settings, store.url, device, is_video, weights_directory)


def replace_annotation(
    job: Job,
    name: str,
    seeds: np.ndarray | None,
    annotation_type: AnnotationType | None,
    labels: CorrectedLabels | None = None,
) -> Job:
    """Store a correction, and return a copy of `job` that uses it.

    Parameters
    ----------
    job : Job
        The job to copy.
    name : str
        Name of the corrected entry.
    seeds : ndarray of shape (H, W) or None
        New seeds. None removes them.
    annotation_type : str or None
        Type of annotation that `seeds` derive from.
    labels : CorrectedLabels, optional
        Corrected classes and instances.
    """
    store = Store(job.store_url)
    seeds_ref = _save_seeds(seeds, store)
    labels_ref = store.save_by_content(labels, "marks") if labels else None

    def correct_entry(entry: JobEntry) -> JobEntry:
        annotation = replace(
            entry.input_annotation, type=annotation_type, seeds=seeds_ref, corrected_labels=labels_ref
        )
        return replace(entry, annotation=annotation)

    entries = tuple(correct_entry(entry) if entry.name == name else entry for entry in job.entries)
    return replace(job, entries=entries)


def attach_input_annotation(
    entry: JobEntry,
    seeds: np.ndarray | None,
    annotation_type: AnnotationType | None,
    instance_annotation: InstanceAnnotation | None,
    store: Store,
) -> JobEntry:
    """Save an input annotation (see `JobInput`) in `store`, and return `entry` with it."""
    annotation = ImageAnnotation(annotation_type, _save_seeds(seeds, store))
    if instance_annotation:
        instances = store.save_by_content(instance_annotation)
        annotation = replace(annotation, instances=instances, has_boxes=len(instance_annotation.boxes) > 0)
    return replace(entry, annotation=annotation, input_annotation=annotation)


def upload_local_images(job: Job, verify: bool) -> Job:
    """Copy local image files into the store for remote workers, and return the updated job.

    If `verify` is true, existing records are checked, and corrupt ones are uploaded again.
    """
    store = Store(job.store_url)  # No session cache, because only the workers read these records.
    is_uploaded = store.verify_record if verify else store.has_record

    def upload_image(entry: JobEntry) -> JobEntry:
        if entry.is_stored or entry.skip_reason or not is_local_url(entry.source_path):
            return entry
        if not is_uploaded(entry.content_key):
            store.save(entry.content_key, OriginalImage.from_entry(entry, store).read_content())
        return replace(entry, is_stored=True)

    return replace(job, entries=tuple(map_requests(store.url, upload_image, job.entries)))


def _create_entry(job_input: JobInput, store: Store) -> JobEntry:
    """Create the entry of one input. An unreadable file gives an entry with a skip reason."""
    entry = JobEntry(job_input.name, job_input.group, job_input.source_path, content_key="")
    entry = attach_input_annotation(
        entry, job_input.seeds, job_input.annotation_type, job_input.instance_annotation, store
    )
    source = job_input.source
    if isinstance(source, CosegmentError):
        return replace(entry, skip_reason=str(source))
    if isinstance(source, np.ndarray):
        return replace(entry, content_key=store.save_by_content(source, "original").key, is_stored=True)

    entry = replace(entry, source_path=source.display_path)
    try:
        if etag_key := compute_etag_key(source):
            return replace(entry, content_key=etag_key)
        data = source.read_bytes(MAX_IMAGE_FILE_BYTES)
    except CosegmentError as error:
        return replace(entry, skip_reason=str(error))
    content_key = compute_content_key(data)
    if not source.is_local and not store.verify_record(content_key):
        store.save(content_key, np.frombuffer(data, np.uint8))
    return replace(entry, content_key=content_key, is_stored=not source.is_local)


def _save_seeds(seeds: np.ndarray | None, store: Store) -> Ref[np.ndarray] | None:
    """Save `seeds` as uint8 and return a reference, or None if there are no seeds."""
    if seeds is None:
        return None
    return store.save_by_content(seeds.astype(np.uint8, copy=False), "marks")
