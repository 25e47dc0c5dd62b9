"""Submitted runs, which a task on the cluster coordinates so that they outlive the client."""

import secrets
import time
from importlib.metadata import version

from distributed import Client, Reschedule, Scheduler, fire_and_forget, get_worker, secede

from cosegment.core.errors import CosegmentError, format_option
from cosegment.pipeline.inputs import upload_local_images
from cosegment.pipeline.job import Job
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.pipeline.runtime.device_placement import select_cluster_devices
from cosegment.pipeline.runtime.executor import execute_job
from cosegment.pipeline.runtime.run_registry import ClusterDisconnectedError, RunRecorder
from cosegment.pipeline.runtime.scheduler import MIN_POLL_SECONDS, check_workers, translate_connection_errors
from cosegment.pipeline.runtime.worker import RunContext
from cosegment.storage.store.store import Store

# This exceeds the priority of every stage, so that the coordinator does not queue behind other runs.
COORDINATOR_PRIORITY = 1000


def submit_job(job: Job, cluster: Cluster) -> str:
    """Submit a job, and return the run's ID once the scheduler no longer needs this client.

    Raises
    ------
    CosegmentError
        If `cluster` is local, or its workers cannot run the job.
    """
    if cluster.is_local:
        raise CosegmentError(
            f"A submitted run needs a cluster that outlives this process. Set {format_option('scheduler')}."
        )
    client = cluster.get_client()
    with RunRecorder.from_job(job).keep_alive() as recorder, translate_connection_errors(client):
        context = RunContext(recorder.run_id, Store(job.store_url), version("cosegment"), verify=False)
        check_workers(client, context)
        select_cluster_devices(client, job.device).log_selection()
        job = upload_local_images(job, verify=True)  # A corrupt image cannot be uploaded again later.
    with recorder.mark_waiting(), translate_connection_errors(client):
        key = f"coordinate-{secrets.token_hex(16)}"
        future = client.submit(coordinate_run, job, recorder.run_id, key=key, priority=COORDINATOR_PRIORITY)
        fire_and_forget(future)
        # Both calls only queue messages, so poll until the scheduler has processed them.
        while not (future.done() or client.run_on_scheduler(_is_fire_and_forget, key)):
            time.sleep(MIN_POLL_SECONDS)
    return recorder.run_id


def coordinate_run(job: Job, run_id: str) -> None:
    """Execute a job from a worker. If that worker dies, another one resumes the run from the store."""
    secede()  # The coordinator mostly waits, so it releases its slot in the worker's thread pool.
    worker = get_worker()
    try:
        # `get_client` would leave a default client in a process that may be the user's.
        # With the name "worker", Dask presents the worker's TLS certificate.
        with Client(
            worker.scheduler.address, name="worker", security=worker.security, set_as_default=False
        ) as client:
            execute_job(job, Cluster(client=client, wait_for_workers=1), run_id=run_id)
    except ClusterDisconnectedError:
        raise Reschedule from None


def _is_fire_and_forget(key: str, dask_scheduler: Scheduler) -> bool:
    """Return whether the scheduler would keep the task `key` after its client disconnects."""
    task = dask_scheduler.tasks.get(key)
    if task is None:
        return False
    return any(client.client_key == "fire-and-forget" for client in task.who_wants or ())
