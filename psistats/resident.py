"""Runs a strategy whose arguments are on a GPU, or whose results are to stay there."""

from collections.abc import Callable
from typing import Any

import numpy as np

from psistats import execute
from psistats.arrays import RANGES, refuse_entry, require
from psistats.backends.cuda.backend import CudaBackend
from psistats.backends.cuda.gpu import Gpu
from psistats.call import Call
from psistats.covariances.job import Gradients, Job, Reduction, Statistics
from psistats.covariances.on_device import on_device
from psistats.device import DeviceArray
from psistats.errors import FallbackWarning, warn
from psistats.inputs import CONDITIONS
from psistats.plan import Strategy
from psistats.rows import Rows

_Move = Callable[[Any], Any]


def forward(call: Call, strategy: Strategy) -> Statistics:
    """`execute.forward`, with results on the device if the strategy is direct."""
    residence = _Residence(call, strategy)
    with residence.gpu.session(), np.errstate(all="ignore"):
        job = residence.job()
        if residence.integrator:
            results = residence.integrator.forward(job, call.shapes())
        else:
            results = execute.forward(*residence.on_host(job))
        return Statistics(*map(residence.deliver, results))


def backward(
    call: Call, strategy: Strategy, upstream: Statistics, with_weights: bool = False
) -> Gradients:
    """`execute.backward`. The gradient for theta is on the host in any case."""
    assert strategy.integrator.primitive_only or not with_weights
    residence = _Residence(call, strategy)
    with residence.gpu.session(), np.errstate(all="ignore"):
        job, upstream = residence.job(), Statistics(*map(residence.fetch, upstream))
        if residence.integrator:
            zeros: Callable[..., Any] = residence.gpu.zeros
            total = Gradients(
                np.zeros(call.parameter_count),
                np.zeros(call.Z.shape),
                Rows(*(zeros(*array.shape) for array in job.rows if array is not None)),
                zeros(len(job.rows.mean), call.second.sums) if with_weights else None,
            )
            residence.integrator.backward(job, upstream, total)
        else:
            total = execute.backward(*residence.on_host(job), upstream, with_weights)
        deliver = residence.deliver
        rows = Rows(*map(deliver, total.rows))
        return Gradients(total.theta, deliver(total.Z), rows, deliver(total.weights))


def to_host(call: Call, strategy: Strategy) -> Call:
    """The same call, with copies of its arrays on the host."""
    backend = strategy.job.backend
    assert isinstance(backend, CudaBackend)
    gpu = backend.gpu(strategy.job.settings.device)

    def fetch(array: Any) -> Any:
        return _to_host(gpu, array)

    with gpu.session():
        first, second = (
            each._replace(weights=fetch(each.weights)) for each in (call.first, call.second)
        )
        rows = Rows(*map(fetch, call.rows))
        return call._replace(Z=fetch(call.Z), rows=rows, first=first, second=second, devices=())


def _to_host(gpu: Gpu, array: Any) -> Any:
    if isinstance(array, DeviceArray):
        return gpu.download(array)
    return None if array is None else np.ascontiguousarray(array)


class _Residence:
    """Moves arrays to where the integrator works, and results to where the caller wants them."""

    def __init__(self, call: Call, strategy: Strategy) -> None:
        self._call, self._strategy = call, strategy
        backend = strategy.job.backend
        assert isinstance(backend, CudaBackend)
        self.gpu: Gpu = backend.gpu(strategy.job.settings.device)
        has_rows = len(call.rows.mean) > 0
        self.integrator = on_device(strategy.integrator, self.gpu) if has_rows else None
        self.fetch: _Move = self._to_device if self.integrator else self._to_host
        self.deliver: _Move = self._to_device if strategy.direct else self._to_host
        if has_rows and not self.integrator:
            warn(
                f"arrays for {call.kernel.label} are copied between the GPU and the host: "
                "only a lone RBF or a lone Linear keeps them on the device",
                FallbackWarning,
            )

    def job(self) -> Job:
        """Values on the device are checked here, as no GPU had been chosen before."""
        job = self._strategy.job
        Z = self._to_host(job.Z)
        if Z is not job.Z:
            require("Z", Z, "finite")
        rows = Rows(*map(self._checked, CONDITIONS, job.rows, CONDITIONS.values()))
        first, second = (
            Reduction(self._checked("weights", weights, "finite"), per_row)
            for weights, per_row in (job.first, job.second)
        )
        return job._replace(Z=Z, rows=rows, first=first, second=second)

    def on_host(self, job: Job) -> tuple[Call, Strategy]:
        call = self._call._replace(Z=job.Z, rows=job.rows, first=job.first, second=job.second)
        return call, self._strategy._replace(job=job)

    def _checked(self, name: str, array: Any, condition: str) -> Any:
        if isinstance(array, DeviceArray):
            array = self.gpu.packed(array)
            index = self.gpu.first_outside(array, *RANGES[condition])
            if index is not None:
                value = self.gpu.download(array.reshape(array.size)[index])
                shape = (
                    array.shape[:1] if name == "weights" and array.shape[1] == 1 else array.shape
                )
                refuse_entry(name, np.unravel_index(index, shape), value, condition)
        return self.fetch(array)

    def _to_device(self, array: Any) -> Any:
        if isinstance(array, np.ndarray) and array.size and array.strides[0] == 0:
            array = self.gpu.packed(array[0]).broadcast_to(array.shape)  # only one row travels
        return None if array is None else self.gpu.packed(array)

    def _to_host(self, array: Any) -> Any:
        return _to_host(self.gpu, array)
