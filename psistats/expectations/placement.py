"""Moves a standard rule onto each row's distribution, and carries gradients back from it."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from psistats.arrays import Array, Indices
from psistats.backends.reference_algebra import covariance_root, leave_one_out
from psistats.expectations.rules import Rule, RuleSize, sobol_points, standard_rule
from psistats.rows import Form, Rows, blocks

MOST_POINTS = 1024  # at a time, as some GPy kernels take their diagonal from a square matrix
# These two are in units of the inducing points' spread.
_NO_DEVIATION = 1e-7  # below this, rounding swamps the differences between nodes
_STEP = 1e-5  # of the finite difference that is then taken instead
_MOST_ENUMERATED_DIMS = 5

GradientAt = Callable[[Array], Array]  # gives weight × the integrand's gradient at (N, P, dims)


class GaussianPlacement:
    """Holds ``points`` (N, P, dims), which are mean + deviation × node, and ``weights`` (N, P)."""

    def __init__(self, rule: Rule, rows: Rows, dims: Indices, Zs: list[Array]) -> None:
        self.nodes, self.rows, self.dims, self._Zs = rule.nodes, rows, dims, Zs
        self.weights = np.broadcast_to(rule.weights, (len(rows.mean), len(rule.weights)))
        self.points = rows.mean[:, None, dims] + self._offsets(rows)

    @staticmethod
    def copies(dims: int) -> int:
        """The number of points that each node of the rule becomes."""
        return 1

    @functools.cached_property
    def spread(self) -> Array:
        """The inducing points' standard deviation in each dimension. Only gradients need it."""
        spread = np.concatenate(self._Zs)[:, self.dims].std(axis=0)
        return np.where(spread > 0, spread, 1.0)

    def _offsets(self, rows: Rows) -> Array:
        self.deviation = np.sqrt(rows.variance[:, self.dims])
        return self.deviation[:, None] * self.nodes

    def vjp(self, dpoints: Array, dweights: Array, gradient_at: GradientAt, into: Rows) -> None:
        """Adds the gradients for the rows ``into`` those arrays."""
        by_node = self._by_node(dpoints)
        into.mean[:, self.dims] += by_node.sum(axis=1)
        dvariance = np.sum(by_node * self.nodes, axis=1) / (2 * self.deviation)
        flat = self.deviation < _NO_DEVIATION * self.spread
        for q in np.flatnonzero(flat.any(axis=0)):
            step = _STEP * self.spread[q] * (np.arange(len(self.dims)) == q)
            limit = self._half_curvature(gradient_at, step)[:, q] / (_STEP * self.spread[q])
            dvariance[flat[:, q], q] = limit[flat[:, q]]
        into.variance[:, self.dims] += dvariance

    def _by_node(self, dpoints: Array) -> Array:
        return dpoints

    def _half_curvature(self, gradient_at: GradientAt, step: Array) -> Array:
        """Half the expected Hessian times ``step``: the limit of the gradient at no variance."""
        change = gradient_at(self.points + step) - gradient_at(self.points - step)
        return self._by_node(change).sum(axis=1) / 4


class CorrelatedPlacement(GaussianPlacement):
    """Uses the symmetric square root, which a singular covariance has and a diagonal one keeps."""

    def _offsets(self, rows: Rows) -> Array:
        covariance = rows.variance[:, self.dims[:, None], self.dims]
        variances, self.axes = np.linalg.eigh(covariance)
        self.deviation = np.sqrt(variances.clip(min=0))
        # The rounding of the largest variance swamps these. A constant kernel has no axis at all.
        swamped = (variances < 1e-6 * variances[:, -1:]).any(axis=1)
        if swamped.any():
            _, deviation, axes = np.linalg.svd(covariance_root(covariance[swamped], 2.5e-16))
            self.deviation[swamped], self.axes[swamped] = deviation, axes.swapaxes(1, 2)
        return self.nodes @ (self.axes * self.deviation[:, None] @ self.axes.swapaxes(1, 2))

    def vjp(self, dpoints: Array, dweights: Array, gradient_at: GradientAt, into: Rows) -> None:
        axes, back = self.axes, self.axes.swapaxes(1, 2)
        into.mean[:, self.dims] += dpoints.sum(axis=1)
        droot = back @ (self.nodes.T @ dpoints) @ axes
        gradient = droot / (self.deviation[:, :, None] + self.deviation[:, None])
        reach = np.linalg.norm(axes * self.spread[:, None], axis=1)
        flat = self.deviation < _NO_DEVIATION * reach
        for axis in np.flatnonzero(flat.any(axis=0)):
            size = _STEP * reach[:, axis, None]
            change = self._half_curvature(gradient_at, (size * axes[:, :, axis])[:, None]) / size
            both_flat = flat & flat[:, axis, None]
            gradient[:, axis][both_flat] = (change[:, None] @ axes)[:, 0][both_flat]
        gradient = axes @ gradient @ back
        into.variance[:, self.dims[:, None], self.dims] += (gradient + gradient.swapaxes(1, 2)) / 2


class SlabPlacement(GaussianPlacement):
    """Repeats each node under several on/off patterns, with weights continuous in the probability.

    Few dimensions get every pattern. With more, each node gets the patterns met on one turn round
    a circle, on which each dimension is on for an arc as long as its probability. The arcs start
    at Sobol points, so over the nodes every pattern gets its due.
    """

    def __init__(self, rule: Rule, rows: Rows, dims: Indices, Zs: list[Array]) -> None:
        super().__init__(rule, rows, dims, Zs)
        assert rows.probability is not None
        self.node_weights, probability = rule.weights[:, None], rows.probability[:, None, dims]
        self.enumerated = len(dims) <= _MOST_ENUMERATED_DIMS
        chances = self._enumerate(probability) if self.enumerated else self._turn(probability)
        count = len(rows.mean)
        self.weights = (self.node_weights * chances).reshape(count, -1)
        self.points = (self.points[:, :, None] * self.on).reshape(count, -1, len(dims))

    @staticmethod
    def copies(dims: int) -> int:
        return 2**dims if dims <= _MOST_ENUMERATED_DIMS else 2 * dims + 1

    def _enumerate(self, probability: Array) -> Array:
        dims = len(self.dims)
        self.on = (np.arange(2**dims)[:, None] >> np.arange(dims) & 1).astype(bool)
        self.odds = np.where(self.on, probability, 1 - probability)
        return self.odds.prod(axis=-1)[:, None]

    def _turn(self, probability: Array) -> Array:
        dims = len(self.dims)
        # The nodes come from the first Sobol coordinates, so these must come from others.
        starts = sobol_points(2 * dims, len(self.nodes), seed=0)[:, dims:]
        wraps = starts + probability >= 1
        ends = np.where(wraps, starts - (1 - probability), starts + probability).clip(min=0)
        switches = np.concatenate([np.broadcast_to(starts, ends.shape), ends], axis=-1)
        # At a probability of 0 or 1 an arc's two ends meet, and must still come in their order.
        order = np.lexsort((np.concatenate([wraps, ~wraps], axis=-1), switches))
        ranks = np.argsort(order)[:, :, None]
        passed = np.arange(2 * dims + 1)[:, None] > ranks
        self.on = wraps[:, :, None] ^ passed[..., :dims] ^ passed[..., dims:]
        self.end_ranks = ranks[:, :, 0, dims:]
        return np.diff(np.take_along_axis(switches, order, -1), prepend=0.0, append=1.0)

    def _by_node(self, dpoints: Array) -> Array:
        shape = (len(dpoints), len(self.nodes), -1, len(self.dims))
        return np.sum(dpoints.reshape(shape) * self.on, axis=2)

    def vjp(self, dpoints: Array, dweights: Array, gradient_at: GradientAt, into: Rows) -> None:
        super().vjp(dpoints, dweights, gradient_at, into)
        assert into.probability is not None
        dchances = dweights.reshape(len(dweights), len(self.nodes), -1) * self.node_weights
        if self.enumerated:
            derivatives = np.where(self.on, 1, -1) * leave_one_out(self.odds)
            gradient = np.einsum("np,npq->nq", dchances.sum(axis=1), derivatives)
        else:
            gradient = np.take_along_axis(-np.diff(dchances), self.end_ranks, -1).sum(axis=1)
        into.probability[:, self.dims] += gradient


PLACEMENTS = {
    Form.GAUSSIAN: GaussianPlacement,
    Form.SPIKE_AND_SLAB: SlabPlacement,
    Form.FULL_GAUSSIAN: CorrelatedPlacement,
}


class Integrator:
    """A rule over the columns that a kernel reads. With no ``size`` its only node is the mean.

    Two drivers share it. `expectations.quadrature` integrates k and k kᵀ as a node of a program.
    `prediction.by_quadrature` solves with a Cholesky factor at each point before it squares, and
    so keeps digits that psi2 has already lost.
    """

    def __init__(
        self, columns: frozenset[int], form: Form, size: RuleSize | None, is_uniform: bool = False
    ) -> None:
        self.dims, self._placement = np.array(sorted(columns), dtype=np.intp), PLACEMENTS[form]
        self.copies = self._placement.copies(len(columns))
        self.rule = standard_rule(len(columns), size, self.copies, is_uniform)
        self.count = self.copies * len(self.rule.weights)  # P, the points for each row

    def place(self, rows: Rows, Zs: list[Array]) -> GaussianPlacement:
        return self._placement(self.rule, rows, self.dims, Zs)

    def chunks(self, points: Array, size: int, columns: int) -> Iterator[tuple[slice, Array]]:
        """Yields ``size`` of the P points at a time, also as kernel inputs (N size, Q)."""
        for chunk in blocks(self.count, size):
            X = np.zeros((len(points) * (chunk.stop - chunk.start), columns))
            X[:, self.dims] = points[:, chunk].reshape(len(X), len(self.dims))
            yield chunk, X
