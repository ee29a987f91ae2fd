"""A driver that runs the CUDA sources on the CPU. It is test equipment, and says nothing of speed.

"Device" memory is the C heap, so that AddressSanitizer sees its bounds, and starts as NaN.
"""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np

from psistats.backends.cuda.backend import CudaBackend
from psistats.backends.cuda.driver import Driver
from psistats.backends.cuda.programs import KERNELS

EQUIPMENT = Path(__file__).parent / "equipment"
ORDERS = {"forward": 0, "reverse": 1, "shuffled": 2}
_STATUSES = [None, "wrong argument size", "divergent barrier", "trap", "bad launch"]
_one_launch = threading.Lock()


@functools.cache
def store():
    """Where builds are kept. Processes of one run share them through the variable."""
    if "PSISTATS_EMULATOR_STORE" in os.environ:
        return Path(os.environ["PSISTATS_EMULATOR_STORE"])
    directory = tempfile.mkdtemp(prefix="psistats-emulator-")
    atexit.register(shutil.rmtree, directory)
    return Path(directory)


def build(source):
    """The path of a shared library that exports ``emulate_<kernel>`` for each kernel."""
    signatures = {name: job for file in KERNELS.values() for name, job in file.items()}
    exports = [f"EMULATE({name}, psi::{job})" for name, job in signatures.items() if name in source]
    text = "\n".join([(EQUIPMENT / "emulator.h").read_text(encoding="utf-8"), source, *exports])
    flags = shlex.split(os.environ.get("PSISTATS_EMULATOR_FLAGS", "-O1"))
    library = store() / f"{hashlib.sha256(repr((text, flags)).encode()).hexdigest()}.so"
    if not library.exists():
        unfinished = library.with_suffix(f".{os.getpid()}")
        # Fortified long jumps refuse to change stacks, and unique symbols would join libraries.
        command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", *flags]
        command += ["-fno-gnu-unique", "-fno-strict-aliasing", "-x", "c++", "-", "-o", unfinished]
        subprocess.run(command, input=text.encode(), check=True)
        unfinished.rename(library)
    return library


class EmulatorError(Exception):
    pass


class EmulatedDriver(Driver):
    failures = (EmulatorError,)
    description = "CPU emulator (not a GPU)"
    processors = 1
    float64_rate = 1e15  # a pretence, so that "auto" chooses it on any host

    def __init__(self, device):
        self.order, self.capacity = ORDERS["shuffled"], 2**30
        self.used = self.peak = self.queued = 0
        self._local = threading.local()

    @classmethod
    def count_devices(cls):
        return 2

    @staticmethod
    def is_busy(error):
        return False

    @contextlib.contextmanager
    def activate(self):
        before, self._local.active = getattr(self._local, "active", False), True
        try:
            yield
        finally:
            self._local.active = before

    def _require_context(self):
        assert getattr(self._local, "active", False), "the driver was used outside a session"

    def compile(self, source, names):
        library = ctypes.CDLL(str(build(source)))
        return [getattr(library, f"emulate_{name}") for name in names]

    def launch(self, kernel, grid, threads, job):
        self._require_context()
        self.queued += 1
        shape = (ctypes.c_uint * 4)(*grid, threads, self.order)
        with _one_launch:
            status = kernel(shape, job.tobytes(), ctypes.c_size_t(job.nbytes))
        if status:
            raise EmulatorError(_STATUSES[status])

    def allocate(self, size):
        self._require_context()
        if self.used + size > self.capacity:
            raise MemoryError
        memory = np.full(size, 0xFF, np.uint8)
        self._count(size)
        weakref.finalize(memory, self._count, -size)
        return memory.ctypes.data, memory

    def _count(self, size):
        self.used += size
        self.peak = max(self.peak, self.used)

    def clear(self, pointer, size):
        self._require_context()
        ctypes.memset(pointer, 0, size)

    def upload(self, pointer, source):
        self._require_context()
        ctypes.memmove(pointer, source.ctypes.data, source.nbytes)

    def download(self, target, pointer):
        self._require_context()
        ctypes.memmove(target.ctypes.data, pointer, target.nbytes)

    def synchronize(self):
        self._require_context()
        self.queued = 0

    def wait_for(self, pointers):
        self._require_context()


class EmulatedBackend(CudaBackend):
    name = "emulator"
    adapter = f"{__name__}:EmulatedDriver"
    needs = "g++"
