"""Predictions, and the latent points of new rows."""

import numpy as np
import pytest
from scipy import optimize, stats

import psistats as ps
from psistats.models import SSGPLVM, BayesianGPLVM, SparseGPRegression
from tests.models.dense import optimal_inducing
from tests.models.problems import arrays, assert_close, build
from tests.prediction.moments import ALL, Collapsed, assert_as_promised, integrated


def test_certain_prediction_equals_the_exact_gp():
    Y, X, _, new, _ = arrays(rows=12, gaps=0.2)
    kernel = ps.RBF(1.2, 0.7) + ps.Linear(0.3)
    model = SparseGPRegression(X, Y + 50, kernel, X, noise_variance=0.1, jitter=0, center=True)
    mean, variance = model.predict(new)
    for column, y in enumerate(Y.T + 50):
        seen = ~np.isnan(y)
        across, level = kernel.K(X[seen], new), y[seen].mean()
        gain = np.linalg.solve(kernel.K(X[seen]) + 0.1 * np.eye(seen.sum()), across)
        assert_close(mean[:, column] - level, gain.T @ (y[seen] - level), 1e-8)
        assert_close(variance[:, column], kernel.Kdiag(new) - (gain * across).sum(0) + 0.1, 1e-8)
    assert_close(model.predict(new, include_noise=False)[1], variance - 0.1, 1e-12)


@pytest.mark.parametrize("gaps", [0, 0.2])
def test_uncertain_prediction_equals_an_integral_of_certain_ones(gaps):
    model = build("gplvm", arrays(gaps=gaps), center=True)
    nodes, weights = np.polynomial.hermite_e.hermegauss(50)
    weights = np.outer(weights, weights).ravel() / (2 * np.pi)
    centre, spread = np.array([[0.3, -0.5]]), np.array([0.4, 0.2])
    grid = np.stack(np.meshgrid(nodes, nodes), axis=-1).reshape(-1, 2)
    means, variances = model.predict(centre + grid * np.sqrt(spread))
    mean, variance = model.predict(ps.Gaussian(centre, spread))
    assert_close(mean[0], weights @ means, 1e-9)
    assert_close(variance[0], weights @ (variances + (means - mean) ** 2), 1e-9)


@pytest.mark.parametrize("kind", ["gplvm", "spike_and_slab", "regression"])
def test_predict_takes_the_models(kind):
    models = [build(kind, arrays(gaps=0.2), center=True), build("regression")]
    q = ps.FullGaussian([[0.3, -0.5]], [[0.3, 0.1], [0.1, 0.2]])
    for _ in range(2):
        for pair in zip(ps.predict(models, q, **ALL), integrated(models, q), strict=True):
            assert_close(*pair, 1e-9)
        models[0].likelihood.variance = 0.5


@pytest.mark.filterwarnings("ignore::psistats.models.JitterWarning")
@pytest.mark.parametrize("jitter", [None, 0])
@pytest.mark.parametrize("noise", [1e-6, 1e-8, 1e-10])
def test_variances_are_right_at_low_noise(noise, jitter):
    X = np.linspace(-3, 3, 60)[:, None]
    Y, Z = np.c_[np.sin(X), 0 * X], np.linspace(-3, 3, 20)[:, None]
    model = SparseGPRegression(X, Y, ps.RBF(), Z, noise_variance=noise, jitter=jitter, center=False)
    reference = Collapsed(ps.RBF(), Z, X, Y, noise, model.jitter + model.added_jitter)
    # With the least jitter the fit itself rounds the posterior, by 1% a lengthscale outside.
    points = np.linspace(-1, 1, 17)[:, None] * (4 if jitter is None else 3)
    assert_as_promised(model.predict(points)[1], reference.predict(points)[1], 1)
    for q in ps.Gaussian(points, 1e-8), ps.Gaussian(points, 0.01):
        assert_as_promised(model.predict(q)[1], integrated([reference], q).variance, 1)


def test_a_model_predicts_at_its_own_inputs():
    _, X, variance, _, probability = arrays()
    model, regression = build("spike_and_slab"), build("regression")
    assert_close(
        model.predict(model.X), model.predict(ps.SpikeAndSlab(X, variance, probability)), 0
    )
    assert_close(regression.predict(regression.X), regression.predict(ps.Gaussian(X, variance)), 0)


def test_a_new_row_maximises_its_expected_log_likelihood():
    model = build("gplvm", arrays(gaps=0.1))
    row, before = np.array([0.5, np.nan, -0.3, 0.2]), model.param_array.copy()
    found = model.infer_newX(row)
    np.testing.assert_array_equal(model.param_array, before)

    def loss(x):
        q = ps.Gaussian([x[:2]], np.exp(x[2:]))
        mean, variance = model.predict(q, include_noise=False)
        fit = np.nansum(((row - mean) ** 2 + variance) / (2 * 0.2))
        prior = stats.norm.logpdf(q.mean) - q.variance / 2 + x[2:] / 2
        return fit - prior.sum()

    x = np.r_[found.mean[0], np.log(found.variance[0])]
    assert_close(optimize.minimize(loss, x + 0.05).x, x, 1e-4)


def test_predictions_use_the_optimal_inducing_distribution():
    model = build("spike_and_slab", arrays(gaps=0.2), jitter=0)
    mean, variance = model.predict(model.Z.values, include_noise=False)
    for column in range(4):
        best_mean, best_covariance, *_ = optimal_inducing(model, column)
        assert_close(mean[:, column], best_mean, 1e-9)
        assert_close(variance[:, column], best_covariance.diagonal(), 1e-9)


@pytest.mark.parametrize("model_class", [BayesianGPLVM, SSGPLVM])
def test_twenty_rows_with_gaps_fit_and_place_a_new_row_with_gaps(model_class):
    def curve(t):
        return np.c_[t, np.sin(t), -t, np.tanh(t)] + 10

    rng = np.random.default_rng(0)
    Y = curve(np.linspace(-1.5, 1.5, 20)) + 0.02 * rng.normal(size=(20, 4))
    Y.flat[rng.permutation(80)[:16]] = np.nan
    model = model_class(Y, 2, seed=0)
    model.optimize(max_iters=200)
    truth = curve(np.array([1.0, -0.8]))
    placed = model.infer_newX(np.where([[1, 0, 0, 1], [0, 1, 1, 0]], truth, np.nan))
    assert type(placed) is (ps.Gaussian if model_class is BayesianGPLVM else ps.SpikeAndSlab)
    assert np.abs(model.predict(placed)[0] - truth).max() < 0.1


def test_a_row_with_nothing_observed_gets_the_prior():
    placed = build("spike_and_slab", pi=0.3).infer_newX(np.full((1, 4), np.nan))
    found = [placed.mean, placed.variance, placed.binary_prob]
    assert_close(found, np.array([0, 1, 0.3])[:, None, None] * np.ones((1, 2)), 1e-3)


@pytest.mark.filterwarnings("ignore::psistats.models.JitterWarning")
@pytest.mark.parametrize("is_curve", [True, False], ids=["a curve", "three distinct rows"])
def test_at_very_low_noise_a_row_is_placed_alone_as_it_is_among_others(is_curve):
    t = np.linspace(-2, 2, 60) if is_curve else np.tile([-2.0, 0.3, 1.0], 20)
    Y, X = np.c_[t, np.sin(t), np.cos(t)], np.c_[t, np.cos(37 * np.arange(60)) / 10]
    model = BayesianGPLVM(Y, 2, 20, ps.RBF(1.0, [1.5, 1e8]), X, 1e-7, noise_variance=1e-7, seed=0)
    together = model.infer_newX(Y)
    alone = np.concatenate([model.infer_newX(row).mean for row in Y[::7]])
    np.testing.assert_allclose(alone[:, 0], together.mean[::7, 0], rtol=0, atol=1e-4)
    # The kernel ignores the second dimension, so its posterior is the prior.
    np.testing.assert_allclose(np.r_[alone, together.mean][:, 1], 0, atol=1e-3)
    np.testing.assert_allclose(together.variance[:, 1], 1, atol=1e-2)


def test_changes_that_wait_for_their_evaluation_do_not_reach_a_prediction():
    model, X = build("regression"), arrays()[1]
    expected = build("regression").predict(X)
    model.update_model(False)
    model.Z += 1
    assert_close(model.predict(X), expected, 0)


def test_no_new_rows():
    model = build("gplvm")
    placed = model.infer_newX(np.empty((0, 4)))
    assert placed.mean.shape == (0, 2)
    assert model.predict(placed)[0].shape == model.predict(placed.mean)[1].shape == (0, 4)
