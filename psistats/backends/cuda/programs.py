"""The CUDA sources as text, and the signature table: the one struct that each kernel takes."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

LANES = 32
OPERANDS, KEPT_AXES, SUMMED_AXES = 2, 4, 3  # the most that a contraction has

_POINTER, _INDEX, _REAL = np.uint64, np.int64, np.float64


def _fields(names: str, kind: Any, *shape: int) -> list[Any]:
    return [(name, kind, shape) for name in names.split()]


_SPAN = _fields("span", _INDEX, 2)
_SCRATCH = _fields("scratch", _POINTER) + _fields("scratch_lines", _INDEX)

STRUCTS = {
    "Dimension": np.dtype(
        _fields("column", _INDEX)
        + _fields("joint_length gap_scale own_inverse_length own_root_share", _REAL)
        + _fields("other_inverse_length other_root_share", _REAL)
    ),
    "Sweep": np.dtype(
        _SPAN
        + _fields("dimensions own_z other_z", _POINTER)
        + _fields("own_points other_points own_side symmetric symmetrized", _INDEX)
        + _fields("scale", _REAL)
        + _fields("mean variance probability weights", _POINTER)
        + _fields("rows columns sums per_row", _INDEX)
        + _SCRATCH
        + _fields("values upstream", _POINTER)
        + _fields("portion", _REAL)
        + _fields("dmean dvariance dprobability dweights dz dparameters", _POINTER)
    ),
    "Contraction": np.dtype(
        _SPAN
        + _fields("target", _POINTER)
        + _fields("operands", _POINTER, OPERANDS)
        + _fields("strides", _INDEX, OPERANDS, KEPT_AXES + SUMMED_AXES)
        + _fields("target_strides", _INDEX, KEPT_AXES)
        + _fields("sizes", _INDEX, KEPT_AXES + SUMMED_AXES)
        + _fields("slices operation", _INDEX)
    ),
    "Conversion": np.dtype(
        _SPAN
        + _fields("target source", _POINTER)
        + _fields("strides sizes", _INDEX, KEPT_AXES)
        + _fields("is_single", _INDEX)
    ),
    "Fold": np.dtype(
        _SPAN
        + _fields("entries", _POINTER)
        + _fields("size width", _INDEX)
        + _fields("target", _POINTER)
    ),
    "Symmetrization": np.dtype(_SPAN + _fields("matrices", _POINTER) + _fields("order", _INDEX)),
    "RangeCheck": np.dtype(
        _SPAN
        + _fields("values", _POINTER)
        + _fields("low high", _REAL)
        + _fields("first", _POINTER)
    ),
    "CovarianceCheck": np.dtype(
        _SPAN
        + _fields("covariances", _POINTER)
        + _fields("order", _INDEX)
        + _fields("rounding single_rounding residue", _REAL)
        + _SCRATCH
        + _fields("first", _POINTER)
    ),
    "Gain": np.dtype(
        _SPAN
        + _fields("covariances lengths", _POINTER)
        + _fields("order", _INDEX)
        + _SCRATCH
        + _fields("gain precision width height", _POINTER)
    ),
}

KERNELS = {
    "primitive.cu": dict.fromkeys(
        ["psi_forward", "psi_backward", "psi_plain_forward", "psi_plain_backward"], "Sweep"
    ),
    "arrays.cu": {
        "psi_contract": "Contraction",
        "psi_convert": "Conversion",
        "psi_fold": "Fold",
        "psi_symmetrize": "Symmetrization",
        "psi_check_range": "RangeCheck",
    },
    "covariances.cu": {"psi_check_covariances": "CovarianceCheck", "psi_gain": "Gain"},
}


class Program(NamedTuple):
    """A source file with its compile-time choices."""

    file: str
    macros: tuple[tuple[str, int | str], ...] = ()

    def source(self) -> str:
        """Headers are pasted in, because CuPy's cache would not notice a change in one."""
        macros = "".join(f"#define {name} {value}\n" for name, value in self.macros)
        return macros + _expand(self.file, set())


ARRAYS, COVARIANCES = Program("arrays.cu"), Program("covariances.cu")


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
