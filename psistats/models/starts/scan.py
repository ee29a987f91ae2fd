"""Chooses a regression's first lengthscales, variance and noise together, by a scan of the bound.

From a lengthscale that is too long, a fit takes fine structure for noise and never looks again. The
scan sees a sample of the rows, as certain inputs. At given lengthscales, one eigendecomposition
gives the bound for every ratio of variance to noise, and the best noise for each is in closed form.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.spatial.distance import cdist

from psistats.arrays import Array
from psistats.models.data.observations import Observations

_ROWS, _MOST_POINTS, _MOST_OUTPUTS = 1000, 200, 8  # The scan sees no more than these.
_RATIOS = np.logspace(0, 4, 9)  # of the kernel's variance to the noise
_LONGEST, _IDLE = 3.0, 10.0  # These are lengthscales, in standard deviations of the inputs.
_MOST_ALONE = 8  # With up to so many inputs, each is also tried as the only one that matters.
_JITTER = 1e-6


class Scales(NamedTuple):
    """First values, and the bound on the sample up to a constant."""

    bound: float
    Z: Array  # (M, Q)
    lengths: Array  # (Q,)
    variance: float
    noise: float


def range_of_lengths(points: int, columns: int) -> tuple[float, float]:
    """The lengthscales that so many inducing points can serve, in the inputs' deviations."""
    return float(points ** (-1 / columns)), _LONGEST


def scan(
    data: Observations, X: Array, Z: Array, may_move: bool, generator: np.random.Generator
) -> Scales:
    """The best for the inputs ``X`` (N, Q). If Z ``may_move``, spread-out rows may replace it."""
    may_move = may_move and len(Z) <= _MOST_POINTS
    sample, spread = _Sample(data, X, generator), data.moments(X, if_constant=1.0)[1]
    found = []
    for shape, factors in _ladders(*Z.shape):
        even = _spread_out(sample.X, spread * shape, len(Z)) if may_move else None
        tried = [] if even is None else [even]
        # Spread-out rows waste points on outliers, so the common lengthscale also tries Z.
        if even is None or shape.max() == 1:
            tried.append(Z)
        for points in tried:
            for lengths in spread * np.where(shape == 1, factors[:, None], shape):
                # At this stage the trace term would mostly blame points that have yet to move.
                found.append(sample.best(points, lengths, has_trace=False))
    best = max(found, key=lambda each: each.bound)
    choices = (sample.best(points, best.lengths, has_trace=True) for points in (best.Z, Z))
    return data.agreed(max(choices, key=lambda each: each.bound))


def _ladders(points: int, columns: int) -> Iterator[tuple[Array, Array]]:
    """Yields a shape (Q,) of lengthscales, and the values to try in the place of its ones."""

    def ladder(in_use: int, step: float) -> Array:
        shortest, longest = range_of_lengths(min(points, _MOST_POINTS), in_use)
        return np.exp(np.arange(np.log(longest), np.log(shortest), -np.log(step)))

    yield np.ones(columns), ladder(columns, 1.7)
    for is_alone in np.eye(columns, dtype=bool) if 1 < columns <= _MOST_ALONE else ():
        yield np.where(is_alone, 1, _IDLE), ladder(1, 2.2)[1:]


def _spread_out(X: Array, units: Array, count: int) -> Array | None:
    """So many rows, each the farthest from those before it; or None if too few are distinct."""
    scaled, chosen, gaps = ((X - X[0]) / units).T.copy(), [0], np.full(len(X), np.inf)
    while len(chosen) < count:
        gaps = np.minimum(gaps, np.sum((scaled - scaled[:, chosen[-1:]]) ** 2, axis=0))
        if not gaps.any():
            return None
        chosen.append(int(gaps.argmax()))
    return X[chosen]


class _Sample:
    """Some rows, and some outputs in groups that have the same gaps."""

    def __init__(self, data: Observations, X: Array, generator: np.random.Generator) -> None:
        chosen = data.sample(_ROWS, generator)
        outputs = slice(None, None, 1 + (len(data.means) - 1) // _MOST_OUTPUTS)
        Y = data.pick(data.Y, chosen, outputs) - data.offset[outputs]
        scale = np.ones(len(X)) if data.side.noise_scale is None else data.side.noise_scale
        roots = np.where(np.isnan(Y), 0, data.pick(scale[:, None], chosen) ** -0.5)
        self.X, self._count = data.pick(X, chosen), int(np.count_nonzero(roots)) or 1
        patterns, Y = data.pattern[outputs], np.nan_to_num(Y) * roots
        self._groups = [
            (Y[:, patterns == each], roots[:, np.argmax(patterns == each)])
            for each in np.unique(patterns)
        ]
        self._ratios = _RATIOS * data.precise_noise_scale
        self._least_noise = data.mean_square / self._ratios.max() / 10  # It may be constant.

    def best(self, Z: Array, lengths: Array, has_trace: bool) -> Scales:
        """The terms are those of `bound.collapsed`, for an RBF whose variance is ratio / β."""
        some = Z[:: 1 + (len(Z) - 1) // _MOST_POINTS]
        points, rows = ((each - Z[0]) / lengths for each in (some, self.X))
        Kuu, Kuf = (np.exp(-cdist(points, each, "sqeuclidean") / 2) for each in (points, rows))
        factor = np.linalg.cholesky(Kuu + _JITTER * np.eye(len(Kuu)))
        features, ratios = solve_triangular(factor, Kuf, lower=True), self._ratios
        misfit, penalty = np.zeros((2, len(ratios)))
        for Y, roots in self._groups:
            weighted = features * roots
            values, vectors = np.linalg.eigh(weighted @ weighted.T)
            gains = np.outer(ratios, values.clip(0))
            squares = np.sum((vectors.T @ (weighted @ Y)) ** 2, axis=1)
            misfit += np.vdot(Y, Y) - ratios * (squares / (1 + gains)).sum(axis=1)
            trace = has_trace * ratios * (roots @ roots - values.sum())
            penalty += Y.shape[1] * (np.log1p(gains).sum(axis=1) + trace)
        noises = np.maximum(misfit / self._count, self._least_noise)
        at = np.argmax(bounds := -(self._count * np.log(noises) + penalty) / 2)
        return Scales(bounds[at], Z, lengths, noises[at] * ratios[at], noises[at])
