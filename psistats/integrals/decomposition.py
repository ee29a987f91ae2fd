"""The variance of f = Σ_r w_r Π_q g_qr(x_q), and the part of it that each input accounts for.

With m_q the means of the g_q, C_q their covariance and G_q = C_q + m_q m_qᵀ, and with
the matrices multiplied entry by entry,

    var f                 = Σ_q wᵀ (Π_{p<q} G_p  C_q  Π_{p>q} m_p m_pᵀ) w
    var E[f | x_q]        =     wᵀ (C_q  Π_{p≠q} m_p m_pᵀ) w
    E var[f | all but q]  =     wᵀ (C_q  Π_{p≠q} G_p) w

None subtracts the squared mean. But at low noise w is large, and a quadratic form loses twice the
digits that f itself does. The same forms as norms, through QR factorisations, do not.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.backends.reference_algebra import leave_one_out
from psistats.integrals.separable import NotSeparableError, Table
from psistats.prediction.parts import ROUNDING
from psistats.rows import blocks

_ENOUGH = 1e-6  # of the variance: an error of the quadratic forms that needs no better method
_AS_SAMPLING = 1e-2  # of the variance: beyond this error, sampling does better
_BLOCK_ENTRIES = 2**14  # of each matrix, so that a block stays in the cache
_MOST_WORK, _MOST_ENTRIES = 2e11, 2**25  # of the factorisations


class Decomposition(NamedTuple):
    first: Array  # (Q, D): var E[f | x_q]
    total: Array  # (Q, D): E var[f | all but x_q]
    variance: Array  # (D,)
    error: Array  # (D,): the estimated error of any of them


def decompose(tables: list[Table], weights: Array, squared_weights: Array) -> Decomposition:
    means = np.array([table.means for table in tables])
    variances = np.array([np.sum(table.deviations**2, axis=0) for table in tables])
    others = leave_one_out(means.T).T[:, :, None]
    first = np.array(
        [
            _squares(table.deviations @ (weights * rest))
            for table, rest in zip(tables, others, strict=True)
        ]
    )
    later_means = np.cumprod(np.vstack([means[1:], np.ones_like(means[:1])])[::-1], axis=0)[::-1]
    total, variance = _by_quadratic_forms(tables, weights, later_means)

    squares = (variances + means**2).T
    error = (
        ROUNDING * (2 + len(tables)) * np.sum(variances.T * leave_one_out(squares), 1) @ weights**2
    )
    if np.any(error > _ENOUGH * variance) and (found := _by_norms(tables, weights, later_means)):
        (total, variance), error = found, 0 * error
    if np.any(error > _AS_SAMPLING * variance):
        raise NotSeparableError(
            "the GP has too little noise for the quick closed form, and too many points and "
            "inputs for the careful one"
        )
    # The values of f are rounded too, unless every input is certain.
    of_f = 2 * ROUNDING * np.sqrt((squares.prod(axis=1) * variances.any(axis=0)) @ squared_weights)
    return Decomposition(
        first, total, variance, error + of_f * (2 * np.sqrt(np.abs(variance)) + of_f)
    )


def _squares(columns: Array) -> Array:
    return np.einsum("pd,pd->d", columns, columns)


def _by_quadratic_forms(
    tables: list[Table], weights: Array, later_means: Array
) -> tuple[Array, Array]:
    size, outputs = weights.shape
    total, variance = np.zeros((len(tables), outputs)), np.zeros(outputs)
    scaled = [weights * each[:, None] for each in later_means]
    for block in blocks(size, max(16, _BLOCK_ENTRIES // max(size, 1))):
        covariances = [table.deviations[:, block].T @ table.deviations for table in tables]
        seconds = [
            each + np.outer(table.means[block], table.means)
            for each, table in zip(covariances, tables, strict=True)
        ]
        earlier = np.ones(covariances[0].shape)
        later = list(itertools.accumulate([earlier, *seconds[:0:-1]], np.multiply))[::-1]
        for q, covariance in enumerate(covariances):
            covariance *= earlier
            variance += np.sum(scaled[q][block] * (covariance @ scaled[q]), axis=0)
            covariance *= later[q]
            total[q] += np.sum(weights[block] * (covariance @ weights), axis=0)
            earlier = earlier * seconds[q]
    return total, variance


def _by_norms(
    tables: list[Table], weights: Array, later_means: Array
) -> tuple[Array, Array] | None:
    """Works with a root of each product of matrices. Returns None if that would take too long."""
    size, outputs = weights.shape
    if (
        sum(min(table.deviations.shape) * table.deviations.size for table in tables)
        > _MOST_WORK / 20
    ):
        return None
    roots = [_truncated_root(table.deviations) for table in tables]
    wholes = [np.vstack([table.means, root]) for table, root in zip(tables, roots, strict=True)]

    def ranks(some: list[Array]) -> list[int]:
        return list(itertools.accumulate(map(len, some), lambda a, b: min(a * b, size), initial=1))

    shapes = list(
        zip(ranks(wholes[:-1]), map(len, wholes), ranks(wholes[:0:-1])[::-1], strict=True)
    )
    work = size * sum(
        own * (before * after * outputs + min(own * max(before, after), size) * (before + after))
        for before, own, after in shapes
    )
    if (
        work > _MOST_WORK
        or size * max(own * max(before, after) for before, own, after in shapes) > _MOST_ENTRIES
    ):
        return None
    one = np.ones((1, size))
    earlier = itertools.accumulate(wholes[:-1], _root_of_product, initial=one)
    later = list(itertools.accumulate(wholes[:0:-1], _root_of_product, initial=one))[::-1]
    total, variance = np.zeros((len(tables), outputs)), np.zeros(outputs)
    for q, (before, root, after) in enumerate(zip(earlier, roots, later, strict=True)):
        with_own = _all_products(before, root)
        variance += _squares(with_own @ (weights * later_means[q][:, None]))
        total[q] = [np.sum((with_own @ (after * column).T) ** 2) for column in weights.T]
    return total, variance


def _truncated_root(deviations: Array) -> Array:
    """A matrix with the same Gram matrix, without the directions that hold only rounding."""
    _, sizes, directions = np.linalg.svd(deviations, full_matrices=False)
    return (sizes[:, None] * directions)[sizes > ROUNDING / 2 * sizes[:1]]


def _all_products(first: Array, second: Array) -> Array:
    """Each row of one times each row of the other. Its Gram matrix is the product of theirs."""
    return (first[:, None] * second).reshape(-1, first.shape[1])


def _root_of_product(first: Array, second: Array) -> Array:
    products = _all_products(first, second)
    upper: Any = np.linalg.qr(products, "r") if len(products) > products.shape[1] else products
    return upper
