"""Task keys and record repair, on a small test graph."""

import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from threadpoolctl import threadpool_info

from cosegment.core.errors import CosegmentError
from cosegment.core.schema import stored_as, stored_type
from cosegment.pipeline.graph import builder
from cosegment.pipeline.graph.plan import GroupPlan
from cosegment.pipeline.records import GroupSummary, MaskRecord
from cosegment.pipeline.request import RunRequest
from cosegment.pipeline.runtime import run_registry, scheduler, worker
from cosegment.pipeline.runtime.executor import execute_job
from cosegment.pipeline.stage import Graph, Task, stage, store_child_record
from cosegment.storage.store.serialization import Unhashed
from cosegment.storage.store.store import Store

observed_thread_counts = []  # The test stage appends to this. Workers are threads of this process.


@stage("red", version=1)
def extract_red_channel(image):
    observed_thread_counts.append({pool["num_threads"] for pool in threadpool_info()} | {cv2.getNumThreads()})
    return image.load().pixels[..., 0]


@stage("index", version=1)
def collect_refs(channel_refs):
    return channel_refs


@stage("split", version=1)
def threshold_channel(channels, index):
    return (store_child_record(channels.load()[index].load() > 128),)


@stage("cut", version=1)
def create_mask(child_refs, salt):
    return MaskRecord(child_refs.load()[0].load(), 1.0, True)


@stage("sum", version=1)
def create_summary(count):
    return GroupSummary(tuple(range(count)), {})


def build_test_graph(graph, group, job):
    images = group.images
    channels = graph.add_task(
        collect_refs, tuple(graph.add_task(extract_red_channel, image.working_image) for image in images)
    )
    child_refs = [graph.add_task(threshold_channel, channels, index) for index in range(len(images))]
    return GroupPlan(
        tuple(graph.add_task(create_mask, child_ref, job.request) for child_ref in child_refs),
        graph.add_task(create_summary, len(images)),
    )


@pytest.fixture
def job(helpers, image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "build_group_graph", build_test_graph)
    observed_thread_counts.clear()
    return helpers.create_test_job(image_directory, tmp_path / "store")


def test_task_key_depends_only_on_stage_version_and_arguments():
    @stored_type("TestOptions")
    class Options:
        size: int = stored_as("size")

    def compute_key(stage, size, path="here", store="one"):
        return Graph(Store(store)).add_task(stage, Options(size), Unhashed(path)).key

    assert compute_key(create_mask, 1) == compute_key(create_mask, 1, "there", "other")
    assert (
        len(
            {
                compute_key(create_mask, 1),
                compute_key(create_mask, 2),
                compute_key(threshold_channel, 1),
                compute_key(replace(create_mask, version=2), 1),
            }
        )
        == 4
    )


def test_execute_job_with_added_image_reuses_per_image_stages(job, helpers, local_cluster):
    execute_job(replace(job, entries=job.entries[:4]), local_cluster)
    assert execute_job(job, local_cluster).reused_task_counts == {
        "decode": 4,
        "red": 4,
        "index": 0,
        "split": 0,
        "cut": 0,
        "sum": 0,
    }


def test_execute_job_with_missing_indirect_record_recomputes_it_first(job, helpers, local_cluster):
    expected_masks = helpers.load_masks(job, execute_job(job, local_cluster))
    for record in Path(job.store_url, "records").iterdir():
        if record.name.startswith(("red", "split", "cut")):
            shutil.rmtree(record)
    result = execute_job(job, local_cluster)
    assert helpers.load_masks(job, result) == expected_masks
    assert result.reused_task_counts["index"] == 1 and result.reused_task_counts["red"] == 0


def test_execute_job_with_corrupt_child_record_recomputes_only_its_parent(job, helpers, local_cluster):
    expected_masks = helpers.load_masks(job, execute_job(job, local_cluster))
    next(Path(job.store_url).glob("records/ndarray-*/c.0")).write_bytes(b"corrupt")
    result = execute_job(
        replace(job, request=RunRequest(label="changes the last stage's key")), local_cluster
    )
    assert helpers.load_masks(job, result) == expected_masks
    assert result.reused_task_counts["split"] == 4 and result.reused_task_counts["red"] == 5


def test_execute_job_limits_native_threads_and_restores_them(job, local_cluster):
    initial_limits = threadpool_info(), cv2.getNumThreads()
    execute_job(job, local_cluster)
    assert observed_thread_counts == [{1}] * len(job.entries)
    assert (threadpool_info(), cv2.getNumThreads()) == initial_limits


def test_limit_native_threads_with_interleaved_exits_restores_limits():
    initial_limits = threadpool_info()
    first_limit = worker.limit_native_threads()
    second_limit = worker.limit_native_threads()
    with ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
        first_thread.submit(first_limit.__enter__).result()
        second_thread.submit(second_limit.__enter__).result()
        first_thread.submit(first_limit.__exit__, None, None, None).result()
        assert {pool["num_threads"] for pool in second_thread.submit(threadpool_info).result()} == {1}
        second_thread.submit(second_limit.__exit__, None, None, None).result()
        assert threadpool_info() == initial_limits


def test_execute_job_with_failing_stage_reports_its_message(job, local_cluster, monkeypatch):
    def raise_error(*_):
        raise CosegmentError("No weights.") from ValueError(threading.Lock())

    monkeypatch.setattr(Task, "compute", raise_error)
    with pytest.raises(CosegmentError, match=r"^No weights\.$"):
        execute_job(job, local_cluster)
    failed_status = run_registry.status(job.store_url)
    assert (failed_status.state, failed_status.error) == ("failed", "No weights.")


def test_pickled_tasks_contain_no_pixels(helpers, tmp_path, local_cluster, monkeypatch):
    monkeypatch.setattr(builder, "build_group_graph", build_test_graph)
    run_tasks = scheduler.run_tasks
    sizes = []

    def measure_and_run_tasks(client, context, tasks, *arguments):
        sizes.append(len(pickle.dumps(tasks)))
        return run_tasks(client, context, tasks, *arguments)

    monkeypatch.setattr(scheduler, "run_tasks", measure_and_run_tasks)
    noise = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    execute_job(helpers.create_test_job({"noise": noise}, tmp_path), local_cluster)
    assert len(sizes) == 2 and max(sizes) < 5000
