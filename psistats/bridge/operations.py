"""The statistics and the kernel matrix as functions of arrays alone, with their adjoints.

Here every array has one leading axis, for the members of a ``vmap`` batch. That axis has size 1 if
all the members share the array.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from psistats import backends
from psistats.arrays import Array, as_array, require
from psistats.backends.device import DOUBLE
from psistats.bridge.outlines import template
from psistats.covariances.base import Kernel
from psistats.inputs import (
    FullGaussian,
    Gaussian,
    Inputs,
    SingleFullGaussian,
    SpikeAndSlab,
    read_inputs,
    require_widths,
    symmetric_where_close,
)
from psistats.program.arguments import (
    ROWS,
    SUMS,
    Arguments,
    Outputs,
    Statistics,
    read_side,
    read_weights,
)
from psistats.psicomp import PSICOMP, engine_of
from psistats.rows import Boxes, Rows
from psistats.system.memory import BLOCK_BYTES, floats

Shape = tuple[int, ...]

# Members can share a call by keeping each row's psi2, and summing those afterwards. If one member's
# take more than this, separate calls are faster.
_MOST_MEMBER_BYTES = 2**21


class Operands(NamedTuple):
    """Arrays, their shapes or their gradients, with None for each that is absent."""

    theta: Any = None
    Z: Any = None
    other_Z: Any = None
    mean: Any = None  # (N, Q)
    variance: Any = None  # (N or 1, Q), or (N or 1, Q, Q)
    probability: Any = None  # (N or 1, Q)
    psi2_weights: Any = None  # (N,)


SHARED_BY_ROWS = "theta", "Z", "other_Z"


class Place:
    """Says where the arrays are. This class is for the host, and a subclass may be for a GPU."""

    xp: Any = np

    def psicomp(self, **options: Any) -> PSICOMP:
        return PSICOMP(**options, cache=False)

    def adopt(self, result: Any) -> Any:
        """Turns a program's result into an array of `xp`."""
        return result

    def to_host(self, array: Any) -> Any:
        return array


HOST = Place()


class Operation(Protocol):
    """A differentiable function of `Operands`. It is hashable, and holds only constants."""

    @property
    def has_residual(self) -> bool:
        """Whether its last result is only saved for `gradients`, which gets it as that upstream."""

    def __hash__(self) -> int: ...

    def result_shapes(self, shapes: Operands) -> list[Shape]:
        """Returns one member's shapes. It raises any error that the shapes alone reveal."""

    def members_at_once(self, shapes: Operands) -> int:
        """How many members may share a call, if they differ only in their inputs."""

    def values(self, place: Place, operands: Operands, members: int) -> list[Any]:
        """Returns the results, in the shapes of `result_shapes` if there is only one member."""

    def gradients(
        self, place: Place, operands: Operands, members: int, upstream: list[Any], wanted: Any
    ) -> Operands:
        """Returns those named in ``wanted``. ``upstream`` has None for each unused result."""


class Expectations(NamedTuple):
    """Computes some of psi0, psi1 and psi2. Its fields are literals, so PyTorch can pass its repr.

    A cross term has two `outlines`.
    """

    outlines: tuple[Any, ...]
    outputs: tuple[bool, str | None, str | None]  # as in `Outputs`
    backend: str | tuple[Any, ...]  # from `literal_of`
    single_covariance: bool = False  # whether that of the inputs was given as float32
    is_covariance: bool = False  # whether the kernel's covariance takes the place of psi2
    is_uniform: bool = False  # whether the means and variances are those of boxes

    @property
    def has_residual(self) -> bool:
        return False

    @property
    def asked(self) -> Outputs:
        return Outputs(*self.outputs, covariance=self.is_covariance)

    def result_shapes(self, shapes: Operands) -> list[Shape]:
        (count, columns), points = shapes.mean, shapes.Z[0]
        template(self.outlines, int(columns))
        pair = points, (shapes.other_Z or shapes.Z)[0]
        every = (count,), (count, points), (count, *pair) if self.asked.psi2 == ROWS else pair
        return [shape for shape, is_given in zip(every, self.outputs, strict=True) if is_given]

    def members_at_once(self, shapes: Operands) -> int:
        if self.asked.psi2 != SUMS:
            return 2**62
        size = floats(max(1, shapes.mean[0] * shapes.Z[0] * (shapes.other_Z or shapes.Z)[0]))
        return BLOCK_BYTES // size if size <= _MOST_MEMBER_BYTES else 1

    def values(self, place: Place, operands: Operands, members: int) -> list[Any]:
        arguments, outputs = self._arguments(place, operands, members), self._outputs(members)
        program = engine_of(self._psicomp(place)).program(arguments, outputs)
        found, _ = program.forward(arguments)
        results = [place.adopt(each) for each in found if each is not None]
        if outputs.psi2 != self.asked.psi2:
            by_member = members, operands.mean.shape[1], *results[-1].shape[1:]
            results[-1] = results[-1].reshape(by_member).sum(1)
        if members > 1:
            return results
        shapes = self.result_shapes(
            Operands(*[each if each is None else each.shape[1:] for each in operands])
        )
        return [each.reshape(*shape) for each, shape in zip(results, shapes, strict=True)]

    def gradients(
        self, place: Place, operands: Operands, members: int, upstream: list[Any], wanted: Any
    ) -> Operands:
        arguments, outputs = self._arguments(place, operands, members), self._outputs(members)
        given, shape = iter(upstream), (members, operands.mean.shape[1])
        psi0, psi1, psi2 = (next(given) if each else None for each in self.outputs)
        if psi0 is not None:
            psi0 = by_row(place, psi0, shape)
        if psi1 is not None:
            psi1 = by_row(place, psi1, shape)[:, None]
        if psi2 is not None and outputs.psi2 == ROWS:
            psi2 = by_row(place, psi2 if self.asked.psi2 == ROWS else psi2[:, None], shape)
        used = (
            each if each is None else as_array("upstream", each, True)
            for each in (psi0, psi1, psi2)
        )
        outputs = outputs._replace(
            psi0=psi0 is not None, psi1=_if_used(psi1, ROWS), psi2=_if_used(psi2, outputs.psi2)
        )
        engine = engine_of(self._psicomp(place))
        if members == 1 and operands.variance.shape[1] == 1:
            pooled = engine.options.settings._replace(pools_variance=True)
            engine = engine.with_options(settings=pooled)
        program = engine.program(arguments, outputs, warns=False)
        found = program.backward(arguments, Statistics(*used), wanted)
        return Operands(**{name: place.adopt(getattr(found, name)) for name in wanted})

    def _psicomp(self, place: Place) -> PSICOMP:
        if isinstance(self.backend, str):
            return place.psicomp(backend=self.backend)
        return place.psicomp(**dict(self.backend))

    def _outputs(self, members: int) -> Outputs:
        asked = self.asked
        return asked._replace(psi2=ROWS) if members > 1 and asked.psi2 else asked

    def _arguments(self, place: Place, operands: Operands, members: int) -> Arguments:
        q = inputs_of(place, operands, members, self.single_covariance, self.is_uniform)
        _, count, columns = operands.mean.shape
        kernel = template(self.outlines, columns).with_theta(place.to_host(operands.theta)[0])
        Z, other_Z, weights = operands.Z[0], operands.other_Z, operands.psi2_weights
        Z = read_side("Z" if other_Z is None else "Z_a", kernel, Z, q, columns)[2]
        if other_Z is not None:
            other_Z = read_side("Z_b", kernel, other_Z[0], q, columns)[2]
        if weights is not None:
            weights = read_weights(by_row(place, weights, (members, count)), members * count)
        return Arguments.of(kernel, Z, read_inputs(q, True), None, weights, other_Z=other_Z)


class Covariance(NamedTuple):
    """Computes k(mean, Z) on the host, or k(mean, mean) if there is no Z, or only its diagonal."""

    outlines: tuple[Any]
    is_diagonal: bool

    @property
    def has_residual(self) -> bool:
        return False

    def result_shapes(self, shapes: Operands) -> list[Shape]:
        count, columns = shapes.mean
        template(self.outlines, int(columns))
        return [(count,) if self.is_diagonal else (count, (shapes.Z or shapes.mean)[0])]

    def members_at_once(self, shapes: Operands) -> int:
        return 1

    def values(self, place: Place, operands: Operands, members: int) -> list[Any]:
        kernel, X, Z = self._read(operands)
        return [kernel.Kdiag(X) if self.is_diagonal else kernel.K(X, Z)]

    def gradients(
        self, place: Place, operands: Operands, members: int, upstream: list[Any], wanted: Any
    ) -> Operands:
        (kernel, X, Z), given = self._read(operands), as_array("upstream", upstream[0][0])
        dX = np.zeros(X.shape)
        if self.is_diagonal:
            return Operands(theta=kernel.diagonal_vjp(given, X, dX), mean=dX)
        dZ = dX if Z is None else np.zeros(Z.shape)
        with np.errstate(over="ignore"):
            return Operands(theta=kernel.covariance_vjp(given, X, Z, dX, dZ), Z=dZ, mean=dX)

    def _read(self, operands: Operands) -> tuple[Kernel, Array, Array | None]:
        X, Z = as_array("X", operands.mean[0]), operands.Z
        kernel = template(self.outlines, X.shape[1]).with_theta(operands.theta[0])
        return kernel, X, None if Z is None else as_array("Z", Z[0])


def literal_of(backend: str | PSICOMP) -> str | tuple[Any, ...]:
    """A backend's name, or the arguments that make a `PSICOMP` like this one, as pairs."""
    if not isinstance(backend, PSICOMP):
        backends.check_name(backend)
        return backend
    options = engine_of(backend).options
    return (
        ("backend", options.backend),
        ("threads", options.settings.threads),
        ("memory_limit", options.settings.memory_limit),
        ("device", options.settings.device),
        ("nodes", options.rule.nodes),
        ("tolerance", options.rule.tolerance),
        ("precision", options.settings.precision or DOUBLE),
    )


class _CentredBoxes(Inputs):
    """Boxes as a `Reader` gives them. The variance of one that is inside out is negative."""

    def __init__(self, mean: Any, variance: Any) -> None:
        self._boxes = Boxes(as_array("low + high", mean), as_array("high - low", variance))

    def _rows(self) -> Rows:
        mean, variance, _ = self._boxes
        require("low + high", mean, "finite")
        require_widths(np.sign(variance) * np.sqrt(12 * np.abs(variance)))
        return self._boxes


def inputs_of(
    place: Place, operands: Operands, members: int, single_covariance: bool, is_uniform: bool
) -> Inputs:
    """Joins the rows of all the members into one set of inputs."""
    shape, variance = (members, operands.mean.shape[1]), operands.variance
    mean = by_row(place, operands.mean, shape)
    if is_uniform:
        return _CentredBoxes(mean, by_row(place, variance, shape))
    if variance.ndim == 4:
        covariance = by_row(place, symmetric_where_close(variance, place.xp), shape)
        return (SingleFullGaussian if single_covariance else FullGaussian)(mean, covariance)
    if operands.probability is None:
        return Gaussian(mean, by_row(place, variance, shape))
    probability = by_row(place, operands.probability, shape)
    return SpikeAndSlab(mean, by_row(place, variance, shape), probability)


def by_row(place: Place, array: Any, shape: tuple[int, int]) -> Any:
    """Broadcasts (members or 1, N or 1, ...), and reshapes it to (members × N, ...)."""
    rest = array.shape[2:]
    if array.shape[:2] != shape:
        array = place.xp.broadcast_to(array, (*shape, *rest))
    return array.reshape(shape[0] * shape[1], *rest)


def _if_used(upstream: Any, output: str | None) -> str | None:
    return None if upstream is None else output
