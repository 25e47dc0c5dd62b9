"""Dask's dashboard for a local run, with the same task counts as the terminal.

Dask's own progress bars would count batches of tasks, and omit the tasks whose records are already stored.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from distributed import Scheduler

from cosegment.pipeline.runtime.dask_internals import call_on_first_request, install_bokeh_pages

# Only read-only pages are served. Some of Dask's other pages run benchmarks on the workers.
MAIN_PAGES = ("status", "workers")
PLOT_PAGES = ("tasks", "system")


class DashboardScheduler(Scheduler):
    """A scheduler that loads its dashboard at the first request, because importing Bokeh is slow.

    `stage_progress` holds the completed and total task counts of each stage.
    """

    def __init__(self, stage_progress: Mapping[str, tuple[int, int]], **options: Any) -> None:
        super().__init__(**options)
        call_on_first_request(
            self, partial(install_bokeh_pages, self, MAIN_PAGES, PLOT_PAGES, stage_progress)
        )
