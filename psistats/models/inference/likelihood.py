"""The expected log-likelihood of Gaussian noise, which every bound here is built on.

For one output with noise precision β and n observed values y, each with its row's noise scale s,

    E log p(y | f) = -½ [n log(2π / β) + Σ log s + β Σ E (y - f)² / s].

In the terms of `inducing`, that last sum is Σ y² / s + psi0 - 2 cᵀm - tr((I - S - m mᵀ) A).
"""

import numpy as np

from psistats.arrays import Array, Indices
from psistats.models.data.observations import ColumnTotals
from psistats.models.inference.inducing import InducingPosterior, patterns_at_once
from psistats.models.inference.sums import Sums
from psistats.rows import blocks


def variational_expectations(
    totals: ColumnTotals, beta: Array, squared_errors: Array
) -> tuple[float, Array]:
    """E log p(Y | F) over all outputs, and its gradient (D,) for the log noise variances.

    ``squared_errors`` (D,) holds each output's Σ E (y - f)² / s, and ``beta`` is (D,).
    """
    terms = totals.counts * np.log(2 * np.pi / beta) + totals.log_scales + beta * squared_errors
    return float(-terms.sum() / 2), (beta * squared_errors - totals.counts) / 2


def gradient_for_sums(
    posterior: InducingPosterior, pattern: Indices, deficits: Array, is_whitened: bool = False
) -> Sums:
    """The gradient of E log p(Y | F) for the sums of psi-statistics, in which it is linear.

    ``pattern`` (D,) groups the outputs of the rows in question. ``deficits`` (K, M, M) holds each
    pattern's Σ β (I - S - m mᵀ), and is overwritten with the gradient for psi2. ``is_whitened``
    says that the sums are those of `whitening`.
    """
    factor, beta = posterior.factor, posterior.beta
    dsquares = deficits / 2 if is_whitened else None
    dY_psi1 = beta[:, None] * (posterior.means if is_whitened else posterior.woodbury_vectors)
    for some in blocks(len(deficits), patterns_at_once(len(factor.L))):
        np.matmul(factor.inverse_T @ deficits[some], factor.inverse / 2, out=deficits[some])
    return Sums(-np.bincount(pattern, beta) / 2, dY_psi1, deficits, dsquares)
