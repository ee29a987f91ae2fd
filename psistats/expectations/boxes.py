"""The two expectations under uniform inputs that are not those of RBFs alone."""

from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.backends.intervals import Interval, log_double_mean
from psistats.expectations.graph import Joint, N, Node
from psistats.expectations.harmonics import exp
from psistats.expectations.operands import InputNodes
from psistats.system.memory import Memory, floats


def tilted_means(
    rows: InputNodes, columns: list[int], seen: list[int], lengths: Node, Z: Node, centred: bool
) -> Node | None:
    """(N, M or 1, columns): the means of x, weighted by an RBF that reads ``seen``.

    With ``centred`` they are those of x - E x, and None stands for 0.
    """
    means = None if centred else rows.mean.take(columns).reshape(N, 1, len(columns))
    if not (tilted := [column for column in columns if column in seen]):
        return means
    length, shape = lengths.take(tilted), (N, 1, len(tilted))
    d = (rows.mean.take(tilted).reshape(*shape) + Z.take(tilted) * -1.0) / length
    b = rows.variance.take(tilted).reshape(*shape) * 3.0 / length / length
    shifts = _Shift(d, b.broadcast(*d.shape)).item(0, d.shape) * length
    shifts = shifts.scatter([columns.index(column) for column in tilted], len(columns))
    return shifts + means if means else shifts


def double_mean(rows: InputNodes, seen: list[int], lengths: Node) -> Node:
    """(N,): E k(x, x') for independent points of a box, and a unit RBF that reads ``seen``."""
    length = lengths.take(seen)
    b = rows.variance.take(seen) * 3.0 / length / length
    logs = b.apply(b.shape, log_double_mean, vjp=lambda g: [g * b.apply(b.shape, _double_slope)])
    return exp(b.graph.einsum("nq,q->n", logs, b.graph.constant([1.0] * len(seen))))


def _double_slope(b: Array) -> Array:
    return log_double_mean(b, is_slope=True)


class _Shift(Joint):
    """`Interval.shift`, entry by entry."""

    def __init__(self, d: Node, b: Node) -> None:
        super().__init__([d, b])
        self.scratch = Memory(0, floats(60 * d.shape[1] * d.shape[2]))

    def forward(self, used: list[int], functions: Any) -> Any:
        return lambda d, b: [Interval(d, b).shift()]

    def backward(self, given: list[int], wanted: list[int], functions: Any) -> Any:
        def gradients(d: Array, b: Array, upstream: Array) -> list[Array]:
            slopes = Interval(d, b).shift_slopes()
            return [np.where(upstream == 0, 0.0, upstream * slopes[index]) for index in wanted]

        return gradients
