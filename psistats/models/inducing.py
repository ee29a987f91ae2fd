"""The Gaussian distribution of the inducing variables that is best for given sums over rows.

With Kuu = L Lᵀ they are whitened, as L⁻¹ u. For an output y with noise precision β, let
A = L⁻¹ psi2 L⁻ᵀ, B = I + β A and c = L⁻¹ psi1ᵀ y. Then the covariance is B⁻¹ and the mean β B⁻¹ c.
Outputs with the same gaps share A. If they differ in β, its eigenvectors serve them all.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from psistats.arrays import Array, Indices
from psistats.models.observations import Observations

_ENTRIES_AT_ONCE = 2**14  # of the patterns' matrices


def patterns_at_once(points: int, data: Observations) -> int:
    return min(len(data.pattern_sizes), max(1, _ENTRIES_AT_ONCE // points**2))


def groups(points: int, data: Observations) -> Iterator[tuple[slice, Indices]]:
    """Patterns that are solved together, and their columns."""
    return data.groups(patterns_at_once(points, data))


class Optimum:
    """For k patterns of n outputs each, from A (k, M, M), c (k, n, M) and β (k, n).

    An output's covariance is ``rootsᵀ diag(gains) roots``.
    """

    def __init__(self, A: Array, c: Array, beta: Array) -> None:
        self.beta, self.gains = beta, np.ones((len(A), 1, A.shape[1]))
        self.shares_noise = bool((beta == beta[:, :1]).all())
        if self.shares_noise:
            B = beta[:, :1, None] * A
            diagonal(B)[...] += 1
            self.roots = inverse_roots(B)
            self.log_dets = -2 * np.log(diagonal(self.roots)).sum(axis=1, keepdims=True)
        else:
            values, vectors = np.linalg.eigh(A)
            stretches = 1 + beta[:, :, None] * values[:, None]
            if not stretches.min() > 0:
                raise np.linalg.LinAlgError("Kuu is too near singular")
            self.roots, self.gains = vectors.swapaxes(1, 2), 1 / stretches
            self.log_dets = np.log(stretches).sum(axis=2)
        turned = c @ self.roots.swapaxes(1, 2)
        scaled = beta[:, :, None] * self.gains * turned
        self.means = scaled @ self.roots  # (k, n, M)
        self.explained = np.einsum("knm,knm->kn", scaled, turned)  # cᵀ mean, as a sum of squares

    def cores(self) -> tuple[Array, Array]:
        """I less the second moment: summed over all outputs, and (k, M, M) with the weights β."""
        plain = self._cores(np.ones(self.beta.shape))
        weighted = self.beta[:, :1, None] * plain if self.shares_noise else self._cores(self.beta)
        return plain.sum(axis=0), weighted

    def traces(self, A: Array | None = None) -> Array:
        """(k, n): of each output's core, or of its product with ``A`` (k, M, M)."""
        roots, means = self.roots, self.means
        whole = roots.shape[1] if A is None else diagonal(A).sum(axis=1, keepdims=True)
        spread = np.einsum("kjm,kjm->kj", roots if A is None else roots @ A, roots)
        squares = np.einsum("knm,knm->kn", means if A is None else means @ A, means)
        return whole - (self.gains @ spread[:, :, None])[:, :, 0] - squares

    def _cores(self, weights: Array) -> Array:
        spread = (weights[:, :, None] * self.gains).sum(axis=1)
        left = np.concatenate([self.roots, self.means], axis=1)
        cores = left.swapaxes(1, 2) @ (np.hstack([-spread, -weights])[:, :, None] * left)
        diagonal(cores)[...] += weights.sum(axis=1, keepdims=True)
        return cores


class Covariances(NamedTuple):
    """Those of all outputs, as `Optimum` holds them."""

    roots: Array  # (K, M, M)
    gains: Array | None  # (D, M), or None if all are 1

    def cores(self, pattern: Indices) -> tuple[Array, Indices]:
        """The distinct values of I - B⁻¹, and which of them each output has."""
        which = pattern if self.gains is None else np.arange(len(pattern))
        cores, identity = np.empty((which.max() + 1, *self.roots.shape[1:])), np.eye(self.points)
        for number, core in enumerate(cores):
            if self.gains is None:
                root = self.roots[number]
            else:
                root = np.sqrt(self.gains[number, :, None]) * self.roots[pattern[number]]
            core[...] = identity - root.T @ root
        return cores, which

    @property
    def points(self) -> int:
        return self.roots.shape[1]


def diagonal(matrices: Array) -> Array:
    """A view (k, M)."""
    return np.einsum("kmm->km", matrices)


def inverse_roots(matrices: Array) -> Array:
    """The inverses of their lower Cholesky factors, written over the C-ordered ``matrices``."""
    for matrix in matrices:  # LAPACK sees each transposed
        factor, failure = lapack.dpotrf(matrix.T, lower=False, overwrite_a=True)
        if failure:
            raise np.linalg.LinAlgError("a Cholesky factorisation failed")
        matrix.T[...] = lapack.dtrtri(factor, lower=False, overwrite_c=True)[0]
    return matrices
