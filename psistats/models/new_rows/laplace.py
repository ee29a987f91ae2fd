"""Laplace approximations, with full covariances, to the latent posteriors of new rows."""

from typing import Any

import numpy as np

from psistats.arrays import Array, Indices
from psistats.models.new_rows.fitted import FittedGP, NewRows
from psistats.prediction.moments import moments
from psistats.prediction.process import Ensemble
from psistats.rows import Rows, diagonal

_MOST_STEPS, _LEAST_GAIN = 30, 1e-2  # These end the search for a mode.
_TRUST = 4  # The model's own variance counts for as much as this many observed values.


class Laplace:
    """The approximations for n rows with Gaussian priors, which may be singular.

    It works in whitened coordinates u, in which x = mean + F u and the prior is N(0, I).
    The factor F has F Fᵀ = covariance.
    """

    def __init__(self, gp: FittedGP, new: NewRows, means: Array, covariances: Array) -> None:
        self._gp, self._side, self._means = gp, new.side, means
        self._values, self._is_seen = np.nan_to_num(new.Y), ~np.isnan(new.Y)
        scales = np.sqrt(np.abs(diagonal(covariances)))[:, :, None]
        units = np.where(scales > 0, scales, 1.0)  # Columns in small units must not be swamped.
        values, vectors = np.linalg.eigh(covariances / units / units.swapaxes(1, 2))
        self._factors = scales * vectors * np.sqrt(values.clip(0))[:, None]

    def moments(self) -> tuple[Array, Array, Array]:
        """The log evidence (n,) up to a constant, and the outputs' means and variances (n, D)."""
        u, rows = self._modes(), np.arange(len(self._means))
        mean, variance = self._predict(u)
        weights = self._is_seen / variance
        jacobian, precision = self._linearised(rows, u, weights)
        log_det = np.sum(self._is_seen * np.log(variance), axis=1) + np.linalg.slogdet(precision)[1]
        spread = np.sum(jacobian * (np.linalg.inv(precision) @ jacobian), axis=1)
        misfit = self._misfit(rows, u, mean, weights)
        # A row that the model fits worse than it expects will have larger errors in its gaps too.
        freedom = np.sum(self._is_seen - spread * weights, axis=1)
        surprise = (misfit - np.sum(u * u, axis=1) + _TRUST) / (freedom + _TRUST)
        widened = np.maximum(surprise, 1)[:, None] * (variance + spread)
        return -(misfit + log_det) / 2, mean, widened

    def _modes(self) -> Array:
        """(n, Q): by Gauss-Newton steps, with the GP's variance held at its first value."""
        u, rows = np.zeros(self._means.shape), np.arange(len(self._means))
        mean, variance = self._predict(u)
        weights, lengths = self._is_seen / variance, np.ones((len(u), 1))
        misfit = self._misfit(rows, u, mean, weights)
        for _ in range(_MOST_STEPS):
            jacobian, precision = self._linearised(rows, u[rows], weights[rows])
            residuals = weights[rows] * (self._values[rows] - mean[rows])
            gradient = np.einsum("nqd,nd->nq", jacobian, residuals) - u[rows]
            step = lengths[rows] * np.linalg.solve(precision, gradient[:, :, None])[:, :, 0]
            goes_on = np.sum(step * gradient, axis=1) > _LEAST_GAIN
            if not goes_on.any():
                break
            rows, trial = rows[goes_on], (u[rows] + step)[goes_on]
            new_mean = self._gp.means(self._inputs(rows, trial))
            new_misfit = self._misfit(rows, trial, new_mean, weights[rows])
            is_better = new_misfit < misfit[rows]
            for target, source in (u, trial), (mean, new_mean), (misfit, new_misfit):
                target[rows[is_better]] = source[is_better]
            lengths[rows] = np.minimum(1, lengths[rows] * np.where(is_better, 2, 0.25)[:, None])
        return u

    def _inputs(self, rows: Any, u: Array) -> Array:
        latent = self._means[rows] + np.einsum("nqr,nr->nq", self._factors[rows], u)
        covariates = self._side.covariates
        return latent if covariates is None else np.hstack([latent, covariates[rows]])

    def _predict(self, u: Array) -> tuple[Array, Array]:
        X, gp, scale = self._inputs(slice(None), u), self._gp, self._side.noise_scale
        certain = Rows(X, np.zeros(X.shape))
        found = moments(Ensemble([gp.process]), certain, gp.objective.psicomp, include_noise=False)
        noise = gp.parameters.noise * (1.0 if scale is None else scale[:, None])
        return found.mean, found.variance + noise

    def _misfit(self, rows: Indices, u: Array, mean: Array, weights: Array) -> Array:
        return np.sum(weights * (self._values[rows] - mean) ** 2, axis=1) + np.sum(u * u, axis=1)

    def _linearised(self, rows: Indices, u: Array, weights: Array) -> tuple[Array, Array]:
        """The Jacobian of the means (n, Q, D), and the posterior precision of u (n, Q, Q)."""
        jacobian = self._factors[rows].swapaxes(1, 2) @ self._gp.slopes(self._inputs(rows, u))
        precision = (jacobian * weights[:, None]) @ jacobian.swapaxes(1, 2)
        diagonal(precision)[...] += 1
        return jacobian, precision
