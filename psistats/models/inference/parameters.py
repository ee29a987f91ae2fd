"""The parameters of a model as named arrays."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from psistats.arrays import Array, Indices
from psistats.rows import Rows

ALL = frozenset({*Rows._fields, "Z", "theta", "noise", "dynamics"})


class Parameters:
    """Values for all parameters, or their gradients, as named views of one ``flat`` vector.

    ``rows`` is q(X) for this process's rows, or None if the inputs are data. The rest is
    ``shared`` by all rows: the inducing points ``Z`` (M, Q), the kernel's parameters ``theta``,
    the ``noise`` variance, (1,) or (D,), and those of any ``dynamics``.

    Saved files rely on this order.
    """

    def __init__(self, flat: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.flat, self.shapes, start = flat, shapes, 0
        self.by_name: dict[str, Array] = {}
        for name, shape in shapes.items():
            self.by_name[name] = flat[start : (start := start + math.prod(shape))].reshape(shape)
        self.Z, self.theta, self.noise = (self.by_name[name] for name in ("Z", "theta", "noise"))
        self.dynamics = self.by_name.get("dynamics")
        of_rows = {name: self.by_name[name] for name in Rows._fields if name in shapes}
        self.rows = Rows(**of_rows) if of_rows else None
        self.local_size = sum(array.size for array in of_rows.values())
        self.shared = flat[self.local_size :]

    @classmethod
    def of(
        cls, rows: Rows | None, Z: Array, theta: Array, noise: Array, dynamics: Array | None = None
    ) -> "Parameters":
        """A copy of these arrays."""
        arrays = {**(rows.arrays() if rows else {}), "Z": Z, "theta": theta, "noise": noise}
        arrays |= {} if dynamics is None else {"dynamics": dynamics}
        flat = np.concatenate([array.ravel() for array in arrays.values()])
        return cls(flat, {name: array.shape for name, array in arrays.items()})

    def with_flat(self, flat: Any) -> "Parameters":
        """The same views of another vector."""
        return Parameters(flat, self.shapes)

    def copy(self) -> "Parameters":
        return self.with_flat(self.flat.copy())

    def zeros(self, dtype: Any = np.float64) -> "Parameters":
        return self.with_flat(np.zeros(len(self.flat), dtype))

    def batch(self, rows: Indices) -> "Parameters":
        """A copy with only some of the rows."""
        return Parameters.of(self.rows and self.rows.cut(rows), self.Z, self.theta, self.noise)
