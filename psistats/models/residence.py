"""Keeps a model's data on its GPU from one evaluation to the next."""

import weakref
from typing import Any

from psistats.backends.cuda.array_functions import DeviceFunctions
from psistats.backends.cuda.gpu import SUM_BYTES, Gpu
from psistats.backends.cuda.startup import StartsGpus
from psistats.device import DeviceArray
from psistats.errors import FallbackWarning, MemoryLimitError, warn
from psistats.expectations.graph import Memory
from psistats.models.observations import ByBlock, Observations
from psistats.models.outputs import row_blocks
from psistats.program.arguments import Arguments
from psistats.program.program import Program

# These are held beside the data, so that no copy or pickle of a model meets them.
_copies = weakref.WeakKeyDictionary[Observations, dict[Gpu, list[Any]]]()
_too_large = weakref.WeakSet[Observations]()


def move_in(
    program: Program, arguments: Arguments, data: Observations, memory: Memory
) -> tuple[Arguments, Memory] | None:
    """The arguments with their rows on the GPU, and ``memory`` with room for them.

    It is None if the rows are to stay on the host.
    """
    count = len(arguments.mean)
    (backend, settings, _), formulas = program._dispatch(count, ())
    if not (isinstance(backend, StartsGpus) and formulas.primitives and count):
        return None
    if formulas.forward(False).on_host_only or data in _too_large:
        return None
    by_row = [array for array in arguments[5:] if array is not None]
    held = Memory(count + sum(array.size for array in by_row))  # with the gradient for psi0
    if settings.memory_limit:
        try:  # as much again must be left over, or the blocks would be tiny
            program.plan(arguments, caller=memory.plus(Memory(2 * held.fixed + SUM_BYTES // 8)))
        except MemoryLimitError:
            return None

    gpu = backend.gpu(settings.device)

    def upload(*arrays: Any) -> list[Any]:
        return [None if array is None else _uploaded(array, gpu) for array in arrays]

    with gpu.session():
        if gpu not in _copies.get(data, ()):
            _copies[data] = {gpu: upload(data.values, data.weights)}
        moved = *arguments[:5], *upload(*arguments.rows), *_copies[data][gpu]
    return Arguments._make(moved), memory.plus(held)


def _uploaded(array: Any, gpu: Gpu) -> DeviceArray:
    if not isinstance(array, ByBlock):
        return gpu.packed(array)
    functions = DeviceFunctions(gpu)
    whole = functions.zeros(array.shape)
    for block in row_blocks(array):
        functions.add_to(whole[block], gpu.packed(array[block]))
    return whole


def move_out(data: Observations, error: MemoryError) -> None:
    """From now on these data pass through the GPU in blocks."""
    _copies.pop(data, None)
    _too_large.add(data)
    warn(
        f"Y does not fit on the GPU, so it is sent there in blocks at each evaluation: {error}",
        FallbackWarning,
    )
