"""The named tuples that calls return, in the order that GPy unpacks. Pickles name them here."""

import functools
from collections import namedtuple
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.covariances.base import Kernel
from psistats.covariances.kernels import RBF, Linear


class PsiStatistics(NamedTuple):
    psi0: Array
    psi1: Array
    psi2: Array


RbfGradients = namedtuple("RbfGradients", "dvariance dlengthscale dZ dmu dS")
LinearGradients = namedtuple("LinearGradients", "dvariances dZ dmu dS")
KernelGradients = namedtuple("KernelGradients", "dtheta dZ dmu dS")
RbfSlabGradients = namedtuple("RbfSlabGradients", "dvariance dlengthscale dZ dmu dS dgamma")
LinearSlabGradients = namedtuple("LinearSlabGradients", "dvariances dZ dmu dS dgamma")
KernelSlabGradients = namedtuple("KernelSlabGradients", "dtheta dZ dmu dS dgamma")
RbfBoxGradients = namedtuple("RbfBoxGradients", "dvariance dlengthscale dZ dlow dhigh")
LinearBoxGradients = namedtuple("LinearBoxGradients", "dvariances dZ dlow dhigh")
KernelBoxGradients = namedtuple("KernelBoxGradients", "dtheta dZ dlow dhigh")

# By the kernel's family, then by the kind of the inputs.
GAUSSIAN, SLAB, BOX = range(3)
_TUPLES: dict[Any, Any] = {
    RBF: (RbfGradients, RbfSlabGradients, RbfBoxGradients),
    Linear: (LinearGradients, LinearSlabGradients, LinearBoxGradients),
}
_SOURCES = {"dZ": "Z", "dmu": "mean", "dS": "variance", "dgamma": "probability"}
_ENDS = frozenset({"dlow", "dhigh"})


class Layout:
    """How a kernel's results are handed back. Another library's kernels may need a subclass."""

    def __init__(self, family: type[Kernel]) -> None:
        self.family = family
        self.tuples = _TUPLES.get(
            family, (KernelGradients, KernelSlabGradients, KernelBoxGradients)
        )

    def sources(self, wanted: Any, kind: int) -> frozenset[str]:
        """The arguments of a program whose gradients the ``wanted`` fields need."""
        fields = self.tuples[kind]._fields
        if unknown := [name for name in wanted if name not in fields]:
            raise ValueError(
                f"wanted holds {unknown[0]!r}; this kernel and these inputs have the gradients "
                f"{', '.join(fields)}"
            )
        sources = frozenset(_SOURCES.get(name, "theta") for name in wanted if name not in _ENDS)
        return sources | {"mean", "variance"} if _ENDS.intersection(wanted) else sources

    def without_twin(self) -> list[str]:
        """The names of the kernel's parts that none of our classes can replace."""
        return []

    def psi0(self, psi0: Array) -> Array:
        return psi0

    def gradients(self, found: Any, kern: Any, q: Any, dpsi0: Array, kind: int) -> Any:
        """Arranges a program's `Gradients` as the named tuple that the user gets."""
        theta = found.theta
        parts = [theta, theta] if self.family is RBF else [theta]
        if theta is not None and self.family in _TUPLES:
            parts = self.split(theta, kern)
        named = self.tuples[kind]
        if kind == SLAB:
            return named(*parts, found.Z, found.mean, found.variance, found.probability)
        return named(*parts, found.Z, found.mean, found.variance)

    def split(self, theta: Array, kern: Any) -> list[Any]:
        """Splits the gradient by parameter. Each part is a scalar if its parameter is."""
        if self.family is RBF:
            is_vector = len(theta) > 2 or np.ndim(kern.lengthscale)
            return [theta[0], theta[1:] if is_vector else theta[1]]
        return [theta if len(theta) > 1 or np.ndim(kern.variances) else theta[0]]


layout_of: Callable[[Any], Layout] = functools.cache(Layout)
