"""Benchmarks a whole model's objective and gradient on each backend."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from psistats import backends as registry
from psistats.arrays import Array, as_count, relative_error
from psistats.errors import type_name
from psistats.gpy.accelerate import install, kernels_of
from psistats.psicomp import PSICOMP, with_options
from psistats.system.machine import one_blas_thread
from psistats.tools.table import format_seconds, format_table

if TYPE_CHECKING:
    from paramz import Model

SPACES = ("linked", "not_linked")


class Timing(NamedTuple):
    """The two errors are relative to the NumPy backend's result."""

    space: str
    backend: str
    seconds: float
    objective_error: float
    gradient_error: float


@dataclass(frozen=True, repr=False)
class SuiteResults:
    """Prints as a table."""

    timings: list[Timing]

    def __repr__(self) -> str:
        rows = []
        for each in self.timings:
            errors = f"{each.objective_error:.1e}", f"{each.gradient_error:.1e}"
            rows.append((each.space, each.backend, format_seconds(each.seconds), *errors))
        header = ("space", "backend", "time", "objective vs numpy", "gradient vs numpy")
        return format_table(header, rows, labels=2)


class _Evaluation(NamedTuple):
    seconds: float
    objective: float
    gradient: Array


class _Case:
    """One backend in one space, with a model of its own."""

    def __init__(self, model: "Model", space: str, backend: str) -> None:
        self.space, self.backend, self.model = space, backend, model.copy()
        self.point = np.array(model.optimizer_array if space == "linked" else model.param_array)
        self.psicomps: list[PSICOMP] = []
        for kernel in kernels_of(self.model):
            stock = not isinstance(kernel.psicomp, PSICOMP)
            install(kernel, PSICOMP() if stock else kernel.psicomp)
        self.model.traverse(self._switch_backend)

    def _switch_backend(self, part: Any) -> None:
        for name, value in list(vars(part).items()):
            if isinstance(value, PSICOMP):
                vars(part)[name] = self._switched(value)
            elif is_dataclass(type(value)) and isinstance(getattr(value, "psicomp", None), PSICOMP):
                # Our own models keep theirs in a frozen `Objective`.
                vars(part)[name] = replace(value, psicomp=self._switched(value.psicomp))

    def _switched(self, psicomp: PSICOMP) -> PSICOMP:
        self.psicomps.append(with_options(psicomp, backend=self.backend))
        return self.psicomps[-1]

    def evaluate(self) -> _Evaluation:
        # The cache stays on, since GPy asks for each result three times within one evaluation.
        for psicomp in self.psicomps:
            psicomp.cache_clear()
        model = self.model
        model.gradient[:] = 0  # GPy keeps adding to the gradients of a sum's fixed parts
        with one_blas_thread():
            began = time.perf_counter()
            if self.space == "linked":
                model.optimizer_array = self.point
            else:
                model[:] = self.point
            gradient = model.objective_function_gradients()
            if self.space == "linked":  # paramz has no public way to do this.
                gradient = model._transform_gradients(np.array(gradient))
            objective = model.objective_function()
            seconds = time.perf_counter() - began
        return _Evaluation(seconds, np.asarray(objective).item(), np.array(gradient))


class Suite:
    """A benchmark that is ready to run."""

    def __init__(self, model: "Model", cases: list[_Case]) -> None:
        self._cases = cases
        self._references = {space: _Case(model, space, "numpy") for space in SPACES}

    def run(self, repeats: int = 3) -> SuiteResults:
        """Time every case ``repeats`` times, taking turns, and keep the best time of each."""
        repeats = as_count("repeats", repeats)
        rounds = [[case.evaluate() for case in self._cases] for _ in range(repeats)]
        expected = {space: case.evaluate() for space, case in self._references.items()}
        timings = []
        for case, runs in zip(self._cases, zip(*rounds, strict=True), strict=True):
            last, reference = runs[-1], expected[case.space]
            objective_error = relative_error(last.objective, reference.objective)
            gradient_error = relative_error(last.gradient, reference.gradient)
            best = min(run.seconds for run in runs)
            timings.append(Timing(case.space, case.backend, best, objective_error, gradient_error))
        return SuiteResults(timings)


def make_suite(
    model: "Model",
    backends: Sequence[str] | None = None,
    run_once: bool = True,
    save_grads: bool = False,
) -> Any:
    """A `Suite` that times the objective plus gradient of a GPy or paramz model.

    Each of ``backends`` (by default all that work) is timed in two spaces: "linked", the
    optimiser's unconstrained parameters, and "not_linked", the model's own. The model is left as it
    is. ``run_once`` evaluates every case now, which keeps compilation out of the timings.

    With ``save_grads`` every case is evaluated now too, and the result is ``(suite, grads)``, where
    ``grads[space][backend]`` is ``(objective, gradient)`` and the gradient is (parameters,).
    """
    if not hasattr(model, "objective_function_gradients"):
        raise TypeError(f"model is of type {type_name(model)}; expected a GPy or paramz model")
    if backends is None:
        backends = registry.available_backends()
    names = [backends] if isinstance(backends, str) else list(backends)
    for name in names:
        registry.check_name(name)
    cases = [_Case(model, space, name) for space in SPACES for name in names]
    suite = Suite(model, cases)
    grads: dict[str, dict[str, tuple[float, Array]]] = {space: {} for space in SPACES}
    if run_once or save_grads:
        for case in cases:
            found = case.evaluate()
            grads[case.space][case.backend] = found.objective, found.gradient
    return (suite, grads) if save_grads else suite
