"""Matérn and rational quadratic kernels as mixtures of RBFs, against integrals of the kernels."""

import GPy
import numpy as np
import pytest
from scipy import integrate as scipy_integrate
from scipy import stats

import psistats as ps
from psistats.covariances.kernels import Exponential
from psistats.models import SparseGPRegression
from psistats.rows import Form
from tests.cases import evaluate, random_case
from tests.oracles import assert_all_close, assert_close, average, integrate
from tests.prediction.moments import integrated

K = GPy.kern
forms = pytest.mark.parametrize("form", list(Form), ids=lambda form: form.name.lower())
TOLERANCES = 1e-3, 1e-5, 1e-6, 1e-8
# Each with its value at a distance r, and the least tolerance that it reaches.
PROFILES = {
    "Matern52": (
        ps.Matern52,
        lambda r: (1 + 5**0.5 * r + 5 * r * r / 3) * np.exp(-(5**0.5) * r),
        0,
    ),
    "Matern32": (ps.Matern32, lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r), 0),
    "Exponential": (Exponential, lambda r: np.exp(-r), 1e-5),
    **{
        f"power {power}": (
            lambda *given, power=power: ps.RatQuad(*given, power),
            lambda r, power=power: np.exp(-power * np.log1p(r * r / 2)),
            least,
        )
        for power, least in [(0.6, 1e-6), (1.41, 0), (2.0, 0), (30.0, 0), (1e9, 0)]
    },
}


def reachable(name):
    return [each for each in TOLERANCES if each >= PROFILES[name][2]]


@pytest.mark.parametrize("name", PROFILES)
def test_the_stated_bound_holds_at_every_distance(name):
    (kind, profile, _), distances = PROFILES[name], np.r_[0, np.geomspace(1e-9, 1e9, 3000)]
    case = kind(3.0, 0.5), np.zeros((1, 1)), ps.Gaussian(0.5 * distances[:, None], 0)
    for tolerance in reachable(name):
        psicomp = ps.PSICOMP(tolerance=tolerance)
        plan, psi1 = psicomp.plan(*case), psicomp.psicomputations(*case).psi1[:, 0]
        stated = float(plan.method.split("within ")[1].split()[0])
        assert not plan.exact
        assert 0 < np.abs(psi1 / 3 - profile(distances)).max() <= stated <= tolerance


@pytest.mark.slow
@pytest.mark.parametrize("columns", [1, 2, 3, 6, 10, 20])
@pytest.mark.parametrize("name", list(PROFILES)[:5])
def test_the_tolerance_holds_when_swept(name, columns):
    """The squared distance from an isotropic input is non-central chi-squared."""
    (kind, profile, _), rng = PROFILES[name], np.random.default_rng(columns)
    Z, lengths = rng.normal(size=(1, columns)), np.array([0.1, 1.0, 10.0])[:, None]
    variances, shifts = np.tile([1e-4, 0.1, 1.0, 100.0], 2), np.repeat([0.0, 9.0], 4)
    q = ps.Gaussian(Z + np.sqrt(shifts * variances / columns)[:, None], variances[:, None] + 0 * Z)

    def integrand(radius):
        density = 2 * radius * stats.ncx2.pdf(radius**2, columns, shifts)
        values = profile(radius * np.sqrt(variances) / lengths)
        return density * np.array([values, values**2])

    breaks = [0.003, 0.03, 0.3, 3]
    expected = scipy_integrate.quad_vec(integrand, 0, 15, 1e-10, 0, points=breaks)[0]
    for tolerance in reachable(name):
        for length, psi1, psi2 in zip(lengths[:, 0], *expected, strict=True):
            found = ps.PSICOMP(tolerance=tolerance).psicomputations(kind(1.0, length), Z, q, True)
            assert np.abs(found.psi1[:, 0] - psi1).max() <= tolerance
            assert np.abs(found.psi2[:, 0, 0] - psi2).max() <= 2 * tolerance


def test_an_input_far_wider_than_the_kernel():
    psi1 = ps.psi1(ps.Matern32(1.0, 0.1), np.zeros((1, 3)), ps.Gaussian(np.zeros((1, 3)), 1.0))
    volume = 32 * np.pi / 3**1.5 * 0.1**3  # of the kernel, which the density at z multiplies
    assert_close(psi1, [[volume * (2 * np.pi) ** -1.5]], 0.04)


COMBINED = {
    "sum": ps.Matern52(1.2, [1.5, 2.0]) + ps.RatQuad(0.5, 2.0, 3.3, [1]) + ps.Linear() + ps.White(),
    "shared product": ps.Matern52(1.2, 2.0) * ps.RBF(0.7, 3.0, [0]) * ps.Bias(0.5),
    "disjoint product": ps.Matern52(1.2, 1.0, [0]) * (ps.RatQuad(0.8, 2.0, 99.0, [1]) + ps.Bias()),
}


@forms
@pytest.mark.parametrize("name", COMBINED)
def test_sums_and_products_on_every_backend(name, form):
    kern, (Z, q, upstream) = COMBINED[name], random_case(form, 2, 3, 2, per_row=True)
    found = evaluate(ps.PSICOMP("cpu"), kern, Z, q, upstream)
    assert "mixture" in ps.PSICOMP().plan(kern, Z, q).method
    assert_all_close(found[:3], integrate(kern, Z, q._rows(), 100), 3e-5)
    assert_all_close(evaluate(ps.PSICOMP("numpy"), kern, Z, q, upstream), found, 1e-10)
    report = ps.checkgrad(kern, Z, q)
    assert report, report


def test_the_gradient_for_the_power_is_that_of_the_true_kernel():
    Z, q, upstream = random_case(columns=1)
    for power in 1.5, 2.0, 40.0:
        kern = ps.RatQuad(1.2, 1.5, power)
        with pytest.warns(ps.ApproximationWarning, match="RatQuad has no closed-form"):
            expected = evaluate(ps.PSICOMP(nodes=300), kern, Z, q, upstream)
        assert_all_close(evaluate(ps.PSICOMP(tolerance=1e-8), kern, Z, q, upstream), expected, 1e-6)


@pytest.mark.parametrize("name", ["Matern32", "Matern52", "Exponential", "OU", "RatQuad"])
def test_gpys_twins(name):
    kern = getattr(K, name)(2, 1.3, [1.5, 2.0], ARD=True)
    Z, q, _ = random_case(count=2, columns=2)
    assert "mixture" in ps.PSICOMP().plan(kern, Z, q).method
    assert_close(ps.psi1(kern, Z, ps.Gaussian(q.mean, 0)), kern.K(q.mean, Z), 2e-5)
    report = ps.checkgrad(kern + K.Bias(2), Z, q)
    assert report, report


@pytest.mark.parametrize("kern", [K.OU(1), ps.RatQuad(power=0.1)], ids=["OU", "heavy tail"])
def test_a_tolerance_out_of_reach_is_said(kern):
    with pytest.warns(ps.ApproximationWarning, match=r"cannot reach tolerance=1e-08.*within \d"):
        ps.PSICOMP(tolerance=1e-8).psicomputations(kern, [[0.0]], ps.Gaussian([[0.0]], 1.0))


@pytest.mark.parametrize("tolerance", [0, 1e-9, 0.01, np.nan, "tight", [1e-5, 1e-6]])
def test_a_bad_tolerance_is_refused(tolerance):
    with pytest.raises((ValueError, TypeError), match="tolerance"):
        ps.PSICOMP(tolerance=tolerance)


def test_quadrature_takes_over_if_it_is_named_or_the_terms_are_too_many():
    Z, q, _ = random_case(columns=2)
    assert "Gauss-Hermite" in ps.PSICOMP(nodes=64).plan(ps.Matern52(), Z, q).method
    with pytest.warns(ps.ApproximationWarning, match="so large a product of Matern32"):
        ps.psi1(np.prod([ps.Matern32() for _ in range(4)]), Z, q)


# The points are close together for the second factor, whose tolerance is therefore tightened.
TWO_SCALES = ps.Matern32(1, 0.1) * ps.Matern32(1, 30.0)
CLOSE_POINTS = np.random.default_rng(0).normal(size=(10, 1))


def on_a_fine_line(kern, Z):
    """The statistics at one input with a mean of 0 and a variance of 4."""
    line = np.linspace(-14, 14, 28001)
    return average(kern, Z, line[:, None], np.exp(-(line**2) / 8) / np.sqrt(8 * np.pi) / 1000)


def test_tightening_stops_at_the_limit_on_terms():
    kern, Z, q = TWO_SCALES, CLOSE_POINTS[:4], ps.Gaussian([[0.0]], 4.0)
    _, psi1, psi2 = on_a_fine_line(kern, Z)
    found = ps.psicomputations(kern, Z, q)
    assert "mixture" in ps.PSICOMP().plan(kern, Z, q).method
    assert_all_close([found.psi1[0], ps.psi1(kern, Z, q)[0]], [psi1] * 2, 1e-5)
    assert_all_close([found.psi2, ps.cross_psi2(kern, Z, kern, Z, q)], [psi2] * 2, 1e-5)


def test_a_product_is_predicted_through_its_mixture():
    gp = ps.Posterior(TWO_SCALES, CLOSE_POINTS[:4], np.ones((4, 1)), np.zeros((4, 4)))
    expected = on_a_fine_line(gp.kern, gp.Z)[1].sum()
    assert_close(ps.predict(gp, ps.Gaussian([[0.0]], 4.0)).mean, [[expected]], 1e-4)


def test_a_models_bound_is_that_of_the_product():
    Z, y, noise = CLOSE_POINTS[[0, 2, 4, 6]], 0.7, 0.01
    model = SparseGPRegression(
        [[0.0]], [[y]], TWO_SCALES, Z, X_variance=4.0, noise_variance=noise, jitter=0
    )
    (psi0, psi1, psi2), Kuu = on_a_fine_line(TWO_SCALES, Z), TWO_SCALES.K(Z)
    inner = Kuu + psi2 / noise
    twice = np.log(np.linalg.det(Kuu) / np.linalg.det(inner) / (2 * np.pi * noise))
    twice += (np.trace(np.linalg.solve(Kuu, psi2)) - psi0 - y**2) / noise
    twice += (y / noise) ** 2 * psi1 @ np.linalg.solve(inner, psi1)
    assert model.log_likelihood() == pytest.approx(twice / 2, abs=1e-3)


@pytest.mark.parametrize("kern", [TWO_SCALES, Exponential(1, 30.0)], ids=["product", "longest"])
def test_the_error_of_a_mixture_with_none_finer_is_its_bound(kern):
    Z, q = CLOSE_POINTS[:4], ps.Gaussian([[0.0]], 4.0)
    psi1 = on_a_fine_line(kern, Z)[1]
    error = np.abs(ps.psi1(kern, Z, q)[0] - psi1).max() / psi1.max()
    assert error < ps.PSICOMP().quadrature_error(kern, Z, q).psi1 < 1e-4


def test_a_model_predicts_where_correlation_multiplies_its_mixture_out_too_far():
    X = np.random.default_rng(0).normal(size=(4, 3))
    kern = np.prod([ps.Matern52(1, 90.0, [column]) for column in range(3)])
    model = SparseGPRegression(X, np.sin(X), kern, X, X_variance=0.1, noise_variance=0.1)
    q = ps.FullGaussian(X[:1], 0.1 * np.eye(3) + 0.05)
    with pytest.warns(ps.ApproximationWarning, match="correlated inputs take quadrature"):
        found = ps.predict(model, q)
    assert_all_close(found[:2], integrated([model], q, 7)[:2], 1e-6)


def test_the_error_estimate_compares_with_a_finer_mixture():
    Z, q, _ = random_case(columns=2)
    assert 1e-6 < ps.PSICOMP(tolerance=1e-3).quadrature_error(ps.Matern52(1, 0.5), Z, q).psi1 < 1e-2


@pytest.mark.parametrize("power", [0.0, np.nan, 1e-300, 1e300])
def test_any_power_that_gpy_may_try_gives_numbers_or_nan(power, recwarn):
    kern, (Z, q, upstream) = K.RatQuad(3), random_case()
    kern.power.unconstrain()
    kern.power[:] = power
    assert evaluate(ps.PSICOMP(), kern, Z, q, upstream)[1].shape == (5, 4)
