"""Select the reference images of a large set, to which the model is fitted."""

import numpy as np

KERNEL_DEGREE = 3  # Degree of the polynomial kernel; high enough to separate the modes of a set.
KERNEL_BATCH_SIZE = 256  # Rows of the kernel matrix at a time, which keeps memory linear in N.


def select_reference_images(descriptors: np.ndarray, count: int) -> list[int]:
    """Select a representative subset by kernel herding.

    Each step adds the image that brings the subset's mean embedding closest to that of the whole set.
    Each mode is then represented in proportion to its size, with lower variance than in a random sample.

    Parameters
    ----------
    descriptors : ndarray of shape (N, C)
        int8 global descriptor of each image.
    count : int
        Maximum number of images to select.

    Returns
    -------
    list of int
        Image indices, in order of selection.
    """
    points = descriptors.astype(np.float32)

    def compute_kernel(queries: np.ndarray) -> np.ndarray:
        # The arithmetic is exact on integers, so every machine selects the same images.
        return (queries @ points.T).clip(0).astype(np.int64) ** KERNEL_DEGREE

    batches = np.split(points, range(KERNEL_BATCH_SIZE, len(points), KERNEL_BATCH_SIZE))
    mean_kernel = np.concatenate([compute_kernel(batch).sum(1) for batch in batches]) / len(points)
    selected_kernel_sum = (points**2).sum(1).astype(np.float64) ** KERNEL_DEGREE / 2
    selected = []
    for step in range(1, min(count, len(points)) + 1):
        index = int((mean_kernel - selected_kernel_sum / step).argmax())
        selected.append(index)
        selected_kernel_sum += compute_kernel(points[index])
        selected_kernel_sum[index] = np.inf
    return selected
