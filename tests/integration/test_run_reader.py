"""`open_run`, and the notebook display of a result."""

import io
import re
import shutil
from base64 import b64decode

import numpy as np
import pytest
import xarray
from PIL import Image
from skimage import data

import cosegment
from cosegment import CosegmentError


def compute_centroid(mask):
    """Return the centroid of a boolean mask as (x, y)."""
    return np.argwhere(mask).mean(0)[::-1]


def compute_iou(actual, expected):
    return (actual & expected).sum() / (actual | expected).sum()


def threshold_function(run, name):
    """Return the pixels at which an image's segmentation function exceeds 0.5."""
    return run.functions(name)[run.regions(name)] > 0.5


def rotate_and_upsample(array):
    return np.asarray(Image.fromarray(np.rot90(array)).resize((288, 384)))


def assert_map_transfers_function(run, source, target):
    coefficients = run.basis(source).T @ (run.area(source) * run.functions(source))
    transferred = run.basis(target) @ run.map(source, target) @ coefficients
    assert np.corrcoef(transferred, run.functions(target))[0, 1] > 0.8


@pytest.fixture(scope="module")
def run(baseline_run):
    workspace, _ = baseline_run
    return cosegment.open_run(workspace / "out")


def test_open_run_on_model_alone_provides_arrays_but_no_matching(workspace_with_run):
    model_path = workspace_with_run / "moved.zarr"
    shutil.move(workspace_with_run / "out/model.zarr", model_path)
    shutil.rmtree(workspace_with_run / "out")
    run = cosegment.open_run(model_path)
    model = xarray.open_zarr(model_path)

    assert run.photos == ["img_00", "img_01", "img_02", "img_03"]
    for name in run.photos:
        regions = run.regions(name)
        basis = run.basis(name)
        ground_truth = workspace_with_run.read_mask(f"truth/{name}.png")
        assert compute_iou(threshold_function(run, name), ground_truth) > 0.85
        assert np.allclose(run.area(name), np.bincount(regions.ravel()) / regions.size)
        assert np.allclose(basis.T * run.area(name) @ basis, np.eye(basis.shape[1]), atol=1e-3)
        assert np.array_equal(run.latent(name), model.latent.sel(photo=name))
    for source, target, stored_map in zip(model.source.values, model.target.values, model.maps, strict=True):
        assert np.array_equal(run.map(*model.photo.values[[source, target]]), stored_map)
    with pytest.raises(CosegmentError, match="require the run's output directory"):
        run.match([(1, 1)], "img_00", "img_01")


def test_open_run_with_groups_duplicates_and_unlinked_images_maps_within_group(workspace):
    small_image, small_mask = workspace.make_scene(0)
    large_image, large_mask = map(rotate_and_upsample, workspace.make_scene(3))
    (workspace / "bad.png").write_text("not an image")
    duplicate_name = "a/\udcff"  # Not valid UTF-8.
    images = {
        "a/small": small_image,
        duplicate_name: small_image,
        "a/large": large_image,
        "b/small": small_image,
        "b/bad": workspace / "bad.png",
    }
    settings = {"neighbours": 0, "map_rounds": 1}
    cosegment.segment(images, workspace / "out", groups=True, preset="classic", settings=settings)
    run = cosegment.open_run(workspace / "out")

    assert sorted(run.photos) == sorted(set(images) - {"b/bad"})
    assert_map_transfers_function(run, "a/small", "a/large")
    assert compute_iou(run.transfer(small_mask, duplicate_name, "a/large"), large_mask) > 0.75
    assert compute_iou(run.transfer(large_mask, "a/large", "a/small"), small_mask) > 0.75
    assert np.array_equal(run.map("a/small", duplicate_name), np.eye(30))
    assert np.array_equal(run.match([(3, 4)], "a/small", duplicate_name), [(3, 4)])
    assert np.array_equal(run.transfer(small_image, "a/small", duplicate_name), small_image)
    assert cosegment.open_run(workspace / "out/model.zarr/b").photos == ["b/small"]
    with pytest.raises(CosegmentError, match="different groups"):
        run.transfer(small_mask, "a/small", "b/small")
    with pytest.raises(CosegmentError, match="b/bad was skipped"):
        run.regions("b/bad")
    with pytest.raises(CosegmentError, match="map_rounds"):
        run.latent("a/small")


def test_open_run_on_inference_output_provides_new_images(workspace_with_run):
    workspace = workspace_with_run
    source_image, source_mask = workspace.make_scene(5)
    target_image, target_mask = workspace.make_scene(9)
    cosegment.apply(workspace / "out", {"img_00": source_image, "new": target_image}, workspace / "applied")
    run = cosegment.open_run(workspace / "applied")

    assert run.photos == ["img_00", "new"]
    assert compute_iou(threshold_function(run, "img_00"), source_mask) > 0.85
    x, y = run.match(compute_centroid(source_mask), "img_00", "new").round().astype(int)
    assert target_mask[y, x]
    assert compute_iou(run.transfer(source_mask, "img_00", "new"), target_mask) > 0.75
    assert_map_transfers_function(run, "img_02", "new")
    with pytest.raises(CosegmentError, match="img_02 is one of the model's images"):
        run.match([(1, 1)], "img_02", "new")


def test_functions_with_inverted_mask_is_high_on_annotated_class(workspace_with_run):
    workspace = workspace_with_run
    masks = {"img_00": ~workspace.read_mask("truth/img_00.png")}
    cosegment.segment(workspace / "photos", workspace / "out", masks=masks, preset="classic")
    run = cosegment.open_run(workspace / "out")
    assert compute_iou(threshold_function(run, "img_02"), ~workspace.read_mask("truth/img_02.png")) > 0.9


def test_match_between_video_frames_recovers_translation(workspace):
    mask = workspace.save_video()
    cosegment.segment_video(workspace / "clip.mp4", workspace / "out", preset="classic")
    points = compute_centroid(mask) + np.array([(-14, 0), (0, 14), (14, 0)])
    matched_points = cosegment.open_run(workspace / "out").match(points, "00000", "00003")
    assert np.allclose(matched_points - points, (9, 0), atol=3)


def test_match_with_backbone_finds_keypoints_in_upsampled_crop(tmp_path, backbone_weights):
    image = data.chelsea()
    keypoints = np.array([(172, 115), (316, 135), (262, 243)])  # The cat's eyes and nose.
    crop = image[40:, 90:400].repeat(2, 0).repeat(2, 1)
    cosegment.segment({"cat": image, "crop": crop}, tmp_path / "out", preset="fast")
    matched_points = cosegment.open_run(tmp_path / "out").match(keypoints, "cat", "crop")
    assert np.allclose(matched_points / 2 + (90, 40), keypoints, atol=12)


def test_transfer_and_match_preserve_dtype_shape_and_nan(run, workspace):
    source_image, source_mask = workspace.make_scene(0)
    _, target_mask = workspace.make_scene(3)
    pair = ("img_00", "img_03")

    labels = run.transfer(np.where(source_mask, 200, 7).astype(np.uint8), *pair)
    assert labels.dtype == np.uint8
    assert set(labels.flat) == {7, 200}
    colors = run.transfer(source_image, *pair)
    assert colors.dtype == np.uint8
    assert np.allclose(np.median(colors[target_mask], 0), (240, 110, 30), atol=10)
    constant = np.full((72, 96, 1), 0.25)
    assert np.allclose(run.transfer(constant, *pair), constant)

    matched_points = run.match([[(0, 0), (np.nan, 5)], [(95, 71), (96, 72)]], *pair)
    assert np.isnan(matched_points).all(-1).tolist() == [[False, True], [False, False]]
    assert run.match([], *pair).shape == (0, 2)


@pytest.mark.parametrize(
    ("method", "argument", "source", "expected"),
    [
        ("match", [(1, 1)], "img_02.png", "no image 'img_02.png'. The closest name is 'img_02'"),
        ("match", [(1, 1), (30, 90)], "img_00", "x=30, y=90 lies outside img_00, which is 96 pixels wide"),
        ("match", [(1, 2, 3)], "img_00", "pairs of x and y"),
        ("match", [(1, 2), (3,)], "img_00", "array of numbers"),
        ("transfer", "mask.png", "img_00", "array of numbers"),
        ("transfer", np.zeros((96, 72)), "img_00", "must have the shape (72, 96)"),
        ("transfer", np.full((72, 96), np.nan), "img_00", "NaN"),
    ],
)
def test_match_and_transfer_with_invalid_input_name_cause(run, method, argument, source, expected):
    with pytest.raises(CosegmentError, match=re.escape(expected)):
        getattr(run, method)(argument, source, "img_01")


def test_open_run_without_store_provides_maps_but_no_matching(workspace_with_run):
    shutil.rmtree(workspace_with_run / "out/store.zarr")
    run = cosegment.open_run(workspace_with_run / "out")
    assert_map_transfers_function(run, "img_00", "img_03")
    with pytest.raises(CosegmentError, match="requires the run's store"):
        run.match([(1, 1)], "img_00", "img_01")
    with pytest.raises(CosegmentError, match=r"no model\.zarr found"):
        cosegment.open_run(workspace_with_run / "photos")


def test_result_html_embeds_overlays_and_escapes_names(workspace):
    images = {"<b>&\udcff": workspace.make_scene(0)[0], "plain": workspace.make_scene(1)[0]}
    html = cosegment.segment(images, preset="classic")._repr_html_()
    assert b"&lt;b&gt;&amp;" in html.encode()
    assert "<b>" not in html
    encoded_overlays = re.findall('base64,(.*?)"', html)
    assert len(encoded_overlays) == 2
    for encoded_overlay in encoded_overlays:
        overlay = np.asarray(Image.open(io.BytesIO(b64decode(encoded_overlay))))
        assert overlay[33, 40, 0] > 200
        assert overlay[2, 2].max() < 100
