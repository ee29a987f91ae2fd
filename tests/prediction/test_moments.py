"""Every route to the moments and their adjoint, against grids of certain predictions."""

import re

import mpmath
import numpy as np
import pytest

import psistats as ps
from psistats import backends
from psistats.backends import native
from psistats.backends.cpu import CpuBackend
from psistats.backends.moments import RbfEnsemble
from psistats.prediction import by_expansion, routes
from psistats.prediction.moments import Prediction
from psistats.rows import Form
from tests.cases import Unmixed, random_case
from tests.oracles import assert_all_close, assert_close, finite_differences
from tests.prediction.moments import (
    ALL,
    Exact,
    adjoint,
    assert_as_promised,
    integrated,
    objective_of,
)

quietly = pytest.mark.filterwarnings("ignore:.*no closed-form:psistats.ApproximationWarning")


@pytest.fixture
def taken(monkeypatch):
    """The names of the routes that ran, in order."""
    names, run = [], routes._run

    def record(route, *arguments):
        names.append(next(name for name, value in vars(routes).items() if value is route))
        return run(route, *arguments)

    def record_step(*arguments):
        status, arrays = step(*arguments)
        names.extend(["EXPANSION"] * bool(arrays))
        return status, arrays

    step = RbfEnsemble.step
    monkeypatch.setattr(routes, "_run", record)
    monkeypatch.setattr(RbfEnsemble, "step", record_step)
    return names


def several(kernels, sizes=(9, 37, 20), noise=0.01):
    rng, found = np.random.default_rng(0), []
    for index, (kern, size) in enumerate(zip(kernels, sizes, strict=False)):
        X, outputs = rng.normal(size=(size, 2)), 1 + index % 2
        mean = (rng.normal(size=(2, outputs)), rng.normal(size=outputs)) if index else None
        found.append(Exact(kern, X, np.sin(X @ rng.normal(size=(2, outputs))), noise, mean))
    return found


RBFS = [
    ps.RBF(1.3, [1.0, 2.0]),
    ps.RBF(0.7, 1.5) + ps.Bias(2.0) * ps.RBF(0.4, 0.9, [1]) + ps.Linear([0.2, 0.5]) + ps.Bias(),
    ps.Linear(0.3, [0]) + ps.White(0.1),
]
UNMIXED = [ps.Matern52(1.0, 3.0, [1]), ps.RBF(0.5, 2.0, [1]) * ps.Linear(0.3, [1])]
ROUTES = {
    "EXPANSION": (RBFS, "cpu", 1e-9),
    "STATISTICS": (RBFS, "numpy", 1e-9),
    "CHECKED_QUADRATURE": (UNMIXED, "auto", 1e-4),
}


@quietly
@pytest.mark.parametrize("form", list(Form), ids=lambda form: form.name.lower())
@pytest.mark.parametrize("route", ROUTES)
def test_a_kernel_for_each_output(route, form, taken):
    kernels, backend, tolerance = ROUTES[route]
    models, q = several(kernels), random_case(form, 3, columns=2)[1]
    gps, is_gaussian = [model.gp for model in models], form != Form.SPIKE_AND_SLAB
    options = {"psicomp": ps.PSICOMP(backend), "input_output_covariance": is_gaussian}
    found, expected = (
        ps.predict(gps, q, output_covariance=True, **options),
        integrated(models, q, 60),
    )
    assert taken == [route if is_gaussian or route == "CHECKED_QUADRATURE" else "STATISTICS"]
    assert_all_close(found[: 3 + is_gaussian], expected[: 3 + is_gaussian], tolerance)
    assert_all_close(ps.predict(gps, q, psicomp=options["psicomp"])[:2], found[:2], 1e-11)


@pytest.mark.parametrize("variant", native.supported_variants())
@pytest.mark.parametrize("points", [1, 7, 8, 33, 70])
def test_native_moments_at_every_width_and_any_thread_count(variant, points, monkeypatch, taken):
    monkeypatch.setitem(backends._started, "cpu", CpuBackend(variant))
    monkeypatch.setattr(by_expansion, "is_cheapest", lambda *_: True)
    monkeypatch.setattr("psistats.backends.moments._WORK_FOR_A_THREAD", 1)
    rng, columns = np.random.default_rng(points), 1 + points % 11
    kern = ps.RBF(1.2, rng.uniform(1, 3, columns)) + ps.RBF(0.5, 2.0, [0]) + ps.Linear(0.1)
    Z, roots = rng.normal(size=(points, columns)), rng.normal(size=(2, points, points)) / points
    gps = [
        ps.Posterior.from_variational(kern + ps.White(0.1), Z, rng.normal(size=(points, 2)), roots),
        ps.Posterior.from_data(ps.RBF(), Z[::2] + 1, np.sin(Z[::2]), 0.1),
        ps.Posterior(kern, Z, rng.normal(size=(points, 1)), np.eye(points) / points / 100),
    ]
    q = random_case(Form.FULL_GAUSSIAN, 5, columns=columns)[1]

    def results(*arguments, **options):
        psicomp = ps.PSICOMP(*arguments, **options)
        found = ps.predict(gps, q, psicomp=psicomp, **ALL)
        return *found, *adjoint(gps, q, psicomp, Prediction(*map(np.cos, found)))[:2]

    found = results("cpu", threads=1)
    assert_all_close(results("cpu", threads=12), found, 0)  # which share each row
    assert_all_close(results("cpu", threads=3), found, 0)
    assert set(taken) == {"EXPANSION"}
    assert_all_close(found, results("numpy"), 1e-9)


@quietly
@pytest.mark.parametrize("form", [Form.GAUSSIAN, Form.FULL_GAUSSIAN], ids=["diagonal", "full"])
@pytest.mark.parametrize("route", ROUTES)
def test_the_adjoint_matches_differences(route, form, taken):
    kernels, backend, _ = ROUTES[route]
    gps, q = [each.gp for each in several(kernels, (5, 9, 4))], random_case(form, 2, columns=2)[1]
    psicomp = ps.PSICOMP(backend, nodes=40)
    objective, upstream = objective_of(gps, q, psicomp)
    found, (mean, variance, _) = adjoint(gps, q, psicomp, upstream), q._rows()
    assert set(taken) == {route}
    assert_close(found.mean, finite_differences(objective, mean), 1e-7)
    assert_close(
        found.variance, finite_differences(objective, variance, 1e-4, variance.ndim == 3), 1e-6
    )


@quietly
@pytest.mark.parametrize("route", ROUTES)
def test_the_adjoint_at_no_variance_is_the_limit(route):
    kernels, backend, _ = ROUTES[route]
    gps, psicomp = [each.gp for each in several(kernels)], ps.PSICOMP(backend)
    certain, narrow = (ps.Gaussian([[0.3, -0.4]], variance) for variance in (0, 1e-9))
    upstream = list(map(np.cos, ps.predict(gps, narrow, psicomp=psicomp, **ALL)))
    found, expected = (adjoint(gps, q, psicomp, upstream)[:2] for q in (certain, narrow))
    assert_all_close(found, expected, 1e-5)


LINE = np.linspace(-3, 3, 30)[:, None]
PLANE = np.random.default_rng(0).uniform(-2, 2, (60, 2))
LOW_NOISE = {
    "rbf": (ps.RBF(), LINE),
    "long": (ps.RBF(50.0, 4.0), LINE),
    "sum": (ps.RBF(1.0, [1.5, 2.5]) + ps.Linear(0.5) + ps.Bias(), PLANE),
    "product": (ps.RBF(1.0, 2.0, [0]) * ps.Linear(1.0, [1]) + ps.RBF(1.0, 3.0), PLANE),
    "matern": (ps.Matern52(1.0, 30.0), LINE),
    "rational": (ps.RatQuad(1.0, 2.0, 5.0), LINE),
    "periodic": (ps.StdPeriodic(1.0, 2 * np.pi), LINE),
}


@quietly
@pytest.mark.parametrize("noise", [1e-6, 1e-8, 1e-10])
@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize("name", LOW_NOISE)
def test_variances_are_right_at_low_noise(name, backend, noise):
    kern, X = LOW_NOISE[name]
    # The flat output has only the GP's own variance, which is the hard part.
    model = Exact(kern, X, np.c_[np.sin(X.sum(axis=1)), np.zeros(len(X))], noise)
    widths = np.array([0, 1e-10, 1e-6, 1e-4, 1e-2, 0.1, 1e-4])[:, None] * np.ones(X.shape[1])
    means = np.linspace(-1, 1, widths.size).reshape(widths.shape) + np.eye(7)[-1, :, None] * 3
    inputs = [
        ps.Gaussian(means, widths),
        ps.Gaussian(means, 0),
        ps.SpikeAndSlab(means, widths, 0.9),
    ]
    for q in inputs:
        found = ps.predict(model.gp, q, include_noise=False, psicomp=ps.PSICOMP(backend))
        expected = integrated([model], q).variance - noise
        assert_as_promised(found.variance, expected, kern.Kdiag(means)[:, None])


@pytest.mark.parametrize("variance", [1e-8, 1e-4, 0.02])
def test_the_expansion_alone_matches_the_textbook_at_sixty_digits(variance, taken):
    x, mean, noise = np.linspace(-2, 2, 16), 0.3, 1e-10
    with mpmath.workdps(60):
        z, s = [mpmath.mpf(each) for each in x], mpmath.mpf(variance)
        K = mpmath.matrix([[mpmath.exp(-((a - b) ** 2) / 2) for a in z] for b in z])
        inverse = (K + noise * mpmath.eye(16)) ** -1
        weights = inverse * mpmath.matrix(np.sin(x))
        psi1 = [mpmath.exp(-((a - mean) ** 2) / (2 + 2 * s)) / mpmath.sqrt(1 + s) for a in z]
        expected = 1 - mpmath.fdot(psi1, weights) ** 2
        for i, j in np.ndindex(16, 16):
            power = (z[i] - z[j]) ** 2 / 4 + ((z[i] + z[j]) / 2 - mean) ** 2 / (1 + 2 * s)
            psi2 = mpmath.exp(-power) / mpmath.sqrt(1 + 2 * s)
            expected += psi2 * (weights[i] * weights[j] - inverse[i, j])
    gp = ps.Posterior.from_data(ps.RBF(), x[:, None], np.sin(x)[:, None], noise)
    found = ps.predict(gp, ps.Gaussian([[mean]], variance), include_noise=False).variance
    assert taken == ["EXPANSION"]
    assert_close(found.item(), float(expected), 1e-6)


def test_the_adjoint_is_right_at_low_noise(taken):
    model = Exact(ps.RBF(), LINE, np.c_[np.sin(LINE), 0 * LINE], 1e-9)
    q, upstream = ps.Gaussian([[0.3], [2.9]], 1e-3), (None, np.array([[1, 1e3]] * 2), None, None)

    def objective():
        return np.vdot(integrated([model], q).variance, upstream[1])

    expected = [finite_differences(objective, each, 1e-4) for each in (q.mean, q.variance)]
    for backend in "cpu", "numpy":
        assert_all_close(adjoint(model.gp, q, ps.PSICOMP(backend), upstream)[:2], expected, 1e-4)
    assert {"EXPANSION", "CHECKED_QUADRATURE"} <= set(taken)


def cart_pole(noise):
    """A GP for the change of each of the four states, given them and the force."""
    X = np.random.default_rng(0).normal(size=(150, 5)) * [1, 1, 0.7, 1.5, 2]
    _, speed, angle, spin, force = X.T
    sine, cosine = np.sin(angle), np.cos(angle)
    push = (force + 0.05 * spin**2 * sine) / 1.1
    turn = (9.8 * sine - cosine * push) / (0.5 * (4 / 3 - 0.1 * cosine**2 / 1.1))
    changes = 0.02 * np.c_[speed, push - 0.05 * turn * cosine / 1.1, spin, turn]
    lengths = [[900, 60, 900, 900, 900], [900, 900, 2, 20, 50], [900, 900, 900, 90, 900]]
    pairs = zip([3, 1, 8, 20], [*lengths, [900, 900, 2.5, 40, 60]], strict=True)
    return [
        Exact(ps.RBF(*each), X, y[:, None], noise) for each, y in zip(pairs, changes.T, strict=True)
    ]


@pytest.mark.parametrize("noise", [1e-6, 1e-10])
@pytest.mark.parametrize("start", [0, 1e-4])
def test_a_cart_pole_can_be_fed_back(noise, start):
    models, policy = cart_pole(noise), np.vstack([np.eye(4), [1.0, 2.0, 25.0, 5.0]])
    mean, covariance = np.array([0.1, 0, 0.05, 0]), start * np.eye(4)
    for step in range(30):
        q = ps.FullGaussian([policy @ mean], policy @ covariance @ policy.T)  # which is singular
        found = ps.predict([model.gp for model in models], q, include_noise=False, **ALL)
        if step % 10 == 1:
            expected = integrated(models, q, 4).variance - noise
            assert_as_promised(found.variance, expected, np.array([3, 1, 8, 20]))
        across, between = found.input_output_covariance[0], found.output_covariance[0]
        joint = np.block([[q.covariance[0], across], [across.T, between]])
        ps.FullGaussian(np.zeros((1, 9)), joint)
        mean, covariance = mean + found.mean[0], covariance + across[:4] + across[:4].T + between
    assert np.abs(mean).max() < 1


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize("variance", [0, 1e-10])
def test_an_explicit_inverse_warns_with_the_size_of_its_error(backend, variance):
    model, q = Exact(ps.RBF(), LINE, np.sin(LINE), 1e-10), ps.Gaussian(LINE[5:25] + 0.1, variance)
    gp = ps.Posterior(ps.RBF(), LINE, model.gp.woodbury_vector, model.gp.woodbury_inv, 1e-10)
    with pytest.warns(ps.ApproximationWarning, match="20 of 20 rows.*explicit inverse") as said:
        found = ps.predict(gp, q, psicomp=ps.PSICOMP(backend), **ALL)
    stated = float(str(said[0].message).split("about ")[1].split(". ")[0])
    expected, K = integrated([model], q).variance, ps.RBF().K(q.mean, LINE)
    textbook = 1 - np.sum(K @ gp.woodbury_inv * K, axis=1)  # whose negative values are not hidden
    assert np.abs(found.variance - expected).max() < stated < 100 * np.abs(textbook).max()
    assert found.variance.min() > 0


def test_an_inverse_that_explains_too_much_is_not_clipped_in_silence():
    gp = ps.Posterior(ps.RBF(), [[0.0]], [[1.0]], [[1.5]])
    with pytest.warns(ps.ApproximationWarning, match="error of up to about 0.5"):
        ps.predict(gp, ps.Gaussian([[0.0]], 1e-6))


def test_rows_too_wide_for_the_expansion_take_the_statistics(taken):
    gp = ps.Posterior.from_data(ps.RBF(1.0, 0.3), LINE, np.sin(LINE), 0.01)
    q = ps.Gaussian([[0.3], [0.1], [-1.0]], [[0.1], [1e4], [2.6]])
    found = ps.predict(gp, q, **ALL)
    assert taken == ["EXPANSION", "STATISTICS"]
    plain = ps.PSICOMP("numpy")
    assert_all_close(found, ps.predict(gp, q, psicomp=plain, **ALL), 1e-11)
    assert_all_close(adjoint(gp, q, None, found)[:2], adjoint(gp, q, plain, found)[:2], 1e-10)


def test_many_rows_of_few_points_take_the_statistics_unless_they_are_inaccurate(taken):
    q = ps.Gaussian(np.linspace(-1, 1, 500)[:, None], 1e-12)
    for noise, expected in (0.1, ["STATISTICS"]), (1e-10, ["STATISTICS", "EXPANSION"]):
        taken.clear()
        ps.predict(ps.Posterior.from_data(ps.RBF(), LINE[10:20], LINE[10:20], noise), q)
        assert taken == expected


@pytest.mark.parametrize("noise", [0.05, 1e-6])
def test_a_matern_takes_a_mixture_that_is_fine_enough(noise, taken):
    model = Exact(ps.Matern52(1.0, 3.0), LINE, np.sin(LINE), noise)
    q = ps.Gaussian([[0.3], [-2.0]], 10 * noise)
    assert_all_close(ps.predict(model.gp, q, **ALL), integrated([model], q, 150), 1e-3)
    assert (len(taken) == 1) == (noise == 0.05)
    assert "CHECKED_QUADRATURE" not in taken
    objective, upstream = objective_of(model.gp, q, None)
    assert_close(
        adjoint(model.gp, q, None, upstream).mean, finite_differences(objective, q.mean, 3e-3), 1e-6
    )


def periodic_gp(decay=None):
    X = np.random.default_rng(0).normal(size=(30, 3))
    kern = ps.StdPeriodic(active_dims=[0, 1]) * decay if decay else ps.StdPeriodic()
    return Exact(kern, X, np.sin(X.sum(axis=1, keepdims=True)), 0.01)


def over_one_period(model):
    """The moments at an input so wide that its place within each period is uniform."""
    points = np.indices((16, 16, 16)).reshape(3, -1).T / 16
    mean, variance = model.predict(points)
    return mean.mean(), mean.var() + variance.mean()


def stated_errors(said):
    """Of the variances and of the means."""
    (text,) = (str(each.message) for each in said if "off by" in str(each.message))
    return [float(size) for size in re.findall(r"about (\S+)\. ", text)]


def test_a_diagonal_covariance_keeps_the_closed_form(taken):
    model = periodic_gp()
    found = ps.predict(model.gp, ps.FullGaussian([[0.1, 0.2, 0.3]], np.eye(3)))
    assert taken == ["STATISTICS"]
    assert_close([found.mean.item(), found.variance.item()], over_one_period(model), 1e-7)


@quietly
def test_a_diagonal_covariance_has_the_gradients_of_its_values():
    gp = periodic_gp(ps.RBF(active_dims=[2])).gp
    q = ps.FullGaussian([[0.1, 0.2, 0.3]], np.diag([0.3, 0.4, 0.2]))
    objective, upstream = objective_of(gp, q, None)
    found, variances = adjoint(gp, q, None, upstream), np.einsum("nqq->nq", q.covariance)
    assert_close(found.mean, finite_differences(objective, q.mean), 1e-7)
    assert_close(found.variance.diagonal(0, 1, 2), finite_differences(objective, variances), 1e-7)


@quietly
def test_quadrature_as_the_only_route_warns_with_the_size_of_its_errors():
    model, q = periodic_gp(), ps.FullGaussian([[0.1, 0.2, 0.3]], np.eye(3) + 0.001)
    with pytest.warns(ps.ApproximationWarning) as said:
        found = ps.predict(model.gp, q)
    mean, variance = over_one_period(model)
    errors = abs(found.variance.item() - variance), abs(found.mean.item() - mean)
    for error, stated in zip(errors, stated_errors(said), strict=True):
        assert 0.01 < error < stated < 10 * error


@quietly
def test_quadrature_warns_of_a_mean_that_is_off_though_the_variance_is_right():
    """The peak lies between the nodes of every grid, and the variance hardly feels it."""
    gp, q = ps.Posterior(Unmixed(1.0, 0.05), [[0.0]], [[0.3]], [[0.1]]), ps.Gaussian([[0.0]], 1.0)
    with pytest.warns(ps.ApproximationWarning) as said:
        found = ps.predict(gp, q, psicomp=ps.PSICOMP(nodes=8))
    line = np.linspace(-1, 1, 4001)[:, None]
    mean = (
        0.3
        * gp.kern.K(line, gp.Z)[:, 0]
        @ np.exp(-(line[:, 0] ** 2) / 2)
        / 2000
        / np.sqrt(2 * np.pi)
    )
    of_variance, of_mean = stated_errors(said)
    assert of_variance < 0.01 < abs(found.mean.item() - mean) < of_mean < 0.05


def test_a_finer_mixture_with_too_many_terms_is_passed_over(taken):
    kern, X = ps.Matern52(1, 9) * ps.Matern52(1, 8) * ps.Matern52(1, 7), LINE[::10]
    model, q = Exact(kern, X, np.sin(X), 1e-6), ps.Gaussian(X[:1], 1e-6)
    found = ps.predict(model.gp, q, psicomp=ps.PSICOMP(tolerance=1e-3))
    assert len(taken) > 2
    assert_as_promised(found.variance, integrated([model], q).variance, 1)


def test_far_inputs_get_the_prior():
    gp = ps.Posterior.from_data(ps.RBF(2.0), LINE + 1e6, np.sin(LINE), 1e-8)
    found = ps.predict(gp, ps.Gaussian([[1e6 + 60], [-1e150], [0.0]], [[3.0], [1.0], [0.0]]), **ALL)
    assert_close(found.variance, np.full((3, 1), 2 + 1e-8), 1e-14)
    assert np.abs([found.mean, found.input_output_covariance[:, 0]]).max() < 1e-100


@pytest.mark.parametrize("count", [0, 700])
def test_blocks_of_rows_give_the_same(count):
    gps, q = [model.gp for model in several(RBFS)], random_case(count=count, columns=2)[1]
    limited = ps.predict(gps, q, psicomp=ps.PSICOMP(memory_limit=10**6), **ALL)
    assert limited.output_covariance.shape == (count, 4, 4)
    assert_all_close(limited, ps.predict(gps, q, **ALL), 1e-11)


@pytest.mark.filterwarnings("ignore:.*changed since it was fitted")
def test_edits_reach_the_next_prediction():
    gp, q = several(RBFS)[0].gp, random_case(count=2, columns=2)[1]

    def edits():
        yield
        gp.kern.lengthscale[0] *= 0.999
        yield
        gp.Z[3] += 0.001
        yield
        gp.woodbury_vector = gp.woodbury_vector * 2
        yield
        gp.noise_variance += 1
        yield
        gp.woodbury_inv[3, 4] -= 0.01
        yield

    gp.kern, before = ps.RBF(1.3, [1.0, 2.0]), 0
    for _ in edits():
        found = ps.predict(gp, q).variance
        inverse = np.array(vars(gp).get("woodbury_inv", gp._factors[2][0]))
        twin = ps.Posterior(gp.kern, gp.Z, gp.woodbury_vector, inverse, gp.noise_variance)
        assert_close(found, ps.predict(twin, q).variance, 1e-11)
        assert np.abs(found - before).max() > 1e-6
        before = found


def test_the_profiler_sees_the_native_moments():
    with ps.profile() as seen:
        ps.predict(several(RBFS)[0].gp, ps.Gaussian([[0.0, 0.0]], 0.1))
    assert " moments " in seen.summary()
