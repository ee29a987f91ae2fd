"""Takes each row by the cheapest route that is accurate for it."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array, Indices
from psistats.covariances.mixtures import finer_tolerances
from psistats.prediction import by_expansion, by_quadrature, by_statistics
from psistats.prediction.parts import (
    Parts,
    Request,
    Upstream,
    are_certain,
    as_independent,
    pick,
)
from psistats.prediction.process import Process
from psistats.prediction.stand_ins import with_mixtures
from psistats.rows import Rows, diagonal, mean_of

# A variance is promised within the first share of itself, or the second of the prior variance.
# Quadrature holds a mean within the first share of the deviation.
PROMISE = 1e-2, 1e-12
_FINEST_MIXTURE = 1e-8
_MARGIN = 10  # by which an estimated error must keep it, or another route is tried


class Route(NamedTuple):
    parts: Callable[[Request, Rows], Parts]
    vjp: Callable[[Request, Rows, Upstream], Rows]


EXPANSION = Route(by_expansion.parts, by_expansion.vjp)
STATISTICS = Route(by_statistics.parts, by_statistics.vjp)
QUADRATURE = Route(by_quadrature.parts, by_quadrature.vjp)
CHECKED_QUADRATURE = Route(by_quadrature.checked_parts, by_quadrature.vjp)


class Settled(NamedTuple):
    parts: Parts  # of the outputs, with their trend and scale
    taken: list[tuple[Route, Request, Indices | slice]]  # a later one overrides an earlier
    excess: Array | None  # (N, D): the estimated error over the promised one, if it is in doubt


def settle(request: Request, rows: Rows, for_gradients: bool = False) -> Settled:
    """``nonlinear`` and ``own`` together come out positive semi-definite.

    Values gain from variances or correlations that are 0, but their gradients cannot.
    """
    routes: Iterator[tuple[Route, Request]]
    if not for_gradients and are_certain(rows):
        routes = iter([(QUADRATURE, request)])
    elif by_expansion.serves(request, rows):
        routes = itertools.chain(_closed_routes(request, rows), _last_resort(request))
    else:
        rows = rows if for_gradients else as_independent(rows)
        routes = _general_routes(request, rows)
    first = next(routes)
    found = _dressed(*first, rows)
    taken: list[tuple[Route, Request, Indices | slice]] = [(*first, slice(None))]
    if found.mean_error is None:
        # D errors of this size can add up in one direction, and still not make it negative.
        needed = found.error * (_MARGIN / PROMISE[0] + request.ensemble.outputs)
        if np.count_nonzero(needed < found.own) == needed.size:
            return Settled(found, taken, None)

    found = _with_mean_error(found)
    excess = _excess(request, rows, found)
    while len(doubtful := np.flatnonzero(_MARGIN * excess.max(axis=1) > 1)):
        if not (route := next(routes, None)):
            break
        some = pick(rows, doubtful)
        other = _dressed(*route, some)
        if route[0] is CHECKED_QUADRATURE and first[1] is request:  # these were exact
            other = other._replace(mean=found.mean[doubtful], mean_error=None)
            if request.needs_slope:
                other.slope[...] = found.slope[doubtful]
        other = _with_mean_error(other)
        other_excess = _excess(request, some, other)
        before = excess[doubtful].max(axis=1)
        is_better = (other_excess.max(axis=1) < before) | (before == np.inf)
        chosen = doubtful[is_better]
        pairs: Any = zip((*found, excess), (*other, other_excess), strict=True)
        for target, source in pairs:
            target[chosen] = source[is_better]
        taken.append((*route, chosen))
    _drop_negative_rounding(found)
    return Settled(found, taken, excess)


def _general_routes(request: Request, rows: Rows) -> Iterator[tuple[Route, Request]]:
    """For kernels that the expansion does not take, each with the request that it is given."""
    if not by_statistics.serves(request, rows):
        yield CHECKED_QUADRATURE, request
        return
    if not any(process.has_mixtures for process in request.ensemble.processes):
        yield STATISTICS, request
    else:
        asked = request.engine.options.rule.tolerance
        yield from _mixed_routes(request, rows, asked)
        finer = (
            _mixed_routes(request, rows, each) for each in finer_tolerances(_FINEST_MIXTURE, asked)
        )
        yield from next(filter(None, finer), [])
    yield from _last_resort(request)


def _mixed_routes(request: Request, rows: Rows, tolerance: float) -> list[tuple[Route, Request]]:
    """There is none if mixtures of this tolerance multiply out to too many terms."""
    mixed = with_mixtures(request, tolerance)
    if by_expansion.serves(mixed, rows):
        return _closed_routes(mixed, rows)
    return [(STATISTICS, mixed)] if by_statistics.is_within_limits(mixed, rows) else []


def _last_resort(request: Request) -> Iterator[tuple[Route, Request]]:
    """Quadrature improves on a closed form only by using a factor, or the kernel itself."""
    if any(each.factor is not None or each.has_mixtures for each in request.ensemble.processes):
        yield CHECKED_QUADRATURE, request


def _closed_routes(request: Request, rows: Rows) -> list[tuple[Route, Request]]:
    both = [(EXPANSION, request), (STATISTICS, request)]
    return both if by_expansion.is_cheapest(request, rows) else both[::-1]


def _dressed(route: Route, request: Request, rows: Rows) -> Parts:
    found, scale, trend = route.parts(request, rows), request.ensemble.scale, request.ensemble.trend
    if any(map(_is_stand_in, request.ensemble.processes)):
        _count_departures(request, rows, found)
    if scale is not None:
        nonlinear = np.outer(scale, scale) if request.between else scale**2
        factors = scale, scale, nonlinear, *[scale**2] * 3, np.abs(scale)
        for part, factor in zip(found, factors, strict=True):
            if part is not None:
                part *= factor
    if trend is not None:
        found.mean[...] += mean_of(rows) @ trend[:-1] + trend[-1]
        found.slope[...] += trend[:-1]
    return found


def _with_mean_error(found: Parts) -> Parts:
    """With zeros for a route that gives none, so that the rows of any two can be merged."""
    if found.mean_error is None:
        return found._replace(mean_error=np.zeros(found.mean.shape))
    return found


def _is_stand_in(process: Process) -> bool:
    return process.departure is not None


def _count_departures(request: Request, rows: Rows, found: Parts) -> None:
    """They are measured maxima, and so need less of a margin than an estimate."""
    deviation = np.sqrt(np.abs(found.variance(rows) - found.own))
    for process, span in request.ensemble.members:
        if process.departure is not None:
            of_mean, of_own = process.departure
            bound = of_own + of_mean * (2 * deviation[:, span] + of_mean)
            found.error[:, span] += 2 / _MARGIN * bound


def _excess(request: Request, rows: Rows, found: Parts) -> Array:
    """A part that is negative is off by at least that much. A row that was refused gives inf."""
    with np.errstate(all="ignore"):
        error = np.maximum(found.error, -np.minimum(found.own, diagonal(found.nonlinear)))
        variance = found.variance(rows) + request.noise
        allowed = np.maximum(PROMISE[0] * (variance - error), PROMISE[1] * found.prior)
        found.error[...] = error
        # A mean that is large beside its deviation still rounds, and that is no error of a rule.
        for_mean = np.sqrt(PROMISE[0] * allowed) + PROMISE[1] * np.abs(found.mean)
        excess = np.maximum(
            error / np.maximum(allowed, 5e-324), found.mean_error / np.maximum(for_mean, 5e-324)
        )
        return np.nan_to_num(excess, nan=np.inf, posinf=1e300)


def _drop_negative_rounding(found: Parts) -> None:
    """`_excess` has counted what this removes as an error."""
    np.maximum(found.own, 0, out=found.own)
    if found.nonlinear.ndim == 2:
        np.maximum(found.nonlinear, 0, out=found.nonlinear)
    elif np.isfinite(found.nonlinear).all():
        # Each output is measured against its own size, so that a large one cannot swamp the rest.
        sizes = np.sqrt(np.abs(diagonal(found.nonlinear)) + found.own + found.error + 1e-300)
        sizes = sizes[:, :, None] * sizes[:, None]
        values, vectors = np.linalg.eigh(found.nonlinear / sizes)
        negative = vectors * np.minimum(values, 0)[:, None] @ vectors.swapaxes(1, 2)
        found.nonlinear[...] -= negative * sizes
