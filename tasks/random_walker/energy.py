"""The quadratic objective of a batch of images: its value, gradient, Hessian product and histograms."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cosegment.tasks.numerics.device import Array
from cosegment.tasks.random_walker.cpu_backend import Backend
from cosegment.tasks.random_walker.grids import GridBatch
from cosegment.tasks.random_walker.multigrid import DIAGONAL_EPSILON
from cosegment.tasks.random_walker.problem import BACKGROUND, FOREGROUND, RandomWalkerProblem


@dataclass(frozen=True)
class HistogramPenalty:
    """A quadratic in each image's histogram h: ``q (‖h‖² − ⟨h, n⟩²) − 2⟨h, b⟩``.

    Attributes
    ----------
    quadratic_weight : ndarray of shape (n_images,)
        The factor q.
    linear_term : ndarray of shape (n_images, n_bins)
        The vector b.
    null_direction : ndarray of shape (n_images, n_bins)
        The vector n: zero, or a unit vector along which the quadratic term vanishes.
    """

    quadratic_weight: np.ndarray
    linear_term: np.ndarray
    null_direction: np.ndarray

    def apply_quadratic_term(self, histograms: np.ndarray) -> np.ndarray:
        """Return ``Qh = q (h − n⟨n, h⟩)`` for `histograms` of shape (n_images, n_bins)."""
        projection = np.vecdot(self.null_direction, histograms)[:, None]
        return self.quadratic_weight[:, None] * (histograms - self.null_direction * projection)


class Energy:
    """Each image's energy ``E(x) = (xᵀLx + Σ confidence (x − prior)²) / scale``.

    The scale is 1 plus the prior term of an empty mask. Like the histogram, E is then independent of
    the resolution, so one coupling weight suits every image size. Gradients and Hessian products are
    those of ``scale · (E + penalty) / 2``, whose Hessian is ``L + C + scale · HᵀQH``.

    Parameters
    ----------
    problems : sequence of RandomWalkerProblem
        All must have the same bin counts. Vectors x are float32, in the layout of `GridBatch`.
    backend : Backend
    """

    def __init__(self, problems: Sequence[RandomWalkerProblem], backend: Backend) -> None:
        self.grids = grids = GridBatch([problem.weights for problem in problems], backend)
        seed_maps = [0 if problem.seeds is None else problem.seeds for problem in problems]
        seeds = grids.pack_images(seed_maps, np.uint8, BACKGROUND)
        self.lower_bound = (seeds == FOREGROUND).astype(np.float32)
        self.upper_bound = (seeds != BACKGROUND).astype(np.float32)
        self.prior = grids.pack_images([problem.prior for problem in problems])
        self.confidence = grids.pack_images([problem.confidence for problem in problems])
        self.weighted_prior = self.confidence * self.prior
        self.scale = 1 + grids.compute_dot_products(self.weighted_prior, self.prior)

        self.bin_count = sum(bins.count for bins in problems[0].bins)
        self.bin_indices: list[Array] = []
        # Bin 0 is reserved for the padding.
        offsets = 1 + self.bin_count * np.arange(grids.image_count, dtype=np.uint32)
        for image_bins in zip(*(problem.bins for problem in problems), strict=True):
            count = image_bins[0].count
            if any(bins.indices.min() < 0 or bins.indices.max() >= count for bins in image_bins):
                raise ValueError(f"bin indices must lie between 0 and {count - 1}")
            indices = [bins.indices + offset for bins, offset in zip(image_bins, offsets, strict=True)]
            self.bin_indices.append(grids.pack_images(indices, np.uint32))
            offsets += count

    def clip_to_bounds(self, x: Array) -> Array:
        """Project `x` onto [0, 1], with seeded pixels at their seed values."""
        xp = self.grids.xp
        return xp.minimum(xp.maximum(x, self.lower_bound), self.upper_bound)

    def evaluate(self, x: Array) -> np.ndarray:
        """Return E(x) for each image."""
        laplacian_product = self.grids.xp.zeros_like(x)
        self.grids.apply_laplacian(x, laplacian_product)
        # L annihilates constants, so centering x only reduces the cancellation error.
        smoothness = self.grids.compute_dot_products(x - 0.5, laplacian_product)
        deviation = x - self.prior
        fidelity = self.grids.compute_dot_products(deviation, self.confidence * deviation)
        return (smoothness + fidelity) / self.scale

    def compute_histograms(self, x: Array) -> np.ndarray:
        """Return h = Hx, of shape (n_images, n_bins)."""
        grids = self.grids
        sums = grids.xp.zeros(1 + grids.image_count * self.bin_count)
        for indices in self.bin_indices:
            grids.backend.scatter_add(grids.size, indices, x, sums)
        return grids.device.to_numpy(sums)[1:].reshape(grids.image_count, -1) / grids.pixel_counts[:, None]

    def apply_hessian(self, x: Array, penalty: HistogramPenalty | None) -> Array:
        """Return ``Lx + Cx + scale · Hᵀ(Q(Hx))``, without forming HᵀH."""
        product = self.confidence * x
        self.grids.apply_laplacian(x, product)
        if penalty:
            self.add_histogram_adjoint(penalty.apply_quadratic_term(self.compute_histograms(x)), product)
        return product

    def compute_gradient(self, x: Array, penalty: HistogramPenalty | None) -> Array:
        """Return the gradient of ``scale · (E + penalty) / 2`` at `x`."""
        gradient = self.apply_hessian(x, None)
        gradient -= self.weighted_prior
        if penalty:
            bin_gradient = penalty.apply_quadratic_term(self.compute_histograms(x)) - penalty.linear_term
            self.add_histogram_adjoint(bin_gradient, gradient)
        return gradient

    def add_histogram_adjoint(self, bin_values: np.ndarray, out: Array) -> None:
        """Add ``scale · Hᵀ bin_values`` to `out`."""
        grids = self.grids
        values = grids.xp.asarray(np.append(0, bin_values * (self.scale / grids.pixel_counts)[:, None]))
        for indices in self.bin_indices:
            grids.backend.gather_add(grids.size, indices, values, out)

    def compute_max_decrease(self, x: Array, gradient: Array) -> np.ndarray:
        """Bound each image's possible decrease from `x`. Without L in the Hessian, pixels are independent."""
        step = self.clip_to_bounds(x - gradient / (self.confidence + DIAGONAL_EPSILON)) - x
        return -self.grids.compute_dot_products(step, 2 * gradient + self.confidence * step) / self.scale
