"""The unit Gaussian bump exp(-t² / 2), averaged over an interval.

The interval has its centre at d and its half-width at a. Derivatives are for b = a², so that they
stay finite where it has no width. A wide interval takes error functions, scaled so that they cannot
underflow. On a narrow one those would cancel, and a short Gauss-Legendre rule is exact to rounding.
"""

import functools
import math

import numpy as np
from numpy.polynomial import legendre, polynomial
from numpy.typing import NDArray

from psistats.arrays import Array

NODES, WEIGHTS = legendre.leggauss(10)
WEIGHTS /= 2
_FARTHEST = 1e150  # so that squares stay finite
_SERIES = [(-1) ** k / (math.factorial(k) * (2 * k + 1) * (k + 1)) for k in range(20)]


def is_narrow(d: Array, a: Array) -> NDArray[np.bool_]:
    """Whether the bump's logarithm changes by at most 1 from the centre to either end."""
    return a * (np.abs(d) + 2 * a) <= 1


class Interval:
    """Arrays of intervals. The tilted distribution is the uniform one, weighted by the bump."""

    def __init__(self, d: Array, b: Array) -> None:
        d, b = np.broadcast_arrays(np.clip(d, -_FARTHEST, _FARTHEST), np.minimum(b, _FARTHEST**2))
        self._d, a = d, np.sqrt(b)
        self._is_narrow = narrow = is_narrow(d, a)
        self._narrow, self._wide = _Narrow(d[narrow], a[narrow]), _Wide(d[~narrow], a[~narrow])

    def log_mean(self) -> Array:
        return self._joined(self._narrow.log_mean(), self._wide.log_mean())

    def log_mean_slopes(self) -> tuple[Array, Array]:
        """The derivatives of `log_mean` for d and for b."""
        by_d, by_b = map(self._joined, self._narrow.log_mean_slopes(), self._wide.log_mean_slopes())
        return by_d, by_b

    def shift(self) -> Array:
        """The tilted mean, less the centre."""
        return self._joined(self._narrow.shift(), self._wide.shift())

    def shift_slopes(self) -> tuple[Array, Array]:
        """The derivatives of `shift` for d and for b."""
        by_d, by_b = map(self._joined, self._narrow.shift_slopes(), self._wide.shift_slopes())
        return by_d, by_b

    def _joined(self, narrow: Array, wide: Array) -> Array:
        whole = np.empty(self._d.shape)
        whole[self._is_narrow], whole[~self._is_narrow] = narrow, wide
        return whole


class _Narrow:
    """With t = d + a u, the nodes ±u are taken in pairs, so that odd moments do not cancel."""

    def __init__(self, d: Array, a: Array) -> None:
        self._d, self._a, self._u = d, a, NODES[len(NODES) // 2 :, None]
        self._angles = d * a * self._u
        self._weights = 2 * WEIGHTS[len(NODES) // 2 :, None] * np.exp(-0.5 * (a * self._u) ** 2)
        self._even = self._weights * np.cosh(self._angles)
        self._total = self._even.sum(axis=0)

    @functools.cached_property
    def _moments(self) -> tuple[Array, Array, Array]:
        """The tilted E u / a, E u² and E u³ / a."""
        angles, squares = np.where(self._angles == 0, 1e-300, self._angles), self._u**2
        odd = -self._d * self._weights * squares * (np.sinh(angles) / angles)
        sums = odd.sum(axis=0), (self._even * squares).sum(axis=0), (odd * squares).sum(axis=0)
        return sums[0] / self._total, sums[1] / self._total, sums[2] / self._total

    def log_mean(self) -> Array:
        return np.log(self._total) - self._d**2 / 2

    def log_mean_slopes(self) -> tuple[Array, Array]:
        first, second, _ = self._moments
        return -self._d - self.shift(), -(self._d * first + second) / 2

    def shift(self) -> Array:
        return self._a**2 * self._moments[0]

    def shift_slopes(self) -> tuple[Array, Array]:
        (first, second, third), b = self._moments, self._a**2
        variance = second - b * first**2
        return -b * variance, (first - self._d * variance - b * (third - first * second)) / 2


class _Wide:
    """The interval is mirrored to lie right of 0, with the ends `_near` and `_far`."""

    def __init__(self, d: Array, a: Array) -> None:
        from scipy.special import erf, erfcx

        self._sign, self._x, self._a = np.sign(d), np.abs(d), a
        self._near, self._far = self._x - a, self._x + a
        self._fall = np.expm1(-2 * a * self._x)  # of the bump from the near end to the far one
        near, far = self._near / math.sqrt(2), self._far / math.sqrt(2)
        # This is the integral over the bump's highest value on the interval.
        self._mass, outside = np.empty(near.shape), near > 0
        self._mass[outside] = erfcx(near[outside]) - (1 + self._fall[outside]) * erfcx(far[outside])
        self._mass[~outside] = erf(far[~outside]) - erf(near[~outside])
        self._mass *= math.sqrt(math.pi / 2)

    @functools.cached_property
    def _densities(self) -> tuple[Array, Array]:
        """The tilted density at the near end and at the far one."""
        at_near = np.exp(-0.5 * np.minimum(self._near, 0) ** 2) / self._mass
        return at_near, at_near * (1 + self._fall)

    def log_mean(self) -> Array:
        return np.log(self._mass / (2 * self._a)) - np.maximum(self._near, 0) ** 2 / 2

    def log_mean_slopes(self) -> tuple[Array, Array]:
        at_near, at_far = self._densities
        return self._sign * at_near * self._fall, (at_near + at_far - 1 / self._a) / (2 * self._a)

    def shift(self) -> Array:
        return -self._sign * (self._densities[0] * self._fall + self._x)

    def shift_slopes(self) -> tuple[Array, Array]:
        at_near, at_far = self._densities
        slope, near, far = at_near * self._fall, self._near * at_near, self._far * at_far
        by_a = far + near + slope * (at_near + at_far)
        return far - near + slope**2 - 1, self._sign * by_a / (2 * self._a)


def log_double_mean(b: Array, is_slope: bool = False) -> Array:
    """log E exp(-(t - t')² / 2) for two points of one interval, or its derivative for b."""
    from scipy.special import erf

    small, large = np.minimum(2 * b, 1.0), np.clip(2 * b, 1.0, _FARTHEST**2)
    first, second = np.sqrt(np.pi / large) * erf(np.sqrt(large)), np.expm1(-large) / large
    mean = np.where(b < 0.5, polynomial.polyval(small, _SERIES), first + second)
    if not is_slope:
        return np.log(mean)
    by_series = polynomial.polyval(small, polynomial.polyder(_SERIES)) / mean
    return 2 * np.where(b < 0.5, by_series, -(first / 2 + second) / mean / large)
