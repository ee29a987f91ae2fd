"""Problems with one variance for all rows, or two dimensions, and other special calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import psistats as ps
from benchmarks import sides
from benchmarks.handwritten import in_jax, with_one_variance
from benchmarks.harness import Data, Side, Workload, check_agreement, race
from benchmarks.peers import fastest
from psistats.program.arguments import SUMS, Outputs, Statistics, read_arguments, read_upstream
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
        entry["over psistats"] = entry["median"] / times["psistats"]["median"]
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


def _pair_loop(data: Data, is_covariance: bool, is_full: bool, backward: bool) -> sides.Run:
    """psi2 alone or the covariance alone, by the pair loop."""
    q, kern = sides.inputs(data), ps.RBF(data.variance, data.lengthscale)
    if is_full:
        q = ps.FullGaussian(q.mean, q.variance[:, None] * np.eye(data.Z.shape[1]) + 0.01)
    arguments, engine = read_arguments(kern, data.Z, q)[0], engine_of(ps.PSICOMP("cpu", threads=1))
    engine = engine.with_options(settings=engine.options.settings._replace(method="pair loop"))
    program = engine.program(arguments, Outputs(False, None, SUMS, covariance=is_covariance))
    upstream = Statistics(psi2=data.upstream[2][None])
    return lambda: (program.forward(arguments), backward and program.backward(arguments, upstream))


def covariance() -> dict[str, Any]:
    """The time of `psi_covariance` over that of psi2's pair loop, on one thread."""
    results: dict[str, Any] = {}
    for form in "Gaussian", "spike-and-slab", "full":
        for shape in (4000, 50, 10), (2000, 100, 10), (8000, 30, 2):
            workload, ratios = Workload(*shape, slab=form == "spike-and-slab"), {}
            for name, backward in ("values", False), ("values and gradients", True):
                side = partial(_pair_loop, is_full=form == "full", backward=backward)
                field = {str(x): (partial(side, is_covariance=x), workload) for x in (False, True)}
                times = race(field, 4, 0.2)
                ratios[name] = times["True"]["median"] / times["False"]["median"]
            results[f"{form}, N={shape[0]}, M={shape[1]}, Q={shape[2]}"] = ratios
    return results
