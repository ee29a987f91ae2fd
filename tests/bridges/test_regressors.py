"""Prediction from scikit-learn's models, against their own predictions."""

import warnings

import numpy as np
import pytest

import psistats as ps
from tests.cases import random_case
from tests.oracles import assert_all_close, assert_close, finite_differences
from tests.prediction.moments import ALL, adjoint, assert_as_promised, integrated, objective_of

sk = pytest.importorskip("sklearn.gaussian_process", reason="scikit-learn is not installed")
K = sk.kernels
pytestmark = pytest.mark.filterwarnings("ignore:.*no closed-form:psistats.ApproximationWarning")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(25, 2))
Y = [5, -200] + [3, 40] * np.sin(X @ RNG.normal(size=(2, 2)))
Q = random_case(ps.backends.Form.FULL_GAUSSIAN, 2, columns=2)[1]


class Own:
    """A regressor's own means and variances."""

    def __init__(self, model):
        self.model = model

    def predict(self, points):
        mean, deviation = self.model.predict(points, return_std=True)
        return mean.reshape(len(points), -1), deviation.reshape(len(points), -1) ** 2


def fit(kernel, X=X, Y=Y, alpha=0.01, **options):
    return sk.GaussianProcessRegressor(kernel, alpha=alpha, optimizer=None, **options).fit(X, Y)


KERNELS = {
    "default": (None, 1e-9),
    "usual": (2.0 * K.RBF([1.0, 2.0]) + K.WhiteKernel(0.1), 1e-9),
    "dot": (K.DotProduct(0.5) * 0.3 + K.RBF(1.5) + 0.7, 1e-9),
    "white inside": (2.0 * (K.RBF() + K.WhiteKernel(0.1)), 1e-9),
    "square": (K.DotProduct() ** 2, 1e-9),
    "infinite nu": (K.Matern([1.0, 2.0], nu=np.inf), 1e-9),
    **{f"nu={nu}": (K.Matern(2.0, nu=nu), 1e-3) for nu in (1.5, 2.5, 3.7)},
    **{f"nu={nu}": (K.Matern(2.0, nu=nu), 1e-2) for nu in (0.5, 0.8)},
}


@pytest.mark.parametrize("name", KERNELS)
def test_moments_match_the_regressors_own_predictions(name):
    kernel, tolerance = KERNELS[name]
    if name == "nu=0.8":  # its cusp leaves quadrature 0.4% off, which the check puts just above 1%
        warnings.filterwarnings("ignore", ".*may be off by", ps.ApproximationWarning)
    models = [fit(kernel, normalize_y=True), fit(kernel, X[:9], Y[:9, 0], np.linspace(0.1, 1, 9))]
    own, certain = list(map(Own, models)), ps.Gaussian(np.r_[X[:2], Q.mean], 0)
    assert_all_close(ps.predict(models, Q, **ALL), integrated(own, Q, 60), tolerance)
    assert_all_close(ps.predict(models, certain)[:2], integrated(own, certain, 1)[:2], 1e-10)


@pytest.mark.parametrize("name", ["usual", "nu=3.7"])
def test_the_adjoint_undoes_the_normalisation(name):
    model, psicomp = fit(KERNELS[name][0], normalize_y=True), ps.PSICOMP(nodes=25)
    objective, upstream = objective_of(model, Q, psicomp)
    found = adjoint(model, Q, psicomp, upstream)
    assert_close(found.mean, finite_differences(objective, Q.mean), 1e-7)
    assert_close(found.variance, finite_differences(objective, Q.covariance, 1e-4, True), 1e-6)


def test_white_terms_are_the_noise_and_a_new_fit_is_seen():
    model = fit(K.RBF() + K.WhiteKernel(0.1), normalize_y=True)
    for outputs in Y, 2 * Y[::-1]:
        model.fit(X, outputs)
        noisy, latent = (ps.predict(model, Q, include_noise=each) for each in (True, False))
        assert_close(noisy.variance - latent.variance, [0.1 * outputs.var(axis=0)] * 2, 1e-12)
        assert_close(noisy.mean, integrated([Own(model)], Q).mean, 1e-9)


def test_the_default_alpha_is_a_low_noise():
    x = np.linspace(-3, 3, 30)[:, None]
    model, q = fit(None, x, np.sin(x), 1e-10), ps.Gaussian(x[:-1] + 0.1, 1e-10)
    assert_as_promised(ps.predict(model, q).variance, integrated([Own(model)], q).variance, 1)


def test_what_is_refused():
    frame = pytest.importorskip("pandas").DataFrame

    class Clipped(sk.GaussianProcessRegressor):
        def predict(self, X):
            return super().predict(X).clip(0)

    named, swapped = (fit(None, frame(X, columns=list(names))) for names in ("ab", "ba"))
    for gp, q, message in [
        (sk.GaussianProcessRegressor(), Q, "not fitted"),
        (fit(K.RationalQuadratic()), Q, "RationalQuadratic kernel"),
        (fit(K.RBF() ** 0.5), Q, "whole powers"),
        (Clipped().fit(X, Y), Q, "overrides predict"),
        (swapped, ps.Gaussian(frame(X, columns=list("ab")), 0.1), "same order"),
        ([named, swapped], Q, r"gp\[0\] has the columns 'a', 'b', and gp\[1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            ps.predict(gp, q)
