"""Calls with one row, as in control, where the cost is that of the call itself."""

from functools import partial
from typing import Any

import numpy as np

import psistats as ps
from benchmarks import sides
from benchmarks.harness import Data, Workload, check_agreement, race

ONE_ROW = Workload(1, 20, 3)


def _psi1_alone(data: Data) -> sides.Run:
    return partial(ps.psi1, ps.RBF(data.variance, data.lengthscale), data.Z, sides.inputs(data))


def _product_of_sums(data: Data) -> sides.Run:
    lengths = enumerate(data.lengthscale)
    kern = np.prod([ps.RBF(data.variance, length, q) + ps.Bias() for q, length in lengths])
    return sides.both_calls(ps.PSICOMP(cache=False), kern, data.Z, sides.inputs(data), data)


def small_calls() -> dict[str, Any]:
    uncached = partial(sides.ours, cache=False)
    eleven = np.sum([ps.RBF(0.5, length) for length in np.linspace(1, 3, 11)])
    lone = {
        "RBF": uncached,
        "RBF, with the cache": sides.ours,
        "RBF, through GPy's objects": partial(sides.gpy, psicomp=ps.PSICOMP(cache=False)),
        "GPy": sides.gpy,
    }
    check_agreement(lone, ONE_ROW)
    sums = {"RBF + Linear": ps.Linear(), "twelve RBFs": eleven}
    field = lone | {name: partial(uncached, plus=plus) for name, plus in sums.items()}
    entries = {name: (side, ONE_ROW) for name, side in field.items()}
    entries["psi1 alone, M=2000"] = _psi1_alone, ONE_ROW._replace(M=2000)
    entries["ten factors of RBF + Bias, N=5, Q=10"] = _product_of_sums, Workload(5, 20, 10)
    return race(entries, 6, 0.3)
