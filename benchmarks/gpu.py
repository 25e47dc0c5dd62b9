"""Run every GPU test and benchmark. `make gpu` installs the dependencies.

    python benchmarks/gpu.py ../shared/data [--classes aero person]

Each time is the median of several runs with an empty store, after a warm-up run that compiles the kernels.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster
from harness import Benchmark, ImageClass, compute_mean, create_parser, print_header, print_row, score_mask
from random_walker import load_cases, print_solver_comparison
from speed import time_cold_run

import cosegment
from cosegment.pipeline.runtime.device_placement import select_local_devices
from cosegment.tasks.numerics.device import open_gpu

REPEAT_COUNT = 3
DEVICES = "cpu", "gpu"


@contextmanager
def start_gpu_worker() -> Iterator[Client]:
    """Start one worker process that uses all cores and declares a GPU resource."""
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=1, threads_per_worker=CPU_COUNT, resources={"GPU": 1}, memory_limit=0, **loopback
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def segment_on_worker(client: Client, image_class: ImageClass, device: str) -> tuple[float, cosegment.Result]:
    """Segment a class with an empty store, and return the duration in seconds and the result."""
    with TemporaryDirectory() as output_directory:
        start_time = time.perf_counter()
        result = cosegment.segment(image_class.images, output_directory, client=client, device=device)
        return time.perf_counter() - start_time, result


def compare_devices(
    title: str, image_class: ImageClass, time_run: Callable[[ImageClass, str], float]
) -> None:
    """Print a row with the median of `time_run` on each device."""

    def measure_median(device: str) -> float:
        time_run(image_class, device)  # Warm-up.
        return np.median([time_run(image_class, device) for _ in range(REPEAT_COUNT)])

    cpu_seconds, gpu_seconds = map(measure_median, DEVICES)
    cells = (f"{value:.2f}" for value in (cpu_seconds, gpu_seconds, gpu_seconds / cpu_seconds))
    print_row(f"{image_class.name}, {len(image_class.images)} images", title, *cells)


def run_tests(_: argparse.Namespace) -> None:
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], check=True)


def print_random_walker(arguments: argparse.Namespace) -> None:
    """Compare the random walker on the GPU and the CPU with scikit-image's."""
    print_solver_comparison(load_cases(arguments.data / "grabcut"), ("bf", "cg_mg"), open_gpu(0))


def print_agreement(arguments: argparse.Namespace) -> None:
    """Compare the GPU's masks with the CPU's, and both with the ground truth."""
    print_header("Class", "IoU of GPU and CPU masks", "IoU, CPU", "IoU, GPU", name="gpu-agreement")
    rows = []
    with start_gpu_worker() as client:
        for image_class in Benchmark(arguments.data).list_classes("pascal"):
            cpu_masks, gpu_masks = (
                segment_on_worker(client, image_class, device)[1].masks for device in DEVICES
            )
            agreement = compute_mean(
                score_mask(gpu_masks[name], mask * np.uint8(255))[0] for name, mask in cpu_masks.items()
            )
            rows.append([agreement, *map(image_class.compute_mean_iou, (cpu_masks, gpu_masks))])
            print_row(image_class.name, *rows[-1])
    print_row("**Mean**", *compute_mean(rows))


def print_timing(arguments: argparse.Namespace) -> None:
    """Time both devices on a running worker, and through the command line."""

    def time_worker(image_class: ImageClass, device: str) -> float:
        return segment_on_worker(client, image_class, device)[0]

    def time_command(image_class: ImageClass, device: str) -> float:
        return time_cold_run(image_class.directory / "images", "--device", device)

    classes = Benchmark(arguments.data, class_names=arguments.classes).list_classes("pascal")
    print_header("Class", f"On {CPU_COUNT} cores", "CPU seconds", "GPU seconds", "Ratio", name="gpu-timing")
    with start_gpu_worker() as client:
        for image_class in classes:
            compare_devices("Running worker", image_class, time_worker)
    for image_class in classes:
        compare_devices("Whole command", image_class, time_command)


def main() -> None:
    steps = {
        "tests": run_tests,
        "random-walker": print_random_walker,
        "agreement": print_agreement,
        "timing": print_timing,
    }
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=steps, default=list(steps))
    parser.add_argument("--classes", nargs="+", default=["aero", "person"], help="PASCAL classes to time")
    arguments = parser.parse_args()
    print(f"{', '.join(select_local_devices('gpu').gpu_names)}, and {CPU_COUNT} cores", flush=True)
    for name in arguments.only:
        steps[name](arguments)


if __name__ == "__main__":
    main()
