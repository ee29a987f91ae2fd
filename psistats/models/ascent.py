"""Climbs the bound a batch at a time.

The inducing variables and each row take natural steps. The kernel, Z and the noise take Adam's.
"""

import math
from collections.abc import Iterator

import numpy as np

from psistats.arrays import Array, Indices
from psistats.models import natural, start
from psistats.models.covariates import with_covariates
from psistats.models.kernel_parameters import reaches
from psistats.models.limits import Limits
from psistats.models.objective import Objective, Point, Slopes
from psistats.models.parameters import arrays_of
from psistats.models.uncollapsed import Whitened

_SHARED_RATE, _SUMS_RATE, _ROW_RATE = 0.03, 0.3, 0.7
_SLOPE_MEMORY, _SQUARE_MEMORY = 0.9, 0.99  # Adam's
_ROWS_A_POINT = 60  # that the running sums remember at the least, for each inducing point
_COOLEST = 0.02  # the rates fall to this share over the second half of the steps
_STEPS_COMPARED = 20  # at the least, before the bound is taken to have fallen
_RECOVERY = 1.2  # of the rates, each time that it has not


class Ascent:
    """It moves ``point``, whose rows it writes to. Entries of theta with equal ``ties`` are one."""

    def __init__(
        self, objective: Objective, point: Point, limits: Limits, ties: Indices, batch_size: int
    ) -> None:
        self._objective, self.point, self._limits, self._ties = objective, point, limits, ties
        self.batches = math.ceil(objective.data.total_rows / batch_size)  # in a pass
        self.bound = -math.inf  # as estimated from the latest steps
        self.failures, self.last_failure = 0, ""
        inputs = with_covariates(point.rows, objective.data.known.covariates)
        self._spread = start.moments(inputs.mean, objective.ranks)[1]
        self._caution = 1.0  # a factor on the rates, which falls when the bound does
        self._slope, self._square, self._steps = np.zeros(1), np.zeros(1), 0  # Adam's averages

    def run(self, passes: int, generator: np.random.Generator) -> Iterator[int]:
        """It yields the number of steps taken after each. A pass has ``batches`` of them."""
        count, steps, values = len(self.point.rows.mean), 0, []
        self._sums = self._first_sums(generator)
        self._sound = self.point
        for _ in range(passes):
            for rows in np.array_split(generator.permutation(count), self.batches):
                steps += 1
                cooling = min(1.0, 2 * (1 - steps / (passes * self.batches)) + _COOLEST)
                values.append(self._try_step(np.sort(rows), cooling))
                if steps % self.batches == 0 and len(values) >= _STEPS_COMPARED:
                    self._review(float(np.mean(values)))
                    values.clear()
                yield steps

    def agreed_point(self) -> Point:
        """With rank 0's shared parameters, as unlike processors may round differently."""
        shared = self._objective.ranks.first(self.point[:3])
        return Point(*shared, self.point.rows)

    def _first_sums(self, generator: np.random.Generator) -> Whitened:
        count, share = len(self.point.rows.mean), min(1.0, 3 / self.batches)
        rows = np.sort(generator.permutation(count)[: math.ceil(share * count)])
        scale = self._objective.data.total_rows / float(self._objective.ranks.sum(len(rows))[0])
        return self._objective.batch(rows).whitened_sums(self._at(rows), scale)

    def _at(self, rows: Indices) -> Point:
        return self.point._replace(rows=self.point.rows.cut(rows))

    def _review(self, bound: float) -> None:
        has_fallen = not bound > self.bound
        self._caution = self._caution / 2 if has_fallen else min(1.0, _RECOVERY * self._caution)
        self.bound = bound

    def _try_step(self, rows: Indices, cooling: float) -> float:
        try:
            with self._objective.ranks.together():
                return self._step(rows, cooling)
        except ValueError as error:  # a failed factorisation, or a parameter out of its range
            self.failures, self.last_failure = self.failures + 1, str(error)
            self.point, self._caution = self._sound, self._caution / 2
            return self.bound

    def _step(self, rows: Indices, cooling: float) -> float:
        batch, here = self._objective.batch(rows), self._at(rows)
        found = batch.estimate(here, self._sums, self.batches, self._limits.fixed)
        self._sound = self.point
        total = self._objective.data.total_rows
        share = min(_SUMS_RATE, total / self.batches / (_ROWS_A_POINT * len(here.Z))) * cooling
        self._sums = self._sums.toward(found.sums, max(share, 1 / self.batches))
        if batch.prior and found.slopes.rows:
            rate = _ROW_RATE * self._caution**0.5
            reach = natural.reach(here.rows, batch.prior.variance)
            moved = natural.stepped(here.rows, found.slopes.rows, rate, reach)
            moved = self._limits.applied_to_rows(here.rows, moved, rows)
            for every, some in zip(arrays_of(self.point.rows), arrays_of(moved), strict=True):
                every[rows] = some
        self._move_shared(found.slopes, _SHARED_RATE * cooling * self._caution)
        return found.value

    def _move_shared(self, slopes: Slopes, rate: float) -> None:
        """Positive parameters move by a factor, and Z by a share of the kernel's width."""
        kernel, Z, noise, rows = self.point
        theta = kernel.flatten(Z.shape[1])[1]
        dtheta = np.bincount(self._ties, slopes.theta)[self._ties]
        slope = np.concatenate([theta * dtheta, noise * slopes.noise, slopes.Z.ravel()])
        of_theta, of_noise, of_Z = np.split(rate * self._adam(slope), [len(theta), -Z.size])
        width = np.minimum(self._spread, reaches(kernel, Z.shape[1]))
        Z = self._limits.applied("Z", Z, Z + width * of_Z.reshape(Z.shape))
        noise = self._limits.applied("noise", noise, noise * np.exp(of_noise))
        theta = self._limits.applied("theta", theta, theta * np.exp(of_theta))
        self.point = Point(kernel.with_theta(theta), Z, noise, rows)

    def _adam(self, slope: Array) -> Array:
        """A direction whose entries are at most about 1, in whatever units the slopes are."""
        self._steps += 1
        self._slope = self._slope + (1 - _SLOPE_MEMORY) * (slope - self._slope)
        self._square = self._square + (1 - _SQUARE_MEMORY) * (slope * slope - self._square)
        typical = np.sqrt(self._square / (1 - _SQUARE_MEMORY**self._steps))
        return self._slope / (1 - _SLOPE_MEMORY**self._steps) / np.where(typical > 0, typical, 1.0)
