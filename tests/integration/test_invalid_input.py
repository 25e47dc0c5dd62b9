"""Invalid input gives a one-line error that names the cause, and loses no data."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

RUN_COMMAND = ("run", "photos", "-o", "out", "--preset", "classic")


@pytest.fixture
def closed_port():
    """A loopback port that is bound by the test, but not listening."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (("run", "nonexistent", "-o", "out"), "nonexistent"),
        (("run", "empty", "-o", "out"), "no images"),
        ((*RUN_COMMAND, "--set", "sharpness=2"), "sharpness"),
        ((*RUN_COMMAND, "--set", "working_side=wide"), "working_side"),
        ((*RUN_COMMAND, "--preset", "quick"), "quick"),
        ((*RUN_COMMAND, "--histogram", "l3"), "l3"),
        ((*RUN_COMMAND, "--device", "tpu"), "tpu"),
        ((*RUN_COMMAND, "--workers", "0"), "--workers must be at least 1"),
        ((*RUN_COMMAND, "--workers", "2", "--scheduler", "scheduler.json"), "cannot be combined"),
        ((*RUN_COMMAND, "--tls-cert", "client.pem"), "client.pem"),
        ((*RUN_COMMAND, "--masks", "nonexistent"), "nonexistent"),
        ((*RUN_COMMAND, "--masks", "small"), "small/img_00.png"),
        ((*RUN_COMMAND, "--masks", "unrelated"), "unrelated"),
        ((*RUN_COMMAND, "--scribbles", "truth", "--scribble-colors", "green"), "green"),
        ((*RUN_COMMAND, "--label", "cow"), "requires --masks"),
        ((*RUN_COMMAND, "--scribble-colors", "red,green"), "requires --scribbles"),
        (("demo", "-o", "out", "--preset", "quick"), "quick"),
        (("video", "photos", "-o", "out", "--groups"), "groups"),
        (("video", "photos", "-o", "out", "--histogram", "l2", "--set", "chain_weight=30"), "chain_weight"),
        (("submit", "photos"), "store"),
        (("evaluate", "out", "truth"), "no finished run"),
        (("suggest", "out"), "no finished run"),
        (("export", "out", "pdf"), "pdf"),
        (("fetch", "--store", "out/store.zarr", "-o", "out"), "store.zarr"),
    ],
)
def test_invalid_arguments_give_one_line_error_and_write_nothing(workspace, arguments, expected_text):
    (workspace / "empty").mkdir()
    workspace.save_image("small/img_00.png", np.eye(30, dtype=bool))
    workspace.save_image("unrelated/other.png", workspace.read_mask("truth/img_00.png"))
    assert expected_text in workspace.run_cli_expect_error(*arguments)
    assert not (workspace / "out").exists()


@pytest.mark.parametrize("arguments", [("run", "photos", "-o", ""), (*RUN_COMMAND, "--set", "working_side")])
def test_malformed_command_line_exits_with_usage_error(workspace, arguments):
    assert workspace.run_cli(*arguments).exit_code == 2
    assert sorted(path.name for path in workspace.path.iterdir()) == ["photos", "truth"]


def test_mask_without_matching_image_is_named_in_warning(workspace_with_run):
    mask = workspace_with_run.read_mask("truth/img_00.png")
    workspace_with_run.save_image("annotations/img_00.png", mask)
    workspace_with_run.save_image("annotations/img_99.png", mask)
    assert "img_99.png" in workspace_with_run.run_classic_preset("--masks", "annotations").stderr


def test_unreadable_image_is_skipped_and_its_name_is_escaped(workspace_with_run):
    workspace = workspace_with_run
    name = "[bold]cut\x1b[2J"
    truncated_png = (workspace / "photos/img_00.png").read_bytes()[:2000]
    (workspace / f"photos/{name}.png").write_bytes(truncated_png)

    result = workspace.run_classic_preset()

    assert "[bold]cut\\x1b[2J.png" in result.stderr
    assert "\x1b" not in result.output
    assert "1 image skipped" in result.stdout
    assert len(workspace.list_masks()) == 4
    entries = json.loads((workspace / "out/run.json").read_text())["photos"]
    assert [entry["name"] for entry in entries if entry["skipped"]] == [name]


def test_run_without_readable_images_fails_and_keeps_previous_masks(workspace_with_run):
    for path in (workspace_with_run / "photos").iterdir():
        path.write_text("not an image")
    result = workspace_with_run.run_cli(*RUN_COMMAND)
    assert result.exit_code == 1
    assert "img_00.png" in result.output.splitlines()[-1]
    assert len(workspace_with_run.list_masks()) == 4


@pytest.mark.parametrize("relative_path", ["report.html", "run.json", "masks/img_02.png"])
def test_run_with_conflicting_user_file_fails_and_preserves_file(workspace, relative_path):
    (workspace / "out/masks").mkdir(parents=True)
    (workspace / "out" / relative_path).write_text("user data")
    assert relative_path in workspace.run_cli_expect_error(*RUN_COMMAND)
    assert (workspace / "out" / relative_path).read_text() == "user data"


def test_corrupt_manifest_is_reported_and_repaired_by_rerun(workspace_with_run):
    (workspace_with_run / "out/run.json").write_text('{"photos": [3]}')
    assert "run.json" in workspace_with_run.run_cli_expect_error("suggest", "out")
    workspace_with_run.run_classic_preset()
    workspace_with_run.run_cli_expect_success("suggest", "out")


def test_unreachable_scheduler_error_names_address(workspace, closed_port, monkeypatch):
    monkeypatch.setattr("cosegment.pipeline.runtime.cluster.CONNECT_TIMEOUT_SECONDS", 0.5)
    message = workspace.run_cli_expect_error(*RUN_COMMAND, "--scheduler", f"tcp://127.0.0.1:{closed_port}")
    assert str(closed_port) in message


def test_offline_run_without_cached_weights_suggests_weights_option(workspace):
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(workspace / "hub"),
        "HF_HOME": str(workspace / "hub"),
        "XDG_CACHE_HOME": str(workspace / "cache"),
    }
    command = [sys.executable, "-m", "cosegment", "run", "photos", "-o", "out"]
    process = subprocess.run(command, cwd=workspace.path, env=environment, capture_output=True, text=True)
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    assert "--weights" in process.stderr.splitlines()[-1]


@pytest.mark.parametrize("command", [("review", "photos"), ("export", "photos", "csv")])
def test_command_on_directory_without_run_fails_and_leaves_it_unchanged(workspace, command):
    original_paths = sorted((workspace / "photos").iterdir())
    assert "no finished run" in workspace.run_cli_expect_error(*command)
    assert sorted((workspace / "photos").iterdir()) == original_paths
