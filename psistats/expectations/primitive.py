"""The node that hands all expectations of RBFs, on the same rows, to the backend in one call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.backends import Batch, Expectation, RbfSum
from psistats.expectations.graph import Joint, N, Node, with_rows
from psistats.expectations.operands import InputNodes, Reduction, lengths, scales
from psistats.expectations.terms import Term
from psistats.rows import Rows


class Primitive(Joint):
    """The node's inputs are the `Dispatch`, and then the arrays that its batch refers to.

    With ``is_covariance`` it gives covariances in the place of expectations.
    """

    on_host = False

    def __init__(self, dispatch: Node, is_covariance: bool, rows: InputNodes) -> None:
        super().__init__([dispatch])
        self._is_covariance = is_covariance
        self._rows = Rows._make(map(self._position, rows))
        self._expectations: list[Expectation] = []

    def rbf_sum(self, theta: Node, terms: Sequence[Term], Z: Node) -> RbfSum:
        """Adds a sum of RBFs to the batch, to be one side of an expectation."""
        plain = lengths(theta, terms, Z.shape[1])
        by_logarithm = plain.with_vjp([plain], lambda g: [g / plain])  # as backends give it
        nodes = scales(theta, [term.scale for term in terms]), by_logarithm, Z
        return RbfSum._make(map(self._position, nodes))

    def expect(self, left: RbfSum | None, right: RbfSum, reduction: Reduction) -> Node:
        """Returns E[left right], (K or N, I, M). A ``left`` of None is the constant 1."""
        weights, per_row = reduction.weights, reduction.per_row
        expectation = Expectation(left, right, self._position(weights), per_row)
        if expectation not in self._expectations:
            self._expectations.append(expectation)
        points = (self.inputs[1 + side.Z].shape[0] if side else 1 for side in (left, right))
        shape = N if per_row else weights.shape[1] if weights else 1, *points
        return self.item(self._expectations.index(expectation), shape)

    def outline(self, rows: Rows, known: Mapping[Node, Array]) -> tuple[Batch, list[Any]]:
        """The whole batch on these rows, for a plan. Unknown weights have only their shapes."""
        given: dict[Any, Any] = dict(zip(self._rows, rows, strict=True))
        arrays = []
        for at, node in enumerate(self.inputs[1:]):
            ones = np.broadcast_to(1.0, with_rows(node.shape, len(rows.mean)))
            arrays.append(given.get(at, known.get(node, ones)))
        return Batch(self._rows, self._expectations, self._is_covariance), arrays

    def forward(self, used: list[int], functions: Any) -> Callable[..., Sequence[Any]]:
        batch = self._batch(used)
        return lambda dispatch, *arrays: dispatch.backend_for(batch).forward_many(
            batch, arrays, dispatch.settings
        )

    def backward(self, given: list[int], wanted: list[int], functions: Any) -> Callable[..., Any]:
        batch = self._batch(given)
        count = len(self.inputs) - 1
        values = [at - 1 - count for at in wanted if at > count]  # see `Joint.fuse`
        wanted = wanted[: len(wanted) - len(values)]
        # Only the kernel's parameters are never on a device.
        sides = (side for each in self._expectations for side in (each.left, each.right) if side)
        parameters = {position for side in sides for position in (side.scales, side.lengths)}
        makers = [(at - 1, np.zeros if at - 1 in parameters else functions.zeros) for at in wanted]

        def gradients(dispatch: Any, *arrays: Any) -> Sequence[Any]:
            into: list[Any] = [None] * count
            for position, zeros in makers:
                into[position] = zeros(arrays[position].shape)
            backend, settings = dispatch.backend_for(batch), dispatch.settings
            if values:
                found = backend.single_pass_many(
                    batch, arrays[:count], arrays[count:], into, settings
                )
                return [into[position] for position, _ in makers] + [found[at] for at in values]
            backend.backward_many(batch, arrays[:count], arrays[count:], into, settings)
            return into if len(makers) == count else [into[position] for position, _ in makers]

        return gradients

    def _batch(self, items: list[int]) -> Batch:
        return Batch(self._rows, [self._expectations[item] for item in items], self._is_covariance)

    def _position(self, node: Node | None) -> Any:
        if node is None:
            return None
        node = node.packed() if N in node.shape else node
        if node not in self.inputs:
            self.inputs.append(node)
        return self.inputs.index(node) - 1
