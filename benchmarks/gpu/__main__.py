"""Everything that needs a GPU, within eight minutes: ``python -m benchmarks.gpu``.

It times each GPU backend, runs the tests on it, plainly and under compute-sanitizer, and writes a
report and gpu.json. It needs NumPy, xxhash, pytest and a GPU library, and uses GPy, paramz and
PyTorch where present.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.timings import OPTIONS
from psistats import backends

_ROOT = Path(__file__).parents[2]
_SECONDS, _TIMING_SECONDS, _LEAST_SECONDS = 460, 240, 40  # in all; for all timings; for each run
_PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
_UNPOOLED = ["env", "PSISTATS_CUDA_CHECKS=sanitizer"]  # which tests/cuda/test_gpu.py reads
_SANITIZED_TESTS = "any_grid or many_columns or in_and_out or any_layout or pooled"


class Outcome(NamedTuple):
    title: str
    verdict: str
    output: str = ""


def _run(title: str, command: list[str], deadline: float) -> Outcome:
    with subprocess.Popen(
        command,
        cwd=_ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return Outcome(title, "FAILED: out of time", _end(process))
        except KeyboardInterrupt:
            _end(process)
            raise
    return Outcome(title, "FAILED" if process.returncode else "passed", output)


def _end(process: subprocess.Popen[str]) -> str:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.communicate()[0]


def _checks(names: list[str]) -> dict[str, list[str] | str]:
    """By title, a command or the reason that there is none."""
    checks: dict[str, list[str] | str] = {}
    sanitizer = shutil.which("compute-sanitizer")
    for name in names:
        tests = [*_PYTEST, "tests/cuda/test_gpu.py", "-k"]
        checks[f"{name}: tests"] = [*tests, name]
        for tool in "memcheck", "racecheck", "initcheck":
            options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
            checks[f"{name}: {tool}"] = (
                [*_UNPOOLED, sanitizer, *options, *tests, f"{name} and ({_SANITIZED_TESTS})"]
                if sanitizer
                else "compute-sanitizer is not on the PATH"
            )
    bridge = _ROOT / "tests/bridges/test_torch_cuda.py"
    has_torch = bridge.exists() and importlib.util.find_spec("torch")
    checks["PyTorch"] = (
        [*_PYTEST, str(bridge), "-k", "not emulator"] if has_torch else "PyTorch is not installed"
    )
    return checks


def _timings(names: list[str], options: list[str], deadline: float) -> list[Outcome]:
    """One at a time, so that nothing else is on the GPU. The backends share their kernels."""
    runs = [(name, "basics") for name in names]
    runs[1:1] = [(name, section) for name in names[:1] for section in ("paths", "libraries")]
    outcomes = []
    for number, (name, section) in enumerate(runs):
        command = [sys.executable, "-m", "benchmarks.gpu.timings", name, section, *options]
        # A run may take what those before it left, and must leave a little to those after it.
        limit = deadline - _LEAST_SECONDS * (len(runs) - 1 - number)
        outcomes.append(_run(f"{name}: {section}", command, limit))
    return outcomes


def _check(title: str, command: list[str] | str, deadline: float) -> Outcome:
    if isinstance(command, str):
        return Outcome(title, f"not run: {command}")
    outcome = _run(title, command, deadline)
    if outcome.verdict == "passed" and not re.search(r"\d+ passed", outcome.output):
        return outcome._replace(verdict="not run: every test was skipped")
    return outcome


def _write(outcomes: list[Outcome], report: Path, record: Path) -> str:
    """Returns the summary."""
    summary = "\n".join(f"{title:<20} {verdict}" for title, verdict, _ in outcomes)
    details = [f"== {title}\n{output}" for title, _, output in outcomes if output]
    report.write_text("\n\n".join([summary, *details]), encoding="utf-8")
    timings = {
        title: [json.loads(line) for line in lines]
        for title, _, output in outcomes
        if (lines := re.findall(r'^\{"workload".*\}$', output, re.MULTILINE))
    }
    results = {
        "machine": outcomes[0].output.splitlines(),
        "verdicts": {title: verdict for title, verdict, _ in outcomes},
        "timings": timings,
    }
    record.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[OPTIONS])
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--json", type=Path, default=Path("gpu.json"))
    given, began = parser.parse_args(), time.monotonic()
    options = ["--shape", *map(str, given.shape), "--torch-device", given.torch_device]

    outcomes = [_run("backends", [sys.executable, "-m", "psistats"], began + _TIMING_SECONDS)]
    states = dict(line.partition(" ")[::2] for line in outcomes[0].output.splitlines())
    names = [
        name for name in backends.GPU_NAMES if states.get(name, "").lstrip().startswith("works")
    ]
    if names:
        outcomes += _timings(names, options, began + _TIMING_SECONDS)
        _write(outcomes, given.report, given.json)  # in case the machine is lost during the tests
        checks = _checks(names)
        with ThreadPoolExecutor(len(checks)) as pool:
            outcomes += pool.map(
                partial(_check, deadline=began + _SECONDS), checks, checks.values()
            )
    else:
        outcomes[0] = outcomes[0]._replace(verdict="FAILED: no GPU backend works")

    print(_write(outcomes, given.report, given.json))
    print(f"The report is in {given.report}, and the figures are in {given.json}")
    sys.exit(any(verdict.startswith("FAILED") for _, verdict, _ in outcomes))


if __name__ == "__main__":
    main()
