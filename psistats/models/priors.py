"""The priors on latent points, as the KL divergence of a posterior from them."""

import numpy as np

from psistats.arrays import Array
from psistats.rows import Rows


def divergence(rows: Rows, pi: Array | None, drows: Rows, blocks: list[slice]) -> float:
    """KL(rows ‖ prior). Its gradients are subtracted from ``drows``, as it is from the bound.

    The prior is a standard normal. For spike-and-slab rows that is the slab, and ``pi`` (Q,) is
    its probability.
    """
    return sum(_block(rows.cut(cut), pi, drows.cut(cut)) for cut in blocks)


def _block(rows: Rows, pi: Array | None, drows: Rows) -> float:
    (mean, variance, on), (dmean, dvariance, don) = rows, drows
    slab = (mean * mean + variance - np.log(variance) - 1) / 2
    weight = 1.0 if on is None else on
    dmean -= weight * mean
    dvariance -= weight * (0.5 - 0.5 / variance)
    if on is None:
        return float(slab.sum())
    assert pi is not None
    assert don is not None
    when_on, when_off = slab + np.log(on / pi), np.log((1 - on) / (1 - pi))
    don -= when_on - when_off
    return float(np.sum(on * when_on + (1 - on) * when_off))
