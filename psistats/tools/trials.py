"""Times the alternatives for one kind of call, changing one thing at a time."""

import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from psistats import backends
from psistats.arrays import Array, relative_error
from psistats.arrays.device import devices_of
from psistats.errors import BackendError
from psistats.expectations.graph import with_rows
from psistats.program.arguments import Arguments, Statistics
from psistats.program.dispatch import Options
from psistats.program.program import Program, compile_program
from psistats.system.memory import DEFAULT_MEMORY_LIMIT, floats
from psistats.system.tracing import Trace
from psistats.tools.choices import TuningChoices

Choice = dict[str, Any]

_LEAST_GAIN = 0.1
_TOLERANCE = 1e-9
_CHECKED_PAIRS = 2**20  # rows × M² that the slow reference is asked for
_HOPELESS = 5  # NumPy is not timed in full if it is this many times slower on those rows.
_ROUNDS, _LEAST_SECONDS, _MOST_ROUNDS = 3, 0.1, 50


class Outcome(NamedTuple):
    choice: Choice  # empty if nothing beat the default
    gain: float  # the fraction of the time saved
    tried: int
    dropped: list[str]


class _Run(NamedTuple):
    seconds: float  # that all the passes would take
    results: list[Array]  # of one pass of each kind


class _Trial:
    """Fresh data in the shapes of a call, and the passes that were asked of it."""

    def __init__(self, program: Program, arguments: Arguments, passes: Mapping[str, int]) -> None:
        self.program, self.arguments, self.passes = program, arguments, passes
        rng, count = np.random.default_rng(0), len(arguments.mean)
        shapes = program.formulas.forward(False).shapes
        upstream = (each and rng.normal(size=with_rows(each, count)) for each in shapes)
        self.upstream = Statistics._make(upstream)

    def run(self, choice: Choice) -> _Run:
        signature = self.program.structure.signature(len(self.arguments.mean))
        return TuningChoices({signature: choice} if choice else {}).apply(self._run)()

    def _run(self) -> _Run:
        seconds, results = 0.0, list[Array]()
        for stage, count in self.passes.items():
            began = time.perf_counter()
            if stage == "forward":
                results += self.program.forward(self.arguments)[0]
            else:
                results += self.program.backward(self.arguments, self.upstream)
            seconds += count * (time.perf_counter() - began)
        return _Run(seconds, [each for each in results if each is not None])

    def gain(self, choice: Choice, over: Choice) -> float:
        """The fraction of time saved. Taking turns, and each one's best time, lessens the noise."""
        began, times = time.perf_counter(), list[tuple[float, float]]()
        while len(times) < _ROUNDS or (
            time.perf_counter() - began < _LEAST_SECONDS and len(times) < _MOST_ROUNDS
        ):
            times.append((self.run(choice).seconds, self.run(over).seconds))
        new, old = map(min, zip(*times, strict=True))
        return 1 - new / old


def search(example: Trace, passes: Mapping[str, int]) -> Outcome:
    """The fastest choice that agrees with the reference."""
    structure, options = example.program.structure, example.program.options
    arguments = example.arguments
    if devices_of(arguments) or options.direct:  # Trials take host arrays, but stay on that GPU.
        settings = options.settings._replace(device=example.dispatch.settings.device)
        options = options._replace(settings=settings, direct=False, gpu_only=True)
        device = example.dispatch.device()
        with device.session():
            arguments = arguments._make(map(device.to_host, arguments))
    arguments, program = _fresh(arguments), compile_program(structure, options)
    sample = arguments.cut(slice(1 + _CHECKED_PAIRS // len(arguments.Z) ** 2))
    trial, check = _Trial(program, arguments, passes), _Trial(program, sample, passes)
    reference = compile_program(structure, Options("numpy", rule=options.rule))
    on_numpy = _Trial(reference, sample, passes).run({})
    best = default = {"backend": example.dispatch.backend.name}
    on_default = trial.run(default)
    tried, dropped = 1, []

    def consider(choice: Choice) -> Choice:
        nonlocal tried
        tried += 1
        leaves_for_numpy = choice["backend"] == "numpy" != best["backend"]
        if leaves_for_numpy and on_numpy.seconds > _HOPELESS * check.run(best).seconds:
            return best
        try:
            if not (_agree(check.run(choice), on_numpy) and _agree(trial.run(choice), on_default)):
                dropped.append(f"{choice} disagrees with the reference")
            elif trial.gain(choice, over=best) >= _LEAST_GAIN:
                return choice
        except (MemoryError, BackendError) as error:
            dropped.append(f"{choice} failed: {error}")
        return best

    if options.backend == "auto":
        for name in backends.available_backends():
            if name == default["backend"] or (options.gpu_only and name not in backends.GPU_NAMES):
                continue
            if structure.form in backends.load(name).forms:
                best = consider({"backend": name})
    for setting, values in backends.load(best["backend"]).alternatives().items():
        if getattr(options.settings, setting) is None:
            for value in values:
                best = consider({**best, setting: value})
    for subscripts, order in _other_orders(example):
        best = consider({**best, "orders": {**best.get("orders", {}), subscripts: order}})

    # The winner is timed afresh, as it may have won by chance.
    gain = 0.0 if best is default else trial.gain(best, over=default)
    if gain < _LEAST_GAIN:
        best, gain = {}, 0.0
    return Outcome(best, gain, tried, dropped)


def _agree(run: _Run, other: _Run) -> bool:
    return all(error <= _TOLERANCE for error in map(relative_error, run.results, other.results))


def _fresh(arguments: Arguments) -> Arguments:
    """Resamples and perturbs the call's own rows, since speed depends a little on the values."""
    rng, count = np.random.default_rng(1), len(arguments.mean)
    fresh = arguments.cut(rng.integers(count, size=count))
    fresh.mean[:] += 0.01 * fresh.Z.std(axis=0) * rng.normal(size=fresh.mean.shape)
    return fresh


def _other_orders(example: Trace) -> Iterator[tuple[str, list[list[int]]]]:
    if not (contractions := example.program.formulas.graph.contractions):
        return
    try:
        import opt_einsum
    except ImportError:
        raise ImportError(
            "tuning linear kernels needs opt_einsum: pip install opt_einsum"
        ) from None
    limit = example.program.options.settings.memory_limit or DEFAULT_MEMORY_LIMIT
    for subscripts, templates in sorted(contractions.items()):
        seen, shapes = [], [with_rows(shape, len(example.arguments.mean)) for shape in templates]
        for method in ("optimal", "greedy", "dp", "branch-1"):
            path, costs = opt_einsum.contract_path(
                subscripts, *shapes, shapes=True, optimize=method
            )
            order = [sorted(step) for step in path]
            if order not in seen and floats(costs.largest_intermediate) <= limit // 2:
                seen.append(order)
                yield subscripts, order
