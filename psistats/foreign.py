"""Where the modules that know another library register their readers, so that no other need."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

_readers: dict[str, list[Callable[..., Any]]] = defaultdict(list)


def register(kind: str, reader: Callable[..., Any]) -> None:
    """For a "kernel", "inputs" or a "posterior". A reader gives None for what is not its own."""
    _readers[kind].append(reader)


def read(kind: str, *arguments: Any) -> Any:
    """What the first reader that knows the object makes of it, or None."""
    for reader in _readers[kind]:
        if (found := reader(*arguments)) is not None:
            return found
    return None
