"""Where the training rows lie: a Gaussian at each landmark, shaped like its neighbours' cloud."""

import numpy as np
from scipy.spatial import KDTree

from psistats.arrays import Array, Indices
from psistats.models.new_rows.fitted import FittedGP
from psistats.rows import covariance_of, diagonal, mean_of

_LEAST_NEIGHBOURS, _WIDENING = 10, 2.0  # A component has this multiple of its neighbours' scatter.


class Mixture:
    def __init__(self, gp: FittedGP) -> None:
        landmarks = gp.landmarks.cut(np.s_[:, : gp.columns])
        self._centres, self._variances = mean_of(landmarks), covariance_of(landmarks)
        self._tree = KDTree(self._centres * gp.objective.relevance(gp.parameters, False))
        self._covariates = gp.landmarks.mean[:, gp.columns :]
        # With fewer neighbours than this a component would be flat in some direction.
        self._size = min(max(_LEAST_NEIGHBOURS, gp.columns + 1), len(self._centres))

    def components(self, chosen: Indices) -> tuple[Array, Array]:
        """The means (n, Q) and covariances (n, Q, Q) of those at the ``chosen`` landmarks."""
        neighbours = self._tree.query(self._tree.data[chosen], range(1, self._size + 1))[1]
        offsets = self._centres[neighbours] - self._centres[chosen, None]
        covariances = offsets.swapaxes(1, 2) @ offsets * (_WIDENING / self._size)
        diagonal(covariances)[...] += self._variances[chosen]
        return self._centres[chosen], covariances

    def draw(self, count: int, generator: np.random.Generator) -> Array:
        """(count, Q + C): latent points, each with the covariates of its landmark."""
        chosen = generator.integers(len(self._centres), size=count)
        points = generator.standard_normal((count, self._centres.shape[1]))
        used = np.unique(chosen)
        for landmark, centre, covariance in zip(used, *self.components(used), strict=True):
            values, vectors = np.linalg.eigh(covariance)
            rows = chosen == landmark
            points[rows] = centre + points[rows] * np.sqrt(values.clip(0)) @ vectors.T
        return np.c_[points, self._covariates[chosen]]
