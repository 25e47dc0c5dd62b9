"""The scale-free model ``E(x) + λ(1 − cos ∠(Hx, h̄))``, solved as a series of cone-constrained problems.

Each problem minimizes E over a cone ``⟨h, h̄⟩ ≥ √α ‖h‖``. Cones are indexed by their Lagrange multiplier,
the slope of that minimum with respect to √α. Unlike α, the multiplier needs no root search, and it equals
λ at the optimum. Scalars are arrays of shape (n_images,), and the unit target h̄ is (n_images, n_bins).
"""

from dataclasses import dataclass

import numpy as np

from cosegment.tasks.numerics.device import Array
from cosegment.tasks.random_walker.energy import Energy, HistogramPenalty
from cosegment.tasks.random_walker.gpcg import minimize_gpcg

MAX_QP_ITERATIONS = 40  # Per cone. A loose tolerance needs one or two.
CONVERGENCE_FACTOR = 30  # A cone has converged when a QP's relative gain is below this times the tolerance.
MULTIPLIER_GROWTH_FACTOR = 4.0  # Extrapolates beyond the multipliers that have been tried.
LINE_SEARCH_STEP_SIZES = np.linspace(0, 1, 33)[:, None]
MIN_HISTOGRAM_NORM = 1e-9  # Far less than one pixel. A shorter histogram has no direction.


@dataclass(frozen=True)
class ConeSolution:
    """The minimizer of E in one cone.

    Attributes
    ----------
    multiplier : ndarray
        Lagrange multiplier that identifies the cone.
    x : array
        The potentials.
    energy, cosine : ndarray
        E(x), and the cosine √α between the histogram of `x` and h̄.
    energy_bound, bound_cosine : ndarray
        Dual certificate: E ≥ `energy_bound` for all potentials whose cosine is at least `bound_cosine`.
    """

    multiplier: np.ndarray
    x: Array
    energy: np.ndarray
    cosine: np.ndarray
    energy_bound: np.ndarray
    bound_cosine: np.ndarray

    def compute_objective(self, weight: np.ndarray) -> np.ndarray:
        """Return the scale-free objective of `x` for λ = `weight`."""
        return self.energy + weight * (1 - self.cosine)


def solve_cone_series(
    energy: Energy, direction: np.ndarray, weight: np.ndarray, start: Array, tolerance: float, cone_count: int
) -> list[ConeSolution]:
    """Solve a series of cones, each chosen where the lower bound is weakest.

    Parameters
    ----------
    energy : Energy
    direction : ndarray of shape (n_images, n_bins)
        The unit target h̄.
    weight : ndarray of shape (n_images,)
        The coupling weight λ, which is the multiplier of the first cone.
    start : array
        Initial potentials, which should minimize E alone.
    tolerance : float
        As in `minimize_gpcg`.
    cone_count : int
        Number of cones.

    Returns
    -------
    list of ConeSolution
        `start` with multiplier 0, then the cones.
    """
    cones = [
        _build_cone_solution(energy, direction, np.zeros_like(weight), start, None),
        solve_cone(energy, direction, weight, start, tolerance),
    ]
    images = np.arange(len(weight))
    for _ in range(cone_count - 1):
        multipliers = np.array([cone.multiplier for cone in cones])
        order = multipliers.argsort(axis=0)
        weakest_interval = _compute_interval_bounds(cones, order, weight).argmin(axis=0)
        lower_cone = order[weakest_interval, images]
        lower = multipliers[lower_cone, images]
        upper = np.where(multipliers > lower, multipliers, np.inf).min(axis=0)
        geometric_mean = np.sqrt(lower * np.minimum(upper, multipliers.max()))
        interior = np.where(lower > 0, geometric_mean, upper / MULTIPLIER_GROWTH_FACTOR)
        multiplier = np.where(np.isinf(upper), lower * MULTIPLIER_GROWTH_FACTOR, interior)
        x = _gather_potentials(energy, cones, lower_cone)
        cones.append(solve_cone(energy, direction, multiplier, x, tolerance))
    if cone_count > 1:  # Another cone may have reached a better local minimum.
        x, _ = select_best_solution(energy, cones, weight)
        cones.append(solve_cone(energy, direction, weight, x, tolerance))
    return cones


def select_best_solution(
    energy: Energy, cones: list[ConeSolution], weight: np.ndarray
) -> tuple[Array, np.ndarray]:
    """Return each image's potentials with the lowest objective among `cones`, and that objective."""
    objectives = np.array([cone.compute_objective(weight) for cone in cones])
    return _gather_potentials(energy, cones, objectives.argmin(axis=0)), objectives.min(axis=0)


def compute_lower_bound(cones: list[ConeSolution], weight: np.ndarray) -> np.ndarray:
    """Return a lower bound on each image's objective. It is valid at any solver tolerance."""
    order = np.argsort([cone.bound_cosine for cone in cones], axis=0, kind="stable")
    return _compute_interval_bounds(cones, order, weight).min(axis=0)


def _compute_interval_bounds(cones: list[ConeSolution], order: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Bound the objective between adjacent cones: the wider one's energy plus the narrower one's penalty."""
    energy_bounds = np.take_along_axis(np.array([cone.energy_bound for cone in cones]), order, axis=0)
    cosines = np.take_along_axis(np.array([cone.bound_cosine for cone in cones]), order, axis=0)
    next_cosines = np.vstack([cosines[1:], np.ones_like(weight)])
    return np.maximum.accumulate(energy_bounds) + weight * (1 - next_cosines)


def _gather_potentials(energy: Energy, cones: list[ConeSolution], cone_indices: np.ndarray) -> Array:
    """Take each image's potentials from the cone that `cone_indices` selects for it."""
    return sum(
        energy.grids.scale_per_image(cone_indices == index, cones[index].x)
        for index in np.unique(cone_indices)
    )


def solve_cone(
    energy: Energy, direction: np.ndarray, multiplier: np.ndarray, x: Array, tolerance: float
) -> ConeSolution:
    """Minimize ``E + multiplier · (1 − cos)`` from `x` by successive box-constrained QPs.

    A stationary point satisfies the KKT conditions of the cone whose cosine it attains.
    """
    grids = energy.grids
    step_sizes = LINE_SEARCH_STEP_SIZES
    is_active = np.ones(len(multiplier), bool)
    expansion_point = energy.compute_histograms(x)
    for _ in range(MAX_QP_ITERATIONS):
        histograms = energy.compute_histograms(x)
        is_active &= np.linalg.norm(histograms, axis=1) >= MIN_HISTOGRAM_NORM
        expansion_point[is_active] = histograms[is_active]
        penalty = _build_cone_penalty(expansion_point, direction, multiplier)
        step = minimize_gpcg(energy, penalty, x, tolerance) - x

        # Along the step, E is quadratic and h is linear, so the exact objective is cheap to sample.
        slope = grids.compute_dot_products(step, energy.compute_gradient(x, None))
        curvature = grids.compute_dot_products(step, energy.apply_hessian(step, None))
        objectives = energy.evaluate(x) + (2 * slope * step_sizes + curvature * step_sizes**2) / energy.scale
        sampled_histograms = histograms + step_sizes[..., None] * energy.compute_histograms(step)
        objectives += multiplier * (1 - _compute_cosine(sampled_histograms, direction))
        best_step_size = is_active * step_sizes[objectives.argmin(axis=0), 0]
        x = energy.clip_to_bounds(x + grids.scale_per_image(best_step_size, step))

        is_active &= objectives[0] - objectives.min(axis=0) > CONVERGENCE_FACTOR * tolerance * objectives[0]
        if not is_active.any():
            break
    return _build_cone_solution(energy, direction, multiplier, x, penalty)


def _compute_cosine(histograms: np.ndarray, direction: np.ndarray) -> np.ndarray:
    norms = np.maximum(np.linalg.norm(histograms, axis=-1), MIN_HISTOGRAM_NORM)
    return np.vecdot(histograms, direction) / norms


def _build_cone_penalty(
    histograms: np.ndarray, direction: np.ndarray, multiplier: np.ndarray
) -> HistogramPenalty:
    """Build the convex quadratic, flat along h̄, whose gradient at h equals that of ``−multiplier · cos``."""
    cosine = _compute_cosine(histograms, direction)
    norms = np.linalg.norm(histograms, axis=1)
    norms[norms < MIN_HISTOGRAM_NORM] = np.inf  # An empty histogram gets a zero penalty.
    quadratic_weight = multiplier * cosine / (2 * norms**2)
    linear_weight = multiplier * np.maximum(1 - cosine**2, 0) / (2 * norms)
    return HistogramPenalty(quadratic_weight, linear_weight[:, None] * direction, direction)


def _build_cone_solution(
    energy: Energy, direction: np.ndarray, multiplier: np.ndarray, x: Array, penalty: HistogramPenalty | None
) -> ConeSolution:
    """Attach a dual certificate to `x`.

    By weak duality, ``E ≥ min(E − ⟨y, h⟩)`` on every cone in which ``⟨y, h⟩ ≥ 0``. The dual vector y is
    the negative gradient of `penalty` at `x`.
    """
    histograms = energy.compute_histograms(x)
    value = energy.evaluate(x)
    if penalty:
        y = 2 * (penalty.linear_term - penalty.apply_quadratic_term(histograms))
    else:
        y = np.zeros_like(histograms)
    orthogonal_part = y - np.vecdot(y, direction)[:, None] * direction
    norms = np.linalg.norm(y, axis=1)
    bound_cosine = np.linalg.norm(orthogonal_part, axis=1) / np.where(norms > 0, norms, 1)
    max_decrease = energy.compute_max_decrease(x, energy.compute_gradient(x, penalty))
    energy_bound = np.maximum(value - np.vecdot(y, histograms) - max_decrease, 0)
    cosine = _compute_cosine(histograms, direction)
    return ConeSolution(multiplier, x, value, cosine, energy_bound, bound_cosine)
