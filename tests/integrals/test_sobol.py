"""Sobol's indices, against their definition on a grid, and against those of Ishigami's function."""

import pickle
import re

import GPy
import numpy as np
import pandas as pd
import pytest
from scipy.stats import qmc
from sklearn.exceptions import NotFittedError
from sklearn.gaussian_process import GaussianProcessRegressor

import psistats as ps
from psistats.integrals import decomposition
from psistats.sklearn import GPLVM
from tests.oracles import assert_all_close, grid
from tests.prediction.moments import Exact
from tests.prediction.random_gps import KINDS, random_gp

RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (30, 3))
Y = np.c_[np.sin(X[:, 0]) * X[:, 1] + X[:, 2], np.cos(X.sum(axis=1))]
BOX = ps.Uniform([[-2, -1, 0]], [2, 1.5, 0.5])
FORMS = {
    "uniform": BOX,
    "gaussian": ps.Gaussian([[0.3, 0, 1]], [0.3, 0.5, 0]),
    "spike and slab": ps.SpikeAndSlab([[0.3, 1, -1]], 0.2, [0.3, 0.9, 1]),
}
KERNELS = {
    "rbf": ps.RBF(1.3, [1.0, 2.0, 1.5]),
    "sum": ps.RBF(0.5, 1.5)
    + ps.RBF(0.4, 1.2, [1])
    + ps.Linear([0.2, 0.5, 1])
    + ps.Bias()
    + ps.White(0.1),
    "product": (ps.RBF(0.7, 1.3) + ps.Bias()) * ps.Linear(0.3, [0, 1]) * ps.Linear(),
    "periodic": ps.StdPeriodic(1.0, 6.0, 1.5, [0, 2]) * ps.RBF(1.0, 2.0),
}


def by_definition(model, q, degree=30):
    points, weights = grid(q._rows(), 0, degree)
    columns = points.shape[1]
    shape = (round(len(points) ** (1 / columns)),) * columns
    values, weights = model.predict(points)[0].reshape(*shape, -1), weights.reshape(*shape, 1)
    every = tuple(range(columns))

    def mean_over(axes, array):
        chances = weights.sum(tuple(set(every) - set(axes)), keepdims=True)
        return (chances * array).sum(axes, keepdims=True)

    def mean_square(array):
        return mean_over(every, array**2).ravel()

    centred = values - mean_over(every, values)
    first = [mean_square(mean_over(every[:q] + every[q + 1 :], centred)) for q in every]
    total = [mean_square(centred - mean_over((q,), centred)) for q in every]
    return first / mean_square(centred), total / mean_square(centred), mean_square(centred)


@pytest.mark.parametrize("way", ["quadratic forms", "norms"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_against_the_definition(kernel, form, way, monkeypatch):
    monkeypatch.setattr(decomposition, "_ENOUGH", -1 if way == "norms" else np.inf)
    model = Exact(KERNELS[kernel], X, Y, 0.05, (np.arange(6).reshape(3, 2) / 9, 100.0))
    assert_all_close(
        ps.sobol_indices(model.gp, FORMS[form]), by_definition(model, FORMS[form]), 1e-9
    )


@pytest.mark.parametrize("kern", [ps.Matern52(1.0, 2.0), ps.RatQuad(1.0, 2.0)])
@pytest.mark.parametrize("noise", [0.05, 1e-10])
@pytest.mark.parametrize("form", ["uniform", "gaussian"])
def test_mixtures(kern, noise, form):
    model = Exact(kern, X, Y, noise)
    assert_all_close(
        ps.sobol_indices(model.gp, FORMS[form]), by_definition(model, FORMS[form]), 2e-4
    )


def test_ishigami_at_a_noise_of_1e_10():
    points = np.pi * (2 * qmc.Sobol(3, seed=0).random(512) - 1)
    x, y, z = points.T
    values = (np.sin(x) * (1 + 0.1 * z**4) + 7 * np.sin(y) ** 2)[:, None]
    model, q = (
        Exact(ps.RBF(1e3, [3.0, 2.0, 6.0]), points, values, 1e-10),
        ps.Uniform([[-np.pi] * 3], np.pi),
    )
    found, expected = ps.sobol_indices(model.gp, q), by_definition(model, q)
    assert_all_close(found, expected, 1e-6)
    np.testing.assert_allclose(found.first[:, 0], [0.3139, 0.4424, 0], atol=1e-3)
    np.testing.assert_allclose(found.total[:, 0], [0.5576, 0.4424, 0.2437], atol=1e-3)
    np.testing.assert_allclose(found.variance, 13.8446, rtol=2e-3)


def test_huge_weights_take_the_norms_or_give_a_warning(monkeypatch):
    points = RNG.uniform(-2, 2, (150, 2))
    model, q = (
        Exact(ps.RBF(1.0, 3.0), points, np.abs(points[:, :1] * points[:, 1:]), 1e-10),
        ps.Uniform([[-2, -2]], 2),
    )
    assert np.abs(model.weights).max() > 1e8
    assert_all_close(ps.sobol_indices(model.gp, q), by_definition(model, q), 1e-5)
    monkeypatch.setattr(decomposition, "_MOST_WORK", 0)
    with pytest.warns(ps.ApproximationWarning, match="by sampling, because the GP has too little"):
        sampled = ps.sobol_indices(model.gp, q)
    assert_all_close(sampled, by_definition(model, q), 1e-2)


def test_weights_that_cancel_in_a_linear_kernel_warn():
    unit = np.random.default_rng(1).uniform(0, 1, (40, 2))
    curved, box = np.sin(6 * unit[:, :1]) + unit[:, 1:] ** 2, ps.Uniform([[0, 0]], 100)
    gp = ps.Posterior.from_data(ps.Linear() + ps.Bias(), 100 * unit, curved, 1e-10)
    line = np.linalg.lstsq(np.c_[unit, np.ones(40)], curved[:, 0], rcond=None)[0]
    with pytest.warns(ps.ApproximationWarning) as caught:
        first, mean = ps.sobol_indices(gp, box).first, ps.integrate(gp, box).mean
    ours = [each for each in caught if each.category is ps.ApproximationWarning]
    stated = [float(re.findall(r"about ([\d.e-]+\d)", str(each.message))[-1]) for each in ours]
    assert abs(first[0, 0] - line[0] ** 2 / np.sum(line[:2] ** 2)) < stated[0] < 0.5
    assert abs(mean.item() - line @ [0.5, 0.5, 1]) < stated[1] < 0.5


def test_a_box_takes_its_names_from_either_end():
    gp = GaussianProcessRegressor().fit(pd.DataFrame(X, columns=list("abc")), Y)
    with pytest.raises(ValueError, match="'b', 'a'"):
        ps.integrate(gp, ps.Uniform([[0, 0, 0]], pd.DataFrame([[1, 2, 3]], columns=list("bac"))))


@pytest.mark.parametrize("kind", KINDS)
def test_every_gp_that_predict_reads_and_lists(kind):
    gp, reference = random_gp(kind, "RBF * RBF + Linear", 3, np.random.default_rng(1))
    expected = [np.hstack([each, each]) for each in by_definition(reference, BOX, 12)]
    assert_all_close(ps.sobol_indices([gp, gp], BOX), expected, 1e-7)


@pytest.mark.parametrize("form", FORMS)
def test_other_kernels_are_sampled_with_a_warning_that_bounds_the_error(form):
    model = GPy.models.GPRegression(X, 3 * Y, GPy.kern.MLP(3), normalizer=True, noise_var=0.01)
    with pytest.warns(ps.ApproximationWarning, match="by sampling, because MLP") as caught:
        found = ps.sobol_indices(model, FORMS[form])
    stated = float(
        str(caught.pop(ps.ApproximationWarning).message).split("by about ")[1].split(";")[0]
    )
    expected = by_definition(model, FORMS[form])
    assert np.abs(np.subtract(found[:2], expected[:2])).max() < stated < 0.02


def test_wide_narrow_and_certain_inputs():
    model = Exact(ps.RBF(), X[:, :1], Y, 0.05)
    wide, near = (ps.sobol_indices(model.gp, ps.Uniform([[-x]], x)) for x in (1e9, 20))
    squares = near.variance + ps.integrate(model.gp, ps.Uniform([[-20]], 20)).mean[0] ** 2
    np.testing.assert_allclose(wide.variance * 1e9, squares * 20, rtol=1e-7)
    gp = ps.Posterior.from_data(ps.RBF(), X, Y, 0.05)
    narrow = ps.Gaussian(X[:1], 1e-14)
    slopes = ps.predict(gp, narrow, input_output_covariance=True).input_output_covariance[0]
    np.testing.assert_allclose(
        ps.sobol_indices(gp, narrow).total, slopes**2 / np.sum(slopes**2, 0), atol=1e-7
    )
    for each, q in (
        (gp, ps.Gaussian(X[:1], 0.0)),
        (ps.Posterior.from_data(ps.Bias(), X, Y, 0.1), BOX),
    ):
        assert not any(np.any(array) for array in ps.sobol_indices(each, q))


def test_correlated_inputs_and_several_rows_are_refused():
    gp = ps.Posterior.from_data(ps.RBF(), X, Y, 0.05)
    independent = ps.sobol_indices(gp, ps.FullGaussian(X[:1], np.eye(3)))
    assert_all_close(independent, ps.sobol_indices(gp, ps.Gaussian(X[:1], 1.0)), 0)
    with pytest.raises(
        ValueError, match="the inputs are correlated, so the variance has no unique"
    ):
        ps.sobol_indices(gp, ps.FullGaussian(X[:1], np.eye(3) + 0.1))
    with pytest.raises(ValueError, match="q has N = 2 rows; expected one"):
        ps.sobol_indices(gp, ps.Gaussian(X[:2], 1.0))


@pytest.mark.filterwarnings("ignore:the features")
def test_feature_importances_say_which_source_drives_which_feature():
    from matplotlib.figure import Figure

    rng = np.random.default_rng(3)
    a, b, batch = rng.normal(size=(3, 150))
    columns = {
        "a": 2 * a,
        "a2": 2 * np.tanh(a),
        "b": b,
        "b2": -b,
        "batch": 2 * batch,
        "noise": 0 * a,
    }
    frame = pd.DataFrame(columns) + 0.1 * rng.normal(size=(150, 6))
    frame["empty"] = np.nan
    estimator = GPLVM(3, init="pca", random_state=0)
    with pytest.raises(NotFittedError):
        _ = estimator.feature_importances_
    estimator.fit(frame, covariates=batch[:, None])
    assert estimator._importances is None
    shares = estimator.feature_importances_
    of_a, of_b = (
        np.abs(np.corrcoef(each, estimator.embedding_.T)[0, 1:]).argmax() for each in (a, b)
    )
    assert shares.shape == (3, 7)
    assert min(*shares[of_a, :2], *shares[of_b, 2:4]) > 0.8
    assert shares[:, 4:6].max() < 0.1
    assert np.all(shares[:, :6].sum(axis=0) <= 1)
    assert np.isnan(shares[:, 6]).all()
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(estimator)).feature_importances_, shares, atol=1e-9
    )
    ax = estimator.plot_feature_importances(4, Figure().subplots())
    assert {label.get_text() for label in ax.get_yticklabels()} == {"a", "a2", "b", "b2"}
    assert estimator.set_params(max_iter=2).fit(
        frame[["a", "b", "a2"]]
    ).feature_importances_.shape == (3, 3)
