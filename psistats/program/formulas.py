"""The statistics of one structure as expressions, and the tapes that compute them."""

import functools
from typing import Any, NamedTuple, cast

import numpy as np

from psistats.arrays.device import DeviceArray
from psistats.backends import Batch
from psistats.backends.base import Order
from psistats.covariances.base import Spec
from psistats.covariances.mixtures import Mixture, has_mixtures
from psistats.expectations.covariances import Covariances
from psistats.expectations.doubles import double_integral
from psistats.expectations.graph import Graph, N, Node, differentiate, in_order, memory_of
from psistats.expectations.operands import BoxNodes, InputNodes, Reduction
from psistats.expectations.pairs import ONE, ClosedForm
from psistats.expectations.primitive import Primitive
from psistats.expectations.quadrature import PSI0, PSI1, PSI2, Quadrature
from psistats.expectations.rules import RuleSize
from psistats.expectations.terms import NoClosedFormError, Term, first_periodic, terms_of
from psistats.program.arguments import (
    ROWS,
    STATISTICS,
    USUAL_GRADIENTS,
    Arguments,
    Gradients,
    Outputs,
    Statistics,
)
from psistats.program.tape import Demand, Tape
from psistats.rows import Form, form_of
from psistats.system.memory import BLOCK_BYTES

_FEW_PRODUCTS = 2**17  # Up to this N M Q, BLAS starts no threads.
_MOST_MIXED_TERMS = 256


class Structure(NamedTuple):
    """A call without its values and its number of rows. Calls of one structure share a program."""

    spec: Spec
    outputs: Outputs
    form: Form
    parameters: int
    Z: tuple[int, ...]  # its shape
    other_points: int | None
    psi1_sums: int | None  # the columns of the weights, if there are any
    psi2_sums: int | None
    is_uniform: bool = False  # If so, the form is that of a Gaussian, whose arrays are alike.

    @classmethod
    def of(cls, arguments: Arguments, outputs: Outputs) -> "Structure":
        other_Z, first, second = arguments.other_Z, arguments.psi1_weights, arguments.psi2_weights
        others = None if other_Z is None else len(other_Z)
        psi1_sums = None if first is None else first.shape[1]
        psi2_sums = None if second is None else second.shape[1]
        form = form_of(arguments.variance, arguments.probability)
        spec, count, Z = arguments.spec, len(arguments.theta), arguments.Z.shape
        # A small call notices even the cost of a named tuple's own constructor.
        sums = psi1_sums, psi2_sums
        return tuple.__new__(
            cls, (spec, outputs, form, count, Z, others, *sums, arguments.is_uniform)
        )

    def signature(self, count: int) -> str:
        """Describes all that decides a call's speed. Tuning files are keyed on this text."""
        points = f"{self.Z[0]}x{self.other_points}" if self.other_points else self.Z[0]
        sizes = f"N={count} M={points} Q={self.Z[1]}"
        sums = f" sums={self.psi2_sums}" if (self.psi2_sums or 1) > 1 else ""
        ending = {ROWS: " per-row", None: " psi1"}.get(self.outputs.psi2, "")
        ending += " covariance" * self.outputs.covariance
        form = "uniform" if self.is_uniform else self.form.name.lower()
        return f"{self.spec.label}, {form}, {sizes}{sums}{ending}"


class Formulas:
    """Uses closed forms if the kernel or a mixture close to it has them, and otherwise quadrature.

    A tape is given the `Arguments` and the `Dispatch`. A backward tape is then given the upstream
    `Statistics`, and last any values that a forward tape kept for it.
    """

    kept: list[Node]  # what the backward pass would compute again

    def __init__(self, structure: Structure, rule: RuleSize, orders: dict[str, Order]) -> None:
        self._structure, (points, columns) = structure, structure.Z
        self._twin = functools.partial(Formulas, structure, rule, orders)
        self.graph = graph = Graph(columns, orders)

        def given(*shape: Any) -> Any:
            return None if None in shape else Node(graph, shape)

        is_full = structure.form == Form.FULL_GAUSSIAN
        # In the place of each argument stands the node for it.
        nodes = Arguments(
            kernel=given(),
            spec=given(),
            theta=given(structure.parameters),
            Z=given(points, columns),
            other_Z=given(structure.other_points, columns),
            mean=cast(Any, graph.rows),
            variance=given(N, columns, columns) if is_full else given(N, columns),
            probability=given(N, columns) if structure.form == Form.SPIKE_AND_SLAB else None,
            psi1_weights=given(N, structure.psi1_sums),
            psi2_weights=given(N, structure.psi2_sums),
            is_uniform=given(),
        )
        self._nodes, self._dispatch = cast(Any, nodes), given()
        kind = BoxNodes if structure.is_uniform else InputNodes
        self._rows = kind(graph.rows, self._nodes.variance, self._nodes.probability)
        self._given = [*self._nodes, self._dispatch]
        if structure.outputs.certain:
            self._rows = self._rows._replace(variance=graph.constant([0]).broadcast(N, columns))
        self.method, self.warning, self.nodes = "closed form", "", 0
        self.mixture: Mixture | None = None
        try:
            if rule.is_forced:
                raise NoClosedFormError
            if has_mixtures(structure.spec):
                values = self._by_mixtures(rule)
            else:
                values = self._in_closed_form(structure.spec, self._nodes.theta)
        except NoClosedFormError as error:
            values = self._by_quadrature(rule, str(error))
        self._values = [
            node and (node if node.shape == shape else node.broadcast(*shape))
            for node, shape in zip(values, self._shapes(), strict=True)
        ]
        self._upstream = [node and given(*node.shape) for node in self._values]
        used = in_order(filter(None, self._values))
        self.primitives = [node for node in used if isinstance(node, Primitive)]
        self.evaluates_kernel = self._nodes.kernel in used
        self.forward = functools.cache(self._forward)
        self.backward = functools.cache(self._backward)
        self._gradients = differentiate(
            {node: up for node, up in zip(self._values, self._upstream, strict=True) if node}
        )
        usual = self.backward(USUAL_GRADIENTS, False)
        self.kept = [item for item in usual.items if item in self.forward(False).items]
        self.demand = Demand.of(self.forward(False), usual)
        # Up to `few_rows`, a call is one block with small results, and needs no plan.
        memory = self.demand.in_blocks
        few = min(_FEW_PRODUCTS // (points * columns), BLOCK_BYTES // memory.per_row)
        self.few_rows = min(few, self.demand.most_rows) if memory.fixed < BLOCK_BYTES else 0
        self.kept_memory = memory_of(*(node.shape for node in self.kept))

    def _forward(self, keep: bool) -> Tape:
        """With ``keep``, the statistics are followed by those that are `kept`."""
        return Tape(self._given, [*self._values, *(self.kept if keep else ())])

    def _backward(self, wanted: frozenset[str], has_kept: bool) -> Tape:
        if STATISTICS in wanted:
            return self._fused.single_pass(wanted)
        kept = self.kept if has_kept else ()
        return Tape([*self._given, *self._upstream, *kept], self._vjps(wanted))

    def single_pass(self, wanted: frozenset[str]) -> Tape:
        return Tape([*self._given, *self._upstream], self._vjps(wanted) + self._values)

    @functools.cached_property
    def _fused(self) -> "Formulas":
        """A copy that asks the backend for values and gradients in one call, wherever it can."""
        twin = self._twin()
        for primitive in twin.primitives:
            primitive.fuse()
        return twin

    def batches(self, arguments: Arguments) -> list[tuple[Batch, list[Any]]]:
        """The batches that the backend would be given, in enough detail to plan them."""
        nodes, tape = self._kernel_side
        for name in "Z", "other_Z":  # Points on a device are not fetched just for a plan.
            if isinstance(Z := getattr(arguments, name), DeviceArray):
                arguments = arguments._replace(**{name: cast(Any, np.zeros(Z.shape))})
        with np.errstate(all="ignore"):
            values = tape.on_host(*arguments, None)
        known = dict(zip(nodes, values, strict=True))
        if isinstance(arguments.psi2_weights, np.ndarray):  # A backend may choose a method by them.
            known[self._nodes.psi2_weights] = arguments.psi2_weights
        return [primitive.outline(arguments.rows, known) for primitive in self.primitives]

    @functools.cached_property
    def _kernel_side(self) -> tuple[list[Node], Tape]:
        """The nodes of the primitives' scales, lengthscales and points, and a tape for them."""
        inputs = (node for each in self.primitives for node in each.inputs)
        nodes = [node for node in inputs if node is not self._dispatch and N not in node.shape]
        return nodes, Tape(self._given, nodes)

    def _vjps(self, wanted: frozenset[str]) -> list[Any]:
        nodes = (
            getattr(self._nodes, name) if name in wanted else None for name in Gradients._fields
        )
        zero = self.graph.constant([0])
        return [node and self._gradients.get(node, zero.broadcast(*node.shape)) for node in nodes]

    def _shapes(self) -> Statistics:
        structure, points = self._structure, self._structure.Z[0]
        psi1 = N if structure.outputs.psi1 == ROWS else structure.psi1_sums or 1
        psi2 = N if structure.outputs.psi2 == ROWS else structure.psi2_sums or 1
        return Statistics((N,), (psi1, 1, points), (psi2, points, structure.other_points or points))

    def _reductions(self) -> tuple[Reduction, Reduction]:
        outputs, nodes = self._structure.outputs, self._nodes
        first = Reduction(nodes.psi1_weights, outputs.psi1 == ROWS)
        return first, Reduction(nodes.psi2_weights, outputs.psi2 == ROWS)

    def _by_mixtures(self, rule: RuleSize) -> Statistics:
        """A tightened tolerance is not the user's, so it is relaxed if it needs too many terms."""
        spec, outputs = self._structure.spec, self._structure.outputs
        mixture = Mixture(spec, rule.tolerance, rule.tightening)
        names = " and ".join(dict.fromkeys(name for name, _ in mixture.counts))
        if rule.nodes or rule.degree or outputs.certain:  # At certain inputs quadrature is exact.
            raise NoClosedFormError(names)
        coarser = (Mixture(spec, rule.tolerance, less) for less in reversed(range(rule.tightening)))
        while (values := self._of_mixture(mixture)) is None:
            shorter = next((each for each in coarser if each.counts != mixture.counts), None)
            if shorter is None:
                raise NoClosedFormError(f"so large a product of {names}")
            mixture = shorter
        counts = ", ".join(f"{count} for {name}" for name, count in mixture.counts)
        self.mixture = mixture
        self.method = f"a mixture of RBFs ({counts}), within {mixture.error:.1e} of the variance"
        if mixture.error > rule.tolerance:
            self.warning = (
                f"{names} cannot reach tolerance={rule.tolerance:g} here, so the statistics of "
                f"{spec.label} are those of {self.method}"
            )
        return values

    def _of_mixture(self, mixture: Mixture) -> Statistics | None:
        """Returns None if the mixture has so many terms that quadrature is cheaper."""
        theta = self._nodes.theta
        mixed = theta.apply(
            (mixture.size,),
            mixture.theta,
            vjp=lambda g: [theta.apply(theta.shape, mixture.vjp, to=[g])],
        )
        try:
            if max(map(len, self._terms(mixture.spec))) > _MOST_MIXED_TERMS:
                return None
            return self._in_closed_form(mixture.spec, mixed)
        except ValueError:  # There are too many terms, or too many pairs of them.
            return None

    def _terms(self, spec: Spec) -> list[tuple[Term, ...]]:
        """The terms of the kernel, or of each side of a cross term."""
        sides = spec.parts if self._nodes.other_Z else [spec]
        if self._structure.is_uniform and (periodic := first_periodic(spec)):
            raise NoClosedFormError(f"{periodic.label} under uniform inputs")
        return [terms_of(side, self._structure.form != Form.FULL_GAUSSIAN) for side in sides]

    def _in_closed_form(self, spec: Spec, theta: Node) -> Statistics:
        outputs, nodes, terms = self._structure.outputs, self._nodes, self._terms(spec)
        closed = ClosedForm(self._dispatch, theta, self._rows)
        pairs = Covariances(self._dispatch, closed) if outputs.covariance else closed
        Zs, (of_psi1, of_psi2) = (nodes.Z, nodes.other_Z or nodes.Z), self._reductions()
        psi0 = None
        if outputs.psi0:
            psi0 = (
                double_integral(self._dispatch, closed, terms[0])
                if outputs.doubled
                else closed.diagonal(spec)
            )
        return Statistics(
            psi0,
            outputs.psi1 and closed.expect(ONE, terms[0], Zs, of_psi1),
            outputs.psi2 and pairs.expect(terms[0], terms[-1], Zs, of_psi2),
        )

    def _by_quadrature(self, rule: RuleSize, reason: str) -> Statistics:
        spec, outputs, nodes = self._structure.spec, self._structure.outputs, self._nodes
        Zs, size = list(filter(None, (nodes.Z, nodes.other_Z))), None if outputs.certain else rule
        rows = Quadrature(
            nodes.kernel, nodes.theta, Zs, self._rows, spec, self._structure.form, size
        )
        (of_psi1, of_psi2), psi2 = self._reductions(), None
        rows.is_doubled = outputs.doubled
        if outputs.psi2 and outputs.certain:
            values = rows.statistic(PSI1).reshape(N, nodes.Z.shape[0])
            psi2 = of_psi2.contract("ni,nj->ij", values, values)
        elif outputs.psi2:
            rows.is_centred = outputs.covariance
            psi2 = of_psi2.apply(rows.statistic(PSI2))
        if not outputs.certain:
            self.method, self.nodes = rows.method, rows.rule.size
            fewer = "" if rule.nodes or rule.degree else ", or fewer where the inputs are narrow"
            self.warning = (
                f"{reason} has no closed-form psi-statistics, so those of {spec.label} are "
                f"approximated by quadrature, with {rows.method}{fewer}. PSICOMP(nodes=...) sets "
                "the number of nodes, and PSICOMP.quadrature_error estimates the error"
            )
        return Statistics(
            rows.statistic(PSI0) if outputs.psi0 else None,
            outputs.psi1 and of_psi1.apply(rows.statistic(PSI1)),
            psi2 if not psi2 or nodes.other_Z else (psi2 + psi2.T) * 0.5,
        )
