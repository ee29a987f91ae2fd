"""RBFs as narrow as a kernel's peaks, whose closed forms show what a quadrature rule misses.

Two rules agree, and are both wrong, when every node of both lies far from a narrow peak.
"""

import numpy as np

from psistats.arrays import Array
from psistats.covariances.node import Node
from psistats.rows import Rows

_STEPS = 2.0 ** np.arange(-200, 0.25, 0.5)  # in units of the widest input's deviation


def peaks(kernel: Node, Z: Array, rows: Rows) -> list[tuple[float, Array]]:
    """The height and the lengthscales (Q,) of each leaf that is narrower than some input."""
    variance = rows.variance if rows.variance.ndim == 2 else np.einsum("nqq->nq", rows.variance)
    deviation = np.sqrt(np.abs(variance).max(axis=0))
    found = []
    for factors in kernel.monomials():
        heights = [leaf.covariance(Z[:1], Z[:1]).item() for leaf in factors]
        lengths = np.full(Z.shape[1], np.inf)
        for leaf, height in zip(factors, heights, strict=True):
            for column in leaf.dims[deviation[leaf.dims] > 0]:
                steps = deviation[column] * _STEPS
                moves = np.outer(np.r_[steps, -steps], np.arange(Z.shape[1]) == column)
                values = leaf.covariance(Z[0] + moves, Z[:1]).reshape(2, -1).max(axis=0)
                fallen = steps[values < np.exp(-0.5) * height]
                lengths[column] = fallen.min(initial=lengths[column])
        if np.prod(heights) > 0 and np.isfinite(lengths).any():
            found.append((float(np.prod(heights)), lengths))
    return found
