"""Everything that needs a GPU, within eight minutes: ``python -m benchmarks.gpu``.

It times each GPU backend, runs the tests on it, plainly and under compute-sanitizer, and writes a
report. It needs NumPy, xxhash, pytest and a GPU library, and uses GPy and PyTorch where present.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from psistats import backends

_ROOT = Path(__file__).parents[1]
_SECONDS, _TIMING_SECONDS = 460, 90  # in all, and for one backend's timings
_PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
_SANITIZED_TESTS = "any_grid or many_columns or in_and_out or any_layout"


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
                [sanitizer, *options, *tests, f"{name} and ({_SANITIZED_TESTS})"]
                if sanitizer
                else "compute-sanitizer is not on the PATH"
            )
    bridge = _ROOT / "tests/bridges/test_torch_cuda.py"
    has_torch = bridge.exists() and importlib.util.find_spec("torch")
    checks["PyTorch"] = [*_PYTEST, str(bridge)] if has_torch else "PyTorch is not installed"
    return checks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    report = parser.parse_args().report
    deadline = time.monotonic() + _SECONDS

    outcomes = [_run("backends", [sys.executable, "-m", "psistats"], deadline)]
    states = dict(line.partition(" ")[::2] for line in outcomes[0].output.splitlines())
    names = [
        name for name in backends.GPU_NAMES if states.get(name, "").lstrip().startswith("works")
    ]
    if not names:
        outcomes[0] = outcomes[0]._replace(verdict="FAILED: no GPU backend works")
    for name in names:  # alone, so that nothing else is on the GPU
        command = [sys.executable, "-u", "-m", "benchmarks.gpu_timings", name]
        limit = min(deadline, time.monotonic() + _TIMING_SECONDS)
        outcomes.append(_run(f"{name}: timings", command, limit))

    def check(title: str, command: list[str] | str) -> Outcome:
        if isinstance(command, str):
            return Outcome(title, f"not run: {command}")
        outcome = _run(title, command, deadline)
        if outcome.verdict == "passed" and not re.search(r"\d+ passed", outcome.output):
            return outcome._replace(verdict="not run: every test was skipped")
        return outcome

    if names:
        checks = _checks(names)
        with ThreadPoolExecutor(len(checks)) as pool:
            outcomes += pool.map(check, checks, checks.values())

    summary = "\n".join(f"{title:<20} {verdict}" for title, verdict, _ in outcomes)
    details = [f"== {title}\n{output}" for title, _, output in outcomes if output]
    report.write_text("\n\n".join([summary, *details]), encoding="utf-8")
    print(f"{summary}\nThe report is in {report}")
    sys.exit(any(verdict.startswith("FAILED") for _, verdict, _ in outcomes))


if __name__ == "__main__":
    main()
