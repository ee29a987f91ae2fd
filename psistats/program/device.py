"""Moves a run's arrays to the GPU, and its results to where the caller wants them."""

from typing import Any

import numpy as np

from psistats.arrays import RANGES, refuse_entry, require
from psistats.backends.cuda.array_functions import DeviceFunctions
from psistats.device import DeviceArray
from psistats.inputs import CONDITIONS
from psistats.program.arguments import Arguments


def place(arguments: Arguments, functions: DeviceFunctions) -> Arguments:
    """All that has rows goes to the device, and Z to the host.

    Values on the device are checked here, as no GPU had been chosen before.
    """
    points = [functions.to_host(Z) for Z in arguments[3:5]]
    for Z, given in zip(points, arguments[3:5], strict=True):
        if Z is not given:
            require("Z", Z, "finite")
    conditions = [*CONDITIONS.items(), *[("weights", "finite")] * 2]
    by_row = [
        None if array is None else _checked(array, *condition, functions)
        for array, condition in zip(arguments[5:], conditions, strict=True)
    ]
    return Arguments._make([*arguments[:3], *points, *by_row])


def _checked(array: Any, name: str, condition: str, functions: DeviceFunctions) -> DeviceArray:
    gpu = functions.gpu
    if not isinstance(array, DeviceArray):
        is_repeated = array.size and array.strides[0] == 0  # then only one row travels
        return gpu.packed(gpu.packed(array[0]).broadcast_to(array.shape) if is_repeated else array)
    array = gpu.packed(array)
    index = gpu.first_outside(array, *RANGES[condition])
    if index is not None:
        shape = array.shape[:1] if name == "weights" and array.shape[1] == 1 else array.shape
        value = gpu.download(array.reshape(array.size)[index])
        refuse_entry(name, np.unravel_index(index, shape), value, condition)
    return array
