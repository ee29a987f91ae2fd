"""The models with mixtures, periodic kernels and GPy's kernels."""

import GPy
import numpy as np
import pytest

import psistats as ps
from psistats.covariances.base import Leaf
from psistats.models import BayesianGPLVM, SparseGPRegression, load
from tests.models.dense import assert_gradient_of, plain_bound
from tests.models.problems import KINDS, assert_close, build

K = GPy.kern
KERNELS = {
    "ours": ps.Matern52(1.2, [1.0, 1.5])
    + ps.RatQuad(0.5, 1.2, 3.3, [1])
    + ps.StdPeriodic(0.4, 5.0),
    "gpy": K.OU(1, active_dims=[1]) * K.Bias(2)
    + K.StdPeriodic(1, period=5.0)
    + K.RBF(2, inv_l=True),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", KERNELS)
def test_bound_gradients_and_saving(name, kind, tmp_path):
    model = build(kind, kernel=KERNELS[name])
    assert_close(model.kern.to_kernel().K(model.Z), KERNELS[name].K(model.Z.values), 1e-7)
    assert_close(model.log_likelihood(), plain_bound(model), 1e-4)  # whose Kuu is exact
    assert_gradient_of(lambda each: each.log_likelihood(), model, 1e-5)
    assert model.relevance().min() > 0
    model.save(tmp_path / "model")
    assert load(tmp_path / "model").log_likelihood() == model.log_likelihood()


def test_certain_inputs_need_no_mixture():
    X, kern = np.linspace(0, 3, 8)[:, None], ps.Matern32()
    model = SparseGPRegression(X, np.sin(X), kern, X, noise_variance=0.1, jitter=0)
    expected = kern.K(X + 0.1, X) @ np.linalg.solve(kern.K(X) + 0.1 * np.eye(8), np.sin(X))
    assert_close(model.predict(X + 0.1)[0], expected, 1e-11)


def smooth_data():
    """So little noise draws a fit to long lengthscales, where a mixture is the least like it."""
    rng = np.random.default_rng(0)
    Y = np.sin(rng.normal(size=(40, 1)) @ rng.normal(size=(1, 6)) / 2)
    return Y - Y.mean(axis=0) + 0.02 * rng.normal(size=Y.shape)


@pytest.mark.slow
def test_our_fit_cannot_climb_the_mixtures_error(tmp_path):
    model = BayesianGPLVM(smooth_data(), 1, 10, ps.Matern52(), seed=0)
    model.optimize(max_iters=150)
    model.save(tmp_path / "model")
    finer = load(tmp_path / "model", ps.PSICOMP(tolerance=1e-8))
    assert model.kern.variance[0] > 1e3 * model.likelihood.variance[0]
    assert 0 < abs(finer.log_likelihood() - model.log_likelihood()) < 0.2


@pytest.mark.slow
def test_gpys_fit_cannot_climb_the_mixtures_error():
    np.random.seed(0)
    model = GPy.models.BayesianGPLVM(smooth_data(), 1, kernel=ps.accelerate(K.Matern52(1)))
    model.likelihood.variance = 1e-3
    ps.accelerate(model).optimize(max_iters=300)
    before = model.objective_function()
    model.kern.psicomp = ps.PSICOMP(tolerance=1e-8)
    model.kern.cache.reset()
    model.parameters_changed()
    assert model.kern.variance[0] > 1e3 * model.likelihood.variance[0]
    assert 0 < abs(model.objective_function() - before) < 0.2


class Dot(Leaf):
    """A user's own linear kernel, with only the methods that the manual asks for."""

    parameter_table = ps.Linear.parameter_table
    covariance, covariance_vjp = ps.Linear.covariance, ps.Linear.covariance_vjp
    diagonal, diagonal_vjp = ps.Linear.diagonal, ps.Linear.diagonal_vjp


@pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
def test_a_kernel_of_ones_own_has_a_relevance():
    model = build("regression", kernel=Dot(variances=[0.25, 9.0]))
    assert_close(model.relevance(), [0.5, 3.0], 1e-6)
