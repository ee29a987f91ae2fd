"""The distributions of uncertain inputs: ours, and a reader for GPy's."""

import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array, as_points, as_shaped, require
from psistats.rows import Rows, blocks

# Relative to a covariance's largest variance. Single-precision input is forgiven more.
_ROUNDING = 1e-10
_SINGLE_ROUNDING = 1e-5


class Inputs:
    """N independent random inputs in Q dimensions. The arrays may be edited or replaced."""

    mean: Array

    def _rows(self) -> Rows:
        """The arrays as they are now, checked."""
        raise NotImplementedError

    def __repr__(self) -> str:
        count, columns = np.shape(self.mean)
        return f"{type(self).__name__}(N={count}, Q={columns})"


class Gaussian(Inputs):
    """Gaussian inputs with independent dimensions.

    ``mean`` is (N, Q). ``variance`` is a scalar, (Q,) or (N, Q), and is kept as (N, Q).
    """

    def __init__(self, mean: ArrayLike, variance: ArrayLike) -> None:
        self.mean, self.variance = _mean_and_variance(mean, variance)

    def _rows(self) -> Rows:
        return Rows(*_mean_and_variance(self.mean, self.variance))


class SpikeAndSlab(Inputs):
    """Inputs whose every entry is Gaussian with probability ``binary_prob``, and otherwise 0.

    ``mean`` is (N, Q). ``variance`` and ``binary_prob`` are scalars, (Q,) or (N, Q), and are kept
    as (N, Q).
    """

    def __init__(self, mean: ArrayLike, variance: ArrayLike, binary_prob: ArrayLike) -> None:
        self.mean, self.variance = _mean_and_variance(mean, variance)
        self.binary_prob = _per_entry("binary_prob", binary_prob, self.mean, "between 0 and 1")

    def _rows(self) -> Rows:
        mean, variance = _mean_and_variance(self.mean, self.variance)
        probability = _per_entry("binary_prob", self.binary_prob, mean, "between 0 and 1")
        return Rows(mean, variance, probability)


class FullGaussian(Inputs):
    """Gaussian inputs with correlated dimensions.

    ``mean`` is (N, Q). ``covariance`` is (Q, Q) or (N, Q, Q), and is kept as (N, Q, Q). It must
    be symmetric and positive semi-definite up to rounding; it may be singular.
    """

    def __init__(self, mean: ArrayLike, covariance: ArrayLike) -> None:
        single = getattr(covariance, "dtype", None) == np.float32
        self._rounding = _SINGLE_ROUNDING if single else _ROUNDING
        self.mean = _mean(mean)
        self.covariance = _covariance(covariance, self.mean, self._rounding)

    def _rows(self) -> Rows:
        mean = _mean(self.mean)
        return Rows(mean, _covariance(self.covariance, mean, self._rounding))


def read_inputs(q: Any) -> Rows:
    """The arrays of ``q``. GPy's values are taken as they are, for a fit must survive them."""
    if isinstance(q, Inputs):
        return q._rows()
    variational = sys.modules.get("GPy.core.parameterization.variational")
    if not variational or not isinstance(q, variational.VariationalPosterior):
        raise TypeError(
            f"q is of type {type(q).__name__}; expected psistats.Gaussian, SpikeAndSlab or "
            "FullGaussian, or GPy's NormalPosterior or SpikeAndSlabPosterior"
        )
    mean = as_points("q.mean", q.mean, "N")
    variance = as_shaped("q.variance", q.variance, NQ=mean.shape)
    if isinstance(q, variational.SpikeAndSlabPosterior):
        return Rows(mean, variance, as_shaped("q.binary_prob", q.binary_prob, NQ=mean.shape))
    return Rows(mean, variance)


def _mean(value: ArrayLike) -> Array:
    mean = as_points("mean", value, "N")
    require("mean", mean, "finite")
    return mean


def _mean_and_variance(mean: ArrayLike, variance: ArrayLike) -> tuple[Array, Array]:
    checked = _mean(mean)
    return checked, _per_entry("variance", variance, checked, "finite and non-negative")


def _per_entry(name: str, value: ArrayLike, mean: Array, condition: str) -> Array:
    array = as_shaped(name, value, scalar=(), Q=mean.shape[1:], NQ=mean.shape)
    require(name, array, condition)
    return array if array.ndim == 2 else np.broadcast_to(array, mean.shape).copy()


def _covariance(value: ArrayLike, mean: Array, rounding: float) -> Array:
    count, columns = mean.shape
    shape = (count, columns, columns)
    array = as_shaped("covariance", value, QQ=shape[1:], NQQ=shape)
    require("covariance", array, "finite")
    stack = array.reshape(-1, columns, columns)
    for block in blocks(len(stack), 1 + 2**14 // columns**2):
        fault = _first_fault(stack[block], rounding)
        if fault:
            row = f"row {block.start + fault[0]}" if array.ndim == 3 else "every row"
            raise ValueError(f"the covariance of {row} is {fault[1]}")
    return array if array.ndim == 3 else np.broadcast_to(array, shape).copy()


def _first_fault(stack: Array, rounding: float) -> tuple[int, str] | None:
    size = np.abs(stack).max(axis=(1, 2), keepdims=True)
    unit = stack / np.where(size > 0, size, 1.0)
    asymmetry = np.abs(unit - unit.swapaxes(1, 2)).max(axis=(1, 2))
    if asymmetry.max() > rounding:
        row = int(np.argmax(asymmetry > rounding))
        return row, f"not symmetric: it is {asymmetry[row] * size[row, 0, 0]:.3g} off its transpose"
    try:
        np.linalg.cholesky(unit + rounding * np.eye(unit.shape[1]))  # far cheaper than eigenvalues
    except np.linalg.LinAlgError:
        least = np.linalg.eigvalsh(unit)[:, 0]
        row = int(np.argmax(least <= max(-rounding, least.min())))
        eigenvalue = least[row] * size[row, 0, 0]
        return row, f"not positive semi-definite: it has the eigenvalue {eigenvalue:.3g}"
    return None
