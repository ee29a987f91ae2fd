"""All that the launch logic needs from a GPU library."""

import abc
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import NDArray

COMPILER_OPTIONS = ("--std=c++17",)


class Driver(abc.ABC):
    """One device's primary context and default stream. Pointers are plain integers.

    Every method of an instance is called inside `activate`, from any thread.
    """

    failures: tuple[type[Exception], ...]  # what the library raises
    description: str
    processors: int
    float64_rate: float  # multiply-adds a second, at the peak

    @abc.abstractmethod
    def __init__(self, device: int) -> None: ...

    @classmethod
    @abc.abstractmethod
    def count_devices(cls) -> int:
        """How many GPUs there are. It creates no context, and raises if they cannot be used."""

    @staticmethod
    @abc.abstractmethod
    def is_busy(error: BaseException) -> bool:
        """Whether one of `failures` says that the device is full or taken, which may pass."""

    @abc.abstractmethod
    def activate(self) -> AbstractContextManager[None]:
        """Make the context current on this thread, and afterwards restore what was."""

    @abc.abstractmethod
    def compile(self, source: str, names: list[str]) -> list[Any]:
        """The kernels of those names."""

    @abc.abstractmethod
    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, job: NDArray[Any]) -> None:
        """Queue a kernel. ``job`` (1,) is its one argument, a struct passed by value."""

    @abc.abstractmethod
    def allocate(self, size: int) -> tuple[int, Any]:
        """A pointer to ``size`` > 0 bytes and an object that keeps them, or a MemoryError."""

    @abc.abstractmethod
    def clear(self, pointer: int, size: int) -> None:
        """Set ``size`` bytes to zero."""

    @abc.abstractmethod
    def upload(self, pointer: int, source: NDArray[Any]) -> None:
        """Copy from a C-ordered array."""

    @abc.abstractmethod
    def download(self, target: NDArray[Any], pointer: int) -> None:
        """Copy to a C-ordered array, once queued work is done."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Wait for all the work in this context, on every stream."""

    @abc.abstractmethod
    def wait_for(self, pointers: Iterable[int]) -> None:
        """Wait for any other contexts that own this memory. Raises if it is out of reach."""
