"""A kernel of ours, presented as paramz parameters."""

import copy
import math
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.call import bind
from psistats.covariances.kernels import Combination, Kernel, Leaf, leaves
from psistats.covariances.linear import LinearNode
from psistats.covariances.stationary import StationaryNode
from psistats.models.parameters import Group


class KernelParameters(Group):
    """``kern.lengthscale`` for a lone kernel, ``kern.rbf.lengthscale`` in a sum or a product.

    A kernel object that is used twice has one set of parameters.
    """

    def __init__(self, kernel: Kernel, columns: int) -> None:
        if not isinstance(kernel, Kernel):
            raise TypeError(
                f"kernel is of type {type(kernel).__name__}; expected a psistats kernel. "
                "For a GPy kernel, use a GPy model with psistats.accelerate"
            )
        bind(kernel, columns)
        kernel = copy.deepcopy(kernel)
        if isinstance(kernel, Combination):
            super().__init__("kern")
            named = name_leaves(kernel).items()
            self.link_parameters(*(Group(name, **_arrays(leaf)) for name, leaf in named))
        else:
            super().__init__("kern", **_arrays(leaves(kernel)[0]))
        self._template = kernel

    def to_kernel(self) -> Kernel:
        """A new psistats kernel with the present values."""
        kernel = copy.deepcopy(self._template)
        for leaf, name, parameter in self._links(kernel):
            is_vector = np.ndim(getattr(leaf, name)) and name != "variance"
            setattr(leaf, name, parameter.values.copy() if is_vector else parameter.values.item())
        return kernel

    def _set_gradient(self, dtheta: Array) -> None:
        links, start = self._links(self._template), 0
        for _, _, parameter in links:
            parameter.gradient[:] = 0
        for _, _, parameter in links:
            parameter.gradient[:] += dtheta[start : start + parameter.size]
            start += parameter.size

    def _links(self, kernel: Kernel) -> list[tuple[Leaf, str, Any]]:
        """For each stretch of theta in turn: its leaf, its name there, and its parameter."""
        groups = self.parameters if isinstance(kernel, Combination) else [self]
        group_of = dict(zip(name_leaves(kernel).values(), groups, strict=True))
        return [
            (leaf, parameter.name, parameter)
            for leaf in leaves(kernel)
            for parameter in group_of[leaf].parameters
        ]


def name_leaves(kernel: Kernel) -> dict[str, Leaf]:
    """The distinct leaves, as "rbf", "linear", "rbf_1" and so on."""
    named: dict[str, Leaf] = {}
    kinds: list[str] = []
    for leaf in dict.fromkeys(leaves(kernel)):
        kind = type(leaf).__name__.lower()
        named[f"{kind}_{kinds.count(kind)}" if kind in kinds else kind] = leaf
        kinds.append(kind)
    return named


def relevance(kernel: Kernel, columns: int) -> Array:
    """(Q,): the root of variance / lengthscale², or of linear variances, added over the terms.

    In a product, each factor's share is scaled by the others' variance at x = (1, ..., 1).
    """
    total, ones = np.zeros(columns), np.ones((1, columns))
    for factors in bind(kernel, columns)[0].monomials():
        sizes = [factor.diagonal(ones).item() for factor in factors]
        for index, factor in enumerate(factors):
            others = math.prod(sizes[:index] + sizes[index + 1 :])
            if isinstance(factor, StationaryNode):
                total[factor.dims] += others * factor.variance * factor.lengthscale**-2.0
            elif isinstance(factor, LinearNode):
                total[factor.dims] += others * factor.variances
    return np.sqrt(total)


def _arrays(leaf: Leaf) -> dict[str, Array]:
    names = leaf._parameter_names
    return {name: np.array(getattr(leaf, name), dtype=np.float64, ndmin=1) for name in names}
