"""`psi1`, `cross_psi2` and ``wanted``: right for every kernel and form, and no more."""

import tracemalloc

import GPy
import numpy as np
import pytest

import psistats as ps
from psistats.backends import Form
from psistats.backends.reference import NumpyBackend
from psistats.covariances.base import Pair
from psistats.inputs import read_inputs
from psistats.program.arguments import SUMS, Arguments, Gradients, Outputs, Statistics
from psistats.psicomp import engine_of
from tests.cases import random_case
from tests.oracles import assert_all_close, assert_close, finite_differences, grid

pytestmark = pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
forms = pytest.mark.parametrize("form", list(Form), ids=lambda form: form.name.lower())


class Unknown(GPy.kern.RatQuad):
    def K_of_r(self, r):
        return super().K_of_r(r)


KERNELS = {
    "rbf": ps.RBF(1.3, [1.5, 2.0]),
    "linear": ps.Linear([0.4, 0.9]),
    "bias": ps.Bias(0.7),
    "white": ps.White(0.7),
    "sum": ps.RBF(0.8, 1.7, 1) + ps.RBF(1.1, 2.0) + ps.Linear(0.6, 0) + ps.Bias(0.3) + ps.White(),
    "product": (ps.RBF(1.2, 2.0, 0) + ps.Bias(0.5)) * ps.Linear(0.7, 1),
    "gpy": GPy.kern.RBF(1, 0.9, 1.4, active_dims=[1]) + GPy.kern.Linear(2),
    "quadrature": Unknown(2, lengthscale=2.0),
}


def tolerance(form, *names):
    is_approximate = "quadrature" in names or ("product" in names and form == Form.FULL_GAUSSIAN)
    return 1e-9 if is_approximate else 1e-12


def integrated(kern_a, Z_a, kern_b, Z_b, q):
    grids = (grid(read_inputs(q), n, 50) for n in range(len(q.mean)))
    return np.array([(kern_a.K(x, Z_a).T * mass) @ kern_b.K(x, Z_b) for x, mass in grids])


@forms
@pytest.mark.parametrize("name", KERNELS)
def test_psi1_matches_integration(name, form):
    Z, q, _ = random_case(form, 3, 4, 2)
    expected = integrated(ps.Bias(), Z[:1], KERNELS[name], Z, q)[:, 0]
    for backend in ("auto", "numpy"):
        assert_close(ps.psi1(KERNELS[name], Z, q, backend), expected, tolerance(form, name))


def pair_of(a, b):
    """Of a pair and its mirror image one is left to the slow tests, unless it has the sum."""
    is_slow = a > b and "sum" not in (a, b)
    return pytest.param((a, b), id=f"{a}-{b}", marks=[pytest.mark.slow] * is_slow)


@forms
@pytest.mark.parametrize("names", [pair_of(a, b) for a in KERNELS for b in KERNELS])
def test_cross_psi2_matches_integration(names, form):
    Z, q, _ = random_case(form, 2, 7, 2)
    sides, weights = (KERNELS[names[0]], Z[:4], KERNELS[names[1]], Z[4:]), np.array([0.7, -1.2])
    expected, allowed = integrated(*sides, q), tolerance(form, *names)
    assert_close(ps.cross_psi2(*sides, q, per_row=True), expected, allowed)
    assert_close(ps.cross_psi2(*sides, q, "numpy"), expected.sum(axis=0), allowed)
    weighted = weights[:, None, None] * expected
    assert_close(ps.cross_psi2(*sides, q, weights=weights), weighted.sum(axis=0), allowed)
    assert_close(ps.cross_psi2(*sides, q, weights=weights, per_row=True), weighted, allowed)


@forms
@pytest.mark.parametrize("other", ["rbf", "product", "matern"])
def test_a_cross_program_has_every_gradient(form, other):
    """No public function asks for these yet, but they come from the same formulas."""
    Z, q, _ = random_case(form, 2, 5, 2)
    kernel = Pair(KERNELS["sum"], KERNELS.get(other, ps.Matern52(0.9, 1.3)))
    weights, upstream = np.array([[0.7], [-1.2]]), np.random.default_rng(0).normal(size=(1, 3, 2))
    arguments = Arguments.of(kernel, Z[:3], read_inputs(q), None, weights, other_Z=Z[3:])
    program = engine_of(ps.PSICOMP(nodes=16)).program(arguments, Outputs(False, None, SUMS))
    found = program.backward(arguments, Statistics(psi2=upstream), frozenset(Gradients._fields))
    for name, gradient in found._asdict().items():
        if (array := getattr(arguments, name)) is not None:
            expected = finite_differences(
                lambda: np.vdot(upstream, program.forward(arguments)[0].psi2),
                array,
                symmetric=array.ndim == 3,
            )
            assert_close(gradient, expected, 1e-7)


def test_cross_psi2_gives_gpy_kernels_all_columns_and_names_what_is_wrong():
    Z, q, _ = random_case(columns=2)
    sides = GPy.kern.RBF(1, active_dims=[1]), Z, GPy.kern.Linear(1), Z[:2]
    assert_close(ps.cross_psi2(*sides, q, per_row=True), integrated(*sides, q), 1e-12)
    with pytest.raises(ValueError, match="reads column 2, but Q = 2"):
        ps.cross_psi2(GPy.kern.RBF(3), Z, ps.RBF(), Z, q)
    with pytest.raises(ValueError, match=r"Z_b has shape \(4, 1\)"):
        ps.cross_psi2(ps.RBF(), Z, ps.RBF(), Z[:, :1], q)
    with pytest.raises(ValueError, match=r"Z_a\[0, 0\] is nan"):
        ps.cross_psi2(ps.RBF(), Z * np.nan, ps.RBF(), Z, q)


@pytest.mark.parametrize("name", KERNELS)
def test_no_rows(name):
    Z, q, _ = random_case(count=0, columns=2)
    assert ps.psi1(KERNELS[name], Z, q).shape == (0, 4)
    assert_close(ps.cross_psi2(KERNELS[name], Z, ps.RBF(), Z[:3], q), np.zeros((4, 3)), 0)


@pytest.mark.parametrize("kern", [ps.RBF() + ps.Linear(), ps.Matern32()], ids=repr)
def test_psi1_makes_nothing_of_the_size_of_psi2(kern):
    Z, q, _ = random_case(count=1, points=3000, columns=2)
    ps.psi1(kern, Z[:2], q)  # which imports what it needs
    tracemalloc.start()
    ps.psi1(kern, Z, q)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 3000**2 / 5


@forms
@pytest.mark.parametrize("count", [3, 20])
@pytest.mark.parametrize("name", KERNELS)
def test_each_gradient_alone_is_the_same_and_the_others_are_none(name, count, form):
    Z, q, upstream = random_case(form, count, 4, 2)
    psicomp, case = ps.PSICOMP(nodes=16), (KERNELS[name], *upstream, Z, q)
    every = psicomp.psiDerivativecomputations(*case)
    for wanted in (*([field] for field in every._fields), ("dZ", "dmu"), set(), "dS"):
        some = psicomp.psiDerivativecomputations(*case, wanted=wanted)
        assert type(some) is type(every)
        kept = [field for field in every._fields if getattr(some, field) is not None]
        assert kept == [field for field in every._fields if field in wanted]
        assert_all_close(
            *([getattr(each, field) for field in kept] for each in (some, every)), 1e-13
        )


def test_the_backend_is_asked_for_no_other_gradient(monkeypatch):
    def recording(self, batch, arrays, upstreams, into, settings):
        asked.append([target.shape for target in into if target is not None])

    asked, (Z, q, upstream) = [], random_case()
    monkeypatch.setattr(NumpyBackend, "backward_many", recording)
    for wanted in ("dZ", "dmu"), ("dS",), ():
        ps.psiDerivativecomputations(ps.RBF(), *upstream, Z, q, "numpy", wanted=wanted)
    assert asked == [[(5, 3), (4, 3)], [(5, 3)]]


def test_a_gradient_that_does_not_exist_is_refused():
    Z, q, upstream = random_case()
    for name in ("dgamma", "dtheta", "Z"):
        with pytest.raises(ValueError, match=f"wanted holds '{name}'.*dvariance, dlengthscale, dZ"):
            ps.psiDerivativecomputations(ps.RBF(), *upstream, Z, q, wanted=["dZ", name])
