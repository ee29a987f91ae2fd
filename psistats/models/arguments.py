"""Checks the arguments that the models' constructors share, and fills in those left out."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psistats import labels
from psistats.arrays import Array, as_array, as_count, as_points, as_shaped, require
from psistats.inputs import Gaussian, Inputs, read_inputs
from psistats.labels import Names
from psistats.models import start
from psistats.models.observations import Known, Observations, column_means
from psistats.models.outputs import read_outputs
from psistats.models.priors import Prior
from psistats.models.ranks import Ranks
from psistats.models.residuals import Residuals
from psistats.rows import Rows


def read_data(
    Y: ArrayLike, center: bool, covariates: Any, noise_scale: Any, ranks: Ranks
) -> Observations:
    """The training outputs, less their column means if ``center``."""
    outputs, names = read_outputs("Y", Y)
    outputs, names = _in_common_order("Y", outputs, names, ranks)
    ranks.require_same(
        "whether covariates and noise_scale are given", (covariates is None, noise_scale is None)
    )
    known = Known(noise_scale=read_noise_scale(noise_scale, len(outputs)))
    covariate_names = None
    if covariates is not None:
        array, given = read_covariates(covariates, len(outputs))
        ranks.require_same("the number of covariates", array.shape[1])
        array, covariate_names = _in_common_order("covariates", array, given, ranks)
        known = known._replace(covariates=array)
    with np.errstate(over="ignore", invalid="ignore"):
        means = column_means(outputs, ranks)
        ranks.require_same("center", center)
        offset = means if center else np.zeros(len(means))
        data = Observations(outputs, offset, known, ranks, names)
    data.covariate_names = covariate_names
    if not np.isfinite(data.mean_square + data.totals.squares.sum()):
        raise ValueError("the squares of Y overflow; divide Y by its largest value")
    return data


def read_covariates(value: Any, count: int) -> tuple[Array, Names]:
    """A new array (N, C), and its columns' names. A vector is one column."""
    kinds = [value.dtype] if hasattr(value, "dtype") else getattr(value, "dtypes", [])
    if any(str(kind).startswith(("category", "str", "<U")) for kind in kinds):
        raise TypeError(
            "covariates holds categories; give each level a column of its own, as "
            "pandas.get_dummies(covariates) does"
        )
    array, names = labels.as_columns(as_array("covariates", value), value)
    if array.ndim != 2 or len(array) != count or array.shape[1] == 0:
        raise ValueError(f"covariates has shape {array.shape}; expected (N, C), N = {count}")
    require("covariates", array, "finite")
    return array.copy(), names


def read_new_covariates(value: Any, count: int, data: Observations) -> Array | None:
    """For ``count`` new rows, in the order of the model's."""
    if (trained := data.known.covariates) is None:
        if value is not None:
            raise ValueError("the model was built without covariates, so it takes none")
        return None
    columns = trained.shape[1]
    if value is None:
        raise ValueError(f"the model has covariates; pass those of these rows, (N, {columns})")
    is_one_row = count == 1 < columns and np.ndim(value) == 1
    array, names = read_covariates([value] if is_one_row else value, count)
    array = labels.match("covariates", array, names, data.covariate_names)
    if array.shape[1] != columns:
        raise ValueError(f"covariates has shape {array.shape}; expected (N, C), C = {columns}")
    return array


def read_noise_scale(value: Any, count: int) -> Array | None:
    """A new array (N,)."""
    if value is None:
        return None
    scale = as_shaped("noise_scale", value, N=(count,), scalar=())
    require("noise_scale", scale, "finite and positive")
    return np.broadcast_to(scale, count).copy()


def read_noise(value: Any, per_column: bool, data: Observations, ranks: Ranks) -> Array:
    """The first noise variance, (1,) or (D,)."""
    ranks.require_same(
        "per_column_noise, and whether noise_variance is given,", (bool(per_column), value is None)
    )
    if per_column:
        _require_varying(data, ranks)
    if value is None:
        return start.noise_variance(data, per_column, ranks)
    if per_column:
        noise = as_shaped("noise_variance", value, scalar=(), D=data.pattern.shape)
        require("noise_variance", noise, "finite and positive")
        noise = labels.match("noise_variance", noise, labels.names_of(value), data.names)
        return np.broadcast_to(noise, data.pattern.shape).copy()
    if as_array("noise_variance", value).size == len(data.pattern) > 1:
        raise ValueError("noise_variance has an entry for each output; pass per_column_noise=True")
    return np.array([read_number("noise_variance", value, "finite and positive")])


def _require_varying(data: Observations, ranks: Ranks) -> None:
    sizes = data.totals.squares / data.totals.counts + data.offset**2
    is_constant = Residuals(data, None, ranks).mean_squares() <= 1e-24 * sizes
    for column in np.flatnonzero(is_constant)[:1]:
        name = repr(data.names[column]) if data.names else column
        raise ValueError(
            f"column {name} of Y is constant, so with per_column_noise its noise variance would "
            f"fall to 0 without end. Drop the constant columns, which number {is_constant.sum()}"
        )


def read_prior(value: Any, shape: tuple[int, int], names: Names) -> Prior:
    """From a Gaussian for each of N rows, or one for all. Its columns must not be shuffled."""
    if type(value) is not Gaussian:
        raise TypeError(
            f"X_prior is of type {type(value).__name__}; expected psistats.Gaussian(mean, variance)"
        )
    mean, variance, _ = read_inputs(value)
    as_shaped("X_prior", mean, **{"NQ": shape, "1Q": (1, shape[1])})
    labels.require_columns_in_step("X_prior", value._names, "X", names)
    return Prior(*(np.broadcast_to(each, shape).copy() for each in (mean, variance)))


def read_new_inputs(X: Any, columns: int, names: Names) -> Rows:
    """Certain or uncertain inputs to predict at."""
    if not isinstance(X, Inputs):
        points = read_points("X", X, "N", columns, names)
        return Rows(points, np.broadcast_to(0.0, points.shape))
    rows = read_inputs(X)
    if (given := rows.mean.shape[1]) != columns:
        raise ValueError(f"X has Q = {given} columns; the model takes Q = {columns}")
    labels.require_columns_in_step("X", X._names, "the model", names)
    return rows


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
