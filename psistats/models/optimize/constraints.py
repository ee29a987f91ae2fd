"""Which parameters are fixed or confined to a range, in the two forms that optimisers need.

L-BFGS moves free coordinates, which a transformation maps into the range. Natural gradients and
restarts have coordinates of their own, so their results are projected back into the range instead.
"""

import functools
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from psistats.arrays import Array, Indices
from psistats.models.inference.parameters import ALL, Parameters
from psistats.rows import Rows

_FREE, _FIXED = 0, 1  # These are an entry's codes. Each transformation has a higher one.


class Transformation(Protocol):
    """A map from the real line onto a range, with paramz's names for its methods."""

    def f(self, x: Array) -> Array: ...

    def finv(self, f: Array) -> Array: ...

    def gradfactor(self, f: Array, df: Array) -> Array:
        """The gradient for x, from the values ``f`` and the gradient ``df`` for them."""


class Constraints:
    """``fixed`` and ``transformed`` give places in the flat vector of parameters ``like`` these.

    ``usual`` names each array's default transformation, whose range no step can leave.
    """

    def __init__(
        self,
        like: Parameters,
        fixed: Indices,
        transformed: Mapping[Transformation, Indices],
        usual: Mapping[str, Transformation],
    ) -> None:
        self.fixed, self.transformed, self._like = fixed, transformed, like
        self._by_code = dict(enumerate(transformed, _FIXED + 1))
        codes = like.zeros(np.min_scalar_type(len(transformed) + 1))
        for code, transformation in self._by_code.items():
            codes.flat[transformed[transformation]] = code
            for name in (name for name in codes.by_name if usual.get(name) is transformation):
                codes.by_name[name][codes.by_name[name] == code] = _FREE
        codes.flat[fixed] = _FIXED
        self._codes = {name: array for name, array in codes.by_name.items() if array.any()}
        # The gradients of an array that is wholly fixed need not be computed.
        self.wanted = ALL - {name for name, each in self._codes.items() if (each == _FIXED).all()}

    def to_free(self, parameters: Parameters) -> Array:
        """The free coordinates, which paramz calls ``optimizer_array``."""
        x = parameters.flat.copy()
        for transformation, at in self.transformed.items():
            x[at] = transformation.finv(x[at])
        return self.without_fixed(x)

    def from_free(self, x: Array) -> Parameters:
        """The inverse of `to_free`."""
        flat = self._like.flat.copy()
        flat[self._is_free] = x
        for transformation, at in self.transformed.items():
            moving = at[self._is_free[at]]
            flat[moving] = transformation.f(flat[moving])
        return self._like.with_flat(flat)

    def free_gradient(self, parameters: Parameters, gradients: Parameters) -> Array:
        """The gradient for the free coordinates."""
        gradient = gradients.flat.copy()
        for transformation, at in self.transformed.items():
            gradient[at] = transformation.gradfactor(parameters.flat[at], gradient[at])
        return self.without_fixed(gradient)

    def without_fixed(self, flat: Array) -> Array:
        """The free entries of a vector that is laid out as the parameters. It may not be a copy."""
        return flat[self._is_free] if len(self.fixed) else flat

    def project(self, name: str, old: Array, new: Array, rows: Any = ...) -> Array:
        """``new``, or what is allowed on the way to it from ``old``, for ``rows`` of one array."""
        if name not in self._codes:
            return new
        codes, new = self._codes[name][rows], new.copy()
        for code in np.unique(codes[codes != _FREE]).tolist():
            at = codes == code
            new[at] = old[at] if code == _FIXED else _within(self._by_code[code], old[at], new[at])
        return new

    def project_rows(self, old: Rows, new: Rows, rows: Any = ...) -> Rows:
        """`project` for each array of q(X)."""
        moves = ((name, each, getattr(new, name)) for name, each in old.arrays().items())
        return Rows(*(self.project(name, before, after, rows) for name, before, after in moves))

    @functools.cached_property
    def _is_free(self) -> Any:
        is_free = np.ones(len(self._like.flat), bool)
        is_free[self.fixed] = False
        return is_free


def _within(transformation: Transformation, old: Array, new: Array) -> Array:
    """A value outside the range goes only half-way to the edge, where the gradient would vanish."""
    with np.errstate(all="ignore"):
        nearest = transformation.f(transformation.finv(new))
    outside = np.where(np.isfinite(nearest), (old + nearest) / 2, old)
    return np.where(np.isclose(nearest, new, 1e-9, 0), new, outside)
