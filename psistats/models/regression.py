"""Sparse Gaussian-process regression, with certain or uncertain inputs."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import labels
from psistats.covariances.base import Kernel
from psistats.inputs import Gaussian
from psistats.models.adapter.parts import LatentSpace
from psistats.models.base import SparseGP, require_same_options
from psistats.models.data import arguments
from psistats.models.inference.latent import Latent, Prior
from psistats.models.mpi.ranks import Ranks
from psistats.models.starts.first_values import FirstValues
from psistats.models.starts.scan import scan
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
            require_same_options(ranks, kernel, Z, num_inducing, noise_variance, per_column_noise)
            center = kernel is None if center is None else center
            data = arguments.read_data(Y, center, None, noise_scale, ranks)
            mean, names = arguments.read_means(X, None, data)
            given = 0.0 if X_variance is None else X_variance
            variance = arguments.read_per_entry(
                "X_variance", given, mean.shape, "finite and non-negative", names
            )
            by_row = labels.unless_series(X_variance)
            labels.require_rows_in_step(Y=Y, X=X, X_variance=by_row, noise_scale=noise_scale)
            ranks.require_same("infer_X", bool(infer_X))
            if infer_X and not data.total(variance.any()):
                raise ValueError("infer_X needs X_variance, the variance of the errors in X")
            first = FirstValues.seeded(data, seed)
            prior = Prior(mean, variance) if infer_X else None
            points, noise = first.inducing_points(mean, num_inducing, Z, names), None
            if kernel is None:
                arguments.require_moderate_scale(data)
                best = scan(data, mean, points, Z is None, first.generator)
                points, kernel, noise = (
                    best.Z,
                    first.kernel(best.lengths, best.variance),
                    best.noise,
                )
            super().__init__(
                first,
                Latent.of(data, prior, Rows(mean, variance), names, mean.shape[1]),
                Rows(mean.copy(), variance.copy()) if infer_X else None,
                Z=points,
                kernel=kernel,
                noise=first.noise(per_column_noise, noise_variance, noise),
                jitter=jitter,
                backend=backend,
            )

    @property
    def X(self) -> Gaussian | LatentSpace:
        """This rank's inputs, read-only; or with ``infer_X`` the parameters of their posterior."""
        if (measured := self._elbo.latent.measured) is None or self._elbo.latent.prior:
            return self.parameters[0]
        inputs = Gaussian(measured.mean.view(), measured.variance.view())
        inputs.mean.flags.writeable = inputs.variance.flags.writeable = False
        return inputs

    @classmethod
    def _from_saved(cls, prior: Any, **arguments: Any) -> SparseGP:
        if prior is None:
            return cls(**arguments)
        posterior = Rows(arguments.pop("X"), arguments.pop("X_variance"))
        model = cls(prior.mean, X_variance=prior.variance, infer_X=True, **arguments)
        parameters = model._present_parameters()
        model._elbo.latent.marginals(parameters).put(..., posterior)
        model._move_to(parameters)
        return model
