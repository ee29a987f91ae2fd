"""Recognises fits that have ended without being of use, and names the remedy."""

from typing import Any

import numpy as np

from psistats.covariances.kernels import Linear, Static, White
from psistats.errors import FitWarning, warn
from psistats.models.residuals import Residuals

_ALL_NOISE = 0.9  # of the data's variance
_RELEVANT = 0.1  # of the greatest relevance
_MOST_LOST = 0.1  # nats for each observed value


def diagnose(model: Any) -> None:
    """All ranks call it, and come to the same verdict."""
    if complaint := _explains_nothing(model) or _lacks_points(model):
        warn(complaint, FitWarning)


def _explains_nothing(model: Any) -> str | None:
    data, noises = model._data, model.likelihood.variance.values
    counts, variances = data.totals.counts, Residuals(data, None, model._ranks).mean_squares()
    if len(noises) == 1:
        variances = np.full(len(counts), np.average(variances, weights=counts))
    noises = noises * data.typical_noise_scale
    if not variances.all() or np.any(noises < _ALL_NOISE * variances):
        return None
    # A weak signal in many rows is real, and shows as a bound above that of noise alone.
    if model.log_likelihood() > -counts @ (np.log(2 * np.pi * variances) + 1) / 2:
        return None
    noise, variance = noises.mean(), variances.mean()
    return (
        f"the fit explains nothing: its noise variance is {noise:.3g}, and the data's variance is "
        f"{variance:.3g}. Unless Y is pure noise, standardise its columns, start from a lower "
        "noise_variance and a kernel on the data's scale, or call optimize_restarts"
    )


def _lacks_points(model: Any) -> str | None:
    bound, points = model._evaluated(), len(model.Z)
    leaves = bound.kernel.leaves()
    if points >= model._data.total_rows or all(isinstance(k, Linear | Static) for k in leaves):
        return None
    relevance = model.relevance(standardized=True)
    relevant = int(np.sum(relevance > _RELEVANT * relevance.max()))
    lost = bound.lost / model._data.count
    if points <= 2 * relevant:  # a curve needs two points beside the centre, a plane needs one
        reason = f"they cannot describe a curve in each of the {relevant} dimensions in use"
    elif lost > _MOST_LOST and not any(isinstance(leaf, White) for leaf in leaves):
        reason = f"what they miss of the process costs {lost:.2g} nats for each value of Y"
    else:
        return None
    return (
        f"the bound is held down by having only {points} inducing points: {reason}. "
        f"Build the model with more, such as num_inducing={3 * points}"
    )
