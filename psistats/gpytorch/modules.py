"""Reads GPyTorch's kernels, means and likelihoods, for one member of a batch at a time.

Each class must match exactly, because a subclass may change the formula.
"""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from psistats.arrays import Array
from psistats.covariances import kernels as ours
from psistats.covariances.base import Kernel

_MATERNS = {0.5: ours.Exponential, 1.5: ours.Matern32, 2.5: ours.Matern52}
_KERNELS = (
    "ScaleKernel, RBFKernel, MaternKernel, RQKernel, PeriodicKernel, LinearKernel and "
    "ConstantKernel"
)


class Unreadable(ValueError):
    """The message says what the model has, and what to use instead."""


def as_numpy(tensor: Any) -> Array:
    return tensor.detach().cpu().double().numpy().copy("C")


def class_name(module: Any, package: str = "gpytorch") -> str:
    """The name of its class if that is the package's own, and else an empty string."""
    is_own = type(module).__module__.partition(".")[0] == package
    return type(module).__name__ if is_own else ""


class Member(NamedTuple):
    """One of a model's outputs, which lie along the only batch axis of its parameters."""

    output: int
    outputs: int

    def of(self, tensor: Any, axes: int) -> Array:
        """Its part of a tensor that has so many ``axes`` of its own, after those of the batch."""
        array = as_numpy(tensor)
        batch = array.shape[: array.ndim - axes]
        if batch not in ((), (1,), (self.outputs,)):
            raise Unreadable(
                f"it has parameters with the batch shape {batch}, for {self.outputs} outputs; "
                "only one batch axis can be read, which numbers the outputs"
            )
        return array[self.output % batch[0]] if batch else array


def read_kernel(kernel: Any, member: Member, dims: list[int], units: Array) -> Kernel:
    """The kernel of the columns ``dims``, once each input has been multiplied by its unit (Q,)."""
    if kernel.active_dims is not None:
        dims = [dims[index] for index in kernel.active_dims.reshape(-1).tolist()]
    return _read_forward(kernel, member, dims, units)


def _read_forward(kernel: Any, member: Member, dims: list[int], units: Array) -> Kernel:
    name, own_units = class_name(kernel), units[dims]
    if name == "ScaleKernel":  # It has picked the columns for its base kernel already.
        base = _read_forward(kernel.base_kernel, member, dims, units)
        return _scaled(base, member.of(kernel.outputscale, 0).item())
    if name in ("AdditiveKernel", "ProductKernel"):
        parts = [read_kernel(part, member, dims, units) for part in kernel.kernels]
        return functools.reduce(operator.add if name == "AdditiveKernel" else operator.mul, parts)
    if name == "ConstantKernel":
        return ours.Bias(member.of(kernel.constant, 1).item())
    if name == "LinearKernel":
        return ours.Linear(member.of(kernel.variance, 2)[0] / own_units**2, dims)
    if name not in ("RBFKernel", "MaternKernel", "RQKernel", "PeriodicKernel"):
        raise Unreadable(f"it has a {type(kernel).__name__}; use sums and products of {_KERNELS}")
    lengths = member.of(kernel.lengthscale, 2)[0]
    if name == "PeriodicKernel":  # GPyTorch's is exp(-2 sin² / lengthscale).
        periods = member.of(kernel.period_length, 2)[0] * np.abs(own_units)
        return ours.StdPeriodic(1.0, periods, np.sqrt(lengths) / 2 * np.ones(len(dims)), dims)
    lengths = lengths * np.abs(own_units)
    if name == "RQKernel":  # GPyTorch's divides r² by the power too.
        power = member.of(kernel.alpha, 1).item()
        return ours.RatQuad(1.0, lengths * np.sqrt(power), power, dims)
    return (ours.RBF if name == "RBFKernel" else _MATERNS[kernel.nu])(1.0, lengths, dims)


def _scaled(kernel: Kernel, factor: float) -> Kernel:
    """Every leaf is proportional to its first parameter."""
    if isinstance(kernel, ours.Sum):
        return ours.Sum(*(_scaled(part, factor) for part in kernel.parts))
    if isinstance(kernel, ours.Product):
        return ours.Product(_scaled(kernel.parts[0], factor), *kernel.parts[1:])
    first, *others = kernel.held_values()
    return kernel.holding([factor * first, *others])


def read_mean(mean: Any, member: Member, columns: int) -> Array:
    """Returns the slopes and then the constant, as (Q + 1,)."""
    name, trend = class_name(mean), np.zeros(columns + 1)
    if name == "ConstantMean":
        trend[-1] = member.of(mean.constant, 0)
    elif name == "LinearMean":
        trend[:-1] = member.of(mean.weights, 2)[:, 0]
        trend[-1] = 0 if mean.bias is None else member.of(mean.bias, 1).item()
    elif name != "ZeroMean" and mean is not None:
        raise Unreadable(
            f"it has a {type(mean).__name__}; use ZeroMean, ConstantMean or LinearMean"
        )
    return trend


class Noise(NamedTuple):
    of_rows: Any  # the variance in the training rows: a scalar or (M,)
    of_new_inputs: float


def read_noise(likelihood: Any, member: Member, remedy: str) -> Noise:
    name = class_name(likelihood)
    if name == "GaussianLikelihood":
        noise = member.of(likelihood.noise, 1).item()
    elif name == "MultitaskGaussianLikelihood" and likelihood.rank == 0:
        noise = as_numpy(likelihood.noise).item() if likelihood.has_global_noise else 0.0
        noise += member.of(likelihood.task_noises, 0).item() if likelihood.has_task_noise else 0.0
    elif name == "FixedNoiseGaussianLikelihood":
        learnt = likelihood.second_noise_covar
        noise = 0.0 if learnt is None else member.of(learnt.noise, 1).item()
        return Noise(member.of(likelihood.noise_covar.noise, 1) + noise, noise)
    else:
        raise Unreadable(
            f"its {type(likelihood).__name__} is no independent Gaussian noise; {remedy}"
        )
    return Noise(noise, float(noise))
