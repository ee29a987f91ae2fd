"""Checks a backend against the NumPy reference and against finite differences."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array
from psistats.call import Call, bind, read_call
from psistats.covariances.job import Gradients, Statistics
from psistats.covariances.kernels import Combination, Kernel, leaves
from psistats.covariances.node import Node
from psistats.covariances.stationary import StationaryNode
from psistats.plan import choose
from psistats.psicomp import PSICOMP, relative_error
from psistats.tools.table import format_table

_REFERENCE_TOLERANCE = 1e-9
_DIFFERENCE_TOLERANCE = 1e-6
_STEPS = (1e-4, 1e-5, 1e-6, 1e-3, 1e-7, 1e-8)  # the best one depends on the lengthscales
_DIRECTIONS = 2


class Check(NamedTuple):
    """Relative errors of one statistic or one parameter's gradient."""

    name: str
    shape: tuple[int, ...]
    against_reference: float
    against_differences: float | None

    @property
    def agrees(self) -> bool:
        differences = self.against_differences or 0.0
        return (
            self.against_reference <= _REFERENCE_TOLERANCE and differences <= _DIFFERENCE_TOLERANCE
        )


@dataclass(frozen=True, repr=False)
class GradientReport:
    """Prints as a table, and is true when every check agrees."""

    backend: str
    checks: list[Check]

    def __bool__(self) -> bool:
        return all(check.agrees for check in self.checks)

    def __repr__(self) -> str:
        rows = [
            (
                check.name,
                str(check.shape),
                f"{check.against_reference:.1e}",
                "" if check.against_differences is None else f"{check.against_differences:.1e}",
                "ok" if check.agrees else "FAILED",
            )
            for check in self.checks
        ]
        header = (f"backend {self.backend}", "shape", "vs numpy", "vs differences", "result")
        return format_table(header, rows, labels=2)


class _Parameter(NamedTuple):
    name: str
    value: Array
    gradient: Callable[[Gradients], Any]
    moved: Callable[[Array], Call]  # the call with another value for it
    direction: Callable[[Array], Array]  # from unit noise to a move that keeps the value valid


def checkgrad(kern: Any, Z: ArrayLike, q: Any, backend: str = "auto") -> GradientReport:
    """Check the statistics at ``Z`` (M, Q) and ``q``, and their gradient for every parameter.

    The gradients are those of a fixed random objective, asymmetric in psi2. Each is compared entry
    by entry with the NumPy backend's, and along random directions with central differences.
    """
    tested, reference = PSICOMP(backend, cache=False), PSICOMP("numpy", cache=False)
    reference._warnings_given = tested._warnings_given
    call = read_call(kern, Z, q)
    if call.devices:
        raise TypeError("checkgrad needs Z and q on the host; copy them there")
    call = call._replace(kernel=_bind_with(kern, None, call))
    rng = np.random.default_rng(0)
    upstream = Statistics(*(rng.normal(size=shape) for shape in call.shapes()))
    values, gradients = tested._forward(call), tested._backward(call, upstream)
    expected = reference._backward(call, upstream)
    shapes = (values.psi0.shape, values.psi1[:, 0].shape, values.psi2[0].shape)
    checks = [
        Check(name, shape, relative_error(value, wanted), None)
        for name, shape, value, wanted in zip(
            Statistics._fields, shapes, values, reference._forward(call), strict=True
        )
    ]
    rounding = 1e-15 * sum(np.vdot(abs(a), abs(b)) for a, b in zip(upstream, values, strict=True))

    def disagreement(parameter: _Parameter, direction: Array) -> float:
        errors = []
        for step in _STEPS:
            high, low = parameter.value + step * direction, parameter.value - step * direction
            ends = tested._forward(parameter.moved(high)), tested._forward(parameter.moved(low))
            change = sum(np.vdot(g, a - b) for g, a, b in zip(upstream, *ends, strict=True))
            terms = parameter.gradient(gradients) * (high - low)
            # A change below rounding cannot be measured. Smaller steps get no more leeway for it.
            floor = rounding / _DIFFERENCE_TOLERANCE * step / _STEPS[0]
            errors.append(abs(change - terms.sum()) / (max(np.linalg.norm(terms), floor) or 1.0))
            if errors[-1] < _DIFFERENCE_TOLERANCE / 100:
                break
        return float(np.min(errors))

    for parameter in (*_kernel_parameters(kern, call), *_array_parameters(call)):
        noise = rng.uniform(-1, 1, (_DIRECTIONS, *parameter.value.shape))
        noise += np.sign(noise)  # no entry goes untested
        errors = [disagreement(parameter, parameter.direction(each)) for each in noise]
        error = relative_error(parameter.gradient(gradients), parameter.gradient(expected))
        checks.append(Check(parameter.name, parameter.value.shape, error, float(np.max(errors))))
    return GradientReport(choose(call, tested._options).job.backend.name, checks)


def _array_parameters(call: Call) -> Iterator[_Parameter]:
    mean, variance, on = call.rows
    spread = np.concatenate([call.Z, mean]).std(axis=0)
    spread[spread == 0] = 1

    def of_rows(name: str, field: str, direction: Callable[[Array], Array]) -> _Parameter:
        return _Parameter(
            name,
            getattr(call.rows, field),
            lambda gradients: getattr(gradients.rows, field),
            lambda value: call._replace(rows=call.rows._replace(**{field: value})),
            direction,
        )

    yield _Parameter("Z", call.Z, lambda g: g.Z, lambda Z: call._replace(Z=Z), spread.__mul__)
    yield of_rows("q.mean", "mean", spread.__mul__)
    if variance.ndim == 3:
        yield of_rows("q.covariance", "variance", lambda noise: _stretched(variance, noise))
    else:
        yield of_rows("q.variance", "variance", variance.__mul__)
    if on is not None:
        yield of_rows("q.binary_prob", "probability", (on * (1 - on)).__mul__)


def _stretched(covariance: Array, noise: Array) -> Array:
    """A symmetric move within the covariance's range, so that a singular one stays valid."""
    move = covariance @ (noise + noise.swapaxes(1, 2)) @ covariance
    return move / np.abs(covariance).sum(axis=(1, 2), keepdims=True).clip(min=1e-300)


def _kernel_parameters(kern: Any, call: Call) -> Iterator[_Parameter]:
    if isinstance(kern, Kernel):
        named = [
            (f"{type(leaf).__name__}.{name}", getattr(leaf, name))
            for leaf in leaves(kern)
            for name in leaf._parameter_names
        ]
    else:
        named = list(
            zip(kern.parameter_names(add_self=True), kern.flattened_parameters, strict=True)
        )
    values = [np.array(value, dtype=np.float64).ravel() for _, value in named]

    def at(index: int) -> _Parameter:
        start, value = sum(map(len, values[:index])), values[index]

        def moved(new: Array) -> Call:
            theta = np.concatenate([*values[:index], new, *values[index + 1 :]])
            return call._replace(kernel=_bind_with(kern, theta, call))

        slots = slice(start, start + len(value))
        return _Parameter(named[index][0], value, lambda g: g.theta[slots], moved, value.__mul__)

    return map(at, range(len(named)))


def _bind_with(kern: Any, theta: Array | None, call: Call) -> Node:
    """The node of a copy of ``kern`` that has the parameters ``theta``."""
    if theta is not None and isinstance(kern, Kernel):
        kern = _rebuilt(kern, iter(theta))
    elif theta is not None:
        kern = kern.copy()
        kern[:] = theta
    node, _ = bind(kern, call.Z.shape[1])
    if isinstance(node, StationaryNode):  # the gradient must be for what theta holds
        node.by_precision = getattr(kern, "use_invLengthscale", False)
    return node


def _rebuilt(kern: Any, theta: Iterator[float]) -> Kernel:
    if isinstance(kern, Combination):
        return type(kern)(*(_rebuilt(part, theta) for part in kern.parts))
    leaf = copy.copy(kern)
    for name in leaf._parameter_names:
        old = np.asarray(getattr(leaf, name))
        setattr(leaf, name, np.fromiter(theta, float, old.size).reshape(old.shape))
    return leaf
