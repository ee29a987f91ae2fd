"""``PSISTATS_CUDA_CHECKS=all`` adds the slow checks, and turns every skip into a failure."""

import shutil
import sys

import pytest

from psistats import backends
from psistats.backends.cuda.gpu import Gpu
from psistats.backends.cuda.self_check import first_fault
from tests.cuda.emulator import EmulatedBackend
from tests.cuda.suites import ALL_CHECKS


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))


def _forbid_skip(report):
    if ALL_CHECKS and report.skipped:
        report.outcome, report.longrepr = "failed", f"may not be skipped: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def emulated():
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the emulator needs Linux and g++")
    return EmulatedBackend()


@pytest.fixture
def register(monkeypatch):
    """Makes the given backends, in that order, the only GPU backends for one test."""

    def register(*gpus):
        monkeypatch.setattr(backends, "GPU_NAMES", tuple(gpu.name for gpu in gpus))
        monkeypatch.setattr(backends, "_passed_over", {})
        for gpu in gpus:
            monkeypatch.setitem(backends._started, gpu.name, gpu)
            monkeypatch.setitem(backends._BUILT_IN, gpu.name, "started already")

    return register


@pytest.fixture
def swept(monkeypatch):
    """The type and the statistic of each sweep that has rows to compute, self-checks aside."""
    found, launch = [], Gpu.launch

    def note(gpu, program, name, *given, **fields):
        is_idle = "only" in fields and not gpu.download(fields["only"]).any()
        if name.endswith("ward") and not (is_idle or is_checking):
            found.append(tuple(dict(program.macros)[key] for key in ("PSI_REAL", "PSI_STATISTIC")))
        launch(gpu, program, name, *given, **fields)

    def check(*given):
        is_checking.append(True)
        fault = first_fault(*given)
        is_checking.pop()
        return fault

    is_checking = []
    monkeypatch.setattr(Gpu, "launch", note)
    monkeypatch.setattr("psistats.backends.cuda.startup.first_fault", check)
    return found
