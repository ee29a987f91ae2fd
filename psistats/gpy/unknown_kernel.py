"""A GPy kernel that has no twin among ours, evaluated by its own methods."""

import contextlib
import numbers
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from psistats.arrays import Array
from psistats.cache import make_key
from psistats.covariances.base import Leaf, Spec
from psistats.system.locks import LOCK

# Attributes of paramz and GPy that have no bearing on a kernel's values.
_BOOKKEEPING = re.compile(
    "_Parameterizable__visited|_added_names_|_cache_version|_default_.*|_fixes_|_gradient_array_"
    "|_index_operations|_optimizer_copy.*|_param_.*|_parent_|_sliced_X|_update_on"
    "|cache|logger|observers|psicomp"
)
_recent_copies, _MOST_COPIES = threading.local(), 8


def gpy_kernels() -> Any:
    """The module ``GPy.kern``, or None if GPy is not in use."""
    return sys.modules.get("GPy.kern")


class GpyKernel(Leaf):
    """Evaluate only a copy from `refilled`, because GPy's methods keep state on the kernel."""

    parameter_table: ClassVar = {}

    def __init__(self, kern: Any, dims: list[int]) -> None:
        self.kern, self.dims, self._foreign_name = kern, dims, type(kern).__name__

    def columns_of(self, columns: int) -> tuple[int, ...]:
        return tuple(self.dims)

    def parameter_values(self) -> dict[str, Any]:
        pairs = zip(self.kern.parameter_names(), self.kern.flattened_parameters, strict=True)
        return {name: np.ravel(parameter).tolist() for name, parameter in pairs}

    def spec(self, columns: int, theta: list[float]) -> Spec:
        edges = len(theta), len(theta) + self.kern.size
        theta += self.kern.param_array.tolist()
        identity = make_key(_contents(self.kern))
        return Spec(GpyKernel, self.title, tuple(self.dims), edges, identity=identity)

    def refilled(self, theta: Iterator[float]) -> Leaf:
        """Copying is slow, so a thread reuses its latest copies while nothing has changed."""
        values, recent = np.fromiter(theta, float, self.kern.size), vars(_recent_copies)
        key: Any = make_key([values, *_contents(self.kern)])
        if key not in recent:
            if len(recent) == _MOST_COPIES:
                recent.clear()
            recent[key] = self._copy(values)
        return GpyKernel(recent[key], self.dims)

    def _copy(self, values: Array) -> Any:
        with LOCK:  # paramz marks the original as it walks it
            kern = self.kern.copy()
        kern.traverse(lambda part: setattr(part, "_sliced_X", 0))
        if not np.array_equal(values, kern.param_array, equal_nan=True):
            kern[:] = values
        kern._sliced_X = 1  # GPy cuts the columns only in an outermost call, and ours come cut
        return kern

    def covariance(self, X: Array, Z: Array | None) -> Array:
        value = self.kern.K(X[:, self.dims], None if Z is None else Z[:, self.dims])
        return self._checked("K", value, (len(X), len(X if Z is None else Z)))

    def covariance_vjp(self, upstream: Array, X: Array, Z: Any, dX: Array, dZ: Array) -> Array:
        points, others = X[:, self.dims], None if Z is None else Z[:, self.dims]
        with self._collecting_gradient():
            self.kern.update_gradients_full(upstream, points, others)
            self._add_columns(dX, self.kern.gradients_X(upstream, points, others))
            if others is not None:
                self._add_columns(dZ, self.kern.gradients_X(upstream.T.copy(), others, points))
        return self.kern.gradient.copy()

    def diagonal(self, X: Array) -> Array:
        return self._checked("Kdiag", self.kern.Kdiag(X[:, self.dims]), (len(X),))

    def diagonal_vjp(self, upstream: Array, X: Array, dX: Array) -> Array:
        points = X[:, self.dims]
        with self._collecting_gradient():
            try:
                self.kern.update_gradients_diag(upstream, points)
                self._add_columns(dX, self.kern.gradients_X_diag(upstream, points))
            except NotImplementedError:  # the full matrix gives the same, more slowly
                self.kern.update_gradients_full(np.diag(upstream), points, None)
                self._add_columns(dX, self.kern.gradients_X(np.diag(upstream), points, None))
        return self.kern.gradient.copy()

    def _add_columns(self, target: Array, gradient: Array) -> None:
        for place, column in enumerate(self.dims):  # GPy allows a column twice
            target[:, column] += gradient[:, place]

    def _checked(self, method: str, value: Any, shape: tuple[int, ...]) -> Array:
        if np.shape(value) != shape:
            raise TypeError(
                f"{self.title}.{method} gave shape {np.shape(value)} where {shape} was expected, "
                "so this kernel is not a function of its inputs alone and cannot be integrated"
            )
        return np.ascontiguousarray(value, dtype=np.float64)

    @contextlib.contextmanager
    def _collecting_gradient(self) -> Iterator[None]:
        self.kern.gradient[:] = 0
        try:
            yield
        except NotImplementedError as error:
            raise NotImplementedError(
                f"the GPy kernel {self.title} lacks a gradient method that quadrature needs "
                "(update_gradients_full or gradients_X)"
            ) from error


def _contents(value: Any) -> Iterator[Any]:
    """Yields a kernel's state, for a key. A user's class may read anything, so never matches."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        yield from (value.dtype.str, np.array(value, order="C"))
    elif value is None or isinstance(value, numbers.Number | np.bool_ | str | slice):
        yield repr(value)
    elif isinstance(value, list | tuple | set | dict):
        yield len(value)
        for item in value.items() if isinstance(value, dict) else value:
            yield from _contents(item)
    elif isinstance(value, gpy_kernels().Kern) and type(value).__module__.startswith("GPy."):
        yield type(value)
        state = [each for each in vars(value).items() if not _BOOKKEEPING.fullmatch(each[0])]
        yield from _contents(state)
    else:
        yield object()
