"""Runs an optimiser on a model: it reports progress, writes checkpoints and keeps the best."""

import math
import os
import time
from typing import Any

import numpy as np
from paramz.optimization import Optimizer, get_optimizer
from paramz.transformations import __fixed__

from psistats.arrays import Array
from psistats.models.lbfgs import Lbfgs
from psistats.models.parameters import Positive

_LBFGS_NAMES = ("lbfgsb", "lbfgs", "bfgs")  # paramz takes all three for L-BFGS-B
_SECONDS_BETWEEN_MESSAGES = 1.0


def choose_optimizer(choice: Any, max_iters: int, options: dict[str, Any]) -> Optimizer:
    """Our L-BFGS, or another of paramz's optimisers."""
    if isinstance(choice, Optimizer):
        return choice
    if choice.lower() in _LBFGS_NAMES:
        if unknown := options.keys() - {"gtol", "bfgs_factor"}:
            raise TypeError(
                f"{choice!r} takes the options gtol and bfgs_factor, not {min(unknown)}"
            )
        return Lbfgs(max_iters, **options)
    try:
        return get_optimizer(choice)(max_iters=max_iters, **options)
    except KeyError:
        raise ValueError(
            f"optimizer is {choice!r}; expected 'lbfgsb', or another of paramz's such as 'scg'"
        ) from None


class Coordinates:
    """The layout of ``optimizer_array``: this rank's own entries, then those that all share."""

    def __init__(self, model: Any) -> None:
        self._ranks = model._ranks
        fixed, own = model.constraints[__fixed__], model._own_size
        fixed_shared = (fixed[fixed >= own] - own).tolist()
        self._ranks.require_same("which shared parameters are fixed", fixed_shared)
        self.shared = slice(own - int(np.sum(fixed < own)), None)
        self._counted = slice(self.shared.start if self._ranks.rank else None)

    def dot(self, left: Array, right: Array) -> float:
        """Over all ranks, with the shared entries counted once."""
        return float(self._ranks.sum(left[self._counted] @ right[self._counted])[0])


class Fit:
    """One run of an optimiser."""

    def __init__(
        self, model: Any, messages: bool, checkpoint: str | os.PathLike[str] | None, every: float
    ) -> None:
        self._model, self._ranks = model, model._ranks
        self._checkpoint, self._every = checkpoint, every
        self._messages = messages and self._ranks.rank == 0
        self._began = self._last_saved = time.monotonic()
        self._last_message = -math.inf
        self._evaluations, self._failures, self._last_failure = 0, 0, ""

    def run(self, optimizer: Optimizer, start: Array | None) -> Optimizer:
        """However this ends, the model is left at the best parameters seen."""
        model = self._model
        extras = {}
        if isinstance(optimizer, Lbfgs):
            extras = {"dot": Coordinates(model).dot, "metric_at": lambda _: self._best_metric}
        elif self._ranks.size > 1:
            raise ValueError("only the optimizer 'lbfgsb' works across ranks")
        self._begin(start)
        self._say(f"{optimizer.opt_name}\n{'seconds':>9} {'evaluations':>12} {'bound':>17}")
        try:
            model._is_fitting = True
            with self._ranks.together(), np.errstate(all="ignore"):
                optimizer.run(
                    self._best_x.copy(),
                    f_fp=self._evaluate,
                    f=lambda x: self._evaluate(x)[0],
                    fp=lambda x: self._evaluate(x)[1],
                    **extras,
                )
        finally:
            model._is_fitting = False
            try:
                self._move_to(self._best_x)
            finally:
                self._save()
        return self._conclude(optimizer)

    def _begin(self, start: Array | None) -> None:
        """A fit that cannot begin leaves the model as it was."""
        model, before = self._model, self._model._accepted
        try:
            with self._ranks.together():
                if start is not None:
                    model.optimizer_array = start
                    if Positive().is_clipped(model.param_array[model.constraints[Positive()]]):
                        raise ValueError(
                            "start overflows: it is laid out as optimizer_array, which holds the "
                            "logarithm of each positive parameter"
                        )
                self._keep(model.optimizer_array)
                self._save()  # a path that cannot be written should not wait to say so
        except BaseException:
            model._undo(before)
            raise

    def _move_to(self, x: Array) -> None:
        self._model._accepted = self._best  # to which a failure goes back
        self._model.optimizer_array = x

    def _keep(self, x: Array) -> None:
        """Remember the model's present point, ``x``, as the best."""
        model = self._model
        self._best_value, self._best_x = model.objective_function(), x.copy()
        self._best = model._accepted
        self._best_metric = np.delete(model._metric(), model.constraints[__fixed__])

    def _evaluate(self, x: Array) -> tuple[float, Array]:
        model = self._model
        self._evaluations += 1
        try:
            self._move_to(x)
        except ValueError as error:  # a failed factorisation, or a parameter out of its range
            self._failures, self._last_failure = self._failures + 1, str(error)
            return math.inf, np.zeros(len(x))
        value = model.objective_function()
        if value < self._best_value:
            self._keep(x)
            if self._ranks.first(time.monotonic() - self._last_saved >= self._every):
                self._save()
        if time.monotonic() - self._last_message >= _SECONDS_BETWEEN_MESSAGES:
            self._report()
        return value, model._transform_gradients(model.objective_function_gradients())

    def _conclude(self, optimizer: Optimizer) -> Optimizer:
        optimizer.x_opt, optimizer.f_opt = self._best_x, self._best_value
        optimizer.funct_eval, optimizer.failures = self._evaluations, self._failures
        if self._failures:
            if not isinstance(optimizer, Lbfgs):  # the others may take a failure for convergence
                optimizer.status = "Stopped"
            optimizer.status += (
                f" ({self._failures} evaluations failed, the last because {self._last_failure})"
            )
        self._report()
        self._say(optimizer.status)
        return optimizer

    def _save(self) -> None:
        if self._checkpoint is not None:
            self._model.save(self._checkpoint)
        self._last_saved = time.monotonic()

    def _report(self) -> None:
        self._last_message = time.monotonic()
        seconds = self._last_message - self._began
        self._say(f"{seconds:9.1f} {self._evaluations:12d} {-self._best_value:17.9g}")

    def _say(self, text: str) -> None:
        if self._messages:
            print(text, flush=True)


def check_gradient(model: Any, target: Any, step: float, tolerance: float) -> bool:
    """Compare with a central difference along one random direction, the same on all ranks."""
    coordinates, x = Coordinates(model), model.optimizer_array.copy()
    chosen, direction = model._raveled_index_for_transformed(target), np.zeros(len(x))
    direction[chosen] = np.random.default_rng().choice([-step, step], len(chosen))
    direction[coordinates.shared] = model._ranks.first(direction[coordinates.shared])
    difference = model._objective(x + direction) - model._objective(x - direction)
    expected = 2 * coordinates.dot(model._grads(x), direction)
    return bool(abs(difference - expected) <= tolerance * abs(expected))
