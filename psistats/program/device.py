"""Moves a run's arrays to the GPU, and checks those that were there already."""

import functools
from typing import Any

import numpy as np

from psistats.arrays import RANGES, refuse_entry
from psistats.arrays.device import DeviceArray
from psistats.backends.cuda import covariances
from psistats.backends.cuda.array_functions import DeviceFunctions
from psistats.backends.cuda.gpu import Gpu
from psistats.inputs import CONDITIONS, allowances, require_covariances
from psistats.program.arguments import Arguments, Gradients
from psistats.program.loop import Consumer


def place(arguments: Arguments, gpu: Gpu, memory_limit: int | None) -> Arguments:
    """All but the kernel's parameters goes to the device.

    Values on the device are checked here, as no GPU had been chosen before.
    """
    conditions = [*[("Z", "finite")] * 2, *CONDITIONS.items(), *[("weights", "finite")] * 2]
    is_full = arguments.variance.ndim == 3
    if is_full:
        conditions[3] = "covariance", "finite"
    given = arguments[3:]
    moved: list[Any] = [_packed(array, gpu) for array in given]
    placed = Arguments._make([*arguments[:3], *moved])
    unchecked = [
        (*condition, there[0] if _is_repeated(array) else there)
        for condition, array, there in zip(conditions, given, moved, strict=True)
        if isinstance(array, DeviceArray)
    ]
    if unchecked:
        _require_ranges(unchecked, gpu)
    if is_full and isinstance(arguments.variance, DeviceArray):
        _require_covariances(arguments.variance, placed.variance, gpu, memory_limit)
    return placed


def with_one_dZ(consumer: Consumer, count: int, functions: DeviceFunctions) -> Consumer:
    """The points' gradients are summed on the device, and all come with the last block of rows."""
    totals: dict[int, DeviceArray] = {}

    def take(block: slice, results: list[Any]) -> None:
        for at in map(Gradients._fields.index, ("Z", "other_Z")):
            if (dZ := results[at]) is not None:
                totals[at] = functions.add(totals[at], dZ) if at in totals else dZ
                results[at] = totals[at] if block.stop == count else np.zeros(dZ.shape)
        consumer.take(block, results)

    return consumer._replace(take=take)


def _packed(array: Any, gpu: Gpu) -> DeviceArray | None:
    if array is None:
        return None
    if _is_repeated(array):  # then only one row travels
        array = gpu.packed(array[0]).broadcast_to(array.shape)
    return gpu.packed(array)


def _is_repeated(array: Any) -> bool:
    return array.size > 0 and array.strides[0] == 0


def _require_ranges(arrays: list[tuple[str, str, Any]], gpu: Gpu) -> None:
    searches = [
        functools.partial(gpu.find_outside, array, *RANGES[condition])
        for _, condition, array in arrays
    ]
    for (name, condition, array), index in zip(arrays, gpu.first_faults(searches), strict=True):
        if index is not None:
            shape = (
                array.shape[:1] if name == "weights" and array.shape[1:] == (1,) else array.shape
            )
            value = gpu.download(array.reshape(array.size)[index])
            refuse_entry(name, np.unravel_index(index, shape), value, condition)


def _require_covariances(
    given: DeviceArray, packed: Any, gpu: Gpu, memory_limit: int | None
) -> None:
    """The device finds a suspect row, and the host has the last word on it."""
    allowed, is_repeated, start = allowances(given.dtype), _is_repeated(given), 0
    while len(rest := packed[start : 1 if is_repeated else None]):
        search = functools.partial(covariances.find_faulty, gpu, rest, allowed, memory_limit)
        (row,) = gpu.first_faults([search])
        if row is None:
            return
        suspect = gpu.download(rest[row : row + 1])
        require_covariances(suspect, allowed[0], None if is_repeated else start + row)
        start += row + 1
