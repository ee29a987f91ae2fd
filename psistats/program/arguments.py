"""What a program is given and what it returns, and the checks on what users pass."""

from typing import Any, NamedTuple

from psistats import foreign
from psistats.arrays import Array, as_array, as_points, as_shaped, require
from psistats.arrays.labels import names_of, require_columns_in_step
from psistats.covariances.base import Kernel, Spec
from psistats.errors import type_name
from psistats.inputs import Inputs, read_inputs
from psistats.results import Layout, layout_of
from psistats.rows import Rows

ROWS, SUMS = "rows", "sums"


class Outputs(NamedTuple):
    """Which statistics to compute. psi1 and psi2 are kept by row, or summed with their weights."""

    psi0: bool = True
    psi1: str | None = ROWS
    psi2: str | None = SUMS
    certain: bool = False  # the variances count as 0, so quadrature needs only the means


SUMMED, PER_ROW = Outputs(), Outputs(psi2=ROWS)


class Statistics(NamedTuple):
    """Values or upstream gradients, with None for each that is not among the outputs."""

    psi0: Any = None  # (N,)
    psi1: Any = None  # (N or K, 1, M)
    psi2: Any = None  # (N or K, M, M), or (N or K, M, other M) for a cross term


class Gradients(NamedTuple):
    """For the arrays of `Arguments`, with None for each that was not wanted."""

    theta: Any = None
    Z: Any = None
    other_Z: Any = None
    mean: Any = None
    variance: Any = None
    probability: Any = None
    psi1_weights: Any = None
    psi2_weights: Any = None

    @classmethod
    def split(cls, results: list[Any]) -> tuple["Gradients", Statistics]:
        """A backward pass's results as gradients, and the statistics that a single pass adds."""
        return cls._make(results[: len(cls._fields)]), Statistics(*results[len(cls._fields) :])


USUAL_GRADIENTS = frozenset(Gradients._fields[:-2])
ROW_GRADIENTS = frozenset(Rows._fields)
STATISTICS = "statistics"  # if it is among what is wanted, they follow the gradients


class Arguments(NamedTuple):
    """All that one run reads. For a cross term the kernel is a `Pair`."""

    kernel: Kernel
    spec: Spec
    theta: Array
    Z: Array  # (M, Q)
    other_Z: Array | None
    mean: Array
    variance: Array
    probability: Array | None = None
    psi1_weights: Array | None = None  # (N, K); None is one column of ones
    psi2_weights: Array | None = None

    @classmethod
    def of(
        cls, kernel: Kernel, Z: Array, rows: Rows, *weights: Any, other_Z: Any = None
    ) -> "Arguments":
        rest: Any = *kernel.flatten(Z.shape[1]), Z, other_Z, *rows, *weights
        return cls(kernel, *rest)

    @property
    def rows(self) -> Rows:
        return Rows(self.mean, self.variance, self.probability)

    def cut(self, block: Any) -> "Arguments":
        """With some of the rows."""
        by_row = [None if array is None else array[block] for array in self[5:]]
        return Arguments._make([*self[:5], *by_row])


def read_kernel(
    kern: Any, columns: int, are_cut: bool = True, name: str = "kern"
) -> tuple[Kernel, Layout]:
    """One of our kernels or another library's, and how that library lays its results out.

    ``are_cut`` says that the columns come already cut to a GPy kernel's active dimensions.
    """
    if isinstance(kern, Kernel):
        return kern, layout_of(kern.family)
    if (found := foreign.read("kernel", kern, columns, are_cut)) is None:
        raise TypeError(f"{name} is of type {type_name(kern)}; expected a psistats or GPy kernel")
    return found


def read_side(
    name: str, kern: Any, Z: Any, q: Any, columns: int, are_cut: bool = True
) -> tuple[Kernel, Layout, Array]:
    """A kernel and its points. With a GPy object among them no value is refused, only shapes."""
    points = as_points(name, Z, "M", columns, True)
    if len(points) == 0:
        raise ValueError(f"{name} has shape {points.shape}; expected (M, Q) with M >= 1")
    kernel, layout = read_kernel(kern, columns, are_cut)
    if isinstance(q, Inputs):
        if q._names:
            require_columns_in_step(name, names_of(Z), "q", q._names)
        if kernel is kern:
            require(name, points, "finite")
    return kernel, layout, points


def read_weights(weights: Any, count: int) -> Array:
    """(N, 1)."""
    array = as_shaped("weights", weights, True, N=(count,))
    require("weights", array, "finite")
    return array[:, None]


def read_arguments(kern: Any, Z: Any, q: Any, weights: Any = None) -> tuple[Arguments, Layout]:
    """Check the arguments of a call with one kernel."""
    mean, variance, probability = read_inputs(q, True)
    count, columns = mean.shape
    kernel, layout, points = read_side("Z", kern, Z, q, columns)
    spec, theta = kernel.flatten(columns)
    by_row = None if weights is None else read_weights(weights, count)
    fields = kernel, spec, theta, points, None, mean, variance, probability, None, by_row
    return Arguments._make(fields), layout


def read_upstream(
    arguments: Arguments, dpsi0: Any, dpsi1: Any, dpsi2: Any
) -> tuple[Statistics, Outputs]:
    """Check the upstream gradients. The shape of the last says whether psi2 is per row."""
    count, points = len(arguments.mean), len(arguments.Z)
    psi0, psi1 = as_array("dL_dpsi0", dpsi0, True), as_array("dL_dpsi1", dpsi1, True)
    psi2 = as_array("dL_dpsi2", dpsi2, True)
    if (psi0.shape, psi1.shape, psi2.shape) == ((count,), (count, points), (points, points)):
        return Statistics(psi0, psi1[:, None], psi2[None]), SUMMED
    as_shaped("dL_dpsi0", psi0, True, N=(count,))
    as_shaped("dL_dpsi1", psi1, True, NM=(count, points))
    as_shaped("dL_dpsi2", psi2, True, MM=(points, points), NMM=(count, points, points))
    return Statistics(psi0, psi1[:, None], psi2), PER_ROW
