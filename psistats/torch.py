"""The statistics and moment matching as differentiable PyTorch operations."""

import ast
import ctypes
import functools
import inspect
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from psistats import foreign
from psistats.arrays import Array, as_array
from psistats.arrays.tensors import tensors_in
from psistats.bridge import batches
from psistats.bridge.framework import ONLY_REVERSE_MODE, Framework
from psistats.bridge.operations import (
    HOST,
    Covariance,
    Expectations,
    Operands,
    Operation,
    Place,
)
from psistats.bridge.predictions import Integrals, Moments
from psistats.bridge.reader import Reader
from psistats.psicomp import PSICOMP

__all__ = ["cross_psi2", "integrate", "predict", "psi1", "psi_covariance", "psicomputations", "rbf"]

_GPU = "cuda"  # the type of device whose tensors our kernels can read
_COUNT = len(Operands._fields)
_MEAN = Operands._fields.index("mean")
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_C: Any = torch._C
_is_transformed = _C._functorch.is_functorch_wrapped_tensor
_OPERANDS = ", ".join(f"Tensor? {name}" for name in Operands._fields)
# The calls wait for the stream and read the kernel on the host, which CUDA graphs cannot replay.
_TAGS = (torch.Tag.cudagraph_unsafe,)


class _Key(str):
    """Names an operation to PyTorch, whose operators take no objects, and keeps it alive."""

    operation: Operation


_keys: weakref.WeakValueDictionary[str, _Key] = weakref.WeakValueDictionary()
_compiled_keys: list[_Key] = []  # a compiled graph holds only their text


def _new_key(*gps: Any, **options: Any) -> _Key:
    operation = (Moments if "between" in options else Integrals)(gps, **options)
    key = _Key(f"moments {id(operation)}")
    key.operation, _keys[str(key)] = operation, key
    return key


@torch.compiler.assume_constant_result
def _constant_key(*gps: Any, **options: Any) -> str:
    _compiled_keys.append(_new_key(*gps, **options))
    return str(_compiled_keys[-1])


@torch.compiler.assume_constant_result
def _constant_key_from_ids(*gps: int | str, psicomp: int | None, **options: Any) -> str:
    """The objects are alive, because the call that is being compiled holds them."""

    def object_at(address: Any) -> Any:
        return ctypes.cast(address, ctypes.py_object).value if type(address) is int else address

    return _constant_key(*map(object_at, gps), psicomp=object_at(psicomp), **options)


def _constant_key_by_ids(*gps: Any, psicomp: PSICOMP | None, **options: Any) -> str:
    """Before 2.12 the compiler passes no object to a constant function, but guards on an id.

    A graph break would not do, since those versions give a wrong ``jacrev`` across one.
    """
    psicomp_id = None if psicomp is None else id(psicomp)
    ids = [gp if isinstance(gp, str) else id(gp) for gp in gps]
    return _constant_key_from_ids(*ids, psicomp=psicomp_id, **options)


_VERSION = tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:2]))
_compiled_key = _constant_key if _VERSION >= (2, 12) else _constant_key_by_ids


@functools.lru_cache
def _literal_operation(key: str) -> Operation:
    fields = ast.literal_eval(key)
    return Covariance(*fields) if len(fields) == len(Covariance._fields) else Expectations(*fields)


def _operation(key: str) -> Operation:
    return _keys[key].operation if key.startswith("moments") else _literal_operation(key)


class _OnGpu(Place):
    xp = torch

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def psicomp(self, **options: Any) -> PSICOMP:
        # Our kernels run on the default stream, and return only when their results are complete.
        torch.cuda.current_stream(self.device).synchronize()
        return PSICOMP(**options | {"device": self.device.index}, cache=False, GPU_direct=True)

    def adopt(self, result: Any) -> Tensor:
        return torch.as_tensor(result, device=self.device)

    def to_host(self, array: Tensor) -> Any:
        return array.cpu().numpy()


def _placed(operation: Operation, tensors: Sequence[Any]) -> tuple[Place, list[Any]]:
    """Where the operation runs, and views of the tensors that it can read there."""
    device = tensors[_MEAN].device
    if device.type == _GPU and isinstance(operation, Expectations) and not operation.is_uniform:
        views = [None if each is None else each.detach().resolve_neg() for each in tensors]
        return _OnGpu(device), views
    return HOST, [None if each is None else each.numpy(force=True) for each in tensors]


def _as_tensor(result: Any, like: Tensor) -> Tensor:
    """Detaching hides that it may be a view, which autograd would not let the user edit."""
    if type(result) is np.ndarray and like.is_cpu and result.flags.carray:
        return torch.from_numpy(result)
    return torch.as_tensor(result, device=like.device).contiguous().detach()


def _compute_values(key: str, *tensors: Any) -> list[Tensor]:
    operation, mean = _operation(key), tensors[_MEAN]
    place, arrays = _placed(operation, tensors)
    return [_as_tensor(each, mean) for each in batches.values(operation, place, Operands(*arrays))]


def _compute_gradients(key: str, wanted: Any, upstream: Any, *tensors: Any) -> list[Tensor]:
    operation = _operation(key)
    place, arrays = _placed(operation, [*tensors, *upstream])
    shapes = {Operands._fields[index]: tuple(tensors[index].shape) for index in wanted}
    found = batches.gradients(operation, place, Operands(*arrays[:_COUNT]), arrays[_COUNT:], shapes)
    return [_as_tensor(each, tensors[index]) for each, index in zip(found, wanted, strict=True)]


def _operator(name: str, arguments: str, function: Callable[..., Any]) -> Any:
    schema = f"(str key, {arguments}) -> Tensor[]"
    return torch.library.custom_op(
        f"psistats::{name}", function, mutates_args=(), schema=schema, tags=_TAGS
    )


_values = _operator("values", _OPERANDS, _compute_values)
_gradients = _operator(
    "gradients", f"int[] wanted, Tensor?[] upstream, {_OPERANDS}", _compute_gradients
)


def _are_plain(tensors: Sequence[Any]) -> bool:
    """Whether nothing traces or transforms them. An operator's dispatch is then only a cost."""
    if _C._are_functorch_transforms_active() or _C._len_torch_dispatch_stack() or _C._is_tracing():
        return False
    for each in tensors:
        if each is not None and (
            type(each) not in _PLAIN_TYPES
            or each.is_meta
            or _is_transformed(each)
            or _C._functorch.is_legacy_batchedtensor(each)
        ):
            return False
    return True


@_values.register_fake
def _empty_values(key: str, *tensors: Any) -> list[Tensor]:
    operands = Operands(*tensors)
    shapes = batches.result_shapes(_operation(key), operands)
    return [operands.mean.new_empty(shape, dtype=torch.float64) for shape in shapes]


@_gradients.register_fake
def _empty_gradients(key: str, wanted: list[int], upstream: Any, *tensors: Any) -> list[Tensor]:
    return [tensors[index].new_empty(tensors[index].shape, dtype=torch.float64) for index in wanted]


def _refuse(*arguments: Any) -> None:
    raise NotImplementedError(ONLY_REVERSE_MODE)


def _with_batch_axis(tensors: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    return [
        None if tensor is None else tensor[None] if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(tensors, axes, strict=True)
    ]


class _Values(torch.autograd.Function):
    """An operator's own gradient rule would work under neither ``torch.func`` nor forward mode."""

    jvp = staticmethod(_refuse)

    @staticmethod
    def forward(key: str, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(_values(key, *tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.key = inputs[0]
        residual = output[-1:] if _operation(ctx.key).has_residual else ()
        ctx.save_for_backward(*inputs[1:], *residual)
        ctx.mark_non_differentiable(*residual)
        ctx.set_materialize_grads(False)

    @staticmethod
    @torch.compiler.disable  # Older compilers fail on it when a compiled function calls backward.
    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        wanted = tuple([index for index, needed in enumerate(ctx.needs_input_grad[1:]) if needed])
        saved, found = ctx.saved_tensors, {}
        upstream = upstream[: len(upstream) - len(saved[_COUNT:])]
        if any(each is not None for each in upstream):
            given = *saved[:_COUNT], *upstream, *saved[_COUNT:]
            is_direct = not torch.is_grad_enabled() and _are_plain(given)
            gradients = (
                _compute_gradients(ctx.key, wanted, given[_COUNT:], *given[:_COUNT])
                if is_direct
                else _Gradients.apply(ctx.key, wanted, *given)
            )
            found = dict(zip(wanted, gradients, strict=True))
        return None, *map(found.get, range(_COUNT))

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], key: str, *tensors: Any) -> tuple[Any, int]:
        return _Values.apply(key, *_with_batch_axis(tensors, axes[1:])), 0


class _PlainValues(torch.autograd.Function):
    """`_Values` in the older style, which ``torch.func`` refuses but which is quicker to apply."""

    jvp, backward = staticmethod(_refuse), staticmethod(_Values.backward)

    @staticmethod
    def forward(ctx: Any, key: str, *tensors: Any) -> tuple[Tensor, ...]:
        results = tuple(_compute_values(key, *tensors))
        _Values.setup_context(ctx, (key, *tensors), results)
        return results


class _Gradients(torch.autograd.Function):
    """The backward pass. Its tensors are the operands, and then the upstream gradients."""

    jvp = backward = staticmethod(_refuse)

    @staticmethod
    def forward(key: str, wanted: Sequence[int], *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(_gradients(key, wanted, tensors[_COUNT:], *tensors[:_COUNT]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Any, key: str, wanted: Any, *tensors: Any) -> tuple[Any, int]:
        batched = _with_batch_axis(tensors, axes[2:])
        for index in wanted:  # each member has its own gradient
            batched[index] = batched[index].expand(info.batch_size, *batched[index].shape[1:])
        return _Gradients.apply(key, wanted, *batched), 0


# PyTorch would otherwise work these out at every call.
for _forward in _Values.forward, _Gradients.forward:
    vars(_forward)["__signature__"] = inspect.signature(_forward)

# For graphs that keep the operators alone, as those of torch.export do.
_values.register_autograd(
    lambda ctx, upstream: _Values.backward(ctx, *upstream), setup_context=_Values.setup_context
)


@torch.compiler.allow_in_graph
def _differentiable(key: str, *tensors: Any) -> tuple[Tensor, ...]:
    return (_PlainValues if _are_plain(tensors) else _Values).apply(key, *tensors)


_remembered: weakref.WeakKeyDictionary[Any, tuple[list[Any], Any]] = weakref.WeakKeyDictionary()


def _contents(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.numpy(force=True).tobytes()
    return (
        list(map(_contents, value))
        if isinstance(value, (list, tuple))
        else np.asarray(value).tobytes()
    )


class _Reader(Reader):
    xp, library = torch, "torch"

    def __init__(self, first: Any) -> None:
        super().__init__(first)
        tensors = [each for each in tensors_in(first) if isinstance(each, Tensor)]
        tensors = [each for each in tensors if each.ndim] or tensors  # A scalar may be anywhere.
        self.device = tensors[0].device if tensors else None

    def convert(self, name: str, value: Any) -> Tensor:
        if type(value) is Tensor and value.dtype is torch.float64:  # The usual case, in short.
            if value.layout is torch.strided and value.device == self.device:
                return value
        elif not isinstance(value, Tensor):
            if not (torch.compiler.is_compiling() and type(value) in _COMPILED_TYPES):
                value = as_array(name, value).copy()
            return torch.as_tensor(value, dtype=torch.float64, device=self.device)
        if value.is_complex():
            raise TypeError(f"{name} holds complex numbers ({value.dtype}); expected real numbers")
        if value.layout != torch.strided or isinstance(value, torch.masked.MaskedTensor):
            raise TypeError(f"{name} is a sparse or masked tensor; pass a dense one, with no gaps")
        if value.ndim and self.device is not None and value.device != self.device:
            raise ValueError(
                f"{name} is on {value.device}; expected it beside mean, on {self.device}"
            )
        return value.to(self.device, value.dtype if value.dtype == torch.float32 else torch.float64)

    def note_types(self, *values: Any) -> None:
        tensors = [each for each in tensors_in(values) if isinstance(each, Tensor)]
        self.dtypes += [each.dtype for each in tensors if each.is_floating_point()]

    def widened(self, array: Tensor) -> Tensor:
        return array.to(torch.float64)

    def can_read(self, array: Tensor) -> bool:
        return not (torch.compiler.is_compiling() or _is_transformed(array))

    def values(self, array: Tensor) -> Array:
        return array.numpy(force=True)

    def cholesky(self, covariance: Tensor) -> tuple[Tensor, Tensor]:
        factor, failed_column = torch.linalg.cholesky_ex(covariance)
        return factor, failed_column == 0

    def solve(self, factor: Tensor, columns: Tensor, transposed: bool) -> Tensor:
        triangle = factor.T if transposed else factor
        return torch.linalg.solve_triangular(triangle, columns, upper=transposed)

    @property
    def placement(self) -> dict[str, Any]:
        return {"dtype": torch.float64, "device": self.device}

    @property
    def rereads_gps(self) -> bool:
        return torch.compiler.is_compiling()

    def remembered(
        self, owner: Any, editable: list[Any], fixed: list[Any], make: Callable[[], Any]
    ) -> Any:
        """Each step of a rollout then adds to one gradient, which is taken apart only once."""
        if (
            torch.compiler.is_compiling()
            or not torch.is_grad_enabled()
            or not _are_plain(tensors_in(editable))
        ):
            return make()
        # Keeping the objects keeps their ids their own.
        state = [*map(id, editable + fixed), *map(_contents, editable)]
        if (kept := _remembered.get(owner)) is None or kept[0] != state:
            kept = _remembered[owner] = state, (make(), editable, fixed)
        return kept[1][0]

    def apply(self, operation: Any, operands: Operands) -> list[Tensor]:
        if isinstance(operation, (Moments, Integrals)):
            make_key = _compiled_key if torch.compiler.is_compiling() else _new_key
            options = {
                name: getattr(operation, name) for name in type(operation)._fields if name != "gps"
            }
            key = make_key(*operation.gps, **options)
        else:
            key = repr(tuple(operation))
        dtype = functools.reduce(torch.promote_types, self.dtypes or [torch.float64])
        results = list(_differentiable(key, *operands))
        return results if dtype is torch.float64 else [result.to(dtype) for result in results]


_COMPILED_TYPES = (float, int, list, tuple, np.ndarray)
_framework = foreign.frameworks["torch"] = Framework(_Reader)
psicomputations, psi1 = _framework.psicomputations, _framework.psi1
cross_psi2, predict, rbf = _framework.cross_psi2, _framework.predict, _framework.rbf
psi_covariance, integrate = _framework.psi_covariance, _framework.integrate
