"""Which kernels serve a problem, how much scratch memory they take, and how much work they do."""

import bisect
from typing import NamedTuple

from psistats.backends.base import Problem, Settings
from psistats.backends.cuda.geometry import active_columns
from psistats.backends.cuda.programs import Program
from psistats.backends.device import MIXED, MOST_MIXED_COLUMNS
from psistats.rows import Form


class Layout(NamedTuple):
    """One class in ``kernels/cuda/forms``. Each tuple of counts multiplies 1, Q, Q² and Q³."""

    name: str
    cut_offs: tuple[int, int]  # the most dimensions at tiers 0 and 1, at which no register spills
    of_row: tuple[int, ...]  # numbers in scratch memory
    of_point: tuple[int, ...]  # factors; a backward pass has at most as many sums again
    row_work: tuple[int, ...]
    point_work: tuple[int, ...]  # a backward pass does up to three times this and the next
    pair_work: tuple[int, ...]


_SINGULAR_WORK = (0, 60, 200, 16)  # of factoring a covariance, in the worst case
# By the form of the inputs, and by whether the pair loop forms covariances.
LAYOUTS = {
    (Form.GAUSSIAN, False): Layout("Gaussian", (10, 24), (0, 14), (1,), (0, 60), (0, 4), (14, 1)),
    (Form.GAUSSIAN, True): Layout("Gaussian", (10, 24), (0, 14), (2,), (0, 99), (30, 5), (18, 1)),
    (Form.SPIKE_AND_SLAB, False): Layout(
        "SpikeAndSlab", (10, 16), (0, 20), (0, 2), (0, 60), (0, 18), (2, 16)
    ),
    (Form.SPIKE_AND_SLAB, True): Layout(
        "SpikeAndSlabCovariance", (3, 12), (0, 32), (0, 4), (0, 200), (0, 80), (2, 24)
    ),
    (Form.FULL_GAUSSIAN, False): Layout(
        "FullGaussian", (12, 20), (0, 12, 3), (0, 1), _SINGULAR_WORK, (0, 4, 1), (14, 3)
    ),
    (Form.FULL_GAUSSIAN, True): Layout(
        "FullCovariance", (10, 20), (0, 19, 20), (2, 2), (0, 200, 500, 80), (14, 4, 3), (18, 1)
    ),
}
_STRIP_AT_TIER_2 = 8


class Variant(NamedTuple):
    """The compile-time choices of a sweep."""

    form: Form
    dims: int
    is_covariance: bool = False
    is_mixed: bool = False

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.form, self.is_covariance or self.is_mixed]

    @property
    def tier(self) -> int:
        return bisect.bisect_left(self.layout.cut_offs, self.dims)

    @property
    def program(self) -> Program:
        psi2 = "kCovariancePlusMeans" if self.is_mixed else "kPsi2"
        macros = {
            "PSI_FORM": self.layout.name,
            "PSI_DIMS": self.dims,
            "PSI_TIER": self.tier,
            "PSI_REAL": "float" if self.is_mixed else "double",
            "PSI_STATISTIC": "kCovariance" if self.is_covariance else psi2,
        }
        return Program("primitive.cu", tuple(macros.items()))

    def scratch_lines(self, held_points: int, sums: int, backward: bool) -> int:
        """The most lines of 32 doubles that a warp takes. It traps if they run out."""
        dims, factors = self.dims, at(self.layout.of_point, self.dims)
        by_point = (1 + backward) * (-(-factors // 2) + 1 if self.is_mixed else factors)
        lines = at(self.layout.of_row, dims) + (held_points + 1) * by_point
        lines += 2 * dims + 1 + backward * (dims + 2 * sums)
        if self.tier:  # These two bound what would have been in registers and shared memory.
            lines += by_point + 4 * dims + 2
        if self.tier == 2:
            lines += _STRIP_AT_TIER_2 * (by_point + dims) + 7 * dims + 24
        return lines

    def work(self, points: tuple[int, int], sums: int, backward: bool) -> tuple[int, int]:
        """Estimates a row's work: once in each split, and again for each left point."""
        layout, dims, times = self.layout, self.dims, 3 if backward else 1
        once = at(layout.row_work, dims) + times * sum(points) * at(layout.point_work, dims)
        return once, points[1] * (times * at(layout.pair_work, dims) + 4 * (sums - 1))


def variants(problem: Problem, settings: Settings) -> list[Variant]:
    """The sweep for a problem, and then any that takes the rows which that one defers."""
    form = problem.rows.form
    exact = Variant(form, len(active_columns(problem)), problem.is_covariance)
    if problem.is_covariance and form == Form.FULL_GAUSSIAN:
        return [exact, exact._replace(is_covariance=False)]
    has_own_pairs = problem.left is not None and problem.left_Z is None
    is_narrow = problem.Z.shape[1] <= MOST_MIXED_COLUMNS[form]
    if settings.precision == MIXED and is_narrow and has_own_pairs:
        return [exact._replace(is_mixed=True), exact]
    return [exact]


def at(counts: tuple[int, ...], dims: int) -> int:
    return sum(count * dims**power for power, count in enumerate(counts))


def triangle(order: int) -> int:
    """The entries of a triangular matrix."""
    return order * (order + 1) // 2


def factoring_work(order: int) -> int:
    return at(_SINGULAR_WORK, order)
