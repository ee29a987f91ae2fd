"""The pilots' first latent points, from PCA, Isomap or t-SNE."""

from collections.abc import Callable

import numpy as np

from psistats.arrays import Array
from psistats.models.data.observations import Observations
from psistats.models.data.residuals import Residuals
from psistats.models.starts.components import lengthscales, principal_components
from psistats.models.starts.neighbours import isomap, tsne

_COMPONENTS = 50  # The methods see at most this many principal components of the data.
_MOST_UNFOLDED = 2  # A method gives this many dimensions. The rest are principal components.
_WEAK = 1 / 30  # A component below this share of the first's variance gets a longer lengthscale.
_MOST_IN_USE = 4  # This limits the sum of 1 / lengthscale² over those further dimensions.
_LEAST_NOISE, _MOST_NOISE = 0.005, 0.1  # These are shares of the data's mean square.
_ROUNDING = 1e-26  # A share of the data's mean square below this is rounding.
METHODS: dict[str, Callable[[Array, int], Array]] = {
    "pca": lambda scores, columns: scores[:, :columns],
    "isomap": isomap,
    "tsne": tsne,
}


def principal_scores(
    data: Observations, columns: int, generator: np.random.Generator
) -> tuple[Array, float]:
    """The leading scores (N, R) of what the covariates leave, and the share of it that they hold.

    They are scaled to its mean square, so that one kernel suits both.
    """
    residuals = Residuals(data, data.side.covariates)
    scores, variances = principal_components(residuals, max(columns, _COMPONENTS), generator)
    squares = residuals.mean_squares()
    if not variances.any() or squares.mean() < _ROUNDING * data.mean_square:
        cause = "constant" if data.side.covariates is None else "wholly explained by the covariates"
        raise ValueError(f"every column of the data is {cause}, so there is nothing to embed")
    scores, variances = scores[:, variances > 0], variances[variances > 0]
    share = min(1.0, variances.sum() / squares.sum())
    return scores * np.sqrt(squares.mean() * variances / variances.mean()), share


def latent_points(
    method: str, scores: Observations, columns: int, generator: np.random.Generator
) -> tuple[Array, Array]:
    """Standardised points (N, Q) for the rows of `principal_scores`, and lengthscales (Q,)."""
    X = METHODS[method](scores.Y, min(columns, scores.Y.shape[1], _MOST_UNFOLDED))
    X = X[:, X.std(axis=0) > 1e-8 * X.std(axis=0).max()]
    shares = np.ones(X.shape[1])
    if lacking := columns - X.shape[1]:
        more, variances = principal_components(Residuals(scores, X), lacking, generator)
        # With many dimensions in full use, all points would be far apart and the fit all noise.
        weights = np.minimum(1, variances / scores.Y[:, 0].var() / _WEAK)
        weights /= max(1, weights.sum() / _MOST_IN_USE)
        X, shares = np.hstack([X, more]), np.append(shares, weights)
    return (X - X.mean(axis=0)) / X.std(axis=0), lengthscales(shares)


def first_noise(scores: Observations, columns: int) -> float:
    """A noise variance below what so many principal components leave.

    At a higher one, weak dimensions would switch off before the fit came to need them.
    """
    left = scores.Y[:, columns:].var(axis=0)
    share = left.sum() / max(len(left), 1) / scores.mean_square
    return (
        float(np.clip(share / 3, _LEAST_NOISE, _MOST_NOISE) * scores.mean_square)
        / scores.precise_noise_scale
    )
