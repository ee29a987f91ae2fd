"""Keeps a caller's weights, such as a model's data, on its GPU from one run to the next."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from psistats.arrays.device import DeviceArray
from psistats.backends.device import Device
from psistats.errors import FallbackWarning, MemoryLimitError, warn
from psistats.program.arguments import Arguments
from psistats.program.program import Program
from psistats.rows import blocks
from psistats.system.memory import DEVICE_OVERHEAD, Budget, Memory, floats

_UPLOAD_BYTES = 2**21  # Weights that are made on demand are sent in blocks of this size.
_Result = TypeVar("_Result")

# These are held beside their owners, so that no copy or pickle of an owner meets them.
_copies = weakref.WeakKeyDictionary[Any, dict[Device, dict[str, Any]]]()
_too_large = weakref.WeakSet[Any]()


class Residence:
    """Places the rows of ``arguments`` on the GPU, if ``program`` uses one and it has room.

    The weights belong to ``owner``, and stay there for as long as that lives. With no
    owner nothing is placed.
    """

    def __init__(self, program: Program, arguments: Arguments, memory: Memory, owner: Any) -> None:
        self._program, self._arguments, self._memory = program, arguments, memory
        self._owner = owner
        self._on_gpu: tuple[Arguments, Memory] | None = None

    def run(self, work: Callable[[Arguments, Memory], _Result]) -> _Result:
        """Calls ``work`` with the arguments where they lie, and the memory that they take."""
        try:
            self._on_gpu = self._on_gpu or self._move_in()
            if self._on_gpu:
                return work(*self._on_gpu)
        except MemoryError as error:
            self._on_gpu = None
            _copies.pop(self._owner, None)
            _too_large.add(self._owner)
            message = "Y does not fit on the GPU, so it is sent there in blocks at each evaluation"
            warn(f"{message}: {error}", FallbackWarning)
        if self._program.options.direct:  # Such a program sends all rows to the device at once.
            return work(self._arguments.cut(slice(None)), self._memory)
        return work(self._arguments, self._memory)

    def _move_in(self) -> tuple[Arguments, Memory] | None:
        program, arguments, count = self._program, self._arguments, len(self._arguments.mean)
        if self._owner is None or self._owner in _too_large or not (gpu := program.gpu(count)):
            return None
        if program.formulas.forward(False).on_host_only:
            return None
        rows = arguments.rows.arrays()
        weights = {name: getattr(arguments, name) for name in ("psi1_weights", "psi2_weights")}
        weights = {name: array for name, array in weights.items() if array is not None}
        # The gradient for psi0 has one more number for each row.
        held = floats(count + sum(array.size for array in (rows | weights).values()))
        if program.options.settings.memory_limit:
            try:  # As much again must be left over, or the blocks would be tiny.
                needed = self._memory.plus(Memory(2 * held + DEVICE_OVERHEAD))
                program.plan(arguments, caller=needed)
            except MemoryLimitError:
                return None
        with gpu.session():
            if gpu not in _copies.get(self._owner, ()):
                _copies[self._owner] = {gpu: {k: _uploaded(v, gpu) for k, v in weights.items()}}
            moved: Any = {name: gpu.packed(array) for name, array in rows.items()}
        placed = arguments._replace(**moved, **_copies[self._owner][gpu])
        return placed, self._memory.plus(Memory(held))


def _uploaded(array: Any, gpu: Device) -> DeviceArray:
    if hasattr(array, "dtype"):  # It is a real array, and not one that makes rows on demand.
        return gpu.packed(array)
    whole = gpu.zeros(array.shape)
    for block in blocks(array.shape[0], Budget().rows(floats(array.shape[1]), _UPLOAD_BYTES)):
        gpu.add_to(whole[block], gpu.packed(array[block]))
    return whole
