"""The periodic kernel's closed forms, against trapezoid sums of the kernel itself."""

import GPy
import numpy as np
import pytest

import psistats as ps
from psistats.rows import Form
from tests.cases import evaluate, random_case
from tests.oracles import assert_all_close, assert_close, average, integrate

P = ps.StdPeriodic
forms = pytest.mark.parametrize(
    "form", [Form.GAUSSIAN, Form.SPIKE_AND_SLAB], ids=["normal", "slab"]
)
KERNELS = {
    "alone": P(1.3, 4.0, 0.9, [1]),
    "two columns": P(1.3, [4.0, 5.0], [0.9, 1.2]),
    "sum": P(1.3, 5.0, 1.1)
    + ps.RBF(0.7, [1.0, 2.0])
    + ps.Linear([0.3, 0.5])
    + ps.Bias()
    + ps.White(),
    "cell cycle": P(1.3, 4.0, 0.9, [0]) * ps.RBF(0.8, 2.0, [1]) + ps.Linear(0.4),
    "two periods": P(1.3, 4.0, 0.9, [0]) + ps.Bias(2.0) * P(0.5, 7.0, 1.0) + ps.RBF(1.0, 1.0, [0]),
    "times linear": (P(1.3, 4.0, 0.9, [0]) + ps.Bias()) * ps.Linear(0.4, [1]),
}


@forms
@pytest.mark.parametrize("name", KERNELS)
def test_values_and_gradients(name, form):
    kern, (Z, q, _), weights = KERNELS[name], random_case(form, 2, 3, 2), np.array([0.7, -1.2])
    expected = integrate(kern, Z, q._rows(), 150)
    assert ps.PSICOMP().plan(kern, Z, q).exact
    assert_all_close(ps.psicomputations(kern, Z, q, return_psi2_n=True), expected, 1e-12)
    summed = ps.psicomputations(kern, Z, q, "numpy", weights=weights).psi2
    assert_close(summed, np.tensordot(weights, expected[2], 1), 1e-12)
    report = ps.checkgrad(kern, Z, q)
    assert report, report


@forms
@pytest.mark.parametrize("length", [0.02, 0.07, 0.3, 1.0, 4.0, 50.0, 1e8])
def test_any_variance_and_lengthscale(length, form):
    kern = P(1.3, 2.0, length) + ps.RBF(0.5, 0.7) + ps.Linear(1e-5)
    Z, variances = np.array([[0.1], [0.13], [1.7]]), np.array([0, 1e-12, 1e-4, 0.1, 3.0, 400.0])
    rows = np.full((6, 1), 0.11), variances[:, None]
    q = ps.Gaussian(*rows) if form == Form.GAUSSIAN else ps.SpikeAndSlab(*rows, 0.7)
    found, on = (
        ps.psicomputations(kern, Z, q, return_psi2_n=True),
        1 if form == Form.GAUSSIAN else 0.7,
    )
    for n, variance in enumerate(variances):
        steps = np.linspace(-9, 9, 100 + int(50 * variance**0.5 / min(length, 0.3)))
        points = np.r_[0.11 + variance**0.5 * steps, 0.0][:, None]
        mass = np.exp(-(steps**2) / 2)
        expected = average(kern, Z, points, np.r_[on * mass / mass.sum(), 1 - on])
        assert_all_close([each[n] for each in found], expected, 1e-11)


def test_an_offset_changes_nothing():
    Z, q, upstream = random_case(columns=1)
    Z, mean = (np.round(each * 64) / 64 for each in (Z, q.mean))
    near, far = (
        evaluate(
            ps.PSICOMP(), P(1, 0.7, 0.4) + ps.RBF(), Z + by, ps.Gaussian(mean + by, 0.01), upstream
        )
        for by in (0, 2.0**30)
    )
    assert_all_close(far, near, 1e-11)


@forms
def test_gpys_twin(form):
    theirs = GPy.kern.StdPeriodic(2, 1.3, [4.0, 5.0], 0.9, ARD1=True)
    ours, case = P(1.3, [4.0, 5.0], 0.9), random_case(form, columns=2)
    assert_close(ours.K(case[1].mean, case[0]), theirs.K(case[1].mean, case[0]), 1e-14)
    assert_all_close(evaluate(ps.PSICOMP(), theirs, *case), evaluate(ps.PSICOMP(), ours, *case), 0)


def test_a_cross_term_with_other_points():
    (Z, q, _), left, right = random_case(columns=2), KERNELS["cell cycle"], KERNELS["two periods"]
    both = ps.psicomputations(left + right, Z, q).psi2
    own = sum(ps.psicomputations(each, Z, q).psi2 for each in (left, right))
    cross = ps.cross_psi2(left, Z, right, Z[::-1], q)[:, ::-1]
    assert_close(cross + cross.T, both - own, 1e-12)


@pytest.mark.parametrize(
    ("kern", "form", "reason"),
    [
        (P(1, 4.0) * ps.RBF(), Form.GAUSSIAN, "on shared dimensions"),
        (P(1, [4.0, 5.0], 1.5), Form.FULL_GAUSSIAN, "under correlated inputs"),
    ],
)
def test_other_combinations_take_quadrature(kern, form, reason):
    Z, q, _ = random_case(form, 2, 3, 2)
    with pytest.warns(ps.ApproximationWarning, match=reason):
        assert_close(ps.psi1(kern, Z, q), integrate(kern, Z, q._rows(), 100)[1], 1e-6)
    with pytest.warns(ps.ApproximationWarning):
        report = ps.checkgrad(kern, Z, q)
    assert report, report


def test_too_short_a_lengthscale_is_said():
    with pytest.warns(ps.ApproximationWarning, match="StdPeriodic at a lengthscale below 0.01"):
        ps.psi1(P(1, 1, 1e-3), [[0.0]], ps.Gaussian([[0.0]], 1e-9))
