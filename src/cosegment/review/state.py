"""The masks of an output directory, kept consistent with its corrections.

A corrected image displays the mask that its correction stores, and any other image the run's mask. All
persistent state is in files, so killing the server loses only the undo history.
"""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.inputs.correction_matching import reconcile_corrections
from cosegment.inputs.corrections import is_correction_applied, read_corrected_seeds
from cosegment.inputs.missing_images import is_source_missing
from cosegment.inputs.result_corrections import open_finished_run
from cosegment.output import class_names, report
from cosegment.output.instance_files import read_instance_files
from cosegment.output.manifest import Manifest
from cosegment.output.snapshot import MaskSnapshot
from cosegment.output.writer import ResultWriter, check_writable
from cosegment.pipeline.interactive.finished_run import FinishedRun
from cosegment.pipeline.job import ImageResult, JobEntry
from cosegment.pipeline.records import serialize_instances
from cosegment.review.image_state import NO_CORRECTION, DecodedPng, ImageState
from cosegment.storage.filesystem import write_log
from cosegment.storage.filesystem.files import File
from cosegment.storage.images.label_png import replace_class_names
from cosegment.storage.output.corrections import (
    CORRECTION_DIRECTORIES,
    Correction,
    get_relative_correction_path,
)
from cosegment.storage.output.directory import (
    CLASSES_DIRECTORY,
    INSTANCES_DIRECTORY,
    MANIFEST_FILE,
    OutputDirectory,
    compute_file_digest,
    decode_mask,
    encode_mask,
    get_relative_mask_path,
)
from cosegment.tasks.instances.extraction import Instances
from cosegment.tasks.supervision.annotations import AnnotationType, CorrectedLabels, is_mask_type

# The release 4cd9203 kept run.json here during an Apply, and left it here if it was killed.
MANIFEST_BACKUP_FILE = f"{write_log.STATE_DIRECTORY}/{MANIFEST_FILE}"
VERSION_LENGTH = 16  # Hexadecimal digits of an image's version, which appears in URLs.

# This is process-wide, so that revisions keep increasing when a session reloads its state.
_revision_counter = itertools.count(1)


class ReviewState:
    """The masks and corrections of an output directory.

    A caller that creates or modifies the state must hold the directory's lock, and then call
    `publish_changes`. Corrections are written at once, and result files only by that call, atomically.
    Every `image_index` is an index into the job's entries.

    Attributes
    ----------
    output_directory : OutputDirectory
        Directory under review.
    manifest : Manifest
        Manifest of the current run. `publish_changes` updates its image entries from `images`.
    finished_run : FinishedRun
        Records of the current run.
    images : list of ImageState
        State of each image, including the skipped ones.
    has_unpublished_changes : bool
        Whether the state differs from the directory's result files.
    reset_revision : int
        Revision of the last load or batch update. A client with an older one must fetch all images.
    """

    def __init__(self, output_directory: OutputDirectory) -> None:
        path = output_directory.path
        if (path / MANIFEST_BACKUP_FILE).is_file() and not (path / MANIFEST_FILE).exists():
            # Synchronizing the images restores the previous run's masks.
            output_directory.move_file(MANIFEST_BACKUP_FILE, MANIFEST_FILE)
        self.output_directory = output_directory
        self.manifest = Manifest.load(path)
        job, job_result = self.manifest.load_job_and_result(path)
        check_writable(output_directory, job)
        self._correction_store = reconcile_corrections(job, output_directory)
        self.finished_run = open_finished_run(job, job_result)
        self.images = [
            ImageState(result, self.manifest.sha256.get(result.name)) for result in self.manifest.photos
        ]
        self.reset_revision = next(_revision_counter)
        self._mask_cache = DecodedPng(b"", np.empty((0, 0), bool))  # Each stroke reads the mask twice.
        self.has_unpublished_changes = False
        self._writer = ResultWriter(output_directory, self.manifest)
        self._transaction = self._writer.transaction  # Result files are read through this.
        for image_index in self.segmented_indices:
            try:
                self.synchronize_image(image_index)
            except CosegmentError:
                if not is_source_missing(self.get_entry(image_index)):
                    raise
                self._mark_synchronized(image_index)  # A deleted image keeps its mask until the next run.

    @property
    def image_results(self) -> list[ImageResult]:
        """The current manifest entry of every image."""
        return [image.result for image in self.images]

    @property
    def segmented_indices(self) -> list[int]:
        """The indices of the images that the run did not skip."""
        return [index for index, image in enumerate(self.images) if image.result.mask]

    @property
    def pending_indices(self) -> list[int]:
        """The indices of the images whose corrections have yet to be propagated."""
        return [index for index, image in enumerate(self.images) if image.is_pending]

    @property
    def propagated_corrections(self) -> dict[int, Correction | None]:
        """The corrections that were input to the current run, by image index."""
        return {index: self.images[index].propagated_correction for index in self.segmented_indices}

    @property
    def revision(self) -> int:
        """A number that increases with every change."""
        return max([self.reset_revision, *(image.revision for image in self.images)])

    def get_entry(self, image_index: int) -> JobEntry:
        """Return the image's entry in the current job."""
        return self.finished_run.job.entries[image_index]

    def get_class_names(self, image_index: int) -> dict[int, str]:
        """Return the class names of the image's group, by class ID."""
        return self.manifest.get_class_names(self.get_entry(image_index).group)

    def get_image_size(self, image_index: int) -> tuple[int, ...]:
        """Return the size (H, W) of the original image."""
        return self.finished_run.load_display_image(image_index).original_size

    def read_correction(self, image_index: int) -> Correction:
        """Read the image's correction files."""
        return self._correction_store.read(self.get_entry(image_index).name)

    def read_snapshot(self, image_index: int) -> MaskSnapshot:
        """Read the image's result files."""
        image = self.images[image_index]
        result = image.result
        mask_png = File.from_path(self._transaction.get_mask_path(result.name)).read_bytes()
        class_png = self._read_optional_file(get_relative_mask_path(result.name, CLASSES_DIRECTORY))
        instance_png = self._read_optional_file(get_relative_mask_path(result.name, INSTANCES_DIRECTORY))
        if _compute_digest(mask_png) != image.mask_digest:
            # The file was edited in another program, so the store's record no longer matches it.
            result = replace(result, mask=_compute_file_mask_key(mask_png, class_png, instance_png))
        return MaskSnapshot(mask_png, class_png, instance_png, result)

    def read_instances(self, image_index: int) -> Instances:
        """Read the image's instances, restricted to its current mask."""
        mask = self.decode_snapshot(self.read_snapshot(image_index))
        return read_instance_files(self._transaction, self.manifest, self.images[image_index].result, mask)

    def read_mask(self, image_index: int) -> np.ndarray:
        """Read the image's (H, W) boolean mask, and raise a `CosegmentError` if its size is wrong."""
        mask = self.decode_snapshot(self.read_snapshot(image_index))
        image_size = self.get_image_size(image_index)
        if mask.shape != image_size:
            path = self.output_directory.get_mask_path(self.get_entry(image_index).name)
            raise CosegmentError(
                f"{path} must have its image's height and width, {image_size}; got {mask.shape}. "
                "Resize or delete the file."
            )
        return mask

    def decode_snapshot(self, snapshot: MaskSnapshot) -> np.ndarray:
        """Return the (H, W) boolean mask of `snapshot`."""
        cached = self._mask_cache  # Read it once, since another thread may replace it.
        if snapshot.mask_png == cached.png:
            return cached.pixels
        # Loading a large mask from the store is ten times as fast as decoding the PNG.
        record_key = str(snapshot.result.mask)
        if self.finished_run.store.has_record(record_key):
            return self.finished_run.store.load(record_key).pixels
        mask = decode_mask(snapshot.mask_png, str(self.output_directory.get_mask_path(snapshot.result.name)))
        self._mask_cache = DecodedPng(snapshot.mask_png, mask)
        return mask

    def load_thumbnail(self, image_index: int) -> bytes:
        """Return the image's JPEG overlay. The report's is reused, since large masks decode slowly."""
        result = self.read_snapshot(image_index).result
        file = File.from_path(self._transaction.get_path(report.get_thumbnail_path(result)))
        if file.exists():
            return file.read_bytes()
        return self.render_thumbnail(image_index, self.read_instances(image_index))

    def render_thumbnail(self, image_index: int, instances: Instances) -> bytes:
        """Return a JPEG overlay of `instances` on the image."""
        pixels = self.finished_run.load_display_image(image_index).pixels
        is_multiclass = len(self.get_class_names(image_index)) > 1
        return report.render_thumbnail(pixels, instances, is_multiclass)

    def compute_version(self, image_index: int) -> str:
        """Return a string that changes whenever the image's mask file or correction files do."""
        name = self.get_entry(image_index).name
        correction_paths = [
            get_relative_correction_path(directory, name) for directory in CORRECTION_DIRECTORIES
        ]
        # Publishing a staged file preserves its signature.
        paths = map(self._transaction.get_path, [get_relative_mask_path(name), *correction_paths])
        signature = get_file_signature(*paths)
        return _compute_digest(signature.encode())[:VERSION_LENGTH]

    def is_stale(self, image_index: int) -> bool:
        """Return whether another program has changed the image's files."""
        return self.compute_version(image_index) != self.images[image_index].version

    def synchronize_image(self, image_index: int) -> None:
        """Update the mask to match the correction files. An uncorrected, externally edited mask is kept."""
        image = self.images[image_index]
        job = self.finished_run.job
        entry = self.get_entry(image_index)
        correction = self.read_correction(image_index)
        annotation = read_corrected_seeds(job, entry, self.output_directory.path, image.result.display_key)
        if is_correction_applied(entry, annotation):
            image.propagated_correction = correction
        elif not entry.has_corrected_seeds:
            image.propagated_correction = NO_CORRECTION
        else:
            image.propagated_correction = None

        if annotation:
            seeds = annotation.encoded_seeds.to_array()
            mask = self.finished_run.compute_mask(image_index, seeds, annotation.annotation_type)
            snapshot = self.create_snapshot(
                image_index, mask, annotation.annotation_type, annotation.corrected_labels
            )
            if not self._is_snapshot_current(image_index, snapshot, annotation.corrected_labels):
                self._write_snapshot(image_index, snapshot)
        elif image.result.label != entry.input_annotation.type or not self._is_mask_file_valid(image_index):
            self._write_snapshot(image_index, self._compute_uncorrected_snapshot(image_index))
        self._mark_synchronized(image_index)

    def create_snapshot(
        self,
        image_index: int,
        mask: np.ndarray,
        annotation_type: AnnotationType | None,
        labels: CorrectedLabels | None = None,
    ) -> MaskSnapshot:
        """Encode a mask that has no record in the store.

        Parameters
        ----------
        image_index : int
            Index of the image.
        mask : ndarray of shape (H, W), dtype bool
            Foreground mask.
        annotation_type : str or None
            Type of the annotation that `mask` derives from.
        labels : CorrectedLabels, optional
            Classes and instances that the user has specified.

        Returns
        -------
        MaskSnapshot
            The encoded files, which are not yet written.
        """
        run = self.finished_run
        mask = run.load_display_image(image_index).apply_alpha_mask(mask)
        mask_png = encode_mask(mask)
        self._mask_cache = DecodedPng(mask_png, mask)
        foreground_count = int(np.count_nonzero(mask))
        confidence = 1.0 if is_mask_type(annotation_type) else run.get_confidence(image_index)
        instances = run.compute_instances(image_index, mask, annotation_type, labels).restrict_to_mask(mask)
        result = replace(
            self.images[image_index].result,
            label=annotation_type,
            suggestion=None,
            area=foreground_count / mask.size,
            confidence=confidence,
            found=foreground_count > 0,
            instances=serialize_instances(instances),
        )
        names = self.get_class_names(image_index)
        pixels = self.finished_run.load_display_image(image_index).pixels
        snapshot = MaskSnapshot.from_instances(result, mask_png, instances, names, pixels)
        mask_key = _compute_file_mask_key(mask_png, snapshot.class_png, snapshot.instance_png)
        return replace(snapshot, result=replace(result, mask=mask_key))

    def save_correction(self, image_index: int, correction: Correction, snapshot: MaskSnapshot) -> None:
        """Write `correction` and its `snapshot`. With `NO_CORRECTION`, write the run's mask instead."""
        image = self.images[image_index]
        if self.read_correction(image_index) == NO_CORRECTION:
            image.uncorrected_snapshot = self.read_snapshot(image_index)
        if correction == NO_CORRECTION:
            snapshot = image.uncorrected_snapshot or self._compute_uncorrected_snapshot(image_index)
            image.uncorrected_snapshot = None
        self._correction_store.save(self.get_entry(image_index).name, correction)
        self._write_snapshot(image_index, snapshot)

    def swap_snapshot(
        self, image_index: int, snapshot: MaskSnapshot, run_correction: Correction
    ) -> MaskSnapshot | None:
        """Adopt a mask that a run computed from `run_correction`, and return the mask that it replaces.

        It is written only if the image still has that correction, since a newer one stores a mask too.
        """
        image = self.images[image_index]
        previous_snapshot = None
        if self.read_correction(image_index) == run_correction:
            previous_snapshot = self.read_snapshot(image_index)
            self._write_snapshot(image_index, snapshot)
        elif run_correction == NO_CORRECTION:
            previous_snapshot = image.uncorrected_snapshot
            image.uncorrected_snapshot = snapshot
        return previous_snapshot

    def replace_run(
        self, run: FinishedRun, manifest: Manifest, propagated_corrections: Mapping[int, Correction | None]
    ) -> None:
        """Make `run` the current run, and write its model and overlay video. Call it in `batch_updates`."""
        # The user may have renamed the classes since `run`. A run.json of release 0.1.0 has no classes.
        names = self.manifest.classes or manifest.classes
        self.finished_run = run
        self.manifest = replace(manifest, classes=names)
        for image_index in self.segmented_indices:
            image = self.images[image_index]
            image.propagated_correction = propagated_corrections[image_index]
            # A corrected image is no longer streamed, so it loses its preview.
            image.result = replace(image.result, preview=run.job_result.images[image_index].preview)
            self._mark_synchronized(image_index)
        self._writer.write_overlay_video(run.job, self.image_results)
        self._write_model(names)

    def rename_classes(self, requested_names: Mapping[int, str]) -> None:
        """Rename the discovered classes in the manifest, the class maps and the model."""
        job = self.finished_run.job
        names = class_names.validate_class_names(job, requested_names)
        if names == self.manifest.classes:
            return
        with self.batch_updates():
            self.manifest = replace(self.manifest, classes=names)
            for image_index in self.segmented_indices:
                class_png = replace_class_names(self.read_snapshot(image_index).class_png, names)
                self._writer.write_result_file(self.get_entry(image_index).name, CLASSES_DIRECTORY, class_png)
                self._mark_synchronized(image_index)
            self._write_model(names)

    @contextmanager
    def batch_updates(self) -> Iterator[None]:
        """Modify many images, publish the changes, and make clients fetch all images again."""
        self.has_unpublished_changes = True
        yield
        self.reset_revision = next(_revision_counter)
        self.publish_changes()

    def publish_changes(self) -> None:
        """Publish the changed result files with the report and `run.json`, if there are any."""
        if not self.has_unpublished_changes:
            return
        digests = {image.result.name: image.mask_digest for image in self.images if image.mask_digest}
        self.manifest = replace(self.manifest, photos=tuple(self.image_results), sha256=digests)
        self._writer.publish_result(self.manifest)
        self.has_unpublished_changes = False

    def _mark_synchronized(self, image_index: int) -> None:
        """Record the image's files as up to date, under a new revision."""
        image = self.images[image_index]
        image.version = self.compute_version(image_index)
        image.revision = next(_revision_counter)
        image.correction = self.read_correction(image_index)

    def _read_optional_file(self, relative_path: str) -> bytes:
        """Return the contents of a file in the output directory, or empty bytes if it does not exist."""
        file = File.from_path(self._transaction.get_path(relative_path))
        return file.read_bytes() if file.exists() else b""

    def _compute_uncorrected_snapshot(self, image_index: int) -> MaskSnapshot:
        """Compute the image's mask from the run's input annotation alone."""
        annotation_type = self.get_entry(image_index).input_annotation.type
        seeds = self.finished_run.load_input_seeds(image_index)
        mask = self.finished_run.compute_mask(image_index, seeds, annotation_type)
        return self.create_snapshot(image_index, mask, annotation_type)

    def _is_mask_file_valid(self, image_index: int) -> bool:
        """Return whether the mask file matches its recorded digest, or was edited by the user."""
        name = self.get_entry(image_index).name
        digest = compute_file_digest(self._transaction.get_mask_path(name))
        if digest == self.images[image_index].mask_digest:
            return True
        return bool(digest) and not self._transaction.is_unmodified(get_relative_mask_path(name))

    def _is_snapshot_current(
        self, image_index: int, snapshot: MaskSnapshot, labels: CorrectedLabels | None
    ) -> bool:
        """Return whether `snapshot` has already been written, with any instances that `labels` specifies."""
        image = self.images[image_index]
        if image.result.label != snapshot.result.label:
            return False
        if image.mask_digest != snapshot.mask_digest or not self._is_mask_file_valid(image_index):
            return False
        current = self.read_snapshot(image_index)
        if labels and labels.instance_map is not None and current.instance_png != snapshot.instance_png:
            return False
        is_multiclass = len(self.get_class_names(image_index)) > 1
        return not is_multiclass or current.class_png == snapshot.class_png

    def _write_snapshot(self, image_index: int, snapshot: MaskSnapshot) -> None:
        """Make `snapshot` the image's result, and stage its files."""
        self.has_unpublished_changes = True
        # A snapshot from the undo history may predate a renaming of the classes.
        class_png = replace_class_names(snapshot.class_png, self.get_class_names(image_index))
        self._writer.write_snapshot(replace(snapshot, class_png=class_png))
        image = self.images[image_index]
        image.result = snapshot.result
        image.mask_digest = snapshot.mask_digest
        thumbnail_path = report.get_thumbnail_path(snapshot.result)
        if not self._transaction.get_path(thumbnail_path).exists():
            self._transaction.write_file(thumbnail_path, self.load_thumbnail(image_index))
        self._mark_synchronized(image_index)

    def _write_model(self, names: Mapping[int, str]) -> None:
        """Write the current run's model with the class `names`."""
        job = class_names.replace_class_names(self.finished_run.job, names)
        self._writer.write_model(job, self.finished_run.job_result)


def get_file_signature(*paths: Path) -> str:
    """Return a string that changes whenever one of the files is written, replaced or removed."""
    signatures = []
    for path in paths:
        if path.exists():
            stat_result = path.stat()
            signatures.append(f"{stat_result.st_ino}-{stat_result.st_mtime_ns}")
        else:
            signatures.append("-")
    return " ".join(signatures)


def _compute_file_mask_key(*file_contents: bytes) -> str:
    """Return a substitute for the record key of a mask that exists only as files."""
    return f"file-{_compute_digest(b''.join(file_contents))}"


def _compute_digest(data: bytes) -> str:
    """Return the hexadecimal SHA-256 of `data`."""
    return hashlib.sha256(data).hexdigest()
