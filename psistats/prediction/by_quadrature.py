"""The route that averages predictions at certain inputs, which triangular solves keep accurate.

It serves any kernel. One rule takes all the processes, so their moments are those of a true
distribution. Certain inputs need only one node, and are then exact.
"""

from collections.abc import Iterator

import numpy as np

from psistats.arrays import Array, Indices
from psistats.covariances.base import Kernel, Sum
from psistats.expectations.placement import PLACEMENTS, GaussianPlacement
from psistats.expectations.rules import Rule, RuleSize, normal_rule
from psistats.expectations.widths import narrowest_rule, unresolved_rows
from psistats.prediction.parts import (
    ROUNDING,
    Parts,
    Request,
    Upstream,
    are_certain,
    held_bytes,
    pick,
    regress,
    times,
)
from psistats.prediction.process import Process
from psistats.rows import Rows, blocks, covariance_of, diagonal, mean_of
from psistats.system import tracing
from psistats.system.memory import floats

_MOST_POINTS = 1024  # at a time, as some GPy kernels take their diagonal from a square matrix
_USUAL_BYTES = 2**27
_LEAST_SCATTERED = 512  # nodes, so that they see any peak that holds 1% of an input
_SAFETY = 2  # two rules may err to the same side, and then differ by less than their errors


def parts(request: Request, rows: Rows) -> Parts:
    """``error`` counts only rounding."""
    size = None if are_certain(rows) else _rule(request, rows)
    return tracing.as_stage("moments", Average(request, rows, size).parts)


def checked_parts(request: Request, rows: Rows) -> Parts:
    """``error`` and ``mean_error`` also count the distances to other rules."""
    average = Average(request, rows, _rule(request, rows))
    found = tracing.as_stage("moments", average.parts)
    variance, plain = found.variance(rows), request._replace(between=False, needs_slope=False)
    of_mean, of_variance = np.zeros((2, *variance.shape))
    for size, chosen in _checks(request, rows, average.rule):
        some = rows.cut(chosen)
        other = tracing.as_stage("moments", Average(plain, some, size).parts)
        of_mean[chosen] = np.maximum(of_mean[chosen], np.abs(found.mean[chosen] - other.mean))
        distance = np.abs(variance[chosen] - other.variance(some))
        of_variance[chosen] = np.maximum(of_variance[chosen], distance)
    return found._replace(error=found.error + _SAFETY * of_variance, mean_error=_SAFETY * of_mean)


def vjp(request: Request, rows: Rows, upstream: Upstream) -> Rows:
    average = Average(request._replace(needs_slope=True), rows, _rule(request, rows))
    return tracing.as_stage("moments", average.vjp, upstream)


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
    """A rule, placed on each of the rows. With no ``size`` its only node is the mean."""

    def __init__(self, request: Request, rows: Rows, size: RuleSize | None) -> None:
        self._request, self._rows, ensemble = request, rows, request.ensemble
        processes, self._ensemble = ensemble.processes, ensemble
        read = frozenset().union(*(each.spec.columns for each in processes))
        self._dims = np.array(sorted(read), dtype=np.intp)
        copies = PLACEMENTS[rows.form].copies(len(read))
        self.rule = normal_rule(len(read), size, copies)
        self._count = copies * len(self.rule.weights)

        # GPy's kernels may build one (points, M) array for each dimension, several times over.
        points = max(each.points for each in processes)
        by_point = floats(points * (16 + 4 * len(read)) + 8 * (ensemble.outputs + ensemble.columns))
        by_row = floats(12 * self._count * ensemble.columns + 2 * points**2 * (self._count > 1))
        held, budget = held_bytes(request, rows), request.engine.budget
        budget.require(held + by_point + by_row)
        room = budget.limit - held if budget.limit else max(_USUAL_BYTES, 2 * (by_point + by_row))
        self._chunk = min(self._count, _MOST_POINTS, (room - by_row) // by_point)
        self._block = min(_MOST_POINTS // self._chunk, room // (by_row + self._chunk * by_point))

    def parts(self) -> Parts:
        found, dims = Parts.zeros(len(self._rows.mean), self._request), self._dims
        for block, placed in self._placements():
            self._add_block(placed, pick(found, block))
        if self._request.needs_slope and self._count > 1:
            found.slope[:, dims] = regress(self._read_covariance(), found.slope[:, dims])
            found.take_slope_out(self._rows)
        return found

    def vjp(self, upstream: Upstream) -> Rows:
        """For Gaussian inputs."""
        found, total, dims = self.parts(), self._rows.zeros(), self._dims
        direct = upstream.cross[:, dims]
        if total.variance.ndim == 3:  # the other columns covary with f through those that are read
            others = upstream.cross.copy()
            others[:, dims] = 0
            passed_on = regress(
                self._read_covariance(), times(self._rows.variance, others)[:, dims]
            )
            others[:, dims], direct = -passed_on, direct + passed_on
            square = others @ found.slope.swapaxes(1, 2)
            total.variance[...] = (square + square.swapaxes(1, 2)) / 2
        for block, placed in self._placements() if len(dims) else ():
            given = pick(upstream._replace(cross=direct), block)
            self._block_vjp(placed, found.mean[block], given, total.cut(block))
        return total

    def _read_covariance(self) -> Array:
        covariance, dims = covariance_of(self._rows), self._dims
        return covariance[:, dims[:, None], dims] if covariance.ndim == 3 else covariance[:, dims]

    def _placements(self) -> Iterator[tuple[slice, GaussianPlacement]]:
        Z = np.concatenate([each.Z for each in self._ensemble.processes])
        spread = Z[:, self._dims].std(axis=0)
        spread[spread == 0] = 1
        for block in blocks(len(self._rows.mean), self._block):
            rows = self._rows.cut(block)
            yield block, PLACEMENTS[rows.form](self.rule, rows, self._dims, spread)

    def _whole(self, points: Array) -> Array:
        """(N P, Q), from (N, P, dims)."""
        X = np.zeros((points.shape[0] * points.shape[1], self._ensemble.columns))
        X[:, self._dims] = points.reshape(len(X), len(self._dims))
        return X

    def _add_block(self, placed: GaussianPlacement, found: Parts) -> None:
        """Leaves cov(x, f) in ``slope``, and cov(f) without ``own`` in ``nonlinear``."""
        centre, needs_slope = mean_of(placed.rows)[:, None, self._dims], self._request.needs_slope
        seen = np.zeros((len(centre), 1, 1))  # the weight so far
        for chunk in blocks(self._count, self._chunk):
            points, weights = placed.points[:, chunk], placed.weights[:, chunk, None]
            X, means = self._whole(points), np.empty((*points.shape[:2], self._ensemble.outputs))
            for process, span in self._ensemble.members:
                means[:, :, span] = _add_own(process, X, weights, found, span)
            if self._count == 1:
                found.mean[...] = means[:, 0]
                return
            # A running mean, so that nothing large cancels.
            seen += weights.sum(axis=1, keepdims=True)
            means -= found.mean[:, None]
            weighted = weights * means
            step = weighted.sum(axis=1, keepdims=True) / np.maximum(seen, 5e-324)
            found.mean[...] += step[:, 0]
            before, means = step * (seen - weights.sum(axis=1, keepdims=True)), means - step
            pairs = (means, weights * means), (step, before)
            for left, right in pairs:
                found.nonlinear[...] += (
                    left.swapaxes(1, 2) @ right if self._request.between else (left * right).sum(1)
                )
            if needs_slope:
                offsets = (points - centre).swapaxes(1, 2)
                earlier = placed.points[:, : chunk.start] - centre
                drift = earlier.swapaxes(1, 2) @ placed.weights[:, : chunk.start, None]
                found.slope[:, self._dims] += offsets @ pairs[0][1] - drift * step

    def _block_vjp(
        self, placed: GaussianPlacement, mean: Array, upstream: Upstream, into: Rows
    ) -> None:
        members, centre = self._ensemble.members, placed.rows.mean[:, None, self._dims]

        def gradients(all_points: Array) -> Array:
            dpoints = np.empty(all_points.shape)
            for chunk in blocks(self._count, self._chunk):
                points, weights = all_points[:, chunk], placed.weights[:, chunk, None]
                X, shape = self._whole(points), (*points.shape[:2], -1)
                values = [each.kernel.covariance(X, each.Z) for each, _ in members]
                means = np.hstack(
                    [K @ each.weights for K, (each, _) in zip(values, members, strict=True)]
                )
                means, dX = means.reshape(shape) - mean[:, None], np.zeros(X.shape)
                dmeans = upstream.mean[:, None] + 2 * means @ upstream.covariance
                dmeans = (weights * (dmeans + (points - centre) @ upstream.cross)).reshape(
                    len(X), -1
                )
                downs = (weights * diagonal(upstream.covariance)[:, None]).reshape(len(X), -1)
                for K, (process, span) in zip(values, members, strict=True):
                    _at_points_vjp(process, X, K, dmeans[:, span], downs[:, span], dX)
                direct = weights * means @ upstream.cross.swapaxes(1, 2)
                dpoints[:, chunk] = dX[:, self._dims].reshape(shape) + direct
            return dpoints

        with np.errstate(divide="ignore", invalid="ignore"):  # it then takes the limit
            placed.vjp(gradients(placed.points), placed.weights, gradients, into)


def _add_own(process: Process, X: Array, weights: Array, found: Parts, span: slice) -> Array:
    """Adds the variances at ``X`` (N P, Q), by ``weights`` (N, P, 1). Gives means (N, P, D)."""
    count, nodes, _ = weights.shape
    values = process.kernel.covariance(X, process.Z)
    whitened = process.whiten(values.T).T.reshape(count, nodes, -1)
    weighted = weights * whitened
    if process.cores is None:
        explained = np.einsum("npm,npm->n", weighted, whitened)[:, None]
    elif nodes == 1:
        explained = np.stack(
            [np.sum(weighted[:, 0] @ core * whitened[:, 0], 1) for core in process.cores], 1
        )
    else:
        squares = (weighted.swapaxes(1, 2) @ whitened).reshape(count, -1)
        explained = squares @ process.cores.reshape(process.matrices, -1).T
    prior = np.sum(weights * process.kernel.diagonal(X).reshape(weights.shape), axis=1)
    found.prior[:, span] += prior
    found.own[:, span] += prior - explained[:, process.matrix_of]
    if process.factor is None:
        found.error[:, span] += (
            ROUNDING * np.sum(weighted * whitened, axis=1) @ process.sizes[:, None]
        )
    return (values @ process.weights).reshape(count, nodes, -1)


def _at_points_vjp(
    process: Process, X: Array, values: Array, dmeans: Array, downs: Array, dX: Array
) -> None:
    """Adds to ``dX`` (P, Q), from the gradients (P, D) for the means and variances there."""
    whitened = process.whiten(values.T).T
    by_matrix = downs @ np.eye(process.matrices)[process.matrix_of]
    cored = [whitened] if process.cores is None else (whitened @ core for core in process.cores)
    dwhitened = sum(down[:, None] * each for down, each in zip(by_matrix.T, cored, strict=True))
    dvalues = dmeans @ process.weights.T - 2 * process.whiten(np.transpose(dwhitened), True).T
    process.kernel.covariance_vjp(dvalues, X, process.Z, dX, np.zeros(process.Z.shape))
    process.kernel.diagonal_vjp(downs.sum(axis=1), X, dX)
