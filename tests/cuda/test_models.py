"""Our models on the emulator: the data go to the device once."""

import copy
import gc
import pickle
from dataclasses import replace

import numpy as np
import pytest

import psistats as ps

pytest.importorskip("paramz")
from psistats.backends import Settings
from psistats.models import BayesianGPLVM, SparseGPRegression, load
from psistats.models.inference.objective import Objective
from psistats.models.inference.precision import Precision
from psistats.psicomp import with_options
from tests.cases import Unmixed
from tests.models.problems import KINDS, arrays, assert_close, build

WIDE = arrays(rows=200, points=2, outputs=30)
Y_BYTES = WIDE[0].nbytes


@pytest.fixture
def driver(emulated, register):
    register(emulated)
    gc.collect()
    return emulated.gpu(None).driver


@pytest.fixture
def uploaded(driver, monkeypatch):
    """Gives the bytes that a function sends to the device."""
    sizes, upload = [], driver.upload

    def record(pointer, source):
        sizes.append(source.nbytes)
        upload(pointer, source)

    def uploaded(function):
        sizes.clear()
        function()
        return sum(sizes)

    monkeypatch.setattr(driver, "upload", record)
    return uploaded


def assert_same_evaluation(model, reference):
    assert_close(model.log_likelihood(), reference.log_likelihood(), 1e-11)
    assert_close(model.gradient, reference.gradient, 1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_an_evaluation_sends_the_inputs_once_and_no_outputs(uploaded, kind):
    sent = []
    for rows in 40, 80:
        given = arrays(rows, 3, 6)
        given[0][::3, 0] = float("nan")
        model, reference = (build(kind, given, backend=name) for name in ("emulator", "numpy"))
        sent.append(uploaded(model.trigger_update))
        for each in model, reference:
            each.optimizer_array = each.optimizer_array + 0.1
        assert_same_evaluation(model, reference)
    numbers = 2 * (3 if kind == "spike_and_slab" else 2) + 1  # a row, with the gradient for psi0
    assert sent[1] - sent[0] == 40 * 8 * numbers


@pytest.mark.parametrize("kind", KINDS)
def test_minibatches_run_on_the_device(uploaded, kind):
    given = arrays(24, 3, gaps=0.1)
    model, reference = (build(kind, given, backend=name, seed=0) for name in ("emulator", "numpy"))
    first, options = model.log_likelihood(), {"max_iters": 2, "batch_size": 12}
    assert uploaded(lambda: model.optimize(**options)) > 3 * uploaded(model.trigger_update)
    reference.optimize(**options)
    assert model.log_likelihood() > first
    assert_close(model.param_array, reference.param_array, 1e-7)


@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("direct", [False, True])
def test_a_sum_of_kernels_predicts_and_places_new_rows(direct):
    given, kernel = arrays(12, 3, gaps=0.1), ps.RBF(1.3, [0.9, 1.4]) + ps.Linear(0.2) + ps.White()
    models = [
        build("gplvm", given, kernel=kernel, backend=psicomp)
        for psicomp in (ps.PSICOMP("emulator", GPU_direct=direct), "numpy")
    ]
    assert_same_evaluation(*models)
    assert_close(*(model.predict(model.X) for model in models), 1e-9)
    assert_close(*(model.infer_newX(given[0][:2], max_iters=2).mean for model in models), 1e-8)


@pytest.mark.parametrize("kernel", [Unmixed(), ps.Linear()], ids=repr)
@pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
def test_what_the_host_computes_is_not_sent(uploaded, kernel):
    assert uploaded(lambda: build("gplvm", kernel=kernel, backend="emulator")) == 0


def test_copies_have_their_own_data_and_free_them(driver, uploaded, tmp_path):
    before, model = driver.used, build("gplvm", WIDE, backend="emulator")
    model.save(tmp_path / "model.npz")
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    twins.append(load(tmp_path / "model.npz", backend="emulator"))
    for twin in twins:
        assert_same_evaluation(twin, model)
        assert uploaded(twin.trigger_update) < Y_BYTES
    assert driver.used - before == 4 * Y_BYTES
    del model, twins, twin
    gc.collect()
    assert driver.used == before


@pytest.mark.parametrize(
    ("limit", "outputs", "stays"), [(5e5, 30, False), (1.8e6, 30, True), (1.8e6, 150, False)]
)
def test_the_data_stay_only_within_the_memory_limit(driver, uploaded, limit, outputs, stays):
    given = arrays(200, 2, outputs)
    driver.peak = before = driver.used
    model = build("gplvm", given, backend=ps.PSICOMP("emulator", memory_limit=limit))
    assert (uploaded(model.trigger_update) < given[0].nbytes) == stays
    assert driver.peak - before <= limit
    assert_same_evaluation(model, build("gplvm", given, backend="numpy"))


@pytest.mark.parametrize("room", [Y_BYTES - 1, Y_BYTES + 7000], ids=["for Y", "for the work"])
def test_without_room_the_data_pass_through_with_one_warning(driver, monkeypatch, room):
    psicomp = ps.PSICOMP("emulator")
    psicomp = with_options(psicomp, settings=Settings(block_rows=32))
    monkeypatch.setattr(driver, "capacity", driver.used + room)
    with pytest.warns(ps.FallbackWarning, match="Y does not fit on the GPU"):
        model = build("gplvm", WIDE, backend=psicomp)
    model.trigger_update()
    assert_same_evaluation(model, build("gplvm", WIDE, backend="numpy"))


MIXED_SWEEPS = {("float", "kCovariance"), ("float", "kCovariancePlusMeans")}


@pytest.mark.slow
@pytest.mark.usefixtures("driver")
def test_a_mixed_fit_of_digits_reaches_the_same_bound(swept):
    digits = pytest.importorskip("sklearn.datasets").load_digits().data[:96] / 16
    bounds = []
    for backend in "auto", ps.PSICOMP("emulator", precision="mixed"):
        model = BayesianGPLVM(digits - digits.mean(axis=0), 4, 12, backend=backend, seed=0)
        swept.clear()
        model.optimize(max_iters=150)
        bounds.append(model.log_likelihood() / len(digits))
    assert sum(each in MIXED_SWEEPS for each in swept) >= 2 * 150
    assert 0 < abs(bounds[1] - bounds[0]) < 0.01


@pytest.mark.usefixtures("driver")
def test_a_fit_that_cannot_bear_mixed_precision_goes_back_to_double_with_one_warning(swept):
    given, psicomp = arrays(points=14), ps.PSICOMP("emulator", precision="mixed")
    sharp = {"kernel": ps.RBF(1e3, [8.0, 12.0]), "noise_variance": 1e-5}
    with pytest.warns(ps.FallbackWarning, match="goes back to double"):
        model = build("gplvm", given, backend=psicomp, **sharp)
    swept.clear()
    model.trigger_update()
    assert swept
    assert MIXED_SWEEPS.isdisjoint(swept)
    in_double = build("gplvm", given, backend="emulator", **sharp)
    assert model.log_likelihood() == in_double.log_likelihood()
    model.kern.variance[:], model.kern.lengthscale[:], model.likelihood.variance[:] = 1, 0.5, 0.2
    model.trigger_update()
    assert not MIXED_SWEEPS.isdisjoint(swept)


@pytest.mark.usefixtures("driver")
def test_a_model_predicts_in_double(swept):
    model = build("gplvm", backend=ps.PSICOMP("emulator", precision="mixed"))
    assert not MIXED_SWEEPS.isdisjoint(swept)
    swept.clear()
    model.predict(model.X)
    assert MIXED_SWEEPS.isdisjoint(swept)


@pytest.mark.parametrize(("processors", "expected"), [(1, 1000), (5, 1200), (132, 1500)])
def test_the_default_batch_fills_the_gpu(driver, monkeypatch, processors, expected):
    monkeypatch.setattr(driver, "processors", processors)
    given, sizes, batch = arrays(6000, 1, 1), [], Objective.batch
    monkeypatch.setattr(
        Objective, "batch", lambda *each: (sizes.append(len(each[1])), batch(*each))[1]
    )
    build("gplvm", given, backend="emulator").optimize("minibatch", max_iters=1)
    assert sizes[-1] == expected  # The batches are of equal size, and there are at least four.


@pytest.mark.usefixtures("driver")
def test_a_few_wide_rows_are_enough_to_refuse_mixed_precision():
    X, variance = np.random.default_rng(0).uniform(-3, 3, (256, 1)), np.full((256, 1), 1e-12)
    variance[1::64] = 0.1
    sharp = {"kernel": ps.RBF(100.0, 2.0), "noise_variance": 1e-4, "num_inducing": 12, "seed": 0}
    psicomp = ps.PSICOMP("emulator", precision="mixed")
    with pytest.warns(ps.FallbackWarning, match="goes back to double"):
        SparseGPRegression(X, np.sin(X), X_variance=variance, backend=psicomp, **sharp)


def test_a_fit_that_goes_on_in_double_forgets_the_values_that_rounding_raised(monkeypatch):
    model, errors, exact = build("gplvm"), [1e3, 0.0], Objective.value_and_grad

    def rounded(*arguments):
        found = exact(*arguments)
        return replace(found, value=found.value + errors[0])

    monkeypatch.setattr(Objective, "value_and_grad", rounded)
    monkeypatch.setattr(Precision, "has_held_back_the_fit", lambda _: errors[0] and errors.pop(0))
    assert model.optimize(bfgs_factor=1e14).f_opt == -model.log_likelihood()
    assert errors == [0.0]
