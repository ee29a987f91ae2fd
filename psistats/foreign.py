"""A registry of readers for other libraries' objects, so that the core imports none of them."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

_readers: dict[str, list[Callable[..., Any]]] = defaultdict(list)


def register(kind: str, reader: Callable[..., Any]) -> None:
    """``kind`` is "kernel", "inputs" or "posterior". A reader gives None for what it can't read."""
    _readers[kind].append(reader)


def read(kind: str, *arguments: Any) -> Any:
    """What the first reader that knows the object makes of it, or None."""
    for reader in _readers[kind]:
        if (found := reader(*arguments)) is not None:
            return found
    return None
