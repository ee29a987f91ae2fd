"""The registry of backends. Each is imported and started on first use.

A third party adds one through an entry point in the group ``psistats.backends``.
"""

import functools
import importlib
import importlib.metadata
import os
from typing import cast

from psistats.backends.base import (
    Backend,
    BusyGpuError,
    Footprint,
    NoGpuError,
    Problem,
    Sensitivities,
    Settings,
)
from psistats.backends.batch import Batch, Expectation, RbfSum
from psistats.backends.device import Check, GpuBackend
from psistats.errors import BackendError, FallbackWarning, warn
from psistats.rows import Form, Rows

__all__ = [
    "Backend",
    "Batch",
    "Expectation",
    "Footprint",
    "Form",
    "Problem",
    "RbfSum",
    "Rows",
    "Sensitivities",
    "Settings",
]

_BUILT_IN = {
    "numpy": "psistats.backends.reference:NumpyBackend",
    "cpu": "psistats.backends.cpu:CpuBackend",
    "cupy": "psistats.backends.cuda.backend:CupyBackend",
    "pycuda": "psistats.backends.cuda.backend:PycudaBackend",
}
GPU_NAMES = ("cupy", "pycuda")  # in order of preference
_started: dict[str, Backend] = {}
# Why a GPU backend was last passed over, by name, device, check and process: a fork loses the GPU.
_passed_over: dict[tuple[str, int, Check, int], tuple[type[BackendError], str]] = {}


@functools.cache
def _plugins() -> dict[str, str]:
    found = importlib.metadata.entry_points(group="psistats.backends")
    return {entry.name: entry.value for entry in found if entry.name not in _BUILT_IN}


def names() -> list[str]:
    """Every registered backend, whether or not it works here."""
    return [*_BUILT_IN, *_plugins()]


def check_name(name: str) -> None:
    """Raise unless ``name`` is "auto" or a registered backend."""
    known = isinstance(name, str) and (name == "auto" or name in _BUILT_IN or name in _plugins())
    if not known:
        raise ValueError(f"backend is {name!r}; expected one of {['auto', *names()]}")


def load(name: str) -> Backend:
    """The working backend of that name. Raises `BackendError` with the reason if there is none."""
    if name not in _started:
        target = _BUILT_IN.get(name) or _plugins().get(name)
        if target is None:
            raise BackendError(f"backend {name!r} is not installed; there are {names()}")
        module, _, attribute = target.partition(":")
        try:
            factory = getattr(importlib.import_module(module), attribute)
        except ImportError as error:
            raise BackendError(f"backend {name!r} is not available: {error}") from error
        _started.setdefault(name, factory())
    return _started[name]


def load_gpu(device: int | None) -> GpuBackend:
    """The first GPU backend that works on that device. Raises `BackendError` if none does."""
    backend, obstacles = _search_gpus(device, Check(Form.GAUSSIAN))
    if backend is None:
        raise BackendError("no GPU backend works here:\n" + "\n".join(obstacles))
    return backend


def find_gpu(device: int | None, check: Check) -> GpuBackend | None:
    """The first GPU backend that works on that device and passes the check, or None."""
    return _search_gpus(device, check)[0]


def _search_gpus(device: int | None, check: Check) -> tuple[GpuBackend | None, list[str]]:
    """A failure is warned of once, and only a busy GPU is tried again."""
    obstacles = []
    for name in GPU_NAMES:
        key = name, device or 0, check, os.getpid()
        known, reason = _passed_over.get(key, (None, ""))
        if known in (None, BusyGpuError):
            try:
                backend = cast(GpuBackend, load(name))
                backend.device(device, check)
                return backend, []
            except BackendError as error:
                is_new = (type(error), str(error)) not in _passed_over.values()
                kind, reason = _passed_over[key] = type(error), str(error)
                if is_new and kind not in (known, NoGpuError):
                    warn(f"a GPU backend is passed over, because {reason}", FallbackWarning)
        obstacles.append(reason)
    return None, obstacles


def why_not(name: str, device: int | None = None) -> str | None:
    """The reason that a backend does not work here, or None if it does."""
    try:
        load(name).verify(device)
    except BackendError as error:
        return str(error)
    return None


def available_backends() -> list[str]:
    """The names of the backends that work on this machine. This starts any GPU that it finds."""
    return [name for name in names() if why_not(name) is None]
