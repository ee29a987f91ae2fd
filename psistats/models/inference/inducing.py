"""q(u), the Gaussian distribution of the inducing variables, for fitting and for prediction.

With Kuu = L Lᵀ they are held whitened, as v = L⁻¹ u, whose prior is N(0, I). For an output y with
noise precision β, let A = L⁻¹ psi2 L⁻ᵀ and c = L⁻¹ psi1ᵀ y. The best q(v) is then N(m, S), with

    S = (I + β A)⁻¹  and  m = β S c.

Outputs whose missing values are in the same rows have the same psi2, and so share A. Each such set
of outputs is called a pattern.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from psistats.arrays import Array, Indices
from psistats.models.data.observations import Observations
from psistats.models.inference.jitter import KuuFactor
from psistats.models.inference.sums import Sums
from psistats.rows import diagonal
from psistats.system.memory import floats

_GROUP_BYTES = 2**17  # The matrices of the patterns that are solved together stay in the cache.


def patterns_at_once(points: int) -> int:
    return max(1, _GROUP_BYTES // floats(points**2))


class WhitenedSums(NamedTuple):
    """A and c, which are linear in the natural parameters of q(v)."""

    A: Array  # (K, M, M), for each pattern of gaps
    c: Array  # (D, M), for each output

    @classmethod
    def of(cls, sums: Sums, factor: KuuFactor, data: Observations) -> "WhitenedSums":
        A = np.empty(sums.psi2.shape)
        for patterns, _ in data.pattern_groups(patterns_at_once(len(factor.L))):
            some = factor.inverse @ sums.psi2[patterns] @ factor.inverse_T
            some += 0.0 if sums.squares is None else sums.squares[patterns]
            A[patterns] = (some + some.swapaxes(1, 2)) / 2
        return cls(A, sums.Y_psi1 @ factor.inverse_T if sums.squares is None else sums.Y_psi1)

    def toward(self, other: "WhitenedSums", share: float) -> "WhitenedSums":
        """The result of a natural-gradient step of that ``share`` of the way to ``other``."""
        return WhitenedSums(
            self.A + share * (other.A - self.A), self.c + share * (other.c - self.c)
        )


class InducingPosterior:
    """The best q(v) of every output for the given sums, whose A it overwrites to save memory.

    The bound depends on q(v) mostly through I - S - m mᵀ. That is how far the second moment of v
    falls short of the prior's, so it is called the deficit here.
    """

    def __init__(
        self, factor: KuuFactor, sums: WhitenedSums, noise: Array, data: Observations
    ) -> None:
        self.factor, self.pattern = factor, data.pattern
        self.beta = np.broadcast_to(1 / noise, data.pattern.shape)  # (D,)
        self._groups = [
            _Group(patterns, columns, sums.A[patterns], sums.c[columns], self.beta[columns])
            for patterns, columns in data.pattern_groups(patterns_at_once(len(factor.L)))
        ]
        self.means, self.explained = np.empty(sums.c.shape), np.empty(len(sums.c))  # m and cᵀm
        self.log_det = 0.0  # Σ log det S⁻¹ over the outputs
        for group in self._groups:
            self.means[group.columns], self.explained[group.columns] = group.means, group.explained
            self.log_det += np.broadcast_to(group.log_dets, group.columns.shape).sum()
        self.woodbury_vectors = self.means @ factor.inverse  # (D, M), which multiply k(Z, x)

    def deficits(self) -> Iterator[tuple[slice, Array, Array]]:
        """Yields k patterns, their outputs' Σ deficit (M, M), and Σ β deficit (k, M, M)."""
        for group in self._groups:
            plain = group.deficits(np.ones(group.beta.shape))
            if group.shares_noise:
                yield group.patterns, plain.sum(axis=0), group.beta[:, :1, None] * plain
            else:
                yield group.patterns, plain.sum(axis=0), group.deficits(group.beta)

    def deficit_traces(self, A: Array | None = None) -> Array:
        """(D,): each output's tr(deficit), or tr(deficit A) if ``A`` (K, M, M) is given."""
        traces = np.empty(len(self.pattern))
        for group in self._groups:
            traces[group.columns] = group.deficit_traces(None if A is None else A[group.patterns])
        return traces

    def kl(self) -> float:
        """KL(q(u) ‖ p(u)) = Σ (log det S⁻¹ + tr S + mᵀm - M) / 2, over the outputs."""
        return float(self.log_det - self.deficit_traces().sum()) / 2

    def variance_reductions(self) -> tuple[Array, Indices]:
        """The distinct values of I - S, and (D,) which of them each output has."""
        is_shared, points = all(group.shares_noise for group in self._groups), len(self.factor.L)
        which = self.pattern if is_shared else np.arange(len(self.pattern))
        reductions = np.empty((which.max() + 1, points, points))
        for group in self._groups:
            shape = *group.columns.shape, points
            for R, shrinkages, columns in zip(
                group.R, np.broadcast_to(group.shrinkages, shape), group.columns, strict=True
            ):
                for at, column in enumerate(columns[:1] if is_shared else columns):
                    half = np.sqrt(shrinkages[at, :, None]) * R
                    reductions[which[column]] = np.eye(points) - half.T @ half
        return reductions, which


class _Group:
    """q(v) for k patterns of n outputs each, from A (k, M, M), c (k, n, M) and β (k, n).

    An output has S = Rᵀ diag(shrinkages) R, with one R for each pattern. If the pattern's outputs
    share β, R is the inverse Cholesky factor of I + β A. Otherwise it holds the eigenvectors of A.
    """

    def __init__(self, patterns: slice, columns: Indices, A: Array, c: Array, beta: Array) -> None:
        self.patterns, self.columns, self.beta = patterns, columns, beta
        self.shares_noise = bool((beta == beta[:, :1]).all())
        if self.shares_noise:
            precision = beta[:, :1, None] * A
            diagonal(precision)[...] += 1
            R, self.shrinkages = _inverse_factors(precision), np.ones((len(A), 1, A.shape[1]))
            self.log_dets = -2 * np.log(diagonal(R)).sum(axis=1, keepdims=True)
        else:
            values, vectors = np.linalg.eigh(A)
            precisions = 1 + beta[:, :, None] * values[:, None]
            if not precisions.min() > 0:
                raise np.linalg.LinAlgError("Kuu is too near singular")
            R, self.shrinkages = vectors.swapaxes(1, 2), 1 / precisions
            self.log_dets = np.log(precisions).sum(axis=2)
        rotated = c @ R.swapaxes(1, 2)
        scaled = beta[:, :, None] * self.shrinkages * rotated
        self.means = scaled @ R  # (k, n, M)
        self.explained = np.einsum("knm,knm->kn", scaled, rotated)  # cᵀm, as a sum of squares
        A[...], self.R = R, A  # R takes the place of A, which saves memory.

    def deficits(self, weights: Array) -> Array:
        """(k, M, M): each pattern's sum of its outputs' deficits, with ``weights`` (k, n)."""
        of_S = (weights[:, :, None] * self.shrinkages).sum(axis=1)
        vectors = np.concatenate([self.R, self.means], axis=1)
        summed = vectors.swapaxes(1, 2) @ (np.hstack([-of_S, -weights])[:, :, None] * vectors)
        diagonal(summed)[...] += weights.sum(axis=1, keepdims=True)
        return summed

    def deficit_traces(self, A: Array | None) -> Array:
        R, means = self.R, self.means
        of_prior = R.shape[1] if A is None else diagonal(A).sum(axis=1, keepdims=True)
        of_S = np.einsum("kjm,kjm->kj", R if A is None else R @ A, R)
        of_means = np.einsum("knm,knm->kn", means if A is None else means @ A, means)
        return of_prior - (self.shrinkages @ of_S[:, :, None])[:, :, 0] - of_means


def _inverse_factors(matrices: Array) -> Array:
    """Overwrites the C-ordered ``matrices`` with the inverses of their lower Cholesky factors."""
    for matrix in matrices:  # LAPACK sees each one transposed.
        factor, failure = lapack.dpotrf(matrix.T, lower=False, overwrite_a=True)
        if failure:
            raise np.linalg.LinAlgError("a Cholesky factorisation failed")
        matrix.T[...] = lapack.dtrtri(factor, lower=False, overwrite_c=True)[0]
    return matrices
