"""Takes each row by the cheapest route that is accurate for it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from psistats.arrays import Array, Indices
from psistats.prediction import by_expansion, by_quadrature, by_statistics
from psistats.prediction.parts import Parts, Request, Upstream, are_certain, diagonal, mean_of, pick
from psistats.prediction.process import Process
from psistats.prediction.stand_ins import with_mixtures
from psistats.rows import Rows

# A variance is promised within the first share of itself, or the second of the prior variance.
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


def settle(request: Request, rows: Rows, may_be_certain: bool = True) -> Settled:
    """``nonlinear`` and ``own`` together come out positive semi-definite."""
    routes = _routes(request, rows, may_be_certain)
    first = next(routes)
    found = _dressed(*first, rows)
    taken: list[tuple[Route, Request, Indices | slice]] = [(*first, slice(None))]
    # D errors of this size can add up in one direction, and still not make it negative.
    needed = found.error * (_MARGIN / PROMISE[0] + request.ensemble.outputs)
    if np.count_nonzero(needed < found.own) == needed.size:
        return Settled(found, taken, None)

    excess = _excess(request, rows, found)
    while len(doubtful := np.flatnonzero(_MARGIN * excess.max(axis=1) > 1)):
        if not (route := next(routes, None)):
            break
        some = pick(rows, doubtful)
        other = _dressed(*route, some)
        if route[0] is CHECKED_QUADRATURE and first[1] is request:  # these were exact
            other.mean[...] = found.mean[doubtful]
            if request.needs_slope:
                other.slope[...] = found.slope[doubtful]
        other_excess = _excess(request, some, other)
        before = excess[doubtful].max(axis=1)
        is_better = (other_excess.max(axis=1) < before) | (before == np.inf)
        chosen = doubtful[is_better]
        for target, source in zip((*found, excess), (*other, other_excess), strict=True):
            target[chosen] = source[is_better]
        taken.append((*route, chosen))
    _drop_negative_rounding(found)
    return Settled(found, taken, excess)


def _routes(request: Request, rows: Rows, may_be_certain: bool) -> Iterator[tuple[Route, Request]]:
    """Each with the request that it is to be given."""
    processes = request.ensemble.processes
    if may_be_certain and are_certain(rows):
        yield QUADRATURE, request
        return
    if by_expansion.serves(request, rows):
        yield from _closed_routes(request, rows)
    elif not by_statistics.serves(request, rows):
        yield QUADRATURE, request
        return
    elif not any(process.has_mixtures for process in processes):
        yield STATISTICS, request
    else:
        for tolerance in dict.fromkeys([request.psicomp._options.rule.tolerance, _FINEST_MIXTURE]):
            mixed = with_mixtures(request, tolerance)
            is_native = by_expansion.serves(mixed, rows)
            yield from _closed_routes(mixed, rows) if is_native else [(STATISTICS, mixed)]
    if any(process.factor is not None or process.has_mixtures for process in processes):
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
        for part, factor in zip(found, (scale, scale, nonlinear, *[scale**2] * 3), strict=True):
            part *= factor
    if trend is not None:
        found.mean[...] += mean_of(rows) @ trend[:-1] + trend[-1]
        found.slope[...] += trend[:-1]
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
        return np.nan_to_num(error / np.maximum(allowed, 5e-324), nan=np.inf, posinf=1e300)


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
