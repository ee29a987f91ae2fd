"""Finds the psi calls that matter in a function, and the fastest way to run each."""

import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from psistats.system import tracing
from psistats.system.tracing import Trace
from psistats.tools.choices import TuningChoices
from psistats.tools.table import format_seconds, format_table
from psistats.tools.trials import Outcome, search

_LEAST_SHARE = 0.1  # of the function's time


@dataclass
class _Workload:
    """The calls of one kind and size. Their values and gradients are tuned together."""

    example: Trace
    sites: dict[str, None] = field(default_factory=dict)
    passes: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    outcome: Outcome | None = None

    @property
    def saving(self) -> float:
        return self.seconds * self.outcome.gain if self.outcome else 0.0


class _Recorder(tracing.Listener):
    def __init__(self) -> None:
        self.workloads: dict[tuple[str, str], _Workload] = {}

    def call_ended(self, trace: Trace) -> None:
        if trace.program is None:
            return
        key = trace.signature, repr(trace.program.options)
        workload = self.workloads.setdefault(key, _Workload(trace))
        workload.sites[os.path.basename(trace.site)] = None
        for stage in trace.seconds.keys() & {"forward", "backward"}:
            workload.passes[stage] += 1
            workload.seconds += trace.seconds[stage]


@dataclass(frozen=True, repr=False)
class Tuning:
    """Prints as a report. ``function`` is the tuned function with ``choices`` applied."""

    choices: TuningChoices
    function: Callable[..., Any]
    seconds: float  # that the function took
    predicted_saving: float  # in seconds
    _workloads: list[_Workload]

    def __repr__(self) -> str:
        rows, notes = [], []
        for workload in self._workloads:
            outcome, signature = workload.outcome, workload.example.signature
            if outcome is None:
                verdict = f"not tuned: under {_LEAST_SHARE:.0%}"
            else:
                chosen = ", ".join(f"{name}={value}" for name, value in outcome.choice.items())
                verdict = chosen or f"unchanged: best of {outcome.tried}"
                notes += [f"dropped for {signature}: {reason}" for reason in outcome.dropped]
            sites, share = " ".join(workload.sites), f"{workload.seconds / self.seconds:.0%}"
            rows.append((sites, signature, verdict, share, format_seconds(workload.saving)))
        total = (
            f"predicted saving: {format_seconds(self.predicted_saving)} of "
            f"{format_seconds(self.seconds)} ({self.predicted_saving / self.seconds:.0%})"
        )
        table = format_table(("site", "problem", "choice", "share", "saving"), rows, labels=3)
        return "\n".join([table, *notes, total])


def tune(function: Callable[..., Any], *args: Any) -> Tuning:
    """Run ``function(*args)`` once, then time other ways to run its costly psi calls.

    Backends, threads, block and launch sizes and the order of contractions are tried on fresh data
    of the same shapes. Only gains of 10% or more are kept, and whatever the function set
    explicitly is left alone. Nothing changes outside the result's ``function``.
    """
    recorder = _Recorder()
    tracing.listeners.append(recorder)
    try:
        began = time.perf_counter()
        function(*args)
        seconds = time.perf_counter() - began
    finally:
        tracing.listeners.remove(recorder)

    choices = TuningChoices()
    workloads = sorted(recorder.workloads.values(), key=lambda workload: -workload.seconds)
    for workload in workloads:
        signature = workload.example.signature
        if workload.seconds > _LEAST_SHARE * seconds and signature not in choices:
            workload.outcome = search(workload.example, workload.passes)
            if workload.outcome.choice:
                choices[signature] = workload.outcome.choice
    saving = sum(workload.saving for workload in workloads)
    return Tuning(choices, choices.apply(function), seconds, saving, workloads)
