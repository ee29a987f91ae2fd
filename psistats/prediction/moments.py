"""The moments of fitted Gaussian processes' predictions at uncertain inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from psistats import foreign
from psistats.arrays import Array
from psistats.arrays.labels import Names, require_columns_in_step
from psistats.backends import native
from psistats.engine import Engine
from psistats.errors import ApproximationWarning, type_name, warn
from psistats.inputs import names_of_inputs, read_inputs
from psistats.prediction import scikit
from psistats.prediction.parts import (
    Parts,
    Request,
    block_rows,
    put,
    times,
)
from psistats.prediction.process import Ensemble, Process, symmetric
from psistats.prediction.routes import (
    CHECKED_QUADRATURE,
    EXPANDED,
    best_parts,
    shortcut_of,
    sure_margin,
)
from psistats.prediction.steps import native_step
from psistats.psicomp import PSICOMP, engine_of
from psistats.rows import Rows, blocks, covariance_of
from psistats.system import tracing

_DEFAULT_OPTIONS = engine_of(PSICOMP()).options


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

    ``gp`` is a `Posterior`, a fitted model of psistats, GPy, scikit-learn, GPyTorch or BoTorch,
    or a list of them, whose outputs then lie side by side. ``q`` has all of their input columns. On
    request come the covariances between outputs (N, D, D) and, unless ``q`` has a spike, between
    input and output (N, Q, D).

    ``psicomp`` chooses the backend, the tolerance and the quadrature. Memory
    does not grow as N M².
    """
    rows = read_inputs(q)
    ensemble = read_ensemble(gp, rows.mean.shape[1], names_of_inputs(q), include_noise)
    between, with_input = bool(output_covariance), bool(input_output_covariance)
    return moments(ensemble, rows, psicomp, include_noise, between, with_input)


def read_ensemble(gp: Any, columns: int, names: Names, include_noise: bool) -> Ensemble:
    """Reads one GP or a list of them, and checks them against the inputs' columns and names."""
    return Ensemble(read_each(gp, columns, names, include_noise, read_processes))


def read_each(
    gp: Any,
    columns: int,
    names: Names,
    include_noise: bool,
    read: Callable[[str, Any, bool], list[Any]],
) -> list[Any]:
    """Joins what ``read`` makes of each GP and its label. That must have `columns` and `names`."""
    is_list = isinstance(gp, (list, tuple))
    if is_list and not gp:
        raise ValueError("gp is an empty list; expected one or more GPs")
    members, source = [], "q"
    for index, each in enumerate(gp if is_list else [gp]):
        label = f"gp[{index}]" if is_list else ""
        for member in read(label or "gp", each, include_noise):
            if member.columns != columns:
                raise ValueError(
                    f"q has Q = {columns} columns; {label or 'the GP'} takes Q = {member.columns}"
                )
            if names and member.names:
                require_columns_in_step(source, names, label or "the GP", member.names)
            elif member.names:
                names, source = member.names, label
            members.append(member)
    return members


def read_processes(name: str, gp: Any, include_noise: bool) -> list[Process]:
    """Most GPs are one process. A GPyTorch model has one for each output."""
    if hasattr(type(gp), "_process"):  # Our own GPs have this hook, which users need not see.
        return [gp._process()]
    if found := foreign.read("posterior", gp, include_noise):
        return found
    if regressor := scikit.read_regressor(gp):
        return [regressor]
    raise TypeError(
        f"{name} is of type {type_name(gp)}; expected a psistats.Posterior or model, a GPy GP, "
        "scikit-learn's GaussianProcessRegressor, a GPyTorch or BoTorch model, or a list of them"
    )


def moments(
    ensemble: Ensemble,
    rows: Rows,
    psicomp: PSICOMP | None,
    include_noise: bool,
    between: bool = False,
    with_input: bool = False,
    saved: Array | None = None,
    check: Callable[[], Rows] | None = None,
) -> Prediction:
    """Does the work of `predict`. ``between`` and ``with_input`` ask for its two covariances.

    ``saved`` takes what `psistats.prediction.adjoint` would otherwise compute again. Its first
    column takes each row's `shortcut_of`. If it is (N, 1 + Q D), the others take cov(x, f).
    If the rows' values are not yet checked, ``check`` does that, and is called only if need be.
    """
    ensemble.require_certain_indices(rows)
    if with_input and rows.probability is not None:
        raise ValueError(
            "input_output_covariance needs Gaussian or uniform inputs, not spike-and-slab"
        )
    needs_cross = with_input or (saved is not None and saved.shape[1] > 1)
    request = make_request(ensemble, psicomp, include_noise, between, needs_cross)
    rows, expanded = ensemble.local(rows), None
    if gps := native_step(request, rows):
        margin, settings = sure_margin(ensemble.outputs), request.engine.options.settings
        status, arrays = tracing.as_stage(
            "moments", gps.step, rows, between, include_noise, margin, settings
        )
        if status == native.OK:
            mean, variance, covariance, cross = arrays
            _save(saved, EXPANDED, cross)
            return Prediction(
                mean, variance, covariance if between else None, cross if with_input else None
            )
        expanded = Parts(*arrays) if arrays else None
    rows = ensemble.local(check()) if check else rows
    doubts: list[_Doubt] = []
    if (count := len(rows.mean)) == 1 or expanded or 0 < count <= block_rows(request):
        whole = _predict_block(request, rows, with_input, doubts, saved, expanded)
    else:
        shape = count, ensemble.outputs
        whole = Prediction(
            *(np.empty(shape), np.empty(shape)),
            np.empty((*shape, ensemble.outputs)) if between else None,
            np.empty((count, ensemble.columns, ensemble.outputs)) if with_input else None,
        )
        for block in blocks(count, block_rows(request)):
            some_saved = None if saved is None else saved[block]
            found = _predict_block(request, rows.cut(block), with_input, doubts, some_saved)
            put(whole, block, found)
    if doubts:
        _warn(ensemble, doubts, count)
    return whole


class _Doubt(NamedTuple):
    """The worst output of a block, and how many of the block's rows are in doubt."""

    excess: float
    error: float
    variance: float
    mean_error: float  # the largest in the block
    has_only_quadrature: bool
    rows: int


def make_request(
    ensemble: Ensemble, psicomp: PSICOMP | None, with_noise: bool, between: bool, with_input: bool
) -> Request:
    # The covariance of f with a linear trend needs cov(x, f) too.
    needs_jacobian = with_input or ensemble.has_slope
    noise = ensemble.noise if with_noise else 0.0
    return Request(ensemble, engine_for(psicomp), between, needs_jacobian, noise)


def engine_for(psicomp: PSICOMP | None) -> Engine:
    """It works in double precision, as the estimates of the error assume."""
    return engine_of(psicomp).in_double() if psicomp else Engine(_DEFAULT_OPTIONS)


def _predict_block(
    request: Request,
    rows: Rows,
    with_input: bool,
    doubts: list[_Doubt],
    saved: Array | None,
    expanded: Parts | None = None,
) -> Prediction:
    """Adds up the `Parts` and the noise. It appends to ``doubts`` if the error may be too large."""
    outcome = best_parts(request, rows, expanded=expanded)
    parts, first = outcome.parts, outcome.attempts[0]
    cross, covariance = times(covariance_of(rows), parts.jacobian), None
    if saved is not None:
        _save(saved, shortcut_of(request, rows, outcome), cross)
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


def _save(saved: Array | None, shortcut: int, cross: Array) -> None:
    if saved is not None:
        saved[:, 0] = shortcut
        if saved.shape[1] > 1:
            saved[:, 1:] = cross.reshape(len(cross), -1)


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
