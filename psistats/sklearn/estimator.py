"""The estimator: scikit-learn's conventions, and defaults that need no tuning."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from psistats.arrays import Array, Indices, as_count, as_shaped, frames
from psistats.covariances.base import Kernel
from psistats.models import embedding, load
from psistats.psicomp import PSICOMP

_ROWS_A_POINT, _LEAST_POINTS, _MOST_POINTS = 8, 20, 100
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
        The number of inducing points. "auto" is one for every 8 rows, from 20 to 100.
    kernel
        Any psistats kernel. The default is an RBF with a lengthscale for each component.
    init
        "pca", "isomap", "tsne", or first latent means (N, n_components) of about unit variance.
        "auto" makes a short fit from each of the three, and goes on from the highest bound.
    max_iter
        Iterations of L-BFGS, by default 500. From 5,000 rows on it counts passes of minibatches,
        and the default is 3,000 steps or 10 passes, whichever is more.
    tol
        The fit ends once it gains less than this many nats for each observed value in 10
        iterations, or in 100 minibatches, and no component is switching off. None turns that off.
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

    def __init__(
        self,
        n_components: int = 2,
        *,
        num_inducing: int | str = "auto",
        kernel: Kernel | None = None,
        init: str | ArrayLike = "auto",
        max_iter: int | None = None,
        tol: float | None = embedding.TOL,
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
        self.per_column_noise = per_column_noise
        self.backend = backend
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: Any = None) -> "GPLVM":
        """Fit the model to ``X`` (N, D), and return the estimator. ``y`` is ignored."""
        matrix = self._read(X, reset=True)
        table: Any = embedding.as_table(matrix)
        if (features := embedding.observed_features(table, self.per_column_noise)) is not None:
            table = embedding.as_table(matrix, features)
        columns, rows = as_count("n_components", self.n_components), len(table.Y)
        recipe = embedding.Recipe(
            columns=columns,
            points=self._points(rows, columns),
            kernel=self.kernel,
            init=self._checked_init(rows, columns),
            max_iters=None if self.max_iter is None else as_count("max_iter", self.max_iter),
            tol=self.tol,
            per_column_noise=self.per_column_noise,
            backend=self.backend,
            verbose=bool(self.verbose),
            generator=np.random.default_rng(check_random_state(self.random_state).randint(2**31)),
        )
        (self.model_, self.init_), self._features = recipe.fit(table), features
        self.n_iter_ = self.model_.optimization_runs[-1].iterations
        relevance = self.model_.relevance()
        self.order_ = np.argsort(-relevance, kind="stable")
        self.relevance_, placed = relevance[self.order_], self.model_.infer_newX(table)
        self.embedding_ = self._ordered(placed.mean)
        self.embedding_variance_ = self._ordered(placed.variance)
        return self

    def fit_transform(self, X: ArrayLike, y: Any = None) -> Array:
        """Fit the model to ``X`` (N, D), and return a copy of ``embedding_``."""
        return self.fit(X).embedding_.copy()

    def transform(self, X: ArrayLike) -> Array:
        """The latent means (N, n_components) of the rows ``X`` (N, D)."""
        check_is_fitted(self)
        return self._ordered(self.model_.infer_newX(self._read_new(X)).mean)

    def inverse_transform(self, X: ArrayLike) -> Array:
        """The expected data (N, D) at the latent points ``X`` (N, n_components)."""
        check_is_fitted(self)
        points = check_array(embedding.read_matrix(X))
        as_shaped("X", points, NQ=(len(points), len(self.order_)))
        expected = np.full((len(points), self.n_features_in_), np.nan)
        fitted = slice(None) if self._features is None else self._features
        expected[:, fitted] = self.model_.predict(points[:, np.argsort(self.order_)])[0]
        return expected

    def score(self, X: ArrayLike, y: Any = None) -> float:
        """A lower bound on the log likelihood of the rows ``X`` (N, D), as a mean over them."""
        check_is_fitted(self)
        return embedding.mean_score(self.model_, self._read_new(X))

    def _read(self, X: Any, reset: bool) -> Any:
        """Reads the data as the models do. scikit-learn checks only its shape and its names."""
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

    def _read_new(self, X: Any) -> Any:
        return embedding.as_table(self._read(X, reset=False), self._features)

    def _points(self, rows: int, columns: int) -> int:
        if self.num_inducing != "auto":
            return as_count("num_inducing", self.num_inducing)
        usual = min(max(rows // _ROWS_A_POINT, _LEAST_POINTS), _MOST_POINTS)
        return min(rows, max(usual, 3 * columns))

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
