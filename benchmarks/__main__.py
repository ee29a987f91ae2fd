"""Runs the benchmarks, prints their results, and records them as JSON."""

import argparse
import importlib.metadata
import json
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psistats
from benchmarks import (
    analyses,
    embeddings,
    fit,
    kernels,
    large_fits,
    peers,
    scaling,
    small,
    structured,
    time_series,
)
from benchmarks.prediction import deep_gp, learning, moments, rollouts, sensitivity
from psistats import backends

_LIBRARIES = "numpy", "GPy", "jax", "torch", "gpytorch", "scikit-learn", "umap-learn"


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


def in_own_process(module: str, *flags: object) -> dict:
    """These start processes of their own, and report their peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", module, *flags, "--output", Path(folder, "results")]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(folder, "results").read_text())


def main() -> None:
    sections = {
        "peers": peers.against_peers,
        "structured": structured.structured,
        "single_pass": structured.single_pass,
        "covariance": structured.covariance,
        "small": small.small_calls,
        "moments": moments.moments,
        "rollouts": rollouts.rollouts,
        "learning": learning.learning,
        "deep_gp": deep_gp.at_equal_time,
        "matern": moments.matern,
        "sensitivity": sensitivity.sensitivity,
        "kernels": kernels.costs,
        "gpy_kernels": kernels.in_gpy,
        "sums": peers.sums,
        "memory": peers.memory,
        "scaling": scaling.scaling,
        "fit": lambda: fit.oil_flow(oil),
        "models": lambda: in_own_process("benchmarks.models", "--oil", oil),
        "large_fits": lambda: in_own_process("benchmarks.large_fits"),
        "gaps": analyses.gaps,
        "noisy_inputs": analyses.noisy_inputs,
        "guo": lambda: analyses.guo(arguments.data),
        "imputation": lambda: analyses.imputation(arguments.data),
        "walks": lambda: time_series.walks(arguments.data),
        "long_series": time_series.long_series,
        "embeddings": lambda: embeddings.embeddings(arguments.data),
        "fitted_states": lambda: embeddings.fitted_states(arguments.data),
        "batches": lambda: embeddings.batches(arguments.data),
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; default: all")
    parser.add_argument("--data", type=Path, help="the folder that docs/benchmarks.rst describes")
    parser.add_argument("--oil", type=Path, help="the oil flow training set; default: in --data")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="a folder")
    arguments = parser.parse_args()
    oil = arguments.oil or (arguments.data and arguments.data / "oil_flow_train.csv")
    lacking = dict.fromkeys([] if oil else ["fit", "models"], "--data or --oil")
    lacking |= dict.fromkeys(
        [] if arguments.data else ["guo", "imputation", "walks", "batches"], "--data"
    )
    if not large_fits.IMAGES.exists():
        of_images = "large_fits", "embeddings", "fitted_states"
        lacking |= dict.fromkeys(of_images, "Debian's dataset-fashion-mnist")
    if not set(arguments.sections) <= set(sections):
        parser.error(f"the sections are {', '.join(sections)}")
    for name, need in lacking.items():
        if name in arguments.sections:
            parser.error(f"{name!r} needs {need}")
        if not arguments.sections:
            print(f"Leaving out {name!r}, which needs {need}")
    chosen = arguments.sections or [name for name in sections if name not in lacking]

    machine = {"platform": platform.machine(), "backend": backends.load("cpu").describe()}
    machine["psistats"] = psistats.__version__
    machine |= {name: importlib.metadata.version(name) for name in _LIBRARIES}
    show({"machine": machine})
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name in chosen:
        began, results = time.monotonic(), sections[name]()
        show({f"{name}, in {time.monotonic() - began:.0f} s": results})
        record = json.dumps({"machine": machine, name: results}, indent=1)
        (arguments.output / f"{name}.json").write_text(record + "\n")
        if name == "scaling":
            scaling.plot(results, arguments.output / "scaling.png")


if __name__ == "__main__":
    main()
