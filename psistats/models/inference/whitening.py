"""The sums of psi-statistics in a form whose rounding Kuu⁻¹ magnifies far less.

A row's psi2 is psi1ᵀ psi1 plus the covariance of k(Z, x), which in a fitted model is the far
smaller part. So each row's psi1 is whitened first, to φ = L⁻¹ psi1ᵀ, and the bound takes

    A = Σ φ φᵀ + L⁻¹ (Σ covariance) L⁻ᵀ.

That is slower than a sum of psi2, so it is done only where `rounding_matters`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.models.data.observations import LazyRows, Observations
from psistats.models.inference.jitter import EPSILON, KuuFactor
from psistats.models.inference.sums import RowSums, Sums, Task
from psistats.program.arguments import ROWS, SUMS, Arguments, Outputs, Statistics
from psistats.system.memory import Memory, floats

_NATS_IN_ALL = 1e-3  # The bound may be off by this much, however few values Y has.


def rounding_matters(factor: KuuFactor, noise: Array, data: Observations, allowed: float) -> bool:
    """Whether the rounding of psi2 as a whole could cost over ``allowed`` nats for each value.

    It estimates the error of Σ β tr A, as if each row's psi2 were as large as Kuu allows.
    """
    variances = np.sum(factor.L**2, axis=1)
    magnification = np.linalg.norm(variances * np.sum(factor.inverse**2, axis=0))
    error = EPSILON * np.sum(data.totals.weights / noise) * variances.mean() * magnification
    return bool(error > max(_NATS_IN_ALL, allowed * data.count))


class WhiteningSums(RowSums):
    """`RowSums` whose `Sums` have ``squares``, and are whitened by this ``factor``."""

    def __init__(self, task: Task, factor: KuuFactor) -> None:
        (points, _), patterns = task.Z.shape, len(task.data.pattern_sizes)
        self._factor = factor
        own = Memory(floats((2 * patterns + 3) * points**2), floats(6 * points + 2 * patterns))
        task = task._replace(reserved=task.reserved.plus(own), keeps_data=False)
        psi2 = None if task.is_certain else SUMS
        outputs = Outputs(psi1=ROWS, psi2=psi2, certain=task.is_certain, covariance=True)
        super().__init__(task, outputs)
        # The backward pass needs each block's psi1 before it starts on that block.
        self._for_psi1 = Arguments.of(self.kernel, task.Z, task.inputs)
        only_psi1 = outputs._replace(psi0=False, psi2=None, covariance=False)
        self._psi1 = task.engine.with_options(direct=False).program(
            self._for_psi1, only_psi1, warns=False
        )

    def _zeros(self) -> Sums:
        sums = super()._zeros()
        return sums._replace(squares=np.zeros(sums.psi2.shape))

    def _add(self, block: slice, part: Statistics, sums: Sums) -> None:
        features = part.psi1[:, 0] @ self._factor.inverse_T
        psi1 = self._data.values[block].T @ features
        psi2 = 0.0 if part.psi2 is None else part.psi2
        super()._add(block, Statistics(part.psi0, psi1[:, None], psi2), sums)
        patterns = self._patterns(block)
        weighted = patterns.scales * features
        whole = weighted.T @ features
        for square, (rows, is_complement) in zip(sums.squares, patterns, strict=True):
            some = weighted[rows].T @ features[rows]
            square += whole - some if is_complement else some

    def _upstream(self, dsums: Sums) -> Statistics:
        def dpsi1(block: slice) -> Array:
            psi1 = self._psi1.forward(self._for_psi1.cut(block))[0].psi1
            features = psi1[:, 0] @ self._factor.inverse_T
            linear = self._data.values[block] @ dsums.Y_psi1
            quadratic = self._patterns(block).times(features, dsums.squares)
            return ((linear + 2 * quadratic) @ self._factor.inverse)[:, None]

        by_block = LazyRows(dpsi1, (len(self._data.Y), len(self._factor.L)))
        dcovariance = None if self.task.is_certain else dsums.psi2
        return Statistics(super()._upstream(dsums).psi0, by_block, dcovariance)

    def _patterns(self, block: slice) -> "Patterns":
        weights, count = self._data.weights, block.stop - block.start
        return Patterns(np.ones((count, 1)) if weights is None else weights[block])


class Patterns:
    """Which of a block's rows each pattern of gaps has, from their ``weights`` (n, K).

    A pattern that lacks a few rows is treated as all rows less those, unless they weigh the more.
    """

    def __init__(self, weights: Array) -> None:
        self.scales = weights.max(axis=1, keepdims=True)  # A row's weights are 0 or this.
        self._are_complements = 2 * weights.sum(axis=0) >= self.scales.sum()
        self._listed = self._are_complements[:, None] != (weights > 0).T

    def __iter__(self) -> Iterator[tuple[Any, bool]]:
        """Yields each pattern's rows or those that it lacks, and whether it is the latter."""
        return zip(map(np.flatnonzero, self._listed), self._are_complements, strict=True)

    def times(self, features: Array, matrices: Array) -> Array:
        """(n, M): each row's features times the weighted sum of its patterns' ``matrices``."""
        found = features @ np.tensordot(self._are_complements, matrices, 1)
        for matrix, (rows, is_complement) in zip(matrices, self, strict=True):
            found[rows] += features[rows] @ matrix * (-1 if is_complement else 1)
        return self.scales * found
