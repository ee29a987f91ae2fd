"""Recognises fits that have ended without being of use, and names the remedy."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from psistats.errors import FitWarning, warn
from psistats.models.data.residuals import Residuals
from psistats.models.inference.objective import Evaluation

_ALL_NOISE = 0.9  # Noise that takes this share of the data's variance leaves no signal.
_RELEVANT = 0.1  # A dimension is in use if it has this share of the greatest relevance.
_MOST_TRACE_TERM = 0.1  # This is in nats for each observed value.
_JITTER_SHARE = 0.2  # A trace term of which the jitter makes up this share is blamed on it.
_MOST_OUTLIERS, _OUTLIERS_SHARE = 5, 0.9  # So few rows must not hold so much of the variance.
_SAMPLED_ROWS, _NEIGHBOURS, _MOST_COLUMNS = 3000, 10, 20  # These serve the tests of residuals.
_MOST_MISSED, _LEAST_MISSED = 0.05, 1e-4  # These are shares of the noise's and the data's variance.
_SIGNIFICANT = 4.5  # standard errors
_COLLAPSED = 1e-3  # No noise is expected below this share of the other columns'.


class Wording(NamedTuple):
    """The words of a warning that depend on the interface that the user called."""

    data: str = "Y"
    other_starts: str = (
        "start from a lower noise_variance and a kernel on the data's scale, or call "
        "optimize_restarts"
    )
    rebuild: str = "Build the model"
    for_a_column: str = "or keep its noise up with likelihood.variance.constrain_bounded"
    columns: Sequence[Any] = ()  # the user's names or numbers for the model's outputs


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
    elif fault := _misses_structure(fitted, words):
        warn(fault, FitWarning)
    if fault := _has_collapsed_noise(fitted, words):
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


def _misses_structure(fitted: Evaluation, words: Wording) -> str | None:
    """In a regression, what the fit takes for noise should not agree between neighbours."""
    data, inputs, Z = fitted.objective.data, fitted.objective.latent.measured, fitted.parameters.Z
    is_nonlinear = any(leaf.is_nonlinear for leaf in fitted.kernel.leaves())
    if not (inputs and fitted.objective.latent.is_certain and is_nonlinear):
        return None
    chosen = data.sample(_SAMPLED_ROWS, np.random.default_rng(0))
    X, first = np.unique(data.pick(inputs.mean, chosen), axis=0, return_index=True)
    if len(X) < 5 * _NEIGHBOURS or X.shape[1] > _MOST_COLUMNS:
        return None
    chosen, columns = chosen[first], slice(None, None, 1 + len(data.means) // _MOST_COLUMNS)
    means = fitted.kernel.covariance(X, Z) @ fitted.posterior.woodbury_vectors[columns].T
    residuals = data.pick(data.Y, chosen, columns) - data.offset[columns] - means
    is_seen, residuals = ~np.isnan(residuals), np.nan_to_num(residuals)
    size = np.vdot(residuals, residuals) / max(is_seen.sum(), 1)
    if data.side.noise_scale is not None:
        residuals /= np.sqrt(data.pick(data.side.noise_scale[:, None], chosen))
    X = X / np.where(X.std(axis=0) > 0, X.std(axis=0), 1.0)
    neighbours = KDTree(X).query(X, range(2, _NEIGHBOURS + 2))[1]
    counts = np.maximum(is_seen[neighbours].sum(axis=1), 1)
    products = np.sum(residuals * residuals[neighbours].sum(axis=1) / counts, axis=1)
    # Their own size sets the mark, which holds for noise of any skew or tails. Most pairs of
    # neighbours count twice.
    is_chance = products.sum() <= _SIGNIFICANT * np.sqrt(2 * products @ products)
    missed = 0.0 if is_chance else min(1.0, products.sum() / np.vdot(residuals, residuals))
    if missed < _MOST_MISSED or missed * size < _LEAST_MISSED * data.mean_square:
        return None
    more = f"with more inducing points, such as num_inducing={3 * len(Z)}, or call"
    remedy = f"{words.rebuild} {more}" if len(Z) < data.total_rows else "Call"
    return (
        f"the fit misses structure: neighbouring rows have like residuals, so about "
        f"{missed:.0%} of its noise variance is signal. {remedy} optimize_restarts"
    )


def _has_collapsed_noise(fitted: Evaluation, words: Wording) -> str | None:
    """Latent points can copy one column, above all one of few values, and gain without end."""
    data, noises = fitted.objective.data, fitted.parameters.noise
    if len(noises) == 1 or fitted.objective.latent.measured:
        return None
    shares = noises * data.typical_noise_scale / Residuals(data).mean_squares()
    column = int(shares.argmin())
    chosen = data.sample(_SAMPLED_ROWS, np.random.default_rng(0))
    values = data.pick(data.Y, chosen, slice(column, column + 1))
    levels = np.unique(values[~np.isnan(values)])
    is_coarse = 1 < len(levels) <= min(10, len(chosen) // 10)
    is_below_steps = is_coarse and noises[column] < (np.diff(levels).min() / 10) ** 2
    if not (is_below_steps or shares[column] < _COLLAPSED * np.median(np.delete(shares, column))):
        return None
    label = (words.columns or data.names or range(len(noises)))[column]
    kind = f"It takes only {len(levels)} values" if is_coarse else "Unless it is that precise"
    return (
        f"the noise variance of column {label!r} of "
        f"{words.data} has collapsed to {noises[column]:.1g}, so the latent points copy that "
        f"column and neglect the others. {kind}: drop it, {words.for_a_column}"
    )
