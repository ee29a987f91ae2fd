"""The CUDA sources as text, and the signature table: the one struct that each kernel takes."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from psistats.rows import Form

LANES = 32
OPERANDS, KEPT_AXES, SUMMED_AXES = 2, 4, 3  # the most that a contraction has

# With more dimensions a row's numbers move from registers and shared memory to scratch memory.
_MOST_DIMS_IN_REGISTERS = {Form.GAUSSIAN: 32, Form.SPIKE_AND_SLAB: 16}

_POINTER, _INDEX, _REAL = np.uint64, np.int64, np.float64


def _fields(names: str, kind: Any, *shape: int) -> list[Any]:
    return [(name, kind, shape) for name in names.split()]


STRUCTS = {
    "Dimension": np.dtype(
        _fields("column", _INDEX)
        + _fields("joint_length gap_scale own_inverse_length own_root_share", _REAL)
        + _fields("other_inverse_length other_root_share", _REAL)
    ),
    "Sweep": np.dtype(
        _fields("dimensions own_z other_z", _POINTER)
        + _fields("own_points other_points own_side symmetric", _INDEX)
        + _fields("scale", _REAL)
        + _fields("mean variance probability weights", _POINTER)
        + _fields("rows columns sums per_row", _INDEX)
        + _fields("scratch", _POINTER)
        + _fields("scratch_lines", _INDEX)
        + _fields("values upstream", _POINTER)
        + _fields("portion", _REAL)
        + _fields("dmean dvariance dprobability dweights dz dparameters", _POINTER)
    ),
    "Contraction": np.dtype(
        _fields("target", _POINTER)
        + _fields("operands", _POINTER, OPERANDS)
        + _fields("strides", _INDEX, OPERANDS, KEPT_AXES + SUMMED_AXES)
        + _fields("target_strides", _INDEX, KEPT_AXES)
        + _fields("sizes", _INDEX, KEPT_AXES + SUMMED_AXES)
        + _fields("slices operation", _INDEX)
    ),
    "Conversion": np.dtype(
        _fields("target source", _POINTER)
        + _fields("strides sizes", _INDEX, KEPT_AXES)
        + _fields("is_single", _INDEX)
    ),
    "Mirror": np.dtype(_fields("matrices", _POINTER) + _fields("count order", _INDEX)),
    "RangeCheck": np.dtype(
        _fields("values", _POINTER)
        + _fields("size", _INDEX)
        + _fields("low high", _REAL)
        + _fields("first", _POINTER)
    ),
}

KERNELS = {
    "primitive.cu": {"psi_forward": "Sweep", "psi_backward": "Sweep"},
    "arrays.cu": {
        "psi_contract": "Contraction",
        "psi_convert": "Conversion",
        "psi_mirror": "Mirror",
        "psi_check_range": "RangeCheck",
    },
}


class Program(NamedTuple):
    """A source file with its compile-time choices."""

    file: str
    macros: tuple[tuple[str, int], ...] = ()

    def source(self) -> str:
        """Headers are pasted in, because CuPy's cache would not notice a change in one."""
        macros = "".join(f"#define {name} {value}\n" for name, value in self.macros)
        return macros + _expand(self.file, set())


ARRAYS = Program("arrays.cu")


def primitive(form: Form, dims: int) -> Program:
    """The program for an input form and a number of active dimensions."""
    macros = {
        "PSI_DIMS": dims,
        "PSI_SPIKE_AND_SLAB": int(form == Form.SPIKE_AND_SLAB),
        "PSI_IN_REGISTERS": int(dims <= _MOST_DIMS_IN_REGISTERS[form]),
    }
    return Program("primitive.cu", tuple(macros.items()))


def scratch_lines(form: Form, dims: int, sums: int, backward: bool) -> int:
    """The lines of 32 numbers that a warp takes from scratch memory. It traps if they run out."""
    is_slab = form == Form.SPIKE_AND_SLAB
    lines = 4 * dims + backward * ((5 if is_slab else 2) * dims + 2 * sums)
    if dims <= _MOST_DIMS_IN_REGISTERS[form]:
        return lines
    hot_arrays = 3 + 6 * backward if is_slab else 1 + 2 * backward
    stage = 6 * (dims + 1) if is_slab else dims + 1 + LANES
    transposed = 2 * dims + 1 if backward else LANES
    return lines + hot_arrays * dims + stage + transposed + transposed // LANES + 2


def source_directory() -> Path:
    """Inside an installed package, or else in the checkout that this file is in."""
    here = Path(__file__).resolve().parent
    return here / "sources" if (here / "sources").is_dir() else here.parents[2] / "kernels" / "cuda"


def _expand(file: str, seen: set[str]) -> str:
    if file in seen:
        return ""
    seen.add(file)
    text = (source_directory() / file).read_text(encoding="utf-8").replace("#pragma once\n", "")
    # Only comments go beyond ASCII, and a compiler's locale may not.
    text = text.encode("ascii", "replace").decode()
    return re.sub(r'#include "(.+)"', lambda match: _expand(match[1], seen), text)
