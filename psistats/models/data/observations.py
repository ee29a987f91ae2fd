"""The outputs Y, with their columns grouped by where they have gaps, and what is known of rows."""

import copy
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from psistats.arrays import Array, Indices
from psistats.arrays.labels import Names
from psistats.cache import make_key
from psistats.models.data.outputs import OutputTable, SparseRows, centred, row_blocks
from psistats.models.mpi.ranks import Ranks
from psistats.rows import blocks
from psistats.system.memory import floats

_MOST_KEPT_BYTES = 2**25  # A larger Y is centred again each time that it is read.
_MOST_PRECISE = 30  # A few very precise rows may move the first noise by at most this factor.
_Value = TypeVar("_Value")


class LazyRows:
    """Stands in for an (N, columns) array, of which only the rows asked for are made."""

    def __init__(self, read: Callable[[Any], Array], shape: tuple[int, int]) -> None:
        self._read, self.shape, self.size = read, shape, shape[0] * shape[1]

    def __getitem__(self, rows: Any) -> Array:
        return self._read(rows)


class SideInformation(NamedTuple):
    """What is given for each row beside its outputs."""

    covariates: Array | None = None  # (N, C)
    noise_scale: Array | None = None  # (N,) factors on the noise variance
    covariate_names: Names = None

    def column_names(self, latent_names: Names) -> Names:
        """The names of the latent columns and then of the covariates, if all of them have names."""
        if self.covariates is None:
            return latent_names
        names = self.covariate_names
        return latent_names + names if latent_names and names else None

    def cut(self, rows: Any) -> "SideInformation":
        return self._replace(
            covariates=None if self.covariates is None else self.covariates[rows],
            noise_scale=None if self.noise_scale is None else self.noise_scale[rows],
        )


class ColumnTotals(NamedTuple):
    """Sums (D,) over each column's observed values y, where s is the row's noise scale."""

    counts: Array  # Σ 1
    squares: Array  # Σ y² / s
    log_scales: Array  # Σ log s
    weights: Array  # Σ 1 / s


class Observations:
    """This process's N rows of D outputs. The model fits Y minus an ``offset`` (D,).

    Columns with the same gaps have the same psi2, so they are grouped into K patterns. The
    patterns and all totals are those of the whole data, whose other rows the other ``ranks`` hold.
    With no ``offset``, each column's mean is used.
    """

    def __init__(
        self,
        table: OutputTable,
        side: SideInformation,
        offset: Array | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self.Y, self.names, self.side = table.Y, table.names, side
        self.ranks = ranks = ranks or Ranks()
        row_counts = ranks.collect(len(self.Y))
        self.first_row, self.total_rows = sum(row_counts[: ranks.rank]), sum(row_counts)
        counts, sums = ranks.sum(table.counts, table.sums)
        self.least = np.fmin.reduce(ranks.collect(table.least))
        self.greatest = np.fmax.reduce(ranks.collect(table.greatest))
        # A rounded mean would leave a constant column with a residual that passes for signal.
        self.means = np.where(self.least == self.greatest, self.least, sums / np.maximum(counts, 1))
        self.offset = self.means if offset is None else offset

        self.pattern = _patterns(table, ranks)  # (D,): each column's pattern, from 0 to K - 1
        _, self.example_columns, self.pattern_sizes = np.unique(
            self.pattern, return_index=True, return_counts=True
        )
        self._runs = list(_runs_of_one_size(self.pattern, self.pattern_sizes))
        self.is_complete = len(self.pattern_sizes) == 1 and not table.gaps
        self._fingerprint = self._present_fingerprint() if table.is_borrowed else None
        self._kept: tuple[Array, Array | None] | None = None
        is_own_array = isinstance(self.Y, np.ndarray) and not table.is_borrowed
        if is_own_array and floats(self.Y.size) <= _MOST_KEPT_BYTES:
            self._keep()
        own_totals, own_square = self.local_totals()
        square, *totals = ranks.sum(own_square, *own_totals)
        self.totals = ColumnTotals(*totals)
        self.count = float(counts.sum())  # of the observed values
        self.mean_square = float(square / self.count) if square else 1.0  # the data's scale

    @property
    def values(self) -> Any:
        """(N, D): (Y - offset) / noise scale, with 0 in the gaps. It may be `LazyRows`."""
        return self._kept[0] if self._kept else LazyRows(self._read_values, self.Y.shape)

    @property
    def weights(self) -> Any:
        """(N, K): 1 / noise scale if the row has the pattern's columns, or 0. None means all 1."""
        if self._kept or self._is_unweighted:
            return self._kept[1] if self._kept else None
        return LazyRows(self._read_weights, (len(self.Y), len(self.pattern_sizes)))

    @property
    def bytes_to_read_a_row(self) -> int:
        """The working memory for making one row of `values` and `weights`."""
        return 0 if self._kept else floats(2 * self.Y.shape[1] + 4 * len(self.pattern_sizes))

    @property
    def typical_noise_scale(self) -> float:
        """The geometric mean of the observed values' noise scales."""
        return np.exp(self.totals.log_scales.sum() / self.count)

    @property
    def precise_noise_scale(self) -> float:
        """The harmonic mean, which is near the scale of the rows that weigh most in a fit."""
        return max(self.count / self.totals.weights.sum(), self.typical_noise_scale / _MOST_PRECISE)

    @property
    def mean_noise_scale(self) -> float:
        scale = self.side.noise_scale
        return 1.0 if scale is None else float(self.total(scale.sum()) / self.total_rows)

    def local_totals(self) -> tuple[ColumnTotals, float]:
        """The totals of this process's rows alone, and the sum of all their y²."""
        squares, square = np.zeros(len(self.pattern)), 0.0
        by_pattern = np.zeros((3, len(self.pattern_sizes)))
        for block in row_blocks(self.Y):
            values, scale = self.values[block], self.side.cut(block).noise_scale
            unscaled = values if scale is None else values * scale[:, None]
            squares += np.einsum("nd,nd->d", values, unscaled)
            square += np.vdot(unscaled, unscaled)
            seen = np.ones((len(values), 1)) if self.is_complete else self.weights[block] > 0
            by_pattern[0] += seen.sum(axis=0)
            by_pattern[1] += 0 if scale is None else np.log(scale) @ seen
            by_pattern[2] += seen.sum(axis=0) if scale is None else (1 / scale) @ seen
        counts, log_scales, weights = by_pattern[:, self.pattern]
        return ColumnTotals(counts, squares, log_scales, weights), square

    def empty_rows(self) -> Any:
        """(N,): whether each of this process's rows has no value at all."""
        parts = (np.isnan(self.Y[block]).all(axis=1) for block in row_blocks(self.Y))
        return (
            np.zeros(len(self.Y), bool)
            if self.is_complete
            else np.concatenate([np.zeros(0, bool), *parts])
        )

    def total(self, part: Any) -> Array:
        """A sum over the whole data, from its ``part`` for this process's rows."""
        return self.ranks.sum(part)[0]

    def agreed(self, value: _Value) -> _Value:
        """One ``value`` for the whole data, where processes might draw or round it differently."""
        return self.ranks.first(value)

    def largest(self, by_row: Array, count: int) -> list[tuple[float, int]]:
        """The ``count`` largest of ``by_row`` (N,) in the whole data, with their rows' numbers."""
        own = [(by_row[row], self.first_row + row) for row in np.argsort(-by_row)[:count]]
        return sorted(itertools.chain(*self.ranks.collect(own)), reverse=True)[:count]

    def moments(self, X: Array, if_constant: float = 0.0) -> tuple[Array, Array]:
        """The mean (Q,) and standard deviation (Q,) over the whole data of ``X`` (N, Q)."""
        count, total = self.total_rows, self.total(X.sum(axis=0))
        residual = X - total / count  # A long sum's rounding would otherwise pass for spread.
        drift = self.total(residual.sum(axis=0))
        squares = self.total(np.einsum("nq,nq->q", residual, residual))
        mean = (total + drift) / count
        spread = np.sqrt(np.maximum(squares / count - (drift / count) ** 2, 0))
        return mean, np.where(spread <= 1e-14 * np.abs(mean), if_constant, spread)

    def sample(self, most: int, generator: np.random.Generator) -> Indices:
        """The numbers of all rows in the whole data, or of the ``most`` at random, in order."""
        if self.total_rows <= most:
            return np.arange(self.total_rows)
        return np.sort(generator.choice(self.total_rows, most, replace=False))

    def pick(self, X: Any, chosen: Indices, columns: slice = slice(None)) -> Array:
        """The rows of ``X`` (N, Q) with the ``chosen`` numbers in the whole data."""
        local, width = chosen - self.first_row, len(range(X.shape[1])[columns])
        here, picked = (
            np.flatnonzero((local >= 0) & (local < len(X))),
            np.zeros((len(local), width)),
        )
        for some in row_blocks(X, len(here)):
            picked[here[some]] = X[local[here[some]]][:, columns]
        return self.total(picked)

    def pattern_groups(self, most: int) -> Iterator[tuple[slice, Indices]]:
        """Yields up to ``most`` patterns of n columns each at a time, and their columns (k, n)."""
        for first, columns in self._runs:
            for some in blocks(len(columns), most):
                yield slice(first + some.start, first + some.stop), columns[some]

    def batch(self, rows: Indices) -> "Observations":
        """Some of the rows. The patterns and the totals are still those of the whole data."""
        some = copy.copy(self)
        some.side, some._fingerprint = self.side.cut(rows), None
        if isinstance(self.Y, SparseRows):  # It may be too wide for even a batch to be dense.
            some.Y = SparseRows("Y", self.Y.matrix[rows])
        else:
            some.Y = self.Y[rows]
            some._keep()
        return some

    def require_unchanged(self) -> None:
        if self._fingerprint and self._fingerprint != self._present_fingerprint():
            raise ValueError(
                "Y has changed since the model was built. A float32 or memory-mapped Y is not "
                "copied: put its values back, or build the model from a copy"
            )

    @property
    def _is_unweighted(self) -> bool:
        return self.is_complete and self.side.noise_scale is None

    def _keep(self) -> None:
        weights = None if self._is_unweighted else self._read_weights(slice(None))
        self._kept = self._read_values(slice(None)), weights

    def _read_values(self, rows: Any) -> Array:
        values = centred(self.Y, rows, self.offset)
        if not self.is_complete:
            values[np.isnan(values)] = 0
        return self._over_noise_scale(values, rows)

    def _read_weights(self, rows: Any) -> Array:
        seen = np.array(~np.isnan(self.Y[rows][:, self.example_columns]), np.float64, order="C")
        return self._over_noise_scale(seen, rows)

    def _over_noise_scale(self, array: Array, rows: Any) -> Array:
        if self.side.noise_scale is not None:
            array /= self.side.noise_scale[rows, None]
        return array

    def _present_fingerprint(self) -> Hashable:
        return make_key(np.ascontiguousarray(self.Y[block]) for block in row_blocks(self.Y))


def _patterns(table: OutputTable, ranks: Ranks) -> Indices:
    """Numbers the columns (D,) by their gaps. Patterns with few columns come first."""
    bits = np.concatenate([np.empty((0, table.Y.shape[1]), np.uint8), *table.gaps])
    local = _number([column.tobytes() for column in bits.T])
    numbers = np.array(_number(list(zip(*ranks.collect(local), strict=True))))
    return np.argsort(np.argsort(np.bincount(numbers), kind="stable"))[numbers]


def _runs_of_one_size(pattern: Indices, sizes: Indices) -> Iterator[tuple[int, Indices]]:
    """Yields the first of the k patterns that have n columns each, and their columns (k, n)."""
    columns, before = np.argsort(pattern, kind="stable"), np.cumsum(sizes) - sizes
    runs = np.unique(sizes, return_index=True, return_counts=True)
    for size, first, count in zip(*(each.tolist() for each in runs), strict=True):
        yield first, columns[before[first] :][: count * size].reshape(count, size)


def _number(keys: list[Any]) -> list[int]:
    """Equal keys get equal numbers, counted from 0."""
    numbers: dict[Any, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
