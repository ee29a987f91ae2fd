"""Takes each row by the cheapest route that is accurate for it.

The first route computes all the rows, and estimates its own error. Rows whose error is too large
go on to the next route, whose result replaces the earlier one wherever it is better.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from psistats.arrays import Array, Indices
from psistats.covariances.mixtures import finer_tolerances
from psistats.prediction import by_expansion, by_quadrature, by_statistics
from psistats.prediction.parts import (
    OF_PRIOR,
    RELATIVE,
    GpGradients,
    Parts,
    Request,
    Upstream,
    are_certain,
    as_independent,
    pick,
    put,
)
from psistats.prediction.with_mixtures import with_mixtures
from psistats.rows import Rows, diagonal, mean_of

_MARGIN = 10  # Another route is tried unless the estimated error is this many times smaller still.
_FINEST_MIXTURE = 1e-8
_SPARE = 2  # A mixture's error in a prediction is only roughly proportional to its tolerance.


class Route(NamedTuple):
    parts: Callable[[Request, Rows], Parts]
    vjp: Callable[[Request, Rows, Upstream, GpGradients], Rows]


EXPANSION = Route(by_expansion.parts, by_expansion.vjp)
STATISTICS = Route(by_statistics.parts, by_statistics.vjp)
QUADRATURE = Route(by_quadrature.parts, by_quadrature.vjp)
CHECKED_QUADRATURE = Route(by_quadrature.checked_parts, by_quadrature.vjp)


class Attempt(NamedTuple):
    route: Route
    request: Request  # the caller's, or the same with mixtures for its kernels
    chosen: Indices | slice = slice(None)  # the rows for which its result was kept


class Outcome(NamedTuple):
    parts: Parts  # of the outputs, with their trend and scale
    attempts: list[Attempt]  # a later one overrides an earlier
    excess: Array | None  # (N, D): estimated error / promised error; None if all are far below 1


# A closed form that served a block alone, and whether it took mixtures. The gradient needs only
# its place in this list. Place 0 means that the routes must be found by computing the values again.
_SHORTCUTS = [None, (EXPANSION, False), (STATISTICS, False), (EXPANSION, True), (STATISTICS, True)]
EXPANDED = _SHORTCUTS.index((EXPANSION, False))


def shortcut_of(request: Request, rows: Rows, outcome: Outcome) -> int:
    first, *others = outcome.attempts
    way = first.route, first.request is not request
    if (
        others
        or way not in _SHORTCUTS
        or (way[0] is STATISTICS and as_independent(rows) is not rows)
    ):
        return 0
    return _SHORTCUTS.index(way)


def best_vjp(
    request: Request, rows: Rows, upstream: Upstream, into: GpGradients, shortcut: int = 0
) -> Rows:
    """Differentiates each row along the route that gave its moments."""
    if way := _SHORTCUTS[shortcut]:
        route, is_mixed = way
        mixed = (
            with_mixtures(request, request.engine.options.rule.tolerance) if is_mixed else request
        )
        return route.vjp(mixed, rows, upstream, into)
    total, is_left = rows.zeros(), np.ones(len(rows.mean), dtype=bool)
    attempts = best_parts(request, rows, for_gradients=True).attempts
    # The values may have had a closed form, which lacks only the gradients for correlations.
    independent = as_independent(rows) if attempts[0].route is CHECKED_QUADRATURE else rows
    wanted = into if independent is rows else [None] * len(into)
    for each in reversed(attempts):
        if len(served := np.arange(len(is_left))[each.chosen][is_left[each.chosen]]):
            total.put(
                served,
                each.route.vjp(each.request, rows.cut(served), pick(upstream, served), wanted),
            )
            is_left[served] = False
    if independent is not rows:
        found = best_vjp(request, independent, upstream, into)
        total.mean[...], diagonal(total.variance)[...] = found.mean, found.variance
    return total


def sure_margin(outputs: int) -> float:
    """A quick test passes if E v(x) is this many errors, which is 1,000 and one for each output.

    The errors of all D outputs may add up in one direction of their covariance.
    """
    return _MARGIN / RELATIVE + outputs


def best_parts(
    request: Request, rows: Rows, for_gradients: bool = False, expanded: Parts | None = None
) -> Outcome:
    """Tries the routes in turn. ``nonlinear + diag(expected_variance)`` is never indefinite.

    ``expanded`` is the first route's result, if `steps` has computed it already.
    """
    # Variances or correlations of 0 allow shortcuts for the values, but not for their gradients.
    if not for_gradients and are_certain(rows):
        candidates = iter([Attempt(QUADRATURE, request)])
    elif by_expansion.serves(request, rows):
        candidates = _rbf_attempts(request, rows)
    else:
        rows = rows if for_gradients else as_independent(rows)
        candidates = _general_attempts(request, rows, lambda: _MARGIN * excess.max())
    first = next(candidates)
    found, attempts = expanded or _run(first.route, first.request, rows), [first]
    if found.mean_error is None:
        needed = found.error * sure_margin(request.ensemble.outputs)
        if np.count_nonzero(needed < found.expected_variance) == needed.size:
            return Outcome(found, attempts, None)

    found = _with_mean_error(found)
    excess = _excess(request, rows, found)
    while len(doubtful := np.flatnonzero(_MARGIN * excess.max(axis=1) > 1)):
        if not (attempt := next(candidates, None)):
            break
        some = rows.cut(doubtful)
        other = _run(attempt.route, attempt.request, some)
        if attempt.route is CHECKED_QUADRATURE and first.request is request:
            # A closed form for the true kernel loses digits only in the variance.
            other = other._replace(mean=found.mean[doubtful], mean_error=None)
            if request.needs_jacobian:
                other.jacobian[...] = found.jacobian[doubtful]
        other = _with_mean_error(other)
        other_excess = _excess(request, some, other)
        before = excess[doubtful].max(axis=1)
        is_better = (other_excess.max(axis=1) < before) | (before == np.inf)
        chosen = doubtful[is_better]
        put(found, chosen, pick(other, is_better))
        excess[chosen] = other_excess[is_better]
        attempts.append(attempt._replace(chosen=chosen))
    _drop_negative_rounding(found)
    return Outcome(found, attempts, excess)


def _rbf_attempts(request: Request, rows: Rows) -> Iterator[Attempt]:
    yield from _closed_forms(request, rows)
    yield from _last_resort(request)


def _general_attempts(
    request: Request, rows: Rows, shortfall: Callable[[], float]
) -> Iterator[Attempt]:
    """Yields the routes for kernels or inputs that the expansion does not take.

    ``shortfall`` gives the factor by which the error so far is too large.
    """
    if not by_statistics.serves(request, rows):
        yield Attempt(CHECKED_QUADRATURE, request)
        return
    if not any(process.has_mixtures for process in request.ensemble.processes):
        yield Attempt(STATISTICS, request)
    else:
        asked = request.engine.options.rule.tolerance
        attempts = _mixture_attempts(request, rows, asked)
        yield from attempts[:1]
        # The cost grows as the square of the terms, so the next mixture is only as fine as it needs
        # to be. A power of ten lets later calls find it prepared.
        enough = asked / 10 ** np.ceil(np.log10(_SPARE * shortfall())) if attempts else 0.0
        if enough > 2 * _FINEST_MIXTURE:
            yield from _mixture_attempts(request, rows, enough)[:1]
        yield from attempts[1:]
        for tolerance in finer_tolerances(_FINEST_MIXTURE, asked):
            if finest := _mixture_attempts(request, rows, tolerance):
                yield from finest
                break
    yield from _last_resort(request)


def _mixture_attempts(request: Request, rows: Rows, tolerance: float) -> list[Attempt]:
    """There is none if mixtures of this tolerance multiply out to too many terms."""
    mixed = with_mixtures(request, tolerance)
    if by_expansion.serves(mixed, rows):
        return _closed_forms(mixed, rows)
    return [Attempt(STATISTICS, mixed)] if by_statistics.is_within_limits(mixed, rows) else []


def _last_resort(request: Request) -> Iterator[Attempt]:
    """Quadrature can beat a closed form only by using a Cholesky factor, or the true kernel."""
    if any(each.factor is not None or each.has_mixtures for each in request.ensemble.processes):
        yield Attempt(CHECKED_QUADRATURE, request)


def _closed_forms(request: Request, rows: Rows) -> list[Attempt]:
    both = [Attempt(EXPANSION, request), Attempt(STATISTICS, request)]
    return both if by_expansion.is_cheapest(request, rows) else both[::-1]


def _run(route: Route, request: Request, rows: Rows) -> Parts:
    found = route.parts(request, rows)
    if any(each.mixture_error for each in request.ensemble.processes):
        _add_mixture_errors(request, rows, found)
    _apply_output_transform(request, rows, found)
    return found


def _apply_output_transform(request: Request, rows: Rows, found: Parts) -> None:
    """Turns the moments of f into those of ``scale f + [x, 1] @ trend``, in place."""
    scale, trend = request.ensemble.scale, request.ensemble.trend
    if scale is not None:
        found.mean[...] *= scale
        found.jacobian[...] *= scale
        found.nonlinear[...] *= np.outer(scale, scale) if request.between else scale**2
        for variance in found.expected_variance, found.prior_variance, found.error:
            variance *= scale**2
        if found.mean_error is not None:
            found.mean_error[...] *= np.abs(scale)
    if trend is not None:
        found.mean[...] += mean_of(rows) @ trend[:-1] + trend[-1]
        found.jacobian[...] += trend[:-1]


def _with_mean_error(found: Parts) -> Parts:
    """Fills in zeros where a route gives no such estimate, so that any two results can merge."""
    if found.mean_error is None:
        return found._replace(mean_error=np.zeros(found.mean.shape))
    return found


def _add_mixture_errors(request: Request, rows: Rows, found: Parts) -> None:
    """If m(x) is off by at most e, its variance is off by at most e (2 sd(m) + e)."""
    deviation = np.sqrt(np.abs(found.variance(rows) - found.expected_variance))
    for process, span in request.ensemble.members:
        if error := process.mixture_error:
            bound = error.variance + error.mean * (2 * deviation[:, span] + error.mean)
            found.error[:, span] += 2 / _MARGIN * bound  # A measured maximum needs a margin of 2.


def _excess(request: Request, rows: Rows, found: Parts) -> Array:
    """Returns estimated error / promised error (N, D), which is inf where a route gave NaN.

    A variance that is negative is off by at least that much, so ``error`` is raised to match.
    """
    with np.errstate(all="ignore"):
        lowest = np.minimum(found.expected_variance, diagonal(found.nonlinear))
        error = np.maximum(found.error, -lowest)
        variance = found.variance(rows) + request.noise
        allowed = np.maximum(RELATIVE * (variance - error), OF_PRIOR * found.prior_variance)
        found.error[...] = error
        # A mean that is large beside its deviation still rounds, and that is no error of a rule.
        for_mean = np.sqrt(RELATIVE * allowed) + OF_PRIOR * np.abs(found.mean)
        excess = np.maximum(
            error / np.maximum(allowed, 5e-324), found.mean_error / np.maximum(for_mean, 5e-324)
        )
        return np.nan_to_num(excess, nan=np.inf, posinf=1e300)


def _drop_negative_rounding(found: Parts) -> None:
    """Clips negative variances and eigenvalues to 0. `_excess` has counted them as errors."""
    np.maximum(found.expected_variance, 0, out=found.expected_variance)
    if found.nonlinear.ndim == 2:
        np.maximum(found.nonlinear, 0, out=found.nonlinear)
    elif np.isfinite(found.nonlinear).all():
        # Each output is measured against its own size, so that a large one cannot swamp the rest.
        variances = np.abs(diagonal(found.nonlinear)) + found.expected_variance
        sizes = np.sqrt(variances + found.error + 1e-300)
        sizes = sizes[:, :, None] * sizes[:, None]
        values, vectors = np.linalg.eigh(found.nonlinear / sizes)
        negative = vectors * np.minimum(values, 0)[:, None] @ vectors.swapaxes(1, 2)
        found.nonlinear[...] -= negative * sizes
