"""The pool of device memory, over an allocator that only keeps accounts."""

import gc
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from psistats.backends.cuda import pool


class Device:
    def __init__(self, capacity=2**40):
        self.blocks, self.capacity, self._pointers = {}, capacity, itertools.count(1)
        self.pool = pool.Pool(self.allocate, self.blocks.pop)

    @property
    def used(self):
        return sum(self.blocks.copy().values())

    def allocate(self, size):
        if self.used + size > self.capacity:
            raise MemoryError
        self.blocks[pointer := next(self._pointers)] = size
        return pointer

    def wait(self):
        with self.pool.waiting():
            pass


@pytest.mark.parametrize("size", [1, 512, 513, 4097, 10**6, 2**29 - 1])
def test_a_block_is_large_enough_wastes_little_and_is_reused_at_once(size):
    device = Device()
    pointer = device.pool.take(size)[0]
    assert size <= device.blocks[pointer] <= max(size + 511, 1.125 * size)
    assert device.pool.take(size)[0] == pointer


def test_a_result_is_reused_only_after_a_wait_that_began_once_it_was_dropped():
    device = Device()
    pointer, lease = device.pool.take(8)
    device.wait()
    with device.pool.waiting():
        del lease
    other = device.pool.take(8)
    assert other[0] != pointer
    device.wait()
    assert device.pool.take(8)[0] == pointer


@pytest.mark.parametrize(("size", "kept"), [(8, 256), (2**27, 4), (2**29 + 1, 0)])
def test_little_is_kept_spare(size, kept):
    device = Device()
    leases = [device.pool.take(size) for _ in range(300)]
    leases.clear()
    assert len(device.blocks) == kept


def test_garbage_is_collected_before_memory_is_refused():
    device = Device(4096)
    gc.disable()
    try:
        cycle = [device.pool.take(4096)]
        cycle.append(cycle)
        del cycle
        assert device.blocks[device.pool.take(1024)[0]] == device.used == 1024
    finally:
        gc.enable()


def test_threads_never_share_a_block():
    device, holders, interval = Device(), {}, sys.getswitchinterval()

    def work(thread):
        for _ in range(2000):
            pointer, lease = device.pool.take(8)
            assert holders.setdefault(pointer, thread) == thread
            device.wait()
            del holders[pointer], lease

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
