"""One GPU, whichever library drives it: its memory, its kernels, and operations on its arrays."""

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.arrays.device import DeviceArray, c_strides
from psistats.backends.cuda import programs
from psistats.backends.cuda.driver import Driver
from psistats.backends.cuda.programs import (
    ARRAYS,
    FOLDED,
    KEPT_AXES,
    OPERANDS,
    SUMMED_AXES,
    Program,
)
from psistats.errors import BackendError
from psistats.system import tracing
from psistats.system.machine import format_bytes
from psistats.system.memory import DEVICE_OVERHEAD, FLOAT_BYTES, floats

_THREADS = 128  # in each block of an array operation
_BLOCKS_PER_PROCESSOR = 32
_LEAST_TERMS = 256  # a thread's share of a long sum
_MOST_JOINED = 2**15  # Arrays of up to this many entries are joined, to go up in one transfer.
PRODUCT, QUOTIENT, WIDTH = range(3)  # what a contraction does with its two operands

# Work is counted in float64 operations. A consumer card's processor does two in a clock cycle, so
# this much takes it about 0.4 s, well inside the 2 s after which a display's watchdog steps in.
WORK_PER_PROCESSOR = 2**30
_ENTRY_WORK = 16  # for an entry of an array, whose time goes to memory traffic


class Gpu:
    """Every method but `session` and `read` must be called inside a session."""

    def __init__(self, backend: str, driver: Driver, device: int) -> None:
        self.backend, self.driver, self.device = backend, driver, device
        self._kernels: dict[Program, dict[str, Any]] = {}
        self._compiling = threading.Lock()
        self._queued_work = 0
        self._thread = threading.local()  # It notes whether the thread is in a session.

    @property
    def most_work(self) -> int:
        """The limit on the work of one launch, and of all queued launches together."""
        return WORK_PER_PROCESSOR * self.driver.processors

    @contextlib.contextmanager
    def session(self, arguments: Iterable[Any] = ()) -> Iterator[None]:
        """Waits at the start for others' work on ``arguments``, and at the end for our own."""
        arrays = [each for each in arguments if isinstance(each, DeviceArray) and each.size]
        was_inside = getattr(self._thread, "is_inside", False)
        if was_inside and not arrays:  # The outer session waits for both.
            yield
            return
        self._thread.is_inside = True
        try:
            with self.driver.activate():
                self.driver.wait_for([array.pointer for array in arrays])
                self._wait()
                yield
                self._wait()
        except BackendError:
            raise
        except self.driver.failures as error:
            raise BackendError(
                f"backend {self.backend!r} failed on GPU {self.device}: {error}. "
                "Run `python -m psistats` to check the installation, or use backend='cpu'"
            ) from error
        finally:
            self._thread.is_inside = was_inside

    def _wait(self) -> None:
        self.driver.synchronize()
        self._queued_work = 0

    def launch(
        self,
        program: Program,
        name: str,
        grid: tuple[int, int],
        threads: int,
        work: int,
        **fields: Any,
    ) -> None:
        """Queue a kernel. Fields that are left out or None are 0."""
        signatures = programs.KERNELS[program.file]
        if program not in self._kernels:
            with self._compiling:
                if program not in self._kernels:
                    kernels = self.driver.compile(program.source(), list(signatures))
                    self._kernels[program] = dict(zip(signatures, kernels, strict=True))
        job = np.zeros(1, programs.struct(signatures[name]))
        for field, value in fields.items():
            if value is not None:
                job[field] = list(map(_plain, value)) if type(value) is list else _plain(value)
        if self._queued_work + work > self.most_work:
            self._wait()  # Ctrl-C cannot interrupt a wait, so none may be long.
        self._queued_work += work
        self.driver.launch(self._kernels[program][name], grid, threads, job)

    def launch_over(
        self, span: slice, program: Program, name: str, work: int = _ENTRY_WORK, /, **fields: Any
    ) -> None:
        """Queue a kernel for some indices, each of that much ``work``, in bounded launches."""
        step = max(1, self.most_work // work)
        for begin in range(span.start or 0, span.stop, step):
            size = min(step, span.stop - begin)
            self.launch_for(size, program, name, work, span=(begin, begin + size), **fields)

    def launch_for(
        self, count: int, program: Program, name: str, work: int, /, **fields: Any
    ) -> None:
        """Queue a kernel whose threads share out ``count`` indices, each of that much ``work``."""
        grid = min(-(-count // _THREADS), _BLOCKS_PER_PROCESSOR * self.driver.processors), 1
        self.launch(program, name, grid, _THREADS, count * work, **fields)

    def empty(self, *shape: int) -> DeviceArray:
        size = floats(math.prod(shape))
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
            self.driver.clear(array.pointer, floats(array.size))
        return array

    def several_zeros(self, shapes: Sequence[tuple[int, ...]]) -> list[DeviceArray]:
        """Arrays of zeros that are allocated and cleared as one."""
        return self.zeros(sum(map(math.prod, shapes))).split(shapes)

    def several_packed(self, arrays: Sequence[Array]) -> list[DeviceArray]:
        """Copies of host arrays. Small ones go up together, as a transfer has a fixed cost."""
        small = [each for each in arrays if each.size <= _MOST_JOINED]
        joined = self.packed(np.concatenate([np.empty(0), *small], axis=None))
        parts = iter(joined.split([each.shape for each in small]))
        return [next(parts) if each.size <= _MOST_JOINED else self.packed(each) for each in arrays]

    def packed(self, array: Array | DeviceArray) -> DeviceArray:
        """``array`` as C-ordered float64 on the device, copied only if it is not that already."""
        if isinstance(array, DeviceArray) and array.is_packed:
            return array
        target = self.empty(*array.shape)
        if isinstance(array, DeviceArray):
            axes = [axis for axis in zip(array.shape, array.strides, strict=True) if axis[0] != 1]
            sizes, strides = zip(*[(1, 0)] * (KEPT_AXES - len(axes)), *axes, strict=True)
            self.launch_over(
                slice(array.size),
                ARRAYS,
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
        self, subscripts: str, *operands: DeviceArray, into: DeviceArray, operation: int = PRODUCT
    ) -> None:
        """``into += numpy.einsum(subscripts, *operands)``, summed in a fixed order.

        ``operation`` may stand in for the product of two operands. A long sum with few results is
        shared between threads, which takes up to `DEVICE_OVERHEAD` and a packed target.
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
        longest = sizes[summed[0]] if summed else 1
        terms = math.prod(sizes[axis] for axis in summed)
        slices = max(1, min(longest // _LEAST_TERMS, DEVICE_OVERHEAD // floats(into.size)))
        work = _ENTRY_WORK * -(-terms // slices)  # of a thread
        if summed and work * _THREADS > WORK_PER_PROCESSOR:  # even one block would take too long
            for half in slice(longest // 2), slice(longest // 2, None):
                halves = (
                    operand[tuple(half if axis == summed[0] else slice(None) for axis in axes)]
                    for axes, operand in zip(labels, operands, strict=True)
                )
                self.contract(subscripts, *halves, into=into, operation=operation)
            return
        order = kept.rjust(KEPT_AXES) + "".join(summed).ljust(SUMMED_AXES)
        strides = np.zeros((OPERANDS, len(order)), np.int64)
        for line, axes, operand in zip(strides, labels, operands, strict=False):
            steps = dict(zip(axes, operand.strides, strict=True))
            line[:] = [steps.get(axis, 0) // FLOAT_BYTES for axis in order]
        target = into if slices == 1 else self.zeros(slices, into.size)
        target_strides = [step // FLOAT_BYTES for step in into.strides]
        self.launch_over(
            slice(target.size),
            ARRAYS,
            "psi_contract",
            work,
            target=target,
            operands=[*operands] + [None] * (OPERANDS - len(operands)),
            strides=strides,
            target_strides=[0] * (KEPT_AXES - into.ndim) + target_strides,
            sizes=[sizes.get(axis, 1) for axis in order],
            slices=slices,
            operation=operation,
        )
        if slices > 1:
            self.fold([(target, into)])

    def fold(self, sums: Sequence[tuple[DeviceArray, DeviceArray]]) -> None:
        """``into += slices.sum(axis=0)`` for each (slices, into), which are packed and distinct."""
        if not sums:
            return
        spare = [0] * (FOLDED - len(sums))
        counts, sizes = [len(each) for each, _ in sums], [into.size for _, into in sums]
        self.launch_for(
            sum(sizes),
            ARRAYS,
            "psi_fold",
            _ENTRY_WORK * sum(each.size for each, _ in sums) // max(1, sum(sizes)),
            span=(0, sum(sizes)),
            slices=[each for each, _ in sums] + spare,
            targets=[into for _, into in sums] + spare,
            counts=counts + spare,
            sizes=sizes + spare,
        )

    def symmetrize(self, matrices: DeviceArray) -> None:
        """Add to each of (K, M, M) its transpose."""
        span, order = slice(matrices.size), matrices.shape[1]
        self.launch_over(span, ARRAYS, "psi_symmetrize", matrices=matrices, order=order)


def _plain(value: Any) -> Any:
    """A field as a kernel takes it. An absent or empty array is a null pointer."""
    if isinstance(value, DeviceArray):
        return value.pointer if value.size else 0
    return 0 if value is None else value


def _count_transfer(entries: int) -> None:
    if trace := tracing.current.get():
        trace.transfers += 1
        trace.transfer_bytes += floats(entries)
