"""Uniform inputs, against tensor grids and against mpmath's quadrature."""

import pickle

import GPy
import mpmath
import numpy as np
import pandas as pd
import pytest

import psistats as ps
from psistats.models import BayesianGPLVM
from tests.oracles import assert_all_close, assert_close, finite_differences, integrate
from tests.prediction.moments import (
    ALL,
    Exact,
    adjoint,
    assert_as_promised,
    integrated,
    objective_of,
)

quietly = pytest.mark.filterwarnings("ignore:.*no closed-form:psistats.ApproximationWarning")
RNG = np.random.default_rng(0)
Z = RNG.normal(size=(5, 2))
LOW = np.array([[-1.0, 0.5], [0.2, -3], [1, 1], [-0.3, 2]])
HIGH = LOW + np.array([[2.0, 0.3], [0.01, 5], [0, 0], [0.7, 1e-5]])
EXACT = {
    "rbf": ps.RBF(1.3, [0.8, 2.0]),
    "linear": ps.Linear([0.5, 2.0]),
    "sum": ps.RBF(0.7, 1.1) + ps.RBF(0.4, 0.9, [1]) + ps.Linear(0.3) + ps.Bias(2.0) + ps.White(0.1),
    "product": ps.RBF(0.7, 1.1, [0]) * (ps.Linear(0.3, [1]) + ps.Bias()) + ps.RBF() * ps.RBF(2, 3),
}
OTHERS = {
    "mixture": (ps.RatQuad(1.2, [1.0, 2.0], 7.0), 2e-5),
    "quadrature": (ps.StdPeriodic(1.0, 7.0, 2.0) * ps.Linear(), 1e-9),
}
EVERY = {name: (kern, 1e-13) for name, kern in EXACT.items()} | OTHERS


def boxes():
    return ps.Uniform(LOW.copy(), HIGH.copy())


@quietly
@pytest.mark.parametrize("name", EVERY)
def test_the_statistics_match_a_grid(name):
    (kern, tolerance), q, weights = EVERY[name], boxes(), np.array([1, -2, 0.5, 3])
    _, psi1, psi2 = expected = integrate(kern, Z, q._rows())
    assert_all_close(ps.psicomputations(kern, Z, q, return_psi2_n=True), expected, tolerance)
    summed = np.tensordot(weights, psi2, 1)
    assert_close(ps.psicomputations(kern, Z, q, weights=weights).psi2, summed, tolerance)
    assert_close(ps.cross_psi2(kern, Z[:2], kern, Z, q, weights=weights), summed[:2], tolerance)
    covariance = psi2 - psi1[:, :, None] * psi1[:, None]
    assert_close(ps.psi_covariance(kern, Z, q, per_row=True), covariance, 100 * tolerance)
    plan = ps.PSICOMP("cpu").plan(kern, Z, q)
    assert (plan.exact, plan.backend) == (name in EXACT, "numpy")


@quietly
@pytest.mark.parametrize("name", EVERY)
def test_the_gradients_match_differences(name):
    kern, q, points = EVERY[name][0], ps.Uniform(LOW - 0.01, HIGH + 0.01), Z.copy()
    upstream = RNG.normal(size=4), RNG.normal(size=(4, 5)), RNG.normal(size=(5, 5))
    theta = kern.flatten(2)[1]

    def objective():
        return sum(map(np.vdot, upstream, ps.psicomputations(kern.with_theta(theta), points, q)))

    found = ps.psiDerivativecomputations(kern, *upstream, points, q)
    assert found._fields[-3:] == ("dZ", "dlow", "dhigh")
    for gradient, array in zip(
        [np.hstack(found[:-3]), *found[-3:]], [theta, points, q.low, q.high], strict=True
    ):
        assert_close(gradient, finite_differences(objective, array), 1e-6)
    only = ps.psiDerivativecomputations(kern, *upstream, points, q, wanted=["dhigh"])
    assert only.dlow is None
    assert_close(only.dhigh, found.dhigh, 1e-13)


@pytest.mark.parametrize("width", [0, 1e-12, 1e-6, 0.01, 0.06, 0.9, 1.5, 30, 1e4])
@pytest.mark.parametrize("low", [-0.4, 3.0, -17.0, 24.0])
def test_every_width_and_distance_keeps_its_digits(low, width):
    kern, points = ps.RBF() + ps.Linear(1e-300), np.array([[0.0], [0.5]])
    q, high = ps.Uniform([[low]], low + width), low + width
    with mpmath.workdps(400):

        def mean(z, y, low=low, high=high):
            """E exp(-((x - z)² + (x - y)²) / 2), or with no y only the first factor."""
            low, high, scale = (
                mpmath.mpf(low),
                mpmath.mpf(high) + mpmath.mpf(10) ** -60,
                0.5 if y is None else 1,
            )
            centre, gap, root = (z, 0, mpmath.sqrt(scale)) if y is None else ((z + y) / 2, z - y, 1)
            mass = mpmath.erfc(root * (low - centre)) - mpmath.erfc(root * (high - centre))
            return (
                mpmath.exp(-(mpmath.mpf(gap) ** 2) / 4)
                * mpmath.sqrt(mpmath.pi)
                / 2
                / root
                * mass
                / (high - low)
            )

        expected = mean(0, None), mean(0, 0.5), mean(0, 0.5) - mean(0, None) * mean(0.5, None)
        step = mpmath.mpf(10) ** -90
        slopes = [
            (mean(0, 0.5, **{end: mpmath.mpf(at) + step}) - expected[1]) / step
            for end, at in (("low", low), ("high", high))
        ]
    _, psi1, psi2 = ps.psicomputations(kern, points, q)
    found = psi1[0, 0], psi2[0, 1], ps.psi_covariance(ps.RBF(), points, q)[0, 1]
    # Rounding the ends to a centre and a width moves them, which counts for more in the tails.
    tolerance = 1e-14 * (10 + abs(low) * (abs(low) + width))
    assert_all_close(
        found[: 2 + bool(width)], list(map(float, expected))[: 2 + bool(width)], tolerance
    )
    assert width or found[2] == 0
    gradients = ps.psiDerivativecomputations(ps.RBF(), [0], [[0, 0]], [[0, 1], [0, 0]], points, q)
    assert_close(np.ravel(gradients[-2:]), np.array(slopes, float), 10 * tolerance)


@pytest.mark.parametrize("lengthscale", [1e-200, 1e-3, 1.0, 1e200])
def test_extreme_scales_stay_finite(lengthscale):
    kern, q = (
        ps.RBF(1.0, lengthscale) + ps.Linear(),
        ps.Uniform([[1e6, -1e9], [0, 0]], [[1e6, 1e9], [0, 1e-200]]),
    )
    found = ps.psicomputations(kern, Z, q)
    gradients = ps.psiDerivativecomputations(kern, *found, Z, q)
    assert all(
        np.isfinite(each).all() for each in (*found, ps.psi_covariance(kern, Z, q), *gradients[1:])
    )


def test_the_cache_tells_a_box_from_the_gaussian_with_its_moments_and_a_limit_holds():
    psicomp, q = ps.PSICOMP(memory_limit=200_000), boxes()
    twin = ps.Gaussian(*q._rows()[:2])
    found = [psicomp.psicomputations(EXACT["sum"], Z, each) for each in (twin, q)]
    assert_all_close(
        found[1], ps.psicomputations(EXACT["sum"], Z, pickle.loads(pickle.dumps(q))), 1e-14
    )
    assert np.abs(found[0].psi1 - found[1].psi1).max() > 1e-3
    assert ps.checkgrad(EXACT["sum"], Z, q)
    assert ps.psi1(GPy.kern.RBF(2), Z, ps.Uniform(LOW[:0], 9)).shape == (0, 5)


@quietly
@pytest.mark.parametrize("name", EVERY)
def test_predictions_and_their_adjoint(name):
    (kern, tolerance), q = EVERY[name], boxes()
    models = [Exact(kern, Z, np.sin(Z), 0.1, (np.eye(2), 0.5)), Exact(ps.RBF(), -Z, Z[:, :1], 0.1)]
    gps = [model.gp for model in models]
    assert_all_close(ps.predict(gps, q, **ALL), integrated(models, q), 100 * tolerance)
    q.low -= 0.01
    objective, upstream = objective_of(gps, q, None)
    found = q._rows().to_ends(*adjoint(gps, q, None, upstream)[:2])
    assert_all_close(found, [finite_differences(objective, each) for each in (q.low, q.high)], 1e-5)


@pytest.mark.parametrize("width", [1e-7, 1e-2, 3])
def test_predictions_at_low_noise(width):
    X = RNG.uniform(-2, 2, (80, 2))
    model, q = Exact(ps.RBF(1.0, 2.0), X, np.sin(X), 1e-10), ps.Uniform([[-1.5, -1]], width - 1)
    q.low[...] = q.high - width
    assert_as_promised(ps.predict(model.gp, q).variance, integrated([model], q).variance, 1.0)


def test_our_models_take_boxes_beside_covariates():
    model = BayesianGPLVM(np.sin(Z), 2, 4, covariates=Z[:, :1] ** 2)
    q = boxes()
    joined = ps.Uniform(np.c_[q.low, np.ones(4)], np.c_[q.high, np.ones(4)])
    assert_all_close(model.predict(q, np.ones((4, 1))), ps.predict(model, joined)[:2], 1e-14)


@pytest.mark.parametrize(
    ("low", "high", "message"),
    [
        ([0, 0], [1, 1], "One box is one row"),
        ([[0, 2]], [1, 1], r"high - low is -1 at \[0, 1\]"),
        ([[0, 0]], [1, np.inf], r"high\[1\] is inf"),
        ([[-1e308]], 1e308, "high - low is inf"),
        ([[0, 0]], [1, 1, 1], r"high has shape \(3,\)"),
        (
            pd.DataFrame([[0, 0]], columns=["a", "b"]),
            pd.DataFrame([[1, 1]], columns=["b", "a"]),
            "same order",
        ),
    ],
)
def test_bad_boxes_are_named(low, high, message):
    with pytest.raises(ValueError, match=message):
        ps.Uniform(low, high)
