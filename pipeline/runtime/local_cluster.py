"""An in-process Dask cluster. Its scheduler opens no port, and its dashboard listens on loopback."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import dask.config
from dask.system import CPU_COUNT
from distributed import Client, SpecCluster, Worker

from cosegment.pipeline.runtime.dashboard import DashboardScheduler
from cosegment.pipeline.runtime.dask_internals import set_default_inproc_host, suppress_event_loop_errors

LOOPBACK_ADDRESS = "127.0.0.1"
# A connection to a scheduler can run code on its workers, and any local user can connect to a TCP port.
IN_PROCESS_OPTIONS = {
    "protocol": "inproc://",
    "dashboard_address": f"{LOOPBACK_ADDRESS}:0",
    "dashboard": False,
}
# This omits Dask's proxy route, which would forward a visitor's requests.
HTTP_ROUTE_MODULES = [
    "distributed.http.scheduler.info",
    "distributed.http.scheduler.json",
    "distributed.http.statics",
]
MAX_DEFAULT_THREADS = 16  # With more threads the GIL limits throughput, and each thread still uses memory.
# After Ctrl-C, tasks get this long to finish, because ONNX Runtime aborts if Python exits during a call.
SHUTDOWN_TIMEOUT_SECONDS = 3
DASK_CONFIG = {
    "distributed.worker.profile.enabled": False,  # The profiler acquires the GIL 100 times a second.
    "distributed.admin.tick.interval": "500ms",  # By default, three components each tick 50 times a second.
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.worker-ttl": None,  # Suspending the machine must not time out the worker.
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.dashboard.bokeh-application.allow_websocket_origin": [
        LOOPBACK_ADDRESS,
        "localhost",
    ],
    "distributed.scheduler.http.routes": HTTP_ROUTE_MODULES,
    "distributed.worker.http.routes": [],
    "distributed.dashboard.link": f"{{scheme}}://{LOOPBACK_ADDRESS}:{{port}}/status",
}


@contextmanager
def start_local_cluster(
    thread_count: int | None, stage_progress: Mapping[str, tuple[int, int]]
) -> Iterator[Client]:
    """Yield the client of a cluster with one worker, which by default has a thread for each core.

    Unlike processes, threads share the backbone and the store's cache, start immediately, and need no
    `__main__` guard. The dashboard shows the completed and total task counts in `stage_progress`.
    """
    set_default_inproc_host(LOOPBACK_ADDRESS)
    with dask.config.set(DASK_CONFIG), TemporaryDirectory(prefix="cosegment-") as temporary_directory:
        scheduler_options = IN_PROCESS_OPTIONS | {"stage_progress": stage_progress}
        worker_options = IN_PROCESS_OPTIONS | {
            "nthreads": thread_count or min(CPU_COUNT, MAX_DEFAULT_THREADS),
            "memory_limit": 0,  # Results are in the store, so spilling or pausing would free nothing.
            "local_directory": temporary_directory,
        }
        cluster = SpecCluster(
            scheduler={"cls": DashboardScheduler, "options": scheduler_options},
            workers={"local": {"cls": _LocalWorker, "options": worker_options}},
        )
        suppress_event_loop_errors(cluster)
        with cluster:
            client = Client(cluster, set_as_default=False)
            try:
                yield client
            finally:
                client.close()


class _LocalWorker(Worker):
    """A worker that waits at most `SHUTDOWN_TIMEOUT_SECONDS` for running tasks when it closes."""

    async def close(self, *arguments: Any, **options: Any) -> Any:
        options["timeout"] = SHUTDOWN_TIMEOUT_SECONDS
        return await super().close(*arguments, **options)
