"""Reads GPy's kernels, without importing GPy: whoever holds one has imported it already."""

import contextlib
import functools
import numbers
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from psistats.arrays import Array, Indices
from psistats.covariances.combination import ProductNode, SumNode
from psistats.covariances.linear import LinearNode
from psistats.covariances.node import UNKNOWN, Node
from psistats.covariances.static import BiasNode, WhiteNode
from psistats.covariances.stationary import Matern32Node, Matern52Node, RbfNode
from psistats.locks import LOCK

# Attributes of paramz and GPy that have no bearing on a kernel's values.
_BOOKKEEPING = re.compile(
    "_Parameterizable__visited|_added_names_|_cache_version|_default_.*|_fixes_|_gradient_array_"
    "|_index_operations|_optimizer_copy.*|_param_.*|_parent_|_sliced_X|_update_on"
    "|cache|logger|observers|psicomp"
)
_COMBINATIONS = {"Add": SumNode, "Prod": ProductNode}
_STATIC = {"Bias": BiasNode, "White": WhiteNode}
_STATIONARY = {
    "RBF": RbfNode,
    "ExpQuad": RbfNode,
    "Matern32": Matern32Node,
    "Matern52": Matern52Node,
}
# A subclass that defines any of these may be another function of its inputs.
_COVARIANCE_METHODS = frozenset(
    {"K", "Kdiag", "K_of_r", "_scaled_dist", "_unscaled_dist", "_dot_product", "_slice_X"}
)


def gpy_kernels() -> Any:
    """The module ``GPy.kern``, or None if GPy is not in use."""
    return sys.modules.get("GPy.kern")


def bind_gpy(kern: Any, columns: int, are_cut: bool) -> Node:
    """The node of a GPy kernel. GPy passes a psicomp columns cut to the active dimensions."""
    if not are_cut:
        return _bind(kern, np.arange(columns)[kern._all_dims_active], 0, is_new=True)
    is_combination = _family(kern) in _COMBINATIONS
    needed = len(kern._all_dims_active)
    if columns < needed or (columns > needed and not is_combination):
        raise ValueError(
            f"Z and q have Q = {columns} columns; expected {needed}. The GPy kernel "
            f"{kern.name!r} takes them cut to its active dimensions, as GPy passes them"
        )
    return _bind(kern, np.arange(columns), 0, is_root=True)


def _family(kern: Any) -> str:
    """The name of the GPy class whose covariance ``kern`` has, or "" if we do not know it."""
    kind: Any = type(kern)
    return _family_of_class(kind) if _COVARIANCE_METHODS.isdisjoint(vars(kern)) else ""


@functools.cache
def _family_of_class(kind: type) -> str:
    known = {
        getattr(gpy_kernels(), name): name
        for name in (*_COMBINATIONS, *_STATIC, *_STATIONARY, "Linear", "WhiteHeteroscedastic")
    }
    for ancestor in kind.__mro__:
        if ancestor in known:
            return known[ancestor]
        if _COVARIANCE_METHODS & vars(ancestor).keys():
            break
    return ""


def _bind(
    kern: Any, dims: Indices, offset: int, is_root: bool = False, is_new: bool = False
) -> Node:
    family, label = _family(kern), type(kern).__name__
    names = [parameter.name for parameter in kern.parameters]
    if family in _COMBINATIONS:
        parts = []
        for part in kern.parts:
            parts.append(_bind(part, dims[part._all_dims_active], offset, is_new=is_new))
            offset += part.size
        return _COMBINATIONS[family](parts)
    if family == "WhiteHeteroscedastic" and is_new:
        return WhiteNode(label, 0.0, offset)
    if family in _STATIC and names == ["variance"]:
        return _STATIC[family](label, _values(kern.variance).item(), offset)
    if is_root or len(set(dims.tolist())) == len(dims):
        if family == "Linear" and names == ["variances"]:
            return LinearNode.at(label, _values(kern.variances), dims, offset)
        if family in _STATIONARY and names in (
            ["variance", "lengthscale"],
            ["variance", "inv_lengthscale"],
        ):
            # A lone RBF converts the gradient to `inv_l` itself.
            by_precision = names[1] == "inv_lengthscale" and not is_root
            variance, length = _values(kern.variance).item(), _values(kern.lengthscale)
            length[length == 0] = 5e-324  # gradients are divided by it
            return _STATIONARY[family](label, variance, length, dims, offset, by_precision)
    return ForeignNode(kern, dims, offset)


def _values(parameter: Any) -> Array:
    return np.array(parameter, dtype=np.float64).ravel()


class ForeignNode(Node):
    """Any other GPy kernel, evaluated by its own methods."""

    def __init__(self, kern: Any, dims: Indices, offset: int) -> None:
        self._original, self.dims, self.label = kern, dims, type(kern).__name__
        self.slots = slice(offset, offset + kern.size)

    @functools.cached_property
    def kern(self) -> Any:
        """A private copy, since GPy's methods keep their results and their state on the kernel."""
        with LOCK:  # paramz marks the original as it walks it
            kern = self._original.copy()
        kern.traverse(lambda part: vars(part).update(_sliced_X=0))
        kern._sliced_X = 1  # GPy cuts the columns only in an outermost call, and ours come cut
        return kern

    def covariance(self, X: Array, Z: Array | None) -> Array:
        value = self.kern.K(X[:, self.dims], None if Z is None else Z[:, self.dims])
        return self._checked("K", value, (len(X), len(X if Z is None else Z)))

    def pull_covariance(
        self, upstream: Array, X: Array, Z: Array | None, dtheta: Array, dX: Array, dZ: Array
    ) -> None:
        points, others = X[:, self.dims], None if Z is None else Z[:, self.dims]
        with self._collecting_gradient(dtheta):
            self.kern.update_gradients_full(upstream, points, others)
            self._add_columns(dX, self.kern.gradients_X(upstream, points, others))
            if others is not None:
                self._add_columns(dZ, self.kern.gradients_X(upstream.T.copy(), others, points))

    def diagonal(self, X: Array) -> Array:
        return self._checked("Kdiag", self.kern.Kdiag(X[:, self.dims]), (len(X),))

    def pull_diagonal(self, upstream: Array, X: Array, dtheta: Array, dX: Array) -> None:
        points = X[:, self.dims]
        with self._collecting_gradient(dtheta):
            try:
                self.kern.update_gradients_diag(upstream, points)
                self._add_columns(dX, self.kern.gradients_X_diag(upstream, points))
            except NotImplementedError:  # the full matrix gives the same, more slowly
                self.kern.update_gradients_full(np.diag(upstream), points, None)
                self._add_columns(dX, self.kern.gradients_X(np.diag(upstream), points, None))

    def fingerprint(self, points: tuple[Array, ...]) -> Iterator[Any]:
        yield self.dims
        yield from _contents(self._original)

    def _add_columns(self, target: Array, gradient: Array) -> None:
        for place, column in enumerate(self.dims):  # GPy allows a column twice
            target[:, column] += gradient[:, place]

    def _checked(self, method: str, value: Any, shape: tuple[int, ...]) -> Array:
        if np.shape(value) != shape:
            raise TypeError(
                f"{self.label}.{method} gave shape {np.shape(value)} where {shape} was expected, "
                "so this kernel is not a function of its inputs alone and cannot be integrated"
            )
        return np.ascontiguousarray(value, dtype=np.float64)

    @contextlib.contextmanager
    def _collecting_gradient(self, dtheta: Array) -> Iterator[None]:
        self.kern.gradient[:] = 0
        try:
            yield
        except NotImplementedError as error:
            raise NotImplementedError(
                f"the GPy kernel {self.label} lacks a gradient method that quadrature needs "
                "(update_gradients_full or gradients_X)"
            ) from error
        dtheta[self.slots] += self.kern.gradient


def _contents(value: Any) -> Iterator[Any]:
    """All that a kernel holds, with `UNKNOWN` for code, which may read anything at all."""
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
        yield from _contents(
            [each for each in vars(value).items() if not _BOOKKEEPING.fullmatch(each[0])]
        )
    else:
        yield UNKNOWN
