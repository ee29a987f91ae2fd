"""Maximises the bound with the exact gradient for all rows at once."""

import math
from collections.abc import Callable

import numpy as np

from psistats.arrays import Array
from psistats.models.inference.objective import Evaluation, Objective
from psistats.models.inference.parameters import Parameters
from psistats.models.optimize import lbfgs
from psistats.models.optimize.constraints import Constraints
from psistats.models.optimize.fit import Ending, Fit

_EVALUATIONS_TO_SETTLE = 100


class FullBatch:
    """The optimiser "lbfgsb", with the ``options`` of `lbfgs.minimize`."""

    name, unit = "L-BFGS", "iterations"

    def __init__(self, max_iters: int, **options: float) -> None:
        self.max_iters, self._options = max_iters, options

    def maximize(self, fit: Fit) -> Ending:
        coordinates = FreeCoordinates(fit.objective, fit.best.parameters, fit.constraints)
        last = fit.iterations + self.max_iters
        while True:
            status = lbfgs.minimize(
                Loss(fit),
                fit.constraints.to_free(fit.best.parameters),
                lambda: coordinates.variances(fit.best.parameters),
                last - fit.iterations,
                dot=coordinates.dot,
                on_iteration=fit.end_exact_iteration,
                **self._options,
            ).status
            if fit.iterations == last or not fit.objective.precision.has_held_back_the_fit():
                return ending_of(status, fit)
            fit.reevaluate_best()


def ending_of(status: str, fit: Fit) -> Ending:
    has_ended = status.lower().startswith(("converged", "stalled"))
    return Ending(status, is_settled=has_ended or fit.evaluations >= _EVALUATIONS_TO_SETTLE)


class Loss:
    """Minus the bound and its gradient, as a function of the free coordinates.

    It is infinite at a bad step. The first point is no step, so a failure there is raised.
    """

    def __init__(self, fit: Fit, on_gain: Callable[[], None] = lambda: None) -> None:
        self._fit, self._on_gain, self._has_begun = fit, on_gain, False

    def __call__(self, x: Array) -> tuple[float, Array]:
        fit, best = self._fit, self._fit.best
        if (found := fit.evaluate(fit.constraints.from_free(x))) is None:
            if not self._has_begun:
                raise fit.last_failure
            return math.inf, np.zeros(len(x))
        self._has_begun = True
        if fit.best is not best:
            fit.save_if_due()
            self._on_gain()
        fit.show()
        return -found.value, -free_gradient(found, fit.constraints)


def free_gradient(evaluation: Evaluation, constraints: Constraints) -> Array:
    assert evaluation.gradients is not None
    return constraints.free_gradient(evaluation.parameters, evaluation.gradients)


class FreeCoordinates:
    """The geometry of the free coordinates: this process's rows, and then the ``shared`` ones."""

    def __init__(self, objective: Objective, like: Parameters, constraints: Constraints) -> None:
        self._objective, self._constraints, data = objective, constraints, objective.data
        fixed, local = constraints.fixed, like.local_size
        fixed_shared = (fixed[fixed >= local] - local).tolist()
        data.ranks.require_same("which shared parameters are fixed", fixed_shared)
        self.shared = slice(local - int(np.sum(fixed < local)), None)
        self._counted = slice(self.shared.start if data.ranks.rank else None)
        measured, covariates = objective.latent.measured, data.side.covariates
        known = measured.mean if measured else covariates
        self._known_spread = np.empty(0) if known is None else data.moments(known, 1.0)[1]

    def dot(self, left: Array, right: Array) -> float:
        """The inner product over all ranks, with the shared entries counted once."""
        return float(self._objective.data.total(left[self._counted] @ right[self._counted]))

    def variances(self, parameters: Parameters) -> Array:
        """Roughly each coordinate's posterior variance.

        As L-BFGS's first guess at the inverse Hessian, this saves most of a fit's iterations.
        """
        guess = parameters.with_flat(np.ones(len(parameters.flat)))
        # The noise is known far better than this, but must move freely while the rows settle.
        guess.shared[:] = 0.5 / self._objective.data.total_rows
        is_transformed = parameters.zeros(bool)
        for at in self._constraints.transformed.values():
            is_transformed.flat[at] = True
        # Points in the input space have its units, unless a transformation has taken those away.
        np.copyto(guess.Z, self._Z_variance(parameters), where=np.logical_not(is_transformed.Z))
        if guess.rows and parameters.rows and is_transformed.rows:
            is_plain = np.logical_not(is_transformed.rows.mean)
            of_rows = self._objective.latent.row_variances(parameters)
            np.copyto(guess.rows.mean, of_rows.mean, where=is_plain)
            guess.rows.variance[...] = of_rows.variance
        return self._constraints.without_fixed(guess.flat)

    def _Z_variance(self, parameters: Parameters) -> Array:
        data, latent = self._objective.data, self._objective.latent
        of_known = self._known_spread**2 / data.total_rows
        if latent.measured or not parameters.rows:
            return of_known
        typical = data.total(latent.marginals(parameters).variance.sum(axis=0)) / data.total_rows
        # A latent column whose entries are all known has no uncertainty to go by.
        by_spread = np.maximum(latent.deviations**2, 1e-300) / data.total_rows
        return np.append(np.where(typical > 0, typical, by_spread), of_known)
