"""The route that averages m(x) and v(x) over quadrature nodes, with a triangular solve at each.

It serves any kernel. One rule takes all the processes, so their moments are those of a true
distribution. Certain inputs need only one node, and are then exact. `Integrator` says why this
route cannot use the quadrature of the psi-statistics.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from psistats.arrays import Array, Indices
from psistats.covariances.base import Kernel, Sum
from psistats.expectations.placement import MOST_POINTS, GaussianPlacement, Integrator
from psistats.expectations.rules import Rule, RuleSize
from psistats.expectations.widths import narrowest_rule, unresolved_rows
from psistats.prediction.functionals import Functionals
from psistats.prediction.parts import (
    ROUNDING,
    USUAL_BYTES,
    GpGradients,
    Parts,
    Request,
    Upstream,
    are_certain,
    held_bytes,
    pick,
    regress,
    times,
)
from psistats.prediction.process import GpArrays, Process, symmetric
from psistats.rows import Boxes, Rows, blocks, covariance_of, diagonal, mean_of
from psistats.system import tracing
from psistats.system.memory import floats

_LEAST_SCATTERED = 512  # nodes, so that they see any peak that holds 1% of an input
_SAFETY = 2  # two rules may err to the same side, and then differ by less than their errors


def parts(request: Request, rows: Rows) -> Parts:
    """``error`` counts only rounding."""
    size = None if are_certain(rows) else _rule(request, rows)
    return tracing.as_stage("moments", Average(request, rows, size).parts)


def checked_parts(request: Request, rows: Rows) -> Parts:
    """``error`` and ``mean_error`` also count how far other rules differ from this one."""
    average = Average(request, rows, _rule(request, rows))
    found = tracing.as_stage("moments", average.parts)
    variance, plain = found.variance(rows), request._replace(between=False, needs_jacobian=False)
    mean_gap, variance_gap = np.zeros((2, *variance.shape))
    for size, chosen in _checks(request, rows, average.integrator.rule):
        some = rows.cut(chosen)
        other = tracing.as_stage("moments", Average(plain, some, size).parts)
        mean_gap[chosen] = np.maximum(mean_gap[chosen], np.abs(found.mean[chosen] - other.mean))
        distance = np.abs(variance[chosen] - other.variance(some))
        variance_gap[chosen] = np.maximum(variance_gap[chosen], distance)
    return found._replace(error=found.error + _SAFETY * variance_gap, mean_error=_SAFETY * mean_gap)


def vjp(request: Request, rows: Rows, upstream: Upstream, into: GpGradients) -> Rows:
    average = Average(request._replace(needs_jacobian=True), rows, _rule(request, rows))
    return tracing.as_stage("moments", average.vjp, upstream, into)


def certain_vjp(request: Request, rows: Rows, upstream: Upstream, into: GpGradients) -> Rows:
    """For inputs with no variance. It needs one node, and leaves that variance's gradient at 0."""
    total, ensemble = rows.zeros(), request.ensemble
    by_row = floats(16 * max(each.points for each in ensemble.processes))
    for block in blocks(len(rows.mean), request.engine.budget.rows(by_row, USUAL_BYTES, parts=2)):
        X, dvariances = rows.mean[block], diagonal(upstream.covariance)[block]
        for (process, span), own in zip(ensemble.members, into, strict=True):
            at_points = _Pointwise(process, X)
            at_points.add_gradients(
                upstream.mean[block, span], dvariances[:, span], total.mean[block], own
            )
    return total


def _checks(request: Request, rows: Rows, rule: Rule) -> Iterator[tuple[RuleSize, Indices | slice]]:
    """The rules to compare ``rule`` with, each with the rows that need it."""
    if not rule.degree:  # one random difference could be small by chance
        yield from ((RuleSize(rule.size // 2 or 1, seed=seed), slice(None)) for seed in (1, 2))
        return
    yield RuleSize(rule.size // 2, degree=3 * rule.degree // 4), slice(None)
    # Two grids agree, and are both wrong, if both miss a peak or fall in step with a period.
    if len(wide := unresolved_rows(*_joined(request), rows, rule.degree)):
        yield RuleSize(max(rule.size, _LEAST_SCATTERED), seed=1, is_scattered=True), wide


def _rule(request: Request, rows: Rows) -> RuleSize:
    kernel, Z = _joined(request)
    theta = kernel.flatten(Z.shape[1])[1]
    return narrowest_rule(kernel, theta, Z, rows, request.engine.options.rule)


def _joined(request: Request) -> tuple[Kernel, Array]:
    """The kernels and the points of all the processes, which one rule must serve."""
    processes = request.ensemble.processes
    return Sum(*(each.kernel for each in processes)), np.vstack([each.Z for each in processes])


class Average:
    """Integrates over blocks of rows, and within a block over chunks of each row's P points."""

    def __init__(self, request: Request, rows: Rows, size: RuleSize | None) -> None:
        self._request, self._rows, ensemble = request, rows, request.ensemble
        read = frozenset().union(*(each.spec.columns for each in ensemble.processes))
        self.integrator = Integrator(read, rows.form, size, type(rows) is Boxes)
        self._ensemble, self._dims, count = ensemble, self.integrator.dims, self.integrator.count

        # GPy's kernels may build one (points, M) array for each dimension, several times over.
        points = max(each.points for each in ensemble.processes)
        by_point = floats(points * (16 + 4 * len(read)) + 8 * (ensemble.outputs + ensemble.columns))
        by_row = floats(12 * count * ensemble.columns + 2 * points**2 * (count > 1))
        held, budget = held_bytes(request, rows), request.engine.budget
        budget.require(held + by_point + by_row)
        free = budget.limit - held if budget.limit else max(USUAL_BYTES, 2 * (by_point + by_row))
        self._chunk = min(count, MOST_POINTS, (free - by_row) // by_point)
        self._block = min(MOST_POINTS // self._chunk, free // (by_row + self._chunk * by_point))

    def parts(self) -> Parts:
        found, dims = Parts.zeros(len(self._rows.mean), self._request), self._dims
        for block, placed in self._placements():
            self._add_block(placed, pick(found, block))
        if self._request.needs_jacobian and self.integrator.count > 1:
            found.jacobian[:, dims] = regress(self._covariance_of_dims(), found.jacobian[:, dims])
            found.subtract_linear_part(self._rows)
        return found

    def vjp(self, upstream: Upstream, into: GpGradients) -> Rows:
        """The inputs must have no spike."""
        found, total, dims = self.parts(), self._rows.zeros(), self._dims
        dcross = upstream.cross[:, dims]
        if total.variance.ndim == 3:  # the other columns covary with f through those that are read
            others = upstream.cross.copy()
            others[:, dims] = 0
            moved = times(self._rows.variance, others)[:, dims]
            passed_on = regress(self._covariance_of_dims(), moved)
            others[:, dims], dcross = -passed_on, dcross + passed_on
            total.variance[...] = symmetric(others @ found.jacobian.swapaxes(1, 2))
        for block, placed in self._placements() if len(dims) or any(into) else ():
            given = pick(upstream._replace(cross=dcross), block)
            gradient_at = functools.partial(self._gradient_at, placed, found.mean[block], given)
            with np.errstate(divide="ignore", invalid="ignore"):  # A variance may be 0.
                dpoints = gradient_at(placed.points, into)
                if len(dims):
                    placed.vjp(dpoints, placed.weights, gradient_at, total.cut(block))
        return total

    def _covariance_of_dims(self) -> Array:
        covariance, dims = covariance_of(self._rows), self._dims
        return covariance[:, dims[:, None], dims] if covariance.ndim == 3 else covariance[:, dims]

    def _placements(self) -> Iterator[tuple[slice, GaussianPlacement]]:
        Zs = [each.Z for each in self._ensemble.processes]
        for block in blocks(len(self._rows.mean), self._block):
            yield block, self.integrator.place(self._rows.cut(block), Zs)

    def _add_block(self, placed: GaussianPlacement, found: Parts) -> None:
        """Leaves cov(x, f) in ``jacobian``, and all of cov(m(x)) in ``nonlinear``."""
        centre, ensemble = mean_of(placed.rows)[:, None, self._dims], self._ensemble
        seen = np.zeros((len(centre), 1, 1))  # the weight so far
        for chunk, X in self.integrator.chunks(placed.points, self._chunk, ensemble.columns):
            points, weights = placed.points[:, chunk], placed.weights[:, chunk, None]
            means = np.empty((*points.shape[:2], ensemble.outputs))
            for process, span in ensemble.members:
                means[:, :, span] = _add_variances(process, X, weights, found, span)
            if self.integrator.count == 1:
                found.mean[...] = means[:, 0]
                return
            # Sums of squares are kept about the running mean, so that nothing large cancels.
            # When that mean moves by `step`, the earlier chunks' sums are corrected.
            seen += weights.sum(axis=1, keepdims=True)
            means -= found.mean[:, None]
            step = (weights * means).sum(axis=1, keepdims=True) / np.maximum(seen, 5e-324)
            found.mean[...] += step[:, 0]
            means -= step
            weighted, earlier_weight = weights * means, seen - weights.sum(axis=1, keepdims=True)
            for left, right in (means, weighted), (step, step * earlier_weight):
                found.nonlinear[...] += (
                    left.swapaxes(1, 2) @ right if self._request.between else (left * right).sum(1)
                )
            if self._request.needs_jacobian:
                offsets = (points - centre).swapaxes(1, 2)
                earlier = placed.points[:, : chunk.start] - centre
                drift = earlier.swapaxes(1, 2) @ placed.weights[:, : chunk.start, None]
                found.jacobian[:, self._dims] += offsets @ weighted - drift * step

    def _gradient_at(
        self,
        placed: GaussianPlacement,
        mean: Array,
        upstream: Upstream,
        points: Array,
        into: GpGradients = (),
    ) -> Array:
        """Returns the gradient for each of the ``points`` (N, P, dims), and adds the GPs' own."""
        ensemble, centre = self._ensemble, placed.rows.mean[:, None, self._dims]
        dpoints = np.empty(points.shape)
        for chunk, X in self.integrator.chunks(points, self._chunk, ensemble.columns):
            offsets, weights = points[:, chunk] - centre, placed.weights[:, chunk, None]
            shape, dX = (*offsets.shape[:2], -1), np.zeros(X.shape)
            gps = [_Pointwise(each, X) for each in ensemble.processes]
            means = np.hstack([each.means() for each in gps])
            means = means.reshape(shape) - mean[:, None]
            dmeans = upstream.mean[:, None] + 2 * means @ upstream.covariance
            dmeans = (weights * (dmeans + offsets @ upstream.cross)).reshape(len(X), -1)
            dvariances = (weights * diagonal(upstream.covariance)[:, None]).reshape(len(X), -1)
            for gp, (_, span), own in itertools.zip_longest(gps, ensemble.members, into):
                gp.add_gradients(dmeans[:, span], dvariances[:, span], dX, own)
            through_offsets = weights * means @ upstream.cross.swapaxes(1, 2)
            dpoints[:, chunk] = dX[:, self._dims].reshape(offsets.shape) + through_offsets
        return dpoints


def _add_variances(process: Process, X: Array, weights: Array, found: Parts, span: slice) -> Array:
    """Adds v(x) at ``X`` (N P, Q) times ``weights`` (N, P, 1), and returns m(x) as (N, P, D)."""
    count, nodes, _ = weights.shape
    values = process.kernel.covariance(X, process.Z)
    whitened = process.whiten(values.T).T.reshape(count, nodes, -1)  # a = L⁻¹ k(Z, x)
    weighted = weights * whitened
    # `explained` (N, K) is the weighted sum of aᵀ reduction a, each time in the cheapest order.
    if process.reductions is None:
        explained = np.einsum("npm,npm->n", weighted, whitened)[:, None]
    elif nodes == 1:
        sums = [np.sum(weighted[:, 0] @ each * whitened[:, 0], 1) for each in process.reductions]
        explained = np.stack(sums, 1)
    else:
        squares = (weighted.swapaxes(1, 2) @ whitened).reshape(count, -1)
        explained = squares @ process.reductions.reshape(process.matrices, -1).T
    prior = np.sum(weights * process.kernel.diagonal(X).reshape(weights.shape), axis=1)
    found.prior_variance[:, span] += prior
    found.expected_variance[:, span] += prior - explained[:, process.matrix_of]
    if process.factor is None:
        psi2_diagonal = np.sum(weighted * whitened, axis=1)
        found.error[:, span] += ROUNDING * psi2_diagonal @ process.rounding_factors[:, None]
    return (values @ process.weights).reshape(count, nodes, -1)


class _Pointwise(Functionals):
    """One process at the certain inputs ``X`` (P, Q)."""

    def __init__(self, process: Process, X: Array) -> None:
        super().__init__(process, process.kernel.covariance(X, process.Z))
        self._X = X

    def add_gradients(
        self, dmeans: Array, dvariances: Array, dX: Array, into: GpArrays | None
    ) -> None:
        """Adds to ``dX`` (P, Q), and ``into`` the GP's, from the gradients (P, D) for m and v."""
        process, X = self._process, self._X
        dvalues, dZ = self.vjp(dmeans, dvariances, into), np.zeros(process.Z.shape)
        dtheta = process.kernel.covariance_vjp(dvalues, X, process.Z, dX, dZ)
        dtheta = dtheta + process.kernel.diagonal_vjp(dvariances.sum(axis=1), X, dX)
        if into:
            into.theta[...] += process.theta_vjp(dtheta)
            into.Z[...] += dZ
