"""A kernel of ours, presented as paramz parameters."""

import copy
from typing import Any

import numpy as np

from psistats.arrays import Array, Indices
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

    def _places(self) -> Indices:
        """For each entry of the flattened kernel, its place in ``param_array``."""
        groups = self._groups()
        ends = np.cumsum([group.size for group in groups.values()])
        places = dict(zip(groups, np.split(np.arange(self.size), ends[:-1]), strict=True))
        return np.concatenate([places[leaf] for leaf in self._template.leaves()])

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


def relevance(kernel: Kernel, units: Array) -> Array:
    """(Q,): the root of variance / lengthscale², or of linear variances, added over the terms.

    Each column is measured in its ``units`` (Q,). In a product, each factor's share is scaled by
    the others' variance at one unit in every column.
    """
    total = np.zeros(len(units))
    for leaf, factor in kernel.sensitivities(units[None]):
        dims = list(leaf.columns_of(len(units)))
        if isinstance(leaf, Stationary | StdPeriodic):
            total[dims] += factor * leaf.variance * np.float_power(_length(leaf), -2)
        elif isinstance(leaf, Linear):
            total[dims] += factor * leaf.variances
    return units * np.sqrt(total)


def reaches(kernel: Kernel, columns: int) -> Array:
    """(Q,): the shortest distance over which any of the terms changes much. It may be infinite."""
    shortest = np.full(columns, np.inf)
    for leaf in kernel.leaves():
        if (length := _length(leaf)) is not None:
            dims = list(leaf.columns_of(columns))
            shortest[dims] = np.minimum(shortest[dims], length)
    return shortest


def _length(leaf: Leaf) -> Any:
    if isinstance(leaf, StdPeriodic):  # near its peak it is an RBF of this lengthscale
        return np.multiply(leaf.period, leaf.lengthscale) / np.pi
    return leaf.lengthscale if isinstance(leaf, Stationary) else None


def _arrays(leaf: Leaf) -> dict[str, Array]:
    return {
        name: np.array(value, float, ndmin=1) for name, value in leaf.parameter_values().items()
    }
