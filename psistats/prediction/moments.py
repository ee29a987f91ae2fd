"""The moments of fitted Gaussian processes' predictions at uncertain inputs, and their adjoint."""

from typing import Any, NamedTuple

import numpy as np

from psistats import foreign
from psistats.arrays import Array
from psistats.arrays.labels import Names, require_columns_in_step
from psistats.errors import ApproximationWarning, type_name, warn
from psistats.inputs import read_inputs
from psistats.prediction import scikit
from psistats.prediction.parts import (
    Request,
    Upstream,
    as_independent,
    block_rows,
    pick,
    times,
)
from psistats.prediction.process import Ensemble, Process, symmetric
from psistats.prediction.routes import CHECKED_QUADRATURE, EXPANSION, Settled, settle
from psistats.psicomp import PSICOMP, engine_of
from psistats.rows import Rows, blocks, covariance_of, diagonal


class Prediction(NamedTuple):
    """The two covariances are None unless they were asked for."""

    mean: Array  # (N, D)
    variance: Array  # (N, D)
    output_covariance: Array | None  # (N, D, D), with `variance` on its diagonal
    input_output_covariance: Array | None  # (N, Q, D)


def predict(
    gp: Any,
    q: Any,
    *,
    output_covariance: bool = False,
    input_output_covariance: bool = False,
    include_noise: bool = True,
    psicomp: PSICOMP | None = None,
) -> Prediction:
    """The mean (N, D) and variance (N, D) of a GP's outputs at the N uncertain inputs ``q``.

    ``gp`` is a `Posterior`, a fitted model of psistats, GPy or scikit-learn, or a list of them,
    whose outputs then lie side by side. ``q`` has all of their input columns. On request come the
    covariances between outputs (N, D, D) and, for Gaussian ``q``, between input and output
    (N, Q, D). ``psicomp`` chooses the backend and the quadrature. Memory does not grow as N M².
    """
    rows = read_inputs(q)
    ensemble = read_ensemble(gp, rows.mean.shape[1], getattr(q, "_names", None), include_noise)
    wanted = bool(output_covariance), bool(input_output_covariance)
    return moments(ensemble, rows, psicomp, include_noise, *wanted)


def read_ensemble(gp: Any, columns: int, names: Names, include_noise: bool) -> Ensemble:
    """One GP or a list of them, for inputs whose columns have these ``names``."""
    is_list = isinstance(gp, list | tuple)
    if is_list and not gp:
        raise ValueError("gp is an empty list; expected one or more GPs")
    processes, source = [], "q"
    for index, each in enumerate(gp if is_list else [gp]):
        label = f"gp[{index}]" if is_list else ""
        process = _read_process(label or "gp", each, include_noise)
        if process.Z.shape[1] != columns:
            raise ValueError(
                f"q has Q = {columns} columns; {label or 'the GP'} takes Q = {process.Z.shape[1]}"
            )
        if names and process.names:
            require_columns_in_step(source, names, label or "the GP", process.names)
        elif process.names:
            names, source = process.names, label
        processes.append(process)
    return Ensemble(processes)


def moments(
    ensemble: Ensemble,
    rows: Rows,
    psicomp: PSICOMP | None,
    include_noise: bool,
    between: bool = False,
    with_input: bool = False,
    expanded: Array | None = None,
) -> Prediction:
    """`predict`, once the arguments are read. It fills ``expanded`` (N,), for `moments_vjp`."""
    for process in ensemble.processes:
        for column in process.index_columns:
            if rows.variance[..., column].any():
                raise ValueError(
                    f"column {column} of this {process.title}'s inputs numbers its outputs; "
                    "pass a q with no variance in that column"
                )
    if with_input and rows.probability is not None:
        raise ValueError("input_output_covariance needs Gaussian inputs, not spike-and-slab")
    request = _request(ensemble, psicomp, include_noise, between, with_input)
    doubts: list[_Doubt] = []
    if (count := len(rows.mean)) == 1 or 0 < count <= block_rows(request):
        whole = _assembled(request, rows, with_input, doubts, expanded)
    else:
        shape = count, ensemble.outputs
        whole = Prediction(
            *(np.empty(shape), np.empty(shape)),
            np.empty((*shape, ensemble.outputs)) if between else None,
            np.empty((count, ensemble.columns, ensemble.outputs)) if with_input else None,
        )
        for block in blocks(count, block_rows(request)):
            flags = None if expanded is None else expanded[block]
            found = _assembled(request, rows.cut(block), with_input, doubts, flags)
            for target, source in zip(whole, found, strict=True):
                if target is not None:
                    target[block] = source
    if doubts:
        _warn(ensemble, doubts, count)
    return whole


def moments_vjp(
    ensemble: Ensemble,
    rows: Rows,
    psicomp: PSICOMP | None,
    include_noise: bool,
    upstream: Any,
    expanded: Array | None = None,
) -> Rows:
    """The gradients for Gaussian rows, from a `Prediction` of those for its fields, or of None.

    Each row is differentiated along the route that gave its moments. That is found by computing
    them again, unless ``expanded`` says that the native expansion served.
    """
    request, total = _request(ensemble, psicomp, include_noise, True, True), rows.zeros()
    dmean, dvariance, dcovariance, dcross = upstream
    for block in blocks(len(rows.mean), block_rows(request)):
        some, into = rows.cut(block), total.cut(block)
        shape = len(some.mean), ensemble.outputs
        given = Upstream(*map(np.zeros, (shape, (*shape, shape[1]), (*some.mean.shape, shape[1]))))
        targets = given.mean, diagonal(given.covariance), given.covariance, given.cross
        for target, source in zip(targets, (dmean, dvariance, dcovariance, dcross), strict=True):
            target += 0 if source is None else source[block]
        given = given._replace(covariance=symmetric(given.covariance))
        of_trend = _undress(ensemble, given, some)
        is_expanded = expanded is not None and expanded[block].all()
        found = (EXPANSION.vjp if is_expanded else _vjp_by_route)(request, some, given)
        into.mean[...], into.variance[...] = found.mean + of_trend[0], found.variance + of_trend[1]
    return total


def _vjp_by_route(request: Request, rows: Rows, upstream: Upstream) -> Rows:
    total, left = rows.zeros(), np.ones(len(rows.mean), dtype=bool)
    taken = settle(request, rows, for_gradients=True).taken
    for route, its_request, chosen in reversed(taken):
        if len(own := np.arange(len(left))[chosen][left[chosen]]):
            found = route.vjp(its_request, pick(rows, own), pick(upstream, own))
            total.mean[own], total.variance[own], left[own] = found.mean, found.variance, False
    first_route, *_ = taken[0]
    if first_route is CHECKED_QUADRATURE and (independent := as_independent(rows)) is not rows:
        # The values may have had a closed form, which lacks only the gradients for correlations.
        found = _vjp_by_route(request, independent, upstream)
        total.mean[...], diagonal(total.variance)[...] = found.mean, found.variance
    return total


class _Doubt(NamedTuple):
    """The worst output of a block, and how many of the block's rows are in doubt."""

    excess: float
    error: float
    variance: float
    mean_error: float  # the largest in the block
    has_only_quadrature: bool
    rows: int


def _read_process(name: str, gp: Any, include_noise: bool) -> Process:
    if hasattr(type(gp), "_process"):
        return gp._process()
    if found := foreign.read("posterior", gp, include_noise) or scikit.read_regressor(gp):
        return found
    raise TypeError(
        f"{name} is of type {type_name(gp)}; expected a psistats.Posterior or model, a GPy GP, "
        "scikit-learn's GaussianProcessRegressor, or a list of them"
    )


def _request(
    ensemble: Ensemble, psicomp: PSICOMP | None, with_noise: bool, between: bool, with_input: bool
) -> Request:
    needs_slope = with_input or (ensemble.trend is not None and bool(ensemble.trend[:-1].any()))
    noise = ensemble.noise if with_noise else 0.0
    return Request(
        ensemble, engine_of(psicomp or PSICOMP(cache=False)), between, needs_slope, noise
    )


def _assembled(
    request: Request, rows: Rows, with_input: bool, doubts: list[_Doubt], expanded: Array | None
) -> Prediction:
    settled = settle(request, rows)
    if expanded is not None:
        route, its_request, _ = settled.taken[0]
        expanded[:] = len(settled.taken) == 1 and route is EXPANSION and its_request is request
    parts = settled.parts
    mean, slope, nonlinear, own = parts.mean, parts.slope, parts.nonlinear, parts.own
    cross, covariance = times(covariance_of(rows), slope), None
    if request.between:
        covariance = slope.swapaxes(1, 2) @ cross + nonlinear
        if (outputs := request.ensemble.outputs) > 1:
            covariance = symmetric(covariance)
        explained = covariance.reshape(len(mean), -1)[:, :: outputs + 1]
    else:
        explained = (slope * cross).sum(axis=1) + nonlinear
    # A singular input covariance may be negative by rounding.
    variance = np.maximum(explained + own, 0.0) + request.noise
    explained[...] = variance
    if settled.excess is not None and settled.excess.max() > 1:
        doubts.append(_worst(settled, variance))
    return Prediction(mean, variance, covariance, cross if with_input else None)


def _undress(ensemble: Ensemble, upstream: Upstream, rows: Rows) -> tuple[Any, Any]:
    """Turns the gradients for the outputs into those for f, and returns the trend's own share."""
    dmean: Any = 0.0
    dvariance: Any = 0.0
    if ensemble.trend is not None:
        slope = ensemble.trend[:-1]
        moved = slope @ upstream.covariance
        dmean, square = upstream.mean @ slope.T, symmetric((moved + upstream.cross) @ slope.T)
        dvariance = square if rows.variance.ndim == 3 else diagonal(square)
        upstream.cross[...] += 2 * moved
    if (scale := ensemble.scale) is not None:
        for part, factor in zip(upstream, (scale, np.outer(scale, scale), scale), strict=True):
            part *= factor
    return dmean, dvariance


def _worst(settled: Settled, variance: Array) -> _Doubt:
    excess: Any = settled.excess
    mean_error: Any = settled.parts.mean_error
    at, (first_route, *_) = excess.argmax(), settled.taken[0]
    return _Doubt(
        excess=excess.flat[at],
        error=settled.parts.error.flat[at],
        variance=variance.flat[at],
        mean_error=mean_error.max(),
        has_only_quadrature=first_route is CHECKED_QUADRATURE,
        rows=int((excess > 1).any(axis=1).sum()),
    )


def _warn(ensemble: Ensemble, doubts: list[_Doubt], count: int) -> None:
    worst, rows = max(doubts), sum(doubt.rows for doubt in doubts)
    has_only_inverse = any(process.factor is None for process in ensemble.processes)
    remedy = "The inputs are wide for so little noise; PSICOMP(nodes=...) sets a finer quadrature"
    if worst.has_only_quadrature:
        remedy = "The inputs are wide for this kernel; PSICOMP(nodes=...) sets a finer quadrature"
        if has_only_inverse:
            remedy += ". At low noise an explicit inverse also loses digits to rounding"
    elif has_only_inverse:
        remedy = (
            "This GP has only an explicit inverse, which loses them to rounding at low noise; "
            "build it with Posterior.from_data or Posterior.from_variational"
        )
    subject = "variances"
    if mean_error := max(doubt.mean_error for doubt in doubts):
        subject = "variances or means"
        remedy = f"The means may be off by up to about {mean_error:.2g}. {remedy}"
    warn(
        f"the {subject} of {rows} of {count} rows may be off by more than 1%: the worst variance "
        f"is {worst.variance:.3g}, with an error of up to about {worst.error:.1g}. {remedy}",
        ApproximationWarning,
    )
