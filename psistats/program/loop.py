"""The one loop over blocks of rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from psistats.backends import array_functions
from psistats.expectations.graph import N, with_rows
from psistats.program.arguments import Arguments, Statistics
from psistats.program.dispatch import Dispatch
from psistats.program.formulas import Formulas
from psistats.program.tape import Tape
from psistats.rows import blocks
from psistats.system.memory import Memory


class Saved(NamedTuple):
    """What a forward pass leaves for the backward pass with the same arguments."""

    formulas: Formulas
    rows: int  # in a block
    blocks: list[list[Any]]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for arrays in self.blocks for array in arrays)


class Consumer(NamedTuple):
    """Takes each block's results in turn, so that those for all rows never exist at once."""

    take: Callable[[slice, list[Any]], None]
    memory: Memory  # its own, which counts against the limit

    def after(self, move: Callable[[Any], Any]) -> "Consumer":
        """The same consumer, which is given ``move`` of each result."""
        return self._replace(take=lambda block, results: self.take(block, [*map(move, results)]))


class Loop(NamedTuple):
    """A tape, run for each block of rows. What is summed over rows is summed over blocks."""

    tape: Tape
    dispatch: Dispatch
    rows: int
    saved: Saved | None  # which a forward pass fills and a backward pass reads
    consumer: Consumer | None

    def run(self, arguments: Arguments, upstream: Sequence[Any], functions: Any) -> list[Any]:
        tape, count = self.tape, len(arguments.mean)
        function = tape.on_host if functions is array_functions else tape.bind(functions)
        if 0 < count == self.rows and not self.consumer:
            return self._run_block(
                0, [*arguments, self.dispatch, *upstream], bool(upstream), function
            )
        shapes = tape.shapes if upstream else tape.shapes[: len(Statistics._fields)]
        totals = [
            functions.zeros(with_rows(shape, count)) if shape and not self.consumer else None
            for shape in shapes
        ]

        def add_up(block: slice, results: list[Any]) -> None:
            for total, shape, result in zip(totals, shapes, results, strict=True):
                if total is not None:
                    functions.add_to(total[block] if N in shape else total, result)

        take = self.consumer.take if self.consumer else add_up
        for index, block in enumerate(blocks(count, max(1, self.rows))):
            given = [
                each[block] if node and N in node.shape else each
                for each, node in zip(upstream, tape.given[len(arguments) + 1 :], strict=False)
            ]
            values = [*arguments.cut(block), self.dispatch, *given]
            take(block, self._run_block(index, values, bool(upstream), function))
        return totals

    def _run_block(
        self, index: int, values: list[Any], is_backward: bool, function: Any
    ) -> list[Any]:
        if self.saved and is_backward:
            values += self.saved.blocks[index]
        results = function(*values)
        if self.saved and not is_backward:
            self.saved.blocks.append(results[len(Statistics._fields) :])
            del results[len(Statistics._fields) :]
        return results
