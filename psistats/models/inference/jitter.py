"""Factorises Kuu, with jitter on its diagonal.

Jitter is noise on the inducing variables, so the result is a lower bound with any amount. Two
policies are needed. An exact evaluation starts from the jitter that was asked for, and adds more if
that fails. A minibatch step has one pass over the rows and cannot try again, so it never takes less
than is safe for psi2 as a whole.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from psistats.arrays import Array
from psistats.models.data.observations import Observations

EPSILON = float(np.finfo(np.float64).eps)
_LAST_RESORTS = (0.0, *np.logspace(-12, -3, 10))  # These are shares of Kuu's mean diagonal.
_LEAST_RELATIVE = 1e-12  # The default is at least this share, which outweighs Kuu's own rounding.
_USUAL_SIGNAL_TO_NOISE = 30.0  # The default falls once the ratio of the variances passes this.
# A GPLVM may raise its kernel's variance for as long as the jitter allows, and the rounding grows
# with it. With a quarter of the safe jitter, that stays below 1e-3 nats on the oil flow data.
_MOST_UNCERTAINTY = 1 / 16


class Jitter(NamedTuple):
    base: float  # what the user gave, or the default
    added: float = 0.0  # what had to be added to that
    dscale: float = 0.0  # the derivative of their sum for Kuu's mean diagonal
    dnoise: Any = 0.0  # (D,): the same for the noise variances

    @property
    def total(self) -> float:
        return self.base + self.added


class JitterRule(NamedTuple):
    """The amount that was ``given``, or None for the default.

    Models that were stored in the formats 1 and 2 have ``version`` 1, and so keep their bound.
    Their default ignores the noise, and their sums never whiten psi1 first.
    """

    given: float | None
    version: int = 2

    def to_try(
        self, Kuu: Array, noise: Array, data: Observations, uncertainty: float
    ) -> list[Jitter]:
        """The jitters for an exact evaluation, from the least to the most.

        ``uncertainty`` is that of `Latent`. The covariances are about that share of psi2, so the
        root of it is the share of the jitter that their rounding needs.
        """
        scale = Kuu.diagonal().mean()
        first = _safe_for_psi2(scale, data) if self.given is None else Jitter(self.given)
        if self.given is None and self.version > 1:
            first = _lowered(first, scale, noise, data, min(uncertainty, _MOST_UNCERTAINTY))
        return [
            first._replace(added=float(x * scale), dscale=first.dscale + x) for x in _LAST_RESORTS
        ]

    def for_a_step(self, Kuu: Array, data: Observations) -> Jitter:
        safe = _safe_for_psi2(Kuu.diagonal().mean(), data)
        return safe if self.given is None or safe.base >= self.given else Jitter(self.given)


class KuuFactor:
    """The Cholesky factor ``L`` of Kuu plus jitter, and its inverse, which whitens."""

    def __init__(self, Kuu: Array, jitter: Jitter) -> None:
        identity, self.jitter = np.eye(len(Kuu)), jitter
        self.L = np.linalg.cholesky(Kuu + jitter.total * identity)
        self.inverse = solve_triangular(self.L, identity, lower=True, check_finite=False)
        self.inverse_T = self.inverse.T.copy()

    def gradients(self, whitened: Array) -> tuple[Array, Any]:
        """From ``whitened`` = 2 Lᵀ dKuu L, those for Kuu and (by the jitter) the noise."""
        dKuu = self.inverse_T @ whitened @ self.inverse / 2
        through_scale = self.jitter.dscale * dKuu.diagonal().mean() * np.eye(len(dKuu))
        return dKuu + through_scale, self.jitter.dnoise * dKuu.trace()


def _safe_for_psi2(scale: float, data: Observations) -> Jitter:
    """A relative jitter of √(ε N) keeps the rounding of psi2 from inflating the bound."""
    relative = float(np.sqrt(EPSILON * data.total_rows))
    return Jitter(float(relative * scale), dscale=relative)


def _lowered(safe: Jitter, scale: float, noise: Array, data: Observations, least: float) -> Jitter:
    """Lowers the ``safe`` jitter smoothly as the noise falls, at most to √``least`` of itself.

    Jitter costs the bound half its ratio to the noise variance for each value of Y. At high noise
    that is little, and the safe amount lets the sums take their fastest form.
    """
    by_output = scale * data.totals.weights / noise / (data.count * _USUAL_SIGNAL_TO_NOISE)
    if not (x := by_output.sum()) > 1:
        return safe
    # This curve leaves 1 with no kink, and then falls as 1 / x.
    least, falling = max(least, (_LEAST_RELATIVE / safe.dscale) ** 2), 1 / (x - 1 + 1 / x)
    square = least + (1 - least) * falling
    base = float(safe.base * np.sqrt(square))
    drop = (1 - least) * falling**2 * (x - 1 / x) / (2 * square)  # -d log base / d log x
    dnoise = base * drop * by_output / x / noise
    return Jitter(base, dscale=base / scale * (1 - drop), dnoise=dnoise)
