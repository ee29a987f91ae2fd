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
        self._latent, self._beta = self._points[:, : gp.columns], 1 / gp.parameters.noise
        # Even a known entry need not be met more closely than the landmarks are spaced.
        own_variance = gp.landmarks.variance[:, : gp.columns].mean(axis=0)
        self._slack = own_variance + 1e-4 * self._latent.var(axis=0) + 1e-150
        self._gram = (self._beta * gp.process.weights) @ gp.process.weights.T

    def likeliest(
        self, new: NewRows, count: int, with_prior: bool = True, is_sample: bool = False
    ) -> Indices:
        """(N, count): the landmarks that suit each row best, or a sample by how well they do.

        The sample matters where a row suits many. It is the same at every call.
        """
        gumbel_noise = np.random.default_rng(_SAMPLE_SEED).gumbel(size=len(self._points))
        found = np.empty((len(new.Y), count), np.intp)
        for block in blocks(len(new.Y), self._at_once(new.Y.shape[1])):
            costs = self._costs(new.cut(block), with_prior) - is_sample * gumbel_noise
            found[block] = np.argpartition(costs, count - 1, axis=1)[:, :count]
        return found

    def _costs(self, new: NewRows, with_prior: bool) -> Array:
        """(N, L): minus the log posterior at each landmark, up to a constant for each row."""
        gp, weights, is_gap = self._gp, self._gp.process.weights, np.isnan(new.Y)
        residuals = new.Y - gp.offset - self._reference(new.side.covariates) @ weights
        projected = np.where(is_gap, 0.0, self._beta * residuals) @ weights.T
        gappy = is_gap.any(axis=0)
        unseen, gappy_weights = (is_gap * self._beta)[:, gappy], weights[:, gappy]
        costs = np.empty((len(new.Y), len(self._points)))
        for some in blocks(len(self._points), self._at_once(unseen.shape[1])):
            points = self._points[some]
            features = gp.features(points) - self._reference(points[:, gp.columns :])
            squares = np.sum(features @ self._gram * features, axis=1)
            squares = squares - unseen @ (features @ gappy_weights).T ** 2
            costs[:, some] = squares / 2 - projected @ features.T
        if new.side.noise_scale is not None:
            costs /= new.side.noise_scale[:, None]
        if with_prior:
            precision = 1 / (new.prior.variance + self._slack)
            theirs, ours = self._latent - self._latent[0], new.prior.mean - self._latent[0]
            costs += precision @ theirs.T**2 / 2 - (precision * ours) @ theirs.T
        return costs

    def _reference(self, covariates: Array | None) -> Array:
        """k(x, Z) at the first landmark's latent point, with each of these rows of covariates.

        Measuring from there keeps the expanded squares small, and takes the covariates' additive
        effect out of them.
        """
        if covariates is None or not covariates.size:
            return self._gp.features(self._points[:1])
        return self._gp.features(np.c_[np.tile(self._latent[0], (len(covariates), 1)), covariates])

    def _at_once(self, outputs: int) -> int:
        widest = outputs + 2 * self._gp.process.points + len(self._points)
        return self._gp.rows_at_once(floats(widest), parts=24)
