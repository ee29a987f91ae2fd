"""Finds the latent points of new rows, while the fitted Gaussian process stays as it is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array, Indices
from psistats.errors import MemoryLimitError
from psistats.models import natural
from psistats.models.landmarks import Landmarks
from psistats.models.objective import Objective, Point
from psistats.models.observations import Known, Observations
from psistats.models.parameters import arrays_of
from psistats.models.priors import Prior
from psistats.models.ranks import Ranks
from psistats.models.row_ascent import climb, entries_for_a_row
from psistats.models.streaming import Sums
from psistats.prediction.process import Process
from psistats.psicomp import PSICOMP
from psistats.rows import Rows, blocks

_ROOM = 2**26  # bytes, in the place of a limit that is higher or not set
_ROUNDING = 4e-15  # of an entry of psi2, as a share of the largest that it can be


def room_of(psicomp: PSICOMP) -> int:
    """How many numbers the work on new rows may hold."""
    return min(psicomp._options.settings.memory_limit or _ROOM, _ROOM) // 8


class NewRows(NamedTuple):
    """Their outputs, with NaN for the gaps, and all else that is known of them."""

    Y: Array
    known: Known
    prior: Prior  # by row

    def cut(self, rows: Any) -> "NewRows":
        return NewRows(self.Y[rows], self.known.cut(rows), self.prior.cut(rows))


class Fitted(NamedTuple):
    """A model's objective, its parameters, the process there, and some of its rows' inputs."""

    objective: Objective
    point: Point
    process: Process
    landmarks: Landmarks

    def place(self, new: NewRows, max_iters: int) -> Rows:
        """Each row climbs from the landmark that suits it best."""
        placed = self._starts(np.zeros(len(new.Y), dtype=np.intp), new.prior)
        pending = blocks(len(new.Y), self.rows_at_once(self._entries_for_a_row))[::-1]
        while pending:
            block = pending.pop()
            try:
                found = self._place_block(new.cut(block), max_iters)
            except MemoryLimitError:  # fewer rows have fewer patterns of gaps
                if (middle := (block.start + block.stop) // 2) == block.start:
                    raise
                pending += [slice(middle, block.stop), slice(block.start, middle)]
                continue
            for target, array in zip(arrays_of(placed), arrays_of(found), strict=True):
                target[block] = array
        return placed

    def means(self, X: Array) -> Array:
        """(N, D): the predictions at certain inputs (N, Q + C), without their variances' cost."""
        process, offset = self.process, self.objective.data.offset
        return process.kernel.covariance(X, process.Z) @ process.weights + offset

    def noise(self, known: Known) -> Array:
        """The noise variances of some rows, which broadcast to (N, D)."""
        return self.point.noise * (1.0 if known.noise_scale is None else known.noise_scale[:, None])

    def rows_at_once(self, entries: int) -> int:
        """How many rows of so many ``entries`` fit in a quarter of the room, or else 1."""
        return max(1, room_of(self.objective.psicomp) // 4 // entries)

    def require_room(self, entries: int) -> None:
        """Raise unless one such row fits in a quarter of the memory limit."""
        limit = self.objective.psicomp._options.settings.memory_limit
        if limit and limit < 32 * entries:
            raise MemoryLimitError(limit, 32 * entries)

    @property
    def columns(self) -> int:
        """Q, without the covariates."""
        return self.point.rows.mean.shape[1]

    @property
    def _entries_for_a_row(self) -> int:
        return entries_for_a_row(self.point.Z.shape[1]) + 4 * self.process.outputs

    def _starts(self, chosen: Indices, prior: Prior) -> Rows:
        mean, variance, on = self.landmarks.rows.cut(np.s_[chosen, : self.columns])
        # Either the landmark or the new row may have entries that are known.
        variance = np.where(variance > 0, np.minimum(variance, prior.variance), prior.variance)
        return Rows(np.where(prior.is_known, prior.mean, mean), variance, on)

    def _place_block(self, new: NewRows, max_iters: int) -> Rows:
        data = Observations(new.Y, self.objective.data.offset, new.known, Ranks())
        reserved = len(self.point.Z) ** 2 * (max(2, len(data.pattern_sizes)) + 5)
        reserved += len(new.Y) * self._entries_for_a_row
        objective = self.objective._replace(data=data, prior=new.prior, ranks=Ranks())
        any_rows = self._starts(np.zeros(len(new.Y), dtype=np.intp), new.prior)
        objective.stream(self.point._replace(rows=any_rows), reserved, by_row=True)  # may refuse
        first = self._starts(self.landmarks.likeliest(*new, 1)[:, 0], new.prior)
        longest = natural.reach(first, new.prior.variance)
        upstream = self._upstream(data)
        evaluate = self._evaluator(objective, upstream, reserved)
        return climb(first, evaluate, longest, self._rounding(data, upstream), max_iters)

    def _rounding(self, data: Observations, upstream: Sums) -> Array:
        """(N,): the likely error of each row's value, which is mostly that of its psi2."""
        size = self.process.kernel.diagonal(self.process.Z).max() ** 2
        by_pattern = _ROUNDING * size * np.array([np.linalg.norm(each) for each in upstream.psi2])
        weights = np.ones((len(data.Y), 1)) if data.weights is None else data.weights[:]
        return weights @ by_pattern

    def _evaluator(
        self, objective: Objective, upstream: Sums, reserved: int
    ) -> Callable[[Indices, Rows], tuple[Array, Rows]]:
        def evaluate(which: Indices, rows: Rows) -> tuple[Array, Rows]:
            batch, drows = objective.batch(which), rows.zeros()
            assert batch.prior is not None
            stream = batch.stream(self.point._replace(rows=rows), reserved, by_row=True)
            return stream.by_row(upstream, drows) - batch.prior.divergences(rows, drows), drows

        return evaluate

    def _upstream(self, new: Observations) -> Sums:
        """The new rows' expected log likelihood is linear in their sums, with these factors."""
        process, beta = self.process, np.broadcast_to(1 / self.point.noise, new.pattern.shape)
        assert process.cores is not None
        psi2 = np.empty((len(new.pattern_sizes), process.points, process.points))
        whitener, scaled = process.whiten(np.eye(process.points)), beta * process.weights
        for pattern in range(len(psi2)):
            columns = new.pattern == pattern
            shares = np.bincount(process.matrix_of[columns], beta[columns])
            core = sum(shares[number] * process.cores[number] for number in np.flatnonzero(shares))
            outer = scaled[:, columns] @ process.weights[:, columns].T
            psi2[pattern] = (whitener.T @ core @ whitener - outer) / 2
        return Sums(-np.bincount(new.pattern, beta) / 2, scaled.T.copy(), psi2)
