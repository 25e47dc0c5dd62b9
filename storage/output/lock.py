"""The interprocess lock of an output directory.

It is a lease on a marker file, because `flock` is missing or local to one node on Lustre and some NFS mounts.
"""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import filelock

from cosegment.core.errors import CosegmentError
from cosegment.storage.filesystem import write_log

logger = logging.getLogger("cosegment")

LEASE_FILE = f"{write_log.STATE_DIRECTORY}/lease"
# A lease expires this long after its last renewal, or at once if its holder died on the same host.
LEASE_DURATION_SECONDS = 30.0
LOCK_TIMEOUT_SECONDS = 1.0  # Longer than a review server holds the lock to load a new run.
LEASE_RENEWALS_PER_TIMEOUT = 4  # A contender sees a live holder renew before it times out.


class DirectoryLock:
    """A reentrant lock that all threads with the same object share.

    Parameters
    ----------
    path : Path
        The output directory.
    clean_up : callable
        Called after the outermost `acquire` and before the outermost `release`.
    """

    def __init__(self, path: Path, clean_up: Callable[[], None]) -> None:
        self._path = path
        self._clean_up = clean_up
        self._mutex = threading.Lock()
        self._hold_count = 0
        self._lease = filelock.SoftFileLease(
            path / LEASE_FILE,
            lease_duration=LEASE_DURATION_SECONDS,
            heartbeat_interval=LOCK_TIMEOUT_SECONDS / LEASE_RENEWALS_PER_TIMEOUT,
            thread_local=False,
        )

    @property
    def is_lost(self) -> bool:
        """Whether the lease has expired while it was held, as it can in a suspended process."""
        owner = self._lease.owner
        return self._lease.is_locked and (owner is None or owner.token != self._lease.token)

    def acquire(self) -> None:
        """Acquire the lock, or raise `CosegmentError` if a live process holds it."""
        with self._mutex:
            if not self._hold_count:
                self._acquire_lease()
                try:
                    self._clean_up()
                except BaseException:
                    self._lease.release()
                    raise
            self._hold_count += 1

    def release(self) -> None:
        """Undo one call of `acquire`."""
        with self._mutex:
            self._hold_count -= 1
            if self._hold_count:
                return
            try:
                if not self.is_lost:
                    self._clean_up()
            finally:
                self._lease.release()

    def _acquire_lease(self) -> None:
        """Acquire the lease. If its holder has stopped renewing it, wait for it to expire."""
        renewal_time = self._read_renewal_time()
        has_warned = False
        while True:
            with suppress(filelock.Timeout):
                self._lease.acquire(LOCK_TIMEOUT_SECONDS)
                return
            if renewal_time is None or self._read_renewal_time() != renewal_time:
                raise CosegmentError(
                    f"Another command is writing to {self._path}. "
                    "Wait for it to finish, or choose another output directory."
                )
            if not has_warned:
                logger.warning(
                    "%s is locked by a stopped command. Waiting up to %.0f s for the lock to expire.",
                    self._path,
                    LEASE_DURATION_SECONDS,
                )
            has_warned = True

    def _read_renewal_time(self) -> int | None:
        """Return the marker's modification time in nanoseconds, or None if there is no marker."""
        # Unlike `stat`, opening a file bypasses the attribute cache of NFS.
        with suppress(FileNotFoundError), (self._path / LEASE_FILE).open("rb") as stream:
            return os.fstat(stream.fileno()).st_mtime_ns
        return None
