"""The collapsed variational bound of Titsias and Lawrence (2010), from sums over rows.

With Kuu = L Lᵀ and noise precision β, an output y with n observed rows contributes

    -½ [n log(2π/β) + β yᵀy + β (psi0 - tr A) + log det B - β cᵀw]

where A = L⁻¹ psi2 L⁻ᵀ, B = I + β A, c = L⁻¹ psi1ᵀ y and w = β B⁻¹ c. Outputs with the same gaps
share A and B.
"""

import contextlib
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from psistats.arrays import Array
from psistats.models.observations import Observations
from psistats.models.streaming import Sums

_EPSILON = float(np.finfo(np.float64).eps)
_LAST_RESORTS = (0.0, *np.logspace(-12, -3, 10))  # jitters, as fractions of Kuu's diagonal


class Bound(NamedTuple):
    """The value without the inputs' KL term, its gradients, and the posterior that attains it."""

    value: float
    dsums: Sums
    dKuu: Array  # (M, M)
    dnoise: float
    woodbury_vector: Array  # (M, D)
    woodbury_inv: Array  # (K, M, M)
    jitter: float = 0.0
    added_jitter: float = 0.0


def collapse(
    sums: Sums, Kuu: Array, noise: float, jitter: float | None, data: Observations
) -> Bound:
    """The bound, with more than ``jitter`` on Kuu's diagonal only where rounding demands it.

    Jitter is noise on the inducing variables, so the result is a lower bound with any amount.
    """
    if not all(np.isfinite(array).all() for array in (*sums, Kuu)):
        raise np.linalg.LinAlgError("the psi-statistics or Kuu overflow at these parameters")
    identity, scale = np.eye(len(Kuu)), Kuu.diagonal().mean()
    # With this default, jitter costs the bound more than rounding could ever add to it.
    usual = np.sqrt(_EPSILON * data.total_rows) if jitter is None else 0.0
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
    whitener = solve_triangular(np.linalg.cholesky(Kuu), identity, lower=True, check_finite=False)
    # Once psi2's rounding error rivals B's identity, the value is noise and mostly too high.
    if _EPSILON * beta * np.max(np.einsum("kmm->km", sums.psi2) @ whitener.T**2) > 1:
        raise np.linalg.LinAlgError("Kuu is too near singular")
    A = whitener @ sums.psi2 @ whitener.T
    A = (A + A.swapaxes(1, 2)) / 2
    factors = np.linalg.cholesky(identity + beta * A)
    roots = np.linalg.inv(factors)
    B_inverse = roots.swapaxes(1, 2) @ roots

    c = sums.psi1 @ whitener.T
    w, outer, explained = np.empty(c.shape), np.empty(A.shape), 0.0
    for pattern, root in enumerate(roots):
        columns = data.pattern == pattern
        half = beta * c[columns] @ root.T
        w[columns] = half @ root
        outer[pattern] = w[columns].T @ w[columns]
        explained += np.vdot(half, half) / beta  # cᵀw, as a sum of squares

    unexplained = data.squares - explained + sums.psi0 - np.einsum("k,kmm->", sizes, A)
    log_det = 2 * sizes @ np.log(np.einsum("kmm->km", factors)).sum(axis=1)
    value = -(data.count * np.log(2 * np.pi / beta) + beta * unexplained + log_det) / 2

    def unwhiten(matrices: Array) -> Array:
        return whitener.T @ matrices @ whitener

    shrinkage = identity - B_inverse
    core = sizes[:, None, None] * shrinkage - outer
    woodbury_vector = w @ whitener
    dsums = Sums(np.array(-beta / 2), beta * woodbury_vector, beta / 2 * unwhiten(core))
    dKuu = unwhiten(core.sum(axis=0) - beta * np.tensordot(sizes, A, 1)) / 2
    dnoise = beta * (beta * unexplained + np.einsum("kmm->", core) - data.count) / 2
    return Bound(float(value), dsums, dKuu, float(dnoise), woodbury_vector.T, unwhiten(shrinkage))
