"""The linear kernel, sum over q of variances[q] x[q] z[q]."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from psistats.arrays import Array, Indices
from psistats.covariances.node import Node


class LinearNode(Node):
    """``variances`` and their places in theta, ``slots``, have one entry for each of ``dims``."""

    def __init__(self, label: str, variances: Array, dims: Indices, slots: Indices) -> None:
        self.label, self.variances, self.dims, self.slots = label, variances, dims, slots

    @classmethod
    def at(cls, label: str, variances: Array, dims: Indices, offset: int) -> "LinearNode":
        """From one variance or one for each dimension, which lie at ``offset`` in theta."""
        which = np.arange(len(dims)) % variances.size
        return cls(label, variances[which], dims, offset + which)

    def by_dimension(self) -> list["LinearNode"]:
        """The one-dimensional kernels that this is the sum of."""
        return [
            LinearNode(self.label, self.variances[[q]], self.dims[[q]], self.slots[[q]])
            for q in range(len(self.dims))
        ]

    def coefficients(self, Z: Array) -> Array:
        """(M, dims), such that k(x, z_m) = coefficients[m] · x[dims]."""
        return Z[:, self.dims] * self.variances

    def pull_coefficients(self, upstream: Array, Z: Array, dtheta: Array, dZ: Array) -> None:
        dZ[:, self.dims] += upstream * self.variances
        self.pull_variances(np.sum(upstream * Z[:, self.dims], axis=0), dtheta)

    def pull_variances(self, upstream: Array, dtheta: Array) -> None:
        np.add.at(dtheta, self.slots, upstream)

    def covariance(self, X: Array, Z: Array | None) -> Array:
        return X[:, self.dims] @ self.coefficients(X if Z is None else Z).T

    def pull_covariance(
        self, upstream: Array, X: Array, Z: Array | None, dtheta: Array, dX: Array, dZ: Array
    ) -> None:
        points = X if Z is None else Z
        dX[:, self.dims] += upstream @ self.coefficients(points)
        self.pull_coefficients(upstream.T @ X[:, self.dims], points, dtheta, dZ)

    def diagonal(self, X: Array) -> Array:
        return X[:, self.dims] ** 2 @ self.variances

    def pull_diagonal(self, upstream: Array, X: Array, dtheta: Array, dX: Array) -> None:
        dX[:, self.dims] += 2 * upstream[:, None] * self.coefficients(X)
        self.pull_variances(upstream @ X[:, self.dims] ** 2, dtheta)

    def fingerprint(self, points: tuple[Array, ...]) -> Iterator[Any]:
        yield from ("Linear", self.variances, self.dims, self.slots)
