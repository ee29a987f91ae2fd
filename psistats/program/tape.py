"""Writes a graph of expressions out as one Python function, so that a run only has to call it."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from psistats.backends import array_functions
from psistats.expectations.graph import Joint, N, Node, in_order, memory_of
from psistats.system.memory import BLOCK_BYTES, Budget, Memory

_VIEWS = (None, "constant", "same", "packed", "take", "reshape", "transpose")


class Tape:
    """Computes ``results`` from ``given``, and lets go of each other array after its last use.

    Each result is a new C-ordered array. Either list may hold None.
    """

    def __init__(self, given: Sequence[Node | None], results: Sequence[Node | None]) -> None:
        self.given = given
        self.shapes: list[Any] = [node and node.shape for node in results]
        self.results = memory_of(*filter(None, self.shapes))
        own = [node and _own(node, [*given, *results[:at]]) for at, node in enumerate(results)]
        order = in_order(filter(None, own), filter(None, given))
        self.items = [node for node in order if node.function == "item"]
        self.joints = [node for node in order if isinstance(node, Joint)]
        self.on_host_only = any(
            node.on_host if isinstance(node, Joint) else callable(node.function) and N in node.shape
            for node in order
        )
        self.uses_blas = self.on_host_only or any(node.function == "einsum" for node in order)

        names = {node: f"given{index}" for index, node in enumerate(given) if node}
        self._constants: dict[str, Any] = {}
        self._steps: dict[Node, list[Node]] = {}  # and the arrays that each makes
        for index, node in enumerate(order):
            names[node] = names[node.inputs[0]] if node.function == "same" else f"array{index}"
            if node.function == "constant":
                self._constants[names[node]] = node.settings[0]
            elif node.function == "item":
                bisect.insort(self._steps[node.inputs[0]], node, key=lambda item: item.settings)
            elif node.function != "same":
                self._steps[node] = [] if isinstance(node, Joint) else [node]
        self._code = compile(self._write(names, own), "<psistats tape>", "exec")
        self.on_host = self.bind(array_functions)

    def bind(self, functions: Any) -> Callable[..., list[Any]]:
        """Returns the tape as a function that uses the host's array functions, or a GPU's."""
        namespace = dict(self._constants)
        for index, (node, made) in enumerate(self._steps.items()):
            namespace[f"step{index}"] = _function(node, made, functions)
        exec(self._code, namespace)
        return namespace["run"]

    def _write(self, names: dict[Node, str], results: list[Node | None]) -> str:
        """The function's source. Sets `memory`, a bound on all its arrays but the results."""
        returned = [names[node] if node else "None" for node in results]
        last_use = {names[each]: step for step in self._steps for each in step.inputs}
        lines = []
        expiring: dict[Node, list[Node]] = defaultdict(list)
        alive = self.memory = Memory()
        for index, (step, made) in enumerate(self._steps.items()):
            targets = ", ".join(names[each] for each in made) + "," * isinstance(step, Joint)
            operands = ", ".join(names[each] for each in step.inputs)
            lines.append(f"{targets} = step{index}({operands})")
            for node in (each for each in made if names[each] not in returned):
                alive = alive.plus(memory_of(node.shape))
                expiring[last_use[names[node]]].append(node)
            scratch = step.scratch if isinstance(step, Joint) else Memory()
            if step.function == "einsum":  # which may copy its operands and its result into order
                scratch = memory_of(step.shape, *(each.shape for each in step.inputs))
            self.memory = Memory(*map(max, self.memory, alive.plus(scratch)))
            alive = alive.plus(memory_of(*(node.shape for node in expiring[step])), -1)
            lines += [f"del {names[node]}" for node in expiring[step]]
        lines.append(f"return [{', '.join(returned)}]")
        given = ", ".join(f"given{index}" for index in range(len(self.given)))
        return "\n    ".join([f"def run({given}):", *lines])


class Demand(NamedTuple):
    """The memory of the larger of two passes. Both take the same blocks, so as to share values."""

    at_once: Memory  # if all rows are one block, whose results are the call's
    in_blocks: Memory
    consumed: Memory  # if a consumer takes the results, and so holds the upstream gradients too
    most_rows: int

    @classmethod
    def of(cls, forward: Tape, backward: Tape) -> "Demand":
        values, gradients = (tape.memory.plus(tape.results) for tape in (forward, backward))
        held = gradients.plus(Memory(forward.results.fixed))
        pairs = (forward.memory, backward.memory), (values, gradients), (values, held)
        rows = min((joint.most_rows for joint in forward.joints), default=2**62)
        return cls._make([*(Memory(*map(max, *pair)) for pair in pairs), rows])

    def shared_with(self, caller: Memory) -> "Demand":
        """The demand when a consumer takes the results, and needs ``caller`` for itself."""
        both = self.consumed.plus(caller)
        return Demand(both, both, both, self.most_rows)

    def bytes(self, rows: int, count: int) -> int:
        return (self.at_once if rows == count else self.in_blocks).total(rows)

    def default_rows(self, count: int) -> int:
        if count <= self.most_rows and count * self.at_once.per_row <= BLOCK_BYTES:
            return count
        most = Budget().rows(max(1, self.in_blocks.per_row), max(BLOCK_BYTES, self.in_blocks.fixed))
        return max(1, min(count, self.most_rows, most))


def _function(node: Node, made: list[Node], functions: Any) -> Callable[..., Any]:
    if isinstance(node, Joint):
        on_host = node.on_host
        function = node.forward([item.settings[0] for item in made], functions)
    else:
        on_host = callable(node.function)
        function = node.function if on_host else getattr(functions, node.function)
        settings = [np.array(each) if isinstance(each, list) else each for each in node.settings]
        function = functools.partial(function, *settings) if settings else function
    if on_host and functions is not array_functions:
        return lambda *arrays: function(*map(functions.to_host, arrays))
    return function


def _own(node: Node, others: list[Node | None]) -> Node:
    """The same value in a C-ordered array that shares no memory with the ``others``."""
    if node.function in _VIEWS or node in others:
        return node.broadcast(*node.shape)
    return node if len(node.shape) == 1 or node.function == "item" else node.packed()
