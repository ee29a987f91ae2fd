"""Products of several arrays, in an order that the tuner may choose."""

import functools

import numpy as np

from psistats import tracing
from psistats.arrays import Array
from psistats.backends.base import Order, Settings


@functools.lru_cache(maxsize=512)
def _cheapest_order(subscripts: str, shapes: tuple[tuple[int, ...], ...]) -> Order:
    stand_ins = [np.broadcast_to(0.0, shape) for shape in shapes]
    return tuple(np.einsum_path(subscripts, *stand_ins, optimize=("optimal", 2**62))[0][1:])


def contract(subscripts: str, operands: list[Array], settings: Settings) -> Array:
    """``numpy.einsum``, as a sequence of matrix products."""
    shapes = tuple(operand.shape for operand in operands)
    if len(operands) > 2 and (trace := tracing.current.get()):
        trace.contractions.add((subscripts, shapes))
    order = (settings.orders or {}).get(subscripts) or _cheapest_order(subscripts, shapes)
    return np.einsum(subscripts, *operands, optimize=["einsum_path", *map(tuple, order)])


def pull_operand(
    subscripts: str, operands: list[Array], index: int, upstream: Array, settings: Settings
) -> Array:
    """The gradient of ``sum(upstream * contract(subscripts, operands))`` for one operand."""
    inputs, output = subscripts.split("->")
    axes, factors = inputs.split(","), list(operands)
    wanted, axes[index], factors[index] = axes[index], output, upstream
    return contract(f"{','.join(axes)}->{wanted}", factors, settings)
