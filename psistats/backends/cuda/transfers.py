"""Runs the passes of a batch so that each host array crosses once, however many terms read it."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.arrays.device import DeviceArray
from psistats.backends.base import Problem
from psistats.backends.cuda.geometry import active_columns, table
from psistats.backends.cuda.gpu import Gpu
from psistats.backends.cuda.grids import Grid
from psistats.backends.cuda.passes import Gradients, Pass
from psistats.backends.cuda.schedule import Schedule, Sums
from psistats.rows import Rows, blocks

_NO_GRADIENTS = Gradients(Rows._make([None] * 3), None, None, None, False)


class _Traffic(NamedTuple):
    """Arrays on either side, or None. The targets are added to."""

    inputs: list[Any]
    targets: list[Any]

    def plus(self, other: "_Traffic") -> "_Traffic":
        return _Traffic(self.inputs + other.inputs, self.targets + other.targets)


class _Copies:
    """A block of each host array, on the device. They go up together, and come back together."""

    def __init__(self, gpu: Gpu, traffic: _Traffic, block: slice = slice(None)) -> None:
        self._gpu, self.block = gpu, block
        inputs, self._targets = (
            {id(each): each[block] for each in arrays if isinstance(each, np.ndarray)}
            for arrays in traffic
        )
        self._sums = gpu.zeros(sum(each.size for each in self._targets.values()))
        sums = self._sums.split([each.shape for each in self._targets.values()])
        there = *gpu.several_packed(list(inputs.values())), *sums
        self._there = dict(zip([*inputs, *self._targets], there, strict=True))

    def __getitem__(self, array: Any) -> Any:
        if isinstance(array, DeviceArray):
            return array[self.block]
        return None if array is None else self._there[id(array)]

    def bring_back(self) -> None:
        sums, begin = self._gpu.download(self._sums), 0
        for array in self._targets.values():
            array += sums[begin : (begin := begin + array.size)].reshape(array.shape)


class _Term(NamedTuple):
    problem: Problem
    grid: Grid
    dimensions: Array
    dparameters: Array  # for the active columns' lengths, at unit scale, and for the scale


class _Sum(NamedTuple):
    """The problems that add up to one result, with the arrays that they read and add to."""

    terms: list[_Term]
    values: Any  # None if they are not wanted
    upstream: Any  # None if no gradient is wanted
    into: Gradients

    @property
    def first(self) -> Problem:
        return self.terms[0].problem

    @property
    def is_symmetric(self) -> bool:
        """If so, each pair of terms comes in only one order, and the transpose gives the other."""
        return self.first.left is self.first.right

    def by_row(self) -> _Traffic:
        """A result or an upstream gradient for each row is large, and travels alone."""
        first, into = self.first, self.into
        return _Traffic([*first.rows, first.weights], [*into.rows, into.weights])

    def shared(self) -> _Traffic:
        first, into = self.first, self.into
        inputs = [first.Z, first.left_Z, *(term.dimensions for term in self.terms)]
        targets = [into.left_Z, into.right_Z]
        targets += [term.dparameters for term in self.terms if into.wants_parameters]
        traffic = _Traffic(inputs, targets)
        return traffic if first.per_row else traffic.plus(_Traffic([self.upstream], [self.values]))


class Run:
    """A pass over some sums. Host rows stream through in blocks. Results lie where the rows do."""

    def __init__(self, gpu: Gpu, sums: Sums, schedule: Schedule) -> None:
        self._gpu, self._wants_values = gpu, schedule.wanted.values
        self._terms = [list(map(_term, *each)) for each in zip(sums, schedule.grids, strict=True)]
        mean = sums[0][0].rows.mean
        self._blocks = blocks(len(mean), schedule.block_rows)
        self._resident = isinstance(mean, DeviceArray)

    def compute(self, upstreams: Sequence[Any] = (), into: Sequence[Gradients] = ()) -> list[Any]:
        """Adds any gradients to their targets. Returns the values, if the schedule has them."""
        gpu, is_one_block = self._gpu, len(self._blocks) == 1
        with gpu.session():
            given = itertools.zip_longest(self._terms, upstreams, into)
            sums = list(itertools.starmap(self._sum, given))
            by_row = shared = _Traffic([], [])
            for each in sums:
                by_row, shared = by_row.plus(each.by_row()), shared.plus(each.shared())
            whole = _Copies(gpu, shared.plus(by_row) if is_one_block else shared)
            for block in self._blocks:
                self._add_block(sums, whole, whole if is_one_block else _Copies(gpu, by_row, block))
            for each in sums:
                if self._wants_values and each.is_symmetric and not self._is_streamed(each.first):
                    gpu.symmetrize(whole[each.values])
            whole.bring_back()
        return [each.values for each in sums]

    def parameters(self) -> list[list[Array]]:
        """For each problem, what `Backend.backward` returns. Call `compute` first."""
        return [list(map(_in_all_columns, terms)) for terms in self._terms]

    def _sum(self, terms: list[_Term], upstream: Any, into: Gradients | None) -> _Sum:
        shape, values = terms[0].problem.shape, None
        if self._wants_values:
            values = self._gpu.zeros(*shape) if self._resident else np.zeros(shape)
        if into and into.is_wanted:
            return _Sum(terms, values, upstream, into)
        return _Sum(terms, values, None, _NO_GRADIENTS)

    def _is_streamed(self, problem: Problem) -> bool:
        return problem.per_row and not self._resident

    def _add_block(self, sums: Iterable[_Sum], whole: _Copies, rows: _Copies) -> None:
        for each in sums:
            if each.values is not None or each.upstream is not None:
                self._add_sum(each, whole, rows)
        if rows is not whole:
            rows.bring_back()

    def _add_sum(self, given: _Sum, whole: _Copies, rows: _Copies) -> None:
        gpu, first, into = self._gpu, given.first, given.into
        if first.per_row and given.upstream is not None:
            upstream = gpu.packed(given.upstream[rows.block])
        else:
            upstream = whole[given.upstream]
        streams_values = self._wants_values and self._is_streamed(first)
        values = (
            gpu.zeros(*given.values[rows.block].shape) if streams_values else whole[given.values]
        )
        targets = {f"d{name}": rows[array] for name, array in into.rows._asdict().items()}
        targets |= {"values": values, "dweights": rows[into.weights]}
        targets |= {"left_dz": whole[into.left_Z], "right_dz": whole[into.right_Z]}
        for term in given.terms:
            there = term.problem._replace(
                rows=Rows._make(rows[array] for array in first.rows),
                weights=rows[first.weights],
                Z=whole[first.Z],
                left_Z=whole[first.left_Z],
            )
            targets["dparameters"] = whole[term.dparameters] if into.wants_parameters else None
            launches = Pass(gpu, there, whole[term.dimensions], term.grid, given.is_symmetric)
            launches.run(upstream, targets)
        if streams_values:
            if given.is_symmetric:
                gpu.symmetrize(values)
            gpu.download(values, given.values[rows.block])


def _term(problem: Problem, grid: Grid) -> _Term:
    return _Term(problem, grid, table(problem), np.zeros(2 * len(active_columns(problem)) + 1))


def _in_all_columns(term: _Term) -> Array:
    problem, found = term.problem, term.dparameters
    dlog_lengths = np.zeros((2, problem.Z.shape[1]))
    dlog_lengths[:, active_columns(problem)] = problem.scale * found[:-1].reshape(2, -1)
    return np.append(dlog_lengths, found[-1])
