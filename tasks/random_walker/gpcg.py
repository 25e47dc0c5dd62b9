"""GPCG (Moré and Toraldo, 1991): gradient projection selects a face of the box, and CG minimizes on it.

All images of a batch iterate together, each with its own step sizes. A converged image has step size 0.
"""

import numpy as np

from cosegment.tasks.numerics.device import Array
from cosegment.tasks.random_walker.energy import Energy, HistogramPenalty
from cosegment.tasks.random_walker.multigrid import DIAGONAL_EPSILON, MultigridPreconditioner

# Both limits end a solve whose tolerance is below float32 precision. Typical images need 3 to 30 CG steps.
MAX_FACE_ITERATIONS = 100
MAX_CG_ITERATIONS = 100
PROJECTIONS_PER_FACE = 3  # Each frees one more layer of pixels, at a fraction of the cost of a CG solve.
PROJECTION_DAMPING = 1.5  # A projection step is the gradient divided by this multiple of the diagonal.
FACE_RELATIVE_TOLERANCE = 0.1  # A face is probably not the final one, so CG reduces its error only this far.
SUFFICIENT_DECREASE = 0.01  # The Armijo constant of the paper.
MAX_BACKTRACKING_STEPS = 12  # A step that needs more halvings is below the rounding error.


def minimize_gpcg(energy: Energy, penalty: HistogramPenalty | None, x: Array, tolerance: float) -> Array:
    """Minimize ``E + penalty`` subject to the bounds of `energy`.

    Parameters
    ----------
    energy : Energy
    penalty : HistogramPenalty or None
    x : array
        Feasible starting point.
    tolerance : float
        Estimated RMS error of the potentials at which an image stops.

    Returns
    -------
    array
        The minimizer, in the layout of `x`.
    """
    gradient = energy.compute_gradient(x, penalty)
    is_unseeded = energy.lower_bound < energy.upper_bound
    if penalty is None:
        # By the maximum principle only the seeds are active constraints, so the face is known.
        step, _ = _solve_newton_step(energy, None, gradient, is_unseeded, tolerance, relative_tolerance=0)
        return energy.clip_to_bounds(x + step)

    diagonal = energy.grids.degrees + energy.confidence + DIAGONAL_EPSILON
    is_active = np.ones(energy.grids.image_count, bool)
    for _ in range(MAX_FACE_ITERATIONS):
        for _ in range(PROJECTIONS_PER_FACE):
            step = gradient / (-PROJECTION_DAMPING * diagonal)
            x, gradient = _search_projected_step(energy, penalty, x, gradient, step, is_active)
        is_binding = ((x <= 0) & (gradient > 0)) | ((x >= 1) & (gradient < 0))
        is_free = energy.grids.scale_per_image(is_active, is_unseeded & ~is_binding)
        step, error = _solve_newton_step(
            energy, penalty, gradient, is_free, tolerance, FACE_RELATIVE_TOLERANCE
        )
        x, gradient = _search_projected_step(energy, penalty, x, gradient, step, is_active)
        is_active &= FACE_RELATIVE_TOLERANCE * error > tolerance
        if not is_active.any():
            break
    return x


def _search_projected_step(
    energy: Energy, penalty: HistogramPenalty, x: Array, gradient: Array, step: Array, is_active: np.ndarray
) -> tuple[Array, Array]:
    """Halve each `step` until its projection meets the Armijo condition. Return x and its gradient."""
    grids = energy.grids
    step_sizes = is_active.astype(float)
    while True:
        candidate = energy.clip_to_bounds(x + grids.scale_per_image(step_sizes, step))
        change = candidate - x
        hessian_product = energy.apply_hessian(change, penalty)
        curvature = grids.compute_dot_products(change, hessian_product)
        slope = grids.compute_dot_products(change, gradient)
        is_too_long = curvature / 2 > (SUFFICIENT_DECREASE - 1) * slope
        if not is_too_long.any():
            return candidate, gradient + hessian_product
        step_sizes[is_too_long] /= 2
        step_sizes[step_sizes <= 0.5**MAX_BACKTRACKING_STEPS] = 0


def _solve_newton_step(
    energy: Energy,
    penalty: HistogramPenalty | None,
    gradient: Array,
    is_free: Array,
    tolerance: float,
    relative_tolerance: float,
) -> tuple[Array, np.ndarray]:
    """Run preconditioned CG on the free pixels. Return the step, and each image's initial RMS error."""
    grids = energy.grids
    preconditioner = MultigridPreconditioner(grids, energy.confidence, is_free)
    precondition = grids.backend.compile_operator(preconditioner, gradient)
    step = grids.xp.zeros_like(gradient)
    residual = -gradient
    direction = step
    previous_rho = np.ones(grids.image_count)
    rms_errors = []
    is_active = np.ones(grids.image_count, bool)

    def divide_active(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
        return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=is_active)

    for _ in range(MAX_CG_ITERATIONS):
        # The preconditioned residual approximates the error of x, and is zero at fixed pixels.
        error = precondition(residual)
        rms_errors.append(np.sqrt(grids.compute_dot_products(error, error) / grids.pixel_counts))
        rho = grids.compute_dot_products(residual, error)
        direction = error + grids.scale_per_image(divide_active(rho, previous_rho), direction)
        hessian_product = energy.apply_hessian(direction, penalty)
        curvature = grids.compute_dot_products(direction, hessian_product)
        is_active &= np.minimum(rho, curvature) > 0
        step_sizes = divide_active(rho, curvature)
        step += grids.scale_per_image(step_sizes, direction)
        is_active &= rms_errors[-1] > np.maximum(tolerance, relative_tolerance * rms_errors[0])
        if not is_active.any():
            break
        residual -= grids.scale_per_image(step_sizes, hessian_product)
        previous_rho = rho
    return step, rms_errors[0]
