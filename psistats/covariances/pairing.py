"""Splits the expectation of a product of two terms into factors on independent columns."""

import itertools

from psistats.covariances.factors import Factor, Independent, LinearLinear, RbfRbf, Transposed
from psistats.covariances.linear import LinearNode
from psistats.covariances.terms import Envelope, Term
from psistats.covariances.tilted import RbfLinear


def pair_up(left: Term, right: Term) -> list[Factor]:
    """Factors whose sum is E[left(x, z_i) right(x, z_j)], at unit scale."""
    if _is_tangled(left, right) or _is_tangled(right, left):
        # A one-dimensional linear kernel meets at most one piece of the other term.
        pieces = itertools.product(_by_dimension(left), _by_dimension(right))
        return [_factorise(*piece) for piece in pieces]
    return [_factorise(left, right)]


def _overlap(first: LinearNode, second: LinearNode) -> bool:
    return not set(first.dims.tolist()).isdisjoint(second.dims.tolist())


def _is_tangled(term: Term, other: Term) -> bool:
    """Whether a linear kernel of ``term`` shares columns with two pieces of ``other``."""
    for linear in term.linears:
        met = sum(_overlap(linear, partner) for partner in other.linears)
        if other.envelope and other.envelope.columns.intersection(linear.dims.tolist()):
            met += 1
        if met > 1:
            return True
    return False


def _by_dimension(term: Term) -> list[Term]:
    choices = itertools.product(*(linear.by_dimension() for linear in term.linears))
    return [Term(term.scalars, term.envelope, linears) for linears in choices]


def _factorise(left: Term, right: Term) -> Factor:
    parts: list[Factor] = []
    unmatched = [list(left.linears), list(right.linears)]
    for first, second in itertools.product(left.linears, right.linears):
        # Two lone linear kernels always pair up, as correlated inputs tie all columns together.
        if _overlap(first, second) or (
            len(left.linears) == len(right.linears) == 1 and not (left.envelope or right.envelope)
        ):
            parts.append(LinearLinear(first, second))
            unmatched[0].remove(first)
            unmatched[1].remove(second)

    envelopes = [left.envelope, right.envelope]
    for side, term in enumerate((left, right)):
        for linear in unmatched[side]:
            is_alone = term.envelope is None and len(term.linears) == 1
            taken, envelopes[1 - side] = _share_out(envelopes[1 - side], linear, is_alone)
            part = RbfLinear(taken, linear) if taken else LinearLinear(None, linear)
            parts.append(part if side == 1 else Transposed(part))

    if envelopes[1]:
        parts.append(RbfRbf(envelopes[0], envelopes[1]))
    elif envelopes[0]:
        parts.append(Transposed(RbfRbf(None, envelopes[0])))
    return parts[0] if len(parts) == 1 else Independent(parts)


def _share_out(
    envelope: Envelope | None, linear: LinearNode, take_all: bool
) -> tuple[Envelope | None, Envelope | None]:
    """The part of an envelope that goes with a linear kernel, and the part that is left."""
    if envelope is None or take_all:
        return envelope, None
    columns = set(linear.dims.tolist())
    return envelope.within(columns), envelope.within(envelope.columns - columns)
