"""The adapter for CuPy, which compiles with NVRTC."""

import contextlib
from collections.abc import Iterator
from typing import Any

import cupy
from cupy.cuda import runtime
from numpy.typing import NDArray

from psistats.backends.cuda.driver import COMPILER_OPTIONS, Driver


class CupyDriver(Driver):
    # CUDA's own errors are RuntimeErrors here, and so is a missing NVRTC.
    failures = (RuntimeError, OSError, ImportError, cupy.cuda.compiler.CompileException)
    out_of_memory = cupy.cuda.memory.OutOfMemoryError

    def __init__(self, device: int) -> None:
        self._device = device
        properties = runtime.getDeviceProperties(device)
        self.description = f"{properties['name'].decode()}, CuPy {cupy.__version__}"
        self.processors = properties["multiProcessorCount"]

    @staticmethod
    def count_devices() -> int:
        return runtime.getDeviceCount()

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        with cupy.cuda.Device(self._device), cupy.cuda.Stream.null:
            yield

    def compile(self, source: str, names: list[str]) -> list[Any]:
        kernels = [cupy.RawKernel(source, name, options=COMPILER_OPTIONS) for name in names]
        for kernel in kernels:
            kernel.compile()  # or errors would wait for the first launch
        return kernels

    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, job: NDArray[Any]) -> None:
        kernel(grid, (threads,), (job,))

    def allocate(self, size: int) -> tuple[int, Any]:
        memory = cupy.cuda.alloc(size)
        return memory.ptr, memory

    def clear(self, pointer: int, size: int) -> None:
        runtime.memset(pointer, 0, size)

    def upload(self, pointer: int, source: NDArray[Any]) -> None:
        runtime.memcpy(pointer, source.ctypes.data, source.nbytes, runtime.memcpyHostToDevice)

    def download(self, target: NDArray[Any], pointer: int) -> None:
        runtime.memcpy(target.ctypes.data, pointer, target.nbytes, runtime.memcpyDeviceToHost)

    def synchronize(self) -> None:
        runtime.deviceSynchronize()
