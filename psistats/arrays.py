"""Turns what users pass into clean float64 arrays, or says what is wrong with it."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from psistats.device import DeviceArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]

FLOAT64 = np.dtype(np.float64)
_KINDS = {"c": "complex numbers", "U": "text", "S": "text", "T": "text", "M": "dates"}


def as_array(name: str, value: Any, device_ok: bool = False) -> Array:
    """``value`` as a C-ordered float64 array, copied only if it is not one already.

    With ``device_ok`` an array on a GPU comes back as a `DeviceArray`, in whatever layout it has.
    """
    if type(value) is np.ndarray and value.dtype is FLOAT64 and value.flags.carray:
        return value
    if (view := DeviceArray.of(name, value)) is not None:
        if not device_ok:
            raise TypeError(f"{name} is on a GPU, and is needed on the host here; copy it there")
        return view  # type: ignore[return-value]
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; expected real numbers. Fill or drop the gaps")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged; expected a rectangular array ({error})") from None
    if array.dtype.kind == "O":
        for item in array.flat:
            if not isinstance(item, numbers.Real):
                came = "text" if isinstance(item, str | bytes) else type(item).__name__
                raise TypeError(f"{name} holds {came} ({item!r}); expected real numbers")
    elif array.dtype.kind not in "biuf":
        came = _KINDS.get(array.dtype.kind, "other data")
        raise TypeError(f"{name} holds {came} (dtype {array.dtype}); expected real numbers")
    array = np.asarray(array, dtype=np.float64, order="C")
    return array if array.flags.aligned else array.copy()


def as_shaped(
    name: str, value: Any, device_ok: bool = False, /, **shapes: tuple[int, ...]
) -> Array:
    """Like `as_array`, for one of the given shapes. Each keyword spells its axes: ``NQ=(5, 2)``."""
    array = as_array(name, value, device_ok)
    if array.shape not in shapes.values():
        expected = " or ".join(
            f"({', '.join(axes)}) = {shape}" if shape else "a scalar"
            for axes, shape in shapes.items()
        )
        raise ValueError(f"{name} has shape {array.shape}; expected {expected}")
    return array


def as_points(
    name: str, value: Any, rows: str, columns: int | None = None, device_ok: bool = False
) -> Array:
    """Like `as_array`, for a matrix with one point a row."""
    array = as_array(name, value, device_ok)
    if array.ndim != 2 or array.shape[1] == 0 or columns not in (None, array.shape[1]):
        wanted = "Q >= 1" if columns is None else f"Q = {columns}"
        hint = f". For one dimension pass {name}[:, None]" if array.ndim == 1 else ""
        raise ValueError(f"{name} has shape {array.shape}; expected ({rows}, Q), {wanted}{hint}")
    return array


def as_count(name: str, value: Any) -> int:
    """``value`` as a positive integer. A whole float, such as 1e9, is accepted."""
    whole = isinstance(value, numbers.Real) and float(value).is_integer()
    if not whole or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} is {value!r}; expected a positive integer")
    return min(int(value), 2**62)  # which native code can hold, and no machine can reach


_LARGEST = float(np.finfo(np.float64).max)
RANGES = {
    "finite": (-_LARGEST, _LARGEST),
    "finite and non-negative": (0.0, _LARGEST),
    "finite and positive": (5e-324, _LARGEST),
    "between 0 and 1": (0.0, 1.0),
}


def require(name: str, array: Array, condition: str) -> None:
    """Raise a ValueError that names the first entry not meeting ``condition``.

    A device array passes for now: `psistats.resident` checks it once a GPU has been chosen.
    """
    if isinstance(array, DeviceArray):
        return
    low, high = RANGES[condition]
    if array.size <= 64:  # here plain Python is several times faster than two reductions
        items = array.ravel().tolist()
        if math.isfinite(sum(items)) and (
            condition == "finite" or not items or low <= min(items) <= max(items) <= high
        ):
            return
    if low <= array.min() and array.max() <= high:
        return
    index = np.unravel_index(np.argmin((array >= low) & (array <= high)), array.shape)
    refuse_entry(name, index, array[index], condition)


def refuse_entry(name: str, index: Sequence[Any], value: Any, condition: str) -> NoReturn:
    """Raise the ValueError for an entry that does not meet ``condition``."""
    where = f"[{', '.join(map(str, index))}]" if index else ""
    raise ValueError(f"{name}{where} is {value}; it must be {condition}")
