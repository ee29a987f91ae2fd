"""The table of what the CUDA kernels need to know about the two RBFs' lengthscales."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from psistats.arrays import Array, Indices
from psistats.backends.base import Problem
from psistats.backends.cuda.programs import struct

_SMALLEST, _LARGEST = 5e-324, np.finfo(np.float64).max


def _lengths(problem: Problem) -> Array:
    left = np.full_like(problem.right, np.inf) if problem.left is None else problem.left
    return np.array([left, problem.right])


def active_columns(problem: Problem) -> Indices:
    """The columns that at least one of the two kernels reads."""
    return np.flatnonzero(~np.isinf(_lengths(problem)).all(axis=0))


def table_bytes(dims: int) -> int:
    return dims * struct("Dimension").itemsize


def table(problem: Problem) -> Array:
    """One struct `Dimension` for each active column."""
    columns = active_columns(problem)
    lengths = np.maximum(np.abs(_lengths(problem)[:, columns]), _SMALLEST)
    dimensions: NDArray[Any] = np.empty(len(columns), struct("Dimension"))
    with np.errstate(all="ignore"):
        shorter = lengths.min(axis=0)
        root_shares = shorter / lengths / np.hypot(*(shorter / lengths))
        dimensions["inverse_length"] = np.minimum(1 / lengths, _LARGEST).T
        larger_share = root_shares.max(axis=0)
        dimensions["joint_length"] = np.maximum(shorter * larger_share, _SMALLEST)
        dimensions["gap_scale"] = np.minimum(larger_share / lengths.max(axis=0), _LARGEST)
    dimensions["column"] = columns
    dimensions["length"], dimensions["root_share"] = lengths.T, root_shares.T
    return dimensions.view(np.float64)
