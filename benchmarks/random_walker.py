"""Time the random walker against scikit-image's, with identical images, seeds and edge weights.

    python benchmarks/random_walker.py ../shared/data/grabcut

Errors are relative to scikit-image's direct solver. Its cg_mg mode requires pyamg.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from harness import create_parser, print_header, print_row, read_rgb
from PIL import Image
from skimage.segmentation import random_walker
from threadpoolctl import threadpool_limits

from cosegment.tasks.numerics.device import CPU, Device
from cosegment.tasks.random_walker.coupling import HistogramModel, HistogramTarget
from cosegment.tasks.random_walker.histogram_bins import compute_color_texture_bins
from cosegment.tasks.random_walker.problem import RandomWalkerProblem, compute_edge_weights
from cosegment.tasks.random_walker.solver import (
    RandomWalkerRequest,
    solve_random_walker,
    solve_random_walker_batch,
)
from cosegment.tasks.refinement.upsampling import upsample_mask

BETA = 130  # The default of scikit-image.
WEIGHT_FLOOR = 1e-10  # The constant that scikit-image adds to every edge weight.
SKIMAGE_MODES = "bf", "cg_j", "cg_mg"
HISTOGRAM_WEIGHTS: dict[HistogramModel, float] = {"l2": 30, "scale-free": 0.3}
WORKING_SIZE = 500, 375
LARGE_SIZE = 5656, 4242  # 24 megapixels.


class Case(NamedTuple):
    image: np.ndarray
    seeds: np.ndarray
    contrast: float  # See `compute_equivalent_contrast`.


def solve_with_skimage(mode: str, cases: Sequence[Case]) -> list[np.ndarray]:
    """Return scikit-image's foreground probabilities for each case."""
    return [
        random_walker(case.image, case.seeds, BETA, mode, channel_axis=-1, return_full_prob=True)[0]
        for case in cases
    ]


def solve_batch(device: Device, cases: Sequence[Case]) -> list[np.ndarray]:
    """Return the potentials of all cases, solved as one batch."""
    requests = [
        RandomWalkerRequest(
            RandomWalkerProblem(compute_edge_weights(image, contrast, WEIGHT_FLOOR), seeds=seeds)
        )
        for image, seeds, contrast in cases
    ]
    return [result.potentials for result in solve_random_walker_batch(device, requests)]


def solve_sequentially(device: Device, cases: Sequence[Case]) -> list[np.ndarray]:
    return [solve_batch(device, [case])[0] for case in cases]


def compute_equivalent_contrast(image: np.ndarray) -> float:
    """Return the contrast at which `compute_edge_weights` gives scikit-image's weights."""
    values = image / 255
    mean_square = sum(np.sum(np.diff(values, axis=axis) ** 2) for axis in (0, 1)) / (2 * values[..., 0].size)
    return float(BETA / (10 * values.std() * np.sqrt(3)) * mean_square)


def time_call[T](function: Callable[..., T], *arguments: object) -> tuple[T, float]:
    """Return the result of `function(*arguments)` and its duration in milliseconds."""
    start_time = time.perf_counter()
    result = function(*arguments)
    return result, 1000 * (time.perf_counter() - start_time)


def load_cases(directory: Path) -> list[Case]:
    """Load the image and the scribbles in each subdirectory of `directory`."""
    images = [read_rgb(path) for path in sorted(directory.glob("*/images/*"))]
    seeds = [np.array(Image.open(path)) for path in sorted(directory.glob("*/scribbles/*"))]
    return list(map(Case, images, seeds, map(compute_equivalent_contrast, images), strict=True))


def print_solver_comparison(
    cases: Sequence[Case], modes: Sequence[str] = SKIMAGE_MODES, gpu: Device | None = None
) -> None:
    """Time each solver on one thread. Errors are relative to `modes[0]`, and speedups to `modes[-1]`."""
    solvers = {f"scikit-image `{mode}`": partial(solve_with_skimage, mode) for mode in modes}
    solvers["Cosegment, CPU"] = partial(solve_sequentially, CPU)
    if gpu:
        solvers["Cosegment, GPU, sequential"] = partial(solve_sequentially, gpu)
        solvers["Cosegment, GPU, batched"] = partial(solve_batch, gpu)
    results = {}
    cv2.setNumThreads(1)
    with threadpool_limits(1):
        for title, solve in solvers.items():
            # The warm-up compiles the kernels and allocates memory.
            solve(cases if title.startswith("Cosegment") else cases[:1])
            results[title] = time_call(solve, cases)
    reference, _ = results[f"scikit-image `{modes[0]}`"]
    _, baseline_ms = results[f"scikit-image `{modes[-1]}`"]
    table_name = "gpu-random-walker" if gpu else "random-walker"
    print_header(
        "Solver", "Mean ms", f"Speedup over `{modes[-1]}`", "RMS error", "Pixels flipped", name=table_name
    )
    for title, (potentials, ms) in results.items():
        pairs = list(zip(potentials, reference, strict=True))
        error = np.mean([np.sqrt(np.mean((actual - expected) ** 2)) for actual, expected in pairs])
        flipped = np.mean([np.mean((actual > 0.5) != (expected > 0.5)) for actual, expected in pairs])
        print_row(title, ms / len(cases), baseline_ms / ms, f"{error:.3f}", f"{flipped:.2%}")


def print_step_timing(cases: Sequence[Case]) -> None:
    """Time each step of a problem with a prior, which is a blurred and shifted seeded solution."""
    durations = defaultdict(list)

    def time_step[T](title: str, function: Callable[..., T], *arguments: object) -> T:
        result, ms = time_call(function, *arguments)
        durations[title].append(ms)
        return result

    for case in cases:
        image = cv2.resize(case.image, WORKING_SIZE, interpolation=cv2.INTER_NEAREST_EXACT)
        seeds = cv2.resize(case.seeds, WORKING_SIZE, interpolation=cv2.INTER_NEAREST_EXACT)
        bins = (compute_color_texture_bins(image),)
        weights = time_step("Edge weights", compute_edge_weights, image)
        seeded = solve_random_walker(RandomWalkerProblem(weights, seeds=seeds, bins=bins))
        prior = np.roll(cv2.GaussianBlur((seeded.potentials > 0.5).astype(np.float32), (0, 0), 6), 8, axis=1)
        problem = RandomWalkerProblem(weights, prior, 0.03, bins=bins)
        potentials = time_step("Uncoupled solve", solve_random_walker, problem).potentials
        for model, weight in HISTOGRAM_WEIGHTS.items():
            target = HistogramTarget(model, seeded.histogram, weight)
            time_step(
                f"One iteration of `{model}`, λ = {weight}", solve_random_walker, problem, target, potentials
            )
        time_step("Upsampling to 24 megapixels", upsample_mask, potentials, cv2.resize(image, LARGE_SIZE))
    print_header("500 × 375 with a prior", "Median ms", name="random-walker-steps")
    for title, samples in durations.items():
        print_row(title, float(np.median(samples)))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument(
        "directory", type=Path, help="contains */images and */scribbles (1 foreground, 2 background)"
    )
    parser.add_argument("--every", type=int, default=1, help="use every n-th image")
    arguments = parser.parse_args()
    cases = load_cases(arguments.directory)[:: arguments.every]
    print_solver_comparison(cases)
    with threadpool_limits(1):
        print_step_timing(cases)


if __name__ == "__main__":
    main()
