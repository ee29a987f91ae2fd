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
from psistats.models.parameters import LatentSpace
from psistats.models.priors import Prior
from psistats.models.ranks import Ranks
from psistats.models.sparse_gp import SparseGP
from psistats.psicomp import PSICOMP
from psistats.rows import Rows


class SparseGPRegression(SparseGP):
    """Regression of ``Y`` (N, D) on ``X`` (N, Q), through M inducing points.

    ``X_variance``, a scalar, (Q,) or (N, Q), makes the inputs uncertain. By default they are data,
    and ``model.X`` is a read-only `psistats.Gaussian`. With ``infer_X`` they are latent: ``X`` and
    ``X_variance`` give their prior, and ``model.X`` holds their posterior, which is fitted. An
    entry with no variance stays as it is. The other arguments are those of `BayesianGPLVM`.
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
        noise_variance: ArrayLike | None = None,
        backend: str | PSICOMP = "auto",
        comm: Any = None,
        seed: int | np.random.Generator | None = None,
        *,
        center: bool | None = None,
        jitter: float | None = None,
        infer_X: bool = False,
        per_column_noise: bool = False,
        noise_scale: ArrayLike | None = None,
    ) -> None:
        ranks = Ranks(comm)
        with ranks.together():
            center = kernel is None if center is None else center
            data = arguments.read_data(Y, center, None, noise_scale, ranks)
            mean, names = arguments.read_means(X, None, data, ranks)
            ranks.require_same("the number of columns of X", mean.shape[1])
            given = 0.0 if X_variance is None else X_variance
            variance = arguments.read_per_entry(
                "X_variance", given, mean.shape, "finite and non-negative", names
            )
            by_row = labels.unless_series(X_variance)
            labels.require_rows_in_step(Y=Y, X=X, X_variance=by_row, noise_scale=noise_scale)
            generator = start.shared_generator(seed, ranks)
            points = arguments.read_inducing(Z, num_inducing, mean, names, generator, ranks)
            self._spread = start.moments(mean, ranks)[1]
            kernel = RBF(data.mean_square, self._spread) if kernel is None else kernel
            noise = arguments.read_noise(noise_variance, per_column_noise, data, ranks)
            self._given, self._input_names = Rows(mean, variance), names
            self._deviations = ranks.moments(mean)[1]
            ranks.require_same("infer_X", bool(infer_X))
            self._latent = self._make_latent(ranks) if infer_X else None
            self._has_certain_inputs = not (infer_X or variance.any())
            super().__init__(
                data, self._latent, points, kernel, noise, jitter, backend, generator, ranks
            )

    @property
    def X(self) -> Gaussian | LatentSpace:
        """This rank's inputs, read-only; or with ``infer_X`` the parameters of their posterior."""
        if self._latent is not None:
            return self._latent
        inputs = Gaussian(self._given.mean.view(), self._given.variance.view())
        inputs.mean.flags.writeable = inputs.variance.flags.writeable = False
        return inputs

    def _make_latent(self, ranks: Ranks) -> LatentSpace:
        mean, variance, _ = self._given
        if not any(ranks.collect(bool(variance.any()))):
            raise ValueError("infer_X needs X_variance, the variance of the errors in X")
        self._prior = Prior(mean, variance)
        return LatentSpace(Rows(mean.copy(), variance.copy()))

    def _rows(self) -> Rows:
        return self._given if self._latent is None else self._latent._rows()

    def _fresh_rows(
        self, shared: np.random.Generator, own: np.random.Generator
    ) -> tuple[Rows, Array]:
        return self._given, self._spread

    def _position_uncertainties(self) -> dict[str, Array]:
        own = {} if self._latent is None else {"mean": self._rows().variance}
        return {"Z": self._spread**2 / self._data.total_rows, **own}

    @classmethod
    def _from_saved(cls, prior: Any, **arguments: Any) -> SparseGP:
        if prior is None:
            return cls(**arguments)
        posterior = Rows(arguments.pop("X"), arguments.pop("X_variance"))
        model = cls(prior.mean, X_variance=prior.variance, infer_X=True, **arguments)
        model._move_to(model._point()._replace(rows=posterior))
        return model
