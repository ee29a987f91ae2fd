"""The sums over rows that the bound needs, and their gradients, a block of rows at a time."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.call import Call, bind
from psistats.covariances.job import PER_ROW, Gradients, Reduction, Statistics
from psistats.covariances.kernels import Kernel
from psistats.errors import MemoryLimitError
from psistats.models.observations import Observations
from psistats.plan import blocking, choose
from psistats.psicomp import PSICOMP
from psistats.rows import Rows, blocks

BLOCK_ROWS = 2**16
_KERNEL_VALUES = 2**16  # at a time, which keeps them in the cache
_PER_ROW_VALUES = 2**22  # at a time, in a prediction at uncertain inputs
_SMALL_OBJECTS = 2**18  # bytes allowed for Python's own objects and NumPy's buffers


class Sums(NamedTuple):
    """Over the observed entries of Y; or the gradients with respect to those sums."""

    psi0: Array  # (), with each row counted once for each output that it has
    psi1: Array  # (D, M): Yᵀ psi1
    psi2: Array  # (K, M, M), over the rows of each pattern


def memory_limit(psicomp: PSICOMP) -> int | None:
    """The limit in bytes, if the user set one."""
    return psicomp._options.settings.memory_limit


def rule_of(psicomp: PSICOMP) -> dict[str, Any]:
    """The quadrature rule's ``nodes``, ``degree`` and ``seed``, less those left at the default."""
    return {name: value for name, value in psicomp._options.rule._asdict().items() if value}


def configured(psicomp: PSICOMP, rule: dict[str, Any] | None = None, **settings: Any) -> PSICOMP:
    """A twin with another rule or other settings. A warning comes once from the two of them."""
    twin, options = copy.copy(psicomp), psicomp._options
    twin._options = options._replace(
        rule=options.rule._replace(**rule or {}), settings=options.settings._replace(**settings)
    )
    twin._warnings_given = psicomp._warnings_given
    return twin


def _share_memory(
    psicomp: PSICOMP, call: Call | None, fixed: int, per_row: int, most_rows: int
) -> tuple[PSICOMP, int]:
    """A psicomp for ``call`` and the rows in a block, within the limit; or raise with the least.

    ``fixed`` and ``per_row`` count the caller's own numbers.
    """
    limit, most_rows = memory_limit(psicomp), max(1, most_rows)
    if limit is None:
        return psicomp, most_rows
    least = 8 * (fixed + per_row) + _SMALL_OBJECTS
    if call:
        try:
            blocking(choose(call, configured(psicomp, memory_limit=1)._options))
        except MemoryLimitError as error:
            least += error.least
    if limit < least:
        raise MemoryLimitError(limit, least)
    rows = min(most_rows, 1 + (limit - least) // 2 // (8 * per_row))
    left = limit - 8 * (fixed + rows * per_row) - _SMALL_OBJECTS
    return configured(psicomp, memory_limit=left), rows


def _covariance_arrays(call: Call) -> int:
    """How many arrays of its own size a covariance matrix or its gradient takes, at the most."""
    return 10 + 2 * sum(map(len, call.kernel.monomials()))


def row_statistics(
    psicomp: PSICOMP, kernel: Kernel, Z: Array, rows: Rows, per_row: int
) -> Iterator[tuple[slice, Statistics]]:
    """Each row's own statistics, for a caller that needs ``per_row`` numbers more."""
    call = Call(*bind(kernel, Z.shape[1]), Z, rows, second=PER_ROW)
    per_row += 2 * (len(Z) + 1) ** 2  # the caller still has one block while the next is made
    psicomp, size = _share_memory(psicomp, call, 0, per_row, _PER_ROW_VALUES // per_row)
    for block in blocks(len(rows.mean), size):
        yield block, psicomp._forward(call._replace(rows=rows.cut(block)))


def certain_statistics(
    psicomp: PSICOMP, kernel: Kernel, Z: Array, X: Array, per_row: int
) -> Iterator[tuple[slice, Array, Array]]:
    """Likewise, the kernel's variances (N,) at ``X`` and its covariances (N, M) with ``Z``."""
    call = Call(*bind(kernel, Z.shape[1]), Z, Rows(X, X))
    most_rows = _KERNEL_VALUES // max(len(Z), per_row // 8)
    per_row += _covariance_arrays(call) * sum(Z.shape)
    for block in blocks(len(X), _share_memory(psicomp, None, 4 * Z.size, per_row, most_rows)[1]):
        yield block, call.kernel.diagonal(X[block]), call.kernel.covariance(X[block], Z)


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
    ) -> None:
        reductions = Reduction(data.values), Reduction(data.weights)
        self.data, self.call = data, Call(*bind(kernel, Z.shape[1]), Z, rows, *reductions)
        sums = len(Z) * (len(data.pattern) + len(data.pattern_sizes) * len(Z))
        Kuu = _covariance_arrays(self.call) * len(Z) * sum(Z.shape)
        # The sums are held twice: with a block's part, with the ranks' total or with the posterior.
        self.psicomp, size = self._share_memory(psicomp, reserved + 2 * sums + Kuu)
        self.blocks = blocks(len(data.values), size)

    def sums(self) -> Sums:
        points, data = len(self.call.Z), self.data
        psi0, psi1 = np.zeros(()), np.zeros((len(data.pattern), points))
        psi2 = np.zeros((len(data.pattern_sizes), points, points))
        for block, call in self._calls():
            part = self._forward(call)
            psi0 += data.row_counts[block] @ part.psi0
            psi1 += part.psi1[:, 0]
            psi2 += part.psi2
            del part  # before the next is made
        return Sums(psi0, psi1, psi2)

    def pull(self, upstream: Sums, drows: Rows | None) -> tuple[Array, Array]:
        """The gradients for the kernel's parameters and Z. Those for rows overwrite ``drows``."""
        dtheta, dZ = np.zeros(self.call.parameter_count), np.zeros(self.call.Z.shape)
        for block, call in self._calls():
            dpsi0 = upstream.psi0 * self.data.row_counts[block]
            part = self._backward(call, Statistics(dpsi0, upstream.psi1[:, None], upstream.psi2))
            dtheta += part.theta
            dZ += part.Z
            for target, gradient in zip(drows or (), part.rows, strict=False):
                if target is not None:
                    target[block] = gradient
        return dtheta, dZ

    def _calls(self) -> Iterator[tuple[slice, Call]]:
        first, second = self.call.first, self.call.second
        for block in self.blocks:
            rows = self.call.rows.cut(block)
            call = self.call._replace(rows=rows, first=first.cut(block), second=second.cut(block))
            yield block, call

    def _share_memory(self, psicomp: PSICOMP, fixed: int) -> tuple[PSICOMP, int]:
        per_row = 4 + 10 * self.call.Z.shape[1]  # for its gradients, and for its KL term
        return _share_memory(psicomp, self.call, fixed, per_row, BLOCK_ROWS)

    def _forward(self, call: Call) -> Statistics:
        return self.psicomp._forward(call)

    def _backward(self, call: Call, upstream: Statistics) -> Gradients:
        return self.psicomp._backward(call, upstream)


class CertainStream(Stream):
    """For inputs of no variance, whose statistics are kernel values and need no quadrature."""

    def _share_memory(self, psicomp: PSICOMP, fixed: int) -> tuple[PSICOMP, int]:
        Z = self.call.Z
        per_row = _covariance_arrays(self.call) * sum(Z.shape) + len(self.data.pattern)
        return _share_memory(psicomp, None, fixed, per_row, _KERNEL_VALUES // len(Z))

    def _forward(self, call: Call) -> Statistics:
        values = call.kernel.covariance(call.rows.mean, call.Z)
        psi2 = np.empty((call.second.sums, len(call.Z), len(call.Z)))
        for weights, matrix in zip(_row_weights(call), psi2, strict=True):
            np.matmul(values.T, weights * values, out=matrix)
        return Statistics(
            call.kernel.diagonal(call.rows.mean), call.first.apply(values[:, None]), psi2
        )

    def _backward(self, call: Call, upstream: Statistics) -> Gradients:
        X, values = call.rows.mean, call.kernel.covariance(call.rows.mean, call.Z)
        dvalues = call.first.spread(upstream.psi1)[:, 0]
        for weights, dpsi2 in zip(_row_weights(call), upstream.psi2, strict=True):
            dvalues += weights * values @ (dpsi2 + dpsi2.T)
        into = Gradients(np.zeros(call.parameter_count), np.zeros(call.Z.shape), call.rows.zeros())
        call.kernel.pull_covariance(dvalues, X, call.Z, into.theta, into.rows.mean, into.Z)
        call.kernel.pull_diagonal(upstream.psi0, X, into.theta, into.rows.mean)
        return into


def _row_weights(call: Call) -> Array:
    """(K, N, 1), or ones that broadcast to it."""
    weights = call.second.weights
    return np.ones((1, 1, 1)) if weights is None else weights.T[:, :, None]
