"""Public functions that monitor runs, suggest images to annotate, and prune stores.

The output modules are imported lazily, since monitoring a run does not need them.
"""

import os
from collections.abc import Callable
from pathlib import Path

from cosegment.core.docstrings import inherit_parameter_docs
from cosegment.pipeline.runtime import run_registry
from cosegment.pipeline.runtime.run_registry import RunStatus
from cosegment.storage.filesystem.files import PathLike
from cosegment.storage.filesystem.retry import to_absolute_url
from cosegment.storage.filesystem.urls import is_local_url
from cosegment.storage.output.directory import OutputDirectory


def status(store: PathLike, run: str | None = None) -> RunStatus:
    """Return the current status of a run.

    Parameters
    ----------
    store : path or URL
        Zarr store that holds the runs.
    run : str, optional
        Run ID. The default is the store's newest run.

    Returns
    -------
    RunStatus
        The run's `id`; its `state`, which is "waiting", "running", "done", "failed", "cancelled" or "dead";
        the `source` of its images; `stages`, the completed and total task counts by stage; and any `error`.

    Raises
    ------
    CosegmentError
        If the store has no such run.
    """
    return run_registry.status(os.fspath(store), run)


def list_runs(store: PathLike) -> list[RunStatus]:
    """List the runs in a store.

    Parameters
    ----------
    store : path or URL
        Zarr store to list.

    Returns
    -------
    list of RunStatus
        The status of every run, oldest first. See `status`.
    """
    return run_registry.list_runs(os.fspath(store))


@inherit_parameter_docs(status)
def wait(
    store: PathLike, run: str | None = None, on_change: Callable[[RunStatus], None] | None = None
) -> RunStatus:
    """Block until a run is no longer waiting or running. There is no timeout.

    Parameters
    ----------
    on_change : callable, optional
        Receives each `RunStatus` that differs from the previous one.

    Returns
    -------
    RunStatus
        The final status. See `status`.
    """
    return run_registry.wait(os.fspath(store), run, on_change)


@inherit_parameter_docs(status)
def cancel(store: PathLike, run: str | None = None) -> RunStatus:
    """Cancel a run, and wait until it stops. Its computed records stay in the store.

    Parameters
    ----------
    run : str, optional
        ID of the run to cancel. The default is the store's newest run.

    Returns
    -------
    RunStatus
        The final status. See `status`.
    """
    return run_registry.cancel(os.fspath(store), run)


def suggest(out: PathLike, n: int = 5) -> list[str]:
    """Suggest the unannotated images that are most useful to annotate next.

    Parameters
    ----------
    out : path
        Output directory of a finished run.
    n : int, default 5
        Maximum number of images.

    Returns
    -------
    list of str
        Image names, most useful first.

    Raises
    ------
    CosegmentError
        If `out` holds no finished run.
    """
    from cosegment.output.manifest import Manifest

    images = Manifest.load(OutputDirectory(out).path).photos
    candidates = (image for image in images if image.suggestion is not None)
    ranked = sorted(candidates, key=lambda image: (image.suggestion, image.confidence, image.name))
    return [image.name for image in ranked[: max(n, 0)]]


def prune(store: PathLike, keep: int | None = None) -> int:
    """Delete the records of a store that none of its runs needs.

    Parameters
    ----------
    store : path or URL
        Zarr store to prune.
    keep : int, optional
        First remove all runs except the newest `keep`, the newest `keep` that finished, and those that an
        output directory on this machine refers to. The default keeps all runs.

    Returns
    -------
    int
        Number of deleted records.

    Raises
    ------
    CosegmentError
        If the store cannot be opened, or a run is using it.
    """
    from cosegment.output.writer import try_load_manifest

    store_url = to_absolute_url(store)
    output_paths = list(run_registry.list_output_directories(store_url))
    if is_local_url(store_url):
        output_paths.append(Path(store_url).parent)
    manifests = (try_load_manifest(OutputDirectory(path)) for path in output_paths)
    referenced_run_ids = {manifest.run for manifest in manifests if manifest}
    return run_registry.prune_store(store_url, keep, referenced_run_ids)
