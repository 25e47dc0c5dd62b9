"""Time each command through the CLI, the Python API and a separate cluster.

    python benchmarks/command_latency.py ../shared/data/voc2007/images [--small 3 300] [--large 3 300]

The image sets are distinct crops of the input images. Large images are upsampled to 24 megapixels.
The Python API is timed in a warmed-up process. The cluster is a scheduler and two warmed-up single-threaded
workers on this machine. `submit` reuses the store of the cluster's run, so it and `status --wait` measure
only their overhead. Sets of many large images are timed on a subset of the commands.
"""

import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
from distributed import LocalCluster
from harness import create_parser, print_header, print_row
from scale import WARM_UP_IMAGE_COUNT, write_crops

import cosegment

LARGE_PIXEL_COUNT = 24e6
SLOW_SET_SIZE = 100  # With this many large images, timing all commands would take an hour.
SLOW_SET_COMMANDS = "run", "run again", "suggest", "prune"
EXPORT_FORMATS = ("coco", "yolo", "labelme", "voc", "csv", "objects"), ("cutouts",)
CLI = "command line"
PYTHON = "Python"
CLUSTER = "cluster"
ENVIRONMENT = dict(os.environ)  # Copied before Dask's nanny adds a malloc setting that slows subprocesses.


def run_cli(*arguments: object) -> None:
    """Run `cosegment` in a subprocess, and raise if it fails."""
    command = sys.executable, "-m", "cosegment", *map(str, arguments)
    subprocess.run(command, env=ENVIRONMENT, check=True, capture_output=True)


def upsample_file(path: Path) -> None:
    """Resize an image file in place to `LARGE_PIXEL_COUNT` pixels."""
    image = cv2.imread(str(path))
    scale = (LARGE_PIXEL_COUNT / image[..., 0].size) ** 0.5
    cv2.imwrite(str(path), cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC))


def iter_steps(
    images: Path, directory: Path, scheduler: str
) -> Iterator[tuple[str, str, Callable[[], object]]]:
    """Yield each command's name, interface and function. Every `run` starts with an empty store."""
    cli_output = directory / "cli"
    api_output = directory / "python"
    cluster_output = directory / "cluster"
    remote = "--scheduler", scheduler
    store = "--store", cluster_output / "store.zarr"
    yield "run", CLI, partial(run_cli, "run", images, "-o", cli_output)
    yield "run", PYTHON, partial(cosegment.segment, images, api_output)
    yield "run", CLUSTER, partial(run_cli, "run", images, "-o", cluster_output, *remote)
    yield "run again", CLI, partial(run_cli, "run", images, "-o", cli_output)
    yield "run again", PYTHON, partial(cosegment.segment, images, api_output)
    yield "apply", CLI, partial(run_cli, "apply", cli_output, images, "-o", directory / "cli-apply")
    yield "apply", PYTHON, partial(cosegment.apply, api_output, images, directory / "python-apply")
    output = "-o", directory / "cluster-apply"
    yield "apply", CLUSTER, partial(run_cli, "apply", cluster_output, images, *output, *remote)
    yield "submit", CLUSTER, partial(run_cli, "submit", images, *store, *remote)
    yield "status --wait", CLUSTER, partial(run_cli, "status", "--wait", *store)
    yield "fetch", CLUSTER, partial(run_cli, "fetch", *store, "-o", directory / "fetched")
    for formats in EXPORT_FORMATS:
        yield f"export {' '.join(formats)}", CLI, partial(run_cli, "export", cli_output, *formats)
        yield f"export {' '.join(formats)}", PYTHON, partial(cosegment.export, api_output, *formats)
    yield "evaluate", CLI, partial(run_cli, "evaluate", cli_output, cli_output / "masks")
    yield "evaluate", PYTHON, partial(cosegment.evaluate, api_output, api_output / "masks")
    yield "suggest", CLI, partial(run_cli, "suggest", cli_output)
    yield "suggest", PYTHON, partial(cosegment.suggest, api_output)
    yield "prune", CLI, partial(run_cli, "prune", "--store", cli_output / "store.zarr", "--keep", 1)
    yield "prune", PYTHON, partial(cosegment.prune, api_output / "store.zarr", keep=1)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--small", type=int, nargs="*", default=[3, 300])
    parser.add_argument("--large", type=int, nargs="*", default=[3, 300])
    parser.add_argument("--only", nargs="+", help="commands to time; most require `run`")
    arguments = parser.parse_args()
    image_sets = [(count, False) for count in arguments.small] + [(count, True) for count in arguments.large]
    durations: dict[tuple[str, str], dict[int, float]] = defaultdict(
        dict
    )  # Seconds by set; 0 is the warm-up.
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster:
        for set_index, (count, is_large) in enumerate([(WARM_UP_IMAGE_COUNT, False), *image_sets]):
            with TemporaryDirectory() as directory:
                images = Path(directory, "images")
                paths = write_crops(sorted(arguments.images.iterdir())[:count], images, count)
                if is_large:
                    with ThreadPoolExecutor(2) as executor:
                        list(executor.map(upsample_file, paths))
                selected = arguments.only or (
                    SLOW_SET_COMMANDS if is_large and count >= SLOW_SET_SIZE else ()
                )
                for name, interface, run_step in iter_steps(
                    images, Path(directory), cluster.scheduler_address
                ):
                    if selected and name not in selected:
                        continue
                    step_durations = durations[name, interface]  # The first access fixes the row order.
                    if set_index == 0 and interface == CLI:  # A new process cannot be warmed up.
                        continue
                    start_time = time.perf_counter()
                    run_step()
                    seconds = time.perf_counter() - start_time
                    step_durations[set_index] = seconds
                    print(f"Set {set_index}, {name}, {interface}: {seconds:.1f} s", file=sys.stderr)
    titles = (f"{count} {'large' if is_large else 'images'}" for count, is_large in image_sets)
    print_header("Seconds", "Interface", *titles, name="commands")
    for (name, interface), step_durations in durations.items():
        cells = (step_durations.get(index, "") for index in range(1, 1 + len(image_sets)))
        print_row(f"`{name}`", interface, *cells)


if __name__ == "__main__":
    main()
