"""The first two moments of the inputs, which are all that linear kernels need."""

import numpy as np

from psistats.arrays import Array, Indices
from psistats.rows import Form, Rows


class Moments:
    """Of the columns ``dims``: ``mean`` (N, dims), and ``spread``, the variance or covariance."""

    def __init__(self, rows: Rows, dims: Indices) -> None:
        self.dims = dims
        self.correlated = rows.form == Form.FULL_GAUSSIAN
        self._index = (slice(None), dims[:, None], dims) if self.correlated else (slice(None), dims)
        self.mean = self._slab_mean = rows.mean[:, dims]
        self.spread = self._slab_spread = rows.variance[self._index]
        if rows.probability is not None:
            self._on = on = rows.probability[:, dims]
            self.mean = on * self._slab_mean
            self.spread = on * (self._slab_spread + (1 - on) * self._slab_mean**2)

    def pull(self, dmean: Array, dspread: Array | None, into: Rows) -> None:
        if dspread is None:
            dspread = np.zeros_like(self.spread)
        if self.correlated:
            dspread = (dspread + dspread.swapaxes(1, 2)) / 2
        if into.probability is not None:
            on, mean = self._on, self._slab_mean
            dspread_don = self._slab_spread + (1 - 2 * on) * mean**2
            into.probability[:, self.dims] += dmean * mean + dspread * dspread_don
            dmean, dspread = on * (dmean + 2 * dspread * (1 - on) * mean), on * dspread
        into.mean[:, self.dims] += dmean
        into.variance[self._index] += dspread

    def squares(self) -> Array:
        """E[x²], (N, dims)."""
        return self.mean**2 + (
            np.einsum("nqq->nq", self.spread) if self.correlated else self.spread
        )

    def pull_squares(self, upstream: Array, into: Rows) -> None:
        dspread = upstream[:, :, None] * np.eye(len(self.dims)) if self.correlated else upstream
        self.pull(2 * upstream * self.mean, dspread, into)
