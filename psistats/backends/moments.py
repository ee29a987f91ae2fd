"""The native moments of GPs whose kernels are sums of RBFs, a linear kernel and constants."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from psistats.arrays import Array, Indices
from psistats.backends import native
from psistats.backends.base import Settings
from psistats.machine import default_threads
from psistats.rows import Rows

_POSTERIOR = struct.Struct("4q2d10q")
_FORWARD, _BACKWARD = struct.Struct("16q"), struct.Struct("14q")
_WORK_FOR_A_THREAD = 2e6  # multiply-adds that repay starting one


class RbfPosterior:
    """``PsiPosterior`` of ``kernels/cpu/api.h``. It reads the arrays in place, and keeps them."""

    def __init__(
        self,
        constants: tuple[float, float],  # the bias, and the prior without the linear kernel
        kernel: tuple[Array, Array, Array],  # scales, precisions and linear variances
        Z: Array,
        weights: Array,
        matrices: tuple[Array | None, Array | None, Array],  # the factor, cores and inverses
        sizes: Array,
        pattern: Indices,
    ) -> None:
        (points, columns), terms, count = Z.shape, len(kernel[0]), len(matrices[2])
        self.points, self.outputs, self.terms = points, len(pattern), terms
        self._arrays = *kernel, Z, weights, *matrices, sizes, pattern
        entries = [terms, terms * columns, columns, Z.size, points * self.outputs, points**2]
        entries += count * points**2, count * points**2, points, self.outputs
        where = native.addresses(self._arrays, [8 * each for each in entries])
        packed = _POSTERIOR.pack(points, self.outputs, terms, count, *constants, *where)
        self.record = np.frombuffer(packed, np.int64)
        self.work = points**2 * (columns + 1) * (count + 1)  # for each row, beside the pairs


def moments(
    library: Any, posteriors: Sequence[RbfPosterior], rows: Rows, between: bool, settings: Settings
) -> list[Array]:
    """The arrays of ``PsiMoments``, in order."""
    (count, columns), outputs = rows.mean.shape, sum(each.outputs for each in posteriors)
    shape = count, outputs
    shapes = shape, (count, columns, outputs), (*shape, outputs) if between else shape
    results = list(map(np.empty, (*shapes, shape, shape, shape)))
    _call(library.psi_moments, _FORWARD, posteriors, rows, settings, [between], results)
    return results


def moments_vjp(
    library: Any,
    posteriors: Sequence[RbfPosterior],
    rows: Rows,
    upstream: Sequence[Array],
    settings: Settings,
) -> tuple[Array, Array]:
    """The gradients for the means (N, Q) and covariances (N, Q, Q)."""
    (count, columns), outputs = rows.mean.shape, sum(each.outputs for each in posteriors)
    shapes = (count, outputs), (count, outputs, outputs), (count, columns, outputs)
    given = [
        np.ascontiguousarray(each).reshape(shape)
        for each, shape in zip(upstream, shapes, strict=True)
    ]
    results = np.empty((count, columns)), np.empty((count, columns, columns))
    _call(library.psi_moments_vjp, _BACKWARD, posteriors, rows, settings, [], [*given, *results])
    return results


def thread_bytes(posteriors: Sequence[RbfPosterior], columns: int) -> int:
    """An upper bound on one thread's working memory, in either direction."""
    points, lines = max(each.points for each in posteriors) + 32, 44 + 8 * columns
    for each in posteriors:
        lines += 2 * each.outputs + (each.terms + 6) * (columns + 1) + 24
    squares = (32 + sum(each.terms + 1 for each in posteriors)) * (columns + 8) ** 2
    return 8 * (points * lines + squares)


def _call(
    function: Any,
    layout: struct.Struct,
    posteriors: Sequence[RbfPosterior],
    rows: Rows,
    settings: Settings,
    flags: list[bool],
    arrays: list[Array],
) -> None:
    (count, columns), is_full = rows.mean.shape, rows.variance.ndim == 3
    pairs = sum(each.points * each.terms for each in posteriors) ** 2
    work = count * (pairs * (columns + 12) + sum(each.work for each in posteriors))
    threads = min(count, int(work / _WORK_FOR_A_THREAD))
    threads = min(threads, settings.threads or default_threads()) if threads > 1 else 1
    if settings.memory_limit:  # half of which is the caller's
        threads = max(
            1, min(threads, settings.memory_limit // 2 // thread_bytes(posteriors, columns))
        )
    read = [np.concatenate([each.record for each in posteriors]), rows.mean, rows.variance, *arrays]
    records, mean, variance, *others = native.addresses(read, [each.nbytes for each in read])
    fields = len(posteriors), records, count, columns, is_full, mean, variance, *flags, *others
    if native.run(lambda cancelled: function(layout.pack(threads, cancelled, *fields)), work):
        raise MemoryError("backend 'cpu' could not allocate its working memory; lower threads")
