"""Submission of tasks to Dask in bounded windows, and polling for their results."""

import logging
import secrets
import time
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from importlib.metadata import version
from itertools import batched, pairwise
from math import isqrt

import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task as DaskTask
from dask.task_spec import TaskRef
from dask.typing import Key
from dask.utils import key_split
from distributed import Client, Future, KilledWorker, as_completed
from distributed.comm import CommClosedError
from toolz import groupby

from cosegment.core.errors import CosegmentError, format_option
from cosegment.pipeline.runtime.device_placement import (
    GPU_RESOURCE_REQUEST,
    DevicePlacement,
    NoGpuWorkerError,
    list_gpu_workers,
)
from cosegment.pipeline.runtime.run_registry import ClusterDisconnectedError
from cosegment.pipeline.runtime.worker import (
    RunContext,
    TaskStats,
    describe_version_mismatch,
    execute_batch,
    validate_worker_async,
)
from cosegment.pipeline.stage import Task

# Polling takes CPU time from local workers, so the interval is long until few batches remain.
MIN_POLL_SECONDS = 0.02
MAX_POLL_SECONDS = 0.25
POLL_SECONDS_PER_TASK = 0.01
# The interval is at most this fraction of the elapsed time, because many workers finish short runs quickly.
POLL_ELAPSED_FRACTION = 0.04
MAX_GPU_TASKS_PER_BATCH = 4  # This many tasks keep one core busy while the GPU works.
WINDOW_TASKS_PER_THREAD = 256  # This is seconds of work, even if each task only decodes an image.
GPU_WORKER_TIMEOUT_SECONDS = 60.0  # Time allowed for a lost GPU worker to be replaced.
WORKER_TIMEOUT_SECONDS = 300.0  # Time allowed without any worker; enough to requeue a job or restart a pod.
WORKER_CHECK_INTERVAL_SECONDS = 2.0

logger = logging.getLogger("cosegment")

type TaskBatch = tuple[Task, ...]
type Dependencies = Mapping[str, Sequence[str]]  # The keys that each task waits for, by task key.


@contextmanager
def translate_connection_errors(client: Client) -> Iterator[None]:
    """Convert Dask's various errors for a lost scheduler to `ClusterDisconnectedError`."""
    try:
        yield
    except Exception as error:
        if client.status == "running" and not isinstance(error, CancelledError | CommClosedError):
            raise
        raise ClusterDisconnectedError(
            "The connection to the scheduler was lost, or it dropped the run. Run again to resume."
        ) from None


def check_workers(client: Client, context: RunContext) -> None:
    """Raise `CosegmentError` if the cluster has a different release, or cannot reach the store."""
    try:
        scheduler_version = client.run_on_scheduler(version, "cosegment")
    except ImportError:
        raise CosegmentError(
            "The scheduler does not have Cosegment, which it needs to deserialize the graph."
        ) from None
    for address, worker_version in client.run(version, "cosegment", on_error="return").items():
        if mismatch := describe_version_mismatch(worker_version, context.client_version):
            raise CosegmentError(f"The worker at {address} {mismatch}")
    if mismatch := describe_version_mismatch(scheduler_version, context.client_version):
        raise CosegmentError(f"The scheduler {mismatch}")
    for address, error in client.run(validate_worker_async, context, on_error="return").items():
        if isinstance(error, CosegmentError):  # Other errors come from workers that are shutting down.
            raise CosegmentError(f"The worker at {address} cannot reach the store. {error}")


def run_tasks(
    client: Client,
    context: RunContext,
    tasks: Sequence[Task],
    dependencies: Dependencies,
    placement: DevicePlacement,
) -> Generator[list[tuple[Task, TaskStats | None]]]:
    """Run topologically sorted tasks. Each window is submitted while the previous one is still running.

    Yields
    ------
    list of (Task, TaskStats or None)
        Several times a second, the newly finished tasks with the results of `execute_task`.
    """
    segments = deque(split_independent_tasks(tasks, dependencies))
    completed = as_completed(loop=client.loop)
    pending: dict[Key, tuple[Future, TaskBatch]] = {}
    start_time = time.monotonic()
    last_gpu_check_time = start_time
    needs_gpu_workers = bool(placement.gpu_names) and placement.uses_worker_resources
    worker_monitor = _WorkerMonitor(client)
    window_size = 1
    try:
        while segments or pending:
            while segments and sum(len(batch) for _, batch in pending.values()) < window_size:
                thread_count = max(sum(client.nthreads().values()), 1)
                window_size = WINDOW_TASKS_PER_THREAD * thread_count
                window: list[Task] = []
                while segments and len(window) < window_size:
                    window += segments.popleft()
                batches = batch_tasks(window, dependencies, thread_count, bool(placement.gpu_names))
                futures = _submit_batches(client, context, batches, dependencies, placement)
                for future, batch in zip(futures, batches, strict=True):
                    pending[future.key] = (future, batch)
                completed.update(futures)

            time.sleep(_compute_poll_interval(len(pending), time.monotonic() - start_time))
            finished_futures = completed.next_batch(block=False)
            results = client.gather(finished_futures) if finished_futures else []
            finished_tasks: list[tuple[Task, TaskStats | None]] = []
            for future, task_stats in zip(finished_futures, results, strict=True):
                _, batch = pending.pop(future.key)
                finished_tasks += zip(batch, task_stats, strict=True)
            yield finished_tasks

            worker_monitor.check_worker_count()
            if needs_gpu_workers and time.monotonic() - last_gpu_check_time > GPU_WORKER_TIMEOUT_SECONDS:
                has_gpu_tasks = any(batch[0].stage.supports_gpu for _, batch in pending.values())
                if has_gpu_tasks and not list_gpu_workers(client):
                    option = format_option("device", "gpu")
                    raise NoGpuWorkerError(
                        f"{option}: every worker with a GPU has left. Run again to resume."
                    )
                last_gpu_check_time = time.monotonic()
    except KilledWorker as error:
        raise CosegmentError(
            f"Several workers died in the stage {key_split(error.task)}, possibly from running out of memory."
        ) from None
    finally:
        for future, _ in pending.values():
            future.release()


class _WorkerMonitor:
    """Detects that a cluster has lost all its workers, in which case Dask would wait indefinitely."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._last_check_time = time.monotonic()
        self._empty_since: float | None = None

    def check_worker_count(self) -> None:
        """Log a warning when no worker is left, and raise `CosegmentError` after the timeout."""
        now = time.monotonic()
        if now - self._last_check_time < WORKER_CHECK_INTERVAL_SECONDS:
            return
        self._last_check_time = now
        if self._client.nthreads():
            self._empty_since = None
        elif self._empty_since is None:
            self._empty_since = now
            logger.warning(
                "The cluster has no workers left. Waiting up to %g s for one.", WORKER_TIMEOUT_SECONDS
            )
        elif now - self._empty_since > WORKER_TIMEOUT_SECONDS:
            raise CosegmentError(
                f"The cluster has had no workers for {WORKER_TIMEOUT_SECONDS:g} s. "
                "Start a worker, and run again to resume."
            )


def _compute_poll_interval(pending_count: int, elapsed_seconds: float) -> float:
    """Return the seconds to sleep before the next poll, with `pending_count` batches in flight."""
    interval = min(POLL_SECONDS_PER_TASK * pending_count, POLL_ELAPSED_FRACTION * elapsed_seconds)
    return float(np.clip(interval, MIN_POLL_SECONDS, MAX_POLL_SECONDS))


def _submit_batches(
    client: Client,
    context: RunContext,
    batches: Sequence[TaskBatch],
    dependencies: Dependencies,
    placement: DevicePlacement,
) -> list[Future]:
    """Submit batches as one Dask graph, with a lower priority than earlier submissions."""
    # Dask displays a key's prefix. The random token prevents runs from sharing or cancelling tasks.
    token = secrets.token_hex(16)
    batches_by_key = {(f"{batch[0].stage.name}-{token}", index): batch for index, batch in enumerate(batches)}
    dask_keys = {task.key: dask_key for dask_key, batch in batches_by_key.items() for task in batch}
    dask_tasks = {}
    resources: dict[object, dict[str, float]] = defaultdict(dict)
    for dask_key, batch in batches_by_key.items():
        use_gpu = bool(placement.gpu_names) and batch[0].stage.supports_gpu
        dependency_keys = dict.fromkeys(
            dask_keys[key] for task in batch for key in dependencies[task.key] if key in dask_keys
        )
        dask_tasks[dask_key] = DaskTask(
            dask_key, execute_batch, context, batch, use_gpu, *map(TaskRef, dependency_keys)
        )
        if use_gpu and placement.uses_worker_resources:
            resources[dask_key] = GPU_RESOURCE_REQUEST
    annotations = {"resources": resources.__getitem__} if resources else None
    graph = HighLevelGraph({token: MaterializedLayer(dask_tasks, annotations=annotations)}, {token: set()})
    # `get` skips graph optimization, which would drop the annotations.
    return client.get(graph, list(dask_tasks), sync=False, fifo_timeout="0s")


def split_independent_tasks(tasks: Sequence[Task], dependencies: Dependencies) -> list[Sequence[Task]]:
    """Split topologically sorted tasks at every index that no dependency crosses."""
    indices = {task.key: index for index, task in enumerate(tasks)}
    starts: list[int] = []
    for index, task in enumerate(tasks):
        earliest_index = min((indices.get(key, index) for key in dependencies[task.key]), default=index)
        starts.append(index)
        del starts[bisect_right(starts, earliest_index) :]
    return [tasks[start:stop] for start, stop in pairwise([*starts, len(tasks)])]


def batch_tasks(
    tasks: Sequence[Task], dependencies: Dependencies, thread_count: int, use_gpu: bool = False
) -> list[TaskBatch]:
    """Batch tasks of equal stage and graph depth, so that no task depends on another in its batch.

    Dask's overhead is a fifth of a small task's time, but threads idle while the last batch runs.
    A batch size of the square root of the tasks per thread keeps both costs small.
    """
    depths: dict[str, int] = {}
    for task in tasks:
        depths[task.key] = 1 + max((depths.get(key, 0) for key in dependencies[task.key]), default=0)
    batches: list[TaskBatch] = []
    for peers in groupby(lambda task: (task.stage.name, depths[task.key]), tasks).values():
        tasks_per_thread = max(len(peers) // max(thread_count, 1), 1)
        if use_gpu and peers[0].stage.supports_gpu:
            batch_size = min(tasks_per_thread, MAX_GPU_TASKS_PER_BATCH)
        else:
            batch_size = isqrt(tasks_per_thread)
        batches += batched(peers, batch_size, strict=False)
    return batches
