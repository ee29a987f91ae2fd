"""The bound under a prior over time, and what is predicted with it."""

import numpy as np
import pytest

import psistats as ps
from psistats import backends
from psistats.backends import smoothing
from psistats.models import BayesianGPLVM
from tests.models import dense
from tests.models.dynamics import series
from tests.models.problems import arrays, assert_close, build

BACKENDS = ["numpy", *(["cpu"] if not backends.why_not("cpu") else [])]
TIMES, SEQUENCES = series.awkward_times()


def dense_bound(model, family, variance, **told):
    """The plain bound, with the divergence from the prior over time for that from N(0, 1)."""
    mean, spread = model.X.mean.values, model.X.variance.values
    total = dense.plain_bound(model, **told) + np.sum(mean**2 + spread - 1 - np.log(spread)) / 2
    for column in range(mean.shape[1]):
        K = series.prior_covariance(model, column, TIMES, SEQUENCES, family, variance)
        means, variances, divergence = series.posterior(model, column, K)
        assert_close(mean[:, column], means, 1e-10)
        assert_close(spread[:, column], variances, 1e-10)
        total -= divergence
    return total


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("white", [0, 0.2])
@pytest.mark.parametrize("family", [ps.Matern32, ps.Matern52])
def test_bound_and_gradients_match_dense_algebra(family, white, backend, monkeypatch):
    monkeypatch.delattr(smoothing, "_in_numpy" if backend == "cpu" else "_natively")
    kernel = family(1.7, [0.8, 2.5])
    model = series.small(dynamics=kernel + ps.White(white) if white else kernel, backend=backend)
    assert model.log_likelihood() == pytest.approx(dense_bound(model, family, 1.7), rel=1e-10)
    dense.assert_gradient_of(lambda model: dense_bound(model, family, 1.7), model, 1e-6)


def test_gaps_covariates_and_noises_match_dense_algebra():
    given, rng = series.with_empty_rows(), np.random.default_rng(2)
    told = {"covariates": rng.normal(size=(30, 1)), "noise_scale": rng.uniform(0.5, 2, 30)}
    kernel, Z = ps.RBF(1.3, [0.9, 1.4, 2.0]), np.c_[given[3], rng.normal(size=5)]
    model = series.small(given, kernel=kernel, Z=Z, per_column_noise=True, **told)
    expected = dense_bound(model, ps.Matern32, 1, **told)
    assert model.log_likelihood() == pytest.approx(expected, rel=1e-10)
    assert model.checkgrad()
    model.optimize(max_iters=10)
    assert model.log_likelihood() > expected
    assert model.log_likelihood() == pytest.approx(dense_bound(model, ps.Matern32, 1, **told))


@pytest.mark.skipif("cpu" not in BACKENDS, reason="needs the native backend")
@pytest.mark.parametrize("columns", [1, 4, 9, 17])
def test_the_native_smoother_matches_numpy_for_any_number_of_dimensions(columns):
    rng, kernel = np.random.default_rng(0), ps.Matern52(2, np.geomspace(1e-4, 1e4, columns))
    told = {"times": rng.uniform(0, 30, 300), "sequences": rng.integers(0, 2, 300), "seed": 0}
    Y = arrays(rows=300)[0]
    models = [BayesianGPLVM(Y, columns, 5, dynamics=kernel, backend=b, **told) for b in BACKENDS]
    assert_close(*(model.X.variance.values for model in models), 1e-10)
    assert_close(*(model.gradient for model in models), 1e-8)


def test_rows_in_sequences_of_their_own_are_the_plain_model():
    model = series.small(sequences=np.arange(30))
    plain = build("gplvm", X=model.X.mean.values, X_variance=model.X.variance.values)
    assert model.log_likelihood() == pytest.approx(plain.log_likelihood(), rel=1e-12)


def test_predict_at_conditions_the_prior_on_the_sites():
    model = series.small(series.with_empty_rows(), dynamics=ps.Matern32(1, 1.5) + ps.White(0.1))
    times, labels = np.array([-2, 3.3, TIMES[5], 9, 1]), np.array(["a", "b", "a", "a", "z"])
    every = np.r_[TIMES, times], np.r_[SEQUENCES, labels]
    found = [series.posterior(model, q, series.prior_covariance(model, q, *every)) for q in (0, 1)]
    q = ps.Gaussian(*(np.array([each[part][30:] for each in found]).T for part in (0, 1)))
    for actual, expected in zip(model.predict_at(times, labels), model.predict(q), strict=True):
        assert_close(actual, expected, 1e-9)


@pytest.fixture(scope="module")
def circle():
    return series.fitted_circle()


def test_a_gap_is_filled_and_uncertainty_grows_past_the_end(circle):
    times = np.arange(10, 11, 0.125)
    assert np.abs(circle.predict_at(times)[0] - series.circling(times)).max() < 0.15
    spreads = circle.predict_at([19.875, 20.5, 21.5, 25])[1].mean(axis=1)
    assert np.all(np.diff(spreads) > 0)
    far = circle.predict(ps.Gaussian([[0.0, 0.0]], 1.0))
    assert_close(circle.predict_at(1e9), far, 1e-12)


def test_new_sequences_are_filled_from_their_neighbours_in_time(circle):
    times, labels = np.tile(np.arange(0, 6, 0.125), 2), np.repeat(["x", "y"], 48)
    truth = series.circling(times, 2.0 * (labels == "y"))
    Y = truth.copy()
    Y[20:26] = Y[60:66] = Y[70:80, :5] = np.nan
    before, order = circle.param_array.copy(), np.random.default_rng(0).permutation(96)
    mean, variance = circle.impute(Y[order], times=times[order], sequences=labels[order])
    assert np.abs(mean - truth[order]).max() < 0.2
    assert np.array_equal(variance > 0, np.isnan(Y[order]))
    assert np.abs(circle.impute(Y)[0] - truth).max() > 0.8
    assert np.array_equal(circle.param_array, before)


def test_the_training_sequence_is_placed_where_it_was_fitted():
    model = series.small(series.with_empty_rows())
    for part in model.Z, model.kern, model.likelihood, model.dynamics:
        part.fix()
    model.optimize(max_iters=500, bfgs_factor=10, tol=0)
    placed = model.infer_newX(model.Y, times=TIMES, sequences=SEQUENCES)
    assert_close(placed.mean, model.X.mean.values, 0.02)
    assert_close(placed.variance, model.X.variance.values, 0.02)


def test_sites_that_start_too_sure_reach_the_same_bound(circle):
    model = series.fitted_circle(X_variance=1e-4)
    assert model.sites.variance.values.min() > 1e-6
    assert model.log_likelihood() == pytest.approx(circle.log_likelihood(), rel=0.02)


@pytest.mark.parametrize(
    "times",
    [
        np.add.outer(np.arange(0, 12, 0.5), [0, 1e-6, 2e-6]).ravel(),
        np.add.outer(np.arange(0, 6e5, 1e5), np.arange(0, 6, 0.5)).ravel(),
    ],
    ids=["bursts", "pauses"],
)
def test_the_first_time_scale_is_that_of_the_motion(times):
    model = BayesianGPLVM(series.circling(times), 2, 10, times=times, seed=0)
    assert_close(model.dynamics.lengthscale.values, [4, 4], 0.01)


def test_each_dimension_learns_its_own_time_scale():
    rng, times = np.random.default_rng(0), np.arange(300.0)
    covariances = [ps.Matern32(1, scale).K(times[:, None]) for scale in (40, 4)]
    X = np.transpose([np.linalg.cholesky(K) @ rng.normal(size=300) for K in covariances])
    Y = X @ rng.normal(size=(2, 6)) + 0.05 * rng.normal(size=(300, 6))
    model = BayesianGPLVM(Y, 2, 4, ps.Linear([1.0, 1.0]), X=X, times=times, seed=0)
    model.optimize(max_iters=300)
    np.testing.assert_allclose(model.dynamics.lengthscale.values, [40, 4], rtol=0.4)
