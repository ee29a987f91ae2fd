"""The named tuples that calls return, in the order that GPy unpacks them."""

from typing import Any, NamedTuple

from psistats.arrays import Array


class PsiStatistics(NamedTuple):
    psi0: Array
    psi1: Array
    psi2: Array


class RbfGradients(NamedTuple):
    dvariance: Any
    dlengthscale: Any
    dZ: Array
    dmu: Array
    dS: Array


class LinearGradients(NamedTuple):
    dvariances: Any
    dZ: Array
    dmu: Array
    dS: Array


class KernelGradients(NamedTuple):
    dtheta: Array
    dZ: Array
    dmu: Array
    dS: Array


class RbfSlabGradients(NamedTuple):
    dvariance: Any
    dlengthscale: Any
    dZ: Array
    dmu: Array
    dS: Array
    dgamma: Array


class LinearSlabGradients(NamedTuple):
    dvariances: Any
    dZ: Array
    dmu: Array
    dS: Array
    dgamma: Array


class KernelSlabGradients(NamedTuple):
    dtheta: Array
    dZ: Array
    dmu: Array
    dS: Array
    dgamma: Array


# By the kind of kernel, then by whether the inputs are spike-and-slab.
GRADIENT_TUPLES: dict[str, tuple[Any, Any]] = {
    "rbf": (RbfGradients, RbfSlabGradients),
    "linear": (LinearGradients, LinearSlabGradients),
    "other": (KernelGradients, KernelSlabGradients),
}
