"""Where the time and memory of psi calls go, by call site and stage."""

import os
import threading
import time
import tracemalloc
from dataclasses import dataclass, field

from psistats.system import tracing
from psistats.system.locks import LOCK
from psistats.system.machine import format_bytes
from psistats.system.tracing import Trace
from psistats.tools.table import format_seconds, format_table

_HEADER = (
    *("site", "stage", "backend", "calls", "time", "share", "hits", "transfers"),
    *("peak CPU", "least CPU", "peak GPU", "least GPU"),
)


@dataclass
class _Tally:
    backends: set[str] = field(default_factory=set)
    calls: int = 0
    seconds: float = 0.0
    hits: int = 0
    transfers: int = 0
    transfer_bytes: int = 0
    memory: tuple[int, ...] = (0, 0, 0, 0)  # in the order of the table


class Profile(tracing.Listener):
    """Records the calls of every thread while it is entered."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[str, str], _Tally] = {}
        self._running: list[int] = []  # the thread of each call
        self._owns_tracing = False
        self._baseline = 0
        self._began = self._ended = 0.0

    def __enter__(self) -> "Profile":
        self._began, self._ended = time.perf_counter(), 0.0
        tracing.listeners.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        tracing.listeners.remove(self)
        self._ended = time.perf_counter()

    def call_began(self) -> None:
        # Allocations are traced during our calls only, so the user's own code keeps its speed.
        with LOCK:
            self._running.append(threading.get_ident())
            if len(self._running) == 1:
                self._owns_tracing = not tracemalloc.is_tracing()
                tracemalloc.start()
                tracemalloc.reset_peak()
                self._baseline = tracemalloc.get_traced_memory()[0]

    def call_ended(self, trace: Trace) -> None:
        with LOCK:
            peak = max(0, tracemalloc.get_traced_memory()[1] - self._baseline)
            self._stop_watching(threading.get_ident())
            for stage, seconds in trace.seconds.items():
                tally = self._tallies.setdefault((trace.site, stage), _Tally())
                tally.calls += 1
                tally.seconds += seconds
                tally.hits += stage == "cache" and trace.hit
                if stage in ("forward", "backward"):
                    _add_computation(tally, trace, peak + trace.native_bytes)

    def _stop_watching(self, thread: int) -> None:
        self._running.remove(thread)
        if not self._running and self._owns_tracing:
            tracemalloc.stop()

    @staticmethod
    def _forget_other_threads() -> None:
        """A forked child has only one thread, so the calls of the others will never end."""
        for profile in (each for each in tracing.listeners if isinstance(each, Profile)):
            for thread in [each for each in profile._running if each != threading.get_ident()]:
                profile._stop_watching(thread)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget_other_threads)

    def summary(self) -> str:
        """A table with a line for each call site and stage.

        The stages are ``check`` (reading the arguments), ``cache`` (hashing them), ``forward``,
        ``backward``, and ``moments`` for a prediction that stores no psi2. Peaks count outputs and
        working memory, native allocations included.
        """
        whole = (self._ended or time.perf_counter()) - self._began
        with LOCK:
            tallies = dict(self._tallies)
        sites = [site for site, _ in tallies]
        rows = []
        for site, stage in sorted(tallies, key=lambda key: sites.index(key[0])):
            tally = tallies[site, stage]
            row = [os.path.basename(site), stage, ", ".join(sorted(tally.backends))]
            row += str(tally.calls), format_seconds(tally.seconds), f"{tally.seconds / whole:.1%}"
            row.append(str(tally.hits) if stage == "cache" else "")
            moved = f"{tally.transfers} ({format_bytes(tally.transfer_bytes)})"
            row += [moved, *map(format_bytes, tally.memory)] if tally.backends else [""] * 5
            rows.append(row)
        inside = sum(tally.seconds for tally in tallies.values())
        footer = f"psi calls took {format_seconds(inside)} of {format_seconds(whole)}"
        return f"{format_table(_HEADER, rows, labels=3)}\n{footer} ({inside / whole:.1%})"


def _add_computation(tally: _Tally, trace: Trace, peak: int) -> None:
    # The planned least is a bound for both passes, which one pass may already be under.
    planned = trace.program.plan(trace.arguments).min_peak_bytes
    least, least_device = min(peak, planned.host), min(trace.device_bytes, planned.device)
    memory = (peak, least, trace.device_bytes, least_device)
    tally.memory = tuple(map(max, tally.memory, memory))
    tally.backends.add(trace.dispatch.backend.name)
    tally.transfers += trace.transfers
    tally.transfer_bytes += trace.transfer_bytes


def profile() -> Profile:
    """Use as ``with profile() as p:``, then print ``p.summary()``."""
    return Profile()
