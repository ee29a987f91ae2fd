"""The NumPy backend: the formulas as one would write them down, a tile at a time.

The product of two RBFs is one RBF, centred between their two points, times a constant that falls
with the gap between those points. Its expectation is a Gaussian convolution. The fast backends
split the exponent another way, so the two check each other.
"""

from collections.abc import Iterator

import numpy as np

from psistats.arrays import Array
from psistats.backends.base import Backend, Footprint, Problem, Sensitivities, Settings
from psistats.rows import Form, blocks
from psistats.system.memory import BLOCK_BYTES, DEFAULT_MEMORY_LIMIT, Budget, floats

_FAR = 1e8  # a scaled distance that gives 0 already; capped so that 0 * distance is finite
_HUGE = 1e300  # stands in for an infinite mean or variance
_NEARLY_SINGULAR = 1e-3  # an eigenvalue at unit diagonal
_LEAST_HEIGHT = 1e-100  # keeps squared inverses finite, and changes only values below itself
_TILE_ARRAYS = 16  # of shape (rows, left points, M, Q), alive at once


class NumpyBackend(Backend):
    """The reference that the other backends are tested against."""

    name = "numpy"
    takes_left_Z = True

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
    by_pair = _TILE_ARRAYS * columns * rows + 2 * problem.weight_columns
    by_row = 16 * problem.rows.variance[0].size + 2 * problem.weight_columns
    return floats(points * count * by_pair + rows * by_row + 4 * count * columns)


def _tile_shape(problem: Problem, settings: Settings) -> tuple[int, int]:
    """A tile takes as many left points as fit, and then as many rows."""
    limit = settings.memory_limit or DEFAULT_MEMORY_LIMIT
    budget = limit if settings.block_rows else min(limit, BLOCK_BYTES // 2)
    points = max(1, min(problem.shape[1], budget // _tile_bytes(problem, 1, 1)))
    rows = min(len(problem.rows.mean), budget // _tile_bytes(problem, 1, points))
    return max(1, min(rows, settings.block_rows or rows)), points


def _tiles(problem: Problem, settings: Settings) -> Iterator["_Tile"]:
    Budget(settings.memory_limit).require(_tile_bytes(problem, 1, 1))
    rows, points = _tile_shape(problem, settings)
    for row_block in blocks(len(problem.rows.mean), rows):
        for point_block in blocks(problem.shape[1], points):
            yield _Tile(problem, row_block, point_block)


class _Tile:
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
        self.gap = _scaled(self.z[0] - self.z[1], self.gap_length)

        if self.form == Form.FULL_GAUSSIAN:
            covariance = inputs.variance[:, dims[:, None], dims]
            variance = np.maximum(np.einsum("nqq->nq", covariance), 0)
        else:
            variance = inputs.variance[:, dims]
        deviation = np.sqrt(np.minimum(variance, _HUGE))[:, None, None]
        self.width = np.hypot(joint_length, deviation)
        self.height = joint_length / self.width
        self.variance_share = (deviation / self.width) ** 2
        mean = np.clip(inputs.mean[:, None, None, dims], -_HUGE, _HUGE)
        offset = self.shares[0] * (mean - self.z[0]) + self.shares[1] * (mean - self.z[1])
        self.residual = _scaled(offset, self.width)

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
        self.distances = [_scaled(self.z[side], self.lengths[side]) for side in (0, 1)]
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
                self._add_to_points(side, -spike_weight * distance / self.lengths[side], into)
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
            self._add_to_points(side, share * drift + sign * weight * gap / self.gap_length, into)
            dlog_value = share * stretch + rest * gap**2 + sign * centre_shift
            dlog_lengths[side, dims] += np.sum(weight * dlog_value, axis=(0, 1, 2))

    def _add_to_points(self, side: int, gradient: Array, into: Sensitivities) -> None:
        if side == 1:
            into.Z[:, self.dims] += gradient.sum(axis=(0, 1))
        elif self.problem.left is not None:
            dZ = into.Z if into.left_Z is None else into.left_Z
            dZ[self.points, self.dims] += gradient.sum(axis=(0, 2))


class Whitening:
    """Inverts ``covariance + diag(lengths²)``, which is scaled by ``width`` to a unit diagonal.

    In those units ``precision = matrix matrixᵀ`` is the inverse, with ``matrix`` upper triangular,
    and ``gain`` is the covariance times the precision.
    """

    def __init__(self, covariance: Array, lengths: Array) -> None:
        deviation = np.sqrt(np.einsum("nqq->nq", covariance).clip(0, _HUGE))
        self.width = width = np.hypot(lengths, deviation)
        self.height, eye = lengths / width, np.eye(width.shape[1])
        unit = np.fmax(-1, np.fmin(covariance / width[:, :, None] / width[:, None], 1))
        np.einsum("nqq->nq", unit)[:] = 1
        try:
            if not (self.height**2 > _NEARLY_SINGULAR).all():  # These bound the eigenvalues.
                np.linalg.cholesky(unit - _NEARLY_SINGULAR * eye)
            factor = np.linalg.cholesky(unit).swapaxes(1, 2)
        except np.linalg.LinAlgError:  # the sum may have rounded the lengths away
            singular = np.linalg.eigvalsh(unit)[:, 0] < _NEARLY_SINGULAR
            unit[singular] = eye
            factor = np.linalg.cholesky(unit).swapaxes(1, 2)
            root = covariance_root(covariance[singular]) / width[singular, None]
            factor[singular] = _widen(root, self.height[singular].clip(min=_LEAST_HEIGHT))
        self.matrix = _inverse_of_triangle(factor)
        self.precision = self.matrix @ self.matrix.swapaxes(1, 2)
        self.gain = eye - self.height[:, :, None] ** 2 * self.precision
        # At long lengthscales that diagonal cancels, so it is computed again in another way.
        before, after = factor * (1 - eye), self.matrix * (1 - eye)
        variance_share, own = (deviation / width) ** 2, self.matrix.diagonal(0, 1, 2)
        small = (variance_share - np.einsum("nrq,nrq->nq", before, before)) * own**2
        small -= self.height**2 * np.einsum("nqr,nqr->nq", after, after)
        np.copyto(np.einsum("nqq->nq", self.gain), small, where=variance_share < 0.5)


def _inverse_of_triangle(factor: Array) -> Array:
    """Inverts upper triangles (N, Q, Q) all at once, where LAPACK would take them one by one."""
    inverse, factor = np.zeros(factor.shape[::-1]), np.ascontiguousarray(np.moveaxis(factor, 0, 2))
    for q in reversed(range(len(factor))):
        inverse[q, q] = 1
        inverse[q] -= np.einsum("rn,rsn->sn", factor[q, q + 1 :], inverse[q + 1 :])
        inverse[q] /= factor[q, q]
    return np.ascontiguousarray(np.moveaxis(inverse, 2, 0))


def covariance_root(
    covariance: Array, rounding: float = float(np.finfo(np.longdouble).eps)
) -> Array:
    """R with ``Rᵀ R = covariance``, by pivoted Cholesky, accurate at each dimension's scale."""
    # What is left of a nearly singular matrix lies in its last digits.
    left = (np.tril(covariance) + np.tril(covariance, -1).swapaxes(1, 2)).astype(np.longdouble)
    root, each, variances = np.zeros(left.shape), np.arange(len(left)), np.einsum("nqq->nq", left)
    noise = 4 * left.shape[1] * rounding * np.abs(variances)
    for line in root.swapaxes(0, 1):
        deviations = np.sqrt(np.where(variances > noise, variances, 0))
        if not deviations.any():
            break
        pivot = deviations.argmax(axis=1)
        column = left[each, pivot] / deviations[each, pivot, None].clip(min=5e-324)
        line[:] = column = column.clip(-deviations, deviations)  # rounding can correlate past 1
        left -= column[:, :, None] * column[:, None]
    return root


def _widen(root: Array, lengths: Array) -> Array:
    """The triangular root of ``rootᵀ root + diag(lengths²)``, by rotations that square nothing."""
    factor = np.asarray(np.linalg.qr(root, "r"))
    added = lengths[:, None] * np.eye(lengths.shape[1])
    for step in range(lengths.shape[1]):  # line j of `added` meets line j + step of the factor
        lines = factor[:, step:]
        ends = np.stack([lines.diagonal(step, 1, 2), added.diagonal(step, 1, 2)])[..., None]
        cosine, sine = ends / np.hypot(*ends)
        lines[:], added = cosine * lines + sine * added, cosine * added - sine * lines
        added = np.triu(added[:, :-1], step + 1)
    return factor


def _scaled(difference: Array, length: Array) -> Array:
    return np.clip(difference / length, -_FAR, _FAR)


def leave_one_out(factors: Array) -> Array:
    """For each entry, the product of the others on the last axis. Zeros need no special care."""
    others = np.ones_like(factors)
    others[..., 1:] *= np.cumprod(factors[..., :-1], axis=-1)
    others[..., :-1] *= np.cumprod(factors[..., :0:-1], axis=-1)[..., ::-1]
    return others
