"""The ``cupy`` and ``pycuda`` backends."""

from psistats.arrays import Array
from psistats.backends.base import Footprint, Problem, Sensitivities, Settings, add_parameters
from psistats.backends.batch import Arrays, Batch, Targets
from psistats.backends.cuda.passes import Gradients
from psistats.backends.cuda.schedule import WARPS_PER_PROCESSOR, Schedule, Sums
from psistats.backends.cuda.startup import StartsGpus
from psistats.backends.cuda.transfers import Run
from psistats.system import tracing
from psistats.system.memory import Budget


class CudaBackend(StartsGpus):
    """Computes the primitive with one set of CUDA kernels, whichever library launches them."""

    takes_left_Z = True

    def alternatives(self) -> dict[str, list[int]]:
        usual = WARPS_PER_PROCESSOR * self.gpu(None).driver.processors
        return {"launch_blocks": [usual // 4, usual // 2, usual, 2 * usual]}

    def forward(self, problem: Problem, settings: Settings) -> Array:
        return self._run([[problem]], False, settings).forward()[0]

    def backward(
        self, problem: Problem, upstream: Array, into: Sensitivities, settings: Settings
    ) -> Array:
        if into.rows.form != problem.rows.form or upstream.shape != problem.shape:
            raise ValueError("the gradients' arrays do not match the problem")
        left_Z = into.Z if problem.left_Z is None else into.left_Z
        targets = Gradients(into.rows, into.weights, left_Z, into.Z)
        [[parameters]] = self._run([[problem]], True, settings).backward([upstream], [targets])
        return parameters

    def footprint(self, problem: Problem, backward: bool, settings: Settings) -> Footprint:
        return self._schedule([[problem]], backward, settings).footprint

    def forward_many(self, batch: Batch, arrays: Arrays, settings: Settings) -> list[Array]:
        return self._run(self._sums(batch, arrays), False, settings).forward()

    def backward_many(
        self, batch: Batch, arrays: Arrays, upstreams: Arrays, into: Targets, settings: Settings
    ) -> None:
        (rows, expectations), (drows, gradients) = batch.fill(arrays), batch.fill(into)
        run = self._run(self._sums(batch, arrays), True, settings)
        found = run.backward(upstreams, [Gradients.of(drows, each) for each in gradients])
        for given, wanted, by_pair in zip(expectations, gradients, found, strict=True):
            for (terms, _), parameters in zip(self._problems(rows, given), by_pair, strict=True):
                add_parameters(given, terms, parameters, wanted)

    def footprint_many(
        self, batch: Batch, arrays: Arrays, backward: bool, settings: Settings
    ) -> Footprint:
        return self._schedule(self._sums(batch, arrays), backward, settings).footprint

    def _sums(self, batch: Batch, arrays: Arrays) -> Sums:
        rows, expectations = batch.fill(arrays)
        return [[problem for _, problem in self._problems(rows, each)] for each in expectations]

    def _schedule(self, sums: Sums, backward: bool, settings: Settings) -> Schedule:
        return Schedule(sums, backward, settings, self.gpu(settings.device).driver.processors)

    def _run(self, sums: Sums, backward: bool, settings: Settings) -> Run:
        gpu = self.gpu(settings.device, sums[0][0].rows.form)
        schedule = self._schedule(sums, backward, settings)
        Budget(schedule.limit).require(schedule.footprint.least_device_bytes)
        if trace := tracing.current.get():
            trace.device_bytes = max(trace.device_bytes, schedule.footprint.device_bytes)
        return Run(gpu, sums, schedule)


class CupyBackend(CudaBackend):
    name = "cupy"
    adapter = "psistats.backends.cuda.cupy_driver:CupyDriver"
    needs = "NVRTC and CUDA's headers, which CuPy's [ctk] extra installs"


class PycudaBackend(CudaBackend):
    name = "pycuda"
    adapter = "psistats.backends.cuda.pycuda_driver:PycudaDriver"
    needs = "nvcc on the PATH"
