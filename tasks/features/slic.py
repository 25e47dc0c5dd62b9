"""SLIC superpixels (Achanta et al., 2012), with enforced connectivity."""

import numpy as np

from cosegment.tasks.numerics.jit import compile_kernel

SLIC_ITERATIONS = 5  # The cluster centers barely move after this many k-means iterations.
MIN_SIZE_FACTOR = 0.5  # A detached component becomes a region if it covers this fraction of a grid cell.
MAX_REGION_COUNT_FACTOR = 1.1  # Bounds the regions per grid cell, because noise yields many components.


def segment_slic(lab: np.ndarray, count: int, compactness: float) -> np.ndarray:
    """Segment an image into connected superpixels.

    Parameters
    ----------
    lab : ndarray of shape (H, W, 3)
        float32 Lab image.
    count : int
        Approximate number of superpixels.
    compactness : float
        Color distance, in Lab units, that is equivalent to a spatial distance of one grid cell.

    Returns
    -------
    ndarray of shape (H, W)
        int32 region indices, from 0 without gaps.
    """
    height, width = lab.shape[:2]
    rows = int(np.clip(round(np.sqrt(count * height / width)), 1, min(height, count)))
    columns = int(np.clip(round(count / rows), 1, width))
    cell_area = height * width / (rows * columns)
    channels = np.ascontiguousarray(np.moveaxis(lab, 2, 0))
    clusters = _cluster_pixels(channels, rows, columns, np.float32(compactness**2 / cell_area))
    components = _label_components(clusters)
    return _merge_small_components(components, clusters, lab, MIN_SIZE_FACTOR * cell_area)


def _cluster_pixels(channels: np.ndarray, rows: int, columns: int, spatial_weight: np.float32) -> np.ndarray:
    """Run local k-means over color and position, initialized from a regular grid."""
    _, height, width = channels.shape
    cell_rows = np.arange(height, dtype=np.int32) * rows // height
    cell_columns = np.arange(width, dtype=np.int32) * columns // width
    labels = np.add.outer(cell_rows * columns, cell_columns)
    radius_y = height // rows + 1
    radius_x = width // columns + 1
    for _ in range(SLIC_ITERATIONS):
        centers = np.zeros((rows * columns, 6), np.float32)
        _sum_clusters(channels, labels, centers)
        centers[:, 1:] /= np.maximum(centers[:, :1], 1)
        min_distances = np.full(labels.shape, np.inf, np.float32)
        _assign_pixels(channels, centers, radius_y, radius_x, spatial_weight, min_distances, labels)
    return labels


@compile_kernel()
def _sum_clusters(channels: np.ndarray, labels: np.ndarray, sums: np.ndarray) -> None:
    """Accumulate each cluster's pixel count, y, x and Lab color in `sums` (K, 6)."""
    for y in range(labels.shape[0]):
        for x in range(labels.shape[1]):
            cluster = np.uint32(labels[y, x])
            sums[cluster, 0] += np.float32(1)
            sums[cluster, 1] += np.float32(y)
            sums[cluster, 2] += np.float32(x)
            for channel in range(3):
                sums[cluster, 3 + channel] += channels[channel, y, x]


@compile_kernel()
def _assign_pixels(
    channels: np.ndarray,
    centers: np.ndarray,
    radius_y: int,
    radius_x: int,
    spatial_weight: np.float32,
    min_distances: np.ndarray,
    labels: np.ndarray,
) -> None:
    """Set `labels` to the nearest center whose search window contains each pixel."""
    height, width = labels.shape
    x_costs = np.empty(2 * radius_x + 1, np.float32)
    for cluster in range(len(centers)):
        if centers[cluster, 0] == 0:
            continue
        center_y = centers[cluster, 1]
        center_x = centers[cluster, 2]
        center_l = centers[cluster, 3]
        center_a = centers[cluster, 4]
        center_b = centers[cluster, 5]
        left = max(int(center_x) - radius_x, 0)
        right = min(int(center_x) + radius_x + 1, width)
        for column in range(right - left):
            x_costs[column] = spatial_weight * (left + column - center_x) ** 2
        for y in range(max(int(center_y) - radius_y, 0), min(int(center_y) + radius_y + 1, height)):
            y_cost = np.float32(spatial_weight * (y - center_y) ** 2)
            # Unsigned indices need no wraparound check, so this loop is vectorized.
            for offset in range(np.uint64(right - left)):
                x = np.uint64(left) + offset
                dl = channels[0, y, x] - center_l
                da = channels[1, y, x] - center_a
                db = channels[2, y, x] - center_b
                distance = dl * dl + da * da + db * db + x_costs[offset] + y_cost
                if distance < min_distances[y, x]:
                    min_distances[y, x] = distance
                    labels[y, x] = cluster


@compile_kernel()
def _label_components(clusters: np.ndarray) -> np.ndarray:
    """Label the 4-connected components of all clusters, by union-find over horizontal runs."""
    height, width = clusters.shape
    labels = np.empty((height, width), np.int32)
    parents = np.empty(clusters.size, np.int32)
    run = -1
    for y in range(height):
        for x in range(width):
            is_run_start = x == 0 or clusters[y, x] != clusters[y, x - 1]
            if is_run_start:
                run += 1
                parents[run] = run
            labels[y, x] = run
            if (
                y
                and clusters[y, x] == clusters[y - 1, x]
                and (is_run_start or labels[y - 1, x] != labels[y - 1, x - 1])
            ):
                root = run
                while parents[root] != root:
                    root = parents[root]
                upper_root = labels[y - 1, x]
                while parents[upper_root] != upper_root:
                    upper_root = parents[upper_root]
                parents[run] = parents[max(root, upper_root)] = min(root, upper_root)

    run_components = np.empty(run + 1, np.int32)
    component_count = 0
    for index in range(run + 1):
        is_root = parents[index] == index
        run_components[index] = component_count if is_root else run_components[parents[index]]
        component_count += is_root
    for y in range(height):
        for x in range(width):
            labels[y, x] = run_components[labels[y, x]]
    return labels


def _merge_small_components(
    components: np.ndarray, clusters: np.ndarray, lab: np.ndarray, min_size: float
) -> np.ndarray:
    """Keep large components and each cluster's largest. Merge others into the most similar neighbor."""
    count = int(components.max()) + 1
    sizes = np.zeros(count, np.int64)
    component_clusters = np.empty(count, np.int32)
    pairs = np.empty((2 * components.size, 2), np.int32)
    pair_count = _measure_components(components, clusters, sizes, component_clusters, pairs)
    pairs = pairs[:pair_count]

    max_sizes = np.zeros(component_clusters.max() + 1, np.int64)
    np.maximum.at(max_sizes, component_clusters, sizes)
    priority = sizes + components.size * (sizes == max_sizes[component_clusters])
    keep = priority >= min_size
    max_region_count = int(MAX_REGION_COUNT_FACTOR * len(max_sizes))
    keep[np.argsort(-priority, kind="stable")[max_region_count:]] = False

    regions = np.where(keep, np.cumsum(keep) - 1, -1).astype(np.int32)
    colors = compute_region_means(components, lab, count)
    min_distances = np.full(count, np.inf)
    while regions.min() < 0:
        _propagate_regions(pairs, colors, regions.copy(), min_distances, regions)
    return regions.take(components)


@compile_kernel()
def _measure_components(
    components: np.ndarray,
    clusters: np.ndarray,
    sizes: np.ndarray,
    component_clusters: np.ndarray,
    pairs: np.ndarray,
) -> int:
    """Fill in component sizes and clusters, and the pair at each boundary edge. Return the pair count."""
    pair_count = 0
    for y in range(components.shape[0]):
        for x in range(components.shape[1]):
            component = components[y, x]
            sizes[component] += 1
            component_clusters[component] = clusters[y, x]
            for neighbor in (components[y, max(x - 1, 0)], components[max(y - 1, 0), x]):
                pairs[pair_count, 0] = component
                pairs[pair_count, 1] = neighbor
                pair_count += neighbor != component
    return pair_count


@compile_kernel()
def _propagate_regions(
    pairs: np.ndarray,
    colors: np.ndarray,
    previous_regions: np.ndarray,
    min_distances: np.ndarray,
    regions: np.ndarray,
) -> None:
    """Assign each component without a region (-1) to its assigned neighbor with the nearest color."""
    for index in range(len(pairs)):
        component = pairs[index, 0]
        neighbor = pairs[index, 1]
        if previous_regions[neighbor] < 0:
            component, neighbor = neighbor, component
        if previous_regions[component] < 0 <= previous_regions[neighbor]:
            distance = 0.0
            for channel in range(3):
                distance += (colors[component, channel] - colors[neighbor, channel]) ** 2
            if distance < min_distances[component]:
                min_distances[component] = distance
                regions[component] = previous_regions[neighbor]


def compute_region_means(labels: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Return the float32 means (count, C) of `values` (H, W, C) over each region of `labels` (H, W)."""
    values = values.reshape(labels.size, -1)
    sums = np.zeros((count, values.shape[1]))
    pixel_counts = np.zeros(count)
    _sum_regions(labels.ravel(), values, sums, pixel_counts)
    return (sums / pixel_counts[:, None]).astype(np.float32)


@compile_kernel()
def _sum_regions(labels: np.ndarray, values: np.ndarray, sums: np.ndarray, pixel_counts: np.ndarray) -> None:
    for pixel in range(len(labels)):
        region = np.uint32(labels[pixel])
        pixel_counts[region] += 1
        for channel in range(values.shape[1]):
            sums[region, channel] += values[pixel, channel]
