"""Linear and kernel ridge regression."""

from collections.abc import Iterable
from functools import reduce
from operator import iadd

import numpy as np
from numpy.typing import ArrayLike
from toolz import peek

from cosegment.core.parallel import parallel_map
from cosegment.core.schema import stored_as, stored_type
from cosegment.tasks.numerics.arrays import to_float32
from cosegment.tasks.numerics.lapack import solve_positive_definite

# Features (n, C), targets (n, ...) and sample weights.
type TrainingBatch = tuple[np.ndarray, np.ndarray, ArrayLike]


@stored_type("LinearFit")
class LinearModel:
    """An affine function of features.

    Attributes
    ----------
    coefficients : ndarray of shape (C,) or (C, n_outputs)
    intercept : float or ndarray of shape (n_outputs,)
    """

    coefficients: np.ndarray = stored_as("slope")
    intercept: float | np.ndarray = stored_as("offset")

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Evaluate the function on `features` of shape (..., C)."""
        return to_float32(features) @ self.coefficients + np.float32(self.intercept)


def fit_ridge(batches: Iterable[TrainingBatch], ridge: float) -> LinearModel:
    """Fit a linear model by weighted ridge regression, one batch at a time.

    Parameters
    ----------
    batches : iterable of (features, targets, weights)
        Arrays of shape (n, C), (n, ...) and (n,). The weight may be a scalar.
        Samples whose target is NaN are ignored.
    ridge : float
        Weight of the squared norm of the coefficients and the intercept.

    Returns
    -------
    LinearModel
    """
    (features, targets, _), batches = peek(batches)
    moments = reduce(iadd, parallel_map(_compute_moments, batches))
    size = features.shape[1] + 1
    gram = moments[:size, :size]
    right_hand_side = moments[:size, size:].reshape(size, *targets.shape[1:])
    solution = solve_ridge(gram, right_hand_side, ridge)
    return LinearModel(solution[:-1], solution[-1])


def _compute_moments(batch: TrainingBatch) -> np.ndarray:
    """Return the weighted Gram matrix of the columns [features, 1, targets]."""
    features, targets, weights = batch
    columns = to_float32(features), np.ones(len(targets), np.float32), targets
    design = np.column_stack(columns).astype(np.float32, copy=False)
    has_target = ~np.isnan(design[:, -1])
    design = (design * np.sqrt(weights, dtype=np.float32)[..., None])[has_target]
    return design.T @ design


def solve_ridge(gram: np.ndarray, targets: np.ndarray, ridge: ArrayLike) -> np.ndarray:
    """Return ``(gram + diag(ridge))⁻¹ targets`` for an (n, n) kernel or Gram matrix and (n, ...) targets."""
    system = gram.astype(np.float32)
    system[np.diag_indices(len(gram))] += np.asarray(ridge)
    return solve_positive_definite(system, targets)


def compute_cosine_kernel(first: np.ndarray, second: np.ndarray, scale: float) -> np.ndarray:
    """Return the (n, m) kernel ``exp(−cosine distance / scale)`` between unit vectors (n, C) and (m, C)."""
    return np.exp((first @ second.T - 1) / scale)
