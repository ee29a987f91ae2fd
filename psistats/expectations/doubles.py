"""A kernel's double integral: E k(x, x'), where x and x' are independent draws of one input."""

import functools
import operator

from psistats.expectations.boxes import double_mean
from psistats.expectations.graph import N, Node
from psistats.expectations.operands import PER_ROW, BoxNodes, InputNodes, lengths, look_up, scales
from psistats.expectations.pairs import ONE, ClosedForm
from psistats.expectations.terms import Constant, Disjoint, LinearTerm, Sum, Term


def double_integral(dispatch: Node, form: ClosedForm, terms: Sum) -> Node:
    """Returns (N or 1,). The inputs are Gaussian or uniform."""
    theta, rows, graph = form.theta, form.rows, form.graph
    columns = rows.mean.shape[1]
    # A stationary kernel sees only x - x'. For a Gaussian that has mean 0 and twice the covariance.
    zeros, origin = graph.constant([0.0]).broadcast(N, columns), graph.constant([[0.0] * columns])
    difference = ClosedForm(dispatch, theta, InputNodes(zeros, rows.variance * 2.0, None))

    def of_sum(some: Sum) -> Node:
        return functools.reduce(operator.add, map(of_term, some), graph.constant([0.0]))

    def of_term(term: Term) -> Node:
        if isinstance(term, Disjoint):
            return functools.reduce(operator.mul, map(of_sum, term.factors))
        scale, read = scales(theta, [term.scale]), sorted(term.columns)
        if type(term) is Constant:
            return scale
        if type(term) is LinearTerm:
            variances = look_up(theta, [dict(term.parameters)[column] for column in read])
            return graph.einsum("nq,q->n", rows.means(read) * rows.means(read), variances) * scale
        if isinstance(rows, BoxNodes):
            return double_mean(rows, read, lengths(theta, [term], columns).reshape(columns)) * scale
        return difference.sums(ONE, (term,), (origin, origin), PER_ROW).reshape(N)

    return of_sum(terms)
