"""The outputs Y, with their columns grouped by where they have gaps, and what is known of rows."""

import copy
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from psistats import labels
from psistats.arrays import Array, Indices
from psistats.cache import make_key
from psistats.models.outputs import SparseRows, is_borrowed, less, row_blocks
from psistats.models.ranks import Ranks
from psistats.rows import blocks

_MOST_KEPT = 2**22  # entries of Y, past which they are centred again each time that they are read


class ByBlock:
    """Stands in for an (N, columns) array, of which only the rows asked for are made."""

    def __init__(self, read: Callable[[Any], Array], shape: tuple[int, int]) -> None:
        self._read, self.shape, self.size = read, shape, shape[0] * shape[1]

    def __getitem__(self, rows: Any) -> Array:
        return self._read(rows)


class Known(NamedTuple):
    """What is given for each row beside its outputs."""

    covariates: Array | None = None  # (N, C)
    noise_scale: Array | None = None  # (N,)

    def cut(self, rows: Any) -> "Known":
        return Known(*(None if array is None else array[rows] for array in self))


class Totals(NamedTuple):
    """For each column, (D,), over its observed values."""

    counts: Array
    squares: Array  # each divided by its row's noise scale
    log_scales: Array


class Observations:
    """This rank's N rows of D outputs. Columns fall into K patterns, the same on every rank."""

    covariate_names: labels.Names = None

    def __init__(
        self, Y: Any, offset: Array, known: Known, ranks: Ranks, names: labels.Names = None
    ) -> None:
        self.Y, self.offset, self.known, self.names = Y, offset, known, names
        squares, gaps = 0.0, []
        for block in row_blocks(Y):
            values = less(offset, Y, block)
            if (is_missing := np.isnan(values)).any():
                gaps.append(np.packbits(is_missing, axis=0))
                values[is_missing] = 0
            squares += np.vdot(values, values)
        self.pattern = _patterns(gaps, Y.shape[1], ranks)  # (D,) out of range(K)
        # `examples` (K,) holds one column of each pattern.
        _, self.examples, self.pattern_sizes = np.unique(
            self.pattern, return_index=True, return_counts=True
        )
        self._is_complete = len(self.examples) == 1 and not gaps
        self._key = self._present_key()
        self._kept: tuple[Array, Array | None] | None = None
        if isinstance(Y, np.ndarray) and Y.size <= _MOST_KEPT and not is_borrowed(Y):
            self._keep()
        rows, all_squares, *totals = ranks.sum(len(Y), squares, *self.own_totals())
        self.total_rows, self.totals = float(rows), Totals(*totals)  # over all ranks
        self.count = float(self.totals.counts.sum())
        # The scale of the signal, or 1 if there is none.
        self.mean_square = float(all_squares / self.count) if all_squares else 1.0

    @property
    def values(self) -> Any:
        """(N, D): Y less the offset, over the noise scale, with 0 in the gaps. Or a `ByBlock`."""
        return self._kept[0] if self._kept else ByBlock(self._read_values, self.Y.shape)

    @property
    def weights(self) -> Any:
        """(N, K): 1 / noise scale where a row has a pattern's columns. None if all are 1."""
        if self._kept or self._is_unweighted:
            return self._kept[1] if self._kept else None
        return ByBlock(self._read_weights, (len(self.Y), len(self.examples)))

    @property
    def entries_read(self) -> int:
        """For each row, when a block of `values` and `weights` is made."""
        return 0 if self._kept else 2 * (self.Y.shape[1] + 2 * len(self.examples))

    @property
    def typical_noise_scale(self) -> float:
        """The geometric mean over the observed values on all ranks."""
        return np.exp(self.totals.log_scales.sum() / self.count)

    def own_totals(self) -> Totals:
        """Of these rows alone."""
        squares, by_pattern = np.zeros(len(self.pattern)), np.zeros((2, len(self.examples)))
        for block in row_blocks(self.Y):
            values = self.values[block]
            scale = self.known.cut(block).noise_scale
            unscaled = values if scale is None else values * scale[:, None]
            squares += np.einsum("nd,nd->d", values, unscaled)
            seen = np.ones((len(values), 1)) if self._is_complete else self.weights[block] > 0
            by_pattern[0] += seen.sum(axis=0)
            by_pattern[1] += 0 if scale is None else np.log(scale) @ seen
        counts, log_scales = by_pattern[:, self.pattern]
        return Totals(counts, squares, log_scales)

    def groups(self, most: int) -> Iterator[tuple[slice, Indices]]:
        """At ``most`` so many patterns of one size at a time, and their columns (k, size)."""
        columns, sizes = np.argsort(self.pattern, kind="stable"), self.pattern_sizes
        before = np.cumsum(sizes) - sizes
        runs = np.unique(sizes, return_index=True, return_counts=True)
        for size, first, count in zip(*(each.tolist() for each in runs), strict=True):
            of_size = columns[before[first] :][: count * size].reshape(count, size)
            for some in blocks(count, most):
                yield slice(first + some.start, first + some.stop), of_size[some]

    def batch(self, rows: Any) -> "Observations":
        """Some of the rows, in memory. The patterns and the totals are still those of all."""
        some = copy.copy(self)
        some.known, some._key = self.known.cut(rows), None
        if isinstance(self.Y, SparseRows):  # which may be too wide for even a batch to be dense
            some.Y = SparseRows("Y", self.Y.matrix[rows])
        else:
            some.Y = self.Y[rows]
            some._keep()
        return some

    def require_unchanged(self) -> None:
        if self._key and self._key != self._present_key():
            raise ValueError(
                "Y has changed since the model was built. A float32 or memory-mapped Y is not "
                "copied: put its values back, or build the model from a copy"
            )

    @property
    def _is_unweighted(self) -> bool:
        return self._is_complete and self.known.noise_scale is None

    def _keep(self) -> None:
        weights = None if self._is_unweighted else self._read_weights(slice(None))
        self._kept = self._read_values(slice(None)), weights

    def _read_values(self, rows: Any) -> Array:
        values = less(self.offset, self.Y, rows)
        if not self._is_complete:
            values[np.isnan(values)] = 0
        return self._over_noise_scale(values, rows)

    def _read_weights(self, rows: Any) -> Array:
        seen = np.array(~np.isnan(self.Y[rows][:, self.examples]), np.float64, order="C")
        return self._over_noise_scale(seen, rows)

    def _over_noise_scale(self, array: Array, rows: Any) -> Array:
        if self.known.noise_scale is not None:
            array /= self.known.noise_scale[rows, None]
        return array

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
    """From blocks of bits that are set where a value is missing. Small patterns come first."""
    bits = np.concatenate([np.empty((0, columns), np.uint8), *gaps])
    local = _number([column.tobytes() for column in bits.T])
    numbers = np.array(_number(list(zip(*ranks.collect(local), strict=True))))
    return np.argsort(np.argsort(np.bincount(numbers), kind="stable"))[numbers]


def _number(keys: list[Any]) -> list[int]:
    """Equal keys get equal numbers, counted from 0."""
    numbers: dict[Any, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
