"""``python -m benchmarks.gpu`` from end to end on the driver double. Its times mean nothing."""

import importlib.util
import json
import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.gpu import peers, timings
from benchmarks.gpu.__main__ import Report
from benchmarks.harness import Workload
from tests.cuda import double

double.load()

# Python runs this at the start of each process. Other tests have run most of the GPU's suites.
START = """import sys
sys.modules.update(dict.fromkeys({missing!r}))
if "nvcc" not in sys.orig_argv:
    from tests.cuda import cupy_double
    cupy_double.install(), cupy_double.install_arrays()

def pytest_collection_modifyitems(items):
    kept = "any_layout", "pooled", "in_use", "autoinit", "current_stream"
    items[:] = [item for item in items if any(word in item.name for word in kept)]
"""
SANITIZER = """#!/bin/sh
[ "$2" = initcheck ] && echo "========= Error: Device not supported. Please refer to..." && exit 1
[ "$PSISTATS_CUDA_CHECKS $1" = "sanitizer --tool" ] && shift 6 && exec "$@"
"""


def rehearse(folder, missing=(), **variables):
    """The exit status, the verdicts, and each case's records."""
    (folder / "sitecustomize.py").write_text(START.format(missing=missing))
    variables |= {"PYTEST_PLUGINS": "sitecustomize", "PSISTATS_CUDA_CHECKS": ""}
    for name in "PATH", "PYTHONPATH":
        variables[name] = f"{folder}{os.pathsep}{os.environ[name]}"
    command = [sys.executable, "-m", "benchmarks.gpu", "--shape", "20", "3", "2"]
    command += ["--torch-device", "cpu", "--report", folder / "report", "--json", folder / "json"]
    status = subprocess.call(command, env=os.environ | variables)
    print((folder / "report").read_text(encoding="utf-8"))
    results, cases = json.loads((folder / "json").read_text(encoding="utf-8")), {}
    for records in results["timings"].values():
        for record in records:
            cases.setdefault(record["case"], []).append(record)
    return status, results["verdicts"], cases


def not_timed(cases):
    return {
        case for case, records in cases.items() for each in records if "milliseconds" not in each
    }


def test_with_both_libraries_and_a_sanitizer(tmp_path):
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    status, verdicts, cases = rehearse(tmp_path, ["GPy"])
    assert verdicts.pop("PyTorch").startswith("not run")  # its tests need real CUDA tensors
    for name in "cupy", "pycuda":
        assert (
            verdicts.pop(f"{name}: initcheck") == "not run: compute-sanitizer refuses this device"
        )
    assert (status, list(verdicts.values())) == (0, ["passed"] * 11)
    absent = set() if importlib.util.find_spec("torch") else {"PyTorch tensors", "plain PyTorch"}
    assert not_timed(cases) == {"GPy's CUDA kernel, on host arrays", *absent}
    for case in (
        "mixed precision",
        "FullGaussian",
        "a model's evaluation",
        "CuPy arrays",
        "plain CuPy",
    ):
        assert cases[case][0]["over device arrays"] > 0


def test_with_only_cupy(tmp_path):
    missing = ["pycuda", "GPy", "paramz", "scipy", "threadpoolctl", "torch"]
    status, verdicts, cases = rehearse(tmp_path, missing)
    assert (status, verdicts["cupy: tests"]) == (0, "passed")
    assert not_timed(cases) == {"a model's evaluation", "PyTorch tensors", "plain PyTorch"}
    assert cases["a model's evaluation"][0]["not run"] == "paramz is not installed"


def test_with_no_gpu(tmp_path):
    status, verdicts, _ = rehearse(tmp_path, PSISTATS_DOUBLE_BYTES="0")
    assert (status, verdicts) == (1, {"backends": "FAILED: no GPU backend works"})


def test_each_timing_is_on_disk_before_the_next_begins(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.gpu.__main__._SECONDS", 3)
    report, figures = Report(tmp_path / "report", tmp_path / "json"), tmp_path / "json"
    report.note("backends", "passed")
    script = f"""import pathlib, time
print('{{"workload": "first"}}', flush=True)
while "first" not in pathlib.Path({str(figures)!r}).read_text():
    time.sleep(0.01)
print('{{"workload": "second"}}', flush=True)
time.sleep(99)"""
    assert report.run("slow", [sys.executable, "-c", script]).verdict == "FAILED: out of time"
    assert report.run("next", ["true"]).verdict == "not run: out of time"
    assert len(json.loads(figures.read_text(encoding="utf-8"))["timings"]["slow"]) == 2


def test_a_side_that_disagrees_is_not_timed():
    def wrong(data):
        return timings.Case._field_defaults["reference"](data._replace(variance=1.31))

    record = timings.measure(timings.Case(Workload(5, 3, 2), "wrong", [wrong]))
    assert list(record) == ["failed"]
    assert "off by" in record["failed"]


def test_the_plain_cupy_peer_is_right_over_several_blocks(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", np)
    side = partial(peers.plain_cupy, block_rows=3)
    assert "milliseconds" in timings.measure(timings.Case(Workload(7, 4, 3), "", [side]))


def test_gpys_side_with_its_cpu_code_standing_in(monkeypatch):
    gpy = pytest.importorskip("GPy").kern.src.psi_comp
    kind, on_cpu = gpy.rbf_psi_gpucomp.PSICOMP_RBF_GPU, gpy.PSICOMP_RBF()
    monkeypatch.setattr("pycuda.autoprimaryctx", SimpleNamespace(), raising=False)
    monkeypatch.setitem(sys.modules, "pycuda.autoprimaryctx", SimpleNamespace())
    monkeypatch.setattr(kind, "__init__", lambda self: None)
    for name in "psicomputations", "psiDerivativecomputations":
        monkeypatch.setattr(kind, f"_{name}", getattr(on_cpu, name))
    case = timings.Case(Workload(5, 3, 2), "GPy", [peers.gpys_cuda_kernel])
    assert list(timings.measure(case)) == ["milliseconds"]
