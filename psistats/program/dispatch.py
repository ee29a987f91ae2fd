"""Chooses the backend and the settings for one run."""

import functools
from collections.abc import Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple, cast

from psistats import backends
from psistats.backends import Backend, Batch, Settings
from psistats.backends.boxes import BoxBackend
from psistats.backends.device import MIXED, MOST_MIXED_COLUMNS, Check, Device, GpuBackend
from psistats.errors import BackendError, FallbackWarning, warn
from psistats.expectations.rules import RuleSize
from psistats.program.arguments import SUMS
from psistats.program.formulas import Formulas, Structure
from psistats.system.machine import default_threads

_LEAST_GPU_WORK = 1e9  # N M² Q for which "auto" looks for a GPU, which takes seconds to start
# Float64 multiply-adds a second that a GPU needs to match one core: AVX2 at 3.75 GHz.
_CORE_RATE = 30e9
_MIXED_GAIN = 7  # Mixed precision takes this many times fewer float64 operations.

# The tuner's choices by call signature: "backend" and fields of Settings. Only `tune` sets this.
tuned: ContextVar[Mapping[str, Mapping[str, Any]]] = ContextVar(
    "psistats_tuned", default=MappingProxyType({})
)


class Options(NamedTuple):
    """What the user asked of a PSICOMP."""

    backend: str = "auto"
    settings: Settings = Settings()
    rule: RuleSize = RuleSize()
    direct: bool = False  # results stay on the GPU
    gpu_only: bool = False  # "auto" may not choose the host


class Dispatch(NamedTuple):
    backend: Backend
    settings: Settings
    reason: str  # why this backend was chosen

    def backend_for(self, batch: Batch) -> Backend:
        """The chosen backend, unless the batch has covariances and that cannot compute them."""
        if self.backend.takes_covariance or not batch.is_covariance:
            return self.backend
        host = _host_backend()[0]
        message = f"backend {self.backend.name!r} does not compute covariances of RBFs"
        warn(f"{message}, so {host.name!r} computes those", FallbackWarning)
        return host

    def device(self) -> Device:
        """The GPU to run on. The backend must be one that uses a GPU."""
        return cast(GpuBackend, self.backend).device(self.settings.device)


def choose(
    structure: Structure,
    formulas: Formulas,
    options: Options,
    count: int,
    devices: tuple[Any, ...],
    choices: Mapping[str, Any],
) -> Dispatch:
    """``devices`` are the GPUs that the arguments are on, and ``choices`` are the tuner's."""
    name, settings = options.backend, options.settings
    if devices:
        settings = settings._replace(device=_common_device(devices, settings.device))
    needs_gpu, reason = bool(devices) or options.direct or options.gpu_only, "it was named"
    if structure.is_uniform:
        if needs_gpu:
            raise BackendError(
                "uniform inputs are computed on the host; use no GPU array or option"
            )
        return Dispatch(BoxBackend(), settings, "uniform inputs are always computed in NumPy")
    choice = choices and choices.get(structure.signature(count))
    if choice and _applies(choice["backend"], name, needs_gpu, settings.device):
        name, reason = choice["backend"], "the tuner chose it" if name == "auto" else reason
        unset = [key for key, value in settings._asdict().items() if value is None]
        settings = settings._replace(**{key: choice[key] for key in unset if key in choice})

    backend: Backend
    if name == "auto" and needs_gpu:
        backend, reason = backends.load_gpu(settings.device), "it is the first that works on a GPU"
    elif name == "auto":
        backend, reason = _automatic(structure, formulas, count, settings)
    elif needs_gpu and name not in backends.GPU_NAMES:
        raise BackendError(
            f"backend {name!r} does not take arrays on a GPU; "
            "use backend='auto', or copy them to the host"
        )
    else:
        backend = backends.load(name)
    if structure.form not in backend.forms:
        raise BackendError(
            f"backend {backend.name!r} does not take {structure.form.name.lower()} inputs; "
            "use backend='cpu' or 'auto' for them"
        )
    return Dispatch._make((backend, settings, reason))


def _applies(chosen: str, asked: str, needs_gpu: bool, device: int | None) -> bool:
    """The tuner's choice may not go against what the user asked for."""
    if asked not in ("auto", chosen) or (needs_gpu and chosen not in backends.GPU_NAMES):
        return False
    if obstacle := backends.why_not(chosen, device):
        warn(f"a tuned choice is ignored: {obstacle}", FallbackWarning)
    return not obstacle


def _common_device(given: tuple[Any, ...], wanted: int | None) -> int | None:
    devices = sorted(device for device in {*given, wanted} if device is not None)
    if len(devices) > 1:
        raise ValueError(f"the arrays and `device` name the GPUs {devices}; expected only one")
    return devices[0] if devices else None


def _automatic(
    structure: Structure, formulas: Formulas, count: int, settings: Settings
) -> tuple[Backend, str]:
    points, columns = structure.Z
    # Only RBFs need a backend, and what is kept by row takes longer to copy back than to compute.
    if (
        count * points * (structure.other_points or points) * columns >= _LEAST_GPU_WORK
        and formulas.primitives
        and structure.outputs.psi2 == SUMS
    ):
        may_mix = can_mix(structure, formulas)
        is_mixed = may_mix and settings.precision == MIXED
        check = Check(structure.form, structure.outputs.covariance, is_mixed)
        if gpu := backends.find_gpu(settings.device, check):
            return _faster(gpu, settings, may_mix)
    return _host_backend()


def can_mix(structure: Structure, formulas: Formulas) -> bool:
    """Whether a GPU has mixed precision for such calls."""
    has_pairs = structure.outputs.psi2 and not (structure.other_points or structure.outputs.certain)
    is_narrow = structure.Z[1] <= MOST_MIXED_COLUMNS[structure.form]
    return bool(has_pairs and formulas.primitives and is_narrow)


def _faster(backend: GpuBackend, settings: Settings, may_mix: bool) -> tuple[Backend, str]:
    """Chooses between that GPU and the host. Most consumer cards run float64 at 1/64 speed."""
    host, cores = _host_backend()[0], settings.threads or default_threads()
    if host.name != "cpu":
        return backend, "the problem is large enough for a GPU"
    worth = backend.device(settings.device).float64_rate / _CORE_RATE
    balance = f"the GPU's float64 speed is that of {worth:.1f} cores, and the host gives {cores}"
    if worth > cores:
        return backend, f"the problem is large, {balance}"
    if not may_mix or _MIXED_GAIN * worth <= cores:
        return host, balance
    if settings.precision == MIXED:
        return backend, f"the problem is large, and mixed precision outweighs that {balance}"
    return host, f"{balance}; with precision='mixed' the GPU would be worth using"


@functools.cache  # so that the warning comes once
def _host_backend() -> tuple[Backend, str]:
    try:
        return backends.load("cpu"), "it is the fastest on the host"
    except BackendError as error:
        warn(f"using the far slower NumPy backend, because {error}", FallbackWarning)
        return backends.load("numpy"), str(error)
