"""Sums and products of kernels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.covariances.node import Node


def product_of_others(values: Sequence[Any], index: int) -> Any:
    """The product of all values but one, without dividing by it."""
    return math.prod([*values[:index], *values[index + 1 :]])


class CombinationNode(Node):
    sign: str

    def __init__(self, parts: Sequence[Node]) -> None:
        self.parts = parts
        self.dims = np.unique(np.concatenate([part.dims for part in parts]))
        self.label = f" {self.sign} ".join(
            f"({part.label})" if isinstance(part, CombinationNode) else part.label for part in parts
        )

    def fingerprint(self, points: tuple[Array, ...]) -> Iterator[Any]:
        yield self.sign, len(self.parts)
        for part in self.parts:
            yield from part.fingerprint(points)


class SumNode(CombinationNode):
    sign = "+"

    def monomials(self) -> list[tuple[Node, ...]]:
        return [monomial for part in self.parts for monomial in part.monomials()]

    def covariance(self, X: Array, Z: Array | None) -> Array:
        return np.asarray(sum(part.covariance(X, Z) for part in self.parts))

    def pull_covariance(
        self, upstream: Array, X: Array, Z: Array | None, dtheta: Array, dX: Array, dZ: Array
    ) -> None:
        for part in self.parts:
            part.pull_covariance(upstream, X, Z, dtheta, dX, dZ)

    def diagonal(self, X: Array) -> Array:
        return np.asarray(sum(part.diagonal(X) for part in self.parts))

    def pull_diagonal(self, upstream: Array, X: Array, dtheta: Array, dX: Array) -> None:
        for part in self.parts:
            part.pull_diagonal(upstream, X, dtheta, dX)


class ProductNode(CombinationNode):
    sign = "*"

    def monomials(self) -> list[tuple[Node, ...]]:
        choices = itertools.product(*(part.monomials() for part in self.parts))
        return [tuple(itertools.chain(*choice)) for choice in choices]

    def covariance(self, X: Array, Z: Array | None) -> Array:
        return np.asarray(math.prod(part.covariance(X, Z) for part in self.parts))

    def pull_covariance(
        self, upstream: Array, X: Array, Z: Array | None, dtheta: Array, dX: Array, dZ: Array
    ) -> None:
        values = [part.covariance(X, Z) for part in self.parts]
        for index, part in enumerate(self.parts):
            part.pull_covariance(upstream * product_of_others(values, index), X, Z, dtheta, dX, dZ)

    def diagonal(self, X: Array) -> Array:
        return np.asarray(math.prod(part.diagonal(X) for part in self.parts))

    def pull_diagonal(self, upstream: Array, X: Array, dtheta: Array, dX: Array) -> None:
        values = [part.diagonal(X) for part in self.parts]
        for index, part in enumerate(self.parts):
            part.pull_diagonal(upstream * product_of_others(values, index), X, dtheta, dX)
