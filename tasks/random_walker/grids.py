"""The 4-connected pixel grids of a batch of images, as one graph."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from cosegment.tasks.numerics.device import Array, Device
from cosegment.tasks.random_walker.aggregation import (
    CELL_SIZE,
    IMAGE_BIT_SHIFT,
    ROW_BIT_SHIFT,
    LaplacianGraph,
)
from cosegment.tasks.random_walker.cpu_backend import Backend
from cosegment.tasks.random_walker.problem import EdgeWeights


class GridBatch:
    """A batch of weighted pixel grids on one device.

    A vector on the batch is a flat device array with `row_length` entries per image, padded at the end.
    Per-image scalars are NumPy arrays of shape (n_images,).

    Parameters
    ----------
    edge_weights : sequence of EdgeWeights
        One per image. The images may differ in size.
    backend : Backend
    """

    def __init__(self, edge_weights: Sequence[EdgeWeights], backend: Backend) -> None:
        self.backend = backend
        self.device = backend.device
        self.xp = backend.device.xp
        self.shapes = [weights.right.shape for weights in edge_weights]
        self.pixel_counts = np.array([weights.right.size for weights in edge_weights])
        self.image_count = len(edge_weights)
        self.row_length = int(self.pixel_counts.max())
        self.size = self.image_count * self.row_length
        self.weights = self.pack_images(
            [weights.right for weights in edge_weights] + [weights.down for weights in edge_weights]
        )
        widths = self.xp.asarray(np.array([width for _, width in self.shapes], np.int64))
        right_weights = self.weights[: self.size]
        down_weights = self.weights[self.size :]
        self._kernel_arguments = self.size, self.row_length, widths, right_weights, down_weights
        self.degrees = self.xp.zeros(self.size, np.float32)
        backend.accumulate_grid_degrees(*self._kernel_arguments, self.degrees)

    def pack_images(self, images: Sequence[ArrayLike], dtype: type = np.float32, padding: int = 0) -> Array:
        """Build a vector from one array or scalar per image. Several vectors may be concatenated."""
        rows = self.xp.full((len(images), self.row_length), padding, dtype)
        for index, image in enumerate(images):
            row = rows[index, : self.pixel_counts[index % self.image_count]]
            if np.ndim(image):
                self.device.copy_from_host(row, np.ascontiguousarray(image, dtype).ravel())
            elif image != padding:
                row.fill(image)
        return rows.ravel()

    def unpack_images(self, x: Array) -> list[np.ndarray]:
        """Split the vector `x` into one host array of shape (H, W) per image."""
        rows = zip(self._split_rows(x), self.pixel_counts, self.shapes, strict=True)
        return [self.device.to_numpy(row[:pixel_count]).reshape(shape) for row, pixel_count, shape in rows]

    def compute_dot_products(self, a: Array, b: Array) -> np.ndarray:
        """Return the dot product of `a` and `b` within each image."""
        return self.backend.compute_row_dots(self._split_rows(a), self._split_rows(b)).astype(float)

    def scale_per_image(self, factors: np.ndarray, x: Array) -> Array:
        """Multiply each image's part of `x` by its entry in `factors`."""
        return (self.xp.asarray(factors.astype(x.dtype)[:, None]) * self._split_rows(x)).ravel()

    def apply_laplacian(self, x: Array, out: Array) -> None:
        """Add Lx to `out`."""
        self.backend.apply_grid_laplacian(*self._kernel_arguments, x, out)

    def build_graph(self, diagonal: Array) -> LaplacianGraph:
        """Return ``L + diag(diagonal)`` as an edge list."""
        widths = tuple(width for _, width in self.shapes)
        heads, tails, cells = _build_topology(widths, self.row_length, self.device)
        return LaplacianGraph(heads, tails, self.weights, diagonal, cells)

    def _split_rows(self, x: Array) -> Array:
        return x.reshape(self.image_count, self.row_length)


@lru_cache(maxsize=2)
def _build_topology(widths: tuple[int, ...], row_length: int, device: Device) -> tuple[Array, Array, Array]:
    """Return the heads and tails of all horizontal and then all vertical edges, and each pixel's cell ID."""
    xp = device.xp
    strides = xp.asarray(np.array(widths, np.uint32)[:, None])
    pixels = xp.arange(row_length, dtype=np.uint32)
    images = xp.arange(len(widths), dtype=np.uint32)[:, None]
    heads = [images * row_length + pixels] * 2
    # Edges that leave an image have weight 0, so any pixel of that image is a valid tail.
    tails = [images * row_length + xp.minimum(pixels + stride, row_length - 1) for stride in (1, strides)]
    cell_positions = pixels // strides // CELL_SIZE << ROW_BIT_SHIFT | pixels % strides // CELL_SIZE
    cells = images.astype(np.uint64) << IMAGE_BIT_SHIFT | cell_positions
    return xp.concatenate(heads).ravel(), xp.concatenate(tails).ravel(), cells.ravel()
