"""Long lengthscales, and covariances that are singular or span many scales."""

import functools
import pickle

import mpmath
import numpy as np
import pytest

import psistats as ps
from psistats.rows import Form
from tests.cases import evaluate, inputs_of, random_rows, random_upstream
from tests.memory import traced
from tests.oracles import assert_close, grid, remembered

backends = pytest.mark.parametrize(
    "backend", [name for name in ps.available_backends() if name in ("cpu", "numpy")]
)
PARTNERS = {
    "alone": None,
    "rbf": ps.RBF(1.0, [0.9, 1.4]),
    "linear": ps.Linear([0.5, 2.0]),
}


@backends
@pytest.mark.parametrize("partner", PARTNERS)
@pytest.mark.parametrize("form", list(Form))
@pytest.mark.parametrize("lengths", [(1e8, 1.1), (1.1, 1e8), (1e5, 1e12), (1e90, 1.1)], ids=str)
def test_long_lengthscales_have_relatively_accurate_gradients(backend, partner, form, lengths):
    rng, lengths, other = np.random.default_rng(0), np.array(lengths), PARTNERS[partner]
    rows, Z = random_rows(form, 2, 2, rng), rng.normal(size=(3, 2))
    upstream, expected = random_upstream(2, 3, rng), np.zeros(2)
    for n in range(2):
        x, weights = grid(rows, n, 50)
        squares = ((x[:, None] - Z) / lengths) ** 2
        own = np.exp(-squares.sum(axis=-1) / 2)
        K = own + (other.K(x, Z) if other else 0)
        dK = upstream[1][n] + K @ (upstream[2] + upstream[2].T)
        expected += np.einsum("p,pm,pmq->q", weights, dK * own, squares) / lengths
    kern = ps.RBF(1.0, lengths) + other if other else ps.RBF(1.0, lengths)
    found = ps.PSICOMP(backend).psiDerivativecomputations(kern, *upstream, Z, inputs_of(rows))
    np.testing.assert_allclose(found.dtheta[1:3] if other else found[1], expected, rtol=1e-11)


def exact_total(lengths, mean, covariance, Z, partner):
    """The sum of psi2, by conditioning on one dimension of one RBF at a time.

    A linear partner's own square is left out, as it does not depend on the lengthscales.
    """

    def observe(state, scales, z):
        height, centre, spread = state
        for q, length in enumerate(scales):
            total, miss = spread[q, q] + length**2, z[q] - centre[q]
            height *= length / mpmath.sqrt(total) * mpmath.exp(-(miss**2) / total / 2)
            gain = spread[q] / total
            centre, spread = centre + gain * miss, spread - np.outer(gain, spread[q])
        return height, centre, spread

    rbfs = [lengths, 3 * lengths[::-1]] if partner == "rbf" else [lengths]
    firsts = [observe((1, mean, covariance), scales, z) for scales in rbfs for z in Z]
    total = sum(observe(first, scales, z)[0] for first in firsts for scales in rbfs for z in Z)
    if partner == "linear":
        return total + 2 * sum(height * centre @ Z.sum(axis=0) for height, centre, _ in firsts)
    return total


def precise(array):
    return np.vectorize(mpmath.mpf, otypes=[object])(array)


RANK_TWO = np.array([[3.0, 1.0], [1.0, -2.0], [4.0, -1.0]]) / 4
NARROW = {
    "ones": (np.ones((2, 2)), [1e-6, 1e-6]),
    "thirds": (np.full((2, 2), 1 / 3), [1e-6, 2e-6]),
    "nearly singular": (np.array([[1, 1], [1, 1 + 2.0**-40]]), [1e-6, 1e-6]),
    "rank two": (RANK_TWO @ RANK_TWO.T, [1e-6, 3e-6, 2e-6]),
    "one long length": (np.ones((3, 3)), [1.0, 1e-6, 1e-6]),
    "one endless length": (np.ones((3, 3)), [1e-6, 1e8, 1e-6]),
    "a certain column": (np.outer([1, 0, -2], [1, 0, -2]) / 2, [1e-6, 1.0, 1e-6]),
}


def narrow_case(name):
    """Two inducing points within a lengthscale of each other and of the inputs' support."""
    covariance, lengths = NARROW[name]
    rng, lengths = np.random.default_rng(1), np.array(lengths)
    Z = covariance[0] / 2 + rng.normal(size=(2, len(lengths))) * lengths.min()
    return lengths, np.zeros(len(lengths)), covariance, Z


@backends
@pytest.mark.parametrize("partner", ["alone", "rbf"])
@pytest.mark.parametrize("name", NARROW)
def test_singular_covariance_with_short_lengthscales(backend, name, partner):
    """Rounding Z moves the answer by 1e-16 over the lengthscale, which sets the tolerance."""
    lengths, mean, covariance, Z = case = narrow_case(name)
    kern = ps.RBF(1.0, lengths)
    kern = kern + ps.RBF(1.0, 3 * lengths[::-1]) if partner == "rbf" else kern
    # An ordinary row beside it, with no weight, must not disturb it.
    q = ps.FullGaussian([mean + 1, mean], [np.eye(len(mean)), covariance])
    psicomp, weights = ps.PSICOMP(backend), np.array([0.0, 1.0])
    psi2 = psicomp.psicomputations(kern, Z, q, weights=weights).psi2
    upstream = np.zeros(2), np.zeros((2, 2)), np.ones((2, 2))
    found = psicomp.psiDerivativecomputations(kern, *upstream, Z, q, weights)
    if partner == "rbf":
        _, dfirst, _, dsecond = np.split(found.dtheta, np.cumsum([1, len(mean), 1]))
        dlengths = dfirst + 3 * dsecond[::-1]
    else:
        dlengths = found.dlengthscale
    with mpmath.workdps(90):
        expected = exact_total(*map(precise, case), partner)
        slopes = [exact_slope(case, which, partner) for which in range(4)]
    assert psi2.sum() == pytest.approx(float(expected), rel=1e-9, abs=0)
    assert_lengths_close(dlengths, slopes[0], lengths, float(expected))
    # The gradient for the mean is minus the sum of those for Z, and has their rounding.
    assert_close([found.dmu[1], *found.dZ], [slopes[1], *slopes[3]], 1e-8)
    assert_close(found.dS[1], slopes[2], 1e-8)


def assert_lengths_close(found, expected, lengths, total):
    """A column that others pin down keeps the rounding of the gradient it would have alone."""
    alone = total / (lengths + lengths**3)
    assert (np.abs(found - expected) < 1e-8 * np.abs(expected) + 2e-15 * alone).all()


@remembered
def exact_slope(case, which, partner):
    arrays, step = list(map(precise, case)), mpmath.mpf(10) ** -40
    before, slope = exact_total(*arrays, partner), np.zeros(case[which].shape)
    for index in np.ndindex(slope.shape):
        change = np.zeros(slope.shape)
        change[index] = 1
        moved = arrays.copy()
        moved[which] = arrays[which] + step * ((change + change.T) / 2 if which == 2 else change)
        slope[index] = (exact_total(*moved, partner) - before) / step
    return slope


@backends
@pytest.mark.parametrize("length", [1e-6, 1e-12, 1e-80])
def test_inputs_on_a_line_give_a_one_dimensional_integral(backend, length):
    q = ps.FullGaussian(np.zeros((1, 2)), np.ones((2, 2)))
    psi1 = ps.psicomputations(ps.RBF(1.0, length), [[0.0, 0.0]], q, backend).psi1
    assert psi1.item() == pytest.approx(length / np.sqrt(2 + length**2), rel=1e-14, abs=0)


@backends
@pytest.mark.parametrize("seen", [slice(None), slice(2)], ids=["all", "two"])
@pytest.mark.parametrize("name", NARROW)
def test_rbf_times_linear_under_a_singular_covariance(backend, name, seen):
    lengths, mean, covariance, Z = narrow_case(name)
    columns = np.arange(len(mean))[seen]
    kern = ps.RBF(1.0, lengths[seen], active_dims=columns) + ps.Linear()
    upstream = np.zeros(1), np.zeros((1, 2)), np.ones((2, 2))
    q = ps.FullGaussian([mean], covariance)
    found = ps.PSICOMP(backend).psiDerivativecomputations(kern, *upstream, Z, q).dtheta
    with mpmath.workdps(90):
        case = lengths[seen], mean, covariance, Z
        expected = exact_slope(case, 0, "linear")
        total = float(exact_total(*map(precise, case), "linear"))
    assert_lengths_close(found[1 : 1 + len(columns)], expected, lengths[seen], total)


@pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
@pytest.mark.parametrize("correlation", [0.0, 0.6])
@pytest.mark.parametrize("scales", [(1e6, 1e-3, 1.0), (1e-3, 1.0, 1e6)], ids=str)
def test_quadrature_keeps_a_small_variance_beside_a_large_one(scales, correlation):
    pytest.importorskip("GPy")  # here, to spare the sanitizers its import
    from tests.expectations.test_quadrature import DisguisedRBF

    scales = np.array(scales)
    unit = (1 - correlation) * np.eye(3) + correlation
    Z = np.array([[0.3, -0.5, 0.2]]) * scales
    q = ps.FullGaussian(np.zeros((1, 3)), unit * np.outer(scales, scales))
    upstream = np.zeros(1), np.ones((1, 1)), np.zeros((1, 1))
    kernels = DisguisedRBF(3, 1.0, 3 * scales, ARD=True), ps.RBF(1.0, 3 * scales)
    found, expected = (evaluate(ps.PSICOMP_GH(12), kern, Z, q, upstream) for kern in kernels)
    assert_close(found[1], expected[1], 1e-10)
    np.testing.assert_allclose(found[-1], expected[-1], rtol=1e-5)


def accept(covariance):
    return ps.FullGaussian(np.zeros((1, np.shape(covariance)[-1])), covariance)


@pytest.mark.parametrize(
    ("covariance", "fault"),
    [
        (np.diag([1e12, -50]), "its variance is -50"),
        ([[10**8, 0], [0, -1]], "its variance is -1"),
        ([[1e12, 0, 0], [0, 10, 20], [0, 20, 10]], "its variance is -10"),
        ([[1e12, 0, 0], [0, 10, 5], [0, -5, 10]], "it is 10 off its transpose"),
        ([[0, 1], [1, 0]], "not positive semi-definite"),
        ([[1, 1 + 1e-7], [1 + 1e-7, 1]], "its variance is -1e-07"),
    ],
)
def test_a_covariance_is_judged_at_each_dimensions_own_scale(covariance, fault):
    with pytest.raises(ValueError, match=fault):
        accept(covariance)


@pytest.mark.parametrize("container", ["array", "list", "rows", "float64", "tensor"])
def test_singular_single_precision_covariances_are_accepted_in_any_container(container):
    roots = np.random.default_rng(0).normal(size=(20, 5, 2)).astype(np.float32)
    convert = {"list": np.ndarray.tolist, "rows": list, "float64": np.float64}.get(container)
    if container == "tensor":
        convert = pytest.importorskip("torch").from_numpy
    for covariance in roots @ roots.swapaxes(1, 2):
        q = pickle.loads(pickle.dumps(accept((convert or np.asarray)(covariance))))
        expected = np.linalg.det(np.eye(5) + covariance) ** -0.5
        psi1 = ps.psicomputations(ps.RBF(), np.zeros((1, 5)), q).psi1
        assert psi1.item() == pytest.approx(expected, rel=1e-5)


@backends
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_filters_rounding_around_a_zero_variance_is_harmless(backend, dtype):
    roots = np.random.default_rng(0).normal(size=(200, 3, 6)).astype(dtype)
    prior = roots @ roots.swapaxes(1, 2)
    posterior = prior - prior[:, :, :1] @ prior[:, :1] / prior[:, :1, :1]
    assert (posterior[:, 0, 0] < 0).any()
    cleaned = posterior * np.outer([0, 1, 1], [0, 1, 1]).astype(dtype)
    psi1 = functools.partial(ps.psicomputations, ps.RBF(), np.ones((1, 3)), backend=backend)
    found, expected = (
        psi1(ps.FullGaussian(np.ones((200, 3)), C)).psi1 for C in (posterior, cleaned)
    )
    assert_close(found, expected, 20 * np.finfo(dtype).eps)


def test_a_pickle_from_the_first_release_keeps_its_single_precision_allowance():
    q = ps.FullGaussian.__new__(ps.FullGaussian)  # as unpickling makes it
    vars(q).update(mean=np.zeros((1, 2)), covariance=np.diag([3, -1e-7])[None], _rounding=1e-5)
    assert ps.psicomputations(ps.RBF(), [[0.0, 0.0]], q).psi1.item() == pytest.approx(0.5)


def test_an_edit_to_a_covariance_is_checked_at_its_next_use():
    q = ps.FullGaussian([[0.0, 0.0]], np.eye(2))
    q.covariance[0, 0, 1] = q.covariance[0, 1, 0] = 2
    with pytest.raises(ValueError, match="not positive semi-definite"):
        ps.psi1(ps.RBF(), [[0.0, 0.0]], q)


@backends
def test_the_last_digits_of_a_nearly_singular_covariance_count(backend):
    """Its small eigenvalue is 1e-14, of which doubles keep two digits, and long doubles five."""
    covariance, lengths = np.array([[1 / 3, 1 / 7], [1 / 7, 3 / 49 + 1e-14]]), np.full(2, 1e-7)
    zero = np.zeros((1, 2))
    found = ps.psi1(ps.RBF(1.0, lengths), zero, ps.FullGaussian(zero, covariance), backend)
    with mpmath.workdps(60):
        widened = mpmath.matrix(precise(covariance) / mpmath.mpf(1e-7) ** 2) + mpmath.eye(2)
        expected = float(mpmath.det(widened) ** -0.5)
    assert found[0, 0] == pytest.approx(expected, rel=1e-13, abs=0)


@backends
def test_a_singular_covariance_may_hold_the_largest_double(backend):
    largest, zero = np.finfo(float).max, np.zeros((1, 2))
    with np.errstate(over="ignore"):  # The check of the covariance widens it a little.
        q = ps.FullGaussian(zero, np.full((2, 2), largest))
    found = ps.psi1(ps.RBF(1.0, 1e150), zero, q, backend)
    assert found[0, 0] == pytest.approx((1 + largest / 0.5e300) ** -0.5, rel=1e-12, abs=0)


@pytest.mark.parametrize(("count", "columns"), [(1000, 12), (100, 40)])
def test_numpy_factors_singular_covariances_within_the_memory_limit(count, columns):
    roots = 1e3 * np.random.default_rng(0).normal(size=(count, columns, columns - 1))
    q = ps.FullGaussian(np.zeros((count, columns)), roots @ roots.swapaxes(1, 2))
    psicomp = ps.PSICOMP("numpy", memory_limit=4_000_000, cache=False)
    result, peak = traced(lambda: psicomp.psicomputations(ps.RBF(), np.eye(2, columns), q))
    assert not isinstance(result, MemoryError)
    assert peak < 4_000_000
