"""The route through each row's psi-statistics, for any closed form on any backend.

With the weights W and the explicit inverses of a `Process`, and psi1 as a row,

    E m(x) = psi1 W     cov(m(x)) = Wᵀ (psi2 - psi1ᵀ psi1) W     E v(x) = psi0 - trace(inverse psi2)

The rounding error of that trace grows with the condition number of k(Z, Z).
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.covariances.base import Kernel, Pair
from psistats.covariances.kernels import Linear
from psistats.errors import ApproximationWarning, warn
from psistats.prediction.parts import ROUNDING, Parts, Request, Upstream, held_bytes, pick, regress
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
from psistats.system.memory import BLOCK_BYTES, Memory, floats

_CROSS = Outputs(psi0=False, psi1=None, psi2=ROWS)


def serves(request: Request, rows: Rows) -> bool:
    """Whether every kernel has a closed form or a mixture. There is a warning if not."""
    try:
        return not any(program.formulas.nodes for program in _programs(request, rows))
    except ValueError as error:
        # A product that fits the limits factor by factor may exceed them once inputs correlate.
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
    for member in members:
        _add_process(request, member, rows, found)
    for first, second in itertools.combinations(members, 2) if request.between else ():
        _add_between(request, first, second, rows, found)
    if request.needs_jacobian:
        found.subtract_linear_part(rows)
    return found


def vjp(request: Request, rows: Rows, upstream: Upstream) -> Rows:
    """Writing cov(x, f) as E[x fᵀ] - E x E fᵀ avoids the second derivatives of psi1."""
    total, ensemble = rows.zeros(), request.ensemble
    mean = parts(request._replace(between=False, needs_jacobian=False), rows).mean
    moved = np.einsum("nde,ne->nd", upstream.covariance, mean)
    dmean = upstream.mean - 2 * moved - np.einsum("nqd,nq->nd", upstream.cross, rows.mean)
    total.mean[...] -= np.einsum("nqd,nd->nq", upstream.cross, mean)
    most_points = max(each.points for each in ensemble.processes)
    for block in blocks(len(mean), 1 + BLOCK_BYTES // 2 // floats(most_points**2)):
        given = pick(upstream._replace(mean=dmean), block)
        for arguments, outputs, statistics in _backward_calls(ensemble, rows.cut(block), given):
            program = request.engine.program(arguments, outputs)
            found = program.backward(arguments, statistics, ROW_GRADIENTS)
            total.mean[block] += found.mean
            total.variance[block] += found.variance
    return total


def _backward_calls(ensemble: Ensemble, rows: Rows, upstream: Upstream) -> Iterator[Any]:
    """Yields each program call with its upstream, from the gradients for E f, E ffᵀ and E xfᵀ."""
    for process, span in ensemble.members:
        weights, square = process.weights, upstream.covariance[:, span, span]
        by_matrix = process.sum_by_matrix(diagonal(square))
        dpsi2 = weights @ square @ weights.T - np.tensordot(by_matrix, process.inverses, 1)
        dpsi0, dpsi1 = by_matrix.sum(axis=1), upstream.mean[:, None, span] @ weights.T
        arguments = Arguments.of(process.kernel, process.Z, rows)
        yield arguments, PER_ROW, Statistics(dpsi0, dpsi1, dpsi2)
        # E[k(Z, x) xᵀ] is the cross term with a linear kernel whose points are the unit vectors.
        with_input = Statistics(psi2=weights @ upstream.cross[:, :, span].swapaxes(1, 2))
        yield _cross(process, Linear(), np.eye(ensemble.columns), rows), _CROSS, with_input
    for (left, down), (right, across) in itertools.combinations(ensemble.members, 2):
        dpsi2 = 2 * left.weights @ upstream.covariance[:, down, across] @ right.weights.T
        yield _cross(left, right.kernel, right.Z, rows), _CROSS, Statistics(psi2=dpsi2)


def _add_process(request: Request, member: Member, rows: Rows, found: Parts) -> None:
    """Fills in one process's outputs. It puts all of cov(m(x)) in ``nonlinear``."""
    process, span = member
    weights, points, outputs = process.weights, process.points, process.outputs
    flat_inverses = process.inverses.reshape(process.matrices, -1).T

    def take(block: slice, results: Results) -> None:
        statistics = results.statistics
        psi0, psi1, psi2 = statistics.psi0[:, None], statistics.psi1, statistics.psi2
        found.mean[block, span], found.prior_variance[block, span] = psi1[:, 0] @ weights, psi0
        traces = psi2.reshape(len(psi0), -1) @ flat_inverses
        found.expected_variance[block, span] = psi0 - traces[:, process.matrix_of]
        magnification = process.rounding_factors[:, None] + weights**2
        found.error[block, span] = ROUNDING * np.abs(diagonal(psi2)) @ magnification
        psi2 -= psi1.swapaxes(1, 2) * psi1  # now the covariance of k(x, Z)
        if request.between:
            found.nonlinear[block, span, span] = weights.T @ (psi2 @ weights)
        else:
            found.nonlinear[block, span] = np.einsum("nmd,md->nd", psi2 @ weights, weights)

    by_row = floats(points * (points + outputs + 1) + outputs * (4 + outputs * request.between))
    consumer = Consumer(take, Memory(held_bytes(request, rows) + 2 * weights.nbytes, by_row))
    arguments = Arguments.of(process.kernel, process.Z, rows)
    request.engine.program(arguments, PER_ROW).forward(arguments, consumer=consumer)
    if request.needs_jacobian:
        found.jacobian[:, :, span] = _jacobian(request, arguments, weights)


def _add_between(request: Request, first: Member, second: Member, rows: Rows, found: Parts) -> None:
    """Fills in cov(m_a, m_b) = W_aᵀ E[k_a(Z_a, x) k_b(x, Z_b)] W_b - E m_a E m_bᵀ."""
    (left, down), (right, across) = first, second

    def take(block: slice, results: Results) -> None:
        products = left.weights.T @ results.statistics.psi2 @ right.weights
        products -= found.mean[block, down, None] * found.mean[block, None, across]
        found.nonlinear[block, down, across] = products
        found.nonlinear[block, across, down] = products.swapaxes(1, 2)

    by_row = floats(left.outputs * (right.points + 3 * right.outputs))
    consumer = Consumer(take, Memory(held_bytes(request, rows), by_row))
    arguments = _cross(left, right.kernel, right.Z, rows)
    request.engine.program(arguments, _CROSS).forward(arguments, consumer=consumer)


def _jacobian(request: Request, arguments: Arguments, weights: Array) -> Array:
    """By Stein's lemma, J is the gradient of E m(x) with respect to the input's mean."""
    program = request.engine.program(arguments, Outputs(psi0=False, psi1=SUMS, psi2=None))
    rows, on, wanted = arguments.rows, arguments.probability, frozenset({"mean", "probability"})
    by_output = [
        program.backward(arguments, Statistics(psi1=w[None, None]), wanted) for w in weights.T
    ]
    if on is None:
        return np.stack([each.mean for each in by_output], axis=-1)
    # With a spike the lemma gives the slab's share of cov(x, f), and switching on adds the rest.
    switching = on * (1 - on) * rows.mean
    cross = [rows.variance * each.mean + switching * each.probability for each in by_output]
    return regress(covariance_of(rows), np.stack(cross, axis=-1))


def _cross(left: Process, kernel: Kernel, Z: Array, rows: Rows) -> Arguments:
    return Arguments.of(Pair(left.kernel, kernel), left.Z, rows, other_Z=Z)
