"""The native route, for sums of RBFs, linear kernels and constants at Gaussian inputs.

With C the input's covariance, and G (M, Q) the gradient of psi1 for the input's mean,

    psi2 = psi1ᵀ psi1 + G C Gᵀ + R,

where psi1 is a row. For one RBF, R = psi1ᵀ psi1 ∘ (exp(δ) - 1) - G C Gᵀ, and δ is the logarithm of
psi2 / psi1ᵀ psi1. R falls as C², and is summed from a series. In E v(x) the first two terms need
only 1 + Q triangular solves. Only R meets the explicit inverse, so little is lost to rounding.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from psistats import backends
from psistats.arrays import Array
from psistats.backends.moments import RbfEnsemble, RbfPosterior
from psistats.backends.reference_algebra import leave_one_out
from psistats.covariances.base import Product, Spec
from psistats.covariances.kernels import White
from psistats.expectations.terms import (
    Constant,
    LinearTerm,
    NoClosedFormError,
    RbfProduct,
    terms_of,
)
from psistats.prediction.parts import GpGradients, Parts, Request, Upstream, can_contract
from psistats.prediction.process import Ensemble, Process
from psistats.rows import Boxes, Rows
from psistats.system import tracing

_MOST_PRECISION = 1e100  # 1 / lengthscale²
_LEAST_SCALE = 1e-150  # stands in for a variance of 0, whose gradient comes from its logarithm's


def serves(request: Request, rows: Rows) -> bool:
    """Whether it can take these processes and rows, and the options allow it."""
    options = request.engine.options
    if options.backend not in ("auto", "cpu") or options.gpu_only:
        return False
    if rows.probability is not None or type(rows) is Boxes:
        return False
    gps, limit = as_native(request.ensemble), options.settings.memory_limit
    return gps is not None and (not limit or 2 * gps.thread_bytes() <= limit)


def is_cheapest(request: Request, rows: Rows) -> bool:
    """Whether it beats `by_statistics`, which wins for many rows with small M, large Q or K."""
    count, columns = rows.mean.shape
    if count == 1:
        return True
    # Costs are in units of one entry of a stored psi2. Both routes take the same exponentials.
    extra_cost = sum(
        each.terms * (each.terms + 1) / 2 * (200 + 5 * columns**2)
        + each.points**2 * (process.matrices / 20 - 1 + can_contract(request, process, count))
        - 30_000 / count
        for each, process in zip(
            as_native(request.ensemble).posteriors, request.ensemble.processes, strict=True
        )
    )
    return extra_cost < 0


def parts(request: Request, rows: Rows) -> Parts:
    """``error`` is NaN in the rows that are too wide for this route."""
    gps, settings = as_native(request.ensemble), request.engine.options.settings
    return Parts(*tracing.as_stage("moments", gps.moments, rows, request.between, settings))


def vjp(request: Request, rows: Rows, upstream: Upstream, into: GpGradients) -> Rows:
    method = as_native(request.ensemble).moments_vjp
    dmean, dcovariance = native_vjp(method, request, rows, upstream, into)
    return Rows(dmean, dcovariance if rows.variance.ndim == 3 else dcovariance.diagonal(0, 1, 2))


def native_vjp(
    method: Callable[..., Any], request: Request, rows: Rows, upstream: Any, into: GpGradients
) -> Any:
    """Calls an adjoint of `RbfEnsemble`, and adds its gradients for the GPs ``into`` those."""
    settings = request.engine.options.settings
    if not any(into):
        return tracing.as_stage("moments", method, rows, upstream, settings, ())
    targets = [
        own
        and (np.zeros(gp.kernel_size), own.Z, own.weights, own.factor, own.reductions, own.inverses)
        for gp, own in zip(as_native(request.ensemble).posteriors, into, strict=True)
    ]
    found = tracing.as_stage("moments", method, rows, upstream, settings, targets)
    for process, own, target in zip(request.ensemble.processes, into, targets, strict=True):
        if own and target:
            own.theta[...] += process.theta_vjp(target[0] @ _kernel_jacobian(process))
    return found


def as_native(ensemble: Ensemble) -> Any:
    """Returns its `RbfEnsemble`, or None if a process has no such form."""
    if RbfEnsemble not in (cache := ensemble.cache):
        for each in ensemble.processes:
            if RbfPosterior not in each.native_cache:
                each.native_cache[RbfPosterior] = _as_rbfs(each)
        posteriors = [each.native_cache[RbfPosterior] for each in ensemble.processes]
        outputs = ensemble.columns, ensemble.noise, ensemble.scale, ensemble.trend
        cache[RbfEnsemble] = RbfEnsemble(posteriors, *outputs) if all(posteriors) else None
    return cache[RbfEnsemble]


def _as_rbfs(process: Process) -> RbfPosterior | None:
    try:
        terms = terms_of(process.spec, are_independent=False)
    except (NoClosedFormError, ValueError):  # the second, if there are too many terms
        return None
    if _multiplies_white(process.spec) or backends.why_not("cpu"):
        return None
    columns, theta = process.columns, process.theta
    bias, scales, precisions, linear = 0.0, [], [], np.zeros(columns)
    # These are kinds of terms, not of kernels: `terms_of` has refused any formula of a user's own.
    for term in terms:
        scale, by_column = math.prod(theta[list(term.scale)]), np.zeros(columns)
        with np.errstate(all="ignore"):
            for column, slot in term.parameters:
                by_column[column] += theta[slot] if type(term) is LinearTerm else theta[slot] ** -2
        if type(term) is Constant:
            bias += scale
        elif type(term) is LinearTerm:
            linear += scale * by_column
        elif type(term) is RbfProduct and by_column.max() < _MOST_PRECISION:
            scales.append(scale or _LEAST_SCALE)
            precisions.append(by_column)
        else:
            return None
    return RbfPosterior(
        (bias, process.kernel.diagonal(np.zeros((1, columns))).item()),
        (np.array(scales), np.array(precisions), linear),
        *(process.Z, process.weights, (process.factor, process.reductions, process.inverses)),
        *(process.rounding_factors, process.matrix_of),
    )


def _kernel_jacobian(process: Process) -> Array:
    """The derivatives for theta of what ``PsiPosteriorGradients.kernel`` lists, one to a row."""
    if (known := process.native_cache.get(np.ndarray)) is not None:
        return known
    columns, theta = process.columns, process.theta
    log_scales, precisions = [], []
    linear, bias = np.zeros((columns, len(theta))), np.zeros(len(theta))
    for term in terms_of(process.spec, are_independent=False):
        factors = theta[list(term.scale)]
        scale, dscale = math.prod(factors), np.zeros(len(theta))
        np.add.at(dscale, list(term.scale), leave_one_out(factors))
        if type(term) is Constant:
            bias += dscale
        elif type(term) is LinearTerm:
            for column, slot in term.parameters:
                linear[column] += theta[slot] * dscale
                linear[column, slot] += scale
        else:
            log_scales.append(dscale / (scale or _LEAST_SCALE))
            precisions.append(np.zeros(linear.shape))
            for column, slot in term.parameters:
                precisions[-1][column, slot] -= 2 * theta[slot] ** -3
    origin = np.zeros((1, columns))
    prior = process.kernel.diagonal_vjp(np.ones(1), origin, origin.copy())
    process.native_cache[np.ndarray] = np.vstack([*log_scales, *precisions, linear, bias, prior])
    return process.native_cache[np.ndarray]


def _multiplies_white(spec: Spec, is_factor: bool = False) -> bool:
    """Whether white noise is a factor of a product, which adds to k(x, x) but has no term."""
    inside = is_factor or spec.family is Product
    in_parts = any(_multiplies_white(part, inside) for part in spec.parts)
    return in_parts or (inside and spec.family is White)
