"""Workloads, and the way that every side is checked and timed."""

import ctypes
import multiprocessing
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from psistats.arrays import relative_error
from psistats.system.machine import default_threads

_SETTLE = 0.15  # seconds for the last side's threads to stop spinning


class Data(NamedTuple):
    variance: float
    lengthscale: np.ndarray
    Z: np.ndarray
    rows: tuple[np.ndarray, ...]  # mean, variance and any binary_prob
    upstream: tuple[np.ndarray, ...]  # with a symmetric dL_dpsi2, which GPy needs


class Workload(NamedTuple):
    N: int
    M: int
    Q: int
    slab: bool = False
    lengthscale: float = 1.0
    input_variance: float = 1.0  # scales variances drawn from 0.1 to 0.9
    one_variance: bool = False  # for all rows

    def __str__(self) -> str:
        form = (
            "spike-and-slab" if self.slab else "one variance" if self.one_variance else "Gaussian"
        )
        return f"{form}, N={self.N}, M={self.M}, Q={self.Q}"

    @property
    def floor(self) -> int:
        """Multiply-add slots for values plus gradients."""
        return self.N * self.M * (self.M + 1) // 2 * (48 * self.Q if self.slab else 4 * self.Q + 32)

    def draw(self, seed: int) -> Data:
        rng, shape = np.random.default_rng(seed), (self.N, self.Q)
        rows = [rng.normal(size=shape), self.input_variance * rng.uniform(0.1, 0.9, shape)]
        if self.one_variance:
            rows[1][1:] = rows[1][0]
        rows += [rng.uniform(0.1, 0.9, shape)] if self.slab else []
        second = rng.normal(size=(self.M, self.M))
        upstream = rng.normal(size=self.N), rng.normal(size=(self.N, self.M)), second + second.T
        lengthscale = self.lengthscale * rng.uniform(1, 2, self.Q)
        return Data(1.3, lengthscale, rng.normal(size=(self.M, self.Q)), tuple(rows), upstream)


# A side turns data into its own objects, untimed, and returns the function to time. That gives
# psi0, psi1, psi2, and the gradients for variance, lengthscale, Z and the rows.
Side = Callable[[Data], Callable[[], Sequence[Any]]]


def check_agreement(sides: Mapping[str, Side], workload: Workload, tolerance: float = 1e-9) -> None:
    """Also warms every side up."""
    results = {name: side(workload.draw(0))() for name, side in sides.items()}
    expected = next(iter(results.values()))
    for name, result in results.items():
        for index, pair in enumerate(zip(result, expected, strict=True)):
            error = relative_error(*(np.asarray(each).ravel() for each in pair))
            if not error < tolerance:
                raise SystemExit(f"{name} is off by {error:.1e} in result {index} of {workload}")


def race(
    entries: Mapping[str, tuple[Side, Workload]], rounds: int = 5, seconds: float = 0.5
) -> dict[str, dict[str, float]]:
    """Median and best times. Sides take turns of about ``seconds``, on fresh data at every call."""
    times: dict[str, list[float]] = {name: [] for name in entries}
    for _ in range(rounds):
        for name, (side, workload) in entries.items():
            time.sleep(_SETTLE)
            turn = time.perf_counter()
            while True:
                run = side(workload.draw(1 + len(times[name])))
                began = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - began)
                if time.perf_counter() - turn > seconds:
                    break
    return {name: {"best": min(t), "median": float(np.median(t))} for name, t in times.items()}


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _measure_memory(side: Side, workload: Workload) -> dict[str, int]:
    run = side(workload.draw(0))
    before = resident("VmRSS")
    run()
    return {"peak": resident("VmHWM"), "growth": resident("VmHWM") - before}


def peak_memory(side: Side, workload: Workload) -> dict[str, int]:
    """The resident bytes of a new process at its peak, and their growth during one call."""
    return in_spawned_process(_measure_memory, side, workload)


def in_spawned_process(function: Callable[..., Any], *arguments: Any, **environment: str) -> Any:
    context = multiprocessing.get_context("spawn")
    with patch.dict(os.environ, environment), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


@cache
def _peak_library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("fma_peak.cpp"), f"{folder}/fma_peak.so"
        flags = ["-std=c++17", "-O2", "-march=native", "-shared", "-fPIC", "-pthread"]
        subprocess.run(["c++", *flags, str(source), "-o", library], check=True)
        return ctypes.CDLL(library)


def multiply_adds(data: Data, threads: int | None = None) -> Callable[[], Sequence[Any]]:
    """A side that does nothing but the floor's number of multiply-adds, at the machine's peak."""
    (count, columns), points = data.rows[0].shape, len(data.Z)
    slots = Workload(count, points, columns, len(data.rows) == 3).floor
    run = _peak_library().multiply_adds
    return lambda: run(ctypes.c_int64(slots), ctypes.c_int64(threads or default_threads()))
