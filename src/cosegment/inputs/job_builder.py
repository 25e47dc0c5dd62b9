"""Construction of a pipeline job from images, annotations and options."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from cosegment.core.errors import CosegmentError, format_name_list, format_option
from cosegment.inputs.annotations import InputAnnotations, get_image_source, read_input_annotations
from cosegment.inputs.options import Options
from cosegment.inputs.path_conflicts import (
    find_correction_paths,
    find_result_paths,
    validate_no_path_conflicts,
)
from cosegment.output.saved_model import SavedModel
from cosegment.pipeline.inputs import JobInput, attach_input_annotation, create_job
from cosegment.pipeline.job import Job
from cosegment.pipeline.request import RunRequest
from cosegment.pipeline.runtime.run_registry import acquire_store_lease
from cosegment.storage.datasets.discovery import find_images
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.file_types import is_animation
from cosegment.storage.images.raw_image import parse_channels
from cosegment.storage.images.source import ImageSource
from cosegment.storage.output.directory import OutputDirectory
from cosegment.storage.store.store import Store

logger = logging.getLogger("cosegment")


class RunDestination(ExitStack):
    """The store and the output directory of a run. Neither is modified until the input is validated."""

    def __init__(self, store_url: str, output_directory: OutputDirectory | None) -> None:
        super().__init__()
        self.store_url = store_url
        self.output_directory = output_directory

    def acquire_locks(self) -> None:
        """Exclude other writers and `prune` until this context exits."""
        if self.output_directory:
            self.enter_context(self.output_directory.lock())
        self.enter_context(acquire_store_lease(self.store_url))


def build_image_job(
    source: Any, options: Options, destination: RunDestination, *, is_video: bool = False
) -> Job:
    """Build the job for a set of images.

    Parameters
    ----------
    source : path, URL, sequence or mapping
        The images, in any form that `cosegment.segment` accepts.
    options : Options
        The options of the run.
    destination : RunDestination
        Where the run writes. It is locked once the images and annotations are validated.
    is_video : bool, default False
        Whether the images are consecutive frames.

    Returns
    -------
    Job
        The job. Its annotations and in-memory images are saved in the store.
    """
    model = None
    if options.model is not None:
        model = SavedModel.from_path(options.model, destination.output_directory)
        channels = options.channels or model.attributes["channels"]
        options = replace(options, groups=options.groups or model.is_grouped, channels=channels)
    images = _find_input_images(source, options, destination.output_directory)
    if model:
        model.validate_groups(image.group for image in images)
    annotations, edited_files = _read_annotations(images, options, destination)

    def iter_inputs() -> Iterator[JobInput]:
        for image in images:
            seeds, annotation_type, instances = annotations.get_image_annotation(image)
            content = _get_image_content(image)
            yield JobInput(
                image.name, content, image.group, seeds, annotation_type, image.source_path, instances
            )

    job = _create_job(source, iter_inputs(), options, destination, is_video)
    job = _attach_classes(job, annotations, options)
    job = replace(job, request=replace(job.request, edited_files=edited_files))
    if model:
        job = model.attach_to_job(job, options.settings)
    return job


def build_video_job(source: Any, options: Options, destination: RunDestination) -> Job:
    """Build the job for a video file, or for frames given as images. See `build_image_job`."""
    from cosegment.storage.images.video import VideoReader, is_video

    if not is_video(source):
        return build_image_job(source, options, destination, is_video=True)
    # Annotations are read only after the whole video is decoded, so check their paths first.
    for annotation_source in options.masks, options.boxes, options.scribbles:
        path = _get_display_path(annotation_source)
        if path and not File.from_path(path).exists():
            raise CosegmentError(f"{path}: no such file or directory")
    timestamps = []
    stored_sizes = []

    def iter_inputs() -> Iterator[JobInput]:
        for frame in VideoReader(source, parse_channels(options.channels)).iter_frames():
            stored_sizes.append(frame.stored_size)
            if frame.timestamp is not None:
                timestamps.append(frame.timestamp)
            yield JobInput(frame.name, frame.pixels)

    job = _create_job(source, iter_inputs(), options, destination, is_video=True)
    frames = [replace(get_image_source(job, entry), stored_size=stored_sizes[0]) for entry in job.entries]
    annotations, edited_files = _read_annotations(frames, options, destination)
    job = _attach_classes(job, annotations, options)
    job = replace(job, request=replace(job.request, stored_size=stored_sizes[0], edited_files=edited_files))
    store = Store(job.store_url)
    entries = tuple(
        attach_input_annotation(entry, *annotations.get_image_annotation(frame), store)
        for entry, frame in zip(job.entries, frames, strict=True)
    )
    frame_times = tuple(timestamps) if len(timestamps) == len(entries) else ()
    return replace(job, entries=entries, frame_times=frame_times)


def _find_input_images(
    source: Any, options: Options, output_directory: OutputDirectory | None
) -> list[ImageSource]:
    """Find the images in `source`, excluding the corrections of an output directory that overlaps it."""

    def find_images_except(*correction_paths: str) -> list[ImageSource]:
        annotation_paths = [options.masks, options.boxes, options.scribbles, *correction_paths]
        return find_images(
            source, groups=options.groups, annotation_paths=annotation_paths, label=options.label
        )

    images = find_images_except()
    if output_directory:
        is_path = isinstance(source, str | os.PathLike)
        if is_path and (correction_paths := find_correction_paths(images, output_directory)):
            images = find_images_except(*correction_paths)
        validate_no_path_conflicts(images, output_directory)
    if animation_paths := [image.source_path for image in images if is_animation(image)]:
        logger.warning("Only the first frame is used of %s", format_name_list(animation_paths))
    if channels := parse_channels(options.channels):
        return [replace(image, channels=channels) for image in images]
    return images


def _read_annotations(
    images: list[ImageSource], options: Options, destination: RunDestination
) -> tuple[InputAnnotations, tuple[str, ...]]:
    """Read the annotations, ignoring a previous run's results, and check that the preset supports them.

    Also return the relative paths of the results that count as annotations, because the user edited them.
    """
    sources = [options.masks, options.boxes, options.scribbles]
    result_paths, edited_files = find_result_paths(sources, destination.output_directory)
    annotations = read_input_annotations(images, options, result_paths)
    is_multiclass = any(len(classes) > 1 for classes in annotations.group_classes.values())
    if is_multiclass and options.resolve_settings().random_walker.pixel_stage == "strokes":
        if options.objects:
            advice = f"Omit {format_option('objects')}"
        else:
            advice = f"Select one class with {format_option('label')}"
        raise CosegmentError(f"Several classes require functional maps, which this preset lacks. {advice}.")
    return annotations, edited_files


def _attach_classes(job: Job, annotations: InputAnnotations, options: Options) -> Job:
    """Return `job` with the class IDs of each group, and with the unused annotations in its request."""
    class_ids = {group: dict(classes.values()) for group, classes in annotations.group_classes.items()}
    unused = {reason: tuple(names) for reason, names in annotations.skipped_annotations.items()}
    request = replace(job.request, unused_annotations=unused, category_ids=annotations.category_ids)
    return replace(job, class_ids=class_ids, discover_classes=options.objects is not None, request=request)


def _get_image_content(image: ImageSource) -> File | np.ndarray | CosegmentError:
    """Return a plain file for the workers to decode, or else the decoded pixels or the decoding error.

    Arrays, pages of a stack and channel selections are decoded here, and saved in the store.
    """
    if not isinstance(image.file_or_array, File):
        return image.decode().rgb_or_rgba
    if not (image.page or image.channels):
        return image.file_or_array
    try:
        return image.decode().rgb_or_rgba
    except CosegmentError as error:
        return error


def _create_job(
    source: Any, inputs: Iterable[JobInput], options: Options, destination: RunDestination, is_video: bool
) -> Job:
    """Lock `destination`, save `inputs` in its store, and record the options in the job's request."""
    destination.acquire_locks()
    job = create_job(
        inputs,
        store_url=destination.store_url,
        preset=options.preset,
        settings=options.resolve_settings(),
        device=options.device,
        is_video=is_video,
        weights_directory=_get_display_path(options.weights),
    )
    request = RunRequest(
        photos=_get_display_path(source),
        masks=_get_display_path(options.masks),
        scribbles=_get_display_path(options.scribbles),
        boxes=_get_display_path(options.boxes),
        model=_get_display_path(options.model),
        label=None if options.label is None else str(options.label),
        merge_classes=options.resolve_class_merges(),
        scribble_colors=options.scribble_colors,
        groups=bool(options.groups),
        empty_masks=options.empty_masks,
        channels=parse_channels(options.channels),
        objects=options.objects,
    )
    return replace(job, request=request)


def _get_display_path(value: object) -> str | None:
    """Return a path or URL without credentials, or None for in-memory data."""
    return File.from_path(value).display_path if isinstance(value, str | os.PathLike) else None
