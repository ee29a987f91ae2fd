"""A kernel as a sum of terms that have closed forms. Terms hold positions in theta, not values."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from psistats.covariances.base import MOST_LEAVES, Product, Spec
from psistats.covariances.kernels import RBF, Bias, Linear, StdPeriodic, White

MOST_TERMS = 1024
_MOST_HARMONICS = 512
_FEW_TERMS = 8  # up to which a product is faster multiplied out than taken row by row

Slots = tuple[int, ...]  # the scale is the product of these entries of theta
ByColumn = tuple[tuple[int, int], ...]  # pairs of a column and the slot of its parameter
Columns = frozenset[int]


class NoClosedFormError(Exception):
    """The message names the term that has no closed form."""


@dataclass(frozen=True)
class Term:
    """``scale``, times a function of the columns in ``parameters``."""

    scale: Slots = ()
    parameters: ByColumn = ()

    @property
    def columns(self) -> Columns:
        return frozenset(column for column, _ in self.parameters)

    def split(self, cells: Sequence[Columns]) -> list[list["Sum"]]:
        """A sum of products whose factors each lie in one of the cells, or in none of them."""
        return [[(self,)]]

    def _pieces(self, cells: Sequence[Columns]) -> list[Any]:
        cut = [tuple(each for each in self.parameters if each[0] in cell) for cell in cells]
        rest = tuple(each for each in self.parameters if not any(each in part for part in cut))
        return [replace(self, parameters=part) for part in (*cut, rest) if part]


Sum = tuple[Term, ...]


class Constant(Term):
    """The term of a `Bias`, which has only a scale."""


class RbfProduct(Term):
    """A product of RBFs, which is one RBF. A column has a lengthscale for each that reads it."""

    def split(self, cells: Sequence[Columns]) -> list[list[Sum]]:
        first, *others = self._pieces(cells)
        return [[(first,), *((replace(piece, scale=()),) for piece in others)]]


class LinearTerm(Term):
    """The sum over its columns of variance × x × z."""

    def split(self, cells: Sequence[Columns]) -> list[list[Sum]]:
        return [[(piece,)] for piece in self._pieces(cells)]


@dataclass(frozen=True)
class PeriodicTerm(Term):
    """A Fourier series in one column, whose parameter is its period."""

    length: int = 0  # the slot of its lengthscale
    harmonics: int = 0


@dataclass(frozen=True)
class Disjoint(Term):
    """A product of sums on disjoint columns of independent inputs. Its factors hold its scale."""

    factors: tuple[Sum, ...] = ()

    @property
    def columns(self) -> Columns:
        return columns_of(itertools.chain(*self.factors))

    def split(self, cells: Sequence[Columns]) -> list[list[Sum]]:
        options = [split(factor, cells) for factor in self.factors]
        _require_few(math.prod(map(len, options)))
        return [list(itertools.chain(*choice)) for choice in itertools.product(*options)]


def _by_column(spec: Spec, slots: range) -> ByColumn:
    return tuple(sorted(zip(spec.dims, itertools.cycle(slots))))


def _periodic_terms(spec: Spec) -> Sum:
    if spec.order > _MOST_HARMONICS:
        raise NoClosedFormError(f"{spec.label} at a lengthscale below 0.01")
    pairs = zip(_by_column(spec, spec.slots[1]), _by_column(spec, spec.slots[2]), strict=True)
    first, *others = (
        PeriodicTerm((), (period,), length, spec.order) for period, (_, length) in pairs
    )
    return product_of([(each,) for each in (replace(first, scale=tuple(spec.slots[0])), *others)])


# The keys are exact families: a subclass that changes the formula must not get a closed form.
# White noise is 0 away from the diagonal, and psi0 is found from the kernel itself.
LEAF_TERMS: dict[type, Callable[[Spec], Sum]] = {
    RBF: lambda spec: (RbfProduct(tuple(spec.slots[0]), _by_column(spec, spec.slots[1])),),
    Linear: lambda spec: (LinearTerm((), _by_column(spec, spec.slots[0])),),
    Bias: lambda spec: (Constant(tuple(spec.slots[0])),),
    White: lambda spec: (),
    StdPeriodic: _periodic_terms,
}


def terms_of(spec: Spec, are_independent: bool) -> Sum:
    """Raises `NoClosedFormError` if the kernel has no such form, for these inputs."""
    for leaf in _leaves(spec):
        if leaf.family not in LEAF_TERMS:
            raise NoClosedFormError(leaf.label)
        if leaf.family is StdPeriodic and not are_independent:
            raise NoClosedFormError(f"{leaf.label} under correlated inputs")
    if spec.family is Product:
        return _product_terms(spec, are_independent)
    if not spec.parts:
        return _leaf_terms(spec)
    terms: Sum = ()
    for part in spec.parts:
        terms += terms_of(part, are_independent)
        _require_few(len(terms))
    return terms


def first_periodic(spec: Spec) -> Spec | None:
    return next((leaf for leaf in _leaves(spec) if leaf.family is StdPeriodic), None)


def columns_of(terms: Iterable[Term]) -> Columns:
    return frozenset().union(*(term.columns for term in terms))


def split(terms: Sum, cells: Sequence[Columns]) -> list[list[Sum]]:
    """`Term.split` for a sum, which stays whole if it can."""
    columns = columns_of(terms)
    if all(columns <= cell or columns.isdisjoint(cell) for cell in cells):
        return [[terms]]
    return [product for term in terms for product in term.split(cells)]


def product_of(factors: Sequence[Sum]) -> Sum:
    """Multiplies sums that read disjoint columns."""
    if len(factors) > 1:
        return (Disjoint(factors=tuple(factors)),) if all(factors) else ()
    return factors[0] if factors else (Constant(),)


def _product_terms(spec: Spec, are_independent: bool) -> Sum:
    groups: list[tuple[Columns, list[Spec]]] = []  # of the parts that share columns
    for part in spec.parts if are_independent and _count(spec) > _FEW_TERMS else ():
        own = part.columns
        met = {columns: parts for columns, parts in groups if columns & own}
        groups = [(columns, parts) for columns, parts in groups if columns not in met]
        groups.append((own.union(*met), [*itertools.chain(*met.values()), part]))
    if len(groups) > 1:
        factors = (
            spec._replace(parts=tuple(parts)) if len(parts) > 1 else parts[0] for _, parts in groups
        )
        return product_of([terms_of(factor, True) for factor in factors])
    _require_few(_count(spec))
    products = (_multiply(leaves, are_independent) for leaves in _multiply_out(spec))
    return tuple(itertools.chain(*products))


def _multiply(leaves: Sequence[Spec], are_independent: bool) -> Sum:
    sums = [_leaf_terms(leaf) for leaf in leaves]
    terms = [each for term in itertools.chain(*sums) for each in _factors(term)]
    scale = tuple(slot for term in terms for slot in term.scale)
    lengths = [each for term in terms if type(term) is RbfProduct for each in term.parameters]
    factors = [term for term in terms if type(term) not in (Constant, RbfProduct)]
    factors += [RbfProduct((), tuple(sorted(lengths)))] if lengths else []
    label = " * ".join(leaf.label for leaf in leaves)
    if len(factors) > 1 and not are_independent:
        raise NoClosedFormError(f"{label} under correlated inputs")
    if len(columns_of(factors)) < sum(len(factor.columns) for factor in factors):
        raise NoClosedFormError(f"{label} on shared dimensions")
    first, *others = factors or [Constant()]
    scaled = [replace(first, scale=scale), *(replace(each, scale=()) for each in others)]
    return product_of([(each,) for each in scaled]) if all(sums) else ()


@functools.lru_cache(maxsize=MOST_LEAVES)
def _leaf_terms(leaf: Spec) -> Sum:
    """A product that is multiplied out asks for these once for each of its terms."""
    return LEAF_TERMS[leaf.family](leaf)


def _factors(term: Term) -> Sum:
    """Returns the factors of a leaf's term, each of which is a single term."""
    return tuple(itertools.chain(*term.factors)) if isinstance(term, Disjoint) else (term,)


def _leaves(spec: Spec) -> list[Spec]:
    return [leaf for part in spec.parts for leaf in _leaves(part)] if spec.parts else [spec]


def _count(spec: Spec) -> int:
    """Counts the terms that `_multiply_out` would give."""
    return (math.prod if spec.family is Product else sum)(map(_count, spec.parts)) or 1


def _multiply_out(spec: Spec) -> list[tuple[Spec, ...]]:
    parts = [_multiply_out(part) for part in spec.parts]
    if spec.family is Product:
        return [tuple(itertools.chain(*choice)) for choice in itertools.product(*parts)]
    return list(itertools.chain(*parts)) or [(spec,)]


def _require_few(count: int) -> None:
    if count > MOST_TERMS:
        raise ValueError(
            f"the kernel multiplies out to at least {count} terms, and the limit is {MOST_TERMS}. "
            "Only factors on disjoint dimensions of independent inputs need no multiplying out"
        )
