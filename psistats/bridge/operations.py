"""The statistics and the moments as functions of arrays alone, with their adjoints.

Here every array has one leading axis, for the members of a ``vmap`` batch. That axis has size 1 if
all the members share the array.
"""

import functools
from typing import Any, NamedTuple, Protocol

import numpy as np

from psistats.arrays import as_array
from psistats.covariances.base import Kernel, Leaf, Pair
from psistats.inputs import (
    FullGaussian,
    Gaussian,
    Inputs,
    SingleFullGaussian,
    SpikeAndSlab,
    read_inputs,
    symmetric_where_close,
)
from psistats.prediction.moments import Prediction, moments, moments_vjp, read_ensemble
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
from psistats.rows import Rows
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

    def psicomp(self, backend: str) -> PSICOMP:
        return PSICOMP(backend, cache=False)

    def adopt(self, result: Any) -> Any:
        """Turns a program's result into an array of `xp`."""
        return result

    def to_host(self, array: Any) -> Any:
        return array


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
        """Returns the results. The caller reshapes them."""

    def gradients(
        self, place: Place, operands: Operands, members: int, upstream: list[Any], wanted: Any
    ) -> Operands:
        """Returns those named in ``wanted``. ``upstream`` has None for each unused result."""


class Expectations(NamedTuple):
    """Computes some of psi0, psi1 and psi2. Its fields are literals, so PyTorch can pass its repr.

    A kernel's outline is (family name, the parts' outlines) for a sum or a product, and (family
    name, active dimensions, parameter sizes) for a leaf. A scalar has size 0. A cross term has two.
    """

    outlines: tuple[Any, ...]
    outputs: tuple[bool, str | None, str | None]  # as in `Outputs`
    backend: str
    single_covariance: bool = False  # whether that of the inputs was given as float32
    is_covariance: bool = False  # whether the kernel's covariance takes the place of psi2

    @property
    def has_residual(self) -> bool:
        return False

    @property
    def asked(self) -> Outputs:
        return Outputs(*self.outputs, covariance=self.is_covariance)

    def result_shapes(self, shapes: Operands) -> list[Shape]:
        (count, columns), points = shapes.mean, shapes.Z[0]
        _template(self.outlines, int(columns))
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
        program = engine_of(place.psicomp(self.backend)).program(arguments, outputs)
        found, _ = program.forward(arguments)
        results = [place.adopt(each) for each in found if each is not None]
        if outputs.psi2 != self.asked.psi2:
            by_member = members, operands.mean.shape[1], *results[-1].shape[1:]
            results[-1] = results[-1].reshape(by_member).sum(1)
        return results

    def gradients(
        self, place: Place, operands: Operands, members: int, upstream: list[Any], wanted: Any
    ) -> Operands:
        arguments, outputs = self._arguments(place, operands, members), self._outputs(members)
        given, shape = iter(upstream), (members, operands.mean.shape[1])
        psi0, psi1, psi2 = (next(given) if each else None for each in self.outputs)
        if psi0 is not None:
            psi0 = _by_row(place, psi0, shape)
        if psi1 is not None:
            psi1 = _by_row(place, psi1, shape)[:, None]
        if psi2 is not None and outputs.psi2 == ROWS:
            psi2 = _by_row(place, psi2 if self.asked.psi2 == ROWS else psi2[:, None], shape)
        used = (
            each if each is None else as_array("upstream", each, True)
            for each in (psi0, psi1, psi2)
        )
        outputs = outputs._replace(
            psi0=psi0 is not None, psi1=_if_used(psi1, ROWS), psi2=_if_used(psi2, outputs.psi2)
        )
        engine = engine_of(place.psicomp(self.backend))
        if members == 1 and operands.variance.shape[1] == 1:
            pooled = engine.options.settings._replace(pools_variance=True)
            engine = engine.with_options(settings=pooled)
        program = engine.program(arguments, outputs, warns=False)
        found = program.backward(arguments, Statistics(*used), wanted)
        return Operands(**{name: place.adopt(getattr(found, name)) for name in wanted})

    def _outputs(self, members: int) -> Outputs:
        asked = self.asked
        return asked._replace(psi2=ROWS) if members > 1 and asked.psi2 else asked

    def _arguments(self, place: Place, operands: Operands, members: int) -> Arguments:
        q = _inputs(place, operands, members, self.single_covariance)
        _, count, columns = operands.mean.shape
        kernel = _template(self.outlines, columns).with_theta(place.to_host(operands.theta)[0])
        Z, other_Z, weights = operands.Z[0], operands.other_Z, operands.psi2_weights
        Z = read_side("Z" if other_Z is None else "Z_a", kernel, Z, q, columns)[2]
        if other_Z is not None:
            other_Z = read_side("Z_b", kernel, other_Z[0], q, columns)[2]
        if weights is not None:
            weights = read_weights(_by_row(place, weights, (members, count)), members * count)
        return Arguments.of(kernel, Z, read_inputs(q, True), None, weights, other_Z=other_Z)


class Moments(NamedTuple):
    """Computes a `Prediction`'s wanted fields on the host. Its residual is ``expanded`` (N,)."""

    gps: tuple[Any, ...]
    psicomp: PSICOMP | None
    between: bool
    with_input: bool
    include_noise: bool
    single_covariance: bool  # whether it was given as float32

    @property
    def has_residual(self) -> bool:
        return True

    def named(self, results: list[Any]) -> Prediction:
        """Puts the results in a `Prediction`, with None for each field that is not wanted."""
        mean, variance, *covariances, _ = results
        between = covariances[0] if self.between else None
        return Prediction(mean, variance, between, covariances[-1] if self.with_input else None)

    def result_shapes(self, shapes: Operands) -> list[Shape]:
        count, columns = shapes.mean
        outputs = read_ensemble(self.gps, columns, None, self.include_noise).outputs
        between, with_input = (count, outputs, outputs), (count, columns, outputs)
        covariances = [between] * self.between + [with_input] * self.with_input
        return [(count, outputs), (count, outputs), *covariances, (count,)]

    def members_at_once(self, shapes: Operands) -> int:
        return 2**62

    def values(self, place: Place, operands: Operands, members: int) -> list[Any]:
        rows = read_inputs(_inputs(place, operands, members, self.single_covariance))
        ensemble = read_ensemble(self.gps, rows.mean.shape[1], None, self.include_noise)
        flags = self.include_noise, self.between, self.with_input
        expanded = np.zeros(len(rows.mean))
        found = moments(ensemble, rows, self.psicomp, *flags, expanded=expanded)
        return [*(each for each in found if each is not None), expanded]

    def gradients(
        self, place: Place, operands: Operands, members: int, upstream: list[Any], wanted: Any
    ) -> Operands:
        if operands.probability is not None:
            raise NotImplementedError(
                "predict has gradients for Gaussian inputs, not spike-and-slab"
            )
        shape, variance = (members, operands.mean.shape[1]), operands.variance
        variance = symmetric_where_close(variance) if variance.ndim == 4 else variance
        mean, variance = _by_row(place, operands.mean, shape), _by_row(place, variance, shape)
        rows = Rows(as_array("q", mean), as_array("q", variance))  # `values` has checked them.
        ensemble = read_ensemble(self.gps, rows.mean.shape[1], None, self.include_noise)
        given = [None if each is None else _by_row(place, each, shape) for each in upstream]
        of_moments, expanded = self.named(given), given[-1]
        found = moments_vjp(ensemble, rows, self.psicomp, self.include_noise, of_moments, expanded)
        return Operands(mean=found.mean, variance=found.variance)


@functools.lru_cache(maxsize=128)
def _template(outlines: tuple[Any, ...], columns: int) -> Kernel:
    """The kernel with 1 for every parameter, checked against the number of columns."""

    def build(name: str, *fields: Any) -> Kernel:
        family: Any = Kernel.families[name]
        if len(fields) == 1:
            return family(*(build(*part) for part in fields[0]))
        leaf, (dims, sizes) = object.__new__(family), fields
        ones = (np.ones(size) if size else 1.0 for size in sizes)
        Leaf.__init__(leaf, dims, **dict(zip(family.parameter_table, ones, strict=True)))
        return leaf

    kernels = [build(*outline) for outline in outlines]
    kernel = kernels[0] if len(kernels) == 1 else Pair(*kernels)
    kernel.flatten(columns)
    return kernel


def _inputs(place: Place, operands: Operands, members: int, single_covariance: bool) -> Inputs:
    """Joins the rows of all the members into one set of inputs."""
    shape, variance = (members, operands.mean.shape[1]), operands.variance
    mean = _by_row(place, operands.mean, shape)
    if variance.ndim == 4:
        covariance = _by_row(place, symmetric_where_close(variance, place.xp), shape)
        return (SingleFullGaussian if single_covariance else FullGaussian)(mean, covariance)
    if operands.probability is None:
        return Gaussian(mean, _by_row(place, variance, shape))
    probability = _by_row(place, operands.probability, shape)
    return SpikeAndSlab(mean, _by_row(place, variance, shape), probability)


def _by_row(place: Place, array: Any, shape: tuple[int, int]) -> Any:
    """Broadcasts (members or 1, N or 1, ...), and reshapes it to (members × N, ...)."""
    rest = array.shape[2:]
    if array.shape[:2] != shape:
        array = place.xp.broadcast_to(array, (*shape, *rest))
    return array.reshape(shape[0] * shape[1], *rest)


def _if_used(upstream: Any, output: str | None) -> str | None:
    return None if upstream is None else output
