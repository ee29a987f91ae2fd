"""Factorises Kuu, with jitter on its diagonal.

Jitter is noise on the inducing variables, so the result is a lower bound with any amount. Two
policies are needed. An exact evaluation has psi2 before it factorises, so it starts from the jitter
that was asked for and adds more if that fails. A minibatch step needs the factor before its one
pass over the rows, and cannot try again, so it never takes less than the default.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from psistats.arrays import Array

EPSILON = float(np.finfo(np.float64).eps)
_LAST_RESORTS = (0.0, *np.logspace(-12, -3, 10))  # These are shares of Kuu's mean diagonal.


class Jitter(NamedTuple):
    base: float  # what the user gave, or the default
    added: float  # what had to be added to that
    relative: float  # the part of both that is proportional to Kuu's mean diagonal, over that


class KuuFactor:
    """The Cholesky factor ``L`` of Kuu plus jitter, and its inverse, which whitens."""

    def __init__(self, Kuu: Array, jitter: Jitter) -> None:
        identity, self.jitter = np.eye(len(Kuu)), jitter
        self.L = np.linalg.cholesky(Kuu + (jitter.base + jitter.added) * identity)
        self.inverse = solve_triangular(self.L, identity, lower=True, check_finite=False)
        self.inverse_T = self.inverse.T.copy()

    def dKuu(self, whitened: Array) -> Array:
        """The gradient for Kuu, the jitter's part included, from ``whitened`` = 2 Lᵀ gradient L."""
        dKuu = self.inverse_T @ whitened @ self.inverse / 2
        return dKuu + self.jitter.relative * dKuu.diagonal().mean() * np.eye(len(dKuu))


def jitters_to_try(Kuu: Array, given: float | None, rows: int) -> list[Jitter]:
    """The jitters for an exact evaluation of so many ``rows``, from the least to the most."""
    scale, share = Kuu.diagonal().mean(), _default_share(rows) if given is None else 0.0
    base = float((given or 0.0) + share * scale)
    return [Jitter(base, float(extra * scale), share + extra) for extra in _LAST_RESORTS]


def jitter_for_a_step(Kuu: Array, given: float | None, rows: int) -> Jitter:
    default = jitters_to_try(Kuu, None, rows)[0]
    return default if default.base >= (given or 0.0) else Jitter(given or 0.0, 0.0, 0.0)


def _default_share(rows: int) -> float:
    """A relative jitter of √(ε N) keeps the rounding of psi2 from inflating the bound."""
    return float(np.sqrt(EPSILON * rows))
