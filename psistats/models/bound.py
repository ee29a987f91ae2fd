"""The collapsed variational bound of Titsias and Lawrence (2010), from sums over rows.

With Kuu = L Lᵀ and noise precision β, an output y with n observed rows contributes

    -½ [n log(2π/β) + β yᵀy + β (psi0 - tr A) + log det B - β cᵀw]

where A = L⁻¹ psi2 L⁻ᵀ, B = I + β A, c = L⁻¹ psi1ᵀ y and w = β B⁻¹ c. Outputs with the same gaps
share A and B.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from psistats.arrays import Array
from psistats.models.observations import Observations
from psistats.models.streaming import Sums
from psistats.rows import blocks

_EPSILON = float(np.finfo(np.float64).eps)
_LAST_RESORTS = (0.0, *np.logspace(-12, -3, 10))  # jitters, as fractions of Kuu's diagonal
_ENTRIES_AT_ONCE = 2**13  # of the patterns' matrices


class Bound(NamedTuple):
    """The value without the inputs' KL term, its gradients, and the posterior that attains it."""

    value: float
    dsums: Sums
    dKuu: Array  # (M, M)
    dnoise: float
    woodbury_vector: Array  # (M, D)
    factor: Array  # (M, M): L
    cores: Array  # (K, M, M): I - B⁻¹
    lost: float  # β (psi0 - tr A) / 2, which more inducing points would take to 0
    jitter: float = 0.0
    added_jitter: float = 0.0
    kernel: Any = None  # that gave Kuu


def entries(points: int, data: Observations) -> int:
    """The numbers that `collapse` needs beside the sums and the posterior, at the most."""
    return points**2 * 10 * (1 + _patterns_at_once(points, data)) + 6 * points * len(data.pattern)


def usual_jitter(data: Observations) -> float:
    """As a share of Kuu's diagonal. It costs the bound more than rounding could ever add to it."""
    return float(np.sqrt(_EPSILON * data.total_rows))


def _patterns_at_once(points: int, data: Observations) -> int:
    return min(len(data.pattern_sizes), max(1, _ENTRIES_AT_ONCE // points**2))


def collapse(
    sums: Sums, Kuu: Array, noise: float, jitter: float | None, data: Observations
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
    for extra in _LAST_RESORTS:
        with contextlib.suppress(np.linalg.LinAlgError):
            bound = _collapse(sums, Kuu + (base + extra * scale) * identity, 1 / noise, data)
            # The jitter follows Kuu's diagonal, and so has a part in the gradient.
            dKuu = bound.dKuu + (usual + extra) * bound.dKuu.diagonal().mean() * identity
            return bound._replace(dKuu=dKuu, jitter=float(base), added_jitter=float(extra * scale))
    raise np.linalg.LinAlgError(
        f"the Cholesky factorisation fails with any reasonable jitter, at a noise variance of "
        f"{noise:.3g} and a kernel variance of {scale:.3g}"
    )


def _collapse(sums: Sums, Kuu: Array, beta: float, data: Observations) -> Bound:
    identity, sizes = np.eye(len(Kuu)), data.pattern_sizes
    factor: Any = np.linalg.cholesky(Kuu)
    whitener = solve_triangular(factor, identity, lower=True, check_finite=False)
    groups = blocks(len(sizes), _patterns_at_once(len(Kuu), data))
    c = sums.psi1 @ whitener.T
    w, shrinkage, total_A = np.empty(c.shape), np.empty(sums.psi2.shape), np.zeros(Kuu.shape)
    explained = log_det = 0.0
    for group in groups:
        # Once psi2's rounding error rivals B's identity, the value is noise and mostly too high.
        if _EPSILON * beta * np.max(np.einsum("kmm->km", sums.psi2[group]) @ whitener.T**2) > 1:
            raise np.linalg.LinAlgError("Kuu is too near singular")
        A = whitener @ sums.psi2[group] @ whitener.T
        A = (A + A.swapaxes(1, 2)) / 2
        factors = np.linalg.cholesky(identity + beta * A)
        roots = np.linalg.inv(factors)
        shrinkage[group] = identity - roots.swapaxes(1, 2) @ roots
        total_A += np.tensordot(sizes[group], A, 1)
        log_det += 2 * sizes[group] @ np.log(np.einsum("kmm->km", factors)).sum(axis=1)
        for pattern, root in enumerate(roots, group.start):
            columns = data.pattern == pattern
            half = beta * c[columns] @ root.T
            w[columns] = half @ root
            explained += np.vdot(half, half) / beta  # cᵀw, as a sum of squares

    missed = sums.psi0 - np.trace(total_A)
    unexplained = data.squares - explained + missed
    value = -(data.count * np.log(2 * np.pi / beta) + beta * unexplained + log_det) / 2

    def unwhiten(matrices: Array) -> Array:
        return whitener.T @ matrices @ whitener

    # Nothing can fail from here on, so no other jitter will need psi2.
    dpsi2, total_core = sums.psi2, np.zeros(Kuu.shape)
    for group in groups:
        core = sizes[group, None, None] * shrinkage[group]
        for pattern, matrix in enumerate(core, group.start):
            own = w[data.pattern == pattern]
            matrix -= own.T @ own
        total_core += core.sum(axis=0)
        dpsi2[group] = beta / 2 * unwhiten(core)
    woodbury_vector = w @ whitener
    dsums = Sums(np.array(-beta / 2), beta * woodbury_vector, dpsi2)
    dKuu = unwhiten(total_core - beta * total_A) / 2
    dnoise = beta * (beta * unexplained + np.trace(total_core) - data.count) / 2
    posterior = woodbury_vector.T, factor, shrinkage
    return Bound(float(value), dsums, dKuu, float(dnoise), *posterior, float(beta * missed / 2))
