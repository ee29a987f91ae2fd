"""`psi_covariance` and its gradients, against integration in long double and against mpmath."""

import mpmath
import numpy as np
import pytest

import psistats as ps
from psistats import backends
from psistats.backends.reference import NumpyBackend
from psistats.program.arguments import ROWS, Outputs, Statistics, read_arguments
from psistats.psicomp import engine_of
from psistats.rows import Form
from tests.cases import inputs_of, random_case, random_rows
from tests.long_double import HAS_LONG_DOUBLE, covariance_and_gradients
from tests.oracles import assert_close, remembered

BACKENDS = [name for name in ("numpy", "cpu") if name in ps.available_backends()]
APPROXIMATE = pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
KERNELS = {
    "rbf": ps.RBF(1.3, [0.9, 1.7]),
    "two rbfs": ps.RBF(1, [1.0, 2.0]) + ps.RBF(0.5, 1.3, [1]) * ps.RBF(0.7, 3.0) + ps.Bias(),
    "linear": ps.RBF(1.0, 1.1, [0]) + ps.Linear([0.5, 0.3]) + ps.White(),
    # With full covariances the rest take quadrature.
    "product": ps.RBF(1.2, 1.1, [0]) * ps.Linear(0.7, [1]) + ps.RBF(0.3, 2.0),
    "periodic": ps.StdPeriodic(1.0, 6.0, 1.2, [0]) + ps.RBF(1, 1.2) + ps.Linear(0.3),
    "two periods": ps.StdPeriodic(1.0, 7.0, 1.2, [0]) + ps.StdPeriodic(0.5, [5.0, 6.0], 1.5),
}


class Unknown(ps.RBF):
    """With a profile of its own it takes quadrature."""

    def profile(self, squared):
        return super().profile(squared)


def gradients(kern, Z, q, upstream, backend):
    arguments, outputs = read_arguments(kern, Z, q)[0], Outputs(False, None, ROWS, covariance=True)
    program = engine_of(ps.PSICOMP(backend)).program(arguments, outputs)
    return program.backward(arguments, Statistics(psi2=upstream))._asdict()


def problem(form, scale):
    rng = np.random.default_rng(1)
    rows = random_rows(form, 3, 2, rng)
    if rows.probability is not None and scale < 1e-6:  # The switch must be nearly certain too.
        rows.probability[:] = [[1, 1], [1 - 1e-11, 0], [1e-12, 1]]
    rows.variance[...] *= scale
    return rng.normal(size=(3, 2)), rows, rng.normal(size=(3, 3, 3))


@APPROXIMATE
@pytest.mark.skipif(not HAS_LONG_DOUBLE, reason="long double is no wider than double here")
@pytest.mark.parametrize(("scale", "degree"), [(1e-11, 3), (0.2, 16)])
@pytest.mark.parametrize("form", list(Form))
@pytest.mark.parametrize("name", KERNELS)
def test_values_and_gradients_match_integration(name, form, scale, degree):
    kern, (Z, rows, upstream) = KERNELS[name], problem(form, scale)
    expected, dexpected = covariance_and_gradients(kern, Z, rows, upstream, degree)
    q, weights = inputs_of(rows), np.array([0.5, -1.0, 2.0])
    # Quadrature subtracts rounded values of the kernel, which differ only in their last ten digits.
    tolerance = 1e-11 if ps.PSICOMP().plan(kern, Z, q).exact else 1e-8
    for backend in BACKENDS:
        found = ps.psi_covariance(kern, Z, q, backend, per_row=True)
        for row, of_row in zip(found, expected, strict=True):
            assert_close(row, of_row, tolerance)
        summed = ps.psi_covariance(kern, Z, q, backend, weights=weights)
        assert_close(summed, np.tensordot(weights, expected, 1), tolerance)
        np.testing.assert_array_equal(summed, summed.T)
        dfound = gradients(kern, Z, q, upstream, backend)
        for key, gradient in dexpected.items():
            assert_close(dfound[key], gradient, tolerance, key)


@remembered
def in_mpmath(Z, mean, covariance, lengths):
    """The subtraction as it stands, in 80 digits, for one row and a unit RBF."""
    with mpmath.workdps(80):
        C, squares = mpmath.matrix(covariance.tolist()), mpmath.diag(lengths.tolist()) ** 2
        gaps = [mpmath.matrix(z.tolist()) - mpmath.matrix(mean.tolist()) for z in Z]

        def bell(width, blur):
            height = mpmath.sqrt(mpmath.det(width) / mpmath.det(width + blur))
            inverse = (width + blur) ** -1
            return lambda x: height * mpmath.exp(-(x.T * inverse * x)[0] / 2)

        apart, between, psi1 = bell(2 * squares, 0 * C), bell(squares / 2, C), bell(squares, C)

        def entry(a, b):
            return float(apart(a - b) * between((a + b) / 2) - psi1(a) * psi1(b))

        return np.array([[entry(a, b) for b in gaps] for a in gaps])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("correlation", [None, 0.6, 1.0])
@pytest.mark.parametrize("length", [0.05, 1.0, 1e6])
def test_rows_of_all_widths_in_one_call_are_each_accurate(length, correlation, backend):
    rng, variances = np.random.default_rng(0), 4.0 ** np.arange(-20, 12, 3)
    Z, lengths = rng.normal(size=(3, 2)) / 4, length * np.array([1.0, 2.0])
    mean = rng.normal(size=(len(variances), 2)) / 4
    mean[0] = Z[0]  # There the kernel has no slope.
    covariance = variances[:, None, None] * [[1, correlation or 0], [correlation or 0, 1]]
    q = (
        ps.FullGaussian(mean, covariance)
        if correlation
        else ps.Gaussian(mean, covariance[:, 0, [0, 0]])
    )
    found = ps.psi_covariance(ps.RBF(1, lengths), Z, q, backend, per_row=True)
    for n, row in enumerate(found):
        assert_close(row, in_mpmath(Z, mean[n], covariance[n], lengths), 1e-10, f"row {n}")


@APPROXIMATE
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", list(Form))
def test_it_is_exactly_0_at_certain_rows_and_finite_far_away(form, backend):
    Z, rows, upstream = problem(form, 1.0)
    rows.variance[0], rows.mean[1] = 0, [60.0, -1e9]
    if rows.probability is not None:
        rows.probability[0] = 0, 1
    for kern in *KERNELS.values(), ps.Matern52(), Unknown() + ps.Linear():
        found = ps.psi_covariance(kern, Z, inputs_of(rows), backend, per_row=True)
        assert not found[0].any()
        assert found[2].any()
        assert np.isfinite(found).all()
    for gradient in gradients(KERNELS["two rbfs"], Z, inputs_of(rows), upstream, backend).values():
        assert gradient is None or np.isfinite(gradient).all()
    assert not ps.psi_covariance(ps.Bias() + ps.White(), Z, inputs_of(rows), backend).any()


@pytest.mark.parametrize("kern", [ps.Matern52(1.2, [1.0, 2.0]), ps.RatQuad(1.2, 1.5)], ids=repr)
@pytest.mark.parametrize("form", list(Form))
def test_a_mixture_keeps_its_tolerance_at_tiny_variances(kern, form):
    Z, rows, _ = problem(form, 1e-11)
    if rows.probability is not None:
        rows.probability[:] = 1
    steps = 1e-5 * np.eye(2)
    slopes = (
        np.stack([kern.K(rows.mean + h, Z) - kern.K(rows.mean - h, Z) for h in steps], 2) / 2e-5
    )
    covariance = rows.variance if form == Form.FULL_GAUSSIAN else rows.variance[:, None] * np.eye(2)
    expected = slopes @ covariance @ slopes.swapaxes(1, 2)
    assert_close(ps.psi_covariance(kern, Z, inputs_of(rows), per_row=True), expected, 1e-3)


def test_a_backend_that_lacks_the_mode_is_never_given_it(monkeypatch):
    seen = []

    class Older(NumpyBackend):
        name = "older"

        def forward(self, problem, settings):
            seen.append(problem.is_covariance)
            return super().forward(problem._replace(is_covariance=False), settings)

    monkeypatch.setitem(backends._BUILT_IN, "older", "")
    monkeypatch.setitem(backends._started, "older", Older())
    kern, (Z, q, _) = ps.RBF() + ps.Linear(), random_case()
    with pytest.warns(ps.FallbackWarning, match="'older' does not compute covariances"):
        found = ps.psi_covariance(kern, Z, q, "older")
    assert set(seen) == {False}  # It still computes the psi1 that the linear term needs.
    assert_close(found, ps.psi_covariance(kern, Z, q, "numpy"), 1e-13)
