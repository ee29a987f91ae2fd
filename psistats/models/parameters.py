"""paramz's building blocks, made fit for millions of entries and for data in any units."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paramz
from numpy.typing import ArrayLike
from paramz.transformations import Logexp, Logistic

from psistats import labels
from psistats.arrays import Array, Indices, as_array
from psistats.inputs import Gaussian, SpikeAndSlab
from psistats.models.changes import Branch, Part
from psistats.models.natural import LEAST_PROBABILITY
from psistats.rows import Rows

_LARGEST_LOG = 700.0
PROBABILITY = Logistic(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)


class Positive(Logexp):
    """Optimises the logarithm. Unlike paramz's softplus, that does not depend on the units."""

    def f(self, x: Array) -> Array:
        return np.exp(np.clip(x, -_LARGEST_LOG, _LARGEST_LOG))

    def finv(self, f: Array) -> Array:
        return np.log(np.maximum(f, math.exp(-_LARGEST_LOG)))

    def is_clipped(self, f: Array) -> bool:
        return bool(np.any(np.abs(self.finv(f)) >= _LARGEST_LOG))

    def gradfactor(self, f: Array, df: Array) -> Array:
        return df * f

    def log_jacobian(self, model_param: Array) -> Array:
        return self.finv(model_param)

    def log_jacobian_grad(self, model_param: Array) -> Array:
        return 1 / model_param


class Parameter(Part, paramz.Param):
    """An array that tells its model when it changes."""

    def __setitem__(self, key: Any, value: Any) -> None:
        model = self._highest_parent_
        names = getattr(model, "_input_names", None)
        if self.name == "Z" and names:
            names = model._column_names()
        if names and self.ndim == 2 and (given := labels.names_of(value)):
            # A series may also be meant for a column, with labels that name rows.
            is_row = not labels.is_series(value) or set(given) == set(names)
            if is_row and len(given) == len(names):
                array = as_array(self.name, value)
                value = labels.match(self.name, array, given, names, strict=self.name == "Z")
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        places = self._raveled_index()  # in the whole parameter, of which this may be a slice
        held = self.constraints.items() if len(places) == self.size else ()
        own = {key: np.flatnonzero(np.isin(places, indices)) for key, indices in held}
        return _parameter, (self.name, self.values.copy(), own)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Parameter":
        twin = _parameter(*self.__reduce__()[1])
        if self._original_ is self:
            twin.gradient = self.gradient
        return twin

    def trigger_update(self, trigger_parent: bool = True) -> None:
        if not self._update_on:
            self.notify_observers()
        super().trigger_update(trigger_parent)

    def _raveled_index(self, slice_index: Any = None) -> Indices:
        # paramz finds these with one Python call for each entry.
        every = np.arange(self._realsize_).reshape(self._realshape_)
        return every[self._current_slice_ if slice_index is None else slice_index].ravel()

    def notify_observers(self, which: Any = None, min_priority: Any = None) -> None:
        # paramz 0.10 would forget a value that is assigned while updates are off.
        if not self._update_on and hasattr(self._parent_, "_sync_from_child"):
            self._parent_._sync_from_child(self)
        super().notify_observers(which, min_priority)

    def unconstrain_positive(self) -> None:
        self.unconstrain(Positive(), Logexp())

    @property
    def _description_str(self) -> list[str]:
        return [f"{self.values.item():.6g}" if self.size == 1 else str(self.shape)]


def _parameter(name: str, values: Array, constraints: Mapping[Any, Indices]) -> Parameter:
    parameter = Parameter(name, values)
    set_constraints(parameter, constraints)
    return parameter


class Group(Branch):
    """Named parameters. It takes over the arrays that it is given."""

    def __init__(self, name: str, **arrays: ArrayLike) -> None:
        super().__init__(name)
        self.link_parameters(*(Parameter(key, array) for key, array in arrays.items()))


class LatentSpace(Group):
    """The posterior over latent points: ``mean``, ``variance`` and perhaps ``binary_prob``."""

    def __init__(self, rows: Rows) -> None:
        names = ("mean", "variance", "binary_prob")
        super().__init__("X", **dict(zip(names, arrays_of(rows), strict=False)))

    @property
    def shape(self) -> tuple[int, int]:
        """(N, Q)."""
        return self.mean.shape

    def _rows(self) -> Rows:
        return Rows(*(parameter.values for parameter in self.parameters))

    def _row_gradients(self) -> Rows:
        return Rows(*(parameter.gradient for parameter in self.parameters))


def arrays_of(rows: Rows) -> list[Array]:
    """The two or three (N, Q) arrays that some rows have."""
    return [array for array in rows if array is not None]


def as_inputs(rows: Rows) -> Gaussian | SpikeAndSlab:
    """The public form of some rows, on the same arrays."""
    mean, variance, on = rows
    return Gaussian(mean, variance) if on is None else SpikeAndSlab(mean, variance, on)


def centres(rows: Rows) -> Array:
    """(N, Q): the expected latent points."""
    return rows.mean if rows.probability is None else rows.mean * rows.probability


def spans(model: Any) -> Iterator[tuple[str, Parameter, slice]]:
    """Each parameter's path from the model, the parameter, and its place in the flat array."""
    start = 0
    for parameter in model.flattened_parameters:
        path = parameter.hierarchy_name().partition(".")[2]
        yield path, parameter, slice(start, start + parameter.size)
        start += parameter.size


def set_constraints(model: Any, indices: Mapping[Any, Indices]) -> None:
    """Replace all constraints, from the sorted places in the flat array for each.

    paramz's own way sorts the indices several times over, and evaluates the model each time.
    """
    model.constraints.clear()
    model.constraints._properties.update(indices)
    model._fixes_, model._optimizer_copy_transformed = None, False
    model._connect_fixes()
