"""Everything that needs a GPU, within eight minutes: ``python -m benchmarks.gpu``.

It times each GPU backend, and in the time that is left runs the tests on it, plainly and under
compute-sanitizer. Each result goes into a report and gpu.json as it comes. It needs NumPy, xxhash,
pytest and a GPU library, and uses GPy, paramz and PyTorch where present.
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
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.timings import OPTIONS
from psistats import backends

_ROOT = Path(__file__).parents[2]
_SECONDS, _LEAST_SECONDS = 460, 60  # in all, and for each run of timings
_PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
_UNPOOLED = ["env", "PSISTATS_CUDA_CHECKS=sanitizer"]  # which tests/cuda/test_gpu.py reads
_SANITIZED_TESTS = "any_grid or many_columns or in_and_out or any_layout or pooled"


class Outcome(NamedTuple):
    verdict: str
    output: str = ""


class Report:
    """Runs commands, and keeps both files up to date, so that nothing is lost with the machine."""

    def __init__(self, text: Path, figures: Path) -> None:
        self._text, self._figures, self._writing = text, figures, threading.Lock()
        self._deadline = time.monotonic() + _SECONDS
        self.outcomes: dict[str, Outcome] = {}

    def run(self, title: str, command: list[str], spare_seconds: float = 0) -> Outcome:
        seconds, output = self._deadline - spare_seconds - time.monotonic(), ""
        if seconds <= 0:
            return self.note(title, "not run: out of time")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=_ROOT, start_new_session=True, **pipes) as process:
            (timer := threading.Timer(seconds, _end, [process])).start()
            try:
                for line in process.stdout:
                    self.note(title, "unfinished", output := output + line)
                process.wait()
            finally:
                timer.cancel()
                _end(process)
        is_late = time.monotonic() >= self._deadline - spare_seconds
        verdict = "FAILED: out of time" if is_late else "FAILED"
        return self.note(title, verdict if process.returncode else "passed", output)

    def note(self, title: str, verdict: str, output: str = "") -> Outcome:
        with self._writing:
            self.outcomes[title] = Outcome(verdict, output)
            self._write()
        return self.outcomes[title]

    @property
    def summary(self) -> str:
        return "\n".join(f"{title:<20} {each.verdict}" for title, each in self.outcomes.items())

    def _write(self) -> None:
        outputs = {title: each.output for title, each in self.outcomes.items() if each.output}
        details = [f"== {title}\n{output}" for title, output in outputs.items()]
        self._text.write_text("\n\n".join([self.summary, *details]), encoding="utf-8")
        timings = {
            title: [json.loads(line) for line in lines]
            for title, output in outputs.items()
            if (lines := re.findall(r'^\{"workload".*\}$', output, re.MULTILINE))
        }
        figures = {
            "machine": self.outcomes["backends"].output.splitlines(),
            "verdicts": {title: each.verdict for title, each in self.outcomes.items()},
            "timings": timings,
        }
        self._figures.write_text(json.dumps(figures, indent=1) + "\n", encoding="utf-8")


def _end(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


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


def _time(report: Report, names: list[str], options: list[str]) -> None:
    """One at a time, so that nothing else is on the GPU. The backends share their kernels."""
    runs = [(name, "basics") for name in names]
    runs[1:1] = [(name, section) for name in names[:1] for section in ("paths", "libraries")]
    for number, (name, section) in enumerate(runs):
        command = [sys.executable, "-m", "benchmarks.gpu.timings", name, section, *options]
        # A run may take what those before it left, and must leave a little to those after it.
        report.run(f"{name}: {section}", command, _LEAST_SECONDS * (len(runs) - 1 - number))


def _check(report: Report, title: str, command: list[str] | str) -> None:
    if isinstance(command, str):
        report.note(title, f"not run: {command}")
        return
    verdict, output = report.run(title, command)
    if re.search(r"^=========.*Device not supported", output, re.MULTILINE):
        report.note(title, "not run: compute-sanitizer refuses this device", output)
    elif verdict == "passed" and not re.search(r"\d+ passed", output):
        report.note(title, "not run: every test was skipped", output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[OPTIONS])
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--json", type=Path, default=Path("gpu.json"))
    parser.add_argument("--only-tests", action="store_true", help="give them all of the time")
    given = parser.parse_args()
    options = ["--shape", *map(str, given.shape), "--torch-device", given.torch_device]

    report = Report(given.report, given.json)
    listing = report.run("backends", [sys.executable, "-m", "psistats"]).output
    names = [name for name in backends.GPU_NAMES if re.search(rf"^{name} +works", listing, re.M)]
    if names:
        _time(report, [] if given.only_tests else names, options)
        checks = _checks(names)
        with ThreadPoolExecutor(len(checks)) as pool:
            list(pool.map(partial(_check, report), checks, checks.values()))
    else:
        report.note("backends", "FAILED: no GPU backend works", listing)

    print(report.summary)
    print(f"The report is in {given.report}, and the figures are in {given.json}")
    sys.exit(any(each.verdict.startswith("FAILED") for each in report.outcomes.values()))


if __name__ == "__main__":
    main()
