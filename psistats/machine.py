"""What the host offers: cores, memory, and a say over BLAS's threads."""

import contextlib
import functools
import math
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from psistats.locks import LOCK

_PROCESS = Path("/proc/self")


def default_threads() -> int:
    """The cores that this process may run on, capped by its CPU quota and ``OMP_NUM_THREADS``."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    cores = min(cores, _cpu_quota())
    cap = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(cap)) if cap.isdecimal() and int(cap) > 0 else cores


@functools.cache
def total_memory() -> int:
    """Bytes of physical memory, or the container's limit where that is lower."""
    limits = [sys.maxsize]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    files = ("memory.max", "memory.limit_in_bytes")
    return min(limits + [limit for (limit,) in _group_limits("memory", *files)])


@functools.cache
def _cpu_quota() -> int:
    quotas = _group_limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min((math.ceil(time / period) for time, period in quotas), default=sys.maxsize)


def _group_limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in those of the files that exist, for each control group that sets a limit."""
    for folder in _group_folders(controller):
        with contextlib.suppress(OSError):
            paths = [folder / name for name in files]
            words = " ".join(path.read_text() for path in paths if path.exists()).split()
            if words and all(word.isdecimal() for word in words):  # no limit is "max" or -1
                yield [int(word) for word in words]


def _group_folders(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in cgroup v1 and v2."""
    try:
        groups = os.fsdecode((_PROCESS / "cgroup").read_bytes()).splitlines()
        mounts = os.fsdecode((_PROCESS / "mountinfo").read_bytes()).splitlines()
    except OSError:  # not Linux
        return
    for _, names, path in (group.split(":", 2) for group in groups):
        for fields in (mount.split(" ") for mount in mounts if " - cgroup" in mount):
            in_first = controller in names.split(",") and controller in fields[-1].split(",")
            if in_first or (not names and fields[-3] == "cgroup2"):
                # A container may see only its own part of the tree.
                root, group = fields[3], Path(path)
                below = group.relative_to(root) if group.is_relative_to(root) else Path()
                yield from (fields[4] / part for part in (below, *below.parents))


def format_bytes(count: float) -> str:
    """A size for people, in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


class _BlasLimit:
    """Lists its holders, so that overlapping threads restore the setting exactly once."""

    def __init__(self) -> None:
        self._holders: list[int] = []
        self._limiter: Any = None
        self._controller: Any = None
        self._modules_seen = 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_other_threads)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        holder = threading.get_ident()
        with LOCK:
            if not self._holders:
                self._limiter = self._limit()
            self._holders.append(holder)
        try:
            yield
        finally:
            self._release(holder)

    def _release(self, holder: int) -> None:
        with LOCK:
            self._holders.remove(holder)
            if not self._holders and self._limiter:
                self._limiter.restore_original_limits()

    def _forget_other_threads(self) -> None:
        for holder in [each for each in self._holders if each != threading.get_ident()]:
            self._release(holder)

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
