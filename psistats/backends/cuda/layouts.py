"""Where each input form's kernels keep a row's numbers, and how much work they do."""

import bisect
from typing import NamedTuple

from psistats.backends.cuda.programs import LANES, Program
from psistats.rows import Form


class Layout(NamedTuple):
    """In each pair of counts, the forward pass needs the first, and the backward pass both."""

    name: str  # of the class in the CUDA sources
    tile: int  # other points; it is cut where shared memory is short
    cut_offs: tuple[int, int]  # the most dimensions at tiers 0 and 1, at which no register spills
    scratch_arrays: tuple[tuple[int, int], ...]  # of one number a dimension, at each tier
    work: tuple[int, int]  # for a pair and a dimension


LAYOUTS = {
    Form.GAUSSIAN: Layout("Gaussian", 32, (10, 22), ((3, 0), (5, 2), (6, 4)), (1, 2)),
    Form.SPIKE_AND_SLAB: Layout("SpikeAndSlab", 28, (11, 16), ((3, 3), (4, 5), (10, 11)), (23, 10)),
    Form.FULL_GAUSSIAN: Layout("FullGaussian", 16, (10, 16), ((6, 4), (22, 4), (23, 7)), (2, 3)),
}
_EXPONENTIAL_WORK = 20


def primitive(form: Form, dims: int) -> Program:
    """The program for an input form and a number of active dimensions."""
    layout, tier = LAYOUTS[form], _tier(form, dims)
    macros = {"PSI_FORM": layout.name, "PSI_DIMS": dims, "PSI_TIER": tier, "PSI_TILE": layout.tile}
    return Program("primitive.cu", tuple(macros.items()))


def scratch_lines(form: Form, dims: int, sums: int, backward: bool) -> int:
    """The lines of 32 numbers that a warp takes from scratch memory. It traps if they run out."""
    layout, tier = LAYOUTS[form], _tier(form, dims)
    arrays, more_arrays = layout.scratch_arrays[tier]
    lines = arrays * dims + backward * (more_arrays * dims + 2 * sums)
    if form == Form.FULL_GAUSSIAN:
        lines += (4 + backward) * triangle(dims)
    if tier == 2:  # a bound on what would have been in shared memory
        lines += 6 * (dims + 4) + 2 * LANES
    return lines


def triangle(order: int) -> int:
    """The entries of a triangular matrix."""
    return order * (order + 1) // 2


def factoring_work(order: int) -> int:
    """The work of factoring one covariance in the worst case, which is a singular one."""
    return 16 * order**3 + 200 * order**2


def row_work(
    form: Form, dims: int, sums: int, backward: bool, other_points: int
) -> tuple[int, int]:
    """Estimates a row's work: once in each split, and again for each of a sweep's own points."""
    layout = LAYOUTS[form]
    by_pair = _EXPONENTIAL_WORK + (layout.work[0] + backward * layout.work[1]) * dims
    by_point, once = 4 * dims, 60 * dims
    if form == Form.FULL_GAUSSIAN:
        by_point, once = by_point + 3 * triangle(dims), factoring_work(dims)
    tiles = -(-other_points // layout.tile)
    by_own = other_points * (by_pair + 4 * (sums - 1)) + 4 * tiles * by_point
    return once + other_points * by_point, by_own


def _tier(form: Form, dims: int) -> int:
    return bisect.bisect_left(LAYOUTS[form].cut_offs, dims)
