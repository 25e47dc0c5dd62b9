"""Solve Eq. 8 for all functional maps from one image, by ADMM batched over the rows of all maps.

Row s of a map X is an independent problem in M unknowns:

    min ‖x D − t_s‖₁ + Σ_k q_sk x_k² + λ ‖x Y − y_s‖²

All rows share the source's probes D and latent basis Y, so an iteration is two matrix products.
In this module the B = E * M rows lie along the last axis, so that the loops over them are vectorized.
"""

from dataclasses import dataclass

import numpy as np

from cosegment.core.settings import MapSettings
from cosegment.tasks.features.laplacian_basis import normalize_eigenvalues
from cosegment.tasks.numerics.jit import compile_kernel

DEFAULT_ITERATIONS = 50  # Reaches 0.1% of the optimum from a cold start, with DINOv2 or classic probes.
PENALTY_SCALE = 3.0  # The ADMM penalty ρ times the typical residual; tuned.
OVER_RELAXATION = 1.8  # Tuned.
MIN_RELATIVE_RESIDUAL = 0.02  # Fraction of the mean probe magnitude; keeps ρ finite for duplicate images.
# Weight of a proximal term. It makes singular systems solvable in float32 and does not change the optimum.
PROXIMAL_WEIGHT = 1e-5


@dataclass(frozen=True)
class MapProblem:
    """Eq. 8 for the E outgoing edges of one image. A map's rows index the target basis.

    Attributes
    ----------
    source_probes : ndarray of shape (M, n_probes)
        Probe coefficients D_i.
    target_probes : ndarray of shape (E, M, n_probes)
        Probe coefficients D_j.
    source_eigenvalues : ndarray of shape (M,)
    target_eigenvalues : ndarray of shape (E, M)
    commutativity : float
        Weight μ of the Laplacian commutativity term.
    ridge : float
        Weight of ‖X‖², a term that the paper does not have.
    consistency : float
        Weight λ of the cycle-consistency term, which needs the latent bases.
    source_latent : ndarray of shape (M, m), optional
        Latent basis Y_i.
    target_latents : ndarray of shape (E, M, m), optional
        Latent bases Y_j.
    """

    source_probes: np.ndarray
    target_probes: np.ndarray
    source_eigenvalues: np.ndarray
    target_eigenvalues: np.ndarray
    commutativity: float = 0.0
    ridge: float = 0.0
    consistency: float = 0.0
    source_latent: np.ndarray | None = None
    target_latents: np.ndarray | None = None

    def compute_entry_weights(self) -> np.ndarray:
        """Return the weight (E, M, M) of each squared map entry: Eq. 5 plus the ridge."""
        eigenvalue_gaps = self.target_eigenvalues[:, :, None] - self.source_eigenvalues
        return self.commutativity * eigenvalue_gaps**2 + self.ridge

    def get_latent_bases(self) -> tuple[np.ndarray, np.ndarray]:
        """Return Y_i and all Y_j. They have zero columns if no latent basis is set."""
        if self.source_latent is None or self.target_latents is None:
            return self.source_probes[:, :0], self.target_probes[:, :, :0]
        return self.source_latent, self.target_latents


def evaluate_objective(problem: MapProblem, maps: np.ndarray) -> np.ndarray:
    """Return the value (E,) of Eq. 8 for each of `maps` (E, M, M)."""
    source_latent, target_latents = problem.get_latent_bases()
    return (
        np.abs(maps @ problem.source_probes - problem.target_probes).sum((1, 2))
        + (problem.compute_entry_weights() * maps**2).sum((1, 2))
        + problem.consistency * ((maps @ source_latent - target_latents) ** 2).sum((1, 2))
    )


def solve_maps(
    problem: MapProblem, iteration_count: int = DEFAULT_ITERATIONS, initial_maps: np.ndarray | None = None
) -> np.ndarray:
    """Minimize Eq. 8 by ADMM.

    Parameters
    ----------
    problem : MapProblem
    iteration_count : int
        Number of ADMM iterations.
    initial_maps : ndarray of shape (E, M, M), optional
        Warm start. The default is the least-squares fit to the probes.

    Returns
    -------
    ndarray of shape (E, M, M)
        The maps, as float32.
    """
    edge_count, size, _ = problem.target_probes.shape
    if edge_count == 0:
        return np.zeros((0, size, size), np.float32)
    source = problem.source_probes.astype(np.float32)
    targets = _move_rows_last(problem.target_probes)
    rows = _solve_least_squares(source, targets) if initial_maps is None else _move_rows_last(initial_maps)
    residual = source.T @ rows - targets
    probe_magnitude = np.abs(source).mean() + np.abs(targets).mean()
    probe_factors, row_factors = _compute_penalty_factors(residual, probe_magnitude, edge_count)
    penalty = (probe_factors.T[:, :, None] * row_factors).reshape(targets.shape)

    source_latent, target_latents = problem.get_latent_bases()
    weighted_latent = (2 * problem.consistency * source_latent).astype(np.float32)
    grams = (source * probe_factors[:, None]) @ source.T
    systems = np.ascontiguousarray(grams.transpose(1, 2, 0))[..., None] * row_factors
    systems = systems.reshape(size, size, -1)
    systems += (weighted_latent @ source_latent.T)[..., None]
    proximal_weight = PROXIMAL_WEIGHT * np.trace(systems) / size + np.float32(PROXIMAL_WEIGHT**2)
    systems[np.diag_indices(size)] += 2 * _move_rows_last(problem.compute_entry_weights()) + proximal_weight
    _factorize_systems(systems)
    latent_term = weighted_latent @ _move_rows_last(target_latents)

    # `state` holds the dual variable as its part within [-1, 1], and the scaled split residual as the rest.
    state = penalty * residual
    state += state.clip(-1, 1)
    buffer = residual
    for _ in range(iteration_count):
        np.matmul(source.T, rows, out=buffer)
        _update_residual(buffer, targets, penalty, state)
        rows = source @ buffer + latent_term + proximal_weight * rows
        _solve_factorized(systems, rows)
    return np.ascontiguousarray(rows.reshape(size, edge_count, size).transpose(1, 2, 0))


def solve_pairwise_map(
    source: tuple[np.ndarray, np.ndarray],
    target: tuple[np.ndarray, np.ndarray],
    settings: MapSettings,
    rescaled: bool,
) -> np.ndarray:
    """Solve one map without the consistency term.

    Parameters
    ----------
    source, target : tuple of ndarray
        Probe coefficients (M, n_probes) and eigenvalues (M,) of each image.
    settings : MapSettings
    rescaled : bool
        Whether to apply `normalize_eigenvalues`.

    Returns
    -------
    ndarray of shape (M, M)
    """
    source_probes, source_eigenvalues = source
    target_probes, target_eigenvalues = target
    if rescaled:
        source_eigenvalues = normalize_eigenvalues(source_eigenvalues)
        target_eigenvalues = normalize_eigenvalues(target_eigenvalues)
    problem = MapProblem(
        source_probes,
        target_probes[None],
        source_eigenvalues,
        target_eigenvalues[None],
        settings.commutativity,
        settings.ridge,
    )
    return solve_maps(problem, settings.map_steps)[0]


def _move_rows_last(matrices: np.ndarray) -> np.ndarray:
    """Convert shape (E, M, C) to contiguous float32 of shape (C, E * M)."""
    edge_count, size, column_count = matrices.shape
    return np.ascontiguousarray(matrices.reshape(edge_count * size, column_count).T, np.float32)


def _solve_least_squares(source: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return initial rows, whose residuals also set the ADMM penalties."""
    return np.linalg.pinv(source @ source.T, rtol=PROXIMAL_WEIGHT, hermitian=True) @ (source @ targets)


def _compute_penalty_factors(
    residual: np.ndarray, probe_magnitude: float, edge_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Factor ρ into a term per probe (E, n_probes) and per row (E, M), both inverse to the residual."""
    probe_count = len(residual)
    magnitudes = np.abs(residual).reshape(probe_count, edge_count, -1)
    magnitudes += MIN_RELATIVE_RESIDUAL * (probe_magnitude or 1)
    probe_factors = 1 / np.einsum("pes->ep", magnitudes)
    row_factors = PENALTY_SCALE * probe_count / np.einsum("pes,ep->es", magnitudes, probe_factors)
    return probe_factors, row_factors


@compile_kernel(fastmath=True)
def _update_residual(buffer: np.ndarray, targets: np.ndarray, penalty: np.ndarray, state: np.ndarray) -> None:
    """Apply the L1 proximal and dual updates. `buffer` holds XD on entry, and ρ times its target on exit."""
    one = np.float32(1)
    for probe in range(buffer.shape[0]):
        for row in range(buffer.shape[1]):
            rho = penalty[probe, row]
            target = targets[probe, row]
            value = state[probe, row]
            shrunk = value - min(max(value, -one), one)
            value += np.float32(OVER_RELAXATION) * (rho * (buffer[probe, row] - target) - shrunk)
            multiplier = min(max(value, -one), one)
            state[probe, row] = value
            buffer[probe, row] = rho * target + value - multiplier - multiplier


@compile_kernel(fastmath={"contract"}, error_model="numpy")
def _factorize_systems(systems: np.ndarray) -> None:
    """Overwrite the lower triangles of B matrices (M, M, B) with their Cholesky factors."""
    size, _, batch_size = systems.shape
    remainder = np.empty(batch_size, np.float32)
    for i in range(size):
        for j in range(i + 1):
            for b in range(batch_size):
                remainder[b] = systems[i, j, b]
            for k in range(j):
                for b in range(batch_size):
                    remainder[b] -= systems[i, k, b] * systems[j, k, b]
            for b in range(batch_size):
                systems[i, j, b] = np.sqrt(remainder[b]) if i == j else remainder[b] / systems[j, j, b]


@compile_kernel(fastmath=True, error_model="numpy")
def _solve_factorized(factors: np.ndarray, rows: np.ndarray) -> None:
    """Overwrite the right-hand sides `rows` (M, B) with the solutions, by forward and back substitution."""
    size, batch_size = rows.shape
    solution = np.empty(batch_size, np.float32)
    for i in range(size):
        for b in range(batch_size):
            rows[i, b] = solution[b] = rows[i, b] / factors[i, i, b]
        for k in range(i + 1, size):
            for b in range(batch_size):
                rows[k, b] -= factors[k, i, b] * solution[b]
    for i in range(size - 1, -1, -1):
        for b in range(batch_size):
            rows[i, b] = solution[b] = rows[i, b] / factors[i, i, b]
        for k in range(i):
            for b in range(batch_size):
                rows[k, b] -= factors[i, k, b] * solution[b]
