"""Means and variances for the gaps in new rows.

A fit leaves the latent points on thin sheets, and a row with gaps may suit several places on them.
So a new row's prior is a mixture with a Gaussian at each training point, shaped like the cloud of
that point's neighbours. A few likely components each give a Laplace approximation.
"""

import numpy as np
from scipy.spatial import KDTree
from scipy.special import softmax

from psistats.arrays import Array, Indices
from psistats.models.kernel_parameters import relevance
from psistats.models.laplace import Laplace
from psistats.models.new_rows import Fitted, NewRows
from psistats.models.priors import Prior
from psistats.prediction.parts import covariance_of, diagonal, mean_of
from psistats.rows import blocks

_COMPONENTS = 16
_LEAST_NEIGHBOURS, _WIDENING = 10, 2.0  # of a cloud, and of its scatter
_TEMPERATURE = 3.0  # of the evidence, since no fit is as exact as it takes itself to be


def impute(fitted: Fitted, new: NewRows, has_prior: bool) -> tuple[Array, Array]:
    """The rows' own prior, if they have one, counts as further evidence."""
    mean, variance, clouds = np.array(new.Y[:], float), np.zeros(new.Y.shape), _Clouds(fitted)
    count, outputs = min(_COMPONENTS, len(fitted.landmarks.rows.mean)), new.Y.shape[1]
    columns, points = fitted.columns, len(fitted.point.Z)
    entries = count * (outputs * (3 * columns + 14) + 8 * columns * (columns + 10) + 4 * points)
    fitted.require_room(entries)
    gappy = np.flatnonzero(np.isnan(mean).any(axis=1))
    for block in blocks(len(gappy), fitted.rows_at_once(entries)):
        some = new.cut(gappy[block])
        given = some.Y, some.known, some.prior if has_prior else None
        chosen = fitted.landmarks.likeliest(*given, count, is_sample=True).ravel()
        repeated = some.cut(np.repeat(np.arange(len(some.Y)), count))
        centres, covariances = clouds.at(chosen)
        log_weights = np.zeros(len(chosen))
        if has_prior:
            centres, covariances, log_weights = _times(repeated.prior, centres, covariances)
        evidence, *parts = Laplace(fitted, repeated, centres, covariances).moments()
        weights = softmax((log_weights + evidence / _TEMPERATURE).reshape(-1, 1, count), axis=2)
        means, variances = (each.reshape(-1, count, outputs) for each in parts)
        mixed, is_gap = weights @ means, np.isnan(some.Y)
        mean[gappy[block]] = np.where(is_gap, mixed[:, 0], some.Y)
        variance[gappy[block]] = is_gap * (weights @ (variances + (means - mixed) ** 2))[:, 0]
    return mean, variance


class _Clouds:
    """The Gaussians at the landmarks."""

    def __init__(self, fitted: Fitted) -> None:
        columns, point = fitted.columns, fitted.point
        landmarks = fitted.landmarks.rows.cut(np.s_[:, :columns])
        self._centres, self._variances = mean_of(landmarks), covariance_of(landmarks)
        importance = relevance(point.kernel, np.ones(point.Z.shape[1]))[:columns]
        self._tree = KDTree(self._centres * importance)
        # With fewer neighbours than this a cloud would be flat in some direction.
        self._size = min(max(_LEAST_NEIGHBOURS, columns + 1), len(self._centres))

    def at(self, chosen: Indices) -> tuple[Array, Array]:
        """Means (n, Q) and covariances (n, Q, Q)."""
        neighbours = self._tree.query(self._tree.data[chosen], range(1, self._size + 1))[1]
        offsets = self._centres[neighbours] - self._centres[chosen, None]
        covariances = offsets.swapaxes(1, 2) @ offsets * (_WIDENING / self._size)
        diagonal(covariances)[...] += self._variances[chosen]
        return self._centres[chosen], covariances


def _times(prior: Prior, means: Array, covariances: Array) -> tuple[Array, Array, Array]:
    """Each Gaussian times its row's prior: the means, covariances and logarithms of the masses."""
    gaps = prior.mean - means
    # A cloud of known points must not hold the new row to their values.
    diagonal(covariances)[...] += 1e-6 * (gaps**2 + prior.variance) + 1e-150
    sums = covariances.copy()
    diagonal(sums)[...] += prior.variance
    solved = np.linalg.solve(sums, np.concatenate([gaps[:, :, None], covariances], axis=2))
    log_masses = -(np.sum(gaps * solved[:, :, 0], axis=1) + np.linalg.slogdet(sums)[1]) / 2
    moved = prior.mean - prior.variance * solved[:, :, 0]
    return moved, prior.variance[:, :, None] * solved[:, :, 1:], log_masses
