"""The public functions of a framework: they turn kernels and inputs into an operation's arrays.

``torch.compile`` follows this code, so it reads shapes and never values.
"""

import operator
from collections.abc import Iterable
from typing import Any

from psistats import backends
from psistats.arrays import tensors
from psistats.arrays.labels import Names, names_of, require_columns_in_step
from psistats.bridge.operations import Expectations, Moments, Operands, Operation, Shape
from psistats.covariances.base import Combination, Kernel, Leaf, read_dims
from psistats.inputs import (
    FullGaussian,
    Inputs,
    SpikeAndSlab,
    as_inputs,
    has_single_covariance,
    names_of_inputs,
    read_inputs,
)
from psistats.prediction.moments import Prediction, read_ensemble
from psistats.program.arguments import ROWS, SUMS, read_kernel
from psistats.psicomp import PSICOMP
from psistats.results import PsiStatistics

ONLY_REVERSE_MODE = (
    "psistats has first derivatives in reverse mode only: second derivatives and "
    "forward-mode differentiation are not supported"
)


class Reader:
    """Makes one call's arguments into a framework's arrays, and notes their floating types."""

    xp: Any

    def __init__(self, mean: Any) -> None:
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

    def snapshot(self, gp: Any, columns: int, names: Names, include_noise: bool) -> tuple[Any, ...]:
        """Reads the GPs as they are now, so that refitting one cannot change a pending gradient."""
        return tuple(read_ensemble(gp, columns, names, include_noise).processes)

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
        self._note_holder(q, ["mean", "variance", "covariance", "binary_prob"])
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
        """Returns the kernel's outline (see `Expectations`), and adds its parameters to `theta`."""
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
        backends.check_name(operation.backend)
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

    def _note_holder(self, holder: tensors.Holder, names: Iterable[str]) -> None:
        """Notes the types that a kernel or ``q`` was given. Its NumPy copies are all float64."""
        self.note_types(*tensors.tensors_in([getattr(holder, name, None) for name in names]))
        self.dtypes += [getattr(self.xp, name) for name in tensors.dtypes_given_to(holder)]


class Framework:
    """The results are arrays of the framework, in the widest floating type among those given."""

    def __init__(self, reader: type[Reader]) -> None:
        self._reader = reader

    def psicomputations(
        self,
        kern: Any,
        Z: Any,
        q: Any,
        backend: str = "auto",
        *,
        return_psi2_n: bool = False,
        weights: Any = None,
    ) -> PsiStatistics:
        """psi0 (N,), psi1 (N, M) and psi2 (M, M), as from `psistats.psicomputations`.

        They are differentiable in the kernel's parameters, ``Z`` (M, Q), the arrays of ``q`` and
        ``weights`` (N,). With ``return_psi2_n`` psi2 is (N, M, M).
        """
        outputs = True, ROWS, ROWS if return_psi2_n else SUMS
        return PsiStatistics(*self._expectations([kern], {"Z": Z}, q, outputs, backend, weights))

    def psi1(self, kern: Any, Z: Any, q: Any, backend: str = "auto") -> Any:
        """psi1 (N, M) alone, as from `psistats.psi1`, and differentiable in every array."""
        return self._expectations([kern], {"Z": Z}, q, (False, ROWS, None), backend, None)[0]

    def cross_psi2(
        self,
        kern_a: Any,
        Z_a: Any,
        kern_b: Any,
        Z_b: Any,
        q: Any,
        backend: str = "auto",
        *,
        per_row: bool = False,
        weights: Any = None,
    ) -> Any:
        """(Ma, Mb) or (N, Ma, Mb), as from `psistats.cross_psi2`, differentiable in every array."""
        Zs, outputs = {"Z_a": Z_a, "Z_b": Z_b}, (False, None, ROWS if per_row else SUMS)
        return self._expectations([kern_a, kern_b], Zs, q, outputs, backend, weights)[0]

    def psi_covariance(
        self,
        kern: Any,
        Z: Any,
        q: Any,
        backend: str = "auto",
        *,
        per_row: bool = False,
        weights: Any = None,
    ) -> Any:
        """(M, M) or (N, M, M), as from `psistats.psi_covariance`, differentiable in every array."""
        outputs = False, None, ROWS if per_row else SUMS
        return self._expectations([kern], {"Z": Z}, q, outputs, backend, weights, True)[0]

    def predict(
        self,
        gp: Any,
        q: Any,
        *,
        output_covariance: bool = False,
        input_output_covariance: bool = False,
        include_noise: bool = True,
        psicomp: PSICOMP | None = None,
    ) -> Prediction:
        """The mean (N, D), variance (N, D) and any covariances, as from `psistats.predict`.

        They are differentiable in the mean and covariance of a Gaussian ``q``. ``gp`` is constant.
        """
        reader = self._reader(getattr(q, "mean", None))
        rows = reader.inputs(q)
        operation = Moments(
            gps=reader.snapshot(gp, rows.mean.shape[1], names_of_inputs(q), include_noise),
            psicomp=psicomp,
            between=bool(output_covariance),
            with_input=bool(input_output_covariance),
            include_noise=bool(include_noise),
            single_covariance=has_single_covariance(q),
        )
        return operation.named(reader.apply(operation, rows))

    def rbf(
        self,
        variance: Any,
        lengthscale: Any,
        Z: Any,
        mean: Any,
        input_variance: Any,
        binary_prob: Any = None,
        *,
        weights: Any = None,
        backend: str = "auto",
    ) -> tuple[Any, ...]:
        """psi0 (N,), psi1 (N, M) and psi2 (M, M) of an RBF kernel, from arrays alone.

        ``variance`` is a scalar and ``lengthscale`` a scalar or (Q,). ``Z`` is (M, Q) and ``mean``
        is (N, Q). ``input_variance`` and ``binary_prob`` are scalars, (Q,) or (N, Q). ``weights``
        (N,) weights the rows in psi2.
        """
        reader = self._reader(mean)
        means = reader.points("mean", mean)
        spread = reader.per_entry("input_variance", input_variance, means)
        on = None if binary_prob is None else reader.per_entry("binary_prob", binary_prob, means)
        reader.parameter("variance", variance, False)
        if (size := reader.parameter("lengthscale", lengthscale, True)) not in (0, means.shape[1]):
            raise ValueError(f"lengthscale has shape ({size},); expected a scalar or (Q,)")
        operation = Expectations((("RBF", None, (0, size)),), (True, ROWS, SUMS), backend)
        reader.note_types(variance, lengthscale, mean, input_variance, binary_prob)
        rows = Operands(mean=means, variance=spread, probability=on)
        return tuple(reader.expectations(operation, {"Z": Z}, rows, weights))

    def _expectations(
        self,
        kernels: list[Any],
        Zs: dict[str, Any],
        q: Any,
        outputs: Any,
        backend: str,
        weights: Any,
        is_covariance: bool = False,
    ) -> list[Any]:
        reader = self._reader(getattr(q, "mean", None))
        rows = reader.inputs(q)
        if names := names_of_inputs(q):
            for name, Z in Zs.items():
                require_columns_in_step(name, names_of(Z), "q", names)
        columns, are_cut = operator.index(rows.mean.shape[1]), len(kernels) == 1
        outlines = [reader.kernel(kern, columns, are_cut) for kern in kernels]
        is_single = has_single_covariance(q)
        operation = Expectations(tuple(outlines), outputs, backend, is_single, is_covariance)
        return reader.expectations(operation, Zs, rows, weights)
