"""What a program shares between calls and passes, and the kernels that are too large for one."""

import functools
import itertools
import operator
import tracemalloc
from collections import Counter

import GPy
import numpy as np
import pytest

import psistats as ps
from psistats.backends import Form
from psistats.backends.reference import NumpyBackend
from psistats.expectations.pairs import ClosedForm
from psistats.expectations.terms import Constant
from psistats.inputs import read_inputs
from psistats.models import BayesianGPLVM
from psistats.program.program import Program, compile_program
from psistats.program.tape import Demand
from tests.cases import evaluate, inputs_of, random_case
from tests.oracles import assert_all_close, assert_close, integrate

independent = pytest.mark.parametrize("form", list(Form)[:2], ids=lambda form: form.name.lower())


def product(factors):
    return functools.reduce(operator.mul, factors)


def total(terms):
    return functools.reduce(operator.add, terms)


@pytest.fixture
def calls(monkeypatch):
    """The number of expectations in each call of the NumPy backend, by pass."""
    seen = []
    for name in ("forward_many", "backward_many"):

        def recording(self, batch, *rest, name=name, own=getattr(NumpyBackend, name)):  # noqa: B008
            seen.append((name.removesuffix("_many"), len(batch.expectations)))
            return own(self, batch, *rest)

        monkeypatch.setattr(NumpyBackend, name, recording)
    return seen


def test_other_values_rows_and_objects_reuse_the_program():
    evaluate(ps.PSICOMP(), ps.RBF(1, [1, 2, 3]) + ps.Linear(), *random_case())
    compiled = compile_program.cache_info().misses
    evaluate(ps.PSICOMP(), ps.RBF(2, [3, 1, 1]) + ps.Linear(4), *random_case(count=9, seed=1))
    assert compile_program.cache_info().misses == compiled


def test_all_rbfs_and_both_statistics_are_one_call_of_the_backend(calls):
    evaluate(ps.PSICOMP("numpy"), total(ps.RBF(1, 1 + t) for t in range(12)), *random_case())
    assert calls == [("forward", 2), ("backward", 2)]


def test_backward_takes_what_forward_left_in_the_cache(calls):
    case = ps.RBF() + ps.Linear() + ps.Bias(), *random_case()
    expected = evaluate(ps.PSICOMP("numpy", cache=False), *case)
    assert sorted(name for name, _ in calls) == ["backward", "forward", "forward"]
    calls.clear()
    assert_all_close(evaluate(ps.PSICOMP("numpy"), *case), expected, 0)
    assert [name for name, _ in calls] == ["forward", "backward"]
    calls.clear()
    BayesianGPLVM(case[2].mean, 2, kernel=case[0], num_inducing=3, backend="numpy")
    assert [name for name, _ in calls] == ["forward", "backward"]


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("cache", [False, True])
def test_blocks_of_rows_change_nothing(monkeypatch, calls, cache, per_row):
    kern = ps.RBF(1, 2, 0) * ps.Linear(1, 1) + ps.RBF() + ps.Linear()
    case = kern, *random_case(count=23, per_row=per_row), np.linspace(-1, 2, 23)
    expected = evaluate(ps.PSICOMP(), *case)
    monkeypatch.setattr(Demand, "default_rows", lambda demand, count: 5)
    monkeypatch.setattr(Program, "_run_small", lambda *_: None)
    assert_all_close(evaluate(ps.PSICOMP("numpy", cache=cache), *case), expected, 1e-12)
    assert Counter(name for name, _ in calls) == {"forward": 5 if cache else 10, "backward": 5}


@independent
def test_a_product_of_ten_sums_on_disjoint_dimensions_is_not_multiplied_out(form, calls):
    def factor(q, dim):
        return ps.RBF(1 + q / 10, 1.5 + q / 5, dim) + ps.Bias(0.5)

    Z, q, _ = random_case(form, 2, 3, 10)
    kern, rows = product(factor(q, q) for q in range(10)), read_inputs(q)
    by_column = [
        integrate(factor(q, 0), Z[:, [q]], rows._make(a if a is None else a[:, [q]] for a in rows))
        for q in range(10)
    ]
    values = ps.psicomputations(kern, Z, q, "numpy", return_psi2_n=True)
    assert_all_close(
        values, [np.prod(each, axis=0) for each in zip(*by_column, strict=True)], 1e-12
    )
    assert calls == [("forward", 20)]
    assert ps.checkgrad(kern, Z, q)


def wide(dims):
    """Four terms, so that a product of two of these stays a product."""
    return ps.RBF(0.9, 2.0, dims) + ps.RBF(0.5, 3.0, dims[0]) + ps.Linear(0.3, dims) + ps.Bias(0.4)


PRODUCTS = {
    "with a linear factor": wide([0]) * wide([1]) * ps.Linear(0.5, 2),
    "beside terms that span it": wide([0, 2]) * wide([1]) + ps.RBF(1.0, 2.0) + ps.Linear(0.7),
    "beside another partition": wide([0, 1]) * wide([2]) + wide([0]) * wide([1, 2]),
    "nested": (wide([0]) * wide([1]) + ps.RBF(1.0, 2.0, [0, 1])) * wide([2]),
    "with constants": ps.Bias(2.0) * wide([0]) * (ps.Bias(0.5) + ps.White(0.3)) * wide([2]),
    "with noise": wide([0]) * wide([1]) * ps.White(0.3) + ps.RBF(1.0, 2.0),
    "with overlapping factors": ps.RBF(1, 3.0, 0)
    * wide([1])
    * (ps.RBF(1, 2.0, 0) + ps.Bias())
    * wide([2]),
}


@independent
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_that_are_kept_match_integration(name, form):
    kern, (Z, q, _), weights = PRODUCTS[name], random_case(form, 2, 3, 3), np.array([0.7, -1.2])
    psi0, psi1, psi2 = integrate(kern, Z, read_inputs(q), 26)
    assert_all_close(ps.psicomputations(kern, Z, q, return_psi2_n=True), (psi0, psi1, psi2), 1e-12)
    summed = ps.psicomputations(kern, Z, q, weights=weights).psi2
    assert_close(summed, np.tensordot(weights, psi2, 1), 1e-12)
    assert np.array_equal(summed, summed.T)
    assert ps.checkgrad(kern, Z, q)


def test_correlated_inputs_multiply_a_product_out():
    Z, q, _ = random_case(count=2, columns=4)
    kern = product(ps.RBF(1, 2.0, dim) + ps.Bias() for dim in range(4))
    full = inputs_of(read_inputs(q)._replace(variance=q.variance[:, :, None] * np.eye(4)))
    assert_all_close(ps.psicomputations(kern, Z, full), ps.psicomputations(kern, Z, q), 1e-12)


def nested(depth, leaf):
    kern = leaf()
    for combine in itertools.islice(itertools.cycle([operator.add, operator.mul]), depth):
        kern = combine(kern, leaf())
    return kern


def repeated(step, times=23):
    """By default often enough to take too much memory, but not all of the machine's."""
    return functools.reduce(lambda kern, _: step(kern), range(times), ps.RBF())


TOO_LARGE = {
    "terms": (lambda: product([ps.RBF() + ps.Bias()] * 40), None, "1099511627776 terms.* 1024"),
    "self-sum": (lambda: repeated(lambda k: k + k), None, "more than 4096 parts"),
    "self-product": (lambda: repeated(lambda k: k * k), None, "more than 4096 parts"),
    "both": (lambda: repeated(lambda k: (k + k) * (k + k), 30), None, "more than 4096 parts"),
    "sum": (lambda: total([ps.RBF()] * 1025), None, "terms, and the limit is 1024"),
    "pairs": (lambda: total([ps.Bias()] * 101), None, "over 5000 pairs of terms"),
    "depth": (lambda: nested(5000, ps.Bias), None, "nested more than 64 deep"),
    "parts": (lambda: repeated(lambda k: k * k + k, 25), None, "more than 4096 parts"),
    "nodes": (ps.Matern32, 4e6, "4,194,304 nodes.*1,048,576"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_past_a_limit_is_refused_before_the_memory_is_taken(name):
    make, nodes, message = TOO_LARGE[name]
    Z, q, _ = random_case(columns=10)
    tracemalloc.start()
    with pytest.raises(ValueError, match=message):
        ps.PSICOMP(nodes=nodes).psicomputations(make(), Z, q)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e7


def linears(count, dims=None):
    return total(ps.Linear(1.0, dims) for _ in range(count))


@pytest.mark.parametrize(
    "kern",
    [
        linears(101),
        linears(80, 0) * linears(80, 1),
        total(ps.StdPeriodic() for _ in range(50)),
        total(ps.StdPeriodic(active_dims=0) for _ in range(50)) + linears(30),
    ],
    ids=["sum", "within factors", "within periodic kernels", "within split partners"],
)
def test_too_many_pairs_are_refused_before_any_of_psi2s_is_built(kern, monkeypatch):
    built, pair = [], ClosedForm.pair

    def recording(form, left, right, reduction):
        built.append(Constant in (type(left.term), type(right.term)))  # as all of psi1's are
        return pair(form, left, right, reduction)

    monkeypatch.setattr(ClosedForm, "pair", recording)
    with pytest.raises(ValueError, match="over 5000 pairs of terms"):
        ps.psicomputations(kern, *random_case()[:2])
    assert all(built)


def test_kernels_at_the_limits_work(monkeypatch):
    Z, q, _ = random_case()
    assert np.array_equal(repeated(lambda k: k + k, 12).Kdiag(Z), [4096] * len(Z))
    monkeypatch.setattr("psistats.expectations.pairs.MOST_PAIRS", 7 * 8 // 2)
    expected = ps.psicomputations(ps.Linear(7.0), Z, q)
    assert_all_close(ps.psicomputations(linears(7), Z, q), expected, 1e-13)
    with pytest.raises(ValueError, match="over 28 pairs"):
        ps.psicomputations(linears(8), Z, q)


def test_the_limit_on_nesting_holds_wherever_a_kernel_is_walked():
    Z, q, _ = random_case()
    assert ps.psi1(nested(64, ps.Bias), Z, q).max() == 33
    kern = nested(5000, ps.Bias)
    for attempt in (kern.__repr__, lambda: kern.K(Z), lambda: BayesianGPLVM(Z, 2, kernel=kern)):
        with pytest.raises(ValueError, match="nested more than 64 deep"):
            attempt()


def test_a_gpy_kernel_has_the_same_limits():
    kern = GPy.kern.Prod([GPy.kern.RBF(3) + GPy.kern.Bias(3) for _ in range(11)])
    with pytest.raises(ValueError, match="2048 terms"):
        ps.psicomputations(kern, *random_case()[:2])
