"""A kernel bound to its input columns and frozen at its present parameters."""

import abc
from collections.abc import Iterator
from typing import Any

import numpy as np

from psistats.arrays import Array, Indices

UNKNOWN = object()  # in a fingerprint: the function depends on something that cannot be hashed


class Node(abc.ABC):
    """Points come with all Q columns. Gradients are added to ``dtheta``, laid out as the tree."""

    label: str  # for messages
    dims: Indices  # the columns that it reads

    @abc.abstractmethod
    def covariance(self, X: Array, Z: Array | None) -> Array:
        """(N, M). With ``Z=None``, X against itself, which alone includes white noise."""

    @abc.abstractmethod
    def pull_covariance(
        self, upstream: Array, X: Array, Z: Array | None, dtheta: Array, dX: Array, dZ: Array
    ) -> None:
        """Add the gradients of ``sum(upstream * covariance(X, Z))``. If Z is None, dZ is dX."""

    @abc.abstractmethod
    def diagonal(self, X: Array) -> Array:
        """(N,): the variance at each point."""

    @abc.abstractmethod
    def pull_diagonal(self, upstream: Array, X: Array, dtheta: Array, dX: Array) -> None:
        """Add the gradients of ``sum(upstream * diagonal(X))``."""

    @abc.abstractmethod
    def fingerprint(self, points: tuple[Array, ...]) -> Iterator[Any]:
        """Values that together identify the function."""

    def monomials(self) -> list[tuple["Node", ...]]:
        """The kernel multiplied out: a sum of products of leaves."""
        return [(self,)]


class Scaled(Node):
    """A leaf whose variance is the same at every point, and is its first parameter."""

    def __init__(self, label: str, variance: float, dims: Indices, offset: int) -> None:
        self.label, self.variance, self.dims, self.offset = label, variance, dims, offset

    def diagonal(self, X: Array) -> Array:
        return np.full(len(X), self.variance)

    def pull_diagonal(self, upstream: Array, X: Array, dtheta: Array, dX: Array) -> None:
        dtheta[self.offset] += upstream.sum()

    def fingerprint(self, points: tuple[Array, ...]) -> Iterator[Any]:
        yield type(self).__name__, self.variance
