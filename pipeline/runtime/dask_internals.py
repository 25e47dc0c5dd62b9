"""The private Dask and Tornado names that the local cluster and its dashboard depend on.

Any release of either library may change them. test_dask_internals.py fails when one does.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from distributed import Scheduler, SpecCluster
from distributed.comm.inproc import global_manager
from tornado.ioloop import IOLoop
from tornado.web import RedirectHandler, RequestHandler


def set_default_inproc_host(host: str) -> None:
    """Set the host in inproc:// addresses. Otherwise Dask finds one by probing a route to the internet."""
    global_manager._ip = global_manager._ip or host


def suppress_event_loop_errors(cluster: SpecCluster) -> None:
    """Stop a cluster's own event loop from reporting timers that outlive it as unretrieved exceptions."""
    cluster.loop.asyncio_loop.set_exception_handler(lambda *_: None)  # type: ignore[union-attr]


def call_on_first_request(scheduler: Scheduler, install_pages: Callable[[], None]) -> None:
    """Call `install_pages` at the first request for / or /status, then redirect to /status."""
    application = scheduler.http_application

    class FirstRequestHandler(RequestHandler):
        def get(self) -> None:
            if not application.applications:
                # Remove this handler's rule, which `add_handlers` inserted before the last one.
                del application.default_router.rules[-2]
                install_pages()
            self.redirect("/status")

    application.add_handlers(".*", [("/(?:status)?", FirstRequestHandler)])


def install_bokeh_pages(
    scheduler: Scheduler,
    menu_pages: tuple[str, ...],
    plot_pages: tuple[str, ...],
    stage_progress: Mapping[str, tuple[int, int]],
) -> None:
    """Serve some of Dask's dashboard pages, with progress bars that show `stage_progress`."""
    # These modules import Bokeh, which would delay every run.
    from distributed.dashboard.core import BokehApplication
    from distributed.dashboard.scheduler import applications

    scheduler_view = SchedulerProgressView(scheduler, stage_progress)
    pages = {f"/{page}": applications[f"/{page}"] for page in menu_pages + plot_pages}
    pages["/status"] = lambda _, *arguments: applications["/status"](scheduler_view, *arguments)
    menu = {
        "pages": [*menu_pages, "info"],
        "plots": [{"url": page, "name": page.title()} for page in plot_pages],
    }
    dashboard = BokehApplication(pages, scheduler, template_variables=menu)
    dashboard.add_handlers(".*", [("/", RedirectHandler, {"url": "/status"})])
    scheduler.http_application.add_application(dashboard)
    dashboard.initialize(IOLoop.current())
    dashboard.start()


@dataclass(frozen=True)
class SchedulerProgressView:
    """A scheduler proxy whose task counts come from `stage_progress`: (completed, total) by stage."""

    scheduler: Scheduler
    stage_progress: Mapping[str, tuple[int, int]]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.scheduler, name)

    @property
    def task_prefixes(self) -> dict[str, SimpleNamespace]:
        """The task counts by state for each stage, in the form that the status page reads."""
        prefixes = {}
        # Iterate over a copy, because the run's thread updates the mapping.
        for stage, (completed_count, total_count) in dict(self.stage_progress).items():
            prefix = self.scheduler.task_prefixes.get(stage)
            remaining_count = total_count - completed_count
            running_count = min(prefix.states["processing"] if prefix else 0, remaining_count)
            states = Counter(
                memory=completed_count, processing=running_count, waiting=remaining_count - running_count
            )
            prefixes[stage] = SimpleNamespace(name=stage, states=states)
        return prefixes
