"""Tests of the review server's routes and session, without a browser."""

import csv
import io
import json
import re
import shutil
import sys
import zipfile

import numpy as np
import pytest
from PIL import Image
from review_client import CENTER_STROKE, CORNER_STROKE, DISTRACTOR_STROKE, ReviewClient
from scipy.ndimage import distance_transform_edt

import cosegment
from cosegment.pipeline.interactive.region_tracing import trace_region
from cosegment.pipeline.stages.model import fit_foreground
from cosegment.review.scribble_layer import Stroke
from cosegment.review.session import compute_image_id
from cosegment.storage.annotations.alignment import FOREGROUND
from cosegment.storage.output.directory import OutputDirectory
from cosegment.tasks.metrics.binary import compute_iou

IMAGE_SHAPE = (72, 96)
FIRST_IMAGE = "img_00"
SECOND_IMAGE = "img_01"
THIRD_IMAGE = "img_02"
FOREGROUND_CENTER_STROKE = CENTER_STROKE | {"brush": "object"}


@pytest.fixture
def start_review(workspace, dask_client):
    """A function that starts a new review session on the workspace's output directory."""
    return lambda: ReviewClient(workspace / "out", dask_client)


@pytest.fixture
def client(workspace_with_run, start_review):
    return start_review()


@pytest.fixture
def distractor_client(workspace_with_distractor, start_review):
    """A client of a run whose masks wrongly include a distractor."""
    return start_review()


def rasterize_stroke(stroke):
    """Return the uint8 footprint of a stroke in JSON form."""
    return Stroke(np.array(stroke["points"], float), stroke["width"], FOREGROUND).rasterize(IMAGE_SHAPE)


def simulate_crash(*args, **kwargs):
    """Raise SystemExit, which no error handler catches."""
    sys.exit()


def test_stroke_on_distractor_removes_whole_region_from_that_image_only(workspace, distractor_client):
    client = distractor_client
    overlay_path = f"/images/{compute_image_id(FIRST_IMAGE)}/overlay"
    previous_masks = client.read_masks()
    previous_overlay = client.send_request("GET", overlay_path)

    client.draw_stroke(FIRST_IMAGE, DISTRACTOR_STROKE)

    assert client.send_request("GET", overlay_path) != previous_overlay
    assert (client.read_mask(FIRST_IMAGE) != workspace.read_mask("truth/img_00.png")).mean() < 0.005
    assert client.find_changed_masks(previous_masks) == {FIRST_IMAGE}


@pytest.mark.parametrize("width", [1, 4, 10, 25.5])
def test_rasterize_random_segments_covers_pixels_within_half_width(width):
    rng = np.random.default_rng(0)
    pixel_centers = np.indices(IMAGE_SHAPE)[::-1].transpose(1, 2, 0) + 0.5
    for start, end in rng.uniform(-10, 100, (20, 2, 2)):
        direction = end - start
        projection = ((pixel_centers - start) @ direction / np.sum(direction**2)).clip(0, 1)
        distance = np.linalg.norm(pixel_centers - start - projection[..., None] * direction, axis=2)
        actual = rasterize_stroke({"points": [start, end], "width": width}) > 0
        is_mismatch = actual != (distance < width / 2)
        assert (np.abs(distance - width / 2)[is_mismatch] < 1).all()


def test_exact_stroke_changes_only_its_full_size_pixels_and_survives_later_strokes(workspace, start_review):
    workspace.run_classic_preset("--set", "working_side=48")
    client = start_review()
    line_stroke = {"points": [[2, 60.5], [90, 60.5]], "width": 1, "brush": "object", "exact": True}
    hole_stroke = CENTER_STROKE | {"exact": True}
    line_mask = rasterize_stroke(line_stroke) > 0
    hole_mask = rasterize_stroke(hole_stroke) > 0
    assert line_mask.sum() == 89
    expected_mask = (client.read_mask(FIRST_IMAGE) | line_mask) & ~hole_mask

    client.draw_stroke(FIRST_IMAGE, line_stroke)
    client.draw_stroke(FIRST_IMAGE, hole_stroke)
    np.testing.assert_array_equal(client.read_mask(FIRST_IMAGE), expected_mask)

    client = start_review()
    client.draw_stroke(FIRST_IMAGE, {"points": [[2, 66], [90, 66]], "width": 5, "brush": "background"})
    client.draw_stroke(FIRST_IMAGE, FOREGROUND_CENTER_STROKE, points=[[30, 24], [44, 24]])
    mask = client.read_mask(FIRST_IMAGE)
    assert mask[line_mask].all()
    assert not mask[hole_mask].any()


def test_stroke_on_externally_edited_mask_preserves_the_edit(workspace, distractor_client):
    edited_mask = workspace.read_mask("out/masks/img_00.png")
    edited_mask[60:, :10] = True
    workspace.save_image("out/masks/img_00.png", edited_mask)

    distractor_client.draw_stroke(FIRST_IMAGE, DISTRACTOR_STROKE)

    mask = distractor_client.read_mask(FIRST_IMAGE)
    assert mask[60:, :10].all()
    assert not mask[8:24, 70:88].any()


def test_corrected_masks_after_propagation_restart_and_rerun_are_unchanged(workspace, client, start_review):
    client.draw_stroke(FIRST_IMAGE, CENTER_STROKE)
    client.draw_stroke(SECOND_IMAGE, CORNER_STROKE, points=[[48, 36]], width=400)
    client.post_action("accept", SECOND_IMAGE)
    client.post_action("absent", THIRD_IMAGE)
    client.draw_stroke("img_03", CENTER_STROKE, width=400)
    expected_masks = client.read_masks()
    assert client.read_mask(SECOND_IMAGE).all()
    assert not client.read_mask(THIRD_IMAGE).any()
    assert not client.read_mask("img_03").any()

    client.propagate_corrections()
    assert client.read_masks() == expected_masks
    start_review()
    assert client.read_masks() == expected_masks
    workspace.run_classic_preset("--set", "superpixels=100", "--histogram", "l2")
    assert client.read_masks() == expected_masks


def test_corrected_pascal_masks_after_propagation_and_rerun_are_unchanged(
    tmp_path, shared_data, backbone_weights, dask_client
):
    image_paths = sorted(shared_data.glob("pascal/chair/images/*"))[:12]
    ground_truths = {
        path.stem: np.asarray(Image.open(path.parents[1] / f"truth/{path.stem}.png")) > 127
        for path in image_paths
    }
    shutil.copytree(shared_data.parent / "cases/mended-chair/scribbles", tmp_path / "scribbles")
    corrected_mask = cosegment.segment(image_paths, tmp_path, client=dask_client).masks["img_1006"]
    assert compute_iou(corrected_mask, ground_truths["img_1006"]) > 57

    client = ReviewClient(tmp_path, dask_client)
    for _ in range(6):
        for name, ground_truth in ground_truths.items():
            # Draw through the innermost point of the error region.
            distance = distance_transform_edt(client.read_mask(name) != ground_truth)
            y, x = divmod(int(distance.argmax()), distance.shape[1])
            points = [[x - distance[y, x] / 2, y], [x + distance[y, x] / 2, y]]
            brush = "object" if ground_truth[y, x] else "background"
            client.draw_stroke(name, {"points": points, "width": 5, "brush": brush})
    expected_masks = client.read_masks()

    client.propagate_corrections()
    assert client.read_masks() == expected_masks
    cosegment.rerun(tmp_path, client=dask_client)
    assert client.read_masks() == expected_masks


def test_image_view_after_undo_propagation_shows_externally_edited_mask(
    workspace, distractor_client, start_review
):
    client = distractor_client
    workspace.save_image("out/masks/img_01.png", np.tri(*IMAGE_SHAPE, dtype=bool))
    expected_contours = client.get_image_view(SECOND_IMAGE)["mask"]

    client.draw_stroke(FIRST_IMAGE, DISTRACTOR_STROKE)
    client.propagate_corrections()
    client.undo_propagation()

    assert client.get_image_view(SECOND_IMAGE)["mask"] == expected_contours
    assert start_review().get_image_view(SECOND_IMAGE)["mask"] == expected_contours


def test_propagation_reuses_stored_maps_and_matches_run_with_scribbles(workspace, client, dask_client):
    client.draw_stroke(FIRST_IMAGE, CORNER_STROKE)
    client.propagate_corrections()

    stage_seconds = json.loads((workspace / "out/run.json").read_text())["seconds"]
    assert stage_seconds["functional_maps"] == stage_seconds["features"] == 0
    assert stage_seconds["fit"] > 0
    workspace.run_cli_expect_success(
        "run", "photos", "-o", "other", "--preset", "classic", "--scribbles", "out/scribbles"
    )
    assert client.read_masks() == ReviewClient(workspace / "other", dask_client).read_masks()
    assert not client.find_images_with("pending")


def test_scribble_file_after_stroke_equals_stroke_footprint(workspace, client):
    client.draw_stroke(FIRST_IMAGE, CORNER_STROKE)
    assert np.array_equal(Image.open(workspace / "out/scribbles/img_00.png"), rasterize_stroke(CORNER_STROKE))


def test_stroke_without_effect_adds_no_history_entry_and_keeps_acceptance(client):
    for _ in range(2):
        client.draw_stroke(FIRST_IMAGE, CORNER_STROKE)
    client.post_action("accept", FIRST_IMAGE)
    client.draw_stroke(FIRST_IMAGE, CORNER_STROKE)
    view = client.draw_stroke(FIRST_IMAGE, CORNER_STROKE, points=[[-1, 30], [-1, 50]], width=20)

    assert view["card"]["status"] == "accepted"
    assert len(view["authors"]) == 2


def test_stroke_on_image_marked_absent_restores_foreground(workspace, client):
    client.post_action("absent", FIRST_IMAGE)
    client.propagate_corrections()

    view = client.draw_stroke(FIRST_IMAGE, FOREGROUND_CENTER_STROKE)

    assert view["card"]["status"] == "corrected"
    assert compute_iou(client.read_mask(FIRST_IMAGE), workspace.read_mask("truth/img_00.png")) > 90


def test_stroke_near_input_scribbles_preserves_their_pixels(workspace, start_review):
    input_scribbles = rasterize_stroke(CORNER_STROKE)
    workspace.save_image("strokes/img_00.png", input_scribbles)
    workspace.run_classic_preset("--scribbles", "strokes")
    client = start_review()

    client.draw_stroke(FIRST_IMAGE, CORNER_STROKE, points=[[0, 10], [90, 10]], brush="background")

    assert client.read_mask(FIRST_IMAGE)[input_scribbles > 0].all()


def test_session_with_newer_stage_version_keeps_masks_and_accepts_strokes(client, start_review, monkeypatch):
    expected_masks = client.read_masks()
    monkeypatch.setitem(vars(fit_foreground), "version", fit_foreground.version + 1)

    client = start_review()
    assert client.read_masks() == expected_masks
    client.draw_stroke(FIRST_IMAGE, CORNER_STROKE)
    mask = client.read_mask(FIRST_IMAGE)
    assert mask[4, 8]
    assert mask[32, 40]


def test_propagation_lists_changed_masks_and_undo_keeps_later_corrections(distractor_client, start_review):
    client = distractor_client
    client.draw_stroke(FIRST_IMAGE, DISTRACTOR_STROKE)
    previous_masks = client.read_masks()

    client.propagate_corrections()
    changed_names = client.find_images_with("changed_fraction")
    names_without_distractor = {name for name in previous_masks if not client.read_mask(name)[16, 78]}
    assert SECOND_IMAGE in changed_names
    assert changed_names == names_without_distractor - {FIRST_IMAGE}

    client.post_action("accept", SECOND_IMAGE)
    client.undo_propagation()
    assert client.find_changed_masks(previous_masks) == {SECOND_IMAGE}
    assert start_review().read_masks() == client.read_masks()


def test_undo_of_propagation_before_later_stroke_restores_original_masks(distractor_client):
    client = distractor_client
    client.draw_stroke(FIRST_IMAGE, DISTRACTOR_STROKE)
    expected_masks = client.read_masks()
    client.propagate_corrections()
    client.draw_stroke(SECOND_IMAGE, CORNER_STROKE)

    client.undo_propagation()
    client.post_action("undo", SECOND_IMAGE)

    assert client.read_masks() == expected_masks


def test_clear_of_propagated_correction_after_restart_restores_mask(client, start_review):
    original_mask = client.read_mask(FIRST_IMAGE)
    original_confidence = client.get_cards()[FIRST_IMAGE]["confidence"]
    client.draw_stroke(FIRST_IMAGE, CENTER_STROKE)
    client.propagate_corrections()

    client = start_review()
    card = client.post_action("clear", FIRST_IMAGE)["card"]

    assert compute_iou(client.read_mask(FIRST_IMAGE), original_mask) > 99
    assert card["pending"]
    assert not card["status"]
    assert card["confidence"] == pytest.approx(original_confidence, abs=0.1)


@pytest.mark.parametrize("action", ["accept", "absent", "clear", "undo"])
def test_edit_with_stale_version_is_rejected(client, action):
    stale_version = client.get_image_view(FIRST_IMAGE)["card"]["version"]
    client.draw_stroke(FIRST_IMAGE, CENTER_STROKE)
    expected_view = client.get_image_view(FIRST_IMAGE)

    assert b"has just changed" in client.post_action(action, FIRST_IMAGE, version=stale_version, status=409)
    assert client.get_image_view(FIRST_IMAGE) == expected_view


def test_undo_propagation_with_stale_run_id_is_rejected(client):
    client.draw_stroke(FIRST_IMAGE, CENTER_STROKE)
    stale_run_id = client.session.state.manifest.run
    client.propagate_corrections()
    assert b"nothing was undone" in client.undo_propagation(run=stale_run_id, status=409)


def test_correction_during_propagation_stays_pending(client):
    client.draw_stroke(FIRST_IMAGE, CORNER_STROKE)
    client.propagate_corrections(progress=lambda *_: client.post_action("absent", SECOND_IMAGE))

    assert not client.read_mask(SECOND_IMAGE).any()
    assert client.find_images_with("pending") == {SECOND_IMAGE}


def test_restart_after_crash_before_mask_write_applies_saved_stroke(
    workspace, client, start_review, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(OutputDirectory, "invalidate_exports", simulate_crash)
        with pytest.raises(SystemExit):
            client.draw_stroke(FIRST_IMAGE, CENTER_STROKE)

    assert workspace.read_mask("out/masks/img_00.png")[32, 40]
    assert not start_review().read_mask(FIRST_IMAGE)[32, 40]


def test_restart_after_crash_during_propagation_restores_previous_masks(
    workspace, distractor_client, start_review, monkeypatch
):
    distractor_client.draw_stroke(FIRST_IMAGE, DISTRACTOR_STROKE)
    expected_masks = distractor_client.read_masks()
    with monkeypatch.context() as patch:
        patch.setattr("cosegment.output.report.render_report", simulate_crash)
        with pytest.raises(SystemExit):
            distractor_client.propagate_corrections()

    assert (workspace / "out/run.json").exists()
    assert distractor_client.read_masks() == expected_masks
    assert start_review().read_masks() == expected_masks


def test_idle_session_allows_new_run_and_loads_it(workspace, client):
    client.draw_stroke(SECOND_IMAGE, CORNER_STROKE)
    workspace.save_image("photos/a_new_one.png", workspace.make_scene(4)[0])
    workspace.run_classic_preset()

    client.draw_stroke(FIRST_IMAGE, CORNER_STROKE)
    client.propagate_corrections()

    assert len(client.get_cards()) == len(workspace.list_masks()) == 5
    assert client.read_mask(FIRST_IMAGE)[4, 8]
    assert client.read_mask(SECOND_IMAGE)[4, 8]


def test_edit_while_directory_is_locked_is_rejected(workspace, client):
    with OutputDirectory(workspace / "out").lock():
        assert b"Another command" in client.post_action("draw", FIRST_IMAGE, CORNER_STROKE, status=409)
        assert not client.get_image_view(FIRST_IMAGE)["card"]["status"]


def assert_report_and_csv_match_cards(output_path, cards):
    """Assert that each image has the same status and confidence in the report, the CSV and `cards`."""
    report_figures = (output_path / "report.html").read_text().split("<figure>")
    csv_text = cosegment.export(output_path, "csv")[0].read_text("utf-8-sig")
    for row in csv.DictReader(csv_text.splitlines()):
        card = cards[row["name"]]
        figure = next(figure for figure in report_figures if f'alt="{row["name"]}' in figure)
        report_statuses = re.findall('"badge">(.*?)<', figure) or [""]
        thumbnail_path = re.findall('src="(.*?)"', figure)[0]
        assert row["status"] == card["status"]
        assert report_statuses == [card["status"]]
        assert float(row["confidence"]) == pytest.approx(card["confidence"], abs=1e-4)
        assert f"confidence {card['confidence']:.2f}" in figure
        assert (output_path / thumbnail_path).is_file()


def test_report_and_csv_after_edits_and_rerun_match_cards(workspace, client):
    client.post_action("accept", FIRST_IMAGE)
    client.draw_stroke(SECOND_IMAGE, CORNER_STROKE)
    client.post_action("accept", THIRD_IMAGE)
    client.post_action("undo", THIRD_IMAGE)
    for _ in range(2):
        cards = client.get_cards()
        statuses = [cards[name]["status"] for name in (FIRST_IMAGE, SECOND_IMAGE, THIRD_IMAGE)]
        assert statuses == ["accepted", "corrected", ""]
        assert cards[FIRST_IMAGE]["confidence"] == 1
        assert_report_and_csv_match_cards(workspace / "out", cards)
        workspace.run_classic_preset()


def test_download_of_exported_directory_is_zip_archive_until_masks_change(workspace, client):
    client.send_request("GET", "/export/cutouts", status=404)
    assert client.send_request("POST", "/export/cutouts") == {"path": str(workspace / "out/cutouts")}

    archive = zipfile.ZipFile(io.BytesIO(client.send_request("GET", "/export/cutouts")))
    assert archive.read("cutouts/img_03.png") == (workspace / "out/cutouts/img_03.png").read_bytes()

    client.draw_stroke(FIRST_IMAGE, CORNER_STROKE)
    assert b"Export again" in client.send_request("GET", "/export/cutouts", status=409)


def test_stroke_on_user_scribble_file_keeps_its_colors_and_backs_it_up(workspace, start_review):
    rgba = np.zeros((*IMAGE_SHAPE, 4), np.uint8)
    rgba[30:34, 36:44] = (255, 0, 0, 255)
    original_png = workspace.save_image("out/scribbles/img_00.png", rgba).read_bytes()
    options = ("--scribbles", "out/scribbles", "--scribble-colors", "red,green")
    workspace.run_classic_preset(*options)
    client = start_review()
    assert not client.find_images_with("pending")

    client.draw_stroke(FIRST_IMAGE, CORNER_STROKE)
    client.draw_stroke(FIRST_IMAGE, DISTRACTOR_STROKE, exact=True, brush="object")
    expected_mask = client.read_mask(FIRST_IMAGE)
    assert expected_mask[[4, 32], [8, 40]].all()

    client.propagate_corrections()
    np.testing.assert_array_equal(client.read_mask(FIRST_IMAGE), expected_mask)
    workspace.run_classic_preset(*options)
    np.testing.assert_array_equal(client.read_mask(FIRST_IMAGE), expected_mask)
    assert Image.open(workspace / "out/scribbles/img_00.png").convert("RGB").getpixel((8, 4)) == (255, 0, 0)
    assert (workspace / "out/edited/scribbles/img_00.png").read_bytes() == original_png


def test_correction_files_added_during_session_update_masks(workspace, client):
    workspace.save_image("out/scribbles/img_00.png", rasterize_stroke(CORNER_STROKE))
    workspace.save_image("out/accepted/img_01.png", np.ones(IMAGE_SHAPE, bool))

    assert client.find_images_with("pending") == {FIRST_IMAGE, SECOND_IMAGE}
    assert client.read_mask(FIRST_IMAGE)[4, 8]
    assert client.read_mask(SECOND_IMAGE).all()


def test_stroke_on_input_mask_changes_only_covered_pixels(workspace, start_review):
    workspace.run_classic_preset("--masks", "truth/img_00.png")
    client = start_review()

    client.draw_stroke(FIRST_IMAGE, CORNER_STROKE)

    expected_mask = workspace.read_mask("truth/img_00.png") | (rasterize_stroke(CORNER_STROKE) > 0)
    np.testing.assert_array_equal(client.read_mask(FIRST_IMAGE), expected_mask)


def test_video_review_without_source_file_updates_mask_and_overlay(workspace, start_review):
    workspace.save_video()
    workspace.run_cli_expect_success("video", "clip.mp4", "-o", "out", "--preset", "classic")
    (workspace / "clip.mp4").unlink()
    client = start_review()
    previous_overlay = (workspace / "out/overlay.mp4").read_bytes()
    previous_mask = client.read_mask("00001")

    client.draw_stroke("00001", CENTER_STROKE)
    removed_area = (previous_mask & ~client.read_mask("00001")).sum()
    assert removed_area > 2 * rasterize_stroke(CENTER_STROKE).sum()

    client.propagate_corrections()
    assert not client.read_mask("00001")[32, 40]
    assert (workspace / "out/overlay.mp4").read_bytes() != previous_overlay


def test_fetched_run_without_source_images_propagates_corrections(workspace, dask_client, start_review):
    store_path = workspace / "bucket"
    run_id = cosegment.submit(workspace / "photos", preset="classic", client=dask_client, store=store_path)
    cosegment.wait(str(store_path), run_id)
    shutil.rmtree(workspace / "photos")
    cosegment.fetch(store_path, out=workspace / "out")
    client = start_review()

    client.draw_stroke(FIRST_IMAGE, CORNER_STROKE)
    client.propagate_corrections()

    assert client.read_mask(FIRST_IMAGE)[4, 8]
    assert not client.find_images_with("pending")


def test_preset_without_maps_accepts_strokes_and_has_no_traces(workspace, start_review):
    workspace.save_image("strokes/img_00.png", rasterize_stroke(CENTER_STROKE))
    workspace.run_cli_expect_success(
        "run", "photos", "-o", "out", "--preset", "paper-walker", "--scribbles", "strokes"
    )
    client = start_review()

    client.draw_stroke(SECOND_IMAGE, FOREGROUND_CENTER_STROKE)

    assert client.read_mask(SECOND_IMAGE)[workspace.read_mask("truth/img_01.png")].mean() > 0.9
    traces_path = f"/images/{compute_image_id(FIRST_IMAGE)}/traces"
    assert client.send_request("GET", traces_path, x=0.5, y=0.5) == {"traces": []}


def test_trace_region_with_several_map_batches_matches_network_transport(workspace, start_review):
    image_count = 10  # The maps of this many images fill more than one batch.
    for index in range(image_count):
        workspace.save_image(f"photos/img_0{index}.png", workspace.make_scene(index)[0])
    workspace.run_classic_preset()
    run = start_review().session.state.finished_run
    plan = run.get_image_handle(0).plan
    network = plan.map_network.load_image_set().network
    region_graphs = [prior_inputs.regions.load() for prior_inputs in plan.prior_inputs]

    for entry_index in range(image_count):
        handle = run.get_image_handle(entry_index)
        source_trace, *neighbor_traces = trace_region(handle, 40 / 95, 32 / 71, 3)
        assert source_trace.entry_index == entry_index
        assert source_trace.heatmap[32, 40] > 0.5
        assert len(neighbor_traces) == 3

        source_regions = region_graphs[handle.image_index]
        indicator = np.arange(source_regions.labels.max() + 1) == source_regions.labels[32, 40]
        coefficients = np.zeros((image_count, network.maps.shape[1]))
        coefficients[handle.image_index] = source_regions.basis.project(indicator)
        transported = network.transport(coefficients)
        for trace in neighbor_traces:
            target_index = run.get_image_handle(trace.entry_index).image_index
            target_regions = region_graphs[target_index]
            expected = target_regions.basis.expand(transported[target_index])[target_regions.labels]
            assert np.allclose(
                trace.heatmap / trace.heatmap.max(), expected.clip(0) / expected.max(), atol=1e-3
            )


def test_review_command_without_finished_run_reports_error(workspace):
    assert "no finished run" in workspace.run_cli_expect_error("review", "photos")
