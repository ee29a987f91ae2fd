"""The native CPU backend: vectorised C++ on all cores."""

import itertools
import os
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.backends import native
from psistats.backends.base import Backend, Footprint, Problem, Sensitivities, Settings
from psistats.backends.batch import Arrays, Batch, Expectation, RbfSum, Targets
from psistats.backends.packing import Packing
from psistats.errors import BackendError, MemoryLimitError
from psistats.rows import Rows
from psistats.system import tracing
from psistats.system.machine import default_threads, format_bytes


class CpuBackend(Backend):
    """Uses the widest instruction set there is, unless ``PSISTATS_SIMD`` names another."""

    name = "cpu"
    takes_covariance = True

    def __init__(self, variant: str | None = None) -> None:
        supported = native.supported_variants()
        self.variant = variant or os.environ.get("PSISTATS_SIMD") or supported[-1]
        if self.variant not in supported:
            raise BackendError(
                f"backend 'cpu' cannot use the instruction set {self.variant!r} here. "
                f"Unset PSISTATS_SIMD, or set it to one of {', '.join(supported)}"
            )
        self.library = native.load(self.variant)

    def describe(self) -> str:
        return f"{self.variant}, {default_threads()} threads"

    def alternatives(self) -> dict[str, list[Any]]:
        cores = default_threads()
        return {
            "method": list(native.METHODS),
            "threads": sorted({1, max(1, cores // 2), cores}),
            "block_rows": [32, 64, 128, 256],
        }

    def forward_many(self, batch: Batch, arrays: Arrays, settings: Settings) -> list[Array]:
        packing = _packing(batch, arrays, False)
        values = list(map(np.empty, packing.shapes))
        self._call(packing, [*arrays, *values], settings)
        return values

    def backward_many(
        self, batch: Batch, arrays: Arrays, upstreams: Arrays, into: Targets, settings: Settings
    ) -> None:
        given = map(np.ascontiguousarray, upstreams)
        self._call(_packing(batch, arrays, True), [*arrays, *given, *into], settings)

    def single_pass_many(
        self, batch: Batch, arrays: Arrays, upstreams: Arrays, into: Targets, settings: Settings
    ) -> list[Array]:
        if settings.memory_limit:  # The blocks were sized for one pass at a time.
            return super().single_pass_many(batch, arrays, upstreams, into, settings)
        packing = _packing(batch, arrays, True, True)
        given, values = map(np.ascontiguousarray, upstreams), list(map(np.empty, packing.shapes))
        self._call(packing, [*arrays, *given, *into, *values], settings)
        return values

    def footprint_many(
        self, batch: Batch, arrays: Arrays, backward: bool, settings: Settings
    ) -> Footprint:
        plan = self._plan(*_without_results(batch, arrays, backward), settings)
        return Footprint(plan.block_rows, plan.threads, plan.bytes, plan.least_bytes)

    def methods(self, batch: Batch, arrays: Arrays, settings: Settings) -> list[str]:
        # psi1 always takes the pair loop, so it is left out if there is a psi2.
        pairs = [each for each in batch.expectations if each.left] or batch.expectations
        packing, given = _without_results(
            Batch(batch.rows, pairs, batch.is_covariance), arrays, True
        )
        for place in (each.weights for each in pairs if each.weights is not None):
            given[place] = (
                np.ascontiguousarray(arrays[place]) if any(arrays[place].strides) else None
            )
        plan = self._plan(packing, given, settings)
        return [name for name, bit in native.PLANNED_METHODS.items() if plan.methods & bit]

    def forward(self, problem: Problem, settings: Settings) -> Array:
        return self.forward_many(*_as_batch(problem), settings)[0]

    def backward(
        self, problem: Problem, upstream: Array, into: Sensitivities, settings: Settings
    ) -> Array:
        dscale, dlog_lengths = np.zeros(1), np.zeros((2, 1, problem.Z.shape[1]))
        targets = [None, dscale, *dlog_lengths, into.Z, into.weights, *into.rows]
        batch, arrays = _as_batch(problem)
        self.backward_many(batch, arrays, [upstream], targets[: len(arrays)], settings)
        return np.append(dlog_lengths, dscale)

    def footprint(self, problem: Problem, backward: bool, settings: Settings) -> Footprint:
        return self.footprint_many(*_as_batch(problem), backward, settings)

    def _plan(self, packing: Packing, arrays: list[Any], settings: Settings) -> native.Plan:
        plan, values = native.Plan(), packing.values(arrays, settings)
        self.library.psi_plan(packing.layout, values, packing.backward, plan)
        return plan

    def _call(self, packing: Packing, arrays: list[Any], settings: Settings) -> None:
        function = self.library.psi_backward if packing.backward else self.library.psi_forward
        status = native.run(
            lambda flag: function(packing.layout, packing.values(arrays, settings, flag)),
            packing.padded_work,
        )
        if status == native.OK and not tracing.listeners:
            return
        plan = self._plan(packing, arrays, settings)
        if status == native.OVER_LIMIT:
            raise MemoryLimitError(settings.memory_limit or 0, plan.least_bytes)
        if status == native.NO_MEMORY:
            raise MemoryError(
                f"backend 'cpu' could not allocate {format_bytes(plan.bytes)} of "
                "working memory; lower memory_limit or threads"
            )
        if trace := tracing.current.get():
            trace.native_bytes = max(trace.native_bytes, plan.bytes)


def _packing(batch: Batch, arrays: Any, backward: bool, is_single: bool = False) -> Packing:
    """The batch caches its latest packing, since the next call usually has as many rows."""
    kept, key = batch.prepared, (len(arrays[batch.rows.mean]), backward, is_single)
    if type(kept) is not Packing or kept.key != key:
        batch.prepared = kept = Packing(batch, arrays, backward, is_single)
    return kept


def _without_results(batch: Batch, arrays: Any, backward: bool) -> tuple[Packing, list[Any]]:
    """The arguments of `_plan`, without the weights and results, which a plan does not read."""
    sides = (side for each in batch.expectations for side in (each.left, each.right) if side)
    needed = {*batch.rows, *itertools.chain(*sides)}
    read = [array if place in needed else None for place, array in enumerate(arrays)]
    unread = [None] * (len(batch.expectations) + len(arrays) * backward)
    return Packing(batch, arrays, backward), read + unread


def _as_batch(problem: Problem) -> tuple[Batch, list[Array]]:
    """The order of the arrays is that of the targets in `CpuBackend.backward`."""
    left, right, rows = problem.left, problem.right, problem.rows
    lengths = (right if left is None else left)[None], right[None]
    weights = np.ones((len(rows.mean), 1)) if problem.weights is None else problem.weights
    arrays = [np.ones(1), np.array([problem.scale]), *lengths, problem.Z, weights]
    left_sum = None if left is None else RbfSum(scales=0, lengths=3 if left is right else 2, Z=4)
    right_sum = RbfSum(scales=1, lengths=3, Z=4)
    expectation = Expectation(left_sum, right_sum, 5, problem.per_row)
    places: Any = range(len(arrays), len(arrays) + len(rows.arrays()))
    return Batch(Rows(*places), [expectation], problem.is_covariance), [
        *arrays,
        *rows.arrays().values(),
    ]
