"""Replaces each Matérn or rational quadratic part of a kernel by a positive mixture of RBFs.

A mixture is a kernel too, so its statistics are consistent, and the largest difference between the
two kernels bounds that of their expectations, whatever the inputs.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.covariances.base import Kernel, Leaf, Product, Spec, Sum, unchecked_leaf
from psistats.covariances.kernels import RBF
from psistats.covariances.mixing_rules import MIXING_RULES, MixingRule


class _MixedLeaf(NamedTuple):
    given: Spec
    rule: MixingRule | None  # None keeps the leaf as it is

    def theta(self, theta: Array) -> Array:
        """Returns its new parameters: with a rule, the variance and lengthscales of each RBF."""
        if not self.rule:
            return theta[self.given.edges[0] : self.given.edges[-1]]
        scales, shape = _split(self.given, theta)
        return scales * _by_scale(self.rule.factors(*shape), scales)


class Mixture:
    """The approximation of kernels of the ``given`` structure. ``spec`` is its own structure."""

    def __init__(self, given: Spec, tolerance: float, tightening: int = 0) -> None:
        self._rough_share = 3.0**-tightening
        self._leaves: list[_MixedLeaf] = []
        self.size = 0  # of its theta
        self.spec, self.error = self._mix(given, tolerance)
        self.counts = [(each.given.name, each.rule.terms) for each in self._leaves if each.rule]

    def theta(self, theta: Array) -> Array:
        """The mixture's parameters, from the given kernel's."""
        return np.concatenate([each.theta(theta).ravel() for each in self._leaves])

    def vjp(self, theta: Array, dmixed: Array) -> Array:
        """The gradient for the given kernel's parameters, from that for the mixture's."""
        gradients: list[Any] = []
        start = 0
        for leaf in self._leaves:
            edges, rule = leaf.given.edges, leaf.rule
            size = rule.terms * (edges[2] - edges[0]) if rule else edges[-1] - edges[0]
            dleaf, start = dmixed[start : start + size], start + size
            if not rule:
                gradients.append(dleaf)
                continue
            (scales, shape), dterms = _split(leaf.given, theta), dleaf.reshape(rule.terms, -1)
            gradients.append(np.sum(dterms * _by_scale(rule.factors(*shape), scales), axis=0))
            if len(shape):
                derivatives = _by_scale(rule.derivatives(*shape), scales)
                gradients.append([np.vdot(dterms * scales, derivatives)])
        return np.concatenate(gradients)

    def kernel(self, kernel: Kernel, theta: Array) -> Kernel:
        """The mixture for a kernel of the given structure, with these parameters."""
        leaves = iter(self._leaves)

        def replace(leaf: Leaf) -> Kernel:
            if not (mixed := next(leaves)).rule:
                return leaf
            ones = {"variance": [1.0], "lengthscale": [1.0] * len(mixed.given.slots[1])}
            template = unchecked_leaf(RBF, "RBF", list(mixed.given.dims), ones)
            return Sum(*(template.refilled(iter(term)) for term in mixed.theta(theta).tolist()))

        return kernel.walk(replace, lambda old, parts: type(old)(*parts))

    def _mix(self, given: Spec, tolerance: float) -> tuple[Spec, float]:
        """Returns the mixture's structure, and its error as a fraction of the variance."""
        if given.parts:
            # Relative errors add up in a product.
            factors = sum(map(has_mixtures, given.parts)) if given.family is Product else 1
            found = [self._mix(part, tolerance / max(1, factors)) for part in given.parts]
            parts, errors = zip(*found, strict=True)
            return given._replace(parts=parts), (sum if given.family is Product else max)(errors)
        choose = MIXING_RULES.get(given.family)
        tolerance *= self._rough_share if getattr(given.family, "roughness", None) else 1
        rule, sizes = choose and choose(given.order, tolerance), list(map(len, given.slots))
        self._leaves.append(_MixedLeaf(given, rule))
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
    """Yields tolerances below ``tolerance``, finest first. The finest may need too many terms."""
    while finest < 0.99 * tolerance:  # so that rounding cannot repeat the tolerance itself
        yield finest
        finest *= 10


def _split(given: Spec, theta: Array) -> tuple[Array, Array]:
    """Returns the variance with the lengthscales, and then any shape parameter, such as a power."""
    return theta[given.edges[0] : given.edges[2]], theta[given.edges[2] : given.edges[-1]]


def _by_scale(factors: Array, scales: Array) -> Array:
    """Repeats the second column of ``factors`` (J, 2) for each lengthscale."""
    return factors[:, np.minimum(np.arange(len(scales)), 1)]
