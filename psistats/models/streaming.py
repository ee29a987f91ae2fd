"""The sums over rows that the bound needs, and their gradients, a block of rows at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.covariances.base import Kernel
from psistats.expectations.graph import Memory
from psistats.models import residence
from psistats.models.covariates import with_covariates
from psistats.models.observations import Observations
from psistats.program.arguments import (
    ROW_GRADIENTS,
    STATISTICS,
    SUMS,
    USUAL_GRADIENTS,
    Arguments,
    Gradients,
    Outputs,
    Statistics,
)
from psistats.program.loop import Consumer, Saved
from psistats.psicomp import PSICOMP
from psistats.rows import Rows, blocks

_SMALL_OBJECTS = 2**15  # numbers allowed for Python's own objects and NumPy's buffers
_GRADIENTS = len(Gradients._fields)  # in a single pass, the statistics follow them
_BY_ROW = ROW_GRADIENTS | {"psi1_weights", "psi2_weights"}


class Sums(NamedTuple):
    """Over the observed entries of Y; or the gradients with respect to those sums."""

    psi0: Array  # (K,), over the rows of each pattern
    psi1: Array  # (D, M): Yᵀ psi1
    psi2: Array  # (K, M, M), likewise


class Stream:
    """One rank's rows at given parameters. The memory limit must also hold ``reserved`` numbers."""

    def __init__(
        self,
        psicomp: PSICOMP,
        kernel: Kernel,
        Z: Array,
        rows: Rows,
        data: Observations,
        reserved: int,
        certain: bool = False,
        unused: frozenset[str] = frozenset(),
        by_row: bool = False,
    ) -> None:
        weights = np.ones((len(rows.mean), 1)) if by_row and data.weights is None else data.weights
        inputs = with_covariates(rows, data.known.covariates)
        self._data, self._arguments = data, Arguments.of(kernel, Z, inputs, data.values, weights)
        self._program = psicomp._program(self._arguments, Outputs(psi1=SUMS, certain=certain))
        mixture = self._program.formulas.mixture
        # Kuu must come from the kernel whose statistics these are, or a fit could climb the gap.
        self.kernel = kernel = mixture.kernel(kernel, self._arguments.theta) if mixture else kernel
        self._saved: Saved | None = None
        self._unused = unused  # gradients that may be left at 0
        self.blocks: list[slice] = []  # of the latest gradients
        sums = len(Z) * (len(data.pattern) + len(data.pattern_sizes) * len(Z))
        Kuu = (10 + 2 * len(kernel.leaves())) * len(Z) * sum(Z.shape)  # and its gradient's arrays
        # A row needs room for its KL term.
        for_a_row = 4 + 7 * Z.shape[1] + data.entries_read
        self._memory = Memory(reserved + sums + Kuu + _SMALL_OBJECTS, for_a_row)
        if self._program.options.settings.memory_limit:  # refused now, before any memory is taken
            wanted = _BY_ROW | {STATISTICS} if by_row else USUAL_GRADIENTS
            self._program.plan(self._arguments, 1, self._memory, wanted)
        self._on_gpu: tuple[Arguments, Memory] | None = None

    def sums(self) -> Sums:
        return self._run(self._sums)

    def vjp(self, upstream: Sums, drows: Rows | None) -> tuple[Array, Array]:
        """The gradients for the kernel's parameters and Z. Those for rows overwrite ``drows``."""
        return self._run(self._backward, upstream, drows, False)[1:]

    def Kuu(self) -> Array:
        return self.kernel.covariance(self._arguments.Z, None)

    def Kuu_vjp(self, dKuu: Array, dZ: Array) -> Array:
        """The gradient for the given kernel's parameters. It adds to ``dZ``."""
        dtheta = self.kernel.covariance_vjp(dKuu, self._arguments.Z, None, dZ, dZ)
        mixture = self._program.formulas.mixture
        return mixture.vjp(self._arguments.theta, dtheta) if mixture else dtheta

    def single_pass(self, upstream: Sums, drows: Rows | None) -> tuple[Sums, Array, Array]:
        """`sums` and `vjp` at once."""
        if self._program.options.settings.memory_limit:  # two passes hold less at once
            return self.sums(), *self.vjp(upstream, drows)
        return self._run(self._backward, upstream, drows, True)

    def by_row(self, upstream: Sums, drows: Rows) -> Array:
        """(N,): each row's part of the sums' product with ``upstream``. It fills ``drows``.

        The stream must have been built for this.
        """
        data, weights = self._data, self._arguments.psi2_weights
        assert weights is not None
        given, parts = self._by_statistic(upstream), np.empty(len(drows.mean))

        def take(block: slice, results: list[Any]) -> None:
            part, psi0 = Gradients(*results[:_GRADIENTS]), results[_GRADIENTS]
            self._take_rows(block, part, drows)
            # The sums are linear in their weights.
            parts[block] = given.psi0[block] * psi0
            parts[block] += np.einsum("nd,nd->n", part.psi1_weights, data.values[block])
            parts[block] += np.einsum("nk,nk->n", part.psi2_weights, weights[block])

        self._program.single_pass(self._arguments, given, _BY_ROW, Consumer(take, self._memory))
        return parts

    def _run(self, method: Callable[..., Any], *given: Any) -> Any:
        """With the rows on the GPU, if one is in use and has room for them."""
        try:
            self._on_gpu = self._on_gpu or residence.move_in(
                self._program, self._arguments, self._data, self._memory
            )
            if self._on_gpu:
                return method(*self._on_gpu, *given)
        except MemoryError as error:
            self._on_gpu = None
            residence.move_out(self._data, error)
        if self._program.options.direct:  # which sends all rows to the device at once
            return method(self._arguments.cut(slice(None)), self._memory, *given)
        return method(self._arguments, self._memory, *given)

    def _sums(self, arguments: Arguments, memory: Memory) -> Sums:
        totals, take = self._sums_taker()
        self._saved = self._program.forward(arguments, True, Consumer(take, memory))[1]
        return totals

    def _backward(
        self, arguments: Arguments, memory: Memory, upstream: Sums, drows: Rows | None, sums: bool
    ) -> tuple[Sums | None, Array, Array]:
        dtheta, dZ = np.zeros(arguments.theta.shape), np.zeros(arguments.Z.shape)
        totals, take_sums = self._sums_taker() if sums else (None, None)
        self.blocks = []

        def take(block: slice, results: list[Any]) -> None:
            part = Gradients(*results[:_GRADIENTS])
            for total, gradient in (dtheta, part.theta), (dZ, part.Z):
                total += 0.0 if gradient is None else gradient
            self._take_rows(block, part, drows)
            if take_sums:
                take_sums(block, results[_GRADIENTS:])

        wanted = (USUAL_GRADIENTS if drows else USUAL_GRADIENTS - ROW_GRADIENTS) - self._unused
        given, consumer = self._by_statistic(upstream), Consumer(take, memory)
        if sums:
            self._program.single_pass(arguments, given, wanted, consumer)
        else:
            self._program.backward(arguments, given, wanted, self._saved, consumer)
        return totals, dtheta, dZ

    def _sums_taker(self) -> tuple[Sums, Callable[[slice, list[Any]], None]]:
        points, data = len(self._arguments.Z), self._data
        patterns, weights = len(data.pattern_sizes), data.weights
        shapes = (patterns,), (len(data.pattern), points), (patterns, points, points)
        totals = Sums(*(np.zeros(shape) for shape in shapes))

        def take(block: slice, part: list[Any]) -> None:
            totals.psi0[...] += part[0].sum() if weights is None else part[0] @ weights[block]
            totals.psi1[...] += part[1][:, 0]
            totals.psi2[...] += part[2]

        return totals, take

    def _take_rows(self, block: slice, part: Gradients, drows: Rows | None) -> None:
        self.blocks.append(block)
        for target, gradient in zip(drows or (), part[3:], strict=False):
            if target is not None:
                target[block] = 0.0 if gradient is None else gradient[:, : target.shape[1]]

    def _by_statistic(self, upstream: Sums) -> Statistics:
        weights, dpsi0 = self._data.weights, np.full(len(self._data.Y), upstream.psi0[0])
        if weights is not None:
            for block in blocks(len(dpsi0), 1 + _SMALL_OBJECTS // 4 // len(self._data.pattern)):
                dpsi0[block] = weights[block] @ upstream.psi0
        return Statistics(dpsi0, upstream.psi1[:, None], upstream.psi2)
