"""What each kernel costs, in lone RBFs and inside a GPy model."""

import time
import warnings
from functools import partial
from typing import Any

import numpy as np

import psistats as ps
from benchmarks import sides
from benchmarks.harness import Data, Workload, race
from psistats.covariances.kernels import Exponential
from psistats.system.machine import one_blas_thread

_REST = slice(1, None)
_KERNELS = {
    "RBF": ps.RBF,
    "RBF + Linear + Bias": lambda *both: ps.RBF(*both) + ps.Linear() + ps.Bias(),
    "RBF + RBF": lambda *both: ps.RBF(*both) + ps.RBF(0.5, 3.0),
    "RBF * Linear, disjoint": lambda v, ls: ps.RBF(v, ls[1:], _REST) * ps.Linear(1.0, 0),
    "six factors of RBF + Bias": lambda v, ls: np.prod(
        [ps.RBF(v, length, q) + ps.Bias() for q, length in enumerate(ls)]
    ),
    "Matern52": ps.Matern52,
    "Matern32": ps.Matern32,
    "Exponential": Exponential,
    "RatQuad": ps.RatQuad,
    "StdPeriodic, one column": lambda v, _: ps.StdPeriodic(v, 4.0, 1.0, 0),
    "StdPeriodic, six columns": lambda v, ls: ps.StdPeriodic(v, 4.0, ls),
    "StdPeriodic * RBF + Linear": lambda v, ls: (
        ps.StdPeriodic(v, 4.0, 1.0, 0) * ps.RBF(1.0, ls[1:], _REST) + ps.Linear()
    ),
}


def _side(name: str, options: dict[str, Any], data: Data) -> sides.Run:
    kern, psicomp = _KERNELS[name](data.variance, data.lengthscale), ps.PSICOMP(**options)
    return sides.both_calls(psicomp, kern, data.Z, sides.inputs(data), data)


def costs() -> dict[str, Any]:
    field = {name: partial(_side, name, {}) for name in _KERNELS}
    for tolerance in 1e-3, 1e-8:
        field[f"Matern52 at {tolerance:g}"] = partial(_side, "Matern52", {"tolerance": tolerance})
    times: dict[str, Any] = race(
        {name: (side, Workload(400, 40, 6)) for name, side in field.items()}, 5, 0.2
    )
    for entry in times.values():
        entry["lone RBFs"] = entry["median"] / times["RBF"]["median"]
    return times


def in_gpy() -> dict[str, Any]:
    """One evaluation of a one-dimensional GPLVM, at the parameters that stock GPy has fitted."""
    import GPy

    kernels = {
        "StdPeriodic": lambda: GPy.kern.StdPeriodic(1, period=2 * np.pi),
        "StdPeriodic * RBF, by quadrature": lambda: (
            GPy.kern.StdPeriodic(1, period=2 * np.pi) * GPy.kern.RBF(1, lengthscale=5.0)
        ),
        "MLP, by quadrature": lambda: GPy.kern.MLP(1),
    }
    rng, results = np.random.default_rng(0), {}
    angles = rng.uniform(-2, 2, (200, 1))
    Y = np.sin(angles + np.arange(8)) + 0.1 * rng.normal(size=(200, 8))
    for name, make in kernels.items():
        stock, ours = (
            GPy.models.BayesianGPLVM(
                Y,
                1,
                angles.copy(),
                np.full((200, 1), 0.1),
                Z=angles[:15].copy(),
                num_inducing=15,
                kernel=make(),
            )
            for _ in range(2)
        )
        with warnings.catch_warnings(), one_blas_thread():
            warnings.simplefilter("ignore")
            ps.accelerate(ours)
            for stage in "at the start", "fitted":
                start, times = stock.optimizer_array.copy(), {"GPy": [], "psistats": []}
                for _ in range(20):
                    moved = start + 1e-6 * rng.normal(size=start.shape)
                    for side, model in zip(times, (stock, ours), strict=True):
                        began = time.perf_counter()
                        model._objective_grads(moved)
                        times[side].append(time.perf_counter() - began)
                medians = {side: np.median(each) for side, each in times.items()}
                results[f"{name}, {stage}"] = medians | {
                    "GPy over psistats": medians["GPy"] / medians["psistats"]
                }
                stock.optimize(max_iters=50)
    return results
