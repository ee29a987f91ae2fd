"""The sums of psi-statistics that the bound needs, and their gradients, in blocks of rows."""

from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.backends.device import MIXED
from psistats.covariances.base import Kernel
from psistats.engine import Engine
from psistats.models.data.observations import Observations
from psistats.program.arguments import (
    ROW_GRADIENTS,
    SUMS,
    USUAL_GRADIENTS,
    Arguments,
    Gradients,
    Outputs,
    Results,
    Statistics,
)
from psistats.program.loop import Consumer, Saved
from psistats.program.residence import Residence
from psistats.rows import Rows, blocks
from psistats.system.memory import OVERHEAD, Memory, floats


class Sums(NamedTuple):
    """Sums over the rows where Y is observed, each weighted by 1 / noise scale; or gradients.

    With ``squares`` they are those of `whitening`: ``Y_psi1`` is whitened, and ``psi2`` holds only
    the covariances.
    """

    psi0: Array  # (K,), over the rows that have each pattern's columns
    Y_psi1: Array  # (D, M): Yᵀ psi1
    psi2: Array  # (K, M, M), over the same rows as psi0
    squares: Any = None  # (K, M, M): Σ φ φᵀ, where φ is a row's whitened psi1

    def arrays(self) -> list[Array]:
        return [array for array in self if array is not None]


class Task(NamedTuple):
    """The sums to take, over this process's rows of ``data`` with these ``inputs`` (N, Q + C)."""

    engine: Engine
    kernel: Kernel
    Z: Array
    inputs: Rows
    data: Observations
    is_certain: bool
    reserved: Memory  # the caller's own, which counts against the limit
    keeps_data: bool = True  # whether Y should stay on a GPU, which pays if it is read again


class RowSums:
    """Computes the `Sums` of a `Task`, with psi2 as a whole unless a subclass has other outputs."""

    def __init__(self, task: Task, outputs: Outputs | None = None) -> None:
        self.task, self._data = task, task.data
        engine, kernel, Z, data = task.engine, task.kernel, task.Z, task.data
        if engine.options.direct and not task.keeps_data:  # It would send all the rows there.
            engine = engine.with_options(direct=False, gpu_only=True)
        outputs = outputs or Outputs(psi1=SUMS, certain=task.is_certain)
        values = data.values if outputs.psi1 == SUMS else None
        self._arguments = Arguments.of(kernel, Z, task.inputs, values, data.weights)
        self._program = engine.program(self._arguments, outputs)
        self._mixture = mixture = self._program.formulas.mixture
        # If a mixture of RBFs stands in for the kernel, Kuu must come from that mixture too.
        # Otherwise a fit could raise the bound by widening the difference between the two.
        self.kernel = kernel = mixture.kernel(kernel, self._arguments.theta) if mixture else kernel
        self._saved: Saved | None = None
        self._is_limited = bool(engine.budget.limit)
        self.blocks: list[slice] = []  # The latest gradients were taken in these blocks of rows.
        of_sums = len(Z) * (len(data.pattern) + len(data.pattern_sizes) * len(Z))
        of_Kuu = (10 + 2 * len(kernel.leaves())) * len(Z) * sum(Z.shape)
        of_kl = 4 + 7 * Z.shape[1]
        fixed = floats(of_sums + of_Kuu) + 4 * OVERHEAD
        memory = task.reserved.plus(Memory(fixed, floats(of_kl) + data.bytes_to_read_a_row))
        if self._is_limited:  # Planning refuses a limit that is too low, before memory is taken.
            self._program.plan(self._arguments, caller=memory)
        self._memory = memory
        # On a GPU this keeps Y on the device between evaluations. Otherwise it does nothing.
        owner = data if task.keeps_data else None
        self._residence = Residence(self._program, self._arguments, memory, owner)

    @property
    def is_mixed(self) -> bool:
        """Whether the sums are computed in mixed precision."""
        count = len(self._data.Y)
        return count > 0 and self._program.precision(self._program.dispatch(count, ())[0]) == MIXED

    def filling_rows(self, most: int) -> int:
        """The rows that fill the GPU, up to ``most``, or 0 if such a batch would not run on one."""
        if not (gpu := self._program.gpu(len(self._data.Y))):
            return 0
        rows = min(gpu.filling_rows, most)
        return rows if self._program.gpu(rows) else 0

    def forward(self) -> Sums:
        return self._residence.run(self._forward)

    def backward(self, dsums: Sums, drows: Rows | None, wanted: frozenset[str]) -> Gradients:
        """The gradients for theta and Z. Those for the rows are written to ``drows``.

        Those that are not ``wanted`` are left at 0.
        """
        return self._residence.run(
            lambda arguments, memory: self._backward(arguments, memory, dsums, drows, wanted, None)
        )

    def single_pass(
        self, dsums: Sums, drows: Rows | None, wanted: frozenset[str]
    ) -> tuple[Sums, Gradients]:
        """`forward` and `backward` at once, for a caller that knows ``dsums`` beforehand."""
        if self._is_limited:  # Two passes hold less at a time.
            return self.forward(), self.backward(dsums, drows, wanted)

        def both(arguments: Arguments, memory: Memory) -> tuple[Sums, Gradients]:
            sums = self._zeros()
            return sums, self._backward(arguments, memory, dsums, drows, wanted, sums)

        return self._residence.run(both)

    def Kuu(self) -> Array:
        return self.kernel.covariance(self._arguments.Z, None)

    def add_Kuu_gradients(self, dKuu: Array, into: Gradients) -> None:
        """Carries the gradient for Kuu back to theta and Z."""
        dtheta = self.kernel.covariance_vjp(dKuu, self._arguments.Z, None, into.Z, into.Z)
        mixture = self._mixture
        into.theta[...] += mixture.vjp(self._arguments.theta, dtheta) if mixture else dtheta

    def _forward(self, arguments: Arguments, memory: Memory) -> Sums:
        sums = self._zeros()
        consumer = Consumer(lambda block, found: self._add(block, found.statistics, sums), memory)
        _, self._saved = self._program.forward(arguments, keep=True, consumer=consumer)
        return sums

    def _backward(
        self,
        arguments: Arguments,
        memory: Memory,
        dsums: Sums,
        drows: Rows | None,
        wanted: frozenset[str],
        sums: Sums | None,
    ) -> Gradients:
        """With ``sums``, the same pass adds the statistics to them."""
        shared = Gradients(theta=np.zeros(arguments.theta.shape), Z=np.zeros(arguments.Z.shape))
        self.blocks = []

        def take(block: slice, results: Results) -> None:
            gradients, statistics = results.gradients, results.statistics
            for total, part in (shared.theta, gradients.theta), (shared.Z, gradients.Z):
                total += 0.0 if part is None else part
            self.blocks.append(block)
            put_row_gradients(gradients, drows, block)
            if sums:
                self._add(block, statistics, sums)

        wanted &= USUAL_GRADIENTS if drows else USUAL_GRADIENTS - ROW_GRADIENTS
        upstream, consumer = self._upstream(dsums), Consumer(take, memory)
        if sums:
            self._program.single_pass(arguments, upstream, wanted, consumer)
        else:
            self._program.backward(arguments, upstream, wanted, self._saved, consumer)
        return shared

    def _zeros(self) -> Sums:
        points, patterns = len(self._arguments.Z), len(self._data.pattern_sizes)
        psi1 = np.zeros((len(self._data.pattern), points))
        return Sums(np.zeros(patterns), psi1, np.zeros((patterns, points, points)))

    def _add(self, block: slice, part: Statistics, sums: Sums) -> None:
        weights = self._data.weights
        sums.psi0[...] += part.psi0.sum() if weights is None else part.psi0 @ weights[block]
        sums.Y_psi1[...] += part.psi1[:, 0]
        sums.psi2[...] += part.psi2

    def _upstream(self, dsums: Sums) -> Statistics:
        """The same gradients in the shapes of a program's results, where psi0 is by row."""
        weights, dpsi0 = self._data.weights, np.full(len(self._data.Y), dsums.psi0[0])
        if weights is not None:
            for block in blocks(len(dpsi0), 1 + OVERHEAD // floats(len(self._data.pattern))):
                dpsi0[block] = weights[block] @ dsums.psi0
        return Statistics(dpsi0, dsums.Y_psi1[:, None], dsums.psi2)


def put_row_gradients(gradients: Gradients, drows: Rows | None, block: slice) -> None:
    """Writes a block's gradients for q(X) to their place in ``drows``."""
    for name, target in drows.arrays().items() if drows else ():
        found = getattr(gradients, name)  # Its further columns are those of the covariates.
        target[block] = 0.0 if found is None else found[:, : target.shape[1]]
