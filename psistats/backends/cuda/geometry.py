"""What the kernels know about the two RBFs and their inducing points, whatever the rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from psistats.arrays import Array, Indices
from psistats.backends.base import Problem
from psistats.backends.cuda.programs import STRUCTS

LEFT, RIGHT = 0, 1
_SMALLEST, _LARGEST = 5e-324, np.finfo(np.float64).max
_DIMENSION_ENTRIES = STRUCTS["Dimension"].itemsize // 8


def _lengths(problem: Problem) -> Array:
    left = np.full_like(problem.right, np.inf) if problem.left is None else problem.left
    return np.array([left, problem.right])


def active_columns(problem: Problem) -> Indices:
    """Those that at least one of the two kernels reads."""
    return np.flatnonzero(~np.isinf(_lengths(problem)).all(axis=0))


def point_lines(problem: Problem) -> int:
    """The right points, and after them any that the left side has to itself."""
    return len(problem.Z) + (0 if problem.left_Z is None else len(problem.left_Z))


def table_size(problem: Problem, dims: int) -> int:
    """The entries of `table`."""
    return (2 * _DIMENSION_ENTRIES + point_lines(problem) + 1) * dims


def table(problem: Problem, columns: Indices) -> Array:
    """For one upload: the dimensions as seen from each side, the points, and then the origin."""
    lengths = np.maximum(np.abs(_lengths(problem)[:, columns]), _SMALLEST)
    dimensions: NDArray[Any] = np.empty(lengths.shape, STRUCTS["Dimension"])
    with np.errstate(all="ignore"):
        shorter = lengths.min(axis=0)
        root_shares = shorter / lengths / np.hypot(*(shorter / lengths))
        inverses = np.minimum(1 / lengths, _LARGEST)
        larger_share = root_shares.max(axis=0)
        dimensions["joint_length"] = np.maximum(shorter * larger_share, _SMALLEST)
        dimensions["gap_scale"] = np.minimum(larger_share / lengths.max(axis=0), _LARGEST)
    dimensions["column"] = columns
    dimensions["own_root_share"], dimensions["other_root_share"] = root_shares, root_shares[::-1]
    dimensions["own_inverse_length"], dimensions["other_inverse_length"] = inverses, inverses[::-1]
    points = [Z[:, columns] for Z in (problem.Z, problem.left_Z) if Z is not None]
    parts = dimensions.ravel().view(np.float64), *points, np.zeros(len(columns))
    return np.concatenate(parts, axis=None)


class Sides(NamedTuple):
    """The fields of a sweep that depend on which side is its own."""

    dimensions: int
    own_z: int
    other_z: int
    own_points: int
    other_points: int
    own_side: int


def sides(problem: Problem, dims: int, table_pointer: int, own: int) -> Sides:
    """The constant kernel has one point, at the origin."""
    one_side = 8 * _DIMENSION_ENTRIES * dims
    z = table_pointer + 2 * one_side
    is_apart = problem.left is None or problem.left_Z is not None
    starts = z + 8 * dims * len(problem.Z) * is_apart, z
    counts, other = problem.shape[1:], 1 - own
    return Sides(
        table_pointer + own * one_side, starts[own], starts[other], counts[own], counts[other], own
    )
