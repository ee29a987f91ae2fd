"""Mends the data for a start: fills gaps from similar rows, and shrinks very noisy rows.

With means in its gaps, a row that lacks a block of columns would start far from those like it.
"""

from collections.abc import Iterator

import numpy as np

from psistats.arrays import Array
from psistats.models.data.observations import Observations
from psistats.models.data.residuals import Residuals
from psistats.rows import blocks
from psistats.system.memory import floats

_LEAST_DONORS, _MOST_DONORS, _DONORS_BYTES = 50, 500, 2**24
_NEIGHBOURS = 4  # A donor's weight falls by a factor of e over this many places.
_ROWS_AT_ONCE = 128


class Filled:
    """`Residuals` whose gaps hold a mean over the nearest donors, a sample of the rows."""

    def __init__(self, residuals: Residuals, generator: np.random.Generator) -> None:
        self._residuals, self.data = residuals, (data := residuals.data)
        self._shrinkages = _signal_shares(data)
        self._fills: list[Array] = []  # for each block
        if data.count == data.total_rows * len(data.means):
            return
        most = np.clip(_DONORS_BYTES // floats(len(data.means)), _LEAST_DONORS, _MOST_DONORS)
        donors = _Donors(residuals.pick(data.sample(most, generator)))
        for block, values in residuals:
            is_gap, fills = np.isnan(data.Y[block]), [np.empty(0)]
            gappy = np.flatnonzero(is_gap.any(axis=1))
            for rows in (gappy[some] for some in blocks(len(gappy), _ROWS_AT_ONCE)):
                fills.append(donors.guess(values[rows], ~is_gap[rows])[is_gap[rows]])
            self._fills.append(np.concatenate(fills))

    def __iter__(self) -> Iterator[tuple[slice, Array]]:
        for number, (block, values) in enumerate(self._residuals):
            if self._fills:
                values[np.isnan(self.data.Y[block])] = self._fills[number]
            if self._shrinkages is not None:
                values *= self._shrinkages[block, None]
            yield block, values


def _signal_shares(data: Observations) -> Array | None:
    """(N,): the share of each row's variance that is not the noise of its greater scale."""
    if (scale := data.side.noise_scale) is None:
        return None
    of_precise = data.totals.squares.sum() / data.totals.weights.sum()
    excess, wider = data.mean_square - of_precise, data.mean_noise_scale - data.precise_noise_scale
    # A small excess may be chance, and then the scales say nothing about the signal's share.
    if not (excess > of_precise > 0 and wider > 0):
        return None
    return of_precise / (of_precise + excess / wider * scale)


class _Donors:
    """Rows (R, D) with NaN for their own gaps."""

    def __init__(self, rows: Array) -> None:
        self._seen, self._values = 1.0 * ~np.isnan(rows), np.nan_to_num(rows)
        self._squares = self._values**2
        self._usual = 2 * self._squares.sum() / max(self._seen.sum(), 1)

    def guess(self, values: Array, is_seen: Array) -> Array:
        """(n, D): the values that rows like these have, or 0 where no donor can tell."""
        shared = is_seen @ self._seen.T
        squares = values**2 @ self._seen.T - 2 * values @ self._values.T + is_seen @ self._squares.T
        # One more column of the usual difference keeps a small overlap from passing for a match.
        order = np.argsort((squares + self._usual) / (shared + 1), axis=1, kind="stable")
        weights = np.empty(order.shape)
        np.put_along_axis(weights, order, np.exp(-np.arange(order.shape[1]) / _NEIGHBOURS), axis=1)
        weights[shared == 0] = 0
        return weights @ self._values / np.maximum(weights @ self._seen, 1e-300)
