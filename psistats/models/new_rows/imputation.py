"""Means and variances for the gaps in new rows.

A fit leaves the latent points on thin sheets, and a row with gaps may suit several places on them.
So a new row's prior is a `Mixture`. A few likely components each give a Laplace approximation.
"""

import numpy as np
from scipy.special import softmax

from psistats.arrays import Array
from psistats.models.inference.latent import Prior
from psistats.models.new_rows.fitted import FittedGP, NewRows
from psistats.models.new_rows.landmarks import LandmarkSearch
from psistats.models.new_rows.laplace import Laplace
from psistats.models.new_rows.mixture import Mixture
from psistats.rows import blocks, diagonal
from psistats.system.memory import floats

_COMPONENTS = 16
_TEMPERATURE = 3.0  # It flattens the evidence, since no fit is as exact as it takes itself to be.


def impute(gp: FittedGP, new: NewRows, has_prior: bool) -> tuple[Array, Array]:
    """Means and variances (N, D). The rows' own prior, if they have one, is further evidence."""
    mean, variance = np.array(new.Y[:], float), np.zeros(new.Y.shape)
    search, mixture = LandmarkSearch(gp), Mixture(gp)
    count, outputs, columns = min(_COMPONENTS, len(gp.landmarks.mean)), new.Y.shape[1], gp.columns
    for_one = outputs * (3 * columns + 14) + 8 * columns * (columns + 10)
    for_one += gp.process.points * (gp.process.Z.shape[1] + 6)
    gp.budget.require(4 * floats(count * for_one))
    gappy = np.flatnonzero(np.isnan(mean).any(axis=1))
    for block in blocks(len(gappy), gp.rows_at_once(floats(count * for_one))):
        some = new.cut(gappy[block])
        chosen = search.likeliest(some, count, with_prior=has_prior, is_sample=True).ravel()
        repeated = some.cut(np.repeat(np.arange(len(some.Y)), count))
        centres, covariances = mixture.components(chosen)
        log_weights = np.zeros(len(chosen))
        if has_prior:
            centres, covariances, log_weights = _times_prior(repeated.prior, centres, covariances)
        evidence, *moments = Laplace(gp, repeated, centres, covariances).moments()
        weights = softmax((log_weights + evidence / _TEMPERATURE).reshape(-1, 1, count), axis=2)
        means, variances = (each.reshape(-1, count, outputs) for each in moments)
        mixed, is_gap = weights @ means, np.isnan(some.Y)
        mean[gappy[block]] = np.where(is_gap, mixed[:, 0], some.Y)
        variance[gappy[block]] = is_gap * (weights @ (variances + (means - mixed) ** 2))[:, 0]
    return mean, variance


def _times_prior(prior: Prior, means: Array, covariances: Array) -> tuple[Array, Array, Array]:
    """Each Gaussian times its row's prior: the means, covariances and logarithms of the masses."""
    gaps = prior.mean - means
    # A component among known points must not hold the new row to their values.
    diagonal(covariances)[...] += 1e-6 * (gaps**2 + prior.variance) + 1e-150
    sums = covariances.copy()
    diagonal(sums)[...] += prior.variance
    solved = np.linalg.solve(sums, np.concatenate([gaps[:, :, None], covariances], axis=2))
    log_masses = -(np.sum(gaps * solved[:, :, 0], axis=1) + np.linalg.slogdet(sums)[1]) / 2
    moved = prior.mean - prior.variance * solved[:, :, 0]
    return moved, prior.variance[:, :, None] * solved[:, :, 1:], log_masses
