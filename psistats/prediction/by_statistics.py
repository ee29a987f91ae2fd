"""The route through each row's psi-statistics, for any closed form on any backend.

With the weights W and the explicit inverses of a `Process`, and psi1 as a row,

    E m(x) = psi1 W     cov(m(x)) = Wᵀ (psi2 - psi1ᵀ psi1) W     E v(x) = psi0 - trace(inverse psi2)

The rounding error of that trace grows with the condition number of k(Z, Z).
"""

import itertools
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.covariances.base import Kernel, Pair
from psistats.covariances.kernels import Linear
from psistats.errors import ApproximationWarning, warn
from psistats.prediction.parts import (
    ROUNDING,
    GpGradients,
    Parts,
    Request,
    Upstream,
    can_contract,
    held_bytes,
    pick,
    regress,
)
from psistats.prediction.process import GpArrays, Member, Process
from psistats.program.arguments import (
    PER_ROW,
    ROW_GRADIENTS,
    ROWS,
    SUMMED,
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
_PSI1 = Outputs(psi0=False, psi2=None)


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


def vjp(request: Request, rows: Rows, upstream: Upstream, into: GpGradients) -> Rows:
    """Writing cov(x, f) as E[x fᵀ] - E x E fᵀ avoids the second derivatives of psi1."""
    total, ensemble = rows.zeros(), request.ensemble
    is_diagonal = np.count_nonzero(upstream.covariance) == np.count_nonzero(
        diagonal(upstream.covariance)
    )
    request = request._replace(between=not is_diagonal)
    by_row = max(
        each.points
        * (ensemble.columns if can_contract(request, each, len(rows.mean)) else each.points)
        for each in ensemble.processes
    )
    for block in blocks(len(rows.mean), 1 + BLOCK_BYTES // 2 // floats(by_row)):
        _Adjoint(request, rows.cut(block), total.cut(block), into).add(pick(upstream, block))
    return total


class _Adjoint:
    """Adds the gradients from one block of rows, by way of those for E f, E f fᵀ and E x fᵀ."""

    def __init__(self, request: Request, rows: Rows, drows: Rows, into: GpGradients) -> None:
        self._request, self._rows, self._drows = request, rows, drows
        self._members = list(zip(request.ensemble.members, into, strict=True))

    def add(self, upstream: Upstream) -> None:
        rows, processes = self._rows, self._request.ensemble.processes
        psi1s = [self._psi1(process) for process in processes]
        mean = np.hstack([psi1 @ each.weights for psi1, each in zip(psi1s, processes, strict=True)])
        moved = np.einsum("nde,ne->nd", upstream.covariance, mean)
        dmean = upstream.mean - 2 * moved - np.einsum("nqd,nq->nd", upstream.cross, rows.mean)
        self._drows.mean[...] -= np.einsum("nqd,nd->nq", upstream.cross, mean)
        for ((process, span), own), psi1 in zip(self._members, psi1s, strict=True):
            self._add_own(process, own, dmean[:, span], upstream.covariance[:, span, span])
            if (dcross := upstream.cross[:, :, span]).any():
                self._add_with_input(process, own, dcross)
            if own:
                own.weights[...] += psi1.T @ dmean[:, span]
        for ((left, down), dleft), ((right, across), dright) in itertools.combinations(
            self._members, 2
        ):
            if (square := 2 * upstream.covariance[:, down, across]).any():
                arguments = _cross(left, right.kernel, right.Z, rows)
                dpsi2 = Statistics(psi2=left.weights @ square @ right.weights.T)
                psi2 = self._backward(arguments, _CROSS, dpsi2, [(left, dleft), (right, dright)])
                if dleft:
                    dleft.weights[...] += np.sum(psi2 @ right.weights @ square.swapaxes(1, 2), 0)
                if dright:
                    dright.weights[...] += np.sum(psi2.swapaxes(1, 2) @ left.weights @ square, 0)

    def _psi1(self, process: Process) -> Array:
        arguments = Arguments.of(process.kernel, process.Z, self._rows)
        return self._request.engine.program(arguments, _PSI1).forward(arguments)[0].psi1[:, 0]

    def _add_own(self, process: Process, own: GpArrays | None, dmean: Array, square: Array) -> None:
        """``square`` (N, D, D) is the gradient for E f fᵀ, which is linear in each row's psi2."""
        weights, dvariances = process.weights, diagonal(square)
        arguments, outputs = Arguments.of(process.kernel, process.Z, self._rows), PER_ROW
        if can_contract(self._request, process, len(square)):
            # The rows' psi2 then matter only through one weighted sum for each output.
            arguments, outputs = arguments._replace(psi2_weights=dvariances.copy()), SUMMED
            square = np.eye(process.outputs)[:, None] * np.eye(process.outputs)[:, :, None]
        by_matrix = process.sum_by_matrix(diagonal(square))
        dpsi2 = weights @ square @ weights.T
        dpsi2 -= np.tensordot(by_matrix, process.inverses, 1)
        given = Statistics(dvariances.sum(axis=1), (dmean @ weights.T)[:, None], dpsi2)
        psi2 = self._backward(arguments, outputs, given, [(process, own)])
        if own:
            own.weights[...] += 2 * np.sum(psi2 @ weights @ square, axis=0)
            own.inverses[...] -= np.tensordot(by_matrix.T, psi2, 1)

    def _add_with_input(self, process: Process, own: GpArrays | None, dcross: Array) -> None:
        """E[k(Z, x) xᵀ] is the cross term with a linear kernel at the unit vectors."""
        arguments = _cross(process, Linear(), np.eye(process.columns), self._rows)
        dpsi2 = Statistics(psi2=process.weights @ dcross.swapaxes(1, 2))
        psi2 = self._backward(arguments, _CROSS, dpsi2, [(process, own)])
        if own:
            own.weights[...] += np.tensordot(psi2, dcross, ((0, 2), (0, 1)))

    def _backward(
        self,
        arguments: Arguments,
        outputs: Outputs,
        upstream: Statistics,
        sides: list[tuple[Process, GpArrays | None]],
    ) -> Any:
        """Adds the gradients for the rows, kernels and points. It returns psi2 if a GP wants it."""
        program, psi2 = self._request.engine.program(arguments, outputs), None
        if any(own for _, own in sides):
            found, statistics = program.single_pass(arguments, upstream)
            psi2, start = statistics.psi2, 0
            for (process, own), dZ in zip(sides, (found.Z, found.other_Z), strict=False):
                dtheta, start = found.theta[start:][: len(process.theta)], len(process.theta)
                if own:
                    own.theta[...] += process.theta_vjp(dtheta)
                    own.Z[...] += dZ
        else:
            found = program.backward(arguments, upstream, ROW_GRADIENTS)
        self._drows.mean[...] += found.mean
        self._drows.variance[...] += found.variance
        return psi2


def _add_process(request: Request, member: Member, rows: Rows, found: Parts) -> None:
    """Fills in one process's outputs. It puts all of cov(m(x)) in ``nonlinear``."""
    process, span = member
    arguments = Arguments.of(process.kernel, process.Z, rows)
    add = _add_contracted if can_contract(request, process, len(rows.mean)) else _add_stored
    add(request, member, arguments, found)
    if request.needs_jacobian and arguments.is_uniform:
        with_input = _cross(process, Linear(), np.eye(process.columns), rows)
        program = request.engine.program(with_input, _CROSS._replace(covariance=True))
        cross = program.forward(with_input)[0].psi2.swapaxes(1, 2) @ process.weights
        found.jacobian[:, :, span] = regress(rows.variance, cross)
    elif request.needs_jacobian:
        found.jacobian[:, :, span] = _jacobian(request, arguments, process.weights)


def _add_contracted(request: Request, member: Member, arguments: Arguments, found: Parts) -> None:
    """The inner product of a row's psi2 with a matrix is the gradient for that row's weight."""
    (process, span), engine = member, request.engine
    weights, matrices = process.weights, process.matrices
    magnification = np.diag(process.rounding_factors + np.max(weights**2, axis=1))
    squares = weights.T[:, :, None] * weights.T[:, None]
    contractions = np.concatenate([process.inverses, squares, magnification[None]])
    psi0, psi1, _ = engine.program(arguments, Outputs(psi2=None)).forward(arguments)[0]
    # Only the pair loop rounds each entry as little as the estimate of the error assumes.
    engine = engine.with_options(settings=engine.options.settings._replace(method="pair loop"))
    weighted = arguments._replace(psi2_weights=np.ones((len(psi0), len(contractions))))
    program = engine.program(weighted, Outputs(psi0=False, psi1=None), warns=False)
    wanted = frozenset({"psi2_weights"})
    products = program.backward(weighted, Statistics(psi2=contractions), wanted).psi2_weights
    found.mean[:, span] = mean = psi1[:, 0] @ weights
    found.prior_variance[:, span] = psi0[:, None]
    found.expected_variance[:, span] = psi0[:, None] - products[:, process.matrix_of]
    diagonal(found.nonlinear)[:, span] = products[:, matrices:-1] - mean**2
    found.error[:, span] = ROUNDING * np.abs(products[:, -1:])


def _add_stored(request: Request, member: Member, arguments: Arguments, found: Parts) -> None:
    """Stores the psi2 of a block of rows at a time."""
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
    held = held_bytes(request, arguments.rows) + 2 * weights.nbytes
    consumer = Consumer(take, Memory(held, by_row))
    request.engine.program(arguments, PER_ROW).forward(arguments, consumer=consumer)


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
