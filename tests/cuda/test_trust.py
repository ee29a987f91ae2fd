"""Choosing a GPU backend, checking it, and failing clearly."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import psistats as ps
from psistats import backends
from psistats.backends.base import NoGpuError
from psistats.backends.cuda import programs
from psistats.backends.cuda.backend import CupyBackend, PycudaBackend
from psistats.gpy.constructors import PSICOMP_RBF_GPU
from psistats.rows import Form
from tests.cases import Unmixed, evaluate, random_case
from tests.cuda.emulator import EmulatedBackend, EmulatedDriver, EmulatorError
from tests.cuda.suites import REFERENCE
from tests.oracles import assert_all_close

SMALL, LARGE = random_case(columns=2), random_case(count=2000, points=600, columns=2)[:2]
CORRELATED = ps.FullGaussian(LARGE[1].mean, np.eye(2))


@pytest.fixture
def miscompiled(emulated, register, monkeypatch):
    source = programs.Program.source
    monkeypatch.setattr(
        programs.Program,
        "source",
        lambda program: source(program).replace("0.6931471805599457", "0.69314718"),
    )
    register(EmulatedBackend())


@pytest.fixture
def no_libraries(monkeypatch, register):
    register()
    monkeypatch.setattr(backends, "GPU_NAMES", ("cupy", "pycuda"))
    monkeypatch.setattr(backends, "_started", {})
    for name in backends.GPU_NAMES:
        monkeypatch.setitem(sys.modules, name, None)
        monkeypatch.delitem(sys.modules, f"psistats.backends.cuda.{name}_driver", raising=False)


@pytest.mark.usefixtures("miscompiled")
def test_a_named_backend_that_fails_its_self_check_raises_every_time():
    for _ in range(2):
        with pytest.raises(ps.BackendError, match="'emulator' failed its self-check on GPU 0"):
            evaluate(ps.PSICOMP("emulator"), ps.RBF(), *SMALL)
    assert "self-check" in backends.why_not("emulator")


@pytest.mark.usefixtures("miscompiled")
def test_auto_warns_once_of_a_failed_self_check_and_uses_the_host():
    with pytest.warns(ps.FallbackWarning, match="failed its self-check") as caught:
        plans = [ps.PSICOMP().plan(ps.RBF(), LARGE[0], q) for q in (LARGE[1], LARGE[1], CORRELATED)]
    assert len(caught) == 1
    assert {plan.backend for plan in plans} == {ps.PSICOMP().plan(ps.RBF(), *SMALL[:2]).backend}


@pytest.mark.usefixtures("emulated")
def test_a_fault_with_full_covariances_keeps_only_those_off_the_gpu(register, monkeypatch):
    register(EmulatedBackend())
    monkeypatch.setattr(
        "psistats.backends.cuda.startup.first_fault",
        lambda _backend, _device, check: "dZ is off" if check.form == Form.FULL_GAUSSIAN else None,
    )
    with pytest.warns(ps.FallbackWarning, match="dZ is off"):
        assert ps.PSICOMP().plan(ps.RBF(), LARGE[0], CORRELATED).backend != "emulator"
    assert ps.PSICOMP().plan(ps.RBF(), *LARGE).backend == "emulator"
    with pytest.raises(ps.BackendError, match="failed its self-check on GPU 0: dZ is off"):
        evaluate(ps.PSICOMP("emulator"), ps.RBF(), *random_case(Form.FULL_GAUSSIAN))


@pytest.mark.usefixtures("emulated")
def test_a_fault_in_mixed_precision_keeps_only_that_off_the_gpu(register, monkeypatch):
    register(EmulatedBackend())
    monkeypatch.setattr(
        "psistats.backends.cuda.startup.first_fault",
        lambda _backend, _device, check: "dZ is off" if check.is_mixed else None,
    )
    with pytest.warns(ps.FallbackWarning, match="dZ is off"):
        assert ps.PSICOMP(precision="mixed").plan(ps.RBF(), *LARGE).backend != "emulator"
    assert ps.PSICOMP().plan(ps.RBF(), *LARGE).backend == "emulator"


def test_auto_takes_the_gpu_only_where_it_helps(emulated, register):
    register(emulated)
    plan, (Z, q) = ps.PSICOMP().plan, LARGE
    assert plan(ps.RBF(), Z, q).backend == plan(ps.RBF() + ps.Bias(), Z, q).backend == "emulator"
    assert plan(ps.RBF(), Z, CORRELATED).backend == "emulator"
    for arguments in (
        (ps.RBF(), *SMALL[:2]),
        (ps.RBF(), Z, q, True),
        (ps.Linear(), Z, q),
        (Unmixed(), Z, q),
    ):
        assert plan(*arguments).backend != "emulator"


def test_small_problems_import_no_gpu_library():
    script = """import sys, psistats as ps
ps.psicomputations(ps.RBF(), [[0.0]], ps.Gaussian([[1.0]], 0.1))
ps.gpy.constructors.PSICOMP_RBF_GPU()
print([name for name in sys.modules if "cupy" in name or "pycuda" in name])"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.usefixtures("no_libraries")
@pytest.mark.filterwarnings("error")
def test_a_missing_library_is_an_error_only_if_a_gpu_was_asked_for():
    for backend in CupyBackend, PycudaBackend:
        with pytest.raises(NoGpuError, match=rf'pip install "\.\[{backend.name}\]"'):
            backend()
    for psicomp in PSICOMP_RBF_GPU(), ps.PSICOMP(GPU_direct=True):
        with pytest.raises(ps.BackendError, match=r"(?s)no GPU backend.*\[cupy\].*\[pycuda\]"):
            evaluate(psicomp, ps.RBF(), *SMALL)
    assert ps.PSICOMP().plan(ps.RBF(), *LARGE).backend not in backends.GPU_NAMES


@pytest.mark.usefixtures("no_libraries")
def test_a_pickle_from_a_gpu_machine_works_without_one():
    with pytest.warns(ps.FallbackWarning, match="'auto' without GPU_direct"):
        psicomp = pickle.loads(pickle.dumps(PSICOMP_RBF_GPU(GPU_direct=True)))
    assert_all_close(
        evaluate(psicomp, ps.RBF(), *SMALL), evaluate(REFERENCE, ps.RBF(), *SMALL), 1e-12
    )


def test_running_out_of_memory_leaves_the_object_usable(emulated, register, monkeypatch):
    register(emulated)
    psicomp, driver = ps.PSICOMP("emulator"), emulated.gpu(None).driver
    with monkeypatch.context() as patch:
        patch.setattr(driver, "capacity", driver.used + 1000)
        with pytest.raises(MemoryError, match=r"'emulator' could not allocate.*Lower memory_limit"):
            evaluate(psicomp, ps.RBF(), *SMALL)
    assert_all_close(
        evaluate(psicomp, ps.RBF(), *SMALL), evaluate(REFERENCE, ps.RBF(), *SMALL), 1e-12
    )


@pytest.mark.usefixtures("emulated")
def test_a_failed_start_is_tried_again(monkeypatch):
    def refuse(*_):
        raise EmulatorError("no compiler")

    backend = EmulatedBackend()
    with monkeypatch.context() as patch:
        patch.setattr(EmulatedDriver, "compile", refuse)
        with pytest.raises(ps.BackendError, match=r"could not start GPU 0: no compiler.*g\+\+"):
            backend.verify()
    assert backend.describe() == EmulatedDriver.description


def test_what_a_gpu_backend_cannot_do(emulated, register, monkeypatch):
    register(emulated)
    with pytest.raises(ps.BackendError, match="has no GPU 2; device must be below 2"):
        evaluate(ps.PSICOMP("emulator", device=2), ps.RBF(), *SMALL)
    with pytest.raises(ValueError, match="threadnum is 0"):
        PSICOMP_RBF_GPU(threadnum=0)


def test_a_forked_child_keeps_off_the_gpu(emulated, register, monkeypatch):
    register(emulated)
    assert ps.PSICOMP().plan(ps.RBF(), *LARGE).backend == "emulator"
    child = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child)
    with pytest.raises(ps.BackendError, match="before this process was forked"):
        evaluate(ps.PSICOMP("emulator"), ps.RBF(), *SMALL)
    with pytest.warns(ps.FallbackWarning, match="forked"):
        assert ps.PSICOMP().plan(ps.RBF(), *LARGE).backend != "emulator"


def test_the_command_lists_every_backend_with_its_state():
    lines = subprocess.check_output([sys.executable, "-m", "psistats"], text=True).splitlines()
    states = dict(line.split(maxsplit=1) for line in lines[1:])
    assert list(states) == backends.names()
    assert "emulator" not in states
    for name, state in states.items():
        obstacle = backends.why_not(name)
        assert state.startswith(f"unavailable: {obstacle}" if obstacle else "works: ")
