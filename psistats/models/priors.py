"""The priors on latent points, as the KL divergence of a posterior from them."""

from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array, require
from psistats.models.ranks import Ranks
from psistats.rows import Rows


class Prior(NamedTuple):
    """A Gaussian, which for spike-and-slab rows is the slab.

    An entry with no variance is known: the posterior equals it, and it has no divergence.
    """

    mean: Any = 0.0  # (N, Q), or what broadcasts to that
    variance: Any = 1.0
    pi: Array | None = None  # (Q,): the slab's probability

    @property
    def is_by_row(self) -> bool:
        return np.ndim(self.mean) == 2

    @property
    def is_known(self) -> Any:
        """A mask that broadcasts to (N, Q)."""
        return np.equal(self.variance, 0)

    def cut(self, rows: Any) -> "Prior":
        return Prior(self.mean[rows], self.variance[rows], self.pi) if self.is_by_row else self

    def pooled(self, ranks: Ranks) -> "Prior":
        """One for any row, with the mean and the variance of all rows' priors together."""
        if not self.is_by_row:
            return self
        centre, spread = ranks.moments(self.mean)
        return Prior(centre, spread**2 + ranks.moments(self.variance)[0], self.pi)

    def require_allowed(self, rows: Rows) -> None:
        """Raise a ValueError unless their divergence is finite and has a gradient."""
        mean, variance, probability = rows
        require("X.mean", mean, "finite")
        if np.any(is_known := self.is_known):
            for row, column in np.argwhere(is_known & ((mean != self.mean) | (variance != 0)))[:1]:
                raise ValueError(
                    f"X[{row}, {column}] has a prior with no variance, so it must stay fixed at "
                    f"the mean {self.mean[row, column]} and the variance 0"
                )
            variance = np.where(is_known, 1.0, variance)
        require("X.variance", variance, "finite and positive")
        if probability is not None:
            require_uncertain("X.binary_prob", probability)

    def divergences(self, rows: Rows, drows: Rows) -> Array:
        """(N,): KL(row ‖ prior). Its gradients are subtracted from ``drows``."""
        (mean, variance, on), (dmean, dvariance, don) = rows, drows
        gap, width = mean - self.mean, self.variance
        if np.any(is_known := self.is_known):
            variance, width = np.where(is_known, 1.0, variance), np.where(is_known, 1.0, width)
        slab = ((gap * gap + variance) / width - np.log(variance / width) - 1) / 2
        weight = 1.0 if on is None else on
        dmean -= weight / width * gap
        dvariance -= weight * (0.5 / width - 0.5 / variance)
        if on is None:
            return slab.sum(axis=1)
        assert self.pi is not None
        assert don is not None
        when_on, when_off = slab + np.log(on / self.pi), np.log((1 - on) / (1 - self.pi))
        don -= when_on - when_off
        return np.sum(on * when_on + (1 - on) * when_off, axis=1)


def require_uncertain(name: str, probability: Array) -> None:
    """At a probability of exactly 0 or 1 the KL term has no gradient."""
    require(name, probability, "between 0 and 1")
    if probability.size and (probability.min() == 0 or probability.max() == 1):
        raise ValueError(f"{name} holds 0 or 1; it must lie strictly between them")
