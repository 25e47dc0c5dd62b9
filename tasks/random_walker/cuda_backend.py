"""The CUDA implementation of `Backend`. It uses sorts and dense blocks where the CPU uses linked lists."""

from functools import cache, partial
from typing import Any

import numpy as np

from cosegment.tasks.numerics.device import Array, Device, get_cuda_kernel
from cosegment.tasks.random_walker.aggregation import IMAGE_BIT_SHIFT, STRONG_EDGE_RATIO, LaplacianGraph
from cosegment.tasks.random_walker.cpu_backend import Backend, Operator

# Threads per image in a dot product. CuPy's own reduction would give each row only one block.
DOT_PRODUCT_THREAD_COUNT = 2048


@cache
def get_cuda_backend(gpu: Device) -> Backend:
    """Return the solver backend of `gpu`."""
    return Backend(
        gpu,
        apply_grid_laplacian=get_cuda_kernel(gpu, "apply_grid_laplacian"),
        accumulate_grid_degrees=get_cuda_kernel(gpu, "accumulate_grid_degrees"),
        apply_graph_laplacian=get_cuda_kernel(gpu, "apply_graph_laplacian"),
        scatter_add=get_cuda_kernel(gpu, "scatter_add"),
        gather_add=get_cuda_kernel(gpu, "gather_add"),
        compute_row_dots=partial(_compute_row_dots, gpu),
        aggregate_nodes=partial(_aggregate_nodes, gpu),
        merge_edges=partial(_merge_edges, gpu),
        max_direct_solve_size=200,
        build_direct_solver=partial(_build_dense_solver, gpu),
        compile_operator=partial(_capture_cuda_graph, gpu, gpu.xp.cuda.MemoryPool()),
    )


def _compute_row_dots(gpu: Device, a: Array, b: Array) -> np.ndarray:
    partial_sums = gpu.xp.empty((len(a), DOT_PRODUCT_THREAD_COUNT))
    kernel = get_cuda_kernel(gpu, "compute_partial_dots")
    kernel(partial_sums.size, a.shape[1], DOT_PRODUCT_THREAD_COUNT, a, b, partial_sums)
    return gpu.to_numpy(partial_sums.sum(axis=1))


def _aggregate_nodes(
    gpu: Device, heads: Array, tails: Array, weights: Array, cells: Array, is_included: Array
) -> tuple[Array, Array]:
    """Implement `aggregation.aggregate_nodes`. Merges stay within a cell, so cells run in parallel."""
    xp = gpu.xp
    node_count = len(cells)
    max_weights = xp.zeros(node_count, np.float32)
    get_cuda_kernel(gpu, "compute_max_weights")(len(heads), heads, tails, weights, max_weights)

    edges = xp.flatnonzero((cells[heads] == cells[tails]) & is_included[heads] & is_included[tails])
    edges = edges[xp.argsort(cells[heads[edges]])]
    ratio = xp.full(1, STRONG_EDGE_RATIO, np.float32)
    parents = xp.arange(node_count, dtype=np.uint32)
    merge_nodes = get_cuda_kernel(gpu, "merge_nodes")
    merge_nodes(len(edges), edges, cells[heads[edges]], heads, tails, weights, ratio, max_weights, parents)

    roots = xp.empty(node_count, np.uint32)
    get_cuda_kernel(gpu, "find_roots")(node_count, parents, roots)
    is_root = is_included & (roots == xp.arange(node_count, dtype=np.uint32))
    aggregates = xp.cumsum(is_root, dtype=np.uint32)[roots] * is_included
    return aggregates, xp.concatenate([xp.zeros(1, np.uint64), cells[is_root]])


def _merge_edges(
    gpu: Device, heads: Array, tails: Array, weights: Array, aggregates: Array, diagonal: Array
) -> tuple[Array, Array, Array]:
    """Implement `aggregation.merge_edges` by sorting the pairs of aggregates."""
    xp = gpu.xp
    scatter_add = get_cuda_kernel(gpu, "scatter_add")
    edges = xp.flatnonzero((aggregates[heads] != aggregates[tails]) & (weights > 0))
    weights = weights[edges]
    ends = aggregates[heads[edges]], aggregates[tails[edges]]
    lows = xp.minimum(*ends)
    highs = xp.maximum(*ends)
    scatter_add(len(edges), highs * (lows == 0), weights, diagonal)

    # Code 0 collects the edges that went into the diagonal. The extra element guarantees that it exists.
    codes = (lows.astype(np.uint64) << 32 | highs) * (lows > 0)
    pairs, pair_indices = xp.unique(xp.concatenate([codes, xp.zeros(1, np.uint64)]), return_inverse=True)
    sums = xp.zeros(len(pairs))
    scatter_add(len(edges), pair_indices.astype(np.uint32), weights, sums)
    return (pairs[1:] >> 32).astype(np.uint32), pairs[1:].astype(np.uint32), sums[1:].astype(np.float32)


def _build_dense_solver(gpu: Device, graph: LaplacianGraph, degrees: Array, starts: np.ndarray) -> Operator:
    """Invert each image's block of the matrix, with all blocks padded to one size."""
    xp = gpu.xp
    image_count = len(starts) - 1
    block_size = max(int(np.diff(starts).max()), 1)
    device_starts = xp.asarray(starts)
    image_indices = (graph.cells >> IMAGE_BIT_SHIFT).astype(np.int64)
    offsets = xp.arange(len(image_indices)) - device_starts[image_indices]
    blocks = xp.zeros((image_count, block_size, block_size)) + xp.eye(block_size)
    blocks[image_indices[1:], offsets[1:], offsets[1:]] = (degrees + graph.diagonal)[1:]
    for rows, columns in ((graph.heads, graph.tails), (graph.tails, graph.heads)):
        blocks[image_indices[rows], offsets[rows], offsets[columns]] = -graph.weights
    inverses = xp.ascontiguousarray(xp.linalg.inv(blocks))
    multiply_blocks = get_cuda_kernel(gpu, "multiply_blocks")

    def solve_system(residual: Array) -> Array:
        solution = xp.zeros_like(residual)
        multiply_blocks(image_count * block_size, block_size, device_starts, inverses, residual, solution)
        return solution

    return solve_system


def _capture_cuda_graph(gpu: Device, memory_pool: Any, operator: Operator, example: Array) -> Operator:
    """Capture `operator` as one CUDA graph, because its hundreds of small kernels are launch-bound.

    A replay writes to the addresses of the capture, so these come from `memory_pool`, which only the
    most recent graph uses.
    """
    cuda = gpu.xp.cuda
    input_buffer = gpu.xp.empty_like(example)
    stream = cuda.get_current_stream()
    with cuda.using_allocator(memory_pool.malloc):
        stream.begin_capture()
        try:
            output_buffer = operator(input_buffer)
        finally:
            graph = stream.end_capture()

    # The default argument keeps the operator alive, because the graph reads its arrays.
    def launch_graph(x: Array, _operator: Operator = operator) -> Array:
        input_buffer[...] = x
        graph.launch()
        return output_buffer.copy()

    return launch_graph
