"""Chooses how many rows to send at a time, and the grid of each pass, within the memory limit."""

import math
from collections.abc import Iterable
from typing import Any

from psistats.arrays.device import DeviceArray
from psistats.backends.base import Footprint, Problem, Settings
from psistats.backends.cuda import geometry
from psistats.backends.cuda.grids import WARPS_PER_PROCESSOR, Grids, Wanted, even_size
from psistats.system.memory import DEFAULT_DEVICE_LIMIT, Memory, floats

# For each result, the problems that add up to it. All have the same rows, and those of one result
# differ only in their lengths and scale.
Sums = list[list[Problem]]


class Schedule:
    """The plan of one pass. It allows for every gradient, so no sum depends on which are wanted."""

    def __init__(self, sums: Sums, wanted: Wanted, settings: Settings, processors: int) -> None:
        self.wanted, backward = wanted, wanted.gradients
        choosers = [[Grids(each, wanted, settings, processors) for each in terms] for terms in sums]
        every = [each for terms in choosers for each in terms]
        memory = _copies([terms[0] for terms in sums], wanted)
        fixed, by_row = memory.fixed, memory.per_row
        for each in every:  # Each problem has a table, and gradients for its parameters.
            fixed += geometry.table_bytes(each.dims) + backward * floats(2 * each.dims + 1)
        least = fixed + by_row + max(each.least.bytes for each in every)
        # With no limit given, even a huge result leaves room for a grid.
        self.limit = settings.memory_limit or max(DEFAULT_DEVICE_LIMIT, least + least // 2)

        self.block_rows = count = len(sums[0][0].rows.mean)  # These are sent together.
        rows = min(count, settings.block_rows or count)
        if by_row:  # The rows' copies get up to half of the spare memory.
            most_rows = 1 + max(0, self.limit - least) // (2 * by_row)
            rows = self.block_rows = even_size(count, min(rows, most_rows))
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
