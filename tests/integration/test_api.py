"""The Python API in scripts and notebooks, and on the user's own cluster."""

import asyncio
import json
import pickle
import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
from distributed import LocalCluster, Security, default_client
from PIL import Image

import cosegment
from cosegment.core.run_length import RunLengthArray
from cosegment.tasks.metrics.binary import compute_iou


def test_segment_in_unguarded_script_matches_cli_and_prints_nothing(workspace_with_run):
    workspace = workspace_with_run
    (workspace / "script.py").write_text(
        "import numpy as np, cosegment\n"
        "from PIL import Image\n"
        "images = [np.asarray(Image.open(f'photos/img_0{index}.png')) for index in range(4)]\n"
        "np.savez('masks.npz', **cosegment.segment(images, preset='classic').masks)\n"
    )
    process = subprocess.run(
        [sys.executable, "script.py"], cwd=workspace.path, capture_output=True, text=True
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
    masks = np.load(workspace / "masks.npz")
    for index in range(4):
        assert np.array_equal(masks[str(index)], workspace.read_mask(f"out/masks/img_0{index}.png"))


def test_segment_with_client_reports_progress_and_leaves_client_open(workspace_with_run, dask_client):
    stages = []
    result = cosegment.segment(
        workspace_with_run / "photos",
        preset="classic",
        client=dask_client,
        progress=lambda stage, *_: stages.append(stage),
    )
    assert np.array_equal(result.masks["img_01"], workspace_with_run.read_mask("out/masks/img_01.png"))
    assert set(stages) == set(result.seconds)
    assert dask_client.submit(abs, -1).result() == 1


def test_segment_inside_event_loop_returns_mask(workspace):
    async def run_notebook_cell():
        return cosegment.segment([workspace / "photos/img_00.png"], preset="classic")

    assert asyncio.run(run_notebook_cell()).masks["img_00"].any()


def test_result_after_file_deletion_mutation_and_pickling_keeps_masks(workspace_with_run):
    result = cosegment.segment(workspace_with_run / "photos", workspace_with_run / "out", preset="classic")
    expected = workspace_with_run.read_mask("out/masks/img_02.png")
    shutil.rmtree(workspace_with_run / "out")
    result.masks["img_02"][:] = False
    mask = pickle.loads(pickle.dumps(result)).masks["img_02"]
    assert mask.dtype == bool
    assert np.array_equal(mask, expected)
    assert result.photos["img_02"].found
    assert result.skipped == {}


def test_segment_with_named_arrays_uses_named_masks_and_exports(workspace, dask_client):
    images = {name: workspace.make_scene(index)[0] for index, name in enumerate(["a", "b.1"])}
    _, input_mask = workspace.make_scene(0)
    result = cosegment.segment(
        images, workspace / "out", masks={"a": input_mask}, preset="classic", client=dask_client
    )
    assert np.array_equal(result.masks["a"], input_mask)
    assert list(result.masks) == ["a", "b.1"]

    cosegment.export(workspace / "out", "cutouts")
    cutout = np.asarray(Image.open(workspace / "out/cutouts/a.png"))
    assert tuple(cutout[32, 38]) == (*images["a"][32, 38], 255)


def test_submit_command_prints_run_id_for_wait_and_fetch(workspace_with_run, dask_client):
    workspace = workspace_with_run
    store = workspace / "remote.zarr"
    submission = workspace.run_cli_expect_success(
        "submit",
        "photos",
        "--preset",
        "classic",
        "--scheduler",
        dask_client.scheduler.address,
        "--store",
        store,
    )
    run_id = submission.output.splitlines()[-1]
    workspace.run_cli_expect_success("status", run_id, "--wait", "--store", store)
    assert cosegment.status(store, run_id).state == "done"
    result = cosegment.fetch(store, run_id)
    assert np.array_equal(result.masks["img_03"], workspace.read_mask("out/masks/img_03.png"))
    assert (
        "Removed 0 " not in workspace.run_cli_expect_success("prune", "--keep", "0", "--store", store).stdout
    )
    # A default client would capture the user's own Dask computations.
    with pytest.raises(ValueError, match="No clients found"):
        default_client()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_run_command_with_scheduler_file_and_tls_flags_connects(workspace_with_run):
    workspace = workspace_with_run
    key_path = str(workspace / "key.pem")
    cert_path = str(workspace / "cert.pem")
    openssl_command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run(
        [*openssl_command, "-keyout", key_path, "-out", cert_path], check=True, capture_output=True
    )
    tls_files = {}
    for role in "client", "scheduler", "worker":
        tls_files |= {f"tls_{role}_key": key_path, f"tls_{role}_cert": cert_path}
    security = Security(tls_ca_file=cert_path, require_encryption=True, **tls_files)
    loopback_options = {"host": "127.0.0.1", "protocol": "tls://", "dashboard_address": "127.0.0.1:0"}

    with LocalCluster(n_workers=1, processes=False, security=security, **loopback_options) as cluster:
        (workspace / "scheduler.json").write_text(json.dumps({"address": cluster.scheduler_address}))
        command = "run", "photos", "-o", "secure", "--preset", "classic", "--scheduler-file", "scheduler.json"
        assert "TLS" in workspace.run_cli_expect_error(*command)
        workspace.run_cli_expect_success(
            *command, "--tls-ca-file", cert_path, "--tls-cert", cert_path, "--tls-key", key_path
        )
    assert np.array_equal(
        workspace.read_mask("secure/masks/img_00.png"), workspace.read_mask("out/masks/img_00.png")
    )


def test_segment_video_with_first_mask_writes_masks_and_overlay(workspace, dask_client):
    mask = workspace.save_video()
    result = cosegment.segment_video(
        workspace / "clip.mp4", workspace / "out", masks={"00000": mask}, preset="classic", client=dask_client
    )
    assert np.array_equal(result.masks["00000"], mask)
    assert compute_iou(result.masks["00003"], np.roll(mask, 9, axis=1)) > 80
    with av.open(workspace / "out/overlay.mp4") as overlay:
        timestamps = [frame.time for frame in overlay.decode(video=0)]
    assert timestamps == pytest.approx([0, 0.1, 0.2, 0.3], abs=0.01)
    assert json.loads((workspace / "out/run.json").read_text())["clip"]


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (7, 1), (13, 17)])
@pytest.mark.parametrize("value_count", [1, 3])
def test_run_length_array_round_trip_is_lossless(shape, value_count):
    values = np.random.default_rng(0).integers(value_count, size=shape, dtype=np.uint8)
    assert np.array_equal(RunLengthArray.from_array(values).to_array(), values)
