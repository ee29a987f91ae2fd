"""What every backend must get right. A test class inherits these and supplies ``backend``.

It needs only NumPy and pytest, so that it also runs on a bare GPU machine.
"""

import itertools

import numpy as np
import pytest

from psistats.backends import Batch, Expectation, Problem, RbfSum, Sensitivities, Settings
from psistats.backends.reference import NumpyBackend
from psistats.errors import MemoryLimitError
from psistats.rows import Form, Rows
from tests.cases import random_rows
from tests.oracles import assert_all_close, assert_close, finite_differences, grid

PAIRS = ("psi1", "symmetric", "cross")
REDUCTIONS = ("sum", "weighted sums", "rows", "weighted rows")


def random_problem(form, pair, reduction, shape, seed=0):
    count, points, columns = shape
    rng = np.random.default_rng(seed)
    left, right = rng.uniform(1, 2, (2, columns)) * max(1, np.sqrt(columns) / 2)
    if columns >= 3:  # one column that nothing reads, and others that one side alone reads
        left[:2] = right[0] = np.inf
        right[-1] = np.inf if pair == "cross" else right[-1]
    sums = {"weighted sums": 3, "weighted rows": 1}.get(reduction)
    return Problem(
        left={"psi1": None, "symmetric": right, "cross": left}[pair],
        right=right,
        scale=1.7,
        Z=rng.normal(size=(points, columns)),
        rows=random_rows(form, count, columns, rng),
        weights=rng.normal(size=(count, sums)) if sums else None,
        per_row=reduction.endswith("rows"),
    )


def upstream_for(problem):
    return np.random.default_rng(99).normal(size=problem.shape)


def run(backend, problem, settings=None):
    """The value, then the gradients for Z, weights, left, right, scale and the rows."""
    settings = settings or Settings()
    dweights = np.zeros((len(problem.rows.mean), problem.weight_columns))
    into = Sensitivities(problem.rows.zeros(), np.zeros(problem.Z.shape), dweights)
    parameters = backend.backward(problem, upstream_for(problem), into, settings)
    dleft, dright = parameters[:-1].reshape(2, -1)
    if problem.left is problem.right:
        dleft = dright = dleft + dright
    drows = [array for array in into.rows if array is not None]
    value = backend.forward(problem, settings)
    return [value, into.Z, dweights, dleft, dright, parameters[-1], *drows]


def random_expectations(form, count, seed=0):
    """Rows, and every kind of expectation of two sums with different terms and points."""
    rng = np.random.default_rng(seed)
    first, second = (
        RbfSum(
            rng.uniform(0.5, 2, terms), rng.uniform(1, 2, (terms, 2)), rng.normal(size=(points, 2))
        )
        for terms, points in ((3, 9), (2, 4))
    )
    first.lengths[0, 1] = second.lengths[1, 0] = np.inf
    pairs = (None, first), (first, first), (first, second), (second, first)
    reductions = (rng.normal(size=(count, 2)), False), (rng.normal(size=(count, 1)), True)
    expectations = [Expectation(*pair, *reduction) for pair in pairs for reduction in reductions]
    return random_rows(form, count, 2, rng), expectations


def as_batch(rows, expectations):
    """The batch, and its distinct arrays."""
    sums = [side for each in expectations for side in each[:2] if side]
    arrays = [*rows, *itertools.chain(*sums), *(each.weights for each in expectations)]
    arrays = list({id(array): array for array in arrays if array is not None}.values())
    position = {id(array): index for index, array in enumerate(arrays)}

    def positions(group):
        return group and group._make(position.get(id(each)) for each in group)

    return Batch(
        positions(rows),
        [
            Expectation(*map(positions, each[:2]), position[id(each.weights)], each.per_row)
            for each in expectations
        ],
    ), arrays


class Conformance:
    @pytest.fixture(params=list(Form), ids=lambda form: form.name.lower())
    def form(self, request, backend):
        if request.param not in backend.forms:
            pytest.skip(f"{backend.name} refuses this input form")
        return request.param

    @pytest.mark.parametrize("pair", PAIRS)
    def test_values_match_integration(self, backend, form, pair):
        problem = random_problem(form, pair, "rows", (2, 3, 2))

        def rbf(lengths, x):
            if lengths is None:
                return np.ones((len(x), 1))
            return np.exp(-0.5 * np.sum(((x[:, None] - problem.Z) / lengths) ** 2, axis=-1))

        expected = []
        for n in range(2):
            x, weights = grid(problem.rows, n, 60)
            expected.append(1.7 * (rbf(problem.left, x).T * weights) @ rbf(problem.right, x))
        assert_close(backend.forward(problem, Settings()), np.array(expected), 1e-13)

    @pytest.mark.parametrize("pair", PAIRS)
    def test_gradients_match_finite_differences(self, backend, form, pair):
        problem = random_problem(form, pair, "weighted sums", (2, 3, 2))
        _, dZ, dweights, dleft, dright, dscale, *drows = run(backend, problem)

        def objective():
            return np.sum(upstream_for(problem) * backend.forward(problem, Settings()))

        assert dscale == pytest.approx(objective() / problem.scale, rel=1e-12)
        checks = [
            (dZ, problem.Z),
            (dweights, problem.weights),
            *zip(drows, problem.rows, strict=False),
        ]
        checks.append((dright / problem.right, problem.right))
        if pair == "cross":
            checks.append((dleft / problem.left, problem.left))
        for gradient, array in checks:
            expected = finite_differences(objective, array, symmetric=array.ndim == 3)
            assert_close(gradient, expected, 1e-8)

    @pytest.mark.parametrize("reduction", REDUCTIONS)
    @pytest.mark.parametrize("pair", PAIRS)
    @pytest.mark.parametrize("shape", [(1, 1, 1), (3, 2, 2), (67, 13, 5), (9, 35, 10)], ids=str)
    def test_matches_reference(self, backend, form, pair, reduction, shape):
        problem = random_problem(form, pair, reduction, shape)
        expected = run(NumpyBackend(), problem, Settings(block_rows=2))
        assert_all_close(run(backend, problem), expected, 1e-12)

    @pytest.mark.parametrize("count", [2, 11])
    def test_sums_of_rbfs_match_integration(self, backend, form, count):
        rows, expectations = random_expectations(form, count)

        def evaluate(side, x):
            if side is None:
                return np.ones((len(x), 1))
            scaled = (x[:, None, None] - side.Z[:, None]) / side.lengths
            return np.exp(-0.5 * np.sum(scaled**2, axis=-1)) @ side.scales

        grids = [grid(rows, n, 50) for n in range(count)]
        values = backend.forward_many(*as_batch(rows, expectations), Settings())
        for (left, right, weights, per_row), value in zip(expectations, values, strict=True):
            by_row = [(evaluate(left, x).T * mass) @ evaluate(right, x) for x, mass in grids]
            subscripts = "nk,nij->nij" if per_row else "nk,nij->kij"
            assert_close(value, np.einsum(subscripts, weights, by_row), 1e-12)
            assert left is not right or np.array_equal(value, value.swapaxes(1, 2))

    @pytest.mark.parametrize("count", [2, 11])
    def test_gradients_of_sums_match_differences_whichever_are_wanted(self, backend, form, count):
        rows, expectations = random_expectations(form, count)
        batch, arrays = as_batch(rows, expectations)
        rng, step = np.random.default_rng(1), np.zeros(1)
        upstreams = [rng.normal(size=each.shape(count)) for each in expectations]
        gradients = [np.zeros(array.shape) for array in arrays]
        backend.backward_many(batch, arrays, upstreams, gradients, Settings())
        for array, gradient in zip(arrays, gradients, strict=True):
            start, direction = array.copy(), rng.normal(size=array.shape) / 10
            direction = direction + direction.swapaxes(1, 2) if array.ndim == 3 else direction
            is_length = np.isinf(array).any()  # whose gradient is for its logarithm

            def objective(array=array, start=start, direction=direction, is_length=is_length):
                moved = step * direction
                array[:] = start * np.exp(moved) if is_length else start + moved
                values = NumpyBackend().forward_many(batch, arrays, Settings())
                array[:] = start
                return sum(map(np.vdot, upstreams, values))

            error = np.vdot(gradient, direction) - finite_differences(objective, step, 1e-3)[0]
            assert abs(error) < 1e-8 * np.abs(gradient).max()
        for phase in range(3):
            some = [None] * len(arrays)
            some[phase::3] = map(np.zeros_like, arrays[phase::3])
            backend.backward_many(batch, arrays, upstreams, some, Settings())
            assert_all_close(some[phase::3], gradients[phase::3], 1e-13)

    def test_many_columns(self, backend, form):
        problem = random_problem(form, "symmetric", "sum", (5, 6, 70))
        expected = run(NumpyBackend(), problem, Settings(block_rows=2))
        assert_all_close(run(backend, problem), expected, 1e-12)

    @pytest.mark.parametrize("pair", PAIRS)
    def test_singular_rows_among_ordinary_ones(self, backend, form, pair):
        problem = random_problem(form, pair, "weighted sums", (37, 3, 5))
        if form == Form.FULL_GAUSSIAN:
            roots = np.random.default_rng(1).integers(-300, 300, (13, 5, 2))
            problem.rows.variance[::3] = roots @ roots.swapaxes(1, 2)
        else:
            problem.rows.variance[::3] = [9e4, 0, 9e4, 0, 9e4]
        results, expected = run(backend, problem), run(NumpyBackend(), problem)
        assert_all_close(results, expected, 1e-12)
        assert_close(results[7][::3], expected[7][::3], 1e-12)

    def test_backward_adds_to_what_is_there(self, backend, form):
        problem = random_problem(form, "cross", "sum", (4, 3, 2))
        into = Sensitivities(problem.rows.zeros(), np.zeros(problem.Z.shape))
        for _ in range(2):
            backend.backward(problem, upstream_for(problem), into, Settings())
        once = run(backend, problem)
        assert_all_close([into.Z, into.rows.mean], [2 * once[1], 2 * once[6]], 1e-14)

    def test_results_repeat_bit_for_bit(self, backend, form):
        problem = random_problem(form, "symmetric", "sum", (150, 7, 2))
        assert_all_close(run(backend, problem), run(backend, problem), 0)

    def test_least_memory_suffices_and_less_is_refused(self, backend, form):
        problem = random_problem(form, "symmetric", "sum", (70, 5, 2))
        footprint = backend.footprint(problem, True, Settings())
        least = footprint.least_device_bytes or footprint.least_host_bytes
        tight = run(backend, problem, Settings(memory_limit=least))
        assert_all_close(tight, run(backend, problem), 1e-12)
        with pytest.raises(MemoryLimitError, match=str(least)):
            run(backend, problem, Settings(memory_limit=least - 1))

    @pytest.mark.parametrize("pair", PAIRS)
    @pytest.mark.parametrize("offset", [1e6, 1e9, 2e12])
    def test_common_offset_changes_nothing(self, backend, form, pair, offset):
        problem = random_problem(form, pair, "sum", (5, 4, 2))
        rows = problem.rows._replace(mean=problem.rows.mean + offset)
        if form == Form.SPIKE_AND_SLAB:  # the spike does not move, so it is switched off
            rows = rows._replace(probability=np.ones((5, 2)))
        far = problem._replace(Z=problem.Z + offset, rows=rows)
        near = far._replace(Z=far.Z - offset, rows=rows._replace(mean=rows.mean - offset))
        assert_all_close(run(backend, far)[:8], run(backend, near)[:8], 1e-13)

    def test_zero_variance_gives_the_kernel_itself(self, backend, form):
        problem = random_problem(form, "symmetric", "rows", (4, 3, 2))
        problem.rows.variance[:] = 0
        if form == Form.SPIKE_AND_SLAB:
            problem.rows.probability[:] = [[0, 0], [0, 1], [1, 0], [1, 1]]
        x = problem.rows.mean * (1 if form != Form.SPIKE_AND_SLAB else problem.rows.probability)
        K = np.exp(-0.5 * np.sum(((x[:, None] - problem.Z) / problem.right) ** 2, axis=-1))
        results = run(backend, problem)
        assert_close(results[0], 1.7 * K[:, :, None] * K[:, None], 1e-14)
        problem.rows.variance[:] = 1e-13 * (np.eye(2) if form == Form.FULL_GAUSSIAN else 1)
        assert_all_close(results, run(NumpyBackend(), problem), 1e-11)

    @pytest.mark.parametrize("pair", PAIRS)
    @pytest.mark.parametrize("length", [5.6e-309, 1e-160, 1e-20, 7e56, 1e200])
    @pytest.mark.parametrize("variance", [0, 5.6e-309, 0.5, 1e60])
    def test_extremes_are_finite(self, backend, form, pair, length, variance):
        problem = random_problem(form, pair, "sum", (3, 3, 2))
        problem.right[0] = length
        problem.rows.variance[:] = variance * (np.eye(2) if form == Form.FULL_GAUSSIAN else 1)
        problem.rows.mean[0] = 2e12
        for result, expected in zip(
            run(backend, problem), run(NumpyBackend(), problem), strict=True
        ):
            assert np.isfinite(result).all()
            np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-14)

    @pytest.mark.parametrize("length", [5.6e-309, 1e-200])
    def test_tiny_lengthscale_samples_the_density(self, backend, length):
        """As l -> 0, psi1 / l tends to sqrt(2 pi) times the input's density at z."""
        rows = Rows(np.array([[0.3]]), np.array([[0.25]]))
        problem = Problem(None, np.array([length]), 1.0, np.array([[0.1]]), rows, per_row=True)
        limit = np.exp(-0.5 * 0.2**2 / 0.25) / 0.5
        dlog_length = run(backend, problem)[4] / upstream_for(problem).item()
        assert dlog_length[0] / length == pytest.approx(limit, rel=1e-12)

    @pytest.mark.parametrize("where", ["mean", "variance", "Z", "right"])
    def test_nan_passes_through(self, backend, form, where):
        if form == Form.FULL_GAUSSIAN and where in ("variance", "right"):
            pytest.skip("only GPy passes NaN, and it has no full covariances")
        problem = random_problem(form, "symmetric", "rows", (3, 3, 2))
        getattr(problem.rows if where in Rows._fields else problem, where).flat[0] = np.nan
        value, dZ, *_ = run(backend, problem)
        assert np.isnan(value[0, 0]).all()
        assert np.isnan(dZ[0]).all()
        assert where == "right" or np.isfinite(value[1:, 1:, 1:]).all()
