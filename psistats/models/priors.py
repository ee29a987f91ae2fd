"""The priors on latent points, as the KL divergence of a posterior from them."""

from typing import NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.rows import Rows


class Prior(NamedTuple):
    """A standard normal. For spike-and-slab rows that is the slab."""

    pi: Array | None = None  # (Q,): the slab's probability

    def divergences(self, rows: Rows, drows: Rows) -> Array:
        """(N,): KL(row ‖ prior). Its gradients are subtracted from ``drows``."""
        (mean, variance, on), (dmean, dvariance, don) = rows, drows
        slab = (mean * mean + variance - np.log(variance) - 1) / 2
        weight = 1.0 if on is None else on
        dmean -= weight * mean
        dvariance -= weight * (0.5 - 0.5 / variance)
        if on is None:
            return slab.sum(axis=1)
        assert self.pi is not None
        assert don is not None
        when_on, when_off = slab + np.log(on / self.pi), np.log((1 - on) / (1 - self.pi))
        don -= when_on - when_off
        return np.sum(on * when_on + (1 - on) * when_off, axis=1)
