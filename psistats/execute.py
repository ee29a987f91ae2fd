"""Runs a strategy over the rows, block by block."""

import contextlib

import numpy as np

from psistats.call import Call
from psistats.covariances.job import Gradients, Job, Statistics
from psistats.machine import format_bytes, one_blas_thread, total_memory
from psistats.plan import Strategy, blocking
from psistats.rows import blocks

# Sizes of Z and of the means below which there is nothing to plan, and BLAS starts no threads.
_FEW_POINTS, _FEW_PRODUCTS = 5000, 2**17


def forward(call: Call, strategy: Strategy) -> Statistics:
    """The statistics, in ``call.shapes()``."""
    if call.value_bytes() > total_memory():
        shapes = ", ".join(str(shape) for shape in call.shapes())
        remedy = "Ask for the summed psi2, or pass" if call.second.per_row else "Pass"
        raise MemoryError(
            f"the results, of shapes {shapes}, would take {format_bytes(call.value_bytes())}, and "
            f"this machine has {format_bytes(total_memory())}. {remedy} fewer rows at a time"
        )
    with np.errstate(all="ignore"), _blas_limit(strategy):
        jobs = _jobs(strategy)
        if len(jobs) == 1:
            return strategy.integrator.forward(jobs[0][1])
        total = Statistics(*map(np.zeros, call.shapes()))
        for block, job in jobs:
            for target, part in zip(
                _cut(call, total, block), strategy.integrator.forward(job), strict=True
            ):
                target += part
        return total


def backward(
    call: Call, strategy: Strategy, upstream: Statistics, with_weights: bool = False
) -> Gradients:
    """The gradients of the statistics' inner product with ``upstream``.

    ``with_weights`` adds the one for psi2's row weights, which only a lone RBF has.
    """
    assert strategy.integrator.primitive_only or not with_weights
    dweights = np.zeros((len(call.rows.mean), call.second.sums)) if with_weights else None
    total = Gradients(
        np.zeros(call.parameter_count), np.zeros(call.Z.shape), call.rows.zeros(), dweights
    )
    with np.errstate(all="ignore"), _blas_limit(strategy):
        jobs = _jobs(strategy)
        if len(jobs) == 1:
            strategy.integrator.backward(jobs[0][1], upstream, total)
            return total
        for block, job in jobs:
            into = total._replace(rows=total.rows.cut(block))
            strategy.integrator.backward(job, _cut(call, upstream, block), into)
    return total


def _jobs(strategy: Strategy) -> list[tuple[slice, Job]]:
    job, count = strategy.job, len(strategy.job.rows.mean)
    needs_no_plan = job.settings.memory_limit is None and job.Z.size < _FEW_POINTS
    if count and strategy.integrator.primitive_only and needs_no_plan:
        return [(slice(None), job)]
    plan = blocking(strategy)
    job = job._replace(settings=job.settings._replace(memory_limit=plan.backend_limit))
    return [(block, job.cut(block)) for block in blocks(count, plan.rows)]


def _cut(call: Call, statistics: Statistics, block: slice) -> Statistics:
    """Views of the block's rows, and the whole of what is summed over rows."""
    return Statistics(
        statistics.psi0[block],
        statistics.psi1[block] if call.first.per_row else statistics.psi1,
        statistics.psi2[block] if call.second.per_row else statistics.psi2,
    )


def _blas_limit(strategy: Strategy) -> contextlib.AbstractContextManager[None]:
    """Makes BLAS leave the cores to the backend."""
    job = strategy.job
    if strategy.integrator.primitive_only or job.rows.mean.size * len(job.Z) <= _FEW_PRODUCTS:
        return contextlib.nullcontext()
    return one_blas_thread()
