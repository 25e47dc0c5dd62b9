"""Run-length encoding, which lets thousands of masks stay in memory."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class RunLengthArray:
    """A run-length encoded array. For a mask, its size grows with the perimeter rather than the area.

    Attributes
    ----------
    values : ndarray of shape (n_runs,)
        Value of each run, in row-major order.
    lengths : ndarray of shape (n_runs,), dtype int32
        Number of elements in each run.
    shape : tuple of int
        Shape of the decoded array.
    """

    values: np.ndarray
    lengths: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        """Encode a non-empty array of any shape and dtype."""
        flattened = array.ravel()
        run_starts = np.append(0, np.flatnonzero(flattened[1:] != flattened[:-1]) + 1)
        run_lengths = np.diff(run_starts, append=flattened.size).astype(np.int32)
        return cls(flattened[run_starts], run_lengths, array.shape)

    def to_array(self) -> np.ndarray:
        """Decode to a new array with the original shape and dtype."""
        return np.repeat(self.values, self.lengths).reshape(self.shape)
