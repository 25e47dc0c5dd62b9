"""A run whose cluster loses its last worker."""

import pytest
from distributed import Client, LocalCluster

from cosegment.core.errors import CosegmentError
from cosegment.pipeline.runtime import scheduler
from cosegment.pipeline.runtime.device_placement import DevicePlacement
from cosegment.pipeline.runtime.worker import RunContext
from cosegment.pipeline.stage import Graph, stage
from cosegment.storage.store.store import Store


@stage("constant", version=1)
def get_constant():
    return 1


def test_run_tasks_without_workers_warns_once_and_times_out(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(scheduler, "WORKER_CHECK_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(scheduler, "WORKER_TIMEOUT_SECONDS", 0.2)
    graph = Graph(Store.open(str(tmp_path / "store"), create=True))
    graph.add_task(get_constant)
    context = RunContext("run", graph.store, "0", verify=False)
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=0, processes=False, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
        pytest.raises(CosegmentError, match=r"no workers for 0\.2 s"),
    ):
        list(
            scheduler.run_tasks(
                client, context, [*graph.tasks.values()], graph.dependencies, DevicePlacement()
            )
        )
    assert caplog.text.count("no workers left") == 1
