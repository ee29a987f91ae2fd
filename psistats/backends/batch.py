"""Many expectations on the same rows, described once so that a backend can prepare for them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from psistats.arrays import Array
from psistats.rows import Rows

Arrays = Sequence[Array]
Targets = Sequence[Array | None]  # Gradients are added to these. None marks one that is not wanted.


class RbfSum(NamedTuple):
    """The sum over t of ``scales[t] * RBF(lengths[t])``, at each point of ``Z``."""

    scales: Any  # (T,)
    lengths: Any  # (T, Q), infinite where a term ignores a column
    Z: Any  # (M, Q)


class Expectation(NamedTuple):
    """A `Problem` for two sums of RBFs, each with its own points: (K or N, I, M)."""

    left: RbfSum | None  # None is the constant 1
    right: RbfSum  # the very same object as `left` makes the result symmetric
    weights: Any = None  # (N, K); None is one column of ones
    per_row: bool = False

    def shape(self, count: int) -> tuple[int, int, int]:
        """The shape of the result for ``count`` rows."""
        slices = count if self.per_row else 1 if self.weights is None else self.weights.shape[1]
        return slices, len(self.left.Z) if self.left else 1, len(self.right.Z)


class Batch:
    """Rows and expectations that hold, in the place of each array, its position in a list.

    A program passes the same batch, with arrays of the same shapes but for N, again and again.
    """

    def __init__(
        self, rows: Rows, expectations: Sequence[Expectation], is_covariance: bool = False
    ) -> None:
        self.rows, self.expectations = rows, expectations
        self.is_covariance = is_covariance  # as in `Problem`, for all the expectations
        self.prepared: Any = None  # A backend may cache its work here. Another may overwrite it.

    def fill(self, arrays: Sequence[Any]) -> tuple[Rows, list[Expectation]]:
        """The rows and expectations with the arrays put in. Equal sums become one object."""

        def at(position: Any) -> Any:
            return None if position is None else arrays[position]

        sides = (side for each in self.expectations for side in (each.left, each.right))
        sums: dict[Any, Any] = {side: side and RbfSum._make(map(at, side)) for side in sides}
        return Rows._make(map(at, self.rows)), [
            Expectation(sums[each.left], sums[each.right], at(each.weights), each.per_row)
            for each in self.expectations
        ]
