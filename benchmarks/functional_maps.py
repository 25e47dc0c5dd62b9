"""Time the map solver against cvxpy with Clarabel, and the eigensolvers by set size.

    python benchmarks/functional_maps.py ../shared/data/msrc/cow/images

The problems are Eq. 8 on the first images of the directory, with the paper's 367 probe functions. Times are
CPU time on one thread. Requires the `cvxpy` extra.
"""

import time
import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from harness import create_parser, print_header, print_row, read_rgb
from threadpoolctl import threadpool_limits

from cosegment.core.settings import build_settings
from cosegment.tasks.features.classic import build_classic_functional_space, build_classic_region_graph
from cosegment.tasks.features.feature_map import FeatureMap
from cosegment.tasks.features.laplacian_basis import normalize_eigenvalues
from cosegment.tasks.features.sift_gist import compute_dense_sift, compute_gist
from cosegment.tasks.features.visual_words import fit_visual_words
from cosegment.tasks.functional_maps.admm import MapProblem, evaluate_objective, solve_maps
from cosegment.tasks.functional_maps.cvxpy_solver import solve_maps_cvxpy
from cosegment.tasks.functional_maps.eigenproblems import compute_joint_eigenpairs, compute_latent_basis
from cosegment.tasks.functional_maps.image_graph import build_image_graph
from cosegment.tasks.functional_maps.network import MapNetwork

TYPICAL_EDGE_COUNT = 13  # Out-degree of a typical image in a symmetrized 10-nearest-neighbor graph.
ADMM_REPEAT_COUNT = 10  # One ADMM solve is too short to time.
BASIS_SIZE = 30


def measure_cpu_time[T](function: Callable[[], T], repeat_count: int = 1) -> tuple[T, float]:
    """Return the result of `function` and its mean CPU time in seconds."""
    start_time = time.process_time()
    results = [function() for _ in range(repeat_count)]
    return results[0], (time.process_time() - start_time) / repeat_count


def build_second_round_problem(images: list[np.ndarray], preset: str) -> MapProblem:
    """Build the problem for the edges from the first image to the others, with all three terms of Eq. 8."""
    settings = build_settings(preset, {})
    sift_maps = [FeatureMap.from_features(compute_dense_sift(image), compute_gist(image)) for image in images]
    descriptors = np.concatenate([sift.to_unit_features().reshape(-1, 128) for sift in sift_maps])
    words = fit_visual_words(descriptors, settings.codebook.words)
    spaces = []
    for image, sift in zip(images, sift_maps, strict=True):
        regions = build_classic_region_graph(image, sift, settings.regions, settings.classic)
        spaces.append(build_classic_functional_space(image, regions, sift, words, settings.classic))
    is_rescaled = settings.network.rescaled
    probes = np.array([space.probes for space in spaces])
    spectra = np.array(
        [
            normalize_eigenvalues(space.basis.eigenvalues) if is_rescaled else space.basis.eigenvalues
            for space in spaces
        ]
    )

    def build_problem(source: int) -> MapProblem:
        is_target = np.arange(len(images)) != source
        weights = settings.maps.commutativity, settings.maps.ridge
        return MapProblem(probes[source], probes[is_target], spectra[source], spectra[is_target], *weights)

    graph = build_image_graph(np.array([space.descriptor for space in spaces]), len(images))
    maps = np.concatenate([solve_maps(build_problem(source)) for source in range(len(images))])
    scale = len(images) ** 0.5 if is_rescaled else 1
    latent = scale * compute_latent_basis(MapNetwork(graph, maps), settings.network.latent_size)
    return replace(
        build_problem(0),
        consistency=settings.network.consistency,
        source_latent=latent[0],
        target_latents=latent[1:],
    )


def print_solver_comparison(images: list[np.ndarray]) -> None:
    """Print the time and optimality gap of ADMM at each preset's iteration count."""
    import cvxpy  # noqa: F401  (keeps the import out of the timed call)

    problem = build_second_round_problem(images, "paper-maps")
    edge_count = len(problem.target_probes)
    optimal_maps, cvxpy_seconds = measure_cpu_time(partial(solve_maps_cvxpy, problem))
    print_header("Solver", "ms per edge", "Speedup", "Maximum optimality gap", name="map-solver")
    print_row("cvxpy with Clarabel", f"{1000 * cvxpy_seconds / edge_count:.0f}", 1, "")
    for preset in "classic", "paper-maps", "balanced":
        step_count = build_settings(preset, {}).maps.map_steps
        maps, seconds = measure_cpu_time(partial(solve_maps, problem, step_count), ADMM_REPEAT_COUNT)
        gap = (evaluate_objective(problem, maps) / evaluate_objective(problem, optimal_maps) - 1).max()
        cells = f"{1000 * seconds / edge_count:.2f}", f"{cvxpy_seconds / seconds:,.0f}", f"{gap:.2%}"
        print_row(f"ADMM, {step_count} steps, as in `{preset}`", *cells)


def create_synthetic_network(image_count: int) -> MapNetwork:
    """Create noisy maps that attenuate high frequencies, as maps between real images do."""
    rng = np.random.default_rng(0)
    graph = build_image_graph(rng.normal(size=(image_count, 16)), 10).normalize_weights()
    maps = rng.standard_normal((len(graph.sources), BASIS_SIZE, BASIS_SIZE), np.float32)
    maps *= 0.03
    maps += np.diag(np.linspace(1, 0.3, BASIS_SIZE))
    return MapNetwork(graph, maps)


def print_eigensolver_scaling(image_counts: list[int]) -> None:
    """Print the time and peak memory of both eigenproblems for each set size."""
    print_header("Images", "Latent basis, 20 functions", "Joint function", "Peak memory")
    for image_count in image_counts:
        network = create_synthetic_network(image_count)
        costs = np.tile(np.diag(np.linspace(0, 0.1, BASIS_SIZE)), (image_count, 1, 1))
        tracemalloc.start()
        _, latent_seconds = measure_cpu_time(partial(compute_latent_basis, network, 20))
        _, joint_seconds = measure_cpu_time(partial(compute_joint_eigenpairs, network, costs, 1, 2))
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        print_row(
            image_count, f"{latent_seconds:.3f} s", f"{joint_seconds:.3f} s", f"{peak_bytes / 1e6:.0f} MB"
        )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--edges", type=int, default=TYPICAL_EDGE_COUNT)
    parser.add_argument("--sizes", type=int, nargs="*", default=[], help="set sizes for the eigensolvers")
    arguments = parser.parse_args()
    paths = sorted(arguments.images.iterdir())[: arguments.edges + 1]
    with threadpool_limits(1):
        print_solver_comparison([read_rgb(path) for path in paths])
        if arguments.sizes:
            print_eigensolver_scaling(arguments.sizes)


if __name__ == "__main__":
    main()
