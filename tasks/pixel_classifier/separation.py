"""Separation of touching instances by a watershed on the predicted depth within each instance."""

import cv2
import numpy as np
from scipy.ndimage import find_objects

from cosegment.tasks.numerics.jit import compile_kernel


def compute_normalized_depth(instance_map: np.ndarray) -> np.ndarray:
    """Return each pixel's distance to its instance's boundary, over the instance's largest such distance.

    Parameters
    ----------
    instance_map : ndarray of shape (H, W), integer
        0 is background. The image border is no boundary.

    Returns
    -------
    ndarray of shape (H, W), float32
    """
    depth = np.zeros(instance_map.shape, np.float32)
    for instance_id, box in enumerate(find_objects(instance_map), 1):
        if box:
            padded_box = tuple(slice(max(axis.start - 1, 0), axis.stop + 1) for axis in box)
            mask = instance_map[padded_box] == instance_id
            distance = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 5)[mask]
            depth[padded_box][mask] = distance / distance.max()
    return depth


def separate_instances(class_map: np.ndarray, depth: np.ndarray, min_prominence: int) -> np.ndarray:
    """Divide the foreground into one instance for each prominent peak of `depth`.

    Parameters
    ----------
    class_map : ndarray of shape (H, W), uint8
        0 is background. An instance is 8-connected and has one class.
    depth : ndarray of shape (H, W), uint8
    min_prominence : int
        A peak starts an instance if every path to a higher peak descends by at least this much.
        256 gives the connected components.

    Returns
    -------
    ndarray of shape (H, W), int32
        Instance IDs from 1, without gaps.
    """
    pixel_indices = np.flatnonzero(class_map)
    pixel_indices = pixel_indices[np.argsort(255 - depth.ravel()[pixel_indices], kind="stable")]
    basins = np.zeros(class_map.shape, np.int32)
    parents = np.zeros(len(pixel_indices) + 1, np.int32)
    peaks = np.zeros(len(pixel_indices) + 1, np.int16)
    basin_count = _flood_basins(pixel_indices, class_map, depth, min_prominence, basins, parents, peaks)
    return np.unique(parents[: basin_count + 1], return_inverse=True)[1].astype(np.int32)[basins]


@compile_kernel()
def _flood_basins(
    pixel_indices: np.ndarray,
    class_map: np.ndarray,
    depth: np.ndarray,
    min_prominence: int,
    basins: np.ndarray,
    parents: np.ndarray,
    peaks: np.ndarray,
) -> int:
    """Visit the pixels from the deepest, and merge basins by union-find. Return the number of basins.

    A basin with a lower index has a peak that is at least as high. At the end, `parents` holds the roots.
    """
    height, width = class_map.shape
    basin_count = 0
    for pixel_index in pixel_indices:
        y, x = divmod(pixel_index, width)
        level = np.int16(depth[y, x])
        previous_root = 0
        steepest_level = -1
        for row in range(max(y - 1, 0), min(y + 2, height)):
            for column in range(max(x - 1, 0), min(x + 2, width)):
                root = basins[row, column]
                if root == 0 or class_map[row, column] != class_map[y, x] or (row == y and column == x):
                    continue
                while parents[root] != root:
                    parents[root] = parents[parents[root]]
                    root = parents[root]
                if depth[row, column] > steepest_level:
                    steepest_level = depth[row, column]
                    basins[y, x] = root
                if previous_root and peaks[max(root, previous_root)] - level < min_prominence:
                    parents[max(root, previous_root)] = min(root, previous_root)
                previous_root = min(root, previous_root) if previous_root else root
        if previous_root == 0:
            basin_count += 1
            basins[y, x] = parents[basin_count] = basin_count
            peaks[basin_count] = level
    for basin in range(1, basin_count + 1):
        parents[basin] = parents[parents[basin]]
    return basin_count
