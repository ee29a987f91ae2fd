"""Reads GPy's distributions. Their values are taken as they are, for a fit must survive them."""

import sys
from typing import Any

from psistats.arrays import as_points, as_shaped
from psistats.rows import Rows


def is_distribution(value: Any, kind: str = "VariationalPosterior") -> bool:
    """Whether the value is of GPy's class of that name."""
    module = sys.modules.get("GPy.core.parameterization.variational")
    return module is not None and isinstance(value, getattr(module, kind))


def read_inputs(q: Any) -> Rows | None:
    """The arrays (N, Q) of one of GPy's distributions."""
    if not is_distribution(q):
        return None
    mean = as_points("q.mean", q.mean, "N")
    variance = as_shaped("q.variance", q.variance, NQ=mean.shape)
    if is_distribution(q, "SpikeAndSlabPosterior"):
        return Rows(mean, variance, as_shaped("q.binary_prob", q.binary_prob, NQ=mean.shape))
    return Rows(mean, variance)
