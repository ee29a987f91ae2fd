"""Replaces outputs that have more columns than rows by a square factor of Y Yᵀ.

With no gaps and one noise variance, the bound depends on Y only through Y Yᵀ, and its part for the
data is a sum over the columns. So R columns F with F Fᵀ = Y Yᵀ R / D give R / D of that part.
"""

import numpy as np
from scipy.linalg import lapack

from psistats.models.data.observations import Observations
from psistats.models.data.outputs import OutputTable, SparseRows, centred
from psistats.rows import blocks

_MOST_ROWS = 5000  # The work holds up to four N × N arrays, which then take 200 MB each.
_COLUMNS_AT_ONCE = 512


def pays_to_condense(data: Observations, points: int, evaluations: int) -> bool:
    """Whether it applies, and saves more multiplications in so many evaluations than it takes."""
    rows, columns = data.Y.shape
    applies = data.is_complete and data.ranks.size == 1 and rows <= _MOST_ROWS
    return applies and 2 * evaluations * points * (columns - rows) > rows * columns


def condensed(data: Observations) -> Observations:
    """The same rows with at most N columns."""
    (rows, columns), gram = data.Y.shape, np.zeros((len(data.Y), len(data.Y)))
    for some in blocks(columns, _COLUMNS_AT_ONCE):
        Y = data.Y.matrix[:, some].toarray() if isinstance(data.Y, SparseRows) else data.Y[:, some]
        values = centred(Y, slice(None), data.offset[some])
        gram += values @ values.T
    # With rows of unit length, what the factorisation leaves out is below each row's own rounding.
    lengths = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))[:, None]
    gram /= lengths
    gram /= lengths.T
    lower, pivots, rank, _ = lapack.dpstrf(gram.T, np.finfo(float).eps, lower=1, overwrite_a=1)
    factor = np.zeros((rows, max(rank, 1)))
    factor[pivots - 1, :rank] = np.tril(lower[:, :rank])
    factor *= lengths * np.sqrt(factor.shape[1] / columns)
    return Observations(OutputTable("Y", factor), data.side, offset=np.zeros(factor.shape[1]))
