"""Prediction at uncertain inputs, against averages of ordinary predictions."""

import pickle
import tracemalloc

import GPy
import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor

import psistats as ps
from psistats.prediction.moments import read_ensemble
from psistats.rows import Form
from tests.cases import inputs_of, random_case, random_rows
from tests.oracles import assert_all_close, assert_close, sample
from tests.prediction.moments import ALL, Collapsed, Exact, assert_as_promised, integrated
from tests.prediction.random_gps import KINDS, SHAPES, random_gp

pytestmark = pytest.mark.filterwarnings("ignore:.*no closed-form:psistats.ApproximationWarning")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(25, 2))
Y = 5 + 3 * np.sin(X @ RNG.normal(size=(2, 3))) + 0.1 * RNG.normal(size=(25, 3))
K, MAPS = GPy.kern, GPy.mappings


def missing_data_model():
    gappy = np.where(np.random.default_rng(1).random(Y.shape) < 0.2, np.nan, Y)
    build = GPy.models.bayesian_gplvm_minibatch.BayesianGPLVMMiniBatch
    return build(gappy, 2, X=X.copy(), Z=X[:6].copy(), num_inducing=6, missing_data=True)


def affine():
    inner = MAPS.Additive(MAPS.Identity(2, 2), MAPS.Constant(2, 2, [1.0, -2.0]))
    return MAPS.Compound(inner, MAPS.Linear(2, 3))


MODELS = {
    "exact": lambda: GPy.models.GPRegression(X, Y, K.RBF(2, 2.0, 1.5) + K.Linear(2) + K.White(2)),
    "normalised": lambda: GPy.models.GPRegression(X, Y, K.RBF(2), normalizer=True),
    "sparse": lambda: GPy.models.SparseGPRegression(X, Y, K.RBF(2) + K.Linear(2), Z=X[:6].copy()),
    "one column": lambda: GPy.models.GPRegression(X, Y, K.RBF(1, active_dims=[1])),
    "missing data": missing_data_model,
    "constant mean": lambda: GPy.models.GPRegression(X, Y, mean_function=MAPS.Constant(2, 3, 4.0)),
    "affine mean": lambda: GPy.models.GPRegression(X, Y, normalizer=True, mean_function=affine()),
    "sparse mean": lambda: GPy.models.SparseGPRegression(X, Y, mean_function=MAPS.Linear(2, 3)),
}


@pytest.mark.parametrize("form", list(Form), ids=lambda form: form.name.lower())
@pytest.mark.parametrize("name", MODELS)
def test_moments_match_integration(name, form):
    model, q = MODELS[name](), random_case(form, 2, columns=2)[1]
    gaussian = form != Form.SPIKE_AND_SLAB
    prediction = ps.predict(model, q, output_covariance=True, input_output_covariance=gaussian)
    assert_all_close(prediction[: 3 + gaussian], integrated([model], q, 50)[: 3 + gaussian], 1e-9)


@pytest.mark.filterwarnings("ignore:Your kernel has a different input dimension")
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
def test_any_gp_at_any_input_on_any_backend(kind, shape):
    rng = np.random.default_rng([list(KINDS).index(kind), SHAPES.index(shape)])
    columns = int(rng.integers(1, 3))
    gp, reference = random_gp(kind, shape, columns, rng)
    # The oracle's grid converges slowly for a Matérn kernel, and a mixture is not exact.
    is_smooth = not any(name in shape for name in ("Matern", "RatQuad", "StdPeriodic"))
    for form in Form:
        rows, is_gaussian = random_rows(form, 1, columns, rng), form != Form.SPIKE_AND_SLAB
        rows.variance[...] *= rng.choice([0, 1e-6, 0.5, 0.5])
        q, wanted = inputs_of(rows), {**ALL, "input_output_covariance": is_gaussian}
        expected = integrated([reference], q, 20)
        for backend in "cpu", "numpy":
            found = ps.predict(gp, q, psicomp=ps.PSICOMP(backend), **wanted)
            for value, truth in zip(found[: 3 + is_gaussian], expected, strict=False):
                np.testing.assert_allclose(value, truth, atol=1e-7 if is_smooth else 5e-4, rtol=0)


@pytest.mark.parametrize("kern", [ps.Bias(2.0), ps.White(2.0)], ids=repr)
def test_a_kernel_that_reads_no_column_at_a_covariance_of_zero(kern):
    model = Exact(kern, X, Y, 0.1)
    found = ps.predict(model.gp, ps.FullGaussian(X[:1], np.zeros((2, 2))))
    assert_all_close(found[:2], model.predict(X[:1]), 1e-12)


BUILDERS = {
    "from_data": lambda kern, Z, y, square: ps.Posterior.from_data(kern, Z, y, square[0]),
    "from_variational": ps.Posterior.from_variational,
    "arrays": lambda kern, Z, y, square: ps.Posterior(kern, Z, y, square, square[0, :3]),
}


@pytest.mark.parametrize("library", ["psistats", "GPy"])
@pytest.mark.parametrize("name", BUILDERS)
def test_a_posterior_is_out_of_reach_of_its_arguments(name, library):
    def arguments():
        kern = ps.RBF(1.0, [1.0, 1.0]) if library == "psistats" else K.RBF(2, ARD=True)
        return kern, X[:6].copy(), Y[:6].copy(), np.full((6, 6), 0.01)

    (kern, *arrays), q = arguments(), ps.Gaussian(X[6:8], 0.1)
    gp = BUILDERS[name](kern, *arrays)
    kern.lengthscale[0] = 3
    for array in arrays:
        array += 1
    assert type(gp.kern) is type(kern)
    assert_all_close(ps.predict(gp, q)[:2], ps.predict(BUILDERS[name](*arguments()), q)[:2], 0)


def test_a_gpy_kernel_does_not_remember_inputs_that_were_edited():
    kern, inputs, q = K.RBF(2), X.copy(), ps.Gaussian(X[:2], 0.1)
    ps.Posterior.from_data(kern, inputs, Y, 0.1)
    inputs *= 2
    found = ps.predict(ps.Posterior.from_data(kern, inputs, Y, 0.1), q, **ALL)
    assert_all_close(found, integrated([Exact(ps.RBF(), inputs, Y, 0.1)], q), 1e-10)


def has_factor(gp):
    return read_ensemble(gp, 2, None, True).processes[0].factor is not None


EDITS = {
    "a point": lambda gp: np.add.at(gp.Z, (3, 0), 1e-4),
    "the points": lambda gp: setattr(gp, "Z", gp.Z * 1.001),
    "a parameter": lambda gp: setattr(gp.kern, "lengthscale", 1.001),
    "the kernel": lambda gp: setattr(gp, "kern", ps.RBF() + ps.White(0.5)),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", ["from_data", "from_variational"])
def test_an_edit_that_outdates_the_factor_drops_it_with_a_warning(name, edit):
    gp, q = BUILDERS[name](ps.RBF(), X[:6], Y[:6], np.full((6, 6), 0.1)), ps.Gaussian(X[6:8], 0)
    assert has_factor(gp)
    EDITS[edit](gp)
    for each in gp, pickle.loads(pickle.dumps(gp)):
        with pytest.warns(ps.ApproximationWarning, match="changed since.*build the Posterior"):
            found = ps.predict(each, q)
        assert not has_factor(each)
    across = gp.kern.K(q.mean, gp.Z)
    variance = gp.kern.Kdiag(q.mean) - np.sum(across @ gp.woodbury_inv * across, axis=1)
    assert_close(found.mean, across @ gp.woodbury_vector, 1e-12)
    assert_close(found.variance[:, 0], variance + gp.noise_variance, 1e-12)


@pytest.mark.parametrize("name", ["exact", "sparse"])
def test_a_gpy_model_that_was_not_updated_is_warned_of(name):
    model = MODELS[name]()
    model.update_model(False)
    model.kern.rbf.lengthscale = 1.1
    with pytest.warns(ps.ApproximationWarning, match=r"changed since.*update_model\(True\)"):
        assert not has_factor(model)
    model.update_model(True)
    assert has_factor(model)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_regressor_whose_inputs_were_edited_is_warned_of(dtype):
    inputs = X.astype(dtype)
    model = GaussianProcessRegressor(alpha=0.1, optimizer=None, copy_X_train=False).fit(inputs, Y)
    assert has_factor(model)
    inputs *= 2
    with pytest.warns(ps.ApproximationWarning, match="changed since.*call its fit again"):
        assert not has_factor(model)


def test_quadrature_kernel():
    model, q = GPy.models.GPRegression(X, Y, K.Matern52(2)), random_case(count=1, columns=2)[1]
    prediction = ps.predict(model, q, output_covariance=True, input_output_covariance=True)
    assert_all_close(prediction, integrated([model], q, 90), 1e-3)


@pytest.mark.parametrize("variance", [0, 0.01, 1])
def test_sine_matches_sampling(variance):
    x = np.linspace(-3, 3, 30)[:, None]
    model = GPy.models.GPRegression(x, np.sin(x), noise_var=0.01)
    q = ps.Gaussian([[0.5]], variance)
    count = 200_000 if variance else 1
    points = sample(q._rows(), 0, count, np.random.default_rng(0))
    means, variances = model.predict(points)
    expected = means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0)
    for gp in (model, ps.Posterior.from_data(ps.RBF(), x, np.sin(x), 0.01 + 1e-8)):
        mean, spread, *rest = ps.predict(gp, q)
        assert rest == [None, None]
        assert_close(mean[0], expected[0], 1e-2 if variance else 1e-10)
        assert_close(spread[0], expected[1], 1e-2 if variance else 1e-5)


def test_a_line_fitted_by_gpy_passes_the_inputs_variance_on():
    x = np.linspace(0, 1, 20)[:, None]
    model = GPy.models.GPRegression(x, x.copy())
    model.optimize()
    assert_close(ps.predict(model, ps.Gaussian([[0.3]], 1e-4)).variance, [[1e-4]], 1e-3)
    model.set_Y(2 * x)
    assert_close(ps.predict(model, ps.Gaussian([[0.3]], 1e-4)).variance, [[4e-4]], 1e-3)


@pytest.mark.parametrize("variance", [0, 1e-8, 1e-3])
def test_gpys_sparse_regression_is_right_at_low_noise(variance):
    x = np.linspace(-3, 3, 200)[:, None]
    model = GPy.models.SparseGPRegression(x, np.c_[np.sin(x), 0 * x], Z=x[::8].copy())
    model.likelihood.variance = 1e-8  # which is GPy's least, and its jitter
    reference, q = (
        Collapsed(ps.RBF(), x[::8], x, model.Y, 1e-8, 1e-8),
        ps.Gaussian(x[::9], variance),
    )
    assert_as_promised(ps.predict(model, q).variance, integrated([reference], q).variance, 1)


def test_a_noise_for_each_point_adds_nothing_at_new_inputs():
    model, q = Exact(ps.RBF(), X, Y, np.linspace(0.01, 1, 25)), random_case(count=2, columns=2)[1]
    assert_all_close(ps.predict(model.gp, q, **ALL), integrated([model], q), 1e-10)


@pytest.mark.parametrize("whitened", [True, False])
@pytest.mark.parametrize("shape", [(6, 6), (3, 6, 6)])
def test_a_variational_posterior_has_its_distribution_at_z(whitened, shape):
    kern, Z, root = ps.RBF(2.0) + ps.Linear(), X[:6], np.random.default_rng(0).normal(size=shape)
    gp = ps.Posterior.from_variational(kern, Z, Y[:6], root, 0.1, whitened=whitened, mean=(None, 7))
    factor = np.linalg.cholesky(kern.K(Z)) if whitened else np.eye(6)
    spread = np.broadcast_to(np.sum((factor @ root) ** 2, axis=-1), (3, 6)).T
    assert_all_close(
        ps.predict(gp, ps.Gaussian(Z, 0))[:2], [factor @ Y[:6] + 7, spread + 0.1], 1e-11
    )
    arrays = ps.Posterior(kern, Z, gp.woodbury_vector, gp.woodbury_inv, 0.1)
    q = random_case(count=2, columns=2)[1]
    assert_all_close(ps.predict(gp, q, **ALL)[1:], ps.predict(arrays, q, **ALL)[1:], 1e-10)


def test_noise_can_be_left_out():
    model, q = MODELS["normalised"](), ps.Gaussian(X[:3], 0)
    assert_all_close(
        ps.predict(model, q, include_noise=False)[:2], model.predict_noiseless(X[:3]), 1e-10
    )
    gp = ps.Posterior.from_data(ps.RBF(), X, Y, 0.25)
    difference = ps.predict(gp, q).variance - ps.predict(gp, q, include_noise=False).variance
    assert_close(difference, np.full((3, 3), 0.25), 1e-13)


def test_memory_does_not_grow_as_per_row_psi2():
    x = np.linspace(0, 50, 200)[:, None]
    gp, q = (
        ps.Posterior.from_data(ps.RBF(), x, np.sin(x), 0.1),
        ps.Gaussian(np.ones((1000, 1)), 0.1),
    )
    tracemalloc.start()
    ps.predict(gp, q)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 1000 * 200**2 / 5


def test_what_is_refused():
    q = ps.Gaussian(X, 0.1)
    with pytest.raises(TypeError, match="gp is of type RBF"):
        ps.predict(ps.RBF(), q)
    with pytest.raises(ValueError, match="the GP takes Q = 2"):
        ps.predict(MODELS["exact"](), ps.Gaussian(Y, 0.1))
    with pytest.raises(ValueError, match=r"mean function MLP \(from GPy\)"):
        ps.predict(GPy.models.GPRegression(X, Y, mean_function=MAPS.MLP(2, 3)), q)
    with pytest.raises(ValueError, match="empty list"):
        ps.predict([], q)
    with pytest.raises(ValueError, match=r"gp\[1\] takes Q = 3"):
        ps.predict([MODELS["exact"](), ps.Posterior.from_data(ps.RBF(), Y, Y, 0.1)], q)
    with pytest.raises(TypeError, match=r"expected a pair \(A, b\)"):
        ps.Posterior.from_data(ps.RBF(), X, Y, 0.1, mean=np.sin)
    with pytest.raises(ValueError, match=r"A of mean has shape \(3, 2\)"):
        ps.Posterior.from_data(ps.RBF(), X, Y, 0.1, mean=(np.ones((3, 2)), 0))
    with pytest.raises(ValueError, match="Z is singular; add the jitter"):
        ps.Posterior.from_variational(ps.RBF(), X[[0, 0]], Y[:2], np.eye(2))
    with pytest.raises(ValueError, match="include_noise=False"):
        ps.predict(GPy.models.GPClassification(X, (Y[:, :1] > 5) * 1.0), q)
    with pytest.raises(ValueError, match="needs Gaussian or uniform inputs"):
        ps.predict(MODELS["exact"](), ps.SpikeAndSlab(X, 0.1, 0.5), input_output_covariance=True)
    with pytest.raises(ValueError, match=r"woodbury_inv has shape \(2, 2\)"):
        ps.Posterior(ps.RBF(), X, Y, np.eye(2))
