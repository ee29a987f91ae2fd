"""Reads the outputs Y, however a user holds them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from psistats import labels
from psistats.arrays import Array, as_array
from psistats.rows import blocks

_ENTRIES_AT_ONCE = 2**18


class SparseRows:
    """A copy of a sparse matrix (N, D), which gives any of its rows as a dense array."""

    ndim = 2

    def __init__(self, name: str, matrix: Any) -> None:
        if matrix.ndim != 2:
            raise ValueError(f"{name} is sparse with the shape {matrix.shape}; expected (N, D)")
        as_array(name, np.empty(0, matrix.dtype))  # refuses complex numbers
        self.matrix, self.shape = sparse.csr_array(matrix, copy=True), matrix.shape
        self.matrix.check_format()  # SciPy's loops trust the indices

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Array:
        return self.matrix[rows].toarray()


def is_borrowed(Y: Any) -> bool:
    """Whether a model reads ``Y`` where it lies, and takes no copy."""
    if isinstance(Y, np.memmap):
        return Y.dtype.kind in "biuf"
    return type(Y) is np.ndarray and Y.dtype == np.float32


def row_blocks(Y: Any) -> list[slice]:
    """Of a size that is quick to convert and to scan."""
    return blocks(Y.shape[0], max(1, _ENTRIES_AT_ONCE // Y.shape[1]))


def less(offset: Array | float, Y: Array, rows: Any) -> Array:
    """A new float64 array of some rows, less ``offset``."""
    return np.subtract(Y[rows], offset, dtype=np.float64, order="C", subok=False)


def read_outputs(
    name: str, value: Any, columns: int | None = None, names: labels.Names = None
) -> tuple[Any, labels.Names]:
    """An (N, D) array or `SparseRows` with NaN for what is missing, and its columns' names.

    A vector is one column, unless a model with ``columns`` and ``names`` can take it for one row.
    The array is new unless it `is_borrowed`.
    """
    outputs = with_nan(value)
    if sparse.issparse(outputs):
        outputs = SparseRows(name, outputs)
    elif not is_borrowed(outputs):
        outputs = as_array(name, outputs).copy()
    if (
        outputs.ndim == 1
        and len(outputs) == columns
        and (columns > 1 or labels.names_of(value) == names)
    ):
        outputs, given = outputs[None], labels.names_of(value)
    else:
        outputs, given = labels.as_columns(outputs, value)
    if outputs.ndim != 2 or outputs.shape[1] == 0:
        raise ValueError(f"{name} has shape {outputs.shape}; expected (N, D) with D >= 1")
    for block in row_blocks(outputs):
        for row, column in np.argwhere(np.isinf(outputs[block]))[:1] + np.array([block.start, 0]):
            raise ValueError(
                f"{name}[{row}, {column}] is {outputs[[row]][0, column]}; values must be "
                "finite. Write NaN for one that is missing"
            )
    return outputs, given


def with_nan(value: Any, depth: int = 2) -> Any:
    """NaN in the place of masked entries and of pandas.NA, also within lists of rows."""
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, value.data)
    if hasattr(value, "isna") and hasattr(value, "to_numpy"):
        array = value.to_numpy()
        return np.where(value.isna(), np.nan, array) if array.dtype == object else array
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes | memoryview)
    if depth and is_list and not set(map(type, value)) <= {float, int}:
        return [with_nan(item, depth - 1) for item in value]
    return value
