"""Reading of the corrections in an output directory as annotations of a job's images.

The readers are imported lazily, since they load OpenCV, which a run without corrections does not need.
"""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.core.run_length import RunLengthArray
from cosegment.inputs.annotations import SeedAnnotation, get_image_source, overlay_seeds
from cosegment.inputs.correction_classes import translate_class_map
from cosegment.output.manifest import Manifest
from cosegment.pipeline.inputs import replace_annotation
from cosegment.pipeline.job import Job, JobEntry
from cosegment.storage.annotations.alignment import FOREGROUND, align_to_image, convert_mask_to_seeds
from cosegment.storage.filesystem.files import File
from cosegment.storage.filesystem.urls import is_local_url
from cosegment.storage.images.label_png import (
    decode_label_map,
    read_embedded_class_names,
    read_embedded_instances,
)
from cosegment.storage.images.source import ImageSource
from cosegment.storage.output.corrections import (
    ACCEPTED_DIRECTORY,
    SCRIBBLES_DIRECTORY,
    get_relative_correction_path,
)
from cosegment.storage.output.directory import get_relative_mask_path
from cosegment.storage.store.serialization import SerializedRecord
from cosegment.tasks.numerics.arrays import resize_nearest
from cosegment.tasks.supervision.annotations import CorrectedLabels

if TYPE_CHECKING:
    from cosegment.storage.annotations.raster import Raster

logger = logging.getLogger("cosegment")


def apply_corrections(job: Job, output_path: Path, groups: Collection[str] | None = None) -> Job:
    """Replace the corrections of a job with those that an output directory now holds.

    Parameters
    ----------
    job : Job
        The job to update.
    output_path : Path
        The output directory.
    groups : collection of str, optional
        The groups to update. The default is all of them.

    Returns
    -------
    Job
        A copy of `job`. The corrected seeds are saved in its store.
    """
    selected = {entry.name: entry for entry in job.entries if groups is None or entry.group in groups}
    entries = tuple(_clear_correction(entry) if entry.name in selected else entry for entry in job.entries)
    job = replace(job, entries=entries)
    corrected_count = 0
    for entry in selected.values():
        if correction := read_corrected_seeds(job, entry, output_path):
            seeds = correction.encoded_seeds.to_array()
            job = replace_annotation(
                job, entry.name, seeds, correction.annotation_type, correction.corrected_labels
            )
            corrected_count += 1
    if corrected_count:
        logger.info("Using the corrections in %s for %d of the images.", output_path, corrected_count)
    return job


def _clear_correction(entry: JobEntry) -> JobEntry:
    """Return `entry` with only its input annotation."""
    return replace(entry, annotation=entry.input_annotation)


def read_corrected_seeds(
    job: Job, entry: JobEntry, output_path: Path, image_key: str | None = None
) -> SeedAnnotation | None:
    """Read the corrections of one image, overlaid on its input annotation.

    Parameters
    ----------
    job : Job
        The job, which provides the store and the class names.
    entry : JobEntry
        The image's entry in `job`.
    output_path : Path
        The output directory.
    image_key : str, optional
        Store key of the working image. With it, the source file need not exist.

    Returns
    -------
    SeedAnnotation or None
        The combined seeds, or None if the image has no corrections.
    """
    scribble_path = output_path / get_relative_correction_path(SCRIBBLES_DIRECTORY, entry.name)
    accepted_path = output_path / get_relative_correction_path(ACCEPTED_DIRECTORY, entry.name)
    if entry.skip_reason or not (scribble_path.is_file() or accepted_path.is_file()):
        return None
    from cosegment.storage.annotations.reader import read_mask_seeds

    annotations: dict[str, SeedAnnotation] = {}
    image = get_image_source(job, entry, image_key)
    input_annotation = entry.input_annotation
    if input_annotation.seeds and input_annotation.type:
        overlay_seeds(annotations, [(entry.name, input_annotation.seeds.load())], input_annotation.type)
    mask_png = b""
    if scribble_path.is_file():
        scribble_seeds, mask_png = _read_scribble_seeds(job, entry, image, output_path)
        overlay_seeds(annotations, [(entry.name, scribble_seeds)], "scribbles")
    if accepted_path.is_file():
        accepted_file = File.from_path(accepted_path)
        overlay_seeds(annotations, [(entry.name, read_mask_seeds(accepted_file, image))], "mask")
        mask_png = accepted_file.read_bytes()
    if not annotations:
        return None
    class_names = job.get_class_names(entry.group)
    annotation = annotations[entry.name]
    if embedded_names := read_embedded_class_names(mask_png):
        path = accepted_path if accepted_path.is_file() else scribble_path
        class_map = align_to_image(decode_label_map(mask_png, image.name), image, image.name)
        class_map = translate_class_map(class_map, embedded_names, path, job, entry.group, output_path)
        annotation = SeedAnnotation(
            RunLengthArray.from_array(convert_mask_to_seeds(class_map > 0)),
            annotation.annotation_type,
            CorrectedLabels(class_map) if len(class_names) > 1 else None,
        )
    return _apply_embedded_instances(annotation, mask_png, class_names)


def _apply_embedded_instances(
    annotation: SeedAnnotation, mask_png: bytes, class_names: Mapping[int, str]
) -> SeedAnnotation:
    """Add the instances that are embedded in `mask_png`, provided that their classes are known."""
    class_map = annotation.corrected_labels.class_map if annotation.corrected_labels else None
    instance_map = read_embedded_instances(mask_png)
    if instance_map is None or (class_map is None and len(class_names) > 1):
        return annotation
    if class_map is None:
        class_map = (annotation.encoded_seeds.to_array() == FOREGROUND) * np.uint8(min(class_names))
    instance_map = resize_nearest(instance_map, class_map.shape) * (class_map > 0)
    return replace(annotation, corrected_labels=CorrectedLabels(class_map, instance_map.astype(np.uint16)))


def is_correction_applied(entry: JobEntry, correction: SeedAnnotation | None) -> bool:
    """Return whether `entry` holds exactly `correction`, a result of `read_corrected_seeds`."""
    if correction is None:
        return not entry.has_corrected_seeds and entry.annotation.corrected_labels is None
    if entry.annotation.seeds is None:
        return False
    stored = (entry.annotation.type, entry.annotation.seeds.load(), entry.annotation.load_corrected_labels())
    current = (correction.annotation_type, correction.encoded_seeds.to_array(), correction.corrected_labels)
    return SerializedRecord(stored).compute_digest() == SerializedRecord(current).compute_digest()


def read_scribble_correction(job: Job, image: ImageSource, output_path: Path) -> tuple[Raster, np.ndarray]:
    """Read an image's file in the scribbles/ of an output directory.

    Parameters
    ----------
    job : Job
        The job, which determines the stroke colors.
    image : ImageSource
        The corrected image.
    output_path : Path
        The output directory.

    Returns
    -------
    raster : Raster
        The decoded file.
    seeds : ndarray of shape (H, W)
        The seeds of its strokes, without its embedded mask.
    """
    from cosegment.storage.annotations.raster import read_raster
    from cosegment.storage.annotations.scribbles import ScribbleColors, extract_scribble_seeds

    path = output_path / get_relative_correction_path(SCRIBBLES_DIRECTORY, image.name)
    colors = ScribbleColors.parse(get_scribble_colors(job, output_path))
    raster = read_raster(File.from_path(path), str(path))
    return raster, extract_scribble_seeds(replace(raster, embedded_mask=""), image, colors)


def get_scribble_colors(job: Job, output_path: Path) -> str | None:
    """Return the job's `scribble_colors` if its `scribbles` is the output's scribbles/, or else None."""
    input_path = job.request.scribbles
    if not input_path or not is_local_url(input_path):
        return None
    correction_path = File.from_path(output_path / SCRIBBLES_DIRECTORY).canonical_path
    if File.from_path(input_path).canonical_path != correction_path:
        return None
    return job.request.scribble_colors


def _read_scribble_seeds(
    job: Job, entry: JobEntry, image: ImageSource, output_path: Path
) -> tuple[np.ndarray, bytes]:
    """Return the seeds (H, W) of an image's scribble file with its embedded mask, and that mask as PNG."""
    from cosegment.storage.annotations import embedded_mask

    raster, stroke_seeds = read_scribble_correction(job, image, output_path)
    chunk_text = raster.embedded_mask
    mask_file = File.from_path(output_path / get_relative_mask_path(entry.name))
    if embedded_mask.is_low_resolution_mask(stroke_seeds, chunk_text):
        if entry.input_annotation.type == "mask":
            chunk_text = ""  # The input mask with the strokes is more accurate.
        elif mask_file.exists():
            chunk_text = embedded_mask.migrate_embedded_mask(
                stroke_seeds, chunk_text, mask_file.read_bytes(), _had_scribbles(entry, output_path)
            )
    seeds = embedded_mask.apply_embedded_mask(stroke_seeds, chunk_text)
    aligned_seeds = align_to_image(seeds, image, raster.display_name)
    return aligned_seeds, embedded_mask.extract_embedded_mask_png(stroke_seeds, chunk_text)


def _had_scribbles(entry: JobEntry, output_path: Path) -> bool:
    """Return whether the previous run had scribbles on an image with the name and content of `entry`."""
    with suppress(CosegmentError):
        previous_job = Manifest.load(output_path).load_job(output_path)
        return any(
            previous.name == entry.name and previous.content_key == entry.content_key
            for previous in previous_job.entries
            if previous.annotation.type in ("scribbles", "mended")
        )
    return False
