"""Background thread that propagates corrections on a persistent Dask cluster."""

import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from cosegment.core.errors import CosegmentError
from cosegment.pipeline.runtime.run_registry import RunCancelledError
from cosegment.review.session import ReviewSession

logger = logging.getLogger("cosegment")


@dataclass(frozen=True)
class PropagationStatus:
    """Progress of the most recent propagation.

    Attributes
    ----------
    is_running : bool
        Whether it is in progress.
    completed_count, total_count : int
        Numbers of tasks, excluding those whose records were already in the store.
    error : str or None
        Error message, if it failed.
    """

    is_running: bool = False
    completed_count: int = 0
    total_count: int = 0
    error: str | None = None


class PropagationWorker:
    """Run one propagation at a time in a background thread.

    Entering the context warms up the session and starts its cluster in that thread.

    Parameters
    ----------
    session : ReviewSession
        Session whose corrections are propagated.

    Attributes
    ----------
    status : PropagationStatus
        Progress of the most recent propagation.
    """

    def __init__(self, session: ReviewSession) -> None:
        self.session = session
        self.status = PropagationStatus()
        self._executor = ThreadPoolExecutor(1, "cosegment review")
        self._shutdown_event = threading.Event()
        self._start_lock = threading.Lock()

    def __enter__(self) -> Self:
        # Errors are ignored here: they recur, and are reported, when a request needs the same resource.
        self._executor.submit(self.session.prefetch_records)
        self._executor.submit(self.session.cluster.get_client)
        return self

    def __exit__(self, *_: object) -> None:
        """Cancel a running task graph, but wait for masks that are being written."""
        self._shutdown_event.set()
        self._executor.shutdown(cancel_futures=True)

    def start_propagation(self, group: str | None) -> None:
        """Start propagating the corrections of `group`, or of all groups if it is None."""
        with self._start_lock:
            if self.status.is_running:
                raise CosegmentError("Corrections are already being applied. Apply again when that ends.")
            self.status = PropagationStatus(is_running=True)
            future = self._executor.submit(self._run_propagation, group)
            future.add_done_callback(self._record_completion)

    def _run_propagation(self, group: str | None) -> None:
        """Propagate the corrections of `group`, and publish the progress in `status`."""
        cached_counts: dict[str, int] = {}
        completed_counts: dict[str, int] = {}
        total_counts: dict[str, int] = {}

        def update_progress(stage: str, completed_count: int, total_count: int) -> None:
            if self._shutdown_event.is_set():
                raise RunCancelledError("The review server is shutting down.")
            # A stage's first report counts the tasks whose records were already in the store.
            cached_count = cached_counts.setdefault(stage, completed_count)
            completed_counts[stage] = completed_count - cached_count
            total_counts[stage] = total_count - cached_count
            self.status = PropagationStatus(
                is_running=True,
                completed_count=sum(completed_counts.values()),
                total_count=sum(total_counts.values()),
            )

        self.session.propagate_corrections(group, update_progress)

    def _record_completion(self, future: Future[None]) -> None:
        """Reset `status`, keeping the error of a failed `future`."""
        error = None if future.cancelled() else future.exception()
        if error is None:
            self.status = PropagationStatus()
            return
        if not isinstance(error, CosegmentError):
            logger.error("Applying the corrections failed: %r", error)
        self.status = PropagationStatus(error=str(error) or repr(error))
