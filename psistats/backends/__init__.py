"""The registry of backends. Each is imported and started on first use.

A third party adds one through an entry point in the group ``psistats.backends``.
"""

import functools
import importlib
import importlib.metadata

from psistats.backends.base import Backend, Footprint, Problem, Sensitivities, Settings
from psistats.errors import BackendError

__all__ = ["Backend", "Footprint", "Problem", "Sensitivities", "Settings"]

_BUILT_IN = {
    "numpy": "psistats.backends.reference:NumpyBackend",
    "cpu": "psistats.backends.cpu:CpuBackend",
}
_started: dict[str, Backend] = {}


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


def why_not(name: str) -> str | None:
    """The reason that a backend does not work here, or None if it does."""
    try:
        load(name)
    except BackendError as error:
        return str(error)
    return None


def available_backends() -> list[str]:
    """The names of the backends that work on this machine. This starts any GPU that it finds."""
    return [name for name in names() if why_not(name) is None]
