"""The ``cupy`` and ``pycuda`` backends."""

from psistats.arrays import Array
from psistats.backends.base import Footprint, Problem, Sensitivities, Settings, add_parameters
from psistats.backends.batch import Arrays, Batch, Targets
from psistats.backends.cuda.grids import BOTH, GRADIENTS, VALUES, WARPS_PER_PROCESSOR, Wanted
from psistats.backends.cuda.passes import Gradients
from psistats.backends.cuda.schedule import Schedule, Sums
from psistats.backends.cuda.startup import StartsGpus
from psistats.backends.cuda.transfers import Run
from psistats.backends.device import Check
from psistats.system import tracing
from psistats.system.memory import Budget


class CudaBackend(StartsGpus):
    """Computes the primitive with one set of CUDA kernels, whichever library launches them."""

    takes_left_Z = takes_covariance = True

    def alternatives(self) -> dict[str, list[int]]:
        usual = WARPS_PER_PROCESSOR * self.gpu(None).driver.processors
        return {"launch_blocks": [usual // 4, usual // 2, usual, 2 * usual]}

    def forward(self, problem: Problem, settings: Settings) -> Array:
        return self._run([[problem]], VALUES, settings).compute()[0]

    def backward(
        self, problem: Problem, upstream: Array, into: Sensitivities, settings: Settings
    ) -> Array:
        if into.rows.form != problem.rows.form or upstream.shape != problem.shape:
            raise ValueError("the gradients' arrays do not match the problem")
        left_Z = into.Z if problem.left_Z is None else into.left_Z
        targets = Gradients(
            into.rows, into.weights, None if problem.left is None else left_Z, into.Z
        )
        run = self._run([[problem]], GRADIENTS, settings)
        run.compute([upstream], [targets])
        return run.parameters()[0][0]

    def footprint(self, problem: Problem, backward: bool, settings: Settings) -> Footprint:
        return self._schedule([[problem]], GRADIENTS if backward else VALUES, settings).footprint

    def forward_many(self, batch: Batch, arrays: Arrays, settings: Settings) -> list[Array]:
        return self._run(self._sums(batch, arrays), VALUES, settings).compute()

    def backward_many(
        self, batch: Batch, arrays: Arrays, upstreams: Arrays, into: Targets, settings: Settings
    ) -> None:
        run = self._run(self._sums(batch, arrays), GRADIENTS, settings)
        self._differentiate(run, batch, arrays, upstreams, into)

    def single_pass_many(
        self, batch: Batch, arrays: Arrays, upstreams: Arrays, into: Targets, settings: Settings
    ) -> list[Array]:
        sums, limit = self._sums(batch, arrays), settings.memory_limit
        if limit and self._schedule(sums, BOTH, settings).footprint.least_device_bytes > limit:
            return super().single_pass_many(batch, arrays, upstreams, into, settings)
        return self._differentiate(self._run(sums, BOTH, settings), batch, arrays, upstreams, into)

    def footprint_many(
        self, batch: Batch, arrays: Arrays, backward: bool, settings: Settings
    ) -> Footprint:
        wanted = GRADIENTS if backward else VALUES
        return self._schedule(self._sums(batch, arrays), wanted, settings).footprint

    def _differentiate(
        self, run: Run, batch: Batch, arrays: Arrays, upstreams: Arrays, into: Targets
    ) -> list[Array]:
        (rows, expectations), (drows, gradients) = batch.fill(arrays), batch.fill(into)
        values = run.compute(upstreams, [Gradients.of(drows, each) for each in gradients])
        for given, wanted, by_pair in zip(expectations, gradients, run.parameters(), strict=True):
            for (terms, _), parameters in zip(self._problems(rows, given), by_pair, strict=True):
                add_parameters(given, terms, parameters, wanted)
        return values

    def _sums(self, batch: Batch, arrays: Arrays) -> Sums:
        rows, expectations = batch.fill(arrays)
        by_sum = (self._problems(rows, each, batch.is_covariance) for each in expectations)
        return [[problem for _, problem in problems] for problems in by_sum]

    def _schedule(self, sums: Sums, wanted: Wanted, settings: Settings) -> Schedule:
        return Schedule(sums, wanted, settings, self.gpu(settings.device).driver.processors)

    def _run(self, sums: Sums, wanted: Wanted, settings: Settings) -> Run:
        schedule = self._schedule(sums, wanted, settings)
        Budget(schedule.limit).require(schedule.footprint.least_device_bytes)
        sweeps = (each for grids in schedule.grids for grid in grids for each in grid.variants)
        checks = {Check(each.form, each.is_covariance, each.is_mixed) for each in sweeps}
        gpu = self.gpu(settings.device, *sorted(checks))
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
