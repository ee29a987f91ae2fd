"""Checks a backend against the NumPy reference and against finite differences."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array, relative_error
from psistats.arrays.device import devices_of
from psistats.program.arguments import SUMMED, Arguments, Statistics, read_arguments
from psistats.psicomp import PSICOMP, engine_of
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
    field: str  # of the arguments and the gradients
    part: slice  # of that array
    direction: Callable[[Array], Array]  # from unit noise to a move that keeps the value valid


def checkgrad(kern: Any, Z: ArrayLike, q: Any, backend: str = "auto") -> GradientReport:
    """Check the statistics at ``Z`` (M, Q) and ``q``, and their gradient for every parameter.

    The gradients are those of a fixed random objective, asymmetric in psi2. Each is compared entry
    by entry with the NumPy backend's, and along random directions with central differences.
    """
    arguments = read_arguments(kern, Z, q)[0]
    if devices_of(arguments):
        raise TypeError("checkgrad needs Z and q on the host; copy them there")
    psicomp = PSICOMP(backend, cache=False)
    tested = engine_of(psicomp).program(arguments, SUMMED)
    reference = engine_of(psicomp).with_options(backend="numpy").program(arguments, SUMMED)
    values, rng = tested.forward(arguments)[0], np.random.default_rng(0)
    upstream = Statistics(*(rng.normal(size=value.shape) for value in values))
    gradients, expected = (each.backward(arguments, upstream) for each in (tested, reference))
    shapes = (values.psi0.shape, values.psi1[:, 0].shape, values.psi2[0].shape)
    errors = list(map(relative_error, values, reference.forward(arguments)[0]))
    checks = [Check(*each, None) for each in zip(Statistics._fields, shapes, errors, strict=True)]
    rounding = 1e-15 * sum(np.vdot(abs(a), abs(b)) for a, b in zip(upstream, values, strict=True))

    def disagreement(field: str, direction: Array) -> float:
        errors, value = [], getattr(arguments, field)
        for step in _STEPS:
            high, low = value + step * direction, value - step * direction
            ends = (tested.forward(arguments._replace(**{field: end}))[0] for end in (high, low))
            change = sum(np.vdot(g, a - b) for g, a, b in zip(upstream, *ends, strict=True))
            terms = (getattr(gradients, field) * (high - low))[direction != 0]
            # A change below rounding cannot be measured. Smaller steps get no more leeway for it.
            floor = rounding / _DIFFERENCE_TOLERANCE * step / _STEPS[0]
            errors.append(abs(change - terms.sum()) / (max(np.linalg.norm(terms), floor) or 1.0))
            if errors[-1] < _DIFFERENCE_TOLERANCE / 100:
                break
        return float(np.min(errors))

    for parameter in _parameters(arguments):
        field, part = parameter.field, parameter.part
        found, errors = getattr(gradients, field), []
        for noise in rng.uniform(-1, 1, (_DIRECTIONS, *found[part].shape)):
            move = np.zeros(found.shape)
            move[part] = parameter.direction(noise + np.sign(noise))  # No entry stays near 0.
            errors.append(disagreement(field, move))
        error = relative_error(found[part], getattr(expected, field)[part])
        checks.append(Check(parameter.name, found[part].shape, error, float(np.max(errors))))
    return GradientReport(tested.plan(arguments).backend, checks)


def _parameters(arguments: Arguments) -> Iterator[_Parameter]:
    start, whole = 0, slice(None)
    mean, variance, on = arguments.mean, arguments.variance, arguments.probability
    for leaf in arguments.kernel.leaves():
        for name, value in leaf.parameter_values().items():
            part = slice(start, start := start + np.size(value))
            yield _Parameter(f"{leaf.title}.{name}", "theta", part, arguments.theta[part].__mul__)
    spread = np.concatenate([arguments.Z, mean]).std(axis=0)
    spread[spread == 0] = 1
    yield _Parameter("Z", "Z", whole, spread.__mul__)
    yield _Parameter("q.mean", "mean", whole, spread.__mul__)
    if variance.ndim == 3:
        yield _Parameter("q.covariance", "variance", whole, lambda each: _stretched(variance, each))
    else:
        yield _Parameter("q.variance", "variance", whole, variance.__mul__)
    if on is not None:
        yield _Parameter("q.binary_prob", "probability", whole, (on * (1 - on)).__mul__)


def _stretched(covariance: Array, noise: Array) -> Array:
    """A symmetric move within the covariance's range, so that a singular one stays valid."""
    move = covariance @ (noise + noise.swapaxes(1, 2)) @ covariance
    return move / np.abs(covariance).sum(axis=(1, 2), keepdims=True).clip(min=1e-300)
