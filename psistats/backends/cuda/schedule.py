"""Chooses how many rows to send at a time, and the grid of each pass, within the memory limit."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from psistats.arrays.device import DeviceArray
from psistats.backends.base import Footprint, Problem, Settings
from psistats.backends.cuda import geometry
from psistats.backends.cuda import gpu as gpus
from psistats.backends.cuda.layouts import Variant, variants
from psistats.backends.cuda.programs import LANES
from psistats.system.memory import DEFAULT_DEVICE_LIMIT, Memory, floats

_LEAST_SPARE_BYTES = 2**26  # with no limit given, so that even a huge result leaves room for a grid
RESIDENT_WARPS = 8  # The registers of one processor hold this many at once.
WARPS_PER_PROCESSOR = 2 * RESIDENT_WARPS
_LEAST_LEFT_POINTS = 4  # for a split, which prepares all the points again
_STRIP = 16  # The constant's side has one point, so its splits share out strips of this many.
_MOST_SPLITS = 65535
_MOST_PARTIAL_BYTES = 2**27  # more would take longer to clear and add up than they save

# For each result, the problems that add up to it. All have the same rows, and those of one result
# differ only in their lengths and scale.
Sums = list[list[Problem]]


class Wanted(NamedTuple):
    values: bool
    gradients: bool


VALUES, GRADIENTS, BOTH = Wanted(True, False), Wanted(False, True), Wanted(True, True)


class Grid(NamedTuple):
    """The launches of one pass over one problem."""

    variants: list[Variant]
    rows: int  # in one launch
    left_points: int  # in one launch
    work: int  # of one launch
    groups: int  # of warps, which share out the rows
    splits: int  # of each group, which share out the pairs
    scratch_lines: int
    grid_bytes: int  # working memory that grows with the grid
    row_bytes: int  # working memory that grows with the rows

    @property
    def bytes(self) -> int:
        return self.grid_bytes + self.row_bytes


class Schedule:
    """The plan of one pass. It allows for every gradient, so no sum depends on which are wanted."""

    def __init__(self, sums: Sums, wanted: Wanted, settings: Settings, processors: int) -> None:
        self.wanted, backward = wanted, wanted.gradients
        choosers = [[_Grids(each, wanted, settings, processors) for each in terms] for terms in sums]
        every = [each for terms in choosers for each in terms]
        memory = _copies([terms[0] for terms in sums], wanted)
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
        on_host = 3 * fixed + rows * by_row, 3 * fixed + by_row
        self.footprint = Footprint(rows, 1, *on_host, copies + largest, least)


def _copies(problems: list[Problem], wanted: Wanted) -> Memory:
    """The device memory for copies of host arrays, given one problem of each sum."""

    def entries(arrays: Iterable[Any]) -> int:
        return sum({id(array): array.size for array in arrays if array is not None}.values())

    rows, backward = problems[0].rows, wanted.gradients
    passes, results = 1 + backward, sum(wanted)  # A gradient is as large as its array.
    fixed = passes * entries(Z for each in problems for Z in (each.Z, each.left_Z))
    if isinstance(rows.mean, DeviceArray):
        return Memory(floats(fixed))
    fixed += results * sum(math.prod(each.shape) for each in problems if not each.per_row)
    by_row = passes * entries([*rows, *(each.weights for each in problems)]) // len(rows.mean)
    by_row += backward * sum(each.weights is None for each in problems)
    by_row += results * max(each.per_row * math.prod(each.shape[1:]) for each in problems)
    return Memory(floats(fixed), floats(by_row))


class _Grids:
    """Finds the grids that could serve one pass over one problem."""

    def __init__(self, problem: Problem, wanted: Wanted, settings: Settings, processors: int) -> None:
        self._problem, self._wanted, self._processors = problem, wanted, processors
        self._variants = sweeps = variants(problem, settings)
        self.dims, sums, backward = sweeps[0].dims, problem.weight_columns, wanted.gradients
        _, left, right = problem.shape
        works = (each.work((left, right), sums, backward) for each in sweeps)
        self._split_work, self._left_work = map(max, zip(*works, strict=True))
        self._lines = max(each.scratch_lines(left, sums, backward) for each in sweeps)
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
        problem, backward = self._problem, self._wanted.gradients
        (_, left, right), columns, sums = problem.shape, problem.Z.shape[1], problem.weight_columns
        by_group = floats(sums * left * right) if self._wanted.values and not problem.per_row else 0
        most_groups = max(1, min(warps, partial_bytes // max(1, by_group)))
        by_left = 0 if problem.left is None else floats(2 * self.dims * right)  # in the table of gaps
        most_left = max(1, min(left, partial_bytes // max(1, by_left)))

        rows = min(rows, LANES * self._most_tiles(warps, most_groups))
        tiles = _divide_up(rows, LANES)
        groups = _even(tiles, most_groups)
        # With very many points, even one tile of rows is too much work for a launch.
        affordable = self._most_work(warps) // (LANES * tiles * (self._split_work + self._left_work))
        useful = _divide_up(right, _STRIP) if left == 1 else _divide_up(most_left, _LEAST_LEFT_POINTS)
        splits = max(1, min(warps // groups, useful, affordable, _MOST_SPLITS))
        room = self._most_work(groups * splits) // (LANES * tiles) - splits * self._split_work
        left_points = min(most_left, max(splits, room // self._left_work))
        work = LANES * tiles * (splits * self._split_work + left_points * self._left_work)

        points = right if problem.left_Z is None else left + right
        of_warp = backward * (points * columns + 2 * self.dims + 1)  # its partial sums
        by_warp = floats(LANES * self._lines + (groups * splits > 1) * of_warp)
        inputs = sum(math.prod(array.shape[1:]) for array in problem.rows if array is not None)
        by_row = splits * (inputs + sums) if backward and splits > 1 else 0
        grid_bytes = groups * ((groups > 1) * by_group + splits * by_warp) + left_points * by_left
        if len(self._variants) > 1:  # There are marks for the rows, and a unit for the upstream.
            by_row, grid_bytes = by_row + 1, grid_bytes + floats(1)
        sizes = self._lines, grid_bytes, rows * floats(by_row)
        return Grid(self._variants, rows, left_points, work, groups, splits, *sizes)

    def _most_work(self, warps: int) -> int:
        return gpus.WORK_PER_PROCESSOR * min(warps, self._processors)

    def _most_tiles(self, warps: int, groups: int) -> int:
        """The most tiles of rows in one launch, rounded down so that they share out evenly."""
        # A split repeats some work, which adds at most this much for each of its left points.
        by_left = self._left_work + _divide_up(self._split_work, _LEAST_LEFT_POINTS)
        by_row = self._split_work + self._problem.shape[1] * by_left
        tiles = self._most_work(warps) // (LANES * by_row)
        if tiles >= groups:
            return tiles - tiles % groups
        return warps // _divide_up(warps, max(1, tiles))


def _even(total: int, most: int) -> int:
    """The least size that covers ``total`` in as few steps as ``most`` does."""
    return _divide_up(total, _divide_up(total, most))


def _divide_up(total: int, size: int) -> int:
    return -(-total // size)
