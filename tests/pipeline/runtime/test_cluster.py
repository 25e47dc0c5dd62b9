"""Runs on `dask scheduler` and `dask worker` processes with an S3 store, including their failure modes."""

import pickle
import secrets
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import dask.config as dask_config
import pytest

from cosegment.core.errors import CosegmentError
from cosegment.pipeline.runtime import run_registry
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.pipeline.runtime.executor import execute_job
from cosegment.pipeline.runtime.submit import submit_job
from cosegment.storage.datasets.discovery import find_images
from cosegment.storage.store.store import Store

CLIENT_SCRIPT = """
import pickle, sys, time
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.pipeline.runtime.submit import submit_job

print(submit_job(pickle.load(sys.stdin.buffer), Cluster(scheduler=sys.argv[1])), flush=True)
time.sleep(600)
"""


@pytest.fixture
def job(s3, helpers, image_directory):
    return helpers.create_test_job(image_directory, f"s3://bucket/{secrets.token_hex(4)}/store.zarr")


@pytest.fixture
def submit_run(dask):
    def submit_to_cluster(job):
        with Cluster(scheduler=dask.address) as cluster:
            return submit_job(job, cluster)

    return submit_to_cluster


@pytest.fixture
def blocked_run_id(dask, job, submit_run):
    """The ID of a submitted run that is blocked after its decode stage."""
    dask.block_tasks()
    run_id = submit_run(job)
    dask.wait_for_blocked_task()
    return run_id


@pytest.fixture
def wait_for_masks(helpers):
    def wait_and_load(job, run_id):
        final_status = run_registry.wait(job.store_url, run_id)
        assert final_status.state == "done", final_status.error
        assert all(completed == total for completed, total in final_status.stages.values())
        return helpers.load_masks(*run_registry.load_finished_job(job.store_url, run_id))

    return wait_and_load


def find_coordinator_process(dask):
    """Return the worker process that coordinates the run."""
    with dask.create_client() as client:
        workers = client.scheduler_info(-1)["workers"]
        (address,) = (
            address
            for address, keys in client.processing().items()
            if any("coordinate" in key for key in keys)
        )
    return dask.workers[workers[address]["name"]]


def test_execute_job_with_client_only_files_uploads_them(dask, job, helpers, image_directory, expected_masks):
    with dask.create_client() as client:
        with pytest.raises(FileNotFoundError):
            client.submit(Path.read_bytes, image_directory / "0.png").result()
        result = execute_job(job, Cluster(client=client))
        assert client.status == "running"
    assert helpers.load_masks(job, result) == expected_masks


def test_execute_job_with_bucket_images_stores_no_copy_or_secret(
    dask, s3, helpers, image_directory, expected_masks
):
    for path in image_directory.iterdir():
        s3.filesystem.put_file(path, f"bucket/photos/{path.name}")
    sources = {name: f"s3://bucket/photos/{name}.png" for name in expected_masks}
    job = helpers.create_test_job(sources, "s3://bucket/in-place.zarr")
    with Cluster(scheduler=str(dask.scheduler_file), wait_for_workers=2) as cluster:
        assert helpers.load_masks(job, execute_job(job, cluster)) == expected_masks
    assert not s3.filesystem.glob("bucket/in-place.zarr/records/original-*")

    store = Store(job.store_url)
    stored_texts = [repr(store.load(key)) for key in store.list_children("records")]
    stored_texts.append(repr(run_registry.list_runs(job.store_url)))
    stored_texts += [log.read_text() for log in dask.directory.glob("*.log")]
    assert not any(helpers.SECRET_KEY in text for text in stored_texts)

    s3.filesystem.put_file(image_directory / "1.png", "bucket/photos/0.png")
    assert (
        helpers.create_test_job(sources, job.store_url).entries[0].content_key != job.entries[0].content_key
    )


def test_execute_job_creates_one_span_with_stage_prefixes(dask, job):
    def get_span_prefixes(dask_scheduler, name):
        (span,) = dask_scheduler.extensions["spans"].spans_search_by_name[name,]
        return {group.prefix.name for group in span.groups}

    get_span_prefixes.__module__ = "__main__"  # Dask then pickles it by value.
    with dask_config.set({"scheduler-address": dask.address}), Cluster() as cluster:
        result = execute_job(job, cluster)
        span_prefixes = cluster.get_client().run_on_scheduler(
            get_span_prefixes, name=f"cosegment {result.run_id}"
        )
    assert span_prefixes == set(result.stage_seconds)


def test_submitted_run_with_killed_client_completes(
    dask, helpers, image_directory, tmp_path, wait_for_masks, expected_masks
):
    client_directory = shutil.copytree(image_directory, tmp_path / "photos")
    job = helpers.create_test_job(client_directory, "s3://bucket/laptop.zarr")
    dask.block_tasks()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", CLIENT_SCRIPT, dask.address], **pipes) as client:
        client.stdin.write(pickle.dumps(job))
        client.stdin.flush()
        run_id = client.stdout.readline().decode().strip()
        client.kill()
    shutil.rmtree(client_directory)
    while run_registry.status(job.store_url, run_id).state == "waiting":
        time.sleep(0.1)
    assert run_registry.status(job.store_url, run_id).state == "running"
    with pytest.raises(CosegmentError, match="still running"):
        run_registry.load_finished_job(job.store_url, run_id)
    dask.unblock_tasks()
    assert wait_for_masks(job, run_id) == expected_masks


@pytest.mark.parametrize("signal_method", ["kill", "terminate"])
def test_submitted_run_with_stopped_coordinator_completes(
    dask, job, blocked_run_id, wait_for_masks, expected_masks, signal_method
):
    coordinator = find_coordinator_process(dask)
    getattr(coordinator, signal_method)()
    dask.start_worker()
    dask.unblock_tasks()
    assert wait_for_masks(job, blocked_run_id) == expected_masks
    coordinator.wait()


def test_submitted_run_with_killed_worker_completes(
    dask, job, helpers, blocked_run_id, wait_for_masks, expected_masks
):
    helpers.wait_until(lambda: len(list(dask.barrier_directory.iterdir())) == 2)
    coordinator = find_coordinator_process(dask)
    dask.kill_processes(*(worker for worker in dask.workers.values() if worker is not coordinator))
    dask.unblock_tasks()
    assert wait_for_masks(job, blocked_run_id) == expected_masks


def test_submitted_run_with_store_outage_completes(
    dask, s3, job, blocked_run_id, wait_for_masks, expected_masks
):
    s3.kill_processes(s3.gateway)
    dask.unblock_tasks()
    time.sleep(5)
    s3.start_gateway()
    assert wait_for_masks(job, blocked_run_id) == expected_masks


def test_submitted_runs_with_shared_store_both_complete(
    dask, job, helpers, blocked_run_id, submit_run, wait_for_masks, expected_masks
):
    helpers.wait_until(lambda: len(list(dask.barrier_directory.iterdir())) == 2)
    run_ids = [blocked_run_id, submit_run(job)]  # This returns although no worker is idle.
    statuses = run_registry.list_runs(job.store_url)
    assert {status.id for status in statuses if status.state in run_registry.ACTIVE_STATES} == set(run_ids)
    dask.unblock_tasks()
    assert [wait_for_masks(job, run_id) for run_id in run_ids] == [expected_masks, expected_masks]


def test_find_images_after_upload_lists_new_objects(s3, image_directory):
    for count in 1, 2:
        s3.filesystem.put_file(image_directory / "0.png", f"bucket/growing/{count}.png")
        assert len(find_images("s3://bucket/growing")) == count


def test_submitted_run_with_corrupt_and_missing_chunks_recomputes_them(
    s3, job, submit_run, wait_for_masks, expected_masks
):
    wait_for_masks(job, submit_run(job))
    chunks = [path for path in s3.filesystem.find(job.store_url) if path.endswith("c.0")]
    s3.filesystem.rm(chunks[::2])
    for path in chunks[1::2]:
        data = bytearray(s3.filesystem.cat_file(path))
        data[len(data) // 2] ^= 1
        s3.filesystem.pipe_file(path, bytes(data))
    assert wait_for_masks(job, submit_run(job)) == expected_masks


def test_cancel_with_active_run_releases_cluster(dask, job, helpers, blocked_run_id):
    with pytest.raises(CosegmentError, match="is using the store"):
        run_registry.prune_store(job.store_url)
    assert run_registry.cancel(job.store_url).state == "cancelled"
    with dask.create_client() as client:
        helpers.wait_until(lambda: not any(client.processing().values()))
    with pytest.raises(CosegmentError, match="is cancelled"):
        run_registry.load_finished_job(job.store_url, blocked_run_id)


def test_submit_job_with_unreachable_store_fails_before_tasks(helpers, image_directory, submit_run, tmp_path):
    job = helpers.create_test_job(image_directory, tmp_path / "client-only.zarr")
    with pytest.raises(CosegmentError, match=r"worker at tcp://.* cannot reach the store.*client-only"):
        submit_run(job)
    assert run_registry.status(job.store_url).state == "failed"
    assert not list(Path(job.store_url).glob("records/decode-*"))


def test_submit_job_without_gpu_worker_raises(helpers, image_directory, submit_run):
    with pytest.raises(CosegmentError, match="no worker declares a GPU"):
        submit_run(helpers.create_test_job(image_directory, "s3://bucket/gpu.zarr", device="gpu"))


def test_submit_job_with_worker_version_mismatch_raises(dask, job, submit_run, tmp_path):
    (tmp_path / "cosegment-0.0.1.dist-info").mkdir()
    (tmp_path / "cosegment-0.0.1.dist-info/METADATA").write_text("Name: cosegment\nVersion: 0.0.1\n")
    outdated_worker = dask.start_worker(PYTHONPATH=str(tmp_path))
    try:
        dask.wait_for_workers()
        with pytest.raises(CosegmentError, match=r"worker at tcp://.* has Cosegment 0\.0\.1"):
            submit_run(job)
    finally:
        dask.kill_processes(outdated_worker)


def test_submitted_run_with_killed_scheduler_is_dead_and_resumable(
    dask, job, blocked_run_id, submit_run, wait_for_masks, expected_masks, monkeypatch
):
    with ThreadPoolExecutor() as executor, Cluster(scheduler=dask.address) as cluster:
        progress = []
        attached_run = executor.submit(execute_job, job, cluster, lambda *counts: progress.append(counts))
        monkeypatch.setattr(run_registry, "HEARTBEAT_TIMEOUT_SECONDS", 4.0)
        time.sleep(6)
        assert progress and run_registry.status(job.store_url, blocked_run_id).state == "running", (
            "a blocked run must keep its heartbeat"
        )
        dask.kill_processes(dask.scheduler)
        with pytest.raises(CosegmentError, match="connection to the scheduler was lost"):
            attached_run.result()
    assert run_registry.wait(job.store_url, blocked_run_id).state == "dead"
    monkeypatch.undo()

    dask.kill_processes()
    dask.unblock_tasks()
    dask.start_scheduler()
    dask.start_worker()
    resumed_run_id = submit_run(job)
    assert wait_for_masks(job, resumed_run_id) == expected_masks
    assert run_registry.load_finished_job(job.store_url, resumed_run_id)[1].reused_task_counts[
        "decode"
    ] == len(expected_masks)


def test_cluster_with_mutual_tls_requires_client_certificate(
    helpers, image_directory, certificate, tmp_path, expected_masks
):
    certificate, key = certificate
    tls_flags = (
        "--protocol",
        "tls",
        "--tls-ca-file",
        certificate,
        "--tls-cert",
        certificate,
        "--tls-key",
        key,
    )
    tls_files = {"ca-file": certificate, "client.cert": certificate, "client.key": key}
    job = helpers.create_test_job(image_directory, tmp_path / "store.zarr")
    processes = helpers.DaskCluster(tmp_path, *tls_flags)
    try:
        processes.start_worker()
        with (
            pytest.raises(CosegmentError, match="Cannot connect"),
            Cluster(scheduler=processes.address) as unauthenticated_cluster,
        ):
            unauthenticated_cluster.get_client()
        with (
            dask_config.set({f"distributed.comm.tls.{name}": file for name, file in tls_files.items()}),
            Cluster(scheduler=processes.address) as cluster,
        ):
            run_id = submit_job(job, cluster)
        assert run_registry.wait(job.store_url, run_id).state == "done"
    finally:
        processes.kill_processes()
    assert helpers.load_masks(*run_registry.load_finished_job(job.store_url)) == expected_masks


def test_streamed_run_on_cluster_matches_local_masks(
    job, submit_run, wait_for_masks, helpers, local_cluster, tmp_path
):
    job = replace(job, settings=replace(job.settings, references=2))
    run_id = submit_run(job)
    local_job = replace(job, store_url=str(tmp_path))
    assert wait_for_masks(job, run_id) == helpers.load_masks(local_job, execute_job(local_job, local_cluster))
    assert run_registry.status(job.store_url, run_id).stages["stream"] == (3, 3)
