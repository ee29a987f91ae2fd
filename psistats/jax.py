"""The RBF psi-statistics as a differentiable JAX operation.

It runs as a host callback, so arrays that live on a GPU pass through the host.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from psistats import backends, bridge
from psistats.psicomp import PSICOMP

__all__ = ["rbf"]


def rbf(
    variance: Any,
    lengthscale: Any,
    Z: Any,
    mean: Any,
    input_variance: Any,
    binary_prob: Any = None,
    *,
    weights: Any = None,
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """psi0 (N,), psi1 (N, M) and psi2 (M, M), differentiable once in every array argument.

    ``variance`` is a scalar and ``lengthscale`` a scalar or (Q,). ``Z`` is (M, Q) and ``mean`` is
    (N, Q). ``input_variance`` and ``binary_prob`` are scalars, (Q,) or (N, Q). ``weights`` (N,)
    weights the rows in psi2. The work is done in float64, and the results have the floating type
    that JAX promotes the arguments to.
    """
    backends.check_name(backend)
    given = (variance, lengthscale, Z, mean, input_variance, binary_prob, weights)
    arrays = [None if each is None else jnp.asarray(each) for each in given]
    for name, array in zip(bridge.NAMES, arrays, strict=True):
        if array is not None and jnp.iscomplexobj(array):
            raise TypeError(f"{name} holds complex numbers ({array.dtype}); expected real numbers")
    dtype = jnp.result_type(float, *(array for array in arrays if array is not None))
    full = [
        None if array is None else jnp.broadcast_to(array.astype(dtype), shape)
        for array, shape in zip(arrays, bridge.full_shapes(arrays), strict=True)
    ]
    return _differentiable(backend, full)


def _on_host(
    function: Callable[..., list[Any]], backend: str, shapes: Sequence[Any], *arguments: Any
) -> list[jax.Array]:
    """Call one of the bridge's functions, and refuse to be differentiated."""
    dtype = arguments[0][0].dtype

    def run(*given: Any) -> list[Any]:
        results = function(PSICOMP(backend, cache=False), *jax.tree.map(np.asarray, given))
        return [
            np.asarray(each, dtype).reshape(shape)
            for each, shape in zip(results, shapes, strict=True)
        ]

    @jax.custom_jvp
    def opaque(*given: Any) -> list[jax.Array]:
        types = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
        return jax.pure_callback(run, types, *given, vmap_method="sequential")

    @opaque.defjvp
    def refuse(primals: Any, tangents: Any) -> None:
        raise NotImplementedError(bridge.NO_SECOND_DERIVATIVES)

    return opaque(*arguments)


# Compiled once for each shape; otherwise every eager call would compile its callback anew.
@functools.partial(jax.jit, static_argnums=0)
def _values(backend: str, arrays: Sequence[Any]) -> Any:
    points, count = len(arrays[2]), len(arrays[3])
    shapes = [(count,), (count, points), (points, points)]
    return tuple(_on_host(bridge.values, backend, shapes, arrays))


@functools.partial(jax.jit, static_argnums=0)
def _gradients(backend: str, arrays: Sequence[Any], upstream: Sequence[jax.Array]) -> Any:
    shapes = [(1 + len(arrays[1]),), *(array.shape for array in arrays[2:] if array is not None)]
    results = _on_host(bridge.gradients, backend, shapes, arrays, upstream)
    return (bridge.by_argument(results, arrays),)


_differentiable = jax.custom_vjp(
    lambda backend, arrays: _values(backend, arrays), nondiff_argnums=(0,)
)
_differentiable.defvjp(lambda backend, arrays: (_values(backend, arrays), arrays), _gradients)
