"""The estimator: scikit-learn's conventions, and defaults that need no tuning."""

import tempfile
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from psistats.arrays import Array, Indices, as_count, as_shaped, frames, labels, require
from psistats.covariances.base import Kernel
from psistats.models import embedding, load
from psistats.psicomp import PSICOMP

_PICKLE_VERSION = 2


class GPLVM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A nonlinear embedding with uncertainty, by the Bayesian GPLVM.

    The data may be an array, a frame or a sparse matrix, and NaN means missing. A feature with no
    values in the training data is left out, with a warning.

    Parameters
    ----------
    n_components
        The number of latent dimensions. Those that the data does not need are switched off.
    num_inducing
        The number of inducing points. "auto" is one for every 8 rows, from 20 to 100, and one
        more than there are covariates.
    kernel
        Any psistats kernel. The default is an RBF with a lengthscale for each component.
    init
        "pca", "isomap", "tsne", or first latent means (N, n_components) of about unit variance.
        "auto" races short fits from all three, and goes on from the highest bound.
    max_iter
        The most iterations of L-BFGS, by default 500. From 5,000 rows on it counts passes of
        minibatches, and the default is 3,000 steps or 10 passes, whichever is more.
    tol
        The fit ends once it gains less than this many nats for each observed value in 10
        iterations, or in 100 minibatches, and no component is switching off. None turns that off.
    whiten
        With True, the components in use have about unit variance. False scales each by its
        relevance, so that distances in the embedding follow those in the data.
    per_column_noise
        Whether each feature has its own noise variance.
    backend
        A backend's name, or a `psistats.PSICOMP`.
    verbose
        Whether to show progress.
    random_state
        None, a seed or a `numpy.random.RandomState`.

    Attributes
    ----------
    embedding_
        (N, n_components): the training rows' latent means, as `transform` gives them.
    embedding_variance_
        (N, n_components): their variances.
    relevance_
        (n_components,): how much each component matters, from the most to the least.
    model_
        The fitted `psistats.models.BayesianGPLVM`.
    order_
        (n_components,): for each component, its latent dimension in ``model_``.
    init_
        The name of the start that was used, or "given".
    n_iter_
        The number of iterations or passes that were made.
    n_features_in_
        D.
    feature_names_in_
        (D,): the columns' names, if the data was a frame with names that are text.
    """

    _features: Indices | None = None  # The model has these features, or with None all of them.
    _importances: Array | None = None
    _scales: Any = 1.0  # The components are the latent dimensions times these.
    # With scikit-learn's metadata routing, a pipeline or a search passes any covariates on.
    __metadata_request__fit: ClassVar = {"covariates": True}
    __metadata_request__transform: ClassVar = {"covariates": True}
    __metadata_request__inverse_transform: ClassVar = {"covariates": True}
    __metadata_request__score: ClassVar = {"covariates": True}

    def __init__(
        self,
        n_components: int = 2,
        *,
        num_inducing: int | str = "auto",
        kernel: Kernel | None = None,
        init: str | ArrayLike = "auto",
        max_iter: int | None = None,
        tol: float | None = embedding.TOL,
        whiten: bool = True,
        per_column_noise: bool = False,
        backend: str | PSICOMP = "auto",
        verbose: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_components = n_components
        self.num_inducing = num_inducing
        self.kernel = kernel
        self.init = init
        self.max_iter = max_iter
        self.tol = tol
        self.whiten = whiten
        self.per_column_noise = per_column_noise
        self.backend = backend
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: Any = None, covariates: ArrayLike | None = None) -> "GPLVM":
        """Fit the model to ``X`` (N, D), and return the estimator. ``y`` is ignored.

        The additive effect of ``covariates`` (N, C), such as batches, is kept out of the embedding.
        The methods for new rows then need those rows' covariates.
        """
        matrix = self._read(X, covariates, reset=True)
        table: Any = embedding.as_table(matrix)
        if (features := embedding.observed_features(table, self.per_column_noise)) is not None:
            table = embedding.as_table(matrix, features)
        if not isinstance(self.whiten, bool | np.bool_):
            raise TypeError(f"whiten is {self.whiten!r}; expected True or False")
        columns = as_count("n_components", self.n_components)
        recipe = embedding.Recipe(
            columns=columns,
            points=self.num_inducing,
            kernel=self.kernel,
            init=self._checked_init(len(table.Y), columns),
            max_iters=None if self.max_iter is None else as_count("max_iter", self.max_iter),
            tol=self.tol,
            per_column_noise=self.per_column_noise,
            backend=self.backend,
            verbose=bool(self.verbose),
            seed=_seed(self.random_state),
        )
        names = np.asarray(getattr(self, "feature_names_in_", range(self.n_features_in_)))
        names = names if features is None else names[features]
        self.model_, self.init_ = recipe.fit(table, covariates, names.tolist())
        self._features, self._importances = features, None
        self.n_iter_ = self.model_.optimization_runs[-1].iterations
        relevance = self.model_.relevance()
        self.order_ = np.argsort(-relevance, kind="stable")
        self.relevance_, placed = relevance[self.order_], self.model_.infer_newX(table, covariates)
        self._scales = 1.0 if self.whiten else self.relevance_.copy()
        self.embedding_ = self._ordered(placed.mean) * self._scales
        self.embedding_variance_ = self._ordered(placed.variance) * self._scales**2
        return self

    def fit_transform(
        self, X: ArrayLike, y: Any = None, covariates: ArrayLike | None = None
    ) -> Array:
        """Fit the model to ``X`` (N, D), and return a copy of ``embedding_``."""
        return self.fit(X, covariates=covariates).embedding_.copy()

    def transform(self, X: ArrayLike, covariates: ArrayLike | None = None) -> Array:
        """The latent means (N, n_components) of the rows ``X`` (N, D)."""
        check_is_fitted(self)
        placed = self.model_.infer_newX(self._read_new(X, covariates), covariates)
        return self._ordered(placed.mean) * self._scales

    def inverse_transform(self, X: ArrayLike, covariates: ArrayLike | None = None) -> Array:
        """The expected data (N, D) at the latent points ``X`` (N, n_components)."""
        check_is_fitted(self)
        labels.require_rows_in_step(X=X, covariates=covariates)
        points = check_array(embedding.read_matrix(X))
        as_shaped("X", points, NQ=(len(points), len(self.order_)))
        points = points / np.where(self._scales, self._scales, np.inf)
        return self._all_features(
            self.model_.predict(points[:, np.argsort(self.order_)], covariates)[0]
        )

    def score_samples(self, X: ArrayLike, covariates: ArrayLike | None = None) -> Array:
        """(N,): a lower bound on the log likelihood of each row of ``X`` (N, D).

        Outliers score low. Only a row's observed values count, so compare rows with like gaps.
        """
        check_is_fitted(self)
        return embedding.scores(self.model_, self._read_new(X, covariates), covariates)

    def score(
        self,
        X: ArrayLike,
        y: Any = None,
        covariates: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> float:
        """The mean of `score_samples` over the rows ``X`` (N, D), with any weights (N,)."""
        scores, weights = self.score_samples(X, covariates), None
        if sample_weight is not None:
            weights = as_shaped("sample_weight", sample_weight, N=scores.shape)
            require("sample_weight", weights, "finite and non-negative")
        return float(np.average(scores, weights=weights))

    def sample(
        self,
        n_samples: int = 1,
        random_state: int | np.random.RandomState | None = None,
        covariates: ArrayLike | None = None,
    ) -> Array:
        """(n_samples, D): new rows, with noise, from where the training rows lie.

        Without ``covariates`` (n_samples, C), each takes those of a training row near it.
        """
        check_is_fitted(self)
        count, generator = (
            as_count("n_samples", n_samples),
            np.random.default_rng(_seed(random_state)),
        )
        return self._all_features(embedding.sample(self.model_, count, covariates, generator))

    @property
    def feature_importances_(self) -> Array:
        """(n_components, D): the share of each feature's variance that each component accounts for.

        It is a first-order Sobol index, with the noise counted in the variance. The rest is
        noise, covariates, and what components do only together. It is computed when first read.
        """
        check_is_fitted(self)
        if self._importances is None:
            shares = embedding.first_order_shares(self.model_)
            self._importances = self._all_features(shares[self.order_])
        return self._importances

    def plot_feature_importances(self, top: int = 20, ax: Any = None) -> Any:
        """Draw `feature_importances_` for the ``top`` features, and return matplotlib's axes."""
        shares = self.feature_importances_
        chosen = np.argsort(-shares.sum(axis=0), kind="stable")[: as_count("top", top)]
        chosen = chosen[~np.isnan(shares[0, chosen])]
        names = np.asarray(getattr(self, "feature_names_in_", range(self.n_features_in_)))
        return embedding.plot_shares(shares[:, chosen], list(map(str, names[chosen])), ax)

    def _read(self, X: Any, covariates: Any, reset: bool) -> Any:
        """Reads the data as the models do. scikit-learn checks only its shape and its names."""
        labels.require_rows_in_step(X=X, covariates=covariates)
        X = frames.data_columns("X", X)
        try:
            matrix = embedding.read_matrix(X)
        except TypeError:
            if isinstance(X, np.ndarray) and X.dtype.kind in "cO":
                check_array(X, ensure_all_finite=False)  # Its conventions prescribe these errors.
            raise
        check_array(
            matrix,
            accept_sparse=True,
            dtype=None,
            ensure_all_finite=False,
            ensure_min_samples=2 if reset else 1,
            estimator=self,
        )
        named = matrix if frames.column_labels(X) is None else X
        validate_data(self, named, reset=reset, skip_check_array=True)
        return matrix

    def _read_new(self, X: Any, covariates: Any) -> Any:
        return embedding.as_table(self._read(X, covariates, reset=False), self._features)

    def _all_features(self, outputs: Array) -> Array:
        """Puts NaN in the place of the features that the model lacks."""
        whole = np.full((len(outputs), self.n_features_in_), np.nan)
        whole[:, slice(None) if self._features is None else self._features] = outputs
        return whole

    def _checked_init(self, rows: int, columns: int) -> str | Array:
        if not isinstance(self.init, str):
            return as_shaped("init", self.init, NQ=(rows, columns))
        if self.init not in ("auto", *embedding.STARTS):
            raise ValueError(
                f"init is {self.init!r}; expected 'auto', 'pca', 'isomap', 'tsne' or an array"
            )
        return self.init

    def _ordered(self, array: Array) -> Array:
        return array.take(self.order_, axis=1)

    @property
    def _n_features_out(self) -> int:
        return len(self.order_)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """The model goes as its saved file, which every later release can open."""
        state = {**super().__getstate__(), "_format": _PICKLE_VERSION}
        state.pop("_importances", None)
        if "model_" in state:
            with tempfile.TemporaryDirectory() as folder:
                self.model_.save(path := Path(folder, "model"))
                state["model_"] = path.read_bytes()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("_format", 1) > _PICKLE_VERSION:
            raise ValueError("this estimator was pickled by a newer psistats. Upgrade psistats")
        super().__setstate__({**GPLVM().get_params(), **state})  # Newer options get defaults.
        if "model_" in state:
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "model")).write_bytes(state["model_"])
                self.model_ = load(path, self.backend)


def _seed(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31))
