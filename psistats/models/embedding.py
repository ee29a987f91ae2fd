"""All that the scikit-learn estimator needs of the models: reading data, fitting and scoring."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from psistats.arrays import Array, Indices, as_count
from psistats.covariances.base import Kernel
from psistats.errors import warn
from psistats.inputs import Gaussian, as_inputs, read_inputs
from psistats.integrals import sobol_indices
from psistats.models.data.arguments import (
    read_data,
    read_number,
    require_moderate_scale,
    require_varying,
)
from psistats.models.data.outputs import (
    OutputTable,
    SparseRows,
    are_constant,
    read_outputs,
    row_blocks,
)
from psistats.models.fitting import batch_size_of
from psistats.models.gplvm import (
    BayesianGPLVM,
    draw_inputs,
    side_of_new_rows,
    start_name,
    training_inputs,
)
from psistats.models.inference.latent import Prior
from psistats.models.optimize import convergence, diagnosis, schedule
from psistats.models.plots import plot_shares as plot_shares
from psistats.models.starts import manifolds, pilots
from psistats.prediction import predict
from psistats.psicomp import PSICOMP

STARTS, TOL = list(manifolds.METHODS), convergence.PICTURE_TOL
_ROWS_A_POINT, _LEAST_POINTS, _MOST_POINTS = 8, 20, 100
_WORDING = diagnosis.Wording(
    "X",
    "or try another init or random_state",
    "Fit again",
    "pass it in covariates, or fit without per_column_noise",
)


def read_matrix(X: Any) -> Any:
    """``X`` as a NumPy array with NaN for the gaps, or as a sparse matrix. It shares no memory."""
    outputs = read_outputs("X", X, may_borrow=False)
    return outputs.matrix if isinstance(outputs, SparseRows) else outputs


def as_table(matrix: Any, features: Indices | None = None) -> OutputTable:
    """Some ``features`` of a `read_matrix`, in a form that a model need not read again."""
    matrix = matrix if features is None else matrix[:, features]
    is_dense = isinstance(matrix, np.ndarray)
    return OutputTable("X", matrix if is_dense else SparseRows("X", matrix, copy=False))


def observed_features(table: OutputTable, per_column_noise: bool) -> Indices | None:
    """The features that have any values, or None if all do. It refuses what cannot be fitted."""
    is_empty, is_constant = table.counts == 0, are_constant(table.least, table.greatest)
    if (is_empty | is_constant).all():
        raise ValueError("every feature of X is constant or all NaN, so there is nothing to embed")
    if per_column_noise:
        require_varying(is_constant, None, "X")
    if not is_empty.any():
        return None
    empty = np.array2string(np.flatnonzero(is_empty), threshold=10, separator=", ")
    warn(f"the features {empty} of X are all NaN, so they are left out", UserWarning)
    return np.flatnonzero(~is_empty)


@dataclass
class Recipe:
    """The settings of one fit. ``init`` is "auto", one of `STARTS`, or the first latent means."""

    columns: int
    points: int | str
    kernel: Kernel | None
    init: str | Array
    max_iters: int | None
    tol: float | None
    per_column_noise: bool
    backend: str | PSICOMP
    verbose: bool
    seed: int

    def fit(
        self, table: OutputTable, covariates: Any, labels: list[Any]
    ) -> tuple[BayesianGPLVM, str]:
        """The fitted model, and the name of its start. Warnings call the columns by ``labels``."""
        data: Any = read_data(table, covariates=covariates)
        require_moderate_scale(data, "X")
        tol = None if self.tol is None else read_number("tol", self.tol, "finite and non-negative")
        start: dict[str, Any] = {"init": self.init}
        if not isinstance(self.init, str):
            start = {"X": self.init, "X_variance": pilots.FIRST_VARIANCE}
        elif self.verbose:
            print(f"Choosing a start with init={self.init!r}", flush=True)
        model = BayesianGPLVM(
            data,
            self.columns,
            self._points(data.total_rows, data.side.covariates),
            self.kernel,
            backend=self.backend,
            seed=self.seed,
            per_column_noise=self.per_column_noise,
            **start,
        )
        options = schedule.options_for_a_picture(
            data.total_rows, batch_size_of(model), self.max_iters
        )
        with diagnosis.worded(_WORDING._replace(columns=labels)):
            model.optimize(messages=self.verbose, tol=tol, **options)
        return model, start_name(model)

    def _points(self, rows: int, covariates: Array | None) -> int:
        if self.points != "auto":
            return as_count("num_inducing", self.points)
        usual = min(max(rows // _ROWS_A_POINT, _LEAST_POINTS), _MOST_POINTS)
        for_covariates = 0 if covariates is None else covariates.shape[1] + 1
        return min(rows, max(usual, 3 * self.columns) + for_covariates)


def scores(model: BayesianGPLVM, table: Any, covariates: Any) -> Array:
    """(N,): each row's E log p(y | f) - KL(q(x) ‖ p(x)), at its best q(x)."""
    rows, noise = read_inputs(model.infer_newX(table, covariates)), model.likelihood.variance.values
    side = side_of_new_rows(model, len(table.Y), covariates)
    found = -Prior().kl_and_grad(rows, rows.zeros()).sum(axis=1)
    for block in row_blocks(table.Y):
        inputs = as_inputs(rows.cut(block))
        mean, variance = model.predict(inputs, side.cut(block).covariates, include_noise=False)
        # `variational_expectations` has these terms only as sums over the rows.
        terms = np.log(2 * np.pi * noise) + ((table.Y[block] - mean) ** 2 + variance) / noise
        found[block] -= np.nansum(terms, axis=1) / 2
    return found


def sample(
    model: BayesianGPLVM, count: int, covariates: Any, generator: np.random.Generator
) -> Array:
    """(count, D): new outputs. By default each has the covariates of a training row near it."""
    points, drawn = np.split(draw_inputs(model, count, generator), [model.X.shape[1]], axis=1)
    mean, variance = model.predict(
        points, drawn if covariates is None and drawn.size else covariates
    )
    return generator.normal(mean, np.sqrt(variance))


def first_order_shares(model: BayesianGPLVM) -> Array:
    """(Q, D): the variance of E[y | x_q], over the variance that the model gives y, noise included.

    The inputs, covariates too, are independent Gaussians with the training rows' overall moments.
    """
    rows = training_inputs(model)
    q = Gaussian(rows.mean.mean(axis=0)[None], rows.mean.var(axis=0) + rows.variance.mean(axis=0))
    indices, columns = sobol_indices(model, q), model.X.shape[1]
    return indices.first[:columns] * indices.variance / predict(model, q).variance
