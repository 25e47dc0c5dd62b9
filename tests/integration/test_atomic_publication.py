"""A run, an Apply or an export replaces the previous one completely or not at all."""

import json
import math
import shutil

import numpy as np
import pytest
from review_client import CORNER_STROKE, ReviewClient
from write_failures import fail_writes, read_visible_files

import cosegment
from cosegment import CosegmentError
from cosegment.storage.output.directory import OutputDirectory

STORE_PATH = "out/store.zarr"
FAILURE_POINT_COUNT = 6  # Spread evenly over a command's writes. `test_transaction.py` tries every write.


def list_failure_points(write_count):
    return np.linspace(1, write_count - 1, FAILURE_POINT_COUNT).astype(int).tolist()


def run_and_fail(workspace, source="photos", out=None):
    def raise_error(*_):
        raise CosegmentError("The cluster is gone.")

    options = {"store": workspace / STORE_PATH, "preset": "classic", "progress": raise_error}
    with pytest.raises(CosegmentError, match="is gone"):
        cosegment.segment(workspace / source, out, **options)


def test_yolo_export_with_failure_at_any_write_leaves_old_or_new_dataset(workspace_with_run):
    workspace = workspace_with_run
    cosegment.export(workspace / "out", "yolo", split=0.25)
    old_files = read_visible_files(workspace / "out")

    def export_copy(write_limit):
        path = shutil.copytree(workspace / "out", workspace / f"out-{write_limit}")
        with fail_writes(path, write_limit) as failure:
            cosegment.export(path, "yolo")
        return path, failure.write_count

    path, write_count = export_copy(math.inf)
    new_files = read_visible_files(path)
    assert new_files != old_files
    for write_limit in list_failure_points(write_count):
        path, _ = export_copy(write_limit)
        if (path / "yolo/data.yaml").exists():  # A trainer can load it before Cosegment runs again.
            assert read_visible_files(path) in (old_files, new_files)
        cosegment.suggest(path)
        assert read_visible_files(path) in (old_files, new_files)


def test_export_with_unreadable_image_keeps_previous_dataset(workspace_with_run):
    workspace = workspace_with_run
    workspace.run_classic_preset()
    cosegment.export(workspace / "out", "yolo", split=0.25)
    expected_files = read_visible_files(workspace / "out")
    (workspace / "photos/img_03.png").unlink()
    with pytest.raises(CosegmentError, match="img_03"):
        cosegment.export(workspace / "out", "yolo")
    assert read_visible_files(workspace / "out") == expected_files


def test_export_after_kill_during_apply_finds_old_or_new_result(workspace_with_run, dask_client):
    workspace = workspace_with_run
    ReviewClient(workspace / "out", dask_client).draw_stroke("img_00", CORNER_STROKE)
    old_files = read_visible_files(workspace / "out")

    def apply_to_copy(write_limit):
        path = shutil.copytree(workspace / "out", workspace / f"out-{write_limit}")
        client = ReviewClient(path, dask_client)
        with fail_writes(path, write_limit) as failure:
            client.propagate_corrections()
        return path, failure.write_count

    def omit_run_details(files):
        return {name: content for name, content in files.items() if name not in ("run.json", "report.html")}

    path, write_count = apply_to_copy(math.inf)
    new_files = omit_run_details(read_visible_files(path))
    shutil.copytree(path / "store.zarr", workspace / STORE_PATH, dirs_exist_ok=True)  # Avoids recomputation.
    outcomes = set()
    for write_limit in list_failure_points(write_count):
        path, _ = apply_to_copy(write_limit)
        cosegment.export(path, "csv")[0].unlink()
        files = read_visible_files(path)
        is_old = files["run.json"] == old_files["run.json"]
        assert files == old_files if is_old else omit_run_details(files) == new_files
        outcomes.add(is_old)
    assert outcomes == {True, False}


def test_export_after_failed_run_on_renamed_images_selects_accepted_image(workspace_with_run):
    workspace = workspace_with_run
    workspace.save_image("out/accepted/img_00.png", workspace.make_scene(0)[1])
    workspace.run_classic_preset()
    (workspace / "photos/img_00.png").rename(workspace / "photos/renamed.png")
    run_and_fail(workspace, out=workspace / "out")
    (path,) = cosegment.export(workspace / "out", "csv", accepted=True)
    assert [line.split(",")[0] for line in path.read_text().splitlines()[1:]] == ["img_00"]


def test_fetch_after_failed_run_returns_last_finished_run_of_same_images(workspace_with_run, caplog):
    workspace = workspace_with_run
    workspace.run_classic_preset()
    run_and_fail(workspace)
    assert len(cosegment.fetch(workspace / STORE_PATH).masks) == 4
    assert "did not finish" in caplog.text

    run_and_fail(workspace, "photos/img_00.png")
    with pytest.raises(CosegmentError, match="has failed"):
        cosegment.fetch(workspace / STORE_PATH)


def test_prune_after_failed_runs_keeps_last_finished_run(workspace_with_run):
    workspace = workspace_with_run
    for _ in range(2):
        run_and_fail(workspace)
    store_path = (workspace / STORE_PATH).rename(workspace / "store.zarr")  # No output directory protects it.
    cosegment.prune(store_path, keep=1)
    finished_run, failed_run = cosegment.list_runs(store_path)
    assert failed_run.state == "failed"
    assert len(cosegment.fetch(store_path, finished_run.id).masks) == 4


def test_cutouts_in_another_file_type_keep_earlier_ones_until_masks_change(workspace_with_run):
    workspace = workspace_with_run
    for file_type in ("png", "jpeg"):
        (directory,) = cosegment.export(workspace / "out", "cutouts", file_type=file_type)
    assert sorted(path.suffix for path in directory.iterdir()) == [".jpg"] * 4 + [".png"] * 4

    workspace.save_image("out/masks/img_00.png", workspace.make_scene(1)[1])
    cosegment.export(workspace / "out", "cutouts", file_type="jpeg")
    assert [path.name for path in directory.glob("img_00.*")] == ["img_00.jpg"]


def test_edited_mask_read_from_output_directory_lasts_for_every_run(workspace_with_run):
    workspace = workspace_with_run
    for scene_index in (1, 2):
        edited_mask = workspace.make_scene(scene_index)[1]
        workspace.save_image("out/masks/img_00.png", edited_mask)
        for _ in range(2):
            result = cosegment.segment(
                workspace / "photos", workspace / "out", masks=workspace / "out/masks", preset="classic"
            )
            assert [name for name, image in result.photos.items() if image.label] == ["img_00"]
            assert np.array_equal(workspace.read_mask("out/masks/img_00.png"), edited_mask)


def test_edited_export_read_from_output_directory_is_not_removed(workspace_with_run):
    workspace = workspace_with_run
    (directory,) = cosegment.export(workspace / "out", "labelme")
    path = directory / "img_00.json"
    document = json.loads(path.read_text())
    document["shapes"][0]["points"] = [[20, 15], [60, 15], [60, 50], [20, 50]]
    path.write_text(json.dumps(document))
    for _ in range(2):
        result = cosegment.segment(workspace / "photos", workspace / "out", masks=directory, preset="classic")
        assert result.masks["img_00"][16, 21]


def test_review_after_kill_during_apply_of_4cd9203_restores_manifest(workspace_with_run, dask_client):
    OutputDirectory(workspace_with_run / "out").move_file("run.json", ".cosegment/run.json")
    assert len(ReviewClient(workspace_with_run / "out", dask_client).get_cards()) == 4
    assert (workspace_with_run / "out/run.json").exists()
