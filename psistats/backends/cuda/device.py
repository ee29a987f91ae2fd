"""A GPU as a program sees it: the `Device` interface, and all of `array_functions`."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.arrays.device import DeviceArray
from psistats.backends import array_functions as on_host
from psistats.backends.cuda import covariances
from psistats.backends.cuda.gpu import PRODUCT, QUOTIENT, WIDTH, Gpu
from psistats.backends.cuda.grids import RESIDENT_WARPS
from psistats.backends.cuda.programs import ARRAYS, LANES

_AXES = "abcd"
_NO_INDEX = np.iinfo(np.int64).max  # A search starts from this, and lowers it to each fault's.


def _on_device(method: Callable[..., Any]) -> Callable[..., Any]:
    """Runs the host's function of the same name if no argument is on the device, as for theta."""

    def dispatch(self: "CudaDevice", *arguments: Any) -> Any:
        if not any(isinstance(each, DeviceArray) for each in arguments):
            return getattr(on_host, method.__name__)(*arguments)
        return method(self, *arguments)

    return dispatch


@dataclass(frozen=True)
class CudaDevice:
    gpu: Gpu
    transpose = staticmethod(on_host.transpose)

    @property
    def float64_rate(self) -> float:
        return self.gpu.driver.float64_rate

    @property
    def filling_rows(self) -> int:
        return LANES * RESIDENT_WARPS * self.gpu.driver.processors

    def session(self, arrays: Iterable[Any] = ()) -> AbstractContextManager[None]:
        return self.gpu.session(arrays)

    def first_outside(self, ranges: Sequence[tuple[DeviceArray, float, float]]) -> list[int | None]:
        firsts = self._no_indices(len(ranges))
        for number, (array, low, high) in enumerate(ranges):
            fields = {"values": array, "low": low, "high": high, "first": firsts[number]}
            self.gpu.launch_over(slice(array.size), ARRAYS, "psi_check_range", **fields)
        return self._read_indices(firsts)

    def first_suspect(
        self, matrices: DeviceArray, allowances: dict[str, float], memory_limit: int | None
    ) -> int | None:
        first = self._no_indices(1)
        covariances.find_faulty(self.gpu, matrices, allowances, memory_limit, first)
        return self._read_indices(first)[0]

    def _no_indices(self, count: int) -> DeviceArray:
        return self.packed(np.full(count, _NO_INDEX).view(np.float64))

    def _read_indices(self, indices: DeviceArray) -> list[int | None]:
        found = self.gpu.download(indices).view(np.int64).tolist()
        return [None if index == _NO_INDEX else index for index in found]

    def packed(self, array: Any) -> DeviceArray:
        return self.gpu.packed(array)

    def zeros(self, shape: tuple[int, ...]) -> DeviceArray:
        return self.gpu.zeros(*shape)

    def to_host(self, array: Any) -> Any:
        return self.gpu.download(array) if isinstance(array, DeviceArray) else array

    @_on_device
    def add(self, left: Any, right: Any) -> DeviceArray:
        result = self.zeros(np.broadcast_shapes(left.shape, right.shape))
        self.add_to(result, left)
        self.add_to(result, right)
        return result

    @_on_device
    def multiply(self, left: Any, right: Any) -> DeviceArray:
        return self._entry_by_entry(PRODUCT, left, right)

    @_on_device
    def divide(self, left: Any, right: Any) -> DeviceArray:
        return self._entry_by_entry(QUOTIENT, left, right)

    @_on_device
    def width(self, variance: Any, length: Any) -> DeviceArray:
        return self._entry_by_entry(WIDTH, variance, length)

    @_on_device
    def whiten(self, covariance: DeviceArray, lengths: Array) -> list[DeviceArray]:
        return covariances.whiten(self.gpu, self.packed(covariance), self.packed(lengths))

    @_on_device
    def einsum(self, subscripts: str, left: Any, right: Any) -> DeviceArray:
        labels, kept = subscripts.replace(",", "").split("->")
        sizes = dict(zip(labels, left.shape + right.shape, strict=True))
        result = self.zeros(tuple(sizes[axis] for axis in kept))
        self.gpu.contract(subscripts, self._view(left), self._view(right), into=result)
        return result

    @_on_device
    def take(self, columns: Any, array: DeviceArray) -> DeviceArray:
        if isinstance(columns, slice):
            return array[..., columns]
        result = self.zeros((*array.shape[:-1], len(columns)))
        for place, column in enumerate(columns):
            self.add_to(result[..., place], array[..., column])
        return result

    @_on_device
    def scatter(self, columns: Any, size: int, array: DeviceArray) -> DeviceArray:
        result = self.zeros((*array.shape[:-1], size))
        is_slice = isinstance(columns, slice)
        for place, column in [(slice(None), columns)] if is_slice else enumerate(columns):
            self.add_to(result[..., column], array[..., place])
        return result

    @_on_device
    def reshape(self, shape: tuple[int, ...], array: DeviceArray) -> DeviceArray:
        return self.packed(array).reshape(*(len(array) if size < 0 else size for size in shape))

    @_on_device
    def broadcast(self, shape: tuple[int, ...], array: Any, rows: Any) -> DeviceArray:
        result = self.zeros(tuple(len(rows) if size < 0 else size for size in shape))
        self.add_to(result, array)
        return result

    @_on_device
    def sum_to(self, axes: tuple[int, ...], shape: tuple[int, ...], array: Any) -> DeviceArray:
        is_kept = [axis not in axes for axis in range(array.ndim)]
        result = self.zeros(tuple(itertools.compress(array.shape, is_kept)))
        kept = "".join(itertools.compress(_AXES, is_kept))
        self.gpu.contract(f"{_AXES[: array.ndim]}->{kept}", array, into=result)
        return self.reshape(shape, result)

    @_on_device
    def add_to(self, target: DeviceArray, array: Any) -> None:
        axes = _AXES[: target.ndim]
        self.gpu.contract(f"{axes}->{axes}", self._view(array, target.shape), into=target)

    def _entry_by_entry(self, operation: int, *operands: Any) -> DeviceArray:
        result = self.zeros(np.broadcast_shapes(*(each.shape for each in operands)))
        axes, views = _AXES[: result.ndim], (self._view(each, result.shape) for each in operands)
        self.gpu.contract(f"{axes},{axes}->{axes}", *views, into=result, operation=operation)
        return result

    def _view(self, array: Any, shape: tuple[int, ...] | None = None) -> DeviceArray:
        there = array if isinstance(array, DeviceArray) else self.packed(array)
        return there if shape is None else there.broadcast_to(shape)
