"""Ordering, read-ahead and error handling of `map_in_threads`."""

import itertools
import threading
import time

import pytest

from cosegment.core.parallel import DEFAULT_THREAD_COUNT, PREFETCH_PER_THREAD, map_in_threads


def test_map_in_threads_preserves_order_when_later_item_finishes_first():
    later_item_finished = threading.Event()

    def negate(number):
        if number == 0:
            assert later_item_finished.wait(timeout=60)
        later_item_finished.set()
        return -number

    assert list(map_in_threads(negate, range(30), 2)) == [-number for number in range(30)]


def test_map_in_threads_bounds_read_ahead():
    items = itertools.count()
    assert list(itertools.islice(map_in_threads(str, items), 3)) == ["0", "1", "2"]
    assert next(items) == 3 + PREFETCH_PER_THREAD * DEFAULT_THREAD_COUNT


def test_map_in_threads_raises_at_index_of_failed_item():
    results = map_in_threads(lambda number: 6 // number, [3, 2, 0, 1])
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_map_in_threads_with_wait_on_exit_finishes_running_calls_before_raising():
    barrier = threading.Barrier(2, timeout=60)
    finished_items = []

    def process_item(index):
        barrier.wait()
        if index == 0:
            raise ConnectionError
        time.sleep(0.05)
        finished_items.append(index)

    with pytest.raises(ConnectionError):
        list(map_in_threads(process_item, range(2), 2, wait_on_exit=True))
    assert finished_items == [1]
