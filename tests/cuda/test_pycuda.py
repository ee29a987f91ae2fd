"""The real PyCUDA against the driver double."""

import os
import subprocess
import sys

import pytest

from psistats.backends.cuda.backend import PycudaBackend
from tests.cuda.adapters import DOUBLE, Adapter
from tests.cuda.suites import Interface, Primitive

PYCUDA = PycudaBackend()


@pytest.fixture
def backend(register):
    register(PYCUDA)
    depth = DOUBLE.double_context_depth()
    yield PYCUDA
    assert DOUBLE.double_context_depth() == depth


class TestPrimitive(Primitive):
    pass


class TestInterface(Interface):
    pass


class TestAdapter(Adapter):
    @pytest.fixture
    def backend(self, register):
        register(gpu := PycudaBackend())
        return gpu


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "works: driver double (not a GPU), PyCUDA"),
        ({"PSISTATS_DOUBLE_BYTES": "0"}, "unavailable: backend 'pycuda' finds no GPU"),
        ({"PATH": ""}, "nvcc on the PATH"),
    ],
    ids=["working", "no device", "no nvcc"],
)
def test_the_command_reports_and_exits_cleanly(variables, expected):
    command = [sys.executable, "-m", "psistats"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert expected in done.stdout.partition("\npycuda ")[2]
    assert (done.returncode, done.stderr) == (0, "")


def test_a_thread_may_start_it_and_results_may_outlive_the_program():
    script = """import threading, psistats as ps
kept, psicomp = [], ps.PSICOMP("pycuda", GPU_direct=True)
run = lambda: kept.extend(psicomp.psicomputations(ps.RBF(), [[0, 0]], ps.Gaussian([[0, 0]], 0)))
thread = threading.Thread(target=run)
thread.start(), thread.join()
print(kept[2].get())"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[[1.]]\n", "")
