"""Task execution on a worker: validation, GPU dispatch and limits on native threads."""

import asyncio
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import version
from typing import Any

from threadpoolctl import ThreadpoolController

from cosegment.core.errors import CosegmentError
from cosegment.core.parallel import DEFAULT_THREAD_COUNT, map_in_threads, use_parallel_map
from cosegment.pipeline.runtime.gpu_pool import get_gpu_pool, require_gpu
from cosegment.pipeline.runtime.process_setup import raise_malloc_thresholds
from cosegment.pipeline.stage import Task
from cosegment.storage.filesystem.urls import redact_url
from cosegment.storage.store.store import Store
from cosegment.tasks.numerics.device import CPU


@dataclass(frozen=True)
class RunContext:
    """The state that all tasks of one attempt at a run share.

    Attributes
    ----------
    run_id : str
        ID of the run.
    store : Store
        The store, with this attempt's cache session.
    client_version : str
        Version of Cosegment that built the graph.
    verify : bool
        Whether to verify a stored record before reusing it.
    """

    run_id: str
    store: Store
    client_version: str
    verify: bool


@dataclass(frozen=True)
class TaskStats:
    """A task's wall time, including any wait for a GPU, and the name of its device."""

    seconds: float
    device: str


def execute_batch(
    context: RunContext, tasks: Sequence[Task], use_gpu: bool, *_dependencies: object
) -> list[TaskStats | None]:
    """Execute a batch on one core. With a GPU, one task uses the core while others wait for the GPU."""
    if not use_gpu:
        return [execute_task(context, task, None) for task in _iterate_until_closing(tasks)]
    require_gpu(get_gpu_pool().get_probe_result(), "A worker")
    cpu_lock = threading.Lock()

    def execute_with_lock(task: Task) -> TaskStats | None:
        with cpu_lock:
            return execute_task(context, task, cpu_lock)

    with ThreadPoolExecutor(len(tasks), "cosegment batch") as executor:
        return list(executor.map(execute_with_lock, tasks))


def execute_task(context: RunContext, task: Task, cpu_lock: threading.Lock | None) -> TaskStats | None:
    """Compute and store a task's record. Return None if the store already has it.

    If the caller holds and passes `cpu_lock`, the task uses a GPU and releases the lock while it waits.
    """
    store = context.store
    device_name = CPU.name

    def run_on_gpu(*request: Any) -> Any:
        nonlocal device_name
        assert cpu_lock
        cpu_lock.release()
        try:
            result, device_name = get_gpu_pool().run_batched(*request)
        finally:
            cpu_lock.acquire()
        return result

    with _strip_error_causes():
        validate_worker(context)
        if store.has_record(task.key) and (not context.verify or store.verify_record(task.key)):
            return None
        with limit_native_threads(), use_parallel_map(_map_on_idle_threads if task.stage.is_barrier else map):
            start_time = time.perf_counter()
            task.compute(store, run_on_gpu if cpu_lock else None)
            return TaskStats(time.perf_counter() - start_time, device_name)


def _iterate_until_closing(tasks: Iterable[Task]) -> Iterator[Task]:
    """Yield `tasks`, and reschedule the batch if the worker starts closing, for example after Ctrl-C."""
    from distributed import Reschedule, get_worker
    from distributed.core import Status

    for task in tasks:
        if get_worker().status in (Status.closing, Status.closed):
            raise Reschedule
        yield task


def _map_on_idle_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Map in parallel with at most the worker's thread count. Those threads are idle during a barrier."""
    from distributed import get_worker

    thread_count = min(get_worker().state.nthreads, DEFAULT_THREAD_COUNT)
    if thread_count == 1:
        return map(function, items)
    return map_in_threads(limit_native_threads()(function), items, thread_count)


@lru_cache(maxsize=64)
def validate_worker(context: RunContext) -> None:
    """Check this process's version and store. Tasks call this because workers can join during a run."""
    raise_malloc_thresholds()
    if mismatch := describe_version_mismatch(version("cosegment"), context.client_version):
        raise CosegmentError(f"A worker {mismatch}")
    store = Store.open(context.store.url)
    if store.read_attributes(f"runs/{context.run_id}") is None:
        raise CosegmentError(f"{redact_url(store.url)} is not the same store on a worker as on the client.")


async def validate_worker_async(context: RunContext) -> None:
    """Call `validate_worker` without blocking the worker's event loop."""
    with _strip_error_causes():
        await asyncio.to_thread(validate_worker, context)


def describe_version_mismatch(actual: object, expected: str) -> str | None:
    """Return the end of an error message, or None if equal. `actual` is a version or a lookup error."""
    if actual == expected:
        return None
    predicate = f"has Cosegment {actual}" if isinstance(actual, str) else "does not have Cosegment"
    return f"{predicate}, and the client has {expected}. Install the same release on both."


@contextmanager
def _strip_error_causes() -> Iterator[None]:
    """Unchain a `CosegmentError`, because Dask loses an error's type if a cause cannot be pickled."""
    try:
        yield
    except CosegmentError as error:
        error.__cause__ = None
        error.__context__ = None
        raise


_process_limits = ExitStack()
_process_limits_lock = threading.Lock()
_active_thread_ids: set[int] = set()
# threadpoolctl lets only one thread own OpenBLAS's limit, so the same thread must set and restore it.
_limits_executor = ThreadPoolExecutor(1, "cosegment limits")


@contextmanager
def limit_native_threads() -> Iterator[None]:
    """Limit BLAS and OpenCV to one thread, for identical rounding on all workers and no oversubscription.

    Most limits are process-wide, and the process may be the user's, so the last thread to exit restores them.
    """
    import cv2
    import scipy.linalg  # noqa: F401  (threadpoolctl finds SciPy's BLAS only once it is loaded)

    with _process_limits_lock:
        controller = _get_threadpool_controller(len(sys.modules))
        if not _active_thread_ids:
            _limits_executor.submit(
                lambda: _process_limits.enter_context(controller.limit(limits=1))
            ).result()
            _process_limits.callback(cv2.setNumThreads, cv2.getNumThreads())
            cv2.setNumThreads(1)
        _active_thread_ids.add(threading.get_ident())
    try:
        with controller.limit(limits=1):  # Some libraries have thread-local limits.
            yield
    finally:
        with _process_limits_lock:
            _active_thread_ids.remove(threading.get_ident())
            if not _active_thread_ids:
                _limits_executor.submit(_process_limits.close).result()


@lru_cache(maxsize=1)
def _get_threadpool_controller(_module_count: int) -> ThreadpoolController:
    """Find the native thread pools. The argument invalidates the cache, since imports can load more."""
    return ThreadpoolController()
