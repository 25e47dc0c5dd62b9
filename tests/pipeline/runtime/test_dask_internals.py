"""The private Dask and Tornado names that dask_internals.py uses. A failure means a library changed one."""

import urllib.request

from distributed.comm.inproc import global_manager
from distributed.dashboard.scheduler import applications

from cosegment.pipeline.runtime import dashboard, dask_internals
from cosegment.pipeline.runtime.cluster import Cluster


def test_set_default_inproc_host_determines_new_addresses(monkeypatch):
    monkeypatch.setattr(global_manager, "_ip", None)
    dask_internals.set_default_inproc_host("127.0.0.2")
    assert global_manager.new_address().startswith("127.0.0.2/")


def test_dask_provides_every_served_page():
    assert {f"/{page}" for page in dashboard.MAIN_PAGES + dashboard.PLOT_PAGES} <= applications.keys()


def test_first_request_replaces_only_its_own_route():
    with Cluster(workers=1) as cluster:
        client = cluster.get_client()
        application = client.cluster.scheduler.http_application
        initial_rules = list(application.default_router.rules)
        assert not application.applications
        assert initial_rules[-2].target.rules[0].target.__name__ == "FirstRequestHandler"

        urllib.request.urlopen(client.dashboard_link).close()

        assert application.default_router.rules == [*initial_rules[:-2], initial_rules[-1]]
        assert len(application.applications) == 1


def test_progress_view_with_dask_task_prefix_gives_stage_counts():
    with Cluster(workers=1) as cluster:
        client = cluster.get_client()
        future = client.submit(abs, -1)
        future.result()
        scheduler = client.cluster.scheduler
        assert scheduler.task_prefixes["abs"].states["memory"] == 1
        view = dask_internals.SchedulerProgressView(scheduler, {"abs": (2, 5)})
        assert view.task_prefixes["abs"].states == {"memory": 2, "processing": 0, "waiting": 3}
        assert client.cluster.loop.asyncio_loop.get_exception_handler() is not None
