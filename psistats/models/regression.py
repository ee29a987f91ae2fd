"""Sparse Gaussian-process regression, with certain or uncertain inputs."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psistats import labels
from psistats.arrays import Array
from psistats.covariances.base import Kernel
from psistats.covariances.kernels import RBF
from psistats.inputs import Gaussian
from psistats.models import arguments, start
from psistats.models.ranks import Ranks
from psistats.models.sparse_gp import SparseGP
from psistats.psicomp import PSICOMP
from psistats.rows import Rows


class SparseGPRegression(SparseGP):
    """Regression of ``Y`` (N, D) on ``X`` (N, Q), through M inducing points.

    ``X_variance``, a scalar, (Q,) or (N, Q), makes the inputs uncertain. The inputs are data, not
    parameters: ``model.X`` is a read-only `psistats.Gaussian`. The other arguments are those of
    `BayesianGPLVM`.
    """

    _saved_as = "SparseGPRegression"

    def __init__(
        self,
        X: ArrayLike,
        Y: ArrayLike,
        kernel: Kernel | None = None,
        Z: ArrayLike | None = None,
        num_inducing: int = 10,
        X_variance: ArrayLike | None = None,
        noise_variance: float | None = None,
        backend: str | PSICOMP = "auto",
        comm: Any = None,
        seed: int | np.random.Generator | None = None,
        *,
        center: bool | None = None,
        jitter: float | None = None,
    ) -> None:
        ranks = Ranks(comm)
        with ranks.together():
            data = arguments.read_data(Y, kernel is None if center is None else center, ranks)
            mean, names = arguments.read_means(X, None, data, ranks)
            ranks.require_same("the number of columns of X", mean.shape[1])
            given = 0.0 if X_variance is None else X_variance
            variance = arguments.read_per_entry(
                "X_variance", given, mean.shape, "finite and non-negative", names
            )
            labels.require_rows_in_step(Y, X=X, X_variance=X_variance)
            generator = start.shared_generator(seed, ranks)
            points = arguments.read_inducing(Z, num_inducing, mean, names, generator, ranks)
            self._spread = start.moments(mean, ranks)[1]
            kernel = RBF(data.mean_square, self._spread) if kernel is None else kernel
            self._inputs, self._input_names = Rows(mean, variance), names
            self._has_certain_inputs = not variance.any()
            super().__init__(
                data, None, points, kernel, noise_variance, jitter, backend, generator, ranks
            )

    @property
    def X(self) -> Gaussian:
        """This rank's inputs, read-only."""
        inputs = Gaussian(self._inputs.mean.view(), self._inputs.variance.view())
        inputs.mean.flags.writeable = inputs.variance.flags.writeable = False
        return inputs

    def _rows(self) -> Rows:
        return self._inputs

    def _fresh_rows(
        self, shared: np.random.Generator, own: np.random.Generator
    ) -> tuple[Rows, Array]:
        return self._inputs, self._spread

    def _position_uncertainties(self) -> dict[str, Array]:
        return {"Z": self._spread**2 / self._data.total_rows}
