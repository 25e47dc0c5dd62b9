"""Replacement of the result in an output directory, for a run and for the review alike."""

import hashlib
import posixpath
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.core.parallel import map_in_threads
from cosegment.output import report
from cosegment.output.class_names import restore_class_names
from cosegment.output.instance_files import get_full_size_instances
from cosegment.output.manifest import DEFAULT_STORE_NAME, Manifest
from cosegment.output.saved_model import write_job_model
from cosegment.output.snapshot import MaskSnapshot
from cosegment.pipeline.job import ImageResult, Job, JobResult
from cosegment.pipeline.records import load_display_pixels, load_mask_record, serialize_instances
from cosegment.pipeline.runtime import run_registry
from cosegment.storage.models.model_zarr import MODEL_DIRECTORY
from cosegment.storage.output.directory import (
    MANIFEST_FILE,
    OVERLAY_FILE,
    RESULT_DIRECTORIES,
    UNFINISHED_MARKER_FILE,
    UNFINISHED_MARKER_TEXT,
    OutputDirectory,
    compute_file_digest,
    encode_mask,
    get_relative_mask_path,
)
from cosegment.storage.output.transaction import OutputTransaction
from cosegment.storage.store.zarr_format import METADATA_FILE


class ResultWriter:
    """Stages changes to the result in an output directory, and publishes them atomically.

    Hold the directory's lock from the first write until `publish_result`.

    Parameters
    ----------
    output_directory : OutputDirectory
        The directory to write.
    previous_manifest : Manifest or None
        Its current manifest.

    Attributes
    ----------
    transaction : OutputTransaction
        The directory with the staged changes.
    """

    def __init__(self, output_directory: OutputDirectory, previous_manifest: Manifest | None) -> None:
        self.transaction = OutputTransaction(output_directory)
        self._previous_images = _list_segmented_images(previous_manifest.photos if previous_manifest else ())
        self._changed_names: set[str] = set()  # The images whose files differ from the published ones.

    def write_snapshot(self, snapshot: MaskSnapshot) -> None:
        """Stage the mask, the label maps and any thumbnail of one image."""
        contents = (snapshot.mask_png, snapshot.class_png, snapshot.instance_png)
        for subdirectory, content in zip(RESULT_DIRECTORIES, contents, strict=True):
            self.write_result_file(snapshot.result.name, subdirectory, content)
        if snapshot.thumbnail:
            self.transaction.write_file(report.get_thumbnail_path(snapshot.result), snapshot.thumbnail)

    def write_result_file(self, name: str, subdirectory: str, content: bytes) -> None:
        """Stage the file of image `name` in one of RESULT_DIRECTORIES. Empty `content` removes it."""
        relative_path = get_relative_mask_path(name, subdirectory)
        if not content:
            self.transaction.remove_file(relative_path)
            return
        if hashlib.sha256(content).hexdigest() != compute_file_digest(self.transaction.path / relative_path):
            self._changed_names.add(name)
        self.transaction.write_file(relative_path, content)

    def write_model(self, job: Job, job_result: JobResult) -> None:
        """Stage model.zarr, with the class names of `job`."""
        # A new model comes with many new masks. While those are moved, run.json must not describe them.
        self.transaction.remove_file(MANIFEST_FILE)
        write_job_model(self.transaction, job, job_result)

    def write_overlay_video(self, job: Job, images: Sequence[ImageResult]) -> None:
        """Stage overlay.mp4 with the staged masks, or its removal if `job` is not a video."""
        if not job.is_video:
            self.transaction.remove_file(OVERLAY_FILE)
            return
        from cosegment.storage.output.overlay_video import write_overlay_video

        def load_frame(index: int) -> tuple[np.ndarray, np.ndarray, float | None]:
            image = images[index]
            pixels = load_display_pixels(job.store_url, image.display_key)
            timestamp = job.frame_times[index] if job.frame_times else None
            return pixels, self.transaction.read_mask(image.name), timestamp

        frame_indices = (index for index, image in enumerate(images) if image.mask)
        write_overlay_video(self.transaction, map_in_threads(load_frame, frame_indices))

    def publish_result(self, manifest: Manifest) -> None:
        """Commit the staged files with report.html and run.json, and remove the exports that they outdate."""
        transaction = self.transaction
        images = _list_segmented_images(manifest.photos)
        changed_metadata = _collect_export_metadata(self._previous_images) ^ _collect_export_metadata(images)
        self._changed_names |= {name for name, *_ in changed_metadata}
        are_tables_stale = self._previous_images != images
        transaction.invalidate_exports(self._changed_names, are_tables_stale, manifest.request.edited_files)
        transaction.prune_directory(report.THUMBNAIL_DIRECTORY, map(report.get_thumbnail_path, images))
        video_path = OVERLAY_FILE if manifest.clip else None
        transaction.write_file(
            report.REPORT_FILE, report.render_report(manifest, transaction.path, video_path)
        )
        transaction.write_file(MANIFEST_FILE, manifest.to_json())
        transaction.commit()
        self._previous_images = images
        self._changed_names = set()


@dataclass(frozen=True)
class _WrittenImage:
    """The state of one image's files in the output directory."""

    image: ImageResult
    mask_digest: str  # SHA-256 of the mask file.
    class_names: dict[int, str]  # The names that are embedded in the class map.


def check_writable(output_directory: OutputDirectory, job: Job) -> None:
    """Raise CosegmentError if the directory is read-only, or `job` would overwrite a file of the user's."""
    paths = [MANIFEST_FILE, UNFINISHED_MARKER_FILE, report.REPORT_FILE, f"{MODEL_DIRECTORY}/{METADATA_FILE}"]
    if job.is_video:
        paths.append(OVERLAY_FILE)
    for entry in job.entries:
        paths += _get_result_paths(entry.name)
    output_directory.check_writable(paths)


class OutputWriter:
    """Replaces the run in an output directory with the results of a job.

    The previous result stays complete until `finalize_output` replaces it.

    Parameters
    ----------
    output_directory : OutputDirectory
        The directory to write. The caller holds its lock.
    job : Job
        The job whose results are written.
    """

    def __init__(self, output_directory: OutputDirectory, job: Job) -> None:
        self.output_directory = output_directory
        self._job = job
        self._named_job: Job | None = None  # With the user's names for the discovered classes.
        self._has_previous_result = (output_directory.path / MANIFEST_FILE).exists()
        manifest = try_load_manifest(output_directory)
        self._writer = ResultWriter(output_directory, manifest)
        self._written_images = _collect_written_images(manifest) if manifest else {}

    def write_partial_results(self, images: Sequence[ImageResult]) -> None:
        """Stage the masks of `images` while the job runs. Without a previous result, they appear at once."""
        transaction = self._writer.transaction
        if self._named_job is None:
            self._named_job = restore_class_names(transaction, self._job, images)
            if not self._has_previous_result:
                transaction.write_file(UNFINISHED_MARKER_FILE, UNFINISHED_MARKER_TEXT)
                transaction.prune_masks(image.name for image in images)
        self._write_images(images, self._named_job)
        if not self._has_previous_result:
            transaction.commit()

    def finalize_output(self, job_result: JobResult) -> Job:
        """Publish the result, and return the job with the user's names for its discovered classes."""
        directory = self.output_directory
        writer = self._writer
        images = _list_segmented_images(job_result.images)
        job = restore_class_names(writer.transaction, self._job, job_result.images)
        writer.transaction.prune_masks(image.name for image in images)
        with ThreadPoolExecutor(1, "cosegment model") as executor:
            model_future = executor.submit(writer.write_model, job, job_result)
            self._write_images(images, job)
            model_future.result()
        writer.write_overlay_video(job, job_result.images)

        written_images = {image.name: self._written_images[image.name].image for image in images}
        mask_digests = {name: self._written_images[name].mask_digest for name in written_images}
        manifest = Manifest.from_job_result(job, job_result, directory.path, mask_digests)
        manifest = replace(
            manifest, photos=tuple(written_images.get(image.name, image) for image in job_result.images)
        )
        if manifest.store != DEFAULT_STORE_NAME:
            run_registry.register_output_directory(job.store_url, directory.path)
        writer.publish_result(manifest)
        return job

    def _write_images(self, images: Sequence[ImageResult], job: Job) -> None:
        """Encode the files of `images` in threads, and stage them."""
        get_class_names = cache(job.get_class_names)
        encoded_images = map_in_threads(
            lambda image: self._encode_files(image, get_class_names(image.group)), images
        )
        for written_image, snapshot in encoded_images:
            self._written_images[written_image.image.name] = written_image
            if snapshot:
                self._writer.write_snapshot(snapshot)

    def _encode_files(
        self, image: ImageResult, class_names: dict[int, str]
    ) -> tuple[_WrittenImage, MaskSnapshot | None]:
        """Return an image's new state, and its files unless they are up to date."""
        assert image.mask
        previous = self._written_images.get(image.name)
        if previous and self._is_up_to_date(previous, image, class_names):
            return replace(previous, image=replace(image, instances=previous.image.instances)), None
        record = load_mask_record(self._job.store_url, image.mask)
        instances = get_full_size_instances(record, class_names)
        result = replace(image, instances=serialize_instances(instances))
        pixels = load_display_pixels(self._job.store_url, image.display_key)
        mask_png = encode_mask(record.pixels)
        snapshot = MaskSnapshot.from_instances(result, mask_png, instances, class_names, pixels)
        return _WrittenImage(result, snapshot.mask_digest, class_names), snapshot

    def _is_up_to_date(
        self, previous: _WrittenImage, image: ImageResult, class_names: dict[int, str]
    ) -> bool:
        """Return whether the directory already holds unmodified files for this mask and these classes."""
        directory = self._writer.transaction
        mask_path, *label_map_paths = _get_result_paths(image.name)
        return (
            previous.image.mask == image.mask
            and previous.class_names == class_names
            and directory.get_path(report.get_thumbnail_path(image)).exists()
            and compute_file_digest(directory.get_path(mask_path)) == previous.mask_digest
            and all(map(directory.is_unmodified, label_map_paths))
        )


def try_load_manifest(output_directory: OutputDirectory) -> Manifest | None:
    """Return the directory's manifest, or None if it is missing or corrupt."""
    with suppress(CosegmentError):
        return Manifest.load(output_directory.path)
    return None


def _collect_written_images(manifest: Manifest) -> dict[str, _WrittenImage]:
    """Return the state of each image's files according to `manifest`, by image name."""
    get_class_names = cache(manifest.get_class_names)
    return {
        image.name: _WrittenImage(image, manifest.sha256.get(image.name, ""), get_class_names(image.group))
        for image in _list_segmented_images(manifest.photos)
    }


def _list_segmented_images(images: Iterable[ImageResult]) -> list[ImageResult]:
    """Return the `images` that have a mask."""
    return [image for image in images if image.mask]


def _get_result_paths(name: str) -> list[str]:
    """Return the relative paths of an image's mask, class map and instance map."""
    return [get_relative_mask_path(name, subdirectory) for subdirectory in RESULT_DIRECTORIES]


def _collect_export_metadata(images: Iterable[ImageResult]) -> set[tuple[str, str, str, str | None]]:
    """Return what exports depend on besides the masks. This includes a file's name but not its directory."""
    return {(image.name, image.group, posixpath.basename(image.origin), image.picture) for image in images}
