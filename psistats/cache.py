"""A cache of results, keyed on the contents of the inputs."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash

from psistats.system.locks import LOCK
from psistats.system.machine import total_memory

DEFAULT_BYTES = 64 * 2**20
_ENTRY_OVERHEAD = 1024  # Counting the bytes of Python's objects keeps tiny entries from piling up.
_LARGEST_SHARE = 1 / 8  # One entry may take this much of the machine's memory.


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    entries: int
    bytes: int
    max_bytes: int


class _Entry(NamedTuple):
    result: Any
    saved: Any
    bytes: int


def make_key(parts: Iterable[Any]) -> Hashable:
    """A 128-bit hash of the arrays, which must be C-ordered, with their shapes and other parts."""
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
        self.clear()

    def clear(self) -> None:
        with LOCK:
            self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
            self._latest: dict[str, Hashable] = {}
            self._hits = self._misses = self._bytes = 0

    def info(self) -> CacheInfo:
        with LOCK:
            return CacheInfo(
                self._hits, self._misses, len(self._entries), self._bytes, self._max_bytes
            )

    def get(self, kind: str, key: Hashable) -> Any:
        """A copy of the stored result, or None."""
        with LOCK:
            if (entry := self._entries.get(key)) is None:
                self._misses += 1
                return None
            self._hits += 1
            self._latest[kind] = key
            self._entries.move_to_end(key)
        return _copy(entry.result)

    def saved(self, key: Hashable) -> Any:
        """What was stored beside a result, or None. This is not counted as a hit, nor copied."""
        with LOCK:
            return entry.saved if (entry := self._entries.get(key)) else None

    def put(self, kind: str, key: Hashable, result: Any, saved: Any = None) -> None:
        """Store a copy of a named tuple of arrays, unless the machine has no room for copies."""
        size = _ENTRY_OVERHEAD + sum([each.nbytes for each in (*result, saved) if each is not None])
        if size > _LARGEST_SHARE * total_memory():
            return
        with LOCK:  # the old entries go first, so that they and the copy are never both held
            self._latest[kind] = key
            self._evict(self._max_bytes - size)
        kept = _copy(result)
        with LOCK:
            if key not in self._entries:
                self._entries[key] = _Entry(kept, saved, size)
                self._bytes += size
            self._evict(self._max_bytes)

    def _evict(self, most_bytes: int) -> None:
        while self._bytes > most_bytes:
            oldest = next((old for old in self._entries if old not in self._latest.values()), None)
            if oldest is None:
                break
            self._bytes -= self._entries.pop(oldest).bytes


def _copy(result: Any) -> Any:
    """No caller shares memory with the cache: LAPACK writes even to a read-only array."""
    return result._make([None if array is None else array.copy() for array in result])
