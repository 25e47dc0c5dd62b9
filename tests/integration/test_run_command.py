"""The `run` command: its terminal output, its files, and reruns."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import cosegment
from cosegment.tasks.metrics.binary import compute_iou

IMAGE_NAMES = [f"img_0{index}" for index in range(4)]


def read_manifest(workspace):
    return json.loads((workspace / "out/run.json").read_text())


def compute_mask_iou(workspace, name):
    """Return the IoU between an image's mask and its ground truth, in percent."""
    return compute_iou(workspace.read_mask(f"out/masks/{name}.png"), workspace.read_mask(f"truth/{name}.png"))


def get_mask_mtimes(workspace):
    return [path.stat().st_mtime_ns for path in sorted((workspace / "out/masks").iterdir())]


def test_run_writes_binary_full_size_foreground_masks(workspace_with_run):
    assert workspace_with_run.list_masks() == [f"{name}.png" for name in IMAGE_NAMES]
    for name in IMAGE_NAMES:
        with Image.open(workspace_with_run / f"out/masks/{name}.png") as mask:
            assert (mask.mode, mask.size, set(np.unique(mask))) == ("L", (96, 72), {0, 255})
        assert compute_mask_iou(workspace_with_run, name) > 85


def test_run_prints_loopback_dashboard_stages_and_report_path(baseline_run):
    workspace, result = baseline_run
    assert re.search(r"Dashboard: http://127\.0\.0\.1:\d+", result.stderr)
    assert all(stage in result.stderr for stage in read_manifest(workspace)["seconds"])
    assert result.stdout == "4 masks in out/masks\nReport: out/report.html\n"


def test_run_records_request_and_results_in_manifest(baseline_run):
    workspace, _ = baseline_run
    manifest = read_manifest(workspace)
    assert manifest["request"]["photos"] == str(workspace / "photos")
    assert (manifest["preset"], manifest["store"]) == ("classic", "store.zarr")
    assert manifest["settings"]["working_side"] > 0
    assert manifest["versions"]["numpy"] == np.__version__
    for image in manifest["photos"]:
        assert image["found"]
        assert 0 <= image["confidence"] <= 1
        mask = workspace.read_mask(f"out/masks/{image['name']}.png")
        assert image["area"] == pytest.approx(mask.mean(), abs=1e-3)


def test_rerun_without_changes_starts_no_cluster_and_rewrites_no_mask(workspace_with_run):
    original_mtimes = get_mask_mtimes(workspace_with_run)
    assert "Dashboard" not in workspace_with_run.run_classic_preset().output
    assert get_mask_mtimes(workspace_with_run) == original_mtimes


def test_rerun_restores_deleted_mask_and_backs_up_edited_mask(workspace_with_run, baseline_run):
    baseline_workspace, _ = baseline_run
    (workspace_with_run / "out/masks/img_00.png").unlink()
    workspace_with_run.save_image("out/masks/img_01.png", np.ones((72, 96), bool))
    workspace_with_run.run_classic_preset()
    for name in IMAGE_NAMES:
        path = f"out/masks/{name}.png"
        assert np.array_equal(workspace_with_run.read_mask(path), baseline_workspace.read_mask(path))
    assert workspace_with_run.read_mask("out/edited/masks/img_01.png").all()


@pytest.mark.parametrize("image_count", [1, 2])
def test_rerun_with_fewer_images_removes_stale_files(workspace_with_run, image_count):
    for name in IMAGE_NAMES[image_count:]:
        (workspace_with_run / f"photos/{name}.png").unlink()
    workspace_with_run.run_classic_preset()
    assert workspace_with_run.list_masks() == [f"{name}.png" for name in IMAGE_NAMES[:image_count]]
    assert len(list((workspace_with_run / "out/report_files").iterdir())) == image_count
    assert compute_mask_iou(workspace_with_run, "img_00") > 85


def test_rerun_preserves_user_files_in_output_directory(workspace_with_run):
    names = ["notes.txt", "masks/mine.png", "report_files/a.jpg", "overlay.mp4"]
    paths = [workspace_with_run / "out" / name for name in names]
    for path in paths:
        path.write_text("user content")
    workspace_with_run.run_classic_preset()
    assert [path.read_text() for path in paths] == ["user content"] * 4


def test_run_with_input_mask_returns_it_unchanged(workspace_with_run):
    input_mask = workspace_with_run.read_mask("truth/img_00.png").copy()
    input_mask[::7, ::5] ^= True
    workspace_with_run.save_image("input_masks/img_00_mask.png", input_mask)
    workspace_with_run.run_classic_preset("--masks", "input_masks")
    assert np.array_equal(workspace_with_run.read_mask("out/masks/img_00.png"), input_mask)
    annotation_types = [image["label"] for image in read_manifest(workspace_with_run)["photos"]]
    assert annotation_types == ["mask", None, None, None]


def test_run_with_set_and_setting_flags_records_settings(workspace_with_run):
    workspace_with_run.run_classic_preset("--all-present", "--histogram", "none", "--set", "working_side=64")
    settings = read_manifest(workspace_with_run)["settings"]
    assert (settings["all_present"], settings["histogram"], settings["working_side"]) == (True, "none", 64)


def test_run_with_groups_mirrors_directories_and_averages_by_group(workspace_with_run):
    workspace = workspace_with_run
    for directory in workspace / "photos", workspace / "truth":
        for name, group in zip(IMAGE_NAMES, "aaab", strict=True):
            (directory / group).mkdir(exist_ok=True)
            shutil.move(directory / f"{name}.png", directory / group)
    workspace.run_classic_preset("--groups")
    assert workspace.list_masks() == ["a/img_00.png", "a/img_01.png", "a/img_02.png", "b/img_03.png"]

    workspace.save_image("out/masks/b/img_03.png", np.zeros((72, 96), bool))
    evaluation = cosegment.evaluate(workspace / "out", workspace / "truth")
    assert evaluation.classes["b"].j == 0
    assert evaluation.mean.j == pytest.approx(evaluation.classes["a"].j / 2)


def test_run_on_voc_tree_groups_by_class_and_uses_training_split(workspace):
    workspace.save_voc_dataset()
    workspace.run_cli_expect_success(
        "run", "VOC2012", "-o", "out", "--groups", "--masks", "VOC2012", "--preset", "classic"
    )
    evaluation = cosegment.evaluate(workspace / "out", workspace / "VOC2012")
    assert list(evaluation.photos) == ["cow/img_01", "dog/img_03"]
    assert evaluation.mean.j > 85


def test_corrections_override_input_masks_until_deleted(workspace_with_run):
    workspace = workspace_with_run
    ground_truth = workspace.read_mask("truth/img_00.png")
    workspace.save_image("input_masks/img_00.png", ground_truth)
    scribbles = np.zeros((72, 96, 4), np.uint8)
    scribbles[2:8, 2:8] = 0, 255, 0, 255
    correction_paths = [
        workspace.save_image("out/scribbles/img_00.png", scribbles),
        workspace.save_image("out/scribbles/img_02.png", np.zeros_like(scribbles)),
        workspace.save_image("out/accepted/img_01.png", np.zeros_like(ground_truth)),
        workspace.save_image("out/accepted/deleted.png", ground_truth),
    ]
    workspace.run_classic_preset("--masks", "input_masks")
    assert np.array_equal(workspace.read_mask("out/masks/img_00.png"), ground_truth | (scribbles[..., 3] > 0))
    assert not workspace.read_mask("out/masks/img_01.png").any()
    assert [image["label"] for image in read_manifest(workspace)["photos"]] == ["mask", "mask", None, None]

    for path in correction_paths:
        path.unlink()
    result = cosegment.rerun(workspace / "out")
    assert np.array_equal(result.masks["img_00"], ground_truth)
    assert result.masks["img_01"].any()


def test_fetch_into_new_directory_reproduces_run_output(workspace_with_run):
    workspace = workspace_with_run
    store_option = "--store", "out/store.zarr"
    run_id = workspace.run_cli_expect_success("status", *store_option).stdout.split()[0]
    assert "done" in workspace.run_cli_expect_success("status", run_id, *store_option, "--wait").stdout
    workspace.run_cli_expect_success("fetch", run_id, *store_option, "-o", "fetched")
    fetched_manifest = json.loads((workspace / "fetched/run.json").read_text())
    assert fetched_manifest == read_manifest(workspace) | {"store": str(workspace / "out/store.zarr")}
    assert workspace.list_masks("fetched") == workspace.list_masks()


def test_help_imports_no_large_library():
    script = (
        "import sys\n"
        "from cosegment.cli.commands import main\n"
        "main(['run', '--help'], standalone_mode=False)\n"
        "print(*sys.modules)\n"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "--scribble-colors" in output
    imported_modules = set(output.splitlines()[-1].split())
    assert not {"numpy", "dask", "zarr", "PIL", "rich"} & imported_modules
