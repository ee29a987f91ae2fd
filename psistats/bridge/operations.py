"""The statistics and the moments as functions of arrays alone, with their adjoints.

Here every array has one leading axis, for the members of a batch. Its size is 1 if they share it.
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

Shape = tuple[int, ...]

# Members share a call through each row's psi2. Past this many entries, storing those costs more
# than a call for each member does.
_MOST_MEMBER_ENTRIES = 2**18
_MOST_CALL_ENTRIES = 2**22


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
    """Where the arrays lie. This one is the host; another may have a GPU's array functions."""

    xp: Any = np

    def psicomp(self, backend: str) -> PSICOMP:
        return PSICOMP(backend, cache=False)

    def adopt(self, result: Any) -> Any:
        """A program's result as an array of `xp`."""
        return result

    def to_host(self, array: Any) -> Any:
        return array


class Operation(Protocol):
    """It is hashable, and holds nothing that is differentiated."""

    @property
    def keeps(self) -> bool:
        """Whether its last result is for `gradients` alone, and comes back as its own upstream."""

    def __hash__(self) -> int: ...

    def result_shapes(self, shapes: Operands) -> list[Shape]:
        """For one member. It raises for what can be refused without any values."""

    def members_at_once(self, shapes: Operands) -> int:
        """How many may share a call, if they differ only in their inputs."""

    def values(self, place: Place, operands: Operands, members: int) -> list[Any]:
        """Their entries, in any shape."""

    def gradients(
        self, place: Place, operands: Operands, members: int, upstream: list[Any], wanted: Any
    ) -> Operands:
        """For the names in ``wanted``. ``upstream`` has None for a result that was not used."""


class Expectations(NamedTuple):
    """Some of psi0, psi1 and psi2. Its fields are Python literals.

    A kernel's outline is its family's name with its parts' outlines, or with its active dimensions
    and the size of each parameter, which is 0 for a scalar. A cross term has two.
    """

    outlines: tuple[Any, ...]
    outputs: tuple[bool, str | None, str | None]  # as in `Outputs`
    backend: str
    single_covariance: bool = False  # whether it was given as float32

    @property
    def keeps(self) -> bool:
        return False

    @property
    def asked(self) -> Outputs:
        return Outputs(*self.outputs)

    def result_shapes(self, shapes: Operands) -> list[Shape]:
        (count, columns), points = shapes.mean, shapes.Z[0]
        _template(self.outlines, int(columns))
        pair = points, (shapes.other_Z or shapes.Z)[0]
        every = (count,), (count, points), (count, *pair) if self.asked.psi2 == ROWS else pair
        return [shape for shape, is_given in zip(every, self.outputs, strict=True) if is_given]

    def members_at_once(self, shapes: Operands) -> int:
        entries = shapes.mean[0] * shapes.Z[0] * (shapes.other_Z or shapes.Z)[0]
        if self.asked.psi2 != SUMS:
            return 2**62
        return _MOST_CALL_ENTRIES // max(entries, 1) if entries <= _MOST_MEMBER_ENTRIES else 1

    def values(self, place: Place, operands: Operands, members: int) -> list[Any]:
        arguments, outputs = self._arguments(place, operands, members), self._outputs(members)
        found = (
            engine_of(place.psicomp(self.backend)).program(arguments, outputs).forward(arguments)[0]
        )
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
        used = [
            None if each is None else as_array("upstream", each, True)
            for each in (psi0, psi1, psi2)
        ]
        outputs = Outputs(psi0 is not None, _if_used(psi1, ROWS), _if_used(psi2, outputs.psi2))
        engine = engine_of(place.psicomp(self.backend))
        if members == 1 and operands.variance.shape[1] == 1:
            pooled = engine.options.settings._replace(pools_variance=True)
            engine = engine.with_options(settings=pooled)
        found = engine.program(arguments, outputs, warns=False).backward(
            arguments, Statistics(*used), wanted
        )
        return Operands(**{name: place.adopt(getattr(found, name)) for name in wanted})

    def _outputs(self, members: int) -> Outputs:
        psi0, psi1, psi2 = self.outputs
        return Outputs(psi0, psi1, psi2 and (ROWS if members > 1 else psi2))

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
        return Arguments.of(kernel, Z, q._rows(), None, weights, other_Z=other_Z)


class Moments(NamedTuple):
    """Those fields of a `Prediction` that were asked for. It runs on the host."""

    gps: tuple[Any, ...]
    psicomp: PSICOMP | None
    between: bool
    with_input: bool
    include_noise: bool
    single_covariance: bool  # whether it was given as float32

    @property
    def keeps(self) -> bool:
        return True

    def named(self, results: list[Any]) -> Prediction:
        """With None for each field that is not among the results."""
        mean, variance, *rest, _ = results
        between, with_input = self.between, self.with_input
        return Prediction(
            mean, variance, rest[0] if between else None, rest[-1] if with_input else None
        )

    def result_shapes(self, shapes: Operands) -> list[Shape]:
        count, columns = shapes.mean
        outputs = read_ensemble(self.gps, columns, None, self.include_noise).outputs
        between, with_input = (count, outputs, outputs), (count, columns, outputs)
        covariances = [between] * self.between + [with_input] * self.with_input
        return [(count, outputs), (count, outputs), *covariances, (count,)]

    def members_at_once(self, shapes: Operands) -> int:
        return 2**62

    def values(self, place: Place, operands: Operands, members: int) -> list[Any]:
        rows = _inputs(place, operands, members, self.single_covariance)._rows()
        ensemble = read_ensemble(self.gps, rows.mean.shape[1], None, self.include_noise)
        flags, expanded = (
            (self.include_noise, self.between, self.with_input),
            np.zeros(len(rows.mean)),
        )
        found = moments(ensemble, rows, self.psicomp, *flags, expanded)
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
        # `values` has checked them.
        rows = Rows(
            *(as_array("q", _by_row(place, each, shape)) for each in (operands.mean, variance))
        )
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
    """The members' rows, one after another."""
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
    """(members × N, ...), from (members or 1, N or 1, ...)."""
    rest = array.shape[2:]
    if array.shape[:2] != shape:
        array = place.xp.broadcast_to(array, (*shape, *rest))
    return array.reshape(shape[0] * shape[1], *rest)


def _if_used(upstream: Any, output: str | None) -> str | None:
    return None if upstream is None else output
