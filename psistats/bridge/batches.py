"""Runs an operation on the batches that ``vmap`` makes, joining calls where that is faster.

All arrays have the same number of leading batch axes, each of the batch's size or of size 1.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from psistats.bridge.operations import SHARED_BY_ROWS, Operands, Operation, Place, Shape
from psistats.rows import blocks
from psistats.system.machine import one_blas_thread


def result_shapes(operation: Operation, operands: Operands) -> list[Shape]:
    """Returns the results' shapes with the batch axes. It reads only the operands' shapes."""
    batch, shapes = _split_shapes(operands)
    return [(*batch, *shape) for shape in operation.result_shapes(shapes)]


def values(operation: Operation, place: Place, operands: Operands) -> list[Any]:
    with _without_blas_workers(operands):
        return _values(operation, place, operands)


def _values(operation: Operation, place: Place, operands: Operands) -> list[Any]:
    if operands.mean.ndim == 2:
        return operation.values(place, Operands._make(_as_one_member(operands)), 1)
    batch, shapes = _split_shapes(operands)
    at_once = operation.members_at_once(shapes) if _differ_only_in_inputs(operands) else 1
    parts = [
        operation.values(place, Operands(*arrays), members)
        for members, arrays in _calls(place, operands, batch, at_once)
    ]
    return [
        _joined(place, [part[index] for part in parts], (*batch, *shape))
        for index, shape in enumerate(operation.result_shapes(shapes))
    ]


def gradients(
    operation: Operation,
    place: Place,
    operands: Operands,
    upstream: Sequence[Any],
    wanted: dict[str, Shape],
) -> list[Any]:
    """Returns the ``wanted`` gradients in those shapes, summed along any axis of size 1."""
    with _without_blas_workers(operands):
        return _gradients(operation, place, operands, upstream, wanted)


def _without_blas_workers(operands: Operands) -> contextlib.AbstractContextManager[Any]:
    """They would spin on the framework's cores. One row seldom wakes them, and must be quick."""
    return (
        one_blas_thread() if math.prod(operands.mean.shape[:-1]) > 1 else contextlib.nullcontext()
    )


def _gradients(
    operation: Operation,
    place: Place,
    operands: Operands,
    upstream: Sequence[Any],
    wanted: dict[str, Shape],
) -> list[Any]:
    if operands.mean.ndim == 2:
        alone = Operands._make(_as_one_member(operands))
        found = operation.gradients(place, alone, 1, _as_one_member(upstream), frozenset(wanted))
        return [_summed_to(getattr(found, name), shape) for name, shape in wanted.items()]
    (batch, shapes), count = _split_shapes(operands, upstream), len(operands)
    are_summed = all(math.prod(wanted.get(name, ())[: len(batch)]) == 1 for name in SHARED_BY_ROWS)
    together = are_summed and _differ_only_in_inputs(operands)
    at_once = operation.members_at_once(shapes) if together else 1
    parts = [
        operation.gradients(
            place, Operands(*arrays[:count]), members, arrays[count:], frozenset(wanted)
        )
        for members, arrays in _calls(place, [*operands, *upstream], batch, at_once)
    ]
    results = []
    for name, target in wanted.items():
        shape, leading = getattr(shapes, name), batch
        if name not in SHARED_BY_ROWS:
            shape = shapes.mean[0], *shape[1:]
        elif together:
            leading, target = (len(parts),), (1, *shape)
        whole = _joined(place, [getattr(part, name) for part in parts], (*leading, *shape))
        axes = tuple(axis for axis, size in enumerate(target) if size != whole.shape[axis])
        results.append((whole.sum(axes) if axes else whole).reshape(wanted[name]))
    return results


def _as_one_member(arrays: Sequence[Any]) -> list[Any]:
    return [None if array is None else array[None] for array in arrays]


def _summed_to(gradient: Any, shape: Shape) -> Any:
    """An operand that all rows share gets the sum of their gradients."""
    if gradient.shape == shape:
        return gradient
    is_shared = math.prod(gradient.shape) != math.prod(shape)
    return (gradient.sum(0) if is_shared else gradient).reshape(shape)


def _split_shapes(operands: Operands, upstream: Sequence[Any] = ()) -> tuple[Shape, Operands]:
    """The batch's shape, and each operand's without it."""
    axes, given = operands.mean.ndim - 2, [*operands, *upstream]
    batch = [1] * axes
    for array in given if axes else ():
        for axis in range(0 if array is None else axes):
            batch[axis] = array.shape[axis] if batch[axis] == 1 else batch[axis]
    shapes = (None if array is None else tuple(array.shape[axes:]) for array in operands)
    return tuple(batch), Operands(*shapes)


def _differ_only_in_inputs(operands: Operands) -> bool:
    axes, shared = operands.mean.ndim - 2, (getattr(operands, name) for name in SHARED_BY_ROWS)
    return all(array is None or math.prod(array.shape[:axes]) == 1 for array in shared)


def _calls(
    place: Place, arrays: Sequence[Any], batch: Shape, at_once: int
) -> Iterator[tuple[int, list[Any]]]:
    """Yields each call's number of members, and its arrays with a single batch axis."""

    def flattened(array: Any) -> Any:
        shape = array.shape[len(batch) :]
        if math.prod(array.shape[: len(batch)]) == 1:
            return array.reshape(1, *shape)
        return place.xp.broadcast_to(array, (*batch, *shape)).reshape(math.prod(batch), *shape)

    flat = [None if array is None else flattened(array) for array in arrays]
    for block in blocks(math.prod(batch), at_once):
        cut = [each if each is None or len(each) == 1 else each[block] for each in flat]
        yield block.stop - block.start, cut


def _joined(place: Place, parts: list[Any], shape: Shape) -> Any:
    if not parts:
        return place.adopt(np.zeros(shape))
    return (parts[0] if len(parts) == 1 else place.xp.concatenate(parts)).reshape(shape)
