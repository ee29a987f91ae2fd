"""The native backend's methods: each is as accurate as the reference, wherever it is chosen."""

import numpy as np
import pytest

import psistats as ps
from psistats.backends import Sensitivities, Settings, native
from psistats.backends.cpu import CpuBackend, _as_batch, _without_results
from psistats.backends.reference import NumpyBackend
from psistats.models import SparseGPRegression
from psistats.rows import Form
from tests.cases import evaluate, random_case
from tests.conformance import (
    REDUCTIONS,
    as_batch,
    random_expectations,
    random_problem,
    run,
    upstream_for,
)
from tests.oracles import assert_all_close, assert_close, integrate, remembered

pytestmark = pytest.mark.skipif("cpu" not in ps.available_backends(), reason="it was not built")

GRID, PRODUCTS, PAIR_LOOP = "grid", "matrix products", "pair loop"
STRUCTURED = {
    "products": (PRODUCTS, Form.GAUSSIAN, 5),
    **{f"grid {columns}": (GRID, Form.GAUSSIAN, columns) for columns in (1, 2, 3)},
    **{f"slab grid {columns}": (GRID, Form.SPIKE_AND_SLAB, columns) for columns in (1, 2, 3)},
}
each_structure = pytest.mark.parametrize(
    ("method", "form", "columns"), STRUCTURED.values(), ids=STRUCTURED
)
each_pair = pytest.mark.parametrize("pair", ["symmetric", "cross"])


@pytest.fixture(params=native.supported_variants() if "cpu" in ps.available_backends() else [])
def backend(request):
    return CpuBackend(request.param)


def problem_for(method, form, pair, reduction, shape, seed=0):
    """Three columns of a `random_problem` are two dimensions, which one side alone may read."""
    count, points, columns = shape
    problem = random_problem(form, pair, reduction, (count, points, columns + (columns > 2)), seed)
    if method == PRODUCTS:
        problem.rows.variance[:] = problem.rows.variance[0]
    return problem


@remembered
def reference(problem):
    return run(NumpyBackend(), problem)


def method_of(backend, problem, settings=None):
    (method,) = backend.methods(*_as_batch(problem), settings or Settings())
    return method


def assert_accurate(found, expected):
    assert_close(found[0], expected[0], 1e-12)
    assert_all_close(found[1:8], expected[1:8], 1e-10)
    # dgamma is slab less spike, which cancel in the reference too. Each is as large as dweights.
    if len(found) > 8:
        assert_close(*(np.append(each[8], each[2]) for each in (found, expected)), 1e-10)


def forced(method, kern, Z, q):
    signature = ps.PSICOMP().plan(kern, Z, q).problem
    return ps.TuningChoices({signature: {"backend": "cpu", "method": method}}).apply


@each_structure
@each_pair
@pytest.mark.parametrize("reduction", ["sum", "weighted sums"])
@pytest.mark.parametrize("size", [(3, 2), (75, 13)], ids=str)
def test_matches_the_reference(backend, method, form, columns, pair, reduction, size):
    problem, settings = (
        problem_for(method, form, pair, reduction, (*size, columns)),
        Settings(method=method),
    )
    assert method_of(backend, problem, settings) == method
    assert_all_close(run(backend, problem, settings), reference(problem), 1e-12)


def test_products_of_more_points_than_are_taken_at_once(backend):
    for pair in "symmetric", "cross":
        problem = problem_for(PRODUCTS, Form.GAUSSIAN, pair, "weighted sums", (9, 107, 4))
        found = run(backend, problem, Settings(method=PRODUCTS))
        assert_all_close(found, run(backend, problem, Settings(method=PAIR_LOOP)), 1e-13)


def distort(problem, rng, method):
    """Offsets, distant clusters, short and long lengthscales, and degenerate points."""
    (mean, variance, probability), Z = problem.rows, problem.Z
    for lengths in {id(each): each for each in (problem.left, problem.right)}.values():
        lengths *= 10 ** rng.choice([-1.5, -0.7, 0, 0, 0, 1, 2, 4], len(lengths))
    variance *= rng.choice([0, 1e-6, 1e-2, 1, 1, 1e3], mean.shape[1])
    if method != PRODUCTS and rng.random() < 0.3:
        variance *= 10 ** rng.uniform(-6, 6, variance.shape)
    if rng.random() < 0.3:
        Z[1:] = Z[0] + rng.choice([0, 1e-9, 1e-4]) * Z[1:]
    if rng.random() < 0.2:
        mean[:] = Z[0] + 1e-5 * mean
    for points in mean, Z:
        if rng.random() < 0.4:
            points[:: rng.integers(1, 4), rng.integers(Z.shape[1])] += rng.choice([4, 12, 40, 1e7])
    offset = rng.choice([0, 0, 1e4, 1e11], Z.shape[1])
    mean += offset
    Z += offset
    if probability is not None and rng.random() < 0.3:
        probability[:] = probability.round()


@each_structure
def test_awkward_problems_are_right_on_either_side_of_every_guard(backend, method, form, columns):
    taken, count = [], 25 if columns == 3 else 100
    for seed in range(count):
        rng = np.random.default_rng(seed)
        pair, reduction = rng.choice(["symmetric", "cross"]), rng.choice(["sum", "weighted sums"])
        shape = rng.integers(9, 40), rng.integers(2, 9), columns
        problem = problem_for(method, form, pair, reduction, shape, seed)
        distort(problem, rng, method)
        settings = Settings(method=method, memory_limit=2**23)
        taken.append(method_of(backend, problem, settings))
        found, expected = run(backend, problem, settings), reference(problem)
        if np.abs(expected[0]).max() > 1e-250:
            assert_accurate(found, expected)
    assert taken.count(method) >= count // 12
    assert (PAIR_LOOP in taken) == (method == GRID)


@pytest.mark.parametrize("form", list(Form)[:2])
@pytest.mark.parametrize("distance", [0, 6, 20])
def test_every_entry_on_the_grid_keeps_its_relative_accuracy(backend, form, distance):
    problem, settings = random_problem(form, "symmetric", "sum", (30, 12, 2)), Settings(method=GRID)
    problem.Z[:6, 0] *= 8
    problem.rows.mean[1:, 1] += distance
    problem = problem._replace(weights=np.r_[0.0, np.ones(29)][:, None])
    expected = NumpyBackend().forward(problem, settings)
    assert method_of(backend, problem, settings) == GRID
    assert expected.min() < 1e-12 * expected.max()
    np.testing.assert_allclose(backend.forward(problem, settings), expected, rtol=3e-13)


def wide_problem(pair, reduction, lengths):
    """Points and rows that span many lengthscales, as those of a fitted model do."""
    problem = problem_for(GRID, Form.GAUSSIAN, pair, reduction, (60, 40, len(lengths)))
    rng, columns = np.random.default_rng(0), problem.Z.shape[1]
    for points in problem.Z, problem.rows.mean:
        points[...] = rng.uniform(size=points.shape) * np.resize(lengths, columns)
    problem.rows.variance[...] *= 0.05
    return problem


def has_windows(backend, problem, settings):
    plan = backend._plan(*_without_results(*_as_batch(problem), True), settings)
    return bool(plan.methods & native.WINDOWS)


@each_pair
@pytest.mark.parametrize("reduction", ["sum", "weighted sums"])
@pytest.mark.parametrize("lengths", [[60], [25, 25], [40, 3], [3, 40], [22, 3, 22]], ids=str)
def test_pairs_read_windows_of_a_wide_grid(backend, pair, reduction, lengths):
    problem, settings = wide_problem(pair, reduction, lengths), Settings(1, method=GRID)
    assert has_windows(backend, problem, settings)
    found = run(backend, problem, settings)
    assert_all_close(found, reference(problem), 1e-12)
    assert_all_close(run(backend, problem, settings._replace(threads=3)), found, 0)


def test_a_pair_far_from_all_rows_keeps_its_relative_accuracy_among_windows(backend):
    problem, settings = wide_problem("symmetric", "sum", [25, 25]), Settings(method=GRID)
    problem.rows.mean[...] /= 2
    expected = NumpyBackend().forward(problem, settings)
    assert has_windows(backend, problem, settings)
    assert np.diagonal(expected[0]).min() < 1e-30 * expected.max()
    np.testing.assert_allclose(backend.forward(problem, settings), expected, 1e-12, 1e-280)


@pytest.mark.parametrize("form", list(Form)[:2])
def test_long_lengthscales_leave_the_grid_before_their_gradient_suffers(backend, form):
    taken = []
    for length in np.logspace(0, 3, 19):
        problem, settings = (
            random_problem(form, "symmetric", "sum", (30, 6, 2)),
            Settings(method=GRID),
        )
        problem.right[0] = length
        taken.append(method_of(backend, problem, settings))
        found, expected = run(backend, problem, settings), reference(problem)
        assert found[4][0] == pytest.approx(expected[4][0], rel=1e-10, abs=0)
    assert (taken[0], taken[-1]) == (GRID, PAIR_LOOP)


@pytest.mark.parametrize("method", [GRID, PRODUCTS])
@pytest.mark.parametrize("where", ["mean", "variance", "Z", "right"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300, 5.6e-309])
def test_extremes_give_what_the_pair_loop_gives(backend, method, where, value):
    problem = problem_for(method, Form.GAUSSIAN, "symmetric", "sum", (20, 4, 2))
    array = getattr(problem.rows if where in ("mean", "variance") else problem, where)
    array[np.s_[:, 0] if where == "variance" else (0,) * array.ndim] = value
    found, expected = (run(backend, problem, Settings(method=each)) for each in (method, PAIR_LOOP))
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-12, atol=1e-300)
    for gradient, wanted in zip(found[1:], expected[1:], strict=True):
        if np.isfinite(wanted).all():
            np.testing.assert_allclose(gradient, wanted, rtol=1e-9, atol=1e-13)
        else:
            assert not np.isfinite(gradient).all()


@each_structure
def test_results_repeat_bit_for_bit_at_any_thread_count(backend, method, form, columns):
    problem = problem_for(
        method, form, "symmetric", "sum", (600 if columns == 3 else 2500, 40, columns)
    )
    settings = Settings(threads=3, method=method)
    assert method_of(backend, problem, settings) == method
    assert backend.footprint(problem, True, settings).threads > 1
    expected = run(backend, problem, settings._replace(threads=1))
    assert_all_close(run(backend, problem, settings), expected, 0)


@remembered
def reference_of_batch(batch, arrays):
    """The values, random upstream gradients, and the gradients that they give."""
    rng, values = np.random.default_rng(1), NumpyBackend().forward_many(batch, arrays, Settings())
    upstreams = [rng.normal(size=each.shape) for each in values]
    gradients = [*map(np.zeros_like, arrays)]
    NumpyBackend().backward_many(batch, arrays, upstreams, gradients, Settings())
    return values, upstreams, gradients


@pytest.mark.parametrize("method", [PAIR_LOOP, PRODUCTS, GRID])
@pytest.mark.parametrize("form", list(Form))
@pytest.mark.parametrize("count", [2, 45])
def test_sums_of_rbfs_in_two_passes_or_one_whichever_gradients_are_wanted(
    backend, method, form, count
):
    rows, expectations = random_expectations(form, count)
    one_sum = expectations[2]._replace(weights=expectations[3].weights)
    rows.variance[1:] = rows.variance[0] if method == PRODUCTS else rows.variance[1:]
    batch, arrays = as_batch(rows, [*expectations, one_sum])
    settings = Settings(method=method if count > 2 else None)
    applies = form == Form.GAUSSIAN or (form == Form.SPIKE_AND_SLAB and method == GRID)
    assert count == 2 or not applies or method in backend.methods(batch, arrays, settings)
    values, upstreams, gradients = reference_of_batch(batch, arrays)
    assert_all_close(backend.forward_many(batch, arrays, settings), values, 1e-13)
    for wanted in [slice(None), *(slice(at, at + 1) for at in range(len(arrays)))]:
        for compute in backend.backward_many, backend.single_pass_many:
            into = [None] * len(arrays)
            into[wanted] = map(np.zeros_like, arrays[wanted])
            found = compute(batch, arrays, upstreams, into, settings)
            assert_all_close(into[wanted], gradients[wanted], 1e-12)
        assert_all_close(found, values, 1e-13)


def with_fixed_weights(backend, problem, settings):
    """Like `run`, without the gradient for the weights."""
    into = Sensitivities(problem.rows.zeros(), np.zeros(problem.Z.shape), None)
    parameters = backend.backward(problem, upstream_for(problem), into, settings)
    dleft, dright = parameters[:-1].reshape(2, -1)
    by_side = [dleft + dright] if problem.left is problem.right else [dleft, dright]
    drows = [each for each in into.rows if each is not None]
    return [backend.forward(problem, settings), into.Z, *by_side, parameters[-1], *drows]


@remembered
def reference_with_fixed_weights(problem):
    return with_fixed_weights(NumpyBackend(), problem, Settings())


@each_pair
@pytest.mark.parametrize("form", list(Form))
@pytest.mark.parametrize(("count", "points"), [(64, 3), (203, 7), (2100, 6)])
@pytest.mark.parametrize("scaled", [False, True])
def test_many_masks_cost_their_gaps_and_lose_no_accuracy(
    backend, form, pair, count, points, scaled
):
    rng, problem = np.random.default_rng(0), random_problem(form, pair, "sum", (count, points, 5))
    weights = 1.0 * (rng.random((count, 37)) < np.r_[0, 1, [0.05] * 5, 0.5, [0.9] * 29])
    weights[5] = 0
    weights *= rng.uniform(0.1, 10, (count, 1)) ** scaled
    problem = problem._replace(weights=weights)
    found = with_fixed_weights(backend, problem, Settings())
    plain = with_fixed_weights(backend, problem, Settings(method=PAIR_LOOP))
    assert_all_close(found, reference_with_fixed_weights(problem), 1e-12)
    assert not found[0][0].any()
    assert method_of(backend, problem) == "masked pair loop"
    for ours, other in zip(found[:2], plain, strict=False):  # so the other order of sums was used
        assert not np.array_equal(ours, other)
    assert_all_close(with_fixed_weights(backend, problem, Settings(threads=3)), found, 0)


@pytest.mark.parametrize("is_covariance", [False, True])
def test_a_masked_sum_is_accurate_even_if_it_lacks_the_heaviest_rows(backend, is_covariance):
    problem = random_problem(Form.GAUSSIAN, "symmetric", "sum", (200, 4, 5))
    weights = 1.0 * (np.random.default_rng(0).random((200, 40)) < 0.9)
    weights[:4] *= 1e12 * (np.arange(40) > 0)
    problem = problem._replace(weights=weights, is_covariance=is_covariance)
    assert method_of(backend, problem) == "masked pair loop"
    q = ps.Gaussian(problem.rows.mean, problem.rows.variance)
    assert "masked pair loop" in ps.PSICOMP().plan(ps.RBF(), problem.Z, q, weights=weights).method
    found, expected = (each.forward(problem, Settings())[0] for each in (backend, NumpyBackend()))
    assert_close(found, expected, 1e-13)


@each_pair
@pytest.mark.parametrize("form", list(Form))
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("widest", [-10, -1, 3])
def test_covariances_match_the_reference(backend, form, pair, reduction, widest):
    problem = random_problem(form, pair, reduction, (70, 7, 4))._replace(is_covariance=True)
    problem.rows.variance.T[...] *= np.logspace(-12, widest, 70)
    found = run(backend, problem, Settings(threads=1, block_rows=32))
    assert_all_close(found, reference(problem), 1e-11)
    assert_all_close(run(backend, problem, Settings(threads=3, block_rows=32)), found, 0)


@each_pair
@pytest.mark.parametrize("reduction", ["sum", "rows"])
@pytest.mark.parametrize("shared", [0.0, 0.7])
def test_the_slabs_short_series_loses_no_accuracy(backend, pair, reduction, shared):
    for scatter in 0, *np.logspace(-15, 0.5, 32):
        problem = random_problem(Form.SPIKE_AND_SLAB, pair, reduction, (40, 6, 4))
        problem.rows.variance[:] = shared + scatter * problem.rows.variance
        found, expected = run(backend, problem, Settings(method=PAIR_LOOP)), reference(problem)
        np.testing.assert_allclose(found[0], expected[0], rtol=2e-14)
        assert_all_close(found, expected, 1e-13)


@pytest.mark.parametrize(
    ("count", "points", "columns", "variance", "per_row", "expected"),
    [
        (3000, 60, 6, "one", False, PRODUCTS),
        (3000, 60, 6, "all but the last", False, PAIR_LOOP),
        (300, 20, 6, "one", True, PAIR_LOOP),
        (3000, 60, 1, "any", False, GRID),
        (3000, 60, 2, "any", False, GRID),
        (3000, 300, 2, "one", False, GRID),
        (3000, 8, 2, "any", False, PAIR_LOOP),
        (30, 60, 2, "any", False, PAIR_LOOP),
        (3000, 30, 3, "any", False, PAIR_LOOP),
        (100_000, 300, 3, "any", False, GRID),
    ],
)
def test_the_plan_names_the_cheapest_method(count, points, columns, variance, per_row, expected):
    Z, q, _ = random_case(count=count, points=points, columns=columns)
    q.variance[: {"one": count, "all but the last": count - 1, "any": 0}[variance]] = 0.3
    plan = ps.PSICOMP("cpu").plan(ps.RBF(lengthscale=2.0), Z, q, per_row)
    assert plan.method == f"closed form ({expected})"


def test_each_term_of_a_sum_takes_its_own_method():
    Z, q, upstream = random_case(count=1500, points=40, columns=7)
    q.variance[:, 1:5], weights = 0.2, np.linspace(-1, 2, 1500)
    kern = ps.RBF(active_dims=0) + ps.RBF(0.5, 2.0, [1, 2, 3, 4]) + ps.Linear()
    assert ps.PSICOMP().plan(kern, Z, q).method == "closed form (pair loop, matrix products, grid)"
    found = evaluate(ps.PSICOMP(), kern, Z, q, upstream, weights)
    expected = forced(PAIR_LOOP, kern, Z, q)(evaluate)(ps.PSICOMP(), kern, Z, q, upstream, weights)
    assert not np.array_equal(found[2], expected[2])
    assert_all_close(found, expected, 1e-12)


@pytest.mark.parametrize(("method", "form"), [(GRID, 0), (GRID, 1), (PRODUCTS, 0)])
def test_values_match_integration(method, form):
    kern, (Z, q, _) = ps.RBF(1.3, [0.9, 1.4]), random_case(Form(form), columns=2)
    q.variance[1:] = q.variance[0] if method == PRODUCTS else q.variance[1:]
    choose = forced(method, kern, Z, q)
    assert method in choose(ps.PSICOMP().plan)(kern, Z, q).method
    assert_close(
        choose(ps.psicomputations)(kern, Z, q).psi2,
        integrate(kern, Z, q._rows())[2].sum(axis=0),
        1e-12,
    )


@pytest.mark.parametrize(("method", "columns"), [(GRID, 2), (PRODUCTS, 6)])
def test_a_method_that_does_not_fit_the_limit_gives_way(method, columns):
    """With many more points the pair loop needs as much as the grid, on narrow vectors."""
    kern, (Z, q, upstream) = ps.RBF(), random_case(count=1000, points=60, columns=columns)
    q.variance[1:] = q.variance[0] if method == PRODUCTS else q.variance[1:]
    plan = ps.PSICOMP().plan(kern, Z, q)
    with pytest.raises(MemoryError) as refusal:
        ps.PSICOMP(memory_limit=1).psicomputations(kern, Z, q)
    tight = ps.PSICOMP(memory_limit=refusal.value.least)
    assert method in plan.method
    assert PAIR_LOOP in tight.plan(kern, Z, q).method
    assert_all_close(
        evaluate(tight, kern, Z, q, upstream), evaluate(ps.PSICOMP(), kern, Z, q, upstream), 1e-12
    )


def test_a_fit_with_a_badly_conditioned_kuu_reaches_the_same_bound_on_the_grid():
    rng = np.random.default_rng(0)
    X, variance = rng.normal(size=(1000, 2)), rng.uniform(0.001, 0.003, (1000, 2))
    Y, bounds = np.sin(X) @ [[1.0], [0.5]] + 0.05 * rng.normal(size=(1000, 1)), []
    for method in GRID, PAIR_LOOP:
        model = SparseGPRegression(X, Y, ps.RBF(1.0, [1.0, 1.0]), X[:100], X_variance=variance)
        model.Z.fix()
        case = ps.RBF(), X[:100], ps.Gaussian(X, variance)
        forced(method, *case)(model.optimize)(max_iters=100)
        fitted = ps.RBF(model.kern.variance.item(), model.kern.lengthscale.values)
        assert method in forced(method, *case)(ps.PSICOMP().plan)(fitted, *case[1:]).method
        assert np.linalg.cond(fitted.K(X[:100])) > 1e15
        bounds.append(model.log_likelihood())
    assert bounds[0] != bounds[1]
    assert bounds[0] == pytest.approx(bounds[1], rel=1e-6)
