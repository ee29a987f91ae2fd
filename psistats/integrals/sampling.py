"""Decomposes the variance of any GP's mean by sampling, as Saltelli and others (2010) do."""

import numpy as np

from psistats.arrays import Array
from psistats.expectations.rules import sobol_points, standard_quantiles
from psistats.integrals.decomposition import Decomposition
from psistats.prediction.process import Process
from psistats.rows import Boxes, Rows, blocks

_REPEATS = 4  # of the whole estimate, whose spread gives its error
_NODES = 2**14  # in all the repeats, by default
_AT_ONCE = 1024


def decompose_by_sampling(process: Process, row: Rows, nodes: int | None) -> Decomposition:
    count = 1 << (max((nodes or _NODES) // _REPEATS, 2) - 1).bit_length()
    repeats = np.array([_estimate(process, row, count, seed) for seed in range(_REPEATS)])
    first, total, (variance,) = np.split(repeats.mean(axis=0), [process.columns, -1])
    error = 3 * repeats.std(axis=0, ddof=1).max(axis=0) / np.sqrt(_REPEATS)
    return Decomposition(first, total, variance, error)


def _estimate(process: Process, row: Rows, count: int, seed: int) -> Array:
    """Returns (2 Q + 1, D): the first-order variances, the total ones, and the whole."""
    uniform = sobol_points(2 * process.columns, count, seed)
    one, other = (_draw(row, each) for each in np.split(uniform, 2, axis=1))
    at_one, at_other = _mean_at(process, one), _mean_at(process, other)
    first, total = [], []
    for is_swapped in np.eye(process.columns, dtype=bool):
        change = _mean_at(process, np.where(is_swapped, other, one)) - at_one
        first.append(np.mean((at_other - at_other.mean(axis=0)) * change, axis=0))
        total.append(np.mean(change**2, axis=0) / 2)
    return np.array([*first, *total, np.vstack([at_one, at_other]).var(axis=0)])


def _draw(row: Rows, uniform: Array) -> Array:
    on = 1.0 if row.probability is None else row.probability
    is_on = uniform < on
    standard = standard_quantiles(
        np.where(is_on, uniform, 0.5) / np.where(is_on, on, 1), isinstance(row, Boxes)
    )
    return is_on * (row.mean + np.sqrt(row.variance) * standard)


def _mean_at(process: Process, X: Array) -> Array:
    parts = (process.kernel.covariance(X[block], process.Z) for block in blocks(len(X), _AT_ONCE))
    values = np.vstack([part @ process.weights for part in parts])
    values *= 1.0 if process.scale is None else process.scale
    return values if process.trend is None else values + X @ process.trend[:-1]
