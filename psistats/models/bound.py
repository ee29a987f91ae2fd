"""The collapsed variational bound of Titsias and Lawrence (2010), from sums over rows.

With Kuu = L Lᵀ and noise precision β, an output y with n observed rows contributes

    -½ [n log(2π/β) + β yᵀy + β (psi0 - tr A) + log det B - β cᵀw]

in the terms of `inducing`, where w is the mean. A row's noise scale divides its part of each sum,
and adds its logarithm within the brackets.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from psistats.arrays import Array
from psistats.models import inducing
from psistats.models.inducing import Covariances, Optimum, diagonal
from psistats.models.observations import Observations, Totals
from psistats.models.streaming import Sums

_EPSILON = float(np.finfo(np.float64).eps)
_LAST_RESORTS = (0.0, *np.logspace(-12, -3, 10))  # jitters, as fractions of Kuu's diagonal


class Bound(NamedTuple):
    """The value without the inputs' KL term, its gradients, and the posterior that attains it."""

    value: float
    dsums: Sums
    dKuu: Array  # (M, M)
    dnoise: Array  # (D,)
    woodbury_vector: Array  # (M, D)
    factor: Array  # (M, M): L
    covariances: Covariances
    lost: float  # β (psi0 - tr A) / 2, which more inducing points would take to 0
    jitter: float = 0.0
    added_jitter: float = 0.0
    kernel: Any = None  # that gave Kuu
    identity: Any = None  # an object that no other evaluation has


def entries(points: int, data: Observations) -> int:
    """The numbers that `collapse` needs beside the sums and the posterior, at the most."""
    by_pattern = points**2 * 8 * inducing.patterns_at_once(points, data)
    return points**2 * 10 + by_pattern + 12 * points * len(data.pattern)


def usual_jitter(data: Observations) -> float:
    """As a share of Kuu's diagonal. It costs the bound more than rounding could ever add to it."""
    return float(np.sqrt(_EPSILON * data.total_rows))


def log_likelihood(totals: Totals, beta: Array, residuals: Array) -> float:
    """Of all outputs, from each one's precision and sum of squared residuals."""
    terms = totals.counts * np.log(2 * np.pi / beta) + totals.log_scales + beta * residuals
    return float(-terms.sum() / 2)


def collapse(
    sums: Sums, Kuu: Array, noise: Array, jitter: float | None, data: Observations
) -> Bound:
    """The bound, with more than ``jitter`` on Kuu's diagonal only where rounding demands it.

    Jitter is noise on the inducing variables, so the result is a lower bound with any amount.
    The gradient for psi2 is written over psi2.
    """
    if not all(np.isfinite([array.min(), array.max()]).all() for array in (*sums, Kuu)):
        raise np.linalg.LinAlgError("the psi-statistics or Kuu overflow at these parameters")
    identity, scale = np.eye(len(Kuu)), Kuu.diagonal().mean()
    usual = usual_jitter(data) if jitter is None else 0.0
    base = (jitter or 0.0) + usual * scale
    beta = np.broadcast_to(1 / noise, data.pattern.shape)
    for extra in _LAST_RESORTS:
        with contextlib.suppress(np.linalg.LinAlgError):
            bound = _collapse(sums, Kuu + (base + extra * scale) * identity, beta, data)
            # The jitter follows Kuu's diagonal, and so has a part in the gradient.
            dKuu = bound.dKuu + (usual + extra) * bound.dKuu.diagonal().mean() * identity
            return bound._replace(dKuu=dKuu, jitter=float(base), added_jitter=float(extra * scale))
    raise np.linalg.LinAlgError(
        f"the Cholesky factorisation fails with any reasonable jitter, at a noise variance of "
        f"{noise.min():.3g} and a kernel variance of {scale:.3g}"
    )


def _collapse(sums: Sums, Kuu: Array, beta: Array, data: Observations) -> Bound:
    factor: Any = np.linalg.cholesky(Kuu)
    whitener = solve_triangular(factor, np.eye(len(Kuu)), lower=True, check_finite=False)
    unwhitener = whitener.T.copy()
    # Once psi2's rounding error rivals B's identity, the value is noise and mostly too high.
    rounding = _EPSILON * np.max(diagonal(sums.psi2) @ unwhitener**2, axis=1)
    if np.max(beta * rounding[data.pattern]) > 1:
        raise np.linalg.LinAlgError("Kuu is too near singular")

    c, precisions = sums.psi1 @ unwhitener, np.bincount(data.pattern, beta)
    missed, residuals = sums.psi0.copy(), data.totals.squares.copy()
    roots, solved, log_det = np.empty(sums.psi2.shape), [], 0.0
    total = np.zeros(Kuu.shape)  # twice the gradient for Kuu, whitened
    for patterns, columns in inducing.groups(len(Kuu), data):
        A = whitener @ sums.psi2[patterns] @ unwhitener
        A = (A + A.swapaxes(1, 2)) / 2
        optimum = Optimum(A, c[columns], beta[columns])
        roots[patterns], optimum.roots = optimum.roots, roots[patterns]
        solved.append((patterns, columns, optimum))
        total -= np.tensordot(precisions[patterns], A, 1)
        missed[patterns] -= diagonal(A).sum(axis=1)
        residuals[columns] += missed[patterns, None] - optimum.explained
        log_det += np.broadcast_to(optimum.log_dets, columns.shape).sum()

    # Nothing can fail from here on, so no other jitter will need psi2.
    dpsi2, means, gains = sums.psi2, np.empty(c.shape), np.empty(c.shape)
    dnoise = beta * residuals - data.totals.counts
    for patterns, columns, optimum in solved:
        plain, weighted = optimum.cores()
        total += plain
        np.matmul(unwhitener @ weighted, whitener / 2, out=dpsi2[patterns])
        dnoise[columns] += optimum.traces()
        means[columns], gains[columns] = optimum.means, optimum.gains
    woodbury_vector = means @ whitener
    return Bound(
        value=log_likelihood(data.totals, beta, residuals) - float(log_det) / 2,
        dsums=Sums(-precisions / 2, beta[:, None] * woodbury_vector, dpsi2),
        dKuu=unwhitener @ total @ whitener / 2,
        dnoise=beta * dnoise / 2,
        woodbury_vector=woodbury_vector.T,
        factor=factor,
        covariances=Covariances(roots, None if (gains == 1).all() else gains),
        lost=float(precisions @ missed / 2),
        identity=object(),
    )
