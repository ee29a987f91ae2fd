"""The work that an integrator is given, and the gradients that it adds to."""

import abc
from typing import NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.backends import Backend, Problem, Settings
from psistats.rows import Rows


class Reduction(NamedTuple):
    """What becomes of a statistic's rows: K weighted sums, or each row kept and weighted."""

    weights: Array | None = None  # (N, K); None is one column of ones
    per_row: bool = False

    @property
    def sums(self) -> int:
        return 1 if self.weights is None else self.weights.shape[1]

    def cut(self, block: slice) -> "Reduction":
        return self if self.weights is None else Reduction(self.weights[block], self.per_row)

    def apply(self, values: Array) -> Array:
        """(N, I, J) to (K, I, J), or to (N, I, J)."""
        if self.weights is None:
            return values if self.per_row else values.sum(axis=0, keepdims=True)
        if self.per_row:
            return self.weights[:, :, None] * values
        return np.tensordot(self.weights, values, (0, 0))

    def spread(self, upstream: Array) -> Array:
        """The adjoint of `apply`. Unweighted sums give one slice, which stands for every row."""
        if self.weights is None:
            return upstream
        return self.apply(upstream) if self.per_row else np.tensordot(self.weights, upstream, 1)


PER_ROW = Reduction(per_row=True)


class Job(NamedTuple):
    """A block of rows to integrate over."""

    Z: Array
    rows: Rows
    first: Reduction  # of psi1
    second: Reduction  # of psi2
    backend: Backend
    settings: Settings

    def cut(self, block: slice) -> "Job":
        return self._replace(
            rows=self.rows.cut(block), first=self.first.cut(block), second=self.second.cut(block)
        )


class Statistics(NamedTuple):
    """Values, or upstream gradients, in the shapes that their reductions give."""

    psi0: Array  # (N,)
    psi1: Array  # (N or K, 1, M)
    psi2: Array  # (N or K, M, M)


class Gradients(NamedTuple):
    theta: Array
    Z: Array
    rows: Rows
    weights: Array | None = None  # of psi2; computed for a lone RBF only


class Memory(NamedTuple):
    """An upper bound on an integrator's own arrays, in float64 entries."""

    fixed: int
    per_row: int
    most_rows: int | None = None  # beyond this a block is only slower


class Integrator(abc.ABC):
    """Computes the psi-statistics of one kernel."""

    method = "closed form"
    warning: str | None = None  # what to tell the user if the result is approximate
    primitive_only = False  # the backend does everything, so rows need no blocking here

    @abc.abstractmethod
    def forward(self, job: Job) -> Statistics:
        """New arrays."""

    @abc.abstractmethod
    def backward(self, job: Job, upstream: Statistics, into: Gradients) -> None:
        """Add the gradients of the statistics' inner product with ``upstream``."""

    @abc.abstractmethod
    def memory(self, job: Job) -> Memory:
        """What either pass needs, beyond the backend's working memory."""

    def problems(self, job: Job) -> list[Problem]:
        """Problems as large as any that the backend will be given."""
        return []
