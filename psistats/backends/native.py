"""Finds the native libraries and speaks their C interface, ``kernels/cpu/api.h``."""

import ctypes
import functools
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from psistats.errors import BackendError
from psistats.system.memory import FLOAT_BYTES

OK, OVER_LIMIT, NO_MEMORY = range(3)
METHODS = {"pair loop": 1, "matrix products": 2, "grid": 4}  # that a caller may ask for
PLANNED_METHODS = {**METHODS, "masked pair loop": 8}
WINDOWS = 16  # A plan adds this to the grid if pairs read only windows of it.

# Fewer multiply-adds than this end before anyone could press Ctrl-C. They stay on the caller's
# thread, since the threads of a call that another one starts share a core for some milliseconds.
_LONG_WORK = 2e8
_FEATURE_BITS = {"baseline": 0, "avx2": 1, "avx512": 2}  # slowest first
_FOLDER = Path(__file__).parent
_TO_BUILD = {
    "win32": "Use a 64-bit Python, let pip isolate the build so that it fetches ziglang",
    "darwin": "Install a C++17 compiler with `xcode-select --install`",
}.get(sys.platform, "Install a C++17 compiler (g++ or clang++)")
_view_bytes: Any = ctypes.c_char.from_buffer
_bytes_of = operator.attrgetter("nbytes")


class Plan(ctypes.Structure):
    """``PsiPlan``: how a call would run."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("block_rows", "threads", "slots", "bytes", "least_bytes", "methods")
    )


def _path(variant: str) -> Path:
    return _FOLDER / f"libpsi_{variant}.{'dll' if sys.platform == 'win32' else 'so'}"


@functools.cache
def load(variant: str) -> ctypes.CDLL:
    """The library for one instruction set."""
    pointer, integer = ctypes.c_char_p, ctypes.c_int64
    signatures: dict[str, list[Any]] = {
        "psi_cpu_features": [],
        "psi_plan": [pointer, pointer, integer, ctypes.POINTER(Plan)],
        "psi_forward": [pointer, pointer],
        "psi_backward": [pointer, pointer],
        "psi_moments": [pointer, pointer],
        "psi_moments_vjp": [pointer, pointer],
        "psi_smooth": [pointer],
        "psi_step": [pointer, pointer],
        "psi_step_vjp": [pointer, pointer],
    }
    try:
        library = ctypes.CDLL(str(_path(variant)))
        for name, arguments in signatures.items():
            function = getattr(library, name)  # A library from an older build may lack it.
            function.argtypes, function.restype = arguments, integer
    except (OSError, AttributeError) as error:
        raise BackendError(
            f"backend 'cpu' is not available: its library did not load ({error}). {_TO_BUILD}, "
            "then reinstall psistats with pip's --force-reinstall --no-cache-dir. With --verbose, "
            "pip shows why a build fails"
        ) from None
    return library


def supported_variants() -> list[str]:
    """The instruction sets that were built and that this processor runs, slowest first."""
    features = load("baseline").psi_cpu_features()
    return [
        variant
        for variant, bit in _FEATURE_BITS.items()
        if features & bit == bit and _path(variant).exists()
    ]


def addresses(arrays: Sequence[Any], sizes: list[int]) -> list[int]:
    """Where each array lies, or 0 for None. Every pointer given to native code passes here.

    Each must be C-ordered, and have as many bytes as its entry in ``sizes``.
    """
    try:  # several times faster, but only for arrays that are writable and not empty
        if all(sizes) and list(map(_bytes_of, arrays)) == sizes:
            return list(map(ctypes.addressof, map(_view_bytes, arrays)))
    except (AttributeError, TypeError):
        pass
    found = []
    for array, size in zip(arrays, sizes, strict=True):
        if array is not None and not (array.nbytes == size and array.flags.c_contiguous):
            raise ValueError(
                f"the native code needs a C-ordered float64 array of {size // FLOAT_BYTES} "
                f"entries, not {array.dtype} of shape {array.shape} and strides {array.strides}"
            )
        is_viewable = array is not None and size and array.flags.writeable
        found.append(
            ctypes.addressof(_view_bytes(array))
            if is_viewable
            else 0
            if array is None
            else array.ctypes.data
        )
    return found


def run(call: Callable[[int], int], work: float) -> int:
    """The status of ``call``, which is given the address of a flag that Ctrl-C sets, or 0."""
    if work > _LONG_WORK and threading.current_thread() is threading.main_thread():
        return _interruptibly(call)
    return call(0)


def _interruptibly(call: Callable[[int], int]) -> int:
    """Run on another thread, since Python handles signals only while its main thread is free."""
    cancelled, finished = ctypes.c_int64(0), threading.Event()
    outcome: list[int | Exception] = []

    def work() -> None:
        try:
            outcome.append(call(ctypes.addressof(cancelled)))
        except Exception as error:
            outcome.append(error)
        finished.set()

    worker = threading.Thread(target=work, name="psistats")
    try:
        worker.start()
        while not finished.wait(0.1):  # wakes even if the signal went to a native thread
            pass
    finally:
        cancelled.value = 1
        if worker.is_alive():
            worker.join()
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
