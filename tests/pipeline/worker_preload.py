"""Preload for test workers, which hides the client's files and blocks tasks while `barrier/` exists."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path


def dask_setup(worker):
    from cosegment.pipeline.stage import Task
    from cosegment.pipeline.stages.decode import decode_working_image

    barrier_directory = Path("barrier").absolute()
    original_compute = Task.compute

    def compute_after_barrier(task, *arguments):
        if task.stage is not decode_working_image:
            with suppress(FileNotFoundError):
                (barrier_directory / str(os.getpid())).touch()
            while barrier_directory.exists():
                time.sleep(0.1)
        return original_compute(task, *arguments)

    def hide_client_files(event, arguments):
        if event == "open" and "client-only" in str(arguments[0]):
            raise FileNotFoundError(arguments[0])

    Task.compute = compute_after_barrier
    sys.addaudithook(hide_client_files)
