"""The adapter for CuPy, which compiles with NVRTC."""

import threading
from contextlib import AbstractContextManager
from typing import Any

import cupy
from cupy.cuda import runtime
from numpy.typing import NDArray

from psistats.backends.cuda import libcuda
from psistats.backends.cuda.driver import COMPILER_OPTIONS
from psistats.backends.cuda.nvidia import NvidiaDriver


class CupyDriver(NvidiaDriver):
    """This avoids CuPy's `Device` and `Stream`, which on exit do not restore the caller's."""

    # CUDA's own errors are RuntimeErrors here, and so is a missing NVRTC.
    failures = (RuntimeError, OSError, ImportError, cupy.cuda.compiler.CompileException)
    library = f"CuPy {cupy.__version__}"
    for_old_driver = 'uninstall CuPy and, in a clone of psistats, run: pip install ".[cupy-cuda12]"'

    @staticmethod
    def cuda_version() -> int:
        return runtime.runtimeGetVersion() // 1000

    def activate(self) -> AbstractContextManager[None]:
        # After one launch CuPy takes it that this thread's default GPU has its context bound.
        if self._device == 0 and not libcuda.current_context():
            libcuda.bind(self._context)
        return super().activate()

    def compile(self, source: str, names: list[str]) -> list[Any]:
        # CuPy selects the device as it compiles, which would outlast the call on this thread.
        # An executor would refuse the work once the main thread has ended, so this is a plain one.
        kernels = [cupy.RawKernel(source, name, options=COMPILER_OPTIONS) for name in names]
        errors: list[Exception] = []
        thread = threading.Thread(target=self._compile, args=(kernels, errors))
        thread.start()
        thread.join()
        if errors:
            raise errors[0]
        return kernels

    def _compile(self, kernels: list[Any], errors: list[Exception]) -> None:
        try:
            with self.activate():
                for kernel in kernels:
                    kernel.compile()  # or errors would wait for the first launch
        except Exception as error:  # The caller's thread raises it.
            errors.append(error)

    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, job: NDArray[Any]) -> None:
        kernel(grid, (threads,), (job,), stream=cupy.cuda.Stream.null)

    def clear(self, pointer: int, size: int) -> None:
        runtime.memset(pointer, 0, size)

    def upload(self, pointer: int, source: NDArray[Any]) -> None:
        runtime.memcpy(pointer, source.ctypes.data, source.nbytes, runtime.memcpyHostToDevice)

    def download(self, target: NDArray[Any], pointer: int) -> None:
        runtime.memcpy(target.ctypes.data, pointer, target.nbytes, runtime.memcpyDeviceToHost)
