"""The program: formulas compiled for a structure, which each run gives a backend and blocks."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from psistats.arrays.device import DeviceArray, devices_of
from psistats.backends import Footprint, array_functions
from psistats.backends.cuda.array_functions import DeviceFunctions
from psistats.backends.cuda.gpu import SUM_BYTES
from psistats.errors import FallbackWarning, warn
from psistats.expectations.graph import with_rows
from psistats.plan import Bytes, Plan
from psistats.program import device
from psistats.program.arguments import STATISTICS, USUAL_GRADIENTS, Arguments, Gradients, Statistics
from psistats.program.blocking import Blocking, fit_blocks
from psistats.program.dispatch import Dispatch, Options, choose, tuned
from psistats.program.formulas import Formulas, Structure
from psistats.program.loop import Consumer, Loop, Saved
from psistats.program.tape import Demand, Tape
from psistats.system import tracing
from psistats.system.machine import format_bytes, one_blas_thread, total_memory
from psistats.system.memory import Memory

_MOST_KEPT_BYTES = 2**24


class Program:
    """It holds no values, so any number of threads may run it."""

    def __init__(self, structure: Structure, options: Options) -> None:
        self.structure, self.options = structure, options
        self._with_orders = functools.cache(
            lambda orders: Formulas(structure, options.rule, dict(orders))
        )
        self.formulas = formulas = self._with_orders(())
        is_plain = not (
            options.direct or options.settings.memory_limit or formulas.evaluates_kernel
        )
        self._few_rows = formulas.few_rows if is_plain else 0
        self._forward = formulas.forward(False)
        # What "auto" chooses for so few rows never changes.
        is_known = self._few_rows and options.backend == "auto" and not options.gpu_only
        self._on_host = choose(structure, formulas, options, 0, (), {}) if is_known else None

    def forward(
        self, arguments: Arguments, keep: bool = False, consumer: Consumer | None = None
    ) -> tuple[Statistics, Saved | None]:
        """The statistics, or None for each if a consumer took them.

        With ``keep`` it also returns what `backward` would compute again, if that is small.
        """
        results = saved = None
        if not (consumer or (keep and self.formulas.kept)):
            results = self._run_small(self._forward, arguments, ())
        if not results:
            results, saved = tracing.traced(self._run, arguments, (), keep, None, consumer)
        return Statistics._make(results), saved

    def backward(
        self,
        arguments: Arguments,
        upstream: Statistics,
        wanted: frozenset[str] = USUAL_GRADIENTS,
        saved: Saved | None = None,
        consumer: Consumer | None = None,
    ) -> Gradients:
        """The ``wanted`` gradients of the statistics' inner product with ``upstream``."""
        results = None
        if not (consumer or saved):
            results = self._run_small(self.formulas.backward(wanted, False), arguments, upstream)
        return Gradients._make(
            results or tracing.traced(self._run, arguments, upstream, wanted, saved, consumer)[0]
        )

    def single_pass(
        self,
        arguments: Arguments,
        upstream: Statistics,
        wanted: frozenset[str] = USUAL_GRADIENTS,
        consumer: Consumer | None = None,
    ) -> tuple[Gradients, Statistics]:
        """`backward` and `forward` at once, for a caller that knows ``upstream`` beforehand."""
        both = wanted | {STATISTICS}
        results = tracing.traced(self._run, arguments, upstream, both, None, consumer)[0]
        return Gradients.split(results)

    def plan(
        self,
        arguments: Arguments,
        copies: int = 1,
        caller: Memory | None = None,
        wanted: frozenset[str] = USUAL_GRADIENTS,
    ) -> Plan:
        """How it would run, for a caller that holds ``copies`` of the results or consumes them."""
        count, devices = len(arguments.mean), devices_of(arguments)
        dispatch, formulas = self.dispatch(count, devices)
        tapes = formulas.forward(False), formulas.backward(wanted, False)
        blocking, methods = Blocking(1, dispatch, Footprint(0, 1, 0, 0)), list[str]()
        if count:
            on_device = bool(devices) or self.options.direct
            demand = _demand(formulas, wanted, caller)
            blocking = fit_blocks(demand, formulas, arguments, dispatch, on_device)
            backend, settings, _ = blocking.dispatch
            for batch in formulas.batches(arguments.cut(slice(blocking.rows))):
                methods += (
                    name for name in backend.methods(*batch, settings) if name not in methods
                )
        used = blocking.footprint
        results = copies * max(tape.results.total(count) for tape in tapes)
        return Plan(
            problem=self.structure.signature(count),
            backend=dispatch.backend.name,
            reason=dispatch.reason,
            exact=not (formulas.nodes or formulas.mixture),
            method=formulas.method + (f" ({', '.join(methods)})" if methods else ""),
            block_rows=blocking.rows,
            backend_block_rows=used.block_rows,
            threads=used.threads,
            peak_bytes=Bytes(results + used.host_bytes, used.device_bytes),
            min_peak_bytes=Bytes(results + used.least_host_bytes, used.least_device_bytes),
        )

    def dispatch(self, count: int, devices: tuple[Any, ...]) -> tuple[Dispatch, Formulas]:
        """The backend and settings for so many rows, and the formulas in the tuner's orders."""
        dispatch = choose(
            self.structure, self.formulas, self.options, count, devices, tuned.get({})
        )
        if not dispatch.settings.orders:
            return dispatch, self.formulas
        orders = (
            (key, tuple(map(tuple, steps))) for key, steps in dispatch.settings.orders.items()
        )
        return dispatch, self._with_orders(tuple(orders))

    def _run_small(self, tape: Tape, arguments: Arguments, upstream: Any) -> list[Any] | None:
        """The results, if there are so few rows on the host that there is nothing to decide."""
        count = len(arguments.mean)
        if not 0 < count <= self._few_rows or tracing.listeners or tuned.get({}):
            return None
        if DeviceArray in map(type, arguments[3:] + upstream):
            return None
        dispatch = self._on_host or choose(
            self.structure, self.formulas, self.options, count, (), {}
        )
        with np.errstate(all="ignore"):
            return tape.on_host(*arguments, dispatch, *upstream)

    def _run(
        self,
        arguments: Arguments,
        upstream: Sequence[Any],
        choice: Any,  # forward, whether to keep; backward, what is wanted
        saved: Saved | None,
        consumer: Consumer | None,
    ) -> tuple[list[Any], Saved | None]:
        count, devices = len(arguments.mean), devices_of((*arguments, *upstream))
        dispatch, formulas = self.dispatch(count, devices)
        on_device, limit = bool(devices) or self.options.direct, dispatch.settings.memory_limit
        if formulas.evaluates_kernel:  # on a copy that no other thread has, with just these values
            arguments = arguments._replace(kernel=arguments.kernel.with_theta(arguments.theta))
        wanted = choice if upstream else USUAL_GRADIENTS
        demand = _demand(formulas, wanted, consumer.memory if consumer else None)
        rows = demand.default_rows(count)
        if limit and count:
            rows, dispatch, *_ = fit_blocks(demand, formulas, arguments, dispatch, on_device)

        if upstream:
            saved = saved if saved and saved[:2] == (formulas, rows) else None
            tape = formulas.backward(choice, bool(saved))
        else:
            size = formulas.kept_memory.total(rows) * -(-count // max(rows, 1))
            keeps = choice and 0 < size <= _MOST_KEPT_BYTES and not (limit or on_device)
            saved = Saved(formulas, rows, []) if keeps else None
            tape = formulas.forward(bool(saved))
        if not consumer and tape.results.total(count) > total_memory():
            _refuse_results(tape, count)

        loop = Loop(tape, dispatch, rows, saved, consumer)
        uses_blas = tape.uses_blas and count > formulas.few_rows
        # Idle BLAS threads would spin on the cores that the backend needs.
        with np.errstate(all="ignore"), one_blas_thread() if uses_blas else _NO_LIMIT:
            if on_device:
                results = self._run_on_device(loop, arguments, upstream)
            else:
                results = loop.run(arguments, upstream, array_functions)
        if trace := tracing.current.get():
            trace.lap("backward" if upstream else "forward")
            trace.program, trace.arguments, trace.dispatch = self, arguments, dispatch
            trace.device_bytes += (demand.bytes(rows, count) + SUM_BYTES) * on_device
        return results, saved

    def _run_on_device(self, loop: Loop, arguments: Arguments, upstream: Any) -> list[Any]:
        backend: Any = loop.dispatch.backend
        functions = DeviceFunctions(backend.gpu(loop.dispatch.settings.device))
        if loop.tape.on_host_only:
            warn(
                f"arrays for {self.structure.spec.label} are copied between the GPU and the host: "
                "quadrature and periodic kernels are computed there",
                FallbackWarning,
            )
        if consumer := loop.consumer:
            consumer = consumer.after(functions.to_host)
            if upstream:
                consumer = device.with_one_dZ(consumer, len(arguments.mean), functions)
            loop = loop._replace(consumer=consumer)
        with functions.gpu.session((*arguments, *upstream)):
            given = [None if each is None else functions.packed(each) for each in upstream]
            placed = device.place(arguments, functions.gpu, loop.dispatch.settings.memory_limit)
            results = loop.run(placed, given, functions)
            deliver = functions.packed if self.options.direct else functions.to_host
            # The kernel's parameters, and so their gradient, are always on the host.
            moves = [functions.to_host if upstream else deliver, *[deliver] * (len(results) - 1)]
            return [
                each if each is None else move(each)
                for move, each in zip(moves, results, strict=True)
            ]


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
