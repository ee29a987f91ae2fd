"""A kernel whose parameters a model holds as one vector."""

import copy
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.covariances.base import Kernel, Leaf
from psistats.program.arguments import read_kernel


class KernelTemplate:
    """The structure of a kernel. A leaf that is used twice has its parameters in theta once."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel = copy.deepcopy(kernel)
        self.leaves = name_leaves(kernel)
        arrays = [np.concatenate([*values_of(leaf).values()]) for leaf in self.leaves.values()]
        self.first_theta = np.concatenate(arrays)
        spans = np.split(np.arange(len(self.first_theta)), np.cumsum(list(map(len, arrays)))[:-1])
        self._spans = dict(zip(self.leaves.values(), spans, strict=True))
        # `Kernel.flatten` repeats such a leaf. These are the places in theta of all its entries.
        self.places = np.concatenate([self._spans[leaf] for leaf in kernel.leaves()])

    def at(self, theta: Array) -> Kernel:
        """A new kernel with these parameters."""
        new = {leaf: leaf.refilled(iter(theta[at].tolist())) for leaf, at in self._spans.items()}
        return self.kernel.walk(new.__getitem__, lambda old, parts: type(old)(*parts))


def own_kernel(kern: Any, columns: int) -> Kernel:
    """One of our kernels on that many columns, or our twin of another library's."""
    kernel, layout = read_kernel(kern, columns, are_cut=False, name="kernel")
    if lacking := layout.without_twin():
        raise TypeError(
            f"the GPy kernel {lacking[0]} has no twin among psistats' kernels, so these models "
            "cannot take it. Use a GPy model with psistats.accelerate"
        )

    def rebuilt(leaf: Any) -> Kernel:
        dims = {"active_dims": leaf.active_dims} if leaf.columns_of(columns) else {}
        return leaf.family(**leaf.parameter_values(), **dims)

    if kernel is not kern:
        kernel = kernel.walk(rebuilt, lambda old, parts: type(old)(*parts))
    kernel.flatten(columns)  # This checks its shapes and values.
    return kernel


def name_leaves(kernel: Kernel) -> dict[str, Leaf]:
    """The distinct leaves, under the names "rbf", "linear", "rbf_1" and so on."""
    named: dict[str, Leaf] = {}
    kinds: list[str] = []
    for leaf in dict.fromkeys(kernel.leaves()):
        kind = type(leaf).__name__.lower()
        named[f"{kind}_{kinds.count(kind)}" if kind in kinds else kind] = leaf
        kinds.append(kind)
    return named


def values_of(leaf: Leaf) -> dict[str, Array]:
    """Each of its parameters as a vector."""
    return {name: np.array(each, float, ndmin=1) for name, each in leaf.parameter_values().items()}


def relevance(kernel: Kernel, units: Array) -> Array:
    """(Q,): how steep the prior is along each column, which is measured in its ``units`` (Q,).

    In a product, each factor's share is scaled by the others' variance at one unit in every column.
    """
    total = np.zeros(len(units))
    for leaf, factor in kernel.sensitivities(units[None]):
        total[list(leaf.columns_of(len(units)))] += factor * leaf.squared_relevance(units)
    return units * np.sqrt(total)


def shortest_lengthscales(kernel: Kernel, columns: int) -> Array:
    """(Q,): the shortest distance over which any of the terms changes much. It may be infinite."""
    shortest = np.full(columns, np.inf)
    for leaf in kernel.leaves():
        dims = list(leaf.columns_of(columns))
        shortest[dims] = np.minimum(shortest[dims], leaf.correlation_length())
    return shortest
