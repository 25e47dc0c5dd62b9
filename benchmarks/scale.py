"""Measure time and memory by set size, resumption after a kill, and the speedup from a second worker.

    python benchmarks/scale.py ../shared/data/pascal/cat/images [--only workers|sizes] [--sizes 1000 10000]

The image sets are distinct random crops of the input images. The smaller size is also `references`.
Each measurement is the whole command with an empty store. Workers are threads of one process.
The larger run is killed near its end and restarted; the delay until its first new mask is excluded.
The exit status is nonzero if a limit is exceeded.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import psutil
from harness import create_parser, print_header, print_row
from PIL import Image
from update_tables import LIMIT_EXCEEDED_STATUS

MIN_SPEEDUP = 1.8  # Of two workers over one.
MAX_TIME_GROWTH = 1.1  # Time per image in the larger set, relative to the smaller.
MAX_MEMORY_BYTES = 3e9
MAX_STORE_BYTES_PER_STREAMED_IMAGE = 0.2e6
SPEEDUP_IMAGE_COUNT = 255
SPEEDUP_ROUND_COUNT = 8  # On a shared machine, single rounds vary by 10%.
KILL_PROGRESS = 0.9  # Fraction of masks written. A late kill lets the first command reach its peak memory.
MAX_CROP_MARGIN = 0.1  # Fraction cropped from each side, small enough to keep the object visible.
POLL_INTERVAL_SECONDS = 0.2
WARM_UP_IMAGE_COUNT = 3  # A warm-up run downloads the weights and compiles the kernels.

type Check = tuple[str, bool]  # A description, and whether the limit is met.


@dataclass(frozen=True)
class RunCommand:
    """A `cosegment run` command that reads `directory/images` and writes `directory/out`."""

    directory: Path
    image_count: int
    preset: str
    worker_count: int
    reference_count: int

    @classmethod
    def from_images(cls, paths: list[Path], preset: str, worker_count: int, reference_count: int) -> Self:
        """Create a command whose input directory holds hard links to `paths`."""
        directory = paths[0].parent.with_name(f"{len(paths)}-{preset}-{worker_count}")
        (directory / "images").mkdir(parents=True)
        for path in paths:
            (directory / "images" / path.name).hardlink_to(path)
        return cls(directory, len(paths), preset, worker_count, reference_count)

    @property
    def output_directory(self) -> Path:
        return self.directory / "out"

    def execute(
        self, should_kill: Callable[[], bool] = lambda: False, cluster_options: Sequence[str] = ()
    ) -> tuple[float, int]:
        """Return the command's seconds and peak bytes. It runs locally unless `cluster_options` is set."""
        arguments = ["run", str(self.directory / "images"), "-o", str(self.output_directory)]
        arguments += ["--preset", self.preset, "--set", f"references={self.reference_count}"]
        arguments += cluster_options or ["--workers", str(self.worker_count)]
        return measure_command(arguments, should_kill)

    def execute_with_empty_store(self) -> tuple[float, int, float]:
        """Return the command's seconds and peak bytes, and the backbone's seconds summed over workers."""
        shutil.rmtree(self.output_directory, ignore_errors=True)
        os.sync()  # Otherwise the previous run's store is flushed during this run.
        seconds, peak_bytes = self.execute()
        return seconds, peak_bytes, self.read_manifest()["seconds"]["encode"]

    def read_manifest(self) -> dict:
        return json.loads((self.output_directory / "run.json").read_text())

    def get_mask_mtimes(self) -> dict[str, float]:
        return {path.name: path.stat().st_mtime for path in self.output_directory.glob("masks/*.png")}

    def measure_store_bytes(self) -> int:
        return measure_disk_usage(self.output_directory / "store.zarr")

    def print_measurement(self, seconds: float, peak_bytes: int) -> None:
        print_row(
            f"{self.image_count:,}",
            f"`{self.preset}`",
            self.worker_count,
            f"{seconds:.0f}",
            f"{1000 * seconds / self.image_count:.0f}",
            peak_bytes / 1e9,
            f"{self.measure_store_bytes() / self.image_count / 1e6:.2f}",
        )


def measure_disk_usage(directory: Path) -> int:
    """Return the bytes that are allocated to the contents of `directory`."""
    return sum(512 * path.stat().st_blocks for path in directory.rglob("*"))


def write_crops(sources: list[Path], directory: Path, count: int) -> list[Path]:
    """Write `count` distinct crops, cycling through `sources` so that any prefix is equally diverse."""
    directory.mkdir()
    paths = [directory / f"{index}.jpg" for index in range(count)]

    def write_source_crops(source_index: int) -> None:
        rng = np.random.default_rng(source_index)
        crop_paths = paths[source_index :: len(sources)]
        with Image.open(sources[source_index]) as source:
            image = source.convert("RGB")
        boxes = {}  # Used as an ordered set.
        while len(boxes) < len(crop_paths):
            left, top, right, bottom = map(int, rng.uniform(0, MAX_CROP_MARGIN, 4) * (image.size * 2))
            boxes[left, top, image.width - right, image.height - bottom] = None
        for path, box in zip(crop_paths, boxes, strict=True):
            image.crop(box).save(path, quality=92)

    with ThreadPoolExecutor(2) as executor:
        list(executor.map(write_source_crops, range(len(sources))))
    return paths


def measure_command(
    arguments: list[str], should_kill: Callable[[], bool] = lambda: False
) -> tuple[float, int]:
    """Run `cosegment` until it exits or `should_kill()` is true. Return its seconds and peak RSS in bytes."""
    start_time = time.perf_counter()
    peak_bytes = 0
    process = psutil.Popen([sys.executable, "-m", "cosegment", *arguments], stdout=sys.stderr)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        if should_kill():
            process.kill()
            process.wait()
            return time.perf_counter() - start_time, peak_bytes
        with suppress(psutil.TimeoutExpired):
            process.wait(POLL_INTERVAL_SECONDS)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - start_time, peak_bytes


def check_speedup(paths: list[Path]) -> Iterator[Check]:
    """Compare one worker with two. Runs are interleaved because a shared machine's speed drifts."""
    commands = [
        RunCommand.from_images(paths, "balanced", worker_count, len(paths)) for worker_count in (1, 2)
    ]
    rounds = np.array(
        [[command.execute_with_empty_store() for command in commands] for _ in range(SPEEDUP_ROUND_COUNT)]
    )
    seconds, peak_bytes, backbone_seconds = rounds.mean(0).T
    for command, *measurement in zip(commands, seconds, peak_bytes, strict=True):
        command.print_measurement(*measurement)
    speedup = seconds[0] / seconds[1]
    round_speedups = ", ".join(f"{ratio:.2f}" for ratio in rounds[:, 0, 0] / rounds[:, 1, 0])
    backbone_speedup = 2 * backbone_seconds[0] / backbone_seconds[1]
    yield (
        f"Two-worker speedup: {speedup:.2f} (rounds: {round_speedups}; backbone: {backbone_speedup:.2f})",
        speedup >= MIN_SPEEDUP,
    )


def check_set_sizes(paths: list[Path], reference_count: int) -> Iterator[Check]:
    """Compare a run on the reference images with a run on all `paths`, which is killed and resumed."""
    small = RunCommand.from_images(paths[:reference_count], "fast", 2, reference_count)
    large = RunCommand.from_images(paths, "fast", 2, reference_count)
    small_seconds, small_peak_bytes = small.execute()
    small.print_measurement(small_seconds, small_peak_bytes)

    # Images are streamed in hash order, so a sample of the masks estimates the progress.
    output = large.output_directory
    sampled_masks = [output / "masks" / f"{path.stem}.png" for path in paths[-100:]]
    killed_seconds, killed_peak_bytes = large.execute(
        lambda: np.mean([path.exists() for path in sampled_masks]) >= KILL_PROGRESS
    )
    mtimes_before = large.get_mask_mtimes()
    is_marked_unfinished = (output / "UNFINISHED.txt").exists() and not (output / "run.json").exists()
    resume_time = time.time()
    resumed_seconds, resumed_peak_bytes = large.execute()
    mtimes_after = large.get_mask_mtimes()
    new_mtimes = [mtime for name, mtime in mtimes_after.items() if name not in mtimes_before]
    resume_delay = min(new_mtimes, default=resume_time) - resume_time
    seconds = killed_seconds + resumed_seconds - resume_delay
    peak_bytes = max(killed_peak_bytes, resumed_peak_bytes)
    large.print_measurement(seconds, peak_bytes)

    growth = seconds / large.image_count / (small_seconds / small.image_count)
    yield f"Relative time per image in the larger set: {growth:.2f}", growth <= MAX_TIME_GROWTH
    yield f"Peak memory: {peak_bytes / 1e9:.2f} GB", peak_bytes < MAX_MEMORY_BYTES
    image_bytes = (large.measure_store_bytes() - small.measure_store_bytes()) / (
        large.image_count - reference_count
    )
    yield (
        f"Store per streamed image: {image_bytes / 1e6:.3f} MB",
        image_bytes < MAX_STORE_BYTES_PER_STREAMED_IMAGE,
    )
    yield f"After a kill at {len(mtimes_before)} masks, the output is marked unfinished", is_marked_unfinished
    manifest = large.read_manifest()
    computed_stages = {stage for stage, stage_seconds in manifest["seconds"].items() if stage_seconds}
    are_records_reused = manifest["reused"]["stream"] >= len(mtimes_before) - reference_count
    are_masks_unchanged = mtimes_before.items() <= mtimes_after.items()
    is_complete = len(mtimes_after) == large.image_count
    yield (
        f"The run resumes after {resume_delay:.0f} s and recomputes no finished mask",
        are_records_reused and are_masks_unchanged and is_complete and computed_stages == {"stream"},
    )


def main() -> int:
    parser = create_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--only", choices=["workers", "sizes"])
    parser.add_argument("--sizes", type=int, nargs=2, default=[1000, 10_000])
    arguments = parser.parse_args()
    reference_count, image_count = arguments.sizes
    checks: list[Check] = []
    with TemporaryDirectory() as directory:
        crop_count = (
            SPEEDUP_IMAGE_COUNT if arguments.only == "workers" else max(image_count, SPEEDUP_IMAGE_COUNT)
        )
        paths = write_crops(sorted(arguments.images.iterdir()), Path(directory, "crops"), crop_count)
        RunCommand.from_images(paths[:WARM_UP_IMAGE_COUNT], "balanced", 2, WARM_UP_IMAGE_COUNT - 1).execute()
        print_header(
            "Images",
            "Preset",
            "Workers",
            "Seconds",
            "ms per image",
            "Peak GB",
            "Store, MB per image",
            name="scale",
        )
        if arguments.only != "sizes":
            checks += check_speedup(paths[:SPEEDUP_IMAGE_COUNT])
        if arguments.only != "workers":
            checks += check_set_sizes(paths[:image_count], reference_count)
    print()
    for description, has_passed in checks:
        print(f"{'ok  ' if has_passed else 'FAIL'} {description}.")
    return 0 if all(has_passed for _, has_passed in checks) else LIMIT_EXCEEDED_STATUS


if __name__ == "__main__":
    sys.exit(main())
