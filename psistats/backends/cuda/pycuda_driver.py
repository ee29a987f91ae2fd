"""The adapter for PyCUDA, which compiles with nvcc."""

import ctypes
from typing import Any

import pycuda
import pycuda.driver as cuda
from numpy.typing import NDArray
from pycuda.compiler import SourceModule

from psistats.backends.cuda import libcuda
from psistats.backends.cuda.driver import COMPILER_OPTIONS
from psistats.backends.cuda.nvidia import NvidiaDriver


def _immortal(handle: Any) -> Any:
    """PyCUDA's destructors detach even a context that others share, and need the right thread."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))
    return handle


class PycudaDriver(NvidiaDriver):
    failures = (cuda.Error, libcuda.CudaError, OSError)  # the last is a missing nvcc
    library = f"PyCUDA {pycuda.VERSION_TEXT}"
    for_old_driver = "build PyCUDA again with a toolkit that is no newer than the driver"

    @staticmethod
    def cuda_version() -> int:
        return cuda.get_version()[0]

    @staticmethod
    def is_busy(error: BaseException) -> bool:
        return isinstance(error, cuda.MemoryError) or NvidiaDriver.is_busy(error)

    def compile(self, source: str, names: list[str]) -> list[Any]:
        # Only a module needs the context on PyCUDA's own stack, which it takes for the driver's.
        _immortal(cuda.Device(self._device).retain_primary_context()).push()
        try:
            module = SourceModule(source, options=list(COMPILER_OPTIONS), no_extern_c=True)
            return [_immortal(module).get_function(name) for name in names]
        finally:
            cuda.Context.pop()
            libcuda.bind(self._context)

    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, job: NDArray[Any]) -> None:
        kernel(job[0], grid=grid, block=(threads, 1, 1))

    def clear(self, pointer: int, size: int) -> None:
        cuda.memset_d8(pointer, 0, size)

    def upload(self, pointer: int, source: NDArray[Any]) -> None:
        cuda.memcpy_htod(pointer, source)

    def download(self, target: NDArray[Any], pointer: int) -> None:
        cuda.memcpy_dtoh(target, pointer)
