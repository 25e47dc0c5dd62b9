"""A worker's use of its idle threads, and its shutdown during a batch."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from distributed import Reschedule
from distributed.core import Status

from cosegment.core.parallel import parallel_map, use_parallel_map
from cosegment.pipeline.runtime import worker
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.tasks.numerics.ridge import fit_ridge


def fit_serially_and_in_parallel():
    rng = np.random.default_rng(0)
    tables = [(rng.normal(size=(50, 8)), rng.random(50), 1) for _ in range(20)]
    with worker.limit_native_threads():
        serial_model = fit_ridge(tables, 1.0)
        with use_parallel_map(worker._map_on_idle_threads):
            thread_ids = set(parallel_map(lambda _: threading.get_ident(), range(20)))
            return serial_model, fit_ridge(tables, 1.0), thread_ids == {threading.get_ident()}


@pytest.mark.parametrize("workers", [1, 2])
def test_parallel_map_on_worker_uses_idle_threads_with_identical_sums(workers, monkeypatch):
    monkeypatch.setattr(worker, "DEFAULT_THREAD_COUNT", 4)
    with Cluster(workers=workers) as cluster:
        serial_model, parallel_model, used_calling_thread = (
            cluster.get_client().submit(fit_serially_and_in_parallel).result()
        )
    assert used_calling_thread == (workers == 1)
    assert (serial_model.coefficients == parallel_model.coefficients).all()


def test_execute_batch_on_closing_worker_reschedules_remaining_tasks(monkeypatch):
    fake_worker = SimpleNamespace(status=Status.running)
    executed_tasks = []

    def record_task(context, task, cpu_lock):
        executed_tasks.append(task)
        fake_worker.status = Status.closing if task == "second" else Status.closing_gracefully

    monkeypatch.setattr("distributed.get_worker", lambda: fake_worker)
    monkeypatch.setattr(worker, "execute_task", record_task)
    with pytest.raises(Reschedule):
        worker.execute_batch(None, ["first", "second", "third"], False)
    assert executed_tasks == ["first", "second"]
