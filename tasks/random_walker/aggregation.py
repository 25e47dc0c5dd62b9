"""Graph coarsening for multigrid. Nodes merge within square cells, but never across a weak edge."""

from dataclasses import dataclass

import numpy as np

from cosegment.tasks.numerics.device import Array
from cosegment.tasks.random_walker.kernels import jit_kernel

CELL_SIZE = 3  # Edge length of a cell in nodes. 4 is no faster, and less accurate.
# An edge is strong above this fraction of the smaller of its two aggregates' largest weights.
# A higher ratio needs more levels, and a lower one more iterations.
STRONG_EDGE_RATIO = 0.15
# A cell ID is image << IMAGE_BIT_SHIFT | row << ROW_BIT_SHIFT | column.
IMAGE_BIT_SHIFT = 32
ROW_BIT_SHIFT = 16


@dataclass(frozen=True)
class LaplacianGraph:
    """The matrix L + diag(diagonal) of a batch of images, with the nodes numbered image by image.

    Attributes
    ----------
    heads, tails, weights : array of shape (n_edges,)
        End nodes and weight of each edge.
    diagonal : array of shape (n_nodes,)
        Term added to the Laplacian's diagonal.
    cells : array of shape (n_nodes,)
        ID of the cell within which each node may merge.
    """

    heads: Array
    tails: Array
    weights: Array
    diagonal: Array
    cells: Array


def coarsen_cells(cells: Array) -> Array:
    """Return the ID of the next level's cell that contains each of `cells`."""
    image_bits = cells >> IMAGE_BIT_SHIFT << IMAGE_BIT_SHIFT
    rows = cells >> ROW_BIT_SHIFT & 0xFFFF
    columns = cells & 0xFFFF
    return image_bits | rows // CELL_SIZE << ROW_BIT_SHIFT | columns // CELL_SIZE


@jit_kernel
def aggregate_nodes(
    heads: np.ndarray, tails: np.ndarray, weights: np.ndarray, cells: np.ndarray, is_included: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge nodes by union-find over the strong edges within each cell.

    Returns
    -------
    aggregates : ndarray of shape (n_nodes,)
        Aggregate index of each node. It is 0 where `is_included` is False.
    aggregate_cells : ndarray of shape (n_aggregates,)
        Cell ID of each aggregate.
    """
    node_count = len(cells)
    max_weights = np.zeros(node_count, np.float32)
    parents = np.empty(node_count, np.uint32)
    for node in range(node_count):
        parents[node] = node
    for edge in range(len(heads)):
        head = heads[edge]
        tail = tails[edge]
        max_weights[head] = max(max_weights[head], weights[edge])
        max_weights[tail] = max(max_weights[tail], weights[edge])

    for edge in range(len(heads)):
        head = heads[edge]
        tail = tails[edge]
        weight = weights[edge]
        if (cells[head] == cells[tail]) & is_included[head] & is_included[tail]:
            while parents[head] != head:
                head = parents[head]
            while parents[tail] != tail:
                tail = parents[tail]
            # Compare whole aggregates, so that a chain of weakly connected nodes cannot join two regions.
            if weight > STRONG_EDGE_RATIO * min(max_weights[head], max_weights[tail]):
                root = min(head, tail)
                parents[head] = parents[tail] = parents[heads[edge]] = parents[tails[edge]] = root
                max_weights[root] = max(max_weights[head], max_weights[tail])

    aggregates = np.zeros(node_count, np.uint32)
    aggregate_cells = np.zeros(node_count + 1, np.uint64)
    aggregate_count = 1
    for node in range(node_count):
        if parents[node] != node:
            aggregates[node] = aggregates[parents[node]]
        elif is_included[node]:
            aggregates[node] = aggregate_count
            aggregate_cells[aggregate_count] = cells[node]
            aggregate_count += 1
    return aggregates, aggregate_cells[:aggregate_count]


@jit_kernel
def merge_edges(
    heads: np.ndarray, tails: np.ndarray, weights: np.ndarray, aggregates: np.ndarray, diagonal: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sum the edge weights between each pair of aggregates.

    Edges to aggregate 0 are added to `diagonal` in place. Returns the heads, tails and weights of the
    coarse edges, with each head below its tail.
    """
    coarse_heads = np.empty(len(heads), np.uint32)
    coarse_tails = np.empty(len(heads), np.uint32)
    coarse_weights = np.empty(len(heads), np.float32)
    # Each aggregate has a linked list of the coarse edges whose tail it is.
    first_edge = np.full(len(diagonal), -1, np.int32)
    next_edge = np.empty(len(heads), np.int32)
    edge_count = 0
    for edge in range(len(heads)):
        head = aggregates[heads[edge]]
        tail = aggregates[tails[edge]]
        if head == tail or weights[edge] == 0:
            continue
        low = min(head, tail)
        high = max(head, tail)
        if low == 0:
            diagonal[high] += weights[edge]
            continue
        match = first_edge[high]
        while match >= 0 and coarse_heads[match] != low:
            match = next_edge[match]
        if match >= 0:
            coarse_weights[match] += weights[edge]
        else:
            coarse_heads[edge_count] = low
            coarse_tails[edge_count] = high
            coarse_weights[edge_count] = weights[edge]
            next_edge[edge_count] = first_edge[high]
            first_edge[high] = edge_count
            edge_count += 1
    return coarse_heads[:edge_count], coarse_tails[:edge_count], coarse_weights[:edge_count]
