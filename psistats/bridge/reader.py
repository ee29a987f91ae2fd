"""Turns the arguments of a call into a framework's arrays.

``torch.compile`` follows this code, so it reads shapes and never values.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from psistats.arrays import Array, require_points, tensors
from psistats.bridge.operations import Covariance, Expectations, Operands, Operation, Shape
from psistats.covariances.base import Combination, Kernel, Leaf, read_dims
from psistats.inputs import FullGaussian, Inputs, SpikeAndSlab, Uniform, as_inputs, read_inputs
from psistats.program.arguments import read_kernel


class Reader:
    """Makes one call's arguments into a framework's arrays, and notes their floating types."""

    xp: Any
    library: str

    def __init__(self, first: Any) -> None:
        self._first = first  # Its tensors set the device.
        self.dtypes: list[Any] = []
        self.theta: list[Any] = []  # the kernels' parameters, as vectors

    def convert(self, name: str, value: Any) -> Any:
        """Makes a floating-point array of anything but a list that holds tensors."""
        raise NotImplementedError

    def note_types(self, *values: Any) -> None:
        """Adds the floating types of these values to `dtypes`."""
        raise NotImplementedError

    def apply(self, operation: Operation, operands: Operands) -> list[Any]:
        """Returns the operation's differentiable results, in the widest of the `dtypes`."""
        raise NotImplementedError

    def widened(self, array: Any) -> Any:
        """Returns it in float64, if the framework has that type."""
        raise NotImplementedError

    def can_read(self, array: Any) -> bool:
        """Whether `values` works, as it does not while a function is being transformed."""
        raise NotImplementedError

    def values(self, array: Any) -> Array:
        raise NotImplementedError

    def cholesky(self, covariance: Any) -> tuple[Any, Any]:
        """Returns the lower factor, and a boolean array that says whether there is one."""
        raise NotImplementedError

    def solve(self, factor: Any, columns: Any, transposed: bool) -> Any:
        raise NotImplementedError

    @property
    def placement(self) -> dict[str, Any]:
        """The arguments that put a new array beside the others, with the type of `widened`."""
        return {}

    @property
    def rereads_gps(self) -> bool:
        """Whether each run of a compiled graph reads the constant GPs anew."""
        return False

    def remembered(
        self, owner: Any, editable: list[Any], fixed: list[Any], make: Callable[[], Any]
    ) -> Any:
        """Returns ``make()``, or its earlier result for ``owner`` if both lists are unchanged.

        Only the ``editable`` values may have been changed in place.
        """
        return make()

    def fresh(self) -> "Reader":
        """A reader for another operation on the same device."""
        return type(self)(self._first)

    def array(self, name: str, value: Any) -> Any:
        if not (isinstance(value, (list, tuple)) and tensors.tensors_in(value)):
            return self.convert(name, value)
        items = [self.array(name, item) for item in value]
        if any(item.shape != items[0].shape for item in items):
            raise ValueError(f"{name} is ragged; expected a rectangular array")
        return self.xp.stack(items)

    def shaped(self, name: str, value: Any, *shapes: Shape) -> Any:
        array = self.array(name, value)
        if not any(tuple(array.shape) == shape for shape in shapes):
            expected = " or ".join(map(str, shapes))
            raise ValueError(f"{name} has shape {tuple(array.shape)}; expected {expected}")
        return array

    def points(self, name: str, value: Any, columns: int | None = None) -> Any:
        """Reads the inputs' means (N, Q) or, if ``columns`` gives Q, inducing points (M, Q)."""
        array = self.array(name, value)
        shape, is_mean = tuple(array.shape), columns is None
        if len(shape) != 2 or (shape[1] == 0 if is_mean else shape[0] == 0 or shape[1] != columns):
            expected = "(N, Q), Q >= 1" if is_mean else f"(M, Q), M >= 1 and Q = {columns}"
            raise ValueError(f"{name} has shape {shape}; expected {expected}")
        return array

    def per_entry(self, name: str, value: Any, mean: Any) -> Any:
        """Returns (N, Q), or (1, Q) if the value is given once for all rows."""
        count, columns = mean.shape
        array = self.shaped(name, value, (count, columns), (columns,), ())
        return array if array.ndim == 2 else self.xp.broadcast_to(array, (1, columns))

    def inputs(self, q: Any) -> Operands:
        if not isinstance(q, Inputs):
            q = as_inputs(read_inputs(q))
        self._note_holder(q, q.array_names)
        if isinstance(q, Uniform):
            low = self.widened(self.points("low", q.low))
            high = self.widened(self.per_entry("high", q.high, low))
            width = high - low  # Its sign is kept, so that the host can refuse a negative one.
            return Operands(mean=low / 2 + high / 2, variance=width * abs(width) / 12)
        mean = self.points("mean", q.mean)
        if isinstance(q, FullGaussian):
            square = mean.shape[1], mean.shape[1]
            covariance = self.shaped("covariance", q.covariance, square, (mean.shape[0], *square))
            return Operands(mean=mean, variance=covariance.reshape(-1, *square))
        variance, on = self.per_entry("variance", q.variance, mean), None
        if isinstance(q, SpikeAndSlab):
            on = self.per_entry("binary_prob", q.binary_prob, mean)
        return Operands(mean=mean, variance=variance, probability=on)

    def kernel(self, kern: Any, columns: int, are_cut: bool) -> Any:
        """Returns the kernel's outline (see `outlines`), and adds its parameters to `theta`."""
        if not isinstance(kern, Kernel):
            kern, layout = read_kernel(kern, columns, are_cut)
            if unknown := layout.without_twin():
                raise TypeError(
                    f"the GPy kernel {unknown[0]} has no twin in psistats, so only the NumPy "
                    "functions take it"
                )

        def outline_of_leaf(leaf: Leaf) -> Any:
            self._note_holder(leaf, leaf.parameter_table)
            sizes = [
                self.parameter(name, getattr(leaf, name), entry.per_dimension)
                for name, entry in leaf.parameter_table.items()
            ]
            dims = read_dims(leaf.active_dims)
            dims = range(columns)[dims] if isinstance(dims, slice) else dims
            return leaf.family_name, None if dims is None else tuple(dims), tuple(sizes)

        def outline_of_combination(combination: Combination, parts: list[Any]) -> Any:
            return combination.family_name, tuple(parts)

        return kern.walk(outline_of_leaf, outline_of_combination)

    def parameter(self, name: str, value: Any, per_dimension: bool) -> int:
        """Appends a parameter to `theta`, and returns its size, or 0 for a scalar."""
        array = self.array(name, value)
        self.theta.append(array.reshape(-1))
        size = operator.index(self.theta[-1].shape[0])  # never symbolic
        is_vector = per_dimension and tuple(array.shape) in ((size,), (1, size))
        if size == 0 or not (size == 1 or is_vector):
            expected = "a scalar or a vector (Q,)" if per_dimension else "a scalar"
            raise ValueError(f"{name} has shape {tuple(array.shape)}; expected {expected}")
        return 0 if size == 1 else size

    def expectations(
        self, operation: Expectations, Zs: dict[str, Any], rows: Operands, weights: Any
    ) -> list[Any]:
        count, columns = rows.mean.shape
        points = [self.points(name, Z, columns) for name, Z in Zs.items()]
        by_row = None if weights is None else self.shaped("weights", weights, (count,))
        operands = Operands(
            theta=self.xp.concatenate(self.theta),
            Z=points[0],
            other_Z=points[1] if len(points) == 2 else None,
            mean=rows.mean,
            variance=rows.variance,
            probability=rows.probability,
            psi2_weights=by_row,
        )
        self.note_types(*Zs.values(), weights)
        return self.apply(operation, operands)

    def covariance(self, kern: Any, X: Any, Z: Any = None, is_diagonal: bool = False) -> Any:
        """`Kernel.K`, or with ``is_diagonal`` `Kernel.Kdiag`."""
        points = require_points("X", self.array("X", X), "N")
        columns = operator.index(points.shape[1])
        others = None if Z is None else require_points("Z", self.array("Z", Z), "M", columns)
        operation = Covariance((self.kernel(kern, columns, False),), is_diagonal)
        self.note_types(X, Z)
        operands = Operands(theta=self.xp.concatenate(self.theta), Z=others, mean=points)
        return self.apply(operation, operands)[0]

    def _note_holder(self, holder: tensors.Holder, names: Iterable[str]) -> None:
        """Notes the types that a kernel or ``q`` was given. Its NumPy copies are all float64."""
        self.note_types(*tensors.tensors_in([getattr(holder, name, None) for name in names]))
        self.dtypes += [getattr(self.xp, name) for name in tensors.dtypes_given_to(holder)]
