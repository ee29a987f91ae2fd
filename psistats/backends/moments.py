"""The native moments of GPs whose kernels are sums of RBFs, a linear kernel and constants."""

import operator
import struct
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from psistats import backends
from psistats.arrays import Array, Indices
from psistats.backends import native
from psistats.backends.base import Settings
from psistats.rows import Rows
from psistats.system.machine import default_threads
from psistats.system.memory import DEFAULT_MEMORY_LIMIT, floats

_POSTERIOR = struct.Struct("4q2d10q")
_FORWARD, _BACKWARD = struct.Struct("15q"), struct.Struct("14q")
_outputs, _bytes = operator.attrgetter("outputs"), operator.attrgetter("nbytes")
_WORK_FOR_A_THREAD = 1e6  # Starting a thread pays for this many multiply-adds.


class RbfPosterior:
    """``PsiPosterior`` of ``kernels/cpu/api.h``. It reads the arrays in place, and keeps them."""

    def __init__(
        self,
        constants: tuple[float, float],  # the bias, and the prior without the linear kernel
        kernel: tuple[Array, Array, Array],  # scales, precisions and linear variances
        Z: Array,
        weights: Array,
        matrices: tuple[Array | None, Array | None, Array],  # the factor, reductions and inverses
        sizes: Array,
        pattern: Indices,
    ) -> None:
        (points, columns), terms, count = Z.shape, len(kernel[0]), len(matrices[2])
        self.points, self.outputs, self.terms = points, len(pattern), terms
        self._arrays = *kernel, Z, weights, *matrices, sizes, pattern
        entries = [terms, terms * columns, columns, Z.size, points * self.outputs, points**2]
        entries += count * points**2, count * points**2, points, self.outputs
        where = native.addresses(self._arrays, list(map(floats, entries)))
        self.record = _POSTERIOR.pack(points, self.outputs, terms, count, *constants, *where)
        self.kernel_size = terms * (1 + columns) + columns + 2
        self.gradient_bytes = list(map(floats, [self.kernel_size, *entries[3:8]]))
        self.work = points**2 * (columns + 1) * (count + 1)  # for each row, beside the pairs


def moments(
    posteriors: Sequence[RbfPosterior], rows: Rows, between: bool, settings: Settings
) -> list[Array]:
    """The arrays of ``PsiMoments``, in order."""
    (count, columns), outputs = rows.mean.shape, sum(map(_outputs, posteriors))
    shape = count, outputs
    shapes = shape, (count, columns, outputs), (*shape, outputs) if between else shape
    results = list(map(np.zeros, (*shapes, shape, shape, shape)))
    _call("psi_moments", _FORWARD, posteriors, rows, settings, [between], results)
    return results


def moments_vjp(
    posteriors: Sequence[RbfPosterior],
    rows: Rows,
    upstream: Sequence[Array],
    settings: Settings,
    into: Sequence[Sequence[Array | None] | None] = (),
) -> tuple[Array, Array]:
    """The gradients for the means (N, Q) and covariances (N, Q, Q).

    It adds those for each posterior ``into`` the arrays of ``PsiPosteriorGradients``, unless None.
    """
    (count, columns), outputs = rows.mean.shape, sum(map(_outputs, posteriors))
    shapes = (count, outputs), (count, outputs, outputs), (count, columns, outputs)
    given = [
        np.ascontiguousarray(each).reshape(shape)
        for each, shape in zip(upstream, shapes, strict=True)
    ]
    by_gp = count, len(posteriors), columns
    dmean, dcovariance = np.empty(by_gp), np.zeros((*by_gp, columns))
    arrays = [*given, dmean, dcovariance]
    records, where = np.zeros((len(posteriors), 6), np.int64), 0
    if any(into):
        for record, posterior, targets in zip(records, posteriors, into, strict=True):
            record[:] = native.addresses(targets, posterior.gradient_bytes) if targets else 0
        (where,) = native.addresses([records], [records.nbytes])
    _call("psi_moments_vjp", _BACKWARD, posteriors, rows, settings, [where], arrays)
    return dmean.sum(axis=1), dcovariance.sum(axis=1)


def thread_bytes(posteriors: Sequence[RbfPosterior], columns: int) -> int:
    """An upper bound on one thread's working memory, in either direction."""
    points, lines = max(each.points for each in posteriors) + 32, 54 + 10 * columns
    for each in posteriors:
        lines += 2 * each.outputs + (each.terms + 6) * (columns + 1) + 24
    if len(posteriors) > 1:
        lines += 4 * max(map(_outputs, posteriors)) * (columns + 1)
    squares = (32 + sum(each.terms + 1 for each in posteriors)) * (columns + 8) ** 2
    return floats(points * lines + squares)


def _call(
    name: str,
    layout: struct.Struct,
    posteriors: Sequence[RbfPosterior],
    rows: Rows,
    settings: Settings,
    flags: list[int],
    arrays: list[Array],
) -> None:
    (count, columns), records, points, work = rows.mean.shape, b"", 0, 0
    for each in posteriors:
        records += each.record
        points += each.points * each.terms
        work += each.work
    work, threads = count * (work + points**2 * (columns + 12)), 1
    has_sums = layout is _BACKWARD and flags[0] != 0
    if layout is _BACKWARD:
        work *= 2
    if work > 2 * _WORK_FOR_A_THREAD:
        threads = min(int(work / _WORK_FOR_A_THREAD), settings.threads or default_threads())
        sums = max(sum(each.gradient_bytes) for each in posteriors) if has_sums else 0
        if limit := settings.memory_limit or (has_sums and DEFAULT_MEMORY_LIMIT):
            # Half of it is left to the caller.
            threads = max(1, min(threads, limit // 2 // (thread_bytes(posteriors, columns) + sums)))
    read = [rows.mean, rows.variance, *arrays]
    mean, variance, *others = native.addresses(read, list(map(_bytes, read)))
    sizes = len(posteriors), count, columns, rows.variance.ndim == 3
    fields, backend = (*sizes, mean, variance, *flags, *others), cast(Any, backends.load("cpu"))
    function = getattr(backend.library, name)
    if native.run(lambda flag: function(records, layout.pack(threads, flag, *fields)), work):
        raise MemoryError("backend 'cpu' could not allocate its working memory; lower threads")
