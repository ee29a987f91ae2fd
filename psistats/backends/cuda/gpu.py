"""One GPU, whichever library drives it: its memory, its kernels, and operations on its arrays."""

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from psistats import tracing
from psistats.arrays import Array
from psistats.backends.cuda import programs
from psistats.backends.cuda.driver import Driver
from psistats.backends.cuda.programs import ARRAYS, KEPT_AXES, OPERANDS, SUMMED_AXES, Program
from psistats.device import DeviceArray, c_strides
from psistats.errors import BackendError
from psistats.machine import format_bytes

_THREADS = 128  # a block, in array operations
_BLOCKS_PER_PROCESSOR = 32
_LEAST_TERMS = 256  # a thread's share of a long sum
SUM_BYTES = 2**20  # the most working memory that a long sum takes
PRODUCT, QUOTIENT, WIDTH = range(3)  # what a contraction does with its two operands


class Gpu:
    """Every method but `session` and `read` must be called inside a session."""

    def __init__(self, backend: str, driver: Driver, device: int) -> None:
        self.backend, self.driver, self.device = backend, driver, device
        self._kernels: dict[Program, dict[str, Any]] = {}
        self._compiling = threading.Lock()

    @contextlib.contextmanager
    def session(self, arguments: Iterable[Any] = ()) -> Iterator[None]:
        """Others' work here and on ``arguments`` is complete at the start, and ours at the end."""
        arrays = [each for each in arguments if isinstance(each, DeviceArray) and each.size]
        try:
            with self.driver.activate():
                self.driver.wait_for([array.pointer for array in arrays])
                self.driver.synchronize()
                yield
                self.driver.synchronize()
        except BackendError:
            raise
        except self.driver.failures as error:
            raise BackendError(
                f"backend {self.backend!r} failed on GPU {self.device}: {error}. "
                "Run `python -m psistats` to check the installation, or use backend='cpu'"
            ) from error

    def launch(
        self, program: Program, name: str, grid: tuple[int, int], threads: int, **fields: Any
    ) -> None:
        """Queue a kernel. Fields that are left out or None are 0."""
        signatures = programs.KERNELS[program.file]
        if program not in self._kernels:
            with self._compiling:
                if program not in self._kernels:
                    kernels = self.driver.compile(program.source(), list(signatures))
                    self._kernels[program] = dict(zip(signatures, kernels, strict=True))
        job = np.zeros(1, programs.STRUCTS[signatures[name]])
        for field, value in fields.items():
            if value is not None:
                job[field] = value.pointer if isinstance(value, DeviceArray) else value
        self.driver.launch(self._kernels[program][name], grid, threads, job)

    def _launch_over(self, size: int, name: str, /, **fields: Any) -> None:
        blocks = min(-(-size // _THREADS), _BLOCKS_PER_PROCESSOR * self.driver.processors)
        if blocks:
            self.launch(ARRAYS, name, (blocks, 1), _THREADS, **fields)

    def empty(self, *shape: int) -> DeviceArray:
        size = 8 * math.prod(shape)
        try:
            pointer, owner = self.driver.allocate(size) if size else (0, None)
        except MemoryError:
            raise MemoryError(
                f"backend {self.backend!r} could not allocate {format_bytes(size)} on GPU "
                f"{self.device}. Lower memory_limit, pass fewer rows, or free memory on that GPU"
            ) from None
        return DeviceArray(pointer, shape, c_strides(shape), owner, self.device, reader=self.read)

    def zeros(self, *shape: int) -> DeviceArray:
        array = self.empty(*shape)
        if array.size:
            self.driver.clear(array.pointer, 8 * array.size)
        return array

    def packed(self, array: Array | DeviceArray) -> DeviceArray:
        """``array`` as C-ordered float64 on the device, copied only if it is not that already."""
        if isinstance(array, DeviceArray) and array.is_packed:
            return array
        target = self.empty(*array.shape)
        if isinstance(array, DeviceArray):
            axes = [axis for axis in zip(array.shape, array.strides, strict=True) if axis[0] != 1]
            sizes, strides = zip(*[(1, 0)] * (KEPT_AXES - len(axes)), *axes, strict=True)
            self._launch_over(
                array.size,
                "psi_convert",
                target=target,
                source=array,
                strides=strides,
                sizes=sizes,
                is_single=array.dtype == np.float32,
            )
        elif array.size:
            self.driver.upload(target.pointer, np.ascontiguousarray(array, np.float64))
            _count_transfer(array.size)
        return target

    def download(self, array: DeviceArray, target: Array | None = None) -> Array:
        """A copy on the host, in ``target`` if that is given. It must be C-ordered."""
        target = np.empty(array.shape) if target is None else target
        if array.size:
            source = self.packed(array)
            self.driver.download(target, source.pointer)
            _count_transfer(array.size)
        return target

    def read(self, array: DeviceArray) -> Array:
        """`download`, in a session of its own."""
        with self.session():
            return self.download(array)

    def contract(
        self,
        subscripts: str,
        *operands: DeviceArray,
        into: DeviceArray,
        operation: int = PRODUCT,
        in_slices: bool = True,
    ) -> None:
        """``into += numpy.einsum(subscripts, *operands)``, summed in a fixed order.

        ``operation`` may stand in for the product of two operands. With ``in_slices`` a long sum
        with few results is shared between threads, which takes `SUM_BYTES` and a packed target.
        """
        inputs, kept = subscripts.split("->")
        labels = inputs.split(",")
        sizes = dict(zip(kept, into.shape, strict=True))
        for axes, operand in zip(labels, operands, strict=True):
            sizes.update(zip(axes, operand.shape, strict=True))
        if 0 in sizes.values():
            return
        summed = [axis for axis, size in sizes.items() if axis not in kept and size > 1]
        summed.sort(key=sizes.__getitem__, reverse=True)
        order = kept.rjust(KEPT_AXES) + "".join(summed).ljust(SUMMED_AXES)
        strides = np.zeros((OPERANDS, len(order)), np.int64)
        for line, axes, operand in zip(strides, labels, operands, strict=False):
            steps = dict(zip(axes, operand.strides, strict=True))
            line[:] = [steps.get(axis, 0) // 8 for axis in order]
        longest = sizes[summed[0]] if summed and in_slices else 1
        slices = max(1, min(longest // _LEAST_TERMS, SUM_BYTES // (8 * into.size)))
        target = into if slices == 1 else self.zeros(slices, into.size)
        self._launch_over(
            target.size,
            "psi_contract",
            target=target,
            operands=[each.pointer for each in operands] + [0] * (OPERANDS - len(operands)),
            strides=strides,
            target_strides=[0] * (KEPT_AXES - into.ndim) + [step // 8 for step in into.strides],
            sizes=[sizes.get(axis, 1) for axis in order],
            slices=slices,
            operation=operation,
        )
        if slices > 1:
            self.add_slices(target, into)

    def add_slices(self, slices: DeviceArray, into: DeviceArray) -> None:
        """``into += slices.sum(axis=0)``, for packed arrays."""
        flat = slices.reshape(len(slices), into.size)
        self.contract("si->i", flat, into=into.reshape(into.size), in_slices=False)

    def fold(self, slices: DeviceArray) -> DeviceArray:
        """The sum over the first axis, which overwrites the first slice."""
        self.add_slices(slices[1:], slices[0])
        return slices[0]

    def mirror(self, matrices: DeviceArray) -> None:
        """Copy the upper triangles of (K, M, M) onto the lower."""
        count, order, _ = matrices.shape
        self._launch_over(matrices.size, "psi_mirror", matrices=matrices, count=count, order=order)

    def first_outside(self, array: DeviceArray, low: float, high: float) -> int | None:
        """The flat index of the first entry of a packed array that is not within the bounds."""
        first = self.packed(np.array([array.size], np.int64).view(np.float64))
        self._launch_over(
            array.size,
            "psi_check_range",
            values=array,
            size=array.size,
            low=low,
            high=high,
            first=first,
        )
        index = int(self.download(first).view(np.int64)[0])
        return index if index < array.size else None


def _count_transfer(entries: int) -> None:
    if trace := tracing.current.get():
        trace.transfers += 1
        trace.transfer_bytes += 8 * entries
