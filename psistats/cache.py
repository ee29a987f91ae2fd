"""A cache of results, keyed on the contents of the inputs."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash

DEFAULT_BYTES = 64 * 2**20
_ENTRY_OVERHEAD = 1024  # bytes of Python objects, which would otherwise let tiny entries pile up


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    entries: int
    bytes: int
    max_bytes: int


def make_key(parts: Iterable[Any]) -> Hashable:
    """128 bits for the bytes of all C-ordered arrays, beside their shapes and the other values."""
    state, outline = xxhash.xxh3_128(), []
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(part)  # type: ignore[arg-type, unused-ignore]
            outline.append(part.shape)
        else:
            outline.append(part)
    return state.intdigest(), *outline


class Cache:
    """Drops the least recently used entries, but never the latest of each kind."""

    def __init__(self, max_bytes: int = DEFAULT_BYTES) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
            self._latest: dict[str, Hashable] = {}
            self._hits = self._misses = self._bytes = 0

    def info(self) -> CacheInfo:
        with self._lock:
            return CacheInfo(
                self._hits, self._misses, len(self._entries), self._bytes, self._max_bytes
            )

    def get(self, kind: str, key: Hashable) -> Any:
        """The stored result, or None."""
        with self._lock:
            if key not in self._entries:
                self._misses += 1
                return None
            self._hits += 1
            self._latest[kind] = key
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, kind: str, key: Hashable, result: tuple[Any, ...]) -> None:
        """Store a tuple of arrays, and make them read-only: every caller gets the same ones."""
        size = _ENTRY_OVERHEAD
        for array in result:
            size += array.nbytes
            while isinstance(array, np.ndarray):
                array.setflags(write=False)
                array = array.base
        with self._lock:
            self._latest[kind] = key
            if key not in self._entries:
                self._entries[key] = result, size
                self._bytes += size
            while self._bytes > self._max_bytes:
                oldest = next(
                    (old for old in self._entries if old not in self._latest.values()), None
                )
                if oldest is None:
                    break
                self._bytes -= self._entries.pop(oldest)[1]
