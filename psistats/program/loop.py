"""Runs a tape for each block of rows, and joins the results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from psistats.backends import array_functions
from psistats.expectations.graph import N, with_rows
from psistats.program.arguments import Arguments, Results, Statistics
from psistats.program.dispatch import Dispatch
from psistats.program.formulas import Formulas
from psistats.program.tape import Tape
from psistats.rows import blocks
from psistats.system.memory import Memory

_STATISTICS = len(Statistics._fields)  # In a forward tape's results, any saved values follow them.


class Saved(NamedTuple):
    """What a forward pass leaves for the backward pass with the same arguments."""

    formulas: Formulas
    rows: int  # in a block
    blocks: list[list[Any]]  # for each block, the values of `Formulas.kept`

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for arrays in self.blocks for array in arrays)


class Consumer(NamedTuple):
    """Takes each block's results in turn, so that those for all rows never exist at once."""

    take: Callable[[slice, Results], None]
    memory: Memory  # what the consumer itself needs, which counts against the limit


class Loop(NamedTuple):
    """One pass over all rows. It is a backward pass if `run` is given upstream gradients."""

    tape: Tape
    dispatch: Dispatch
    rows: int
    saved: Saved | None  # which a forward pass fills and a backward pass reads
    consumer: Consumer | None

    def run(self, arguments: Arguments, upstream: Sequence[Any], functions: Any) -> Results:
        """``functions`` is the module `array_functions`, or a `Device`."""
        tape, count, is_backward = self.tape, len(arguments.mean), bool(upstream)
        function = tape.on_host if functions is array_functions else tape.bind(functions)
        if 0 < count == self.rows and not self.consumer:
            return Results.of(self._run_block(function, 0, arguments, upstream), is_backward)
        shapes = tape.shapes if is_backward else tape.shapes[:_STATISTICS]
        totals = [
            functions.zeros(with_rows(shape, count)) if shape and not self.consumer else None
            for shape in shapes
        ]

        upstream_nodes = tape.given[len(arguments) + 1 :]  # They follow the `Dispatch`.
        for index, block in enumerate(blocks(count, max(1, self.rows))):
            given = [
                each[block] if node and N in node.shape else each
                for each, node in zip(upstream, upstream_nodes, strict=False)
            ]
            arrays = self._run_block(function, index, arguments.cut(block), given)
            if self.consumer:
                self.consumer.take(block, Results.of(arrays, is_backward))
            else:
                _add_up(totals, shapes, arrays, block, functions)
            del arrays  # The next block needs the memory.
        return Results.of(totals, is_backward)

    def _run_block(
        self, function: Any, index: int, arguments: Arguments, upstream: Sequence[Any]
    ) -> list[Any]:
        kept = self.saved.blocks[index] if self.saved and upstream else ()
        arrays = function(*arguments, self.dispatch, *upstream, *kept)
        if self.saved and not upstream:
            self.saved.blocks.append(arrays[_STATISTICS:])
            del arrays[_STATISTICS:]
        return arrays


def _add_up(totals: Any, shapes: Any, arrays: Any, block: slice, functions: Any) -> None:
    for total, shape, array in zip(totals, shapes, arrays, strict=True):
        if total is not None:
            functions.add_to(total[block] if N in shape else total, array)
