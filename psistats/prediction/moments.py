"""The moments of fitted Gaussian processes' predictions at uncertain inputs, and their adjoint."""

from typing import Any, NamedTuple

import numpy as np

from psistats import foreign
from psistats.arrays import Array
from psistats.arrays.labels import Names, require_columns_in_step
from psistats.errors import ApproximationWarning, type_name, warn
from psistats.inputs import names_of_inputs, read_inputs
from psistats.prediction import scikit
from psistats.prediction.parts import (
    Request,
    Upstream,
    as_independent,
    block_rows,
    pick,
    put,
    times,
)
from psistats.prediction.process import Ensemble, Process, symmetric
from psistats.prediction.routes import CHECKED_QUADRATURE, EXPANSION, best_parts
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
    ensemble = read_ensemble(gp, rows.mean.shape[1], names_of_inputs(q), include_noise)
    between, with_input = bool(output_covariance), bool(input_output_covariance)
    return moments(ensemble, rows, psicomp, include_noise, between, with_input)


def read_ensemble(gp: Any, columns: int, names: Names, include_noise: bool) -> Ensemble:
    """Reads one GP or a list of them, and checks them against the inputs' columns and names."""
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
    """Does the work of `predict`. ``between`` and ``with_input`` ask for its two covariances.

    ``expanded`` (N,) is set to 1 in the blocks that `by_expansion` served alone, for `moments_vjp`.
    """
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
        whole = _predict_block(request, rows, with_input, doubts, expanded)
    else:
        shape = count, ensemble.outputs
        whole = Prediction(
            *(np.empty(shape), np.empty(shape)),
            np.empty((*shape, ensemble.outputs)) if between else None,
            np.empty((count, ensemble.columns, ensemble.outputs)) if with_input else None,
        )
        for block in blocks(count, block_rows(request)):
            flags = None if expanded is None else expanded[block]
            found = _predict_block(request, rows.cut(block), with_input, doubts, flags)
            put(whole, block, found)
    if doubts:
        _warn(ensemble, doubts, count)
    return whole


def moments_vjp(
    ensemble: Ensemble,
    rows: Rows,
    psicomp: PSICOMP | None,
    include_noise: bool,
    upstream: Prediction,
    expanded: Array | None = None,
) -> Rows:
    """Returns the gradients for Gaussian rows, from those for a `Prediction`'s fields (or None).

    Each row is differentiated along the route that gave its moments. That is found by computing
    them again, unless ``expanded`` says that the native expansion served.
    """
    request = _request(ensemble, psicomp, include_noise, between=True, with_input=True)
    total = rows.zeros()
    for block in blocks(len(rows.mean), block_rows(request)):
        some, into = rows.cut(block), total.cut(block)
        given = _upstream_of_block(ensemble, upstream, block)
        _output_transform_vjp(ensemble, given, into)
        is_expanded = expanded is not None and expanded[block].all()
        found = (EXPANSION.vjp if is_expanded else _vjp_by_route)(request, some, given)
        into.mean[...] += found.mean
        into.variance[...] += found.variance
    return total


def _upstream_of_block(ensemble: Ensemble, upstream: Prediction, block: slice) -> Upstream:
    """Copies a block, with zeros for None. The variance counts as the covariance's diagonal."""
    count, outputs = block.stop - block.start, ensemble.outputs
    dmean, dcross = np.zeros((count, outputs)), np.zeros((count, ensemble.columns, outputs))
    dcovariance = np.zeros((count, outputs, outputs))
    for target, source in (
        (dmean, upstream.mean),
        (diagonal(dcovariance), upstream.variance),
        (dcovariance, upstream.output_covariance),
        (dcross, upstream.input_output_covariance),
    ):
        target += 0 if source is None else source[block]
    return Upstream(dmean, symmetric(dcovariance), dcross)


def _output_transform_vjp(ensemble: Ensemble, upstream: Upstream, into: Rows) -> None:
    """Turns the gradients for the outputs ``scale f + x A + b`` into those for f, in place.

    The term x A also depends on the inputs directly, and that gradient is written ``into`` them.
    """
    if ensemble.trend is not None:
        A = ensemble.trend[:-1]
        moved = A @ upstream.covariance
        square = symmetric((moved + upstream.cross) @ A.T)
        into.mean[...] = upstream.mean @ A.T
        into.variance[...] = square if into.variance.ndim == 3 else diagonal(square)
        upstream.cross[...] += 2 * moved
    if (scale := ensemble.scale) is not None:
        upstream.mean[...] *= scale
        upstream.covariance[...] *= np.outer(scale, scale)
        upstream.cross[...] *= scale


def _vjp_by_route(request: Request, rows: Rows, upstream: Upstream) -> Rows:
    total, is_left = rows.zeros(), np.ones(len(rows.mean), dtype=bool)
    attempts = best_parts(request, rows, for_gradients=True).attempts
    for each in reversed(attempts):
        if len(served := np.arange(len(is_left))[each.chosen][is_left[each.chosen]]):
            total.put(
                served, each.route.vjp(each.request, rows.cut(served), pick(upstream, served))
            )
            is_left[served] = False
    if (
        attempts[0].route is CHECKED_QUADRATURE
        and (independent := as_independent(rows)) is not rows
    ):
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
    if hasattr(type(gp), "_process"):  # Our own GPs have this hook, which users need not see.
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
    # The covariance of f with a linear trend needs cov(x, f) too.
    needs_jacobian = with_input or (ensemble.trend is not None and bool(ensemble.trend[:-1].any()))
    engine = engine_of(psicomp or PSICOMP(cache=False)).in_double()  # as the error estimates assume
    return Request(ensemble, engine, between, needs_jacobian, ensemble.noise if with_noise else 0.0)


def _predict_block(
    request: Request, rows: Rows, with_input: bool, doubts: list[_Doubt], expanded: Array | None
) -> Prediction:
    """Adds up the `Parts` and the noise. It appends to ``doubts`` if the error may be too large."""
    outcome = best_parts(request, rows)
    parts, first = outcome.parts, outcome.attempts[0]
    if expanded is not None:
        is_alone = len(outcome.attempts) == 1 and first.request is request
        expanded[:] = is_alone and first.route is EXPANSION
    cross, covariance = times(covariance_of(rows), parts.jacobian), None
    if request.between:
        covariance = parts.jacobian.swapaxes(1, 2) @ cross + parts.nonlinear
        if (outputs := request.ensemble.outputs) > 1:
            covariance = symmetric(covariance)
        variance_of_mean = covariance.reshape(len(cross), -1)[:, :: outputs + 1]  # a view
    else:
        variance_of_mean = (parts.jacobian * cross).sum(axis=1) + parts.nonlinear
    # A singular input covariance may be negative by rounding.
    variance = np.maximum(variance_of_mean + parts.expected_variance, 0.0) + request.noise
    variance_of_mean[...] = variance  # which completes the diagonal of `covariance`
    if (excess := outcome.excess) is not None and excess.max() > 1:
        doubt = _Doubt(
            excess=excess.max(),
            error=parts.error.flat[excess.argmax()],
            variance=variance.flat[excess.argmax()],
            mean_error=0.0 if parts.mean_error is None else parts.mean_error.max(),
            has_only_quadrature=first.route is CHECKED_QUADRATURE,
            rows=int((excess > 1).any(axis=1).sum()),
        )
        doubts.append(doubt)
    return Prediction(parts.mean, variance, covariance, cross if with_input else None)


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
