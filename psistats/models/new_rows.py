"""Finds the latent points of new rows, while the fitted Gaussian process stays as it is."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from psistats.arrays import Array, Indices
from psistats.errors import MemoryLimitError
from psistats.models.bound import Bound
from psistats.models.objective import Objective, Point
from psistats.models.observations import Observations
from psistats.models.parameters import arrays_of, centres
from psistats.models.ranks import Ranks
from psistats.models.row_ascent import climb, entries_for_a_row
from psistats.models.streaming import Sums
from psistats.prediction.process import solve
from psistats.rows import Rows, blocks

_ROOM = 2**26  # bytes, in the place of a limit that is higher or not set


class Fitted(NamedTuple):
    """A model's objective, its parameters, and the bound there."""

    objective: Objective
    point: Point
    bound: Bound

    def place(
        self, Y: Array, landmarks: Rows, predict: Callable[[Array], Array], max_iters: int
    ) -> Rows:
        """Each row of ``Y`` climbs from the one of ``landmarks`` whose prediction is nearest."""
        placed = landmarks.cut(np.zeros(len(Y), dtype=np.intp))
        size = max(1, self._room // 4 // self._entries_for_a_row(Y))
        pending = blocks(len(Y), size)[::-1]
        while pending:
            block = pending.pop()
            try:
                found = self._place_block(Y[block], landmarks, predict, max_iters)
            except MemoryLimitError:  # fewer rows have fewer patterns of gaps
                if (middle := (block.start + block.stop) // 2) == block.start:
                    raise
                pending += [slice(middle, block.stop), slice(block.start, middle)]
                continue
            for target, array in zip(arrays_of(placed), arrays_of(found), strict=True):
                target[block] = array
        return placed

    @property
    def _room(self) -> int:
        return min(self.objective.psicomp._options.settings.memory_limit or _ROOM, _ROOM) // 8

    def _entries_for_a_row(self, Y: Array) -> int:
        return entries_for_a_row(self.point.Z.shape[1]) + 4 * Y.shape[1]

    def _place_block(
        self, Y: Array, landmarks: Rows, predict: Callable[[Array], Array], max_iters: int
    ) -> Rows:
        data = Observations(Y, self.objective.data.offset, Ranks())
        reserved = len(self.point.Z) ** 2 * (max(2, len(data.pattern_sizes)) + 5)
        reserved += len(Y) * self._entries_for_a_row(Y)
        objective = self.objective._replace(data=data, ranks=Ranks())
        any_rows = landmarks.cut(np.zeros(len(Y), dtype=np.intp))
        objective.stream(self.point._replace(rows=any_rows), reserved, by_row=True)  # may refuse
        first = landmarks.cut(_nearest(Y, centres(landmarks), predict, self._room))
        return climb(first, self._evaluator(objective, reserved), max_iters)

    def _evaluator(
        self, objective: Objective, reserved: int
    ) -> Callable[[Indices, Rows], tuple[Array, Rows]]:
        upstream, prior = self._upstream(objective.data), objective.prior
        assert prior is not None

        def evaluate(which: Indices, rows: Rows) -> tuple[Array, Rows]:
            point = self.point._replace(rows=rows)
            stream = objective.batch(which).stream(point, reserved, by_row=True)
            drows = rows.zeros()
            return stream.by_row(upstream, drows) - prior.divergences(rows, drows), drows

        return evaluate

    def _upstream(self, new: Observations) -> Sums:
        """The new rows' expected log likelihood is linear in their sums, with these factors."""
        bound, trained = self.bound, self.objective.data
        precision, weights = -2 * bound.dsums.psi0, bound.woodbury_vector
        psi2 = np.empty((len(new.pattern_sizes), len(weights), len(weights)))
        whitener = solve(bound.factor, np.eye(len(weights)))
        for pattern in range(len(psi2)):
            columns = new.pattern == pattern
            counts = np.bincount(trained.pattern[columns], minlength=len(bound.cores))
            inverse = whitener.T @ np.tensordot(counts, bound.cores, 1) @ whitener
            outer = weights[:, columns] @ weights[:, columns].T
            psi2[pattern] = precision / 2 * (inverse - outer)
        return bound.dsums._replace(psi2=psi2)


def _nearest(Y: Array, candidates: Array, predict: Callable[[Array], Array], room: int) -> Indices:
    """(N,): for each row, the one of ``candidates`` (C, Q) whose prediction is closest."""
    found, least = np.zeros(len(Y), dtype=np.intp), np.full(len(Y), np.inf)
    # Six arrays of a block by D and four of a block by a block, in a quarter of the room.
    size = max(1, min(room // 40 // Y.shape[1], math.isqrt(room // 40)))
    centre = predict(candidates[:1])  # the squares are expanded, so the values must be small
    for some in blocks(len(candidates), size):
        centred = (predict(candidates[some]) - centre).T
        for block in blocks(len(Y), size):
            observed = ~np.isnan(Y[block])
            rows = np.where(observed, Y[block] - centre, 0)
            distances = observed @ centred**2 - 2 * rows @ centred
            is_nearer = distances.min(axis=1) < least[block]
            found[block][is_nearer] = some.start + distances.argmin(axis=1)[is_nearer]
            least[block] = np.minimum(least[block], distances.min(axis=1))
    return found
