"""Views of arrays in a GPU's memory. Nothing here touches a GPU."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from psistats.system.memory import FLOAT_BYTES


@dataclass(frozen=True, eq=False, repr=False)
class DeviceArray:
    """An array on a GPU. Wrap it with ``cupy.asarray`` or ``torch.as_tensor``, or call `get`."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    owner: Any  # keeps the memory alive
    device: int | None  # None if the array's library does not say
    dtype: np.dtype[Any] = np.dtype(np.float64)  # noqa: RUF009, for it is immutable
    reader: Callable[["DeviceArray"], NDArray[np.float64]] | None = None

    @classmethod
    def of(cls, name: str, value: Any) -> "DeviceArray | None":
        """A view of ``value``, or None if it has no ``__cuda_array_interface__``."""
        if isinstance(value, cls):
            return value
        # PyTorch refuses to export a tensor that requires a gradient, even under no_grad.
        value = value.detach() if getattr(value, "requires_grad", None) is True else value
        interface = getattr(value, "__cuda_array_interface__", None)
        if interface is None:
            return None
        shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
        if dtype not in (np.float32, np.float64):
            raise TypeError(f"{name} is a device array of {dtype}; expected float64 or float32")
        if interface.get("mask") is not None:
            raise TypeError(f"{name} is a masked array; expected real numbers")
        pointer = int(interface["data"][0] or 0)
        strides = tuple(map(int, interface.get("strides") or c_strides(shape, dtype.itemsize)))
        if any(offset % dtype.itemsize for offset in (pointer, *strides)):
            raise ValueError(f"{name} is a misaligned device array; pass a copy of it")
        device = getattr(value, "device", None)
        number = getattr(device, "id", getattr(device, "index", None))  # CuPy's, PyTorch's
        known = isinstance(number, int) and number >= 0
        return cls(pointer, shape, strides, value, number if known else None, dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # No stream is named, because a call returns only once its results are complete.
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.pointer if self.size else 0, False),
            "strides": None if self.is_packed else self.strides,
        }

    def get(self) -> NDArray[np.float64]:
        """A copy on the host, of the same shape."""
        if self.reader is None:
            raise TypeError("this is a view of another library's array; copy it with that library")
        return self.reader(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_packed(self) -> bool:
        """Whether it is C-ordered float64 with no gaps."""
        axes = zip(self.shape, self.strides, c_strides(self.shape), strict=True)
        in_order = self.size == 0 or all(size == 1 or a == b for size, a, b in axes)
        return in_order and self.dtype == np.float64

    def broadcast_to(self, shape: tuple[int, ...]) -> "DeviceArray":
        """A view that repeats this one along new leading axes, and along those of size 1."""
        own = (stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - self.ndim), *own))

    def swapaxes(self, first: int, second: int) -> "DeviceArray":
        """A view with two axes exchanged."""
        axes = list(zip(self.shape, self.strides, strict=True))
        axes[first], axes[second] = axes[second], axes[first]
        shape, strides = zip(*axes, strict=True)
        return replace(self, shape=shape, strides=strides)

    def reshape(self, *shape: int) -> "DeviceArray":
        """A view of a packed array in another shape."""
        if not self.is_packed or math.prod(shape) != self.size:
            raise ValueError(f"cannot view this {self!r} in the shape {shape}")
        return replace(self, shape=shape, strides=c_strides(shape))

    def split(self, shapes: Iterable[tuple[int, ...]]) -> list["DeviceArray"]:
        """Views of consecutive parts of a packed vector, in these shapes."""
        end = 0
        return [self[end : (end := end + math.prod(shape))].reshape(*shape) for shape in shapes]

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        if key and key[0] is Ellipsis:
            key = (slice(None),) * (self.ndim - len(key) + 1) + key[1:]
        pointer, axes = self.pointer, iter(zip(self.shape, self.strides, strict=True))
        kept = []
        for index in key:
            size, stride = (1, 0) if index is None else next(axes)
            chosen = range(size) if index is None else range(size)[index]
            if isinstance(chosen, range):
                kept.append((len(chosen), stride * chosen.step))
            pointer += stride * (chosen.start if isinstance(chosen, range) else chosen)
        kept.extend(axes)
        shape, strides = zip(*kept, strict=True) if kept else ((), ())
        return replace(self, pointer=pointer, shape=shape, strides=strides)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"a {self!r} was given where a host array is needed; copy it with .get()")

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {self!r} cannot be copied or pickled, as it points into a GPU")

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"


def devices_of(arrays: Iterable[Any]) -> tuple[int | None, ...]:
    """The device of each `DeviceArray` among ``arrays``."""
    return tuple([array.device for array in arrays if type(array) is DeviceArray])


def c_strides(shape: tuple[int, ...], itemsize: int = FLOAT_BYTES) -> tuple[int, ...]:
    """The strides of a C-ordered array, in bytes."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
