"""Recognises fits that have ended without being of use, and names the remedy."""

from typing import Any

import numpy as np

from psistats.covariances.kernels import Linear, Static, White
from psistats.errors import FitWarning, warn
from psistats.models.observations import column_means
from psistats.models.outputs import less, row_blocks

_ALL_NOISE = 0.9  # of the data's variance
_RELEVANT = 0.1  # of the greatest relevance
_MOST_LOST = 0.1  # nats for each observed value


def diagnose(model: Any) -> None:
    """All ranks call it, and come to the same verdict."""
    if complaint := _explains_nothing(model) or _lacks_points(model):
        warn(complaint, FitWarning)


def _explains_nothing(model: Any) -> str | None:
    data, noise = model._data, model.likelihood.variance.values.item()
    means = column_means(data.Y, model._ranks)
    squares = sum(np.nansum(less(means, data.Y, block) ** 2) for block in row_blocks(data.Y))
    variance = model._ranks.sum(squares)[0] / data.count
    if variance == 0 or noise < _ALL_NOISE * variance:
        return None
    # A weak signal in many rows is real, and shows as a bound above that of noise alone.
    if model.log_likelihood() > -data.count / 2 * (np.log(2 * np.pi * variance) + 1):
        return None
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
    relevance = model.relevance()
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
