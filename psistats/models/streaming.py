"""The sums over rows that the bound needs, and their gradients, a block of rows at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.call import Call, bind
from psistats.covariances.job import Gradients, Reduction, Statistics
from psistats.covariances.kernels import Kernel
from psistats.models.observations import Observations
from psistats.psicomp import PSICOMP
from psistats.rows import Rows, blocks

BLOCK_ROWS = 2**16
_KERNEL_VALUES = 2**16  # at a time, which keeps them in the cache


class Sums(NamedTuple):
    """Over the observed entries of Y; or the gradients with respect to those sums."""

    psi0: Array  # (), with each row counted once for each output that it has
    psi1: Array  # (D, M): Yᵀ psi1
    psi2: Array  # (K, M, M), over the rows of each pattern


def row_blocks(count: int) -> list[slice]:
    """The blocks in which a rank works through its rows."""
    return blocks(count, BLOCK_ROWS)


def kernel_blocks(count: int, points: int) -> list[slice]:
    """Blocks of rows short enough to hold their covariance with ``points`` others."""
    return blocks(count, max(1, _KERNEL_VALUES // points))


class Stream:
    """One rank's rows at given parameters."""

    def __init__(
        self, psicomp: PSICOMP, kernel: Kernel, Z: Array, rows: Rows, data: Observations
    ) -> None:
        self.psicomp, self.data = psicomp, data
        self.call = Call(*bind(kernel, Z.shape[1]), Z, rows)

    def sums(self) -> Sums:
        points, data = len(self.call.Z), self.data
        psi0, psi1 = np.zeros(()), np.zeros((len(data.pattern), points))
        psi2 = np.zeros((len(data.pattern_sizes), points, points))
        for block, call in self._calls():
            part = self._forward(call)
            psi0 += data.row_counts[block] @ part.psi0
            psi1 += part.psi1[:, 0]
            psi2 += part.psi2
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
        first, second = Reduction(self.data.values), Reduction(self.data.weights)
        for block in self._blocks():
            rows = self.call.rows.cut(block)
            call = self.call._replace(rows=rows, first=first.cut(block), second=second.cut(block))
            yield block, call

    def _blocks(self) -> list[slice]:
        return row_blocks(len(self.data.values))

    def _forward(self, call: Call) -> Statistics:
        return self.psicomp._forward(call)

    def _backward(self, call: Call, upstream: Statistics) -> Gradients:
        return self.psicomp._backward(call, upstream)


class CertainStream(Stream):
    """For inputs of no variance, whose statistics are kernel values and need no quadrature."""

    def _blocks(self) -> list[slice]:
        return kernel_blocks(len(self.data.values), len(self.call.Z))

    def _forward(self, call: Call) -> Statistics:
        values = call.kernel.covariance(call.rows.mean, call.Z)
        psi2 = np.array([values.T @ (weights * values) for weights in _row_weights(call)])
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
