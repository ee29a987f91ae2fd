"""Chooses how many rows to send at a time, and the grid of each pass, within the memory limit."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from psistats.arrays.device import DeviceArray
from psistats.backends.base import Footprint, Problem, Settings
from psistats.backends.cuda import geometry
from psistats.backends.cuda import gpu as gpus
from psistats.backends.cuda.layouts import row_work, scratch_lines
from psistats.backends.cuda.programs import LANES
from psistats.system.memory import DEFAULT_DEVICE_LIMIT, Memory, floats

_LEAST_SPARE_BYTES = 2**26  # with no limit given, so that even a huge result leaves room for a grid
# Several times what fits at once, so that the last wave of warps is a small part of the whole.
WARPS_PER_PROCESSOR = 48
_LEAST_OWN_POINTS = 4  # for a split, which repeats the setting up of every tile
_MOST_SPLITS = 65535
_MOST_PARTIAL_BYTES = 2**27  # more would take longer to clear and add up than they save

# For each result, the problems that add up to it. All have the same rows, and those of one result
# differ only in their lengths and scale.
Sums = list[list[Problem]]


class Grid(NamedTuple):
    """The launches of one pass over one problem."""

    rows: int  # in one launch
    own_points: int  # in one launch
    work: int  # of one launch
    groups: int  # of warps, which share out the rows
    splits: int  # of each group, which share out the own points
    scratch_lines: int
    grid_bytes: int  # working memory that grows with the grid
    row_bytes: int  # working memory that grows with the rows

    @property
    def bytes(self) -> int:
        return self.grid_bytes + self.row_bytes


class Schedule:
    """The plan of one pass. It allows for every gradient, so no sum depends on which are wanted."""

    def __init__(self, sums: Sums, backward: bool, settings: Settings, processors: int) -> None:
        choosers = [[_Grids(each, backward, processors) for each in terms] for terms in sums]
        every = [each for terms in choosers for each in terms]
        memory = _copies([terms[0] for terms in sums], backward)
        fixed, by_row = memory.fixed, memory.per_row
        for each in every:  # Each problem has a table, and gradients for its parameters.
            fixed += geometry.table_bytes(each.dims) + backward * floats(2 * each.dims + 1)
        least = fixed + by_row + max(each.least.bytes for each in every)
        self.limit = settings.memory_limit or max(DEFAULT_DEVICE_LIMIT, least + _LEAST_SPARE_BYTES)

        self.block_rows = count = len(sums[0][0].rows.mean)  # These are sent together.
        rows = min(count, settings.block_rows or count)
        if by_row:  # The rows' copies get up to half of the spare memory.
            most_rows = 1 + max(0, self.limit - least) // (2 * by_row)
            rows = self.block_rows = _even(count, min(rows, most_rows))
        copies = fixed + rows * by_row
        warps = settings.launch_blocks or WARPS_PER_PROCESSOR * processors
        self.grids = [
            [each.best(rows, warps, self.limit - copies) for each in terms] for terms in choosers
        ]
        largest = max(grid.bytes for terms in self.grids for grid in terms)
        on_host = 3 * fixed + backward * rows * by_row, 3 * fixed + backward * by_row
        self.footprint = Footprint(rows, 1, *on_host, copies + largest, least)


def _copies(problems: list[Problem], backward: bool) -> Memory:
    """The device memory for copies of host arrays, given one problem of each sum."""

    def entries(arrays: Iterable[Any]) -> int:
        return sum({id(array): array.size for array in arrays if array is not None}.values())

    rows, passes = problems[0].rows, 1 + backward  # a gradient is as large as its array
    fixed = passes * entries(Z for each in problems for Z in (each.Z, each.left_Z))
    if isinstance(rows.mean, DeviceArray):
        return Memory(floats(fixed))
    fixed += sum(math.prod(each.shape) for each in problems if not each.per_row)
    by_row = passes * entries([*rows, *(each.weights for each in problems)]) // len(rows.mean)
    by_row += backward * sum(each.weights is None for each in problems)
    by_row += max(each.per_row * math.prod(each.shape[1:]) for each in problems)
    return Memory(floats(fixed), floats(by_row))


class _Grids:
    """Finds the grids that could serve one pass over one problem."""

    def __init__(self, problem: Problem, backward: bool, processors: int) -> None:
        self._problem, self._backward, self._processors = problem, backward, processors
        self.dims, form = len(geometry.active_columns(problem)), problem.rows.form
        # A backward pass may sweep from either side, but never from the constant's.
        _, left, right = problem.shape
        self._own_points = max(left, right) if backward else left
        others = (1 if problem.left is None else self._own_points) if backward else right
        sums = problem.weight_columns
        self._split_work, self._own_work = row_work(form, self.dims, sums, backward, others)
        self._lines = scratch_lines(form, self.dims, sums, backward)
        self.least = self._arrange(1, 1, 1)

    def best(self, rows: int, warps: int, limit: int) -> Grid:
        """The largest grid that fits the limit, or else `least`."""
        while True:
            grid = self._arrange(rows, warps, min(_MOST_PARTIAL_BYTES, limit // 4))
            rows, warps = grid.rows, min(warps, 2 * grid.groups * grid.splits - 1)
            if grid.bytes <= limit or rows == warps == 1:
                return grid
            if rows > 1 and (warps == 1 or grid.row_bytes > grid.grid_bytes):
                rows = _divide_up(rows, 2)
            else:
                warps //= 2

    def _arrange(self, rows: int, warps: int, partial_bytes: int) -> Grid:
        problem, backward = self._problem, self._backward
        (_, left, right), columns, sums = problem.shape, problem.Z.shape[1], problem.weight_columns
        values = 0 if problem.per_row else sums * left * right
        by_group = floats(self._own_points * columns if backward else values)
        most_groups = max(1, min(warps, partial_bytes // max(1, by_group)))

        rows = min(rows, LANES * self._most_tiles(warps, most_groups))
        tiles = _divide_up(rows, LANES)
        groups = _even(tiles, most_groups)
        # With very many points, even one tile of rows is too much work for a launch.
        affordable = self._most_work(warps) // (LANES * tiles * (self._split_work + self._own_work))
        useful = _divide_up(self._own_points, _LEAST_OWN_POINTS)
        splits = max(1, min(warps // groups, useful, affordable, _MOST_SPLITS))
        room = self._most_work(groups * splits) // (LANES * tiles) - splits * self._split_work
        own_points = min(self._own_points, max(splits, room // self._own_work))
        work = LANES * tiles * (splits * self._split_work + own_points * self._own_work)

        by_warp = floats(LANES * (self._lines + backward * (2 * self.dims + 1)))
        inputs = sum(math.prod(array.shape[1:]) for array in problem.rows if array is not None)
        by_row = floats(splits * (inputs + sums)) if backward and splits > 1 else 0
        sizes = groups * (by_group + splits * by_warp), rows * by_row
        return Grid(rows, own_points, work, groups, splits, self._lines, *sizes)

    def _most_work(self, warps: int) -> int:
        return gpus.WORK_PER_PROCESSOR * min(warps, self._processors)

    def _most_tiles(self, warps: int, groups: int) -> int:
        """The most tiles of rows in one launch, rounded down so that they share out evenly."""
        # A split repeats some work, which adds at most this much for each of its own points.
        by_own = self._own_work + _divide_up(self._split_work, _LEAST_OWN_POINTS)
        tiles = self._most_work(warps) // (LANES * (self._split_work + self._own_points * by_own))
        if tiles >= groups:
            return tiles - tiles % groups
        return warps // _divide_up(warps, max(1, tiles))


def _even(total: int, most: int) -> int:
    """The least size that covers ``total`` in as few steps as ``most`` does."""
    return _divide_up(total, _divide_up(total, most))


def _divide_up(total: int, size: int) -> int:
    return -(-total // size)
