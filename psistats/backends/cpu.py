"""The native CPU backend: vectorised C++ on all cores."""

import ctypes
import os
import threading
from collections.abc import Callable

import numpy as np

from psistats import tracing
from psistats.arrays import Array
from psistats.backends import native
from psistats.backends.base import (
    DEFAULT_MEMORY_LIMIT,
    Backend,
    Footprint,
    Problem,
    Sensitivities,
    Settings,
)
from psistats.backends.native import address
from psistats.errors import BackendError, MemoryLimitError
from psistats.machine import default_threads, format_bytes

# In multiply-adds, roughly.
_ONE_THREAD_WORK = 2e4  # too little to ask how many cores there are
_LONG_WORK = 4e7  # may take long enough for someone to press Ctrl-C
_LEAST_ROWS = 32  # fewer are padded, and take as long


class CpuBackend(Backend):
    """Uses the widest instruction set there is, unless ``PSISTATS_SIMD`` names another."""

    name = "cpu"

    def __init__(self, variant: str | None = None) -> None:
        supported = native.supported_variants()
        self.variant = variant or os.environ.get("PSISTATS_SIMD") or supported[-1]
        if self.variant not in supported:
            raise BackendError(
                f"backend 'cpu' cannot use the instruction set {self.variant!r} here. "
                f"Unset PSISTATS_SIMD, or set it to one of {', '.join(supported)}"
            )
        self._library = native.load(self.variant)

    def describe(self) -> str:
        return f"{self.variant}, {default_threads()} threads"

    def alternatives(self) -> dict[str, list[int]]:
        cores = default_threads()
        return {"threads": sorted({1, max(1, cores // 2), cores}), "block_rows": [32, 64, 128, 256]}

    def footprint(self, problem: Problem, backward: bool, settings: Settings) -> Footprint:
        plan = native.PLAN()
        self._library.psi_plan(_pack(problem, settings, _work(problem)), backward, plan)
        block_rows, threads, _, planned, least = plan
        return Footprint(block_rows, threads, planned, least)

    def forward(self, problem: Problem, settings: Settings) -> Array:
        out = np.empty(problem.shape)
        self._call(problem, settings, False, (address(out, out.shape),), out)
        return out

    def backward(
        self, problem: Problem, upstream: Array, into: Sensitivities, settings: Settings
    ) -> Array:
        (mean, variance, probability), (dmean, dvariance, dprobability) = problem.rows, into.rows
        if (probability is None) != (dprobability is None):
            raise ValueError(f"gradients for {into.rows.form.name} given with other inputs")
        parameters = np.zeros(2 * problem.Z.shape[1] + 1)
        upstream = np.ascontiguousarray(upstream)
        gradients = native.GRADIENTS.pack(
            address(dmean, mean.shape),
            address(dvariance, variance.shape),
            address(dprobability, mean.shape),
            address(into.weights, (len(mean), problem.weight_columns)),
            address(into.Z, problem.Z.shape),
            address(parameters, parameters.shape),
        )
        arguments = address(upstream, problem.shape), gradients
        self._call(problem, settings, True, arguments, (upstream, into, parameters))
        return parameters

    def _call(
        self,
        problem: Problem,
        settings: Settings,
        backward: bool,
        arguments: tuple[int | bytes, ...],
        arrays: object,
    ) -> None:
        """``arguments`` point into ``arrays``, which must outlive the native call."""
        function = self._library.psi_backward if backward else self._library.psi_forward
        work = _work(problem)
        is_long = work * max(1, _LEAST_ROWS // len(problem.rows.mean)) > _LONG_WORK
        if is_long and threading.current_thread() is threading.main_thread():
            status = _interruptibly(
                lambda flag: function(_pack(problem, settings, work, flag), *arguments), arrays
            )
        else:
            status = function(_pack(problem, settings, work), *arguments)
        trace = tracing.current.get()
        if status == native.OK and trace is None:
            return
        footprint = self.footprint(problem, backward, settings)
        if status == native.OVER_LIMIT:
            limit = settings.memory_limit or DEFAULT_MEMORY_LIMIT
            raise MemoryLimitError(limit, footprint.least_host_bytes)
        if status == native.NO_MEMORY:
            raise MemoryError(
                f"backend 'cpu' could not allocate {format_bytes(footprint.host_bytes)} of "
                "working memory; lower memory_limit or threads"
            )
        if trace:
            trace.native_bytes = max(trace.native_bytes, footprint.host_bytes)


def _work(problem: Problem) -> int:
    points, columns = problem.Z.shape
    pairs = points if problem.left is None else points * points
    by_row = pairs * (columns + problem.weight_columns)
    if problem.rows.variance.ndim == 3:  # factor the covariance, and whiten each point
        by_row += (columns + points) * columns * columns
    return len(problem.rows.mean) * by_row


def _pack(problem: Problem, settings: Settings, work: int, cancel_flag: int = 0) -> bytes:
    left, right, scale, Z, rows, weights, per_row = problem
    (points, columns), count = Z.shape, len(rows.mean)
    sums, shape = 1 if per_row or weights is None else weights.shape[1], (count, columns)
    threads = settings.threads or (1 if work < _ONE_THREAD_WORK else default_threads())
    return native.PROBLEM.pack(
        rows.form,
        count,
        points,
        columns,
        0 if per_row else sums,
        address(rows.mean, shape),
        address(rows.variance, shape if rows.variance.ndim == 2 else (*shape, columns)),
        address(rows.probability, shape),
        address(weights, (count, sums)),
        address(Z, Z.shape),
        address(left, shape[1:]),
        address(right, shape[1:]),
        scale,
        threads,
        settings.block_rows or 0,
        settings.memory_limit or DEFAULT_MEMORY_LIMIT,
        cancel_flag,
    )


def _interruptibly(run: Callable[[int], int], arrays: object) -> int:
    """Run on another thread, since Python handles signals only while its main thread is free."""
    cancelled, finished = ctypes.c_int64(0), threading.Event()
    outcome: list[int | Exception] = []

    def work(kept_alive: object) -> None:
        try:
            outcome.append(run(ctypes.addressof(cancelled)))
        except Exception as error:
            outcome.append(error)
        finished.set()

    worker = threading.Thread(target=work, args=(arrays,), name="psistats")
    try:
        worker.start()
        while not finished.wait(0.1):  # wakes even if the signal went to a native thread
            pass
    finally:
        cancelled.value = 1
        if worker.is_alive():
            worker.join()
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
