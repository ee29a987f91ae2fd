"""Where fits begin."""

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import pdist
from sklearn.datasets import make_blobs, make_swiss_roll
from sklearn.manifold import trustworthiness

import psistats as ps
from psistats.models import SSGPLVM, BayesianGPLVM, SparseGPRegression
from psistats.models.starts import neighbours
from tests.models.problems import arrays, assert_close


def test_isomap_unrolls_a_sheet():
    X, angle = make_swiss_roll(900, random_state=1)
    flat = np.c_[(angle * np.hypot(1, angle) + np.arcsinh(angle)) / 2, X[:, 1]]
    found = neighbours.isomap(X, 2)
    assert abs(stats.spearmanr(found[:, 0], angle)[0]) > 0.999
    assert abs(stats.spearmanr(found[:, 1], flat[:, 1])[0]) > 0.95


@pytest.mark.parametrize(("method", "least"), [(neighbours.isomap, 0.85), (neighbours.tsne, 0.97)])
def test_clusters_that_do_not_touch_stay_apart(method, least):
    X = make_blobs(400, 10, centers=12, random_state=0)[0]
    assert trustworthiness(X, method(X, 2)) > least


def test_the_mesh_gives_the_repulsion_of_all_pairs():
    places = np.random.default_rng(0).normal(0, 2, (300, 2))
    gaps = (places @ [1, 1j])[:, None] - places @ [1, 1j]
    total = 2 * np.sum(1 / (1 + pdist(places, "sqeuclidean")))
    expected = np.sum(gaps / (1 + abs(gaps) ** 2) ** 2, axis=1) / total
    error = neighbours._repulsion(places @ [1, 1j]) - expected
    assert np.linalg.norm(error) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("init", [None, "auto"])
def test_rows_that_lack_a_block_of_columns_start_among_their_like(seed, init):
    rng = np.random.default_rng(seed)
    t = rng.uniform(-2, 2, 200)
    truth = np.sin(t[:, None] * np.linspace(0.6, 1.6, 16) + np.arange(16))
    Y = truth + rng.normal(0, 0.05, truth.shape)
    Y[:50, :8] = Y[50:100, 8:] = np.nan
    model = BayesianGPLVM(Y, 1, 15, seed=seed, init=init)
    model.optimize(tol=1e-3)
    assert abs(stats.spearmanr(model.X.mean.values[:, 0], t)[0]) > 0.999
    assert np.std((model.impute(Y)[0] - truth)[np.isnan(Y)]) < 0.04


def rippled(seed, columns=1, frequency=50):
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(400, columns))
    truth = 20 * (X[:, :1] - 0.5) ** 2 + 0.5 * np.sin(frequency * X[:, :1])
    return X[:200], rng.normal(truth[:200], 0.02), X[200:], truth[200:]


@pytest.mark.parametrize(("seed", "columns", "frequency"), [(0, 1, 50), (1, 1, 80), (2, 3, 40)])
@pytest.mark.parametrize("is_plain", [True, False])
def test_a_regression_finds_fine_structure(seed, columns, frequency, is_plain):
    X, Y, new, truth = rippled(seed, columns, frequency)
    options = {}
    if not is_plain:
        Y, options = np.c_[Y, -Y], {"noise_scale": np.linspace(0.5, 2, 200), "X_variance": 1e-9}
        Y[::3, 0] = Y[1::3, 1] = np.nan
    model = SparseGPRegression(1e3 * X + 1e6, Y, num_inducing=50, seed=seed, **options)
    model.optimize(tol=1e-4)
    assert np.median(np.abs(model.predict(1e3 * new + 1e6)[0][:, :1] - truth)) < 0.01


def test_restarts_reach_short_lengthscales_for_a_kernel_of_the_users_own():
    X, Y, new, truth = rippled(0)
    model = SparseGPRegression(X, Y, ps.RBF(), num_inducing=50, seed=0)
    model.optimize_restarts(6, verbose=False, tol=1e-4)
    assert model.optimization_runs[0].f_opt > 0 > -350 > -model.log_likelihood()
    assert np.std(model.predict(new)[0] - truth) < 0.02


def test_the_scan_keeps_what_the_user_gave():
    X, Y, *_ = rippled(0)
    model = SparseGPRegression(X, Y, Z=X[:40], noise_variance=0.3)
    np.testing.assert_array_equal(model.Z.values, X[:40])
    assert model.likelihood.variance[0] == 0.3
    assert model.kern.lengthscale[0] < 0.3 * X.std()


@pytest.mark.parametrize("seed", range(2))
def test_more_dimensions_do_not_fit_worse(seed):
    """A plane can hold these clusters, but so few inducing points cannot serve more dimensions."""
    Y = make_blobs(300, 8, centers=25, cluster_std=1.5, random_state=seed)[0]
    bounds = []
    for columns in 2, 8:
        model = BayesianGPLVM(Y, columns, 37, seed=seed, init="auto")
        model.optimize(tol=1e-3)
        bounds.append(model.log_likelihood() / Y.size)
    assert bounds[1] > bounds[0] - 0.02


@pytest.mark.parametrize("kind", [BayesianGPLVM, SSGPLVM])
def test_a_model_can_start_from_an_unrolled_curve(kind):
    X, along = make_swiss_roll(300, noise=0.05, random_state=0)
    models = [kind(X[:, ::2], 1, 30, seed=0, init=init) for init in (None, "auto", "auto")]
    found = [abs(stats.spearmanr(each.X.mean.values[:, 0], along)[0]) for each in models]
    assert found[0] < 0.5 < 0.99 < found[1]
    assert_close(models[1].param_array, models[2].param_array, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": "umap"}, "init is 'umap'"),
        ({"X": np.ones((30, 2))}, "cannot go with X"),
        ({"X_prior": ps.Gaussian(np.zeros((1, 2)), 1.0)}, "cannot go with X_prior"),
        ({"Y": np.ones((30, 3))}, "every column of the data is constant"),
        (
            {"Y": np.outer(range(30), [1, 2]), "covariates": range(30)},
            "explained by the covariates",
        ),
    ],
)
def test_a_bad_init_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        BayesianGPLVM(**{"Y": arrays()[0], "input_dim": 2, "init": "auto", **options})


@pytest.mark.parametrize("seed", range(2))
def test_minibatches_fit_rows_whose_noise_scales_span_decades(seed):
    rng = np.random.default_rng(seed)
    X, scale = rng.uniform(-2, 2, (6000, 1)), 10 ** rng.uniform(-2, 2, 6000)
    truth = np.sin(6 * X)
    Y = rng.normal(truth, 0.1 * np.sqrt(scale)[:, None])
    model = SparseGPRegression(X, Y, num_inducing=20, noise_scale=scale, seed=seed)
    model.optimize("minibatch", max_iters=40)
    assert model.likelihood.variance[0] == pytest.approx(0.01, rel=0.2)
    assert np.std(model.predict(X)[0] - truth) < 0.01


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("init", [None, "auto"])
def test_rows_that_are_mostly_noise_do_not_spoil_the_start(seed, init):
    rng = np.random.default_rng(seed)
    t, scale = rng.uniform(-2, 2, 300), np.repeat([1, 1, 1e4], 100)
    truth = np.sin(t[:, None] * np.linspace(0.6, 1.6, 16) + np.arange(16))
    Y = rng.normal(truth, 0.05 * np.sqrt(scale)[:, None])
    model = BayesianGPLVM(Y, 1, 15, noise_scale=scale, seed=seed, init=init)
    model.optimize(tol=1e-3)
    assert abs(stats.spearmanr(model.X.mean.values[:200, 0], t[:200])[0]) > 0.999


def test_the_pilots_leave_a_kernel_that_must_explain_the_means():
    kernel = ps.RBF() + ps.Bias(2500.0)
    model = BayesianGPLVM(arrays()[0] + 50, 2, kernel=kernel, init="pca", seed=0)
    assert model.kern.bias.variance[0] == 2500
