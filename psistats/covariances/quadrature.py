"""Psi-statistics of any kernel, by quadrature.

One rule integrates the whole kernel, exact terms included. The statistics are then those of a true
distribution, so ``psi2n - psi1 psi1ᵀ`` stays positive semi-definite, as variational bounds need.
"""

from collections.abc import Iterator

import numpy as np

from psistats.arrays import Array
from psistats.covariances.job import Gradients, Integrator, Job, Memory, Statistics
from psistats.covariances.node import Node
from psistats.covariances.placement import CorrelatedPlacement, GaussianPlacement, SlabPlacement
from psistats.covariances.rules import RuleSize, normal_rule
from psistats.rows import Form, blocks

_PLACEMENTS = {
    Form.GAUSSIAN: GaussianPlacement,
    Form.SPIKE_AND_SLAB: SlabPlacement,
    Form.FULL_GAUSSIAN: CorrelatedPlacement,
}
_CHUNK = 2**15  # kernel values at a time, which keeps them in the cache
_MOST_POINTS = 1024  # at a time, as some GPy kernels take their diagonal from a square matrix


class Quadrature(Integrator):
    def __init__(self, kernel: Node, form: Form, size: RuleSize, reason: str) -> None:
        self.kernel, self.dims, self.placement = kernel, np.unique(kernel.dims), _PLACEMENTS[form]
        copies = self.placement.copies(len(self.dims))
        self.rule = normal_rule(len(self.dims), size, copies)
        self.point_count = copies * len(self.rule.weights)
        self.method = self.rule.name + (f", times {copies} on/off patterns" if copies > 1 else "")
        self.warning = (
            f"{reason} has no closed-form psi-statistics, so those of {kernel.label} are "
            f"approximated by quadrature, with {self.method}. PSICOMP(nodes=...) sets the number "
            "of nodes, and PSICOMP.quadrature_error estimates the error"
        )

    def memory(self, job: Job) -> Memory:
        points, columns = job.Z.shape
        # GPy's kernels may build one (points, M) array for each dimension, several times over.
        arrays = 12 + 4 * len(self.dims) + len(self.kernel.monomials())
        per_row = arrays * self._chunk(job) * points + 12 * self.point_count * columns
        most_rows = max(1, self._points_at_once(job) // self.point_count)
        return Memory(3 * job.second.sums * points**2, per_row + 4 * points**2, most_rows)

    def forward(self, job: Job) -> Statistics:
        placed = self._place(job)
        count, points = len(job.rows.mean), len(job.Z)
        psi0, psi1 = np.zeros(count), np.zeros((count, 1, points))
        psi2 = np.zeros((count, points, points))
        for chunk, _, diagonal, values in self._evaluate(job, placed.points):
            weights = placed.weights[:, chunk]
            weighted = weights[:, :, None] * values
            psi0 += np.sum(weights * diagonal, axis=1)
            psi1 += weighted.sum(axis=1, keepdims=True)
            psi2 += weighted.swapaxes(1, 2) @ values
        psi2 = job.second.apply(psi2)
        return Statistics(psi0, job.first.apply(psi1), (psi2 + psi2.swapaxes(1, 2)) / 2)

    def backward(self, job: Job, upstream: Statistics, into: Gradients) -> None:
        placed = self._place(job)
        dpsi0, dpsi1 = upstream.psi0[:, None], job.first.spread(upstream.psi1)
        dpsi2 = job.second.spread(upstream.psi2 + upstream.psi2.swapaxes(1, 2))

        def differentiate(points: Array, dtheta: Array, dZ: Array) -> tuple[Array, Array]:
            dpoints, dweights = np.empty(points.shape), np.empty(points.shape[:2])
            for chunk, X, diagonal, values in self._evaluate(job, points):
                weights, quadratic, dX = placed.weights[:, chunk], values @ dpsi2, np.zeros_like(X)
                dweights[:, chunk] = dpsi0 * diagonal + np.sum(values * (dpsi1 + quadratic / 2), -1)
                dvalues = weights[:, :, None] * (dpsi1 + quadratic)
                self.kernel.pull_covariance(dvalues.reshape(len(X), -1), X, job.Z, dtheta, dX, dZ)
                self.kernel.pull_diagonal((weights * dpsi0).ravel(), X, dtheta, dX)
                dpoints[:, chunk] = dX[:, self.dims].reshape(*weights.shape, -1)
            return dpoints, dweights

        def slope(points: Array) -> Array:
            return differentiate(points, np.zeros_like(into.theta), np.zeros_like(into.Z))[0]

        placed.pull(*differentiate(placed.points, into.theta, into.Z), slope, into.rows)

    def _chunk(self, job: Job) -> int:
        return min(self.point_count, self._points_at_once(job))

    @staticmethod
    def _points_at_once(job: Job) -> int:
        return min(max(64, _CHUNK // len(job.Z)), _MOST_POINTS)

    def _place(self, job: Job) -> GaussianPlacement:
        spread = job.Z[:, self.dims].std(axis=0)
        return self.placement(self.rule, job.rows, self.dims, np.where(spread > 0, spread, 1.0))

    def _evaluate(self, job: Job, points: Array) -> Iterator[tuple[slice, Array, Array, Array]]:
        """For each chunk of nodes: its points (N P, Q), variances (N, P) and values (N, P, M)."""
        count = len(points)
        for chunk in blocks(self.point_count, self._chunk(job)):
            X = np.zeros((count * (chunk.stop - chunk.start), job.Z.shape[1]))
            X[:, self.dims] = points[:, chunk].reshape(len(X), -1)
            values = self.kernel.covariance(X, job.Z).reshape(count, -1, len(job.Z))
            yield chunk, X, self.kernel.diagonal(X).reshape(count, -1), values
