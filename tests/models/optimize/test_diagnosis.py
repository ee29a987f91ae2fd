"""A fit that is of no use says so, and its remedy works."""

import re

import numpy as np
import pytest

import psistats as ps
from psistats.models import BayesianGPLVM, FitWarning, SparseGPRegression

pytestmark = pytest.mark.filterwarnings("error::psistats.errors.FitWarning")
RNG = np.random.default_rng(0)
X, NOISE = RNG.uniform(-3, 3, (300, 2)), RNG.normal(size=(300, 6))
WAVES = np.sin(2 * X[:, :1]) * np.cos(X[:, 1:]) + 0.1 * NOISE[:, :1]


def test_a_fit_that_takes_all_for_noise():
    Y = 1e3 * (np.sin(X[:, :1] * np.linspace(0.2, 1, 6)) + 0.05 * NOISE)
    model = BayesianGPLVM(Y, 1, kernel=ps.RBF(1e-6), noise_variance=1e7, center=True, seed=0)
    with pytest.warns(FitWarning, match="explains nothing.*optimize_restarts") as caught:
        model.optimize()
    assert [each.filename for each in caught] == [__file__]
    model.optimize_restarts(2, verbose=False, max_iters=200)
    assert model.likelihood.variance[0] < 0.02 * Y.var()


def test_restarts_on_pure_noise_say_so_once():
    with pytest.warns(FitWarning, match="explains nothing") as caught:
        SparseGPRegression(X, NOISE, seed=0).optimize_restarts(2, verbose=False)
    assert [each.category for each in caught].count(FitWarning) == 1


def test_a_weak_signal_is_not_nothing():
    model = SparseGPRegression(X[:, :1], NOISE + 0.3 * np.sin(X[:, :1]), seed=0)
    model.optimize()
    assert model.likelihood.variance[0] > 0.9 * model.Y.var(axis=0).mean()


@pytest.mark.parametrize("optimizer", ["lbfgsb", pytest.param("minibatch", marks=pytest.mark.slow)])
def test_too_few_inducing_points_for_the_function(optimizer):
    few, enough = (SparseGPRegression(X, WAVES, num_inducing=count, seed=0) for count in (15, 45))
    with pytest.warns(FitWarning, match="only 15 inducing points.*nats.*num_inducing=45"):
        few.optimize(optimizer, max_iters=500)
    enough.optimize(optimizer, max_iters=500)
    assert enough.log_likelihood() > few.log_likelihood() + 50


def test_too_few_inducing_points_for_the_dimensions_unless_the_kernel_is_linear():
    Y = np.tanh(NOISE[:, :4] @ RNG.normal(size=(4, 12)) / 2)
    with pytest.warns(FitWarning, match="a curve in each of the 4 dimensions"):
        BayesianGPLVM(Y, 4, 5, seed=0).optimize(max_iters=200)
    BayesianGPLVM(Y, 4, 5, ps.Linear(np.ones(4)), seed=0).optimize(max_iters=200)


def test_a_fit_that_has_hardly_begun_is_not_judged():
    model = SparseGPRegression(X, WAVES, num_inducing=2, seed=0)
    model.optimize(max_iters=3)
    model.optimize("minibatch", max_iters=3)
    with pytest.warns(FitWarning):
        model.optimize()


@pytest.mark.filterwarnings("ignore::psistats.models.JitterWarning")
@pytest.mark.parametrize("count", [1, 3])
def test_huge_outliers_are_named(count):
    Y = np.sin(X[:100] @ NOISE[:2])
    Y[40 : 40 + count, 1] = 1e6 / np.arange(1, count + 1)
    with pytest.warns(FitWarning, match="ruled by outliers: row 40 "):
        BayesianGPLVM(Y, 2, 20, seed=0).optimize(max_iters=120)


@pytest.mark.filterwarnings("ignore::psistats.models.JitterWarning")
@pytest.mark.parametrize("points", [10, 30])
def test_data_that_is_fitted_exactly_is_not_told_to_use_more_points(points):
    model = BayesianGPLVM(np.tile(NOISE[:7], (10, 1)), 2, points, seed=0)
    model.optimize(max_iters=300)
    assert model.likelihood.variance[0] < 1e-5


@pytest.mark.filterwarnings("error::psistats.errors.FitWarning")
def test_a_narrow_peak_that_is_fitted_well_is_no_outlier():
    x = np.linspace(0, 1, 100)[:, None]
    y = np.exp(-((x - 0.5) ** 2) / (2 * 0.015**2)) + 0.002 * NOISE[:100, :1]
    model = SparseGPRegression(x, y, ps.RBF(0.1, 0.02), Z=x, noise_variance=1e-4)
    model.Z.fix()
    model.optimize()
    assert model.likelihood.variance[0] < 1e-5


@pytest.mark.parametrize("columns", [1, 2])
def test_a_regression_that_misses_structure_asks_for_more_points(columns):
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-3, 3, (5000, columns))
    ripple = np.prod(np.sin(8 / columns**2 * inputs), axis=1)
    Y = inputs[:, 0] + rng.normal(0.15 * columns * ripple, 0.2)
    with pytest.warns(FitWarning, match="misses structure.*num_inducing=30"):
        SparseGPRegression(inputs, Y, seed=0).optimize("lbfgsb", tol=1e-3)
    SparseGPRegression(inputs, Y, num_inducing=30 * columns**2, seed=0).optimize("lbfgsb", tol=1e-3)


@pytest.mark.parametrize(
    ("column", "message"),
    [(1.0 * (NOISE[:, 0] > 0), "only 2 values"), (np.sin(X[:, 0] / 2), None)],
    ids=["binary", "copied"],
)
def test_a_column_whose_noise_collapses_is_named(column, message):
    smooth = np.sin(X[:, :1] * np.linspace(0.2, 1, 5)) + 0.2 * NOISE[:, 1:]
    Y = np.c_[smooth, column] if message else np.c_[smooth, column, column]
    model = BayesianGPLVM(Y / Y.std(axis=0), 2, 30, per_column_noise=True, seed=0)
    with pytest.warns(FitWarning) as caught:
        model.optimize(max_iters=200)
    assert re.search(
        f"column [56] of Y has collapsed.*{message or 'Unless'}", str(caught[-1].message)
    )
    BayesianGPLVM(smooth, 2, 30, per_column_noise=True, seed=0).optimize(tol=1e-4)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, f: f + rng.lognormal(size=f.shape),
        lambda rng, f: rng.poisson(np.exp(f - 1)),
        lambda rng, f: rng.random(f.shape) < 0.2 + 0.15 * f,
        lambda rng, f: rng.normal(f, 0.1) + 10 * (rng.random(f.shape) < 0.02),
    ],
    ids=["lognormal", "counts", "binary", "spikes"],
)
def test_skewed_noise_does_not_pass_for_structure(draw):
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-2, 2, (3000, 1))
    model = SparseGPRegression(inputs, draw(rng, np.sin(inputs)), num_inducing=15, seed=0)
    assert model.optimize(tol=1e-4).status.startswith("Converged")  # So it has been diagnosed.
