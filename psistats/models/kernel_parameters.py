"""A kernel of ours, presented as paramz parameters."""

import copy
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.covariances.base import Combination, Kernel, Leaf
from psistats.covariances.kernels import Linear, Static, Stationary, StdPeriodic
from psistats.models.parameters import Group
from psistats.program.arguments import read_kernel


class KernelParameters(Group):
    """``kern.lengthscale`` for a lone kernel, ``kern.rbf.lengthscale`` in a sum or a product.

    A kernel object that is used twice has one set of parameters.
    """

    def __init__(self, kernel: Kernel, columns: int) -> None:
        kernel.flatten(columns)
        kernel = copy.deepcopy(kernel)
        if isinstance(kernel, Combination):
            super().__init__("kern")
            named = name_leaves(kernel).items()
            self.link_parameters(*(Group(name, **_arrays(leaf)) for name, leaf in named))
        else:
            super().__init__("kern", **_arrays(kernel.leaves()[0]))
        self._template = kernel

    def to_kernel(self) -> Kernel:
        """A new psistats kernel with the present values."""
        refilled = {
            leaf: leaf.refilled(
                iter(np.concatenate([each.values for each in group.parameters]).tolist())
            )
            for leaf, group in self._groups().items()
        }
        return self._template.walk(refilled.__getitem__, lambda old, parts: type(old)(*parts))

    def _set_gradient(self, dtheta: Array) -> None:
        groups, start = self._groups(), 0
        in_order = [each for leaf in self._template.leaves() for each in groups[leaf].parameters]
        for parameter in in_order:
            parameter.gradient[:] = 0
        for parameter in in_order:
            parameter.gradient[:] += dtheta[start : start + parameter.size]
            start += parameter.size

    def _groups(self) -> dict[Leaf, Any]:
        groups = self.parameters if isinstance(self._template, Combination) else [self]
        return dict(zip(dict.fromkeys(self._template.leaves()), groups, strict=True))


def own_kernel(kern: Any, columns: int) -> Kernel:
    """One of our kernels, or our twin of another library's."""
    kernel, layout = read_kernel(kern, columns, are_cut=False, name="kernel")
    if kernel is kern:
        return kernel
    if lacking := layout.without_twin():
        raise TypeError(
            f"the GPy kernel {lacking[0]} has no twin among psistats' kernels, so these models "
            "cannot take it. Use a GPy model with psistats.accelerate"
        )

    def rebuilt(leaf: Any) -> Kernel:
        dims = {} if isinstance(leaf, Static) else {"active_dims": leaf.active_dims}
        return leaf.family(**leaf.parameter_values(), **dims)

    return kernel.walk(rebuilt, lambda old, parts: type(old)(*parts))


def name_leaves(kernel: Kernel) -> dict[str, Leaf]:
    """The distinct leaves, as "rbf", "linear", "rbf_1" and so on."""
    named: dict[str, Leaf] = {}
    kinds: list[str] = []
    for leaf in dict.fromkeys(kernel.leaves()):
        kind = type(leaf).__name__.lower()
        named[f"{kind}_{kinds.count(kind)}" if kind in kinds else kind] = leaf
        kinds.append(kind)
    return named


def relevance(kernel: Kernel, columns: int) -> Array:
    """(Q,): the root of variance / lengthscale², or of linear variances, added over the terms.

    In a product, each factor's share is scaled by the others' variance at x = (1, ..., 1).
    """
    total = np.zeros(columns)
    for leaf, factor in kernel.sensitivities(np.ones((1, columns))):
        dims = list(leaf.columns_of(columns))
        if isinstance(leaf, Stationary):
            total[dims] += factor * leaf.variance * np.float_power(leaf.lengthscale, -2)
        elif isinstance(leaf, StdPeriodic):  # near its peak it is an RBF of this lengthscale
            length = np.multiply(leaf.period, leaf.lengthscale) / np.pi
            total[dims] += factor * leaf.variance * length**-2.0
        elif isinstance(leaf, Linear):
            total[dims] += factor * leaf.variances
    return np.sqrt(total)


def _arrays(leaf: Leaf) -> dict[str, Array]:
    return {
        name: np.array(value, float, ndmin=1) for name, value in leaf.parameter_values().items()
    }
