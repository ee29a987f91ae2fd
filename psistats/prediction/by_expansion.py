"""The native route, for sums of RBFs, linear kernels and constants at Gaussian inputs.

It expands k(x, Z) about the input, and solves with the factor for the leading terms.
"""

import math
from typing import Any

import numpy as np

from psistats import backends
from psistats.backends.moments import RbfPosterior, moments, moments_vjp, thread_bytes
from psistats.covariances.base import Product, Spec
from psistats.covariances.kernels import White
from psistats.expectations.terms import (
    Constant,
    LinearTerm,
    NoClosedFormError,
    RbfProduct,
    terms_of,
)
from psistats.prediction.parts import Parts, Request, Upstream
from psistats.prediction.process import Process
from psistats.rows import Rows
from psistats.system import tracing

_MOST_PRECISION = 1e100


def serves(request: Request, rows: Rows) -> bool:
    """Whether it can take these processes and rows, and the options allow it."""
    backend, settings, _, _, gpu_only = request.engine.options
    if backend not in ("auto", "cpu") or gpu_only or rows.probability is not None:
        return False
    if not all(posteriors := _posteriors(request)):
        return False
    limit = settings.memory_limit
    return not limit or 2 * thread_bytes(posteriors, request.ensemble.columns) <= limit


def is_cheapest(request: Request, rows: Rows) -> bool:
    """Or else psi2 is, for many rows with small M, large Q or many matrices."""
    count, columns = rows.mean.shape
    if count == 1:
        return True
    # In units of one entry of a stored psi2. Both routes take the same exponentials.
    return (
        sum(
            each.terms * (each.terms + 1) / 2 * (200 + 5 * columns**2)
            + each.points**2 * (process.matrices / 20 - 1)
            - 30_000 / count
            for each, process in zip(_posteriors(request), request.ensemble.processes, strict=True)
        )
        < 0
    )


def parts(request: Request, rows: Rows) -> Parts:
    """``error`` is NaN in the rows that are too wide for this route."""
    given = _posteriors(request), rows, request.between, request.engine.options.settings
    return Parts(*tracing.as_stage("moments", moments, *given))


def vjp(request: Request, rows: Rows, upstream: Upstream) -> Rows:
    given = _posteriors(request), rows, upstream, request.engine.options.settings
    dmean, dcovariance = tracing.as_stage("moments", moments_vjp, *given)
    return Rows(dmean, dcovariance if rows.variance.ndim == 3 else dcovariance.diagonal(0, 1, 2))


def _posteriors(request: Request) -> list[Any]:
    """None for each process that has another form."""
    return [
        each.memo[RbfPosterior] if each.memo else each.memo.setdefault(RbfPosterior, _as_rbfs(each))
        for each in request.ensemble.processes
    ]


def _as_rbfs(process: Process) -> RbfPosterior | None:
    try:
        terms = terms_of(process.spec, False)
    except (NoClosedFormError, ValueError):  # the second, if there are too many terms
        return None
    if _multiplies_white(process.spec) or backends.why_not("cpu"):
        return None
    columns = process.Z.shape[1]
    theta = process.kernel.flatten(columns)[1]
    bias, scales, precisions, linear = 0.0, [], [], np.zeros(columns)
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
            scales.append(scale)
            precisions.append(by_column)
        else:
            return None
    return RbfPosterior(
        (bias, process.kernel.diagonal(np.zeros((1, columns))).item()),
        (np.array(scales), np.array(precisions), linear),
        *(process.Z, process.weights, (process.factor, process.cores, process.inverses)),
        *(process.sizes, process.matrix_of),
    )


def _multiplies_white(spec: Spec, is_factor: bool = False) -> bool:
    """Such a product adds to k(x, x), and has no term that shows how."""
    inside = is_factor or spec.family is Product
    in_parts = any(_multiplies_white(part, inside) for part in spec.parts)
    return in_parts or (inside and spec.family is White)
