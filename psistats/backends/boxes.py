"""The expectations of RBFs under uniform inputs, in NumPy, whichever backend was asked for.

In each dimension two RBFs multiply to one bump between their points, times a factor that falls with
the gap between those. `psistats.backends.intervals` averages the bump.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.backends.base import Backend, Footprint, Problem, Sensitivities, Settings
from psistats.backends.intervals import NODES, WEIGHTS, Interval, is_narrow
from psistats.rows import Rows, blocks
from psistats.system.memory import Budget, floats

_SHORTEST = 1e-150  # of lengthscales, so that their inverse squares are finite
_TILE_PAIRS = 2**14  # Larger tiles would leave the cache.


class BoxBackend(Backend):
    """Its rows are `psistats.rows.Boxes`."""

    name = "numpy"
    takes_left_Z = takes_covariance = True

    def footprint(self, problem: Problem, backward: bool, settings: Settings) -> Footprint:
        rows, points = _tile_shape(problem, settings)
        return Footprint(rows, 1, rows * points * _line_bytes(problem), _line_bytes(problem))

    def forward(self, problem: Problem, settings: Settings) -> Array:
        out = np.zeros(problem.shape)
        for rows, points, weights, tile in _tiles(problem, settings):
            value = problem.scale * tile.values()
            if problem.per_row:
                out[rows, points] = weights[:, :, None] * value
            else:
                out[:, points] += np.tensordot(weights.T, value, 1)
        is_square = problem.left is problem.right and problem.left_Z is None
        return (out + out.swapaxes(1, 2)) / 2 if is_square else out

    def backward(
        self, problem: Problem, upstream: Array, into: Sensitivities, settings: Settings
    ) -> Array:
        dlog_lengths, dscale = np.zeros((2, problem.Z.shape[1])), 0.0
        dleft_Z = into.Z if problem.left_Z is None else into.left_Z
        for rows, points, weights, tile in _tiles(problem, settings):
            value = tile.values()
            if problem.per_row:
                given = upstream[rows, points]
                by_row, by_weight = (
                    weights[:, :, None] * given,
                    np.sum(given * value, (1, 2))[:, None],
                )
            else:
                given = upstream[:, points]
                by_row = np.tensordot(weights, given, 1)
                by_weight = np.tensordot(value, given, ((1, 2), (1, 2)))
            if into.weights is not None:
                into.weights[rows] += problem.scale * by_weight
            dscale += np.vdot(by_row, value)
            dleft = (
                None
                if problem.left is None or dleft_Z is None
                else _Side(dlog_lengths[0], dleft_Z[points])
            )
            tile.vjp(
                problem.scale * by_row, into.rows.cut(rows), dleft, _Side(dlog_lengths[1], into.Z)
            )
        return np.append(dlog_lengths, dscale)


class _Side(NamedTuple):
    """An RBF's precisions (Q,) and points (M, Q), or the gradients for log lengths and points."""

    parameters: Array
    Z: Array


class _Dimension:
    """One column's factor of a tile. The axes are row, left point and right point."""

    def __init__(self, rows: Rows, left: _Side, right: _Side, q: int) -> None:
        self.q, precision = q, left.parameters[q] + right.parameters[q]
        self.shares = left.parameters[q] / precision, right.parameters[q] / precision
        self.root, mean = np.sqrt(precision), rows.mean[:, q, None, None]
        down, across = left.Z[:, q, None], right.Z[:, q]
        self.gap = self.root * (down - across)
        self.d = self.root * ((mean - down) * self.shares[0] + (mean - across) * self.shares[1])
        self.b = 3 * precision * rows.variance[:, q, None, None]
        self.interval = Interval(self.d, self.b)
        self.log = self.interval.log_mean()
        if all(self.shares):
            self.log -= self.shares[0] * self.shares[1] / 2 * self.gap**2


class _Product:
    """E[left right] for unit-variance RBFs. A ``left`` of None is the constant 1."""

    def __init__(self, rows: Rows, left: _Side | None, right: _Side) -> None:
        left = left or _Side(np.zeros(right.parameters.shape), right.Z[:1])
        read = np.flatnonzero(left.parameters + right.parameters).tolist()
        self.dimensions = {q: _Dimension(rows, left, right, q) for q in read}
        self.log = np.zeros((len(rows.mean), len(left.Z), len(right.Z)))
        for dimension in self.dimensions.values():
            self.log += dimension.log

    def values(self) -> Array:
        return np.exp(self.log)

    def vjp(self, upstream: Array, drows: Rows, dleft: _Side | None, dright: _Side) -> None:
        dlog = upstream * self.values()

        def weighted(factor: Array) -> Array:  # Far points have a value of 0 and a huge factor.
            return np.where(dlog == 0, 0.0, dlog * factor)

        for q, each in self.dimensions.items():
            by_d, by_b = each.interval.log_mean_slopes()
            dd, (first, second) = weighted(by_d), each.shares
            drows.mean[:, q] += each.root * dd.sum(axis=(1, 2))
            drows.variance[:, q] += 3 * each.root**2 * weighted(by_b).sum(axis=(1, 2))
            dgap = -first * second * weighted(each.gap)
            stretch = weighted(by_d * each.d + 2 * by_b * each.b).sum()
            moved = 2 * first * second * weighted(by_d * each.gap).sum()
            apart = first * second * weighted(each.gap**2).sum()
            if dleft:
                dleft.Z[:, q] += each.root * (dgap - first * dd).sum(axis=(0, 2))
                dleft.parameters[q] += second * apart + moved - first * stretch
            dright.Z[:, q] -= each.root * (dgap + second * dd).sum(axis=(0, 1))
            dright.parameters[q] += first * apart - moved - second * stretch


class _Covariance:
    """Its values keep their digits in narrow boxes. Its gradient is that of the difference."""

    def __init__(self, rows: Rows, left: _Side, right: _Side) -> None:
        self._joint = _Product(rows, left, right)
        self._down, self._across = _Product(rows, None, left), _Product(rows, None, right)

    def values(self) -> Array:
        apart = self._down.log.swapaxes(1, 2) + self._across.log
        log_ratio = np.zeros(apart.shape)
        for q in self._down.dimensions.keys() & self._across.dimensions.keys():
            down, across = self._down.dimensions[q], self._across.dimensions[q]
            (first, left_narrow), (second, right_narrow) = _deviations(down), _deviations(across)
            directly = np.log1p(first * WEIGHTS @ second.swapaxes(1, 2))
            by_difference = self._joint.dimensions[q].log - down.log.swapaxes(1, 2) - across.log
            log_ratio += np.where(
                left_narrow.swapaxes(1, 2) & right_narrow, directly, by_difference
            )
        product = np.exp(apart)
        return np.where(
            log_ratio < 1, product * np.expm1(log_ratio), self._joint.values() - product
        )

    def vjp(self, upstream: Array, drows: Rows, dleft: Any, dright: _Side) -> None:
        self._joint.vjp(upstream, drows, dleft, dright)
        self._down.vjp(-self._across.values() @ upstream.swapaxes(1, 2), drows, None, dleft)
        self._across.vjp(-self._down.values() @ upstream, drows, None, dright)


def _deviations(single: _Dimension) -> tuple[Array, Any]:
    """k / E k - 1 at the nodes, (N, M, nodes), and whether the rule resolves it, (N, 1, M)."""
    a = np.sqrt(single.b)
    steps = a * NODES
    changes = np.expm1(-steps * (single.d.swapaxes(1, 2) + steps / 2))
    mean = (changes @ WEIGHTS)[:, :, None]
    return (changes - mean) / (1 + mean), is_narrow(single.d, a)


def _line_bytes(problem: Problem) -> int:
    """The memory for one row and one left point."""
    points, columns = problem.Z.shape
    return floats(
        points * (90 + 40 * columns + 2 * problem.weight_columns) * (1 + 2 * problem.is_covariance)
    )


def _tile_shape(problem: Problem, settings: Settings) -> tuple[int, int]:
    lines = _TILE_PAIRS // len(problem.Z)
    lines = max(1, min(lines, (settings.memory_limit or 2**27) // _line_bytes(problem)))
    points = min(lines, problem.shape[1])
    return min(lines // points, len(problem.rows.mean)), points


def _tiles(problem: Problem, settings: Settings) -> Iterator[tuple[slice, slice, Array, Any]]:
    """Yields some rows, some left points, those rows' weights (rows, K), and their tile."""
    Budget(settings.memory_limit).require(_line_bytes(problem))
    (count, points), kind = (
        _tile_shape(problem, settings),
        _Covariance if problem.is_covariance else _Product,
    )

    def side(lengths: Array, Z: Array) -> Any:
        return _Side(np.maximum(np.abs(lengths), _SHORTEST) ** -2.0, Z)

    left_Z, right = (
        problem.Z if problem.left_Z is None else problem.left_Z,
        side(problem.right, problem.Z),
    )
    for rows in blocks(len(problem.rows.mean), count):
        weights = (
            np.ones((rows.stop - rows.start, 1))
            if problem.weights is None
            else problem.weights[rows]
        )
        for some in blocks(problem.shape[1], points):
            left: Any = None if problem.left is None else side(problem.left, left_Z[some])
            yield rows, some, weights, kind(problem.rows.cut(rows), left, right)
