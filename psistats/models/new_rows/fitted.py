"""What the work on new rows is given: the rows, and the fitted GP."""

from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.models.data.observations import SideInformation
from psistats.models.inference.latent import Prior
from psistats.models.inference.objective import Evaluation
from psistats.psicomp import engine_of
from psistats.rows import Rows

_LANDMARKS = 2000
_USUAL_BYTES = 2**26  # New rows are taken in blocks that need at most about this much memory.


class NewRows(NamedTuple):
    """Their outputs (N, D), with NaN for the gaps, and all else that is known of them."""

    Y: Any
    side: SideInformation
    prior: Prior  # with a mean and a variance for each row

    def cut(self, rows: Any) -> "NewRows":
        return NewRows(self.Y[rows], self.side.cut(rows), self.prior.cut(rows))


class FittedGP:
    """A fitted model, with Q latent ``columns``.

    Its ``landmarks`` (L, Q + C) are the inputs of some training rows, one from each stretch of
    the data. New rows start from those.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        self.objective, self.parameters = evaluation.objective, evaluation.parameters
        self.posterior, self.process = evaluation.posterior, evaluation.process
        self.is_whitened = evaluation.is_whitened
        self.columns = len(self.objective.latent.deviations)
        self.budget, data = engine_of(self.objective.psicomp).budget, self.objective.data
        self.offset, count = data.offset, min(data.total_rows, _LANDMARKS)
        # Even steps would skip whole batches or classes whose rows are interleaved.
        edges = np.arange(count + 1) * data.total_rows // count
        chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
        inputs = self.objective.inputs(self.parameters).arrays().values()
        self.landmarks = Rows(*(data.pick(array, chosen) for array in inputs))

    def features(self, X: Array) -> Array:
        """(N, M): k(x, Z) at certain inputs (N, Q + C)."""
        return self.process.kernel.covariance(X, self.process.Z)

    def means(self, X: Array) -> Array:
        """(N, D): the predicted means at certain inputs, without the cost of their variances."""
        return self.features(X) @ self.process.weights + self.offset

    def slopes(self, X: Array) -> Array:
        """(N, Q, D): the derivatives of those means for the latent columns."""
        Z = self.process.Z
        of_features = np.zeros((X.shape[1], len(X), len(Z)))
        self.process.kernel.add_slopes(np.ones((len(X), len(Z))), X, Z, of_features)
        found = of_features[: self.columns].reshape(-1, len(Z)) @ self.process.weights
        return found.reshape(self.columns, len(X), -1).swapaxes(0, 1)

    def rows_at_once(self, bytes_for_a_row: int, parts: int = 4) -> int:
        """How many such rows fit in one of so many equal ``parts`` of the memory budget."""
        return self.budget.rows(bytes_for_a_row, _USUAL_BYTES, parts)
