"""Chooses the grid of a pass, and the rows that it takes at a time, within the memory limit."""

from typing import NamedTuple

from psistats.backends.base import Footprint, Problem, Settings
from psistats.backends.cuda import geometry
from psistats.backends.cuda.programs import LANES, scratch_lines
from psistats.device import DeviceArray

DEFAULT_DEVICE_LIMIT = 2**29
# Several times what fits at once, so that the last wave of warps is a small part of the whole.
WARPS_PER_PROCESSOR = 48
_LEAST_OWN_POINTS = 4  # for a split, which repeats the setting up of every tile
_MOST_SPLITS = 65535
_MOST_PARTIAL_BYTES = 2**27  # more would take longer to clear and add up than they save


class Schedule(NamedTuple):
    rows: int  # a launch
    groups: int
    splits: int
    scratch_lines: int
    grid_bytes: int  # working memory that grows with the grid, or is fixed
    row_bytes: int  # and that which grows with the rows
    host_bytes: int

    @property
    def device_bytes(self) -> int:
        return self.grid_bytes + self.row_bytes


class Scheduler:
    """For one pass over one problem."""

    def __init__(self, problem: Problem, backward: bool, settings: Settings) -> None:
        self._problem, self._backward, self._settings = problem, backward, settings
        self._dims = len(geometry.active_columns(problem))
        self.least = self._arrange(1, 1, 1)
        self.limit = settings.memory_limit or max(DEFAULT_DEVICE_LIMIT, self.least.device_bytes)

    def best(self, processors: int) -> Schedule:
        """The largest that fits the limit, or else `least`."""
        count = len(self._problem.rows.mean)
        rows = min(count, self._settings.block_rows or count)
        warps = self._settings.launch_blocks or WARPS_PER_PROCESSOR * processors
        while True:
            schedule = self._arrange(rows, warps, min(_MOST_PARTIAL_BYTES, self.limit // 4))
            warps = min(warps, 2 * schedule.groups * schedule.splits - 1)
            if schedule.device_bytes <= self.limit or rows == warps == 1:
                return schedule
            if rows > 1 and (warps == 1 or schedule.row_bytes > schedule.grid_bytes):
                rows = _divide_up(rows, 2)
            else:
                warps //= 2

    def footprint(self, processors: int) -> Footprint:
        best, least = self.best(processors), self.least
        return Footprint(
            best.rows, 1, best.host_bytes, least.host_bytes, best.device_bytes, least.device_bytes
        )

    def _arrange(self, rows: int, warps: int, partial_bytes: int) -> Schedule:
        problem, dims, backward = self._problem, self._dims, self._backward
        (points, columns), sums = problem.Z.shape, problem.weight_columns
        pairs = problem.shape[1] * points
        summed = 0 if problem.per_row else sums * pairs
        by_group = geometry.point_lines(problem) * dims if backward else summed

        tiles = _divide_up(rows, LANES)
        groups = max(1, min(tiles, warps, partial_bytes // max(1, 8 * by_group)))
        groups = _divide_up(tiles, _divide_up(tiles, groups))  # as few as finish equally soon
        own_points = max(problem.shape[1:]) if backward else problem.shape[1]
        splits = min(warps // groups, _divide_up(own_points, _LEAST_OWN_POINTS), _MOST_SPLITS)

        lines = scratch_lines(problem.rows.form, dims, sums, backward)
        by_warp = lines * LANES + backward * (2 * dims + 1)
        table = geometry.table_size(problem, dims)
        grid = table + groups * (by_group + splits * by_warp)
        inputs = sum(array is not None for array in problem.rows) * columns + sums
        by_row = backward * splits * inputs
        host = 3 * table
        if not isinstance(problem.rows.mean, DeviceArray):
            transferred = inputs + problem.per_row * pairs
            grid += backward * summed
            by_row += transferred
            host += backward * (summed + rows * transferred)
        return Schedule(rows, groups, splits, lines, 8 * grid, 8 * rows * by_row, 8 * host)


def _divide_up(total: int, size: int) -> int:
    return -(-total // size)
