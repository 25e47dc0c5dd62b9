"""The Dask cluster of a run, which is either started in this process or connected to."""

import json
import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import dask.config

from cosegment.core.errors import CosegmentError, format_option
from cosegment.storage.filesystem.urls import redact_url, redact_urls_in_text

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger("cosegment")

SILENT_LOG_LEVEL = logging.CRITICAL + 1
# Dask sets these loggers' levels regardless of the program's configuration. They report cluster lifecycle
# events, garbage collection time, and each dashboard page that is open when the cluster closes.
DASK_LOGGER_NAMES = ("distributed", "distributed.client", "distributed.gc", "bokeh", "tornado.application")
CONNECT_TIMEOUT_SECONDS = 10  # A running scheduler responds immediately.
FIRST_WORKER_TIMEOUT_SECONDS = 60  # Startup time of a worker that was launched with its scheduler.


class Cluster:
    """A context manager that starts or connects on first use, so that an unchanged rerun does neither.

    If `workers`, `scheduler` and `client` are all None, Dask's configuration may name a scheduler.

    Parameters
    ----------
    workers : int, optional
        Thread count of the local cluster.
    scheduler : str, optional
        Address of a scheduler, or path of a scheduler file.
    client : distributed.Client, optional
        Existing client, which is left open.
    wait_for_workers : int, optional
        Number of workers to wait for, without a timeout.
    on_start : callable, optional
        Receives the dashboard's URL.
    """

    def __init__(
        self,
        workers: int | None = None,
        scheduler: str | None = None,
        client: Client | None = None,
        wait_for_workers: int | None = None,
        on_start: Callable[[str], None] | None = None,
    ) -> None:
        if workers is None and scheduler is None and client is None:
            scheduler = dask.config.get("scheduler-address", None) or dask.config.get("scheduler-file", None)
        self.is_local = scheduler is None and client is None
        self._thread_count = workers
        self._scheduler = scheduler
        self._external_client = client
        self._min_worker_count = wait_for_workers
        self._on_start = on_start
        self._client: Client | None = None
        self._stage_progress: dict[str, tuple[int, int]] = {}
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client = None
        self._exit_stack.close()

    def get_client(self) -> Client:
        """Return the client. The first call starts or connects to the cluster, and waits for workers."""
        if self._client is None:
            client = self._external_client or self._create_client()
            if self._on_start:
                self._on_start(client.dashboard_link)
            if not self.is_local:
                self._wait_for_workers(client)
            self._client = client
        return self._client

    def update_progress(self, stage: str, completed_count: int, total_count: int) -> None:
        """Set the task counts that the local dashboard shows for `stage`."""
        self._stage_progress[stage] = (completed_count, total_count)

    def _create_client(self) -> Client:
        """Silence Dask's loggers, then start a local cluster or connect to the scheduler."""
        import distributed  # noqa: F401  (importing it sets its loggers' levels)

        for dask_logger in map(logging.getLogger, DASK_LOGGER_NAMES):
            if dask_logger.level != SILENT_LOG_LEVEL:
                self._exit_stack.callback(dask_logger.setLevel, dask_logger.level)
                dask_logger.setLevel(SILENT_LOG_LEVEL)
        if self._scheduler is None:
            from cosegment.pipeline.runtime.local_cluster import start_local_cluster

            return self._exit_stack.enter_context(
                start_local_cluster(self._thread_count, self._stage_progress)
            )
        client = _connect_to_scheduler(self._scheduler)
        self._exit_stack.callback(client.close)
        return client

    def _wait_for_workers(self, client: Client) -> None:
        """Block until the cluster has the requested number of workers, or by default one."""
        worker_count = self._min_worker_count or 1
        if client.scheduler_info()["n_workers"] < worker_count:
            logger.info("Waiting until the cluster has %d worker(s).", worker_count)
        timeout = None if self._min_worker_count else FIRST_WORKER_TIMEOUT_SECONDS
        try:
            client.wait_for_workers(worker_count, timeout)
        except TimeoutError:
            raise CosegmentError(
                f"The scheduler at {client.scheduler.address} has no workers after {timeout} s. "
                f"Start a worker, or set {format_option('wait_for_workers')} to wait without a timeout."
            ) from None


def _connect_to_scheduler(scheduler: str) -> Client:
    """Create a client for an address or a scheduler file."""
    from distributed import Client

    class SelfClosingClient(Client):
        def start(self, **options: Any) -> None:
            """Close on failure, because closing in the garbage collector can deadlock the next client."""
            with ExitStack() as on_failure:
                on_failure.callback(self.close)
                super().start(**options)
                on_failure.pop_all()

    address = scheduler
    try:
        if Path(scheduler).is_file():
            address = json.loads(Path(scheduler).read_bytes())["address"]
        if ":" not in address:
            raise ValueError("it is neither a scheduler file nor an address like tcp://host:8786")
        return SelfClosingClient(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except KeyError:
        raise CosegmentError(f"{scheduler} is not a scheduler file: it has no 'address' key.") from None
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        cause = redact_urls_in_text(str(error.__cause__ or error))
        raise CosegmentError(
            f"Cannot connect to a Dask scheduler at {redact_url(scheduler)}: {cause}"
        ) from None
