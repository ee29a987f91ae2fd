"""The estimator's first latent points, from PCA, Isomap or t-SNE. This needs scikit-learn."""

import warnings

import numpy as np
from sklearn.manifold import TSNE, Isomap

from psistats.arrays import Array
from psistats.models.data.observations import Observations
from psistats.models.data.residuals import Residuals
from psistats.models.starts.components import lengthscales, principal_components
from psistats.system.machine import one_openmp_thread

_COMPONENTS = 50  # The methods see at most this many principal components of the data.
_MOST_UNFOLDED = 2  # A method gives this many dimensions. The rest are principal components.
_WEAK = 1 / 30  # A component below this share of the first's variance gets a longer lengthscale.
_MOST_IN_USE = 4  # This limits the sum of 1 / lengthscale² over those further dimensions.
_NEIGHBOURS, _PERPLEXITY, _TSNE_ITERATIONS = 10, 30, 300


def _pca(scores: Array, columns: int, generator: np.random.Generator) -> Array:
    return scores[:, :columns]


def _isomap(scores: Array, columns: int, generator: np.random.Generator) -> Array:
    neighbours = min(_NEIGHBOURS, len(scores) - 1)
    isomap = Isomap(n_neighbors=neighbours, n_components=columns, eigen_solver="dense")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns when it joins up clusters, which suits us.
        return np.asarray(isomap.fit(scores).embedding_)


def _tsne(scores: Array, columns: int, generator: np.random.Generator) -> Array:
    first = scores[:, :columns]
    tsne = TSNE(
        columns,
        perplexity=min(_PERPLEXITY, len(scores) / 3),
        max_iter=_TSNE_ITERATIONS,
        init=1e-4 * first / first[:, 0].std(),
        random_state=generator.integers(2**31),
    )
    with one_openmp_thread():  # With more threads the order of its sums would vary.
        return np.asarray(tsne.fit(scores).embedding_, np.float64)


METHODS = {"pca": _pca, "isomap": _isomap, "tsne": _tsne}


def principal_scores(data: Observations, columns: int, generator: np.random.Generator) -> Array:
    """The leading scores (N, R), scaled to the data's mean square so that one kernel suits both."""
    scores, variances = principal_components(Residuals(data), max(columns, _COMPONENTS), generator)
    found = variances > 0
    return scores[:, found] * np.sqrt(data.mean_square * variances[found] / variances[found].mean())


def latent_points(
    method: str, scores: Observations, columns: int, generator: np.random.Generator
) -> tuple[Array, Array]:
    """Standardised points (N, Q) for the rows of `principal_scores`, and lengthscales (Q,)."""
    # t-SNE works in float32. An exact power of 2 brings extreme units within its range.
    unit = 2.0 ** (24 * round(np.log2(scores.mean_square) / 48))
    X = METHODS[method](scores.Y / unit, min(columns, scores.Y.shape[1], _MOST_UNFOLDED), generator)
    X = X[:, X.std(axis=0) > 1e-8 * X.std(axis=0).max()]
    shares = np.ones(X.shape[1])
    if lacking := columns - X.shape[1]:
        more, variances = principal_components(Residuals(scores, X), lacking, generator)
        # With many dimensions in full use, all points would be far apart and the fit all noise.
        weights = np.minimum(1, variances / scores.Y[:, 0].var() / _WEAK)
        weights /= max(1, weights.sum() / _MOST_IN_USE)
        X, shares = np.hstack([X, more]), np.append(shares, weights)
    return (X - X.mean(axis=0)) / X.std(axis=0), lengthscales(shares)
