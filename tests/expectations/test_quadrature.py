"""Quadrature: its values, the gradients of its rule, and what it tells the user."""

import tracemalloc
import warnings

import GPy
import numpy as np
import pytest
from scipy import integrate as scipy_integrate
from scipy import stats

import psistats as ps
from psistats.rows import Form
from tests.cases import Unmixed, evaluate, random_case
from tests.oracles import assert_all_close, assert_close, average, integrate, sample

pytestmark = pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
forms = pytest.mark.parametrize("form", list(Form), ids=lambda form: form.name.lower())


class DisguisedRBF(GPy.kern.RBF):
    """An RBF that quadrature must handle, so that closed forms can check it."""

    def K_of_r(self, r):
        return super().K_of_r(r)


def monte_carlo(kern, Z, q, count, seed=0):
    rng, rows = np.random.default_rng(seed), q._rows()
    weights = np.full(count, 1 / count)
    by_row = [average(kern, Z, sample(rows, n, count, rng), weights) for n in range(len(q.mean))]
    psi0, psi1, psi2n = map(np.array, zip(*by_row, strict=True))
    return psi0, psi1, psi2n.sum(axis=0)


def matern32_as_rbfs(length):
    """Matérn-3/2 is a gamma mixture of RBFs, whose closed forms need no nodes in the inputs."""
    scales = np.exp(np.arange(-8, 3.2, 0.4))
    weights = 0.4 * scales * stats.gamma.pdf(scales, 1.5)
    parts = [ps.RBF(w, length * np.sqrt(u / 1.5)) for w, u in zip(weights, scales, strict=True)]
    return sum(parts[1:], parts[0])


@pytest.mark.parametrize("name", ["Matern32", "Matern52"])
def test_kernel_values_match_gpy(name):
    Z, q, _ = random_case()
    theirs = getattr(GPy.kern, name)(3, 1.4, [1.0, 2.0, 0.5], ARD=True)
    assert_close(getattr(ps, name)(1.4, [1.0, 2.0, 0.5]).K(q.mean, Z), theirs.K(q.mean, Z), 1e-12)


def test_matern_is_symmetric_where_the_problem_is():
    q = ps.Gaussian([[0.0, 0.0]], 1.0)
    psi1 = ps.psicomputations(Unmixed(), [[1, 1], [1, -1]], q).psi1
    np.testing.assert_allclose(psi1, [[0.268, 0.268]], atol=5e-4)


@pytest.mark.parametrize(("columns", "length"), [(2, 1), (5, 1), (10, 1), (10, 2)])
def test_default_accuracy_and_convergence(columns, length):
    kern, (Z, q, _) = Unmixed(1, length), random_case(count=3, points=6, columns=columns)
    q.variance[:] = 0.5
    # The scaled squared distance is non-central chi-squared, so psi1 is a one-dimensional integral.
    shift = np.sum((q.mean[:, None] - Z) ** 2, axis=-1) / 0.5

    def integrand(squared):
        reach = np.sqrt(3 * 0.5 * squared) / length
        return (1 + reach) * np.exp(-reach) * stats.ncx2.pdf(squared, columns, shift)

    psi1 = scipy_integrate.quad_vec(integrand, 0, 400, epsrel=1e-8)[0]
    values = ps.psicomputations(kern, Z, q)
    assert_close(values.psi1, psi1, 5e-3)
    psi2 = ps.psicomputations(matern32_as_rbfs(length), Z, q).psi2
    if (columns, length) == (10, 1):
        # Every z is far out in the kernel's tail, where the default falls short and must say so.
        assert ps.PSICOMP().quadrature_error(kern, Z, q).psi2 > 5e-3
        values = ps.PSICOMP(nodes=2**17).psicomputations(kern, Z, q)
    assert_close(values.psi2, psi2, 5e-3)
    errors = [
        np.abs(ps.PSICOMP(nodes=nodes).psicomputations(kern, Z, q).psi1 - psi1).max()
        for nodes in (64, 1024, 32768)
    ]
    assert errors[2] < errors[1] / 3 < errors[0] / 9
    estimate = ps.PSICOMP(nodes=1024).quadrature_error(kern, Z, q).psi1
    assert 1 / 3 < estimate / (errors[1] / psi1.max()) < 3


@pytest.mark.parametrize(
    "kern",
    [Unmixed(), Unmixed() + ps.Bias(1e-12), DisguisedRBF(3)],
    ids=["matern", "on a floor", "unknown"],
)
@pytest.mark.parametrize("form", [Form.GAUSSIAN, Form.FULL_GAUSSIAN])
def test_error_is_reported_where_every_node_misses_the_kernel(kern, form):
    # The first row is narrow and far away, so that the rule finds something.
    mean, variance = np.array([[30.0, 0, 0], [0, 0, 0]]), np.array([[0.01] * 3, [1e6] * 3])
    full = ps.FullGaussian(mean, variance[:, None] * np.eye(3))
    q, Z = ps.Gaussian(mean, variance) if form == Form.GAUSSIAN else full, np.zeros((1, 3))
    # Over so wide an input, psi1 is the density at z times the kernel's volume, which is over 10.
    assert ps.psicomputations(kern, Z, q).psi1.max() < 0.01 * 10 * (2e6 * np.pi) ** -1.5
    error = ps.PSICOMP().quadrature_error(kern, Z, q)
    assert error.psi0 < 1e-12
    assert 0.99 < error.psi1 <= 1
    assert 0.99 < error.psi2 <= 1


def test_a_missed_peak_that_does_not_matter_is_no_large_error():
    q, kern = ps.Gaussian(np.zeros((1, 3)), 1e6), Unmixed() + ps.Bias()
    assert 1e-10 < ps.PSICOMP().quadrature_error(kern, np.zeros((1, 3)), q).psi1 < 1e-8


@forms
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize(("columns", "tolerance"), [(2, 1e-9), (4, 2e-2), (7, 5e-2)])
def test_values_and_gradients_approach_the_closed_form(form, columns, tolerance, per_row):
    Z, q, upstream = random_case(form, 3, 4, columns, per_row=per_row)
    arguments = (columns, 1.3, np.linspace(2, 3, columns), True)
    case = (Z, q, upstream, np.array([0.5, 2.0, 1.0]))
    approximate = evaluate(ps.PSICOMP(), DisguisedRBF(*arguments), *case)
    exact = evaluate(ps.PSICOMP(), GPy.kern.RBF(*arguments), *case)
    assert_all_close(approximate[:3], exact[:3], tolerance / 5)
    assert_all_close(approximate[3:], exact[3:], tolerance)


@forms
@pytest.mark.parametrize("columns", [1, 3, 6])
def test_gradients_are_exact_for_the_rule(form, columns):
    kern = Unmixed(1.2, np.linspace(1, 2, columns)) * ps.Linear(0.5, [0]) + ps.White(0.1)
    kern += Unmixed(0.7, 1.5, [columns - 1]) + ps.Bias(0.4)
    report = ps.checkgrad(kern, *random_case(form, 2, 3, columns)[:2])
    assert report, report


@forms
@pytest.mark.parametrize("small", [0, 1e-300])
def test_gradient_at_no_variance_is_the_limit(form, small):
    Z, q, upstream = random_case(form, 3, 4, 2)
    variance = q._rows().variance
    variance[0] = small * (np.eye(2) if form == Form.FULL_GAUSSIAN else 1)
    variance[1] = np.outer([0.3, 0.4], [0.3, 0.4]) if form == Form.FULL_GAUSSIAN else [small, 0.3]
    approximate = evaluate(ps.PSICOMP(), DisguisedRBF(2, 1.3, 2.0), Z, q, upstream)
    assert_all_close(
        approximate, evaluate(ps.PSICOMP(), GPy.kern.RBF(2, 1.3, 2.0), Z, q, upstream), 1e-7
    )


@pytest.mark.parametrize("columns", [2, 7])
def test_probabilities_of_exactly_0_and_1(columns):
    Z, q, upstream = random_case(Form.SPIKE_AND_SLAB, 4, 3, columns)
    q.binary_prob[:] = np.random.default_rng(0).integers(0, 2, q.mean.shape)
    approximate = evaluate(ps.PSICOMP(), DisguisedRBF(columns, 1.0, 3.0), Z, q, upstream)
    exact = evaluate(ps.PSICOMP(), GPy.kern.RBF(columns, 1.0, 3.0), Z, q, upstream)
    assert_close(approximate[-1], exact[-1], 2e-3)


@forms
def test_covariance_of_the_kernel_stays_positive_semi_definite(form):
    Z, q, _ = random_case(form, 3, 12, 6)
    kern = Unmixed() + ps.RBF(1.0, 0.7) + ps.Linear()
    _, psi1, psi2n = ps.PSICOMP(nodes=32).psicomputations(kern, Z, q, return_psi2_n=True)
    assert np.linalg.eigvalsh(psi2n - psi1[:, :, None] * psi1[:, None]).min() > -1e-12


def test_diagonal_covariance_reproduces_gaussian():
    Z, q, _ = random_case(columns=5)
    full = ps.FullGaussian(q.mean, q.variance[:, :, None] * np.eye(5))
    assert_all_close(*(ps.psicomputations(Unmixed(), Z, each) for each in (full, q)), 1e-13)


@forms
def test_overlapping_rbf_times_linear(form):
    kern, (Z, q, _) = ps.RBF(1.0, 1.5) * ps.Linear(), random_case(form, 2)
    values = ps.psicomputations(kern, Z, q, return_psi2_n=True)
    assert_all_close(values, integrate(kern, Z, q._rows()), 1e-3)


@pytest.mark.slow
def test_rbf_plus_periodic_matches_monte_carlo_in_little_memory():
    kern = DisguisedRBF(5) + GPy.kern.StdPeriodic(5, period=4.0, lengthscale=1.5)
    Z, q, _ = random_case(count=100, points=20, columns=5)
    q.variance[:] = 0.1
    tracemalloc.start()
    values = ps.psicomputations(kern, Z, q)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    expected = monte_carlo(kern, Z, q, 4000)
    assert_close(values.psi1, expected[1], 2e-2)  # the samples' own error
    assert_close(values.psi2, expected[2], 3e-3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: GPy.kern.MLP(2, ARD=True),
        lambda: GPy.kern.RatQuad(1, active_dims=[1]) * GPy.kern.Linear(2) + GPy.kern.White(2),
        lambda: GPy.kern.StdPeriodic(
            2, period=5.0, active_dims=[1, 0], ARD2=True, lengthscale=[1, 2]
        ),
        lambda: DisguisedRBF(2, ARD=True, lengthscale=[1.0, 2.0], inv_l=True),
    ],
)
def test_any_gpy_kernel(make):
    kern, (Z, q, _) = make(), random_case(count=2, columns=2)
    kern.gradient[:] = 7.0
    cut = kern._all_dims_active
    cut_q = ps.Gaussian(q.mean[:, cut], q.variance[:, cut])
    values = ps.psicomputations(kern, Z[:, cut], cut_q, return_psi2_n=True)
    assert_all_close(values, integrate(kern, Z, q._rows(), 60), 1e-4)
    report = ps.checkgrad(kern, Z[:, cut], cut_q)
    assert report, report
    assert (kern.gradient == 7.0).all()


def test_subclass_that_changes_the_covariance_is_not_an_rbf():
    class Cauchy(GPy.kern.RBF):
        def K_of_r(self, r):
            return self.variance / (1 + r**2)

    class Renamed(GPy.kern.RBF):
        pass

    Z, q, _ = random_case(columns=2)
    values = ps.psicomputations(Cauchy(2, lengthscale=2.0), Z, q, return_psi2_n=True)
    assert_all_close(values, integrate(Cauchy(2, lengthscale=2.0), Z, q._rows(), 60), 1e-6)
    assert ps.PSICOMP().plan(Renamed(2), Z, q).exact
    with pytest.raises(TypeError, match="overrides K"):
        type("Ours", (ps.RBF,), {"K": lambda self, X, Z=None: 0})


def test_gpy_kernel_without_gradients_gives_values_and_says_what_it_lacks():
    kern, (Z, q, upstream) = GPy.kern.Poly(2), random_case(columns=2)
    values = ps.psicomputations(kern, Z, q, return_psi2_n=True)
    assert_all_close(values, integrate(kern, Z, q._rows(), 8), 1e-12)
    with pytest.raises(NotImplementedError, match="Poly lacks a gradient"):
        ps.psiDerivativecomputations(kern, *upstream, Z, q)


def test_kernel_that_is_no_function_of_its_inputs_is_refused():
    class ByRow(GPy.kern.White):
        def K(self, X, X2=None):
            return np.eye(5)

    kern = GPy.kern.RBF(3) + ByRow(3)
    with pytest.raises(TypeError, match=r"ByRow\.K gave shape"):
        ps.psicomputations(kern, *random_case()[:2])


def test_user_is_told_once_what_is_approximated_and_how():
    psicomp, (Z, q, upstream) = ps.PSICOMP(), random_case()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (1.0, 2.0):
            evaluate(psicomp, ps.RBF() + Unmixed(1.0, length), Z, q, upstream)
    (warning,) = caught
    assert warning.category is ps.ApproximationWarning
    assert "tests" in warning.filename
    assert str(warning.message).startswith("Unmixed has no closed-form")
    assert "Gauss-Hermite grid of 10 nodes in each of 3" in str(warning.message)


def test_results_repeat_and_closed_forms_report_no_error():
    Z, q, upstream = random_case(columns=6)
    first, second = (evaluate(ps.PSICOMP(), Unmixed(), Z, q, upstream) for _ in range(2))
    assert_all_close(first, second, 0)
    assert ps.PSICOMP().quadrature_error(ps.RBF(), Z, q) == (0, 0, 0)


def test_psicomp_gh_takes_gpys_arguments():
    Z, q, _ = random_case(columns=2)
    plan = ps.PSICOMP_GH(degree=7, cache_K=False).plan(ps.Matern32(), Z, q)
    assert not plan.exact
    assert "7 nodes in each of 2" in plan.method
    assert "Sobol" in ps.PSICOMP_GH().plan(Unmixed(), *random_case(columns=8)[:2]).method


@pytest.mark.parametrize(
    ("variance", "most"), [(0, 6), (1e-3, 6), (0.05, 16), (1, 64), (1e4, 1024)]
)
def test_narrow_inputs_get_few_nodes_and_lose_nothing(variance, most):
    Z, q, upstream = random_case(columns=1)
    q.variance[:] = variance * np.linspace(0.1, 1, len(q.mean))[:, None]
    method = ps.PSICOMP().plan(DisguisedRBF(1), Z, q).method
    assert most / 3 < int(method.split()[4]) <= most
    if variance < 1e4:
        found, exact = (
            evaluate(ps.PSICOMP(), kind(1), Z, q, upstream) for kind in (DisguisedRBF, GPy.kern.RBF)
        )
        assert_all_close(found[:3], exact[:3], 1e-11)
        assert_all_close(found[3:], exact[3:], 1e-8)


def test_a_narrow_peak_on_a_floor_keeps_all_the_nodes():
    kern, q = ps.Bias(100.0) + Unmixed(1.0, 0.01) + ps.RBF(1.0, 50.0), ps.Gaussian([[0.0]], 1.0)
    assert "1024 nodes" in ps.PSICOMP().plan(kern, [[0.3]], q).method


def test_a_subclass_of_linear_has_a_width_only_if_it_changes_the_formula():
    class Renamed(ps.Linear):
        pass

    class Bent(ps.Linear):
        def covariance(self, X, Z):
            return np.tanh(super().covariance(X, Z))

    def method(kind):
        return ps.PSICOMP().plan(Unmixed() + kind(), [[0.5]], ps.Gaussian([[0.0]], 1e-3)).method

    assert method(Renamed) == method(ps.Linear) != method(Bent)
