"""`checkgrad` passes what is right and fails what is planted."""

import GPy
import numpy as np
import pytest

import psistats as ps
from psistats import backends
from psistats.backends.reference import NumpyBackend
from psistats.expectations import operands
from psistats.rows import Form
from tests.cases import random_case


def failures(report):
    return [check.name for check in report.checks if not check.agrees]


@pytest.mark.parametrize("backend", ps.available_backends())
def test_right_gradients_pass_and_print_as_a_table(backend):
    report = ps.checkgrad(ps.RBF(1, [1, 2, 3]), *random_case(Form.SPIKE_AND_SLAB)[:2], backend)
    names = "psi0 psi1 psi2 RBF.variance RBF.lengthscale Z q.mean q.variance q.binary_prob"
    assert report
    assert [line.split()[0] for line in str(report).splitlines()[2:]] == names.split()


def test_awkward_points_pass():
    Z, q, _ = random_case(Form.SPIKE_AND_SLAB)
    q.variance[0], q.binary_prob[1], q.binary_prob[2] = 0, 0, 1
    assert ps.checkgrad(ps.RBF(1, [0.01, 1, 1e30]), Z, q)
    assert ps.checkgrad(GPy.kern.RBF(3, inv_l=True), Z + 1e6, ps.Gaussian(q.mean + 1e6, 0.3))


@pytest.mark.parametrize("error", [1e-4, np.nan])
def test_one_wrong_entry_in_a_backend_fails(monkeypatch, error):
    class Planted(NumpyBackend):
        def backward(self, problem, upstream, into, settings):
            into.Z[1, 2] += error
            return super().backward(problem, upstream, into, settings)

    monkeypatch.setitem(backends._BUILT_IN, "planted", "")
    monkeypatch.setitem(backends._started, "planted", Planted())
    report = ps.checkgrad(ps.RBF(), *random_case()[:2], backend="planted")
    assert not report
    assert failures(report) == ["Z"]
    assert "FAILED" in str(report)


def test_differences_catch_a_fault_that_the_reference_shares(monkeypatch):
    right = operands._joint_vjp
    monkeypatch.setattr(operands, "_joint_vjp", lambda *arrays: 1.0001 * right(*arrays))
    # No other test has this structure, so its program is compiled with the fault in it.
    report = ps.checkgrad(ps.RBF() * ps.RBF(), *random_case(points=11, columns=2)[:2])
    assert failures(report) == ["RBF.lengthscale"] * 2
