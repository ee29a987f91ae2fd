"""Runs a loop on a GPU: moves the arrays there, checks those that were there, and moves back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from psistats.arrays import RANGES, refuse_entry
from psistats.arrays.device import DeviceArray
from psistats.backends.device import Device
from psistats.errors import FallbackWarning, warn
from psistats.inputs import CONDITIONS, allowances, require_covariances
from psistats.program.arguments import Arguments, Results
from psistats.program.loop import Consumer, Loop

# The fields of `Arguments` that go to the device, and the names that the user knows them by.
_USER_NAMES = {
    "Z": "Z",
    "other_Z": "Z",
    "mean": "mean",
    "variance": "variance",
    "probability": "binary_prob",
    "psi1_weights": "weights",
    "psi2_weights": "weights",
}


def run_on_device(
    loop: Loop, arguments: Arguments, upstream: Sequence[Any], results_stay: bool
) -> Results:
    device = loop.dispatch.device()
    if loop.tape.on_host_only:
        warn(
            f"arrays for {arguments.spec.label} are copied between the GPU and the host: "
            "quadrature and periodic kernels are computed there",
            FallbackWarning,
        )
    if loop.consumer:
        loop = loop._replace(consumer=_fetching(loop.consumer, len(arguments.mean), device))

    def deliver(name: str, array: Any) -> Any:
        # The kernel's parameters, and so their gradient, are always on the host.
        return device.packed(array) if results_stay and name != "theta" else device.to_host(array)

    with device.session((*arguments, *upstream)):
        given = [None if each is None else device.packed(each) for each in upstream]
        placed = _place(arguments, device, loop.dispatch.settings.memory_limit)
        return loop.run(placed, given, device).map(deliver)


def _fetching(consumer: Consumer, count: int, device: Device) -> Consumer:
    """Gives the consumer host arrays. To save transfers, all of dZ comes with the last block."""
    dZ: dict[str, DeviceArray] = {}

    def take(block: slice, results: Results) -> None:
        def fetch(name: str, array: Any) -> Any:
            if name not in ("Z", "other_Z"):
                return device.to_host(array)
            dZ[name] = device.add(dZ[name], array) if name in dZ else array
            return device.to_host(dZ[name]) if block.stop == count else np.zeros(array.shape)

        consumer.take(block, results.map(fetch))

    return consumer._replace(take=take)


def _place(arguments: Arguments, device: Device, memory_limit: int | None) -> Arguments:
    """Arrays that came on the device are checked only now, as no GPU had been chosen before."""
    is_full = arguments.variance.ndim == 3
    moved: dict[str, Any] = {}
    unchecked = []
    for field, name in (_USER_NAMES | ({"variance": "covariance"} if is_full else {})).items():
        if (array := getattr(arguments, field)) is None:
            continue
        if _is_repeated(array):  # Only one row has to be sent and checked.
            moved[field] = device.packed(device.packed(array[0]).broadcast_to(array.shape))
        else:
            moved[field] = device.packed(array)
        if isinstance(array, DeviceArray):
            distinct = moved[field][0] if _is_repeated(array) else moved[field]
            unchecked.append((name, CONDITIONS.get(name, "finite"), distinct))
    if unchecked:
        _require_ranges(unchecked, device)
    if is_full and isinstance(arguments.variance, DeviceArray):
        _require_covariances(arguments.variance, moved["variance"], device, memory_limit)
    return arguments._replace(**moved)


def _is_repeated(array: Any) -> bool:
    return array.size > 0 and array.strides[0] == 0


def _require_ranges(arrays: list[tuple[str, str, DeviceArray]], device: Device) -> None:
    faults = device.first_outside([(array, *RANGES[condition]) for _, condition, array in arrays])
    for (name, condition, array), index in zip(arrays, faults, strict=True):
        if index is not None:
            was_vector = name == "weights" and array.shape[1:] == (1,)
            where = (index,) if was_vector else np.unravel_index(index, array.shape)
            refuse_entry(name, where, device.to_host(array.reshape(array.size)[index]), condition)


def _require_covariances(
    given: DeviceArray, packed: DeviceArray, device: Device, memory_limit: int | None
) -> None:
    """The device finds each suspect row, and the host decides whether to refuse it."""
    allowed, is_repeated, start = allowances(given.dtype), _is_repeated(given), 0
    while len(rest := packed[start : 1 if is_repeated else None]):
        if (row := device.first_suspect(rest, allowed, memory_limit)) is None:
            return
        suspect = device.to_host(rest[row : row + 1])
        require_covariances(suspect, allowed["rounding"], None if is_repeated else start + row)
        start += row + 1
