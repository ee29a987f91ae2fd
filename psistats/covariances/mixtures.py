"""Stands a positive mixture of RBFs in for each Matérn or rational quadratic part of a kernel.

A mixture is a kernel too, so its statistics are consistent, and the largest difference between the
two kernels bounds that of their expectations, whatever the inputs.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.covariances.base import Kernel, Leaf, Product, Spec, Sum
from psistats.covariances.kernels import RBF
from psistats.covariances.mixing_rules import MIXING_RULES, MixingRule


class _Place(NamedTuple):
    """One leaf's parameters."""

    given: Spec
    rule: MixingRule | None


class Mixture:
    """For one structure. Its `spec` and `theta` are those that its `kernel` flattens to."""

    def __init__(self, given: Spec, tolerance: float, tightening: int = 0) -> None:
        self._rough_share = 3.0**-tightening
        self._places: list[_Place] = []
        self.size = 0
        self.spec, self.error = self._replace(given, tolerance)
        self.counts = [(each.given.name, each.rule.terms) for each in self._places if each.rule]

    def theta(self, theta: Array) -> Array:
        """The mixture's parameters, from the given kernel's."""
        return np.concatenate([_mixed(*each, theta).ravel() for each in self._places])

    def vjp(self, theta: Array, dmixed: Array) -> Array:
        """The gradient for the given kernel's parameters, from that for the mixture's."""
        gradients: list[Any] = []
        end = 0
        for given, rule in self._places:
            if not rule:
                gradients.append(dmixed[end : (end := end + given.edges[-1] - given.edges[0])])
                continue
            scales, shape = _split(given, theta)
            dterms = dmixed[end : (end := end + rule.terms * len(scales))].reshape(rule.terms, -1)
            gradients.append(np.sum(dterms * _by_scale(rule.factors(*shape), scales), axis=0))
            if len(shape):
                gradients.append([np.vdot(dterms * scales, _by_scale(rule.slopes(*shape), scales))])
        return np.concatenate(gradients)

    def kernel(self, kernel: Kernel, theta: Array) -> Kernel:
        """The mixture for a kernel of the given structure, with these parameters."""
        places = iter(self._places)

        def replace(leaf: Leaf) -> Kernel:
            given, rule = place = next(places)
            if not rule:
                return leaf
            terms, template = _mixed(*place, theta), RBF(active_dims=list(given.dims))
            template._foreign_name = "RBF"  # its values have been checked, or must not be
            template.lengthscale = terms[0, 1:] if terms.shape[1] > 2 else 1.0
            return Sum(*(template.refilled(iter(term)) for term in terms.tolist()))

        return kernel.walk(replace, lambda old, parts: type(old)(*parts))

    def _replace(self, given: Spec, tolerance: float) -> tuple[Spec, float]:
        """With its error, as a fraction of its variance."""
        if given.parts:
            # Relative errors add up in a product.
            factors = sum(map(has_mixtures, given.parts)) if given.family is Product else 1
            found = [self._replace(part, tolerance / max(1, factors)) for part in given.parts]
            parts, errors = zip(*found, strict=True)
            return given._replace(parts=parts), (sum if given.family is Product else max)(errors)
        choose = MIXING_RULES.get(given.family)
        tolerance *= self._rough_share if getattr(given.family, "roughness", None) else 1
        rule, sizes = choose and choose(given.order, tolerance), list(map(len, given.slots))
        self._places.append(_Place(given, rule))
        if not rule:
            return given._replace(edges=self._edges(sizes)), 0.0
        terms = [
            Spec(RBF, given.name, given.dims, self._edges(sizes[:2])) for _ in range(rule.terms)
        ]
        return Spec(Sum, "+", parts=tuple(terms)), rule.error

    def _edges(self, sizes: list[int]) -> tuple[int, ...]:
        edges = tuple(itertools.accumulate(sizes, initial=self.size))
        self.size = edges[-1]
        return edges


def has_mixtures(spec: Spec) -> bool:
    return spec.family in MIXING_RULES or any(map(has_mixtures, spec.parts))


def finer_tolerances(finest: float, tolerance: float) -> Iterator[float]:
    """Those to try below ``tolerance``, finest first, as a fine product may have too many terms."""
    while finest < 0.99 * tolerance:  # so that rounding cannot repeat the tolerance itself
        yield finest
        finest *= 10


def _split(given: Spec, theta: Array) -> tuple[Array, Array]:
    """The variance with the lengthscales, and any parameter of the kernel's shape."""
    return theta[given.edges[0] : given.edges[2]], theta[given.edges[2] : given.edges[-1]]


def _mixed(given: Spec, rule: MixingRule | None, theta: Array) -> Array:
    """With a rule, a line for each RBF."""
    if not rule:
        return theta[given.edges[0] : given.edges[-1]]
    scales, shape = _split(given, theta)
    return scales * _by_scale(rule.factors(*shape), scales)


def _by_scale(factors: Array, scales: Array) -> Array:
    """(J, 2) with its second column repeated for each lengthscale."""
    return factors[:, np.minimum(np.arange(len(scales)), 1)]
