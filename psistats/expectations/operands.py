"""What the rules compute with: the nodes for parameters, input moments and sums over rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.expectations.graph import N, Node
from psistats.expectations.terms import Slots, Term


class Reduction(NamedTuple):
    """Says whether a statistic's rows are added into K weighted sums, or weighted and kept."""

    weights: Node | None = None  # (N, K); None is one column of ones
    per_row: bool = True

    def contract(self, subscripts: str, *operands: Node) -> Node:
        """An einsum over rows, whose ``subscripts`` leave the first axis of the result out."""
        graph, (inputs, output) = operands[0].graph, subscripts.split("->")
        if not self.per_row:
            weights = self.weights or graph.constant([1.0]).broadcast(N, 1)
            return graph.einsum(f"{inputs},nk->k{output}", *operands, weights)
        if self.weights:
            return graph.einsum(f"{inputs},n->n{output}", *operands, self.weights.reshape(N))
        return graph.einsum(f"{inputs}->n{output}", *operands) if "," in inputs else operands[0]

    def apply(self, values: Node) -> Node:
        """Reduces values of shape (N or 1, I, J)."""
        if values.shape[0] != N and self != PER_ROW:
            values = values.broadcast(N, *values.shape[1:])
        return self.contract("nij->ij", values)


PER_ROW = Reduction()


class InputNodes(NamedTuple):
    """`psistats.rows.Rows`, as nodes."""

    mean: Node
    variance: Node
    probability: Node | None

    @property
    def are_correlated(self) -> bool:
        return len(self.variance.shape) == 3

    def means(self, columns: Sequence[int]) -> Node:
        """Returns E x, (N, columns), with the spike counted in."""
        mean = self.mean.take(columns)
        return mean * self.probability.take(columns) if self.probability else mean

    def variances(self, columns: Sequence[int]) -> Node:
        """Returns var x, (N, columns), with the spike counted in."""
        if self.are_correlated:
            size = self.mean.shape[1]
            return self.variance.reshape(N, size * size).take([q * size + q for q in columns])
        if not self.probability:
            return self.variance.take(columns)
        mean, on = self.mean.take(columns), self.probability.take(columns)
        off = on * -1.0 + on.graph.constant([1.0])
        return on * (self.variance.take(columns) + off * mean * mean)

    def covariances(self, down: Sequence[int], across: Sequence[int]) -> Node:
        """Returns a block of cov x. Reading both triangles keeps the gradient symmetric."""
        whole = self.variance + self.variance.T
        return whole.T.take(down).T.take(across) * 0.5


class BoxNodes(InputNodes):
    """`psistats.rows.Boxes`, as nodes."""

    __slots__ = ()


def look_up(theta: Node, slots: Any, absent: float = 1.0) -> Node:
    """Entries of theta, in the shape of ``slots``, where -1 stands for the number ``absent``."""
    index, size = np.array(slots), theta.shape[0]
    if index.max() < 0:
        return theta.graph.constant(np.full(index.shape, absent))
    has_gaps, flat = index.min() < 0, index.ravel() % (size + 1)

    def entries(theta: Array) -> Array:
        return (np.append(theta, absent) if has_gaps else theta)[index]

    def add_up(gradient: Array) -> Any:
        total = np.bincount(flat, gradient.ravel(), size)
        return total[:size] if has_gaps else total

    node = Node(
        theta.graph, index.shape, entries, [theta], vjp=lambda g: [g.apply((size,), add_up)]
    )
    return theta.graph.nodes.setdefault((theta, index.shape, flat.tobytes(), absent), node)


def scales(theta: Node, slots: Sequence[Slots]) -> Node:
    """Returns each term's scale, (T,), which is the product of its entries of theta."""
    factors = range(max(1, *map(len, slots)))
    first, *others = (
        look_up(theta, [each[k] if k < len(each) else -1 for each in slots]) for k in factors
    )
    for factor in others:
        first *= factor
    return first


def lengths(theta: Node, terms: Sequence[Term], columns: int) -> Node:
    """Returns the lengthscales (T, Q) of products of RBFs, whose inverse squares add."""
    layers = [np.full((len(terms), columns), -1)]
    for index, term in enumerate(terms):
        for column, slot in term.parameters:
            if layers[-1][index, column] >= 0:
                layers.append(np.full((len(terms), columns), -1))
            next(layer for layer in layers if layer[index, column] < 0)[index, column] = slot
    if len(layers) == 1:
        return look_up(theta, layers[0], np.inf)
    own = look_up(theta, layers, np.inf)
    return own.apply(
        own.shape[1:], _joint, vjp=lambda g: [own.apply(own.shape, _joint_vjp, to=[g])]
    )


def _joint(lengths: Array) -> Array:
    """Returns (sum of lengths⁻²)^(-1/2) over the first axis, without overflow."""
    shortest = np.abs(lengths).min(axis=0)
    return np.where(np.isinf(shortest), np.inf, shortest / np.hypot.reduce(shortest / lengths))


def _joint_vjp(lengths: Array, gradient: Array) -> Array:
    return np.where(gradient == 0, 0.0, gradient * (_joint(lengths) / lengths) ** 3)
