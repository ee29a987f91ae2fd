"""The communicator on which models talk, and what becomes of the others when a rank ends."""

import atexit
import functools
import sys
import time
from typing import Any

import numpy as np

PRESENT, FAILED, EXITED = range(3)  # These are a rank's answers to a roll call.
_channels: list["Channel"] = []


class Channel:
    """A private duplicate of a user's communicator, shared by all the models on it."""

    def __init__(self, comm: Any) -> None:
        from mpi4py.util import pkl5

        # Unlike mpi4py's own, pkl5's exchanges of objects pass MPI-3's limit of 2 GiB.
        self.comm = pkl5.Intracomm(comm.Dup())
        self.answers = np.zeros(self.comm.size, dtype=np.int32)  # to the latest roll call

    @property
    def is_broken(self) -> bool:
        """Whether some ranks have exited while others went on."""
        return bool(0 < np.count_nonzero(self.answers == EXITED) < len(self.answers))

    def answer(self, answer: int) -> Any:
        """Join a roll call. ``answers`` is filled once the request that this returns is done."""
        from mpi4py import MPI

        if self.is_broken:
            return MPI.REQUEST_NULL
        self.answers[:] = PRESENT
        self.answers[self.comm.rank] = answer
        return self.comm.Iallreduce(MPI.IN_PLACE, self.answers)


def channel_of(comm: Any) -> Channel:
    """The channel of ``comm``, which lasts as long as that does. Every rank must call this."""
    key = _watch_for_endings()
    if comm.Get_attr(key) is None:
        _channels.append(Channel(comm))
        comm.Set_attr(key, _channels[-1])
    return comm.Get_attr(key)


@functools.cache  # The hooks must go in only once.
def _watch_for_endings() -> int:
    """Makes a rank that ends tell the others. Returns the MPI attribute key for channels."""
    from mpi4py import MPI

    report = sys.excepthook

    def report_and_abort(*error: Any) -> None:
        from mpi4py.run import set_abort_status

        report(*error)
        set_abort_status(1)

    def leave() -> None:
        # With mpi4py.run loaded, a failure aborts the job, and that must not wait for the others.
        if MPI.Is_finalized() or "mpi4py.run" in sys.modules:
            return
        requests = [channel.answer(EXITED) for channel in _channels]
        while not MPI.Request.Testall(requests):
            time.sleep(0.01)

    def close(_comm: Any, _key: int, channel: Channel) -> None:
        _channels.remove(channel)
        channel.comm.Free()

    sys.excepthook = report_and_abort
    atexit.register(leave)
    # MPI.Finalize, if the program calls it, starts by deleting the attributes of COMM_SELF.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: leave()), True)
    return MPI.Comm.Create_keyval(delete_fn=close)
