"""Bias and white noise, which read no input."""

import numpy as np

from psistats.arrays import Array
from psistats.covariances.node import Scaled


class StaticNode(Scaled):
    def __init__(self, label: str, variance: float, offset: int) -> None:
        super().__init__(label, variance, np.empty(0, dtype=np.intp), offset)

    def pattern(self, X: Array, Z: Array | None) -> Array:
        """The covariance at unit variance."""
        raise NotImplementedError

    def covariance(self, X: Array, Z: Array | None) -> Array:
        return self.variance * self.pattern(X, Z)

    def pull_covariance(
        self, upstream: Array, X: Array, Z: Array | None, dtheta: Array, dX: Array, dZ: Array
    ) -> None:
        dtheta[self.offset] += np.sum(upstream * self.pattern(X, Z))


class BiasNode(StaticNode):
    def pattern(self, X: Array, Z: Array | None) -> Array:
        return np.ones((len(X), len(X if Z is None else Z)))


class WhiteNode(StaticNode):
    def pattern(self, X: Array, Z: Array | None) -> Array:
        return np.eye(len(X)) if Z is None else np.zeros((len(X), len(Z)))
