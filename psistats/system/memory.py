"""Working memory: how much some work needs, and how much it may have. All amounts are in bytes."""

from typing import NamedTuple

from psistats.errors import MemoryLimitError

FLOAT_BYTES = 8
DEFAULT_MEMORY_LIMIT, DEFAULT_DEVICE_LIMIT = 2**28, 2**29  # for a backend on the host, and a GPU
OVERHEAD = 2**16  # This much is set aside for Python's own objects and NumPy's buffers.
DEVICE_OVERHEAD = 2**20  # This much is set aside on a GPU, for the partial results of long sums.
BLOCK_BYTES = 2**25  # A block of rows takes at most this much: larger ones miss the cache more.


def floats(count: int) -> int:
    """The bytes that ``count`` float64 numbers take."""
    return FLOAT_BYTES * count


class Memory(NamedTuple):
    """The bytes that some work needs: a fixed amount, and an amount for each row of a block."""

    fixed: int = 0
    per_row: int = 0

    def plus(self, other: "Memory", times: int = 1) -> "Memory":
        return Memory(self.fixed + times * other.fixed, self.per_row + times * other.per_row)

    def total(self, rows: int) -> int:
        return self.fixed + rows * self.per_row


class Budget(NamedTuple):
    """The user's ``memory_limit``, or None if they set none."""

    limit: int | None = None

    def rows(self, per_row: int, usual: int, parts: int = 1) -> int:
        """How many rows fit in the limit divided by ``parts``. It is at least 1.

        ``usual`` stands in for a limit that is higher or not set, as larger blocks are no faster.
        """
        return max(1, min(self.limit or usual, usual) // parts // per_row)

    def require(self, needed: int) -> None:
        """Raise a MemoryError that names the least limit, unless ``needed`` is within this one."""
        if self.limit and self.limit < needed:
            raise MemoryLimitError(self.limit, needed)
