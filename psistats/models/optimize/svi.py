"""Stochastic variational inference: maximises the bound a minibatch of rows at a time.

One step estimates the bound's gradients from a batch, and then moves three things. q(u) takes a
natural step, which is a running average of its whitened sums. The batch's own rows of q(X) take
natural steps. The kernel's parameters, Z and the noise take a step of Adam.
"""

import math

import numpy as np

from psistats.arrays import Array, Indices
from psistats.models.inference.kernel import shortest_lengthscales
from psistats.models.inference.objective import BAD_STEP
from psistats.models.inference.parameters import Parameters
from psistats.models.optimize import natural
from psistats.models.optimize.convergence import CONVERGED, Plateau
from psistats.models.optimize.fit import Ending, Fit
from psistats.models.optimize.lbfgs import MAX_ITERS_REACHED

_ADAM_RATE, _INDUCING_RATE, _ROW_RATE = 0.03, 0.3, 0.7
_ROWS_A_POINT = 60  # q(u) averages at least this many rows for each point, up to one whole pass.
_LAST_COOLING = 0.02  # Adam's and q(u)'s rates fall to this share at the end.
_STEPS_A_REVIEW = 20  # The estimates of at least this many steps are averaged to judge progress.
_STEPS_COMPARED = 100  # The gain over at least this many steps is held against tol.
_SHARE_TO_COOL = 0.3  # A fit that has converged cools for this share of the steps that it took.
_RECOVERY = 1.2  # Halved rates grow back by this factor each time that the bound has risen.
_STEPS_TO_SETTLE, _STEPS_TO_GIVE_UP, _FIRST_BATCHES = 500, 20, 3


class Svi:
    """The optimiser "minibatch", whose ``max_iters`` counts passes over the rows."""

    name, unit = "Minibatches", "passes"

    def __init__(self, max_iters: int, batch_size: int, generator: np.random.Generator) -> None:
        self.max_iters, self._batch_size, self._generator = max_iters, batch_size, generator

    def maximize(self, fit: Fit) -> Ending:
        data, first_bound = fit.objective.data, fit.best.value
        batches = math.ceil(data.total_rows / self._batch_size)  # in one pass
        cooling = _Cooling(self.max_iters * batches)
        done, estimates, failures, status = 0, [], fit.failures, MAX_ITERS_REACHED
        between_reviews = batches * math.ceil(_STEPS_A_REVIEW / batches)
        window = max(2, math.ceil(_STEPS_COMPARED / between_reviews))
        plateau = Plateau(fit.objective, fit.tol, window)
        state = _State(fit, batches, self._generator)
        while done < cooling.end:
            for rows in np.array_split(self._generator.permutation(len(data.Y)), batches):
                done += 1
                estimates.append(state.try_step(np.sort(rows), cooling.at(done)))
                have_all_failed = fit.failures - failures == done
                if have_all_failed and done == min(cooling.end, _STEPS_TO_GIVE_UP):
                    raise fit.last_failure  # No step has worked, so their length is not at fault.
                fit.set_pending(state.parameters)
                fit.save_if_due()
                if done % between_reviews == 0:
                    state.review(float(np.mean(estimates)))
                    estimates.clear()
                    if status != CONVERGED and plateau.is_reached(state.bound, state.parameters):
                        status = CONVERGED
                        cooling.hasten(done, batches * math.ceil(_SHARE_TO_COOL * done / batches))
                if done % batches == 0:
                    fit.evaluations += 1  # A pass counts as one evaluation.
                    fit.end_iteration()
                fit.show(done % batches / batches, state.bound if state.bound > -math.inf else None)
        fit.evaluate_pending()
        is_settled = status == CONVERGED or done >= _STEPS_TO_SETTLE
        stalled = "Stalled: the passes did not improve the bound"
        return Ending(status if fit.best.value > first_bound else stalled, is_settled)


class _Cooling:
    """The factor on Adam's and q(u)'s rates. It falls from half-way to the last step, ``end``."""

    def __init__(self, end: int) -> None:
        self.end, self._slope = end, 2 / end

    def at(self, step: int) -> float:
        return min(1.0, self._slope * (self.end - step) + _LAST_COOLING)

    def hasten(self, step: int, steps_left: int) -> None:
        """Falls the rest of the way within so many steps."""
        if step + steps_left < self.end:
            self.end, self._slope = step + steps_left, (self.at(step) - _LAST_COOLING) / steps_left


class _State:
    """The parameters, q(u) and the step sizes. ``batches`` is the number of steps in a pass."""

    def __init__(self, fit: Fit, batches: int, generator: np.random.Generator) -> None:
        self._fit, self._batches, objective = fit, batches, fit.objective
        self.parameters = parameters = fit.best.parameters.copy()
        self.bound = -math.inf  # as the latest steps estimate it
        self._last_sound = parameters.shared.copy()  # A failed step goes back to these.
        self._rate_scale, self._adam = 1.0, _Adam()
        self._spread = objective.data.moments(objective.inputs(parameters).mean, 1.0)[1]
        # q(u) starts from the rows of a few batches.
        count, share = len(objective.data.Y), min(1.0, _FIRST_BATCHES / batches)
        rows = np.sort(generator.permutation(count)[: math.ceil(share * count)])
        self._q_sums = objective.batch(rows).whitened_sums(parameters.batch(rows))

    def review(self, bound: float) -> None:
        """If the estimated bound has fallen, it halves Adam's rate and divides q(X)'s by √2."""
        has_risen, self.bound = bound > self.bound, bound
        self._rate_scale = min(1.0, self._rate_scale * (_RECOVERY if has_risen else 0.5))

    def try_step(self, rows: Indices, cooling: float) -> float:
        """Takes a step on these rows, and returns their estimate of the bound."""
        fit, here = self._fit, self.parameters.batch(rows)
        batch = fit.objective.batch(rows)
        try:
            found = batch.estimate(here, self._q_sums, self._batches, fit.constraints.wanted)
        except BAD_STEP as error:
            fit.count_failure(error)
            self.parameters.shared[:], self._rate_scale = self._last_sound, self._rate_scale / 2
            return self.bound
        self._last_sound = here.shared

        batch_size = batch.data.total_rows / self._batches
        q_rate = min(_INDUCING_RATE, batch_size / (_ROWS_A_POINT * len(here.Z))) * cooling
        self._q_sums = self._q_sums.toward(found.sums, max(q_rate, 1 / self._batches))
        prior, every, drows = batch.latent.prior, self.parameters.rows, found.gradients.rows
        if prior and every and here.rows and drows:
            longest = natural.longest_steps(here.rows, prior.variance)
            rate = _ROW_RATE * self._rate_scale**0.5
            moved = natural.natural_step(here.rows, drows, rate, longest)
            every.put(rows, fit.constraints.project_rows(here.rows, moved, rows))
        self._move_shared(found.gradients, _ADAM_RATE * cooling * self._rate_scale)
        return found.value

    def _move_shared(self, gradients: Parameters, rate: float) -> None:
        """Positive parameters move by a factor, and Z by a share of the kernel's lengthscales."""
        Z, theta, noise = self.parameters.Z, self.parameters.theta, self.parameters.noise
        dlog_theta, dlog_noise = theta * gradients.theta, noise * gradients.noise
        gradient = Parameters.of(None, gradients.Z, dlog_theta, dlog_noise)
        step = gradient.with_flat(rate * self._adam.direction(gradient.flat))
        kernel, project = self._fit.objective.template.at(theta), self._fit.constraints.project
        width = np.minimum(self._spread, shortest_lengthscales(kernel, Z.shape[1]))
        Z[:] = project("Z", Z, Z + width * step.Z)
        theta[:] = project("theta", theta, theta * np.exp(step.theta))
        noise[:] = project("noise", noise, noise * np.exp(step.noise))


class _Adam:
    """Adam's running averages (Kingma and Ba, 2015), with no epsilon, which would have units."""

    _BETA_1, _BETA_2 = 0.9, 0.99

    def __init__(self) -> None:
        self._mean, self._square, self._steps = np.zeros(1), np.zeros(1), 0

    def direction(self, gradient: Array) -> Array:
        """The next step at a rate of 1. Its entries are at most about 1."""
        self._steps += 1
        self._mean = self._mean + (1 - self._BETA_1) * (gradient - self._mean)
        self._square = self._square + (1 - self._BETA_2) * (gradient * gradient - self._square)
        typical = np.sqrt(self._square / (1 - self._BETA_2**self._steps))
        return self._mean / (1 - self._BETA_1**self._steps) / np.where(typical > 0, typical, 1.0)
