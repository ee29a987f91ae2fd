"""The internal interface through which a program uses a GPU. ``backends/cuda`` implements it."""

import abc
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from psistats.arrays.device import DeviceArray
from psistats.backends.base import Backend
from psistats.rows import Form

DOUBLE, MIXED = "double", "mixed"
# Rounding grows with the columns of Z, and past these it would break the promise of 1e-6. A full
# covariance's work for each row and point must be double, and would leave little to gain.
MOST_MIXED_COLUMNS = {Form.GAUSSIAN: 24, Form.SPIKE_AND_SLAB: 8, Form.FULL_GAUSSIAN: 0}


class Check(NamedTuple):
    """The kernels that a GPU must get right before a call is trusted to it."""

    form: Form
    is_covariance: bool = False
    is_mixed: bool = False


class Device(Protocol):
    """One GPU. It has all of `array_functions` too. Call its methods only inside a `session`."""

    @property
    def float64_rate(self) -> float:
        """Its peak number of multiply-adds a second."""

    @property
    def filling_rows(self) -> int:
        """The least rows that give all of its processors work."""

    def session(self, arrays: Iterable[Any] = ()) -> AbstractContextManager[None]:
        """Waits at the start for others' work on ``arrays``, and at the end for our own."""

    def packed(self, array: Any) -> DeviceArray:
        """``array`` as C-ordered float64 on the device, copied only if it is not that already."""

    def to_host(self, array: Any) -> Any:
        """A host copy of a device array. Anything else is returned as it is."""

    def zeros(self, shape: tuple[int, ...]) -> DeviceArray: ...

    def add(self, left: Any, right: Any) -> DeviceArray: ...

    def add_to(self, target: DeviceArray, array: Any) -> None: ...

    def first_outside(self, ranges: Sequence[tuple[DeviceArray, float, float]]) -> list[int | None]:
        """For each (packed array, low, high), the flat index of the first entry out of range."""

    def first_suspect(
        self, matrices: DeviceArray, allowances: dict[str, float], memory_limit: int | None
    ) -> int | None:
        """The first matrix that seems not to be a covariance, even with `inputs.allowances`."""


class GpuBackend(Backend):
    """A backend that also takes and returns device arrays."""

    @abc.abstractmethod
    def device(self, number: int | None, *checks: Check) -> Device:
        """That GPU, or the first. Raises `BackendError` unless it works and passes the checks."""
