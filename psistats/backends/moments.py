"""The native moments of GPs whose kernels are sums of RBFs, a linear kernel and constants."""

import ctypes
import functools
import math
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

DOUBTFUL, DECLINED = 3, 4  # the statuses of `RbfEnsemble.step`, beside `native.OK`

_POSTERIOR, _CALL = struct.Struct("4q2d10q"), struct.Struct("8q")
_MOMENTS, _GRADIENTS = struct.Struct("7q"), struct.Struct("6q")
_STEP, _STEP_GRADIENTS = struct.Struct("4qd11q"), struct.Struct("11q")
_bytes = operator.attrgetter("nbytes")
_WORK_FOR_A_THREAD = 1e6  # Starting a thread pays for this many multiply-adds.

# For each GP, the arrays of ``PsiPosteriorGradients`` to add to, or None if they are not wanted.
Targets = Sequence[Sequence[Array | None] | None]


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


class RbfEnsemble:
    """Several GPs on Q columns, whose D outputs are ``scale f + [x, 1] @ trend``, with a noise.

    Only `step` and `step_vjp` apply those three. The other methods are about f.
    """

    def __init__(
        self,
        posteriors: list[RbfPosterior],
        columns: int,
        noise: Array,
        scale: Array | None,
        trend: Array | None,
    ) -> None:
        self.posteriors, self._columns = posteriors, columns
        self._outputs = outputs = sum(each.outputs for each in posteriors)
        self._records = b"".join(each.record for each in posteriors)
        points = sum(each.points * each.terms for each in posteriors)
        self._work = sum(each.work for each in posteriors) + points**2 * (columns + 12)
        self._arrays = [each if each is None else np.array(each) for each in (noise, scale, trend)]
        sizes = [floats(outputs), floats(outputs), floats((columns + 1) * outputs)]
        self._noise, self._scale, self._trend = native.addresses(self._arrays, sizes)

    def moments(self, rows: Rows, between: bool, settings: Settings) -> list[Array]:
        """The arrays of ``PsiMoments``, in order."""
        shapes = _shapes(len(rows.mean), self._columns, self._outputs, between)
        results = list(map(np.zeros, shapes[:6]))
        self._call("psi_moments", rows, settings, _MOMENTS.pack(between, *_addresses(results)))
        return results

    def moments_vjp(
        self, rows: Rows, upstream: Sequence[Array], settings: Settings, targets: Targets
    ) -> tuple[Array, Array]:
        """The gradients for the means (N, Q) and covariances (N, Q, Q)."""
        (count, columns), outputs = rows.mean.shape, self._outputs
        shapes = (count, outputs), (count, outputs, outputs), (count, columns, outputs)
        given = [
            np.ascontiguousarray(each).reshape(shape)
            for each, shape in zip(upstream, shapes, strict=True)
        ]
        by_gp = count, len(self.posteriors), columns
        dmean, dcovariance = np.empty(by_gp), np.zeros((*by_gp, columns))
        records, where = self._target_records(targets)
        fields = _GRADIENTS.pack(where, *_addresses([*given, dmean, dcovariance]))
        self._call("psi_moments_vjp", rows, settings, fields, 2, bool(records))
        return dmean.sum(axis=1), dcovariance.sum(axis=1)

    def step(
        self, rows: Rows, between: bool, with_noise: bool, margin: float, settings: Settings
    ) -> tuple[int, list[Array]]:
        """Returns a status and arrays, for inputs whose values need not have been checked.

        They are those of ``PsiPrediction`` if each error is ``margin`` times below the expected
        variance, those of ``PsiMoments`` for the outputs if it is `DOUBTFUL`, and else none.
        """
        size, offsets, views = _step_layout(len(rows.mean), self._columns, self._outputs, between)
        buffer = np.zeros(size)
        (start,) = native.addresses([buffer], [buffer.nbytes])
        outputs = self._outputs, self._noise if with_noise else 0, self._scale, self._trend
        fields = _STEP.pack(*outputs, margin, between, *[start + offset for offset in offsets])
        status = self._call("psi_step", rows, settings, fields)
        chosen = views[6:] if status == native.OK else views[:6] if status == DOUBTFUL else ()
        return status, [buffer[span].reshape(shape) for span, shape in chosen]

    def step_vjp(
        self, rows: Rows, upstream: Sequence[Array | None], settings: Settings, targets: Targets
    ) -> Rows:
        """The gradients for the rows, from those for the arrays of ``PsiPrediction``, or None."""
        drows = Rows(np.empty(rows.mean.shape), np.empty(rows.variance.shape))
        by_output = floats(len(rows.mean) * self._outputs)
        sizes = [by_output, by_output, by_output * self._outputs, by_output * self._columns]
        sizes += drows.mean.nbytes, drows.variance.nbytes
        arrays = native.addresses([*upstream, drows.mean, drows.variance], sizes)
        records, where = self._target_records(targets)
        fields = _STEP_GRADIENTS.pack(self._outputs, 0, self._scale, self._trend, where, *arrays)
        self._call("psi_step_vjp", rows, settings, fields, 2, bool(records))
        return drows

    def thread_bytes(self) -> int:
        """An upper bound on one thread's working memory, in either direction."""
        posteriors, columns = self.posteriors, self._columns
        points, lines = max(each.points for each in posteriors) + 32, 54 + 10 * columns
        for each in posteriors:
            lines += 2 * each.outputs + (each.terms + 6) * (columns + 1) + 24
        if len(posteriors) > 1:
            lines += 4 * max(each.outputs for each in posteriors) * (columns + 1)
        squares = (32 + sum(each.terms + 1 for each in posteriors)) * (columns + 8) ** 2
        return floats(points * lines + squares)

    def _target_records(self, targets: Targets) -> tuple[Any, int]:
        """Returns a buffer that must outlive the call, and its address. It may be None, at 0."""
        if not any(targets):
            return None, 0
        fields: list[int] = []
        for posterior, arrays in zip(self.posteriors, targets, strict=True):
            fields += native.addresses(arrays, posterior.gradient_bytes) if arrays else [0] * 6
        records = (ctypes.c_int64 * len(fields))(*fields)
        return records, ctypes.addressof(records)

    def _call(
        self,
        name: str,
        rows: Rows,
        settings: Settings,
        fields: bytes,
        passes: int = 1,
        has_sums: bool = False,
    ) -> int:
        count, variance = len(rows.mean), rows.variance
        work, threads = passes * count * self._work, 1
        if work > 2 * _WORK_FOR_A_THREAD:
            threads = min(int(work / _WORK_FOR_A_THREAD), settings.threads or default_threads())
            if limit := settings.memory_limit or (has_sums and DEFAULT_MEMORY_LIMIT):
                sums = max(sum(each.gradient_bytes) for each in self.posteriors) * has_sums
                # Half of the limit is left to the caller.
                threads = max(1, min(threads, limit // 2 // (self.thread_bytes() + sums)))
        size, is_full = floats(count * self._columns), variance.ndim == 3
        inputs = native.addresses([rows.mean, variance], [size, size * self._columns**is_full])
        sizes = len(self.posteriors), count, self._columns, is_full
        function = getattr(cast(Any, backends.load("cpu")).library, name)

        def call(flag: int) -> int:
            return function(self._records, _CALL.pack(threads, flag, *sizes, *inputs) + fields)

        if (status := native.run(call, work)) == native.NO_MEMORY:
            raise MemoryError("backend 'cpu' could not allocate its working memory; lower threads")
        return status


def _shapes(count: int, columns: int, outputs: int, between: bool) -> list[tuple[int, ...]]:
    """Those of the six arrays of ``PsiMoments``, and then of the four of ``PsiPrediction``."""
    shape, cross = (count, outputs), (count, columns, outputs)
    square = (count, outputs, outputs) if between else shape
    return [shape, cross, square, shape, shape, shape, shape, shape, square, cross]


@functools.lru_cache(maxsize=64)
def _step_layout(count: int, columns: int, outputs: int, between: bool) -> tuple[int, Any, Any]:
    """One buffer holds all those arrays. Returns its size, their byte offsets and their spans."""
    views, start = [], 0
    for shape in _shapes(count, columns, outputs, between):
        size = math.prod(shape)
        views.append((slice(start, start + size), shape))
        start += size + size % 2  # PyTorch's compiler wants results aligned to 16 bytes.
    return start, [floats(span.start) for span, _ in views], views


def _addresses(arrays: list[Array]) -> list[int]:
    return native.addresses(arrays, list(map(_bytes, arrays)))
