"""Holds steps within a model's constraints, for methods that do not work on transformed values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from paramz.transformations import __fixed__

from psistats.arrays import Array
from psistats.models.parameters import arrays_of
from psistats.rows import Rows


class Limits:
    """``codes`` has each constrained argument's constraints: 0 if free, n for the n-th."""

    def __init__(self, codes: Mapping[str, Any], constraints: Sequence[Any]) -> None:
        self._codes, self._constraints = codes, [None, *constraints]
        fixed = [code for code, each in enumerate(self._constraints) if each == __fixed__]
        self.fixed = frozenset(name for name, each in codes.items() if np.isin(each, fixed).all())

    def applied(self, name: str, old: Array, new: Array, rows: Any = ...) -> Array:
        """``new``, or what is allowed on the way to it, for some ``rows`` of an argument."""
        if name not in self._codes:
            return new
        codes, new = self._codes[name][rows], new.copy()
        for code in np.unique(codes[codes > 0]):
            at, constraint = codes == code, self._constraints[code]
            new[at] = old[at] if constraint == __fixed__ else _within(constraint, old[at], new[at])
        return new

    def applied_to_rows(self, old: Rows, new: Rows, rows: Any = ...) -> Rows:
        pairs = zip(Rows._fields, arrays_of(old), arrays_of(new), strict=False)
        return Rows(*(self.applied(*each, rows) for each in pairs))


def _within(transformation: Any, old: Array, new: Array) -> Array:
    """What lies outside the range goes half-way to its edge, where the gradient would vanish."""
    with np.errstate(all="ignore"):
        nearest = transformation.f(transformation.finv(new))
    outside = np.where(np.isfinite(nearest), (old + nearest) / 2, old)
    return np.where(np.isclose(nearest, new, 1e-9, 0), new, outside)
