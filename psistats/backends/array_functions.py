"""The array functions that formulas are written in. A GPU has its own, of the same names.

Settings come before arrays, so that a program can bind them once. In a shape, -1 is N.
"""

from typing import Any

import numpy as np

from psistats.arrays import Array

_FEW_PRODUCTS = 2**16  # of two operands' sizes, below which finding a BLAS call is not repaid

add, multiply, divide, zeros, packed = (
    np.add,
    np.multiply,
    np.divide,
    np.zeros,
    np.ascontiguousarray,
)


def einsum(subscripts: str, left: Array, right: Array) -> Array:
    return np.einsum(subscripts, left, right, optimize=left.size * right.size > _FEW_PRODUCTS)


def width(variance: Array, length: Array) -> Array:
    """√(variance + length²), though that square may overflow."""
    return np.hypot(length, np.sqrt(variance))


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
