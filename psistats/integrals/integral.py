"""Bayesian quadrature: the distribution of a GP's integral over each input distribution.

The integral is a linear functional of f. So it has the formulas of a prediction at one point, with
psi1 in the place of k(x, Z), and the kernel's double integral in the place of k(x, x).
"""

from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.covariances.mixtures import finer_tolerances
from psistats.engine import Engine
from psistats.errors import ApproximationWarning, warn
from psistats.expectations.rules import RuleSize
from psistats.inputs import names_of_inputs, read_inputs
from psistats.prediction.functionals import Functionals
from psistats.prediction.moments import engine_for, read_ensemble
from psistats.prediction.parts import OF_PRIOR, RELATIVE, GpGradients
from psistats.prediction.process import Ensemble, Process
from psistats.program.arguments import (
    ROW_GRADIENTS,
    USUAL_GRADIENTS,
    Arguments,
    Outputs,
    Statistics,
)
from psistats.program.program import Program
from psistats.psicomp import PSICOMP
from psistats.rows import Rows

_OUTPUTS = Outputs(psi2=None, doubled=True)
# The cost is only linear in a mixture's terms here, and the variance is often tiny.
_FINEST_MIXTURE = 1e-10
_COARSER = 30  # A mixture's error is estimated from one with this many times its tolerance.
_MOST_NODES = 4096  # by default, as the double integral takes every pair of them
_SAFETY = 3  # Two approximations may err to the same side.


class Integral(NamedTuple):
    mean: Array  # (N, D)
    variance: Array  # (N, D)


def integrate(gp: Any, q: Any, *, psicomp: PSICOMP | None = None) -> Integral:
    """The posterior mean (N, D) and variance (N, D) of E f(x), for x from each row of ``q``.

    ``gp`` is anything that `predict` reads, and ``q`` is `Gaussian`, `FullGaussian` or `Uniform`.
    The mean is that of `predict`. The variance is the GP's doubt about this average alone, without
    the noise or the spread of f over x. ``psicomp`` chooses the backend and any quadrature.
    """
    rows = read_inputs(q)
    return integrals(
        read_ensemble(gp, rows.mean.shape[1], names_of_inputs(q), False), rows, psicomp
    )


def integrals(ensemble: Ensemble, rows: Rows, psicomp: PSICOMP | None) -> Integral:
    """Does the work of `integrate`."""
    if rows.probability is not None:
        raise ValueError("integrate needs Gaussian or uniform inputs, not spike-and-slab")
    ensemble.require_certain_indices(rows)
    rows, engine = ensemble.local(rows), engine_for(psicomp)
    parts = [_with_errors(engine, process, rows) for process in ensemble.processes]
    mean, variance, prior, mean_error, error = map(np.hstack, zip(*parts, strict=True))
    error, variance = np.maximum(error, -variance), np.maximum(variance, 0)
    allowed = np.maximum(RELATIVE * variance, OF_PRIOR * prior)
    is_off = (error > allowed) | (
        mean_error > np.sqrt(RELATIVE * allowed) + OF_PRIOR * np.abs(mean)
    )
    scale = 1.0 if ensemble.scale is None else ensemble.scale
    mean, variance = mean * scale, variance * scale**2
    if is_off.any():
        worst = np.argmax(np.where(is_off, error / np.maximum(allowed, 5e-324), -1))
        warn(
            f"the integrals of {is_off.any(axis=1).sum()} of {len(mean)} rows may be off by more "
            f"than 1%: a variance of {variance.flat[worst]:.3g} by up to about "
            f"{(error * scale**2).flat[worst]:.1g}, and the means by up to about "
            f"{np.max(mean_error * np.abs(scale)):.1g}. {_remedy(ensemble)}",
            ApproximationWarning,
        )
    if ensemble.trend is not None:
        mean += rows.mean @ ensemble.trend[:-1] + ensemble.trend[-1]
    return Integral(mean, variance)


def integrals_vjp(
    ensemble: Ensemble, rows: Rows, psicomp: PSICOMP | None, upstream: Integral, into: GpGradients
) -> Rows:
    """Returns the gradients for the rows, and adds those for the GPs ``into`` their arrays."""
    rows, engine, total = ensemble.local(rows), engine_for(psicomp), rows.zeros()
    scale = 1.0 if ensemble.scale is None else ensemble.scale
    dmean, dvariance = upstream.mean * scale, upstream.variance * scale**2
    if ensemble.trend is not None:
        total.mean[...] = upstream.mean @ ensemble.trend[:-1].T
    for (process, span), own in zip(ensemble.members, into, strict=True):
        arguments = Arguments.of(process.kernel, process.Z, rows)
        program = _finest_program(engine, arguments)
        functionals = Functionals(process, program.forward(arguments)[0].psi1[:, 0])
        dpsi1 = functionals.vjp(dmean[:, span], dvariance[:, span], own)
        given = Statistics(dvariance[:, span].sum(axis=1), dpsi1[:, None])
        found = program.backward(arguments, given, USUAL_GRADIENTS if own else ROW_GRADIENTS)
        total.mean[...] += found.mean
        total.variance[...] += found.variance
        if own:
            own.theta[...] += found.theta
            own.Z[...] += found.Z
        if own and own.trend is not None:
            own.trend[:-1] += rows.mean.T @ upstream.mean[:, span]
            own.trend[-1] += upstream.mean[:, span].sum(axis=0)
    return total


class _Estimate(NamedTuple):
    """Each is (N, D), before the outputs' scale and trend."""

    mean: Array
    variance: Array
    prior: Array
    mean_error: Array
    error: Array


def _with_errors(engine: Engine, process: Process, rows: Rows) -> _Estimate:
    arguments = Arguments.of(process.kernel, process.Z, rows)

    def estimate(program: Program) -> _Estimate:
        prior, psi1, _ = program.forward(arguments)[0]
        functionals = Functionals(process, psi1[:, 0])
        mean, variance = functionals.means(), prior[:, None] - functionals.explained()
        priors = np.broadcast_to(prior[:, None], mean.shape)
        errors = functionals.rounding_of_means(), functionals.rounding(prior)
        return _Estimate(mean, variance, priors, *errors)

    program = _finest_program(engine, arguments)
    found, formulas, rule = estimate(program), program.formulas, program.options.rule
    if formulas.mixture:
        coarser = _program(engine, arguments, RuleSize(tolerance=_COARSER * formulas.mixture.error))
        coarse_error = (coarser.formulas.mixture or formulas.mixture).error
        per_difference = _SAFETY * formulas.mixture.error / coarse_error
    elif formulas.nodes:
        warn(formulas.warning, ApproximationWarning)
        degree = rule.degree and 3 * rule.degree // 4
        smaller = RuleSize(nodes=formulas.nodes // 2 or 1, degree=degree, seed=1)
        coarser, per_difference = _program(engine, arguments, smaller), _SAFETY
    else:
        return found
    other = estimate(coarser)
    return found._replace(
        mean_error=found.mean_error + per_difference * np.abs(found.mean - other.mean),
        error=found.error + per_difference * np.abs(found.variance - other.variance),
    )


def _program(engine: Engine, arguments: Arguments, rule: RuleSize) -> Program:
    return engine.with_options(rule=rule).program(arguments, _OUTPUTS, warns=False)


def _finest_program(engine: Engine, arguments: Arguments) -> Program:
    rule = engine.options.rule
    program = _program(engine, arguments, rule)
    if program.formulas.nodes > _MOST_NODES and not rule.nodes:
        return _program(engine, arguments, rule._replace(nodes=_MOST_NODES))
    for tolerance in (
        finer_tolerances(_FINEST_MIXTURE, rule.tolerance) if program.formulas.mixture else ()
    ):
        if (finer := _program(engine, arguments, RuleSize(tolerance=tolerance))).formulas.mixture:
            return finer
    return program


def _remedy(ensemble: Ensemble) -> str:
    if any(process.factor is None for process in ensemble.processes):
        return (
            "An explicit inverse loses digits at low noise; build the GP with Posterior.from_data"
        )
    return "More noise would lessen that, and PSICOMP(nodes=...) sets the size of any quadrature"
