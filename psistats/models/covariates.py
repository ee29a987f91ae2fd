"""Known inputs, which the kernel sees as further columns after the latent ones."""

from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.rows import Rows


def with_covariates(rows: Rows, covariates: Array | None) -> Rows:
    """(N, Q + C): the further columns are certain, and are always switched on."""
    if covariates is None:
        return rows
    mean, variance, on = rows
    more: Any = (0, covariates.shape[1])
    return Rows(
        np.hstack([mean, covariates]),
        np.pad(variance, [(0, 0), *[more] * (variance.ndim - 1)]),
        None if on is None else np.pad(on, [(0, 0), more], constant_values=1.0),
    )
