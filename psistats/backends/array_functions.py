"""The array functions that formulas are written in. A GPU has its own, of the same names.

Settings come before arrays, so that a program can bind them once. In a shape, -1 is N.
"""

import functools
import math
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.backends.reference_algebra import Whitening

_FEW_PRODUCTS = 2**16  # Up to this product of two operands' sizes, BLAS does not pay.

add, multiply, divide = np.add, np.multiply, np.divide
zeros, packed = np.zeros, np.ascontiguousarray


def einsum(subscripts: str, left: Array, right: Array) -> Array:
    """Large operands go to BLAS. Asking NumPy for that would cost a search at every call."""
    if left.size * right.size <= _FEW_PRODUCTS:
        return np.einsum(subscripts, left, right)
    orders, shapes = _as_matrices(subscripts, left.shape, right.shape)
    left = left.transpose(orders[0]).reshape(shapes[0])
    right = right.transpose(orders[1]).reshape(shapes[1])
    product = left @ right if left.shape[-1] > 1 else left * right
    return product.reshape(shapes[2]).transpose(orders[2])


@functools.lru_cache(maxsize=1024)
def _as_matrices(subscripts: str, *shapes: tuple[int, ...]) -> tuple[list[Any], list[Any]]:
    """The orders of axes and the shapes that make both operands stacks of matrices, and back."""
    left, right, result = subscripts.replace("->", ",").split(",")
    sizes = dict(zip(left + right, shapes[0] + shapes[1], strict=True))
    stack = [axis for axis in result if axis in left and axis in right]
    down, across = ([axis for axis in result if axis not in other] for other in (right, left))
    summed = [axis for axis in left if axis not in result]
    layouts, made = ((stack, down, summed), (stack, summed, across)), stack + down + across
    orders = [
        [axes.index(axis) for group in groups for axis in group]
        for axes, groups in zip((left, right, made), (*layouts, [result]), strict=True)
    ]
    stacks = [[math.prod(map(sizes.__getitem__, group)) for group in each] for each in layouts]
    return orders, [*stacks, [sizes[axis] for axis in made]]


def width(variance: Array, length: Array) -> Array:
    """√(variance + length²), though that square may overflow."""
    return np.hypot(length, np.sqrt(variance))


def whiten(covariance: Array, lengths: Array) -> list[Array]:
    """Returns the gain S (S + diag(lengths²))⁻¹, and `Whitening`'s precision, width and height."""
    # To a column that an RBF ignores, this length is as good as infinite.
    huge = 1e20 * np.sqrt(np.abs(np.einsum("nqq->nq", covariance))) + 1
    white = Whitening(covariance, np.where(np.isinf(lengths), huge, abs(lengths).clip(5e-324)))
    gain = white.gain * white.width[:, :, None] / white.width[:, None]
    return [gain, white.precision, white.width, white.height]


def take(columns: Any, array: Array) -> Array:
    """A slice or some indices of the last axis."""
    return array[..., columns]


def scatter(columns: Any, size: int, array: Array) -> Array:
    """The adjoint of `take`, for distinct columns out of ``size``."""
    result = np.zeros((*array.shape[:-1], size))
    result[..., columns] = array
    return result


def reshape(shape: tuple[int, ...], array: Array) -> Array:
    return array.reshape(shape)


def transpose(array: Array) -> Array:
    return array.swapaxes(-1, -2)


def broadcast(shape: tuple[int, ...], array: Array, rows: Array) -> Array:
    """A new array, with as many rows as ``rows`` where the shape asks for N."""
    result = np.empty((len(rows), *shape[1:]) if shape[0] < 0 else shape)
    result[...] = array
    return result


def sum_to(axes: tuple[int, ...], shape: tuple[int, ...], array: Array) -> Array:
    """The adjoint of `broadcast`."""
    total = np.add.reduce(array, axes, keepdims=True)
    return total if total.shape == shape else total.reshape(shape)


def add_to(target: Array, array: Array) -> None:
    target += array
