"""Replacement of many files of an output directory, either all of them or none.

New files are staged under `.cosegment/`, together with a journal that lists them and the files to remove.
Renaming the staging directory is the commit point. If the process is killed before it, the next writer
deletes the staged files. If it is killed after it, the next access replays the journal.
"""

import json
import os
import uuid
from pathlib import Path

from cosegment.core.errors import CosegmentError
from cosegment.storage.filesystem import write_log
from cosegment.storage.output.directory import (
    COMMITTED_DIRECTORY,
    JOURNAL_FILE,
    STAGING_PREFIX,
    OutputDirectory,
    compute_file_digest,
    translate_write_errors,
)


class OutputTransaction(OutputDirectory):
    """A view of an output directory whose writes and removals take effect together, in `commit`.

    `get_path` and the methods that read files reflect the pending changes. `move_file` is not deferred.
    Hold the directory's lock from the first change until `commit`: releasing it discards the staged files.

    A file that is removed and then written is absent while the other files are replaced. This suits a file
    that marks a set of files as complete.

    Parameters
    ----------
    output_directory : OutputDirectory
        The directory to change.
    """

    def __init__(self, output_directory: OutputDirectory) -> None:
        self.path = output_directory.path
        self._log = output_directory._log
        self._lock = output_directory._lock
        self._output_directory = output_directory
        self._staging_path = self.path / write_log.STATE_DIRECTORY / f"{STAGING_PREFIX}{uuid.uuid4().hex}"
        self._staged_digests: dict[str, str] = {}  # By relative path, in order of writing.
        self._removed_paths: set[str] = set()

    def get_path(self, relative_path: str) -> Path:
        """Return the path from which the pending content of a file can be read."""
        if self._is_pending(relative_path):
            return self._staging_path / relative_path
        return super().get_path(relative_path)

    def remove_file(self, relative_path: str) -> None:
        """Remove a generated file on `commit`."""
        self._resolve_path(relative_path)  # A path outside the directory must not reach the journal.
        self._unstage_file(relative_path)
        if self._is_generated(relative_path):
            self._removed_paths.add(relative_path)

    def is_unmodified(self, relative_path: str) -> bool:
        """Return whether a file is staged, or remains with the content that Cosegment last wrote to it."""
        if self._is_pending(relative_path):
            return relative_path in self._staged_digests
        return super().is_unmodified(relative_path)

    def list_generated_files(self, *relative_paths: str) -> list[str]:
        """Return the sorted paths at or under `relative_paths` of the generated files after `commit`."""
        prefixes = tuple(f"{path}/" for path in relative_paths)
        staged_paths = {path for path in list(self._staged_digests) if f"{path}/".startswith(prefixes)}
        remaining_paths = set(super().list_generated_files(*relative_paths)) - self._removed_paths
        return sorted(staged_paths | remaining_paths)

    def commit(self) -> None:
        """Apply the pending changes. The transaction is then empty, and can be used again.

        Raises
        ------
        CosegmentError
            If a write fails. Either nothing has changed, or the next access completes the changes.
        """
        if not (self._staged_digests or self._removed_paths):
            return
        # An index such as yolo/data.yaml is nearer to the root than the files that it lists.
        removed_paths = sorted(self._removed_paths, key=lambda path: (path.count("/"), path))
        journal = {"removed": removed_paths, "written": self._staged_digests}
        with self._log.mutex, translate_write_errors(self.path):
            self._check_committable()
            self._staging_path.mkdir(parents=True, exist_ok=True)
            (self._staging_path / JOURNAL_FILE).write_text(json.dumps(journal))
            self._replay_journal()
            self._staging_path.rename(self.path / COMMITTED_DIRECTORY)
            self._staged_digests = {}
            self._removed_paths = set()
            self._replay_journal()

    def _replay_journal(self) -> None:
        """Apply the committed transaction to the directory itself, not to this view."""
        self._output_directory._replay_journal()

    def _check_committable(self) -> None:
        """Raise `CosegmentError` if the journal could not be replayed to its end."""
        has_staged_files = all((self._staging_path / path).exists() for path in self._staged_digests)
        if self._lock.is_lost or not has_staged_files:
            raise CosegmentError(
                f"{self.path} was not changed, because this command lost its lock on it. Repeat the command."
            )
        changed_paths = (*self._staged_digests, *self._removed_paths)
        for directory in {(self.path / path).parent for path in changed_paths}:
            existing_path = next(filter(os.path.lexists, (directory, *directory.parents)))
            if not (existing_path.is_dir() and os.access(existing_path, os.W_OK | os.X_OK)):
                raise CosegmentError(f"{existing_path}: cannot be written: not a writable directory")

    def _store_file(self, temporary_path: Path, digest: str, relative_path: str) -> None:
        """Stage `temporary_path`, unless the directory already has its content."""
        self._unstage_file(relative_path)
        is_generated = self._is_generated(relative_path)
        is_retained = relative_path not in self._removed_paths
        if compute_file_digest(self.path / relative_path) != digest:
            self._check_replaceable(relative_path)
        elif not is_generated or (is_retained and digest in self._log.get_digests(relative_path)):
            return
        staged_path = self._staging_path / relative_path
        staged_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.replace(staged_path)
        self._staged_digests[relative_path] = digest

    def _unstage_file(self, relative_path: str) -> None:
        """Delete the staged content of a file, if it has any."""
        if self._staged_digests.pop(relative_path, None):
            with translate_write_errors(self.path / relative_path):
                (self._staging_path / relative_path).unlink()

    def _is_pending(self, relative_path: str) -> bool:
        """Return whether `commit` will write or remove a file."""
        return relative_path in self._staged_digests or relative_path in self._removed_paths
