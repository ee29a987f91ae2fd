"""The bound at given inducing variables, which is a sum over rows (Hensman and others, 2013).

With Kuu = L Lᵀ they are held whitened, as L⁻¹ u, so that they stay apt while the kernel moves.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from psistats.arrays import Array
from psistats.models.bound import usual_jitter
from psistats.models.observations import Observations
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
    return points**2 * (10 + 7 * len(data.pattern_sizes)) + 7 * points * len(data.pattern)


def whitener(Kuu: Array, jitter: float | None, data: Observations) -> tuple[Array, float]:
    """L⁻¹, and the jitter as a share of Kuu's diagonal if it follows that, or else 0.

    A step has no second try, so it takes the usual jitter even if less was given.
    """
    share = usual_jitter(data)
    usual = share * Kuu.diagonal().mean()
    amount = max(usual, jitter or 0.0)
    return _inverse_root(Kuu + amount * np.eye(len(Kuu))), share if amount == usual else 0.0


class Inducing:
    """The Gaussian distribution that is best for some `Whitened` sums."""

    def __init__(
        self, sums: Whitened, Kuu: Array, noise: float, jitter: float | None, data: Observations
    ) -> None:
        self.whitener, self._jitter_share = whitener(Kuu, jitter, data)
        self._beta, identity = 1 / noise, np.eye(len(Kuu))
        self._means = np.empty(sums.c.shape)  # (D, M)
        self._cores = np.empty(sums.A.shape)  # I less the second moment, over a pattern's columns
        log_det = 0.0
        for pattern, (A, size) in enumerate(zip(sums.A, data.pattern_sizes, strict=True)):
            root, columns = _inverse_root(identity + self._beta * A), data.pattern == pattern
            covariance = root.T @ root
            self._means[columns] = means = self._beta * sums.c[columns] @ covariance
            self._cores[pattern] = size * (identity - covariance) - means.T @ means
            log_det -= 2 * size * np.log(root.diagonal()).sum()
        self._divergence = (log_det - np.einsum("kmm", self._cores).sum()) / 2

    def upstream(self) -> Sums:
        """The gradients for the sums, which do not depend on the rows."""
        scaled = self._beta * self.whitener
        dpsi2 = self.whitener.T @ self._cores @ (scaled / 2)
        return Sums(np.array(-self._beta / 2), self._means @ scaled, dpsi2)

    def dKuu(self, sums: Whitened) -> Array:
        """The gradient through L, for rows with these sums."""
        by_pattern = np.tensordot(self._cores, sums.A, ([0, 1], [0, 1]))
        lower = np.tril(by_pattern + self._means.T @ sums.c)
        mirrored = lower + np.tril(lower, -1).T
        dKuu = self.whitener.T @ mirrored @ (-self._beta / 2 * self.whitener)
        return dKuu + self._jitter_share * dKuu.diagonal().mean() * np.eye(len(dKuu))

    def bound(self, sums: Whitened, squares: float, count: float) -> tuple[float, float]:
        """Without the inputs' KL term, and its slope for the noise. ``squares`` includes psi0."""
        residual = squares - 2 * np.vdot(self._means, sums.c) - np.vdot(self._cores, sums.A)
        likelihood = -(count * np.log(2 * np.pi / self._beta) + self._beta * residual) / 2
        return likelihood - self._divergence, self._beta * (self._beta * residual - count) / 2


def _inverse_root(matrix: Array) -> Array:
    """The inverse of the lower Cholesky factor."""
    return lapack.dtrtri(np.linalg.cholesky(matrix), lower=True)[0]
