"""Finds the native libraries and speaks their C interface, ``kernels/cpu/api.h``."""

import ctypes
import functools
import struct
from pathlib import Path
from typing import Any

from psistats.arrays import FLOAT64, Array
from psistats.errors import BackendError

PROBLEM = struct.Struct("5q7Pd3qP")
GRADIENTS = struct.Struct("6P")
PLAN = ctypes.c_int64 * 5
OK, OVER_LIMIT, NO_MEMORY = range(3)

_FEATURE_BITS = {"baseline": 0, "avx2": 1, "avx512": 2}  # slowest first
_FOLDER = Path(__file__).parent
_view_bytes: Any = ctypes.c_char.from_buffer


@functools.cache
def load(variant: str) -> ctypes.CDLL:
    """The library for one instruction set."""
    try:
        library = ctypes.CDLL(str(_FOLDER / f"libpsi_{variant}.so"))
    except OSError as error:
        raise BackendError(
            f"backend 'cpu' is not available: its library did not load ({error}). Install a C++17 "
            "compiler (g++ or clang++), then reinstall psistats with pip's --force-reinstall "
            "--no-cache-dir"
        ) from None
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    signatures: dict[str, list[Any]] = {
        "psi_cpu_features": [],
        "psi_plan": [pointer, integer, pointer],
        "psi_forward": [pointer, pointer],
        "psi_backward": [pointer, pointer, pointer],
    }
    for name, arguments in signatures.items():
        function = getattr(library, name)
        function.argtypes, function.restype = arguments, integer
    return library


def supported_variants() -> list[str]:
    """The instruction sets that were built and that this processor runs, slowest first."""
    features = load("baseline").psi_cpu_features()
    return [
        variant
        for variant, bit in _FEATURE_BITS.items()
        if features & bit == bit and (_FOLDER / f"libpsi_{variant}.so").exists()
    ]


def address(array: Array | None, shape: tuple[int, ...]) -> int:
    """Where the array lies, or 0 for None. Every pointer given to native code passes here."""
    if array is None:
        return 0
    if array.shape == shape and array.dtype is FLOAT64 and array.flags.carray and array.size:
        return ctypes.addressof(_view_bytes(array))  # three times faster, but only if writable
    flags = array.flags
    if not (
        array.shape == shape and array.dtype == FLOAT64 and flags.c_contiguous and flags.aligned
    ):
        raise ValueError(
            f"the native code needs a C-ordered float64 array of shape {shape}, "
            f"not {array.dtype} of shape {array.shape} and strides {array.strides}"
        )
    return array.ctypes.data
