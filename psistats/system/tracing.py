"""The hook through which the profiler and the tuner watch calls. Idle, it costs one test a call."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from psistats.errors import user_frame


@dataclass
class Trace:
    """What happened in one call."""

    site: str
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    program: Any = None  # these three stay None when the cache answers
    arguments: Any = None
    dispatch: Any = None
    hit: bool = False
    transfers: int = 0
    transfer_bytes: int = 0
    native_bytes: int = 0  # peak host memory that Python's allocator does not see
    device_bytes: int = 0
    _clock: float = field(default_factory=lambda: time.perf_counter())

    @property
    def signature(self) -> str:
        return self.program.structure.signature(len(self.arguments.mean))

    def lap(self, stage: str) -> None:
        """Charge the time since the last lap to ``stage``."""
        now = time.perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0.0) + now - self._clock
        self._clock = now


class Listener:
    """A listener is told of every call, from any thread, while it is in `listeners`."""

    def call_began(self) -> None:
        pass

    def call_ended(self, trace: Trace) -> None:
        pass


listeners: list[Listener] = []
current: ContextVar[Trace | None] = ContextVar("psistats_trace", default=None)


def traced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls the function, with a `current` trace if anyone is listening."""
    if not listeners or current.get():
        return function(*args, **kwargs)
    frame, _ = user_frame()
    watching = tuple(listeners)
    for listener in watching:
        listener.call_began()
    trace = Trace(f"{frame.f_code.co_filename}:{frame.f_lineno}")
    token = current.set(trace)
    try:
        return function(*args, **kwargs)
    finally:
        current.reset(token)
        for listener in watching:
            listener.call_ended(trace)


def as_stage(stage: str, function: Callable[..., Any], *args: Any) -> Any:
    """Like `traced`, for work that runs no program. All its time is charged to ``stage``."""

    def timed() -> Any:
        result = function(*args)
        if trace := current.get():
            trace.lap(stage)
        return result

    return traced(timed) if listeners else function(*args)
