"""Checks the arrays that users give the models, and matches the columns of frames by name."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psistats.arrays import Array, as_array, as_points, as_shaped, labels, require
from psistats.arrays.labels import Names
from psistats.errors import type_name
from psistats.inputs import Gaussian, Inputs, names_of_inputs, read_inputs
from psistats.models.data.observations import Observations, SideInformation
from psistats.models.data.outputs import OutputTable, can_borrow, read_outputs
from psistats.models.mpi.ranks import Ranks
from psistats.rows import Rows


def read_data(
    Y: Any,
    center: bool = True,
    covariates: Any = None,
    noise_scale: Any = None,
    ranks: Ranks | None = None,
) -> Observations:
    """The training data. ``Y`` may have been read already, to a table or to observations."""
    if isinstance(Y, Observations):
        return Y
    ranks = ranks or Ranks()
    if not isinstance(table := Y, OutputTable):
        outputs, names = _in_common_order("Y", *labels.as_columns(read_outputs("Y", Y), Y), ranks)
        table = OutputTable("Y", outputs, names, can_borrow(outputs))
    count, columns = table.Y.shape
    ranks.require_same("the number of columns of Y", columns)
    ranks.require_same("center", bool(center))
    ranks.require_all_or_none(covariates=covariates, noise_scale=noise_scale)
    covariate_names = None
    if covariates is not None:
        array, names = _read_covariates(covariates, count)
        ranks.require_same("the number of covariates", array.shape[1])
        covariates, covariate_names = _in_common_order("covariates", array, names, ranks)
    side = SideInformation(covariates, _read_noise_scale(noise_scale, count), covariate_names)
    with np.errstate(over="ignore", invalid="ignore"):
        data = Observations(table, side, None if center else np.zeros(columns), ranks)
    if data.total_rows == 0:
        raise ValueError("Y has no rows")
    if not data.totals.counts.all():
        raise ValueError(
            f"column {data.totals.counts.argmin()} of Y is all NaN, so nothing can be learnt about "
            "it; drop the column"
        )
    if not np.isfinite(data.mean_square + data.totals.squares.sum()):
        raise ValueError("the squares of Y overflow; divide Y by its largest value")
    return data


def require_moderate_scale(data: Observations, name: str = "Y") -> None:
    """A kernel on the data's scale puts their fourth power into psi2, which must not overflow."""
    size = np.maximum(data.greatest - data.offset, data.offset - data.least).max()
    if size and not 1e-75 < size < 1e76:
        raise ValueError(
            f"the values of {name} vary by {size:.1g}, so their fourth powers do not fit in "
            "float64; divide them by that"
        )


def read_new_outputs(value: Any, data: Observations) -> OutputTable:
    """New rows (N, D), with the columns in the model's order. A vector may be one row."""
    if isinstance(value, OutputTable):
        return value
    outputs, columns = read_outputs("Y_new", value), len(data.pattern)
    if outputs.shape == (columns,) and (columns > 1 or labels.names_of(value) == data.names):
        outputs, names = outputs[None], labels.names_of(value)
    else:
        outputs, names = labels.as_columns(outputs, value)
    if outputs.shape[1:] == (columns,) or not labels.is_series(value):
        outputs = labels.match("Y_new", outputs, names, data.names)
    if outputs.shape[1:] != (columns,):
        raise ValueError(f"Y_new has shape {outputs.shape}; expected (N, D), D = {columns}")
    return OutputTable("Y_new", outputs)


def read_new_side_information(
    count: int, trained: SideInformation, covariates: Any, noise_scale: Any = None
) -> SideInformation:
    """Reads the covariates of ``count`` new rows in the ``trained`` order, and their noise."""
    if trained.covariates is None:
        if covariates is not None:
            raise ValueError("the model was built without covariates, so it takes none")
        return SideInformation(None, _read_noise_scale(noise_scale, count))
    columns = trained.covariates.shape[1]
    if covariates is None:
        raise ValueError(f"the model has covariates; pass those of these rows, (N, {columns})")
    is_one_row = count == 1 < columns and np.ndim(covariates) == 1
    array, names = _read_covariates([covariates] if is_one_row else covariates, count)
    array = labels.match("covariates", array, names, trained.covariate_names)
    if array.shape[1] != columns:
        raise ValueError(f"covariates has shape {array.shape}; expected (N, C), C = {columns}")
    return SideInformation(array, _read_noise_scale(noise_scale, count))


def _read_covariates(value: Any, count: int) -> tuple[Array, Names]:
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


def _read_noise_scale(value: Any, count: int) -> Array | None:
    if value is None:
        return None
    scale = as_shaped("noise_scale", value, N=(count,), scalar=())
    require("noise_scale", scale, "finite and positive")
    return np.broadcast_to(scale, count).copy()


def read_noise(value: Any, per_column: bool, data: Observations) -> Array:
    """The noise variance: (D,) if it is ``per_column``, and otherwise (1,)."""
    if per_column:
        noise = as_shaped("noise_variance", value, scalar=(), D=data.pattern.shape)
        require("noise_variance", noise, "finite and positive")
        noise = labels.match("noise_variance", noise, labels.names_of(value), data.names)
        return np.broadcast_to(noise, data.pattern.shape).copy()
    if as_array("noise_variance", value).size == len(data.pattern) > 1:
        raise ValueError("noise_variance has an entry for each output; pass per_column_noise=True")
    return np.array([read_number("noise_variance", value, "finite and positive")])


def require_varying(is_constant: Any, names: Names, matrix: str = "Y") -> None:
    """Refuses constant columns (a mask, (D,)) for a model with a noise variance for each."""
    for column in np.flatnonzero(is_constant)[:1]:
        raise ValueError(
            f"column {repr(names[column]) if names else column} of {matrix} is constant, so with "
            "per_column_noise its noise variance would fall to 0 without end. Drop the constant "
            f"columns, which number {is_constant.sum()}"
        )


def read_prior(value: Any, shape: tuple[int, int], names: Names) -> tuple[Array, Array]:
    """The means and variances (N, Q) of a Gaussian that has N rows, or one for all."""
    if type(value) is not Gaussian:
        raise TypeError(
            f"X_prior is of type {type_name(value)}; expected psistats.Gaussian(mean, variance)"
        )
    rows = read_inputs(value)
    as_shaped("X_prior", rows.mean, **{"NQ": shape, "1Q": (1, shape[1])})
    labels.require_columns_in_step("X_prior", names_of_inputs(value), "X", names)
    return np.broadcast_to(rows.mean, shape).copy(), np.broadcast_to(rows.variance, shape).copy()


def read_new_inputs(X: Any, columns: int, names: Names) -> Rows:
    """Certain or uncertain inputs to predict at."""
    if not isinstance(X, Inputs):
        points = read_points("X", X, "N", columns, names)
        return Rows(points, np.broadcast_to(0.0, points.shape))
    rows = read_inputs(X)
    if (given := rows.mean.shape[1]) != columns:
        raise ValueError(f"X has Q = {given} columns; the model takes Q = {columns}")
    labels.require_columns_in_step("X", names_of_inputs(X), "the model", names)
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


def read_means(X: ArrayLike, columns: int | None, data: Observations) -> tuple[Array, Names]:
    """The training inputs' means (N, Q), and the names of their columns."""
    means = read_points("X", X, "N", columns, None)
    if len(means) != len(data.Y):
        raise ValueError(f"X has {len(means)} rows and Y has {len(data.Y)}; they must match")
    data.ranks.require_same("the number of columns of X", means.shape[1])
    return _in_common_order("X", means, labels.names_of(X), data.ranks)


def _in_common_order(name: str, array: Array, given: Names, ranks: Ranks) -> tuple[Array, Names]:
    """Orders the columns as the first rank that has names for them does."""
    names = next(filter(None, ranks.collect(given)), None)
    return labels.match(name, array, given, names), names


def read_per_entry(
    name: str, value: ArrayLike, shape: tuple[int, ...], condition: str, names: Names
) -> Array:
    """A new array of ``shape``, which is (N, Q) or (Q,). A (Q,) or a scalar is repeated."""
    shapes = {"scalar": (), "Q": shape[-1:], "NQ"[-len(shape) :]: shape}
    array = as_shaped(name, value, False, **shapes)
    require(name, array, condition)
    # These are other quantities than the inputs, so they may have names of their own.
    array = labels.match(name, array, labels.names_of(value), names, strict=False)
    return np.broadcast_to(array, shape).copy()


def read_number(name: str, value: Any, condition: str) -> float:
    """A scalar, or an array of one entry such as a parameter."""
    array = as_array(name, value)
    if array.size != 1:
        raise ValueError(f"{name} has shape {array.shape}; expected a scalar")
    require(name, array.reshape(()), condition)
    return array.item()
