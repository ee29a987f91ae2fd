"""Runs the benchmarks, prints their results, and records them as JSON."""

import argparse
import importlib.metadata
import json
import platform
from pathlib import Path

from benchmarks import fit, kernels, moments, peers, rollouts, scaling, small, structured
from psistats import backends


def show(results: dict, indent: str = "") -> None:
    """One line for each innermost group of figures."""
    for name, entry in results.items():
        if any(not isinstance(value, dict) for value in entry.values()):
            figures = (
                f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in entry.items()
            )
            print(f"{indent}{name}: {', '.join(figures)}", flush=True)
        else:
            print(f"{indent}{name}")
            show(entry, indent + "  ")


def main() -> None:
    sections = {
        "peers": peers.against_peers,
        "structured": structured.structured,
        "single_pass": structured.single_pass,
        "small": small.small_calls,
        "moments": moments.moments,
        "rollouts": rollouts.rollouts,
        "kernels": kernels.costs,
        "gpy_kernels": kernels.in_gpy,
        "sums": peers.sums,
        "memory": peers.memory,
        "scaling": scaling.scaling,
        "fit": lambda: fit.oil_flow(arguments.oil),
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; default: all")
    parser.add_argument("--oil", type=Path, help="the oil flow training set, which 'fit' needs")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="a folder")
    arguments = parser.parse_args()
    chosen = arguments.sections or [name for name in sections if name != "fit" or arguments.oil]
    if not set(chosen) <= set(sections) or ("fit" in chosen and not arguments.oil):
        parser.error(f"the sections are {', '.join(sections)}, and 'fit' needs --oil")

    machine = {"platform": platform.machine(), "backend": backends.load("cpu").describe()}
    machine |= {name: importlib.metadata.version(name) for name in ("numpy", "GPy", "jax", "torch")}
    show({"machine": machine})
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name in chosen:
        results = sections[name]()
        show({name: results})
        record = json.dumps({"machine": machine, name: results}, indent=1)
        (arguments.output / f"{name}.json").write_text(record + "\n")
        if name == "scaling":
            scaling.plot(results, arguments.output / "scaling.png")


if __name__ == "__main__":
    main()
