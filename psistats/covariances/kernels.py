"""The kernels. Pickles name them here, with `Sum` and `Product`, so they must stay importable."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array
from psistats.covariances.base import ActiveDims, Leaf, Parameter, Product, Sum

__all__ = [
    "RBF",
    "Bias",
    "Exponential",
    "Linear",
    "Matern32",
    "Matern52",
    "Product",
    "RatQuad",
    "Stationary",
    "StdPeriodic",
    "Sum",
    "White",
]

_SHORTEST = 1e-150  # of lengthscales, so that their inverse squares are finite
_WHITE_SHARE = 0.01  # White noise starts a fresh fit with this share of the other terms' variance.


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

    def rescale(self, variance: float, lengths: Array, mean_squares: Array) -> None:
        self.variance = variance * (_WHITE_SHARE if self.is_white_noise else 1)

    def squared_relevance(self, units: Array) -> Any:
        if np.isinf(length := self.correlation_length()).all():
            return super().squared_relevance(units)
        return self.variance * np.float_power(length, -2)


class Stationary(Scaled):
    """A function of the scaled distance r between two points."""

    parameter_table: ClassVar = {
        **Scaled.parameter_table,
        "lengthscale": Parameter("finite and positive", per_dimension=True),
    }
    lengthscale: Any
    roughness: ClassVar[int | None] = None  # the lowest odd power of r in its series
    _far_squared = 1e16  # beyond which the kernel is 0. The cap keeps 0 * distance finite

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
        return self.variance * self.profile(self.squared_distances(X, Z))

    def correlation_length(self) -> Any:
        return self.lengthscale

    def rescale(self, variance: float, lengths: Array, mean_squares: Array) -> None:
        active = lengths[list(self.columns_of(len(lengths)))]
        self.variance = variance
        self.lengthscale = active if np.ndim(self.lengthscale) else np.median(active)

    def covariance_vjp(self, upstream: Array, X: Array, Z: Any, dX: Array, dZ: Array) -> Array:
        squared = self.squared_distances(X, Z)
        weight, dlog_lengths = self.variance * upstream * self.slope(squared), []
        for column, inverse, residual in self._residuals(X, Z):
            weighted = weight * residual
            dX[:, column] -= weighted.sum(axis=1) * inverse
            dZ[:, column] += weighted.sum(axis=0) * inverse
            dlog_lengths.append(np.vdot(weighted, residual))
        dlengthscale = _summed_like(self.lengthscale, dlog_lengths) / self.lengthscale
        return np.append(np.vdot(upstream, self.profile(squared)), dlengthscale)

    def add_slopes(self, factors: Array, X: Array, Z: Array, slopes: Array) -> None:
        if type(self).covariance is not Stationary.covariance:  # A subclass has its own formula.
            super().add_slopes(factors, X, Z, slopes)
            return
        weight = self.variance * factors * self.slope(self.squared_distances(X, Z))
        for column, inverse, residual in self._residuals(X, Z):
            slopes[column] -= np.multiply(residual, weight, out=residual) * inverse

    def _residuals(self, X: Array, Z: Array | None) -> Iterator[tuple[int, float, Array]]:
        dims = self.columns_of(X.shape[1])
        inverses = np.ones(len(dims)) / np.maximum(np.abs(self.lengthscale), _SHORTEST)
        for column, inverse in zip(dims, inverses, strict=True):
            # Subtracting before scaling keeps a common offset from costing accuracy.
            residual = X[:, column, None] - (X if Z is None else Z)[:, column].copy()
            residual *= inverse
            yield column, inverse, residual

    def squared_distances(self, X: Array, Z: Array | None) -> Array:
        total = np.zeros((len(X), len(X if Z is None else Z)))
        for _, _, residual in self._residuals(X, Z):
            total += np.square(residual, out=residual)
        return np.minimum(total, self._far_squared, out=total)


class RBF(Stationary):
    """``variance * exp(-r² / 2)``, where r is the distance in units of ``lengthscale``.

    ``lengthscale`` is a scalar, which is isotropic, or has one entry for each active dimension.
    ``active_dims`` picks input columns, as a list or a slice; the default is all of them.
    """

    def profile(self, squared: Array) -> Array:
        return np.exp(-0.5 * squared)

    slope = profile


class Matern32(Stationary):
    """``variance * (1 + √3 r) exp(-√3 r)``, with the arguments of `RBF`.

    Its statistics are those of a mixture of RBFs, within the ``tolerance`` of the `PSICOMP`.
    """

    roughness = 3

    def profile(self, squared: Array) -> Array:
        r = np.sqrt(3 * squared)
        return (1 + r) * np.exp(-r)

    def slope(self, squared: Array) -> Array:
        return 3 * np.exp(-np.sqrt(3 * squared))


class Matern52(Stationary):
    """``variance * (1 + √5 r + 5 r²/3) exp(-√5 r)``, otherwise like `Matern32`."""

    roughness = 5

    def profile(self, squared: Array) -> Array:
        r = np.sqrt(5 * squared)
        return (1 + r + 5 / 3 * squared) * np.exp(-r)

    def slope(self, squared: Array) -> Array:
        r = np.sqrt(5 * squared)
        return 5 / 3 * (1 + r) * np.exp(-r)


class Exponential(Stationary):
    """``variance * exp(-r)``, the twin of GPy's ``Exponential`` and ``OU``."""

    roughness = 1

    def profile(self, squared: Array) -> Array:
        return np.exp(-np.sqrt(squared))

    def slope(self, squared: Array) -> Array:
        r = np.sqrt(squared)
        return np.exp(-r) / np.where(r > 0, r, np.inf)  # 0 at the cusp


class RatQuad(Stationary):
    """``variance * (1 + r² / 2) ** -power``, otherwise like `Matern32`."""

    parameter_table: ClassVar = {
        **Stationary.parameter_table,
        "power": Parameter("finite and positive"),
    }
    power: Any
    _far_squared = 1e300  # its tail is heavy

    def __init__(
        self,
        variance: float = 1.0,
        lengthscale: ArrayLike = 1.0,
        power: float = 2.0,
        active_dims: ActiveDims = None,
    ) -> None:
        Leaf.__init__(self, active_dims, variance=variance, lengthscale=lengthscale, power=power)

    def order(self, theta: list[float]) -> int:
        """Powers from 2^(order / 2) to 2^((order + 1) / 2) share one size of mixture."""
        return math.floor(2 * math.log2(theta[-1])) if 0 < theta[-1] < math.inf else 0

    def profile(self, squared: Array) -> Array:
        return np.exp(-self.power * np.log1p(squared / 2))

    def slope(self, squared: Array) -> Array:
        return self.power * self.profile(squared) / (1 + squared / 2)

    def covariance_vjp(self, upstream: Array, X: Array, Z: Any, dX: Array, dZ: Array) -> Array:
        squared = self.squared_distances(X, Z)
        dpower = -self.variance * np.vdot(upstream, self.profile(squared) * np.log1p(squared / 2))
        return np.append(super().covariance_vjp(upstream, X, Z, dX, dZ), dpower)


class StdPeriodic(Scaled):
    """``variance * exp(-sum((sin(π (x - z) / period) / lengthscale)²) / 2)``.

    ``period`` and ``lengthscale`` are scalars, or have one entry for each active dimension.
    """

    parameter_table: ClassVar = {
        **Scaled.parameter_table,
        "period": Parameter("finite and positive", per_dimension=True),
        "lengthscale": Parameter("finite and positive", per_dimension=True),
    }
    period: Any
    lengthscale: Any

    def __init__(
        self,
        variance: float = 1.0,
        period: ArrayLike = 1.0,
        lengthscale: ArrayLike = 1.0,
        active_dims: ActiveDims = None,
    ) -> None:
        super().__init__(active_dims, variance=variance, period=period, lengthscale=lengthscale)

    def order(self, theta: list[float]) -> int:
        """The number of harmonics for an error below 1e-15, rounded up so that programs are few."""
        shortest = min(map(abs, theta[-math.prod(np.shape(self.lengthscale)) :]))
        if not shortest > 1e-6:
            return 2**30
        needed = 4 / shortest + 5 / shortest**0.2
        return max(2, math.ceil(2 ** (math.ceil(3 * math.log2(max(needed, 1))) / 3)))

    def correlation_length(self) -> Any:
        """Near its peak it is an RBF of this lengthscale."""
        return np.multiply(self.period, self.lengthscale) / np.pi

    def covariance(self, X: Array, Z: Array | None) -> Array:
        squared = sum((np.sin(angle) / length) ** 2 for _, angle, _, length in self._angles(X, Z))
        return self.variance * np.exp(-0.5 * squared)

    def covariance_vjp(self, upstream: Array, X: Array, Z: Any, dX: Array, dZ: Array) -> Array:
        angles, dperiods, dlengths = list(self._angles(X, Z)), [], []
        squares = [(np.sin(angle) / length) ** 2 for _, angle, _, length in angles]
        unscaled = upstream * np.exp(-0.5 * sum(squares))
        for (column, angle, period, length), square in zip(angles, squares, strict=True):
            dangle = -0.5 * self.variance * unscaled * np.sin(2 * angle) / length / length
            dX[:, column] += dangle.sum(axis=1) * np.pi / period
            dZ[:, column] -= dangle.sum(axis=0) * np.pi / period
            dperiods.append(-np.vdot(dangle, angle) / period)
            dlengths.append(self.variance * np.vdot(unscaled, square) / length)
        dperiod = _summed_like(self.period, dperiods)
        return np.concatenate([[unscaled.sum()], dperiod, _summed_like(self.lengthscale, dlengths)])

    def _angles(self, X: Array, Z: Array | None) -> Iterator[tuple[int, Array, float, float]]:
        dims, others = self.columns_of(X.shape[1]), X if Z is None else Z
        lengths = np.maximum(np.abs(self.lengthscale), _SHORTEST)
        periods, lengths, _ = np.broadcast_arrays(self.period, lengths, dims)
        for column, period, length in zip(dims, periods, lengths, strict=True):
            angle = (X[:, column, None] - others[:, column]) * (np.pi / period)
            yield column, angle, period, length


class Linear(Leaf):
    """``sum(variances * x * z)``. ``variances`` is a scalar or one for each active dimension."""

    parameter_table: ClassVar = {"variances": Parameter("finite and non-negative", True)}
    variances: Any

    def __init__(self, variances: ArrayLike = 1.0, active_dims: ActiveDims = None) -> None:
        super().__init__(active_dims, variances=variances)

    @property
    def is_nonlinear(self) -> bool:
        return self.family is not Linear  # A subclass with its own formula may be nonlinear.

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

    def rescale(self, variance: float, lengths: Array, mean_squares: Array) -> None:
        active = mean_squares[list(self.columns_of(len(mean_squares)))]
        self.variances = variance / (
            len(active) * active if np.ndim(self.variances) else active.sum()
        )

    def squared_relevance(self, units: Array) -> Any:
        return self.variances


class Static(Scaled):
    """A kernel that reads no input."""

    is_nonlinear = False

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

    is_white_noise = True

    def covariance(self, X: Array, Z: Array | None) -> Array:
        return self.variance * (np.eye(len(X)) if Z is None else np.zeros((len(X), len(Z))))

    def covariance_vjp(self, upstream: Array, X: Array, Z: Any, dX: Array, dZ: Array) -> Array:
        return np.array([np.trace(upstream) if Z is None else 0.0])


def _summed_like(parameter: Any, by_dimension: ArrayLike) -> Array:
    """The gradient of a parameter that is one number for all dimensions, or one for each."""
    return np.asarray(by_dimension) if np.ndim(parameter) else np.sum(by_dimension, keepdims=True)
