"""Arrays of numbers of about 31 digits, each the sum of two doubles.

They stand in for long double, which is a plain double on Windows and on Apple's processors.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psistats.arrays import Array

_SPLITTER = 2.0**27 + 1


@dataclass(frozen=True)
class DoubleDouble:
    """The factors of a product must be below 1e300."""

    high: Array
    low: Array

    @classmethod
    def of(cls, values: Array) -> "DoubleDouble":
        return cls(values, np.zeros_like(values))

    def __getitem__(self, index: Any) -> "DoubleDouble":
        return DoubleDouble(self.high[index], self.low[index])

    def __sub__(self, other: "DoubleDouble") -> "DoubleDouble":
        """The error is relative to the operands, not to their difference."""
        leading = _sum(self.high, -other.high)
        return _sum(leading.high, leading.low + (self.low - other.low))

    def __mul__(self, other: "DoubleDouble") -> "DoubleDouble":
        rounded = self.high * other.high
        (a, a_rest), (b, b_rest) = _halves(self.high), _halves(other.high)
        lost = ((a * b - rounded) + a * b_rest + a_rest * b) + a_rest * b_rest
        return _sum(rounded, lost + (self.high * other.low + self.low * other.high))

    def __truediv__(self, other: "DoubleDouble") -> "DoubleDouble":
        """Dividing by 0 gives 0."""
        rounded = _quotient(self.high, other.high)
        return _sum(rounded, _quotient((self - other * self.of(rounded)).high, other.high))

    def root(self) -> "DoubleDouble":
        rounded = self.of(np.sqrt(self.high))
        return _sum(rounded.high, _quotient((self - rounded * rounded).high, 2 * rounded.high))

    def where(self, condition: NDArray[np.bool_], otherwise: "DoubleDouble") -> "DoubleDouble":
        return DoubleDouble(
            np.where(condition, self.high, otherwise.high),
            np.where(condition, self.low, otherwise.low),
        )

    def within(self, bound: "DoubleDouble") -> "DoubleDouble":
        """The nearest numbers from ``-bound`` to ``bound``."""
        sign = np.copysign(1, self.high)
        nearer = DoubleDouble(sign * bound.high, sign * bound.low)
        return nearer.where(sign * (self - nearer).high > 0, self)


def _sum(a: Array, b: Array) -> DoubleDouble:
    rounded = a + b
    of_b = rounded - a
    return DoubleDouble(rounded, (a - (rounded - of_b)) + (b - of_b))


def _halves(values: Array) -> tuple[Array, Array]:
    """Two parts of 26 bits, whose products are exact. NumPy has no fused multiply-add."""
    spread = _SPLITTER * values
    leading = spread - (spread - values)
    return leading, values - leading


def _quotient(a: Array, b: Array) -> Array:
    return a / np.where(b == 0, np.inf, b)
