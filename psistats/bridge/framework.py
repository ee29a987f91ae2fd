"""The public functions of a framework: they turn kernels and inputs into an operation's arrays.

``torch.compile`` follows this code, so it reads shapes and never values.
"""

import operator
from typing import Any

from psistats.arrays.labels import names_of, require_columns_in_step
from psistats.bridge.algebra import TracedAlgebra
from psistats.bridge.members import read_operands
from psistats.bridge.operations import Expectations, Operands, literal_of
from psistats.bridge.predictions import Integrals, Moments
from psistats.bridge.reader import Reader
from psistats.inputs import Uniform, first_array_of, has_single_covariance, names_of_inputs
from psistats.integrals import Integral
from psistats.prediction.moments import Prediction
from psistats.program.arguments import ROWS, SUMS
from psistats.psicomp import PSICOMP
from psistats.results import PsiStatistics

ONLY_REVERSE_MODE = (
    "psistats has first derivatives in reverse mode only: second derivatives and "
    "forward-mode differentiation are not supported"
)


class Framework:
    """The results are arrays of the framework, in the widest floating type among those given."""

    def __init__(self, reader: type[Reader]) -> None:
        self._reader = reader

    def psicomputations(
        self,
        kern: Any,
        Z: Any,
        q: Any,
        backend: str | PSICOMP = "auto",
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

    def psi1(self, kern: Any, Z: Any, q: Any, backend: str | PSICOMP = "auto") -> Any:
        """psi1 (N, M) alone, as from `psistats.psi1`, and differentiable in every array."""
        return self._expectations([kern], {"Z": Z}, q, (False, ROWS, None), backend, None)[0]

    def cross_psi2(
        self,
        kern_a: Any,
        Z_a: Any,
        kern_b: Any,
        Z_b: Any,
        q: Any,
        backend: str | PSICOMP = "auto",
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
        backend: str | PSICOMP = "auto",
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

        They are differentiable in the arrays of a Gaussian or uniform ``q``, and in all the
        tensors from which a `Posterior` was built. Any other GP is a constant.
        """
        reader = self._reader(first_array_of(q))
        gps, operands = read_operands(reader, gp, q, bool(include_noise))
        operation = Moments(
            gps=gps,
            psicomp=psicomp,
            between=bool(output_covariance),
            with_input=bool(input_output_covariance),
            include_noise=bool(include_noise),
            single_covariance=has_single_covariance(q),
            is_uniform=isinstance(q, Uniform),
        )
        return operation.named(reader.apply(operation, operands))

    def integrate(self, gp: Any, q: Any, *, psicomp: PSICOMP | None = None) -> Integral:
        """The mean (N, D) and variance (N, D) of the integrals, as from `psistats.integrate`.

        They are differentiable in ``q`` and in the GP, as the results of `predict` are.
        """
        reader = self._reader(first_array_of(q))
        gps, operands = read_operands(reader, gp, q, False)
        operation = Integrals(gps, psicomp, has_single_covariance(q), isinstance(q, Uniform))
        return Integral(*reader.apply(operation, operands))

    def covariance(self, kern: Any, X: Any, Z: Any = None, is_diagonal: bool = False) -> Any:
        """`Kernel.K` and `Kernel.Kdiag` come here with tensors."""
        return self._reader([X, Z, *kern.held_values()]).covariance(kern, X, Z, is_diagonal)

    def array(self, name: str, value: Any) -> Any:
        """Makes one array of a tensor, or of lists that hold tensors."""
        return self._reader(value).array(name, value)

    def algebra(self, values: list[Any]) -> TracedAlgebra:
        """`Posterior` comes here with tensors, which are among the ``values``."""
        return TracedAlgebra(self._reader(values))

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
        backend: str | PSICOMP = "auto",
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
        operation = Expectations(
            (("RBF", None, (0, size)),), (True, ROWS, SUMS), literal_of(backend)
        )
        reader.note_types(variance, lengthscale, mean, input_variance, binary_prob)
        rows = Operands(mean=means, variance=spread, probability=on)
        return tuple(reader.expectations(operation, {"Z": Z}, rows, weights))

    def _expectations(
        self,
        kernels: list[Any],
        Zs: dict[str, Any],
        q: Any,
        outputs: Any,
        backend: str | PSICOMP,
        weights: Any,
        is_covariance: bool = False,
    ) -> list[Any]:
        reader = self._reader(first_array_of(q))
        rows = reader.inputs(q)
        if names := names_of_inputs(q):
            for name, Z in Zs.items():
                require_columns_in_step(name, names_of(Z), "q", names)
        columns, are_cut = operator.index(rows.mean.shape[1]), len(kernels) == 1
        outlines = [reader.kernel(kern, columns, are_cut) for kern in kernels]
        is_single = has_single_covariance(q)
        operation = Expectations(
            tuple(outlines),
            outputs,
            literal_of(backend),
            is_single,
            is_covariance,
            isinstance(q, Uniform),
        )
        return reader.expectations(operation, Zs, rows, weights)
