"""What the host offers: cores, memory, and a say over BLAS's threads."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def default_threads() -> int:
    """The cores that this process may run on, capped by ``OMP_NUM_THREADS``."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cap = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(cap)) if cap.isdecimal() and int(cap) > 0 else cores


@functools.cache
def total_memory() -> int:
    """Bytes of physical memory, or the container's limit where that is lower."""
    limits = [sys.maxsize]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def format_bytes(count: float) -> str:
    """A size for people, in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


class _BlasLimit:
    """Counts its holders, so that overlapping threads restore the setting exactly once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._limiter: Any = None
        self._controller: Any = None
        self._modules_seen = 0

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self._holders == 0:
                self._limiter = self._limit()
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if self._holders == 0 and self._limiter:
                    self._limiter.restore_original_limits()

    def _limit(self) -> Any:
        try:
            from threadpoolctl import ThreadpoolController
        except ImportError:  # installed without its requirements; only speed is at stake
            return None
        if self._modules_seen != len(sys.modules):  # an import may have loaded another BLAS
            self._controller = ThreadpoolController().select(user_api="blas")
            self._modules_seen = len(sys.modules)
        return self._controller.limit(limits=1)


# After a matrix product BLAS's workers spin for up to 100 ms, on the cores that ours need.
one_blas_thread = _BlasLimit()
