"""What every route to a prediction gives. Put together, these parts cannot be inconsistent."""

from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.engine import Engine
from psistats.prediction.process import Ensemble
from psistats.rows import Rows, covariance_of, diagonal
from psistats.system.memory import BLOCK_BYTES, floats

# The error of a contraction with an explicit inverse, over the sum of its diagonal's terms.
ROUNDING = 4e-16


class Request(NamedTuple):
    """What is asked of a route."""

    ensemble: Ensemble
    engine: Engine
    between: bool  # whether the covariances between outputs are wanted
    needs_slope: bool
    noise: Any  # (D,) or 0, to be added to the variance


class Parts(NamedTuple):
    """The moments of the processes f. A route leaves out their trend, scale and noise.

    With C the inputs' covariance, cov(x, f) is ``C slope``, and cov(f) is
    ``slopeᵀ C slope + nonlinear + diag(own)``. A route that is not asked for the slope may give 0.
    """

    mean: Array  # (N, D)
    slope: Array  # (N, Q, D)
    nonlinear: Array  # (N, D, D), or its diagonal (N, D): from the rest of the mean function
    own: Array  # (N, D): the GP's own variance, averaged over the input
    prior: Array  # (N, D): the same before any data
    error: Array  # (N, D): an estimate, for the variance
    mean_error: Array | None = None  # (N, D): the same for the mean, from checked quadrature

    @classmethod
    def zeros(cls, count: int, request: Request) -> "Parts":
        ensemble, between = request.ensemble, request.between
        shape = count, ensemble.outputs
        slope = count, ensemble.columns, ensemble.outputs
        nonlinear = (*shape, ensemble.outputs) if between else shape
        return cls(*map(np.zeros, (shape, slope, nonlinear, shape, shape, shape)))

    def variance(self, rows: Rows) -> Array:
        """(N, D)."""
        linear = (self.slope * times(covariance_of(rows), self.slope)).sum(axis=1)
        return linear + diagonal(self.nonlinear) + self.own

    def take_slope_out(self, rows: Rows) -> None:
        """Of ``nonlinear``, which so far holds the whole covariance of the mean function."""
        cross = times(covariance_of(rows), self.slope)
        subscripts = "nqd,nqe->nde" if self.nonlinear.ndim == 3 else "nqd,nqd->nd"
        self.nonlinear[...] -= np.einsum(subscripts, self.slope, cross)


class Upstream(NamedTuple):
    """The gradients for the moments of f."""

    mean: Array  # (N, D)
    covariance: Array  # (N, D, D), symmetric
    cross: Array  # (N, Q, D)


def block_rows(request: Request) -> int:
    """A block's own arrays take at most a quarter of the memory limit."""
    return request.engine.budget.rows(_bytes_by_row(request), 4 * BLOCK_BYTES, parts=4)


def held_bytes(request: Request, rows: Rows) -> int:
    """What a route must leave of the limit: a block's arrays, and the explicit inverses."""
    inverses = sum((each.matrices + 4) * each.points**2 for each in request.ensemble.processes)
    return len(rows.mean) * _bytes_by_row(request) + floats(inverses)


def _bytes_by_row(request: Request) -> int:
    outputs, columns = request.ensemble.outputs, request.ensemble.columns
    squares = (5 + len(request.ensemble.processes)) * columns**2
    return floats(outputs * (20 + 5 * columns + 8 * outputs * request.between) + squares)


def are_certain(rows: Rows) -> bool:
    return rows.probability is None and not np.count_nonzero(rows.variance)


def as_independent(rows: Rows) -> Rows:
    """The same rows, with diagonal variances if their full covariances have no correlation."""
    if rows.variance.ndim == 2:
        return rows
    variances = diagonal(rows.variance)
    if np.count_nonzero(rows.variance) > np.count_nonzero(variances):
        return rows
    return Rows(rows.mean, np.maximum(variances, 0))  # a covariance may be negative by rounding


def times(covariance: Array, matrices: Array) -> Array:
    """(N, Q, D)."""
    return covariance @ matrices if covariance.ndim == 3 else covariance[:, :, None] * matrices


def regress(covariance: Array, cross: Array) -> Array:
    """A slope (N, Q, D) that gives this cov(x, f). The covariance may be singular."""
    variances = diagonal(covariance)
    inverse = np.where(variances > 0, variances, np.inf)[:, :, None] ** -0.5
    if covariance.ndim == 2:
        return cross * inverse * inverse
    correlation = covariance * inverse * inverse.swapaxes(1, 2)
    return inverse * (np.linalg.pinv(correlation, 1e-12, hermitian=True) @ (cross * inverse))


def pick(arrays: Any, chosen: Any) -> Any:
    """A named tuple of arrays, at some of their rows."""
    return arrays._make(None if array is None else array[chosen] for array in arrays)
