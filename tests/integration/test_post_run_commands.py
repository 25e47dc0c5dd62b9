"""The commands `evaluate`, `suggest` and `export` on a finished run."""

import json
import shutil

import numpy as np
import pytest

import cosegment

VOC_COW_ID = 10
VOC_PERSON_ID = 15
VOC_VOID_ID = 255


@pytest.fixture
def workspace_with_perfect_masks(workspace_with_run):
    """A workspace with a finished run whose masks equal the ground truth."""
    shutil.copytree(workspace_with_run / "truth", workspace_with_run / "out/masks", dirs_exist_ok=True)
    return workspace_with_run


def evaluate_as_json(workspace, *options):
    return json.loads(workspace.run_cli_expect_success("evaluate", "out", "truth", "--json", *options).stdout)


def test_evaluate_with_edited_mask_scores_each_image_and_mean(workspace_with_perfect_masks):
    workspace = workspace_with_perfect_masks
    workspace.save_image("out/masks/img_03.png", np.zeros((72, 96), bool))
    evaluation = evaluate_as_json(workspace)
    background_percent = 100 * (1 - workspace.read_mask("truth/img_03.png").mean())
    assert evaluation["photos"]["img_03"] == {"j": 0, "p": pytest.approx(background_percent), "f": 0}
    assert evaluation["mean"] == {"j": 75, "p": pytest.approx((300 + background_percent) / 4), "f": 75}

    header, *_, mean_row = workspace.run_cli_expect_success("evaluate", "out", "truth").stdout.splitlines()
    assert header.split() == ["IoU", "Acc", "F", "image"]
    assert mean_row.split()[0] == "75.0"
    assert mean_row.endswith("mean of 4 images")


def test_evaluate_with_missing_mask_scores_zero(workspace_with_perfect_masks):
    (workspace_with_perfect_masks / "out/masks/img_01.png").unlink()
    evaluation = evaluate_as_json(workspace_with_perfect_masks)
    assert evaluation["missing"] == ["img_01"]
    assert evaluation["mean"]["j"] == 75


def test_evaluate_with_unmatched_ground_truth_warns_with_its_name(workspace_with_perfect_masks):
    workspace = workspace_with_perfect_masks
    workspace.save_image("truth/img_77.png", workspace.read_mask("truth/img_00.png"))
    assert "img_77" in workspace.run_cli_expect_success("evaluate", "out", "truth").stderr


def test_evaluate_excludes_input_masks_and_images_without_ground_truth(workspace_with_run):
    workspace = workspace_with_run
    cosegment.segment(
        workspace / "photos", workspace / "out", masks=[workspace / "truth/img_00.png"], preset="classic"
    )
    (workspace / "truth/img_01.png").unlink()
    evaluation = evaluate_as_json(workspace)
    assert evaluation["left_out"] == {"img_00": "mask given", "img_01": "no truth"}
    assert list(evaluation["photos"]) == ["img_02", "img_03"]
    assert sorted(cosegment.suggest(workspace / "out", 9)) == ["img_01", "img_02", "img_03"]


def test_evaluate_with_label_selects_class_and_ignores_void(workspace_with_perfect_masks):
    workspace = workspace_with_perfect_masks

    for path in (workspace / "truth").iterdir():
        class_map = workspace.read_mask(f"truth/{path.name}").astype(np.uint8) * VOC_COW_ID
        class_map[:4] = VOC_PERSON_ID
        class_map[30:40] = VOC_VOID_ID
        workspace.save_class_map(path, class_map)
    assert "--label" in workspace.run_cli_expect_error("evaluate", "out", "truth")
    assert evaluate_as_json(workspace, "--label", "cow")["mean"] == {"j": 100, "p": 100, "f": 100}


def test_suggest_command_prints_source_paths_in_rank_order(workspace_with_run):
    manifest = json.loads((workspace_with_run / "out/run.json").read_text())
    ranked_images = sorted(manifest["photos"], key=lambda image: image["suggestion"])
    lines = workspace_with_run.run_cli_expect_success("suggest", "out", "-n", 2).stdout.splitlines()
    assert lines == [image["origin"] for image in ranked_images[:2]]


def test_export_without_store_uses_current_masks(workspace_with_run):
    workspace = workspace_with_run
    workspace.save_image("out/masks/img_00.png", np.zeros((72, 96), bool))
    shutil.rmtree(workspace / "out/store.zarr")
    result = workspace.run_cli_expect_success("export", "out", "cutouts", "soft", "coco", "yolo", "csv")
    paths = result.stdout.splitlines()
    assert len(paths) == 5
    assert all((workspace / path).exists() for path in paths)
    assert len(json.loads((workspace / "out/coco.json").read_text())["annotations"]) == 3
    assert not workspace.read_mask("out/soft/img_00.png").any()
    assert workspace.read_mask("out/soft/img_01.png").any()
