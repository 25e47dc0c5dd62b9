"""The status, result and retained records of each run in a store. Nothing here contacts a cluster."""

import hashlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from cosegment.core.errors import CosegmentError, InvalidOptionError
from cosegment.core.schema import from_json_fields, get_stored_fields, stored_as, stored_type
from cosegment.pipeline.job import Job, JobResult
from cosegment.storage.filesystem.retry import RETRY_TIMEOUT_SECONDS, map_requests
from cosegment.storage.filesystem.urls import redact_url, redact_urls_in_text
from cosegment.storage.store.store import Store

logger = logging.getLogger("cosegment")

HEARTBEAT_INTERVAL_SECONDS = 1.0  # This is also the delay until a run notices its cancellation.
HEARTBEAT_TIMEOUT_SECONDS = (
    1.5 * RETRY_TIMEOUT_SECONDS
)  # A run writes no heartbeat while it retries the store.
LEASE_RENEWALS_PER_TIMEOUT = 10  # A lease survives several failed renewals.

LEASE_PREFIX = "user-"  # Names of the leases under runs/ start with this.
OUTPUT_DIRECTORY_PREFIX = "folder-"  # Names of the registered output directories under runs/ start with this.
RUN_RECORD_PREFIXES = ("job-", "needs-", "outcome-")  # With a run's ID, the keys of its own records.

RunState = Literal["waiting", "running", "done", "failed", "cancelled", "dead"]
ACTIVE_STATES = ("waiting", "running")


class RunCancelledError(CosegmentError):
    """The run was cancelled."""


class ClusterDisconnectedError(CosegmentError):
    """The connection to the scheduler was lost."""


@stored_type("RunStatus")
class RunStatus:
    """The status of a run.

    Attributes
    ----------
    id : str
        ID of the run.
    state : {"waiting", "running", "done", "failed", "cancelled", "dead"}
        A submitted run is "waiting" until a worker starts it, and "dead" if its heartbeat then times out.
    photos : int
        Number of images.
    started, heartbeat : float
        Times of the start and of the last heartbeat, in seconds since the epoch.
    stages : dict
        Completed and total task counts by stage.
    error : str or None
        Error message of a failed run.
    source : str or None
        Path or URL of the images, if they have one.
    """

    id: str = stored_as("id")
    state: RunState = stored_as("state")
    photos: int = stored_as("photos")
    started: float = stored_as("started")
    heartbeat: float = stored_as("heartbeat")
    stages: dict[str, tuple[int, int]] = stored_as("stages")
    error: str | None = stored_as("error", default=None)
    source: str | None = stored_as("source", default=None, added_in="0.2.0")


class RunRecorder:
    """Writes the status, the retained keys and the result of one run to the store."""

    def __init__(self, store: Store, status: RunStatus, is_submitted: bool) -> None:
        self.run_id = status.id
        self._store = store
        self._status = status
        self._is_submitted = is_submitted
        self._retained_keys: dict[str, None] = {}  # An ordered set.
        self._is_cancelled = False

    @classmethod
    def from_job(cls, job: Job, run_id: str | None = None) -> Self:
        """Register a new run of `job`, or resume recording the submitted run `run_id`."""
        store = Store.open(job.store_url, create=True)
        if run_id:
            run_status = replace(_get_status(store, run_id), state="running", error=None)
        else:
            run_status = _create_status(job)
        recorder = cls(store, run_status, is_submitted=bool(run_id))
        recorder._write_heartbeat()
        store.save(f"job-{recorder.run_id}", replace(job, store_url=""))
        recorder.retain_records(_list_input_keys(job))
        return recorder

    @contextmanager
    def keep_alive(self) -> Iterator[Self]:
        """Write heartbeats during the block, and the final status when it exits."""
        with self._record_failure(), _run_heartbeat(self._write_heartbeat, HEARTBEAT_INTERVAL_SECONDS):
            self.raise_if_cancelled()
            yield self
        self._write_heartbeat()

    @contextmanager
    def mark_waiting(self) -> Iterator[None]:
        """Set the state to "waiting". Unless the block fails, only a worker writes the status afterward."""
        self._status = replace(self._status, state="waiting")
        self._write_heartbeat()
        with self._record_failure():
            yield

    def retain_records(self, keys: Iterable[str]) -> None:
        """Protect the records with these keys from `prune_store`."""
        self._retained_keys.update(dict.fromkeys(keys))
        self._store.save(f"needs-{self.run_id}", tuple(self._retained_keys))

    def update_progress(self, stage: str, completed_count: int, total_count: int) -> None:
        """Set the task counts of `stage`, which the next heartbeat writes."""
        stages = self._status.stages | {stage: (completed_count, total_count)}
        self._status = replace(self._status, stages=stages)

    def record_result(self, result: JobResult) -> None:
        """Save the run's result, and set the state to "done"."""
        self._store.save(f"outcome-{self.run_id}", result)
        self._status = replace(self._status, state="done")

    def raise_if_cancelled(self) -> None:
        """Raise `RunCancelledError` if the last heartbeat found a cancellation request."""
        if self._is_cancelled:
            raise RunCancelledError(f"The run {self.run_id} was cancelled.")

    @contextmanager
    def _record_failure(self) -> Iterator[None]:
        """Write the state "cancelled" or "failed" if the block raises."""
        try:
            yield
        except BaseException as error:
            if self._is_submitted and isinstance(error, ClusterDisconnectedError):
                raise  # If only this worker is shutting down, another one resumes the run.
            if isinstance(error, RunCancelledError | KeyboardInterrupt):
                self._status = replace(self._status, state="cancelled", error=None)
            else:
                message = str(error) if isinstance(error, CosegmentError) else repr(error)
                self._status = replace(self._status, state="failed", error=redact_urls_in_text(message))
            with suppress(CosegmentError):
                self._write_heartbeat()
            raise

    def _write_heartbeat(self) -> None:
        """Write the status with the current time, and poll for cancellation."""
        run_status = replace(self._status, heartbeat=time.time())
        self._store.write_attributes(f"runs/{self.run_id}", get_stored_fields(run_status))
        self._is_cancelled = _is_cancelled(self._store, self.run_id)


@contextmanager
def acquire_store_lease(store_url: str) -> Iterator[None]:
    """Block `prune_store` outside a run too, while a command stores inputs or writes masks."""
    store = Store.open(store_url, create=True)
    lease_path = f"runs/{LEASE_PREFIX}{secrets.token_hex(8)}"

    def renew_lease() -> None:
        store.write_attributes(lease_path, {"heartbeat": time.time()})

    renew_lease()
    try:
        with _run_heartbeat(renew_lease, HEARTBEAT_TIMEOUT_SECONDS / LEASE_RENEWALS_PER_TIMEOUT):
            yield
    finally:
        with suppress(CosegmentError):  # A lease that cannot be removed expires.
            store.remove(lease_path)


def register_output_directory(store_url: str, output_directory: Path) -> None:
    """Record in a store that `output_directory` holds the results of one of its runs."""
    path = output_directory.resolve()
    digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    with suppress(CosegmentError):  # Fetching must also work without write permission.
        Store(store_url).write_attributes(f"runs/{OUTPUT_DIRECTORY_PREFIX}{digest}", {"path": str(path)})


def list_output_directories(store_url: str) -> list[Path]:
    """Return the output directories that are registered in a store."""
    entries = _read_entries(Store.open(store_url), OUTPUT_DIRECTORY_PREFIX)
    return [Path(attributes["path"]) for attributes in entries.values()]


def list_runs(store: str) -> list[RunStatus]:
    """Return the status of every run in the store at the path or URL `store`, oldest first."""
    return _list_statuses(Store.open(store))


def status(store: str, run: str | None = None) -> RunStatus:
    """Return the status of a run.

    Parameters
    ----------
    store : str
        Path or URL of the store.
    run : str, optional
        ID of the run. By default, the newest.

    Raises
    ------
    CosegmentError
        If the store has no such run.
    """
    return _get_status(Store.open(store), run)


def wait(
    store: str, run: str | None = None, on_change: Callable[[RunStatus], None] | None = None
) -> RunStatus:
    """Block until a run is no longer waiting or running, and return its final status.

    Parameters
    ----------
    store : str
        Path or URL of the store.
    run : str, optional
        ID of the run. By default, the newest.
    on_change : callable, optional
        Receives each `RunStatus` that differs from the previous one.
    """
    opened_store = Store.open(store)
    previous_status = None
    while True:
        run_status = _get_status(opened_store, previous_status.id if previous_status else run)
        if on_change and run_status != previous_status:
            on_change(run_status)
        if run_status.state not in ACTIVE_STATES:
            return run_status
        previous_status = run_status
        time.sleep(HEARTBEAT_INTERVAL_SECONDS / 2)


def cancel(store: str, run: str | None = None) -> RunStatus:
    """Cancel a run, wait until it stops, and return its final status. Computed records are kept.

    Parameters
    ----------
    store : str
        Path or URL of the store.
    run : str, optional
        ID of the run. By default, the newest.
    """
    opened_store = Store.open(store)
    run_status = _get_status(opened_store, run)
    # A dead run would otherwise resume when its cluster gets new workers.
    if run_status.state in (*ACTIVE_STATES, "dead"):
        opened_store.write_attributes(f"runs/{run_status.id}/cancel", {})
    return wait(store, run_status.id)


def load_finished_job(store_url: str, run_id: str | None = None) -> tuple[Job, JobResult]:
    """Load the job and the result of a run. Raise `CosegmentError` unless it is done.

    The default is the newest run or, if that has ended without a result, the last finished run of its images.
    """
    store = Store.open(store_url)
    run = _get_status(store, run_id)
    if not run_id and run.state not in ("done", *ACTIVE_STATES):
        run = _find_previous_result(store, run) or run
    if run.state != "done":
        predicate = {"running": "is still running", "failed": "has failed"}.get(run.state, f"is {run.state}")
        raise CosegmentError(f"The run {run.id} {predicate}, so it has no masks. {run.error or ''}".strip())
    job = replace(store.load(f"job-{run.id}"), store_url=store.url)
    return job, store.load(f"outcome-{run.id}")


def prune_store(store_url: str, keep: int | None = None, protected_run_ids: Collection[str] = ()) -> int:
    """Delete the records that no run retains.

    Parameters
    ----------
    store_url : str
        Path or URL of the store.
    keep : int, optional
        First delete all runs except this many of the newest, and as many of the newest finished ones.
    protected_run_ids : collection of str
        Runs to keep regardless of `keep`.

    Returns
    -------
    int
        Number of deleted records.

    Raises
    ------
    CosegmentError
        If `keep` is negative, or a run or command is using the store.
    """
    if keep is not None and keep < 0:
        raise InvalidOptionError("keep", "must be at least 0", keep)
    store = Store.open(store_url)
    # List the records first, so that those of a run that starts meanwhile are not deleted.
    record_keys = store.list_children("records")
    runs = _list_statuses(store)
    for run in runs:
        if run.state in ACTIVE_STATES:
            raise CosegmentError(
                f"The run {run.id} is using the store. Wait for it or cancel it, then prune."
            )
    leases = _read_entries(store, LEASE_PREFIX)
    if any(time.time() - lease["heartbeat"] <= HEARTBEAT_TIMEOUT_SECONDS for lease in leases.values()):
        raise CosegmentError("A run is using the store. Wait for it, then prune.")

    deleted_run_ids: set[str] = set()
    if keep is not None:
        # A failed run keeps the records from which it resumes, but it does not displace a finished one.
        finished_runs = [run for run in runs if run.state == "done"]
        kept_run_ids = {run.id for run in (*runs[::-1][:keep], *finished_runs[::-1][:keep])}
        deleted_run_ids = {run.id for run in runs}.difference(kept_run_ids, protected_run_ids)
    retained_keys: set[str] = set()
    for run in runs:
        if run.id in deleted_run_ids:
            continue
        retained_keys.update(prefix + run.id for prefix in RUN_RECORD_PREFIXES)
        if run.state == "done" or store.has_record(f"needs-{run.id}"):
            retained_keys.update(store.load(f"needs-{run.id}"))
    child_keys = map_requests(store.url, store.get_child_keys, retained_keys.intersection(record_keys))
    retained_keys.update(*child_keys)

    for name in (*deleted_run_ids, *leases):
        store.remove(f"runs/{name}")
    unused_paths = [f"records/{key}" for key in record_keys if key not in retained_keys]
    map_requests(store.url, store.remove, unused_paths)
    return len(unused_paths)


def _find_previous_result(store: Store, failed_run: RunStatus) -> RunStatus | None:
    """Return the newest finished run with the same source as `failed_run`, and log the substitution."""
    for run in reversed(_list_statuses(store)):
        if run.state == "done" and run.source == failed_run.source:
            logger.warning("The run %s did not finish, so the run %s is used.", failed_run.id, run.id)
            return run
    return None


def _create_status(job: Job) -> RunStatus:
    """Create the status of a new run. Its ID is the UTC start time with a random suffix."""
    now = time.time()
    run_id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{secrets.token_hex(3)}"
    return RunStatus(run_id, "running", len(job.entries), now, now, {}, source=job.request.photos)


def _list_input_keys(job: Job) -> list[str]:
    """Return the keys of the images, annotations and models that `job` refers to."""
    keys: list[str] = []
    for entry in job.entries:
        entry_keys = dict.fromkeys((entry.content_key, *entry.annotation.keys, *entry.input_annotation.keys))
        keys += filter(None, entry_keys)
    return [*keys, *job.model_keys.values(), *job.model_file_keys.values()]


@contextmanager
def _run_heartbeat(write_heartbeat: Callable[[], None], interval_seconds: float) -> Iterator[None]:
    """Call `write_heartbeat` periodically in a background thread during the block."""
    stop_event = threading.Event()

    def write_until_stopped() -> None:
        while not stop_event.wait(interval_seconds):
            with suppress(CosegmentError):  # The run itself fails if the store stays unreachable.
                write_heartbeat()

    thread = threading.Thread(target=write_until_stopped, name="cosegment heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _read_entries(store: Store, prefix: str) -> dict[str, dict[str, Any]]:
    """Return the attributes of each entry under runs/ whose name starts with `prefix`."""
    names = [name for name in store.list_children("runs") if name.startswith(prefix)]
    return {name: attributes for name in names if (attributes := store.read_attributes(f"runs/{name}"))}


def _list_statuses(store: Store) -> list[RunStatus]:
    """Return the status of every run, oldest first."""
    statuses = map_requests(store.url, lambda name: _read_status(store, name), store.list_children("runs"))
    return sorted(filter(None, statuses), key=lambda run: run.started)


def _get_status(store: Store, run_id: str | None) -> RunStatus:
    """Return the status of a run, by default the newest. Raise `CosegmentError` if there is none."""
    run_status = _read_status(store, run_id) if run_id else next(reversed(_list_statuses(store)), None)
    if run_status is None:
        description = f"run {run_id}" if run_id else "runs"
        raise CosegmentError(f"The store {redact_url(store.url)} has no {description}.")
    return run_status


def _read_status(store: Store, run_id: str) -> RunStatus | None:
    """Read a run's status and apply cancellation and the heartbeat timeout. None if it is not a run."""
    attributes = store.read_attributes(f"runs/{run_id}")
    if not attributes or attributes.get("id") != run_id:
        return None
    try:
        run_status = from_json_fields(RunStatus, attributes)
    except ValueError as error:
        raise CosegmentError(
            f"Cannot read the run {run_id} in the store {redact_url(store.url)}: {error}."
        ) from None
    if run_status.state == "waiting" and _is_cancelled(store, run_id):
        return replace(run_status, state="cancelled")
    if run_status.state == "running" and time.time() - run_status.heartbeat > HEARTBEAT_TIMEOUT_SECONDS:
        return replace(run_status, state="cancelled" if _is_cancelled(store, run_id) else "dead")
    return run_status


def _is_cancelled(store: Store, run_id: str) -> bool:
    """Return whether the store holds a cancellation request for a run."""
    return store.read_attributes(f"runs/{run_id}/cancel") is not None
