"""Optimisers that are given the exact gradient for all rows at once: our L-BFGS, and paramz's."""

import math
from typing import Any

import numpy as np
from paramz.optimization import Optimizer
from paramz.transformations import __fixed__

from psistats.arrays import Array
from psistats.models import flat
from psistats.models.fitting import Fit
from psistats.models.lbfgs import Lbfgs

_EVALUATIONS_TO_SETTLE = 100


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


class WholeStage:
    """Runs such an optimiser. With paramz's, each gain in the bound counts as an iteration."""

    unit = "iterations"

    def __init__(self, optimizer: Optimizer) -> None:
        self.run, self._is_ours = optimizer, isinstance(optimizer, Lbfgs)

    def climb(self, fit: Fit) -> None:
        self._fit, extras = fit, {}
        if self._is_ours:
            extras = {
                "dot": Coordinates(fit.model).dot,
                "metric_at": lambda _: self._best_metric,
                "on_iteration": fit.end_iteration,
            }
        self._keep(fit.model.optimizer_array)
        self.run.run(
            self._best_x.copy(),
            f_fp=self._evaluate,
            f=lambda x: self._evaluate(x)[0],
            fp=lambda x: self._evaluate(x)[1],
            **extras,
        )

    def conclude(self, fit: Fit) -> None:
        self.run.x_opt = self._best_x
        has_ended = str(self.run.status).lower().startswith(("converged", "stalled"))
        self.run._is_settled = has_ended or fit.evaluations >= _EVALUATIONS_TO_SETTLE
        if fit.failures and not self._is_ours:  # they may take a failure for convergence
            self.run.status = "Stopped"

    def _keep(self, x: Array) -> None:
        self._best_x, self._best_metric = x.copy(), flat.curvature_guess(self._fit.model)

    def _evaluate(self, x: Array) -> tuple[float, Array]:
        fit, model, best = self._fit, self._fit.model, self._fit.best
        if not fit.attempt(lambda: setattr(model, "optimizer_array", x)):
            return math.inf, np.zeros(len(x))
        gradient = model._transform_gradients(model.objective_function_gradients())
        value = model.objective_function()
        if fit.best is not best:
            self._keep(x)
            if fit.is_save_due():
                fit.save()
            if not self._is_ours:
                fit.end_iteration()
        fit.show()
        return value, gradient


def check_gradient(model: Any, target: Any, step: float, tolerance: float) -> bool:
    """Compare with a central difference along one random direction, the same on all ranks."""
    coordinates, x = Coordinates(model), model.optimizer_array.copy()
    chosen, direction = model._raveled_index_for_transformed(target), np.zeros(len(x))
    direction[chosen] = np.random.default_rng().choice([-step, step], len(chosen))
    direction[coordinates.shared] = model._ranks.first(direction[coordinates.shared])
    difference = model._objective(x + direction) - model._objective(x - direction)
    expected = 2 * coordinates.dot(model._grads(x), direction)
    return bool(abs(difference - expected) <= tolerance * abs(expected))
