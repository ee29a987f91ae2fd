"""The first latent points of a GPLVM, and a kernel and inducing points that suit them."""

import numpy as np

from psistats.arrays import Array
from psistats.covariances.base import Kernel
from psistats.covariances.kernels import RBF, Bias, Linear
from psistats.models import start
from psistats.models.observations import Observations
from psistats.models.priors import Prior
from psistats.models.ranks import Ranks
from psistats.models.residuals import Residuals

VARIANCE_SHARE = 0.1  # of the prior's
_LONGEST = 100.0  # a lengthscale, over the prior's standard deviation
_MOST_OFF_CENTRE = 30  # a covariate's mean, in its standard deviations


def from_data(
    data: Observations, prior: Prior, columns: int, generator: np.random.Generator, ranks: Ranks
) -> tuple[Array, Array, Array]:
    """Means (N, Q), variances (N, Q), and lengthscales (Q,) that are longer for weak components.

    A column starts at the prior if that tells the rows apart. The others, where every gradient
    would then be 0, take principal components of what those columns and the covariates leave.
    """
    shape = len(data.Y), columns
    mean, variance = (np.broadcast_to(each, shape).copy() for each in prior[:2])
    is_free, lengths = ranks.moments(mean)[1] == 0, np.ones(columns)
    if is_free.any():
        known = [] if data.known.covariates is None else [data.known.covariates]
        known += [] if is_free.all() else [mean[:, ~is_free]]
        residuals = Residuals(data, np.hstack(known) if known else None, ranks)
        scores, sizes = start.principal_components(residuals, int(is_free.sum()), generator, ranks)
        for column, score in zip(np.flatnonzero(is_free), scores.T, strict=True):
            mean[:, column] += np.sqrt(variance[:, column]) * score
            variance[:, column] *= VARIANCE_SHARE
        if sizes[0]:
            lengths[is_free] = lengthscales(sizes / sizes[0])
    width = np.sqrt(prior.pooled(ranks).variance)
    return mean, variance, lengths * np.where(width > 0, width, 1.0)


def lengthscales(shares: Array) -> Array:
    """For components with these shares of the strongest one's variance, which gets 1."""
    return np.maximum(shares, _LONGEST**-2) ** -0.5


def default_kernel(data: Observations, lengths: Array, ranks: Ranks) -> Kernel:
    """An RBF on the latent columns. Covariates add a linear term, and a bias as its intercept."""
    if (covariates := data.known.covariates) is None:
        return RBF(data.mean_square, lengths)
    centre, spread = ranks.moments(covariates)
    spread = np.where(spread > 0, spread, np.where(centre, np.abs(centre), 1.0))
    for column in np.flatnonzero(np.abs(centre) > _MOST_OFF_CENTRE * spread)[:1]:
        name = repr(data.covariate_names[column]) if data.covariate_names else column
        raise ValueError(
            f"covariate {name} has the mean {centre[column]:.4g} and varies by only "
            f"{spread[column]:.2g}, so its linear term would be lost to rounding. Subtract its mean"
        )
    latent, known = np.split(np.arange(len(lengths) + len(centre)), [len(lengths)])
    return (
        RBF(start.signal(data, ranks).mean(), lengths, active_dims=latent)
        + Linear(data.mean_square / spread**2, active_dims=known)
        + Bias(data.mean_square * (1 + np.sum((centre / spread) ** 2)))
    )
