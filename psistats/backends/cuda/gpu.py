"""One GPU, whichever library drives it: its memory, its kernels, and operations on its arrays."""

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.arrays.device import DeviceArray, c_strides
from psistats.backends.cuda import programs
from psistats.backends.cuda.driver import Driver
from psistats.backends.cuda.programs import ARRAYS, KEPT_AXES, OPERANDS, SUMMED_AXES, Program
from psistats.errors import BackendError
from psistats.system import tracing
from psistats.system.machine import format_bytes
from psistats.system.memory import DEVICE_OVERHEAD, FLOAT_BYTES, floats

_THREADS = 128  # in each block of an array operation
_BLOCKS_PER_PROCESSOR = 32
_LEAST_TERMS = 256  # a thread's share of a long sum
_BRANCHES = 32  # of each node in a tree of sums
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

    @property
    def most_work(self) -> int:
        """The limit on the work of one launch, and of all queued launches together."""
        return WORK_PER_PROCESSOR * self.driver.processors

    @contextlib.contextmanager
    def session(self, arguments: Iterable[Any] = ()) -> Iterator[None]:
        """Waits at the start for others' work on ``arguments``, and at the end for our own."""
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
                job[field] = value.pointer if isinstance(value, DeviceArray) else value
        if self._queued_work + work > self.most_work:
            self.driver.synchronize()  # Ctrl-C cannot interrupt a wait, so none may be long
            self._queued_work = 0
        self._queued_work += work
        self.driver.launch(self._kernels[program][name], grid, threads, job)

    def launch_over(
        self, span: slice, program: Program, name: str, work: int = _ENTRY_WORK, /, **fields: Any
    ) -> None:
        """Queue a kernel for some indices, each of that much ``work``, in bounded launches."""
        step = max(1, self.most_work // work)
        for begin in range(span.start or 0, span.stop, step):
            size = min(step, span.stop - begin)
            grid = min(-(-size // _THREADS), _BLOCKS_PER_PROCESSOR * self.driver.processors), 1
            self.launch(
                program, name, grid, _THREADS, size * work, span=(begin, begin + size), **fields
            )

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
            operands=[each.pointer for each in operands] + [0] * (OPERANDS - len(operands)),
            strides=strides,
            target_strides=[0] * (KEPT_AXES - into.ndim) + target_strides,
            sizes=[sizes.get(axis, 1) for axis in order],
            slices=slices,
            operation=operation,
        )
        if slices > 1:
            self.fold(target, into)

    def fold(self, slices: DeviceArray, into: DeviceArray) -> None:
        """``into += slices.sum(axis=0)``, for packed arrays, by a tree that overwrites slices."""
        count, is_root = len(slices), False
        while not is_root:
            size, count = count * into.size, -(-count // _BRANCHES)
            width, is_root = count * into.size, count == 1
            fields = {"size": size, "width": width, "target": into if is_root else None}
            work = _ENTRY_WORK * min(_BRANCHES, len(slices))
            self.launch_over(slice(width), ARRAYS, "psi_fold", work, entries=slices, **fields)

    def symmetrize(self, matrices: DeviceArray) -> None:
        """Add to each of (K, M, M) its transpose."""
        span, order = slice(matrices.size), matrices.shape[1]
        self.launch_over(span, ARRAYS, "psi_symmetrize", matrices=matrices, order=order)


def _count_transfer(entries: int) -> None:
    if trace := tracing.current.get():
        trace.transfers += 1
        trace.transfer_bytes += floats(entries)
