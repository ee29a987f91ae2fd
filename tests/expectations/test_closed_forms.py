"""Closed forms against integration of ``K``, mpmath and finite differences."""

import functools
import itertools
import operator

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import psistats as ps
from psistats.rows import Form
from tests.cases import evaluate, inputs_of, random_case, random_rows, random_upstream
from tests.oracles import assert_all_close, assert_close, finite_differences, integrate

pytestmark = pytest.mark.filterwarnings("error::psistats.ApproximationWarning")
BACKENDS = ps.available_backends()
forms = pytest.mark.parametrize("form", list(Form), ids=lambda form: form.name.lower())
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def random_leaf(kinds, columns, rng):
    dims = rng.permutation(columns)[: rng.integers(1, len(columns) + 1)].tolist()
    kind, size = rng.choice(kinds), rng.choice([1, len(dims)])
    if kind == "rbf":
        return ps.RBF(rng.uniform(0.5, 2), rng.uniform(1.5, 3, size).squeeze(), dims)
    if kind == "linear":
        return ps.Linear(rng.uniform(0.2, 1, size).squeeze(), dims)
    return (ps.Bias if kind == "bias" else ps.White)(rng.uniform(0.5, 2))


def random_tree(columns, rng, disjoint, depth=2, kinds=("rbf", "rbf", "linear", "bias", "white")):
    """Any kernel that is promised a closed form."""
    moves = ["sum", "sum", "product", *["disjoint"] * 2 * (disjoint and len(columns) > 1)]
    move = rng.choice(moves) if depth else "leaf"
    if move == "leaf":
        return random_leaf(kinds, columns, rng)
    if move == "disjoint":
        halves = np.split(rng.permutation(columns), [rng.integers(1, len(columns))])
        return operator.mul(*(random_tree(h, rng, disjoint, depth - 1, kinds) for h in halves))
    if move == "product":
        kinds = ("rbf", "rbf", "bias")
    parts = (random_tree(columns, rng, disjoint, depth - 1, kinds) for _ in range(2))
    return functools.reduce(operator.add if move == "sum" else operator.mul, parts)


@forms
@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 30))]
)
def test_random_trees(form, seed):
    rng = np.random.default_rng(seed)
    kern = random_tree(np.arange(3), rng, disjoint=form != Form.FULL_GAUSSIAN)
    Z, q, _ = random_case(form, 2, 3, 3, seed)
    psi0, psi1, psi2n = integrate(kern, Z, q._rows(), 26)
    weights = rng.normal(size=2)
    for backend in ("numpy", "auto"):
        psicomp = ps.PSICOMP(backend)
        per_row = psicomp.psicomputations(kern, Z, q, return_psi2_n=True)
        assert_all_close(per_row, (psi0, psi1, psi2n), 1e-12)
        summed = psicomp.psicomputations(kern, Z, q, weights=weights)
        assert_all_close(summed, (psi0, psi1, np.tensordot(weights, psi2n, 1)), 1e-12)
        assert np.array_equal(summed.psi2, summed.psi2.T)
    report = ps.checkgrad(kern, Z, q)
    assert report, f"{kern}\n{report}"


KERNELS = {
    "ard rbf": lambda: ps.RBF(1.3, [1.5, 2.0]),
    "isotropic rbf": lambda: ps.RBF(1.3, 1.5),
    "ard linear": lambda: ps.Linear([0.4, 0.9]),
    "isotropic linear": lambda: ps.Linear(0.6),
    "sum": lambda: ps.Linear([0.4, 0.9]) + ps.RBF(1.3, [1.5, 2.0]) + ps.Bias(0.3) + ps.White(0.2),
    "two rbfs": lambda: ps.RBF(0.8, 1.7, slice(1, None)) + ps.RBF(1.3, [1.5, 2.0], [1, 0]),
    "tangled": lambda: ps.Linear([0.4, 0.9]) + ps.RBF(1.2, 2.0, [0]) * ps.Linear(0.7, [1]),
    "linear product": lambda: ps.Linear(0.4, [0]) * ps.Linear(0.7, [1]) + ps.Linear([0.3, 0.5]),
    "noisy product": lambda: ps.White(0.5) * ps.Linear(0.7) + ps.Bias(2.0) * ps.Linear(0.3, [1]),
}


@forms
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_values_and_every_gradient_entry(name, per_row, form):
    if form == Form.FULL_GAUSSIAN and name in ("tangled", "linear product"):
        pytest.skip("correlated inputs do not factorise")
    kern, psicomp = KERNELS[name](), ps.PSICOMP(cache=False)
    Z, q, upstream = random_case(form, 2, 3, 2, per_row=per_row)
    weights, rows = np.array([0.7, -1.2]), q._rows()
    exact = psicomp.psicomputations(kern, Z, q, return_psi2_n=True)
    assert_all_close(exact, integrate(kern, Z, rows), 1e-13)

    def objective():
        values = psicomp.psicomputations(kern, Z, q, per_row, weights)
        return sum(map(np.vdot, upstream, values))

    parameters = []
    for leaf in kern.leaves():
        for attribute in leaf.parameter_table:
            parameters.append(np.array(getattr(leaf, attribute)))
            setattr(leaf, attribute, parameters[-1])
    gradients = psicomp.psiDerivativecomputations(kern, *upstream, Z, q, weights)
    first = gradients._fields.index("dZ")
    expected = np.hstack([finite_differences(objective, each) for each in parameters])
    assert_close(np.hstack(gradients[:first]), expected, 1e-8)
    for gradient, array in zip(gradients[first:], (Z, *rows), strict=False):
        assert_close(
            gradient, finite_differences(objective, array, symmetric=array.ndim == 3), 1e-8
        )


@pytest.mark.parametrize(("length", "variance"), [(1.3, 0.6), (0.02, 4.0), (300.0, 1e-4)])
def test_against_mpmath(length, variance):
    mean, Z = 0.4, np.array([[0.01], [-0.02]])
    inputs = [(1.0, ps.Gaussian([[mean]], variance))]
    inputs += [(on, ps.SpikeAndSlab([[mean]], variance, on)) for on in (0.0, 0.3, 1.0)]

    def rbf(x, z):
        return 1.5 * mpmath.exp(-(((x - z) / length) ** 2) / 2)

    @mpmath.workdps(25)
    def slab_and_spike(function):
        deviation = mpmath.sqrt(variance)
        cuts = [mean + k * deviation for k in (-14, -3, 0, 3, 14)]
        cuts += [k * length for k in (-9, 0, 9) if cuts[0] < k * length < cuts[-1]]
        slab = mpmath.quad(lambda x: function(x) * mpmath.npdf(x, mean, deviation), sorted(cuts))
        return slab, function(mpmath.mpf(0))

    for kern, k in ((ps.RBF(1.5, length), rbf), (ps.Linear(0.7), lambda x, z: 0.7 * x * z)):
        ends = [
            slab_and_spike(lambda x, k=k: k(x, x)),
            slab_and_spike(lambda x, k=k: k(x, -0.02)),
            slab_and_spike(lambda x, k=k: k(x, 0.01) * k(x, -0.02)),
        ]
        for backend, (on, q) in itertools.product(BACKENDS, inputs):
            psi0, psi1, psi2 = ps.psicomputations(kern, Z, q, backend)
            expected = [float(on * slab + (1 - on) * spike) for slab, spike in ends]
            found = [psi0[0], psi1[0, 1], psi2[0, 1]]
            assert found == pytest.approx(expected, rel=1e-14, abs=0), (backend, q)


@seeded
@given(
    form=st.sampled_from(Form),
    shape=st.tuples(st.integers(1, 140), st.integers(1, 20), st.integers(1, 12)),
    unit=st.floats(-60, 60),
    length=st.floats(-0.3, 3),
    spread=st.floats(-12, 3),
    per_row=st.booleans(),
)
def test_backends_agree_over_shapes_and_scales(form, shape, unit, length, spread, per_row):
    rng, (count, points, columns), unit = np.random.default_rng(0), shape, 10**unit
    rows = random_rows(form, count, columns, rng)
    q = inputs_of(
        rows._replace(mean=rows.mean * unit, variance=rows.variance * unit**2 * 10**spread)
    )
    kern = ps.RBF(2.0, unit * 10**length * rng.uniform(1, 2, columns))
    Z, upstream = (
        unit * rng.normal(size=(points, columns)),
        random_upstream(count, points, rng, per_row),
    )
    fast, slow = (evaluate(ps.PSICOMP(name), kern, Z, q, upstream) for name in ("auto", "numpy"))
    assert_all_close(fast[:3], slow[:3], 1e-13)
    assert_all_close(fast[3:], slow[3:], 1e-8)  # sums of terms of either sign


@seeded
@given(form=st.sampled_from(Form), unit=st.floats(-100, 100), seed=st.integers(0, 99))
def test_units_do_not_matter(form, unit, seed):
    Z, q, _ = random_case(form, 2, 3, 2, seed)
    rows, unit = q._rows(), 10**unit
    scaled = inputs_of(rows._replace(mean=rows.mean * unit, variance=rows.variance * unit**2))
    kern = ps.RBF(1.3, 2 * unit) + ps.Linear(unit**-2)
    expected = integrate(ps.RBF(1.3, 2.0) + ps.Linear(), Z, rows)
    assert_all_close(
        ps.psicomputations(kern, Z * unit, scaled, return_psi2_n=True), expected, 1e-12
    )


def test_rbf_plus_linear_matches_a_grid():
    kern, Z = ps.RBF() + ps.Linear(), np.array([[1.0, 1.0], [1.0, -1.0]])
    q = ps.Gaussian([[0.3, -0.2]], 0.5)
    expected = integrate(kern, Z, q._rows(), 80)
    assert_all_close(ps.psicomputations(kern, Z, q, return_psi2_n=True), expected, 1e-13)


@pytest.mark.parametrize("backend", ["numpy", "auto"])
@pytest.mark.parametrize(
    "covariance",
    [0.2 * np.eye(3) + 0.1, np.outer([0.5, -0.3, 0.2], [0.5, -0.3, 0.2]), np.zeros((3, 3))],
    ids=["regular", "rank one", "zero"],
)
def test_overlapping_sum_under_correlated_inputs(covariance, backend):
    kern = ps.RBF(active_dims=[0, 1]) + ps.Linear([0.5, 1.5], active_dims=[1, 2])
    Z, q, _ = random_case(count=2)
    q = ps.FullGaussian(q.mean, covariance)
    values = ps.psicomputations(kern, Z, q, backend, return_psi2_n=True)
    assert_all_close(values, integrate(kern, Z, q._rows()), 1e-12)
    assert ps.checkgrad(kern, Z, q, backend)


def test_diagonal_covariance_reproduces_gaussian():
    kern, (Z, q, upstream) = KERNELS["sum"]() + ps.RBF(0.5, 0.7), random_case(columns=2)
    full = ps.FullGaussian(q.mean, q.variance[:, :, None] * np.eye(2))
    *results, dS = evaluate(ps.PSICOMP(), kern, Z, full, upstream)
    expected = evaluate(ps.PSICOMP(), kern, Z, q, upstream)
    assert_all_close([*results, np.einsum("nqq->nq", dS)], expected, 1e-13)


@forms
def test_common_offset_leaves_sums_and_products_of_rbfs_unchanged(form):
    kern = ps.RBF(1.3, [1.5, 2.0]) * ps.RBF(0.5, 3.0, [1]) + ps.RBF(0.4, 0.8) + ps.Bias()
    Z, q, upstream = random_case(form, columns=2)
    if form == Form.SPIKE_AND_SLAB:
        q.binary_prob[:] = 1
    q.mean += 1e9
    far = evaluate(ps.PSICOMP(), kern, Z + 1e9, q, upstream)
    q.mean -= 1e9
    assert_all_close(far[:7], evaluate(ps.PSICOMP(), kern, Z + 1e9 - 1e9, q, upstream)[:7], 1e-13)


def test_a_kernel_used_twice_gets_two_gradients():
    kern, (Z, q, upstream) = ps.RBF(1.3, 2.0), random_case()
    dtheta = ps.psiDerivativecomputations(kern + kern, *upstream, Z, q).dtheta
    doubled = ps.psiDerivativecomputations(ps.RBF(2.6, 2.0), *upstream, Z, q)
    assert_close(dtheta, np.tile([doubled.dvariance, doubled.dlengthscale / 2], 2), 1e-13)
