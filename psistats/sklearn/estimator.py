"""The estimator: scikit-learn's conventions, and defaults that need no tuning."""

import functools
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from psistats.arrays import Array, as_array, as_count, as_shaped
from psistats.covariances.base import Kernel
from psistats.inputs import Gaussian
from psistats.machine import one_blas_thread
from psistats.models import BayesianGPLVM, load
from psistats.models.outputs import less, read_outputs, row_blocks, with_nan
from psistats.models.priors import Prior
from psistats.psicomp import PSICOMP
from psistats.sklearn import starts

_ROWS_FOR_BATCHES, _BATCH_SIZE = 5000, 1000
_ITERATIONS, _STEPS, _LEAST_PASSES = 500, 3000, 10
_ROWS_A_POINT, _LEAST_POINTS, _MOST_POINTS = 8, 20, 100
_PLACING_STEPS = 8  # for a row's first latent point, which need not be exact
_LEAST_ROWS_TO_RACE = 30  # fewer have no neighbourhoods to go by


class GPLVM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A nonlinear embedding with uncertainty, by the Bayesian GPLVM.

    The data may be an array, a frame or a sparse matrix, and NaN means missing.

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

    def __init__(
        self,
        n_components: int = 2,
        *,
        num_inducing: int | str = "auto",
        kernel: Kernel | None = None,
        init: str | ArrayLike = "auto",
        max_iter: int | None = None,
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
        self.per_column_noise = per_column_noise
        self.backend = backend
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: Any = None) -> "GPLVM":
        """Fit the model to ``X`` (N, D), and return the estimator. ``y`` is ignored."""
        # The model would borrow a float32 array, which its owner may go on to change.
        Y = self._read(X, reset=True, copy=True, ensure_min_samples=2)
        columns, rows = as_count("n_components", self.n_components), Y.shape[0]
        schedule = self._schedule(rows)
        generator = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        build = functools.partial(
            BayesianGPLVM,
            input_dim=columns,
            num_inducing=self._points(rows, columns),
            kernel=self.kernel,
            X_variance=starts.VARIANCE,
            backend=self.backend,
            seed=int(generator.integers(2**63)),
            center=True,
        )
        with one_blas_thread():
            name, first = self._start(Y, columns, build, generator)
        model = build(Y, per_column_noise=self.per_column_noise, **first)
        run = model.optimize(messages=bool(self.verbose), **schedule)
        self.model_, self.init_, self.n_iter_ = model, name, run.iterations
        self.order_ = np.argsort(-model.relevance(), kind="stable")
        self.relevance_ = model.relevance()[self.order_]
        placed = model.infer_newX(Y)
        self.embedding_, self.embedding_variance_ = map(self._ordered, placed._rows()[:2])
        return self

    def fit_transform(self, X: ArrayLike, y: Any = None) -> Array:
        """Fit the model to ``X`` (N, D), and return a copy of ``embedding_``."""
        return self.fit(X).embedding_.copy()

    def transform(self, X: ArrayLike) -> Array:
        """The latent means (N, n_components) of the rows ``X`` (N, D)."""
        check_is_fitted(self)
        return self._ordered(self.model_.infer_newX(self._read(X, reset=False)).mean)

    def inverse_transform(self, X: ArrayLike) -> Array:
        """The expected data (N, D) at the latent points ``X`` (N, n_components)."""
        check_is_fitted(self)
        points = check_array(with_nan(X))
        as_shaped("X", points, NQ=(len(points), len(self.order_)))
        return self.model_.predict(points[:, np.argsort(self.order_)])[0]

    def score(self, X: ArrayLike, y: Any = None) -> float:
        """A lower bound on the log likelihood of the rows ``X`` (N, D), as a mean over them."""
        check_is_fitted(self)
        Y, model = self._read(X, reset=False), self.model_
        rows, noise = model.infer_newX(Y)._rows(), model.likelihood.variance.values
        total, outputs = -Prior().divergences(rows, rows.zeros()).sum(), read_outputs("X", Y)[0]
        for block in row_blocks(outputs):
            mean, variance = model.predict(Gaussian(*rows.cut(block)[:2]), include_noise=False)
            squares = less(mean, outputs, block) ** 2 + variance
            total -= np.nansum(squares / noise + np.log(2 * np.pi * noise)) / 2
        return float(total / len(outputs))

    def _read(self, X: Any, **checks: Any) -> Any:
        if hasattr(X, "obsm"):  # NumPy would index an AnnData without end
            as_array("X", X)
        return validate_data(
            self,
            X if hasattr(X, "columns") else with_nan(X),  # scikit-learn would drop a mask
            accept_sparse="csr",
            dtype=[np.float64, np.float32],
            ensure_all_finite="allow-nan",
            **checks,
        )

    def _points(self, rows: int, columns: int) -> int:
        if self.num_inducing != "auto":
            return as_count("num_inducing", self.num_inducing)
        usual = min(max(rows // _ROWS_A_POINT, _LEAST_POINTS), _MOST_POINTS)
        return min(rows, max(usual, 3 * columns))

    def _schedule(self, rows: int) -> dict[str, Any]:
        given = None if self.max_iter is None else as_count("max_iter", self.max_iter)
        if rows < _ROWS_FOR_BATCHES:
            return {"optimizer": "lbfgsb", "max_iters": given or _ITERATIONS}
        passes = max(_LEAST_PASSES, _STEPS // math.ceil(rows / _BATCH_SIZE))
        return {"optimizer": "minibatch", "max_iters": given or passes, "batch_size": _BATCH_SIZE}

    def _start(
        self, Y: Any, columns: int, build: Any, generator: np.random.Generator
    ) -> tuple[str, dict[str, Any]]:
        """Its name, and the model's arguments for it."""
        if not isinstance(self.init, str):
            return "given", {"X": as_shaped("init", self.init, NQ=(Y.shape[0], columns))}
        if self.init not in ("auto", *starts.STARTS):
            raise ValueError(
                f"init is {self.init!r}; expected 'auto', 'pca', 'isomap', 'tsne' or an array"
            )
        names = [self.init]
        if self.init == "auto":
            names = list(starts.STARTS) if Y.shape[0] >= _LEAST_ROWS_TO_RACE else ["pca"]
        scores = starts.principal_scores(Y, columns, generator)
        if self.verbose:
            print(f"Trying the starts {', '.join(names)}", flush=True)
        pilots = starts.race(scores, names, columns, self.kernel, build, generator)
        name, pilot = max(pilots.items(), key=lambda item: item[1].log_likelihood())
        placed = pilot.infer_newX(scores, max_iters=_PLACING_STEPS)
        shared = {"kernel": pilot.kern.to_kernel(), "Z": pilot.Z.values}
        return name, {"X": placed.mean, "X_variance": placed.variance, **shared}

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
        state = dict(super().__getstate__())
        if "model_" in state:
            with tempfile.TemporaryDirectory() as folder:
                self.model_.save(path := Path(folder, "model"))
                state["model_"] = path.read_bytes()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model_" in state:
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "model")).write_bytes(state["model_"])
                self.model_ = load(path, self.backend)
