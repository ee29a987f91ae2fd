"""The same suites on a real GPU, and what only one can show. `benchmarks/gpu.py` runs them."""

import numpy as np
import pytest

import psistats as ps
from psistats import backends
from psistats.backends import Settings
from psistats.backends.base import NoGpuError
from psistats.backends.reference import NumpyBackend
from tests.conformance import PAIRS, random_problem, run
from tests.cuda.suites import Forms, Interface, Primitive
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


@pytest.fixture(params=NAMES)
def backend(request, register):
    gpu = backends.load(request.param)
    register(gpu)
    return gpu


class TestPrimitive(Primitive):
    pass


class TestInterface(Interface):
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
