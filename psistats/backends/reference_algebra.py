"""The per-row linear algebra of the NumPy backend, which quadrature also uses."""

import numpy as np

from psistats.arrays import Array
from psistats.backends.double_double import DoubleDouble

HUGE = 1e300  # stands in for an infinite mean or variance
LEAST_HEIGHT = 1e-100  # keeps squared inverses finite, and changes only values below itself
_FAR = 1e8  # a scaled distance that gives 0 already; capped so that 0 * distance is finite
_NEARLY_SINGULAR = 1e-3  # an eigenvalue at unit diagonal


class Whitening:
    """Inverts ``covariance + diag(lengths²)``, which is scaled by ``width`` to a unit diagonal.

    In those units ``precision = matrix matrixᵀ`` is the inverse, with ``matrix`` upper triangular,
    and ``gain`` is the covariance times the precision.
    """

    def __init__(self, covariance: Array, lengths: Array) -> None:
        deviation = np.sqrt(np.einsum("nqq->nq", covariance).clip(0, HUGE))
        self.width = width = np.hypot(lengths, deviation)
        self.height, eye = lengths / width, np.eye(width.shape[1])
        unit = np.fmax(-1, np.fmin(covariance / width[:, :, None] / width[:, None], 1))
        np.einsum("nqq->nq", unit)[:] = 1
        try:
            if not (self.height**2 > _NEARLY_SINGULAR).all():  # These bound the eigenvalues.
                np.linalg.cholesky(unit - _NEARLY_SINGULAR * eye)
            factor = np.linalg.cholesky(unit).swapaxes(1, 2)
        except np.linalg.LinAlgError:  # the sum may have rounded the lengths away
            singular = np.linalg.eigvalsh(unit)[:, 0] < _NEARLY_SINGULAR
            unit[singular] = eye
            factor = np.linalg.cholesky(unit).swapaxes(1, 2)
            root = covariance_root(covariance[singular]) / width[singular, None]
            factor[singular] = _widen(root, self.height[singular].clip(min=LEAST_HEIGHT))
        self.matrix = _inverse_of_triangle(factor)
        self.precision = self.matrix @ self.matrix.swapaxes(1, 2)
        self.gain = eye - self.height[:, :, None] ** 2 * self.precision
        # At long lengthscales that diagonal cancels, so it is computed again in another way.
        before, after = factor * (1 - eye), self.matrix * (1 - eye)
        variance_share, own = (deviation / width) ** 2, self.matrix.diagonal(0, 1, 2)
        small = (variance_share - np.einsum("nrq,nrq->nq", before, before)) * own**2
        small -= self.height**2 * np.einsum("nqr,nqr->nq", after, after)
        np.copyto(np.einsum("nqq->nq", self.gain), small, where=variance_share < 0.5)


def _inverse_of_triangle(factor: Array) -> Array:
    """Inverts upper triangles (N, Q, Q) all at once, where LAPACK would take them one by one."""
    inverse, factor = np.zeros(factor.shape[::-1]), np.ascontiguousarray(np.moveaxis(factor, 0, 2))
    for q in reversed(range(len(factor))):
        inverse[q, q] = 1
        inverse[q] -= np.einsum("rn,rsn->sn", factor[q, q + 1 :], inverse[q + 1 :])
        inverse[q] /= factor[q, q]
    return np.ascontiguousarray(np.moveaxis(inverse, 2, 0))


def covariance_root(covariance: Array, rounding: float = 2.0**-102) -> Array:
    """R with ``Rᵀ R = covariance``, by pivoted Cholesky, accurate at each dimension's scale."""
    # The halves of the root of the largest double would overflow when squared.
    shrink = np.where(np.abs(covariance).max(axis=(1, 2), keepdims=True) > HUGE, 2.0, 1.0)
    covariance = covariance / shrink**2
    # What is left of a nearly singular matrix lies in its last digits.
    left = DoubleDouble.of(np.tril(covariance) + np.tril(covariance, -1).swapaxes(1, 2))
    root, each = np.zeros(covariance.shape), np.arange(len(covariance))
    diagonal = np.s_[:, np.arange(root.shape[1]), np.arange(root.shape[1])]
    noise = 4 * root.shape[1] * rounding * np.abs(covariance[diagonal])
    zeros = DoubleDouble.of(np.zeros_like(noise))
    for line in root.swapaxes(0, 1):
        variances = left[diagonal]
        deviations = variances.where(variances.high > noise, zeros).root()
        if not deviations.high.any():
            break
        pivot = deviations.high.argmax(axis=1)
        # Rounding can take a correlation past 1.
        column = (left[each, pivot] / deviations[each, pivot, None]).within(deviations)
        line[:] = column.high
        left -= column[:, :, None] * column[:, None]
    return root * shrink


def _widen(root: Array, lengths: Array) -> Array:
    """The triangular root of ``rootᵀ root + diag(lengths²)``, by rotations that square nothing."""
    factor = np.asarray(np.linalg.qr(root, "r"))
    added = lengths[:, None] * np.eye(lengths.shape[1])
    for step in range(lengths.shape[1]):  # line j of `added` meets line j + step of the factor
        lines = factor[:, step:]
        ends = np.stack([lines.diagonal(step, 1, 2), added.diagonal(step, 1, 2)])[..., None]
        cosine, sine = ends / np.hypot(*ends)
        lines[:], added = cosine * lines + sine * added, cosine * added - sine * lines
        added = np.triu(added[:, :-1], step + 1)
    return factor


def scaled(difference: Array, length: Array) -> Array:
    return np.clip(difference / length, -_FAR, _FAR)


def leave_one_out(factors: Array) -> Array:
    """For each entry, the product of the others on the last axis. Zeros need no special care."""
    others = np.ones_like(factors)
    others[..., 1:] *= np.cumprod(factors[..., :-1], axis=-1)
    others[..., :-1] *= np.cumprod(factors[..., :0:-1], axis=-1)[..., ::-1]
    return others
