"""A registry of readers for other libraries' objects, so that the core imports none of them."""

import importlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

_readers: dict[str, list[Callable[..., Any]]] = defaultdict(list)
frameworks: dict[str, Any] = {}  # `psistats.torch` and `psistats.jax` enter themselves


def framework(library: str) -> Any:
    """The bridge to "torch" or "jax", which the user need not have imported."""
    if library not in frameworks:
        importlib.import_module(f"psistats.{library}")
    return frameworks[library]


def register(kind: str, reader: Callable[..., Any]) -> None:
    """``kind`` is "kernel", "inputs" or "posterior". A reader gives None for what it can't read."""
    _readers[kind].append(reader)


def read(kind: str, *arguments: Any) -> Any:
    """What the first reader that knows the object makes of it, or None."""
    for reader in _readers[kind]:
        if (found := reader(*arguments)) is not None:
            return found
    return None
