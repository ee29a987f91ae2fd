"""The outputs Y, with their columns grouped by where they have gaps."""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from psistats import labels
from psistats.arrays import Array, Indices
from psistats.cache import make_key
from psistats.models.outputs import is_borrowed, less, row_blocks
from psistats.models.ranks import Ranks

_MOST_KEPT = 2**22  # entries of Y, past which they are centred again each time that they are read


class ByBlock:
    """Stands in for an (N, columns) array, of which only the rows asked for are made."""

    def __init__(self, read: Callable[[Any], Array], shape: tuple[int, int]) -> None:
        self._read, self.shape, self.size = read, shape, shape[0] * shape[1]

    def __getitem__(self, rows: Any) -> Array:
        return self._read(rows)


class Observations:
    """This rank's N rows of D outputs. Columns fall into K patterns, the same on every rank."""

    def __init__(self, Y: Array, offset: Array, ranks: Ranks, names: labels.Names = None) -> None:
        self.Y, self.offset, self.names = Y, offset, names
        self.row_counts = np.empty(len(Y))  # (N,) observed outputs
        squares, gaps = 0.0, []
        for block in row_blocks(Y):
            values = less(offset, Y, block)
            is_missing = np.isnan(values)
            self.row_counts[block] = Y.shape[1] - is_missing.sum(axis=1)
            if is_missing.any():
                gaps.append(np.packbits(is_missing, axis=0))
                values[is_missing] = 0
            squares += np.vdot(values, values)
        self.pattern = _patterns(gaps, Y.shape[1], ranks)  # (D,) out of range(K)
        _, self._examples, self.pattern_sizes = np.unique(
            self.pattern, return_index=True, return_counts=True
        )
        self._is_complete = len(self._examples) == 1 and not gaps
        totals = ranks.sum(len(Y), self.row_counts.sum(), squares)
        self.total_rows, self.count, self.squares = map(float, totals)  # over all ranks
        self._key = self._present_key()
        self._kept: tuple[Array, Array | None] | None = None
        if Y.size <= _MOST_KEPT and not is_borrowed(Y):
            self._keep()

    @property
    def mean_square(self) -> float:
        """The scale of the signal, or 1 if there is none."""
        return self.squares / self.count or 1.0

    @property
    def values(self) -> Any:
        """(N, D): Y less the offset, with 0 in the gaps. It may be a `ByBlock`."""
        return self._kept[0] if self._kept else ByBlock(self._read_values, self.Y.shape)

    @property
    def weights(self) -> Any:
        """(N, K): 1 where a row has a pattern's columns, or None if all do. As `values`."""
        if self._kept or self._is_complete:
            return self._kept[1] if self._kept else None
        return ByBlock(self._read_weights, (len(self.Y), len(self._examples)))

    @property
    def entries_read(self) -> int:
        """For each row, when a block of `values` and `weights` is made."""
        return 0 if self._kept else 2 * (self.Y.shape[1] + len(self._examples))

    def batch(self, rows: Any) -> "Observations":
        """Some of the rows, in memory. The patterns and the totals are still those of all."""
        some = copy.copy(self)
        some.Y, some.row_counts, some._key = self.Y[rows], self.row_counts[rows], None
        some._keep()
        return some

    def require_unchanged(self) -> None:
        if self._key and self._key != self._present_key():
            raise ValueError(
                "Y has changed since the model was built. A float32 or memory-mapped Y is not "
                "copied: put its values back, or build the model from a copy"
            )

    def _keep(self) -> None:
        weights = None if self._is_complete else self._read_weights(slice(None))
        self._kept = self._read_values(slice(None)), weights

    def _read_values(self, rows: Any) -> Array:
        values = less(self.offset, self.Y, rows)
        if not self._is_complete:
            values[np.isnan(values)] = 0
        return values

    def _read_weights(self, rows: Any) -> Array:
        return np.array(~np.isnan(self.Y[rows][:, self._examples]), np.float64, order="C")

    def _present_key(self) -> Hashable:
        parts = (np.ascontiguousarray(self.Y[block]) for block in row_blocks(self.Y))
        return make_key(parts) if is_borrowed(self.Y) else None


def column_means(Y: Array, ranks: Ranks) -> Array:
    """(D,) means of the observed values on all ranks. Raises if a column has none."""
    ranks.require_same("the number of columns of Y", Y.shape[1])
    counts, sums = np.zeros((2, Y.shape[1]))
    for block in row_blocks(Y):
        values = less(0.0, Y, block)
        observed = ~np.isnan(values)
        counts += observed.sum(axis=0)
        sums += values.sum(axis=0, where=observed)
    rows, counts, sums = ranks.sum(len(Y), counts, sums)
    if rows == 0:
        raise ValueError("Y has no rows")
    if not counts.all():
        raise ValueError(
            f"column {counts.argmin()} of Y is all NaN, so nothing can be learnt about it; "
            "drop the column"
        )
    return sums / counts


def _patterns(gaps: list[Any], columns: int, ranks: Ranks) -> Indices:
    """From blocks of bits that are set where a value is missing."""
    bits = np.concatenate([np.empty((0, columns), np.uint8), *gaps])
    local = _number([column.tobytes() for column in bits.T])
    return np.array(_number(list(zip(*ranks.collect(local), strict=True))))


def _number(keys: list[Any]) -> list[int]:
    """Equal keys get equal numbers, counted from 0."""
    numbers: dict[Any, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
