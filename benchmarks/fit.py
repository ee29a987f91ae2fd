"""A whole Bayesian GPLVM fit in GPy, with and without psistats."""

import contextlib
import time
from pathlib import Path
from typing import Any

import numpy as np

import psistats as ps
from psistats.system import tracing
from psistats.system.machine import one_blas_thread


class _Stopwatch(tracing.Listener):
    """Times the computations alone, without the profiler's memory tracing."""

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = {"forward": [], "backward": []}

    def __enter__(self) -> "_Stopwatch":
        tracing.listeners.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        tracing.listeners.remove(self)

    def call_ended(self, trace: tracing.Trace) -> None:
        for stage in self.seconds.keys() & trace.seconds.keys():
            self.seconds[stage].append(trace.seconds[stage])

    def median(self, last: int) -> float:
        return float(sum(np.median(times[-last:]) for times in self.seconds.values()))


def _fit(model: Any, iterations: int) -> dict[str, float]:
    began = time.perf_counter()
    run = model.optimize(max_iters=iterations)
    each = (time.perf_counter() - began) / run.funct_eval
    return {
        "seconds per evaluation": each,
        "evaluations": run.funct_eval,
        "bound": -float(run.f_opt),
    }


def oil_flow(path: Path, iterations: int = 300) -> dict[str, Any]:
    """``path`` is a CSV file with a header, a label and then the readings."""
    import GPy

    Y = np.loadtxt(path, delimiter=",", skiprows=1)[:, 1:]
    np.random.seed(0)
    start = GPy.models.BayesianGPLVM(Y - Y.mean(axis=0), 10, num_inducing=50)
    start.likelihood.variance = 0.01 * Y.var()

    model = ps.accelerate(start.copy())
    results: dict[str, Any] = {"psistats": _fit(model, iterations)}
    for name, limit in (("GPy", contextlib.nullcontext), ("GPy, one BLAS thread", one_blas_thread)):
        with limit():
            results[name] = _fit(start.copy(), iterations)
        ratio = (
            results[name]["seconds per evaluation"] / results["psistats"]["seconds per evaluation"]
        )
        results[name]["over psistats"] = ratio

    inside, alone = [], []
    for _ in range(5):
        with _Stopwatch() as watch:
            model.optimize(max_iters=30)
            inside.append(watch.median(30))
            upstream = [model.grad_dict[f"dL_dpsi{order}"] for order in range(3)]
            for _ in range(30):
                ps.psicomputations(model.kern, model.Z, model.X)
                ps.psiDerivativecomputations(model.kern, *upstream, model.Z, model.X)
            alone.append(watch.median(30))
    results["psi seconds"] = {"inside the optimiser": min(inside), "alone": min(alone)}
    return results
