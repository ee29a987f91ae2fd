"""The cache, and what copies and pickles keep."""

import copy
import multiprocessing
import os
import pickle
import threading
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import GPy
import numpy as np
import pytest
import scipy.linalg

import psistats as ps
from psistats.cache import Cache
from psistats.rows import Form
from tests.cases import evaluate, random_case
from tests.oracles import assert_all_close


def test_equal_contents_hit():
    psicomp, case = ps.PSICOMP(), (ps.RBF() + ps.Bias(), *random_case())
    first = evaluate(psicomp, *case)
    second = evaluate(psicomp, *copy.deepcopy(case))
    assert_all_close(second, first, 0)
    assert psicomp.cache_info()[:3] == (2, 2, 2)
    psicomp.cache_clear()
    assert psicomp.cache_info()[:4] == (0, 0, 0, 0)


@pytest.mark.parametrize("kern", [ps.RBF(1.0, [1, 2, 3]), ps.RBF() + ps.Linear()], ids=repr)
def test_nothing_done_to_a_result_reaches_another(kern):
    psicomp, case = ps.PSICOMP(), (kern, *random_case())
    expected = evaluate(ps.PSICOMP(cache=False), *case)
    first, held = evaluate(psicomp, *case), evaluate(psicomp, *case)
    for results in (first, evaluate(psicomp, *case)):
        scipy.linalg.cho_factor(results[2].T, overwrite_a=True)
        assert not np.array_equal(results[2], expected[2])
        for array in (each for each in results if np.ndim(each)):
            array.fill(np.nan)
            array.shape = (-1,)
        assert_all_close(evaluate(psicomp, *case), expected, 0)
    assert_all_close(held, expected, 0)
    assert psicomp.cache_info().misses == 2


def test_a_result_that_the_machine_could_not_hold_twice_is_not_copied(monkeypatch):
    monkeypatch.setattr("psistats.cache.total_memory", lambda: 10**6)
    psicomp = ps.PSICOMP()
    psicomp.psicomputations(ps.RBF(), *random_case(count=5000)[:2])
    assert psicomp.cache_info().entries == 0
    psicomp.psicomputations(ps.RBF(), *random_case(count=500)[:2])
    assert psicomp.cache_info().entries == 1


class Cut(GPy.kern.RatQuad):
    """Reads a setting from outside itself, which matters only far from the origin."""

    reach = np.inf

    def K(self, X, X2=None):
        return super().K(X, X2) * (X[:, :1] < self.reach)


@pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
def test_a_changed_setting_of_an_unknown_gpy_kernel_is_never_a_hit(monkeypatch):
    Z, q = np.linspace(0, 1, 10)[:, None], ps.Gaussian(np.arange(12.0)[:, None] / 2, 0.01)
    step = GPy.kern.ChangePointBasisFuncKernel(1, 4.2)
    theirs, ours, psicomp = step + GPy.kern.RatQuad(1), Cut(1), ps.PSICOMP()
    changes = {
        theirs: lambda: setattr(theirs.parts[0], "changepoint", np.array(5.2)),
        ours: lambda: monkeypatch.setattr(Cut, "reach", 4.8),
    }
    for kern, change in changes.items():
        before = psicomp.psicomputations(kern, Z, q).psi1
        assert_all_close(psicomp.psicomputations(kern, Z, q).psi1, before, 0)
        change()
        after = psicomp.psicomputations(kern, Z, q).psi1
        assert_all_close(after, ps.psicomputations(kern, Z, q).psi1, 0)
        assert not np.allclose(after, before)
    assert psicomp.cache_info().hits == 1  # GPy's own classes are what their attributes say


@pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
def test_a_method_replaced_on_one_gpy_kernel_is_honoured():
    kern, psicomp, (Z, q, _) = GPy.kern.RBF(3), ps.PSICOMP(), random_case()
    before = psicomp.psicomputations(kern, Z, q).psi1
    kern.K_of_r = lambda r: 2 * np.exp(-(r**2) / 2)
    assert_all_close(psicomp.psicomputations(kern, Z, q).psi1, 2 * before, 1e-4)


@pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
def test_threads_share_one_gpy_kernel():
    kern = GPy.kern.MLP(4, active_dims=[3, 2, 1, 0])
    cases = [random_case(count=6, columns=4, seed=seed) for seed in range(4)]
    X, own_use = cases[0][1].mean, threading.Lock()

    def results(case):
        found = evaluate(ps.PSICOMP(nodes=512), kern, *case)
        with own_use:  # GPy's own methods are not safe in threads
            return *found, np.array(kern.K(X, X))

    expected = [results(case) for case in cases]
    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(results, cases * 5), expected * 5, strict=True):
            assert_all_close(found, wanted, 1e-13)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_fork_while_another_thread_is_in_the_cache_leaves_the_child_working(monkeypatch):
    psicomp, case = ps.PSICOMP(), (ps.RBF(), *random_case()[:2])
    inside, evict = threading.Event(), Cache._evict

    def linger(self, room):
        if not inside.is_set():
            inside.set()
            time.sleep(0.3)
        evict(self, room)

    monkeypatch.setattr(Cache, "_evict", linger)
    thread = threading.Thread(target=psicomp.psicomputations, args=case)
    thread.start()
    assert inside.wait(60)
    child = multiprocessing.get_context("fork").Process(target=psicomp.psicomputations, args=case)
    child.start()
    child.join(60)
    child.kill()
    thread.join()
    assert child.exitcode == 0


def test_every_in_place_edit_is_noticed():
    rbf, linear, bias = ps.RBF(1.0, [1, 2], [0, 1]), ps.Linear([1, 2, 3]), ps.Bias()
    psicomp, (Z, q, upstream), weights = ps.PSICOMP(), random_case(Form.SPIKE_AND_SLAB), np.ones(5)
    case = (rbf + linear + bias, Z, q, upstream, weights)

    def check():
        assert_all_close(evaluate(psicomp, *case), evaluate(ps.PSICOMP(cache=False), *case), 0)

    check()
    for array in (rbf.lengthscale, linear.variances, Z, *q._rows(), *upstream, weights):
        array.flat[-1] *= 0.5
        check()
    for kern, name, value in (
        (rbf, "variance", 3),
        (bias, "variance", 2),
        (rbf, "active_dims", [1, 0]),
    ):
        setattr(kern, name, value)
        check()


@pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
def test_different_problems_with_the_same_numbers_are_told_apart():
    psicomp, (Z, q, _) = ps.PSICOMP(), random_case(columns=2)
    kernels = [
        ps.RBF(),
        ps.Matern32(),
        ps.Bias(),
        ps.White(),
        ps.RBF() + ps.RBF(),
        ps.RBF() * ps.RBF(),
    ]
    for kern in (*kernels, GPy.kern.Poly(2, order=2), GPy.kern.Poly(2, order=3)):
        for per_row in (False, True):
            psicomp.psicomputations(kern, Z, q, per_row)
    assert psicomp.cache_info().hits == 0


def test_bytes_are_bounded_but_the_latest_of_each_kind_stay():
    cache, Result = Cache(max_bytes=30_000), namedtuple("Result", "array")
    for key in range(20):
        cache.put("forward", bytes([key]), Result(np.zeros(1000)))
        assert cache.info().bytes <= 30_000
    assert cache.get("forward", bytes([0])) is None
    assert cache.get("forward", bytes([18])) is not None
    cache.put("forward", b"values", Result(np.zeros(10**5)))
    cache.put("backward", b"gradients", Result(np.zeros(10**5)))
    assert cache.info().entries == 2
    assert cache.get("forward", b"values") is not None


def test_threads_share_one_psicomp():
    psicomp, cases = ps.PSICOMP(), [(ps.RBF(), *random_case(seed=seed)) for seed in range(5)]
    expected = [evaluate(ps.PSICOMP(), *case) for case in cases]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda case: evaluate(psicomp, *case), cases * 40))
    for result, wanted in zip(results, expected * 40, strict=True):
        assert_all_close(result, wanted, 0)
    info = psicomp.cache_info()
    assert (info.hits + info.misses, info.entries) == (400, 10)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_clones_keep_the_settings_and_not_the_cache(clone):
    psicomp = ps.PSICOMP("numpy", threads=3, memory_limit=10**7, nodes=99)
    size = len(pickle.dumps(psicomp))
    evaluate(psicomp, ps.RBF(), *random_case())
    twin = clone(psicomp)
    case = (ps.Matern32(), *random_case(count=3000, columns=1)[:2])
    assert twin.plan(*case) == psicomp.plan(*case) != ps.PSICOMP("numpy").plan(*case)
    assert pickle.dumps(twin) == pickle.dumps(psicomp)
    assert (twin.cache_info().entries, psicomp.cache_info().entries) == (0, 2)
    assert len(pickle.dumps(psicomp)) == size


def test_newer_pickle_format_is_refused():
    psicomp = ps.PSICOMP()
    with pytest.raises(ValueError, match="Upgrade psistats"):
        psicomp.__setstate__({**psicomp.__getstate__(), "format": 99})
