"""Keeps freed device memory for the next allocation, because each real free waits for the GPU."""

import contextlib
import gc
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

# No other library can claim spare memory, so there is never much. A larger block is not pooled.
MOST_SPARE_BYTES, _MOST_SPARE_BLOCKS = 2**29, 256


class Lease:
    """A block returns to the pool when this object is garbage-collected."""


class _Spare(NamedTuple):
    pointer: int
    size: int
    last_read: int  # when another stream may last have been told to read it; 0 if never


class Pool:
    """Serves one stream, whose work runs in order, so a freed block can be reused at once.

    It takes no lock, as the garbage collector may end a lease in the middle of any method. Whoever
    pops a block from the dictionary has it.
    """

    def __init__(self, allocate: Callable[[int], int], free: Callable[[int], None]) -> None:
        self._allocate, self._free, self._process = allocate, free, os.getpid()
        self._spare: dict[_Spare, bool] = {}  # oldest first
        self._clock = itertools.count(1)
        self._waited = 0  # all work queued before this time is complete

    def take(self, size: int) -> tuple[int, Lease]:
        """A pointer to at least ``size`` bytes. Raises MemoryError if the device has no room."""
        size, lease = _size_class(size), Lease()
        pointer = self._reuse(size) or self._new(size)
        weakref.finalize(lease, self._give_back, pointer, size, self._waited).atexit = False
        return pointer, lease

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Enter this around each wait for all streams. A result is handed out only after one."""
        began = next(self._clock)
        yield
        self._waited = began

    def _reuse(self, size: int) -> int | None:
        for block in reversed(self._spare.copy()):
            fits = block.size == size and block.last_read <= self._waited
            if fits and self._spare.pop(block, False):
                return block.pointer
        return None

    def _new(self, size: int) -> int:
        try:
            return self._allocate(size)
        except MemoryError:
            gc.collect()  # a dropped model may still hold its data
            self._shrink(0)
            return self._allocate(size)

    def _give_back(self, pointer: int, size: int, waited: int) -> None:
        if os.getpid() != self._process:
            return  # it is the parent's
        if size > MOST_SPARE_BYTES:
            self._free(pointer)
            return
        last_read = 0 if waited == self._waited else next(self._clock)
        self._spare[_Spare(pointer, size, last_read)] = True
        self._shrink(MOST_SPARE_BYTES)

    def _shrink(self, most_bytes: int) -> None:
        kept = 0
        for count, block in enumerate(reversed(self._spare.copy()), 1):
            kept += block.size
            if (kept > most_bytes or count > _MOST_SPARE_BLOCKS) and self._spare.pop(block, False):
                self._free(block.pointer)


def _size_class(size: int) -> int:
    """Rounded up by at most an eighth, or to 512 bytes, so that similar sizes share blocks."""
    step = max(512, 1 << size.bit_length() >> 4)
    return size if size > MOST_SPARE_BYTES else -(-size // step) * step
