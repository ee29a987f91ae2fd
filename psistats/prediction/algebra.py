"""The operations that fitting a `Posterior` needs, so that it is written once for all arrays."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from psistats import foreign
from psistats.arrays import Array, as_array, require, tensors
from psistats.covariances.base import Kernel
from psistats.prediction.process import solve, symmetric, unwhiten
from psistats.program.arguments import read_kernel
from psistats.system.locks import LOCK


class Algebra:
    """Works on NumPy's arrays. `psistats.bridge.algebra` has the subclass for the frameworks."""

    xp: Any = np

    def array(self, name: str, value: Any) -> Any:
        return as_array(name, value)

    def values(self, array: Any) -> Array:
        """The numbers in an array, for a message."""
        return array

    def require(self, name: str, array: Any, condition: str) -> Any:
        """Returns the array, after checking it as `psistats.arrays.require` does."""
        require(name, array, condition)
        return array

    def insist(self, condition: Any, refusal: str, result: Any) -> Any:
        """Returns ``result`` if ``condition`` holds everywhere, and else raises a ValueError."""
        if not condition.all():
            raise ValueError(refusal)
        return result

    def copy(self, array: Any) -> Any:
        return array.copy()

    def copy_kernel(self, kern: Any, columns: int) -> Any:
        """Copies our kernel or GPy's, so that later edits of the original have no effect."""
        kernel = read_kernel(kern, columns, False)[0]
        if kernel is kern:  # its parameters may be tensors, which are read as numbers first
            return copy.deepcopy(kernel.with_theta(kernel.flatten(columns)[1]))
        with LOCK:  # paramz marks the original as it walks it
            return kern.copy()

    def covariance(self, kern: Any, *points: Any) -> Any:
        """GPy remembers results by an array's id, and would miss an edit since an earlier call."""
        return kern.K(*(each.copy() for each in points))

    def variances(self, kern: Any, points: Any) -> Any:
        return kern.Kdiag(points.copy())

    def zeros(self, rows: int, columns: int) -> Any:
        return np.zeros((rows, columns))

    def identity(self, size: int) -> Any:
        return np.eye(size)

    def padded(self, matrix: Any, rows: int, columns: int) -> Any:
        """Adds so many rows of zeros below, and columns of zeros to the right."""
        return np.pad(matrix, ((0, rows), (0, columns)))

    def symmetric(self, matrices: Any) -> Any:
        return symmetric(matrices)

    def outer(self, matrices: Any) -> Any:
        """Returns A Aᵀ for each matrix A."""
        return symmetric(matrices @ matrices.swapaxes(-1, -2))

    def cholesky(self, covariance: Any, refusal: Callable[[], str]) -> Any:
        try:
            return np.ascontiguousarray(np.linalg.cholesky(covariance))
        except np.linalg.LinAlgError:
            raise ValueError(refusal()) from None

    def solve(self, factor: Any, columns: Any, transposed: bool = False) -> Any:
        """Returns L⁻¹ columns, or L⁻ᵀ columns, for the lower triangular ``factor`` L."""
        return solve(factor, columns, transposed)

    def solve_each(self, factor: Any, matrices: Any) -> Any:
        """Returns L⁻¹ A for each of the (K, M, M) matrices A."""
        count, size, _ = matrices.shape
        side_by_side = matrices.swapaxes(0, 1).reshape(size, count * size)
        return self.solve(factor, side_by_side).reshape(size, count, size).swapaxes(0, 1)

    def unwhiten(self, factor: Any, reductions: Any) -> Any:
        """Returns L⁻ᵀ reductions L⁻¹, of shape (K, M, M). None stands for the identity."""
        return unwhiten(factor, reductions)


def algebra_for(kern: Any, *values: Any, library: str | None = None) -> Algebra:
    """NumPy's algebra, unless a ``library`` is named, or is tracing a value or a parameter."""
    given = [*values, *(kern.held_values() if isinstance(kern, Kernel) else ())]
    library = library or tensors.framework_for(*given)
    return foreign.framework(library).algebra(given) if library else Algebra()
