"""The ``cupy`` and ``pycuda`` backends."""

from typing import Any

from psistats import tracing
from psistats.arrays import Array
from psistats.backends.base import Footprint, Problem, Sensitivities, Settings
from psistats.backends.cuda.array_functions import DeviceFunctions
from psistats.backends.cuda.gpu import Gpu
from psistats.backends.cuda.passes import Pass
from psistats.backends.cuda.schedule import WARPS_PER_PROCESSOR, Schedule, Scheduler
from psistats.backends.cuda.startup import StartsGpus
from psistats.device import DeviceArray
from psistats.errors import MemoryLimitError
from psistats.rows import Form, Rows


class CudaBackend(StartsGpus):
    """Computes the primitive with one set of CUDA kernels, whichever library launches them."""

    forms = frozenset({Form.GAUSSIAN, Form.SPIKE_AND_SLAB})
    takes_left_Z = True

    def alternatives(self) -> dict[str, list[int]]:
        usual = WARPS_PER_PROCESSOR * self.gpu(None).driver.processors
        return {"launch_blocks": [usual // 4, usual // 2, usual, 2 * usual]}

    def footprint(self, problem: Problem, backward: bool, settings: Settings) -> Footprint:
        processors = self.gpu(settings.device).driver.processors
        return Scheduler(problem, backward, settings).footprint(processors)

    def forward(self, problem: Problem, settings: Settings) -> Array:
        gpu, schedule = self._prepare(problem, False, settings)
        with gpu.session():
            return Pass(gpu, problem, schedule).forward()

    def backward(
        self, problem: Problem, upstream: Array, into: Sensitivities, settings: Settings
    ) -> Array:
        if into.rows.form != problem.rows.form or upstream.shape != problem.shape:
            raise ValueError("the gradients' arrays do not match the problem")
        gpu, schedule = self._prepare(problem, True, settings)
        with gpu.session():
            return Pass(gpu, problem, schedule).backward(upstream, into)

    def _array_functions(self, rows: Rows, settings: Settings) -> Any:
        if isinstance(rows.mean, DeviceArray):
            return DeviceFunctions(self.gpu(settings.device))
        return super()._array_functions(rows, settings)

    def _prepare(
        self, problem: Problem, backward: bool, settings: Settings
    ) -> tuple[Gpu, Schedule]:
        gpu, scheduler = self.gpu(settings.device), Scheduler(problem, backward, settings)
        if scheduler.least.device_bytes > scheduler.limit:
            raise MemoryLimitError(scheduler.limit, scheduler.least.device_bytes)
        schedule = scheduler.best(gpu.driver.processors)
        if trace := tracing.current.get():
            trace.device_bytes = max(trace.device_bytes, schedule.device_bytes)
        return gpu, schedule


class CupyBackend(CudaBackend):
    name = "cupy"
    adapter = "psistats.backends.cuda.cupy_driver:CupyDriver"
    needs = "NVRTC and CUDA's headers, which CuPy's [ctk] extra installs"


class PycudaBackend(CudaBackend):
    name = "pycuda"
    adapter = "psistats.backends.cuda.pycuda_driver:PycudaDriver"
    needs = "nvcc on the PATH"
