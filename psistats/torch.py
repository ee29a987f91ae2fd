"""The RBF psi-statistics as a differentiable PyTorch operation."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from psistats import bridge
from psistats.psicomp import PSICOMP

__all__ = ["rbf"]

_ARGUMENTS = (
    "Tensor variance, Tensor lengthscale, Tensor Z, Tensor mean, Tensor input_variance, "
    "Tensor? binary_prob, Tensor? weights, str backend"
)


def rbf(
    variance: Any,
    lengthscale: Any,
    Z: Any,
    mean: Any,
    input_variance: Any,
    binary_prob: Any = None,
    *,
    weights: Any = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """psi0 (N,), psi1 (N, M) and psi2 (M, M), differentiable once in every tensor argument.

    ``variance`` is a scalar and ``lengthscale`` a scalar or (Q,). ``Z`` is (M, Q) and ``mean`` is
    (N, Q). ``input_variance`` and ``binary_prob`` are scalars, (Q,) or (N, Q). ``weights`` (N,)
    weights the rows in psi2. The work is done in float64 on the device of ``mean``, and the results
    have the widest floating type among the tensors given.
    """
    given = (variance, lengthscale, Z, mean, input_variance, binary_prob, weights)
    floats = [each.dtype for each in given if isinstance(each, Tensor) and each.is_floating_point()]
    dtype = functools.reduce(torch.promote_types, floats) if floats else torch.float64
    device = mean.device if isinstance(mean, Tensor) else torch.device("cpu")
    tensors = [
        _as_double(name, each, device) for name, each in zip(bridge.NAMES, given, strict=True)
    ]
    full = [
        None if tensor is None else tensor.expand(shape)
        for tensor, shape in zip(tensors, bridge.full_shapes(tensors), strict=True)
    ]
    psi0, psi1, psi2 = _values(*full, backend)
    return psi0.to(dtype), psi1.to(dtype), psi2.to(dtype)


def _as_double(name: str, value: Any, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=torch.float64, device=device)
    if value.is_complex():
        raise TypeError(f"{name} holds complex numbers ({value.dtype}); expected real numbers")
    if value.ndim and value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected it beside mean, on {device}")
    if forward_ad.unpack_dual(value).tangent is not None:  # a custom op would drop it silently
        raise NotImplementedError(bridge.NO_SECOND_DERIVATIVES)
    return value.to(device, torch.float64)


def _psicomp(backend: str, device: torch.device) -> PSICOMP:
    if device.type == "cpu":
        return PSICOMP(backend, cache=False)
    # Our kernels run on the default stream, and return only when their results are complete.
    torch.cuda.current_stream(device).synchronize()
    return PSICOMP(backend, cache=False, device=device.index, GPU_direct=True)


def _export(tensors: Sequence[Tensor | None]) -> list[Any]:
    """Views that psistats can read. A CUDA tensor is one already."""
    plain = [None if each is None else each.detach().resolve_neg().contiguous() for each in tensors]
    return [each if each is None or each.is_cuda else each.numpy() for each in plain]


def _arguments(tensors: Sequence[Any]) -> list[Any]:
    """The kernel's few parameters are read on the host."""
    return _export([tensors[0].cpu(), tensors[1].cpu(), *tensors[2:]])


@torch.library.custom_op(
    "psistats::rbf", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)"
)
def _values(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *tensors, backend = arguments
    arrays, device = _arguments(tensors), tensors[3].device
    results = bridge.values(_psicomp(backend, device), arrays)
    psi0, psi1, psi2 = (torch.as_tensor(result, device=device) for result in results)
    return psi0, psi1.squeeze(1), psi2.squeeze(0)


@_values.register_fake
def _value_shapes(
    variance: Tensor, lengthscale: Tensor, Z: Tensor, mean: Tensor, *rest: Any
) -> Any:
    count, points = mean.shape[0], Z.shape[0]
    return mean.new_empty(count), mean.new_empty(count, points), mean.new_empty(points, points)


@torch.library.custom_op(
    "psistats::rbf_backward",
    mutates_args=(),
    schema=f"(Tensor dpsi0, Tensor dpsi1, Tensor dpsi2, {_ARGUMENTS}) -> Tensor[]",
)
def _gradients(*arguments: Any) -> list[Tensor]:
    *tensors, backend = arguments
    upstream, arrays, device = _export(tensors[:3]), _arguments(tensors[3:]), tensors[0].device
    results = bridge.gradients(_psicomp(backend, device), arrays, upstream)
    return [torch.as_tensor(result, device=device) for result in results]


@_gradients.register_fake
def _gradient_shapes(*arguments: Any) -> list[Tensor]:
    _, lengthscale, Z, mean, variance, on, weights, _ = arguments[3:]
    shapes = [(1 + lengthscale.shape[0],), Z.shape, mean.shape, variance.shape]
    shapes += [] if on is None else [on.shape]
    shapes += [] if weights is None else [(weights.shape[0], 1)]
    return [mean.new_empty(shape) for shape in shapes]


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.backend = inputs[-1]
    ctx.save_for_backward(*inputs[:-1])


def _backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    return (*bridge.by_argument(_gradients(*upstream, *tensors, ctx.backend), tensors), None)


def _refuse(ctx: Any, *upstream: Any) -> None:
    raise NotImplementedError(bridge.NO_SECOND_DERIVATIVES)


_values.register_autograd(_backward, setup_context=_save_inputs)
_gradients.register_autograd(_refuse)
