"""The first latent points, inducing points, kernel and noise, on the scale of the data."""

import functools
from typing import Any

import numpy as np

from psistats.arrays import Array, as_count
from psistats.arrays.labels import Names
from psistats.covariances.base import Kernel
from psistats.covariances.kernels import RBF, Bias, Linear
from psistats.models.data import arguments
from psistats.models.data.observations import Observations
from psistats.models.data.outputs import are_constant
from psistats.models.data.residuals import Residuals
from psistats.models.inference.latent import Prior
from psistats.models.starts.components import NEGLIGIBLE, lengthscales, principal_components
from psistats.rows import Rows

VARIANCE_SHARE = 0.1  # A latent point starts with this share of its prior's variance.
_NOISE_SHARE = 0.1  # The noise starts at this share of the data's variance.
_MOST_OFF_CENTRE = 30  # A covariate's mean may be this many of its standard deviations.


class FirstValues:
    """Chooses the values that a user left out. ``generator`` is the same in every process."""

    def __init__(self, data: Observations, generator: np.random.Generator) -> None:
        self.data, self.generator = data, generator

    @classmethod
    def seeded(cls, data: Observations, seed: int | np.random.Generator | None) -> "FirstValues":
        shared_seed = data.agreed(np.random.default_rng(seed).integers(2**63))
        return cls(data, np.random.default_rng(shared_seed))

    def latent_points(self, prior: Prior, columns: int) -> tuple[Rows, Array]:
        """Gaussian rows (N, Q), and lengthscales (Q,) that are longer for weak components.

        A column starts at its prior if that tells the rows apart. The others, where every gradient
        would then be 0, take principal components of what those columns and the covariates leave.
        """
        data, shape = self.data, (len(self.data.Y), columns)
        mean, variance = (np.broadcast_to(x, shape).copy() for x in (prior.mean, prior.variance))
        is_free, lengths = data.moments(mean)[1] == 0, np.ones(columns)
        if is_free.any():
            known = [] if data.side.covariates is None else [data.side.covariates]
            known += [] if is_free.all() else [mean[:, ~is_free]]
            residuals = Residuals(data, np.hstack(known) if known else None)
            scores, sizes = principal_components(residuals, int(is_free.sum()), self.generator)
            for column, score in zip(np.flatnonzero(is_free), scores.T, strict=True):
                mean[:, column] += np.sqrt(variance[:, column]) * score
                variance[:, column] *= VARIANCE_SHARE
            if sizes[0]:
                lengths[is_free] = lengthscales(sizes / sizes[0])
        width = np.sqrt(prior.pooled(data).variance)
        return Rows(mean, variance), lengths * np.where(width > 0, width, 1.0)

    def inducing_points(
        self, X: Array, points: int, given: Any = None, names: Names = None
    ) -> Array:
        """(M, Q): the ``given`` ones, or distinct rows of ``X`` and if need be points nearby."""
        data = self.data
        if given is not None:
            if len(Z := arguments.read_points("Z", given, "M", X.shape[1], names)) == 0:
                raise ValueError(f"Z has shape {Z.shape}; expected (M, Q) with M >= 1")
            return Z
        points, count = as_count("num_inducing", points), data.total_rows
        drawn = data.pick(X, self.generator.choice(count, min(count, 4 * points), replace=False))
        Z = drawn[np.sort(np.unique(drawn, axis=0, return_index=True)[1])[:points]]
        if len(Z) == points:
            return Z
        centre, spread = data.moments(X, if_constant=1.0)
        extra = self.generator.standard_normal((points - len(Z), X.shape[1]))
        return np.concatenate([Z, centre + spread * extra])

    def kernel(self, lengths: Array, variance: float | None = None) -> Kernel:
        """An RBF with these lengthscales. Covariates add a linear term, and a bias as intercept."""
        data, names = self.data, self.data.side.covariate_names
        arguments.require_moderate_scale(data)
        if data.side.covariates is None:
            return RBF(variance or self.signal_variance(), lengths)
        centre, spread = data.moments(data.side.covariates)
        spread = np.where(spread > 0, spread, np.where(centre, np.abs(centre), 1.0))
        for column in np.flatnonzero(np.abs(centre) > _MOST_OFF_CENTRE * spread)[:1]:
            raise ValueError(
                f"covariate {repr(names[column]) if names else column} has the mean "
                f"{centre[column]:.4g} and varies by only {spread[column]:.2g}, so its linear term "
                "would be lost to rounding. Subtract its mean"
            )
        latent, known = np.split(np.arange(len(lengths) + len(centre)), [len(lengths)])
        return (
            RBF(variance or self.signal_variance(), lengths, active_dims=latent)
            + Linear(data.mean_square / spread**2, active_dims=known)
            + Bias(data.mean_square * (1 + np.sum((centre / spread) ** 2)))
        )

    def signal_variance(self) -> float:
        """The variance that is left for the RBF of `kernel` to explain."""
        has_covariates = self.data.side.covariates is not None
        return float(self._unexplained.mean()) if has_covariates else self.data.mean_square

    def noise(self, per_column: bool, given: Any = None, found: float | None = None) -> Array:
        """(D,) or (1,): the ``given`` variance, or else one that a search has ``found``."""
        data = self.data
        if per_column:
            arguments.require_varying(are_constant(data.least, data.greatest), data.names)
        if given is not None:
            return arguments.read_noise(given, per_column, data)
        if found and not per_column:
            return np.array([found])
        is_plain = not per_column and data.side.covariates is None
        sizes = np.array([data.mean_square]) if is_plain else self._unexplained
        sizes = sizes if per_column else sizes.mean(keepdims=True)
        return _NOISE_SHARE * sizes / data.precise_noise_scale

    @functools.cached_property
    def _unexplained(self) -> Array:
        """(D,): the variances that the covariates leave to the latent points and the noise."""
        squares = Residuals(self.data, self.data.side.covariates).mean_squares()
        return np.where(squares > NEGLIGIBLE * squares.max(), squares, self.data.mean_square)
