"""The cache, and what copies and pickles keep."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import GPy
import numpy as np
import pytest

import psistats as ps
from psistats.cache import Cache
from psistats.rows import Form
from tests.cases import evaluate, random_case
from tests.oracles import assert_all_close


def test_equal_contents_hit_and_results_are_read_only():
    psicomp, case = ps.PSICOMP(), (ps.RBF() + ps.Bias(), *random_case())
    first = evaluate(psicomp, *case)
    second = evaluate(psicomp, *copy.deepcopy(case))
    assert all(a is b and not a.flags.writeable for a, b in zip(first, second, strict=True))
    assert psicomp.cache_info()[:3] == (2, 2, 2)
    psicomp.cache_clear()
    assert psicomp.cache_info()[:4] == (0, 0, 0, 0)
    assert all(array.flags.writeable for array in evaluate(ps.PSICOMP(cache=False), *case))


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
    cache = Cache(max_bytes=30_000)
    for key in range(20):
        cache.put("forward", bytes([key]), (np.zeros(1000),))
        assert cache.info().bytes <= 30_000
    assert cache.get("forward", bytes([0])) is None
    assert cache.get("forward", bytes([18])) is not None
    cache.put("forward", b"values", (np.zeros(10**5),))
    cache.put("backward", b"gradients", (np.zeros(10**5),))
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
