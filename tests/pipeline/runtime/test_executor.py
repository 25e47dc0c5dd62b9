"""Complete runs on the local cluster."""

import asyncio
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from cosegment.core.errors import CosegmentError
from cosegment.pipeline.inputs import replace_annotation
from cosegment.pipeline.records import decode_content, load_original_pixels
from cosegment.pipeline.runtime import cluster as cluster_module
from cosegment.pipeline.runtime import run_registry
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.pipeline.runtime.executor import execute_job
from cosegment.pipeline.runtime.submit import submit_job
from cosegment.storage.images.codecs import decode_image, encode_image
from cosegment.storage.store.store import Store

# This deliberately has no __main__ guard. With the argument "block", it blocks after the decode stage.
RUN_SCRIPT = """
import pickle, sys, time
from cosegment.pipeline.runtime.cluster import Cluster
from cosegment.pipeline.runtime.executor import execute_job
from cosegment.pipeline.stage import Task

def compute_or_block(task, *arguments, compute=Task.compute):
    if task.stage.name != "decode":
        print("blocked", flush=True)
        time.sleep(3600)
    compute(task, *arguments)

if "block" in sys.argv:
    Task.compute = compute_or_block
try:
    with Cluster(workers=1) as cluster:
        execute_job(pickle.loads(bytes.fromhex(sys.argv[1])), cluster)
except KeyboardInterrupt:
    sys.exit(130)
print(*sorted({"distributed", "bokeh"} & set(sys.modules)))
"""
# A client waits indefinitely on a port that is not a scheduler's, so this script has a timeout.
CONNECT_SCRIPT = """
import asyncio, os, sys
from distributed import Client

async def connect_client():
    client = asyncio.ensure_future(Client(f"tcp://127.0.0.1:{sys.argv[1]}", asynchronous=True))
    connected, _ = await asyncio.wait([client], timeout=2)
    print("connected" if connected and not client.exception() else "refused", flush=True)
    os._exit(0)

asyncio.run(connect_client())
"""


def start_run_process(job, *arguments):
    command = [sys.executable, "-c", RUN_SCRIPT, pickle.dumps(job).hex(), *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def finished_job(reference_run, tmp_path):
    """The reference job, with a copy of its store."""
    job, _ = reference_run
    return replace(job, store_url=str(shutil.copytree(job.store_url, tmp_path / "copy")))


def test_execute_job_with_renamed_and_reordered_arrays_gives_same_masks(
    helpers, local_cluster, tmp_path, expected_masks
):
    job = helpers.create_test_job(
        {f"z{9 - seed}": helpers.draw_image(seed) for seed in (3, 0, 4, 1, 2)}, tmp_path
    )
    masks = helpers.load_masks(job, execute_job(job, local_cluster))
    assert {str(9 - int(name[1:])): mask for name, mask in masks.items()} == expected_masks


def test_decode_content_downsamples_array_like_lossless_file():
    pixels = np.random.default_rng(0).integers(0, 256, (301, 203, 3), np.uint8)
    assert np.array_equal(
        decode_content(pixels, "", 64).pixels, decode_image(encode_image(pixels), "", 64).pixels
    )


def test_execute_job_with_duplicates_and_unreadable_files_gives_same_masks(
    helpers, image_directory, finished_job, local_cluster, tmp_path, expected_masks
):
    directory = shutil.copytree(image_directory, tmp_path / "photos")
    Image.open(directory / "0.png").save(directory / "duplicate.bmp")
    for name in ("truncated", "truncated copy"):
        (directory / f"{name}.png").write_bytes((directory / "1.png").read_bytes()[:500])
    (directory / "link.png").symlink_to("nowhere")
    job = helpers.create_test_job(directory, finished_job.store_url)

    result = execute_job(job, local_cluster)

    assert helpers.load_masks(job, result) == expected_masks | {"duplicate": expected_masks["0"]}
    skipped = {image.name: image.skipped for image in result.images if image.skipped}
    assert set(skipped) == {"truncated", "truncated copy", "link"}
    assert all(str(directory / f"{name}.png") in reason for name, reason in skipped.items())
    assert sorted(image.suggestion for image in result.images if image.suggestion is not None) == [
        0,
        1,
        2,
        3,
        4,
    ]


def test_execute_job_with_two_groups_segments_them_independently(
    helpers, finished_job, local_cluster, expected_masks
):
    other_entry = helpers.create_test_job(
        {"other": helpers.draw_image(7)[..., ::-1].copy()}, finished_job.store_url
    ).entries[0]
    job = replace(finished_job, entries=(replace(other_entry, group="second"), *finished_job.entries))
    masks = helpers.load_masks(job, execute_job(job, local_cluster))
    assert masks.pop("other") and masks == expected_masks


def test_execute_job_with_input_mask_returns_it_for_duplicates(helpers, finished_job, local_cluster):
    input_mask = helpers.draw_image(0)[..., 0] > 128
    input_mask[:5] = True
    job = replace(
        finished_job, entries=(*finished_job.entries, replace(finished_job.entries[0], name="duplicate"))
    )
    job = replace_annotation(job, "0", np.where(input_mask, 1, 2), "mask")
    result = execute_job(job, local_cluster)
    masks = helpers.load_masks(job, result)
    assert masks["0"] == masks["duplicate"] == input_mask.tobytes()
    assert (result.images[0].label, result.images[0].suggestion) == ("mask", None)


def test_progress_callback_counts_each_stage_from_zero_to_total(
    helpers, image_directory, local_cluster, tmp_path
):
    updates = []
    result = execute_job(
        helpers.create_test_job(image_directory, tmp_path),
        local_cluster,
        lambda *update: updates.append(update),
    )
    for stage in result.stage_seconds:
        completed_counts, totals = zip(*(counts for name, *counts in updates if name == stage), strict=True)
        assert list(completed_counts) == sorted(completed_counts)
        assert (completed_counts[0], completed_counts[-1]) == (0, totals[-1])


def test_execute_job_with_modified_local_file_raises(helpers, image_directory, local_cluster, tmp_path):
    directory = shutil.copytree(image_directory, tmp_path / "photos")
    job = helpers.create_test_job(directory, tmp_path / "store")
    shutil.copy(directory / "1.png", directory / "0.png")
    with pytest.raises(CosegmentError, match=r"0\.png has changed"):
        execute_job(job, local_cluster)
    assert not list(Path(job.store_url).glob("records/original-*"))


def test_create_job_with_signed_url_stores_image_without_signature(
    helpers, image_directory, local_cluster, tmp_path
):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=image_directory)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        job = helpers.create_test_job(
            {"0": f"http://127.0.0.1:{server.server_port}/0.png?key=s3cret"}, tmp_path
        )
        server.shutdown()
    assert execute_job(job, local_cluster).images[0].mask
    assert np.array_equal(load_original_pixels(job.store_url, job.entries[0]), helpers.draw_image(0))
    store = Store(job.store_url)
    assert not any("s3cret" in repr(store.load(key)) for key in store.list_children("records"))


def test_execute_job_with_stored_results_starts_no_cluster(finished_job):
    assert start_run_process(finished_job).communicate() == ("\n", "")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_execute_job_after_interruption_resumes(
    helpers, image_directory, local_cluster, tmp_path, expected_masks, signal_number
):
    job = helpers.create_test_job(image_directory, tmp_path)
    with start_run_process(job, "block") as process:
        try:
            assert process.stdout.readline() == "blocked\n"
            process.send_signal(signal_number)
            assert process.communicate(timeout=60)[1] == ""
        finally:
            process.kill()
    assert run_registry.status(job.store_url).state == (
        "cancelled" if signal_number == signal.SIGINT else "running"
    )
    result = execute_job(job, local_cluster)
    assert helpers.load_masks(job, result) == expected_masks and result.reused_task_counts["decode"] == 5


def test_execute_job_after_store_deletion_ignores_cache(helpers, image_directory, local_cluster, tmp_path):
    job = helpers.create_test_job({"0": image_directory / "0.png"}, tmp_path / "store")
    initial_masks = helpers.load_masks(job, execute_job(job, local_cluster))
    shutil.rmtree(job.store_url)
    assert helpers.load_masks(job, execute_job(job, local_cluster)) == initial_masks


def test_local_cluster_in_running_event_loop_listens_on_loopback(finished_job):
    async def run_notebook_cell():
        addresses = []
        with Cluster(on_start=addresses.append) as cluster:
            assert cluster.get_client().submit(abs, -1).result() == 1
            page = urllib.request.urlopen(addresses[0]).read().decode()
            return page, {
                connection.laddr.ip
                for connection in psutil.Process().net_connections()
                if connection.status == "LISTEN"
            }

    page, hosts = asyncio.run(run_notebook_cell())
    assert "root.Bokeh" in page
    assert hosts == {"127.0.0.1"}


def test_local_cluster_ports_reject_clients_and_control_requests():
    def list_listening_ports():
        return {
            connection.laddr.port
            for connection in psutil.Process().net_connections()
            if connection.status == "LISTEN"
        }

    initial_ports = list_listening_ports()
    with Cluster(workers=1) as cluster:
        dashboard_url = cluster.get_client().dashboard_link.removesuffix("status")
        new_ports = list_listening_ports() - initial_ports
        assert new_ports
        for port in new_ports:
            client_process = subprocess.run(
                [sys.executable, "-c", CONNECT_SCRIPT, str(port)], capture_output=True, timeout=60
            )
            assert client_process.stdout == b"refused\n"
            with pytest.raises(urllib.error.HTTPError):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/proxy/{port}/127.0.0.1/status")
        with pytest.raises(urllib.error.HTTPError):
            urllib.request.urlopen(f"{dashboard_url}api/v1/retire_workers", b"{}")


def test_execute_job_with_root_logger_emits_no_dask_logs(helpers, image_directory, tmp_path):
    job = helpers.create_test_job({"0": image_directory / "0.png"}, tmp_path, device="cpu")
    program = f"import logging; logging.basicConfig(level=logging.WARNING){RUN_SCRIPT}"
    process = subprocess.run([sys.executable, "-c", program, pickle.dumps(job).hex()], capture_output=True)
    assert (process.stdout, process.stderr) == (b"distributed\n", b"")


def test_cluster_with_unreachable_scheduler_names_it_in_error(helpers, monkeypatch, tmp_path):
    monkeypatch.setattr(cluster_module, "CONNECT_TIMEOUT_SECONDS", 0.5)
    (tmp_path / "notes.json").write_text("{}")
    for scheduler in (
        f"127.0.0.1:{helpers.find_free_ports(1)[0]}",
        "absent.json",
        str(tmp_path / "notes.json"),
    ):
        with pytest.raises(CosegmentError, match=scheduler), Cluster(scheduler=scheduler) as cluster:
            cluster.get_client()


def test_submit_job_with_local_cluster_raises(finished_job):
    with pytest.raises(CosegmentError, match="Set scheduler"):
        submit_job(finished_job, Cluster(workers=1))


def test_prune_store_keeps_only_records_of_remaining_runs(helpers, finished_job, local_cluster, tmp_path):
    def list_record_keys(job):
        return set(Store(job.store_url).list_children("records"))

    two_image_job = replace(finished_job, entries=finished_job.entries[:2])
    masks = helpers.load_masks(two_image_job, execute_job(two_image_job, local_cluster))
    Store(two_image_job.store_url).save_by_content(np.arange(3))
    assert run_registry.prune_store(two_image_job.store_url) == 1
    assert run_registry.prune_store(two_image_job.store_url, keep=1) > 0

    fresh_job = helpers.create_test_job(
        {entry.name: entry.source_path for entry in two_image_job.entries}, tmp_path / "fresh"
    )
    run = execute_job(fresh_job, local_cluster).run_id
    (kept_run,) = run_registry.list_runs(two_image_job.store_url)
    assert {key.replace(kept_run.id, run) for key in list_record_keys(two_image_job)} == list_record_keys(
        fresh_job
    )
    assert helpers.load_masks(*run_registry.load_finished_job(two_image_job.store_url)) == masks


def test_run_queries_with_unknown_id_name_it_in_error(finished_job):
    for query in (run_registry.status, run_registry.cancel, run_registry.load_finished_job):
        with pytest.raises(CosegmentError, match="has no run missing-id"):
            query(finished_job.store_url, "missing-id")
