"""GPU detection, request batching, and the placement of stages on GPUs."""

import json
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from distributed import Client, LocalCluster
from PIL import Image

import cosegment
from cosegment.core.errors import CosegmentError
from cosegment.core.settings import build_settings
from cosegment.pipeline.graph import builder
from cosegment.pipeline.graph.plan import GroupPlan
from cosegment.pipeline.records import GroupSummary, MaskRecord, load_mask_record
from cosegment.pipeline.runtime import gpu_pool, scheduler
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.pipeline.runtime.executor import execute_job
from cosegment.pipeline.stage import run_on_device, stage

TIMEOUT_SECONDS = 30  # Upper bound on each wait for another thread.
stage_barriers = []  # The test stages wait at these. Workers are threads of this process.


def get_batch_sizes(_device, items):
    return [len(items)] * len(items)


@stage("prepare", version=1, supports_gpu=True)
def run_gpu_stage(index):
    for barrier in stage_barriers:
        barrier.wait(TIMEOUT_SECONDS)
    return run_on_device(get_batch_sizes, index, "test", 0.01)


@stage("finish", version=1)
def create_mask(batch_size):
    for barrier in stage_barriers:
        barrier.wait(TIMEOUT_SECONDS)
    return MaskRecord(np.ones((1, 1), bool), batch_size.load(), True)


@stage("sum", version=1)
def create_summary():
    return GroupSummary((), {})


def build_test_graph(graph, group, job):
    masks = tuple(
        graph.add_task(create_mask, graph.add_task(run_gpu_stage, index))
        for index in range(len(group.images))
    )
    return GroupPlan(masks, graph.add_task(create_summary))


@pytest.fixture
def job(helpers, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "build_group_graph", build_test_graph)
    stage_barriers.clear()
    return helpers.create_test_job({str(seed): helpers.draw_image(seed) for seed in range(4)}, tmp_path)


@pytest.fixture
def without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(gpu_pool, "_get_cached_pool", cache(gpu_pool.GpuPool))


@pytest.fixture
def mixed_cluster_client():
    """A client of a cluster with two CPU workers and one worker that declares a GPU."""
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=2, threads_per_worker=1, processes=False, scheduler_kwargs={"dashboard": False}, **options
    ) as cluster:
        spec = {**cluster.new_spec["options"], "resources": {"GPU": 1}}
        cluster.worker_spec["gpu"] = {"cls": cluster.new_spec["cls"], "options": spec}
        cluster.scale(3)
        with Client(cluster, set_as_default=False) as client:
            client.wait_for_workers(3)
            yield client


def run_locally(job, workers=2):
    with Cluster(workers=workers) as cluster:
        return execute_job(job, cluster)


def test_run_batched_groups_equal_keys_up_to_capacity(fake_cupy, helpers):
    pool = gpu_pool.get_gpu_pool()
    started_event = threading.Event()
    release_event = threading.Event()

    def block_gpu(_device, items):
        started_event.set()
        return [release_event.wait(TIMEOUT_SECONDS)]

    requests = [("a", 0.2)] * 7 + [("b", 0.1)] * 2 + [("a", 3)]
    with ThreadPoolExecutor(len(requests) + 1) as executor:
        executor.submit(pool.run_batched, block_gpu, None, "hold", 1)
        started_event.wait(TIMEOUT_SECONDS)
        results = [executor.submit(pool.run_batched, get_batch_sizes, None, *request) for request in requests]
        helpers.wait_until(lambda: len(pool._queue) == len(requests))
        release_event.set()
    assert sorted(future.result()[0] for future in results) == [1, 2, 2, 2, 2, 5, 5, 5, 5, 5]


def test_gpu_pool_with_unusable_gpu_uses_others_and_reports_it(fake_cupy):
    fake_cupy.device_names = ["first", "old", "third"]
    barrier = threading.Barrier(2)

    def sum_on_device(device, items):
        barrier.wait(TIMEOUT_SECONDS)
        return [float(device.xp.ones(3).sum())]

    probe_result = gpu_pool.get_gpu_pool().get_probe_result()
    with ThreadPoolExecutor() as executor:
        results = set(
            executor.map(lambda _: gpu_pool.get_gpu_pool().run_batched(sum_on_device, None, "", 1), range(2))
        )
    assert results == {(3, "first"), (3, "third")}
    assert probe_result.errors == (
        "GPU 1 cannot run a kernel (no kernel image is available for execution on the device)",
    )


def test_run_batched_after_gpu_error_raises_and_recovers(fake_cupy):
    def raise_memory_error(*_):
        raise MemoryError("Out of memory allocating 9 bytes")

    with pytest.raises(
        CosegmentError, match=rf"{fake_cupy.device_names[0]} failed .*Out of memory.*device='cpu'"
    ):
        gpu_pool.get_gpu_pool().run_batched(raise_memory_error, None, "", 1)
    assert gpu_pool.get_gpu_pool().run_batched(get_batch_sizes, None, "", 1) == (1, fake_cupy.device_names[0])


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_execute_job_with_gpu_keeps_task_concurrency(fake_cupy, job, device):
    stage_barriers.append(threading.Barrier(4))
    result = run_locally(replace(job, device=device), workers=4)
    assert result.stage_devices["prepare"] == (fake_cupy.device_names[0] if device == "auto" else "cpu",)
    assert result.stage_devices["finish"] == ("cpu",)


def test_execute_batch_with_one_thread_fills_gpu_batch(fake_cupy, job, helpers):
    pool = gpu_pool.get_gpu_pool()
    started_event = threading.Event()

    def block_gpu(_device, items):
        started_event.set()
        return [helpers.wait_until(lambda: len(pool._queue) == 4, TIMEOUT_SECONDS)]

    with ThreadPoolExecutor() as executor:
        executor.submit(pool.run_batched, block_gpu, None, "hold", 1)
        started_event.wait(TIMEOUT_SECONDS)
        assert [image.confidence for image in run_locally(job, workers=1).images] == [4] * 4


def test_execute_job_with_unusable_gpu_reports_fallback_reason(fake_cupy, job, caplog):
    fake_cupy.device_names = ["old"]
    with pytest.raises(CosegmentError, match="device='gpu': GPU 0 cannot run a kernel"):
        run_locally(replace(job, device="gpu"))
    with caplog.at_level(logging.INFO, "cosegment"):
        result = run_locally(job)
    assert result.stage_devices["prepare"] == ("cpu",) and "no kernel image" in result.gpu_fallback_reason
    assert caplog.messages == [f"Not using the GPU: {result.gpu_fallback_reason}.", "Device: CPU"]


@pytest.mark.parametrize("driver", [None, "nvidia-smi"])
def test_fallback_reason_without_cupy_names_extra_only_with_driver(without_cupy, job, monkeypatch, driver):
    monkeypatch.setattr(gpu_pool.shutil, "which", lambda _: driver)
    assert ("gpu extra" in (run_locally(job).gpu_fallback_reason or "")) == bool(driver)


@pytest.mark.parametrize("device", ["auto", "gpu", "cpu"])
def test_gpu_stages_on_mixed_cluster_run_on_gpu_workers(fake_cupy, job, mixed_cluster_client, device):
    result = execute_job(replace(job, device=device), Cluster(client=mixed_cluster_client))
    worker_log = mixed_cluster_client.cluster.workers["gpu"].state.log
    gpu_worker_keys = {
        entry[0] for entry in worker_log if entry[1] == "compute-task" and "prepare" in str(entry[0])
    }
    assert result.stage_devices["prepare"] == ("cpu" if device == "cpu" else fake_cupy.device_names[0],)
    assert device == "cpu" or len(gpu_worker_keys) == 4


def test_execute_job_with_unusable_declared_gpu_fails_before_tasks(
    without_cupy, job, mixed_cluster_client, tmp_path
):
    with pytest.raises(CosegmentError, match=r"worker at tcp://.* declares a GPU and cannot use one: CuPy"):
        execute_job(job, Cluster(client=mixed_cluster_client))
    assert not list(tmp_path.glob("records/decode-*"))


@pytest.mark.parametrize("device", ["auto", "gpu"])
def test_execute_job_after_losing_gpu_workers_fails_or_falls_back(
    fake_cupy, job, mixed_cluster_client, monkeypatch, device
):
    run_tasks = scheduler.run_tasks

    def run_tasks_without_gpu_worker(client, context, tasks, dependencies, devices):
        if devices.gpu_names:
            client.sync(client.cluster.workers["gpu"].close)
        return run_tasks(client, context, tasks, dependencies, devices)

    monkeypatch.setattr(scheduler, "run_tasks", run_tasks_without_gpu_worker)
    monkeypatch.setattr(scheduler, "GPU_WORKER_TIMEOUT_SECONDS", 0.3)
    if device == "gpu":
        with pytest.raises(CosegmentError, match="with a GPU has left"):
            execute_job(replace(job, device=device), Cluster(client=mixed_cluster_client))
    else:
        result = execute_job(job, Cluster(client=mixed_cluster_client))
        assert result.stage_devices["prepare"] == ("cpu",) and "has left" in result.gpu_fallback_reason


def test_execute_job_on_gpu_matches_cpu_masks(
    gpu_backend, backbone_weights, helpers, image_directory, tmp_path
):
    settings = build_settings(
        "balanced", {"patches": 48, "quantised": False, "histogram": "l2", "least_zoom": 1}
    )
    results = {}
    masks = {}
    for device in ("cpu", "gpu"):
        job = replace(
            helpers.create_test_job(image_directory, tmp_path / device, device=device), settings=settings
        )
        results[device] = run_locally(job)
        masks[device] = np.array(
            [load_mask_record(job.store_url, image.mask).pixels for image in results[device].images]
        )
    gpu_stages = {stage for stage, names in results["gpu"].stage_devices.items() if names != ("cpu",)}
    assert gpu_stages == {"features", "roi_features", "random_walk", "coupled_walk"}
    assert (masks["cpu"] & masks["gpu"]).sum() > 0.99 * (masks["cpu"] | masks["gpu"]).sum() > 0
    assert [image.mask for image in results["cpu"].images] == [
        image.mask for image in results["gpu"].images
    ], "keys must not depend on the device"


def test_segment_with_classes_and_boxes_on_gpu_matches_cpu(gpu_backend, helpers, tmp_path):
    images = {str(seed): helpers.draw_image(seed) for seed in range(3)}
    foreground = images["0"][..., 0] > 128
    class_map = foreground * (1 + (np.arange(80) > np.nonzero(foreground)[1].mean())).astype(np.uint8)
    (tmp_path / "boxes").mkdir()
    (tmp_path / "boxes/1.txt").write_text("0 0.5 0.5 0.9 0.8\n")
    class_maps = {}
    gpu_stages = set()
    for device in ("cpu", "gpu"):
        for name, annotations in {"masks": {"0": class_map}, "boxes": tmp_path / "boxes"}.items():
            output_directory = tmp_path / device / name
            cosegment.segment(
                images, output_directory, preset="classic", device=device, **{name: annotations}
            )
            class_maps[device, name] = np.array(
                [Image.open(output_directory / f"classes/{image_name}.png") for image_name in images]
            )
            devices = json.loads((output_directory / "run.json").read_text())["devices"]
            gpu_stages |= {stage for stage, names in devices.items() if names != ["cpu"]}
    assert {"class_assignment", "box_masks"} <= gpu_stages
    for name in ("masks", "boxes"):
        assert (
            class_maps["cpu", name].any()
            and np.mean(class_maps["cpu", name] == class_maps["gpu", name]) > 0.99
        )
