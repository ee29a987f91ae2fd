"""What `PSICOMP` accepts, refuses and returns."""

import re
import tracemalloc
from collections import deque

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import psistats as ps
from psistats.rows import Form
from tests.cases import Unmixed, evaluate, random_case, random_upstream
from tests.oracles import assert_all_close

pytestmark = pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
forms = pytest.mark.parametrize("form", list(Form), ids=lambda form: form.name.lower())
KERNELS = {
    "rbf": ps.RBF(),
    "linear": ps.Linear(),
    "white": ps.White(),
    "sum": ps.RBF() + ps.RBF(1.0, 2.0) + ps.Linear() + ps.Bias(),
    "product": ps.RBF(active_dims=[0]) * ps.Linear(active_dims=[1]) + ps.Linear(),
    "matern": Unmixed(),
}


def read_only(array):
    array = array.copy()
    array.setflags(write=False)
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        lambda array: array.astype(int),
        lambda array: array.astype(np.float32),
        lambda array: array.astype(">f8"),
        lambda array: array.astype(object),
        lambda array: (pd.DataFrame if array.ndim == 2 else pd.Series)(array),
        lambda array: (pd.DataFrame if array.ndim == 2 else pd.Series)(array).convert_dtypes(),
        list,
        memoryview,
        lambda array: deque(array.tolist()),
        np.asfortranarray,
        lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
        lambda array: array[::-1].copy()[::-1],
        read_only,
        unaligned,
    ],
)
def test_any_array_like_gives_the_same_result(convert):
    rng = np.random.default_rng(0)
    shapes = [(2,), (4, 2), (5, 2), (5, 2), (5, 2), (5,), (5,), (5, 4), (4, 4)]
    arrays = [rng.integers(1, 4, shape).astype(float) for shape in shapes]
    arrays[4] = arrays[4] // 2
    before = [array.copy() for array in arrays]

    def results(length, Z, mean, variance, on, weights, *upstream):
        kern, q = ps.RBF(2, length) + ps.Linear(length), ps.SpikeAndSlab(mean, variance, on)
        return evaluate(ps.PSICOMP(), kern, Z, q, upstream, weights)

    assert_all_close(results(*map(convert, arrays)), results(*arrays), 0)
    assert_all_close(arrays, before, 0)


def test_frames_whose_columns_are_in_another_order_are_refused():
    X = pd.DataFrame(np.random.default_rng(0).uniform(size=(5, 2)), columns=["a", "b"])
    swapped, q = X[["b", "a"]], ps.Gaussian(X, 0.1)
    gp = ps.Posterior.from_data(ps.RBF(1, [1, 2]), X, X[["a"]], 0.1)
    for attempt in (
        lambda: ps.Gaussian(X, swapped),
        lambda: ps.SpikeAndSlab(X, 0.1, swapped.mean()),
        lambda: ps.FullGaussian(X, swapped.cov()),
        lambda: ps.psicomputations(ps.RBF(), swapped, q),
        lambda: ps.cross_psi2(ps.RBF(), X, ps.RBF(), swapped, q),
        lambda: ps.predict(gp, ps.Gaussian(swapped, 0.1)),
    ):
        with pytest.raises(ValueError, match=r"has the columns 'b', 'a', and .* has 'a', 'b'"):
            attempt()
    renamed = ps.Gaussian(X, X.add_prefix("variance of "))
    plain = ps.Gaussian(X.to_numpy(), X.to_numpy())
    assert_all_close(ps.predict(gp, renamed)[:2], ps.predict(gp, plain)[:2], 0)


def test_variance_may_be_shared():
    Z, q, upstream = random_case()
    expected = evaluate(
        ps.PSICOMP(), ps.RBF(), Z, ps.Gaussian(q.mean, np.full((5, 3), 0.2)), upstream
    )
    for variance in (0.2, [0.2] * 3):
        shared = ps.Gaussian(q.mean, variance)
        assert_all_close(evaluate(ps.PSICOMP(), ps.RBF(), Z, shared, upstream), expected, 0)


@pytest.mark.parametrize(
    ("kern", "form", "fields", "shapes"),
    [
        (ps.RBF(), Form.GAUSSIAN, "dvariance dlengthscale dZ dmu dS", [(), ()]),
        (
            ps.RBF(1, [1, 2, 3]),
            Form.SPIKE_AND_SLAB,
            "dvariance dlengthscale dZ dmu dS dgamma",
            [(), (3,)],
        ),
        (ps.Linear(), Form.FULL_GAUSSIAN, "dvariances dZ dmu dS", [()]),
        (ps.Linear([1, 2], [0, 2]), Form.SPIKE_AND_SLAB, "dvariances dZ dmu dS dgamma", [(2,)]),
        (ps.RBF() + ps.Bias(), Form.GAUSSIAN, "dtheta dZ dmu dS", [(3,)]),
        (ps.Matern32(), Form.SPIKE_AND_SLAB, "dtheta dZ dmu dS dgamma", [(2,)]),
    ],
)
def test_gradients_are_named_and_shaped_like_their_parameters(kern, form, fields, shapes):
    Z, q, upstream = random_case(form)
    gradients = ps.psiDerivativecomputations(kern, *upstream, Z, q)
    assert gradients._fields == tuple(fields.split())
    arrays = [Z, *(array for array in q._rows() if array is not None)]
    assert [each.shape for each in gradients] == [*shapes, *(array.shape for array in arrays)]


@forms
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_no_rows(name, form, per_row):
    Z, q, upstream = random_case(form, count=0, per_row=per_row)
    results = evaluate(ps.PSICOMP(), KERNELS[name], Z, q, upstream, np.zeros(0))
    assert [each.shape for each in results[:3]] == [each.shape for each in upstream]
    assert not any(each.any() for each in results)
    assert ps.PSICOMP().plan(KERNELS[name], Z, q).peak_bytes.host > 0


ONES = np.ones((5, 3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ps.Gaussian([[0, np.nan], [np.inf, 0]], 1), "mean[0, 1] is nan"),
        (lambda: ps.Gaussian(np.r_[np.ones((99, 1)), [[-np.inf]]], 1), "mean[99, 0] is -inf"),
        (lambda: ps.Gaussian(ONES, [1, -0.5, -1]), "variance[1] is -0.5"),
        (lambda: ps.Gaussian(ONES, np.inf), "variance is inf"),
        (
            lambda: ps.Gaussian(ONES, np.ones(5)),
            "variance has shape (5,); expected a scalar or (Q) = (3,) or (N, Q) = (5, 3)",
        ),
        (lambda: ps.Gaussian([1, 2], 1), "mean has shape (2,); expected (N, Q)"),
        (lambda: ps.Gaussian([[1, 2], [3]], 1), "mean is ragged"),
        (lambda: ps.SpikeAndSlab(ONES, 1, [0, 1, 1.5]), "binary_prob[2] is 1.5"),
        (lambda: ps.FullGaussian(ONES, np.ones(3)), "covariance has shape (3,)"),
        (
            lambda: ps.FullGaussian(ONES[:2, :2], [np.eye(2), [[1, 0.5], [0, 1]]]),
            "row 1 is not symmetric",
        ),
        (
            lambda: ps.FullGaussian(ONES[:3, :2], [np.eye(2), [[1, 2], [2, 1]], -np.eye(2)]),
            "row 1 is not positive semi-definite",
        ),
        (lambda: ps.RBF(1, [1, 0]), "lengthscale[1] is 0.0"),
        (lambda: ps.RBF(-1), "variance is -1.0"),
        (lambda: ps.RBF([1, 2]), "variance has shape (2,)"),
        (lambda: ps.Linear([1, np.nan]), "variances[1] is nan"),
        (lambda: ps.White(np.inf), "variance is inf"),
        (lambda: ps.RBF(active_dims=[0.5]), "active_dims is [0.5]"),
        (lambda: ps.RBF(active_dims=[3]).K(ONES), "active_dims is [3], but the inputs have Q = 3"),
        (lambda: ps.RBF(active_dims=[1, 1]).K(ONES), "distinct columns"),
        (
            lambda: ps.RBF(1, [1, 2]).K(ONES),
            "lengthscale of RBF has shape (2,); expected a scalar or (3,)",
        ),
        (lambda: ps.PSICOMP("gpu"), "backend is 'gpu'; expected one of"),
        (lambda: ps.PSICOMP(threads=0), "threads is 0"),
        (lambda: ps.PSICOMP(memory_limit="1GB"), "memory_limit is '1GB'"),
    ],
)
def test_bad_values_are_named(make, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make()


@pytest.mark.parametrize("name", ["Z", "weights", "dL_dpsi0", "dL_dpsi1", "dL_dpsi2"])
@pytest.mark.parametrize(
    ("spoil", "error", "came"),
    [
        (lambda array: array[..., :-1], ValueError, "has shape"),
        (lambda array: array + 0j, TypeError, "holds complex"),
        (lambda array: array.astype(str), TypeError, "holds text"),
        (lambda array: array.astype(str).astype(object), TypeError, "holds text"),
        (np.ma.array, TypeError, "is a masked array"),
        (lambda array: None if array.ndim == 2 else [None] * 5, TypeError, "holds NoneType"),
    ],
)
def test_bad_arguments_are_named(name, spoil, error, came):
    Z, q, upstream = random_case()
    arguments = dict(zip(["dL_dpsi0", "dL_dpsi1", "dL_dpsi2"], upstream, strict=True))
    arguments.update(kern=ps.RBF(), Z=Z, q=q, weights=np.ones(5))
    arguments[name] = spoil(arguments[name])
    with pytest.raises(error, match=f"^{name} {came}.*expected"):
        ps.psiDerivativecomputations(**arguments)


class Variable:
    """Like a variable in a netCDF file, which reads as a masked array."""

    def __array__(self, dtype=None, copy=None):
        return np.ma.masked_equal([[1.0, -999.0]], -999.0)


@pytest.mark.parametrize(
    "hidden",
    [
        list(np.ma.masked_equal([[1.0, 2.0], [3.0, -999.0]], -999.0)),
        (np.ones(2), np.ma.masked_equal([3.0, -999.0], -999.0)),
        [[1.0, 2.0], [3.0, np.ma.masked]],
        deque([[1.0, 2.0], np.ma.masked_equal([3.0, -999.0], -999.0)]),
        Variable(),
    ],
    ids=["rows", "one row", "one entry", "deque", "variable"],
)
def test_a_mask_is_never_dropped(hidden):
    with pytest.raises(TypeError, match=r"^mean is a masked array.*Fill or drop"):
        ps.Gaussian(hidden, 1.0)
    with pytest.raises(TypeError, match=r"^Z is a masked array"):
        ps.psicomputations(ps.RBF(), hidden, ps.Gaussian([[0, 0]], 1))


class AnnData:
    """Like the real one, each of its rows is another."""

    obsm = None

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return AnnData()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (AnnData(), r"is of type AnnData.*Pass its \.X"),
        ([AnnData()], "holds AnnData"),
        ([[1.0], AnnData()], "holds AnnData|is of type AnnData"),
        (scipy.sparse.csr_matrix(ONES), r"is of type csr_matrix.*toarray"),
        (scipy.sparse.coo_array(ONES), r"is of type coo_array.*toarray"),
        ({0: [1.0], 1: [2.0]}, "is of type dict"),
        ({1.0, 2.0}, "is of type set"),
        ((row for row in ONES), "is of type generator.*list"),
        (ps.RBF(), "is of type RBF"),
    ],
)
def test_what_is_no_array_is_refused_by_its_type(value, message):
    with pytest.raises(TypeError, match=f"^mean ({message})"):
        ps.Gaussian(value, 1.0)


def test_a_list_that_holds_itself_is_refused():
    endless = []
    endless += [endless, endless]
    with pytest.raises(ValueError, match="mean is nested more than 4 deep"):
        ps.Gaussian(endless, 1.0)


def test_later_edits_are_checked_too():
    kern, (Z, q, _) = ps.RBF(1, [1, 2, 3]), random_case()
    for array, name in ((Z, "Z"), (kern.lengthscale, "lengthscale"), (q.variance, "variance")):
        array.flat[1] = np.nan
        with pytest.raises(ValueError, match=rf"^{name}\[(0, )?1\] is nan"):
            ps.psicomputations(kern, Z, q)
        array.flat[1] = 1
    with pytest.raises(TypeError, match="q is of type ndarray"):
        ps.psicomputations(kern, Z, q.mean)
    with pytest.raises(TypeError, match="kern is of type str"):
        ps.psicomputations("rbf", Z, q)


def test_another_librarys_kernel_is_named_with_its_package():
    kern = type("RBF", (), {"__module__": "gpjax.kernels.stationary.rbf"})()
    with pytest.raises(TypeError, match=r"kern is of type RBF \(from gpjax\); expected a psistats"):
        ps.psicomputations(kern, *random_case()[:2])
    with pytest.raises(TypeError, match=r"no GPy kernel in this RBF \(from gpjax\)"):
        ps.accelerate(kern)


def test_result_too_large_is_refused_with_its_size():
    q = ps.Gaussian(np.zeros((10**6, 1)), 1)
    with pytest.raises(MemoryError, match=r"\(1000000, 5000, 5000\).* 200\.0 TB"):
        ps.psicomputations(ps.RBF(), np.zeros((5000, 1)), q, return_psi2_n=True)


@forms
@pytest.mark.parametrize("backend", ["numpy", "auto"])
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_least_memory_limit_works_and_less_raises(name, per_row, backend, form):
    kern, (Z, q, upstream) = KERNELS[name], random_case(form, 7, 4, 2, per_row=per_row)
    weights = np.linspace(1, 2, 7)
    with pytest.raises(MemoryError, match="the least that works") as caught:
        ps.PSICOMP(backend, memory_limit=1).psicomputations(kern, Z, q, per_row, weights)
    least = caught.value.least
    with pytest.raises(MemoryError, match=f"memory_limit={least}$"):
        ps.PSICOMP(backend, memory_limit=least - 1).psiDerivativecomputations(
            kern, *upstream, Z, q, weights
        )
    with pytest.raises(MemoryError, match="the least that works"):
        ps.PSICOMP(backend, memory_limit=least // 2).plan(kern, Z, q, per_row)
    tight = evaluate(ps.PSICOMP(backend, memory_limit=least), kern, Z, q, upstream, weights)
    assert_all_close(tight, evaluate(ps.PSICOMP(backend), kern, Z, q, upstream, weights), 1e-12)


@forms
@pytest.mark.parametrize("backend", ["numpy", "auto"])
@pytest.mark.parametrize("name", KERNELS)
def test_plan_bounds_the_memory_used(name, backend, form):
    kern, limit = KERNELS[name], 12_000_000 if name in ("matern", "product") else 1_000_000
    quadrature = name == "matern" or (name == "product" and form == Form.FULL_GAUSSIAN)
    count = 4 if quadrature else 100 if backend == "numpy" else 3000
    Z, q, _ = random_case(form, count, 24, 4)
    upstream = random_upstream(count, 24, np.random.default_rng(0))
    psicomp = ps.PSICOMP(backend, memory_limit=limit, cache=False)
    plan = psicomp.plan(kern, Z, q)
    tracemalloc.start()
    psicomp.psicomputations(kern, Z, q)
    psicomp.psiDerivativecomputations(kern, *upstream, Z, q)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    outputs = 8 * (count * 25 + 24**2)
    assert peak <= plan.peak_bytes.host <= outputs + limit
    assert outputs < plan.min_peak_bytes.host <= plan.peak_bytes.host


def test_plan_says_what_will_run_and_computes_nothing():
    psicomp, (Z, q, _) = ps.PSICOMP("numpy"), random_case()
    plan = psicomp.plan(ps.RBF(), Z, q)
    assert (plan.backend, plan.reason, plan.exact) == ("numpy", "it was named", True)
    assert plan.peak_bytes.device == 0
    assert "approximate: a Gauss-Hermite" in str(psicomp.plan(Unmixed(), Z, q))
    assert psicomp.cache_info().misses == 0
