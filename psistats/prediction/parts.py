"""What a route to a prediction is given and what it returns, with the helpers that all share."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from psistats.arrays import Array
from psistats.engine import Engine
from psistats.prediction.process import Ensemble, GpArrays, Process
from psistats.rows import Rows, covariance_of, diagonal
from psistats.system.memory import BLOCK_BYTES, floats

# The rounding error of trace(inverse psi2) is about ROUNDING * sum(inverse[m, m] psi2[m, m]).
ROUNDING = 4e-16
# The error of a variance is promised to be within RELATIVE of it, or OF_PRIOR of the prior
# variance. The error of a mean from quadrature is within RELATIVE of the standard deviation.
RELATIVE, OF_PRIOR = 1e-2, 1e-12
USUAL_BYTES = 4 * BLOCK_BYTES  # the working memory to aim for when there is no limit
_MOST_CONTRACTIONS = 24  # With more, BLAS is faster on stored values.
GpGradients = Sequence[GpArrays | None]  # for each process, arrays to add to, or None if unwanted
_Arrays = TypeVar("_Arrays", "Parts", "Upstream")


class Request(NamedTuple):
    ensemble: Ensemble
    engine: Engine
    between: bool  # whether the covariances between outputs are wanted
    needs_jacobian: bool  # If not, a route may leave it 0 and count everything as nonlinear.
    noise: Array | float  # (D,) or 0, to be added to the variance


class Parts(NamedTuple):
    """The moments of f at N random inputs x, each with a covariance C.

    The mean function m(x) is split into its linear regression on x and a remainder. With J the
    regression's coefficients, which for a Gaussian x are the expected gradient of m,

        cov(x, f) = C J        cov(f) = Jᵀ C J + nonlinear + diag(expected_variance).

    In this form the joint covariance of x and f is positive semi-definite if the last two terms
    are. The fields are in the order of ``PsiMoments`` in ``kernels/cpu/api.h``.
    """

    mean: Array  # (N, D): E m(x)
    jacobian: Array  # (N, Q, D): J
    nonlinear: Array  # (N, D, D), or its diagonal (N, D): cov(m(x) - Jᵀ x)
    expected_variance: Array  # (N, D): E v(x)
    prior_variance: Array  # (N, D): E k(x, x)
    error: Array  # (N, D): the estimated error of var(f)
    mean_error: Array | None = None  # (N, D): that of the mean, from checked quadrature

    @classmethod
    def zeros(cls, count: int, request: Request) -> "Parts":
        ensemble, between = request.ensemble, request.between
        shape = count, ensemble.outputs
        jacobian = count, ensemble.columns, ensemble.outputs
        nonlinear = (*shape, ensemble.outputs) if between else shape
        return cls(*map(np.zeros, (shape, jacobian, nonlinear, shape, shape, shape)))

    def variance(self, rows: Rows) -> Array:
        """Returns var(f), of shape (N, D)."""
        linear = (self.jacobian * times(covariance_of(rows), self.jacobian)).sum(axis=1)
        return linear + diagonal(self.nonlinear) + self.expected_variance

    def subtract_linear_part(self, rows: Rows) -> None:
        """Subtracts Jᵀ C J from ``nonlinear``, for a route that has put all of cov(m(x)) there."""
        cross = times(covariance_of(rows), self.jacobian)
        subscripts = "nqd,nqe->nde" if self.nonlinear.ndim == 3 else "nqd,nqd->nd"
        self.nonlinear[...] -= np.einsum(subscripts, self.jacobian, cross)


class Upstream(NamedTuple):
    """The gradients of a scalar loss with respect to E f, cov(f) and cov(x, f)."""

    mean: Array  # (N, D)
    covariance: Array  # (N, D, D), symmetric
    cross: Array  # (N, Q, D)


def block_rows(request: Request) -> int:
    """A block's own arrays take at most a quarter of the memory limit."""
    return request.engine.budget.rows(_bytes_by_row(request), USUAL_BYTES, parts=4)


def held_bytes(request: Request, rows: Rows) -> int:
    """The block's arrays and the explicit inverses take this much, which a route cannot use."""
    inverses = sum((each.matrices + 4) * each.points**2 for each in request.ensemble.processes)
    return len(rows.mean) * _bytes_by_row(request) + floats(inverses)


def _bytes_by_row(request: Request) -> int:
    outputs, columns = request.ensemble.outputs, request.ensemble.columns
    squares = (5 + len(request.ensemble.processes)) * columns**2
    return floats(outputs * (20 + 5 * columns + 8 * outputs * request.between) + squares)


def can_contract(request: Request, process: Process, count: int) -> bool:
    """Whether `by_statistics` contracts psi2 as it is computed, and so never stores a row's.

    That takes an M × M matrix for each output, so it needs few outputs and no memory limit.
    """
    matrices = process.matrices + process.outputs + 1
    is_diagonal = process.outputs == 1 or not request.between
    fits = not request.engine.budget.limit and floats(matrices * process.points**2) <= BLOCK_BYTES
    return is_diagonal and fits and matrices <= min(count // 4, _MOST_CONTRACTIONS)


def are_certain(rows: Rows) -> bool:
    return rows.probability is None and not np.count_nonzero(rows.variance)


def as_independent(rows: Rows) -> Rows:
    """Returns the rows with diagonal variances, if their full covariances have no correlation."""
    if rows.variance.ndim == 2:
        return rows
    variances = diagonal(rows.variance)
    if np.count_nonzero(rows.variance) > np.count_nonzero(variances):
        return rows
    return Rows(rows.mean, np.maximum(variances, 0))  # a covariance may be negative by rounding


def times(covariance: Array, matrices: Array) -> Array:
    """Multiplies (N, Q, D) by covariances, which are (N, Q, Q) or their diagonals (N, Q)."""
    return covariance @ matrices if covariance.ndim == 3 else covariance[:, :, None] * matrices


def regress(covariance: Array, cross: Array) -> Array:
    """Solves C J = cov(x, f) for J (N, Q, D). The covariance C may be singular."""
    variances = diagonal(covariance)
    inverse = np.where(variances > 0, variances, np.inf)[:, :, None] ** -0.5
    if covariance.ndim == 2:
        return cross * inverse * inverse
    correlation = covariance * inverse * inverse.swapaxes(1, 2)
    return inverse * (np.linalg.pinv(correlation, 1e-12, hermitian=True) @ (cross * inverse))


def pick(arrays: _Arrays, chosen: Any) -> _Arrays:
    """Takes the ``chosen`` rows of every field."""
    fields: list[Any] = [None if array is None else array[chosen] for array in arrays]
    return type(arrays)(*fields)


def put(targets: tuple[Any, ...], chosen: Any, sources: tuple[Any, ...]) -> None:
    """Overwrites the ``chosen`` rows of every field."""
    for target, source in zip(targets, sources, strict=True):
        if target is not None:
            target[chosen] = source
