"""Closed forms: a table of rules for E[left(x, z_i) right(x, z_j)], by the kinds of the two terms.

Each gives (K or N, I, J), or something that broadcasts to it, and serves both orders of its pair.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from psistats.covariances.base import Product, Spec
from psistats.covariances.kernels import Linear
from psistats.expectations.boxes import tilted_means
from psistats.expectations.graph import N, Node
from psistats.expectations.harmonics import Column, Series, products
from psistats.expectations.operands import (
    PER_ROW,
    BoxNodes,
    InputNodes,
    Reduction,
    lengths,
    look_up,
    scales,
)
from psistats.expectations.primitive import Primitive
from psistats.expectations.terms import (
    Constant,
    Disjoint,
    LinearTerm,
    PeriodicTerm,
    RbfProduct,
    Sum,
    Term,
    columns_of,
    product_of,
)
from psistats.expectations.tilt import mixing_weights, tilts

MOST_PAIRS = 5000
ONE: Sum = (Constant(),)


@dataclass(frozen=True)
class Rbfs(Term):
    """All the RBFs of a sum, which a backend takes together."""

    terms: Sum = ()

    @property
    def columns(self) -> frozenset[int]:
        return columns_of(self.terms)


class Side(NamedTuple):
    term: Any
    Z: Node


class ClosedForm:
    """Builds the expectations of one program."""

    is_covariance = False

    def __init__(self, dispatch: Node, theta: Node, rows: InputNodes) -> None:
        self.theta, self.rows, self.graph, self.rules = theta, rows, theta.graph, RULES
        # There is one primitive for each set of rows.
        self.primitive = functools.cache(functools.partial(Primitive, dispatch, self.is_covariance))

    def diagonal(self, spec: Spec) -> Node:
        """E k(x, x), (N or 1,). In a closed form the factors of a product are independent."""
        if spec.parts:
            combine = operator.mul if spec.family is Product else operator.add
            return functools.reduce(combine, map(self.diagonal, spec.parts))
        if spec.family is not Linear:
            return look_up(self.theta, spec.slots[0])
        mean, slots = self.rows.means(spec.dims), itertools.cycle(spec.slots[0])
        variances = look_up(self.theta, [next(slots) for _ in spec.dims])
        return self.graph.einsum("nq,q->n", mean * mean + self.rows.variances(spec.dims), variances)

    def expect(self, left: Sum, right: Sum, Zs: tuple[Node, Node], reduction: Reduction) -> Node:
        """Returns E[left(x, Zs[0])ᵀ right(x, Zs[1])]. A square is exactly symmetric."""
        # Counting the pairs takes a small part of the time that building them would.
        if any(itertools.islice(_all_pairs(left, right, Zs), MOST_PAIRS, None)):
            raise ValueError(f"the kernel has over {MOST_PAIRS} pairs of terms, which is the limit")
        return self.sums(left, right, Zs, reduction)

    def sums(self, left: Sum, right: Sum, Zs: tuple[Node, Node], reduction: Reduction) -> Node:
        """Does the work of `expect`, without counting the pairs again."""
        pairs, is_square = _pairs_of_sides(left, right, Zs)
        if not is_square:
            return self.total(self.pair(*each, reduction) for each in pairs)
        # The backend makes its square symmetric. The rest is H + Hᵀ, with half of each square in H.
        whole, half = [], []
        for first, second in pairs:
            value = self.pair(first, second, reduction)
            if first is second and type(first.term) is Rbfs:
                whole.append(value)
            else:
                half.append(value * 0.5 if first is second else value)
        return self.total([*whole, *([(summed := self.total(half)) + summed.T] if half else [])])

    def pair(self, left: Side, right: Side, reduction: Reduction) -> Node:
        if kinds := _kinds_of(left, right):
            return self.rules[kinds](self, left, right, reduction)
        return self.pair(right, left, reduction).T

    def total(self, nodes: Iterable[Node]) -> Node:
        ordered = _smallest_first(nodes)
        return functools.reduce(operator.add, ordered) if ordered else self.graph.constant([[[0]]])

    def rbfs(self, left: Side | None, right: Side, reduction: Reduction, rows: Any = None) -> Node:
        primitive = self.primitive(rows or self.rows)
        left_sum = primitive.rbf_sum(self.theta, left.term.terms, left.Z) if left else None
        right_sum = primitive.rbf_sum(self.theta, right.term.terms, right.Z)
        return primitive.expect(left_sum, right_sum, reduction)

    def coefficients(self, side: Side, columns: list[int]) -> Node:
        """Returns the (M, columns) coefficients of x in a linear term, at each inducing point."""
        term, slots = side.term, dict(side.term.parameters)
        variances = look_up(self.theta, [slots[column] for column in columns])
        scaled = variances * scales(self.theta, [term.scale]) if term.scale else variances
        return side.Z.take(columns) * scaled

    def scaled(self, value: Node, constant: Term) -> Node:
        return value * scales(self.theta, [constant.scale]) if constant.scale else value


def _smallest_first(nodes: Iterable[Node]) -> list[Node]:
    """Combining them in this order saves passes over the large ones."""
    return sorted(nodes, key=lambda node: sum(size != 1 for size in node.shape))


def _sides(terms: Sum, Z: Node) -> list[Side]:
    rbfs = tuple(term for term in terms if type(term) is RbfProduct)
    others = [term for term in terms if type(term) is not RbfProduct]
    return [Side(term, Z) for term in ([Rbfs(terms=rbfs)] if rbfs else []) + others]


def _pairs_of_sides(
    left: Sum, right: Sum, Zs: tuple[Node, Node]
) -> tuple[Iterator[tuple[Side, Side]], bool]:
    """Returns the pairs, and whether both sums are equal. If so, each pair comes only once."""
    lefts, rights = _sides(left, Zs[0]), _sides(right, Zs[1])
    if lefts == rights:
        return itertools.combinations_with_replacement(lefts, 2), True
    return itertools.product(lefts, rights), False


def _all_pairs(left: Sum, right: Sum, Zs: tuple[Node, Node]) -> Iterator[tuple[Side, Side]]:
    """Every pair that `ClosedForm.sums` would build, with those within products."""
    for pair in _pairs_of_sides(left, right, Zs)[0]:
        first, second = pair if _kinds_of(*pair) else pair[::-1]
        yield first, second
        if _kinds_of(first, second) == (Disjoint, Term):
            for factors in itertools.chain.from_iterable(paired_factors(first.term, second.term)):
                yield from _all_pairs(*factors, (first.Z, second.Z))


def _kinds_of(left: Side, right: Side) -> tuple[type, type] | None:
    """The pair's key in a table of rules, or None if it has one only in its other order."""
    kind = type(left.term)
    key = next((each for each in [(kind, type(right.term)), (kind, Term)] if each in RULES), None)
    # The rules of a periodic term are for partners that read no other column.
    if key and kind is PeriodicTerm and right.term.columns - left.term.columns:
        return Disjoint, Term
    return key


def _constant_constant(form: ClosedForm, left: Side, right: Side, reduction: Reduction) -> Node:
    ones = reduction.apply(form.graph.constant([[[1]]]))
    return form.scaled(form.scaled(ones, left.term), right.term)


def _constant_rbfs(form: ClosedForm, left: Side, right: Side, reduction: Reduction) -> Node:
    return form.scaled(form.rbfs(None, right, reduction), left.term)


def _constant_linear(form: ClosedForm, left: Side, right: Side, reduction: Reduction) -> Node:
    columns = sorted(right.term.columns)
    matrix = form.coefficients(right, columns)
    value = reduction.contract("jq,nq->j", matrix, form.rows.means(columns))
    return form.scaled(value.reshape(value.shape[0], 1, value.shape[1]), left.term)


def _linear_linear(form: ClosedForm, left: Side, right: Side, reduction: Reduction) -> Node:
    """Two linear terms need only E[x xᵀ] = mean meanᵀ + covariance."""
    rows, down, across = form.rows, sorted(left.term.columns), sorted(right.term.columns)
    matrices = form.coefficients(left, down), form.coefficients(right, across)
    value = reduction.contract("iq,jr,nq,nr->ij", *matrices, rows.means(down), rows.means(across))
    return form.total([value, *linear_covariances(form, left, right, reduction)])


def linear_covariances(
    form: ClosedForm, left: Side, right: Side, reduction: Reduction
) -> list[Node]:
    """The covariance of two linear terms, or nothing if they are independent."""
    rows, down, across = form.rows, sorted(left.term.columns), sorted(right.term.columns)
    if rows.are_correlated:
        matrices = form.coefficients(left, down), form.coefficients(right, across)
        return [reduction.contract("iq,jr,nqr->ij", *matrices, rows.covariances(down, across))]
    if shared := sorted({*down} & {*across}):
        matrices = form.coefficients(left, shared), form.coefficients(right, shared)
        return [reduction.contract("iq,jq,nq->ij", *matrices, rows.variances(shared))]
    return []


def rbfs_linear(
    form: ClosedForm, left: Side, right: Side, reduction: Reduction, centred: bool = False
) -> Node:
    """With ``centred`` the linear term is of x - E x, which gives the pair's covariance."""
    einsum, (points, size), values = form.graph.einsum, left.Z.shape, []
    for term in left.term.terms:
        rbf, length = Side(Rbfs(terms=(term,)), left.Z), lengths(form.theta, [term], size)
        seen, read = sorted(term.columns), sorted(right.term.columns)
        if isinstance(form.rows, BoxNodes):
            if means := tilted_means(form.rows, read, seen, length.reshape(size), left.Z, centred):
                moments = form.rbfs(None, rbf, PER_ROW).T * means
                values.append(
                    reduction.contract("niq,jq->ij", moments, form.coefficients(right, read))
                )
            continue
        for tilt in tilts(form.rows, read, seen, length.reshape(size), left.Z, centred):
            if reduction.per_row:
                psi1 = form.rbfs(None, rbf, reduction, tilt.rows).T
                moments = psi1 * einsum("nqc,iqc->niq", tilt.coefficients, tilt.basis)
            else:
                features = tilt.coefficients.reshape(N, len(tilt.columns) * tilt.basis.shape[2])
                sums = reduction.weights.shape[1] if reduction.weights else 1
                if reduction.weights:
                    features = einsum("nk,nf->nkf", reduction.weights, features)
                weights = features.reshape(N, sums * features.shape[-1])
                psi1 = form.rbfs(None, rbf, Reduction(weights, per_row=False), tilt.rows)
                psi1 = psi1.reshape(sums, *tilt.basis.shape[1:], points)
                moments = einsum("kqci,iqc->kiq", psi1, tilt.basis)
            values.append(einsum("kiq,jq->kij", moments, form.coefficients(right, tilt.columns)))
    return form.total(values)


def _by_factors(form: ClosedForm, left: Side, right: Side, reduction: Reduction) -> Node:
    """Factors on disjoint columns are independent, so their expectations multiply row by row."""
    values = []
    for pairs in paired_factors(left.term, right.term):
        factors = (form.sums(*pair, (left.Z, right.Z), PER_ROW) for pair in pairs)
        values.append(functools.reduce(operator.mul, _smallest_first(factors)))
    return reduction.apply(form.total(values))


def paired_factors(left: Any, right: Any) -> Iterator[list[tuple[Sum, Sum]]]:
    """Their product as a sum of products, in which each pair of sums has its own columns."""
    factors = left.factors if type(left) is Disjoint else ((left,),)
    cells, read = [columns_of(factor) for factor in factors], left.columns
    for term in right.terms if type(right) is Rbfs else [right]:
        for product in term.split(cells):
            pieces = [(piece, columns_of(piece)) for piece in product]
            partners = ([piece for piece, own in pieces if own & cell] for cell in cells)
            pairs = list(zip(factors, map(product_of, partners), strict=True))
            yield pairs + [(ONE, piece) for piece, own in pieces if own.isdisjoint(read)]


def series_of(form: ClosedForm, side: Side) -> tuple[Series, Column]:
    """Returns a periodic term's Fourier series, and the column of the inputs that it reads."""
    x = Column.of(form.rows, min(side.term.columns), side.Z)
    return Series(form.theta, side.term, x, side.Z), x


def _periodic_constant(form: ClosedForm, left: Side, right: Side, reduction: Reduction) -> Node:
    series, x = series_of(form, left)
    value = reduction.contract("if,nf->i", series.coefficients, x.average(series.waves))
    return form.scaled(value.reshape(*value.shape, 1), right.term)


def _periodic_periodic(form: ClosedForm, left: Side, right: Side, reduction: Reduction) -> Node:
    series, x = series_of(form, left)
    other = Series(form.theta, right.term, x, right.Z)
    if replace(left.term, scale=()) == replace(right.term, scale=()):
        values, weights = series.on_circle(x)
        return reduction.contract("ip,jp,np->ij", values, other.on_circle(x)[0], weights)
    means = products(series.waves, other.waves, x)
    return reduction.contract("if,jg,nfg->ij", series.coefficients, other.coefficients, means)


def _periodic_linear(form: ClosedForm, left: Side, right: Side, reduction: Reduction) -> Node:
    """By Stein's lemma, E[x wave] = mean E wave + variance E wave'. The spike contributes 0."""
    (series, x), columns = series_of(form, left), list(left.term.columns)
    means = series.waves.average(x.mean, x.variance) * form.rows.mean.take(columns)
    means += series.waves.average_derivative(x.mean, x.variance) * x.variance
    linear = form.coefficients(right, columns).reshape(right.Z.shape[0])
    weighted = means * x.probability if x.probability else means
    return reduction.contract("if,j,nf->ij", series.coefficients, linear, weighted)


def _periodic_rbfs(form: ClosedForm, left: Side, right: Side, reduction: Reduction) -> Node:
    """An RBF tilts the slab into another Gaussian, over which the waves are averaged."""
    series, x = series_of(form, left)
    (column,), (points, size), values = left.term.columns, right.Z.shape, []
    for term in right.term.terms:
        rbf, slab = Side(Rbfs(terms=(term,)), right.Z), form.rows._replace(probability=None)
        psi1 = form.rbfs(None, rbf, PER_ROW, slab).T
        length = lengths(form.theta, [term], size).reshape(size).take([column])
        of_mean, of_z = mixing_weights(x.variance, length)
        mean = (of_mean * x.mean + of_z * x.points(right.Z, column).T).reshape(N, points, 1)
        means = series.waves.average(mean, (of_mean * x.variance).reshape(N, 1, 1))
        if x.probability:
            psi1 *= x.probability.reshape(N, 1, 1)
            of_spike = form.rbfs(None, rbf, PER_ROW).T + psi1 * -1.0
            values.append(of_spike * x.at_spike(series.waves))
        values.append(psi1 * means)
    return reduction.contract("if,njf->ij", series.coefficients, form.total(values))


RULES: dict[tuple[type, type], Callable[[Any, Side, Side, Reduction], Node]] = {
    (Constant, Constant): _constant_constant,
    (Constant, Rbfs): _constant_rbfs,
    (Constant, LinearTerm): _constant_linear,
    (Rbfs, Rbfs): ClosedForm.rbfs,
    (Rbfs, LinearTerm): rbfs_linear,
    (LinearTerm, LinearTerm): _linear_linear,
    (PeriodicTerm, Constant): _periodic_constant,
    (PeriodicTerm, PeriodicTerm): _periodic_periodic,
    (PeriodicTerm, LinearTerm): _periodic_linear,
    (PeriodicTerm, Rbfs): _periodic_rbfs,
    (Disjoint, Term): _by_factors,
}
