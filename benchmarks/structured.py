"""Problems with one variance for all rows, or two dimensions, which need no pair loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import psistats as ps
from benchmarks import sides
from benchmarks.handwritten import in_jax, with_one_variance
from benchmarks.harness import Data, Side, Workload, check_agreement, race
from benchmarks.peers import fastest
from psistats.program.arguments import read_arguments, read_upstream
from psistats.psicomp import engine_of

_WITHOUT_DS = ("dvariance", "dlengthscale", "dZ", "dmu")
_ONE_VARIANCE = Workload(10_000, 100, 10, one_variance=True)
_BLOCKS = (100, 500, 2000, 10_000)


def _ours_without_ds(data: Data) -> sides.Run:
    kern, q, psicomp = ps.RBF(data.variance, data.lengthscale), sides.inputs(data), ps.PSICOMP()
    return lambda: (
        *psicomp.psicomputations(kern, data.Z, q),
        *psicomp.psiDerivativecomputations(kern, *data.upstream, data.Z, q, wanted=_WITHOUT_DS)[:4],
    )


def _gpy_without_ds(data: Data) -> sides.Run:
    """GPy computes it in any case."""
    run = sides.gpy(data, tuned=True)
    return lambda: run()[:-1]


def _compare(ours: Side, gpy: Side, jax: Callable[..., Any], workload: Workload) -> dict[str, Any]:
    sizes = _BLOCKS if jax is with_one_variance else (40, 100, 250)
    candidates: list[Side] = [partial(jax, block_rows=size) for size in sizes]
    field = {"psistats": ours, "JAX": fastest(candidates, workload, ours), "GPy tuned": gpy}
    check_agreement(field, workload)
    times: dict[str, Any] = race({name: (side, workload) for name, side in field.items()}, 3, 1)
    for entry in times.values():
        entry["over psistats"] = entry["best"] / times["psistats"]["best"]
    data = workload.draw(0)
    kern = ps.RBF(data.variance, data.lengthscale)
    times["psistats"]["method"] = ps.PSICOMP().plan(kern, data.Z, sides.inputs(data)).method
    return times


def structured() -> dict[str, Any]:
    results = {
        f"{each}, without dS": _compare(_ours_without_ds, _gpy_without_ds, with_one_variance, each)
        for each in (_ONE_VARIANCE, _ONE_VARIANCE._replace(M=300))
    }
    for each in _ONE_VARIANCE, Workload(10_000, 100, 2), Workload(10_000, 100, 2, slab=True):
        results[str(each)] = _compare(sides.ours, partial(sides.gpy, tuned=True), in_jax, each)
    return results


def single_pass() -> dict[str, Any]:
    """For a caller that knows the upstream gradient beforehand."""

    def side(is_single: bool, data: Data) -> sides.Run:
        kern = ps.RBF(data.variance, data.lengthscale)
        arguments = read_arguments(kern, data.Z, sides.inputs(data))[0]
        upstream, outputs = read_upstream(arguments, *data.upstream)
        program = engine_of(ps.PSICOMP()).program(arguments, outputs)
        if is_single:
            return partial(program.single_pass, arguments, upstream)
        return lambda: (program.forward(arguments), program.backward(arguments, upstream))

    workload = Workload(1000, 50, 10)
    return race(
        {
            "one pass": (partial(side, True), workload),
            "two passes": (partial(side, False), workload),
        }
    )
