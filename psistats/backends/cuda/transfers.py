"""Runs the passes of a batch so that each host array crosses once, however many terms read it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.arrays.device import DeviceArray
from psistats.backends.base import Problem
from psistats.backends.cuda import geometry
from psistats.backends.cuda.gpu import Gpu
from psistats.backends.cuda.passes import Pass, Targets
from psistats.backends.cuda.schedule import Schedule, Sums
from psistats.rows import Rows, blocks


class _Copies:
    """A block of each host array, on the device. Device arrays stand for themselves."""

    def __init__(self, gpu: Gpu, block: slice = slice(None)) -> None:
        self._gpu, self.block = gpu, block
        self._inputs: dict[int, DeviceArray] = {}
        self._targets: dict[int, tuple[Array, DeviceArray]] = {}

    def input(self, array: Any) -> Any:
        if array is not None and id(array) not in self._inputs:
            self._inputs[id(array)] = self._gpu.packed(array[self.block])
        return self._inputs.get(id(array))

    def target(self, array: Any) -> Any:
        """An array to add to. `bring_back` completes the addition."""
        if not isinstance(array, np.ndarray):
            return None if array is None else array[self.block]
        if id(array) not in self._targets:
            self._targets[id(array)] = array, self._gpu.zeros(*array[self.block].shape)
        return self._targets[id(array)][1]

    def bring_back(self) -> None:
        for array, there in self._targets.values():
            array[self.block] += self._gpu.download(there)


class Run:
    """A pass over some sums. Host rows stream through in blocks. Results lie where the rows do."""

    def __init__(self, gpu: Gpu, sums: Sums, schedule: Schedule) -> None:
        self._gpu, self._sums, self._grids = gpu, sums, schedule.grids
        mean = sums[0][0].rows.mean
        self._blocks = blocks(len(mean), schedule.block_rows)
        self._resident = isinstance(mean, DeviceArray)
        self._whole = _Copies(gpu)
        self._tables = [[geometry.table(problem) for problem in terms] for terms in sums]

    def forward(self) -> list[Any]:
        gpu = self._gpu
        with gpu.session():
            tables = self._upload_tables()
            values = [
                np.empty(first.shape)
                if first.per_row and not self._resident
                else gpu.zeros(*first.shape)
                for first, *_ in self._sums
            ]
            for block in self._blocks:
                rows = _Copies(gpu, block)
                for index, total in enumerate(values):
                    self._add_values(index, tables[index], rows, total)
            return [self._complete(index, total) for index, total in enumerate(values)]

    def _add_values(self, index: int, tables: list[DeviceArray], rows: _Copies, total: Any) -> None:
        is_streamed = isinstance(total, np.ndarray)
        there = self._gpu.zeros(*total[rows.block].shape) if is_streamed else total
        for each in self._passes(index, tables, rows):
            each.forward(there)
        if is_streamed:
            self._complete(index, there, total[rows.block])

    def _complete(self, index: int, total: Any, out: Array | None = None) -> Any:
        if isinstance(total, np.ndarray):
            return total
        if self._is_square(index):
            self._gpu.symmetrize(total)
        return total if self._resident else self._gpu.download(total, out)

    def backward(self, upstreams: Sequence[Any], into: Sequence[Targets]) -> list[list[Array]]:
        """Add to the targets. For each problem, returns what `Backend.backward` does."""
        gpu = self._gpu
        sizes = [
            [2 * len(geometry.active_columns(each)) + 1 for each in terms] for terms in self._sums
        ]
        with gpu.session():
            tables, parameters = self._upload_tables(), gpu.zeros(sum(map(sum, sizes)))
            slots = _split(parameters, sizes)
            for block in self._blocks:
                rows = _Copies(gpu, block)
                for index, targets in enumerate(into):
                    self._add_gradients(
                        index, tables[index], rows, upstreams[index], targets, slots[index]
                    )
                rows.bring_back()
            self._whole.bring_back()
            is_wanted = any(each.wants_lengths or each.wants_scale for each in into)
            found = gpu.download(parameters) if is_wanted else np.zeros(parameters.shape)
        return [
            list(map(_in_all_columns, *each))
            for each in zip(self._sums, _split(found, sizes), strict=True)
        ]

    def _add_gradients(
        self,
        index: int,
        tables: list[DeviceArray],
        rows: _Copies,
        upstream: Any,
        into: Targets,
        slots: list[DeviceArray],
    ) -> None:
        first = self._sums[index][0]
        if not into.sides(first):
            return
        given = (
            self._gpu.packed(upstream[rows.block]) if first.per_row else self._whole.input(upstream)
        )
        targets = into._replace(
            rows=Rows._make(map(rows.target, into.rows)),
            weights=rows.target(into.weights),
            left_Z=None if first.left is None else self._whole.target(into.left_Z),
            right_Z=self._whole.target(into.right_Z),
        )
        for each, dparameters in zip(self._passes(index, tables, rows), slots, strict=True):
            each.backward(given, targets, dparameters)

    def _upload_tables(self) -> list[list[DeviceArray]]:
        joined = self._gpu.packed(np.concatenate(list(itertools.chain(*self._tables))))
        return _split(joined, [map(len, tables) for tables in self._tables])

    def _passes(self, index: int, tables: list[DeviceArray], rows: _Copies) -> Iterator[Pass]:
        for problem, table, grid in zip(self._sums[index], tables, self._grids[index], strict=True):
            there = problem._replace(
                rows=Rows._make(map(rows.input, problem.rows)),
                weights=rows.input(problem.weights),
                Z=self._whole.input(problem.Z),
                left_Z=self._whole.input(problem.left_Z),
            )
            yield Pass(self._gpu, there, table, grid, self._is_square(index))

    def _is_square(self, index: int) -> bool:
        """Then each pair of terms comes in only one order, and the transpose gives the other."""
        first = self._sums[index][0]
        return first.left is first.right


def _split(array: Any, sizes: Iterable[Iterable[int]]) -> list[list[Any]]:
    """Consecutive parts, nested as their sizes are."""
    end = 0
    return [[array[end : (end := end + size)] for size in group] for group in sizes]


def _in_all_columns(problem: Problem, parameters: Array) -> Array:
    dlog_lengths = np.zeros((2, problem.Z.shape[1]))
    dlog_lengths[:, geometry.active_columns(problem)] = problem.scale * parameters[:-1].reshape(
        2, -1
    )
    return np.append(dlog_lengths, parameters[-1])
