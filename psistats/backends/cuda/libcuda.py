"""NVIDIA's driver, for what CuPy and PyCUDA leave out or do in ways that disturb their callers."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

# The numbers are those of cuda.h.
_INVALID_VALUE, OUT_OF_MEMORY, _STUB_LIBRARY, DEVICE_UNAVAILABLE, _NO_DEVICE = 1, 2, 34, 46, 100
KILOHERTZ, PROCESSORS, MAJOR, MINOR, FLOAT32_TO_FLOAT64 = 13, 16, 75, 76, 87
_POINTER_CONTEXT, _DEVICE_POINTER = 1, 3


class CudaError(RuntimeError):
    def __init__(self, function: str, status: int) -> None:
        super().__init__(function, status)
        self.function, self.status = function, status

    def __str__(self) -> str:
        text = c_char_p()
        _library().cuGetErrorString(self.status, byref(text))
        return f"{self.function} failed with error {self.status}, {(text.value or b'').decode()}"


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def is_installed() -> bool:
    try:
        _library()
    except OSError:
        return False
    return True


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise CudaError(function, status)


def _ask(function: str, kind: Any, *arguments: Any) -> int:
    """The value that a function writes to its first argument."""
    answer = kind()
    _call(function, byref(answer), *arguments)
    return answer.value or 0


def count_devices() -> int:
    """Returns 0 if there is no driver, but raises if there is one that fails."""
    if not is_installed():
        return 0
    status = _library().cuInit(0)
    if status in (_NO_DEVICE, _STUB_LIBRARY):
        return 0
    if status:
        raise CudaError("cuInit", status)
    return _ask("cuDeviceGetCount", c_int)


def newest_cuda() -> int:
    """The latest major version of CUDA that the driver supports."""
    return _ask("cuDriverGetVersion", c_int) // 1000


def name(device: int) -> str:
    text = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", text, len(text), _handle(device))
    return text.value.decode()


def attribute(device: int, which: int) -> int:
    return _ask("cuDeviceGetAttribute", c_int, which, _handle(device))


def primary_context(device: int) -> int:
    """The context that CUDA's runtime, CuPy and PyTorch share. It is kept from now on."""
    return _ask("cuDevicePrimaryCtxRetain", c_void_p, _handle(device))


def _handle(device: int) -> int:
    return _ask("cuDeviceGet", c_int, device)


def current_context() -> int:
    """The context that is current on this thread, or 0."""
    return _ask("cuCtxGetCurrent", c_void_p)


def bind(context: int) -> None:
    _call("cuCtxSetCurrent", c_void_p(context))


@contextlib.contextmanager
def inside(context: int) -> Iterator[None]:
    """Make a context current on this thread, and afterwards restore what was."""
    _call("cuCtxPushCurrent_v2", c_void_p(context))
    try:
        yield
    finally:
        _ask("cuCtxPopCurrent_v2", c_void_p)


def synchronize() -> None:
    """Wait for every stream of the current context, and for no other context."""
    _call("cuCtxSynchronize")


def context_of(pointer: int) -> int:
    """The context in which memory was allocated, or 0 if it belongs to none."""
    context = c_void_p()
    attributes, answers = (c_int * 1)(_POINTER_CONTEXT), (c_void_p * 1)(ctypes.addressof(context))
    _call("cuPointerGetAttributes", 1, attributes, answers, c_uint64(pointer))
    return context.value or 0


def is_reachable(pointer: int) -> bool:
    """Whether kernels of the current context can read there."""
    try:
        there = _ask("cuPointerGetAttribute", c_uint64, _DEVICE_POINTER, c_uint64(pointer))
        return there == pointer
    except CudaError as error:
        if error.status == _INVALID_VALUE:
            return False
        raise


def allocate(size: int) -> int:
    try:
        return _ask("cuMemAlloc_v2", c_uint64, c_size_t(size))
    except CudaError as error:
        if error.status == OUT_OF_MEMORY:
            raise MemoryError(str(error)) from None
        raise


def free(pointer: int) -> None:
    _call("cuMemFree_v2", c_uint64(pointer))
