"""What the two adapters share: a device's primary context, its attributes and its memory."""

import abc
import contextlib
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from psistats.backends.cuda import libcuda
from psistats.backends.cuda.driver import Driver
from psistats.backends.cuda.pool import Pool
from psistats.errors import BackendError


class NvidiaDriver(Driver):
    """A subclass compiles, copies and launches through its library."""

    library: str  # its name and version
    for_old_driver: str  # how to get the library for an older CUDA

    def __init__(self, device: int) -> None:
        self._device, self._context = device, libcuda.primary_context(device)
        self._pool = Pool(libcuda.allocate, self._free)
        self.description = f"{libcuda.name(device)}, {self.library}"
        self.processors = libcuda.attribute(device, libcuda.PROCESSORS)
        self.float64_rate = self.processors * _processor_rate(device)

    @staticmethod
    @abc.abstractmethod
    def cuda_version() -> int:
        """The major version that the library was built for."""

    @classmethod
    def count_devices(cls) -> int:
        count = libcuda.count_devices()
        if count and (newest := libcuda.newest_cuda()) < cls.cuda_version():
            raise BackendError(
                f"{cls.library} is built for CUDA {cls.cuda_version()}, and the NVIDIA driver "
                f"supports only CUDA {newest}. Update the driver, or {cls.for_old_driver}"
            )
        return count

    @staticmethod
    def is_busy(error: BaseException) -> bool:
        # CuPy's errors carry the same numbers.
        return getattr(error, "status", 0) in (libcuda.OUT_OF_MEMORY, libcuda.DEVICE_UNAVAILABLE)

    def activate(self) -> AbstractContextManager[None]:
        return libcuda.inside(self._context)

    def allocate(self, size: int) -> tuple[int, Any]:
        try:
            return self._pool.take(size)
        except MemoryError:
            _empty_other_pools()
            return self._pool.take(size)

    def _free(self, pointer: int) -> None:
        # A context that has failed refuses this too, and the next call on it says why.
        with contextlib.suppress(libcuda.CudaError), libcuda.inside(self._context):
            self.synchronize()  # a queued kernel may still be using it
            libcuda.free(pointer)

    def synchronize(self) -> None:
        with self._pool.waiting():
            libcuda.synchronize()

    def wait_for(self, pointers: Iterable[int]) -> None:
        for context, pointer in {libcuda.context_of(each): each for each in pointers}.items():
            if context in (0, self._context):
                continue
            if not libcuda.is_reachable(pointer):
                raise BackendError(
                    f"an array is in a CUDA context that GPU {self._device} cannot read from. "
                    "Pass the number of its GPU as `device`, and import pycuda.autoprimaryctx "
                    "in place of pycuda.autoinit"
                )
            with libcuda.inside(context):
                libcuda.synchronize()


def _empty_other_pools() -> None:
    """Those pools may hold another context's memory, so they are only asked to make room."""
    if cupy := sys.modules.get("cupy"):
        # A CuPy that cannot start on this driver holds no memory.
        with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):
            cupy.get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()  # This does nothing unless PyTorch has started CUDA.


def _processor_rate(device: int) -> float:
    """One processor's float64 multiply-adds a second. No attribute gives its float32 units."""
    capability = tuple(libcuda.attribute(device, each) for each in (libcuda.MAJOR, libcuda.MINOR))
    float32_units = 64 if capability == (6, 0) or (7, 0) <= capability <= (8, 0) else 128
    units = float32_units / libcuda.attribute(device, libcuda.FLOAT32_TO_FLOAT64)
    return units * 1000 * libcuda.attribute(device, libcuda.KILOHERTZ)
