"""Finds the native libraries and speaks their C interface, ``kernels/cpu/api.h``."""

import ctypes
import functools
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from psistats.errors import BackendError

PLAN = ctypes.c_int64 * 6
OK, OVER_LIMIT, NO_MEMORY = range(3)
METHODS = {"pair loop": 1, "matrix products": 2, "grid": 4}

_FEATURE_BITS = {"baseline": 0, "avx2": 1, "avx512": 2}  # slowest first
_FOLDER = Path(__file__).parent
_view_bytes: Any = ctypes.c_char.from_buffer
_bytes_of = operator.attrgetter("nbytes")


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
    pointer, integer = ctypes.c_char_p, ctypes.c_int64
    signatures: dict[str, list[Any]] = {
        "psi_cpu_features": [],
        "psi_plan": [pointer, pointer, integer, ctypes.c_void_p],
        "psi_forward": [pointer, pointer],
        "psi_backward": [pointer, pointer],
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


def addresses(arrays: Sequence[Any], sizes: list[int]) -> list[int]:
    """Where each array lies, or 0 for None. Every pointer given to native code passes here.

    Each must be C-ordered, and have its size in bytes.
    """
    try:  # several times faster, but only for arrays that are writable
        if list(map(_bytes_of, arrays)) == sizes:
            return list(map(ctypes.addressof, map(_view_bytes, arrays)))
    except (AttributeError, TypeError):
        pass
    for array, size in zip(arrays, sizes, strict=True):
        if array is not None and not (array.nbytes == size and array.flags.c_contiguous):
            raise ValueError(
                f"the native code needs a C-ordered float64 array of {size // 8} entries, not "
                f"{array.dtype} of shape {array.shape} and strides {array.strides}"
            )
    return [0 if array is None else array.ctypes.data for array in arrays]
