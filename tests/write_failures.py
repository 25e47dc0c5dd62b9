"""Injection of a failure at any write to a directory."""

import errno
import os
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from cosegment.core.errors import CosegmentError
from cosegment.storage.output.directory import COMMITTED_DIRECTORY

WRITE_EVENTS = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "shutil.rmtree")
# The store has its own tests, and a real kill leaves a lease whose holder is known to be dead.
IGNORED_PATH_PARTS = ("store.zarr", "/lease")

_active_failures = []


class SimulatedKill(BaseException):
    """Unwinds the stack without being handled."""


@dataclass
class WriteFailure:
    """Fails every write under `root` after the first `write_limit`, so that no cleanup succeeds either."""

    root: str
    write_limit: float
    error: BaseException
    is_counting: bool
    write_count: int = 0

    @property
    def has_occurred(self):
        return self.write_count > self.write_limit


def _audit_write(event, arguments):
    if not _active_failures:
        return
    if event in WRITE_EVENTS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        (failure,) = _active_failures
        path = str(arguments[0])
        is_noop = event == "os.mkdir" and os.path.lexists(path)
        is_ignored = any(part in path for part in IGNORED_PATH_PARTS)
        failure.is_counting |= COMMITTED_DIRECTORY in path
        if failure.is_counting and path.startswith(failure.root) and not (is_noop or is_ignored):
            failure.write_count += 1
            if failure.has_occurred:
                raise failure.error


sys.addaudithook(_audit_write)


@contextmanager
def fail_writes(root, write_limit, is_kill=True, after_commit=False):
    """Simulate a kill, or else a full disk, after `write_limit` writes, and suppress the resulting error.

    With `after_commit`, the writes are counted from the first commit point on.
    """
    error = SimulatedKill() if is_kill else OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    failure = WriteFailure(str(root), write_limit, error, is_counting=not after_commit)
    _active_failures.append(failure)
    try:
        with suppress(SimulatedKill):
            yield failure
    except CosegmentError:
        if not failure.has_occurred:
            raise
    finally:
        _active_failures.clear()


def read_visible_files(directory):
    """Return the content of each file by relative path, except for the store and the state directory."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and {".cosegment", "store.zarr"}.isdisjoint(path.parts)
    }
