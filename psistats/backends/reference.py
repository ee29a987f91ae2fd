"""The NumPy backend: the formulas as one would write them down, a tile at a time.

The product of two RBFs is one RBF, centred between their two points, times a constant that falls
with the gap between those points. Its expectation is a Gaussian convolution. The fast backends
split the exponent another way, so the two check each other.
"""

from collections.abc import Iterator

import numpy as np

from psistats.arrays import Array
from psistats.backends.base import Backend, Footprint, Problem, Sensitivities, Settings
from psistats.backends.reference_algebra import HUGE, Whitening, leave_one_out, scaled
from psistats.backends.reference_covariance import CovarianceTile
from psistats.rows import Form, blocks
from psistats.system.memory import BLOCK_BYTES, DEFAULT_MEMORY_LIMIT, Budget, floats

_TILE_ARRAYS = 16  # of shape (rows, left points, M, Q), alive at once
_ROOT_ARRAYS = 28  # of shape (rows, Q, Q), while nearly singular covariances are factored


class NumpyBackend(Backend):
    """The reference that the other backends are tested against."""

    name = "numpy"
    takes_left_Z = takes_covariance = True

    def describe(self) -> str:
        return f"NumPy {np.__version__}"

    def alternatives(self) -> dict[str, list[int]]:
        return {"block_rows": [1, 8, 64]}

    def footprint(self, problem: Problem, backward: bool, settings: Settings) -> Footprint:
        rows, points = _tile_shape(problem, settings)
        return Footprint(rows, 1, _tile_bytes(problem, rows, points), _tile_bytes(problem, 1, 1))

    def forward(self, problem: Problem, settings: Settings) -> Array:
        out = np.zeros(problem.shape)
        with np.errstate(all="ignore"):
            for tile in _tiles(problem, settings):
                value = problem.scale * tile.value
                if problem.per_row:
                    out[tile.rows, tile.points] = tile.weights[:, :, None] * value
                else:
                    out[:, tile.points] += np.einsum("nk,nij->kij", tile.weights, value)
        if problem.is_covariance and problem.left is problem.right and problem.left_Z is None:
            return (out + out.swapaxes(1, 2)) / 2  # Its formulas round the two sides differently.
        return out

    def backward(
        self, problem: Problem, upstream: Array, into: Sensitivities, settings: Settings
    ) -> Array:
        parameters = np.zeros(2 * problem.Z.shape[1] + 1)
        with np.errstate(all="ignore"):
            for tile in _tiles(problem, settings):
                if problem.per_row:
                    given = upstream[tile.rows, tile.points]
                    by_row = tile.weights[:, :, None] * given
                    by_weight = np.einsum("nij,nij->n", given, tile.value)[:, None]
                else:
                    given = upstream[:, tile.points]
                    by_row = np.einsum("nk,kij->nij", tile.weights, given)
                    by_weight = np.einsum("kij,nij->nk", given, tile.value)
                if into.weights is not None:
                    into.weights[tile.rows] += problem.scale * by_weight
                parameters[-1] += np.sum(by_row * tile.value)
                tile.vjp(problem.scale * by_row, into, parameters[:-1].reshape(2, -1))
        return parameters


def _tile_bytes(problem: Problem, rows: int, points: int) -> int:
    count, columns = problem.Z.shape
    arrays = _TILE_ARRAYS * (3 if problem.is_covariance else 1)
    by_pair = arrays * columns * rows + 2 * problem.weight_columns
    if problem.rows.form == Form.FULL_GAUSSIAN:
        arrays = max(arrays, _ROOT_ARRAYS)
    by_row = arrays * problem.rows.variance[0].size + 2 * problem.weight_columns
    return floats(points * count * by_pair + rows * by_row + 4 * count * columns)


def _tile_shape(problem: Problem, settings: Settings) -> tuple[int, int]:
    """A tile takes as many left points as fit, and then as many rows."""
    limit = settings.memory_limit or DEFAULT_MEMORY_LIMIT
    budget = limit if settings.block_rows else min(limit, BLOCK_BYTES // 2)
    points = max(1, min(problem.shape[1], budget // _tile_bytes(problem, 1, 1)))
    rows = min(len(problem.rows.mean), budget // _tile_bytes(problem, 1, points))
    return max(1, min(rows, settings.block_rows or rows)), points


def _tiles(problem: Problem, settings: Settings) -> Iterator["Tile | CovarianceTile"]:
    Budget(settings.memory_limit).require(_tile_bytes(problem, 1, 1))
    rows, points = _tile_shape(problem, settings)
    for row_block in blocks(len(problem.rows.mean), rows):
        for point_block in blocks(problem.shape[1], points):
            tile = Tile(problem, row_block, point_block)
            yield CovarianceTile(tile) if problem.is_covariance else tile


class Tile:
    """Some rows and left points, with all right points. Axes: row, left, right, dimension.

    In one dimension, with lengthscales a and b and an input N(mean, S), the joint lengthscale is
    l = (a⁻² + b⁻²)^(-1/2) and the value is ``height * exp(-(residual² + gap²) / 2)``, where
    width = √(l² + S), height = l / width, gap = (z_a - z_b) / √(a² + b²), and residual is the
    distance from the precision-weighted centre of z_a and z_b to the mean, over the width.
    """

    def __init__(self, problem: Problem, rows: slice, points: slice) -> None:
        self.problem, self.rows, self.points = problem, rows, points
        inputs = problem.rows.cut(rows)
        self.form = inputs.form
        ones = np.ones((len(inputs.mean), 1))
        self.weights = ones if problem.weights is None else problem.weights[rows]

        left = np.full_like(problem.right, np.inf) if problem.left is None else problem.left
        self.dims = dims = np.flatnonzero(~(np.isinf(left) & np.isinf(problem.right)))
        self.lengths = np.maximum(np.abs([left[dims], problem.right[dims]]), 5e-324)
        shorter = self.lengths.min(axis=0)
        root_shares = shorter / self.lengths / np.hypot(*(shorter / self.lengths))
        joint_length = np.maximum(shorter * root_shares.max(axis=0), 5e-324)
        self.shares = root_shares**2
        self.gap_length = np.hypot(*self.lengths)

        Z = problem.Z[:, dims]
        left_Z = Z if problem.left_Z is None else problem.left_Z[:, dims]
        left_points = np.zeros((1, len(dims))) if problem.left is None else left_Z[points]
        self.z = left_points[:, None], Z[None]
        self.gap = scaled(self.z[0] - self.z[1], self.gap_length)

        if self.form == Form.FULL_GAUSSIAN:
            covariance = inputs.variance[:, dims[:, None], dims]
            variance = np.maximum(np.einsum("nqq->nq", covariance), 0)
        else:
            variance = inputs.variance[:, dims]
        deviation = np.sqrt(np.minimum(variance, HUGE))[:, None, None]
        self.width = np.hypot(joint_length, deviation)
        self.height = joint_length / self.width
        self.variance_share = (deviation / self.width) ** 2
        mean = np.clip(inputs.mean[:, None, None, dims], -HUGE, HUGE)
        offset = self.shares[0] * (mean - self.z[0]) + self.shares[1] * (mean - self.z[1])
        self.residual = scaled(offset, self.width)

        if self.form == Form.FULL_GAUSSIAN:
            self._correlate(covariance, joint_length)
        elif inputs.probability is None:
            squares = np.sum(self.residual**2 + self.gap**2, axis=-1)
            self.value = self.height.prod(axis=-1) * np.exp(-squares / 2)
        else:
            self._mix(inputs.probability[:, None, None, dims])

    def _correlate(self, covariance: Array, joint_length: Array) -> None:
        whitening = Whitening(covariance, joint_length)
        self.precision, self.gain = whitening.precision, whitening.gain
        white = self.residual @ whitening.matrix[:, None]
        height = np.prod(whitening.height * np.einsum("nqq->nq", whitening.matrix), axis=-1)
        self.value = height[:, None, None] * np.exp(-np.sum(white**2 + self.gap**2, axis=-1) / 2)
        self.residual = white @ whitening.matrix.swapaxes(1, 2)[:, None]

    def _mix(self, probability: Array) -> None:
        self.probability = probability
        self.slab = self.height * np.exp(-(self.residual**2 + self.gap**2) / 2)
        self.distances = [scaled(self.z[side], self.lengths[side]) for side in (0, 1)]
        self.spike = np.exp(-(self.distances[0] ** 2 + self.distances[1] ** 2) / 2)
        self.factors = probability * self.slab + (1 - probability) * self.spike
        self.value = self.factors.prod(axis=-1)

    def vjp(self, upstream: Array, into: Sensitivities, dlog_lengths: Array) -> None:
        """Add the gradients of ``sum(upstream * value)``; ``dlog_lengths`` is (2, Q)."""
        rows, dims, residual, gap = into.rows.cut(self.rows), self.dims, self.residual, self.gap
        if rows.probability is None:
            weight = (upstream * self.value)[..., None]
        else:
            others = upstream[..., None] * leave_one_out(self.factors)
            rows.probability[:, dims] += np.sum(others * (self.slab - self.spike), axis=(1, 2))
            weight = others * self.probability * self.slab
            spike_weight = others * (1 - self.probability) * self.spike
            for side, distance in enumerate(self.distances):
                self.add_to_points(side, -spike_weight * distance / self.lengths[side], into)
                dlog_lengths[side, dims] += np.sum(spike_weight * distance**2, axis=(0, 1, 2))

        drift = weight * residual / self.width
        rows.mean[:, dims] -= drift.sum(axis=(1, 2))
        width = self.width[:, 0]
        stretch = (self.height * residual) ** 2
        if self.form == Form.FULL_GAUSSIAN:
            curvature = np.einsum("nijq,nijr->nqr", weight * residual, residual)
            curvature -= weight.sum(axis=(1, 2))[..., None] * self.precision
            rows.variance[:, dims[:, None], dims] += curvature / 2 / width / width.swapaxes(1, 2)
            stretch += np.einsum("nqq->nq", self.gain)[:, None, None]
        else:
            stretch += self.variance_share
            curvature = np.sum(weight * (residual**2 - 1), axis=(1, 2))
            rows.variance[:, dims] += curvature / 2 / width[:, 0] / width[:, 0]

        centre_shift = 2 * np.sqrt(self.shares.prod(axis=0)) * self.height * residual * gap
        for side, sign in enumerate((-1, 1)):
            share, rest = self.shares[side], self.shares[1 - side]
            self.add_to_points(side, share * drift + sign * weight * gap / self.gap_length, into)
            dlog_value = share * stretch + rest * gap**2 + sign * centre_shift
            dlog_lengths[side, dims] += np.sum(weight * dlog_value, axis=(0, 1, 2))

    def add_to_points(self, side: int, gradient: Array, into: Sensitivities) -> None:
        if side == 1:
            into.Z[:, self.dims] += gradient.sum(axis=(0, 1))
        elif self.problem.left is not None:
            dZ = into.Z if into.left_Z is None else into.left_Z
            dZ[self.points, self.dims] += gradient.sum(axis=(0, 2))
