"""Values plus all gradients against GPy, JAX and PyTorch; and our own bridges and sums."""

from functools import partial
from typing import Any

import numpy as np

import psistats as ps
from benchmarks import sides
from benchmarks.handwritten import in_jax, in_torch
from benchmarks.harness import Side, Workload, check_agreement, multiply_adds, peak_memory, race

LARGE = Workload(10_000, 100, 10)
WORKLOADS = [LARGE, Workload(1000, 50, 10), Workload(1000, 50, 10, slab=True)]
_RUNS = 7


def fastest(candidates: list[Side], workload: Workload, ours: Side = sides.ours) -> Side:
    """A peer is timed at its best block size."""
    entries = {str(index): (side, workload) for index, side in enumerate(candidates)}
    check_agreement(
        {"psistats": ours, **{name: side for name, (side, _) in entries.items()}}, workload
    )
    times = race(entries, rounds=2, seconds=0.2)
    return candidates[int(min(times, key=lambda name: times[name]["median"]))]


def _handwritten(workload: Workload) -> dict[str, Side]:
    sizes = (40, 100, 250, 500)
    torch_sides: list[Side] = [partial(in_torch, block_rows=size) for size in sizes[1:]]
    torch_sides.append(partial(in_torch, block_rows=250, compiled=True))
    return {
        "JAX": fastest([partial(in_jax, block_rows=size) for size in sizes], workload),
        "PyTorch": fastest(torch_sides, workload),
    }


def against_peers() -> dict[str, Any]:
    results = {}
    for workload in WORKLOADS:
        field = {
            "psistats": sides.ours,
            "GPy": sides.gpy,
            "GPy tuned": partial(sides.gpy, tuned=True),
        }
        field |= _handwritten(workload)
        check_agreement(field, workload)
        timed = {**field, "FMA floor": multiply_adds}
        entries = {name: (side, workload) for name, side in timed.items()}
        runs = [race(entries, rounds=1, seconds=1.5) for _ in range(_RUNS)]
        seconds = {name: np.array([run[name]["median"] for run in runs]) for name in entries}
        times: dict[str, Any] = {}
        for name, each in seconds.items():
            ratios = each / seconds["psistats"]
            entry = times[name] = {"median": np.median(each), "over psistats": np.median(ratios)}
            entry |= {"least ratio": ratios.min(), "greatest ratio": ratios.max()}
            if name in field:
                entry["share of FMA peak"] = np.median(seconds["FMA floor"] / each)
                entry["memory"] = peak_memory(field[name], workload)
                entry["settings"] = getattr(field[name], "keywords", {})
        results[str(workload)] = times
    return results


def sums() -> dict[str, Any]:
    added = {"RBF": None, "RBF+Linear+Bias": ps.Linear() + ps.Bias(), "RBF+RBF": ps.RBF(0.5, 3.0)}
    field: dict[str, Side] = {name: partial(sides.ours, plus=plus) for name, plus in added.items()}
    bridges = {"psistats.torch": sides.through_torch, "psistats.jax": sides.through_jax}
    check_agreement({"RBF": field["RBF"], **bridges}, LARGE)
    times = race({name: (side, LARGE) for name, side in (field | bridges).items()}, 6, 1)
    return {
        name: {**entry, "over RBF": entry["median"] / times["RBF"]["median"]}
        for name, entry in times.items()
    }


def memory() -> dict[str, Any]:
    """The large direct call, and the bridges as M² grows sixteenfold."""
    huge = Workload(100_000, 200, 5)
    results = {f"psistats, {huge}": peak_memory(sides.ours, huge)}
    for name, side in (
        ("psistats.torch", sides.through_torch),
        ("psistats.jax", sides.through_jax),
    ):
        for workload in (LARGE, LARGE._replace(M=400)):
            results[f"{name}, {workload}"] = peak_memory(side, workload)
    return results
