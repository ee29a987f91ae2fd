"""Latent priors, covariates, noise by column and by row, and inputs that are inferred."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import psistats as ps
from psistats.models import SSGPLVM, BayesianGPLVM, SparseGPRegression
from tests.models.dense import assert_gradient_of, plain_bound
from tests.models.problems import KINDS, arrays, assert_close, build, informed, side_information

each_optimizer = pytest.mark.parametrize(
    "how",
    [{"optimizer": "lbfgsb", "max_iters": 150}, {"batch_size": 100, "max_iters": 100}],
    ids=["lbfgsb", "minibatch"],
)


def curves(t, outputs, rng):
    return np.sin(np.outer(t, rng.uniform(0.7, 1.5, outputs)) + rng.uniform(0, 6, outputs))


def with_gaps(Y, rng, share=0.05):
    return np.where(rng.random(Y.shape) < share, np.nan, Y)


def rms(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_bound_equals_a_dense_one(kind, gaps):
    given = arrays(rows=8, points=3, outputs=5)
    if gaps:  # two patterns have two columns each
        given[0][[1, 4], 1:3] = given[0][0, 4] = given[0][6] = np.nan
    model, told = informed(kind, given), side_information(kind, given)[0]
    model.optimize(max_iters=1)  # away from the prior, where some gradients are 0
    assert_close(model.log_likelihood(), plain_bound(model, **told), 1e-10)
    assert_gradient_of(lambda model: plain_bound(model, **told), model, 1e-7)


def test_the_bound_of_wide_data_with_scattered_gaps_equals_a_dense_one():
    given = arrays(rows=70, points=4, outputs=40, gaps=0.1)
    model, told = informed("gplvm", given), side_information("gplvm", given)[0]
    assert_close(model.log_likelihood(), plain_bound(model, **told), 1e-10)
    assert_close(model.gradient, informed("gplvm", given, backend="numpy").gradient, 1e-10)


def test_noise_by_column_and_row_gives_the_exact_gp():
    Y, X, _, new, _ = arrays(rows=12)
    Y[3, 0], kernel, noise, scale = np.nan, ps.RBF(1.2, 0.7), [0.1, 0.2, 0.03, 1], np.arange(1, 13)
    options = {"noise_variance": noise, "per_column_noise": True, "noise_scale": scale}
    model, exact = SparseGPRegression(X, Y, kernel, X, jitter=0, **options), 0.0
    mean, variance = model.predict(new)
    for column, y in enumerate(Y.T):
        seen = ~np.isnan(y)
        covariance = kernel.K(X[seen]) + np.diag(noise[column] * scale[seen])
        exact += stats.multivariate_normal(cov=covariance).logpdf(y[seen])
        gain = np.linalg.solve(covariance, across := kernel.K(X[seen], new))
        assert_close(mean[:, column], gain.T @ y[seen], 1e-8)
        assert_close(variance[:, column], 1.2 - (gain * across).sum(0) + noise[column], 1e-8)
    assert_close(model.log_likelihood(), exact, 1e-9)


def test_all_columns_share_one_eigendecomposition(monkeypatch):
    model, eigh, shapes = informed("gplvm", arrays(outputs=50)), np.linalg.eigh, []
    monkeypatch.setattr(np.linalg, "eigh", lambda A: shapes.append(A.shape) or eigh(A))
    model.trigger_update()
    assert shapes == [(1, 5, 5)]


def test_a_new_row_maximises_its_own_part_of_the_bound():
    model, row = informed("gplvm", arrays(gaps=0.1)), np.array([0.5, np.nan, -0.3, 0.2])
    prior, noise = ps.Gaussian([[0.4, -1.0]], [0.3, 2.0]), 0.5 * model.likelihood.variance.values
    found = model.infer_newX(row, [[0.7]], prior, noise_scale=0.5)

    def loss(x):
        q = ps.Gaussian([x[:2]], np.exp(x[2:]))
        mean, variance = model.predict(q, [[0.7]], include_noise=False)
        log_prior = -((q.mean - prior.mean) ** 2 + q.variance) / prior.variance / 2
        return np.nansum(((row - mean) ** 2 + variance) / noise / 2) - np.sum(log_prior + x[2:] / 2)

    x = np.r_[found.mean[0], np.log(found.variance[0])]
    assert_close(optimize.minimize(loss, x + 0.05).x, x, 1e-4)


@each_optimizer
@pytest.mark.parametrize("model_class", [BayesianGPLVM, SSGPLVM])
def test_capture_times_as_a_prior_give_pseudotime(model_class, how):
    rng = np.random.default_rng(0)
    time = rng.uniform(10, 16, 200)
    captured = 2 * np.round(time / 2)
    Y = with_gaps(curves(time, 8, rng) + 0.1 * rng.normal(size=(200, 8)), rng)
    sure = {"binary_prob": 0.999, "pi": 0.99} if model_class is SSGPLVM else {}
    model = model_class(Y, 1, 12, X_prior=ps.Gaussian(captured[:, None], 0.4), seed=0, **sure)
    np.testing.assert_array_equal(model.X.mean[:, 0], captured)
    model.optimize(**how)
    found = model.X.mean.values[:, 0]  # whose scale only the prior can tell
    assert stats.spearmanr(found, time)[0] > 0.995 > 0.97 > stats.spearmanr(captured, time)[0]
    assert abs(found.mean() - time.mean()) < 0.1


@pytest.mark.slow
@each_optimizer
def test_the_latent_space_comes_out_free_of_a_batch(how):
    rng = np.random.default_rng(0)
    t, batch, shift = rng.uniform(-1.5, 1.5, 200), rng.integers(2, size=200), rng.normal(size=8)
    Y = with_gaps(curves(t, 8, rng) + np.outer(batch, shift) + rng.normal(0, 0.1, (200, 8)), rng)
    plain, model = (BayesianGPLVM(Y, 2, 15, covariates=each, seed=0) for each in (None, batch))
    plain.optimize(**how), model.optimize(**how)
    assert abs(np.corrcoef(batch, plain.X.mean.values.T)[0, 1:]).max() > 0.8
    assert (model.X.mean.shape, model.Z.shape) == ((200, 2), (15, 3))
    strongest = model.X.mean.values[:, model.relevance().argmax()]
    assert abs(np.corrcoef(batch, model.X.mean.values.T)[0, 1:]).max() < 0.2
    assert abs(stats.spearmanr(t, strongest)[0]) > 0.98
    means = model.predict(np.zeros((2, 2)), [0, 1])[0]
    np.testing.assert_allclose(means[1] - means[0], shift, atol=0.07)
    placed = model.infer_newX(Y + np.outer(1 - 2 * batch, shift), 1 - batch)
    assert np.corrcoef(placed.mean[:, model.relevance().argmax()], strongest)[0, 1] > 0.99


@each_optimizer
def test_each_columns_noise_is_recovered_through_known_row_scales(how):
    rng = np.random.default_rng(0)
    noise, scale = np.geomspace(0.003, 0.1, 10), rng.choice([0.5, 1, 8], 400)
    Y = curves(rng.uniform(-1.5, 1.5, 400), 10, rng)
    Y = with_gaps(Y + np.sqrt(np.outer(scale, noise)) * rng.normal(size=Y.shape), rng)
    model = BayesianGPLVM(Y, 1, per_column_noise=True, noise_scale=scale, seed=0)
    model.optimize(**how)
    np.testing.assert_allclose(model.likelihood.variance, noise, rtol=0.3)


@pytest.mark.slow
@each_optimizer
def test_inferred_inputs_give_the_best_function(how):
    rng = np.random.default_rng(0)
    true, grid = rng.uniform(-2, 2, (500, 1)), np.linspace(-1.8, 1.8, 100)[:, None]
    X, Y = rng.normal(true, 0.3), rng.normal(np.sin(2 * true) + np.tanh(4 * true), 0.1)
    errors = []
    for options in {"X_variance": 0.09}, {}, {"X_variance": 0.09, "infer_X": True}:
        model = SparseGPRegression(X, Y, num_inducing=20, seed=0, **options)
        model.optimize(**how)
        errors.append(rms(model.predict(grid)[0] - np.sin(2 * grid) - np.tanh(4 * grid)))
    assert errors[2] < errors[1] < errors[0]
    assert rms(model.X.mean.values - true) < 0.9 * rms(X - true)


@pytest.mark.parametrize("optimizer", ["lbfgsb", "minibatch", "restarts"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_entry_whose_prior_has_no_variance_stays_as_it_is(kind, optimizer, tmp_path):
    given = arrays(gaps=0.1)
    X, variance = given[1:3]
    variance[::3, 0] = variance[:, 1] = 0
    prior = ps.Gaussian(X, variance)
    model = build(
        kind, given, **({"infer_X": True} if kind == "regression" else {"X_prior": prior})
    )
    if optimizer == "restarts":
        model.optimize_restarts(3, verbose=False, max_iters=3)
    else:
        model.optimize(optimizer, max_iters=5)
    np.testing.assert_array_equal(model.X.mean.values == X, variance == 0)
    assert_close(model.log_likelihood(), plain_bound(model, X_prior=prior), 1e-9)
    with pytest.raises(ValueError, match=r"X\[0, 0\] has a prior with no variance"):
        model.X.mean[0, 0] = 5


@pytest.mark.parametrize("optimizer", ["lbfgsb", "minibatch"])
def test_the_units_of_the_side_information_do_not_matter(optimizer):
    Y, X, variance, *_ = arrays(rows=60, gaps=0.1)
    found = []
    for unit in 1, 1e4:
        prior = ps.Gaussian((X[:, :1] + 7) * unit, variance[:, :1] * unit**2)
        known = {"covariates": X[:, 1] / unit, "noise_scale": variance[:, 1] * unit}
        model = BayesianGPLVM(Y, 1, X_prior=prior, per_column_noise=True, seed=0, **known)
        model.optimize(optimizer, max_iters=4)
        found.append([model.log_likelihood(), *model.relevance(standardized=True)])
    np.testing.assert_allclose(*found, rtol=1e-5)


def test_standardized_relevance_follows_the_effect_and_not_the_units():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(200, 2)) * [1000, 0.001], columns=["strong", "weak"])
    y = np.sin(X.strong / 1000) + 0.2 * np.sin(X.weak * 1000) + 0.02 * rng.normal(size=200)
    model, unitless = (SparseGPRegression(each, y, seed=0) for each in (X, X / X.std(ddof=0)))
    model.optimize(max_iters=12), unitless.optimize(max_iters=12)
    assert (model.relevance().argmax(), unitless.relevance().argmax()) == (1, 0)
    assert_close(model.relevance(standardized=True), unitless.relevance(), 1e-3)
    axes = model.plot_relevance(pytest.importorskip("matplotlib.figure").Figure().subplots())
    assert_close([bar.get_height() for bar in axes.patches], unitless.relevance(), 1e-3)
    assert [label.get_text() for label in axes.get_xticklabels()] == ["strong", "weak"]


def test_frames_of_covariates_give_what_arrays_give():
    Y, X, *_ = arrays(gaps=0.1)
    frame = pd.get_dummies(pd.Series([*"abc"] * 10)).assign(age=pd.array(range(30), "Int64"))
    named, plain = (BayesianGPLVM(Y, 2, covariates=c, seed=0) for c in (frame, frame.values * 1.0))
    assert named.log_likelihood() == plain.log_likelihood()
    assert_close(named.predict(X, frame.iloc[:, ::-1]), plain.predict(X, frame.values * 1.0), 0)
    assert_close(named.impute(Y[0], frame.iloc[0, ::-1]), plain.impute(Y[:1], [[1, 0, 0, 0]]), 0)


ONES = np.ones(30)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"X_prior": np.zeros((30, 2))}, TypeError, r"expected psistats.Gaussian\(mean"),
        ({"X_prior": ps.Gaussian(np.zeros((29, 2)), 1)}, ValueError, r"X_prior has shape \(29, 2"),
        ({"covariates": ONES[1:]}, ValueError, "covariates has shape .* N = 30"),
        ({"covariates": ONES * np.nan}, ValueError, r"covariates\[0, 0\] is nan"),
        ({"covariates": pd.Series(ONES, dtype="category")}, TypeError, "get_dummies"),
        ({"covariates": pd.Series([*"abc"] * 10, dtype="string")}, TypeError, "get_dummies"),
        ({"covariates": np.array([*"abc"] * 10)}, TypeError, "get_dummies"),
        ({"covariates": 2000 + np.arange(30) % 2}, ValueError, "Subtract its mean"),
        ({"covariates": ONES, "Z": np.zeros((3, 2))}, ValueError, "Z has shape"),
        ({"noise_scale": 0 * ONES}, ValueError, r"noise_scale\[0\] is 0"),
        ({"noise_scale": ONES[1:]}, ValueError, "noise_scale has shape"),
        ({"noise_variance": [1, 2, 3, 4]}, ValueError, "pass per_column_noise=True"),
        ({"noise_variance": [1, 2], "per_column_noise": True}, ValueError, "noise_variance has sh"),
        ({"Y": np.c_[ONES, ONES.cumsum()], "per_column_noise": True}, ValueError, "0 of Y is con"),
    ],
)
def test_bad_side_information_is_named(options, error, message):
    with pytest.raises(error, match=message):
        BayesianGPLVM(**{"Y": arrays()[0], "input_dim": 2, **options})


def test_covariates_are_needed_exactly_where_the_model_has_them():
    Y, X, *_ = arrays()
    for method, first in ("predict", X), ("infer_newX", Y), ("impute", Y):
        with pytest.raises(ValueError, match="the model has covariates"):
            getattr(informed("gplvm"), method)(first)
        with pytest.raises(ValueError, match="built without covariates"):
            getattr(build("gplvm"), method)(first, ONES)
    with pytest.raises(ValueError, match="infer_X needs X_variance"):
        SparseGPRegression(X, Y, infer_X=True)
