"""What a GPU backend must get right beyond conformance, on the emulator or on a GPU.

A test class inherits these and supplies ``backend``, which must be registered under its name.
"""

import copy
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import psistats as ps
from psistats.arrays import as_array
from psistats.arrays.device import DeviceArray
from psistats.backends import Settings
from psistats.backends.reference import NumpyBackend
from psistats.errors import MemoryLimitError
from psistats.gpy.constructors import PSICOMP_RBF_GPU, PSICOMP_SSRBF_GPU
from psistats.program.arguments import SUMS, Gradients, Outputs, Statistics, read_arguments
from psistats.psicomp import engine_of
from psistats.rows import Form
from psistats.system import tracing
from tests.cases import Unmixed, evaluate, random_case
from tests.conformance import PAIRS, REDUCTIONS, Conformance, random_problem, run
from tests.oracles import assert_all_close

ALL_CHECKS = os.environ.get("PSISTATS_CUDA_CHECKS") == "all"
FORMS = tuple(Form)
REFERENCE = ps.PSICOMP("numpy", cache=False)
LONE_KERNELS = {
    "rbf": ps.RBF(1.3, [0.9, 1.4], active_dims=[0, 2]),
    "linear": ps.Linear([0.7, 1.2], active_dims=[2, 0]),
}
COMBINED_KERNELS = {
    "sum": LONE_KERNELS["rbf"] + ps.RBF(0.6, 2.0, [2, 0]) + LONE_KERNELS["linear"] + ps.White(0.2),
    "product": (LONE_KERNELS["rbf"] + ps.Bias(0.3)) * ps.Linear(0.5, 1) + ps.Bias(0.2),
}


def combined_kernels(form):
    """Under full covariances a product of an RBF and a linear kernel has no closed form."""
    product = (LONE_KERNELS["rbf"] + ps.Bias(0.3)) * ps.RBF(0.5, 1.1, 0) + ps.Linear(0.5, 1)
    return COMBINED_KERNELS | ({"product": product} if form == Form.FULL_GAUSSIAN else {})


class Foreign:
    """Another library's array: all that it offers is the interface, with no stream."""

    def __init__(self, backend, array, layout="packed"):
        array = np.asarray(array, np.float32 if layout == "float32" else np.float64)
        storage = np.zeros(2 * array.size + 2)
        view = storage.view(array.dtype)
        view = view[: 2 * array.size][::-2] if layout == "strided" else view[: array.size]
        view = view.reshape(array.shape, order="F" if layout == "fortran" else "C")
        view[...] = array
        self.gpu, self.shape, self.ndim = backend.gpu(None), array.shape, array.ndim
        with self.gpu.session():
            self.memory = self.gpu.packed(storage)
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (self.memory.pointer + view.ctypes.data - storage.ctypes.data, False),
            "strides": None if layout == "packed" else view.strides,
        }

    def overwrite(self, array):
        with self.gpu.session():
            self.gpu.driver.upload(self.memory.pointer, array)


def put_case(backend, Z, q, upstream, layout="packed"):
    def put(array):
        return None if array is None else Foreign(backend, array, layout)

    rows = q._rows()
    there = type(q)(*(put(array) for array in rows if array is not None))
    return put(Z), there, tuple(map(put, upstream))


def on_host(results):
    return [each.get() if isinstance(each, DeviceArray) else each for each in results]


def evaluate_on(psicomp, kern, Z, q, upstream, weights=None):
    values = psicomp.psicomputations(kern, Z, q, len(upstream[2].shape) == 3, weights)
    return (*values, *psicomp.psiDerivativecomputations(kern, *upstream, Z, q, weights))


class Recorder(tracing.Listener):
    def __init__(self):
        self.traces = []

    def call_ended(self, trace):
        self.traces.append(trace)


class Forms:
    @pytest.fixture(params=FORMS, ids=lambda form: form.name.lower())
    def form(self, request):
        return request.param


class Primitive(Forms, Conformance):
    """Conformance, and the same answers however the work is laid out."""

    @pytest.mark.parametrize("reduction", REDUCTIONS)
    @pytest.mark.parametrize("pair", PAIRS)
    @pytest.mark.parametrize(
        "settings",
        [Settings(launch_blocks=1), Settings(launch_blocks=4, block_rows=45)],
        ids=["one warp", "streamed"],
    )
    def test_any_grid_and_blocking(self, backend, form, pair, reduction, settings):
        problem = random_problem(form, pair, reduction, (100, 9, 2))
        assert_all_close(run(backend, problem, settings), run(NumpyBackend(), problem), 1e-12)

    @pytest.mark.parametrize(
        ("form", "where"),
        [(form, where) for form in FORMS for where in ("mean", "Z")]
        + [(form, where) for form in FORMS[:2] for where in ("variance", "right")],
    )
    def test_nan_passes_through(self, backend, form, where):
        """Only the cases that apply, since none may be skipped here."""
        super().test_nan_passes_through(backend, form, where)

    def test_no_active_column(self, backend, form):
        problem = random_problem(form, "symmetric", "sum", (3, 2, 2))
        problem.right[:] = np.inf
        assert_all_close(run(backend, problem), run(NumpyBackend(), problem), 1e-14)


class Interface(Forms):
    """Through PSICOMP, with arrays on either side."""

    @pytest.fixture(params=LONE_KERNELS)
    def kern(self, request):
        return LONE_KERNELS[request.param]

    @pytest.fixture
    def traces(self, monkeypatch):
        recorder = Recorder()
        monkeypatch.setattr(tracing, "listeners", [recorder])
        return recorder.traces

    def test_sums_of_kernels_on_host_arrays(self, backend, form):
        kern = ps.RBF(1.1, [0.9, 1.2]) + ps.RBF(0.6, 2.0) + ps.Linear(0.4) + ps.Bias(0.3)
        case = random_case(form, 37, 5, 2)
        found = evaluate(ps.PSICOMP(backend.name), kern, *case)
        assert_all_close(found, evaluate(REFERENCE, kern, *case), 1e-12)

    @pytest.mark.parametrize("per_row", [False, True])
    @pytest.mark.parametrize("name", COMBINED_KERNELS)
    def test_sums_and_products_stay_on_the_device(self, backend, form, name, per_row, traces):
        kern, moved = combined_kernels(form)[name], []
        for count in (3, 40):
            case = random_case(form, count, 2, 3, per_row=per_row)
            found = evaluate_on(ps.PSICOMP(GPU_direct=True), kern, *put_case(backend, *case))
            moved.append([trace.transfer_bytes for trace in traces[-2:]])
            assert_all_close(on_host(found), evaluate(REFERENCE, kern, *case), 1e-12)
        assert moved[0] == moved[1]

    @pytest.mark.parametrize("on_device", [False, True])
    def test_cross_terms_and_psi1(self, backend, form, on_device):
        kernels, (Z, q, upstream) = combined_kernels(form).values(), random_case(form, 37, 5, 3)
        there = put_case(backend, Z, q, upstream)[1] if on_device else q
        for kern in kernels:
            sides = kern, Z, COMBINED_KERNELS["sum"], Z[:2] + 1
            found = (
                ps.psi1(kern, Z, there, backend.name),
                ps.cross_psi2(*sides, there, backend.name),
            )
            expected = ps.psi1(kern, Z, q, "numpy"), ps.cross_psi2(*sides, q, "numpy")
            assert_all_close(found, expected, 1e-12)

    @pytest.mark.parametrize("weighted", [False, True])
    @pytest.mark.parametrize("per_row", [False, True])
    def test_device_arrays_in_and_out(self, backend, form, kern, per_row, weighted):
        case = random_case(form, 37, 5, 3, per_row=per_row)
        weights = np.linspace(-1, 2, 37) if weighted else None
        found = evaluate_on(
            ps.PSICOMP(backend.name, GPU_direct=True),
            kern,
            *put_case(backend, *case),
            Foreign(backend, weights) if weighted else None,
        )
        expected = evaluate(REFERENCE, kern, *case, weights)
        assert_all_close(on_host(found), expected, 1e-12)
        on_device = [each for each in found if hasattr(each, "__cuda_array_interface__")]
        assert len(on_device) == 6 + (form == Form.SPIKE_AND_SLAB)
        assert all(each.__cuda_array_interface__["strides"] is None for each in on_device)

    @pytest.mark.parametrize("layout", ["fortran", "strided", "float32"])
    def test_any_layout_is_converted_on_the_device(self, backend, kern, layout):
        Z, q, upstream = case = random_case(Form.SPIKE_AND_SLAB, per_row=True)
        for array in (Z, *q._rows(), *upstream):
            array[:] = array.astype(np.float32)
        found = evaluate_on(ps.PSICOMP(), kern, *put_case(backend, *case, layout))
        assert all(isinstance(each, np.ndarray | float) for each in found)
        assert_all_close(found, evaluate(REFERENCE, kern, *case), 1e-12)

    def test_transfers_do_not_grow_with_the_rows(self, backend, form, kern, traces):
        totals = []
        for count in (40, 700):
            case = random_case(form, count, 2, 3)
            found = evaluate_on(ps.PSICOMP(GPU_direct=True), kern, *put_case(backend, *case))
            totals.append([(trace.transfers, trace.transfer_bytes) for trace in traces[-2:]])
            assert_all_close(on_host(found), evaluate(REFERENCE, kern, *case), 1e-12)
        assert totals[0] == totals[1]
        assert all(0 < transfers < size < 2000 for transfers, size in totals[0])

    def test_host_and_device_arguments_mix(self, backend, kern):
        Z, q, upstream = random_case()
        variance = np.array([0.1, 0.2, 0.3])
        expected = evaluate(REFERENCE, kern, Z, ps.Gaussian(q.mean, variance), upstream)
        mean_there, variance_there = Foreign(backend, q.mean), Foreign(backend, variance)
        for arrays in (mean_there, variance), (q.mean, variance_there), (q.mean, variance):
            psicomp = ps.PSICOMP(GPU_direct=True)
            found = evaluate(psicomp, kern, Z, ps.Gaussian(*arrays), upstream)
            assert_all_close(on_host(found), expected, 1e-12)
        last = Foreign(backend, upstream[2])
        found = evaluate_on(ps.PSICOMP(), kern, Z, ps.Gaussian(*arrays), (*upstream[:2], last))
        assert_all_close(found, expected, 1e-12)

    def test_weighted_sums_and_their_weights_gradient(self, backend, form, kern):
        """What the streamed models and the PyTorch bridge ask for."""
        Z, q, (dpsi0, dpsi1, dpsi2) = random_case(form, 37, 5, 3)
        weights, Y = np.linspace(0.5, 2, 37), np.random.default_rng(1).normal(size=(37, 4))
        upstream = dpsi0, dpsi1[:4, None], dpsi2[None]

        def results(psicomp, Z, q, upstream, weights):
            arguments = read_arguments(kern, Z, q, weights)[0]._replace(psi1_weights=Y)
            program = engine_of(psicomp).program(arguments, Outputs(psi1=SUMS))
            given = (as_array("upstream", each, device_ok=True) for each in upstream)
            wanted = frozenset(Gradients._fields)
            gradients = program.backward(arguments, Statistics(*given), wanted)
            found = *program.forward(arguments)[0], *gradients
            return [each for each in found if each is not None]

        there = *put_case(backend, Z, q, upstream), Foreign(backend, weights)
        found = results(ps.PSICOMP(GPU_direct=True), *there)
        assert isinstance(found[-1], DeviceArray)
        assert_all_close(on_host(found), results(REFERENCE, Z, q, upstream, weights), 1e-12)

    def test_least_memory_suffices_on_the_device(self, backend, form, kern):
        case = random_case(form, 5, 3, 3, per_row=True)
        there, limit, found = put_case(backend, *case), 1, None
        while found is None:
            try:
                found = evaluate_on(ps.PSICOMP(memory_limit=limit), kern, *there)
            except MemoryLimitError as error:
                limit = max(limit + 1, error.least)
        assert limit > 1
        assert_all_close(found, evaluate(REFERENCE, kern, *case), 1e-12)

    def test_edits_in_place_are_never_answered_from_the_cache(self, backend, kern):
        Z, q, _ = random_case()
        there, psicomp = ps.Gaussian(Foreign(backend, q.mean), q.variance), ps.PSICOMP()
        psicomp.psicomputations(kern, Z, there)
        q.mean += 0.5
        there.mean.overwrite(q.mean)
        found = psicomp.psicomputations(kern, Z, there)
        assert_all_close(found, REFERENCE.psicomputations(kern, Z, q), 1e-12)
        assert psicomp.cache_info().entries == 0

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("mean", np.nan),
            ("variance", -0.5),
            ("binary_prob", 1.5),
            ("Z", np.inf),
            ("weights", np.nan),
        ],
    )
    def test_bad_values_are_named_as_on_the_host(self, backend, name, value):
        Z, q, _ = random_case(Form.SPIKE_AND_SLAB, 200)
        arrays = {
            "mean": q.mean,
            "variance": q.variance,
            "binary_prob": q.binary_prob,
            "Z": Z,
            "weights": np.ones(200),
        }
        arrays[name].flat[[7, -1]] = value

        def message(mean, variance, binary_prob, Z, weights):
            with pytest.raises(ValueError, match=rf"{name}\[") as caught:
                ps.psicomputations(
                    ps.RBF(), Z, ps.SpikeAndSlab(mean, variance, binary_prob), weights=weights
                )
            return str(caught.value)

        there = {key: Foreign(backend, array, "fortran") for key, array in arrays.items()}
        assert message(**there) == message(**arrays)

    @pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
    def test_quadrature_is_copied_with_a_warning(self, backend, form):
        kern, case = Unmixed(active_dims=0) + ps.Bias(), random_case(form, columns=2)
        # The default rule follows the inputs' width, but only if they are on the host.
        psicomp, reference = ps.PSICOMP(GPU_direct=True, nodes=64), ps.PSICOMP("numpy", nodes=64)
        with pytest.warns(ps.FallbackWarning, match="copied between the GPU and the host"):
            found = evaluate_on(psicomp, kern, *put_case(backend, *case))
        assert isinstance(found[1], DeviceArray)
        assert_all_close(on_host(found), evaluate(reference, kern, *case), 1e-12)

    def test_a_mixture_stays_on_the_device_and_a_periodic_kernel_does_not(self, backend):
        case, psicomp = random_case(columns=2), ps.PSICOMP(GPU_direct=True, tolerance=1e-3)
        reference, kern = ps.PSICOMP("numpy", tolerance=1e-3), ps.RatQuad(1.2, 2.0, 5.0)
        kern += ps.Matern52(0.7, 0.2)
        found = evaluate_on(psicomp, kern, *put_case(backend, *case))
        assert_all_close(on_host(found), evaluate(reference, kern, *case), 1e-11)
        kern = ps.StdPeriodic(1.2, 3.0) + ps.RBF() + ps.Linear()
        with pytest.warns(ps.FallbackWarning, match="copied between the GPU and the host"):
            found = evaluate_on(psicomp, kern, *put_case(backend, *case))
        assert_all_close(on_host(found), evaluate(reference, kern, *case), 1e-11)

    def test_no_rows(self, backend, kern):
        case = random_case(count=0)
        found = on_host(evaluate_on(ps.PSICOMP(GPU_direct=True), kern, *put_case(backend, *case)))
        for each, expected in zip(found, evaluate(REFERENCE, kern, *case), strict=True):
            np.testing.assert_array_equal(each, expected, strict=True)

    def test_any_thread_may_call(self, backend, kern):
        cases = [random_case(seed=seed) for seed in range(4)]
        psicomp = ps.PSICOMP(backend.name, GPU_direct=True)
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda case: evaluate(psicomp, kern, *case), cases))
        for found, case in zip(results, cases, strict=True):
            assert_all_close(on_host(found), evaluate(REFERENCE, kern, *case), 1e-12)

    @pytest.mark.parametrize("constructor", [PSICOMP_RBF_GPU, PSICOMP_SSRBF_GPU])
    def test_gpys_constructors_survive_copies_and_new_shapes(self, backend, form, constructor):
        kern, psicomp = LONE_KERNELS["rbf"], constructor(256, 30, True)
        for count in (3, 9, 4):
            case = random_case(form, count, count + 1)
            found = evaluate(psicomp, kern, *case)
            assert isinstance(found[1], DeviceArray)
            assert_all_close(on_host(found), evaluate(REFERENCE, kern, *case), 1e-12)
            psicomp = pickle.loads(pickle.dumps(copy.deepcopy(psicomp)))
        assert type(psicomp) is constructor

    def test_plan_counts_device_memory(self, backend, traces):
        kern, (Z, q, upstream) = LONE_KERNELS["rbf"], random_case(count=70)
        for case in (Z, q, upstream), put_case(backend, Z, q, upstream):
            psicomp = ps.PSICOMP(backend.name)
            evaluate_on(psicomp, kern, *case)
            plan = psicomp.plan(kern, *case[:2])
            assert plan.peak_bytes.device == max(trace.device_bytes for trace in traces[-2:]) > 0
