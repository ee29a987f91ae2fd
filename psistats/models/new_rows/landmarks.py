"""Finds the landmarks whose predictions suit a new row best, as places for it to start.

Every prediction is a combination of the M rows of the GP's weights, so the squared distances from
a row to the landmarks' predictions are expanded in those. Only the columns with gaps cost more.
"""

import numpy as np

from psistats.arrays import Array, Indices
from psistats.models.new_rows.fitted import FittedGP, NewRows
from psistats.rows import blocks, mean_of
from psistats.system.memory import floats

_SAMPLE_SEED = 2**61 - 1  # A common seed would tie the sample to data that was simulated with it.


class LandmarkSearch:
    def __init__(self, gp: FittedGP) -> None:
        self._gp, self._points = gp, mean_of(gp.landmarks)
        self._latent, self._beta = self._points[:, : gp.columns], gp.posterior.beta
        # Even a known entry need not be met more closely than the landmarks are spaced.
        own_variance = gp.landmarks.variance[:, : gp.columns].mean(axis=0)
        self._slack = own_variance + 1e-4 * self._latent.var(axis=0) + 1e-150
        self._precise_weights = self._beta * gp.process.weights
        self._gram = self._precise_weights @ gp.process.weights.T
        fit_at_once = self._at_once(2 * gp.process.points) >= len(self._points)
        self._kept_terms = self._terms(slice(None)) if fit_at_once else None

    def likeliest(
        self, new: NewRows, count: int, with_prior: bool = True, is_sample: bool = False
    ) -> Indices:
        """(N, count): the landmarks that suit each row best, or a sample by how well they do.

        The sample matters where a row suits many. It is the same at every call.
        """
        gumbel_noise = np.random.default_rng(_SAMPLE_SEED).gumbel(size=len(self._points))
        found = np.empty((len(new.Y), count), np.intp)
        widest = new.Y.shape[1] + 2 * self._gp.process.points + len(self._points)
        for block in blocks(len(new.Y), self._at_once(widest)):
            costs = self._costs(new.cut(block), with_prior)
            if is_sample:
                costs -= gumbel_noise
            if count == 1:  # This is many times faster.
                found[block, 0] = costs.argmin(axis=1)
            else:
                found[block] = costs.argpartition(count - 1)[:, :count]
        return found

    def _costs(self, new: NewRows, with_prior: bool) -> Array:
        """(N, L): minus the log posterior at each landmark, up to a constant for each row."""
        gp, weights, is_gap = self._gp, self._gp.process.weights, np.isnan(new.Y)
        residuals = new.Y - (gp.offset + self._reference(new.side.covariates) @ weights)
        residuals[is_gap] = 0
        scale = np.ones(len(new.Y)) if new.side.noise_scale is None else new.side.noise_scale
        precision = with_prior / (new.prior.variance + self._slack)
        coefficients = np.column_stack(
            [
                -(residuals @ self._precise_weights.T) / scale[:, None],
                0.5 / scale,
                precision / 2,
                precision * (self._latent[0] - new.prior.mean),
            ]
        )
        gappy = np.flatnonzero(is_gap.any(axis=0))
        unseen = is_gap[:, gappy] * self._beta[gappy] / (2 * scale[:, None])
        costs, gappy_weights = np.empty((len(new.Y), len(self._points))), weights[:, gappy]
        for some in blocks(len(self._points), self._at_once(len(gappy) + 2 * len(weights))):
            terms = self._terms(some) if self._kept_terms is None else self._kept_terms[some]
            np.matmul(coefficients, terms.T, out=costs[:, some])
            if len(gappy):
                costs[:, some] -= unseen @ (terms[:, : len(weights)] @ gappy_weights).T ** 2
        return costs

    def _terms(self, some: slice) -> Array:
        """(L, M + 1 + 2 Q): the terms of these landmarks in which the costs are linear."""
        points, offsets = self._points[some], self._latent[some] - self._latent[0]
        features = self._gp.features(points) - self._reference(points[:, self._gp.columns :])
        squares = np.sum(features @ self._gram * features, axis=1)
        return np.column_stack([features, squares, offsets**2, offsets])

    def _reference(self, covariates: Array | None) -> Array:
        """k(x, Z) at the first landmark's latent point, with each of these rows of covariates.

        Measuring from there keeps the expanded squares small, and takes the covariates' additive
        effect out of them.
        """
        if covariates is None or not covariates.size:
            return self._gp.features(self._points[:1])
        return self._gp.features(np.c_[np.tile(self._latent[0], (len(covariates), 1)), covariates])

    def _at_once(self, width: int) -> int:
        return self._gp.rows_at_once(floats(width), parts=16)
