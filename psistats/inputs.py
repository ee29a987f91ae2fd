"""The distributions of uncertain inputs."""

import functools
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from psistats import foreign
from psistats.arrays import (
    Array,
    as_array,
    as_points,
    as_shaped,
    is_clean,
    labels,
    require,
    require_shape,
    tensors,
)
from psistats.arrays.device import DeviceArray, devices_of
from psistats.errors import type_name
from psistats.rows import Boxes, Rows, blocks
from psistats.system.memory import OVERHEAD, floats

# The condition on each array of independent inputs.
CONDITIONS = {
    "mean": "finite",
    "variance": "finite and non-negative",
    "binary_prob": "between 0 and 1",
}

# A covariance may be off by this rounding error, relative to each dimension's own variance. A
# variance that cancelled to 0, as in a filter, may be off by a residue, relative to the largest.
_ROUNDING, _SINGLE_ROUNDING = 1e-10, 1e-5
_RESIDUE = {_ROUNDING: 1e-13, _SINGLE_ROUNDING: 1e-6}
# In inputs made from tensors, two correlations that should be equal may differ by this much,
# because a gradient checker moves one entry at a time.
_ASYMMETRY = 0.05
_WIDEST = 1e150


class Inputs(tensors.Holder):
    """N independent random inputs in Q dimensions. The arrays may be edited or replaced.

    Tensors that PyTorch or JAX is tracing are kept as they are given, and checked when used.
    """

    array_names: ClassVar[tuple[str, ...]]
    _names: labels.Names = None

    def count_as_tensors(self) -> None:
        """Applies the rules for tensors from now on, since a framework has replaced its arrays."""

    def _rows(self) -> Rows:
        """The arrays as they are now, checked."""
        raise NotImplementedError

    def _to_keep(self, *given: Any) -> Rows:
        """Traced tensors and device arrays are kept as given, and the rest as checked arrays."""
        if tensors.must_hold(self, *given):
            return Rows(*given)
        rows = _independent(*given)
        return Rows(*given) if devices_of(rows) else rows

    def __repr__(self) -> str:
        count, columns = np.shape(first_array_of(self))
        return f"{type(self).__name__}(N={count}, Q={columns})"


class Gaussian(Inputs):
    """Gaussian inputs with independent dimensions.

    ``mean`` is (N, Q). ``variance`` is a scalar, (Q,) or (N, Q), and is kept as (N, Q). If either
    is on a GPU, both are kept as they are given, and values there are checked when they are used.
    """

    array_names = "mean", "variance"
    mean: Array

    def __init__(self, mean: ArrayLike, variance: ArrayLike) -> None:
        rows = self._to_keep(mean, variance)
        self.mean, self.variance = rows.mean, rows.variance
        self._names = _names(mean, variance=variance)

    def _rows(self) -> Rows:
        return _independent(self.mean, self.variance)


class SpikeAndSlab(Inputs):
    """Inputs whose every entry is Gaussian with probability ``binary_prob``, and otherwise 0.

    ``mean`` is (N, Q). ``variance`` and ``binary_prob`` are scalars, (Q,) or (N, Q), and are kept
    as (N, Q). Arrays on a GPU are treated as in `Gaussian`.
    """

    array_names = "mean", "variance", "binary_prob"
    mean: Array
    binary_prob: Any

    def __init__(self, mean: ArrayLike, variance: ArrayLike, binary_prob: ArrayLike) -> None:
        rows = self._to_keep(mean, variance, binary_prob)
        self.mean, self.variance, self.binary_prob = rows.mean, rows.variance, rows.probability
        self._names = _names(mean, variance=variance, binary_prob=binary_prob)

    def _rows(self) -> Rows:
        return _independent(self.mean, self.variance, self.binary_prob)


class FullGaussian(Inputs):
    """Gaussian inputs with correlated dimensions.

    ``mean`` is (N, Q). ``covariance`` is (Q, Q) or (N, Q, Q), and is kept as (N, Q, Q). It must
    be symmetric and positive semi-definite up to rounding; it may be singular. Arrays on a GPU are
    treated as in `Gaussian`. If either argument holds tensors of PyTorch or JAX, a covariance that
    is nearly symmetric counts by its symmetric part.
    """

    array_names = "mean", "covariance"
    mean: Array
    covariance: Any
    _checked: Any = None
    _rounding = _ROUNDING
    _is_from_tensors = False

    def __init__(self, mean: ArrayLike, covariance: ArrayLike) -> None:
        given: Any = mean, covariance
        is_held = tensors.must_hold(self, mean, covariance)
        if is_held or tensors.tensors_in(given):
            # The rule is settled here, so that it is the same whether the tensors are held or not.
            self.covariance = covariance
            self.count_as_tensors()
        if is_held:
            self.mean, self.covariance = given
        else:
            rows, self._rounding = self._read(mean, covariance)
            self.mean, self.covariance = given if devices_of(rows) else (rows.mean, rows.variance)
            self._checked = self._contents()
        self._names = _names(mean, covariance=covariance)

    @classmethod
    def from_cholesky(cls, mean: ArrayLike, factor: ArrayLike) -> "FullGaussian":
        """The inputs whose covariance is ``factor @ factor.T``, row by row.

        ``factor`` is (N, Q, R), or (Q, R) for all rows. It need be neither square nor triangular,
        so every value of it is valid, and an optimiser may move it freely. It may be a tensor.
        """
        if held := tensors.tensors_in(factor):
            library = tensors.library_of(held[0])
            root = foreign.framework(library).array("factor", factor)
        else:
            root = as_array("factor", factor)
            require("factor", root, "finite")
            _names(mean, factor=getattr(factor, "T", root))  # Its rows are the dimensions.
        shape = tuple(root.shape)
        rows = tuple(getattr(mean, "shape", ()))  # The constructor checks a mean that is a list.
        if len(shape) not in (2, 3) or (len(rows) == 2 and shape[:-1] != rows[3 - len(shape) :]):
            raise ValueError(
                f"factor has shape {shape}; expected (N, Q, R) or (Q, R), for a mean that is (N, Q)"
            )
        return cls(mean, root @ root.swapaxes(-1, -2))

    def count_as_tensors(self) -> None:
        self._is_from_tensors = True
        if tensors.has_float32(self.covariance):
            self._rounding = _SINGLE_ROUNDING

    def _rows(self) -> Rows:
        if self._checked and self._checked == self._contents():
            return Rows(self.mean, self.covariance)
        return self._read(self.mean, self.covariance)[0]

    def _read(self, mean: ArrayLike, covariance: ArrayLike) -> tuple[Rows, float]:
        """Returns the checked rows, and the rounding error that the check allowed."""
        means, rounding = _mean(mean), self._rounding
        count, columns = means.shape
        shape = (count, columns, columns)
        array = as_array("covariance", covariance, True)
        if array.shape not in (shape, shape[1:]):
            require_shape("covariance", array, QQ=shape[1:], NQQ=shape)
        if not isinstance(array, DeviceArray):
            require("covariance", array, "finite")
            if array is not covariance and np.asarray(covariance).dtype == np.float32:
                rounding = _SINGLE_ROUNDING
            if self._is_from_tensors:
                array = np.ascontiguousarray(symmetric_where_close(array))
            if array.ndim == 2:
                require_covariances(array[None], rounding, None)
            else:
                for block in blocks(count, 1 + 2 * OVERHEAD // floats(columns**2)):
                    require_covariances(array[block], rounding, block.start)
        return Rows(means, array if array.ndim == 3 else _repeated(array, shape, means)), rounding

    def _contents(self) -> Any:
        """A snapshot of a few rows, or None. While it is unchanged, a call skips the check."""
        mean, covariance = self.mean, self.covariance
        if is_clean(mean) and is_clean(covariance) and covariance.size <= 4096:
            return mean.shape, covariance.shape, mean.tobytes(), covariance.tobytes()
        return None


class Uniform(Inputs):
    """Inputs that are uniform on boxes, from ``low`` to ``high`` in each dimension.

    ``low`` is (N, Q). ``high`` is a scalar, (Q,) or (N, Q), and is kept as (N, Q). Where the two
    are equal the input is certain. The arrays must be on the host, unless they are tensors.
    """

    array_names = "low", "high"
    low: Any
    high: Any

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        self.low, self.high = (
            (low, high) if tensors.must_hold(self, low, high) else _ends(low, high)
        )
        self._names = _names(low, "low", high=high) or _names(high)

    def _rows(self) -> Rows:
        low, high = _ends(self.low, self.high)
        return Boxes(low / 2 + high / 2, (high - low) ** 2 / 12)


class SingleFullGaussian(FullGaussian):
    """Inputs whose covariance was once float32, and so is allowed that type's rounding error."""

    _rounding = _SINGLE_ROUNDING


def first_array_of(q: Any) -> Any:
    """The array of ``q`` that sets its shape and device, or None if it is not ours."""
    return getattr(q, q.array_names[0]) if isinstance(q, Inputs) else None


def has_single_covariance(q: Any) -> bool:
    """Whether ``q`` has a covariance that was given as float32, whatever its type is now."""
    # The branch makes torch.compile settle a comparison that it might leave symbolic.
    if isinstance(q, FullGaussian) and q._rounding == _SINGLE_ROUNDING:  # noqa: SIM103
        return True
    return False


def read_inputs(q: Any, device_ok: bool = False) -> Rows:
    """The arrays of ``q``, which is ours or another library's."""
    if isinstance(q, Inputs):
        rows = q._rows()
        if not device_ok and devices_of(rows):
            raise TypeError("q is on a GPU, and is needed on the host here; copy its arrays there")
        return rows
    if (found := foreign.read("inputs", q)) is None:
        raise TypeError(
            f"q is of type {type_name(q)}; expected psistats.Gaussian, SpikeAndSlab, "
            "FullGaussian or Uniform, or GPy's NormalPosterior or SpikeAndSlabPosterior"
        )
    return found


def as_inputs(rows: Rows) -> Gaussian | SpikeAndSlab:
    """Wraps rows with independent dimensions in their public class, without copying them."""
    if rows.probability is None:
        return Gaussian(rows.mean, rows.variance)
    return SpikeAndSlab(rows.mean, rows.variance, rows.probability)


def names_of_inputs(q: Any) -> labels.Names:
    """The names of the columns of ``q``, if it is ours and was made from a frame."""
    return q._names if isinstance(q, Inputs) else None


def _names(mean: ArrayLike, title: str = "mean", /, **others: ArrayLike) -> labels.Names:
    """The mean's column names, if it is a frame. Other frames must have them in the same order."""
    names = None if type(mean) is np.ndarray else labels.names_of(mean)
    for name, value in others.items() if names else ():
        labels.require_columns_in_step(name, labels.names_of(value), title, names)
    return names


def _mean(value: ArrayLike) -> Array:
    mean = as_points("mean", value, "N", None, True)
    require("mean", mean, "finite")
    return mean


def _ends(low: ArrayLike, high: ArrayLike) -> tuple[Array, Array]:
    lows = as_array("low", low)
    if lows.ndim != 2 or lows.shape[1] == 0:
        raise ValueError(f"low has shape {lows.shape}; expected (N, Q), Q >= 1. One box is one row")
    highs = as_shaped("high", high, scalar=(), Q=lows.shape[1:], NQ=lows.shape)
    require("low", lows, "finite")
    require("high", highs, "finite")
    highs = highs if highs.ndim == 2 else _repeated(highs, lows.shape, lows)
    with np.errstate(over="ignore"):
        require_widths(highs - lows)
    return lows, highs


def require_widths(widths: Array) -> None:
    """Refuses boxes that are inside out, or so wide that their variance would overflow."""
    for n, q in np.argwhere(~((widths >= 0) & (widths <= _WIDEST)))[:1]:
        raise ValueError(
            f"high - low is {widths[n, q]:.3g} at [{n}, {q}]; it must be from 0 to {_WIDEST:g}"
        )


def _independent(mean: ArrayLike, variance: ArrayLike, *binary_prob: ArrayLike) -> Rows:
    means = _mean(mean)
    probability = _per_entry("binary_prob", binary_prob[0], means) if binary_prob else None
    return Rows(means, _per_entry("variance", variance, means), probability)


def _per_entry(name: str, value: ArrayLike, mean: Array) -> Any:
    array = as_array(name, value, True)
    if array.shape != mean.shape:
        as_shaped(name, array, True, scalar=(), Q=mean.shape[1:], NQ=mean.shape)
    require(name, array, CONDITIONS[name])
    return array if array.ndim == 2 else _repeated(array, mean.shape, mean)


def _repeated(array: Array, shape: tuple[int, ...], mean: Array) -> Any:
    if isinstance(array, DeviceArray):
        return array.broadcast_to(shape)
    if isinstance(mean, DeviceArray):
        return np.broadcast_to(array, shape)
    repeated = np.empty(shape)
    repeated[...] = array
    return repeated


def symmetric_where_close(covariance: Any, xp: Any = np) -> Any:
    """The symmetric part of an array of ``xp``. Entries that are far apart stay, to be refused."""
    mirrored = covariance.swapaxes(-1, -2)
    if (covariance == mirrored).all():
        return covariance
    with np.errstate(all="ignore"):
        deviations = abs(covariance.diagonal(0, -2, -1)) ** 0.5
        allowed = _ASYMMETRY * deviations[..., None] * deviations[..., None, :]
        middle = (covariance + mirrored) / 2
        # Single precision values stay so in a wider type, so that widening them changes nothing.
        is_single = (xp.asarray(covariance, dtype=xp.float32) == covariance).all((-2, -1))
        middle = xp.where(is_single[..., None, None], xp.asarray(middle, dtype=xp.float32), middle)
        return xp.where(abs(covariance - mirrored) <= allowed, middle, covariance)


def allowances(dtype: np.dtype[Any]) -> dict[str, float]:
    """The tolerances of `_first_fault` for covariances of that type, for a GPU to apply."""
    rounding = _SINGLE_ROUNDING if dtype == np.float32 else _ROUNDING
    return {
        "rounding": rounding,
        "single_rounding": _SINGLE_ROUNDING,
        "residue": _RESIDUE[rounding],
    }


def require_covariances(stack: Array, rounding: float, first_row: int | None) -> None:
    """Refuses a matrix that is no covariance. With no ``first_row``, one serves every row."""
    if fault := _first_fault(stack, rounding):
        index, reason = fault
        row = "every row" if first_row is None else f"row {first_row + index}"
        raise ValueError(f"the covariance of {row} is {reason}")


@functools.lru_cache(maxsize=4)
def _widening(columns: int, rounding: float) -> Array:
    return 1 + rounding * np.eye(columns)


def _first_fault(stack: Array, rounding: float) -> tuple[int, str] | None:
    """The first bad matrix and what is wrong. ``kernels/cuda/covariances.cu`` has the same rule."""
    try:  # the usual case needs only part of the rule
        mirrored = stack.swapaxes(1, 2)
        is_symmetric = stack.tobytes() == mirrored.tobytes()
        if not is_symmetric:
            deviations = np.sqrt(np.abs(stack.diagonal(0, 1, 2)))
            allowed = rounding * deviations[:, :, None] * deviations[:, None]
            is_symmetric = not np.count_nonzero(stack - mirrored > allowed)
        if is_symmetric:
            np.linalg.cholesky(stack * _widening(stack.shape[1], rounding))
            return None
    except np.linalg.LinAlgError:
        pass
    variances, largest = np.abs(stack.diagonal(0, 1, 2)), np.abs(stack).max(axis=(1, 2))[:, None]
    with np.errstate(over="ignore"):  # single precision shows in the values, even in a list
        single = (stack.astype(np.float32) == stack).all(axis=(1, 2))
    own = np.where(single, _SINGLE_ROUNDING, rounding)[:, None]
    slack = np.sqrt(own * variances + _RESIDUE[rounding] * largest + 5e-324)
    scaled = stack / slack[:, :, None] / slack[:, None]
    asymmetric = scaled - scaled.swapaxes(1, 2) > 1
    if asymmetric.any():
        row = int(asymmetric.any(axis=(1, 2)).argmax())
        asymmetry = (stack[row] - stack[row].T)[asymmetric[row]].max()
        return row, f"not symmetric: it is {asymmetry:.3g} off its transpose"
    try:
        np.linalg.cholesky(scaled + np.eye(stack.shape[1]))  # far cheaper than eigenvalues
    except np.linalg.LinAlgError:
        least, directions = np.linalg.eigh(scaled)
        row = int(np.argmax(least[:, 0] <= max(-1, least.min())))
        variance = least[row, 0] * np.hypot.reduce(directions[row, :, 0] / slack[row]) ** -2
        return row, f"not positive semi-definite: in one direction its variance is {variance:.3g}"
    return None
