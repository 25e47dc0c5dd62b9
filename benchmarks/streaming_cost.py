"""Measure the marginal cost of a streamed image to each cluster process, and extrapolate to a million.

    python benchmarks/streaming_cost.py ../shared/data/pascal/cat/images [--sizes 1000 4000]

Two `fast` runs with equally many references use `dask scheduler`, two single-threaded workers and a store on
disk. The marginal cost is the difference between the runs, divided by the difference of their sizes.
"""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from harness import create_parser, print_header, print_row
from scale import POLL_INTERVAL_SECONDS, WARM_UP_IMAGE_COUNT, RunCommand, measure_disk_usage, write_crops

REFERENCE_COUNT = 100
EXTRAPOLATED_IMAGE_COUNT = 1e6
EXTRAPOLATED_CORE_COUNT = 100
LOOPBACK_OPTIONS = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"
WORKER_ARGUMENTS = "worker", "--nthreads", "1", "--no-nanny"


@contextmanager
def start_cluster(scheduler_file: Path) -> Iterator[list[psutil.Popen]]:
    """Start a scheduler and two workers, and yield their processes in that order."""
    with ExitStack() as stack:

        def start_process(*arguments: str) -> psutil.Popen:
            command = (
                sys.executable,
                "-m",
                "dask",
                *arguments,
                *LOOPBACK_OPTIONS,
                "--scheduler-file",
                scheduler_file,
            )
            process = stack.enter_context(psutil.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        scheduler = start_process("scheduler", "--port", "0")
        workers = [start_process(*WORKER_ARGUMENTS) for _ in range(2)]
        while not scheduler_file.exists() and scheduler.poll() is None:
            time.sleep(POLL_INTERVAL_SECONDS)
        yield [scheduler, *workers]


def get_cpu_seconds(processes: Sequence[psutil.Process]) -> np.ndarray:
    """Return the CPU seconds of the workers, the scheduler and all finished client commands."""
    scheduler_seconds, *worker_seconds = (
        times.user + times.system for times in (process.cpu_times() for process in processes)
    )
    times = psutil.Process().cpu_times()
    return np.array([sum(worker_seconds), scheduler_seconds, times.children_user + times.children_system])


def measure_costs(
    command: RunCommand, scheduler_file: Path, processes: Sequence[psutil.Process]
) -> np.ndarray:
    """Return a run's three CPU times, then the bytes of client memory, the store and the other output."""
    initial_seconds = get_cpu_seconds(processes)
    _, peak_bytes = command.execute(
        cluster_options=["--scheduler", str(scheduler_file), "--wait-for-workers", "2"]
    )
    store_bytes = command.measure_store_bytes()
    output_bytes = measure_disk_usage(command.output_directory) - store_bytes
    return np.r_[get_cpu_seconds(processes) - initial_seconds, peak_bytes, store_bytes, output_bytes]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--sizes", type=int, nargs=2, default=[1000, 4000])
    arguments = parser.parse_args()
    small_count, large_count = arguments.sizes
    costs = {}
    with TemporaryDirectory() as directory:
        scheduler_file = Path(directory, "scheduler.json")
        with start_cluster(scheduler_file) as processes:
            paths = write_crops(sorted(arguments.images.iterdir()), Path(directory, "crops"), large_count)
            for count in WARM_UP_IMAGE_COUNT, small_count, large_count:
                command = RunCommand.from_images(paths[:count], "fast", 2, REFERENCE_COUNT)
                costs[count] = measure_costs(command, scheduler_file, processes)
    marginal_costs = (costs[large_count] - costs[small_count]) / (large_count - small_count)
    worker_seconds, scheduler_seconds, client_seconds, *sizes = marginal_costs
    print_header("Cost", "Per image", "Per million images", name="streaming-cost")
    for title, seconds, core_count in (
        (f"Workers, on {EXTRAPOLATED_CORE_COUNT} cores", worker_seconds, EXTRAPOLATED_CORE_COUNT),
        ("Scheduler, including idle overhead", scheduler_seconds, 1),
        ("Client, which coordinates the run and writes `OUT`", client_seconds, 1),
    ):
        minutes = EXTRAPOLATED_IMAGE_COUNT * seconds / core_count / 60
        print_row(title, f"{1000 * seconds:.1f} ms", f"{minutes:.0f} minutes")
    for title, size in zip(("Client memory", "Store", "`OUT`"), sizes, strict=True):
        print_row(title, f"{size / 1e3:.0f} kB", f"{EXTRAPOLATED_IMAGE_COUNT * size / 1e9:.0f} GB")


if __name__ == "__main__":
    main()
