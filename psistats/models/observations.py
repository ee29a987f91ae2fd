"""The outputs Y, with their columns grouped by where they have gaps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from psistats import labels
from psistats.arrays import Array, Indices, as_array
from psistats.models.ranks import Ranks


def read_outputs(
    name: str, value: Any, columns: int | None = None, names: labels.Names = None
) -> tuple[Array, labels.Names]:
    """A new (N, D) array with NaN for what is missing, and the names that its columns came with.

    A vector is one column, unless a model with ``columns`` and ``names`` can take it for one row.
    """
    outputs = as_array(name, _with_nan(value)).copy()
    if (
        outputs.ndim == 1
        and len(outputs) == columns
        and (columns > 1 or labels.names_of(value) == names)
    ):
        outputs, given = outputs[None], labels.names_of(value)
    elif outputs.ndim == 1:
        is_named = labels.is_series(value) and value.name is not None
        outputs, given = outputs[:, None], [str(value.name)] if is_named else None
    else:
        given = labels.names_of(value)
    if outputs.ndim != 2 or outputs.shape[1] == 0:
        raise ValueError(f"{name} has shape {outputs.shape}; expected (N, D) with D >= 1")
    for row, column in np.argwhere(np.isinf(outputs))[:1]:
        raise ValueError(
            f"{name}[{row}, {column}] is {outputs[row, column]}; values must be finite. "
            "Write NaN for one that is missing"
        )
    return outputs, given


def _with_nan(value: Any, depth: int = 2) -> Any:
    """NaN in the place of masked entries and of pandas.NA, also within lists of rows."""
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, value.data)
    if hasattr(value, "isna") and hasattr(value, "to_numpy"):
        array = value.to_numpy()
        return np.where(value.isna(), np.nan, array) if array.dtype == object else array
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes | memoryview)
    if depth and is_list and not set(map(type, value)) <= {float, int}:
        return [_with_nan(item, depth - 1) for item in value]
    return value


class Observations:
    """This rank's N rows of D outputs. Columns fall into K patterns, the same on every rank."""

    names: labels.Names = None

    def __init__(self, Y: Array, offset: Array, ranks: Ranks, names: labels.Names = None) -> None:
        observed = ~np.isnan(Y)
        self.Y, self.offset, self.names = Y, offset, names
        self.values = Y - offset  # (N, D), with 0 in the gaps
        self.values[~observed] = 0
        self.row_counts = observed.sum(axis=1).astype(np.float64)  # (N,) observed outputs
        self.pattern = _patterns(observed, ranks)  # (D,) out of range(K)
        _, examples, self.pattern_sizes = np.unique(
            self.pattern, return_index=True, return_counts=True
        )
        is_complete = len(examples) == 1 and observed.all()
        self.weights = None if is_complete else as_array("weights", observed[:, examples])  # (N, K)
        totals = ranks.sum(len(Y), observed.sum(), np.vdot(self.values, self.values))
        self.total_rows, self.count, self.squares = map(float, totals)  # over all ranks

    @property
    def mean_square(self) -> float:
        """The scale of the signal, or 1 if there is none."""
        return self.squares / self.count or 1.0


def column_means(Y: Array, ranks: Ranks) -> Array:
    """(D,) means of the observed values on all ranks. Raises if a column has none."""
    ranks.require_same("the number of columns of Y", Y.shape[1])
    observed = ~np.isnan(Y)
    rows, counts, sums = ranks.sum(len(Y), observed.sum(axis=0), Y.sum(axis=0, where=observed))
    if rows == 0:
        raise ValueError("Y has no rows")
    if not counts.all():
        raise ValueError(
            f"column {counts.argmin()} of Y is all NaN, so nothing can be learnt about it; "
            "drop the column"
        )
    return sums / counts


def _patterns(observed: Any, ranks: Ranks) -> Indices:
    local = _number([column.tobytes() for column in np.packbits(observed, axis=0).T])
    return np.array(_number(list(zip(*ranks.collect(local), strict=True))))


def _number(keys: list[Any]) -> list[int]:
    """Equal keys get equal numbers, counted from 0."""
    numbers: dict[Any, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
