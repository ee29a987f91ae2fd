"""Expressions over arrays. A formula is written once, forward, and its gradient follows from it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from psistats.backends.base import Order
from psistats.system.memory import Memory, floats

N = -1  # in a shape: the number of rows, which is known only when a program runs
_TYPICAL_ROWS = 1000

Shape = tuple[int, ...]
Vjp = Callable[[Any], Sequence["Node | None"]]  # from the gradient for a node, those for its inputs


def with_rows(shape: Shape, count: int) -> Shape:
    return tuple(count if size == N else size for size in shape)


def memory_of(*shapes: Shape) -> Memory:
    """The bytes that float64 arrays of these shapes take."""
    sizes = [floats(math.prod(shape)) for shape in shapes]  # N makes a size negative.
    return Memory(sum(size for size in sizes if size > 0), -sum(size for size in sizes if size < 0))


class Node:
    """An array: ``function(*settings, *inputs)``.

    A function given by name is one of `psistats.backends.array_functions`, and so runs wherever its
    inputs are. Any other runs on the host. With no function the node is an input of the graph.

    A function with no ``vjp`` may serve only where no gradient reaches it: `differentiate` raises
    otherwise. To stop a gradient on purpose, a ``vjp`` returns None for that input.
    """

    def __init__(
        self,
        graph: "Graph",
        shape: Shape,
        function: Any = None,
        inputs: Sequence["Node"] = (),
        settings: tuple[Any, ...] = (),
        vjp: Vjp | None = None,
    ) -> None:
        self.graph, self.shape, self.function = graph, shape, function
        self.inputs, self.settings, self.vjp = list(inputs), settings, vjp

    def apply(
        self,
        shape: Shape,
        function: Any,
        *settings: Any,
        to: Sequence["Node"] = (),
        vjp: Any = None,
    ) -> "Node":
        """The function of this node and those in ``to``. Equal expressions are one node."""
        key = function, repr(settings), self, *to
        if key not in self.graph.nodes:
            self.graph.nodes[key] = Node(self.graph, shape, function, (self, *to), settings, vjp)
        return self.graph.nodes[key]

    def __add__(self, other: "Node") -> "Node":
        return self.elementwise("add", other, lambda g: (g.sum_to(self), g.sum_to(other)))

    def __mul__(self, factor: "Node | float") -> "Node":
        other = factor if isinstance(factor, Node) else self.graph.constant([factor])
        return self.elementwise(
            "multiply", other, lambda g: ((g * other).sum_to(self), (g * self).sum_to(other))
        )

    def __truediv__(self, other: "Node") -> "Node":
        def vjp(g: Node) -> tuple[Node, Node]:
            share = g / other
            return share.sum_to(self), (share * (self / other)).sum_to(other) * -1.0

        return self.elementwise("divide", other, vjp)

    def elementwise(self, function: str, other: "Node", vjp: Vjp | None = None) -> "Node":
        """Applies a function of two arrays entry by entry, with NumPy's broadcasting."""
        pairs = itertools.zip_longest(self.shape[::-1], other.shape[::-1], fillvalue=1)
        shape = tuple(a if b == 1 else b for a, b in pairs)[::-1]
        return self.apply(shape, function, to=[other], vjp=vjp)

    def with_vjp(self, inputs: Sequence["Node"], vjp: Vjp) -> "Node":
        """Gives the same value a gradient of its own, where the automatic one loses digits."""
        return self.apply(self.shape, "same", to=inputs, vjp=lambda g: (None, *vjp(g)))

    @property
    def T(self) -> "Node":
        """Exchanges the last two axes."""
        shape = (*self.shape[:-2], *self.shape[:-3:-1])
        return self.apply(shape, "transpose", vjp=lambda g: [g.T])

    def reshape(self, *shape: int) -> "Node":
        if shape == self.shape:
            return self
        return self.apply(shape, "reshape", shape, vjp=lambda g: [g.reshape(*self.shape)])

    def take(self, columns: Sequence[int]) -> "Node":
        """Takes entries of the last axis, which must be distinct."""
        *others, size = self.shape
        if list(columns) == list(range(size)):
            return self
        shape = (*others, len(columns))
        return self.apply(shape, "take", _key(columns), vjp=lambda g: [g.scatter(columns, size)])

    def scatter(self, columns: Sequence[int], size: int) -> "Node":
        """The adjoint of `take`."""
        if len(set(columns)) < len(columns):
            raise NotImplementedError(f"columns {list(columns)} repeat, so some would be dropped")
        shape = (*self.shape[:-1], size)
        return self.apply(shape, "scatter", _key(columns), size, vjp=lambda g: [g.take(columns)])

    def append(self, other: "Node") -> "Node":
        """Concatenates along the last axis, and broadcasts the others."""
        own, size = self.shape[-1], self.shape[-1] + other.shape[-1]
        return self.scatter(range(own), size) + other.scatter(range(own, size), size)

    def broadcast(self, *shape: int) -> "Node":
        """Gives a new array, even if this one has that shape already."""
        rows = self.graph.rows
        return self.apply(
            shape, "broadcast", shape, to=[rows], vjp=lambda g: (g.sum_to(self), None)
        )

    def sum_to(self, like: "Node") -> "Node":
        """The adjoint of broadcasting ``like``."""
        padded = (1,) * (len(self.shape) - len(like.shape)) + like.shape
        axes = tuple(axis for axis, size in enumerate(padded) if size != self.shape[axis])
        if not axes:
            return self.reshape(*like.shape)
        return self.apply(
            like.shape, "sum_to", axes, like.shape, vjp=lambda g: [g.broadcast(*self.shape)]
        )

    def packed(self) -> "Node":
        """Gives the same array in C order."""
        return self.apply(self.shape, "packed", vjp=lambda g: [g]) if self.function else self


class Joint(Node):
    """One call that gives several arrays, of which it computes only those that are used."""

    on_host = True  # whether it needs its inputs there
    scratch = Memory()  # beyond its inputs and results, in either pass
    most_rows = 2**62  # Larger blocks would only be slower.

    def __init__(self, inputs: Sequence[Node]) -> None:
        super().__init__(inputs[0].graph, (), "joint", inputs, vjp=self._vjp)
        self._adjoint: _Adjoint | None = None

    def item(self, index: int, shape: Shape) -> Node:
        return self.apply(shape, "item", index)

    def forward(self, used: list[int], functions: Any) -> Callable[..., Sequence[Any]]:
        """Returns a function from the inputs to the ``used`` items, whose indices ascend."""
        raise NotImplementedError

    def backward(self, given: list[int], wanted: list[int], functions: Any) -> Callable[..., Any]:
        """Returns a function: (inputs, ``given`` items' gradients) -> ``wanted`` gradients."""
        raise NotImplementedError

    def fuse(self) -> None:
        """Makes the backward call give the values too, unless its upstream depends on them.

        In that call's ``wanted``, the values are then numbered after the inputs.
        """
        if (adjoint := self._adjoint) and self not in in_order(adjoint.inputs):
            for place, (index, gradient) in enumerate(adjoint.gradients.items(), len(self.inputs)):
                item = self.item(index, gradient.shape)
                item.inputs, item.settings = [adjoint], (place,)

    def _vjp(self, gradients: dict[int, Node]) -> list[Node]:
        self._adjoint = adjoint = _Adjoint(self, gradients)
        return [adjoint.item(index, node.shape) for index, node in enumerate(self.inputs)]


class _Adjoint(Joint):
    def __init__(self, of: Joint, gradients: dict[int, Node]) -> None:
        super().__init__([*of.inputs, *gradients.values()])
        self.on_host, self.scratch, self.most_rows = of.on_host, of.scratch, of.most_rows
        self.gradients, self._backward = gradients, functools.partial(of.backward, list(gradients))

    def forward(self, used: list[int], functions: Any) -> Callable[..., Sequence[Any]]:
        return self._backward(used, functions)


class Graph:
    """The nodes of one program. ``orders`` are the tuner's, for `einsum`."""

    def __init__(self, columns: int, orders: Mapping[str, Order]) -> None:
        self.nodes: dict[Any, Node] = {}
        self.rows = Node(self, (N, columns))  # the inputs' means, whose length is N
        self.contractions: dict[str, tuple[Shape, ...]] = {}  # that have a choice of order
        self._orders = orders

    def constant(self, value: Any) -> Node:
        array = np.array(value, dtype=np.float64)
        node = Node(self, array.shape, "constant", settings=(array,))
        return self.nodes.setdefault((array.shape, array.tobytes()), node)

    def einsum(self, subscripts: str, *operands: Node) -> Node:
        """Contracts two operands at a time. Every axis must be in the result or two operands."""
        inputs, output = subscripts.split("->")
        waiting = list(zip(inputs.split(","), operands, strict=True))
        order: Any = [(0, 1)]
        if len(operands) > 2:
            self.contractions[subscripts] = tuple(operand.shape for operand in operands)
            cheapest = _cheapest_order(subscripts, self.contractions[subscripts])
            order = self._orders.get(subscripts, cheapest)
        for step in order:
            (axes, node), *taken = (waiting.pop(index) for index in sorted(step, reverse=True))
            while taken:
                other_axes, other = taken.pop()
                later = output + "".join(each for each, _ in waiting + taken)
                kept = "".join(sorted(set(axes + other_axes) & set(later), key=_rows_first(later)))
                axes, node = kept, _contract(axes, node, other_axes, other, kept)
            waiting.append((axes, node))
        return waiting[0][1]


def in_order(results: Iterable[Node], known: Iterable[Node] = ()) -> list[Node]:
    """The nodes that the results need beyond those known, each after its inputs."""
    order, seen = [], set(known)
    stack = [(node, False) for node in reversed(list(results))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((each, False) for each in reversed(node.inputs))]
    return order


def differentiate(upstream: Mapping[Node, Node]) -> dict[Node, Any]:
    """The gradient of the sum of ``sum(upstream[result] * result)``, for each node with one."""
    gradients: dict[Node, Any] = dict(upstream)
    for node in reversed(in_order(upstream)):
        if node not in gradients or not node.inputs:
            continue
        if node.function == "item":
            gradients.setdefault(node.inputs[0], {})[node.settings[0]] = gradients[node]
        elif node.vjp is None:
            raise NotImplementedError(f"a gradient reaches {node.function!r}, which has no vjp")
        else:
            for each, gradient in zip(node.inputs, node.vjp(gradients[node]), strict=True):
                if gradient:
                    gradients[each] = gradients[each] + gradient if each in gradients else gradient
    return gradients


@functools.lru_cache(maxsize=256)
def _cheapest_order(subscripts: str, shapes: tuple[Shape, ...]) -> Order:
    """The search is slow, and the pairs of a long sum all ask for the same one."""
    dummies = (np.broadcast_to(0.0, with_rows(shape, _TYPICAL_ROWS)) for shape in shapes)
    return tuple(np.einsum_path(subscripts, *dummies, optimize=("optimal", 2**62))[0][1:])


def _contract(left_axes: str, left: Node, right_axes: str, right: Node, axes: str) -> Node:
    sizes = dict(zip(left_axes + right_axes, left.shape + right.shape, strict=True))

    def vjp(g: Node) -> tuple[Node, Node]:
        dleft = _contract(axes, g, right_axes, right, left_axes)
        return dleft, _contract(axes, g, left_axes, left, right_axes)

    shape = tuple(sizes[axis] for axis in axes)
    return left.apply(shape, "einsum", f"{left_axes},{right_axes}->{axes}", to=[right], vjp=vjp)


def _rows_first(axes: str) -> Callable[[str], int]:
    return ("n" + axes).index


def _key(columns: Sequence[int]) -> slice | list[int]:
    """Returns a slice if the columns are consecutive, because a slice needs no copy."""
    run = range(columns[0], columns[-1] + 1)
    return slice(run.start, run.stop) if list(columns) == list(run) else list(columns)
