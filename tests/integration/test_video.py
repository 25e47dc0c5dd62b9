"""Video segmentation, end to end."""

from functools import partial
from typing import NamedTuple

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import cosegment

HEIGHT = 96
WIDTH = 160
RADIUS = 15
ORANGE = (240, 110, 30)
BLUE = (40, 60, 230)
BACKGROUND_COLOR = (60, 120, 60)


class Disc(NamedTuple):
    """A disc that moves horizontally."""

    color: tuple[int, int, int]
    start_column: int
    velocity: int  # Pixels per frame.


def render_video(*discs, frame_count=8, background_velocity=2):
    """Return frames of textured discs on a panning background, and a list of masks for each disc."""
    rng = np.random.default_rng(0)
    texture = 60 * cv2.GaussianBlur(rng.normal(size=(HEIGHT, WIDTH)), (0, 0), 1.5)[..., None]
    rows, columns = np.ogrid[:HEIGHT, :WIDTH]
    frames = []
    masks_by_disc = [[] for _ in discs]
    for index in range(frame_count):
        pixels = np.add(BACKGROUND_COLOR, np.roll(texture, background_velocity * index, axis=1))
        for disc, masks in zip(discs, masks_by_disc, strict=True):
            offset = disc.velocity * index
            mask = np.hypot(rows - HEIGHT // 2, columns - disc.start_column - offset) < RADIUS
            pixels[mask] = (disc.color + np.roll(texture, offset, axis=1))[mask]
            masks.append(mask)
        frames.append(pixels.clip(0, 255).astype(np.uint8))
    return frames, masks_by_disc


def compute_frame_ious(result, expected_masks):
    mask_pairs = zip(result.masks.values(), expected_masks, strict=True)
    return [(actual & expected).sum() / (actual | expected).sum() for actual, expected in mask_pairs]


@pytest.fixture
def segment_video(dask_client):
    """`cosegment.segment_video` with the classic preset, on the shared cluster."""
    return partial(cosegment.segment_video, preset="classic", client=dask_client)


@pytest.mark.parametrize("moving_index", [0, 1])
def test_segment_video_selects_object_that_moves_against_background(segment_video, moving_index):
    velocities = [2, 2]
    velocities[moving_index] = -2
    frames, masks_by_disc = render_video(Disc(ORANGE, 40, velocities[0]), Disc(BLUE, 115, velocities[1]))
    assert min(compute_frame_ious(segment_video(frames), masks_by_disc[moving_index])) > 0.85


@pytest.mark.parametrize("option", ["masks", "scribbles"])
def test_segment_video_with_annotation_on_later_frame_overrides_motion(segment_video, option):
    frames, (moving_masks, static_masks) = render_video(Disc(ORANGE, 40, -2), Disc(BLUE, 115, 2))
    scribbles = np.zeros((HEIGHT, WIDTH), np.uint8)
    scribbles[46:50] = (static_masks[3] + 2 * moving_masks[3])[46:50]
    annotation = static_masks[3] if option == "masks" else scribbles
    result = segment_video(frames, **{option: {"3": annotation}})
    assert min(compute_frame_ious(result, static_masks)) > 0.85


def test_segment_video_with_mask_tracks_one_of_two_identical_objects(segment_video):
    frames, (target_masks, _) = render_video(Disc(ORANGE, 40, -1), Disc(ORANGE, 115, -1))
    result = segment_video(frames, masks={"0": target_masks[0]})
    assert min(compute_frame_ious(result, target_masks)) > 0.85


def test_segment_video_with_occlusion_gives_empty_masks_then_recovers(segment_video):
    frames, (masks,) = render_video(Disc(ORANGE, 110, -4), frame_count=12)
    background_frames, _ = render_video(frame_count=12)
    frames[5:8] = background_frames[5:8]
    result = segment_video(frames)
    assert [index for index, mask in enumerate(result.masks.values()) if not mask.any()] == [5, 6, 7]
    assert min(compute_frame_ious(result, masks)[8:]) > 0.85


@pytest.mark.parametrize(
    ("frame_count", "settings"), [(1, {}), (4, {}), (4, {"flow": False, "chain_weight": 30})]
)
def test_segment_video_without_motion_selects_salient_object(segment_video, frame_count, settings):
    frames, (masks,) = render_video(Disc(ORANGE, 80, 0), frame_count=frame_count, background_velocity=0)
    assert min(compute_frame_ious(segment_video(frames, settings=settings), masks)) > 0.85


def test_segment_video_with_chain_weight_reduces_area_change_between_frames(segment_video):
    frames, _ = render_video(Disc(ORANGE, 80, -2), frame_count=3)
    two_disc_frames, _ = render_video(Disc(ORANGE, 80, -2), Disc(ORANGE, 60, -2), frame_count=3)
    frames[1] = two_disc_frames[1]

    def compute_area_change(chain_weight):
        masks = segment_video(frames, settings={"chain_weight": chain_weight, "histogram_rounds": 3}).masks
        return masks["1"].sum() - masks["0"].sum()

    assert compute_area_change(1e6) < compute_area_change(0) / 2


@pytest.mark.parametrize("working_size", [512, 100])
def test_segment_video_on_file_matches_extracted_frames(segment_video, tmp_path, working_size):
    frames, _ = render_video(Disc(ORANGE, 110, -3), frame_count=11)
    video_path = tmp_path / "video.mp4"
    with av.open(video_path, "w") as container:
        stream = container.add_stream("libx264", rate=10, width=WIDTH, height=HEIGHT)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    frame_directory = tmp_path / "frames"
    frame_directory.mkdir()
    with av.open(video_path) as container:
        # The names are not zero-padded, so lexicographic order would put 10 before 2.
        for number, frame in enumerate(container.decode(video=0), 1):
            Image.fromarray(frame.to_ndarray(format="rgb24")).save(frame_directory / f"{number}.png")

    settings = {"working_side": working_size}
    video_masks = list(segment_video(video_path, settings=settings).masks.values())
    frame_masks = list(segment_video(frame_directory, settings=settings).masks.values())
    assert all(mask.any() for mask in video_masks)
    assert np.array_equal(video_masks, frame_masks)


def test_segment_video_on_davis_with_and_without_first_mask_reaches_iou(shared_data, dask_client, tmp_path):
    directory = shared_data / "davis/horsejump-high"
    frame_paths = sorted((directory / "images").iterdir())[:6]
    ground_truth = [
        np.asarray(Image.open(directory / f"truth/{path.stem}.png")) > 127 for path in frame_paths
    ]
    for masks, min_iou in (None, 0.65), ({frame_paths[0].stem: ground_truth[0]}, 0.78):
        result = cosegment.segment_video(
            frame_paths, masks=masks, client=dask_client, store=tmp_path / "store"
        )
        assert np.mean(compute_frame_ious(result, ground_truth)[1:]) > min_iou
