"""Solve random-walker problems for fixed histogram targets, singly or in batches."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.numerics.device import CPU, Device
from cosegment.tasks.random_walker.coupling import HistogramModel, HistogramTarget, normalize_histogram
from cosegment.tasks.random_walker.cpu_backend import CPU_BACKEND
from cosegment.tasks.random_walker.cuda_backend import get_cuda_backend
from cosegment.tasks.random_walker.energy import Energy, HistogramPenalty
from cosegment.tasks.random_walker.gpcg import minimize_gpcg
from cosegment.tasks.random_walker.problem import RandomWalkerProblem
from cosegment.tasks.random_walker.scale_free import (
    compute_lower_bound,
    select_best_solution,
    solve_cone_series,
)


@stored_type("Walk")
class RandomWalkerSolution:
    """The solution for one image. Energies and bounds sum over images to those of the set.

    Attributes
    ----------
    potentials : ndarray of shape (H, W)
        float32, from 0 for background to 1 for foreground.
    histogram : ndarray of shape (n_bins,)
        Foreground histogram of the potentials.
    energy : float
        Objective value, including the target's penalty.
    lower_bound : float or None
        Lower bound on `energy` for this target. Only the scale-free model has one.
    """

    potentials: np.ndarray = stored_as("potentials")
    histogram: np.ndarray = stored_as("histogram")
    energy: float = stored_as("energy")
    lower_bound: float | None = stored_as("lower_bound", default=None)


@dataclass(frozen=True)
class RandomWalkerRequest:
    """A problem with its solver options.

    Attributes
    ----------
    problem : RandomWalkerProblem
    target : HistogramTarget, optional
        Penalty that is added to the problem's energy.
    initial_potentials : ndarray of shape (H, W), optional
        Starting point. The default is the prior.
    tolerance : float
        Estimated RMS error of the potentials at which to stop. float32 supports about 1e-7.
    cone_count : int
        Number of cones in the scale-free series. More cones tighten the lower bound.
    """

    problem: RandomWalkerProblem
    target: HistogramTarget | None = None
    initial_potentials: np.ndarray | None = None
    tolerance: float = 1e-3
    cone_count: int = 1

    @property
    def model(self) -> HistogramModel | None:
        """The coupling model, or None if the target is absent or has weight 0."""
        return self.target.model if self.target and self.target.weight else None

    @property
    def batch_key(self) -> Hashable:
        """Requests with equal keys can be solved in one batch."""
        bin_counts = tuple(bins.count for bins in self.problem.bins)
        return self.model, bin_counts, self.initial_potentials is None, self.tolerance, self.cone_count


def solve_random_walker(
    problem: RandomWalkerProblem,
    target: HistogramTarget | None = None,
    initial_potentials: np.ndarray | None = None,
    *,
    tolerance: float = RandomWalkerRequest.tolerance,
    cone_count: int = RandomWalkerRequest.cone_count,
) -> RandomWalkerSolution:
    """Solve one problem on the CPU. The parameters are the attributes of `RandomWalkerRequest`."""
    request = RandomWalkerRequest(problem, target, initial_potentials, tolerance, cone_count)
    return solve_random_walker_batch(CPU, [request])[0]


def solve_random_walker_batch(
    device: Device, requests: Sequence[RandomWalkerRequest]
) -> list[RandomWalkerSolution]:
    """Solve several problems as one block-diagonal system.

    Parameters
    ----------
    device : Device
    requests : sequence of RandomWalkerRequest
        All must have the same `batch_key`.

    Returns
    -------
    list of RandomWalkerSolution
        One per request. No solution depends on the other requests.
    """
    backend = CPU_BACKEND if device is CPU else get_cuda_backend(device)
    energy = Energy([request.problem for request in requests], backend)
    model = requests[0].model
    tolerance = requests[0].tolerance
    cone_count = requests[0].cone_count
    starts = [request.initial_potentials for request in requests if request.initial_potentials is not None]
    targets = [request.target for request in requests if request.target]
    weights = np.array([target.weight for target in targets], float)
    lower_bounds = [None] * len(requests)

    x = energy.grids.pack_images(starts) if starts else energy.prior * (energy.confidence > 0)
    x = energy.clip_to_bounds(x)
    if model is None:
        x = minimize_gpcg(energy, None, x, tolerance)
        histograms = energy.compute_histograms(x)
        objectives = energy.evaluate(x)
    elif model == "l2":
        target_histograms = np.array([target.histogram for target in targets])
        linear_term = weights[:, None] * target_histograms
        penalty = HistogramPenalty(weights, linear_term, np.zeros_like(target_histograms))
        x = minimize_gpcg(energy, penalty, x, tolerance)
        histograms = energy.compute_histograms(x)
        squared_distances = np.sum((histograms - target_histograms) ** 2, axis=1)
        objectives = energy.evaluate(x) + weights * squared_distances + [target.offset for target in targets]
    else:
        if not starts or cone_count > 1:
            x = minimize_gpcg(energy, None, x, tolerance)
        directions = np.array([normalize_histogram(target.histogram) for target in targets])
        cones = solve_cone_series(energy, directions, weights, x, tolerance, cone_count)
        x, objectives = select_best_solution(energy, cones, weights)
        histograms = energy.compute_histograms(x)
        lower_bounds = compute_lower_bound(cones, weights).tolist()
    results = zip(energy.grids.unpack_images(x), histograms, objectives.tolist(), lower_bounds, strict=True)
    return [RandomWalkerSolution(*result) for result in results]
