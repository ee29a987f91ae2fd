"""GPy's models with psistats behind them."""

import copy
import pickle

import GPy
import numpy as np
import pytest
from GPy.core.parameterization.variational import NormalPosterior, SpikeAndSlabPosterior
from GPy.inference.latent_function_inference.var_dtc_parallel import VarDTC_minibatch
from GPy.models.bayesian_gplvm_minibatch import BayesianGPLVMMiniBatch
from threadpoolctl import threadpool_info, threadpool_limits

import psistats as ps
from psistats import backends
from psistats.gpy.accelerate import kernels_of
from psistats.rows import Form
from tests.cases import evaluate, random_case
from tests.oracles import assert_all_close, assert_close, finite_differences, integrate

pytestmark = pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
K = GPy.kern
RNG = np.random.default_rng(0)
X = RNG.normal(size=(14, 3))
Y = np.sin(X @ RNG.normal(size=(3, 4))) + 0.1 * RNG.normal(size=(14, 4))
GAPPY = np.where(RNG.random(Y.shape) < 0.2, np.nan, Y)


@pytest.fixture(autouse=True)
def _seed():
    np.random.seed(0)  # GPy draws its starting points from the global generator


def rbf(**arguments):
    return K.RBF(3, 1.3, [1.0, 1.5, 2.0], ARD=True, **arguments)


def bgplvm(kernel=None, **arguments):
    return GPy.models.BayesianGPLVM(
        Y, 3, X=X.copy(), num_inducing=5, kernel=kernel or rbf(), **arguments
    )


def ssgplvm(kernel=None, **arguments):
    return GPy.models.SSGPLVM(Y, 3, X=X.copy(), num_inducing=5, kernel=kernel or rbf(), **arguments)


def regression(kernel=None):
    return GPy.models.SparseGPRegression(
        X, Y, kernel or rbf(), num_inducing=5, X_variance=np.full(X.shape, 0.1)
    )


def minibatch(data, **arguments):
    return BayesianGPLVMMiniBatch(data, 3, X=X.copy(), num_inducing=5, kernel=rbf(), **arguments)


def assert_gradient_is_right(model):
    """Entry by entry: GPy's own check takes a single direction at a tolerance of 1e-3."""
    start = model.optimizer_array.copy()
    gradient = model._objective_grads(start)[1].copy()
    picked = np.unique(np.r_[: len(start) : 13, len(start) - 12 : len(start)])
    moved = start[picked]

    def objective():
        position = start.copy()
        position[picked] = moved
        return float(np.squeeze(model._objective(position)))

    assert_close(gradient[picked], finite_differences(objective, moved), 1e-6)
    model.optimizer_array = start


SOUND_IN_GPY = {
    "ard rbf": bgplvm,
    "isotropic rbf": lambda: bgplvm(K.RBF(3)),
    "inv_l": lambda: bgplvm(rbf(inv_l=True)),
    "active_dims": lambda: bgplvm(K.RBF(2, lengthscale=[1, 2], ARD=True, active_dims=[2, 0])),
    "ard linear": lambda: bgplvm(K.Linear(3, [1, 2, 3], ARD=True) + K.White(3)),
    "isotropic linear": lambda: GPy.models.BayesianGPLVM(Y, 3, num_inducing=2, kernel=K.Linear(3)),
    "rbf, bias and white": lambda: bgplvm(rbf(inv_l=True) + K.Bias(3, 0.4) + K.White(3, 0.1)),
    "row batches": lambda: bgplvm(inference_method=VarDTC_minibatch(batchsize=5)),
    "ssgplvm": ssgplvm,
    "group spike": lambda: ssgplvm(group_spike=True),
    "ibp": lambda: ssgplvm(IBP=True),
    "linear ssgplvm": lambda: GPy.models.SSGPLVM(
        Y, 3, num_inducing=2, kernel=K.Linear(3, ARD=True)
    ),
    "mrd": lambda: GPy.models.MRD(
        [Y[:, :2], Y[:, 2:]], 3, X=X.copy(), num_inducing=5, kernel=rbf()
    ),
    "regression": regression,
    "minibatch": lambda: minibatch(Y),
    "missing data": lambda: minibatch(GAPPY, missing_data=True),
}


@pytest.mark.parametrize("name", SOUND_IN_GPY)
def test_same_bound_and_gradient_as_gpy(name):
    model = SOUND_IN_GPY[name]()
    start = model.optimizer_array.copy()
    expected = copy.deepcopy(model._objective_grads(start))
    assert ps.accelerate(model) is model
    assert_all_close(model._objective_grads(start), expected, 1e-7)
    assert all(isinstance(kernel.psicomp, ps.PSICOMP) for kernel in kernels_of(model))
    assert any(kernel.psicomp.cache_info().misses for kernel in kernels_of(model))
    model.optimize(max_iters=5)
    assert model.objective_function() < expected[0]


WRONG_IN_GPY = {
    "rbf + linear": lambda: rbf() + K.Linear(2, [0.3, 0.6], ARD=True, active_dims=[2, 1]),
    "rbf + rbf": lambda: rbf(inv_l=True) + K.ExpQuad(1, active_dims=[1]),
    "rbf + bias": lambda: rbf() + K.Bias(3),
    "narrow sum": lambda: K.RBF(2) + K.Bias(1),
    "active_dims": lambda: K.RBF(2, lengthscale=[1, 2], ARD=True, active_dims=[2, 0]),
    "permuted": lambda: rbf(active_dims=[1, 2, 0]),
    "nested": lambda: (rbf() + K.Bias(3)) * K.RBF(1, active_dims=[2]) + K.White(3),
    "disjoint": lambda: K.RBF(2) * K.Linear(1, active_dims=[2]) + K.Bias(3),
    "rbf * linear": lambda: rbf() * K.Linear(3),
    "matern": lambda: K.Matern32(2, lengthscale=2.0, active_dims=[0, 2]),
}


@pytest.mark.parametrize("build", [bgplvm, ssgplvm], ids=["gaussian", "spike and slab"])
@pytest.mark.parametrize("name", WRONG_IN_GPY)
def test_kernels_that_gpy_gets_wrong(name, build):
    model = build(ps.accelerate(WRONG_IN_GPY[name]()))
    kern, Z, q = model.kern, model.Z.values, model.X[:2]
    rows = ps.inputs.read_inputs(q)
    tolerance = 1e-3 if name in ("matern", "rbf * linear") else 1e-10
    values = kern.psi0(Z, q), kern.psi1(Z, q), kern.psi2n(Z, q)
    assert_all_close(values, integrate(kern, Z, rows, 24), tolerance)
    if tolerance < 1e-3:
        assert_gradient_is_right(model)
    else:
        assert model.checkgrad(tolerance=1e-5)


@pytest.mark.parametrize("variant", [{"group_spike": True}, {"IBP": True}])
def test_structured_spikes_fit_with_a_sum(variant):
    model = ssgplvm(ps.accelerate(rbf() + K.Bias(3)), **variant)
    assert_gradient_is_right(model)
    before = model.objective_function()
    model.optimize(max_iters=5)
    assert model.objective_function() < before


def test_noise_for_each_row_counts_for_the_training_rows_alone():
    noise, (Z, q, upstream) = np.linspace(0.1, 0.5, 5), random_case()
    kern, plain = rbf() + K.WhiteHeteroscedastic(3, 5, noise), rbf() + K.White(3, 1e-300)
    found, expected = (evaluate(ps.PSICOMP(), each, Z, q, upstream) for each in (kern, plain))
    assert_close(found[0], 1.3 + noise, 1e-15)
    assert_close(found[3], np.r_[expected[3][:4], upstream[0]], 1e-15)
    Z, q, upstream = random_case(count=3)
    found = evaluate(ps.PSICOMP(), kern, Z, q, upstream)
    assert (found[0].tolist(), found[3][4:].tolist()) == ([1.3] * 3, [0] * 5)
    with pytest.raises(TypeError, match="WhiteHeteroscedastic works only in a sum"):
        ps.psicomputations(rbf() * K.WhiteHeteroscedastic(3, 3), Z, q)


def test_fixed_parameters_keep_their_place():
    model = ps.accelerate(bgplvm(K.Bias(3) + rbf() + K.Linear(3)))
    model.kern.bias.fix()
    model.kern.rbf.variance.fix()
    assert_gradient_is_right(model)


def test_gradient_follows_the_upstream_gradient_and_the_noise():
    model = ps.accelerate(bgplvm())
    upstream = [model.grad_dict[f"dL_dpsi{order}"] for order in range(3)]
    once = model.kern.gradients_Z_expectations(*upstream, model.Z, model.X)
    twice = model.kern.gradients_Z_expectations(*(2 * each for each in upstream), model.Z, model.X)
    assert_close(twice, 2 * once, 1e-15)
    model.likelihood.variance = 0.3
    after_noise_alone = model.gradient.copy()
    assert_close(after_noise_alone, model.copy().gradient, 1e-13)


@pytest.mark.parametrize("kernel", [rbf, lambda: rbf() + K.Bias(3) + K.White(3)])
@pytest.mark.parametrize("build", [bgplvm, ssgplvm, regression])
def test_an_evaluation_is_one_forward_and_one_backward(build, kernel):
    model = build(ps.accelerate(kernel()))
    before = model.kern.psicomp.cache_info().misses
    model._objective_grads(model.optimizer_array + 0.01)
    assert model.kern.psicomp.cache_info().misses == before + 2


@pytest.mark.parametrize(
    ("kernel", "psicomp"),
    [
        (rbf, ps.PSICOMP),
        (rbf, lambda: ps.PSICOMP_RBF(chunk_size=8, n_threads=2)),
        (lambda: K.Linear(3), ps.PSICOMP_Linear),
    ],
)
def test_assigning_a_psicomp_to_part_of_a_sum(kernel, psicomp):
    part = kernel()
    expected = regression(part + K.Bias(3) + K.White(3))
    part.psicomp = psicomp()
    np.random.seed(0)
    model = regression(part + K.Bias(3) + K.White(3))
    assert model.kern.parts[0].psicomp.cache_info().misses == 2
    assert_close(model.gradient, expected.gradient, 1e-9)


def test_prediction_and_infer_newx():
    stock = bgplvm()
    model, q = ps.accelerate(stock.copy()), NormalPosterior(X[:2], np.full((2, 3), 0.2))
    assert_all_close(model.predict(q), stock.predict(q), 1e-9)
    assert_close(
        model.infer_newX(Y[:2])[0].mean.values, stock.infer_newX(Y[:2])[0].mean.values, 1e-3
    )


def test_prediction_at_spike_and_slab_points():
    model = ps.accelerate(ssgplvm())
    mean, variance = model.predict(
        SpikeAndSlabPosterior(X[:2], np.full((2, 3), 1e-14), np.full((2, 3), 1 - 1e-9))
    )
    expected_mean, expected_variance = model.predict(X[:2])
    assert_close(mean, expected_mean, 1e-7)
    assert_close(variance, np.broadcast_to(expected_variance, (2, 4)), 1e-7)


@pytest.mark.parametrize(
    "clone", [lambda model: model.copy(), lambda model: pickle.loads(pickle.dumps(model))]
)
def test_clones_stay_accelerated_and_independent(clone):
    model = ps.accelerate(bgplvm(rbf() + K.Linear(3)))
    twin, before = clone(model), model.param_array.copy()
    assert_close(twin.gradient, model.gradient, 1e-13)
    twin.optimize(max_iters=3)
    assert twin.kern.psicomp.cache_info().misses > 4
    assert twin.objective_function() < model.objective_function()
    assert np.array_equal(model.param_array, before)


def test_parallel_restarts():
    model = ps.accelerate(bgplvm())
    before = model.objective_function()
    model.optimize_restarts(2, parallel=True, num_processes=2, verbose=False, max_iters=5)
    assert model.objective_function() < before


def test_model_loads_where_its_backend_is_missing(monkeypatch):
    monkeypatch.setitem(backends._BUILT_IN, "elsewhere", backends._BUILT_IN["numpy"])
    model = ps.accelerate(bgplvm(), "elsewhere")
    stored = pickle.dumps(model)
    monkeypatch.undo()
    del backends._started["elsewhere"]
    with pytest.warns(ps.FallbackWarning, match="'elsewhere' is not installed"):
        loaded = pickle.loads(stored)
    assert_close(loaded.gradient, model.gradient, 1e-10)


def test_blas_is_limited_during_a_fit_and_restored_after(monkeypatch):
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    def optimize(model):
        seen.append(blas_threads())
        raise KeyboardInterrupt

    seen, models = [], [ps.accelerate(bgplvm()), ps.accelerate(GPy.models.GPRegression(X, Y))]
    with threadpool_limits(2, "blas"):
        for model in models:
            monkeypatch.setattr(type(model), "optimize", optimize)
            with pytest.raises(KeyboardInterrupt):
                model.optimize()
        assert [*seen, blas_threads()] == [{1}, {2}, {2}]


@pytest.mark.parametrize("backend", ["numpy", "auto"])
@pytest.mark.parametrize("form", [Form.GAUSSIAN, Form.SPIKE_AND_SLAB])
@pytest.mark.parametrize("name", ["active_dims", "rbf + linear", "rbf + rbf", "nested", "matern"])
def test_values_during_a_fit_never_raise(name, form, backend):
    kern, psicomp = WRONG_IN_GPY[name](), ps.PSICOMP(backend, nodes=16)
    Z, ours, upstream = random_case(form, columns=len(kern._all_dims_active))
    arrays = [array for array in ours._rows() if array is not None]
    q = (NormalPosterior if form == Form.GAUSSIAN else SpikeAndSlabPosterior)(*arrays)
    extremes = [(q.mean, 2e12), (q.variance, 0), (q.variance, 5.6e-309)]
    extremes += [(p, value) for p in kern.flattened_parameters for value in (5.6e-309, 7e56)]
    for parameter, value in [*extremes, *((parameter, np.nan) for parameter, _ in extremes)]:
        before = parameter.values.copy()
        parameter[:] = value
        finite = [np.isfinite(each).all() for each in evaluate(psicomp, kern, Z, q, upstream)]
        assert all(finite) == np.isfinite(value), (parameter.hierarchy_name(), value, finite)
        parameter[:] = before
    upstream[2][0, 1] = np.nan
    assert np.isnan(psicomp.psiDerivativecomputations(kern, *upstream, Z, q).dZ).any()


def test_what_accelerate_refuses():
    with pytest.raises(TypeError, match="takes a GPy model or kernel"):
        ps.accelerate(ps.RBF())
    kernel = rbf()
    with pytest.raises(ValueError, match="backend is 'gpu'"):
        ps.accelerate(kernel, "gpu")
    assert not isinstance(kernel.psicomp, ps.PSICOMP)
    with pytest.raises(ValueError, match="cut to its active dimensions"):
        ps.psicomputations(K.RBF(2), *random_case()[:2])
