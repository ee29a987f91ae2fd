"""Chooses the grid of one pass: enough warps to fill the GPU, in short launches that fit memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

from psistats.backends.base import Problem, Settings
from psistats.backends.cuda import gpu as gpus
from psistats.backends.cuda.layouts import Variant, variants
from psistats.backends.cuda.programs import LANES
from psistats.system.memory import floats

RESIDENT_WARPS = 8  # The registers of one processor hold this many at once.
WARPS_PER_PROCESSOR = 2 * RESIDENT_WARPS
_LEAST_LEFT_POINTS = 4  # for a split that prepares all the points again
_HELD_POINTS = 32  # by strips; with fewer, preparing the right points again would take too long
_STRIP = 16
_MOST_SPLITS = 65535
_MOST_PARTIAL_BYTES = 2**27  # more would take longer to clear and add up than they save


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
    by_strips: bool  # Splits share out the right points, and hold only the launch's left ones.
    scratch_lines: int = 0
    grid_bytes: int = 0  # working memory that grows with the grid
    row_bytes: int = 0  # working memory that grows with the rows

    @property
    def warps(self) -> int:
        return self.groups * self.splits

    @property
    def bytes(self) -> int:
        return self.grid_bytes + self.row_bytes


class Grids:
    """Finds the grids that could serve one pass over one problem."""

    def __init__(
        self, problem: Problem, wanted: Wanted, settings: Settings, processors: int
    ) -> None:
        self._problem, self._wanted, self._processors = problem, wanted, processors
        self._variants = variants(problem, settings)
        self.dims, (_, left, right) = self._variants[0].dims, problem.shape
        self._split_work, self._left_work = self._work(left, right)
        is_summed = wanted.values and not problem.per_row
        self._group_bytes = is_summed * floats(problem.weight_columns * left * right)
        # The table of gaps takes this much for each left point.
        self._gap_bytes = 0 if problem.left is None else floats(2 * self.dims * right)
        self.least = self._holding_all(1, 1, 1)

    def best(self, rows: int, warps: int, limit: int) -> Grid:
        """The largest grid that fits the limit, or else `least`."""
        usual = self._fitted(self._holding_all, rows, warps, limit)
        # Mixed precision reads every point to decide whether it suits a row.
        if 4 * usual.warps > warps or self._variants[0].is_mixed:
            return usual
        other = self._fitted(self._by_strips, rows, warps, limit)
        fits = other.bytes <= limit and other.work <= self._most_work(other.warps)
        return other if fits and other.warps > 2 * usual.warps else usual

    def _fitted(
        self, arrange: Callable[[int, int, int], Grid], rows: int, warps: int, limit: int
    ) -> Grid:
        while True:
            grid = arrange(rows, warps, min(_MOST_PARTIAL_BYTES, limit // 4))
            rows, warps = grid.rows, min(warps, 2 * grid.warps - 1)
            if grid.bytes <= limit or rows == warps == 1:
                return grid
            if rows > 1 and (warps == 1 or grid.row_bytes > grid.grid_bytes):
                rows = _divide_up(rows, 2)
            else:
                warps //= 2

    def _holding_all(self, rows: int, warps: int, partial_bytes: int) -> Grid:
        """Each warp prepares all the left points, which in psi2 serve as the right ones too."""
        _, left, right = self._problem.shape
        most_groups, most_left = self._most_groups_and_left(warps, partial_bytes)
        # A split repeats some work, which adds at most this much for each of its left points.
        by_left = self._left_work + _divide_up(self._split_work, _LEAST_LEFT_POINTS)
        rows = min(rows, self._most_rows(self._split_work + left * by_left, warps, most_groups))
        tiles = _divide_up(rows, LANES)
        groups = even_size(tiles, most_groups)
        # With very many points, even one tile of rows is too much work for a launch.
        affordable = self._most_work(warps) // (
            LANES * tiles * (self._split_work + self._left_work)
        )
        useful = (
            _divide_up(right, _STRIP) if left == 1 else _divide_up(most_left, _LEAST_LEFT_POINTS)
        )
        splits = max(1, min(warps // groups, useful, affordable, _MOST_SPLITS))
        room = self._most_work(groups * splits) // (LANES * tiles) - splits * self._split_work
        left_points = min(most_left, max(splits, room // self._left_work))
        work = LANES * tiles * (splits * self._split_work + left_points * self._left_work)
        return self._with_memory(
            Grid(self._variants, rows, left_points, work, groups, splits, False)
        )

    def _by_strips(self, rows: int, warps: int, partial_bytes: int) -> Grid:
        """For points so many that there is no room for each warp to hold them all."""
        right = self._problem.shape[2]
        most_groups, most_left = self._most_groups_and_left(warps, partial_bytes)
        left_points, strips = min(most_left, _HELD_POINTS), _divide_up(right, _STRIP)
        by_row = strips * self._work(left_points, _STRIP)[0] + left_points * self._left_work
        rows = min(rows, self._most_rows(by_row, warps, most_groups))
        tiles = _divide_up(rows, LANES)
        groups, work = even_size(tiles, most_groups), LANES * tiles * by_row
        splits = min(warps // groups, strips, _MOST_SPLITS)
        return self._with_memory(
            Grid(self._variants, rows, left_points, work, groups, splits, True)
        )

    def _with_memory(self, grid: Grid) -> Grid:
        problem, backward, sums = (
            self._problem,
            self._wanted.gradients,
            self._problem.weight_columns,
        )
        (_, left, right), columns = problem.shape, problem.Z.shape[1]
        held = grid.left_points if grid.by_strips else left
        lines = max(each.scratch_lines(held, sums, backward) for each in self._variants)
        points = right if problem.left_Z is None else left + right
        of_warp = backward * (points * columns + 2 * self.dims + 1)  # its partial sums
        grid_bytes = grid.warps * floats(LANES * lines + (grid.warps > 1) * of_warp)
        grid_bytes += (grid.groups > 1) * grid.groups * self._group_bytes
        grid_bytes += grid.left_points * self._gap_bytes
        inputs = sum(math.prod(array.shape[1:]) for array in problem.rows if array is not None)
        by_row = grid.splits * (inputs + sums) if backward and grid.splits > 1 else 0
        if len(self._variants) > 1:  # There are marks for the rows, and a unit for the upstream.
            by_row, grid_bytes = by_row + 1, grid_bytes + floats(1)
        return grid._replace(
            scratch_lines=lines, grid_bytes=grid_bytes, row_bytes=grid.rows * floats(by_row)
        )

    def _work(self, left: int, right: int) -> tuple[int, int]:
        """`Variant.work`, for the most costly sweep."""
        sums, backward = self._problem.weight_columns, self._wanted.gradients
        once, by_left = zip(
            *(each.work((left, right), sums, backward) for each in self._variants), strict=True
        )
        return max(once), max(by_left)

    def _most_groups_and_left(self, warps: int, partial_bytes: int) -> tuple[int, int]:
        """As many as keep the groups' values, and the table of gaps, each within those bytes."""
        groups, left = (
            partial_bytes // max(1, each) for each in (self._group_bytes, self._gap_bytes)
        )
        return max(1, min(warps, groups)), max(1, min(self._problem.shape[1], left))

    def _most_work(self, warps: int) -> int:
        return gpus.WORK_PER_PROCESSOR * min(warps, self._processors)

    def _most_rows(self, work_of_a_row: int, warps: int, groups: int) -> int:
        """The most in one launch, rounded down so that their tiles share out evenly."""
        tiles = self._most_work(warps) // (LANES * work_of_a_row)
        if tiles >= groups:
            return LANES * (tiles - tiles % groups)
        return LANES * (warps // _divide_up(warps, max(1, tiles)))


def even_size(total: int, most: int) -> int:
    """The least size that covers ``total`` in as few steps as ``most`` does."""
    return _divide_up(total, _divide_up(total, most))


def _divide_up(total: int, size: int) -> int:
    return -(-total // size)
