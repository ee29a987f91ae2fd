"""Predictions and integrals of GPs as operations, which run on the host.

Each of an operation's ``gps`` is a constant, or the layout of a GP that lies packed in the operand
theta.
"""

from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array, as_array
from psistats.bridge import packing
from psistats.bridge.operations import HOST, Operands, Place, Shape, by_row, inputs_of
from psistats.inputs import read_inputs
from psistats.integrals.integral import Integral, integrals, integrals_vjp
from psistats.prediction.adjoint import moments_vjp
from psistats.prediction.moments import (
    Prediction,
    make_request,
    moments,
    read_ensemble,
    read_processes,
)
from psistats.prediction.process import Ensemble, GpArrays, Process, symmetric
from psistats.psicomp import PSICOMP
from psistats.rows import Boxes, Rows


class Moments(NamedTuple):
    """Computes a `Prediction`'s wanted fields. Its residual is ``saved`` of `moments`."""

    gps: tuple[Any, ...]
    psicomp: PSICOMP | None
    between: bool
    with_input: bool
    include_noise: bool
    single_covariance: bool  # whether it was given as float32
    is_uniform: bool = False

    @property
    def has_residual(self) -> bool:
        return True

    def named(self, results: list[Any]) -> Prediction:
        """Puts the results in a `Prediction`, with None for each field that is not wanted."""
        mean, variance, *covariances, _ = results
        between = covariances[0] if self.between else None
        return Prediction(mean, variance, between, covariances[-1] if self.with_input else None)

    def result_shapes(self, shapes: Operands) -> list[Shape]:
        (count, columns), outputs = shapes.mean, _outputs(self.gps, self.include_noise)
        between, with_input = (count, outputs, outputs), (count, columns, outputs)
        covariances = [between] * self.between + [with_input] * self.with_input
        saved = count, self._saved_columns(columns, outputs)
        return [(count, outputs), (count, outputs), *covariances, saved]

    def members_at_once(self, shapes: Operands) -> int:
        return 2**62

    def values(self, place: Place, operands: Operands, members: int) -> list[Any]:
        def check() -> Rows:
            return read_inputs(
                inputs_of(place, operands, members, self.single_covariance, self.is_uniform)
            )

        rows = (
            _unchecked_rows(operands, members, self.is_uniform)
            if operands.probability is None
            else check()
        )
        ensemble, (count, columns) = (
            _ensemble(self.gps, operands, self.include_noise),
            rows.mean.shape,
        )
        saved = np.zeros((count, self._saved_columns(columns, ensemble.outputs)))
        found = moments(
            ensemble,
            rows,
            self.psicomp,
            self.include_noise,
            self.between,
            self.with_input,
            saved,
            check,
        )
        return [*(each for each in found if each is not None), saved]

    def gradients(
        self, place: Place, operands: Operands, members: int, upstream: list[Any], wanted: Any
    ) -> Operands:
        if operands.probability is not None:
            raise NotImplementedError(
                "predict has gradients for Gaussian and uniform inputs, not spike-and-slab"
            )
        shape = members, operands.mean.shape[1]
        rows = _unchecked_rows(operands, members, self.is_uniform)  # `values` has checked them.
        request = make_request(
            _ensemble(self.gps, operands, self.include_noise),
            self.psicomp,
            self.include_noise,
            True,
            True,
        )
        given = [None if each is None else by_row(place, each, shape) for each in upstream]
        dtheta, into = _gp_gradients(self.gps, operands, wanted, self.include_noise)
        found = moments_vjp(request, rows, self.named(given), given[-1], into, "variance" in wanted)
        return Operands(theta=dtheta, mean=found.mean, variance=found.variance)

    def _saved_columns(self, columns: int, outputs: int) -> int:
        for gp in self.gps:
            if type(gp) is str and packing.shapes_of(gp).trend:
                return 1 + columns * outputs
        return 1


class Integrals(NamedTuple):
    """Computes an `Integral`."""

    gps: tuple[Any, ...]
    psicomp: PSICOMP | None
    single_covariance: bool
    is_uniform: bool

    @property
    def has_residual(self) -> bool:
        return False

    def result_shapes(self, shapes: Operands) -> list[Shape]:
        return [(shapes.mean[0], _outputs(self.gps, False))] * 2

    def members_at_once(self, shapes: Operands) -> int:
        return 2**62

    def values(self, place: Place, operands: Operands, members: int) -> list[Any]:
        q = inputs_of(place, operands, members, self.single_covariance, self.is_uniform)
        return list(integrals(_ensemble(self.gps, operands, False), read_inputs(q), self.psicomp))

    def gradients(
        self, place: Place, operands: Operands, members: int, upstream: list[Any], wanted: Any
    ) -> Operands:
        rows, ensemble = (
            _unchecked_rows(operands, members, self.is_uniform),
            _ensemble(self.gps, operands, False),
        )
        if rows.variance.ndim == 3:
            rows = Rows(rows.mean, symmetric(rows.variance))
        shape, zeros = (
            (members, operands.mean.shape[1]),
            np.zeros((len(rows.mean), ensemble.outputs)),
        )
        given = Integral(
            *(
                zeros if each is None else as_array("upstream", by_row(place, each, shape))
                for each in upstream
            )
        )
        dtheta, into = _gp_gradients(self.gps, operands, wanted, False)
        found = integrals_vjp(
            ensemble, rows, self.psicomp, given, into or [None] * len(ensemble.processes)
        )
        return Operands(theta=dtheta, mean=found.mean, variance=found.variance)


def _outputs(gps: tuple[Any, ...], include_noise: bool) -> int:
    traced = sum(packing.shapes_of(gp).weights[1] for gp in gps if type(gp) is str)
    constants = (read_processes("gp", gp, include_noise) for gp in gps if type(gp) is not str)
    return traced + sum(process.outputs for processes in constants for process in processes)


def _ensemble(gps: Any, operands: Operands, include_noise: bool) -> Ensemble:
    gps = gps if operands.theta is None else packing.unpack(gps, operands.theta[0])
    if set(map(type, gps)) == {Process}:
        return Ensemble(list(gps))
    return read_ensemble(gps, operands.mean.shape[2], None, include_noise)


def _gp_gradients(
    gps: tuple[Any, ...], operands: Operands, wanted: Any, include_noise: bool
) -> tuple[Array | None, list[GpArrays | None]]:
    """Returns zeros for theta's gradient, if it is wanted, and each process's views of them."""
    if "theta" not in wanted:
        return None, []
    dtheta, into = np.zeros(operands.theta.shape[1]), list[Any]()
    for gp, own in zip(gps, packing.views(gps, dtheta), strict=True):
        into += [own] if own else [None] * len(read_processes("gp", gp, include_noise))
    return dtheta, into


def _unchecked_rows(operands: Operands, members: int, is_uniform: bool) -> Rows:
    shape = members, operands.mean.shape[1]
    mean, variance = by_row(HOST, operands.mean, shape), by_row(HOST, operands.variance, shape)
    return (Boxes if is_uniform else Rows)(as_array("mean", mean), as_array("variance", variance))
