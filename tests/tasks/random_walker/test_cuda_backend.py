"""Batched and GPU solves, checked against single-image solves on the CPU."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from fake_cupy import KERNEL_SOURCE
from scipy.sparse import coo_array

from cosegment.tasks.numerics.device import CPU
from cosegment.tasks.random_walker import solver
from cosegment.tasks.random_walker.coupling import HistogramTarget
from cosegment.tasks.random_walker.cpu_backend import CPU_BACKEND
from cosegment.tasks.random_walker.cuda_backend import get_cuda_backend
from cosegment.tasks.random_walker.grids import GridBatch
from cosegment.tasks.random_walker.multigrid import coarsen_graph
from cosegment.tasks.random_walker.problem import RandomWalkerProblem, compute_edge_weights
from cosegment.tasks.random_walker.solver import (
    RandomWalkerRequest,
    solve_random_walker,
    solve_random_walker_batch,
)

SHAPES = [(70, 90), (9, 11), (100, 40), (1, 300)]
MODELS = [None, "l2", "scale-free"]


def create_requests(create_random_problem, model, tolerance):
    targets = [
        model and HistogramTarget(model, np.linspace(0, 0.2, 7) ** (1 + i / 2), 3 + i) for i in range(4)
    ]
    return [
        RandomWalkerRequest(create_random_problem(i, shape), targets[i], None, tolerance)
        for i, shape in enumerate(SHAPES)
    ]


def assert_batch_matches_cpu(device, requests, max_error):
    for request, actual in zip(requests, solve_random_walker_batch(device, requests), strict=True):
        expected = solve_random_walker(request.problem, request.target, tolerance=request.tolerance)
        assert np.sqrt(np.mean((actual.potentials - expected.potentials) ** 2)) < max_error
        np.testing.assert_allclose(actual.histogram, expected.histogram, atol=max_error)
        assert actual.energy == pytest.approx(expected.energy, rel=max_error, abs=1e-6)


@pytest.mark.parametrize("model", MODELS)
def test_batch_on_cpu_matches_single_solves(create_random_problem, model):
    assert_batch_matches_cpu(CPU, create_requests(create_random_problem, model, 1e-6), 3e-4)


@pytest.mark.parametrize("model", MODELS)
def test_batch_on_gpu_matches_cpu(gpu, create_random_problem, model):
    assert_batch_matches_cpu(gpu, create_requests(create_random_problem, model, 1e-6), 3e-4)


def test_single_iteration_on_gpu_matches_cpu(gpu, create_random_problem, monkeypatch):
    """Convergence would hide a wrong preconditioner, so compare one iteration on identical hierarchies."""

    def merge_edges_sorted(*arguments):
        heads, tails, weights = CPU_BACKEND.merge_edges(*arguments)
        order = np.lexsort((tails, heads))
        return heads[order], tails[order], weights[order]

    direct_solve_size = get_cuda_backend(gpu).max_direct_solve_size
    backend = replace(CPU_BACKEND, max_direct_solve_size=direct_solve_size, merge_edges=merge_edges_sorted)
    monkeypatch.setattr(solver, "CPU_BACKEND", backend)
    problem = create_random_problem(0, (110, 130), confidence=0)
    assert_batch_matches_cpu(gpu, [RandomWalkerRequest(problem, tolerance=10)], 1e-4)
    unconverged = solve_random_walker(problem, tolerance=10).potentials
    converged = solve_random_walker(problem).potentials
    assert np.abs(unconverged - converged).mean() > 0.01


@pytest.mark.parametrize("seed_value", [0, 1, 2])
def test_batch_on_gpu_with_uniform_seeds_returns_constant_potentials(gpu, seed_value):
    shapes = [(1, 1), (5, 7)]
    problems = [
        RandomWalkerProblem(
            compute_edge_weights(np.zeros((*shape, 3), np.uint8)), seeds=np.full(shape, seed_value)
        )
        for shape in shapes
    ]
    for actual in solve_random_walker_batch(gpu, list(map(RandomWalkerRequest, problems))):
        assert (actual.potentials == (seed_value == 1)).all()


@pytest.mark.parametrize("seed", range(3))
def test_coarsen_graph_on_gpu_matches_cpu(gpu, create_random_problem, seed):
    def build_dense_adjacency(graph, to_numpy):
        heads, tails, weights = map(to_numpy, (graph.heads, graph.tails, graph.weights))
        return coo_array((weights, (heads, tails)), (len(graph.diagonal),) * 2).toarray()

    rng = np.random.default_rng(seed)
    grids = GridBatch(
        [create_random_problem(seed, shape).weights for shape in [(30, 40), (45, 20)]], CPU_BACKEND
    )
    graph = grids.build_graph(rng.random(grids.size, np.float32))
    for _ in range(3):
        is_active = (rng.random(len(graph.diagonal)) > 0.1) & (np.arange(len(graph.diagonal)) > 0)
        gpu_graph = type(graph)(*map(gpu.xp.asarray, vars(graph).values()))
        actual, coarse_gpu_graph = coarsen_graph(gpu_graph, gpu.xp.asarray(is_active), get_cuda_backend(gpu))
        aggregates, graph = coarsen_graph(graph, is_active, CPU_BACKEND)
        np.testing.assert_array_equal(gpu.to_numpy(actual), aggregates)
        np.testing.assert_array_equal(gpu.to_numpy(coarse_gpu_graph.cells), graph.cells)
        np.testing.assert_allclose(gpu.to_numpy(coarse_gpu_graph.diagonal), graph.diagonal, rtol=1e-5)
        np.testing.assert_allclose(
            build_dense_adjacency(coarse_gpu_graph, gpu.to_numpy),
            build_dense_adjacency(graph, np.asarray),
            rtol=1e-5,
        )


def test_fake_cupy_rejects_numpy_operands(fake_cupy):
    fake_cupy.cuda.Device(0).use()
    device_array = fake_cupy.zeros(3)
    host_array = np.zeros(3)
    for operation in (
        lambda: device_array + host_array,
        lambda: host_array * device_array,
        lambda: np.sqrt(device_array),
        lambda: np.asarray(device_array),
    ):
        with pytest.raises(TypeError):
            operation()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_kernels_compile_for_oldest_supported_architecture(tmp_path):
    cubin_path = tmp_path / "kernels"
    command = ["nvcc", "-arch=sm_75", "-cubin", "-Werror=all-warnings", "-o", cubin_path, KERNEL_SOURCE]
    subprocess.run(command, check=True)
    assert b"apply_grid_laplacian_i8f4f4f4f4" in cubin_path.read_bytes()
