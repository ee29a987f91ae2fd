"""PSICOMP on the emulator, with arrays on the host and on the "device"."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import psistats as ps
from psistats.arrays.device import DeviceArray
from psistats.bridge.operations import Expectations, Operands, Place
from psistats.program.arguments import ROWS, SUMS
from psistats.rows import Form
from tests.cases import random_case
from tests.cuda.suites import (
    LONE_KERNELS,
    Foreign,
    Interface,
    evaluate_on,
    on_host,
    put_case,
)
from tests.models import problems
from tests.oracles import assert_all_close


@pytest.fixture
def backend(emulated, register):
    register(emulated)
    return emulated


class TestEmulated(Interface):
    pass


@pytest.mark.parametrize("kern", LONE_KERNELS.values(), ids=LONE_KERNELS)
def test_results_are_complete_when_the_call_returns(backend, kern):
    evaluate_on(ps.PSICOMP(GPU_direct=True), kern, *put_case(backend, *random_case()))
    assert backend.gpu(None).driver.queued == 0


@pytest.mark.parametrize("per_row", [False, True])
def test_linear_obeys_the_memory_limit(backend, per_row):
    count, limit, driver = 9000, 2**20 + 50_000, backend.gpu(None).driver
    case = put_case(backend, *random_case(Form.SPIKE_AND_SLAB, count, 2, 3, per_row=per_row))
    driver.peak = before = driver.used
    psicomp = ps.PSICOMP(memory_limit=limit, GPU_direct=True)
    results = evaluate_on(psicomp, LONE_KERNELS["linear"], *case)
    outputs = sum(8 * each.size for each in results if isinstance(each, DeviceArray))
    assert 0 < driver.peak - before - outputs <= limit - 2**20  # no sum here is long


def test_the_arrays_choose_the_device(backend):
    Z, q, _ = put_case(backend, *random_case(columns=2))
    q.mean.device = SimpleNamespace(id=1)
    assert ps.PSICOMP(GPU_direct=True).psicomputations(ps.RBF(), Z, q).psi1.device == 1
    with pytest.raises(ValueError, match=r"name the GPUs \[0, 1\]"):
        ps.PSICOMP(device=0).psicomputations(ps.RBF(), Z, q)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"typestr": "<i8"}, TypeError, "mean is a device array of int64"),
        ({"mask": object()}, TypeError, "mean is a masked array"),
        ({"strides": (12, 4)}, ValueError, "mean is a misaligned device array"),
        ({"shape": (6,)}, ValueError, r"mean has shape \(6,\)"),
    ],
)
def test_unusable_device_arrays_are_refused(backend, change, error, message):
    mean = Foreign(backend, np.ones((3, 2)))
    mean.__cuda_array_interface__ |= change
    with pytest.raises(error, match=message):
        ps.Gaussian(mean, 1.0)


def test_what_needs_the_host_says_so(backend):
    Z, q, _ = put_case(backend, *random_case(columns=2))
    with pytest.raises(ps.BackendError, match="'numpy' does not take arrays on a GPU"):
        ps.psicomputations(ps.RBF(), Z, q, "numpy")
    with pytest.raises(ValueError, match="GPU_direct needs a GPU backend"):
        ps.PSICOMP("cpu", GPU_direct=True)
    with pytest.raises(TypeError, match="lengthscale is on a GPU"):
        ps.RBF(1.0, Foreign(backend, np.ones(2)))
    psi1 = ps.PSICOMP(GPU_direct=True).psicomputations(ps.RBF(), Z, q).psi1
    with pytest.raises(TypeError, match=r"copy it with \.get\(\)"):
        np.asarray(psi1)
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        pickle.dumps(psi1)


@pytest.mark.parametrize("key", [1, -1, np.s_[1:], np.s_[::-2, 1], np.s_[:, None, 1:], np.s_[3:3]])
def test_views_index_as_numpy_does(backend, key):
    array = np.arange(24.0).reshape(4, 3, 2)
    with (gpu := backend.gpu(None)).session():
        np.testing.assert_array_equal(gpu.packed(array)[key].get(), array[key], strict=True)


def test_the_framework_bridge_on_device_arrays(backend):
    class OnDevice(Place):
        def psicomp(self, **options):
            return ps.PSICOMP(**options, GPU_direct=True)

    Z, q, upstream = random_case(Form.SPIKE_AND_SLAB, columns=2)
    operation = Expectations(((ps.RBF.family_name, None, (0, 2)),), (True, ROWS, SUMS), "auto")
    wanted = frozenset(Operands._fields) - {"other_Z"}

    def results(place, put):
        rows = (put(array[None]) for array in (*q._rows(), np.arange(5.0)))
        operands = Operands(np.array([[1.3, 0.9, 1.4]]), put(Z[None]), None, *rows)
        given = [put(array[None]) for array in upstream]
        gradients = operation.gradients(place, operands, 1, given, wanted)
        return operation.values(place, operands, 1) + [getattr(gradients, name) for name in wanted]

    found = results(OnDevice(), lambda array: DeviceArray.of("array", Foreign(backend, array)))
    assert sum(isinstance(each, DeviceArray) for each in found) == len(found) - 1  # all but theta
    operation = operation._replace(backend="numpy")
    assert_all_close(on_host(found), results(Place(), np.asarray), 1e-12)


def test_tuner_keeps_device_calls_on_a_gpu(backend):
    Z, q, _ = put_case(backend, *random_case(count=40))
    result = ps.tune(ps.PSICOMP(GPU_direct=True).psicomputations, ps.RBF(), Z, q)
    (workload,) = result._workloads
    assert workload.outcome.tried > 1
    assert workload.outcome.dropped == []
    assert all(choice["backend"] == backend.name for choice in result.choices.values())
    assert isinstance(result.function(ps.RBF(), Z, q).psi1, DeviceArray)


@pytest.mark.parametrize("direct", [False, True])
def test_an_ill_conditioned_model_takes_its_covariances_from_the_device(backend, swept, direct):
    sharp = {"kernel": ps.RBF(1e3, [8.0, 12.0]), "noise_variance": 1e-3, "X_variance": 1e-5}
    given, psicomp = problems.arrays(points=12), ps.PSICOMP(backend.name, GPU_direct=direct)
    model = problems.build("gplvm", given, backend=psicomp, **sharp)
    assert ("double", "kCovariance") in swept
    assert_all_close([model.gradient], [problems.build("gplvm", given, **sharp).gradient], 1e-5)


def test_results_that_stay_on_the_device_need_no_room_on_the_host(backend, monkeypatch):
    Z, q, _ = random_case(count=40, columns=2)
    monkeypatch.setattr("psistats.program.program.total_memory", lambda: 4000)
    with pytest.raises(MemoryError, match="this machine has"):
        ps.PSICOMP(backend.name, memory_limit=2**24).psicomputations(ps.RBF(), Z, q, True)
    psi2 = ps.PSICOMP(GPU_direct=True).psicomputations(ps.RBF(), Z, q, True).psi2
    assert psi2.shape == (40, 4, 4)
