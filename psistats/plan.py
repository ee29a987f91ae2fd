"""Decides how a call will run: the method, the backend and the blocks."""

import functools
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from psistats import backends
from psistats.backends import Backend, Footprint, Settings
from psistats.backends.base import DEFAULT_MEMORY_LIMIT
from psistats.call import Call
from psistats.covariances.closed_form import SumOfTerms, closed_form
from psistats.covariances.job import Integrator, Job
from psistats.covariances.quadrature import Quadrature
from psistats.covariances.rules import RuleSize
from psistats.covariances.terms import NoClosedFormError, expand
from psistats.errors import BackendError, FallbackWarning, MemoryLimitError, warn
from psistats.machine import format_bytes
from psistats.rows import Form

_NO_FOOTPRINT = Footprint(0, 1, 0, 0)
_SMALL_OBJECTS = 2**16  # bytes allowed for Python's own objects and NumPy's buffers
_LEAST_GPU_WORK = 1e9  # N M² Q for which "auto" looks for a GPU, which takes seconds to start

# The tuner's choices by call signature: "backend" and fields of Settings. Only `tune` sets this.
tuned: ContextVar[Mapping[str, Mapping[str, Any]]] = ContextVar("psistats_tuned")


class Options(NamedTuple):
    """What the user asked of a PSICOMP."""

    backend: str = "auto"
    settings: Settings = Settings()
    rule: RuleSize = RuleSize()
    direct: bool = False  # results stay on the GPU
    gpu_only: bool = False  # "auto" may not choose the host


class Strategy(NamedTuple):
    integrator: Integrator
    job: Job
    reason: str  # for the backend
    direct: bool = False


class Blocking(NamedTuple):
    rows: int  # given to the integrator at a time
    backend_limit: int | None
    footprint: Footprint  # the backend's largest
    own_bytes: int  # the integrator's
    least_own_bytes: int


def choose(call: Call, options: Options) -> Strategy:
    """The integrator and the backend for a call."""
    form, settings = call.rows.form, options.settings
    try:
        integrator = closed_form(expand(call.kernel, call.Z.shape[1], form))
    except NoClosedFormError as error:
        integrator = Quadrature(call.kernel, form, options.rule, str(error))

    if call.devices:
        settings = settings._replace(device=_common_device(call, settings.device))
    needs_gpu = bool(call.devices) or options.direct or options.gpu_only
    name, reason = options.backend, "it was named"
    if choice := _tuned_choice(call, name, needs_gpu, settings.device):
        name, reason = choice.pop("backend"), "the tuner chose it" if name == "auto" else reason
        unset = {key: value for key, value in choice.items() if getattr(settings, key) is None}
        settings = settings._replace(**unset)

    if name == "auto" and needs_gpu:
        backend, reason = backends.load_gpu(settings.device), "it is the first that works on a GPU"
    elif name == "auto":
        backend, reason = _automatic(call, integrator, settings.device)
    elif needs_gpu and name not in backends.GPU_NAMES:
        raise BackendError(
            f"backend {name!r} does not take arrays on a GPU; "
            "use backend='auto', or copy them to the host"
        )
    else:
        backend = backends.load(name)
    if form not in backend.forms:
        raise BackendError(
            f"backend {backend.name!r} does not take {form.name.lower()} inputs; "
            "use backend='cpu' or 'auto' for them"
        )
    job = Job(call.Z, call.rows, call.first, call.second, backend, settings)
    return Strategy(integrator, job, reason, options.direct)


def _tuned_choice(
    call: Call, asked: str, needs_gpu: bool, device: int | None
) -> dict[str, Any] | None:
    """The tuner's choice for this call, unless it goes against what the user asked for."""
    choices = tuned.get(None)
    choice = choices.get(call.signature) if choices else None
    if not choice or asked not in ("auto", choice["backend"]):
        return None
    if needs_gpu and choice["backend"] not in backends.GPU_NAMES:
        return None
    if obstacle := backends.why_not(choice["backend"], device):
        warn(f"a tuned choice is ignored: {obstacle}", FallbackWarning)
        return None
    return dict(choice)


def _common_device(call: Call, wanted: int | None) -> int | None:
    devices = sorted(device for device in {*call.devices, wanted} if device is not None)
    if len(devices) > 1:
        raise ValueError(f"the arrays and `device` name the GPUs {devices}; expected only one")
    return devices[0] if devices else None


def _automatic(call: Call, integrator: Integrator, device: int | None) -> tuple[Backend, str]:
    is_large = call.rows.mean.size * len(call.Z) ** 2 >= _LEAST_GPU_WORK
    if is_large and _suits_gpu(call, integrator) and (gpu := backends.find_gpu(device)):
        return gpu, "the problem is large enough for a GPU"
    return _host_backend()


def _suits_gpu(call: Call, integrator: Integrator) -> bool:
    """A per-row psi2 takes longer to copy back than to compute, and only RBFs need a backend."""
    if call.rows.form == Form.FULL_GAUSSIAN or call.second.per_row:
        return False
    if isinstance(integrator, SumOfTerms):
        return any(term.envelope for term in integrator.signals)
    return integrator.primitive_only


@functools.cache  # so that the warning comes once
def _host_backend() -> tuple[Backend, str]:
    try:
        return backends.load("cpu"), "it is the fastest on the host"
    except BackendError as error:
        warn(f"using the far slower NumPy backend, because {error}", FallbackWarning)
        return backends.load("numpy"), str(error)


def blocking(strategy: Strategy) -> Blocking:
    """Share the memory limit between the integrator and the backend, for both passes.

    The default limit grows to what a problem needs at the least. One that the user set raises.
    """
    integrator, job = strategy.integrator, strategy.job
    count = len(job.rows.mean)
    if count == 0:
        return Blocking(1, None, _NO_FOOTPRINT, 0, 0)
    memory = integrator.memory(job)
    fixed, per_row = 8 * memory.fixed + _SMALL_OBJECTS, 8 * memory.per_row
    smallest = _footprint(integrator, job.cut(slice(1)))
    least = max(fixed + per_row + smallest.least_host_bytes, smallest.least_device_bytes)
    limit = job.settings.memory_limit or max(DEFAULT_MEMORY_LIMIT, least)
    if limit < least:
        raise MemoryLimitError(limit, least)

    affordable = 1 + (limit - least) // 2 // per_row if per_row else count
    rows = min(count, affordable, memory.most_rows or count)
    own = fixed + rows * per_row
    on_host = not smallest.least_device_bytes
    backend_limit = limit - own if on_host else job.settings.memory_limit
    block = job.cut(slice(rows))._replace(
        settings=job.settings._replace(memory_limit=backend_limit)
    )
    return Blocking(rows, backend_limit, _footprint(integrator, block), own, fixed + per_row)


def _footprint(integrator: Integrator, job: Job) -> Footprint:
    passes = [
        job.backend.footprint(problem, backward, job.settings)
        for problem in integrator.problems(job)
        for backward in (False, True)
    ]
    return Footprint(*map(max, zip(_NO_FOOTPRINT, *passes, strict=True)))


class Bytes(NamedTuple):
    host: int
    device: int

    def __str__(self) -> str:
        return f"{format_bytes(self.host)} host, {format_bytes(self.device)} device"


@dataclass(frozen=True)
class Plan:
    """How a problem would be computed. Peaks are for the larger of the value and gradient calls."""

    problem: str
    backend: str
    reason: str
    exact: bool
    method: str
    block_rows: int  # rows that the covariance code takes at a time
    backend_block_rows: int  # rows that each of the backend's threads takes at a time
    threads: int
    peak_bytes: Bytes  # outputs plus working memory
    min_peak_bytes: Bytes  # the least that any blocking could reach

    def __str__(self) -> str:
        inner = f", {self.backend_block_rows} in the backend" if self.backend_block_rows else ""
        lines = {
            "problem": self.problem,
            "backend": f"{self.backend}, because {self.reason}",
            "method": f"{'exact' if self.exact else 'approximate'}: {self.method}",
            "blocks": f"{self.block_rows} rows at a time{inner}; threads: {self.threads}",
            "peak": self.peak_bytes,
            "least peak": self.min_peak_bytes,
        }
        return "\n".join(f"{name:<11} {text}" for name, text in lines.items())


def make_plan(call: Call, strategy: Strategy, is_cached: bool) -> Plan:
    """Describe a strategy, without computing."""
    blocks, integrator = blocking(strategy), strategy.integrator
    footprint, outputs = blocks.footprint, max(call.value_bytes(), call.gradient_bytes())
    outputs *= 2 if is_cached else 1  # the cache keeps a copy
    return Plan(
        problem=call.signature,
        backend=strategy.job.backend.name,
        reason=strategy.reason,
        exact=integrator.warning is None,
        method=integrator.method,
        block_rows=blocks.rows,
        backend_block_rows=footprint.block_rows,
        threads=footprint.threads,
        peak_bytes=Bytes(outputs + blocks.own_bytes + footprint.host_bytes, footprint.device_bytes),
        min_peak_bytes=Bytes(
            outputs + blocks.least_own_bytes + footprint.least_host_bytes,
            footprint.least_device_bytes,
        ),
    )
