"""The bound at given inducing variables, which is a sum over rows (Hensman and others, 2013).

With Kuu = L Lᵀ they are held whitened, as L⁻¹ u, so that they stay apt while the kernel moves.
"""

from typing import NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.models import inducing
from psistats.models.bound import log_likelihood, usual_jitter
from psistats.models.inducing import Optimum, inverse_roots
from psistats.models.observations import Observations, Totals
from psistats.models.streaming import Sums


class Whitened(NamedTuple):
    """The sums that fix the best inducing variables. To average them is a natural step."""

    A: Array  # (K, M, M): L⁻¹ psi2 L⁻ᵀ
    c: Array  # (D, M): Yᵀ psi1 L⁻ᵀ

    @classmethod
    def of(cls, sums: Sums, whitener: Array, scale: float) -> "Whitened":
        scaled = scale * whitener.T
        return cls(whitener @ sums.psi2 @ scaled, sums.psi1 @ scaled)

    def toward(self, other: "Whitened", share: float) -> "Whitened":
        return Whitened(*(old + share * (new - old) for old, new in zip(self, other, strict=True)))


def entries(points: int, data: Observations) -> int:
    """The numbers that a step holds beside a stream's, at the most."""
    return points**2 * (10 + 8 * len(data.pattern_sizes)) + 12 * points * len(data.pattern)


def whitener(Kuu: Array, jitter: float | None, data: Observations) -> tuple[Array, float]:
    """L⁻¹, and the jitter as a share of Kuu's diagonal if it follows that, or else 0.

    A step has no second try, so it takes the usual jitter even if less was given.
    """
    share = usual_jitter(data)
    usual = share * Kuu.diagonal().mean()
    amount = max(usual, jitter or 0.0)
    (root,) = inverse_roots(Kuu + amount * np.eye(len(Kuu))[None])
    return root, share if amount == usual else 0.0


class Inducing:
    """The Gaussian distribution that is best for some `Whitened` sums."""

    def __init__(
        self, sums: Whitened, Kuu: Array, noise: Array, jitter: float | None, data: Observations
    ) -> None:
        self.whitener, self._jitter_share = whitener(Kuu, jitter, data)
        self._beta, self._pattern = np.broadcast_to(1 / noise, data.pattern.shape), data.pattern
        self._solved, self._divergence = [], 0.0
        self._means, self._cores = np.empty(sums.c.shape), np.empty(sums.A.shape)
        for patterns, columns in inducing.groups(len(Kuu), data):
            optimum = Optimum(sums.A[patterns], sums.c[columns], self._beta[columns])
            self._solved.append((patterns, columns, optimum))
            self._means[columns], self._cores[patterns] = optimum.means, optimum.cores()[1]
            self._divergence += np.sum(optimum.log_dets - optimum.traces()) / 2
        self._scaled_means = self._beta[:, None] * self._means

    def upstream(self) -> Sums:
        """The gradients for the sums, which do not depend on the rows."""
        dpsi0 = -np.bincount(self._pattern, self._beta) / 2
        dpsi2 = self.whitener.T @ self._cores @ (self.whitener / 2)
        return Sums(dpsi0, self._scaled_means @ self.whitener, dpsi2)

    def dKuu(self, sums: Whitened) -> Array:
        """The gradient through L, for rows with these sums."""
        by_pattern = np.tensordot(self._cores, sums.A, ([0, 1], [0, 1]))
        lower = np.tril(by_pattern + self._scaled_means.T @ sums.c)
        mirrored = lower + np.tril(lower, -1).T
        dKuu = self.whitener.T @ mirrored @ (self.whitener / -2)
        return dKuu + self._jitter_share * dKuu.diagonal().mean() * np.eye(len(dKuu))

    def bound(self, sums: Whitened, psi0: Array, totals: Totals) -> tuple[float, Array]:
        """Without the inputs' KL term, and its slope (D,) for the noise."""
        beta, residuals = self._beta, totals.squares + psi0[self._pattern]
        residuals -= 2 * np.einsum("dm,dm->d", self._means, sums.c)
        for patterns, columns, optimum in self._solved:
            residuals[columns] -= optimum.traces(sums.A[patterns])
        value = log_likelihood(totals, beta, residuals) - self._divergence
        return value, beta * (beta * residuals - totals.counts) / 2
