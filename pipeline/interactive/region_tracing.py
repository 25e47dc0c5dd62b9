"""Transfer of one region to neighboring images through a finished run's functional maps."""

from dataclasses import dataclass

import numpy as np

from cosegment.pipeline.graph.builder import IMAGES_PER_MAP_BATCH
from cosegment.pipeline.interactive.finished_run import ImageHandle
from cosegment.pipeline.stages.model import MapNetworkRefs
from cosegment.tasks.numerics.arrays import EPSILON


@dataclass(frozen=True)
class RegionTrace:
    """A heatmap of shape (h, w), from 0 to 1, on the image of the job entry `entry_index`."""

    entry_index: int
    heatmap: np.ndarray


def trace_region(
    handle: ImageHandle, x_fraction: float, y_fraction: float, max_neighbors: int
) -> list[RegionTrace]:
    """Project a region's indicator function f onto the basis, and map it to X_ij f in the nearest images.

    Parameters
    ----------
    handle : ImageHandle
        Source image.
    x_fraction, y_fraction : float
        A point in the region, as fractions of the image's width and height.
    max_neighbors : int
        Maximum number of target images.

    Returns
    -------
    list of RegionTrace
        The source image, then the targets. The targets share one scale, so a poor match has low values.
        Empty if the run has no maps between its images.
    """
    map_network = handle.plan.map_network
    if map_network is None:
        return []
    record = map_network.graph_record.load()
    source_index = handle.image_index

    def render_heatmap(image_index: int, coefficients: np.ndarray) -> np.ndarray:
        region_values = record.spaces[image_index].load().basis.expand(coefficients).clip(0)
        return region_values[map_network.regions[image_index].load().labels]

    labels = map_network.regions[source_index].load().labels
    height, width = labels.shape
    region_index = labels[round(y_fraction * (height - 1)), round(x_fraction * (width - 1))]
    basis = record.spaces[source_index].load().basis
    indicator = (np.arange(len(basis.mass)) == region_index).astype(np.float32)
    coefficients = basis.project(indicator)

    edges = record.graph.get_outgoing_edges(source_index)
    nearest = np.argsort(-record.graph.weights[edges], kind="stable")[:max_neighbors]
    target_indices = record.graph.targets[edges][nearest]
    maps = _load_outgoing_maps(map_network, source_index)[nearest]
    target_heatmaps = [
        render_heatmap(target_index, functional_map @ coefficients)
        for target_index, functional_map in zip(target_indices, maps, strict=True)
    ]
    target_peak = max((heatmap.max() for heatmap in target_heatmaps), default=0)
    source_heatmap = render_heatmap(source_index, coefficients)

    heatmaps = [source_heatmap / (source_heatmap.max() + EPSILON)]
    heatmaps += [heatmap / (target_peak + EPSILON) for heatmap in target_heatmaps]
    return [
        RegionTrace(handle.group.entry_indices[image_index][0], heatmap)
        for image_index, heatmap in zip((source_index, *target_indices), heatmaps, strict=True)
    ]


def _load_outgoing_maps(map_network: MapNetworkRefs, image_index: int) -> np.ndarray:
    """Load an image's outgoing maps (n, M, M) from their batch alone. All maps may not fit in memory."""
    graph = map_network.graph_record.load().graph
    batch_index = image_index // IMAGES_PER_MAP_BATCH
    edges = graph.get_outgoing_edges(image_index)
    offset = graph.get_outgoing_edges(batch_index * IMAGES_PER_MAP_BATCH).start
    return map_network.map_batches[batch_index].load()[edges.start - offset : edges.stop - offset]
