"""Recognises fits that have ended without being of use, and names the remedy."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from psistats.errors import FitWarning, warn
from psistats.models.data.residuals import Residuals
from psistats.models.inference.objective import Evaluation

_ALL_NOISE = 0.9  # Noise that takes this share of the data's variance leaves no signal.
_RELEVANT = 0.1  # A dimension is in use if it has this share of the greatest relevance.
_MOST_TRACE_TERM = 0.1  # This is in nats for each observed value.
_JITTER_SHARE = 0.2  # A trace term of which the jitter makes up this share is blamed on it.
_MOST_OUTLIERS, _OUTLIERS_SHARE = 5, 0.9  # So few rows must not hold so much of the variance.


class Wording(NamedTuple):
    """The words of a warning that depend on the interface that the user called."""

    data: str = "Y"
    other_starts: str = (
        "start from a lower noise_variance and a kernel on the data's scale, or call "
        "optimize_restarts"
    )
    rebuild: str = "Build the model"


_wording = ContextVar[Wording | None]("psistats_wording", default=Wording())  # noqa: B039


@contextlib.contextmanager
def worded(wording: Wording | None) -> Iterator[None]:
    """Fits in this block and thread warn in these words, or with None are not diagnosed."""
    token = _wording.set(wording)
    try:
        yield
    finally:
        _wording.reset(token)


def diagnose(fitted: Evaluation) -> None:
    """Warns if the fit is poor. A few extreme rows may be the cause of that, or else the signal."""
    if not (words := _wording.get()):
        return
    of_noise, of_points = _explains_nothing(fitted, words), _lacks_points(fitted, words)
    if of_noise or of_points:
        is_of_jitter = len(fitted.parameters.Z) > 2 * _dimensions_in_use(fitted) and _is_of_jitter(
            fitted
        )
        if fault := _has_outliers(fitted, words) or of_noise or (not is_of_jitter and of_points):
            warn(fault, FitWarning)


def _dimensions_in_use(fitted: Evaluation) -> int:
    relevance = fitted.objective.relevance(fitted.parameters, standardized=True)
    return int(np.sum(relevance > _RELEVANT * relevance.max()))


def _is_of_jitter(fitted: Evaluation) -> bool:
    """At very low noise the trace term is the jitter's, and more points cannot lower it."""
    data, jitter = fitted.objective.data, fitted.posterior.factor.jitter
    precision = (fitted.posterior.beta * data.totals.counts).sum() / data.typical_noise_scale
    return jitter.total * precision / 2 >= _JITTER_SHARE * fitted.trace_term


def _has_outliers(fitted: Evaluation, words: Wording) -> str | None:
    data = fitted.objective.data
    squares = [np.einsum("nd,nd->n", values, values) for _, values in Residuals(data)]
    scale = 1.0 if data.side.noise_scale is None else data.side.noise_scale
    by_row = np.concatenate([np.empty(0), *squares]) / scale
    total = data.total(by_row.sum())
    worst = data.largest(by_row, min(_MOST_OUTLIERS, data.total_rows // 20))
    if sum(square for square, _ in worst) <= _OUTLIERS_SHARE * total:
        return None
    return (
        f"the fit is ruled by outliers: row {worst[0][1]} alone holds {worst[0][0] / total:.0%} of "
        f"the variance of {words.data}. Drop such rows, write NaN for their wrong values, or "
        "transform the data to lighter tails"
    )


def _explains_nothing(fitted: Evaluation, words: Wording) -> str | None:
    data, noises = fitted.objective.data, fitted.parameters.noise
    counts, variances = data.totals.counts, Residuals(data).mean_squares()
    if len(noises) == 1:
        variances = np.full(len(counts), np.average(variances, weights=counts))
    noises = noises * data.typical_noise_scale
    if not variances.all() or np.any(noises < _ALL_NOISE * variances):
        return None
    # A weak signal in many rows is real, and shows as a bound above that of noise alone.
    if fitted.value > -counts @ (np.log(2 * np.pi * variances) + 1) / 2:
        return None
    return (
        f"the fit explains nothing: its noise variance is {noises.mean():.3g}, and the data's "
        f"variance is {variances.mean():.3g}. Unless {words.data} is pure noise, standardise its "
        f"columns, {words.other_starts}"
    )


def _lacks_points(fitted: Evaluation, words: Wording) -> str | None:
    data, points, leaves = fitted.objective.data, len(fitted.parameters.Z), fitted.kernel.leaves()
    if points >= data.total_rows or not any(leaf.is_nonlinear for leaf in leaves):
        return None
    relevant, cost = _dimensions_in_use(fitted), fitted.trace_term / data.count
    if points <= 2 * relevant:  # A curve needs two points beside the centre; a plane needs one.
        reason = f"they cannot describe a curve in each of the {relevant} dimensions in use"
    elif cost > _MOST_TRACE_TERM and not any(leaf.is_white_noise for leaf in leaves):
        reason = (
            f"what they miss of the process costs {cost:.2g} nats for each value of {words.data}"
        )
    else:
        return None
    return (
        f"the bound is held down by having only {points} inducing points: {reason}. "
        f"{words.rebuild} with more, such as num_inducing={3 * points}"
    )
