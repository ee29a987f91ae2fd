"""`Posterior.with_data` and `FullGaussian.from_cholesky`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import psistats as ps
from tests.prediction.moments import Exact, assert_as_promised, integrated

X = np.random.default_rng(0).uniform(-2, 2, (120, 2))
Y = np.sin(X @ [[1.0, 0.3], [0.5, -1.0]])
Q = ps.Gaussian(X[:6] / 2, 1e-3)


@pytest.mark.parametrize("noise", [1e-1, 1e-10])
def test_rows_added_one_by_one_give_the_gp_of_all_the_rows(noise, monkeypatch):
    kern, mean = ps.RBF(1.0, [2.0, 3.0]) + ps.Linear(0.1), (np.eye(2), 0.5)
    first = gp = ps.Posterior.from_data(kern, X[:20], Y[:20], noise, mean=mean)
    before, sizes, cholesky = ps.predict(first, Q), [], np.linalg.cholesky
    with monkeypatch.context() as patch:
        patch.setattr(np.linalg, "cholesky", lambda A: (sizes.append(len(A)), cholesky(A))[1])
        for rows in [slice(n, n + 1) for n in range(20, 110)] + [slice(0), slice(110, None)]:
            gp = gp.with_data(X[rows], Y[rows])
    assert max(sizes) == 10
    found = ps.predict(pickle.loads(pickle.dumps(gp)), Q)
    expected = integrated([Exact(kern, X, Y, noise, mean)], Q, 10)
    np.testing.assert_allclose(found.mean, expected.mean, atol=1e-7)
    assert_as_promised(found.variance, expected.variance, 1.0)
    np.testing.assert_array_equal(ps.predict(first, Q).variance, before.variance)


def test_the_inverse_grows_too_and_rows_may_have_their_own_noise():
    kern, noise = ps.Matern32() + ps.White(0.1), np.linspace(0.1, 0.5, 12)
    gp = ps.Posterior.from_data(kern, X[:9], Y[:9], noise[:9])
    with pytest.raises(ValueError, match="pass the new rows' noise_variance"):
        gp.with_data(X[9:12], Y[9:12])
    grown = gp.with_data(X[9:12], Y[9:12], noise[9:])
    inverse = np.linalg.inv(kern.K(X[:12]) + np.diag(noise))
    np.testing.assert_allclose(grown.woodbury_inv, inverse, atol=1e-12)
    np.testing.assert_allclose(grown.woodbury_vector, inverse @ Y[:12], atol=1e-12)
    assert grown.noise_variance == 0


def test_what_cannot_grow_says_why():
    frame = pd.DataFrame(X[:3], columns=["a", "b"])
    gp = ps.Posterior.from_data(ps.RBF(), frame, Y[:3], 0.0)
    for arguments, message in [
        ((X[:3], Y[:3]), "singular at noise_variance=0.0"),
        ((X[3], Y[3]), r"For one row pass X\[None\]"),
        ((X[3:5, :1], Y[3:5]), r"X has shape \(2, 1\)"),
        ((X[3:5], Y[3:5, :1]), r"Y has shape \(2, 1\)"),
        ((X[3:5], Y[3:5] * np.nan), r"Y\[0, 0\] is nan"),
        ((frame[["b", "a"]], Y[:3]), "Put them in the same order"),
    ]:
        with pytest.raises(ValueError, match=message):
            gp.with_data(*arguments)
    sparse = ps.Posterior.from_variational(ps.RBF(), X[:3], Y[:3], np.eye(3))
    for other in sparse, ps.Posterior(ps.RBF(), X[:3], Y[:3], np.eye(3)):
        with pytest.raises(ValueError, match="with_data needs an exact GP"):
            other.with_data(X[3:5], Y[3:5])
    gp.kern.lengthscale = 2.0
    with pytest.warns(ps.ApproximationWarning), pytest.raises(ValueError, match="was edited"):
        gp.with_data(X[3:5], Y[3:5])


@pytest.mark.parametrize("shape", [(4, 3, 1), (4, 3, 7), (3, 3), (4, 3, 0)])
def test_any_factor_gives_valid_inputs(shape):
    factor = np.random.default_rng(1).normal(size=shape) * np.array([[1e-9], [1], [1e9]])
    q = ps.FullGaussian.from_cholesky(np.zeros((4, 3)), np.asfortranarray(factor))
    expected = np.broadcast_to(np.einsum("...qr,...pr->...qp", factor, factor), (4, 3, 3))
    np.testing.assert_allclose(q.covariance, expected, rtol=1e-13)


@pytest.mark.parametrize(
    "factor", [np.ones(3), np.ones((2, 3)), np.ones((5, 3, 3)), [[np.nan]] * 3]
)
def test_a_bad_factor_is_named(factor):
    with pytest.raises(ValueError, match=r"^factor"):
        ps.FullGaussian.from_cholesky(np.zeros((4, 3)), factor)


@pytest.mark.filterwarnings("ignore:delta_grad")
def test_an_optimiser_reaches_a_singular_covariance_through_its_factor():
    gp = ps.Posterior.from_data(ps.RBF(), X[:30], Y[:30], 0.01)

    def variance(entries):
        q = ps.FullGaussian.from_cholesky(X[:1], entries.reshape(2, 2))
        return ps.predict(gp, q).variance.sum()

    found = minimize(variance, [0.3, 0.1, -0.2, 0.2], method="trust-constr", tol=1e-6)
    assert found.fun == pytest.approx(variance(np.zeros(4)), rel=1e-6)


def test_a_subclass_is_made_by_its_own_constructor():
    class Named(ps.Posterior):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.rows = len(self.Z)

    assert Named.from_data(ps.RBF(), X[:3], Y[:3], 0.1).with_data(X[3:5], Y[3:5]).rows == 5
