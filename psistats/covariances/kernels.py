"""The kernels. Pickles name them here, with `Sum` and `Product`, so they must stay importable."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array
from psistats.covariances.base import ActiveDims, Leaf, Parameter, Product, Sum

__all__ = ["RBF", "Bias", "Linear", "Matern32", "Matern52", "Product", "Stationary", "Sum", "White"]

# Beyond these every stationary kernel here is 0. The caps keep 0 * distance finite.
_FAR_SQUARED = 1e16
_SHORTEST = 1e-150


class Scaled(Leaf):
    """A leaf whose variance is the same at every point, and is its first parameter."""

    parameter_table: ClassVar = {"variance": Parameter("finite and non-negative")}
    variance: Any

    def diagonal(self, X: Array) -> Array:
        return np.full(len(X), self.variance)

    def diagonal_vjp(self, upstream: Array, X: Array, dX: Array) -> Array:
        dtheta = np.zeros(sum(np.size(getattr(self, name)) for name in self.parameter_table))
        dtheta[0] = upstream.sum()
        return dtheta


class Stationary(Scaled):
    """A function of the scaled distance r between two points."""

    parameter_table: ClassVar = {
        **Scaled.parameter_table,
        "lengthscale": Parameter("finite and positive", per_dimension=True),
    }
    lengthscale: Any

    def __init__(
        self, variance: float = 1.0, lengthscale: ArrayLike = 1.0, active_dims: ActiveDims = None
    ) -> None:
        super().__init__(active_dims, variance=variance, lengthscale=lengthscale)

    def profile(self, squared: Array) -> Array:
        """The kernel at unit variance, from r²."""
        raise NotImplementedError

    def slope(self, squared: Array) -> Array:
        """-2 d(profile) / d(r²)."""
        raise NotImplementedError

    def covariance(self, X: Array, Z: Array | None) -> Array:
        return self.variance * self.profile(self._squared_distances(X, Z))

    def covariance_vjp(self, upstream: Array, X: Array, Z: Any, dX: Array, dZ: Array) -> Array:
        squared = self._squared_distances(X, Z)
        weight, dlog_lengths = self.variance * upstream * self.slope(squared), []
        for column, inverse, residual in self._residuals(X, Z):
            weighted = weight * residual
            dX[:, column] -= weighted.sum(axis=1) * inverse
            dZ[:, column] += weighted.sum(axis=0) * inverse
            dlog_lengths.append(np.vdot(weighted, residual))
        dlengthscale = _summed_like(self.lengthscale, dlog_lengths) / self.lengthscale
        return np.append(np.vdot(upstream, self.profile(squared)), dlengthscale)

    def _residuals(self, X: Array, Z: Array | None) -> Iterator[tuple[int, float, Array]]:
        dims = self.columns_of(X.shape[1])
        inverses = np.ones(len(dims)) / np.maximum(np.abs(self.lengthscale), _SHORTEST)
        for column, inverse in zip(dims, inverses, strict=True):
            # Subtracting before scaling keeps a common offset from costing accuracy.
            residual = X[:, column, None] - (X if Z is None else Z)[:, column].copy()
            residual *= inverse
            yield column, inverse, residual

    def _squared_distances(self, X: Array, Z: Array | None) -> Array:
        total = np.zeros((len(X), len(X if Z is None else Z)))
        for _, _, residual in self._residuals(X, Z):
            total += np.square(residual, out=residual)
        return np.minimum(total, _FAR_SQUARED, out=total)


class RBF(Stationary):
    """``variance * exp(-r² / 2)``, where r is the distance in units of ``lengthscale``.

    ``lengthscale`` is a scalar, which is isotropic, or has one entry for each active dimension.
    ``active_dims`` picks input columns, as a list or a slice; the default is all of them.
    """

    def profile(self, squared: Array) -> Array:
        return np.exp(-0.5 * squared)

    slope = profile


class Matern32(Stationary):
    """``variance * (1 + √3 r) exp(-√3 r)``, with the arguments of `RBF`. It needs quadrature."""

    def profile(self, squared: Array) -> Array:
        reach = np.sqrt(3 * squared)
        return (1 + reach) * np.exp(-reach)

    def slope(self, squared: Array) -> Array:
        return 3 * np.exp(-np.sqrt(3 * squared))


class Matern52(Stationary):
    """``variance * (1 + √5 r + 5 r²/3) exp(-√5 r)``, otherwise like `Matern32`."""

    def profile(self, squared: Array) -> Array:
        reach = np.sqrt(5 * squared)
        return (1 + reach + 5 / 3 * squared) * np.exp(-reach)

    def slope(self, squared: Array) -> Array:
        reach = np.sqrt(5 * squared)
        return 5 / 3 * (1 + reach) * np.exp(-reach)


class Linear(Leaf):
    """``sum(variances * x * z)``. ``variances`` is a scalar or one for each active dimension."""

    parameter_table: ClassVar = {"variances": Parameter("finite and non-negative", True)}
    variances: Any

    def __init__(self, variances: ArrayLike = 1.0, active_dims: ActiveDims = None) -> None:
        super().__init__(active_dims, variances=variances)

    def covariance(self, X: Array, Z: Array | None) -> Array:
        dims = self.columns_of(X.shape[1])
        return X[:, dims] @ ((X if Z is None else Z)[:, dims] * self.variances).T

    def covariance_vjp(self, upstream: Array, X: Array, Z: Any, dX: Array, dZ: Array) -> Array:
        dims = self.columns_of(X.shape[1])
        others, by_other = (X if Z is None else Z)[:, dims], upstream.T @ X[:, dims]
        dX[:, dims] += upstream @ (others * self.variances)
        dZ[:, dims] += by_other * self.variances
        return _summed_like(self.variances, np.sum(by_other * others, axis=0))

    def diagonal(self, X: Array) -> Array:
        return np.sum(X[:, self.columns_of(X.shape[1])] ** 2 * self.variances, axis=1)

    def diagonal_vjp(self, upstream: Array, X: Array, dX: Array) -> Array:
        dims = self.columns_of(X.shape[1])
        dX[:, dims] += 2 * upstream[:, None] * X[:, dims] * self.variances
        return _summed_like(self.variances, upstream @ X[:, dims] ** 2)


class Static(Scaled):
    """A kernel that reads no input."""

    def __init__(self, variance: float = 1.0) -> None:
        super().__init__(variance=variance)

    def columns_of(self, columns: int) -> tuple[int, ...]:
        return ()


class Bias(Static):
    """The constant ``variance``."""

    def covariance(self, X: Array, Z: Array | None) -> Array:
        return np.full((len(X), len(X if Z is None else Z)), self.variance)

    def covariance_vjp(self, upstream: Array, X: Array, Z: Any, dX: Array, dZ: Array) -> Array:
        return np.array([upstream.sum()])


class White(Static):
    """Noise of the given ``variance``, independent at every point. It adds to psi0 alone."""

    def covariance(self, X: Array, Z: Array | None) -> Array:
        return self.variance * (np.eye(len(X)) if Z is None else np.zeros((len(X), len(Z))))

    def covariance_vjp(self, upstream: Array, X: Array, Z: Any, dX: Array, dZ: Array) -> Array:
        return np.array([np.trace(upstream) if Z is None else 0.0])


def _summed_like(parameter: Any, by_dimension: ArrayLike) -> Array:
    """The gradient of a parameter that is one number for all dimensions, or one for each."""
    return np.asarray(by_dimension) if np.ndim(parameter) else np.sum(by_dimension, keepdims=True)
