"""The processes that share a model: sums across them, and errors that reach them all."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from psistats.arrays import Array
from psistats.errors import ParameterError, type_name
from psistats.models.mpi.channel import EXITED, FAILED, PRESENT, channel_of
from psistats.rows import blocks

_Value = TypeVar("_Value")
# An error crosses ranks as the first of these that it is, so that all ranks handle it alike.
_ERROR_KINDS = (
    *(KeyboardInterrupt, MemoryError, FileNotFoundError, PermissionError, OSError, TypeError),
    *(np.linalg.LinAlgError, ParameterError, ValueError),
)
_SUMMED_AT_ONCE = 2**17  # MPI-3 counts in 32 bits, and takes buffers as long as the message.


class Unanimous(Exception):
    """An exception that every rank raises at the same place, so that it needs no roll call."""

    _known_to_all_ranks = True


class Ranks:
    """An mpi4py communicator, or with None this process alone.

    Every exchange starts with a roll call, in which each rank says whether it is well. A rank that
    fails inside `together` answers the next one with its error, and then all of them raise that.
    """

    def __init__(self, comm: Any = None) -> None:
        if comm is not None and not hasattr(comm, "Allreduce"):
            raise TypeError(f"comm is of type {type_name(comm)}; expected an mpi4py Intracomm")
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self._comm: Any = None
        self._interrupted = self._is_stopping = False
        if self.size > 1:
            self._channel = channel_of(comm)
            self._comm = self._channel.comm

    def sum(self, *parts: Any) -> list[Array]:
        """Each array or number, added over the ranks. All get the very same bits."""
        arrays = [np.asarray(part, dtype=np.float64) for part in parts]
        if self._comm is None:
            return arrays
        total = np.concatenate([array.ravel() for array in arrays])
        self._roll_call()
        for block in blocks(len(total), _SUMMED_AT_ONCE):
            self._comm.Reduce(total[block].copy(), total[block])
            self._comm.Bcast(total[block])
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

    def require_all_or_none(self, **optional: Any) -> None:
        """Raise on all ranks if some have given one of these arguments and others have not."""
        given = [name for name, value in optional.items() if value is not None]
        self.require_same(f"which of {', '.join(optional)} are given", given)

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
        self._channel.answer(PRESENT if error is None else FAILED).Wait()
        culprit = int(self._channel.answers.argmax())
        if self._channel.answers[culprit] == PRESENT:
            return
        if self._channel.answers[culprit] == EXITED:
            shared: BaseException = RuntimeError(
                f"rank {culprit} has exited, and the model cannot go on without its rows. "
                "See its output for the cause"
            )
        else:
            shared = self._error_of(culprit, error)
        vars(shared)["_known_to_all_ranks"] = True
        raise shared from error

    def _error_of(self, culprit: int, error: BaseException | None) -> BaseException:
        kind = next((kind for kind in _ERROR_KINDS if isinstance(error, kind)), RuntimeError)
        name = "" if type(error) is kind else f"{type(error).__name__}: "
        kind, message = self._comm.bcast((kind, f"on rank {culprit}: {name}{error}"), culprit)
        # The same Ctrl-C may reach other ranks later, and must not cut short their tidying up.
        self._is_stopping |= kind is KeyboardInterrupt
        return kind(message)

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
        raise TypeError("a model that spans several ranks cannot be pickled; use model.save")
