"""What is particular to the native backend: threads, signals, fork and its exponential."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import mpmath
import numpy as np
import pytest

import psistats as ps
from psistats.backends import Problem, Sensitivities, Settings, native
from psistats.backends.cpu import CpuBackend, _as_batch
from psistats.backends.reference import NumpyBackend
from psistats.rows import Form, Rows
from psistats.system.machine import default_threads
from tests.conformance import PAIRS, random_problem, run
from tests.oracles import assert_all_close

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(
    "cpu" not in ps.available_backends() and "CI" not in os.environ,
    reason="the native backend was not built",
)


def test_native_backend_loaded_and_auto_chooses_it():
    assert ps.PSICOMP().plan(ps.RBF(), [[0.0]], ps.Gaussian([[0.0]], 1)).backend == "cpu"


@pytest.mark.parametrize("form", list(Form))
@pytest.mark.parametrize("pair", PAIRS)
def test_results_repeat_bit_for_bit_at_any_thread_count(form, pair):
    backend = CpuBackend()
    problem = random_problem(form, pair, "weighted sums", (6001 if pair == "psi1" else 801, 40, 5))
    assert backend.footprint(problem, False, Settings(threads=3)).threads == 3
    expected = run(backend, problem, Settings(threads=1))
    for threads in (2, 3, 17):
        assert_all_close(run(backend, problem, Settings(threads=threads)), expected, 0)


def test_exponential_is_within_two_ulp_and_underflows_to_zero():
    """With no variance and a unit lengthscale, psi1 is 2^(c x²), rounded twice before the power."""
    x = np.r_[np.random.default_rng(0).uniform(0, 37, 2000), np.linspace(0, 2, 2000), 39, 1e200]
    rows = Rows(x[:, None].copy(), np.zeros((len(x), 1)))
    problem = Problem(None, np.ones(1), 1.0, np.zeros((1, 1)), rows, per_row=True)
    with mpmath.workdps(30):
        exact = [mpmath.mpf(2) ** (-0.7213475204444817 * (each * each)) for each in x[:-2]]
        for variant in native.supported_variants():
            values = CpuBackend(variant).forward(problem, Settings()).ravel()
            pairs = zip(values, exact, strict=False)
            assert max(abs(a - b) / np.spacing(float(b)) for a, b in pairs) < 2
            assert values[-2:].tolist() == [0, 0]


@pytest.mark.parametrize("pair", ["symmetric", "cross"])
@pytest.mark.parametrize("shared", [0.0, 0.7])
@pytest.mark.parametrize("scatter", [0, *np.logspace(-15, 0.5, 32)])
def test_short_series_for_nearly_equal_variances_loses_no_accuracy(pair, shared, scatter):
    problem = random_problem(Form.GAUSSIAN, pair, "rows", (40, 6, 2))
    problem.rows.variance[:] = shared + scatter * problem.rows.variance
    expected = run(NumpyBackend(), problem)
    for variant in native.supported_variants():
        results = run(CpuBackend(variant), problem, Settings(block_rows=32))
        # Rounding an exponent costs its size in ulps, here as in the reference.
        allowed = 1.5e-15 * (1 + np.abs(np.log(expected[0] / problem.scale)))
        assert (np.abs(results[0] / expected[0] - 1) < allowed).all()
        assert_all_close(results, expected, 1e-13)


@pytest.mark.parametrize("method", ["pair loop", "matrix products", "grid"])
def test_subnormal_mode_is_restored(method):
    """The mode belongs to a thread, so the work must be done on this one."""
    problem = random_problem(Form.GAUSSIAN, "symmetric", "sum", (75, 5, 2))
    problem.rows.variance[:] = 0.3
    settings = Settings(threads=1, method=method)
    for backend in map(CpuBackend, native.supported_variants()):
        assert backend.methods(*_as_batch(problem), settings) == [method]
        run(backend, problem, settings)
        assert np.float64(1e-300) * np.float64(1e-10) > 0


def test_ctrl_c_cancels_the_native_code():
    """It runs in a process of its own, which can be killed if the call does not stop."""
    script = f"import {__name__} as tests; tests.interrupt_hours_of_work()"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, timeout=60, check=True)


def interrupt_hours_of_work():
    q, Z = ps.Gaussian(np.zeros((4000, 500)), 1), np.zeros((5000, 500))
    library, started = CpuBackend().library, threading.Event()
    forward = library.psi_forward

    def interrupted(*arguments):
        started.set()
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        return forward(*arguments)

    library.psi_forward = interrupted
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        ps.psicomputations(ps.RBF(), Z, q, "cpu")
    assert started.is_set()
    assert "psistats" not in [thread.name for thread in threading.enumerate()]


def test_ctrl_c_cancels_the_work_on_full_covariances(monkeypatch):
    """One row and one point, but seconds of factoring."""
    columns, backend = 700, CpuBackend()
    rows = Rows(np.zeros((1, columns)), np.eye(columns)[None])
    problem = Problem(None, np.full(columns, 9.0), 1.0, np.zeros((1, columns)), rows)
    into, backward = (
        Sensitivities(rows.zeros(), np.zeros_like(problem.Z)),
        backend.library.psi_backward,
    )

    def interrupted(layout, values):
        flag = np.frombuffer(values, np.int64)[4]
        assert flag, "the call did not count as long"
        timer = threading.Timer(0.02, signal.raise_signal, [signal.SIGINT])
        timer.start()
        status = backward(layout, values)
        timer.join()
        return status

    monkeypatch.setattr(backend.library, "psi_backward", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            backend.backward(problem, np.ones(problem.shape), into, Settings())
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not into.rows.variance.any()  # which the last stretch of a block writes


def threaded_sum(_):
    problem = random_problem(Form.GAUSSIAN, "symmetric", "sum", (800, 30, 3))
    return CpuBackend().forward(problem, Settings(threads=2)).sum()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_works_in_a_forked_child():
    expected = threaded_sum(None)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map_async(threaded_sum, [None]).get(60) == [expected]


def test_environment_chooses_threads_and_instruction_set(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PSISTATS_SIMD", "baseline")
    assert (default_threads(), CpuBackend().variant) == (1, "baseline")
    monkeypatch.setenv("PSISTATS_SIMD", "mmx")
    with pytest.raises(ps.BackendError, match="'mmx'"):
        CpuBackend()


def test_misshapen_arrays_never_reach_native_code():
    problem = random_problem(Form.GAUSSIAN, "cross", "sum", (4, 3, 2))
    for Z in (np.asfortranarray(problem.Z), problem.Z.astype(np.float32), np.ones((3, 5))):
        with pytest.raises(ValueError, match="the native code needs"):
            CpuBackend().forward(problem._replace(Z=Z), Settings())


def test_without_the_library_auto_warns_once_and_cpu_raises():
    script = """
import pathlib, sys, warnings, psistats as ps, psistats.backends.native as native
native._FOLDER = pathlib.Path("nowhere")
case = ps.RBF(), [[0.0]], ps.Gaussian([[0.0]], 3)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    values = [ps.psicomputations(*case).psi1.item() for _ in range(2)]
rounding = 2**-53 if sys.platform == "win32" else 0  # Microsoft's hypot is off by one place here.
assert all(abs(value - 0.5) <= rounding for value in values), values
remedy = "ziglang" if sys.platform == "win32" else "C++17 compiler"
assert len(caught) == 1 and remedy in str(caught[0].message), caught
assert "cpu" not in ps.available_backends()
ps.psicomputations(*case, backend="cpu")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "BackendError: backend 'cpu' is not available" in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="those libraries list no symbols")
def test_no_library_needs_aligned_new():
    """macOS lacks it before 10.13, and a type that holds vectors would call it unasked."""
    libraries = list(Path(native.__file__).parent.glob("libpsi_*"))
    assert libraries
    for library in libraries:
        assert b"St11align_val_t" not in library.read_bytes()
