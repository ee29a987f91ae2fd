"""Means and variances for the gaps in new rows."""

import functools

import numpy as np
import pytest

import psistats as ps
from psistats.models import SSGPLVM, BayesianGPLVM
from tests.models.problems import arrays, assert_close, build, informed


def sheet(count, seed):
    rng = np.random.default_rng(seed)
    turn = np.random.default_rng(9).normal(size=(2, 8))
    return np.sin(rng.uniform(-1.2, 1.2, (count, 2)) @ turn) + rng.normal(0, 0.05, (count, 8))


@functools.cache
def fitted(model_class):
    model = model_class(sheet(200, 0), 3, 20, seed=0)
    model.optimize(max_iters=150)
    return model


@pytest.mark.parametrize("model_class", [BayesianGPLVM, SSGPLVM])
def test_the_intervals_are_honest_and_the_means_beat_the_neighbours(model_class):
    model, truth = fitted(model_class), sheet(300, 1)
    is_gap = np.random.default_rng(2).random(truth.shape) < 0.4
    Y = np.where(is_gap, np.nan, truth)
    mean, variance = model.impute(Y)
    np.testing.assert_array_equal(mean[~is_gap], truth[~is_gap])
    np.testing.assert_array_equal(variance > 0, is_gap)
    scores = np.abs(mean - truth)[is_gap] / np.sqrt(variance[is_gap])
    assert 0.9 < np.mean(scores < 1.96) < 0.995
    assert np.median(scores) > 0.4  # it is 0.67 for a standard normal
    nearest = np.argsort(np.nansum((Y[:, None] - model.Y) ** 2, axis=2), axis=1)[:, :5]
    assert np.std((mean - truth)[is_gap]) < np.std((model.Y[nearest].mean(1) - truth)[is_gap])


def test_a_row_that_suits_two_places_gets_a_variance_that_spans_both():
    rng = np.random.default_rng(0)
    t = rng.uniform(-1.5, 1.5, 200)
    model = BayesianGPLVM(np.c_[t**2, t] + rng.normal(0, 0.03, (200, 2)), 1, X=t[:, None], seed=0)
    model.optimize(max_iters=100)
    mean, variance = model.impute([[1, np.nan], [np.nan, 1], [np.nan, np.nan]])
    assert abs(mean[0, 1]) < 0.5 < 0.75 < variance[0, 1] < 1.2  # it is -1 or 1
    assert abs(mean[1, 0] - 1) < 0.05
    assert variance[1, 0] == pytest.approx(0.03**2 * (1 + 2**2), rel=0.4)
    np.testing.assert_allclose(variance[2], model.Y.var(axis=0), rtol=0.5)
    side = ps.Gaussian(model.X.mean.values[[np.abs(t + 0.8).argmin()]], 0.1)
    mean, variance = model.impute([1, np.nan], X_prior=side)
    assert abs(mean[0, 1] + 1) < 0.05
    assert variance[0, 1] < 0.01


@pytest.mark.parametrize("kind", ["gplvm", "spike_and_slab"])
def test_a_row_whose_latent_point_is_known_gets_the_prediction_there(kind):
    model, (Y, X, *_) = informed(kind), arrays(gaps=0.3, seed=1)
    known, is_gap = X[:, :1] ** 2, np.isnan(Y)
    mean, variance = model.impute(Y, known, ps.Gaussian(X, 0.0), noise_scale=3.0)
    expected = model.predict(X, known, include_noise=False)
    assert_close(mean[is_gap], expected[0][is_gap], 1e-10)
    assert_close(variance, is_gap * (expected[1] + 3 * model.likelihood.variance.values), 1e-10)


def test_a_rows_result_does_not_depend_on_the_others():
    model, Y = build("gplvm"), arrays(gaps=0.3, seed=1)[0]
    before, together = Y.copy(), np.array(model.impute(Y))
    np.testing.assert_array_equal(Y, before)
    assert_close(model.impute(Y[::-3]), together[:, ::-3], 1e-8)
    assert_close(model.impute(np.ma.masked_invalid(Y)), together, 0)
    assert np.shape(model.impute(Y[:0])) == (2, 0, 4)


@pytest.mark.parametrize(
    "kern",
    [
        ps.RBF(1.3, [0.7, 1.1, 2.0]),
        ps.Matern52(active_dims=[2, 0]) * ps.StdPeriodic(period=3.0, active_dims=[1]),
        ps.RatQuad() + ps.Linear([0.3, 0.5], active_dims=[0, 1]) * ps.Bias(2.0) + ps.White(),
    ],
    ids=["one", "product", "sum"],
)
def test_the_slopes_of_a_kernel_are_its_differences(kern):
    X, Z = np.split(np.random.default_rng(0).normal(size=(11, 3)), [7])
    slopes = np.zeros((3, 7, 4))
    kern.add_slopes(np.ones((7, 4)), X, Z, slopes)
    expected = [(kern.K(X + step, Z) - kern.K(X - step, Z)) / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(slopes, expected, atol=1e-8)


def test_a_row_that_is_noisier_than_the_training_rows_gets_wider_intervals():
    rng = np.random.default_rng(0)
    clean = np.sin(rng.uniform(-2, 2, (300, 1)) * np.linspace(0.3, 1, 30) + np.arange(30))
    model = BayesianGPLVM(rng.normal(clean[:100], 0.05), 1, 15, seed=0)
    model.optimize(tol=1e-3)
    for noise in 0.05, 0.2:
        new = rng.normal(clean[100:], noise)
        mean, variance = model.impute(np.where(np.arange(30) < 5, np.nan, new))
        assert 0.9 < np.mean((np.abs(mean - new) < 1.96 * np.sqrt(variance))[:, :5]) < 0.98
