"""Checks the arguments that the models' constructors share, and fills in those left out."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array, as_array, as_count, as_points, as_shaped, require
from psistats.models import start
from psistats.models.observations import Observations, column_means, read_outputs
from psistats.models.ranks import Ranks


def read_data(Y: ArrayLike, center: bool, ranks: Ranks) -> Observations:
    """The training outputs, less their column means if ``center``."""
    outputs = read_outputs("Y", Y)
    with np.errstate(over="ignore", invalid="ignore"):
        means = column_means(outputs, ranks)
        ranks.require_same("center", center)
        data = Observations(outputs, means if center else np.zeros(len(means)), ranks)
    if not np.isfinite(data.squares):
        raise ValueError("the squares of Y overflow; divide Y by its largest value")
    return data


def read_points(name: str, value: Any, rows: str, columns: int | None) -> Array:
    """A new, finite matrix with one point a row."""
    points = as_points(name, value, rows, columns).copy()
    require(name, points, "finite")
    return points


def read_means(X: ArrayLike, columns: int | None, data: Observations) -> Array:
    """(N, Q), one for each row of the data."""
    means = read_points("X", X, "N", columns)
    if len(means) != len(data.Y):
        raise ValueError(f"X has {len(means)} rows and Y has {len(data.Y)}; they must match")
    return means


def read_per_entry(name: str, value: ArrayLike, shape: tuple[int, ...], condition: str) -> Array:
    """A new (N, Q) array, from that, (Q,) or a scalar."""
    array = as_shaped(name, value, scalar=(), Q=shape[1:], NQ=shape)
    require(name, array, condition)
    return np.broadcast_to(array, shape).copy()


def read_inducing(
    Z: ArrayLike | None, points: int, X: Array, generator: np.random.Generator, ranks: Ranks
) -> Array:
    """``Z`` checked, or if it is None, ``points`` of the rows of ``X``."""
    ranks.require_same("num_inducing", points if Z is None else "given by Z")
    if Z is None:
        return start.inducing_points(X, as_count("num_inducing", points), generator, ranks)
    given = read_points("Z", Z, "M", X.shape[1])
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
