"""Kernels of the scaled distance r between two points: RBF and Matérn."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from psistats.arrays import Array, Indices
from psistats.covariances.node import Scaled

# Beyond these every kernel here is 0. The caps keep 0 * distance finite.
_FAR_SQUARED = 1e16
_SHORTEST = 1e-150


class StationaryNode(Scaled):
    """Its parameters are the variance, then one lengthscale or one for each of ``dims``.

    With ``by_precision`` the gradient is for 1 / lengthscale², as GPy's ``inv_l`` wants it.
    """

    def __init__(
        self,
        label: str,
        variance: float,
        lengthscale: Array,
        dims: Indices,
        offset: int,
        by_precision: bool = False,
    ) -> None:
        super().__init__(label, variance, dims, offset)
        self.lengthscale, self.by_precision = lengthscale, by_precision

    def profile(self, squared: Array) -> Array:
        """The kernel at unit variance, from r²."""
        raise NotImplementedError

    def slope(self, squared: Array) -> Array:
        """-2 d(profile) / d(r²)."""
        raise NotImplementedError

    def lengths(self, columns: int) -> Array:
        """(Q,): the lengthscale in each column, infinite in those that it ignores."""
        lengths = np.empty(columns)
        lengths.fill(np.inf)
        lengths[self.dims] = self.lengthscale
        return lengths

    def pull_log_lengths(self, gradient: Array, dtheta: Array) -> None:
        """Add the gradient for the logarithm of the lengthscale in each of ``dims``."""
        length = self.lengthscale
        if length.size == 1:
            gradient = gradient.sum(keepdims=True)
        target = dtheta[self.offset + 1 : self.offset + 1 + length.size]
        if self.by_precision:
            target -= gradient * length * length / 2
        else:
            target += gradient / length

    def covariance(self, X: Array, Z: Array | None) -> Array:
        return self.variance * self.profile(self._squared_distances(X, Z))

    def pull_covariance(
        self, upstream: Array, X: Array, Z: Array | None, dtheta: Array, dX: Array, dZ: Array
    ) -> None:
        squared = self._squared_distances(X, Z)
        dtheta[self.offset] += np.vdot(upstream, self.profile(squared))
        weight = self.variance * upstream * self.slope(squared)
        stretch = []
        for column, inverse, residual in self._residuals(X, Z):
            pull = weight * residual
            dX[:, column] -= pull.sum(axis=1) * inverse
            dZ[:, column] += pull.sum(axis=0) * inverse
            stretch.append(np.vdot(pull, residual))
        self.pull_log_lengths(np.array(stretch), dtheta)

    def fingerprint(self, points: tuple[Array, ...]) -> Iterator[Any]:
        yield type(self).__name__, self.variance, self.by_precision
        yield self.lengthscale
        yield self.dims

    def _residuals(self, X: Array, Z: Array | None) -> Iterator[tuple[int, float, Array]]:
        inverses = 1 / np.maximum(np.abs(self.lengthscale), _SHORTEST)
        for column, inverse in zip(self.dims, np.resize(inverses, len(self.dims)), strict=True):
            # Subtracting before scaling keeps a common offset from costing accuracy.
            residual = X[:, column, None] - (X if Z is None else Z)[:, column].copy()
            residual *= inverse
            yield column, inverse, residual

    def _squared_distances(self, X: Array, Z: Array | None) -> Array:
        total = np.zeros((len(X), len(X if Z is None else Z)))
        for _, _, residual in self._residuals(X, Z):
            total += np.square(residual, out=residual)
        return np.minimum(total, _FAR_SQUARED, out=total)


class RbfNode(StationaryNode):
    def profile(self, squared: Array) -> Array:
        return np.exp(-0.5 * squared)

    slope = profile


class Matern32Node(StationaryNode):
    def profile(self, squared: Array) -> Array:
        reach = np.sqrt(3 * squared)
        return (1 + reach) * np.exp(-reach)

    def slope(self, squared: Array) -> Array:
        return 3 * np.exp(-np.sqrt(3 * squared))


class Matern52Node(StationaryNode):
    def profile(self, squared: Array) -> Array:
        reach = np.sqrt(5 * squared)
        return (1 + reach + 5 / 3 * squared) * np.exp(-reach)

    def slope(self, squared: Array) -> Array:
        reach = np.sqrt(5 * squared)
        return 5 / 3 * (1 + reach) * np.exp(-reach)
