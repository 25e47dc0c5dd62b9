"""Thread-based parallel maps, for functions that release the GIL, such as image codecs and BLAS."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

type MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

DEFAULT_THREAD_COUNT = min(os.cpu_count() or 1, 4)  # Capped because each thread may hold a full-size image.
PREFETCH_PER_THREAD = 2  # Results per thread that may be buffered ahead of the consumer.

_current_map: ContextVar[MapFunction] = ContextVar("map", default=map)


def map_in_threads[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    thread_count: int = DEFAULT_THREAD_COUNT,
    *,
    wait_on_exit: bool = False,
) -> Iterator[R]:
    """Apply a function to each item in a thread pool, with bounded read-ahead.

    Parameters
    ----------
    function : callable
        Function of one item. Its exception is raised at that item's position in the results.
    items : iterable
        Input items. At most ``PREFETCH_PER_THREAD * thread_count`` are read ahead of the consumer.
    thread_count : int, optional
        Size of the thread pool.
    wait_on_exit : bool, optional
        Whether to wait for running calls if iteration ends early. Queued calls are always canceled.

    Yields
    ------
    object
        ``function(item)``, in the order of `items`.
    """
    executor = ThreadPoolExecutor(thread_count, thread_name_prefix="cosegment")
    try:
        yield from executor.map(function, items, buffersize=PREFETCH_PER_THREAD * thread_count)
    finally:
        executor.shutdown(wait=wait_on_exit, cancel_futures=True)


def parallel_map[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Apply `function` to each of `items` with the map function that `use_parallel_map` installed.

    The default is the built-in, serial `map`. Results are in the order of `items`.
    """
    return _current_map.get()(function, items)


@contextmanager
def use_parallel_map(map_function: MapFunction) -> Iterator[None]:
    """Make `parallel_map` delegate to `map_function` in the current context."""
    token = _current_map.set(map_function)
    try:
        yield
    finally:
        _current_map.reset(token)
