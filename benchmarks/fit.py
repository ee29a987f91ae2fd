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


def _fit(model: Any, iterations: int, limit: Any = contextlib.nullcontext) -> dict[str, float]:
    with limit():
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

    runs: dict[str, list[Any]] = {"psistats": [], "GPy": [], "GPy, one BLAS thread": []}
    for _ in range(3):
        model = ps.accelerate(start.copy())
        runs["psistats"].append(_fit(model, iterations))
        runs["GPy"].append(_fit(start.copy(), iterations))
        runs["GPy, one BLAS thread"].append(_fit(start.copy(), iterations, one_blas_thread))
    results: dict[str, Any] = {
        name: {key: np.median([fit[key] for fit in fits]) for key in fits[0]}
        for name, fits in runs.items()
    }
    ours = results["psistats"]["seconds per evaluation"]
    for entry in results.values():
        entry["over psistats"] = entry["seconds per evaluation"] / ours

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
    results["psi seconds"] = {"inside the optimiser": np.median(inside), "alone": np.median(alone)}
    return results
