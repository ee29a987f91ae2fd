"""Runs an `Ascent` on a model."""

import functools
import math
from typing import Any

from paramz.optimization import Optimizer

from psistats.arrays import Array
from psistats.models import flat
from psistats.models.ascent import Ascent
from psistats.models.fitting import Fit
from psistats.models.parameters import arrays_of
from psistats.rows import Rows

_STEPS_TO_SETTLE = 500


class MinibatchRun(Optimizer):
    """The record of a fit by minibatches."""

    def __init__(self, passes: int) -> None:
        super().__init__(max_iters=passes)
        self.opt_name = "Minibatches"
        self._ending: tuple[Any, ...] = ()  # the parameters and the constraints
        del self.x_opt

    @functools.cached_property
    def x_opt(self) -> Array:
        """It is as large as the model, and seldom read."""
        return flat.transformed(*self._ending)


class MinibatchStage:
    """The model itself is evaluated only for a checkpoint or a callback, and at the end."""

    unit = "passes"

    def __init__(self, passes: int, batch_size: int) -> None:
        self.run, self._batch_size = MinibatchRun(passes), batch_size

    def climb(self, fit: Fit) -> None:
        model, point = fit.model, fit.model._point()
        self._first, limits = fit.best.bound.value, flat.limits_of(model)
        rows = (
            Rows(*(each.copy() for each in arrays_of(point.rows))) if model._prior else point.rows
        )
        point = point._replace(Z=point.Z.copy(), rows=rows)
        ascent = Ascent(model._problem(), point, limits, model.kern._places(), self._batch_size)
        generator = model._generator(model._ranks.rank, len(model.optimization_runs))
        steps = offered = 0

        def offer() -> None:
            nonlocal offered
            if offered != steps:
                offered = steps
                fit.attempt(lambda: model._move_to(ascent.agreed_point()))

        try:
            with model._ranks.together():
                for steps in ascent.run(self.run.max_iters, generator):
                    if fit.is_save_due():
                        offer()
                        fit.save()
                    if steps % ascent.batches == 0:
                        fit.evaluations += 1
                        if fit.has_callback:
                            offer()
                        fit.end_iteration()
                    estimate = ascent.bound if math.isfinite(ascent.bound) else None  # none yet
                    fit.show(steps % ascent.batches / ascent.batches, estimate)
        finally:
            self._steps = steps
            fit.failures += ascent.failures
            fit.last_failure = ascent.last_failure or fit.last_failure
            offer()

    def conclude(self, fit: Fit) -> None:
        self.run._ending = fit.best.values, dict(fit.model.constraints.items())
        self.run._is_settled = self._steps >= _STEPS_TO_SETTLE
        self.run.status = "Maximum number of iterations reached"
        if fit.best.bound.value <= self._first:
            self.run.status = "Stalled: the passes did not improve the bound"
