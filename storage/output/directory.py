"""The layout of the output directory, and atomic writes that never destroy a user's file."""

import hashlib
import io
import itertools
import json
import logging
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from cosegment.core.errors import CosegmentError
from cosegment.storage.annotations.raster import read_raster
from cosegment.storage.filesystem import write_log
from cosegment.storage.filesystem.files import File, PathLike
from cosegment.storage.images.codecs import encode_image, open_image
from cosegment.storage.output.lock import DirectoryLock

logger = logging.getLogger("cosegment")

MANIFEST_FILE = "run.json"
UNFINISHED_MARKER_FILE = "UNFINISHED.txt"  # Stands in for the manifest while the result is incomplete.
UNFINISHED_MARKER_TEXT = (
    b"A run is writing this directory, or was stopped. To resume it, repeat its command.\n"
)
OVERLAY_FILE = "overlay.mp4"
BACKUP_DIRECTORY = "edited"  # Receives a file that the user modified, before it is replaced or removed.

# Results, with one file per image.
MASKS_DIRECTORY = "masks"
CLASSES_DIRECTORY = "classes"
INSTANCES_DIRECTORY = "instances"
RESULT_DIRECTORIES = (MASKS_DIRECTORY, CLASSES_DIRECTORY, INSTANCES_DIRECTORY)

# Exports with one file per image or instance.
CUTOUTS_DIRECTORY = "cutouts"
SOFT_MASKS_DIRECTORY = "soft"
INSTANCE_SEPARATOR = "-obj"  # Separates the image name from the instance ID in a cutout's file name.

# Exports that depend on all masks.
COCO_FILE = "coco.json"
COCO_DIRECTORY = "coco"
COCO_UPRIGHT_DIRECTORY = "coco_upright"
YOLO_DIRECTORY = "yolo"
LABELME_DIRECTORY = "labelme"
VOC_DIRECTORY = "voc"
DATASET_EXPORT_PATHS = (
    COCO_FILE,
    COCO_DIRECTORY,
    COCO_UPRIGHT_DIRECTORY,
    YOLO_DIRECTORY,
    LABELME_DIRECTORY,
    VOC_DIRECTORY,
)
IMAGE_TABLE_FILE = "masks.csv"
INSTANCE_TABLE_FILE = "objects.csv"
TABLE_FILES = (IMAGE_TABLE_FILE, INSTANCE_TABLE_FILE)

EXPORT_PATHS = (CUTOUTS_DIRECTORY, SOFT_MASKS_DIRECTORY, *DATASET_EXPORT_PATHS, *TABLE_FILES)

MAX_LABEL_VALUE = 16  # A mask without a larger value holds IDs, such as 0 and 1, and not gray levels.

# The files of an `OutputTransaction`.
STAGING_PREFIX = "staging-"  # Starts the name of anything in the state directory that is not yet committed.
COMMITTED_DIRECTORY = f"{write_log.STATE_DIRECTORY}/committed"
JOURNAL_FILE = ".journal.json"  # Within a staging directory, or COMMITTED_DIRECTORY.


def get_relative_mask_path(name: str, directory: str = MASKS_DIRECTORY) -> str:
    """Return the path of image `name`'s PNG file in `directory`, relative to the output directory."""
    return f"{directory}/{name}.png"


def encode_mask(mask: np.ndarray) -> bytes:
    """Encode a boolean mask of shape (H, W) as an 8-bit PNG with the values 0 and 255."""
    return encode_image(mask.view(np.uint8) * np.uint8(255))


def decode_mask(data: bytes, display_path: str) -> np.ndarray:
    """Decode a mask file, as any editor saves it, to a boolean array of shape (H, W).

    Black and transparent pixels are background. `display_path` is used in error messages.
    """
    with open_image(io.BytesIO(data), display_path) as image:
        raster = read_raster(image, display_path)
    is_gray = raster.palette is None and raster.values.ndim == 2
    brightness = raster.values if is_gray else raster.to_rgb().max(axis=2)
    if raster.alpha is not None:
        brightness = brightness * raster.compute_opaque_mask()
    max_value = brightness.max()
    return brightness > (max_value // 2 if max_value > MAX_LABEL_VALUE else 0)


class OutputDirectory:
    """A local directory in which only files that Cosegment generated are replaced or removed.

    The write log identifies generated files. One that the user has modified is moved to `edited/` first.
    Methods take POSIX paths relative to the directory, and raise `CosegmentError` if a write fails.
    Each write takes effect at once. Use an `OutputTransaction` to change several files together.

    Parameters
    ----------
    path : path-like
        Local path of the directory. It is created on the first write.
    """

    def __init__(self, path: PathLike) -> None:
        if "://" in os.fspath(path):
            raise CosegmentError("The output directory must be a local path, not a URL.")
        self.path = Path(path).expanduser()
        self._log = write_log.WriteLog(self.path)
        self._lock = DirectoryLock(self.path, partial(_delete_staged_files, self.path))

    @contextmanager
    def lock(self, create: bool = True) -> Iterator[None]:
        """Hold the directory's interprocess write lock, and first complete any interrupted commit.

        All threads that use this object share the lock.

        Parameters
        ----------
        create : bool, optional
            If False, the path must already be an output directory.

        Raises
        ------
        CosegmentError
            If another writer holds the lock, or `create` is False and the directory has no run.
        """
        marker_names = (write_log.STATE_DIRECTORY, MANIFEST_FILE)
        if not create and not any(os.path.lexists(self.path / name) for name in marker_names):
            cause = f"it has no {MANIFEST_FILE}" if os.path.lexists(self.path) else "no such directory"
            raise CosegmentError(f"{self.path}: no finished run ({cause})")
        with translate_write_errors(self.path):
            self._lock.acquire()
        try:
            self._replay_journal()
            yield
        finally:
            with translate_write_errors(self.path):
                self._lock.release()

    def complete_commit(self) -> None:
        """Wait for a commit that is in progress, or complete an interrupted one. Call it before reading."""
        journal_path = self.path / COMMITTED_DIRECTORY / JOURNAL_FILE
        if not journal_path.exists():
            return
        try:
            with self.lock():
                pass
        except CosegmentError:
            # A writer may keep the lock after its commit.
            if journal_path.exists():
                raise

    def check_writable(self, relative_paths: Iterable[str]) -> None:
        """Raise `CosegmentError` before a run if `relative_paths` could not be written after it."""
        self._read_log()
        for relative_path in relative_paths:
            self._check_replaceable(relative_path)
        with translate_write_errors(self.path), self._reserve_temporary_path() as probe_path:
            probe_path.write_bytes(b"probe")

    @contextmanager
    def write_atomically(self, relative_path: str) -> Iterator[Path]:
        """Yield a temporary path, and move it to `relative_path` if the block raises no exception."""
        path = self._resolve_path(relative_path)
        with translate_write_errors(path), self._reserve_temporary_path() as temporary_path:
            yield temporary_path
            self._store_file(temporary_path, compute_file_digest(temporary_path), relative_path)

    def write_file(self, relative_path: str, data: bytes | memoryview) -> None:
        """Write `data` atomically. A file that already has this content is left untouched."""
        path = self._resolve_path(relative_path)
        digest = hashlib.sha256(data).hexdigest()
        with translate_write_errors(path), self._reserve_temporary_path() as temporary_path:
            temporary_path.write_bytes(data)
            self._store_file(temporary_path, digest, relative_path)

    def remove_file(self, relative_path: str) -> None:
        """Remove a file if it is in the write log, and any parent directories that become empty."""
        path = self._resolve_path(relative_path)
        if self._is_generated(relative_path):
            with translate_write_errors(path):
                self._back_up_if_modified(relative_path)
                path.unlink(missing_ok=True)
                self._unregister_file(relative_path)

    def move_file(self, source: str, destination: str) -> None:
        """Move a file to an unused path, and preserve whether it is generated or belongs to the user."""
        source_path = self._resolve_path(source)
        destination_path = self._resolve_path(destination)
        with translate_write_errors(destination_path):
            if os.path.lexists(destination_path):
                raise _make_conflict_error(destination_path)
            destination_path.parent.mkdir(parents=True, exist_ok=True)
            digest = compute_file_digest(source_path) if self.is_unmodified(source) else ""
            self._log.append_entry(destination, digest)
            source_path.rename(destination_path)
            self._unregister_file(source)

    def move_to_backup(self, relative_path: str, reason: str) -> None:
        """Move a file to an unused path under `edited/`, and log a warning that includes `reason`."""
        preferred_path = PurePosixPath(BACKUP_DIRECTORY, relative_path)
        backup_path = preferred_path
        suffix_numbers = itertools.count(2)
        while os.path.lexists(self.path / backup_path):
            backup_path = preferred_path.with_stem(f"{preferred_path.stem}-{next(suffix_numbers)}")
        self.move_file(relative_path, str(backup_path))
        logger.warning(
            "%s %s, so it was moved to %s", self.path / relative_path, reason, self.path / backup_path
        )

    def register_user_file(self, relative_path: str) -> None:
        """Allow a user's file to be replaced or removed. It counts as modified, so it is backed up first."""
        self._read_log()
        if relative_path not in self._log and os.path.lexists(self.path / relative_path):
            with translate_write_errors(self.path):
                self._log.append_entry(relative_path)

    def is_unmodified(self, relative_path: str) -> bool:
        """Return whether a file has the content that Cosegment last wrote to it."""
        self._read_log()
        return compute_file_digest(self.path / relative_path) in self._log.get_digests(relative_path)

    def list_generated_files(self, *relative_paths: str) -> list[str]:
        """Return the sorted paths of the generated files, modified or not, at or under `relative_paths`."""
        self._read_log()
        prefixes = tuple(f"{path}/" for path in relative_paths)
        logged_paths = (path for path in self._log.list_paths() if f"{path}/".startswith(prefixes))
        return sorted(path for path in logged_paths if os.path.lexists(self.path / path))

    def prune_directory(self, directory: str, kept_paths: Iterable[str]) -> None:
        """Remove the generated files under `directory`, except for `kept_paths`."""
        stale_paths = set(self.list_generated_files(directory)).difference(kept_paths)
        for relative_path in sorted(stale_paths):
            self.remove_file(relative_path)

    def replace_directory(self, directory: str, files: Iterable[tuple[str, bytes]], suffix: str = "") -> Path:
        """Replace the generated files under a subdirectory. Call it on an `OutputTransaction`.

        All old files are removed before the first new one appears, so that no reader sees both.

        Parameters
        ----------
        directory : str
            Relative path of the subdirectory.
        files : iterable of (str, bytes)
            Path, relative to the output directory, and content of each file.
        suffix : str, optional
            Replace only the files whose names end with this.

        Returns
        -------
        Path
            Full path of the subdirectory.
        """
        old_paths = {path for path in self.list_generated_files(directory) if path.endswith(suffix)}
        for relative_path in old_paths:
            self.remove_file(relative_path)
        for relative_path, data in files:
            self.write_file(relative_path, data)
        return self.path / directory

    def prune_masks(self, names: Iterable[str]) -> None:
        """Remove the masks, label maps, cutouts and soft masks of all images that are not in `names`."""
        kept_names = set(names)
        for directory in RESULT_DIRECTORIES:
            self.prune_directory(directory, (get_relative_mask_path(name, directory) for name in kept_names))
        for directory in (CUTOUTS_DIRECTORY, SOFT_MASKS_DIRECTORY):
            self.prune_directory(directory, self._list_image_exports(kept_names, directory))

    def invalidate_exports(
        self, names: Collection[str], include_tables: bool = False, kept_paths: Collection[str] = ()
    ) -> None:
        """Remove stale exports, and log a warning if there were any.

        Parameters
        ----------
        names : collection of str
            Images that changed, or whose masks changed.
        include_tables : bool, optional
            Remove the CSV tables even if `names` is empty, because their metrics changed.
        kept_paths : collection of str, optional
            Files to keep, because the user has edited them and the run reads them as annotations.
        """
        stale_exports: list[str] = []
        if names:
            stale_exports += DATASET_EXPORT_PATHS
        if names or include_tables:
            stale_exports += TABLE_FILES
        stale_paths = self.list_generated_files(*stale_exports)
        stale_paths += self._list_image_exports(set(names), CUTOUTS_DIRECTORY, SOFT_MASKS_DIRECTORY)
        stale_paths = sorted(set(stale_paths).difference(kept_paths))
        for relative_path in stale_paths:
            self.remove_file(relative_path)
        if stale_paths:
            export_names = sorted({relative_path.partition("/")[0] for relative_path in stale_paths})
            logger.warning(
                "Removed outdated exports from %s: %s. Export again.", self.path, ", ".join(export_names)
            )

    def get_path(self, relative_path: str) -> Path:
        """Return the full path from which a file is read."""
        return self._resolve_path(relative_path)

    def get_mask_path(self, name: str) -> Path:
        """Return the full path of the mask of image `name`."""
        return self.get_path(get_relative_mask_path(name))

    def read_mask(self, name: str) -> np.ndarray:
        """Read the mask of image `name` as a boolean array of shape (H, W)."""
        file = File.from_path(self.get_mask_path(name))
        return decode_mask(file.read_bytes(), file.display_path)

    def _list_image_exports(self, names: set[str], *directories: str) -> list[str]:
        """Return the generated files under `directories` for the images `names` or their instances."""
        matching_paths = []
        for relative_path in self.list_generated_files(*directories):
            stem = relative_path.partition("/")[2].rpartition(".")[0]
            if stem in names or stem.rpartition(INSTANCE_SEPARATOR)[0] in names:
                matching_paths.append(relative_path)
        return matching_paths

    def _resolve_path(self, relative_path: str) -> Path:
        """Return the full path, or raise `CosegmentError` if it would escape the directory."""
        path = self.path / relative_path
        is_normalized = "\0" not in relative_path and {"", ".", ".."}.isdisjoint(relative_path.split("/"))
        if is_normalized and Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(self.path)):
            return path
        raise CosegmentError(f"{relative_path!r} is outside the output directory {self.path}")

    @contextmanager
    def _reserve_temporary_path(self) -> Iterator[Path]:
        """Yield a unique path in the state directory, and delete any file there afterward."""
        temporary_path = self.path / write_log.STATE_DIRECTORY / f"{STAGING_PREFIX}{uuid.uuid4().hex}.part"
        temporary_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
        finally:
            temporary_path.unlink(missing_ok=True)

    def _is_generated(self, relative_path: str) -> bool:
        """Return whether a file exists and is in the write log."""
        self._read_log()
        return relative_path in self._log and os.path.lexists(self.path / relative_path)

    def _check_replaceable(self, relative_path: str) -> None:
        """Raise `CosegmentError` if a user's file is at `relative_path`."""
        path = self._resolve_path(relative_path)
        if os.path.lexists(path) and relative_path not in self._log:
            raise _make_conflict_error(path)

    def _store_file(self, temporary_path: Path, digest: str, relative_path: str) -> None:
        """Rename `temporary_path` to `relative_path` unless their contents are equal, and log `digest`."""
        old_digest = compute_file_digest(self.path / relative_path)
        with self._log.mutex:
            self._read_log()
            if old_digest != digest:
                self._check_replaceable(relative_path)
                self._replace_file(temporary_path, digest, relative_path)
            if relative_path in self._log:
                self._log.append_entry(relative_path, digest)

    def _replace_file(self, source_path: Path, digest: str, relative_path: str) -> None:
        """Rename `source_path` to `relative_path`, and first back up a user's content that would be lost."""
        path = self._resolve_path(relative_path)
        old_digest = compute_file_digest(path)
        if os.path.lexists(path) and old_digest not in (digest, *self._log.get_digests(relative_path)):
            self.move_to_backup(relative_path, "had been edited")
            old_digest = ""
        path.parent.mkdir(parents=True, exist_ok=True)
        # Log both digests, so that either version counts as generated if the process is killed.
        self._log.append_entry(relative_path, old_digest, digest)
        source_path.replace(path)

    def _replay_journal(self) -> None:
        """Apply the committed transaction, if there is one. Each step can be repeated after a kill."""
        committed_path = self.path / COMMITTED_DIRECTORY
        journal_path = committed_path / JOURNAL_FILE
        with self._log.mutex, translate_write_errors(self.path):
            if journal_path.exists():
                journal = json.loads(journal_path.read_bytes())
                self._apply_changes(journal["removed"], journal["written"])
                journal_path.unlink()
            if committed_path.exists():
                shutil.rmtree(committed_path)

    def _apply_changes(self, removed_paths: list[str], written_digests: dict[str, str]) -> None:
        """Remove `removed_paths`, then move each file of `written_digests` out of COMMITTED_DIRECTORY."""
        committed_path = self.path / COMMITTED_DIRECTORY
        self._read_log()
        if MANIFEST_FILE in removed_paths:
            self.write_file(UNFINISHED_MARKER_FILE, UNFINISHED_MARKER_TEXT)
        for relative_path in removed_paths:
            is_replaced = relative_path in written_digests and not (committed_path / relative_path).exists()
            if not is_replaced:
                self.remove_file(relative_path)
        for relative_path, digest in written_digests.items():
            with translate_write_errors(self.path / relative_path):
                if (committed_path / relative_path).exists():
                    self._replace_file(committed_path / relative_path, digest, relative_path)
                self._log.append_entry(relative_path, digest)
        if MANIFEST_FILE in written_digests:
            self.remove_file(UNFINISHED_MARKER_FILE)

    def _back_up_if_modified(self, relative_path: str) -> None:
        """Move a file to `edited/` if its content is not what Cosegment last wrote."""
        if os.path.lexists(self.path / relative_path) and not self.is_unmodified(relative_path):
            self.move_to_backup(relative_path, "had been edited")

    def _unregister_file(self, relative_path: str) -> None:
        """Log a file's removal, so that a restored copy belongs to the user, and delete empty parents."""
        if relative_path in self._log:
            self._log.append_entry(relative_path)
        with suppress(OSError):
            for directory in PurePosixPath(relative_path).parents[:-1]:
                (self.path / directory).rmdir()

    def _read_log(self) -> None:
        """Read the entries that any process has appended to the write log."""
        with translate_write_errors(self.path):
            self._log.read_new_entries()


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of a file, or an empty string if `path` is not a file."""
    if not path.is_file():
        return ""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _delete_staged_files(output_path: Path) -> None:
    """Delete what a failed or killed writer has left uncommitted."""
    with suppress(OSError):
        for path in (output_path / write_log.STATE_DIRECTORY).glob(f"{STAGING_PREFIX}*"):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def _make_conflict_error(path: Path) -> CosegmentError:
    """Return the error for a user's file at a path that must be written."""
    return CosegmentError(
        f"{path} was not written by Cosegment. Move it, or choose another output directory."
    )


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to a `CosegmentError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise CosegmentError(f"{path}: cannot be written: {error.strerror or error}") from error
