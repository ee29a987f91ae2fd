"""Reads the outputs Y, however a user holds them. The models and the estimator both use this."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from psistats.arrays import Array, as_array, frames, labels
from psistats.rows import blocks
from psistats.system.memory import floats

_BLOCK_BYTES = 2**21  # A block of this size stays in the cache while it is scanned.


class SparseRows:
    """A copy of a sparse matrix (N, D), which gives any of its rows as a dense array."""

    ndim = 2

    def __init__(self, name: str, matrix: Any, copy: bool = True) -> None:
        if matrix.ndim != 2:
            raise ValueError(f"{name} is sparse with the shape {matrix.shape}; expected (N, D)")
        as_array(name, np.empty(0, matrix.dtype))  # This refuses complex numbers.
        self.matrix, self.shape = sparse.csr_array(matrix, copy=copy), matrix.shape
        self.matrix.check_format()  # SciPy's loops trust the indices.

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Array:
        return self.matrix[rows].toarray()


class OutputTable:
    """Outputs (N, D) with NaN for the gaps, and what one scan finds out about each column.

    ``Y`` is an array or `SparseRows`. If it ``is_borrowed``, it still belongs to the user.
    """

    def __init__(
        self, name: str, Y: Any, names: labels.Names = None, is_borrowed: bool = False
    ) -> None:
        if Y.ndim != 2 or Y.shape[1] == 0:
            raise ValueError(f"{name} has shape {Y.shape}; expected (N, D) with D >= 1")
        self.Y, self.names, self.is_borrowed = Y, names, is_borrowed
        self.counts, self.sums = np.zeros((2, Y.shape[1]))
        self.least, self.greatest = np.full((2, Y.shape[1]), np.nan)
        self.gaps: list[Any] = []  # Each block with gaps adds bits that are set where they are.
        for block in row_blocks(Y):
            values = centred(Y, block, 0.0)
            self.least = np.fmin(self.least, np.fmin.reduce(values))
            self.greatest = np.fmax(self.greatest, np.fmax.reduce(values))
            if np.isinf([self.least, self.greatest]).any():
                row, column = np.argwhere(np.isinf(values))[0]
                raise ValueError(
                    f"{name}[{block.start + row}, {column}] is {values[row, column]}; values must "
                    "be finite. Write NaN for one that is missing"
                )
            is_seen = ~np.isnan(values)
            self.counts += is_seen.sum(axis=0)
            with np.errstate(over="ignore", invalid="ignore"):  # `read_data` reports that.
                self.sums += values.sum(axis=0, where=is_seen)
            if not is_seen.all():
                self.gaps.append(np.packbits(~is_seen, axis=0))


def are_constant(least: Array, greatest: Array) -> Any:
    """(D,): whether the columns with these extremes are constant but for rounding."""
    return np.abs(greatest / 2 - least / 2) <= 1e-14 * np.abs(least)


def can_borrow(Y: Any) -> bool:
    """Whether ``Y`` is of a kind that users choose to save memory, and so is read where it lies."""
    if isinstance(Y, np.memmap):
        return Y.dtype.kind in "biuf"
    return type(Y) is np.ndarray and Y.dtype == np.float32


def row_blocks(Y: Any, count: int | None = None) -> list[slice]:
    """Slices that cover all rows of ``Y``, or that ``count``, in blocks that are quick to scan."""
    return blocks(
        Y.shape[0] if count is None else count, max(1, _BLOCK_BYTES // floats(Y.shape[1]))
    )


def centred(Y: Any, rows: Any, offset: Array | float) -> Array:
    """``Y[rows] - offset``, as a new float64 array."""
    return np.subtract(Y[rows], offset, dtype=np.float64, order="C", subok=False)


def read_outputs(name: str, value: Any, may_borrow: bool = True) -> Any:
    """`SparseRows`, or an array with NaN for the gaps, which is new unless it is borrowed."""
    if _leading_axes(value) == 3 and isinstance(value, list | tuple):
        raise ValueError(
            f"{name} is a list of matrices; expected one, (N, D). Join views of the same rows with "
            "numpy.hstack, or give each its own kernel in GPy's MRD with psistats.accelerate"
        )
    outputs = _with_nan(frames.data_columns(name, value))
    if sparse.issparse(outputs):
        return SparseRows(name, outputs)
    if can_borrow(outputs):
        return outputs if may_borrow else np.array(outputs)
    return as_array(name, outputs).copy()


def _leading_axes(value: Any, depth: int = 3) -> int:
    """The number of axes, going by the first entry of each list. It stops at that ``depth``."""
    if depth and isinstance(value, list | tuple) and value:
        return 1 + _leading_axes(value[0], depth - 1)
    return len(getattr(value, "shape", ()))


def _with_nan(value: Any, depth: int = 2) -> Any:
    """Puts NaN in the place of masked entries, None and pandas.NA, also within lists of rows."""
    if isinstance(value, np.ma.MaskedArray):
        return _with_nan(np.where(np.ma.getmaskarray(value), np.nan, value.data))
    if labels.is_series(value) or frames.column_labels(value) is not None:
        value = np.asarray(value) if hasattr(value, "__array__") else value
    if isinstance(value, np.ndarray) and value.dtype == object:
        pandas = sys.modules.get("pandas")
        is_missing = pandas.isna(value) if pandas else value == np.array(None)
        return np.where(is_missing, np.nan, value)
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes | memoryview)
    if depth and is_list and not set(map(type, value)) <= {float, int}:
        missing = getattr(sys.modules.get("pandas"), "NA", None)
        return [np.nan if x is None or x is missing else _with_nan(x, depth - 1) for x in value]
    return value
