"""Lays a batch out as the structures of ``kernels/cpu/api.h``, once for each number of rows."""

import math
import struct
from collections.abc import Sequence
from typing import Any

from psistats.arrays import Array
from psistats.backends.base import DEFAULT_MEMORY_LIMIT, Settings
from psistats.backends.batch import Batch, Expectation
from psistats.backends.native import METHODS, addresses
from psistats.rows import Rows
from psistats.system.machine import default_threads

_ONE_THREAD_WORK = 2e4  # too little to ask how many cores there are
_LEAST_ROWS = 32  # fewer may be padded, and take as long
_SETTINGS = 7  # the values that come before the addresses


class Packing:
    """The ``layout`` of one pass, which `values` completes for each call.

    A call's arrays are the batch's, then each expectation's result or its gradient, and in a
    backward pass then a target for each of the batch's. A single pass ends with the results.
    """

    def __init__(
        self, batch: Batch, arrays: Sequence[Array], backward: bool, is_single: bool = False
    ) -> None:
        rows, expectations = batch.fill(arrays)
        count, columns = rows.mean.shape
        self.backward, self.key = backward, (count, backward, is_single)
        self.shapes = [each.shape(count) for each in expectations]
        self.work = count * sum(_work(rows, each) for each in expectations)
        self.padded_work = self.work * max(1, _LEAST_ROWS // count)
        # What the native code will read of each array, by the sizes that it is told.
        entries = [array.size for array in arrays]
        targets = len(arrays) + len(expectations)

        def given(position: Any, *shape: int) -> int:
            if position is not None:
                entries[position] = math.prod(shape)
            return _address(position)

        where_mean, where_variance, where_probability = batch.rows
        fields = [
            *range(_SETTINGS),
            ~rows.form,
            ~count,
            ~columns,
            given(where_mean, count, columns),
        ]
        fields.append(given(where_variance, count, *[columns] * (rows.variance.ndim - 1)))
        fields += given(where_probability, count, columns), ~len(expectations)
        gradients = []
        for index, (where, filled) in enumerate(zip(batch.expectations, expectations, strict=True)):
            for side, values in zip(where[:2], filled[:2], strict=True):
                terms, points = (len(values.scales), len(values.Z)) if values else (0, 1)
                scales, lengths, Z = side or [None] * 3
                fields += ~terms, ~points, given(scales, terms), given(lengths, terms, columns)
                fields.append(given(Z, points, columns))
            sums = 0 if where.per_row else self.shapes[index][0]
            fields += (
                ~int(_is_symmetric(where, filled)),
                ~sums,
                given(where.weights, count, sums or 1),
            )
            fields.append(_address(len(arrays) + index))
            wanted = *batch.rows, where.weights, *(where.left or [None] * 3), *where.right
            wanted = len(arrays) + index if is_single else None, *wanted
            gradients += [_address(position, targets) for position in wanted if backward]
        self.layout = struct.pack(
            f"{1 + len(fields + gradients)}q", len(fields + gradients), *fields, *gradients
        )
        results = list(map(math.prod, self.shapes))
        self._bytes = [
            8 * size for size in entries + results + entries * backward + results * is_single
        ]
        self._pack = struct.Struct(f"{_SETTINGS + len(self._bytes)}q").pack

    def values(self, arrays: list[Any], settings: Settings, cancel_flag: int = 0) -> bytes:
        """The settings, and where the arrays lie."""
        return self._pack(
            settings.threads or (1 if self.work < _ONE_THREAD_WORK else default_threads()),
            settings.block_rows or 0,
            settings.memory_limit or DEFAULT_MEMORY_LIMIT,
            not settings.memory_limit,
            cancel_flag,
            METHODS[settings.method] if settings.method else 0,
            bool(settings.pools_variance),
            *addresses(arrays, self._bytes),
        )


def _address(position: Any, start: int = 0) -> int:
    """The field for an array's address, which is null if there is no array."""
    return ~0 if position is None else _SETTINGS + start + position


def _is_symmetric(where: Expectation, filled: Expectation) -> bool:
    """Two single terms are, whatever their scales."""
    is_alike = where.left is not None and where.left[1:] == where.right[1:]
    return where.left == where.right or (is_alike and len(filled.right.scales) == 1)


def _work(rows: Rows, expectation: Expectation) -> int:
    """For each row, in multiply-adds, roughly."""
    left, right, weights, _ = expectation
    columns, pairs = rows.mean.shape[1], len(right.Z) * (len(left.Z) if left else 1)
    work = pairs * (columns + (1 if weights is None else weights.shape[1]))
    if rows.variance.ndim == 3:  # factor the covariance, and whiten each point
        work += (columns + len(right.Z)) * columns * columns
    return work * len(right.scales) * (len(left.scales) if left else 1)
