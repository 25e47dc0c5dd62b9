"""The output directory stays consistent across runs, exports and concurrent commands."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import cosegment
from cosegment import CosegmentError
from cosegment.storage.images.video import VideoReader

CLASSIC_PRESET = ("--preset", "classic")
EXPORT_PATHS = ("cutouts/img_00.png", "soft/img_00.png", "coco.json", "yolo", "masks.csv")
EMPTY_MASK = np.zeros((72, 96), bool)

# Prints a line at the first progress callback, then blocks on stdin while it holds the lock.
BLOCKING_RUN_SCRIPT = """
import cosegment
cosegment.segment("photos", "out", preset="classic", progress=lambda *_: input("\\n"))
"""


def list_exports(workspace):
    return [path for path in EXPORT_PATHS if (workspace / "out" / path).exists()]


def read_annotation_types(output_directory):
    manifest = json.loads((output_directory / "run.json").read_text())
    return {entry["name"]: entry["label"] for entry in manifest["photos"]}


def test_lock_rejects_second_writer_and_is_released_when_first_is_killed(workspace_with_run):
    workspace = workspace_with_run
    run_id = workspace.run_cli_expect_success("status", "--store", "out/store.zarr").stdout.split()[0]
    writing_commands = [
        ("run", "photos", "-o", "out", *CLASSIC_PRESET),
        ("fetch", run_id, "--store", "out/store.zarr", "-o", workspace / "out"),
        ("export", "out", "csv"),
    ]
    with subprocess.Popen(
        [sys.executable, "-c", BLOCKING_RUN_SCRIPT],
        cwd=workspace.path,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as first_writer:
        try:
            assert first_writer.stdout.readline()
            for command in writing_commands:
                assert "Another command is writing" in workspace.run_cli_expect_error(*command)
            workspace.run_cli_expect_success("suggest", "out")
        finally:
            first_writer.kill()
    workspace.run_classic_preset()


@pytest.mark.parametrize("change", ["mask edited", "image edited", "image removed"])
def test_rerun_removes_exports_only_if_they_are_stale(workspace_with_run, change):
    workspace = workspace_with_run
    workspace.save_image("out/accepted/img_00.png", workspace.read_mask("truth/img_00.png"))
    workspace.run_classic_preset()
    workspace.run_cli_expect_success("export", "out", "cutouts", "soft", "coco", "yolo", "csv")
    assert "Export again" not in workspace.run_classic_preset().stderr
    assert list_exports(workspace) == list(EXPORT_PATHS)

    if change == "mask edited":
        workspace.save_image("out/accepted/img_00.png", EMPTY_MASK)
    elif change == "image edited":
        workspace.save_image("photos/img_00.png", workspace.make_scene(0)[0] + 1)
    else:
        (workspace / "photos/img_00.png").unlink()
    assert "Export again" in workspace.run_classic_preset().stderr
    assert list_exports(workspace) == []


def test_export_of_edited_mask_removes_exports_of_previous_mask(workspace_with_run):
    workspace = workspace_with_run
    workspace.run_cli_expect_success("export", "out", "soft", "coco")
    workspace.save_image("out/masks/img_00.png", EMPTY_MASK)
    assert "coco.json" in workspace.run_cli_expect_success("export", "out", "csv").stderr
    workspace.run_cli_expect_success("export", "out", "yolo")
    assert list_exports(workspace) == ["yolo", "masks.csv"]
    assert (workspace / "out/soft/img_01.png").exists()


def test_rerun_backs_up_earlier_mask_restored_by_user(workspace_with_run):
    workspace = workspace_with_run
    earlier_png = (workspace / "out/masks/img_00.png").read_bytes()
    workspace.save_image("out/accepted/img_00.png", EMPTY_MASK)
    workspace.run_classic_preset()
    (workspace / "out/masks/img_00.png").write_bytes(earlier_png)
    workspace.run_classic_preset()
    assert (workspace / "out/edited/masks/img_00.png").read_bytes() == earlier_png


def test_rerun_without_previous_annotations_warns_once(workspace_with_run):
    workspace = workspace_with_run
    for _ in range(2):
        assert "Warning" not in workspace.run_classic_preset("--masks", "truth/img_00.png").stderr
    assert f"--masks {workspace / 'truth/img_00.png'}" in workspace.run_classic_preset().stderr
    assert "--masks" not in workspace.run_classic_preset().stderr


@pytest.mark.parametrize("store", ["out/store.zarr", "external.zarr"])
def test_prune_keeps_run_referenced_by_output_directory(workspace_with_run, store):
    workspace = workspace_with_run
    if not (workspace / store).exists():
        shutil.copytree(workspace / "out/store.zarr", workspace / store)
    workspace.run_classic_preset("--store", store)
    referenced_run_id = json.loads((workspace / "out/run.json").read_text())["run"]
    for _ in range(2):
        cosegment.segment(workspace / "photos/img_00.png", store=workspace / store, preset="classic")

    workspace.run_cli_expect_success("prune", "--store", store, "--keep", 1)

    run_ids = [run.id for run in cosegment.list_runs(str(workspace / store))]
    assert len(run_ids) == 2
    assert run_ids[0] == referenced_run_id
    assert len(cosegment.rerun(workspace / "out").masks) == 4


def test_export_without_store_rejects_replaced_image(workspace_with_run):
    workspace = workspace_with_run
    workspace.run_classic_preset()
    shutil.rmtree(workspace / "out/store.zarr")
    workspace.save_image("photos/img_00.png", workspace.make_scene(4)[0])
    assert "img_00.png has changed" in workspace.run_cli_expect_error("export", "out", "cutouts")


def test_prune_during_video_decoding_raises(workspace_with_run, monkeypatch):
    workspace = workspace_with_run
    store = str(workspace / "out/store.zarr")
    original_iter_frames = VideoReader.iter_frames
    prune_errors = []

    def iter_frames_then_prune(reader):
        yield from original_iter_frames(reader)
        with pytest.raises(CosegmentError, match="is using the store") as error_info:
            cosegment.prune(store)
        prune_errors.append(error_info.value)

    monkeypatch.setattr(VideoReader, "iter_frames", iter_frames_then_prune)
    workspace.save_video()
    result = cosegment.segment_video(workspace / "clip.mp4", workspace / "out", preset="classic")
    assert len(result.masks) == 4
    assert prune_errors
    cosegment.prune(store)


def test_run_into_input_directory_distinguishes_images_from_corrections_in_accepted(workspace):
    directory = workspace / "photos"
    command = ("run", directory, "-o", directory, *CLASSIC_PRESET)
    workspace.save_image("photos/accepted/input.jpg", workspace.make_scene(4)[0])
    workspace.save_image("photos/accepted/img_01.png", EMPTY_MASK)
    workspace.save_image("photos/accepted/unmatched.png", EMPTY_MASK)
    workspace.run_cli_expect_success(*command)

    (directory / "img_00.png").rename(directory / "accepted/img_00.png")
    workspace.run_cli_expect_success(*command)
    unannotated_names = ("accepted/img_00", "accepted/input", "img_02", "img_03")
    assert read_annotation_types(directory) == dict.fromkeys(unannotated_names) | {"img_01": "mask"}

    shutil.copy(directory / "img_02.png", directory / "accepted")
    assert "accepted/img_02.png lies where" in workspace.run_cli_expect_error(*command)


def test_run_on_exports_of_same_output_directory_fails(workspace_with_run):
    workspace_with_run.run_cli_expect_success("export", "out", "cutouts")
    message = workspace_with_run.run_cli_expect_error("run", "out/cutouts", "-o", "out", *CLASSIC_PRESET)
    assert "another output directory" in message


def test_run_does_not_read_generated_masks_as_annotations(workspace_with_run):
    workspace = workspace_with_run
    workspace.save_image("out/masks/img_00_mask.png", workspace.read_mask("truth/img_00.png"))
    expected = {"img_00": "mask", "img_01": None, "img_02": None, "img_03": None}
    for _ in range(2):
        workspace.run_classic_preset("--masks", "out/masks")
        assert read_annotation_types(workspace / "out") == expected
