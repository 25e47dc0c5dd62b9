"""The k-nearest-neighbor image graph, whose weighted edges are the pairs that get a functional map."""

from dataclasses import replace

import numpy as np

from cosegment.core.schema import stored_as, stored_type

DISTANCE_BATCH_SIZE = 256  # Rows of the distance matrix at a time, which keeps memory linear in N.
MIN_EDGE_WEIGHT = 1e-2  # A disconnected outlier would otherwise become the lowest eigenvector.


@stored_type("ImageGraph")
class ImageGraph:
    """A directed graph on `image_count` images.

    Attributes
    ----------
    sources, targets, weights : ndarray of shape (E,)
        The edges, sorted by source and then by target.
    """

    image_count: int = stored_as("count")
    sources: np.ndarray = stored_as("sources")
    targets: np.ndarray = stored_as("targets")
    weights: np.ndarray = stored_as("weights")

    def get_outgoing_edges(self, image_index: int) -> slice:
        """Return the slice of the edges whose source is `image_index`."""
        return slice(*np.searchsorted(self.sources, [image_index, image_index + 1]))

    def normalize_weights(self) -> ImageGraph:
        """Return the graph with weights ``w_ij / √(d_i d_j)``, which balances hubs and outliers."""
        endpoints = np.r_[self.sources, self.targets]
        degrees = np.bincount(endpoints, np.tile(self.weights, 2), self.image_count) / 2
        weights = self.weights / np.sqrt(degrees[self.sources] * degrees[self.targets])
        return replace(self, weights=weights.astype(np.float32))


def build_image_graph(descriptors: np.ndarray, neighbor_count: int) -> ImageGraph:
    """Connect each image in both directions to its nearest neighbors.

    Parameters
    ----------
    descriptors : ndarray of shape (N, C)
        Global descriptor of each image.
    neighbor_count : int
        Number of neighbors k.

    Returns
    -------
    ImageGraph
        With the Gaussian weights of Eq. 3, where σ is the median edge length.
    """
    count = len(descriptors)
    neighbor_count = min(neighbor_count, count - 1)
    if neighbor_count < 1:
        return ImageGraph(count, np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))
    neighbors, squared_distances = _find_nearest_neighbors(descriptors.astype(np.float64), neighbor_count)
    images = np.repeat(np.arange(count), neighbor_count)
    edge_codes = np.r_[images * count + neighbors, neighbors * count + images]
    edge_codes, edge_indices = np.unique(edge_codes, return_index=True)
    weights = _compute_gaussian_weights(np.tile(squared_distances, 2)[edge_indices])
    return ImageGraph(count, edge_codes // count, edge_codes % count, weights)


def find_nearest_references(
    descriptors: np.ndarray, query: np.ndarray, neighbor_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the `descriptors` (N, C) nearest to `query`, and normalized Eq. 3 weights."""
    squared_distances = ((descriptors - query) ** 2).sum(1)
    neighbors = np.argsort(squared_distances, kind="stable")[:neighbor_count]
    weights = _compute_gaussian_weights(squared_distances[neighbors])
    return neighbors, weights / weights.sum()


def _compute_gaussian_weights(squared_distances: np.ndarray) -> np.ndarray:
    # Exact duplicates are excluded from the median, which they could otherwise make zero.
    variance = np.median(squared_distances[squared_distances > 0]) if squared_distances.any() else 1
    return np.exp(-squared_distances / (2 * variance)).clip(MIN_EDGE_WEIGHT).astype(np.float32)


def _find_nearest_neighbors(points: np.ndarray, neighbor_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and squared distances of each point's neighbors, flat as (N * neighbor_count,)."""
    count = len(points)
    squared_norms = (points**2).sum(1)
    neighbors = np.empty((count, neighbor_count), np.int64)
    squared_distances = np.empty((count, neighbor_count))
    for start in range(0, count, DISTANCE_BATCH_SIZE):
        batch = np.arange(start, min(start + DISTANCE_BATCH_SIZE, count))
        scores = squared_norms - 2 * points[batch] @ points.T  # Squared distances up to a constant per row.
        scores[batch - start, batch] = np.inf
        neighbors[batch] = scores.argpartition(neighbor_count - 1, axis=1)[:, :neighbor_count]
        squared_distances[batch] = ((points[neighbors[batch]] - points[batch, None]) ** 2).sum(2)
    return neighbors.ravel(), squared_distances.ravel()
