"""A program holds the compiled formulas of a call. Each run chooses a backend and block size."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from psistats.arrays.device import DeviceArray, devices_of
from psistats.backends import Footprint, array_functions
from psistats.backends.device import DOUBLE, MIXED, Device, GpuBackend
from psistats.expectations.graph import with_rows
from psistats.plan import Bytes, Plan
from psistats.program.arguments import (
    STATISTICS,
    USUAL_GRADIENTS,
    Arguments,
    Gradients,
    Results,
    Statistics,
)
from psistats.program.blocking import Blocking, fit_blocks
from psistats.program.device import run_on_device
from psistats.program.dispatch import Dispatch, Options, can_mix, choose, tuned
from psistats.program.formulas import Formulas, Structure
from psistats.program.loop import Consumer, Loop, Saved
from psistats.program.tape import Demand, Tape
from psistats.system import tracing
from psistats.system.machine import format_bytes, one_blas_thread, total_memory
from psistats.system.memory import DEVICE_OVERHEAD, Memory

_MOST_KEPT_BYTES = 2**24  # of the values that a forward pass saves for the backward pass


class Program:
    """A program keeps no values between runs, so any number of threads may run it at once."""

    def __init__(self, structure: Structure, options: Options) -> None:
        self.structure, self.options = structure, options
        self._with_orders = functools.cache(
            lambda orders: Formulas(structure, options.rule, dict(orders))
        )
        self.formulas = formulas = self._with_orders(())
        needs_plan = options.direct or options.settings.memory_limit or formulas.evaluates_kernel
        self._few_rows = 0 if needs_plan else formulas.few_rows
        self._forward = formulas.forward(False)
        self._choose = functools.partial(choose, structure, formulas, options)
        # For a few rows "auto" always chooses the same, so it is asked only once.
        is_known = self._few_rows and options.backend == "auto" and not options.gpu_only
        self._on_host = self._choose(0, (), {}) if is_known else None

    def forward(
        self, arguments: Arguments, keep: bool = False, consumer: Consumer | None = None
    ) -> tuple[Statistics, Saved | None]:
        """The statistics, or None for each if a consumer took them.

        With ``keep`` it also returns what `backward` would compute again, if that is small.
        """
        is_plain = not (consumer or (keep and self.formulas.kept))
        if is_plain and (arrays := self._run_small(self._forward, arguments, ())):
            return Statistics._make(arrays), None
        results, saved = tracing.traced(self._run, arguments, consumer, keep=keep)
        return results.statistics, saved

    def backward(
        self,
        arguments: Arguments,
        upstream: Statistics,
        wanted: frozenset[str] = USUAL_GRADIENTS,
        saved: Saved | None = None,
        consumer: Consumer | None = None,
    ) -> Gradients:
        """The ``wanted`` gradients of the statistics' inner product with ``upstream``."""
        if not (consumer or saved):
            tape = self.formulas.backward(wanted, False)
            if arrays := self._run_small(tape, arguments, upstream):
                return Gradients._make(arrays)
        results, _ = tracing.traced(self._run, arguments, consumer, upstream, wanted, saved)
        return results.gradients

    def single_pass(
        self,
        arguments: Arguments,
        upstream: Statistics,
        wanted: frozenset[str] = USUAL_GRADIENTS,
        consumer: Consumer | None = None,
    ) -> Results:
        """`backward` and `forward` at once, for a caller that knows ``upstream`` beforehand."""
        results, _ = tracing.traced(self._run, arguments, consumer, upstream, wanted | {STATISTICS})
        return results

    def plan(
        self,
        arguments: Arguments,
        copies: int = 1,
        caller: Memory | None = None,
        wanted: frozenset[str] = USUAL_GRADIENTS,
    ) -> Plan:
        """Plans a run that holds ``copies`` of its results. ``caller`` is a consumer's memory."""
        count, devices = len(arguments.mean), devices_of(arguments)
        dispatch, formulas = self.dispatch(count, devices)
        tapes = formulas.forward(False), formulas.backward(wanted, False)
        blocking, methods = Blocking(1, dispatch, Footprint(0, 1, 0, 0)), list[str]()
        if count:
            on_device = bool(devices) or self.options.direct
            demand = _demand(formulas, wanted, caller)
            blocking = fit_blocks(demand, formulas, arguments, dispatch, on_device)
            for batch, arrays in formulas.batches(arguments.cut(slice(blocking.rows))):
                backend = dispatch.backend_for(batch)
                methods += backend.methods(batch, arrays, blocking.dispatch.settings)
        used = blocking.footprint
        results = copies * max(tape.results.total(count) for tape in tapes)
        return Plan(
            problem=self.structure.signature(count),
            backend=dispatch.backend.name,
            reason=dispatch.reason,
            exact=not (formulas.nodes or formulas.mixture),
            method=formulas.method + (f" ({', '.join(dict.fromkeys(methods))})" if methods else ""),
            block_rows=blocking.rows,
            backend_block_rows=used.block_rows,
            threads=used.threads,
            peak_bytes=Bytes(results + used.host_bytes, used.device_bytes),
            min_peak_bytes=Bytes(results + used.least_host_bytes, used.least_device_bytes),
            precision=self.precision(dispatch),
        )

    def dispatch(self, count: int, devices: tuple[Any, ...]) -> tuple[Dispatch, Formulas]:
        """Chooses the backend and settings. The formulas follow any tuned contraction orders."""
        dispatch = self._choose(count, devices, tuned.get())
        if not (orders := dispatch.settings.orders):
            return dispatch, self.formulas
        hashable = tuple((key, tuple(map(tuple, steps))) for key, steps in orders.items())
        return dispatch, self._with_orders(hashable)

    def gpu(self, count: int) -> Device | None:
        """The GPU that would compute that many of the host's rows, if any."""
        dispatch, formulas = self.dispatch(count, ())
        uses_gpu = isinstance(dispatch.backend, GpuBackend) and formulas.primitives and count
        return dispatch.device() if uses_gpu else None

    def precision(self, dispatch: Dispatch) -> str:
        """Returns "mixed" or "double". If that is not what was asked for, the reason follows."""
        if dispatch.settings.precision != MIXED:
            return DOUBLE
        if not isinstance(dispatch.backend, GpuBackend):
            return f"{DOUBLE}, because backend {dispatch.backend.name!r} has no mixed precision"
        if not can_mix(self.structure, self.formulas):
            return (
                f"{DOUBLE}, because this kernel, form or number of columns has no mixed precision"
            )
        return MIXED

    def _run_small(self, tape: Tape, arguments: Arguments, upstream: Any) -> list[Any] | None:
        """The short cut for a few rows on the host. It returns None where it does not apply."""
        count = len(arguments.mean)
        if not 0 < count <= self._few_rows or tracing.listeners or tuned.get():
            return None
        if DeviceArray in map(type, arguments + upstream):
            return None
        dispatch = self._on_host or self._choose(count, (), {})
        with np.errstate(all="ignore"):
            return tape.on_host(*arguments, dispatch, *upstream)

    def _run(
        self,
        arguments: Arguments,
        consumer: Consumer | None,
        upstream: Sequence[Any] = (),
        wanted: frozenset[str] = USUAL_GRADIENTS,
        saved: Saved | None = None,
        keep: bool = False,
    ) -> tuple[Results, Saved | None]:
        count, devices = len(arguments.mean), devices_of((*arguments, *upstream))
        dispatch, formulas = self.dispatch(count, devices)
        on_device, limit = bool(devices) or self.options.direct, dispatch.settings.memory_limit
        if formulas.evaluates_kernel:  # Use a copy, which no other thread can change meanwhile.
            arguments = arguments._replace(kernel=arguments.kernel.with_theta(arguments.theta))
        demand = _demand(formulas, wanted, consumer.memory if consumer else None)
        rows = demand.default_rows(count)
        if limit and count:
            blocking = fit_blocks(demand, formulas, arguments, dispatch, on_device)
            rows, dispatch = blocking.rows, blocking.dispatch

        if upstream:
            saved = saved if saved and saved.formulas is formulas and saved.rows == rows else None
            tape = formulas.backward(wanted, bool(saved))
        else:
            size = formulas.kept_memory.total(rows) * -(-count // max(rows, 1))
            keeps = keep and 0 < size <= _MOST_KEPT_BYTES and not (limit or on_device)
            saved = Saved(formulas, rows, []) if keeps else None
            tape = formulas.forward(bool(saved))
        if not (consumer or self.options.direct) and tape.results.total(count) > total_memory():
            _refuse_results(tape, count)

        loop = Loop(tape, dispatch, rows, saved, consumer)
        uses_blas = tape.uses_blas and count > formulas.few_rows
        # Idle BLAS threads would spin on the cores that the backend needs.
        with np.errstate(all="ignore"), one_blas_thread() if uses_blas else _NO_LIMIT:
            if on_device:
                results = run_on_device(loop, arguments, upstream, self.options.direct)
            else:
                results = loop.run(arguments, upstream, array_functions)
        if trace := tracing.current.get():
            trace.lap("backward" if upstream else "forward")
            trace.program, trace.arguments, trace.dispatch = self, arguments, dispatch
            trace.device_bytes += (demand.bytes(rows, count) + DEVICE_OVERHEAD) * on_device
        return results, saved


compile_program = functools.lru_cache(maxsize=128)(Program)
_NO_LIMIT = contextlib.nullcontext()


def _demand(formulas: Formulas, wanted: frozenset[str], caller: Memory | None) -> Demand:
    demand = formulas.demand
    if not wanted <= USUAL_GRADIENTS:
        demand = Demand.of(formulas.forward(False), formulas.backward(wanted, False))
    return demand.shared_with(caller) if caller else demand


def _refuse_results(tape: Tape, count: int) -> NoReturn:
    shapes = ", ".join(str(with_rows(shape, count)) for shape in tape.shapes if shape)
    size, room = format_bytes(tape.results.total(count)), format_bytes(total_memory())
    raise MemoryError(
        f"the results, of shapes {shapes}, would take {size}, and this machine has {room}. "
        "Pass fewer rows at a time, or ask for sums over them"
    )
