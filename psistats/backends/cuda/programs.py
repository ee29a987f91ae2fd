"""The CUDA sources as text, and the one struct that each kernel takes as its argument."""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

LANES = 32
FOLDED = 8  # the most targets of one fold
OPERANDS, KEPT_AXES, SUMMED_AXES = 2, 4, 3  # the most that a contraction has

# The C types and the array lengths that those structs use.
_TYPES = {"Index": np.int64, "double": np.float64, "Span": (np.int64, 2)}
_LENGTHS = {"kOperands": OPERANDS, "kKeptAxes": KEPT_AXES, "kAxes": KEPT_AXES + SUMMED_AXES}
_LENGTHS |= {"kFolded": FOLDED, "kSides": 2}
_SWEEPS = "psi_forward", "psi_backward", "psi_plain_forward", "psi_plain_backward"

KERNELS = {
    "primitive.cu": dict.fromkeys([*_SWEEPS, "psi_tabulate_gaps"], "Sweep"),
    "arrays.cu": {
        "psi_contract": "Contraction",
        "psi_convert": "Conversion",
        "psi_fold": "Fold",
        "psi_largest": "Largest",
        "psi_symmetrize": "Symmetrization",
        "psi_check_range": "RangeCheck",
    },
    "covariances.cu": {"psi_check_covariances": "CovarianceCheck", "psi_gain": "Gain"},
}


class Program(NamedTuple):
    """A source file with its compile-time choices."""

    file: str
    macros: tuple[tuple[str, Any], ...] = ()

    def source(self) -> str:
        """Headers are pasted in, because CuPy's cache would not notice a change in one."""
        macros = "".join(f"#define {name} {value}\n" for name, value in self.macros)
        return macros + _expand(self.file, set())


ARRAYS, COVARIANCES = Program("arrays.cu"), Program("covariances.cu")


@functools.cache
def struct(name: str) -> np.dtype[Any]:
    """The layout of a struct, read from the sources. All its fields are eight bytes wide."""
    text = re.sub("//.*", "", "".join(_expand(file, set()) for file in KERNELS))
    body = re.split("PSI_INLINE|}", text.partition(f"struct {name} {{")[2])[0]  # up to any method
    fields = []
    for declaration in body.split(";")[:-1]:  # such as "const double* operands[kOperands]"
        kind = np.uint64 if "*" in declaration else _TYPES[declaration.split()[0]]
        for declarator in declaration.split(","):
            field, *lengths = re.findall(r"\w+", declarator.split()[-1])
            fields.append((field, kind, tuple(_LENGTHS[length] for length in lengths)))
    return np.dtype(fields)


def source_directory() -> Path:
    """The sources are inside an installed package, or else in the checkout."""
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
