"""Recognises the arrays of PyTorch and JAX, without importing either."""

import sys
from typing import Any

import numpy as np

MOST_AXES = 4  # Lists are searched this deep.
_PLAIN = (np.ndarray, float, int, type(None))


class Holder:
    """A kernel or a distribution, which may have been made from tensors."""

    _dtypes: tuple[str, ...] = ()  # of the floating tensors that it turned into NumPy arrays


def dtypes_given_to(holder: Holder) -> tuple[str, ...]:
    return holder._dtypes


def tensors_in(value: Any, depth: int = MOST_AXES) -> list[Any]:
    """``value`` if it is an array of either framework, or those that it nests in lists."""
    if type(value) in _PLAIN:
        return []
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and isinstance(value, torch.Tensor):
        return [value]
    if not isinstance(value, (list, tuple)):
        return [value] if jax and isinstance(value, jax.Array) else []
    found = []
    for item in value if depth and (torch or jax) else ():
        if type(item) not in _PLAIN:
            found += tensors_in(item, depth - 1)
    return found


def is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def must_hold(holder: Holder, *values: Any) -> bool:
    """Whether a NumPy copy of these values would lose their gradients, or cannot be made."""
    if is_compiling():
        return True
    if not (found := tensors_in(values)):
        return False
    if any(is_traced(each) or _is_parameter(each) or _is_on_a_gpu(each) for each in found):
        return True
    # JAX's weak types give way to the others, as they do when they are traced.
    names = [_type_name(each) for each in found if not getattr(each, "weak_type", False)]
    if "bfloat16" in names:  # NumPy has no such type.
        return True
    holder._dtypes = tuple(name for name in names if "float" in name)
    return False


def framework_for(*values: Any) -> str | None:
    """Returns "torch" or "jax", if NumPy would lose the gradient of a value or cannot reach it."""
    for tensor in tensors_in(values):
        if is_compiling() or is_traced(tensor) or _is_on_a_gpu(tensor):
            return library_of(tensor)
    return None


def library_of(tensor: Any) -> str:
    return "torch" if _is_torch(tensor) else "jax"


def has_float32(value: Any) -> bool:
    """Whether it is an array of that type, or nests such a tensor in lists. No value is read."""
    torch = sys.modules.get("torch")
    if torch and torch.compiler.is_compiling() and isinstance(value, np.ndarray):
        value = torch.as_tensor(value)  # The compiler cannot ask an array of NumPy for its type.
    arrays = [value] if isinstance(value, np.ndarray) else tensors_in(value)
    return any(_type_name(each) == "float32" for each in arrays)


def refuse_traced(name: str, value: Any) -> None:
    """Raises a TypeError if turning ``value`` into plain numbers would lose a gradient."""
    for tensor in filter(is_traced, tensors_in(value)):
        library, remedy = ("torch", "detach it") if _is_torch(tensor) else ("jax", "pass its value")
        raise TypeError(
            f"{name} is being traced by {library}, and its gradient would be lost here. Use the "
            f"functions of psistats.{library}, or {remedy}"
        )


def as_lists(value: Any) -> Any:
    """Converts to nested lists, to be shown or saved. A tensor that is traced stays as it is."""
    return value if any(map(is_traced, tensors_in(value))) else np.asarray(value).tolist()


def _type_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def _is_torch(tensor: Any) -> bool:
    return hasattr(tensor, "requires_grad")


def is_traced(tensor: Any) -> bool:
    """Whether a NumPy copy of it would lose a gradient, or cannot be made."""
    if not _is_torch(tensor):
        return "jax" in sys.modules and isinstance(tensor, sys.modules["jax"].core.Tracer)
    torch = sys.modules["torch"]
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    )


def _is_parameter(tensor: Any) -> bool:
    """A parameter counts even while it is frozen, since it may be trained later."""
    return _is_torch(tensor) and isinstance(tensor, sys.modules["torch"].nn.Parameter)


def _is_on_a_gpu(tensor: Any) -> bool:
    if _is_torch(tensor):
        return not tensor.is_cpu
    return any(device.platform != "cpu" for device in tensor.devices())
