"""Weighting a Gaussian by an RBF tilts its mean towards that RBF's centre:

    E[x_q k(x, z_m)] = psi1[n, m] * sum over c of coefficients[n, q, c] * basis[m, q, c]

So the coefficients serve as row weights of psi1, and the backend's primitive does the rest.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.expectations.graph import Joint, N, Node
from psistats.expectations.operands import InputNodes
from psistats.system.memory import Memory, floats


class Tilt(NamedTuple):
    columns: list[int]
    rows: InputNodes  # whose psi1 it multiplies
    coefficients: Node  # (N, columns, C)
    basis: Node  # (M, columns, C)


def tilts(
    rows: InputNodes, columns: list[int], seen: list[int], lengths: Node, Z: Node, centred: bool
) -> Iterator[Tilt]:
    """Yields the tilts of ``columns`` by an RBF that reads ``seen`` and has ``lengths`` (Q,).

    With ``centred`` they are those of x - E x.
    """
    graph, points = Z.graph, Z.shape[0]
    one = graph.constant([1.0])
    if rows.are_correlated:  # The tilted mean is mean + gain (z - mean), as in a Kalman filter.
        gain = _gain(rows.variance, lengths, columns, seen)
        moved = graph.einsum("nqr,nr->nq", gain, rows.mean.take(seen))
        offset = moved * -1.0 if centred else rows.mean.take(columns) + moved * -1.0
        basis = one.append(Z.take(seen)).reshape(points, 1, 1 + len(seen))
        basis = basis.broadcast(points, len(columns), 1 + len(seen))
        yield Tilt(columns, rows, offset.reshape(N, len(columns), 1).append(gain), basis)
        return
    # Of a spike-and-slab column only the slab counts: its probability times psi1 given the slab.
    for group in ([column] for column in columns) if rows.probability else [columns]:
        of_mean, of_z = mixing_weights(rows.variance.take(group), lengths.take(group))
        mean, tilted = rows.mean.take(group), rows
        parts = [(of_z * -1.0 if centred else of_mean) * mean, of_z]
        if rows.probability:
            on, is_this = rows.probability.take(group), np.arange(Z.shape[1]) == group[0]
            parts, given_off = (
                [part * on for part in parts],
                rows.probability * graph.constant(~is_this),
            )
            tilted = rows._replace(probability=given_off + graph.constant(is_this))
            if centred:  # The switch adds on (1 - on) mean (psi1 given the slab - given the spike).
                switch = on * (one + on * -1.0) * mean
                parts[0] += switch
                spike, basis = rows._replace(probability=given_off), one.broadcast(points, 1, 1)
                yield Tilt(group, spike, switch.reshape(N, 1, 1) * -1.0, basis)
        offset, gain = (part.reshape(N, len(group), 1) for part in parts)
        basis = one.append(Z.take(group).reshape(points, len(group), 1))
        yield Tilt(group, tilted, offset.append(gain), basis)


def mixing_weights(variance: Node, length: Node) -> tuple[Node, Node]:
    """The tilted mean is (length² mean + variance z) / (length² + variance). Gives both weights."""
    finite = length.apply(length.shape, _finite)
    width = variance.elementwise("width", finite)
    of_mean, of_z = (finite / width) * (finite / width), variance / width / width

    def vjp(dweight: Node) -> tuple[Node, Node]:
        scaled = dweight * of_mean
        return scaled / width / width, (scaled * of_z).sum_to(length) * -2.0 / finite

    of_z_with_vjp = of_z.with_vjp([variance, length], vjp)
    return of_mean.with_vjp([of_z_with_vjp], lambda g: [g * -1.0]), of_z_with_vjp


def _finite(lengths: Array) -> Array:
    return np.minimum(np.maximum(np.abs(lengths), 5e-324), 1e300)


def _gain(covariance: Node, lengths: Node, columns: list[int], seen: list[int]) -> Node:
    """Returns the (``columns``, ``seen``) block of covariance (covariance + length²)⁻¹."""
    both, size = sorted({*seen, *columns}), lengths.shape[0]
    down, across = ([both.index(column) for column in each] for each in (columns, seen))
    white = _Whitening(_block(covariance, both, both), lengths.take(both))
    square, line = (N, len(both), len(both)), (N, len(both))
    gain = _block(white.item(0, square), down, across)
    precision = _block(white.item(1, square), across, across)
    width, height = (white.item(at, line).take(across).reshape(N, 1, len(seen)) for at in (2, 3))

    def vjp(dgain: Node) -> tuple[Node, Node]:
        dscaled = gain.graph.einsum("nqr,nrs->nqs", dgain / width, precision)
        dcross = dscaled / width
        djoint = gain.graph.einsum("nqr,nqs->nrs", gain, dcross) * -1.0
        whole = (dcross.T.scatter(columns, size) + djoint.T.scatter(seen, size)).T.scatter(
            seen, size
        )
        dlengths = (height * gain * dscaled).sum_to(lengths.take(seen)) * -2.0
        return (whole + whole.T) * 0.5, dlengths.scatter(seen, size)

    return gain.with_vjp([covariance, lengths], vjp)


def _block(matrices: Node, down: list[int], across: list[int]) -> Node:
    return matrices.T.take(down).T.take(across)


class _Whitening(Joint):
    """Its items are the gain, precision, width and height from the array function ``whiten``."""

    on_host = False

    def __init__(self, covariance: Node, lengths: Node) -> None:
        super().__init__([covariance, lengths])
        self.scratch = Memory(0, floats(20 * lengths.shape[0] ** 2))

    def forward(self, used: list[int], functions: Any) -> Callable[..., Sequence[Any]]:
        return lambda *arrays: [
            each for at, each in enumerate(functions.whiten(*arrays)) if at in used
        ]
