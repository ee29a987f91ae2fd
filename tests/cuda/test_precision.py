"""Covariances on the emulated device, and the mixed precision that is built on them."""

import pickle

import numpy as np
import pytest

import psistats as ps
from psistats.backends import Settings
from psistats.backends.cuda.layouts import variants
from psistats.backends.device import MOST_MIXED_COLUMNS
from psistats.backends.reference import NumpyBackend
from psistats.rows import Form
from tests.cases import evaluate, inputs_of, random_case, random_rows
from tests.conformance import REDUCTIONS, random_problem, run
from tests.cuda.suites import REFERENCE, Forms, evaluate_on, on_host, put_case
from tests.expectations import test_covariances as on_the_host
from tests.long_double import covariances
from tests.oracles import assert_all_close, assert_close

PROMISE = 1e-6  # of the covariance's largest entry
IN_SINGLE, IN_DOUBLE = ("float", "kCovariance"), ("double", "kCovariance")
MIXED_FORMS = Form.GAUSSIAN, Form.SPIKE_AND_SLAB
mixed_forms = pytest.mark.parametrize("form", MIXED_FORMS, ids=lambda form: form.name.lower())


@pytest.fixture
def backend(emulated, register):
    register(emulated)
    return emulated


def mixed(backend, **options):
    return ps.PSICOMP(backend.name, precision="mixed", **options)


class Covariances(Forms):
    """A GPU must pass these too."""

    @pytest.mark.parametrize("reduction", REDUCTIONS)
    @pytest.mark.parametrize("pair", ["symmetric", "cross"])
    def test_narrow_and_wide_rows_match_the_reference(self, backend, swept, form, pair, reduction):
        problem = random_problem(form, pair, reduction, (40, 19, 2))._replace(is_covariance=True)
        problem.rows.variance.T[...] *= np.logspace(-12, 5, 40)
        assert_all_close(run(backend, problem), run(NumpyBackend(), problem), 1e-11)
        deferred = {("double", "kPsi2")} if form == Form.FULL_GAUSSIAN else set()
        assert set(swept) == {IN_DOUBLE, *deferred}

    @pytest.mark.parametrize(("scale", "degree"), [(1e-11, 3), (0.2, 16)])
    def test_values_and_gradients_match_integration(
        self, backend, form, scale, degree, monkeypatch
    ):
        monkeypatch.setattr(on_the_host, "BACKENDS", [backend.name])
        on_the_host.test_values_and_gradients_match_integration("rbf", form, scale, degree)

    @pytest.mark.parametrize("correlation", [None, 0.6, 1.0])
    @pytest.mark.parametrize("length", [0.05, 1.0, 1e6])
    def test_each_row_matches_mpmath(self, backend, length, correlation):
        test = on_the_host.test_rows_of_all_widths_in_one_call_are_each_accurate
        test(length, correlation, backend.name)

    @pytest.mark.parametrize("precision", ["double", "mixed"])
    def test_it_is_0_at_certain_rows_and_finite_far_away(self, backend, form, precision):
        Z, rows, _ = on_the_host.problem(form, 1.0)
        rows.variance[0], rows.mean[1] = 0, [60.0, -1e9]
        if rows.probability is not None:
            rows.probability[0] = 0, 1
        psicomp = ps.PSICOMP(backend.name, precision=precision)
        found = ps.psi_covariance(ps.RBF(), Z, inputs_of(rows), psicomp, per_row=True)
        assert [bool(each.any()) for each in found[::2]] == [False, True]
        assert np.isfinite(found).all()

    def test_device_arrays_stay_there(self, backend, swept, form):
        kern, case = ps.RBF() + ps.Linear(), random_case(form, 70, columns=2)
        psicomp = ps.PSICOMP(GPU_direct=True)
        found = ps.psi_covariance(kern, *put_case(backend, *case)[:2], psicomp)
        assert IN_DOUBLE in swept
        assert_close(found.get(), ps.psi_covariance(kern, *case[:2], "numpy"), 1e-12)


class MixedPrecision:
    """A GPU must pass these too."""

    @mixed_forms
    @pytest.mark.parametrize("variance", [1e-10, 1e-3, 0.2])
    @pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e6, 1), (3e-58, 1e-60), (0, 1e60)])
    def test_the_promise_holds_at_any_offset_and_scale(
        self, backend, swept, form, variance, offset, unit
    ):
        rng = np.random.default_rng(0)
        rows, Z = random_rows(form, 5, 2, rng), offset + unit * rng.normal(size=(19, 2))
        rows.mean[:], rows.variance[:] = (
            offset + unit * rows.mean,
            unit**2 * variance * rows.variance,
        )
        kern = ps.RBF(unit, unit * np.array([0.9, 1.7]))
        wide = (np.longdouble(each) for each in (kern.flatten(2)[1], Z, *rows.arrays().values()))
        expected = covariances(kern, 16, *wide).sum(axis=0).astype(float)
        assert_close(ps.psi_covariance(kern, Z, inputs_of(rows), mixed(backend)), expected, PROMISE)
        assert swept == [IN_SINGLE]

    @mixed_forms
    @pytest.mark.slow
    def test_the_promise_holds_up_to_the_most_columns(self, backend, swept, form):
        columns = MOST_MIXED_COLUMNS[form]
        Z, q, _ = random_case(form, 40, 9, columns)
        q.variance[:] *= 0.01
        kern = ps.RBF(1.0, columns**0.5)
        found = ps.psi_covariance(kern, Z, q, mixed(backend))
        assert swept == [IN_SINGLE]
        assert_close(found, ps.psi_covariance(kern, Z, q, "numpy"), PROMISE)

    @mixed_forms
    def test_psi2_has_only_the_covariances_error(self, backend, swept, form):
        Z, q, _ = case = random_case(form, 70, 19, 2)
        q.variance[:] *= 1e-3
        found, expected = (evaluate(each, ps.RBF(), *case) for each in (mixed(backend), REFERENCE))
        assert set(swept) == {("float", "kCovariancePlusMeans"), ("double", "kPsi2")}  # for psi1
        largest = np.abs(ps.psi_covariance(ps.RBF(), Z, q, "numpy")).max()
        assert 1e-12 * largest < np.abs(found[2] - expected[2]).max() < PROMISE * largest
        assert_all_close(found[:2], expected[:2], 1e-13)
        assert_all_close(found[3:], expected[3:], 1e-5)
        there = evaluate_on(mixed(backend, GPU_direct=True), ps.RBF(), *put_case(backend, *case))
        assert_all_close(on_host(there), found, 1e-14)

    @mixed_forms
    @pytest.mark.parametrize("reduction", REDUCTIONS)
    @pytest.mark.parametrize("pair", ["symmetric", "cross"])
    def test_weights_of_any_size_and_repeats(self, backend, form, pair, reduction):
        problem = random_problem(form, pair, reduction, (70, 19, 2))._replace(is_covariance=True)
        if problem.weights is not None:
            problem.weights[:] = 1e-70 * np.abs(problem.weights)
        found, expected = (
            run(backend, problem, Settings(precision="mixed")),
            run(NumpyBackend(), problem),
        )
        assert_close(found[0], expected[0], PROMISE)
        assert_all_close(found, expected, 1e-5)
        assert_all_close(run(backend, problem, Settings(precision="mixed")), found, 0)

    @pytest.mark.parametrize("why", ["underflow", "cancellation"])
    def test_rows_that_single_precision_would_spoil_are_computed_in_double(
        self, backend, swept, why
    ):
        Z, q, _ = random_case(count=33, points=5, columns=2)
        if why == "underflow":
            q.mean[:] += 12
        else:  # At its own point the kernel has no slope, and at the others it is small.
            Z[:] = [[0, 0], [3, 0], [0, 4], [-3, 3], [9, 9]]
            q.mean[:], q.variance[:] = Z[0], 1e-6
        found = ps.psi_covariance(ps.RBF(), Z, q, mixed(backend))
        assert swept == [IN_SINGLE, IN_DOUBLE]
        assert_close(found, ps.psi_covariance(ps.RBF(), Z, q, "numpy"), 1e-9)


class TestCovariances(Covariances):
    pass


class TestMixedPrecision(MixedPrecision):
    pass


def test_the_plan_says_which_precision_runs_and_why(backend):
    Z, q, _ = random_case(columns=2)
    assert "precision   mixed\n" in str(mixed(backend).plan(ps.RBF(), Z, q))
    assert ps.PSICOMP(backend.name).plan(ps.RBF(), Z, q).precision == "double"
    for kern, inputs in (ps.Linear(), q), (ps.RBF(), ps.FullGaussian(q.mean, np.eye(2))):
        assert "double, because this kernel" in mixed(backend).plan(kern, Z, inputs).precision


@mixed_forms
def test_more_columns_than_the_promise_allows_are_computed_in_double(backend, form):
    Z, q, _ = random_case(form, columns=MOST_MIXED_COLUMNS[form] + 1)
    assert "number of columns has no mixed" in mixed(backend).plan(ps.RBF(), Z, q).precision
    problem = random_problem(form, "symmetric", REDUCTIONS[0], (3, 2, Z.shape[1]))
    assert [each.is_mixed for each in variants(problem, Settings(precision="mixed"))] == [False]


def test_other_backends_accept_the_option_and_compute_in_double():
    case, psicomp = random_case(), ps.PSICOMP("numpy", precision="mixed")
    assert_all_close(evaluate(psicomp, ps.RBF(), *case), evaluate(REFERENCE, ps.RBF(), *case), 0)
    reason = psicomp.plan(ps.RBF(), *case[:2]).precision
    assert reason == "double, because backend 'numpy' has no mixed precision"
    with pytest.raises(ValueError, match="precision is 'single'; expected 'double' or 'mixed'"):
        ps.PSICOMP(precision="single")


@pytest.mark.skipif("cpu" not in ps.available_backends(), reason="any GPU beats NumPy")
@pytest.mark.parametrize(("cores", "helps"), [(1, True), (0.2, False)])
def test_auto_takes_a_slow_card_only_if_mixed_precision_was_asked_for(
    backend, monkeypatch, cores, helps
):
    monkeypatch.setattr(backend.gpu(None).driver, "float64_rate", cores * 30e9)
    case = ps.RBF(), *random_case(count=2000, points=600, columns=2)[:2]
    plain, asked = (
        ps.PSICOMP(threads=2, precision=each).plan(*case) for each in ("double", "mixed")
    )
    assert (plain.backend, plain.precision) == ("cpu", "double")
    assert ("with precision='mixed' the GPU would be worth using" in plain.reason) == helps
    assert (asked.backend, asked.precision == "mixed") == (backend.name if helps else "cpu", helps)


def test_a_pickle_keeps_the_precision(backend):
    twin = pickle.loads(pickle.dumps(mixed(backend)))
    assert twin.plan(ps.RBF(), *random_case(columns=2)[:2]).precision == "mixed"
