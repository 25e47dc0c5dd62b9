"""End-to-end runs on files from microscopes, scanners and annotation tools."""

import json
from fractions import Fraction

import av
import numpy as np
import pytest
import tifffile
from PIL import Image

import cosegment

CLASSIC_PRESET = ("--preset", "classic")


def compute_iou(first_mask, second_mask):
    """Return the intersection over union in percent."""
    return 100 * (first_mask & second_mask).sum() / (first_mask | second_mask).sum()


def compute_mean_iou(result, workspace):
    masks = result.masks.values()
    return np.mean([compute_iou(mask, workspace.make_scene(index)[1]) for index, mask in enumerate(masks)])


def rescale_randomly(pixels, rng):
    """Convert an 8-bit image to uint16, int16 or float32, with a random gain and offset."""
    encodings = [
        (np.uint16, rng.uniform(1, 200), rng.uniform(0, 9000)),
        (np.int16, rng.uniform(1, 100), rng.uniform(-32000, 0)),
    ]
    float_gain = 10 ** rng.uniform(-6, 6)
    encodings.append((np.float32, float_gain, float_gain * rng.uniform(-2000, 2000)))
    dtype, gain, offset = encodings[rng.integers(len(encodings))]
    return (pixels * gain + offset).astype(dtype)


@pytest.fixture
def images(workspace):
    return np.stack([workspace.make_scene(index)[0] for index in range(4)])


@pytest.mark.parametrize("seed", range(3))
def test_high_bit_depth_with_any_gain_and_offset_matches_8_bit_iou(workspace, images, dask_client, seed):
    rng = np.random.default_rng(seed)
    # Real images have shadows and highlights that span the value range.
    images[:, 0:4, 0:4] = 0
    images[:, 0:4, 4:8] = 255
    (workspace / "rescaled").mkdir()
    for index, pixels in enumerate(images):
        tifffile.imwrite(
            workspace / f"rescaled/{index}.tif", rescale_randomly(pixels, rng), photometric="rgb"
        )

    baseline_iou = compute_mean_iou(
        cosegment.segment(images, preset="classic", client=dask_client), workspace
    )
    assert baseline_iou > 90
    result = cosegment.segment(workspace / "rescaled", preset="classic", client=dask_client)
    assert compute_mean_iou(result, workspace) > baseline_iou - 3


def test_tiff_stack_with_selected_channels_runs_as_images_or_video(workspace, images):
    noise = np.random.default_rng(0).integers(0, 256, (*images.shape[:3], 2), np.uint8)
    planes = np.moveaxis(np.concatenate([noise, images], axis=3), 3, 1)
    tifffile.imwrite(workspace / "stack.tif", planes, imagej=True, metadata={"axes": "TCYX"})
    assert "5 channels" in workspace.run_cli_expect_error("run", "stack.tif", "-o", "out", *CLASSIC_PRESET)

    options = (*CLASSIC_PRESET, "--channels", "3,4,5")
    workspace.run_cli_expect_success("run", "stack.tif", "-o", "out", *options)
    assert workspace.list_masks() == [f"stack/0000{index}.png" for index in range(4)]
    assert compute_iou(workspace.read_mask("out/masks/stack/00002.png"), workspace.make_scene(2)[1]) > 90
    workspace.run_cli_expect_success("export", "out", "cutouts")
    cutout = np.asarray(Image.open(workspace / "out/cutouts/stack/00002.png"))
    assert (cutout[36, 48] == (*images[2, 36, 48], 255)).all()

    workspace.run_cli_expect_success("video", "stack.tif", "-o", "video", *options)
    assert workspace.list_masks("video") == [f"0000{index}.png" for index in range(4)]


def test_animated_gif_warns_that_only_first_frame_is_used(workspace_with_run, images):
    first_frame, *other_frames = map(Image.fromarray, images)
    path = workspace_with_run / "photos/animated.gif"
    first_frame.save(path, save_all=True, append_images=other_frames)
    assert f"first frame is used of {path}" in workspace_with_run.run_classic_preset().output


def test_transparent_pixels_are_background_and_keep_alpha_in_cutout(workspace, images):
    alpha = np.full(images.shape[1:3], 255, np.uint8)
    alpha[30:40, 40:50] = 0
    alpha[42:44, 44:48] = 200
    alpha[:, 80:] = 0
    for index, pixels in enumerate(images):
        workspace.save_image(f"photos/img_0{index}.png", np.dstack([pixels, alpha]))

    workspace.run_classic_preset("--masks", "truth/img_00.png", "--set", "working_side=64")
    workspace.run_cli_expect_success("export", "out", "cutouts", "soft")

    for index, pixels in enumerate(images):
        mask = workspace.read_mask(f"out/masks/img_0{index}.png")
        cutout = np.asarray(Image.open(workspace / f"out/cutouts/img_0{index}.png"))
        soft_mask = np.asarray(Image.open(workspace / f"out/soft/img_0{index}.png"))
        assert compute_iou(mask, workspace.make_scene(index)[1] & (alpha > 0)) > 85
        assert not mask[alpha == 0].any()
        assert not cutout[alpha == 0].any()
        assert (cutout[..., 3] == soft_mask).all()
        assert (cutout[42, 45] == (*pixels[42, 45], 200)).all()


def test_mostly_empty_annotation_masks_require_empty_masks_option(workspace_with_run):
    workspace = workspace_with_run
    for index in range(4):
        workspace.save_image(f"export/img_0{index}.png", workspace.make_scene(index)[1] & (index == 0))
    workspace.save_image("export/unmatched.png", workspace.make_scene(0)[1])
    message = workspace.run_cli_expect_error("run", "photos", "-o", "out", "--masks", "export")
    assert "--empty-masks unlabelled" in message

    output = workspace.run_classic_preset("--masks", "export", "--empty-masks", "unlabelled").output
    assert "Using masks for 1 of the 4 images" in output
    assert compute_iou(workspace.read_mask("out/masks/img_03.png"), workspace.make_scene(3)[1]) > 90
    skipped_by_reason = json.loads((workspace / "out/run.json").read_text())["request"]["unused_labels"]
    assert [len(names) for names in skipped_by_reason.values()] == [1, 3]
    assert all(name in output for names in skipped_by_reason.values() for name in names)


def test_anamorphic_video_accepts_masks_at_storage_resolution(workspace):
    pixels, mask = workspace.make_scene(0)
    with av.open(workspace / "clip.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=10, width=48, height=72, options={"crf": "8"})
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        for _ in range(2):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels[:, ::2].copy(), "rgb24")))
        container.mux(stream.encode())
    stored_mask = mask[:, ::2]
    workspace.save_image("masks/frame_000000.PNG", stored_mask)
    workspace.save_image("ground_truth/frame_000001.png", stored_mask)

    workspace.run_cli_expect_success("video", "clip.mp4", "-o", "out", "--masks", "masks", *CLASSIC_PRESET)

    assert (workspace.read_mask("out/masks/00000.png") == stored_mask.repeat(2, axis=1)).all()
    assert cosegment.evaluate(workspace / "out", workspace / "ground_truth").mean.j > 85
