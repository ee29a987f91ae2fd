"""Psi-statistics of any kernel, by quadrature.

One rule integrates the whole kernel, exact terms included. The statistics are then those of a true
distribution, so ``psi2n - psi1 psi1ᵀ`` stays positive semi-definite, as variational bounds need.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.covariances.base import Kernel, Pair, Spec
from psistats.expectations.graph import Joint, N, Node, memory_of
from psistats.expectations.operands import BoxNodes, InputNodes
from psistats.expectations.placement import MOST_POINTS, GaussianPlacement, Integrator
from psistats.expectations.rules import RuleSize
from psistats.rows import Form, Rows, covariance_of, mean_of
from psistats.system.memory import Memory, floats

PSI0, PSI1, PSI2 = range(3)
_CACHE_BYTES = 2**18  # A chunk of kernel values takes about this much, so it stays in the cache.
_PAIR_CHUNK = 128  # nodes on each side


class Centre(NamedTuple):
    """psi1 (N, 1, M) in two parts, since the rounding of their sum could exceed what is left."""

    at_mean: Array  # the kernel at each row's expected value
    rest: Array


class Quadrature(Joint):
    """Each row's statistics. For a `Pair` of kernels, with a Z for each, psi2 is their cross term.

    With no ``size`` the inputs are certain, and psi1 holds the kernel's values at their means.
    """

    is_centred = False  # whether each row's psi1 is taken from the values before psi2 squares them
    is_doubled = False  # whether psi0 is E k(x, x'), over all pairs of nodes

    def __init__(
        self,
        kernel: Node,
        theta: Node,
        Zs: Sequence[Node],
        rows: InputNodes,
        spec: Spec,
        form: Form,
        size: RuleSize | None,
    ) -> None:
        super().__init__([kernel, theta, *Zs, *filter(None, rows)])
        self._sides, self._columns = len(Zs), rows.mean.shape[1]
        self._integrator = integrator = Integrator(
            spec.columns, form, size, isinstance(rows, BoxNodes)
        )
        self.rule, copies, count = integrator.rule, integrator.copies, integrator.count
        self.method = self.rule.name + (f", times {copies} on/off patterns" if copies > 1 else "")

        points, dims = sum(Z.shape[0] for Z in Zs), len(integrator.dims)
        at_once = min(max(64, _CACHE_BYTES // floats(points)), MOST_POINTS)
        self._chunk, self.most_rows = min(count, at_once), max(1, at_once // count)
        # GPy's kernels may build one (points, M) array for each dimension, several times over.
        arrays = 12 + 4 * dims + 2 * spec.label.count(" ")
        by_row = arrays * self._chunk * points + 12 * count * self._columns
        self.scratch = Memory(0, floats(by_row + 8 * dims**2 * rows.are_correlated))
        self._shapes = (N,), (N, 1, Zs[0].shape[0]), (N, Zs[0].shape[0], Zs[-1].shape[0])

    def statistic(self, which: int) -> Node:
        if which == PSI2:
            self.scratch = self.scratch.plus(memory_of(self._shapes[PSI2]), 2)
        return self.item(which, self._shapes[which])

    def forward(self, used: list[int], functions: Any) -> Callable[..., Sequence[Any]]:
        return functools.partial(self._statistics, used)

    def backward(self, given: list[int], wanted: list[int], functions: Any) -> Callable[..., Any]:
        return functools.partial(self._gradients, given, wanted)

    def _statistics(self, used: list[int], kernel: Kernel, _: Array, *arrays: Array) -> list[Array]:
        sides, placed = self._place(kernel, arrays)
        totals = {which: np.zeros((len(placed.points), *self._shapes[which][1:])) for which in used}
        centres = self._centres(sides, placed) if PSI2 in totals else []
        for chunk, X in self._integrator.chunks(placed.points, self._chunk, self._columns):
            weights = placed.weights[:, chunk]
            values = _values(sides, X, len(placed.points), centres)
            weighted = weights[:, :, None] * values[0]
            if PSI0 in totals and not self.is_doubled:
                totals[PSI0] += np.sum(weights * kernel.diagonal(X).reshape(weights.shape), axis=1)
            if PSI1 in totals:
                totals[PSI1] += weighted.sum(axis=1, keepdims=True)
            if PSI2 in totals:
                totals[PSI2] += weighted.swapaxes(1, 2) @ values[-1]
        for row, _, _, X, Z, weights in (
            self._pairs(placed, placed.points) if self.is_doubled else ()
        ):
            totals[PSI0][row] += np.vdot(weights, kernel.covariance(X, Z))
        if centres:
            totals[PSI2][_are_certain(placed.rows)] = 0  # What is there is only rounding.
            if PSI1 in totals:
                totals[PSI1] += centres[0].at_mean + centres[0].rest
        return list(totals.values())

    def _pairs(self, placed: GaussianPlacement, points: Array) -> Iterator[tuple[Any, ...]]:
        """Yields a row, two chunks of its nodes, their points, and the weights of their pairs."""
        for row, weights in enumerate(placed.weights):
            chunks = list(
                self._integrator.chunks(points[row : row + 1], _PAIR_CHUNK, self._columns)
            )
            for (down, X), (across, Z) in itertools.combinations_with_replacement(chunks, 2):
                both_orders = 1 if down == across else 2
                yield (
                    row,
                    down,
                    across,
                    X,
                    Z.copy(),
                    both_orders * np.outer(weights[down], weights[across]),
                )

    def _centres(self, sides: list[Any], placed: GaussianPlacement) -> list[Centre]:
        """Each side's psi1, or none. psi2 is least about those, so they need no gradient."""
        if not self.is_centred:
            return []
        count = len(placed.points)
        at_means = _values(sides, mean_of(placed.rows), count, [])
        centres = [Centre(values, np.zeros(values.shape)) for values in at_means]
        rests = [np.zeros(values.shape) for values in at_means]
        for chunk, X in self._integrator.chunks(placed.points, self._chunk, self._columns):
            for rest, values in zip(rests, _values(sides, X, count, centres), strict=True):
                rest += placed.weights[:, None, chunk] @ values
        return list(map(Centre, at_means, rests))

    def _gradients(
        self, given: list[int], wanted: list[int], kernel: Kernel, theta: Array, *arrays: Array
    ) -> list[Any]:
        upstream = dict(zip(given, arrays[-len(given) :], strict=True))
        sides, placed = self._place(kernel, arrays[: -len(given)])
        # The gradient for one side's values is the other side's values times one of these.
        squares = [upstream[PSI2].swapaxes(1, 2), upstream[PSI2]] if PSI2 in upstream else []
        squares = [squares[0] + squares[1]] if squares and len(sides) == 1 else squares

        has_dweights = placed.rows.probability is not None  # The weights depend on nothing else.
        centres = self._centres(sides, placed) if squares else []

        def differentiate(points: Array) -> tuple[Array, Array, list[Array]]:
            dpoints, dweights = np.empty(points.shape), np.zeros(points.shape[:2])
            dtheta, dZs = np.zeros(len(theta)), [np.zeros(Z.shape) for _, Z in sides]
            for chunk, X in self._integrator.chunks(points, self._chunk, self._columns):
                weights, dX, parts = placed.weights[:, chunk], np.zeros_like(X), []
                values = _values(sides, X, len(points), centres) if squares or has_dweights else []
                for index, ((part, Z), dZ) in enumerate(zip(sides, dZs, strict=True)):
                    linear = upstream.get(PSI1, np.zeros(len(Z)))
                    quadratic = values[-1 - index] @ squares[index] if squares else 0.0
                    if has_dweights:
                        dweights[:, chunk] += np.sum(values[index] * (linear + quadratic / 2), -1)
                    dvalues = (weights[:, :, None] * (linear + quadratic)).reshape(len(X), -1)
                    parts.append(part.covariance_vjp(dvalues, X, Z, dX, dZ))
                dtheta += np.concatenate(parts)
                if PSI0 in upstream and not self.is_doubled:
                    dpsi0 = upstream[PSI0][:, None]
                    if has_dweights:
                        dweights[:, chunk] += dpsi0 * kernel.diagonal(X).reshape(weights.shape)
                    dtheta += kernel.diagonal_vjp((weights * dpsi0).ravel(), X, dX)
                dpoints[:, chunk] = dX[:, self._integrator.dims].reshape(*weights.shape, -1)
            for row, down, across, X, Z, weights in (
                self._pairs(placed, points) if self.is_doubled else ()
            ):
                dX, dZ = np.zeros(X.shape), np.zeros(Z.shape)
                dtheta += kernel.covariance_vjp(upstream[PSI0][row] * weights, X, Z, dX, dZ)
                dpoints[row, down] += dX[:, self._integrator.dims]
                dpoints[row, across] += dZ[:, self._integrator.dims]
            return dpoints, dweights, [dtheta, *dZs]

        dpoints, dweights, shared = differentiate(placed.points)
        drows = placed.rows.zeros()
        if max(wanted) > len(shared):
            placed.vjp(dpoints, dweights, lambda points: differentiate(points)[0], drows)
        return [(None, *shared, *drows)[index] for index in wanted]

    def _place(self, kernel: Any, arrays: Sequence[Array]) -> tuple[list[Any], GaussianPlacement]:
        """Returns each side's kernel with its Z, and the rule placed on the rows."""
        Zs, rows = list(arrays[: self._sides]), Rows(*arrays[self._sides :])
        sides = list(zip(kernel.parts if isinstance(kernel, Pair) else [kernel], Zs, strict=True))
        return sides, self._integrator.place(rows, Zs)


def _values(sides: list[Any], X: Array, count: int, centres: list[Centre]) -> list[Array]:
    """Returns k(X, Z) for each side, as (N, P, M), less any ``centres``."""
    values = [kernel.covariance(X, Z).reshape(count, -1, len(Z)) for kernel, Z in sides]
    if not centres:
        return values
    return [
        each - centre.at_mean - centre.rest for each, centre in zip(values, centres, strict=True)
    ]


def _are_certain(rows: Rows) -> Any:
    """(N,): whether each row has no variance at all."""
    return ~covariance_of(rows).reshape(len(rows.mean), -1).any(axis=1)
