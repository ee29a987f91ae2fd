"""Turns what users pass into clean float64 arrays, or says what is wrong with it.

The modules in this folder know the arrays and frames of other libraries.
"""

import contextlib
import decimal
import itertools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from psistats.arrays import tensors
from psistats.arrays.device import DeviceArray
from psistats.arrays.frames import data_columns
from psistats.arrays.tensors import MOST_AXES
from psistats.errors import type_name

Array = NDArray[np.float64]
Indices = NDArray[np.intp]

FLOAT64 = np.dtype(np.float64)
_KINDS = {"c": "complex numbers", "M": "dates", "m": "durations", **dict.fromkeys("UST", "text")}
_REAL = numbers.Real | np.bool_ | decimal.Decimal
_SCALARS = (numbers.Number, np.generic, str, bytes, type(None))
_FILL = "expected real numbers. Fill or drop the gaps"
# Advice for a refused object, keyed by an attribute that shows what kind of object it is.
_REMEDIES = {
    "obsm": ". Pass its .X, or one of its layers",
    "to_memory": ". It is still on disk: pass its .to_memory()",
    "toarray": ". Pass its .toarray()",
    "__next__": ". Pass a list of its items",
}


def as_array(name: str, value: Any, device_ok: bool = False) -> Array:
    """``value`` as a C-ordered float64 array, copied only if it is not one already.

    With ``device_ok`` an array on a GPU comes back as a `DeviceArray`, in whatever layout it has.
    """
    if type(value) is np.ndarray and value.dtype is FLOAT64 and value.flags.carray:
        return value
    if type(value) in (float, int):
        return np.array(value, dtype=np.float64)
    if isinstance(value, np.ndarray) and not _has_mask(value) and value.dtype is FLOAT64:
        array = np.asarray(value, order="C")  # GPy's parameters, say, which need no more checks
        return array if array.flags.aligned else array.copy()
    tensors.refuse_traced(name, value)
    if (view := DeviceArray.of(name, value)) is not None:
        if not device_ok:
            raise TypeError(f"{name} is on a GPU, and is needed on the host here; copy it there")
        return view  # type: ignore[return-value]
    value = data_columns(name, value)
    if any(map(_has_mask, _arrays_in(name, value))):
        raise TypeError(f"{name} is a masked array, or holds one; {_FILL}")
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged; expected a rectangular array ({error})") from None
    if _has_mask(array):  # a file's variable, say, that reads as a masked array
        raise TypeError(f"{name} is a masked array; {_FILL}")
    if array.dtype.kind == "O":
        for item in array.flat:
            if not isinstance(item, _REAL) or isinstance(item, np.timedelta64):
                came = "text" if isinstance(item, str | bytes) else type_name(item)
                raise TypeError(f"{name} holds {came} ({item!r}); expected real numbers")
    elif array.dtype.kind not in "biuf":
        came = _KINDS.get(array.dtype.kind, "other data")
        raise TypeError(f"{name} holds {came} (dtype {array.dtype}); expected real numbers")
    array = np.asarray(array, dtype=np.float64, order="C")
    return array if array.flags.aligned else array.copy()


def is_clean(value: Any) -> bool:
    """Whether `as_array` would return it as it is."""
    return type(value) is np.ndarray and value.dtype is FLOAT64 and value.flags.carray


def _arrays_in(name: str, value: Any) -> Iterator[Any]:
    """The arrays in ``value``, which is one or nests them in lists. Refuses other containers.

    NumPy would index those without end, as it does an AnnData, whose every row is an AnnData.
    """
    level = [value]
    for _ in range(MOST_AXES + 1):
        kinds = set(map(type, level))
        arrays = {kind for kind in kinds if _is_array(kind)}
        yield from (item for item in level if type(item) in arrays) if arrays else ()
        lists = {kind for kind in kinds - arrays if not issubclass(kind, _SCALARS)}
        level = [item for item in level if type(item) in lists] if lists else []
        for example in dict(zip(map(type, level), level, strict=True)).values():
            _require_numbers_inside(name, example)
        level = list(itertools.chain.from_iterable(level))


def _is_array(kind: type) -> bool:
    protocols = "__array__", "__array_interface__", "__array_struct__"
    is_array = issubclass(kind, memoryview) or any(hasattr(kind, each) for each in protocols)
    return is_array and not issubclass(kind, np.generic)


def _has_mask(array: Any) -> bool:
    return isinstance(array, np.ndarray) and hasattr(type(array), "mask")


def _require_numbers_inside(name: str, container: Any) -> None:
    item = container
    with contextlib.suppress(TypeError, LookupError):
        for _ in range(MOST_AXES + 1):
            if isinstance(item, Mapping) or any(hasattr(item, mark) for mark in _REMEDIES):
                break
            if isinstance(item, _SCALARS) or _is_array(type(item)) or len(item) == 0:
                return
            item = item[0]
    remedy = next((text for mark, text in _REMEDIES.items() if hasattr(item, mark)), "")
    if isinstance(item, list | tuple):
        raise ValueError(f"{name} is nested more than {MOST_AXES} deep; expected an array")
    verb = "is of type" if type(item) is type(container) else "holds"
    raise TypeError(f"{name} {verb} {type_name(item)}; expected an array of numbers{remedy}")


def as_shaped(
    name: str, value: Any, device_ok: bool = False, /, **shapes: tuple[int, ...]
) -> Array:
    """Like `as_array`, for one of the given shapes. Each keyword spells its axes: ``NQ=(5, 2)``."""
    array = as_array(name, value, device_ok)
    return array if array.shape in shapes.values() else require_shape(name, array, **shapes)


def require_shape(name: str, array: Any, /, **shapes: tuple[int, ...]) -> Any:
    """Returns an array of any library, if it has one of the ``shapes`` of `as_shaped`."""
    if not any(tuple(array.shape) == shape for shape in shapes.values()):
        expected = " or ".join(
            f"({', '.join(axes)}) = {shape}" if shape else "a scalar"
            for axes, shape in shapes.items()
        )
        raise ValueError(f"{name} has shape {tuple(array.shape)}; expected {expected}")
    return array


def as_points(
    name: str, value: Any, rows: str, columns: int | None = None, device_ok: bool = False
) -> Array:
    """Like `as_array`, for a matrix with one point a row."""
    return require_points(name, as_array(name, value, device_ok), rows, columns)


def require_points(name: str, array: Any, rows: str, columns: int | None = None) -> Any:
    """Returns an array of any library, if it is a matrix with one point a row."""
    if array.ndim != 2 or array.shape[1] == 0 or columns not in (None, array.shape[1]):
        wanted = "Q >= 1" if columns is None else f"Q = {columns}"
        hint = f". For one dimension pass {name}[:, None]" if array.ndim == 1 else ""
        shape = tuple(array.shape)
        raise ValueError(f"{name} has shape {shape}; expected ({rows}, Q), {wanted}{hint}")
    return array


def as_count(name: str, value: Any) -> int:
    """``value`` as a positive integer. A whole float, such as 1e9, is accepted."""
    whole = isinstance(value, numbers.Real) and float(value).is_integer()
    if not whole or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} is {value!r}; expected a positive integer")
    return min(int(value), 2**62)  # Native code can hold this, and no machine reaches it.


_LARGEST = float(np.finfo(np.float64).max)
RANGES = {
    "finite": (-_LARGEST, _LARGEST),
    "finite and non-negative": (0.0, _LARGEST),
    "finite and positive": (5e-324, _LARGEST),
    "between 0 and 1": (0.0, 1.0),
}


def all_meet(entries: list[float], condition: str) -> bool:
    """A quick test for a few numbers. It may also fail for huge ones that do meet the condition."""
    low, high = RANGES[condition]
    return not entries or (
        math.isfinite(sum(entries)) and low <= min(entries) and max(entries) <= high
    )


def require(name: str, array: Array, condition: str) -> None:
    """Raise a ValueError that names the first entry not meeting ``condition``.

    A device array passes for now: `psistats.program.device` checks it once a GPU has been chosen.
    """
    if isinstance(array, DeviceArray):
        return
    # A small array passes on the cheapest test that it can: reductions are several times slower.
    size = array.size
    if condition == "finite":
        if size <= 4096 and math.isfinite(
            sum(array.ravel().tolist()) if size <= 16 else np.vdot(array, array)
        ):
            return
    elif size <= 64 and all_meet(array.ravel().tolist(), condition):
        return
    low, high = RANGES[condition]
    if low <= array.min() and array.max() <= high:
        return
    index = np.unravel_index(np.argmin((array >= low) & (array <= high)), array.shape)
    refuse_entry(name, index, array[index], condition)


def refuse_entry(name: str, index: Sequence[Any], value: Any, condition: str) -> NoReturn:
    """Raise the ValueError for an entry that does not meet ``condition``."""
    where = f"[{', '.join(map(str, index))}]" if index else ""
    raise ValueError(f"{name}{where} is {value}; it must be {condition}")


def relative_error(value: Any, reference: Any) -> float:
    """The largest difference, as a fraction of the reference's largest entry. NaN stays NaN."""
    difference = np.max(np.abs(np.subtract(value, reference)), initial=0.0)
    return float(difference / (np.max(np.abs(reference), initial=0.0) or 1.0))
