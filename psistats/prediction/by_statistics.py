"""The route through each row's psi-statistics, for any closed form on any backend.

It contracts psi2 with explicit inverses, so its error grows with the condition number.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.covariances.base import Pair
from psistats.covariances.kernels import Linear
from psistats.engine import Engine
from psistats.errors import ApproximationWarning, warn
from psistats.prediction.parts import (
    ROUNDING,
    Parts,
    Request,
    Upstream,
    held_bytes,
    pick,
    regress,
)
from psistats.prediction.process import Ensemble, Member, Process
from psistats.program.arguments import (
    PER_ROW,
    ROW_GRADIENTS,
    ROWS,
    SUMS,
    Arguments,
    Outputs,
    Results,
    Statistics,
)
from psistats.program.loop import Consumer
from psistats.program.program import Program
from psistats.rows import Rows, blocks, covariance_of, diagonal
from psistats.system.memory import Memory, floats

_CROSS = Outputs(False, None, ROWS)
_UPSTREAM_BYTES = 2**24


def serves(request: Request, rows: Rows) -> bool:
    """Whether every kernel has a closed form or a mixture. There is a warning if not."""
    try:
        return not any(program.formulas.nodes for program in _programs(request, rows))
    except ValueError as error:
        # Correlation multiplies out a product that a model was fitted with factor by factor.
        if not is_within_limits(request, rows._replace(variance=diagonal(rows.variance))):
            raise
        warn(f"these correlated inputs take quadrature, because {error}", ApproximationWarning)
        return False


def is_within_limits(request: Request, rows: Rows) -> bool:
    """Whether no kernel has too many terms, or pairs of them, for inputs of this form."""
    try:
        _programs(request, rows, warns=False)
    except ValueError:  # which is how those limits refuse
        return False
    return True


def _programs(request: Request, rows: Rows, warns: bool = True) -> list[Program]:
    calls = (Arguments.of(each.kernel, each.Z, rows) for each in request.ensemble.processes)
    return [request.engine.program(each, PER_ROW, warns) for each in calls]


def parts(request: Request, rows: Rows) -> Parts:
    found, members = Parts.zeros(len(rows.mean), request), request.ensemble.members
    engine, held = request.engine, held_bytes(request, rows)
    for process, span in members:
        _add_own(process, span, rows, found, engine, held)
        if request.needs_slope:
            found.slope[:, :, span] = _slope(process, rows, engine)
    for pair in itertools.combinations(members, 2) if request.between else ():
        _add_between(*pair, rows, found, engine, held)
    if request.needs_slope:
        found.take_slope_out(rows)
    return found


def vjp(request: Request, rows: Rows, upstream: Upstream) -> Rows:
    """cov(x, f) counts here as E[x f] less the means, which needs no second derivatives."""
    total, ensemble = rows.zeros(), request.ensemble
    mean = parts(request._replace(between=False, needs_slope=False), rows).mean
    moved = np.einsum("nde,ne->nd", upstream.covariance, mean)
    dmean = upstream.mean - 2 * moved - np.einsum("nqd,nq->nd", upstream.cross, rows.mean)
    total.mean[...] -= np.einsum("nqd,nd->nq", upstream.cross, mean)
    most_points = max(each.points for each in ensemble.processes)
    for block in blocks(len(mean), 1 + _UPSTREAM_BYTES // floats(most_points**2)):
        given = pick(upstream._replace(mean=dmean), block)
        for arguments, outputs, statistics in _backward_calls(ensemble, rows.cut(block), given):
            program = request.engine.program(arguments, outputs)
            found = program.backward(arguments, statistics, ROW_GRADIENTS)
            total.mean[block] += found.mean
            total.variance[block] += found.variance
    return total


def _backward_calls(ensemble: Ensemble, rows: Rows, upstream: Upstream) -> Iterator[Any]:
    """``upstream`` is for E f, E f fᵀ and E x fᵀ."""
    for process, span in ensemble.members:
        weights, square = process.weights, upstream.covariance[:, span, span]
        by_matrix = diagonal(square) @ np.eye(process.matrices)[process.matrix_of]
        dpsi2 = weights @ square @ weights.T - np.tensordot(by_matrix, process.inverses, 1)
        own = Statistics(by_matrix.sum(axis=1), upstream.mean[:, None, span] @ weights.T, dpsi2)
        yield Arguments.of(process.kernel, process.Z, rows), PER_ROW, own
        with_input = Statistics(psi2=weights @ upstream.cross[:, :, span].swapaxes(1, 2))
        yield _cross(process, Linear(), np.eye(ensemble.columns), rows), _CROSS, with_input
    for (left, down), (right, across) in itertools.combinations(ensemble.members, 2):
        dpsi2 = 2 * left.weights @ upstream.covariance[:, down, across] @ right.weights.T
        yield _cross(left, right.kernel, right.Z, rows), _CROSS, Statistics(psi2=dpsi2)


def _add_between(
    first: Member, second: Member, rows: Rows, found: Parts, engine: Engine, held: int
) -> None:
    (left, down), (right, across) = first, second

    def take(block: slice, results: Results) -> None:
        products = left.weights.T @ results.statistics.psi2 @ right.weights
        products -= found.mean[block, down, None] * found.mean[block, None, across]
        found.nonlinear[block, down, across] = products
        found.nonlinear[block, across, down] = products.swapaxes(1, 2)

    arguments = _cross(left, right.kernel, right.Z, rows)
    memory = Memory(held, floats(left.outputs * (right.points + 3 * right.outputs)))
    engine.program(arguments, _CROSS).forward(arguments, consumer=Consumer(take, memory))


def _add_own(
    process: Process, span: slice, rows: Rows, found: Parts, engine: Engine, held: int
) -> None:
    weights, points, outputs = process.weights, process.points, process.outputs
    flat, between = process.inverses.reshape(process.matrices, -1).T, found.nonlinear.ndim == 3

    def take(block: slice, results: Results) -> None:
        psi0, psi1, psi2 = results.statistics.psi0, results.statistics.psi1, results.statistics.psi2
        found.mean[block, span], found.prior[block, span] = psi1[:, 0] @ weights, psi0[:, None]
        explained = psi2.reshape(len(psi0), -1) @ flat
        found.own[block, span] = psi0[:, None] - explained[:, process.matrix_of]
        found.error[block, span] = (
            ROUNDING * np.abs(diagonal(psi2)) @ (process.sizes[:, None] + weights**2)
        )
        psi2 -= psi1.swapaxes(1, 2) * psi1  # now the covariance of k(x, Z)
        if between:
            found.nonlinear[block, span, span] = weights.T @ (psi2 @ weights)
        else:
            found.nonlinear[block, span] = np.einsum("nmd,md->nd", psi2 @ weights, weights)

    by_row = points * (points + outputs + 1) + outputs * (4 + outputs * between)
    arguments, memory = (
        Arguments.of(process.kernel, process.Z, rows),
        Memory(held + 2 * weights.nbytes, floats(by_row)),
    )
    engine.program(arguments, PER_ROW).forward(arguments, consumer=Consumer(take, memory))


def _slope(process: Process, rows: Rows, engine: Engine) -> Array:
    """By Stein's lemma it is the gradient of E f for the input's mean."""
    arguments = Arguments.of(process.kernel, process.Z, rows)
    program = engine.program(arguments, Outputs(psi0=False, psi1=SUMS, psi2=None))
    slopes, wanted, (mean, variance, on) = [], frozenset({"mean", "probability"}), rows
    for column in process.weights.T:
        found = program.backward(arguments, Statistics(psi1=column[None, None]), wanted)
        # With a spike this is cov(x, f), to which switching the dimension on contributes.
        slopes.append(
            found.mean
            if on is None
            else variance * found.mean + on * (1 - on) * mean * found.probability
        )
    stack = np.stack(slopes, axis=-1)
    return stack if on is None else regress(covariance_of(rows), stack)


def _cross(left: Process, kernel: Any, Z: Array, rows: Rows) -> Arguments:
    return Arguments.of(Pair(left.kernel, kernel), left.Z, rows, other_Z=Z)
