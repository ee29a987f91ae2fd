"""All that the scikit-learn estimator needs of the models: reading data, fitting and scoring.

A GPLVM has many local optima, so a fit begins with short pilot fits from several starts. Those see
only a sample of the rows, on the leading principal components, so their cost does not grow with
the data. The pilot with the highest bound places every row, and the real fit goes on from there.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from psistats.arrays import Array, Indices
from psistats.covariances.base import Kernel
from psistats.covariances.kernels import RBF
from psistats.errors import warn
from psistats.inputs import as_inputs, read_inputs
from psistats.models.data.arguments import read_data, require_moderate_scale, require_varying
from psistats.models.data.observations import ColumnTotals, Observations
from psistats.models.data.outputs import (
    OutputTable,
    SparseRows,
    are_constant,
    centred,
    read_outputs,
    row_blocks,
)
from psistats.models.fitting import batch_size_of
from psistats.models.gplvm import BayesianGPLVM
from psistats.models.inference.latent import Prior
from psistats.models.inference.likelihood import variational_expectations
from psistats.models.optimize import diagnosis, schedule
from psistats.models.starts import manifolds
from psistats.psicomp import PSICOMP
from psistats.system.machine import one_blas_thread

STARTS = list(manifolds.METHODS)
TOL = 0.002
_PILOT_ROWS, _LAP, _MOST_LAPS = 2000, 12, 3  # A lap is so many iterations of L-BFGS.
# In nats for each value: the most that a pilot may still make up, and a lap's gain that is settled.
_MOST_HOPE, _LEAST_PACE = 0.15, 0.06
_PLACING_STEPS = 8  # A row's first latent point need not be exact.
_LEAST_ROWS_FOR_MANIFOLDS = 30  # Fewer have no neighbourhoods to go by.
_FIRST_VARIANCE = 0.01  # More would blur the neighbourhoods that a start has found.
_WORDING = diagnosis.Wording("X", "or try another init or random_state", "Fit again")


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
    points: int
    kernel: Kernel | None
    init: str | Array
    max_iters: int | None
    tol: float | None
    per_column_noise: bool
    backend: str | PSICOMP
    verbose: bool
    generator: np.random.Generator

    def __post_init__(self) -> None:
        self._seed = int(self.generator.integers(2**63))  # All models of the fit share it.

    def fit(self, table: OutputTable) -> tuple[BayesianGPLVM, str]:
        """The fitted model, and the name of its start."""
        data = read_data(table)
        require_moderate_scale(data, "X")
        name, start = "given", {"X": self.init}
        if isinstance(self.init, str):
            with one_blas_thread():
                name, start = self._choose_start(data, self.init)
        model = self._build(data, per_column_noise=self.per_column_noise, **start)
        options = schedule.options_for_a_picture(
            data.total_rows, batch_size_of(model), self.max_iters
        )
        with diagnosis.worded(_WORDING):
            model.optimize(messages=self.verbose, tol=self.tol, **options)
        return model, name

    def _choose_start(self, data: Observations, init: str) -> tuple[str, dict[str, Any]]:
        """The best start's name, and the model's arguments for it."""
        names = [init]
        if init == "auto":
            names = STARTS if data.total_rows >= _LEAST_ROWS_FOR_MANIFOLDS else ["pca"]
        scores, share = manifolds.principal_scores(data, self.columns, self.generator)
        sample = scores
        if self.verbose:
            print(f"Trying the starts {', '.join(names)}", flush=True)
        if len(scores) > _PILOT_ROWS:
            sample = scores[np.sort(self.generator.choice(len(scores), _PILOT_ROWS, replace=False))]
        rows = read_data(sample)
        name, pilot = _race({name: self._pilot(name, rows) for name in names}, rows.count)
        placed = pilot.infer_newX(scores, max_iters=_PLACING_STEPS)
        shared = {"kernel": pilot.kern.to_kernel(), "Z": pilot.Z.values}
        if not self.per_column_noise:  # What the pilot did not see is noise too.
            of_pilot = pilot.likelihood.variance.values
            shared["noise_variance"] = share * of_pilot + (1 - share) * data.mean_square
        return name, {"X": placed.mean, "X_variance": placed.variance, **shared}

    def _pilot(self, name: str, scores: Observations) -> BayesianGPLVM:
        X, lengths = manifolds.latent_points(name, scores, self.columns, self.generator)
        kernel = RBF(scores.mean_square, lengths) if self.kernel is None else self.kernel
        noise = manifolds.first_noise(scores, self.columns)
        return self._build(scores, X=X, kernel=kernel, noise_variance=noise)

    def _build(self, data: Any, **start: Any) -> BayesianGPLVM:
        start = {"kernel": self.kernel, "X_variance": _FIRST_VARIANCE, **start}
        return BayesianGPLVM(
            data, self.columns, self.points, backend=self.backend, seed=self._seed, **start
        )


def _race(pilots: dict[str, BayesianGPLVM], values: float) -> tuple[str, BayesianGPLVM]:
    """Fits pilots to so many ``values`` in laps, and drops those that cannot catch the leader."""
    bounds = {name: pilot.log_likelihood() / values for name, pilot in pilots.items()}
    for lap in range(_MOST_LAPS):
        gains = {}
        for name, pilot in pilots.items():
            with diagnosis.worded(None):  # The real fit will warn of any fault.
                pilot.optimize("lbfgsb", max_iters=_LAP, tol=TOL)
            gains[name] = min(pilot.log_likelihood() / values - bounds[name], _MOST_HOPE)
            bounds[name] = pilot.log_likelihood() / values
        leader = max(pilots, key=bounds.__getitem__)
        pilots = {
            name: pilots[name] for name in pilots if bounds[name] + gains[name] >= bounds[leader]
        }
        if lap and (len(pilots) == 1 or max(map(gains.__getitem__, pilots)) < _LEAST_PACE):
            break
    return leader, pilots[leader]


def mean_score(model: BayesianGPLVM, table: Any) -> float:
    """The mean over a table's rows of E log p(y | f) - KL(q(x) ‖ p(x)), at each one's best q(x)."""
    rows, errors = read_inputs(model.infer_newX(table)), np.zeros(len(table.counts))
    for block in row_blocks(table.Y):
        mean, variance = model.predict(as_inputs(rows.cut(block)), include_noise=False)
        errors += np.nansum(centred(table.Y, block, mean) ** 2 + variance, axis=0)
    totals = ColumnTotals(
        table.counts, squares=0 * errors, log_scales=0 * errors, weights=table.counts
    )
    expectation = variational_expectations(totals, 1 / model.likelihood.variance.values, errors)[0]
    return float(expectation - Prior().kl_and_grad(rows, rows.zeros()).sum()) / len(table.Y)
