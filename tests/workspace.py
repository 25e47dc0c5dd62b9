"""Shared fixtures: small synthetic images that are easy to segment, and a runner for the command line."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import pytest
from click.testing import CliRunner
from distributed import Client
from PIL import Image

from cosegment.cli.commands import main

IMAGE_HEIGHT = 72
IMAGE_WIDTH = 96
FOREGROUND_COLOR = (240, 110, 30)
BACKGROUND_COLORS = [(60, 120, 60), (70, 100, 170), (130, 130, 130), (40, 60, 80)]
VOC_COW_ID = 10
VOC_DOG_ID = 12


def make_scene(index):
    """Return an image of an orange disc on a uniform, slightly noisy background, and its mask."""
    rng = np.random.default_rng(index)
    rows, columns = np.ogrid[:IMAGE_HEIGHT, :IMAGE_WIDTH]
    center_row = 32 + 2 * (index % 4)
    center_column = 38 + 5 * (index % 5)
    radius = 17 + index % 3
    mask = np.hypot(rows - center_row, columns - center_column) < radius
    colors = np.where(mask[..., None], FOREGROUND_COLOR, BACKGROUND_COLORS[index % 4])
    noise = rng.normal(0, 3, (IMAGE_HEIGHT, IMAGE_WIDTH, 3))
    return (colors + noise).astype(np.uint8), mask


@dataclass(frozen=True)
class Workspace:
    """A working directory, with images in photos/, ground truth in truth/, and a run's output in out/."""

    path: Path

    make_scene = staticmethod(make_scene)

    def __truediv__(self, name):
        return self.path / name

    def save_image(self, name, array):
        """Save `array` at the relative path `name`, booleans as 0 and 255. Return the absolute path."""
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = array.astype(np.uint8) * 255 if array.dtype == bool else array
        Image.fromarray(pixels).save(path)
        return path

    def save_class_map(self, name, class_map):
        """Save uint8 class IDs as a palette image."""
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(class_map)
        image.putpalette(list(range(256)) * 3)
        image.save(path)

    def save_voc_dataset(self):
        """Create VOC2012/ with two cows and two dogs. One of each is in the training split."""
        for index, class_id in enumerate([VOC_COW_ID, VOC_COW_ID, VOC_DOG_ID, VOC_DOG_ID]):
            pixels, mask = make_scene(index)
            self.save_image(f"VOC2012/JPEGImages/img_0{index}.jpg", pixels)
            self.save_class_map(
                f"VOC2012/SegmentationClass/img_0{index}.png", mask.astype(np.uint8) * class_id
            )
        split_directory = self / "VOC2012/ImageSets/Segmentation"
        split_directory.mkdir(parents=True)
        (split_directory / "train.txt").write_text("img_00\nimg_02\n")

    def save_video(self):
        """Create clip.mp4 with four frames that shift right by 3 pixels each. Return the first mask."""
        pixels, mask = make_scene(0)
        with av.open(self / "clip.mp4", "w") as container:
            stream = container.add_stream(
                "libx264", rate=10, width=IMAGE_WIDTH, height=IMAGE_HEIGHT, options={"crf": "8"}
            )
            for frame_index in range(4):
                frame = av.VideoFrame.from_ndarray(np.roll(pixels, 3 * frame_index, axis=1), "rgb24")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return mask

    def read_mask(self, name):
        """Read the image at the relative path `name` as a boolean array."""
        return np.asarray(Image.open(self.path / name)) > 127

    def list_masks(self, output_directory="out"):
        """Return the sorted paths of the mask files, relative to masks/."""
        mask_directory = self / output_directory / "masks"
        return sorted(str(path.relative_to(mask_directory)) for path in mask_directory.rglob("*.png"))

    def run_cli(self, *arguments):
        """Run a command in the workspace. An exception that would print a traceback fails the test."""
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.path)
            return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    def run_cli_expect_success(self, *arguments):
        """Run a command, assert that it succeeds, and return its result."""
        result = self.run_cli(*arguments)
        assert result.exit_code == 0, result.output
        return result

    def run_classic_preset(self, *options):
        """Segment photos/ into out/ with the preset that downloads no weights."""
        return self.run_cli_expect_success("run", "photos", "-o", "out", "--preset", "classic", *options)

    def run_cli_expect_error(self, *arguments):
        """Run a command, assert that it fails with one error line, and return that line."""
        result = self.run_cli(*arguments)
        assert result.exit_code == 1, result.output
        (line,) = result.output.splitlines()
        assert line.startswith("Error: ")
        return line


def create_workspace(path):
    """Create a workspace at `path` with four images and their ground truth."""
    workspace = Workspace(path)
    for index in range(4):
        pixels, mask = make_scene(index)
        workspace.save_image(f"photos/img_0{index}.png", pixels)
        workspace.save_image(f"truth/img_0{index}.png", mask)
    return workspace


@pytest.fixture(scope="session")
def workspace_factory():
    """The `Workspace` class, for fixtures with a wider scope."""
    return Workspace


@pytest.fixture
def workspace(tmp_path):
    """A workspace with four images and their ground truth."""
    return create_workspace(tmp_path)


@pytest.fixture(scope="session")
def baseline_run(tmp_path_factory):
    """A workspace with a finished run, and the command's result. Tests must not modify it."""
    workspace = create_workspace(tmp_path_factory.mktemp("baseline"))
    return workspace, workspace.run_classic_preset()


@pytest.fixture
def workspace_with_run(workspace, baseline_run):
    """A workspace whose out/ holds a copy of the baseline run."""
    baseline_workspace, _ = baseline_run
    shutil.copytree(baseline_workspace / "out", workspace / "out")
    return workspace


@pytest.fixture
def workspace_with_distractor(workspace):
    """A workspace with a run whose masks also include a purple square, at x=78, y=16 in every image."""
    for index in range(4):
        pixels, _ = make_scene(index)
        pixels[8:24, 70:88] = 220, 40, 220
        workspace.save_image(f"photos/img_0{index}.png", pixels)
    workspace.run_classic_preset()
    assert all(workspace.read_mask(f"out/masks/{name}")[16, 78] for name in workspace.list_masks())
    return workspace


@pytest.fixture(scope="module")
def dask_client():
    """A client of an in-process cluster that listens on loopback."""
    loopback_options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with Client(
        n_workers=1, threads_per_worker=2, processes=False, set_as_default=False, **loopback_options
    ) as client:
        yield client
