"""The same suites on a real GPU, and what only one can show. `benchmarks.gpu` runs them."""

import os
import subprocess
import sys

import numpy as np
import pytest

import psistats as ps
from psistats import backends
from psistats.backends import Settings
from psistats.backends.base import NoGpuError
from psistats.backends.cuda import libcuda, pool
from psistats.backends.reference import NumpyBackend
from tests.cases import random_case
from tests.conformance import PAIRS, random_problem, run
from tests.cuda.suites import Forms, Interface, Primitive
from tests.cuda.test_precision import Covariances, MixedPrecision
from tests.oracles import assert_all_close, assert_close


def _present():
    """A backend that finds a GPU and then fails is to be tested, not skipped."""
    for name in backends.GPU_NAMES:
        try:
            backends.load(name)
        except NoGpuError:
            continue
        except ps.BackendError:
            pass
        yield name


NAMES = list(_present())
if not NAMES:
    pytest.skip("there is no GPU, or no library for it", allow_module_level=True)

# Within a pool's block, compute-sanitizer sees neither an overrun nor an uninitialised read.
IS_SANITIZED = os.environ.get("PSISTATS_CUDA_CHECKS") == "sanitizer"
if IS_SANITIZED:
    pool.MOST_SPARE_BYTES = 0
    if "cupy" in NAMES:
        sys.modules["cupy"].cuda.set_allocator(None)


@pytest.fixture(params=NAMES)
def backend(request, register):
    gpu = backends.load(request.param)
    register(gpu)
    return gpu


class TestPrimitive(Primitive):
    pass


class TestInterface(Interface):
    pass


class TestCovariances(Covariances):
    pass


class TestMixedPrecision(MixedPrecision):
    pass


class TestScale(Forms):
    @pytest.mark.parametrize("pair", PAIRS)
    def test_many_warps_at_once_agree_and_repeat(self, backend, form, pair):
        problem = random_problem(form, pair, "weighted sums", (3000, 40, 2))
        found = run(backend, problem)
        assert_all_close(found, run(NumpyBackend(), problem), 1e-12)
        assert_all_close(found, run(backend, problem), 0)
        assert_all_close(found, run(backend, problem, Settings(launch_blocks=7)), 1e-12)


def test_indices_beyond_32_bits(backend):
    rng, kern = np.random.default_rng(0), ps.RBF(1.0, 3.0)
    Z, q = rng.normal(size=(1000, 2)), ps.Gaussian(rng.normal(size=(2200, 2)), 0.3)
    try:
        psi2 = ps.PSICOMP(backend.name, GPU_direct=True).psicomputations(kern, Z, q, True).psi2
    except MemoryError:
        pytest.skip("it needs 18 GB on the GPU")
    last = ps.psicomputations(kern, Z, ps.Gaussian(q.mean[-1:], 0.3), "numpy").psi2
    assert_close(psi2[-1].get(), last, 1e-12)


def test_cupy_arrays_on_another_stream(backend):
    cupy = pytest.importorskip("cupy")
    rng = np.random.default_rng(0)
    Z, mean = rng.normal(size=(5, 2)), rng.normal(size=(200_000, 2))
    psicomp = ps.PSICOMP(backend.name, GPU_direct=True)
    with cupy.cuda.Stream(non_blocking=True):
        q = ps.Gaussian(cupy.asarray(mean.T).T * 2, 0.3)
        found = [cupy.asarray(each).get() for each in psicomp.psicomputations(ps.RBF(), Z, q)]
    assert_all_close(
        found, ps.psicomputations(ps.RBF(), Z, ps.Gaussian(2 * mean, 0.3), "numpy"), 1e-11
    )


def test_memory_is_pooled_except_under_the_sanitizer(backend):
    with (gpu := backend.gpu(None)).session():
        pointer = gpu.empty(2**20).pointer
        assert bool(libcuda.context_of(pointer)) != IS_SANITIZED


def test_a_stream_in_use_stays_in_use(backend):
    cupy, (Z, q, _) = pytest.importorskip("cupy"), random_case(columns=2)
    (stream := cupy.cuda.Stream(non_blocking=True)).use()
    try:
        ps.psicomputations(ps.RBF(), Z, ps.Gaussian(cupy.asarray(q.mean), 0.3), backend.name)
        assert cupy.cuda.get_current_stream() is stream
    finally:
        cupy.cuda.Stream.null.use()


def test_calls_work_after_pycudas_autoinit(backend):
    pytest.importorskip("pycuda")
    script = f"""import pycuda.autoinit, psistats as ps
from psistats.backends.cuda import libcuda
for _ in range(2):
    print(ps.psi1(ps.RBF(), [[0, 0]], ps.Gaussian([[0, 0]], 0), {backend.name!r}))
print(libcuda.current_context() == pycuda.autoinit.context.handle)"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == "[[1.]]\n[[1.]]\nTrue\n"
