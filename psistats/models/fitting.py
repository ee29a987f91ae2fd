"""What every fit does, whatever the optimiser: keep the best, save checkpoints and report."""

import datetime
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from psistats.arrays import Array
from psistats.models.parameters import Positive
from psistats.models.progress import Progress, choose_display
from psistats.models.ranks import Unanimous


class Stage(Protocol):
    """One optimiser's part in a fit."""

    run: Any  # its record, which is one of paramz's optimisers
    unit: str  # of the run's ``max_iters``

    def climb(self, fit: "Fit") -> None:
        """Offer the model better parameters, through ``fit.attempt``."""

    def conclude(self, fit: "Fit") -> None:
        """Complete the record, once the model is at the best parameters.

        Its ``_is_settled`` says whether the fit has gone far enough to be judged.
        """


class _Stopped(Unanimous):
    """Leaves an optimiser that has no way of its own to be stopped."""


class Fit:
    """One call of ``optimize``."""

    best: Any  # the model's best accepted state

    def __init__(
        self,
        model: Any,
        messages: bool,
        callback: Callable[[Progress], Any] | None,
        checkpoint: str | os.PathLike[str] | None,
        every: float,
    ) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"callback is of type {type(callback).__name__}; expected a function")
        self.model, self._ranks = model, model._ranks
        self._callback, self._checkpoint, self._every = callback, checkpoint, every
        self.has_callback = any(self._ranks.collect(callback is not None))
        self._display = choose_display(messages and self._ranks.rank == 0)
        self._began = self._last_saved = time.monotonic()
        self.iterations = self.evaluations = self.failures = 0
        self.last_failure, self._is_stopped = "", False

    def run(self, stages: Sequence[Stage], start: Array | None) -> Any:
        """However this ends, the model is left at the best parameters seen."""
        self._begin(start)
        for stage in stages:
            self._display.begin(stage.run.opt_name, stage.run.max_iters, stage.unit)
            self._iterations_before, status = self.iterations, "Interrupted"
            try:
                self._climb(stage)
                status = self._conclude(stage)
            finally:
                self._display.end(status)
            if self._is_stopped:
                break
        return stage.run

    def attempt(self, change: Callable[[], None]) -> bool:
        """Make a ``change`` to the model, and say whether that could be evaluated."""
        self.evaluations += 1
        self.model._accepted = self.best  # to which a failure goes back
        try:
            change()
        except ValueError as error:  # a failed factorisation, or a parameter out of its range
            self.failures, self.last_failure = self.failures + 1, str(error)
            return False
        if self.model.log_likelihood() > self.best.bound.value:
            self.best = self.model._accepted
        return True

    def is_save_due(self) -> bool:
        is_late = time.monotonic() - self._last_saved >= self._every
        return self._checkpoint is not None and self._ranks.first(is_late)

    def save(self) -> None:
        """Write the checkpoint, unless the model is worse than it has been."""
        if self._checkpoint is not None and self.model._accepted is self.best:
            self.model.save(self._checkpoint)
        self._last_saved = time.monotonic()

    def show(self, share: float = 0.0, bound: float | None = None) -> None:
        """``share`` of the next iteration is done."""
        done = self.iterations - self._iterations_before + share
        self._display.show(
            done, self.evaluations, self.best.bound.value if bound is None else bound
        )

    def end_iteration(self) -> None:
        self.iterations += 1
        if self.has_callback:
            seconds, model = time.monotonic() - self._began, self.model
            progress = Progress(model, self.iterations, model.log_likelihood(), seconds)
            wants_stop = self._callback is not None and bool(self._callback(progress))
            if any(self._ranks.collect(wants_stop)):
                raise _Stopped

    def _begin(self, start: Array | None) -> None:
        """A fit that cannot begin leaves the model as it was."""
        model, before = self.model, self.model._accepted
        try:
            with self._ranks.together():
                if start is not None:
                    model.optimizer_array = start
                    if Positive().is_clipped(model.param_array[model.constraints[Positive()]]):
                        raise ValueError(
                            "start overflows: it is laid out as optimizer_array, which holds the "
                            "logarithm of each positive parameter"
                        )
                self.best = model._accepted
                self.save()  # a path that cannot be written should not wait to say so
        except BaseException:
            if model._accepted is not before:
                model._return_to(before)
            raise

    def _climb(self, stage: Stage) -> None:
        model = self.model
        try:
            model._is_fitting = True
            with self._ranks.together(), np.errstate(all="ignore"):
                try:
                    stage.climb(self)
                except _Stopped:
                    self._is_stopped = True
        finally:
            model._is_fitting = False
            try:
                model._return_to(self.best)
            finally:
                self.best = model._accepted
                self.save()

    def _conclude(self, stage: Stage) -> str:
        run = stage.run
        run.f_opt, run.funct_eval = -self.best.bound.value, self.evaluations
        run.failures, run.iterations = self.failures, self.iterations
        stage.conclude(self)
        if self._is_stopped:
            run.status, run._is_settled = "Stopped by the callback", False
        if self.failures:
            run.status += (
                f" ({self.failures} evaluations failed, the last because {self.last_failure})"
            )
        run.time = str(datetime.timedelta(seconds=time.monotonic() - self._began))
        self.show()
        return run.status
