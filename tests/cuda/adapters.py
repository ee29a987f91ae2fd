"""What both adapters must get right about contexts, memory and failures, on the driver double.

A test class inherits this and supplies ``backend``, which is registered and not yet started.
"""

import ctypes
import functools
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import psistats as ps
from psistats import backends
from psistats.backends.base import NoGpuError
from psistats.backends.cuda import libcuda, pool
from tests.cases import evaluate, random_case
from tests.cuda import double
from tests.cuda.suites import REFERENCE, on_host
from tests.oracles import assert_all_close

DOUBLE = double.load()
CASE, LARGE = random_case(columns=2), random_case(count=2000, points=600, columns=2)[:2]


def on_a_new_thread(test):
    """Where no context is current at first, and none that it leaves matters."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(test, *args, **kwargs).result()

    return run


def assert_works(backend, **options):
    found = evaluate(ps.PSICOMP(backend.name, cache=False, **options), ps.RBF(), *CASE)
    assert_all_close(on_host(found), evaluate(REFERENCE, ps.RBF(), *CASE), 1e-12)


def copy_later(target, source, size):
    assert DOUBLE.double_copy_later(*map(ctypes.c_void_p, (target, source, size))) == 0


def psi1_on_device(backend):
    psicomp = ps.PSICOMP(backend.name, GPU_direct=True)
    return psicomp.psicomputations(ps.RBF(), *CASE[:2]).psi1


class Adapter:
    @pytest.fixture
    def cuda(self):
        return pytest.importorskip("pycuda.driver")

    @pytest.mark.parametrize("on_top", [False, True], ids=["PyCUDA's", "another over PyCUDA's"])
    @on_a_new_thread
    def test_the_callers_context_is_neither_used_nor_lost(self, backend, cuda, on_top):
        private = cuda.Device(0).make_context()  # as pycuda.autoinit does
        try:
            if on_top:  # as CuPy or PyTorch does in choosing a device
                libcuda.bind(libcuda.primary_context(1))
            before = libcuda.current_context()
            assert_works(backend)
            assert libcuda.context_of(psi1_on_device(backend).pointer) == libcuda.primary_context(0)
            assert (libcuda.current_context(), DOUBLE.double_context_depth()) == (before, 1)
        finally:
            private.detach()
        assert_works(backend)

    @on_a_new_thread
    def test_another_device_needs_nothing_of_the_first(self, backend, monkeypatch):
        monkeypatch.setenv("PSISTATS_DOUBLE_TAKEN", "0")
        assert_works(backend, device=1, GPU_direct=True)
        assert DOUBLE.double_context_depth() == 0

    @on_a_new_thread
    def test_an_array_of_another_context_is_waited_for(self, backend, cuda):
        from pycuda import gpuarray

        Z, q, _ = CASE
        private = cuda.Device(0).make_context()
        try:
            mean = gpuarray.to_gpu(np.zeros(q.mean.shape))
            copy_later(mean.ptr, q.mean.ctypes.data, q.mean.nbytes)
            found = ps.psicomputations(ps.RBF(), Z, ps.Gaussian(mean, q.variance), backend.name)
            mean.gpudata.free()
        finally:
            private.detach()
        assert_all_close(found, REFERENCE.psicomputations(ps.RBF(), Z, q), 1e-12)

    @on_a_new_thread
    def test_an_array_on_another_device_is_refused_until_that_is_named(self, backend, cuda):
        from pycuda import gpuarray

        Z, q, _ = CASE
        private = cuda.Device(1).make_context()
        try:
            there = ps.Gaussian(gpuarray.to_gpu(q.mean), q.variance)
            with pytest.raises(ps.BackendError, match=r"GPU 0 cannot read from.*`device`"):
                ps.psicomputations(ps.RBF(), Z, there, backend.name)
            found = ps.PSICOMP(backend.name, device=1).psicomputations(ps.RBF(), Z, there)
            there.mean.gpudata.free()
        finally:
            private.detach()
        assert_all_close(found, REFERENCE.psicomputations(ps.RBF(), Z, q), 1e-12)

    @pytest.mark.parametrize(
        ("variable", "value", "message"),
        [
            ("VERSION", 12080, "built for CUDA 13.*supports only CUDA 12. Update the driver, or"),
            ("INIT", 803, "could not start NVIDIA's driver.*error 803.*nvidia-smi"),
        ],
    )
    def test_auto_warns_of_a_driver_that_will_not_do(
        self, backend, monkeypatch, variable, value, message
    ):
        monkeypatch.setenv(f"PSISTATS_DOUBLE_{variable}", str(value))
        monkeypatch.delitem(backends._started, backend.name)
        kind = type(backend)
        monkeypatch.setitem(backends._BUILT_IN, kind.name, f"{kind.__module__}:{kind.__name__}")
        with pytest.warns(ps.FallbackWarning, match=message):
            assert ps.PSICOMP().plan(ps.RBF(), *LARGE).backend != backend.name

    @pytest.mark.parametrize(("variable", "value"), [("BYTES", "0"), ("INIT", "34")])
    def test_no_device_or_a_stub_of_a_driver_is_no_gpu(self, backend, monkeypatch, variable, value):
        monkeypatch.setenv(f"PSISTATS_DOUBLE_{variable}", value)
        with pytest.raises(NoGpuError, match=r"finds no GPU.*nvidia-smi"):
            type(backend)()

    @pytest.mark.parametrize(("variable", "value"), [("BYTES", "1"), ("TAKEN", "0")])
    def test_auto_comes_back_to_a_gpu_that_was_busy(self, backend, monkeypatch, variable, value):
        plan = functools.partial(ps.PSICOMP(threads=1).plan, ps.RBF(), *LARGE)
        with monkeypatch.context() as patch:
            patch.setenv(f"PSISTATS_DOUBLE_{variable}", value)
            with pytest.warns(ps.FallbackWarning, match="It needs free memory") as caught:
                assert backend.name not in (plan().backend, plan().backend)
        assert len(caught) == 1
        assert plan().backend == backend.name

    @pytest.mark.parametrize(("ratio", "worth", "chosen"), [(2, "3.2", True), (64, "0.1", False)])
    def test_auto_weighs_float64_speed(self, backend, monkeypatch, ratio, worth, chosen):
        monkeypatch.setenv("PSISTATS_DOUBLE_RATIO", str(ratio))
        plan = ps.PSICOMP(threads=3).plan(ps.RBF(), *LARGE)
        assert (plan.backend == backend.name) == chosen
        assert f"speed is that of {worth} cores, and the host gives 3" in plan.reason

    @pytest.mark.parametrize("direct", [False, True])
    def test_a_repeated_evaluation_allocates_nothing(self, backend, direct):
        for _ in range(2):
            assert_works(backend, GPU_direct=direct)
        before = DOUBLE.double_allocations()
        assert_works(backend, GPU_direct=direct)
        assert DOUBLE.double_allocations() == before

    @pytest.mark.parametrize("spare_bytes", [pool.MOST_SPARE_BYTES, 0], ids=["reused", "freed"])
    def test_a_result_dropped_during_a_call_can_still_be_read(
        self, backend, monkeypatch, spare_bytes
    ):
        monkeypatch.setattr(pool, "MOST_SPARE_BYTES", spare_bytes)
        psi1, gpu = psi1_on_device(backend), backend.gpu(None)
        expected, found = psi1.get(), np.empty(psi1.shape)
        with gpu.session():
            copy_later(found.ctypes.data, psi1.pointer, found.nbytes)
            del psi1
            gpu.zeros(*found.shape)
        assert_all_close([found], [expected], 0)

    def test_without_the_pool_memory_is_exact_and_freed_from_any_thread(self, backend, monkeypatch):
        monkeypatch.setattr(pool, "MOST_SPARE_BYTES", 0)
        backend.verify()
        gc.collect()
        before, results = DOUBLE.double_used_bytes(), [psi1_on_device(backend)]
        assert DOUBLE.double_used_bytes() - before == 8 * results[0].size
        thread = threading.Thread(target=results.clear)
        thread.start()
        thread.join()
        assert DOUBLE.double_used_bytes() == before

    def test_spare_memory_is_given_back_when_the_device_runs_out(self, backend, monkeypatch):
        with (gpu := backend.gpu(None)).session():
            gpu.empty(2**20)
            monkeypatch.setenv("PSISTATS_DOUBLE_BYTES", str(DOUBLE.double_used_bytes()))
            gpu.empty(2**19)
            with pytest.raises(MemoryError, match=f"{backend.name!r} could not allocate"):
                gpu.empty(2**22)
        assert_works(backend)

    def test_a_forked_child_leaves_its_parents_memory_alone(self, backend, monkeypatch):
        monkeypatch.setattr(pool, "MOST_SPARE_BYTES", 0)
        results, child = [psi1_on_device(backend)], os.getpid() + 1
        before = DOUBLE.double_used_bytes()
        monkeypatch.setattr(os, "getpid", lambda: child)
        results.clear()
        assert DOUBLE.double_used_bytes() == before
