"""Finds the latent points of new rows, while the fitted Gaussian process stays as it is."""

import math
from collections.abc import Callable

import numpy as np

from psistats.arrays import Array, Indices
from psistats.models.bound import Bound
from psistats.models.lbfgs import Lbfgs
from psistats.models.observations import Observations
from psistats.models.parameters import PROBABILITY, Positive, arrays_of
from psistats.models.priors import divergence
from psistats.models.streaming import Stream, Sums
from psistats.prediction.process import solve
from psistats.rows import Rows, blocks

_TRANSFORMATIONS = (Positive(), PROBABILITY)  # of a row's variance, then its probability
_NEAREST_BYTES = 2**26  # stands in for a limit that is higher, or not set


def entries(points: int, data: Observations) -> int:
    """The numbers held beside a stream's: the slopes, and what is needed to find them."""
    return points**2 * (len(data.pattern_sizes) + 5)


def nearest(
    data: Observations,
    candidates: Array,
    predict: Callable[[Array], Array],
    limit: int | None,
) -> Indices:
    """(N,): for each row, the one of ``candidates`` (C, Q) whose prediction is closest."""
    found, least = np.zeros(len(data.Y), dtype=np.intp), np.full(len(data.Y), np.inf)
    # Six arrays of a block by D and four of a block by a block, in a quarter of the limit.
    room = min(limit or _NEAREST_BYTES, _NEAREST_BYTES) // 8 // 40
    size = max(1, min(room // data.Y.shape[1], math.isqrt(room)))
    centre = predict(candidates[:1])  # the squares are expanded, so the values must be small
    for some in blocks(len(candidates), size):
        centred = (predict(candidates[some]) - centre).T
        for block in blocks(len(data.Y), size):
            observed = ~np.isnan(data.Y[block])
            rows = np.where(observed, data.Y[block] - centre, 0)
            distances = observed @ centred**2 - 2 * rows @ centred
            is_nearer = distances.min(axis=1) < least[block]
            found[block][is_nearer] = some.start + distances.argmin(axis=1)[is_nearer]
            least[block] = np.minimum(least[block], distances.min(axis=1))
    return found


def likelihood_slopes(bound: Bound, trained: Observations, new: Observations) -> Sums:
    """The new rows' expected log likelihood is linear in their sums, with these coefficients."""
    precision, weights = -2 * bound.dsums.psi0, bound.woodbury_vector
    psi2 = np.empty((len(new.pattern_sizes), len(weights), len(weights)))
    whitener = solve(bound.factor, np.eye(len(weights)))
    for pattern in range(len(psi2)):
        columns = new.pattern == pattern
        counts = np.bincount(trained.pattern[columns], minlength=len(bound.cores))
        inverse = whitener.T @ np.tensordot(counts, bound.cores, 1) @ whitener
        outer = weights[:, columns] @ weights[:, columns].T
        psi2[pattern] = precision / 2 * (inverse - outer)
    return bound.dsums._replace(psi2=psi2)


def place(
    first: Rows, stream_at: Callable[[Rows], Stream], slopes: Sums, pi: Array | None, max_iters: int
) -> Rows:
    """The rows that maximise the expected log likelihood less the KL term, from ``first``."""

    def unpack(x: Array) -> Rows:
        mean, variance, *logits = x.reshape(-1, *first.mean.shape)
        return Rows(mean, Positive().f(variance), *map(PROBABILITY.f, logits))

    def objective(x: Array) -> tuple[float, Array]:
        rows, drows = unpack(x), first.zeros()
        stream = stream_at(rows)
        value = float(sum(map(np.vdot, stream.single_pass(slopes, drows), slopes)))
        value -= divergence(rows, pi, drows, stream.blocks)
        values, gradients = (map(np.ravel, arrays_of(each)[1:]) for each in (rows, drows))
        chained = zip(_TRANSFORMATIONS, values, gradients, strict=False)
        others = (transformation.gradfactor(*pair) for transformation, *pair in chained)
        return -value, -np.concatenate([drows.mean.ravel(), *others])

    def metric_at(x: Array) -> Array:
        variance = unpack(x).variance
        return np.concatenate([variance.ravel(), np.ones(len(x) - variance.size)])

    constrained = zip(_TRANSFORMATIONS, arrays_of(first)[1:], strict=False)
    start = [first.mean, *(transformation.finv(array) for transformation, array in constrained)]
    # The value lacks a large constant, so its relative change says little about convergence.
    optimizer = Lbfgs(max_iters, bfgs_factor=1e3)
    with np.errstate(all="ignore"):
        optimizer.run(np.ravel(start), f_fp=objective, metric_at=metric_at)
    return unpack(optimizer.x_opt)
