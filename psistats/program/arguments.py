"""What a program is given and what it returns, and the checks on what users pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from psistats import foreign
from psistats.arrays import Array, as_array, as_points, as_shaped, require
from psistats.arrays.labels import names_of, require_columns_in_step
from psistats.covariances.base import Kernel, Spec
from psistats.errors import type_name
from psistats.inputs import Inputs, names_of_inputs, read_inputs
from psistats.results import Layout, layout_of
from psistats.rows import Boxes, Rows

ROWS, SUMS = "rows", "sums"
_BY_ROW = (*Rows._fields, "psi1_weights", "psi2_weights")  # the arguments that have N rows


class Outputs(NamedTuple):
    """Which statistics to compute. psi1 and psi2 are kept by row, or summed with their weights."""

    psi0: bool = True
    psi1: str | None = ROWS
    psi2: str | None = SUMS
    certain: bool = False  # the variances count as 0, so quadrature needs only the means
    covariance: bool = False  # in the place of psi2 stands each row's psi2 - psi1ᵀ psi1
    doubled: bool = False  # in the place of psi0 stands E k(x, x'), for an independent x'


SUMMED, PER_ROW = Outputs(), Outputs(psi2=ROWS)


class Statistics(NamedTuple):
    """Values or upstream gradients, with None for each that is not among the outputs."""

    psi0: Any = None  # (N,)
    psi1: Any = None  # (N or K, 1, M)
    psi2: Any = None  # (N or K, M, M), or (N or K, M, other M) for a cross term


class Gradients(NamedTuple):
    """The gradients for the arrays of `Arguments`, with None for each that was not wanted."""

    theta: Any = None
    Z: Any = None
    other_Z: Any = None
    mean: Any = None
    variance: Any = None
    probability: Any = None
    psi1_weights: Any = None
    psi2_weights: Any = None


_NO_GRADIENTS, _NO_STATISTICS = Gradients(), Statistics()
USUAL_GRADIENTS = frozenset(Gradients._fields) - {"psi1_weights", "psi2_weights"}
ROW_GRADIENTS = frozenset(Rows._fields)
STATISTICS = "statistics"  # Among the wanted gradients, this asks for the statistics as well.


class Results(NamedTuple):
    """What a pass computes, for all rows or for one block."""

    gradients: Gradients
    statistics: Statistics

    @classmethod
    def of(cls, arrays: list[Any], is_backward: bool) -> "Results":
        """Names the list that a tape returns, in which any gradients come first."""
        if not is_backward:
            return cls._make((_NO_GRADIENTS, Statistics._make(arrays)))
        count = len(Gradients._fields)
        statistics = Statistics._make(arrays[count:]) if arrays[count:] else _NO_STATISTICS
        return cls._make((Gradients._make(arrays[:count]), statistics))

    def map(self, function: Callable[[str, Any], Any]) -> "Results":
        """Replaces each array with ``function(name, array)``."""

        def mapped(part: Any) -> Any:
            arrays = part._asdict().items()
            return part._make(None if each is None else function(key, each) for key, each in arrays)

        return Results(mapped(self.gradients), mapped(self.statistics))


class Arguments(NamedTuple):
    """The kernel and the arrays of one call. For a cross term the kernel is a `Pair`."""

    kernel: Kernel
    spec: Spec
    theta: Array
    Z: Array  # (M, Q)
    other_Z: Array | None
    mean: Array
    variance: Array
    probability: Array | None = None
    # These are (N, K), each with its own K. None is one column of ones. A model passes Y as the
    # first, and as the second a column for each pattern of missing values.
    psi1_weights: Array | None = None
    psi2_weights: Array | None = None
    is_uniform: bool = False  # whether the rows are `Boxes`

    @classmethod
    def of(
        cls,
        kernel: Kernel,
        Z: Array,
        rows: Rows,
        psi1_weights: Any = None,
        psi2_weights: Any = None,
        other_Z: Any = None,
    ) -> "Arguments":
        spec, theta = kernel.flatten(Z.shape[1])
        weights, is_uniform = (psi1_weights, psi2_weights), type(rows) is Boxes
        return cls._make((kernel, spec, theta, Z, other_Z, *rows, *weights, is_uniform))

    @property
    def rows(self) -> Rows:
        return (Boxes if self.is_uniform else Rows)(self.mean, self.variance, self.probability)

    def cut(self, block: Any) -> "Arguments":
        """The same call for some of the rows."""
        by_row = ((name, getattr(self, name)) for name in _BY_ROW)
        return self._replace(**{name: array[block] for name, array in by_row if array is not None})


def read_kernel(
    kern: Any, columns: int, are_cut: bool = True, name: str = "kern"
) -> tuple[Kernel, Layout]:
    """Returns ``kern`` as one of our kernels, and how its own library lays results out.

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
    """Checks a kernel and its inducing points. With GPy's objects only shapes are checked."""
    points = as_points(name, Z, "M", columns, True)
    if len(points) == 0:
        raise ValueError(f"{name} has shape {points.shape}; expected (M, Q) with M >= 1")
    kernel, layout = read_kernel(kern, columns, are_cut)
    if type(Z) is not np.ndarray and (names := names_of_inputs(q)):
        require_columns_in_step(name, names_of(Z), "q", names)
    if kernel is kern and isinstance(q, Inputs):
        require(name, points, "finite")
    return kernel, layout, points


def read_weights(weights: Any, count: int) -> Array:
    """Checks weights (N,), and returns them as one column (N, 1)."""
    array = as_shaped("weights", weights, True, N=(count,))
    require("weights", array, "finite")
    return array[:, None]


def read_arguments(kern: Any, Z: Any, q: Any, weights: Any = None) -> tuple[Arguments, Layout]:
    """Check the arguments of a call with one kernel."""
    rows = read_inputs(q, True)
    count, columns = rows.mean.shape
    kernel, layout, points = read_side("Z", kern, Z, q, columns)
    psi2_weights = None if weights is None else read_weights(weights, count)
    spec, theta = kernel.flatten(columns)  # This is `Arguments.of`, inlined for small calls.
    fields = kernel, spec, theta, points, None, *rows, None, psi2_weights, type(rows) is Boxes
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
