"""What every fit does, whatever the optimiser: keep the best, save checkpoints and report."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from psistats.models.inference.objective import BAD_STEP, Evaluation
from psistats.models.inference.parameters import ALL, Parameters
from psistats.models.mpi.ranks import Unanimous
from psistats.models.optimize.constraints import Constraints
from psistats.models.optimize.convergence import CONVERGED, Plateau
from psistats.models.optimize.progress import choose_display

_ITERATIONS_COMPARED = 10  # This is the window over which the gain is held against tol.


class Ending(NamedTuple):
    status: str
    is_settled: bool  # whether the fit has gone far enough to be diagnosed


class Optimizer(Protocol):
    name: str
    max_iters: int
    unit: str  # what `max_iters` counts

    def maximize(self, fit: "Fit") -> Ending:
        """Looks for parameters that are better than ``fit.best``, and tells ``fit`` of them."""


class Hooks(NamedTuple):
    """All that a fit knows of its model."""

    evaluate: Callable[[Parameters, frozenset[str]], Evaluation]  # as `Objective.value_and_grad`
    write: Callable[[Evaluation], None]  # puts an evaluation into the model
    save: Callable[[], None] | None  # saves the model to the checkpoint
    callback: Callable[[int, float], bool] | None  # is given the iteration and the seconds


class _Stopped(Unanimous):
    """Leaves an optimiser, which may have no way of its own to be stopped."""


class _Converged(Unanimous):
    """Leaves an optimiser that knows nothing of ``tol``."""


class Fit:
    """One call of ``optimize``. It writes the model for a callback, a checkpoint and the end."""

    def __init__(
        self,
        start: Evaluation,
        constraints: Constraints,
        hooks: Hooks,
        messages: bool,
        checkpoint_every: float,
        tol: float | None,
    ) -> None:
        self.objective, self.constraints, self.tol = start.objective, constraints, tol
        self._ranks, self._hooks, self._every = start.objective.data.ranks, hooks, checkpoint_every
        self.best = self._latest = start.without_gradients()
        self._pending: Parameters | None = None
        self._has_callback = any(self._ranks.collect(hooks.callback is not None))
        self._display = choose_display(messages and self._ranks.rank == 0)
        self._began = self._last_saved = time.perf_counter()
        self.iterations = self.evaluations = self.failures = 0
        self.last_failure: Exception = RuntimeError("no evaluation has failed")

    def run(self, optimizers: Sequence[Optimizer]) -> tuple[Optimizer, Ending]:
        """Runs them in turn, and returns the last that ran. The model always ends at the best."""
        try:
            for optimizer in optimizers:
                ending, goes_on = self._run_one(optimizer)
                if not goes_on:
                    break
        finally:
            try:  # Otherwise it is evaluated again, for the fixed parameters' gradients too.
                is_whole = self._is_latest_best and self.constraints.wanted == ALL
                self._hooks.write(self._latest if is_whole else self.best)
            finally:
                if self._hooks.save:
                    self._hooks.save()
        return optimizer, ending

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def evaluate(self, parameters: Parameters) -> Evaluation | None:
        """The bound on all rows, or None if the parameters are a bad step."""
        self.evaluations += 1
        self._latest = self.best
        try:
            self._latest = found = self._hooks.evaluate(parameters, self.constraints.wanted)
        except BAD_STEP as error:
            self.count_failure(error)
            return None
        if found.value > self.best.value:
            self.best = found.without_gradients()
        return found

    def reevaluate_best(self) -> None:
        """Forgets the best value so far, which rounding may have raised out of reach."""
        found = self._hooks.evaluate(self.best.parameters, self.constraints.wanted)
        self.best = self._latest = found.without_gradients()

    def count_failure(self, error: Exception) -> None:
        self.failures, self.last_failure = self.failures + 1, error.with_traceback(None)

    def set_pending(self, parameters: Parameters) -> None:
        """Notes a minibatch optimiser's parameters. Their exact bound is computed on demand."""
        self._pending = parameters

    def evaluate_pending(self) -> None:
        """Computes the exact bound on all rows, if any parameters are pending."""
        reached, self._pending = self._pending, None
        if reached:
            agreed = reached.copy()
            agreed.shared[:] = self._ranks.first(agreed.shared)  # Ranks may round differently.
            self.evaluate(agreed)

    def save_if_due(self) -> None:
        """Writes the checkpoint, unless the latest parameters are worse than earlier ones."""
        is_late = time.perf_counter() - self._last_saved >= self._every
        if self._hooks.save and self._ranks.first(is_late):
            self.evaluate_pending()
            if self._is_latest_best:
                self._hooks.write(self._latest)
                self._hooks.save()
            self._last_saved = time.perf_counter()

    def end_iteration(self) -> None:
        self.iterations += 1
        if self._has_callback:
            self.evaluate_pending()
            self._hooks.write(self._latest)
            callback = self._hooks.callback
            if any(self._ranks.collect(bool(callback and callback(self.iterations, self.seconds)))):
                raise _Stopped

    def end_exact_iteration(self) -> None:
        """`end_iteration` for an optimiser that evaluates all rows, which ``tol`` can then end."""
        self.end_iteration()
        if self._plateau.is_reached(self.best.value, self.best.parameters):
            raise _Converged

    def show(self, share: float = 0.0, estimate: float | None = None) -> None:
        """Shows the best bound or an ``estimate``, with a ``share`` of the next iteration done."""
        done = self.iterations - self._iterations_before + share
        bound = self.best.value if estimate is None else estimate
        self._display.show(done, self.evaluations, bound)

    @property
    def _is_latest_best(self) -> bool:
        return self._latest.parameters is self.best.parameters

    def _run_one(self, optimizer: Optimizer) -> tuple[Ending, bool]:
        """Returns how the optimiser ended, and whether the fit may go on to the next one."""
        self._display.begin(optimizer.name, optimizer.max_iters, optimizer.unit)
        self._iterations_before, status, goes_on = self.iterations, "Interrupted", True
        self._plateau = Plateau(self.objective, self.tol, _ITERATIONS_COMPARED)
        try:
            with self._ranks.together(), np.errstate(all="ignore"):
                try:
                    ending = optimizer.maximize(self)
                except _Converged:
                    ending = Ending(CONVERGED, is_settled=True)
                except _Stopped:
                    ending, goes_on = Ending("Stopped by the callback", is_settled=False), False
            status = ending.status
            if self.failures:
                cause = self.last_failure
                status += f" ({self.failures} evaluations failed, the last because {cause})"
            self.show()
        finally:
            self._display.end(status)
            self.evaluate_pending()  # An interrupted fit keeps its gains.
        return ending._replace(status=status), goes_on
