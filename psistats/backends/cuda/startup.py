"""Finds a GPU library's devices, and starts and checks each on its first use."""

import os
import pkgutil
import threading

from psistats.backends.base import BusyGpuError, NoGpuError
from psistats.backends.cuda import libcuda
from psistats.backends.cuda.device import CudaDevice
from psistats.backends.cuda.driver import Driver
from psistats.backends.cuda.gpu import Gpu
from psistats.backends.cuda.self_check import first_fault
from psistats.backends.device import Check, GpuBackend
from psistats.errors import BackendError
from psistats.rows import Form

# Each check compiles its own kernels, so the others wait for their first use.
_AT_START = Check(Form.GAUSSIAN), Check(Form.SPIKE_AND_SLAB)


class StartsGpus(GpuBackend):
    """The start-up half of a CUDA backend. A subclass names the library."""

    adapter: str  # its `Driver`, as module:class
    needs: str  # what it needs to compile, for a message

    def __init__(self) -> None:
        self._driver_type = self._import_driver()
        try:
            self._devices = self._driver_type.count_devices()
        except BackendError as error:
            raise BackendError(f"backend {self.name!r} cannot run: {error}") from None
        except self._driver_type.failures as error:
            raise self._kind_of(error)(
                f"backend {self.name!r} could not start NVIDIA's driver: {error}. Check "
                "`nvidia-smi`, and that this process was not forked from one that used CUDA"
            ) from error
        if self._devices == 0:
            raise self._no_gpu("no driver lists one")
        self._process, self._starting = os.getpid(), threading.RLock()
        self._gpus: dict[int, Gpu] = {}
        self._faults: dict[tuple[int, Check], str | None] = {}  # by device and check

    def _import_driver(self) -> type[Driver]:
        try:
            return pkgutil.resolve_name(self.adapter)
        except ImportError as error:
            if error.name == self.name:
                raise NoGpuError(
                    f"backend {self.name!r} needs a library that is not installed. "
                    f'In a clone of psistats, run: pip install ".[{self.name}]"'
                ) from error
            # Windows does not say which library was missing.
            may_be_driver = "libcuda.so" in str(error) or "DLL load failed" in str(error)
            if may_be_driver and not libcuda.is_installed():
                raise self._no_gpu(error) from error
            raise BackendError(
                f"backend {self.name!r} cannot import its library ({error}). "
                "Reinstall it for this machine's version of CUDA"
            ) from error

    def _no_gpu(self, reason: object) -> NoGpuError:
        return NoGpuError(
            f"backend {self.name!r} finds no GPU ({reason}). It needs an NVIDIA GPU and its "
            "driver: check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use backend='cpu'"
        )

    def _kind_of(self, cause: BaseException) -> type[BackendError]:
        may_pass = isinstance(cause, MemoryError) or self._driver_type.is_busy(cause)
        return BusyGpuError if may_pass else BackendError

    def gpu(self, device: int | None, *checks: Check) -> Gpu:
        """That device, or the first, once it has passed the usual self-checks and these."""
        if os.getpid() != self._process:
            raise BackendError(
                f"backend {self.name!r} was started before this process was forked, which CUDA "
                "does not survive. Start processes with 'spawn', or use backend='cpu'"
            )
        device = device or 0
        with self._starting:  # re-entered by the self-check, while other threads wait for it
            for check in *_AT_START, *checks:
                if (device, check) not in self._faults:
                    self._check(device, check)
                if fault := self._faults[device, check]:
                    raise BackendError(
                        f"backend {self.name!r} failed its self-check on GPU {device}: {fault}. "
                        "Use backend='cpu', and report this with the output of `python -m psistats`"
                    )
        return self._gpus[device]

    def _check(self, device: int, check: Check) -> None:
        if device >= self._devices:
            raise BackendError(
                f"backend {self.name!r} has no GPU {device}; device must be below {self._devices}"
            )
        try:
            self._faults[device, check] = None
            if device not in self._gpus:
                self._gpus[device] = Gpu(self.name, self._driver_type(device), device)
            self._faults[device, check] = first_fault(self, device, check)
        except BaseException as error:
            self._faults.pop((device, check), None)  # unchecked, so the next use tries again
            if not isinstance(error, (BackendError, MemoryError, *self._driver_type.failures)):
                raise
            cause = error  # One check may start another, whose error it then wraps.
            while isinstance(cause, BackendError) and cause.__cause__:
                cause = cause.__cause__
            kind = self._kind_of(cause)
            needs = "free memory and the right to use it" if kind is BusyGpuError else self.needs
            raise kind(
                f"backend {self.name!r} could not start GPU {device}: {cause}. It needs {needs}"
            ) from error

    def device(self, number: int | None, *checks: Check) -> CudaDevice:
        return CudaDevice(self.gpu(number, *checks))

    def verify(self, device: int | None = None) -> None:
        self.gpu(device)

    def describe(self) -> str:
        return self.gpu(None).driver.description
