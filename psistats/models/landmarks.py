"""Finds the training rows whose latent points suit a new row, as places for it to start.

Every prediction is a mixture of M patterns of the outputs, so the squared distances from a row to
the landmarks' predictions are expanded in those. Only the columns with gaps cost more.
"""

from typing import Any

import numpy as np

from psistats.arrays import Array, Indices
from psistats.models.observations import Known
from psistats.models.parameters import centres
from psistats.models.priors import Prior
from psistats.prediction.process import Process
from psistats.rows import Rows, blocks

_SAMPLE_SEED = 2**61 - 1  # a common one would tie the sample to data simulated with it


class Landmarks:
    """``rows`` have Q latent ``columns``, and then the covariates. ``room`` counts numbers."""

    def __init__(
        self, rows: Rows, columns: int, process: Process, offset: Array, room: int
    ) -> None:
        self.rows, self._process, self._offset, self._room = rows, process, offset, room
        self._points, self._columns = centres(rows), columns
        latent, self._precision = self._points[:, :columns], np.atleast_1d(1 / process.noise)
        # Even a known entry need not be met more closely than the landmarks are spaced.
        self._blur = rows.variance[:, :columns].mean(axis=0) + 1e-4 * latent.var(axis=0) + 1e-150
        self._gram = (self._precision * process.weights) @ process.weights.T

    def likeliest(
        self, Y: Array, known: Known, prior: Prior | None, count: int, is_sample: bool = False
    ) -> Indices:
        """(N, count): the landmarks that suit each row best, or a sample by how well they do.

        The sample matters where a row suits many. It is the same at every call.
        """
        luck = is_sample * np.random.default_rng(_SAMPLE_SEED).gumbel(size=len(self._points))
        found = np.empty((len(Y), count), np.intp)
        for block in blocks(len(Y), self._at_once(Y.shape[1])):
            given = Y[block], known.cut(block), prior and prior.cut(block)
            costs = self._costs(*given) - luck
            found[block] = np.argpartition(costs, count - 1, axis=1)[:, :count]
        return found

    def _costs(self, Y: Array, known: Known, prior: Prior | None) -> Array:
        """(N, landmarks): minus the log posterior there, up to a constant for each row."""
        weights, is_gap = self._process.weights, np.isnan(Y)
        residuals = Y - self._offset - self._at_origin(known.covariates) @ weights
        pull = np.where(is_gap, 0.0, self._precision * residuals) @ weights.T
        gappy = is_gap.any(axis=0)
        unseen, gappy_weights = (is_gap * self._precision)[:, gappy], weights[:, gappy]
        costs = np.empty((len(Y), len(self._points)))
        for some in blocks(len(self._points), self._at_once(unseen.shape[1])):
            points = self._points[some]
            basis = self._basis(points) - self._at_origin(points[:, self._columns :])
            squares = np.sum(basis @ self._gram * basis, axis=1)
            costs[:, some] = (
                squares - unseen @ (basis @ gappy_weights).T ** 2
            ) / 2 - pull @ basis.T
        if known.noise_scale is not None:
            costs /= known.noise_scale[:, None]
        if prior:
            latent, precision = self._points[:, : self._columns], 1 / (prior.variance + self._blur)
            theirs, ours = latent - latent[0], prior.mean - latent[0]
            costs += precision @ theirs.T**2 / 2 - (precision * ours) @ theirs.T
        return costs

    def _at_origin(self, covariates: Any) -> Array:
        """Less this, the squares are small, and free of the covariates' additive effect."""
        origin = self._points[:1]
        if covariates is not None and covariates.size:
            origin = np.c_[np.tile(origin[0, : self._columns], (len(covariates), 1)), covariates]
        return self._basis(origin)

    def _basis(self, X: Array) -> Array:
        return self._process.kernel.covariance(X, self._process.Z)

    def _at_once(self, outputs: int) -> int:
        widest = outputs + 2 * len(self._process.Z) + len(self._points)
        return max(1, self._room // 24 // widest)
