"""psistats and GPy as sides of a benchmark, and psistats through PyTorch and JAX."""

import contextlib
from collections.abc import Callable
from functools import cache
from typing import Any

import psistats as ps
from benchmarks.harness import Data
from psistats.system.machine import default_threads, one_blas_thread

Run = Callable[[], Any]


def both_calls(psicomp: Any, kern: Any, Z: Any, q: Any, data: Data) -> Run:
    return lambda: (
        *psicomp.psicomputations(kern, Z, q),
        *psicomp.psiDerivativecomputations(kern, *data.upstream, Z, q),
    )


def inputs(data: Data) -> Any:
    return (ps.Gaussian if len(data.rows) == 2 else ps.SpikeAndSlab)(*data.rows)


def ours(data: Data, threads: int | None = None, plus: Any = None, cache: bool = True) -> Run:
    """By default with the cache on, as users have it: it hashes every input, and never hits."""
    kern, psicomp = ps.RBF(data.variance, data.lengthscale), ps.PSICOMP("cpu", threads, cache=cache)
    return both_calls(psicomp, kern + plus if plus else kern, data.Z, inputs(data), data)


def gpy(data: Data, tuned: bool = False, psicomp: Any = None) -> Run:
    """GPy's objects, with its own computations unless a ``psicomp`` is given."""
    import GPy
    from GPy.core.parameterization import Param, variational

    kern = GPy.kern.RBF(len(data.lengthscale), data.variance, data.lengthscale, ARD=True)
    slab = len(data.rows) == 3
    q = (variational.SpikeAndSlabPosterior if slab else variational.NormalPosterior)(*data.rows)
    if tuned:
        kern.psicomp = type(kern.psicomp)(chunk_size=256, n_threads=default_threads())
    run = both_calls(psicomp or kern.psicomp, kern, Param("Z", data.Z), q, data)

    def limited() -> Any:
        with one_blas_thread() if tuned else contextlib.nullcontext():
            return run()

    return limited


def through_torch(data: Data) -> Run:
    import torch

    from psistats.torch import rbf

    given = [
        torch.tensor(each, dtype=torch.float64, requires_grad=True)
        for each in (*data[:3], *data.rows)
    ]
    upstream = [torch.tensor(each) for each in data.upstream]

    def run() -> Any:
        values = rbf(*given)
        return [each.detach() for each in (*values, *torch.autograd.grad(values, given, upstream))]

    return run


def jax_side(data: Data, compiled: tuple[Any, ...]) -> Run:
    """Times a jitted value call and a jitted gradient call."""
    import jax

    given, upstream = jax.block_until_ready(
        jax.device_put(((*data[:3], *data.rows), data.upstream))
    )
    values, gradients = compiled
    return lambda: (
        *jax.block_until_ready(values(*given)),
        *jax.block_until_ready(gradients(given, upstream)),
    )


def jit_both(statistics: Callable[..., Any]) -> tuple[Any, Any]:
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax.jit(statistics), jax.jit(lambda given, up: jax.vjp(statistics, *given)[1](up))


@cache
def _jitted_bridge() -> tuple[Any, Any]:
    from psistats.jax import rbf

    return jit_both(rbf)


def through_jax(data: Data) -> Run:
    return jax_side(data, _jitted_bridge())
