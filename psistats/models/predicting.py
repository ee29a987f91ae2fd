"""The moments of a model's outputs at new inputs, before the offset and the noise are added."""

import numpy as np

from psistats.arrays import Array, Indices
from psistats.covariances.kernels import Kernel
from psistats.models.bound import Bound
from psistats.models.streaming import certain_statistics, row_statistics
from psistats.psicomp import PSICOMP
from psistats.rows import Rows


def moments(
    psicomp: PSICOMP, kernel: Kernel, Z: Array, bound: Bound, pattern: Indices, X: Rows | Array
) -> tuple[Array, Array]:
    """The mean (N, D) and variance (N, D) at uncertain inputs, or at certain ones (N, Q)."""
    weights, inverses = bound.woodbury_vector, bound.woodbury_inv
    points, outputs = weights.shape
    mean, variance = np.empty((2, len(X.mean if isinstance(X, Rows) else X), outputs))
    if isinstance(X, Rows):
        per_row = points * (points + outputs) + 3 * outputs
        for block, (psi0, psi1, psi2) in row_statistics(psicomp, kernel, Z, X, per_row):
            mean[block] = psi1[:, 0] @ weights
            explained = psi2.reshape(len(psi0), -1) @ inverses.reshape(len(inverses), -1).T
            psi2 -= psi1.swapaxes(1, 2) * psi1  # now the covariance of k(x, Z)
            variance[block] = psi0[:, None] - explained[:, pattern]
            variance[block] += np.einsum("nmd,md->nd", psi2 @ weights, weights)
    else:
        per_row = points * len(inverses) + 4 * outputs
        for block, diagonal, values in certain_statistics(psicomp, kernel, Z, X, per_row):
            mean[block] = values @ weights
            explained = np.einsum("knm,nm->nk", values @ inverses, values)
            variance[block] = diagonal[:, None] - explained[:, pattern]
    return mean, np.maximum(variance, 0, out=variance)  # rounding can take a true 0 below it
