"""How our own time grows with N, M, Q and threads, and with the values."""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import sides
from benchmarks.harness import Workload, multiply_adds, race
from psistats.system.machine import default_threads

BASE = Workload(4000, 100, 10)
AXES = {
    "N": [100, 1000, 10_000, 100_000, 1_000_000],
    "M": [15, 16, 17, 31, 32, 33, 63, 64, 65, 99, 100, 101, 200, 400],
    "Q": [1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 16, 17, 33],
}


def _sweep(workloads: dict[str, Workload], rounds: int = 3) -> dict[str, Any]:
    times = race({name: (sides.ours, each) for name, each in workloads.items()}, rounds, 0.2)
    return {
        name: {**times[name], "floor slots per ns": each.floor / times[name]["median"] / 1e9}
        for name, each in workloads.items()
    }


def scaling() -> dict[str, Any]:
    results = {
        axis: _sweep(
            {str(size): BASE._replace(**{axis: size}) for size in sizes}, 2 if axis == "N" else 3
        )
        for axis, sizes in AXES.items()
    }
    lengths = {
        str(length): BASE._replace(lengthscale=length, input_variance=min(1, length**2))
        for length in (10, 1, 0.3, 0.1, 0.05, 0.01)
    }
    results["lengthscale"] = _sweep(lengths)
    results["input variance"] = _sweep(
        {str(s): BASE._replace(input_variance=s) for s in (1, 1e-2, 1e-3, 0)}
    )
    return results | threads()


def threads() -> dict[str, Any]:
    """Beside the gain of pure multiply-adds, which shows how independent the cores are."""
    large, counts = BASE._replace(N=10_000), range(1, default_threads() + 1)
    field = {"threads": sides.ours, "threads of the FMA floor": multiply_adds}
    entries = {
        f"{name} {count}": (partial(side, threads=count), large)
        for count in counts
        for name, side in field.items()
    }
    times = race(entries, 6, 1)
    return {name: {str(count): times[f"{name} {count}"] for count in counts} for name in field}


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, 4), (*AXES, "threads"), strict=True):
        sizes = [int(size) for size in results[name]]
        axes.plot(sizes, [entry["median"] for entry in results[name].values()], "o-", markersize=3)
        axes.set(xlabel=name, ylabel="seconds")
        if name in ("N", "M"):
            axes.set(xscale="log", yscale="log")
            axes.tick_params(which="minor", labelbottom=False)
            if name == "M":
                axes.set_xticks([16, 32, 64, 100, 200, 400], [16, 32, 64, 100, 200, 400])
        else:
            axes.set(ylim=(0, None), xticks=sizes if name == "threads" else [1, 8, 16, 24, 32])
        axes.grid(alpha=0.3)
    figure.suptitle(
        f"Values plus all gradients, varying one size from {BASE} (threads: N=10000)", size=10
    )
    figure.savefig(path, dpi=110)
