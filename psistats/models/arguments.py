"""Checks the arguments that the models' constructors share, and fills in those left out."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psistats import labels
from psistats.arrays import Array, as_array, as_count, as_points, as_shaped, require
from psistats.labels import Names
from psistats.models import start
from psistats.models.observations import Observations, column_means
from psistats.models.outputs import read_outputs
from psistats.models.ranks import Ranks


def read_data(Y: ArrayLike, center: bool, ranks: Ranks) -> Observations:
    """The training outputs, less their column means if ``center``."""
    outputs, names = read_outputs("Y", Y)
    outputs, names = _in_common_order("Y", outputs, names, ranks)
    with np.errstate(over="ignore", invalid="ignore"):
        means = column_means(outputs, ranks)
        ranks.require_same("center", center)
        data = Observations(outputs, means if center else np.zeros(len(means)), ranks, names)
    if not np.isfinite(data.squares):
        raise ValueError("the squares of Y overflow; divide Y by its largest value")
    return data


def read_points(name: str, value: Any, rows: str, columns: int | None, names: Names) -> Array:
    """A new, finite matrix with one point a row, and its columns in the order of ``names``."""
    if names and labels.is_series(value) and set(labels.names_of(value) or ()) == set(names):
        value = [value]
    points = as_array(name, value)
    if points.ndim == 2:
        points = labels.match(name, points, labels.names_of(value), names)
    points = as_points(name, points, rows, columns).copy()
    require(name, points, "finite")
    return points


def read_means(
    X: ArrayLike, columns: int | None, data: Observations, ranks: Ranks
) -> tuple[Array, Names]:
    """(N, Q), one for each row of the data, and the names of the columns."""
    means = read_points("X", X, "N", columns, None)
    if len(means) != len(data.Y):
        raise ValueError(f"X has {len(means)} rows and Y has {len(data.Y)}; they must match")
    return _in_common_order("X", means, labels.names_of(X), ranks)


def _in_common_order(name: str, array: Array, given: Names, ranks: Ranks) -> tuple[Array, Names]:
    """All ranks take the columns of the first that has names for them."""
    names = next(filter(None, ranks.collect(given)), None)
    return labels.match(name, array, given, names), names


def read_per_entry(
    name: str, value: ArrayLike, shape: tuple[int, ...], condition: str, names: Names
) -> Array:
    """A new array of ``shape``, (N, Q) or (Q,), from that, (Q,) or a scalar."""
    shapes = {"scalar": (), "Q": shape[-1:], "NQ"[-len(shape) :]: shape}
    array = as_shaped(name, value, False, **shapes)
    require(name, array, condition)
    # These are other quantities than the inputs, so they may have names of their own.
    array = labels.match(name, array, labels.names_of(value), names, strict=False)
    return np.broadcast_to(array, shape).copy()


def read_inducing(
    Z: ArrayLike | None,
    points: int,
    X: Array,
    names: Names,
    generator: np.random.Generator,
    ranks: Ranks,
) -> Array:
    """``Z`` checked, or if it is None, ``points`` of the rows of ``X``."""
    ranks.require_same("num_inducing", points if Z is None else "given by Z")
    if Z is None:
        return start.inducing_points(X, as_count("num_inducing", points), generator, ranks)
    given = read_points("Z", Z, "M", X.shape[1], names)
    if len(given) == 0:
        raise ValueError(f"Z has shape {given.shape}; expected (M, Q) with M >= 1")
    return given


def read_number(name: str, value: Any, condition: str) -> float:
    """A scalar, or an array of one entry such as a parameter."""
    array = as_array(name, value)
    if array.size != 1:
        raise ValueError(f"{name} has shape {array.shape}; expected a scalar")
    require(name, array.reshape(()), condition)
    return array.item()


def require_uncertain(name: str, probability: Array) -> None:
    """At a probability of exactly 0 or 1 the KL term has no gradient."""
    require(name, probability, "between 0 and 1")
    if probability.size and (probability.min() == 0 or probability.max() == 1):
        raise ValueError(f"{name} holds 0 or 1; it must lie strictly between them")
