"""The processes that share a model: sums across them, and errors that reach them all."""

import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from psistats.arrays import Array

_Value = TypeVar("_Value")
# An error crosses ranks as the first of these that it is, so that all ranks handle it alike.
_ERROR_KINDS = (
    *(KeyboardInterrupt, MemoryError, FileNotFoundError, OSError, TypeError),
    *(np.linalg.LinAlgError, ValueError),
)


class Ranks:
    """An mpi4py communicator, or with None this process alone.

    Every exchange starts with a roll call. A rank that fails inside `together` answers the next
    roll call with its error, wherever the others have got to, and then all of them raise it.
    """

    def __init__(self, comm: Any = None) -> None:
        if comm is not None and not hasattr(comm, "Allreduce"):
            raise TypeError(f"comm is of type {type(comm).__name__}; expected an mpi4py Intracomm")
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self._comm: Any = comm if self.size > 1 else None
        self._interrupted = self._is_stopping = False
        if self._comm is not None:
            _abort_on_uncaught_errors()

    def sum(self, *parts: Any) -> list[Array]:
        """Each array or number, added over the ranks. All get the very same bits."""
        arrays = [np.asarray(part, dtype=np.float64) for part in parts]
        if self._comm is None:
            return arrays
        packed = np.concatenate([array.ravel() for array in arrays])
        total = np.empty_like(packed)
        self._roll_call()
        self._comm.Reduce(packed, total)
        self._comm.Bcast(total)
        pieces = np.split(total, np.cumsum([array.size for array in arrays])[:-1])
        return [piece.reshape(array.shape) for piece, array in zip(pieces, arrays, strict=True)]

    def collect(self, value: _Value) -> list[_Value]:
        """Every rank's value, in order."""
        if self._comm is None:
            return [value]
        self._roll_call()
        return self._comm.allgather(value)

    def first(self, value: _Value) -> _Value:
        """The value that rank 0 has."""
        if self._comm is None:
            return value
        self._roll_call()
        return self._comm.bcast(value)

    def fetch(self, value: _Value, source: int) -> _Value:
        """On rank 0, the value that ``source`` has. The others get their own back."""
        if self._comm is None:
            return value
        self._roll_call()
        values = self._comm.gather(value if self.rank == source else None)
        return values[source] if self.rank == 0 else value

    def require_same(self, what: str, value: Any) -> None:
        """Raise on all ranks unless their values are equal."""
        values = self.collect(value)
        for rank, other in enumerate(values[1:], 1):
            if other != values[0]:
                raise ValueError(
                    f"{what} must be the same on every rank, but is {values[0]} on rank 0 and "
                    f"{other} on rank {rank}"
                )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block that every rank completes, or in which every rank raises the same error."""
        if self._comm is None:
            yield
            return
        with self._interrupts_deferred():
            try:
                yield
            except BaseException as error:
                if not hasattr(error, "_known_to_all_ranks"):
                    self._roll_call(error)
                raise
            self._roll_call()

    def _roll_call(self, error: BaseException | None = None) -> None:
        if error is None and self._interrupted and not self._is_stopping:
            error = KeyboardInterrupt()
        failed = np.zeros(self.size, dtype=np.int32)
        failed[self.rank] = error is not None
        self._comm.Allreduce(failed.copy(), failed)
        if not failed.any():
            return
        culprit = int(failed.argmax())
        kind = next((kind for kind in _ERROR_KINDS if isinstance(error, kind)), RuntimeError)
        name = "" if type(error) is kind else f"{type(error).__name__}: "
        kind, message = self._comm.bcast((kind, f"on rank {culprit}: {name}{error}"), culprit)
        # The same Ctrl-C may reach other ranks later, and must not cut short their tidying up.
        self._is_stopping |= kind is KeyboardInterrupt
        shared = kind(message)
        vars(shared)["_known_to_all_ranks"] = True
        raise shared from error

    @contextlib.contextmanager
    def _interrupts_deferred(self) -> Iterator[None]:
        """Ctrl-C waits for a roll call: half-way through an exchange it would strand the others."""
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, lambda *_: setattr(self, "_interrupted", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            self._interrupted &= not self._is_stopping
            self._is_stopping = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self._comm is not None:
            raise TypeError("a model that spans several ranks cannot be pickled; use model.save")
        return Ranks, ()


@functools.cache  # so that the hook goes in once
def _abort_on_uncaught_errors() -> None:
    """Otherwise a rank that dies in the user's own code leaves the others waiting for ever."""
    from mpi4py.run import set_abort_status

    report = sys.excepthook

    def report_and_abort(*error: Any) -> None:
        report(*error)
        set_abort_status(1)

    sys.excepthook = report_and_abort
