"""Runs the passes of a batch so that each host array crosses once, however many terms read it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.arrays.device import DeviceArray
from psistats.backends.base import Problem
from psistats.backends.cuda.geometry import active_columns, table
from psistats.backends.cuda.gpu import Gpu
from psistats.backends.cuda.passes import Gradients, Pass
from psistats.backends.cuda.schedule import Grid, Schedule, Sums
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


class _Sum(NamedTuple):
    """The problems that add up to one result, with a grid and a table on the device for each."""

    problems: list[Problem]
    grids: list[Grid]
    tables: list[DeviceArray]

    @property
    def is_symmetric(self) -> bool:
        """If so, each pair of terms comes in only one order, and the transpose gives the other."""
        return self.problems[0].left is self.problems[0].right


class Run:
    """A pass over some sums. Host rows stream through in blocks. Results lie where the rows do."""

    def __init__(self, gpu: Gpu, sums: Sums, schedule: Schedule) -> None:
        self._gpu, self._sums, self._grids = gpu, sums, schedule.grids
        mean = sums[0][0].rows.mean
        self._blocks = blocks(len(mean), schedule.block_rows)
        self._resident = isinstance(mean, DeviceArray)
        self._whole = _Copies(gpu)

    def forward(self) -> list[Any]:
        gpu = self._gpu
        with gpu.session():
            sums = self._upload_tables()
            values = [
                np.empty(first.shape)
                if first.per_row and not self._resident
                else gpu.zeros(*first.shape)
                for first, *_ in self._sums
            ]
            for block in self._blocks:
                rows = _Copies(gpu, block)
                for terms, total in zip(sums, values, strict=True):
                    self._add_values(terms, rows, total)
            return list(map(self._complete, sums, values))

    def _add_values(self, terms: _Sum, rows: _Copies, total: Any) -> None:
        is_streamed = isinstance(total, np.ndarray)
        there = self._gpu.zeros(*total[rows.block].shape) if is_streamed else total
        for each in self._passes(terms, rows):
            each.forward(there)
        if is_streamed:
            self._complete(terms, there, total[rows.block])

    def _complete(self, terms: _Sum, total: Any, out: Array | None = None) -> Any:
        if isinstance(total, np.ndarray):
            return total
        if terms.is_symmetric:
            self._gpu.symmetrize(total)
        return total if self._resident else self._gpu.download(total, out)

    def backward(self, upstreams: Sequence[Any], into: Sequence[Gradients]) -> list[list[Array]]:
        """Add to the targets. For each problem, returns what `Backend.backward` does."""
        gpu = self._gpu
        sizes = [[2 * len(active_columns(each)) + 1 for each in terms] for terms in self._sums]
        with gpu.session():
            sums, parameters = self._upload_tables(), gpu.zeros(sum(map(sum, sizes)))
            slots = _split(parameters, sizes)
            for block in self._blocks:
                rows = _Copies(gpu, block)
                for terms, upstream, targets, own in zip(sums, upstreams, into, slots, strict=True):
                    self._add_gradients(terms, rows, upstream, targets, own)
                rows.bring_back()
            self._whole.bring_back()
            is_wanted = any(each.wants_lengths or each.wants_scale for each in into)
            found = gpu.download(parameters) if is_wanted else np.zeros(parameters.shape)
        by_sum = zip(self._sums, _split(found, sizes), strict=True)
        return [list(map(_in_all_columns, problems, parts)) for problems, parts in by_sum]

    def _add_gradients(
        self, terms: _Sum, rows: _Copies, upstream: Any, into: Gradients, slots: list[DeviceArray]
    ) -> None:
        first, whole = terms.problems[0], self._whole
        if not into.sides(first):
            return
        given = self._gpu.packed(upstream[rows.block]) if first.per_row else whole.input(upstream)
        targets = into._replace(
            rows=Rows._make(map(rows.target, into.rows)),
            weights=rows.target(into.weights),
            left_Z=None if first.left is None else whole.target(into.left_Z),
            right_Z=whole.target(into.right_Z),
        )
        for each, dparameters in zip(self._passes(terms, rows), slots, strict=True):
            each.backward(given, targets, dparameters)

    def _upload_tables(self) -> list[_Sum]:
        tables = [[table(problem) for problem in terms] for terms in self._sums]
        joined = self._gpu.packed(np.concatenate(list(itertools.chain(*tables))))
        there = _split(joined, [map(len, each) for each in tables])
        return list(map(_Sum, self._sums, self._grids, there))

    def _passes(self, terms: _Sum, rows: _Copies) -> Iterator[Pass]:
        for problem, lengths, grid in zip(terms.problems, terms.tables, terms.grids, strict=True):
            there = problem._replace(
                rows=Rows._make(map(rows.input, problem.rows)),
                weights=rows.input(problem.weights),
                Z=self._whole.input(problem.Z),
                left_Z=self._whole.input(problem.left_Z),
            )
            yield Pass(self._gpu, there, lengths, grid, terms.is_symmetric)


def _split(array: Any, sizes: Iterable[Iterable[int]]) -> list[list[Any]]:
    """Consecutive parts, nested as their sizes are."""
    end = 0
    return [[array[end : (end := end + size)] for size in group] for group in sizes]


def _in_all_columns(problem: Problem, parameters: Array) -> Array:
    dlog_lengths = np.zeros((2, problem.Z.shape[1]))
    dlog_lengths[:, active_columns(problem)] = problem.scale * parameters[:-1].reshape(2, -1)
    return np.append(dlog_lengths, parameters[-1])
