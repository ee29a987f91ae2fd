"""RBFs as narrow as a kernel's peaks, whose closed forms show what a quadrature rule misses.

Two rules agree, and are both wrong, when every node of both lies far from a narrow peak.
"""

import numpy as np

from psistats.arrays import Array
from psistats.covariances.base import Kernel
from psistats.covariances.kernels import RBF
from psistats.rows import Rows, diagonal

_STEPS = 2.0 ** np.arange(-200, 0.25, 0.5)  # in units of the widest input's deviation
_WIDE = 1e300  # a lengthscale in a column where no peak is


def peaks(kernel: Kernel, Z: Array, rows: Rows) -> list[RBF]:
    """Returns an RBF of the same height and width for each leaf that is narrower than an input."""
    deviation, columns, found = np.sqrt(np.abs(diagonal(rows.variance)).max(axis=0)), Z.shape[1], []
    for leaf, factor in kernel.sensitivities(Z[:1]):
        height, lengths = leaf.covariance(Z[:1], Z[:1]).item(), np.full(columns, _WIDE)
        for column in leaf.columns_of(columns):
            steps = deviation[column] * _STEPS
            moves = np.outer(np.r_[steps, -steps], np.arange(columns) == column)
            values = leaf.covariance(Z[0] + moves, Z[:1]).reshape(2, -1).max(axis=0)
            lengths[column] = steps[values < np.exp(-0.5) * height].min(initial=_WIDE)
        if 0 < factor * height < np.inf and lengths.min() < _WIDE:
            found.append(RBF(factor * height, lengths))
    return found
