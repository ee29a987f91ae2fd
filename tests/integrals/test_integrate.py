"""Integrals of GPs, against the joint posterior on a grid, and against emukit."""

import GPy
import numpy as np
import pytest
from scipy.linalg import solve_triangular

import psistats as ps
from tests.oracles import assert_all_close, assert_close, grid
from tests.prediction.moments import Exact
from tests.prediction.random_gps import KINDS, random_gp

pytestmark = pytest.mark.filterwarnings("ignore:.*no closed-form:psistats.ApproximationWarning")
RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (40, 2))
FORMS = {
    "gaussian": ps.Gaussian([[0.3, -0.2], [1, 1]], [[0.2, 0.5], [0, 0.01]]),
    "full": ps.FullGaussian([[0.3, -0.2], [1, 1]], [[0.3, 0.2], [0.2, 0.4]]),
    "uniform": ps.Uniform([[-2, -1], [1, 1], [0, 0.5]], [[2, 1.5], [1, 1], [1e-7, 0.6]]),
}
KERNELS = {
    "rbf": ps.RBF(1.3, [1.0, 2.0]),
    "sum": ps.RBF(0.5, 1.5)
    + ps.RBF(0.4, 1.2, [1])
    + ps.Linear([0.2, 0.5])
    + ps.Bias()
    + ps.White(0.1),
    "product": (ps.RBF(0.7, 1.1, [0]) + ps.Bias()) * ps.Linear(0.3, [1]),
    "periodic": ps.StdPeriodic(1.0, 6.0, 1.5) + ps.Linear(),
    "rational quadratic": ps.RatQuad(1.0, 1.5, 4.0),
    "shared product": ps.RBF(1.0, 2.0) * ps.Linear(),
}


def on_a_grid(model, q, degree=30):
    """The weighted sum of f at the nodes is Gaussian, with the GP's joint posterior."""
    found = []
    for n in range(len(q._rows().mean)):
        points, weights = grid(q._rows(), n, degree)
        across = solve_triangular(model.factor, model.kern.K(model.X, points) @ weights, lower=True)
        variance = weights @ model.kern.K(points, points.copy()) @ weights - across @ across
        mean = weights @ model.predict(points)[0]
        found.append((mean, variance + 0 * mean))
    return tuple(map(np.array, zip(*found, strict=True)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_against_a_grid(kernel, form):
    models = [
        Exact(KERNELS[kernel], X, np.sin(X), 0.05, (np.eye(2), 2.0)),
        Exact(ps.RBF(), X[:9], X[:9, :1], 0.1),
    ]
    found = ps.integrate([model.gp for model in models], FORMS[form])
    expected = map(
        np.hstack, zip(*(on_a_grid(model, FORMS[form]) for model in models), strict=True)
    )
    assert_all_close(found, list(expected), 1e-7)


@pytest.mark.parametrize("form", FORMS)
def test_a_noise_of_1e_10(form):
    points = RNG.uniform(-2.5, 2.5, (200, 2))
    model = Exact(ps.RBF(1.0, 1.5), points, np.sin(points), 1e-10)
    found, (mean, variance) = ps.integrate(model.gp, FORMS[form]), on_a_grid(model, FORMS[form])
    assert variance.max() < 1e-8
    np.testing.assert_allclose(found.mean, mean, atol=1e-9)
    np.testing.assert_allclose(found.variance, variance, rtol=1e-2, atol=1e-14)
    from_inverse = ps.Posterior(model.kern, points, model.weights, model.gp.woodbury_inv)
    with pytest.warns(ps.ApproximationWarning, match="by up to about .* An explicit inverse"):
        ps.integrate(from_inverse, FORMS[form])


@pytest.mark.parametrize("kern", [ps.Matern32(1.0, 0.8), ps.Matern52(1.0, 0.8)])
def test_a_matern_at_low_noise_against_panels_that_end_at_its_kinks(kern):
    points = np.linspace(0, 1, 11)[:, None]
    model = Exact(kern, points, np.sin(5 * points), 1e-10)
    line, line_weights = np.polynomial.legendre.leggauss(12)
    x = (points[:-1] + (line + 1) / 20).reshape(-1, 1)
    weights = np.tile(line_weights / 20, 10)
    across = solve_triangular(model.factor, kern.K(points, x) @ weights, lower=True)
    double = 2 * (weights * (1 - x[:, 0])) @ kern.K(x, [[0.0]])[:, 0]  # over the distance x - x'
    found = ps.integrate(model.gp, ps.Uniform([[0]], 1))
    np.testing.assert_allclose(found.mean[0], weights @ model.predict(x)[0], atol=1e-8)
    np.testing.assert_allclose(found.variance, double - across @ across, rtol=1e-3)


def test_a_rule_that_is_too_coarse_says_so():
    gp = ps.Posterior.from_data(ps.StdPeriodic(1.0, 0.3, 0.2), X, X, 0.01)
    with pytest.warns(ps.ApproximationWarning, match="integrals of 1 of 1 rows may be off"):
        ps.integrate(gp, ps.Uniform([[-2, -2]], 2), psicomp=ps.PSICOMP(nodes=100))


@pytest.mark.parametrize("kind", KINDS)
def test_every_gp_that_predict_reads(kind):
    gp, _ = random_gp(kind, "RBF * RBF + Linear", 2, np.random.default_rng(1))
    for q in FORMS.values():
        assert_close(ps.integrate(gp, q).mean, ps.predict(gp, q).mean, 1e-9)
    certain = ps.Gaussian(X[:3], 0.0)
    if kind != "from_variational":  # whose white kernel is no part of an integral
        expected = ps.predict(gp, certain, include_noise=False)[:2]
        assert_all_close(ps.integrate(gp, certain), expected, 1e-8)


def test_a_gpy_kernel_with_no_twin_against_gpys_joint_covariance():
    model = GPy.models.GPRegression(X, 5 * np.sin(X[:, :1]), GPy.kern.MLP(2), normalizer=True)
    q = ps.Uniform([[-1, 0]], [1, 0.5])
    points, weights = grid(q._rows(), 0, 20)
    mean, covariance = model.predict_noiseless(points, full_cov=True)
    expected = weights @ mean, weights @ covariance.squeeze() @ weights[:, None]
    assert_all_close([each[0] for each in ps.integrate(model, q)], expected, 1e-6)


@pytest.mark.parametrize("form", ["gaussian", "uniform"])
def test_against_emukit(form):
    pytest.importorskip("emukit", reason="emukit is not installed; .ci/run runs this test")
    from emukit.model_wrappers.gpy_quadrature_wrappers import create_emukit_model_from_gpy_model
    from emukit.quadrature.measures import GaussianMeasure, LebesgueMeasure
    from emukit.quadrature.methods import VanillaBayesianQuadrature

    model = GPy.models.GPRegression(X, np.sin(X[:, :1]), GPy.kern.RBF(2, 1.3, 0.9), noise_var=1e-3)
    if form == "gaussian":
        q, measure = (
            ps.Gaussian([[0.3, 0]], [0.5, 1]),
            GaussianMeasure(np.array([0.3, 0]), np.array([0.5, 1])),
        )
    else:
        q, measure = (
            ps.Uniform([[-1, -2]], [2, 1]),
            LebesgueMeasure.from_bounds([(-1, 2), (-2, 1)], True),
        )
    wrapped = create_emukit_model_from_gpy_model(model, measure=measure)
    expected = VanillaBayesianQuadrature(wrapped, model.X, model.Y).integrate()
    np.testing.assert_allclose(np.ravel(ps.integrate(model, q)), expected, rtol=1e-7)


def test_what_is_refused_and_no_rows():
    gp = ps.Posterior.from_data(ps.RBF(), X, X, 0.1)
    with pytest.raises(ValueError, match="not spike-and-slab"):
        ps.integrate(gp, ps.SpikeAndSlab(X, 0.1, 0.5))
    assert ps.integrate(gp, ps.Uniform(X[:0], 3)).variance.shape == (0, 2)
