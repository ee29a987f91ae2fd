"""Fits a `Posterior` with a framework's own operations, so that the framework differentiates it."""

from collections.abc import Callable
from typing import Any

from psistats.arrays import RANGES, Array, require
from psistats.bridge.reader import Reader
from psistats.covariances.base import Kernel
from psistats.prediction.algebra import Algebra
from psistats.program.arguments import read_kernel


class TracedAlgebra(Algebra):
    """Works in float64 where the framework has it.

    A value that cannot be read yet, as under ``jit``, cannot be refused yet. It turns the GP into
    NaN instead, which `psistats.bridge.packing` refuses when a prediction runs.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader, self.xp = reader, reader.xp

    def array(self, name: str, value: Any) -> Any:
        return self._reader.widened(self._reader.array(name, value))

    def values(self, array: Any) -> Array:
        return self._reader.values(array)

    def require(self, name: str, array: Any, condition: str) -> Any:
        if self._reader.can_read(array):
            require(name, self.values(array), condition)
        elif condition != "finite":
            return self.xp.where(array >= RANGES[condition][0], array, float("nan"))
        return array

    def insist(self, condition: Any, refusal: str, result: Any) -> Any:
        if self._reader.can_read(condition):
            return super().insist(condition, refusal, result)
        return self.xp.where(condition.all(), result, float("nan"))

    def copy(self, array: Any) -> Any:
        return array * 1

    def copy_kernel(self, kern: Any, columns: int) -> Any:
        kernel = kern if isinstance(kern, Kernel) else read_kernel(kern, columns, False)[0]
        copies = [self.copy(self.array("kern", value)) for value in kernel.held_values()]
        return kernel.holding(copies)

    def covariance(self, kern: Any, *points: Any) -> Any:
        return self._reader.fresh().covariance(kern, *points)

    def variances(self, kern: Any, points: Any) -> Any:
        return self._reader.fresh().covariance(kern, points, is_diagonal=True)

    def zeros(self, rows: int, columns: int) -> Any:
        return self.xp.zeros((rows, columns), **self._reader.placement)

    def identity(self, size: int) -> Any:
        return self.xp.eye(size, **self._reader.placement)

    def padded(self, matrix: Any, rows: int, columns: int) -> Any:
        wider = self.xp.concatenate([matrix, self.zeros(len(matrix), columns)], 1)
        return self.xp.concatenate([wider, self.zeros(rows, wider.shape[1])])

    def symmetric(self, matrices: Any) -> Any:
        return (matrices + matrices.swapaxes(-1, -2)) / 2

    def outer(self, matrices: Any) -> Any:
        return matrices @ matrices.swapaxes(-1, -2)

    def cholesky(self, covariance: Any, refusal: Callable[[], str]) -> Any:
        factor, has_worked = self._reader.cholesky(covariance)
        if not self._reader.can_read(has_worked):
            return self.xp.where(has_worked, factor, float("nan"))
        if not has_worked:
            raise ValueError(refusal())
        return factor

    def solve(self, factor: Any, columns: Any, transposed: bool = False) -> Any:
        return self._reader.solve(factor, columns, transposed)

    def unwhiten(self, factor: Any, reductions: Any) -> Any:
        whitener = self.solve(factor, self.identity(len(factor)))
        if reductions is None:
            return (whitener.T @ whitener)[None]
        return (reductions @ whitener).swapaxes(1, 2) @ whitener
