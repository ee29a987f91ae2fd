"""Input distributions as plain arrays, which is how backends and covariances see them."""

import enum
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array


class Form(enum.IntEnum):
    """The family of the input distributions. The numbers are those of ``kernels/cpu/api.h``."""

    GAUSSIAN = 0
    SPIKE_AND_SLAB = 1
    FULL_GAUSSIAN = 2


_GAUSSIAN, _SPIKE_AND_SLAB, _FULL_GAUSSIAN = Form  # An enum's attributes are slow to look up.


def form_of(variance: Array, probability: Array | None) -> Form:
    if probability is not None:
        return _SPIKE_AND_SLAB
    return _FULL_GAUSSIAN if variance.ndim == 3 else _GAUSSIAN


class Rows(NamedTuple):
    """The distribution of each of N inputs, or the gradients with respect to them."""

    mean: Array  # (N, Q)
    variance: Array  # (N, Q), or (N, Q, Q) for a full Gaussian
    probability: Array | None = None  # (N, Q), of the slab

    @property
    def form(self) -> Form:
        return form_of(self.variance, self.probability)

    def cut(self, block: Any) -> "Rows":
        """Some of the rows: a view for a slice, and a copy for indices."""
        probability = None if self.probability is None else self.probability[block]
        return type(self)(self.mean[block], self.variance[block], probability)

    def put(self, block: Any, source: "Rows") -> None:
        """Overwrites some of the rows."""
        for name, array in self.arrays().items():
            array[block] = getattr(source, name)

    def arrays(self) -> dict[str, Array]:
        """The two or three arrays that it has, by name."""
        return {name: array for name, array in self._asdict().items() if array is not None}

    def zeros(self) -> "Rows":
        """Arrays of the same shapes, to add gradients to."""
        probability = None if self.probability is None else np.zeros(self.mean.shape)
        return Rows(np.zeros(self.mean.shape), np.zeros(self.variance.shape), probability)


class Boxes(Rows):
    """Uniform inputs, as their means and variances. A variance is the squared width over 12.

    Unlike a width, a variance has a gradient that says something about a box of no width.
    """

    __slots__ = ()

    def to_ends(self, dmean: Array, dvariance: Array) -> tuple[Array, Array]:
        """Turns the gradients for the means and variances into those for the two ends."""
        dwidth = dvariance * np.sqrt(self.variance / 3)
        return dmean / 2 - dwidth, dmean / 2 + dwidth


def mean_of(rows: Rows) -> Array:
    """(N, Q): each row's expected value, which is γ μ for spike-and-slab inputs."""
    return rows.mean if rows.probability is None else rows.mean * rows.probability


def covariance_of(rows: Rows) -> Array:
    """Each row's covariance (N, Q, Q) or its diagonal (N, Q), with a spike γ (S + (1 - γ) μ²)."""
    mean, variance, on = rows.mean, rows.variance, rows.probability
    return variance if on is None else on * (variance + (1 - on) * mean * mean)


def diagonal(matrices: Array) -> Array:
    """A view (N, D) of the diagonals of (N, D, D). An array that is (N, D) already passes as is."""
    return matrices if matrices.ndim == 2 else np.einsum("ndd->nd", matrices)


def blocks(count: int, size: int) -> list[slice]:
    """Slices of at most ``size`` that cover ``range(count)``."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
