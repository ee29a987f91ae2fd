"""Chooses the first latent points, by short fits from several starts.

These pilot fits see only a sample of the rows, on the leading principal components, so their cost
does not grow with the data. The best of them then places every row.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.manifold import TSNE, Isomap
from threadpoolctl import threadpool_limits

from psistats.arrays import Array
from psistats.covariances.base import Kernel
from psistats.covariances.kernels import RBF
from psistats.models import BayesianGPLVM, FitWarning, start
from psistats.models.arguments import read_data
from psistats.models.latent_start import lengthscales
from psistats.models.observations import Observations
from psistats.models.ranks import Ranks
from psistats.models.residuals import Residuals

VARIANCE = 0.01  # of a first latent point; more would blur the neighbourhoods that a start found
_MOST_ROWS, _COMPONENTS, _ITERATIONS = 2000, 50, 30  # of a pilot fit
_MOST_UNFOLDED = 2  # dimensions of a start; any others are principal components of what is left
_WEAK = 1 / 30  # of the first component's variance; a weaker one starts at a longer lengthscale
_MOST_IN_USE = 4  # the sum of those other dimensions' first 1 / lengthscale²
_NEIGHBOURS, _PERPLEXITY, _TSNE_ITERATIONS = 10, 30, 300


def _pca(scores: Array, columns: int, generator: np.random.Generator) -> Array:
    return scores[:, :columns]


def _isomap(scores: Array, columns: int, generator: np.random.Generator) -> Array:
    neighbours = min(_NEIGHBOURS, len(scores) - 1)
    isomap = Isomap(n_neighbors=neighbours, n_components=columns, eigen_solver="dense")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it joins up clusters which are apart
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
    with threadpool_limits(1, "openmp"):  # or the order of its sums would vary
        return np.asarray(tsne.fit(scores).embedding_, np.float64)


STARTS = {"pca": _pca, "isomap": _isomap, "tsne": _tsne}


def principal_scores(Y: Any, columns: int, generator: np.random.Generator) -> Array:
    """(N, R), with the mean square of the centred ``Y``, so that one kernel suits both."""
    data = _centred(Y)
    scores, variances = _components(data, None, max(columns, _COMPONENTS), generator)
    if not (found := variances > 0).any():
        raise ValueError("every feature of X is constant, so there is nothing to embed")
    return scores[:, found] * np.sqrt(data.mean_square * variances[found] / variances[found].mean())


def race(
    scores: Array,
    names: Sequence[str],
    columns: int,
    kernel: Kernel | None,
    build: Callable[..., BayesianGPLVM],
    generator: np.random.Generator,
) -> dict[str, BayesianGPLVM]:
    """A pilot fit from each of the named starts. ``build`` takes ``Y``, ``X`` and ``kernel``."""
    if len(scores) > _MOST_ROWS:
        scores = scores[np.sort(generator.choice(len(scores), _MOST_ROWS, replace=False))]
    pilots, data = {}, _centred(scores)
    for name in names:
        X = STARTS[name](scores, min(columns, scores.shape[1], _MOST_UNFOLDED), generator)
        X = X[:, X.std(axis=0) > 1e-8 * X.std(axis=0).max()]
        shares = np.ones(X.shape[1])
        if lacking := columns - X.shape[1]:
            more, variances = _components(data, X, lacking, generator)
            # With many dimensions in full use, all points would be far apart and the fit all noise.
            weights = np.minimum(1, variances / scores[:, 0].var() / _WEAK)
            weights /= max(1, weights.sum() / _MOST_IN_USE)
            X, shares = np.hstack([X, more]), np.append(shares, weights)
        usual = RBF(data.mean_square, lengthscales(shares))
        X = (X - X.mean(axis=0)) / X.std(axis=0)
        pilots[name] = build(scores, X=X, kernel=usual if kernel is None else kernel)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FitWarning)  # the fit itself will tell
            pilots[name].optimize("lbfgsb", max_iters=_ITERATIONS)
    return pilots


def _centred(Y: Any) -> Observations:
    return read_data(Y, True, None, None, Ranks())


def _components(
    data: Observations, explained: Array | None, columns: int, generator: np.random.Generator
) -> tuple[Array, Array]:
    residuals = Residuals(data, explained, Ranks())
    return start.principal_components(residuals, columns, generator, Ranks())
