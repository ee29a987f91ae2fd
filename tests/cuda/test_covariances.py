"""Full covariances on the emulated device: their checks, and their accuracy when singular."""

import mpmath
import numpy as np
import pytest

import psistats as ps
from psistats.backends import Problem, Settings
from psistats.backends.cuda import covariances, programs
from psistats.rows import Form, Rows
from tests.backends import test_full_covariance as on_the_host
from tests.cases import evaluate, random_case
from tests.cuda.emulator import EmulatedBackend
from tests.cuda.suites import REFERENCE, Foreign, evaluate_on, on_host
from tests.oracles import assert_all_close


@pytest.fixture
def backend(emulated, register):
    register(emulated)
    return emulated


@pytest.fixture
def on_device(backend, monkeypatch):
    """Makes the tests of the host's backends put their inputs on the device."""
    plain = ps.FullGaussian
    monkeypatch.setattr(
        ps, "FullGaussian", lambda *arrays: plain(*(Foreign(backend, each) for each in arrays))
    )
    return backend.name


@pytest.mark.filterwarnings("error::psistats.FallbackWarning")
@pytest.mark.parametrize("name", on_the_host.NARROW)
def test_singular_covariances_with_short_lengthscales(on_device, name):
    on_the_host.test_singular_covariance_with_short_lengthscales(on_device, name, "alone")
    on_the_host.test_rbf_times_linear_under_a_singular_covariance(on_device, name, slice(2))


@pytest.mark.parametrize("partner", on_the_host.PARTNERS)
@pytest.mark.parametrize("lengths", [(1.1, 1e8), (1e90, 1.1)], ids=str)
def test_long_lengthscales(on_device, partner, lengths):
    test = on_the_host.test_long_lengthscales_have_relatively_accurate_gradients
    test(on_device, partner, Form.FULL_GAUSSIAN, lengths)


@pytest.mark.parametrize(("length", "tolerance"), [(1e-8, 1e-13), (1e-11, 1e-8)])
def test_the_factorisation_keeps_thirty_digits(backend, length, tolerance):
    """Rounding has left a variance near 1e-17 across each line, on which the value depends."""
    roots = np.random.default_rng(0).uniform(0.5, 1, (40, 2, 1))
    stack = roots * roots.swapaxes(1, 2)
    with mpmath.workdps(80):
        matrices = [mpmath.matrix(each.tolist()) for each in stack]
        is_definite = np.array([mpmath.det(each) >= 0 for each in matrices])
        widened = (each / mpmath.mpf(length) ** 2 + mpmath.eye(2) for each in matrices)
        expected = np.array([float(abs(mpmath.det(each)) ** -0.5) for each in widened])
    rows = Rows(np.zeros((40, 2)), stack)
    problem = Problem(None, np.full(2, length), 1.0, np.zeros((1, 2)), rows, per_row=True)
    found = backend.forward(problem, Settings()).ravel()
    assert 0 < is_definite.sum() < 40
    np.testing.assert_allclose(found[is_definite], expected[is_definite], rtol=tolerance)
    on_the_line = length / np.hypot.reduce([*roots[..., 0].T, np.full(40, length)])
    np.testing.assert_allclose(found[~is_definite], on_the_line[~is_definite], rtol=1e-14)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    "covariance",
    [
        np.diag([1e12, -50]),
        [[1e12, 0, 0], [0, 10, 20], [0, 20, 10]],
        [[1e12, 0, 0], [0, 10, 5], [0, -5, 10]],
        [[1e12, 0, 0], [0, 10, -5], [0, 5, 10]],
        [[0, 1], [1, 0]],
        [[1, 1 + 1e-7], [1 + 1e-7, 1]],
        [[1, 0], [np.inf, 1]],
    ],
)
def test_faults_are_named_as_on_the_host(backend, covariance, shared):
    order = len(covariance)
    stack = np.tile(np.eye(order), (200, 1, 1))
    stack[[150, 199]] = covariance

    def message(put):
        with pytest.raises(ValueError, match="covariance") as caught:
            ps.PSICOMP(memory_limit=2**21).psicomputations(
                ps.RBF(),
                np.zeros((1, order)),
                ps.FullGaussian(np.zeros((200, order)), put(covariance if shared else stack)),
            )
        return str(caught.value)

    assert message(lambda array: Foreign(backend, array, "fortran")) == message(np.array)


@pytest.mark.parametrize("layout", ["packed", "float32"])
def test_rounding_is_forgiven_without_fetching_a_row(backend, monkeypatch, layout):
    roots = np.random.default_rng(0).normal(size=(50, 3, 6))
    roots = roots.astype(np.float32) if layout == "float32" else roots
    prior = roots @ roots.swapaxes(1, 2)
    posterior = prior - prior[:, :, :1] @ prior[:, :1] / prior[:, :1, :1]
    assert (posterior[:, 0, 0] < 0).any()
    line = np.float32(roots[0, :, :1])
    posterior[0] = line @ line.T  # single precision, whatever the array's type
    monkeypatch.setattr("psistats.program.device.require_covariances", pytest.fail)
    found, expected = (
        ps.psicomputations(ps.RBF(), np.ones((2, 3)), ps.FullGaussian(np.ones((50, 3)), each))
        for each in (Foreign(backend, posterior, layout), posterior)
    )
    assert_all_close(found, expected, 1e-12)


def test_the_host_has_the_last_word_on_a_suspect_row(backend, monkeypatch):
    stack = np.tile(np.eye(2), (9, 1, 1))
    stack[2], stack[6] = [[1, 1], [1, 1 - 1e-13]], [[1, 2], [2, 1]]
    find = covariances.find_faulty
    strict = dict.fromkeys(["rounding", "single_rounding", "residue"], 1e-15)
    monkeypatch.setattr(
        covariances, "find_faulty", lambda gpu, rows, _, *rest: find(gpu, rows, strict, *rest)
    )
    q = ps.FullGaussian(np.zeros((9, 2)), Foreign(backend, stack))
    with pytest.raises(ValueError, match="row 6 is not positive semi-definite"):
        ps.psicomputations(ps.RBF(), np.zeros((1, 2)), q)


@pytest.mark.parametrize("there", ["mean", "covariance"])
def test_one_covariance_serves_every_row_from_either_side(backend, there):
    Z, q, upstream = random_case(Form.FULL_GAUSSIAN, columns=2)
    arrays = {"mean": q.mean, "covariance": q.covariance[0]}
    mixed = ps.FullGaussian(**arrays | {there: Foreign(backend, arrays[there])})
    found = evaluate_on(ps.PSICOMP(GPU_direct=True), ps.RBF(), Z, mixed, upstream)
    expected = evaluate(REFERENCE, ps.RBF(), Z, ps.FullGaussian(**arrays), upstream)
    assert_all_close(on_host(found), expected, 1e-12)


@pytest.mark.usefixtures("emulated")
def test_the_form_is_checked_at_its_first_use(register, monkeypatch):
    source, compiled = programs.Program.source, []

    def miscompile(program):
        compiled.append(dict(program.macros).get("PSI_FORM"))
        text = source(program)
        return text.replace("= 1e-100", "= 0.1") if compiled[-1] == "FullGaussian" else text

    monkeypatch.setattr(programs.Program, "source", miscompile)
    register(EmulatedBackend())
    psicomp, case = ps.PSICOMP("emulator"), random_case(Form.FULL_GAUSSIAN, columns=2)
    evaluate(psicomp, ps.RBF(), *random_case(columns=2))
    assert "FullGaussian" not in compiled
    for _ in range(2):
        with pytest.raises(ps.BackendError, match="failed its self-check on GPU 0: for full_gauss"):
            evaluate(psicomp, ps.RBF(), *case)
