"""Prediction at uncertain inputs, against averages of ordinary predictions."""

import tracemalloc

import GPy
import numpy as np
import pytest

import psistats as ps
from psistats.rows import Form
from tests.cases import random_case
from tests.oracles import assert_all_close, assert_close, grid, sample

pytestmark = pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(25, 2))
Y = 5 + 3 * np.sin(X @ RNG.normal(size=(2, 3))) + 0.1 * RNG.normal(size=(25, 3))
K = GPy.kern


def moments(model, points, weights):
    """The four moments of the model's prediction over weighted points."""
    mean, variance = model.predict(points)
    centred = mean - weights @ mean
    covariance = (centred.T * weights) @ centred
    covariance += np.diag(weights @ np.broadcast_to(variance, mean.shape))
    return weights @ mean, np.diag(covariance), covariance, (points.T * weights) @ centred


def missing_data_model():
    gappy = np.where(np.random.default_rng(1).random(Y.shape) < 0.2, np.nan, Y)
    build = GPy.models.bayesian_gplvm_minibatch.BayesianGPLVMMiniBatch
    return build(gappy, 2, X=X.copy(), Z=X[:6].copy(), num_inducing=6, missing_data=True)


MODELS = {
    "exact": lambda: GPy.models.GPRegression(X, Y, K.RBF(2, 2.0, 1.5) + K.Linear(2) + K.White(2)),
    "normalised": lambda: GPy.models.GPRegression(X, Y, K.RBF(2), normalizer=True),
    "sparse": lambda: GPy.models.SparseGPRegression(X, Y, K.RBF(2) + K.Linear(2), Z=X[:6].copy()),
    "one column": lambda: GPy.models.GPRegression(X, Y, K.RBF(1, active_dims=[1])),
    "missing data": missing_data_model,
}


@pytest.mark.parametrize("form", list(Form), ids=lambda form: form.name.lower())
@pytest.mark.parametrize("name", MODELS)
def test_moments_match_integration(name, form):
    model, q = MODELS[name](), random_case(form, 2, columns=2)[1]
    gaussian = form != Form.SPIKE_AND_SLAB
    prediction = ps.predict(model, q, output_covariance=True, input_output_covariance=gaussian)
    for n in range(2):
        expected = moments(model, *grid(q._rows(), n, 50))
        assert_all_close(
            [each[n] for each in prediction[: 3 + gaussian]], expected[: 3 + gaussian], 1e-9
        )


def test_quadrature_kernel():
    model, q = GPy.models.GPRegression(X, Y, K.Matern52(2)), random_case(count=1, columns=2)[1]
    prediction = ps.predict(model, q, output_covariance=True, input_output_covariance=True)
    assert_all_close(
        [each[0] for each in prediction], moments(model, *grid(q._rows(), 0, 90)), 1e-3
    )


@pytest.mark.parametrize("variance", [0, 0.01, 1])
def test_sine_matches_sampling(variance):
    x = np.linspace(-3, 3, 30)[:, None]
    model = GPy.models.GPRegression(x, np.sin(x), noise_var=0.01)
    q = ps.Gaussian([[0.5]], variance)
    count = 200_000 if variance else 1
    points = sample(q._rows(), 0, count, np.random.default_rng(0))
    expected = moments(model, points, np.full(count, 1 / count))
    for gp in (model, ps.Posterior.from_data(ps.RBF(), x, np.sin(x), 0.01 + 1e-8)):
        mean, spread, *rest = ps.predict(gp, q)
        assert rest == [None, None]
        assert_close(mean[0], expected[0], 1e-2 if variance else 1e-10)
        assert_close(spread[0], expected[1], 1e-2 if variance else 1e-5)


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
    with pytest.raises(ValueError, match="mean function"):
        ps.predict(GPy.models.GPRegression(X, Y, mean_function=GPy.mappings.Linear(2, 3)), q)
    with pytest.raises(ValueError, match="include_noise=False"):
        ps.predict(GPy.models.GPClassification(X, (Y[:, :1] > 5) * 1.0), q)
    with pytest.raises(ValueError, match="needs Gaussian inputs"):
        ps.predict(MODELS["exact"](), ps.SpikeAndSlab(X, 0.1, 0.5), input_output_covariance=True)
    with pytest.raises(ValueError, match=r"woodbury_inv has shape \(2, 2\)"):
        ps.Posterior(ps.RBF(), X, Y, np.eye(2))
