"""Finds the columns of a data frame that hold data, without importing pandas, Arrow or Polars."""

import re
from typing import Any

_STORED_INDEX = re.compile(r"__index_level_\d+__")


def column_labels(value: Any) -> Any:
    """The labels of a frame's columns, or None if ``value`` is no frame."""
    is_arrow = hasattr(type(value), "column_names")  # Arrow's `columns` are the data themselves.
    return getattr(value, "column_names" if is_arrow else "columns", None)


def data_columns(name: str, value: Any) -> Any:
    """A frame without the columns in which Arrow stored a pandas index. Other values pass as is.

    It refuses the other columns that NumPy would turn into numbers, though they are not.
    """
    if column_labels(value) is None:
        return value
    if stored := getattr(getattr(value, "schema", None), "pandas_metadata", None):
        value = value.select([c for c in value.column_names if c not in stored["index_columns"]])
    for label in column_labels(value):
        if isinstance(label, str) and _STORED_INDEX.fullmatch(label):
            raise ValueError(f"{name} has the column {label!r}, which holds row labels; drop it")
    arrow_types = getattr(getattr(value, "schema", None), "types", ())
    dtypes = getattr(value, "dtypes", arrow_types)
    for label, dtype in zip(column_labels(value), dtypes, strict=False):
        is_arrow_time = dtypes is arrow_types and str(dtype).startswith(
            ("date", "time", "duration")
        )
        if is_arrow_time or (hasattr(dtype, "is_temporal") and dtype.is_temporal()):
            raise TypeError(f"{name} holds dates or times in {label!r}; expected real numbers")
    return value
