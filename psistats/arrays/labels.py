"""The labels of data frames: columns are matched by name, and rows must not be shuffled."""

from collections import Counter
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.arrays.frames import column_labels, data_columns
from psistats.arrays.tensors import tensors_in
from psistats.errors import warn

Names = list[str] | None  # of columns; None for a plain array
_SHOWN = 5


def is_series(value: Any) -> bool:
    """Whether this is a vector with labels."""
    return _index(value) is not None and value.ndim == 1


def names_of(value: Any) -> Names:
    """The labels of the last axis of a frame, a series, or a list of series."""
    if type(value) is np.ndarray or tensors_in(value):
        return None
    if isinstance(value, list | tuple):
        found = [names_of(row) for row in value if is_series(row)]
        if any(names != found[0] for names in found):
            raise ValueError("the rows in the list differ in their labels; make one frame of them")
        return found[0] if found else None
    labels = value.index if is_series(value) else column_labels(data_columns("the frame", value))
    return None if labels is None else [str(label) for label in labels]


def as_columns(array: Array, value: Any) -> tuple[Array, Names]:
    """``value``'s array with a vector as one column, and the names of the columns."""
    if array.ndim != 1:
        return array, names_of(value)
    is_named = is_series(value) and value.name is not None
    return array[:, None], [str(value.name)] if is_named else None


def match(name: str, array: Array, given: Names, expected: Names, *, strict: bool = True) -> Array:
    """``array``, whose last axis has the ``given`` names, in the ``expected`` order.

    With no name in common it goes by position: if either side is merely numbered from 0, as pandas
    does for want of names, or if not ``strict``.
    """
    if given is None or expected is None or given == expected:
        return array
    if set(given).isdisjoint(expected) and (not strict or _numbered(given) or _numbered(expected)):
        return array
    places = {label: place for place, label in enumerate(given)}
    if len(places) == len(given) and sorted(given) == sorted(expected):
        return array.take([places[label] for label in expected], axis=-1)
    faults = {
        "lacks": Counter(expected) - Counter(given),
        "has the extra": Counter(given) - Counter(expected),
        "repeats": Counter(given) - Counter(places.keys()),
    }
    said = (f"{verb} {_show(list(labels))}" for verb, labels in faults.items() if labels)
    raise ValueError(
        f"{name} does not have the model's columns: it {', and '.join(said)}. "
        f"Give it the columns {_show(expected)}, or pass an array to go by position"
    )


def require_columns_in_step(name: str, given: Names, other: str, expected: Names) -> None:
    """Refuses two frames that put a column in different places."""
    given, expected = given or [], expected or []
    if any(own != theirs and own in expected for own, theirs in zip(given, expected, strict=False)):
        raise ValueError(
            f"{name} has the columns {_show(given)}, and {other} has {_show(expected)}. "
            "Put them in the same order, or pass an array to go by position"
        )


def unless_series(value: Any) -> Any:
    """Drops a series, for an argument in which its labels would name columns and not rows."""
    return None if is_series(value) else value


def require_rows_in_step(**by_row: Any) -> None:
    """Rows go by position, which is a mistake if two frames have the same rows in another order."""
    indexes = [(name, _index(value)) for name, value in by_row.items() if _index(value) is not None]
    for place, (name, index) in enumerate(indexes):
        for other_name, other in indexes[:place]:
            if index.equals(other) or Counter(index) != Counter(other):
                continue
            message = (
                f"{name} and {other_name} have the same row labels in different orders, and rows "
                f"go by position. Pass {name}.loc[{other_name}.index] to go by label, or "
                f"{name}.to_numpy() if the order is right"
            )
            # Rows numbered from 0 may just have lost their labels, and be in the right order.
            if not any(list(each) == list(range(len(each))) for each in (index, other)):
                raise ValueError(message)
            warn(message, UserWarning)


def _index(value: Any) -> Any:
    index = getattr(value, "index", None)
    return index if hasattr(index, "equals") else None


def _numbered(names: list[str]) -> bool:
    return names == [str(number) for number in range(len(names))]


def _show(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_SHOWN])) + (", ..." if len(names) > _SHOWN else "")
