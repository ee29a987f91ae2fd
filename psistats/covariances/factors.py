"""Expectations of one piece of a kernel at z_i times another at z_j.

Each gives an array of (K or N, I, J), where I and J are M, or 1 for a side that is constant.
"""

import abc
import math
from collections.abc import Sequence

import numpy as np

from psistats.arrays import Array
from psistats.backends import Problem, Sensitivities
from psistats.covariances.combination import product_of_others
from psistats.covariances.contraction import contract, pull_operand
from psistats.covariances.job import PER_ROW, Gradients, Job, Reduction
from psistats.covariances.linear import LinearNode
from psistats.covariances.moments import Moments
from psistats.covariances.terms import Envelope


class Factor(abc.ABC):
    varies: tuple[bool, bool]  # with z_i, and with z_j

    @abc.abstractmethod
    def value(self, job: Job, reduction: Reduction, scale: float) -> Array:
        """A new array: the expectation times ``scale``."""

    @abc.abstractmethod
    def pull(
        self, job: Job, reduction: Reduction, scale: float, upstream: Array, into: Gradients
    ) -> float:
        """Add the gradients of ``sum(upstream * value)``, and return the one for ``scale``."""

    def fold(self, upstream: Array) -> Array:
        """Sum a gradient over the axes along which the value was broadcast."""
        axes = tuple(
            axis for axis in (1, 2) if not self.varies[axis - 1] and upstream.shape[axis] > 1
        )
        return upstream.sum(axis=axes, keepdims=True) if axes else upstream


class RbfRbf(Factor):
    """The backend's primitive. A ``left`` of None is the constant 1."""

    def __init__(self, left: Envelope | None, right: Envelope) -> None:
        self.left, self.right, self.varies = left, right, (left is not None, True)

    def problem(self, job: Job, reduction: Reduction, scale: float) -> Problem:
        left = self.left.lengths if self.left else None
        return Problem(left, self.right.lengths, scale, job.Z, job.rows, *reduction)

    def value(self, job: Job, reduction: Reduction, scale: float) -> Array:
        return job.backend.forward(self.problem(job, reduction, scale), job.settings)

    def pull(
        self, job: Job, reduction: Reduction, scale: float, upstream: Array, into: Gradients
    ) -> float:
        targets = Sensitivities(into.rows, into.Z, into.weights)
        problem = self.problem(job, reduction, scale)
        parameters = job.backend.backward(problem, upstream, targets, job.settings)
        columns = job.Z.shape[1]
        dleft, dright = parameters[:columns], parameters[columns:-1]
        if self.left is self.right:
            dright += dleft
        elif self.left:
            self.left.pull(dleft, into.theta)
        self.right.pull(dright, into.theta)
        return parameters[-1]


class LinearLinear(Factor):
    """Matrix products of the inputs' moments. A ``left`` of None is the constant 1."""

    def __init__(self, left: LinearNode | None, right: LinearNode) -> None:
        self.kernels = [left, right] if left else [right]
        self.dims = np.union1d(self.kernels[0].dims, right.dims)
        self.varies = (left is not None, True)

    def _contractions(
        self, job: Job, reduction: Reduction, moments: Moments
    ) -> list[tuple[str, list[Array]]]:
        """Operands come as: a coefficient matrix for each kernel, the moments, any weights."""
        matrices = []
        for kernel in self.kernels:
            matrices.append(np.zeros((len(job.Z), len(self.dims))))
            matrices[-1][:, np.searchsorted(self.dims, kernel.dims)] = kernel.coefficients(job.Z)
        if len(self.kernels) == 1:
            products, points = [("jq,nq", [moments.mean])], "j"
        else:
            spread = "iq,jr,nqr" if moments.correlated else "iq,jq,nq"
            products = [("iq,jr,nq,nr", [moments.mean] * 2), (spread, [moments.spread])]
            points = "ij"
        weights = reduction.weights
        if not reduction.per_row:
            tail, last = ",nk->k", [np.ones((len(moments.mean), 1)) if weights is None else weights]
        else:
            tail, last = ("->n", []) if weights is None else (",n->n", [weights[:, 0]])
        return [(axes + tail + points, matrices + arrays + last) for axes, arrays in products]

    def value(self, job: Job, reduction: Reduction, scale: float) -> Array:
        terms = [
            contract(subscripts, [scale * first, *rest], job.settings)
            for subscripts, (first, *rest) in self._contractions(
                job, reduction, Moments(job.rows, self.dims)
            )
        ]
        return terms[0] + terms[1] if self.varies[0] else terms[0][:, None]

    def pull(
        self, job: Job, reduction: Reduction, scale: float, upstream: Array, into: Gradients
    ) -> float:
        moments, sides = Moments(job.rows, self.dims), len(self.kernels)
        contractions = self._contractions(job, reduction, moments)
        given = upstream if self.varies[0] else upstream[:, 0]

        def gradient(which: int, operand: int) -> Array:
            return pull_operand(*contractions[which], operand, given, job.settings)

        for side, kernel in enumerate(self.kernels):
            dmatrix = np.sum([gradient(which, side) for which in range(sides)], axis=0)
            own = dmatrix[:, np.searchsorted(self.dims, kernel.dims)]
            kernel.pull_coefficients(scale * own, job.Z, into.theta, into.Z)
        if sides == 1:
            moments.pull(scale * gradient(0, 1), None, into.rows)
        else:
            moments.pull(
                scale * (gradient(0, 2) + gradient(0, 3)), scale * gradient(1, 2), into.rows
            )
        return float(np.vdot(own, kernel.coefficients(job.Z)))  # the value is linear in each side


class Transposed(Factor):
    def __init__(self, inner: Factor) -> None:
        self.inner, self.varies = inner, (inner.varies[1], inner.varies[0])

    def value(self, job: Job, reduction: Reduction, scale: float) -> Array:
        return self.inner.value(job, reduction, scale).swapaxes(1, 2)

    def pull(
        self, job: Job, reduction: Reduction, scale: float, upstream: Array, into: Gradients
    ) -> float:
        return self.inner.pull(job, reduction, scale, upstream.swapaxes(1, 2), into)


class Independent(Factor):
    """Factors on disjoint columns, whose expectations multiply row by row. None gives 1."""

    def __init__(self, parts: Sequence[Factor]) -> None:
        self.parts = parts
        self.varies = (any(part.varies[0] for part in parts), any(part.varies[1] for part in parts))

    def _values(self, job: Job) -> list[Array]:
        values = [part.value(job, PER_ROW, 1.0) for part in self.parts]
        return values or [np.ones((len(job.rows.mean), 1, 1))]

    def value(self, job: Job, reduction: Reduction, scale: float) -> Array:
        return scale * reduction.apply(np.asarray(math.prod(self._values(job))))

    def pull(
        self, job: Job, reduction: Reduction, scale: float, upstream: Array, into: Gradients
    ) -> float:
        values, by_row = self._values(job), reduction.spread(upstream)
        for index, part in enumerate(self.parts):
            folded = part.fold(by_row * product_of_others(values, index))
            part.pull(job, PER_ROW, scale, folded, into)
        return float(np.sum(by_row * math.prod(values)))
