"""The network of functional maps, and its cycle-consistency matrix W."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from cosegment.tasks.functional_maps.image_graph import ImageGraph
from cosegment.tasks.numerics.jit import compile_kernel


@dataclass(frozen=True)
class MapNetwork:
    """An image graph with a functional map X_ij on each edge. `maps` has shape (E, M, M)."""

    graph: ImageGraph
    maps: np.ndarray

    def transport(self, coefficients: np.ndarray) -> np.ndarray:
        """Return ``Σ_i w_ij X_ij f_i`` for each image j, given the `coefficients` f of shape (N, M, ...)."""
        graph = self.graph
        edge_count = len(self.maps)
        mapped = self.maps @ np.atleast_3d(coefficients).astype(np.float32)[graph.sources]
        incidence = sp.csr_array(
            (graph.weights, (graph.targets, np.arange(edge_count))), (graph.image_count, edge_count)
        )
        return (incidence @ mapped.reshape(edge_count, coefficients[0].size)).reshape(coefficients.shape)

    def build_consistency_matrix(self) -> sp.bsr_array:
        """Return W (N * M, N * M), for which ``trace(YᵀWY) = Σ w_ij ‖X_ij Y_i − Y_j‖²`` (Eq. 6, 9 and 11).

        Edge (i, j) adds w XᵀX to block (i, i), w I to (j, j), −w X to (j, i) and −w Xᵀ to (i, j).
        The graph need not be symmetric. Every diagonal block is stored.
        """
        count = self.graph.image_count
        size = self.maps.shape[1]
        i = self.graph.sources.astype(np.int64)
        j = self.graph.targets.astype(np.int64)
        edge_blocks = np.r_[i * count + i, j * count + j, j * count + i, i * count + j]
        stored_blocks = np.union1d(edge_blocks, np.arange(count) * (count + 1))
        block_indices = np.searchsorted(stored_blocks, edge_blocks).reshape(4, -1)
        blocks = np.zeros((len(stored_blocks), size, size), np.float32)
        _add_edge_terms(
            blocks, block_indices, np.ascontiguousarray(self.maps, np.float32), self.graph.weights
        )
        indptr = np.searchsorted(stored_blocks, np.arange(count + 1) * count)
        return sp.bsr_array((blocks, stored_blocks % count, indptr), shape=(count * size, count * size))


@compile_kernel()
def _add_edge_terms(
    blocks: np.ndarray, block_indices: np.ndarray, maps: np.ndarray, weights: np.ndarray
) -> None:
    """Add each edge's terms to the four `blocks` that `block_indices` (4, E) lists for it."""
    for edge in range(len(maps)):
        source, target, forward, backward = block_indices[:, edge]
        x = maps[edge]
        weight = weights[edge]
        gram = x.T @ x
        for row in range(len(x)):
            blocks[target, row, row] += weight
            for column in range(len(x)):
                blocks[source, row, column] += weight * gram[row, column]
                blocks[forward, row, column] -= weight * x[row, column]
                blocks[backward, row, column] -= weight * x[column, row]
