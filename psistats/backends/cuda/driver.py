"""All that the launch logic needs from a GPU library."""

import abc
from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import NDArray

COMPILER_OPTIONS = ("--std=c++17",)


class Driver(abc.ABC):
    """One device's primary context and default stream. Pointers are plain integers.

    Every method but `activate` is called only inside it, from any thread.
    """

    failures: tuple[type[Exception], ...]  # what the library raises
    out_of_memory: type[Exception]
    description: str
    processors: int

    @abc.abstractmethod
    def __init__(self, device: int) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def count_devices() -> int:
        """How many GPUs there are. It creates no context."""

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
        """A pointer to ``size`` > 0 bytes, and an object that frees them when it is dropped."""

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
        """Wait for all the work on the device, on every stream."""
