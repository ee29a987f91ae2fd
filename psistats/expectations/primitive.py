"""The node that hands all expectations of RBFs, on the same rows, to the backend in one call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from psistats.backends import Batch, Expectation, RbfSum
from psistats.expectations.graph import Joint, N, Node, with_rows
from psistats.expectations.operands import InputNodes, Reduction, lengths, scales
from psistats.expectations.terms import Term
from psistats.rows import Rows


class Primitive(Joint):
    """Its inputs are the `Dispatch`, and then the arrays of its batch."""

    on_host = False

    def __init__(self, dispatch: Node, rows: InputNodes) -> None:
        super().__init__([dispatch])
        self._rows = Rows._make(map(self._position, rows))
        self._expectations: list[Expectation] = []
        self._typical_lengths: dict[Any, Any] = {}

    def rbf_sum(self, theta: Node, terms: Sequence[Term], Z: Node) -> RbfSum:
        """A side for `expect`."""
        plain = lengths(theta, terms, Z.shape[1])
        by_logarithm = plain.with_vjp([plain], lambda g: [g / plain])  # as backends give it
        nodes = scales(theta, [term.scale for term in terms]), by_logarithm, Z
        side = RbfSum._make(map(self._position, nodes))
        read = [np.isin(range(Z.shape[1]), list(term.columns)) for term in terms]
        self._typical_lengths[side.lengths] = np.where(read, 1.0, np.inf)
        return side

    def expect(self, left: RbfSum | None, right: RbfSum, reduction: Reduction) -> Node:
        """(K or N, I, M). A ``left`` of None is the constant 1."""
        weights, per_row = reduction
        expectation = Expectation(left, right, self._position(weights), per_row)
        if expectation not in self._expectations:
            self._expectations.append(expectation)
        points = (self.inputs[1 + side.Z].shape[0] if side else 1 for side in (left, right))
        shape = N if per_row else weights.shape[1] if weights else 1, *points
        return self.item(self._expectations.index(expectation), shape)

    def shapes(self, rows: Rows) -> tuple[Batch, list[Any]]:
        """The whole batch on these rows, as far as a backend's footprint needs it."""
        shapes = [with_rows(node.shape, len(rows.mean)) for node in self.inputs[1:]]
        known: dict[Any, Any] = dict(zip(self._rows, rows, strict=True)) | self._typical_lengths
        for at in filter(None, (each.weights for each in self._expectations)):
            known[at] = np.broadcast_to(1.0, shapes[at])
        arrays = [known[at] if at in known else np.ones(shape) for at, shape in enumerate(shapes)]
        return Batch(self._rows, self._expectations), arrays

    def forward(self, used: list[int], functions: Any) -> Callable[..., Sequence[Any]]:
        batch = Batch(self._rows, [self._expectations[index] for index in used])
        return lambda dispatch, *arrays: dispatch.backend.forward_many(
            batch, arrays, dispatch.settings
        )

    def backward(self, given: list[int], wanted: list[int], functions: Any) -> Callable[..., Any]:
        batch = Batch(self._rows, [self._expectations[index] for index in given])
        count = len(self.inputs) - 1
        # Only the kernel's parameters are never on a device.
        sides = (side for each in self._expectations for side in each[:2] if side)
        parameters = {position for side in sides for position in (side.scales, side.lengths)}
        makers = [(at - 1, np.zeros if at - 1 in parameters else functions.zeros) for at in wanted]

        def gradients(dispatch: Any, *arrays: Any) -> Sequence[Any]:
            into: list[Any] = [None] * count
            for position, zeros in makers:
                into[position] = zeros(arrays[position].shape)
            backend, settings, _ = dispatch
            backend.backward_many(batch, arrays[:count], arrays[count:], into, settings)
            return into if len(makers) == count else [into[position] for position, _ in makers]

        return gradients

    def _position(self, node: Node | None) -> Any:
        if node is None:
            return None
        node = node.packed() if N in node.shape else node
        if node not in self.inputs:
            self.inputs.append(node)
        return self.inputs.index(node) - 1
