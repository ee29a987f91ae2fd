"""The posterior of linear functionals of a GP, such as its values at points or its integrals."""

import functools

import numpy as np

from psistats.arrays import Array
from psistats.prediction.parts import ROUNDING
from psistats.prediction.process import GpArrays, Process


class Functionals:
    """P of them, given by ``covariances`` (P, M): their prior covariances with f at the points."""

    def __init__(self, process: Process, covariances: Array) -> None:
        self._process, self._covariances = process, covariances

    @functools.cached_property
    def _whitened(self) -> Array:
        return self._process.whiten(self._covariances.T).T

    def _reduced(self, whitened: Array, matrix: int) -> Array:
        reductions = self._process.reductions
        return whitened if reductions is None else whitened @ reductions[matrix]

    def means(self) -> Array:
        """(P, D)."""
        return self._covariances @ self._process.weights

    def rounding_of_means(self) -> Array:
        """(P, D): an estimate, for the sum and for the weights that it cancels."""
        return 4 * ROUNDING * np.sqrt(self._covariances**2 @ self._process.weights**2)

    def explained(self) -> Array:
        """(P, D): what the data takes off each prior variance."""
        whitened, matrices = self._whitened, range(self._process.matrices)
        by_matrix = [np.sum(self._reduced(whitened, k) * whitened, axis=1) for k in matrices]
        return np.stack(by_matrix, axis=1)[:, self._process.matrix_of]

    def rounding(self, prior: Array) -> Array:
        """(P, D): the estimated rounding error of ``prior[:, None] - explained()``."""
        process = self._process
        if process.factor is None:
            magnified = self._covariances**2 @ process.rounding_factors
        else:  # The factor is that of a matrix whose entries have been rounded.
            gains = process.whiten(self._whitened.T, transposed=True)
            magnified = np.sum(process.factor**2, axis=1) @ gains**2
        return 4 * ROUNDING * np.repeat((prior + magnified)[:, None], process.outputs, axis=1)

    def vjp(self, dmeans: Array, dvariances: Array, into: GpArrays | None) -> Array:
        """Returns the gradient for the covariances, and adds those for the GP ``into`` its own."""
        process, whitened = self._process, self._whitened
        dwhitened = np.zeros(whitened.shape)
        for k, dvariance in enumerate(process.sum_by_matrix(dvariances).T):
            weighted = dvariance[:, None] * whitened
            dwhitened -= 2 * self._reduced(weighted, k)
            if into and process.reductions is not None:
                target = into.inverses if process.factor is None else into.reductions
                target[k] -= weighted.T @ whitened
        through_variance = process.whiten(dwhitened.T, transposed=True)
        if into:
            into.weights[...] += self._covariances.T @ dmeans
        if into and process.factor is not None:
            into.factor[...] -= np.tril(through_variance @ whitened)
        return dmeans @ process.weights.T + through_variance.T
