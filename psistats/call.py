"""One call's arguments, checked and brought into the form that integrators take."""

import math
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array, as_points, as_shaped, require
from psistats.covariances.foreign import ForeignNode, bind_gpy, gpy_kernels
from psistats.covariances.job import PER_ROW, Gradients, Reduction, Statistics
from psistats.covariances.kernels import RBF, Kernel, Linear
from psistats.covariances.node import Node
from psistats.device import devices_of
from psistats.inputs import Inputs, read_inputs
from psistats.results import GRADIENT_TUPLES
from psistats.rows import Rows


class Call(NamedTuple):
    kernel: Node
    parameter_count: int
    Z: Array
    rows: Rows
    first: Reduction = PER_ROW  # of psi1
    second: Reduction = Reduction()  # of psi2
    devices: tuple[int | None, ...] = ()  # of the arguments that are on a GPU, where known

    @property
    def signature(self) -> str:
        """What decides the speed: the kernel's structure, the input form and the sizes."""
        sizes = f"N={len(self.rows.mean)} M={len(self.Z)} Q={self.Z.shape[1]}"
        sums = f" sums={self.second.sums}" if self.second.sums > 1 else ""
        per_row = " per-row" if self.second.per_row else ""
        return f"{self.kernel.label}, {self.rows.form.name.lower()}, {sizes}{sums}{per_row}"

    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of the three statistics."""
        count, points = len(self.rows.mean), len(self.Z)
        first = count if self.first.per_row else self.first.sums
        second = count if self.second.per_row else self.second.sums
        return (count,), (first, 1, points), (second, points, points)

    def value_bytes(self) -> int:
        (count,), first, second = self.shapes()
        return 8 * (count + math.prod(first) + math.prod(second))

    def gradient_bytes(self) -> int:
        rows = sum(array.size for array in self.rows if array is not None)
        return 8 * (self.parameter_count + self.Z.size + rows)

    def fingerprint(self) -> tuple[Any, ...]:
        kernel = self.kernel.fingerprint((self.Z, self.rows.mean))
        return (*kernel, self.Z, *self.rows, *self.first, *self.second)


def bind(kern: Any, columns: int, are_cut: bool = True) -> tuple[Node, int]:
    """The node of one of our kernels or GPy's, and its number of parameters.

    ``are_cut`` says that a GPy kernel's columns are already cut to its active dimensions.
    """
    if isinstance(kern, Kernel):
        return kern._bind(columns, 0)
    gpy = gpy_kernels()
    if not gpy or not isinstance(kern, gpy.Kern):
        raise TypeError(f"kern is of type {type(kern).__name__}; expected a psistats or GPy kernel")
    return bind_gpy(kern, columns, are_cut), kern.size


def read_call(kern: Any, Z: Any, q: Any, weights: Any = None, per_row: bool = False) -> Call:
    """Check the arguments. With a GPy object among them no value is refused, only shapes."""
    rows = read_inputs(q, device_ok=True)
    count, columns = rows.mean.shape
    points = as_points("Z", Z, "M", columns, device_ok=True)
    if len(points) == 0:
        raise ValueError(f"Z has shape {points.shape}; expected (M, Q) with M >= 1")
    if weights is not None:
        weights = as_shaped("weights", weights, True, N=(count,))
        require("weights", weights, "finite")
        weights = weights[:, None]
    if isinstance(kern, Kernel) and isinstance(q, Inputs):
        require("Z", points, "finite")
    devices = devices_of((points, *rows, weights))
    return Call(*bind(kern, columns), points, rows, PER_ROW, Reduction(weights, per_row), devices)


def read_upstream(call: Call, dpsi0: Any, dpsi1: Any, dpsi2: Any) -> tuple[Call, Statistics]:
    """Check the upstream gradients. The shape of the last says whether psi2 is per row."""
    count, points = len(call.rows.mean), len(call.Z)
    first = as_shaped("dL_dpsi1", dpsi1, True, NM=(count, points))
    second = as_shaped("dL_dpsi2", dpsi2, True, MM=(points, points), NMM=(count, points, points))
    if second.ndim == 3:
        call = call._replace(second=Reduction(call.second.weights, per_row=True))
    upstream = Statistics(
        as_shaped("dL_dpsi0", dpsi0, True, N=(count,)),
        first[:, None],
        second if second.ndim == 3 else second[None],
    )
    return _with_devices(call, upstream), upstream


def read_statistics(call: Call, given: Statistics) -> tuple[Call, Statistics]:
    """Like `read_upstream`, for gradients that have ``call.shapes()`` already."""
    if not call.devices and all(isinstance(array, np.ndarray) for array in given):
        return call, given
    upstream = Statistics._make(
        as_shaped(f"dL_d{name}", array, True, **{axes: shape})
        for name, array, axes, shape in zip(
            Statistics._fields, given, ("N", "KIM", "KMM"), call.shapes(), strict=True
        )
    )
    return _with_devices(call, upstream), upstream


def _with_devices(call: Call, upstream: Statistics) -> Call:
    devices = devices_of(upstream)
    return call._replace(devices=call.devices + devices) if devices else call


class Layout(NamedTuple):
    """How the caller wants the gradients laid out."""

    kind: str  # a key of GRADIENT_TUPLES
    scalars: tuple[bool, ...] = ()  # for each kernel parameter, whether the user gave a scalar
    precision_scale: tuple[float, ...] = ()  # turns a gradient for `inv_l` into the lengthscale's
    gamma_columns: tuple[int, ...] = ()  # where dgamma's columns lie among gamma_width
    gamma_width: int = 0

    def arrange(self, gradients: Gradients) -> tuple[Any, ...]:
        theta, (dmean, dvariance, dgamma) = gradients.theta, gradients.rows
        parts: list[Any] = [theta[:1], theta[1:]] if self.kind == "rbf" else [theta]
        if self.precision_scale:
            parts[1] = parts[1] * self.precision_scale
        for index, is_scalar in enumerate(self.scalars):
            if is_scalar:
                parts[index] = parts[index][0]
        if dgamma is None:
            return GRADIENT_TUPLES[self.kind][0](*parts, gradients.Z, dmean, dvariance)
        if self.gamma_columns != tuple(range(self.gamma_width)):
            padded = np.zeros((len(dgamma), self.gamma_width))
            padded[:, self.gamma_columns] = dgamma
            dgamma = padded
        return GRADIENT_TUPLES[self.kind][1](*parts, gradients.Z, dmean, dvariance, dgamma)


def read_layout(kern: Any, q: Any, call: Call) -> Layout:
    """The layout that GPy's kernel of this kind unpacks, with our kernels following suit."""
    if isinstance(kern, RBF):
        return Layout("rbf", (True, np.ndim(kern.lengthscale) == 0))
    if isinstance(kern, Linear):
        return Layout("linear", (np.ndim(kern.variances) == 0,))
    if isinstance(kern, Kernel):
        return Layout("other")
    layout = _gpy_layout(kern, call)
    # GPy cuts `binary_prob` to the active columns, and then forgets to undo it for the gradient.
    if call.rows.probability is not None and kern._sliced_X and hasattr(q, "gamma"):
        columns = tuple(kern._all_dims_active.tolist())
        return layout._replace(gamma_columns=columns, gamma_width=q.gamma.shape[1])
    return layout


def _gpy_layout(kern: Any, call: Call) -> Layout:
    gpy = gpy_kernels()
    if isinstance(kern, gpy.RBF):
        layout, expected = Layout("rbf"), 1 + kern.lengthscale.size
        if kern.use_invLengthscale and isinstance(call.kernel, ForeignNode):
            layout = Layout("rbf", precision_scale=tuple(-2 / np.asarray(kern.lengthscale) ** 3))
    elif isinstance(kern, gpy.Linear):
        layout, expected = Layout("linear"), kern.variances.size
    else:
        return Layout("other")
    if kern.size != expected:
        raise TypeError(
            f"{type(kern).__name__} has more parameters than the GPy class that it extends, which "
            "would drop their gradients. Wrap it in a sum: GPy.kern.Add([kernel])"
        )
    return layout
