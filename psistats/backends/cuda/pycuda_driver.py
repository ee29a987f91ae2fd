"""The adapter for PyCUDA, which compiles with nvcc."""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Iterator
from typing import Any

import pycuda
import pycuda.driver as cuda
from numpy.typing import NDArray
from pycuda.compiler import SourceModule

from psistats.backends.cuda.driver import COMPILER_OPTIONS, Driver


class _Lease:
    """Its end frees an allocation."""


def _immortal(handle: Any) -> Any:
    """PyCUDA's destructors detach even a context that others share, and need the right thread."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))
    return handle


class PycudaDriver(Driver):
    failures = (cuda.Error, OSError)  # the second is a missing nvcc
    out_of_memory = cuda.MemoryError

    def __init__(self, device: int) -> None:
        handle = cuda.Device(device)
        self._context, self._process = _immortal(handle.retain_primary_context()), os.getpid()
        self.description = f"{handle.name()}, PyCUDA {pycuda.VERSION_TEXT}"
        self.processors = handle.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)

    @staticmethod
    def count_devices() -> int:
        cuda.init()
        return cuda.Device.count()

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        self._context.push()
        try:
            yield
        finally:
            cuda.Context.pop()

    def compile(self, source: str, names: list[str]) -> list[Any]:
        module = _immortal(SourceModule(source, options=list(COMPILER_OPTIONS), no_extern_c=True))
        return [module.get_function(name) for name in names]

    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, job: NDArray[Any]) -> None:
        kernel(job[0], grid=grid, block=(threads, 1, 1))

    def allocate(self, size: int) -> tuple[int, Any]:
        allocation, lease = cuda.mem_alloc(size), _Lease()
        weakref.finalize(lease, self._free, allocation)
        return int(allocation), lease

    def _free(self, allocation: Any) -> None:
        # Left to itself PyCUDA leaks memory that another thread drops.
        if os.getpid() != self._process:
            _immortal(allocation)  # it is the parent's
            return
        with self.activate():
            self.synchronize()  # a queued kernel may still be using it
            allocation.free()

    def clear(self, pointer: int, size: int) -> None:
        cuda.memset_d8(pointer, 0, size)

    def upload(self, pointer: int, source: NDArray[Any]) -> None:
        cuda.memcpy_htod(pointer, source)

    def download(self, target: NDArray[Any], pointer: int) -> None:
        cuda.memcpy_dtoh(target, pointer)

    def synchronize(self) -> None:
        cuda.Context.synchronize()
