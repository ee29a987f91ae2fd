"""The statistics and moment matching as differentiable JAX operations.

They run as host callbacks, so arrays that live on a GPU pass through the host.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.experimental.buffer_callback import buffer_callback

from psistats import foreign
from psistats.arrays import Array, as_array
from psistats.arrays.tensors import tensors_in
from psistats.bridge import batches
from psistats.bridge.framework import ONLY_REVERSE_MODE, Framework
from psistats.bridge.operations import HOST, Operands, Operation, Shape
from psistats.bridge.predictions import Integrals, Moments
from psistats.bridge.pytrees import register_pytrees
from psistats.bridge.reader import Reader

__all__ = ["cross_psi2", "integrate", "predict", "psi1", "psi_covariance", "psicomputations", "rbf"]

# Takes the results' shapes, with any batch axes, the `Operands`, and then any upstream list.
_OnHost = Callable[..., list[Any]]


def _in_buffers(function: _OnHost, types: list[Any], *trees: Any) -> list[jax.Array]:
    """``pure_callback`` would wait for the CPU's threads, which may all be waiting for it."""

    def run(context: Any, buffers: list[Any], *given: Any) -> None:
        targets = list(map(np.asarray, buffers))
        arrays = [[each if each is None else np.asarray(each) for each in tree] for tree in given]
        results = function([each.shape for each in targets], Operands(*arrays[0]), *arrays[1:])
        for target, result in zip(targets, results, strict=True):
            target[...] = result

    return buffer_callback(run, types, vmap_method="expand_dims")(*trees)


def _by_copies(function: _OnHost, types: list[Any], *trees: Any) -> list[jax.Array]:
    """Arrays cross as 32-bit words, since the callback's thread may not have float64 enabled."""
    dtype, axes = types[0].dtype, trees[0].mean.ndim

    def as_words(array: Any) -> Any:
        return array.reshape(*array.shape, 1).view(np.uint32)

    def run(*words: Any) -> list[Any]:
        given = jax.tree.map(lambda each: np.array(each).view(dtype)[..., 0], words)
        leading = (each.shape[: given[0].mean.ndim - axes] for each in jax.tree.leaves(given))
        batch = np.broadcast_shapes(*leading)
        results = function([batch + each.shape for each in types], *given)
        return [as_words(np.ascontiguousarray(each, dtype)) for each in results]

    shapes = jax.eval_shape(lambda types: jax.tree.map(as_words, types), types)
    words = jax.tree.map(as_words, trees)
    found = jax.pure_callback(run, shapes, *words, vmap_method="expand_dims")
    return [each.view(dtype)[..., 0] for each in found]


def _on_host(function: _OnHost, shapes: Sequence[Shape], *trees: Any) -> list[jax.Array]:
    """Calls ``function`` on the host. The first tree is the `Operands`. It has no derivative."""
    types = [jax.ShapeDtypeStruct(shape, trees[0].mean.dtype) for shape in shapes]
    cpu, other = (functools.partial(way, function, types) for way in (_in_buffers, _by_copies))

    @jax.custom_jvp
    def opaque(*given: Any) -> list[jax.Array]:
        return jax.lax.platform_dependent(*given, cpu=cpu, default=other)

    @opaque.defjvp
    def refuse(primals: Any, tangents: Any) -> None:
        raise NotImplementedError(ONLY_REVERSE_MODE)

    return opaque(*trees)


@jax.tree_util.register_static
class _Names(tuple[str, ...]):
    """The names of the operands that are being differentiated."""


# Otherwise every eager call would compile its callback anew. Few, as each may keep GPs alive.
@functools.lru_cache(maxsize=32)
def _differentiable(operation: Operation) -> Callable[[Operands], list[jax.Array]]:
    @jax.jit
    def values(operands: Operands) -> list[jax.Array]:
        def run(shapes: list[Shape], given: Operands) -> list[Any]:
            return batches.values(operation, HOST, given)

        return _on_host(run, batches.result_shapes(operation, operands), operands)

    @jax.jit
    def gradients(names: _Names, operands: Operands, upstream: list[Any]) -> Operands:
        def run(shapes: list[Shape], given: Operands, upstream: list[Any]) -> list[Any]:
            wanted = dict(zip(names, shapes, strict=True))
            return batches.gradients(operation, HOST, given, upstream, wanted)

        shapes = [getattr(operands, name).shape for name in names]
        return Operands(**dict(zip(names, _on_host(run, shapes, operands, upstream), strict=True)))

    def forward(primals: Operands) -> tuple[Any, Any]:
        names = _Names(name for name, each in primals._asdict().items() if each and each.perturbed)
        operands = custom_vjp_primal_tree_values(primals)
        results = values(operands)
        return results, (names, operands, results[-1:] if operation.has_residual else [])

    def backward(saved: Any, upstream: list[Any]) -> tuple[Operands | None]:
        names, operands, residual = saved
        upstream = upstream[: len(upstream) - len(residual)]
        used = [None if isinstance(each, SymbolicZero) else each for each in upstream]
        is_zero = not (names and jax.tree.leaves(used))
        return (None if is_zero else gradients(names, operands, used + residual),)

    function = jax.custom_vjp(lambda operands: values(operands))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


class _Reader(Reader):
    xp, library = jnp, "jax"

    def convert(self, name: str, value: Any) -> jax.Array:
        if not isinstance(value, jax.Array):
            return jnp.asarray(as_array(name, value))
        if jnp.iscomplexobj(value):
            raise TypeError(f"{name} holds complex numbers ({value.dtype}); expected real numbers")
        return value

    def note_types(self, *values: Any) -> None:
        for value in values:
            if tensors := tensors_in(value):
                self.dtypes += tensors
            elif np.ndim(value) or isinstance(value, np.ndarray | np.generic):
                self.dtypes.append(jax.dtypes.canonicalize_dtype(np.asarray(value).dtype))

    def widened(self, array: jax.Array) -> jax.Array:
        return array.astype(float)

    def can_read(self, array: jax.Array) -> bool:
        return not isinstance(array, jax.core.Tracer)

    def values(self, array: jax.Array) -> Array:
        return np.asarray(array, float)

    def cholesky(self, covariance: jax.Array) -> tuple[jax.Array, jax.Array]:
        factor = jnp.linalg.cholesky(covariance)
        return factor, jnp.isfinite(factor).all()

    def solve(self, factor: jax.Array, columns: jax.Array, transposed: bool) -> jax.Array:
        return jax.scipy.linalg.solve_triangular(factor, columns, int(transposed), lower=True)

    def apply(self, operation: Operation, operands: Operands) -> list[jax.Array]:
        dtype = jnp.result_type(float, *self.dtypes)
        # A GP's factors keep their digits, whatever the type of the inputs.
        has_gp = isinstance(operation, Moments | Integrals) and operands.theta is not None
        working = operands.theta.dtype if has_gp else dtype
        results = _differentiable(operation)(jax.tree.map(lambda x: x.astype(working), operands))
        return [result.astype(dtype) for result in results]


register_pytrees(jax.tree_util)
_framework = foreign.frameworks["jax"] = Framework(_Reader)
psicomputations, psi1 = _framework.psicomputations, _framework.psi1
cross_psi2, predict, rbf = _framework.cross_psi2, _framework.predict, _framework.rbf
psi_covariance, integrate = _framework.psi_covariance, _framework.integrate
