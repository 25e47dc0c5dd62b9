"""Matching of the corrections in an output directory to the images of a job."""

import math
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.output.manifest import Manifest
from cosegment.output.writer import try_load_manifest
from cosegment.pipeline.job import Job, JobEntry
from cosegment.pipeline.records import (
    OriginalImage,
    WorkingImage,
    compute_image_key,
    load_display_pixels,
    read_working_image,
)
from cosegment.storage.images import near_duplicates
from cosegment.storage.output.corrections import CorrectionStore, ImageIdentities, ImageIdentity
from cosegment.storage.output.directory import MANIFEST_FILE, OutputDirectory
from cosegment.storage.store.store import Store


def reconcile_corrections(job: Job, output_directory: OutputDirectory) -> CorrectionStore:
    """Move each correction file to the name that its image has in a job.

    Parameters
    ----------
    job : Job
        The job that is about to use the corrections.
    output_directory : OutputDirectory
        The directory that holds them.

    Returns
    -------
    CorrectionStore
        The corrections, matched to the images of `job`.
    """
    corrections = CorrectionStore(output_directory, _build_identities(job, output_directory.path, {}))
    with output_directory.lock():
        corrections.reconcile_files(partial(_load_previous_identities, output_directory, job))
    return corrections


def _load_previous_identities(output_directory: OutputDirectory, job: Job) -> ImageIdentities:
    """Return the identities of the images in the directory's previous run."""
    manifest = try_load_manifest(output_directory)
    if manifest is None:
        return {}
    with suppress(CosegmentError):
        display_keys = {image.name: image.display_key for image in manifest.photos}
        return _build_identities(
            manifest.load_job(output_directory.path), output_directory.path, display_keys
        )
    return _recover_identities(manifest, job, output_directory.path)


def _recover_identities(manifest: Manifest, job: Job, output_path: Path) -> ImageIdentities:
    """Identify the images of a run whose store is gone, by finding their working image keys in `job`."""
    working_size = int(str(manifest.settings["working_side"]))
    current_identities = _build_identities(job, output_path, {})
    identities_by_key = {}
    for entry in job.entries:
        if entry.name in current_identities and (working_image := _try_read_image(job, entry, working_size)):
            identities_by_key[compute_image_key(working_image)] = current_identities[entry.name]

    identities = {}
    for image in manifest.photos:
        if not image.picture:
            continue
        if match := identities_by_key.get(image.picture):
            identities[image.name] = ImageIdentity(
                match.image_key, image.group, image.origin, match.load_thumbnail
            )
        else:
            identities[image.name] = ImageIdentity(image.picture, image.group, image.origin, lambda _: None)
    return identities


def _build_identities(job: Job, output_path: Path, display_keys: dict[str, str]) -> ImageIdentities:
    """Return the identity of each readable image. `display_keys` locates stored copies, by image name."""

    def load_thumbnail(entry: JobEntry, max_size: int) -> np.ndarray | None:
        if working_image := _try_read_image(job, entry, max_size):
            return working_image.pixels
        # The file has changed since the run, so fall back on the stored copy.
        with suppress(CosegmentError):
            if key := display_keys.get(entry.name):
                return load_display_pixels(job.store_url, key)
        return None

    return {
        entry.name: ImageIdentity(
            entry.content_key,
            entry.group,
            entry.source_path,
            partial(load_thumbnail, entry),
            partial(_get_arrival_time, entry, output_path),
            partial(_get_encoding, job, entry),
        )
        for entry in job.entries
        if not entry.skip_reason
    }


def _try_read_image(job: Job, entry: JobEntry, max_size: int) -> WorkingImage | None:
    """Read an image with its longer side at most `max_size` pixels, or return None if that fails."""
    with suppress(CosegmentError):
        return read_working_image(job.store_url, entry, max_size)
    return None


def _get_encoding(job: Job, entry: JobEntry) -> str:
    """Describe the encoding of an image, or return an empty string if it cannot be read."""
    with suppress(CosegmentError):
        content = OriginalImage.from_entry(entry, Store(job.store_url)).read_content()
        return near_duplicates.describe_encoding(content, entry.name)
    return ""


def _get_arrival_time(entry: JobEntry, output_path: Path) -> float:
    """Return the timestamp at which a local image, or a dataset directory above it, last changed.

    Return infinity unless the image is a local file that is newer than the previous run.
    """
    file = Path(entry.source_path)
    with suppress(OSError):
        if file.is_absolute() and file.stat().st_ctime >= (output_path / MANIFEST_FILE).stat().st_mtime:
            depth = entry.name.count("/") + 1
            paths = [file, *file.parents[:depth]]
            stat_results = [stat_result for path in paths for stat_result in (path.stat(), path.lstat())]
            return max(max(stat_result.st_ctime, stat_result.st_mtime) for stat_result in stat_results)
    return math.inf
