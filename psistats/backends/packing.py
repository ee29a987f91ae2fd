"""Lays a batch out as the structures of ``kernels/cpu/api.h``, once for each number of rows."""

import math
import struct
from typing import Any

from psistats.backends.base import Settings
from psistats.backends.batch import Arrays, Batch, Expectation, RbfSum
from psistats.backends.native import METHODS, addresses
from psistats.rows import Rows
from psistats.system.machine import default_threads
from psistats.system.memory import DEFAULT_MEMORY_LIMIT, floats

_ONE_THREAD_WORK = 2e4  # Less work than this is not worth asking how many cores there are.
_LEAST_ROWS = 32  # Fewer rows may be padded to this many, and take as long.
_SETTINGS = 7  # This many values come before the addresses.
_NO_SUM = RbfSum(None, None, None)


class Packing:
    """The ``layout`` of one pass, which `values` completes for each call.

    A field of the layout is the position of a value, or ``~x`` for the constant x. A call's arrays
    are the batch's, and then each expectation's result or upstream gradient. A backward pass adds
    a target for each of the batch's arrays, and a single pass then adds the results.
    """

    def __init__(self, batch: Batch, arrays: Arrays, backward: bool, single: bool = False) -> None:
        rows, expectations = batch.fill(arrays)
        count, columns = rows.mean.shape
        self.backward, self.key = backward, (count, backward, single)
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

        fields = [*range(_SETTINGS), ~rows.form, ~count, ~columns]
        fields.append(given(batch.rows.mean, count, columns))
        fields.append(given(batch.rows.variance, count, *[columns] * (rows.variance.ndim - 1)))
        fields += given(batch.rows.probability, count, columns), ~len(expectations)
        gradients = []
        for index, (where, filled) in enumerate(zip(batch.expectations, expectations, strict=True)):
            left, result = where.left or _NO_SUM, len(arrays) + index
            for side, values in (left, filled.left), (where.right, filled.right):
                terms, points = (len(values.scales), len(values.Z)) if values else (0, 1)
                fields += ~terms, ~points, given(side.scales, terms)
                fields += given(side.lengths, terms, columns), given(side.Z, points, columns)
            sums = 0 if where.per_row else self.shapes[index][0]
            fields += ~int(_is_symmetric(where, filled)), ~int(batch.is_covariance), ~sums
            fields += given(where.weights, count, sums or 1), _address(result)
            wanted = result if single else None, *batch.rows, where.weights, *left, *where.right
            gradients += [_address(position, targets) for position in wanted if backward]
        fields += gradients
        self.layout = struct.pack(f"{1 + len(fields)}q", len(fields), *fields)
        results = list(map(math.prod, self.shapes))
        self._bytes = list(map(floats, entries + results + entries * backward + results * single))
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
    """Two equal sums are symmetric, and so are two single terms that differ only in scale."""
    left, right = where.left, where.right
    is_alike = left is not None and (left.lengths, left.Z) == (right.lengths, right.Z)
    return left == right or (is_alike and len(filled.right.scales) == 1)


def _work(rows: Rows, expectation: Expectation) -> int:
    """Roughly the multiply-adds for one row."""
    left, right, weights = expectation.left, expectation.right, expectation.weights
    columns, pairs = rows.mean.shape[1], len(right.Z) * (len(left.Z) if left else 1)
    work = pairs * (columns + (1 if weights is None else weights.shape[1]))
    if rows.variance.ndim == 3:  # factor the covariance, and whiten each point
        work += (columns + len(right.Z)) * columns * columns
    return work * len(right.scales) * (len(left.scales) if left else 1)
