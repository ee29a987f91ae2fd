"""Finds the host's cores and memory, and limits the threads of BLAS and OpenMP."""

import contextlib
import ctypes
import functools
import math
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from psistats.system.locks import LOCK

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
    limits = _group_limits("memory", "memory.max", "memory.limit_in_bytes")
    return min([_physical_memory(), *(limit for (limit,) in limits)])


def _physical_memory() -> int:
    if sys.platform == "win32":
        # A MEMORYSTATUSEX starts with its own size, and its second 64-bit word is the total.
        status = (ctypes.c_uint64 * 8)(64)
        return status[1] if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else sys.maxsize
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (ValueError, OSError):
        return sys.maxsize


@functools.cache
def _cpu_quota() -> int:
    quotas = _group_limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min((math.ceil(time / period) for time, period in quotas), default=sys.maxsize)


def _group_limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in those of the files that exist, for each control group that sets a limit."""
    for folder in _group_folders(controller):
        with contextlib.suppress(OSError):
            paths = [folder / name for name in files]
            words = b" ".join(path.read_bytes() for path in paths if path.exists()).split()
            if words and all(word.isdigit() for word in words):  # no limit is "max" or -1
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


class _Lowered(NamedTuple):
    """A library that has been set to one thread."""

    library: Any  # threadpoolctl's controller for it
    former_threads: int


class _OneThread:
    """A context in which the libraries of one of threadpoolctl's APIs have one thread.

    It does not use threadpoolctl's own contexts, which undo whatever another thread has set in the
    meantime, and from version 3.8 make OpenBLAS ignore every other thread until they end.
    """

    def __init__(self, user_api: str) -> None:
        self._user_api = user_api
        self._to_restore: dict[int, list[_Lowered]] = {}  # for each thread that is inside
        self._libraries: list[Any] = []
        self._modules_seen = 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_other_threads)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        thread = threading.get_ident()
        if thread in self._to_restore:
            yield
            return
        try:
            self._enter(thread)
            yield
        finally:
            self._leave(thread)

    def _enter(self, thread: int) -> None:
        with LOCK:
            is_first = not self._to_restore
            lowered = self._to_restore[thread] = []
            for library in self._loaded_libraries():
                if not is_first and _is_process_wide(library):
                    continue
                if (former_threads := library.num_threads or 1) > 1:
                    _set_threads(library, 1)
                    if library.num_threads == 1:  # unless a limit on another thread forbade it
                        lowered.append(_Lowered(library, former_threads))

    def _leave(self, thread: int) -> None:
        is_own = thread == threading.get_ident()  # a forked child leaves for the threads it lacks
        with LOCK:
            for each in self._to_restore.pop(thread, ()):
                is_shared = _is_process_wide(each.library)
                if is_shared and self._to_restore:  # the last thread to leave restores it
                    next(iter(self._to_restore.values())).append(each)
                # Any other number than 1 was set by someone else since, and so it stays.
                elif (is_shared or is_own) and each.library.num_threads == 1:
                    _set_threads(each.library, each.former_threads)

    def _forget_other_threads(self) -> None:
        for thread in self._to_restore.keys() - {threading.get_ident()}:
            self._leave(thread)

    def _loaded_libraries(self) -> list[Any]:
        if self._modules_seen != len(sys.modules):  # an import may have loaded another library
            try:
                from threadpoolctl import ThreadpoolController
            except ImportError:  # installed without its requirements; only speed is at stake
                return []
            self._libraries = ThreadpoolController().select(user_api=self._user_api).lib_controllers
            self._modules_seen = len(sys.modules)
        return self._libraries


def _is_process_wide(library: Any) -> bool:
    """Whether all threads are known to share its limit. Any other is each thread's to restore."""
    if library.internal_api == "openblas":
        return bool(library.threading_layer != "openmp")
    if library.prefix == "vcomp":  # Microsoft's OpenMP
        return True
    # Later versions of threadpoolctl call MKL_Set_Num_Threads_Local instead.
    return "MKL_Set_Num_Threads" in getattr(library, "check_symbols", ())


def _set_threads(library: Any, count: int) -> None:
    library.set_num_threads(count)
    if hasattr(library, "clear_controlling_thread"):  # or no other thread could set it again
        library.clear_controlling_thread()


# After a matrix product BLAS's workers spin for up to 100 ms, on the cores that ours need.
one_blas_thread = _OneThread("blas")
one_openmp_thread = _OneThread("openmp")
