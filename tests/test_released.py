"""What commit 9ad7cb3 stored still opens whole, and what was written against it still runs."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import psistats as ps
from psistats import backends
from tests.cases import evaluate, random_case
from tests.fixtures.released_backend import Released
from tests.oracles import assert_all_close, assert_close

FIXTURES = Path(__file__).parent / "fixtures"


def stored(name):
    return pickle.loads((FIXTURES / f"{name}_v1.pickle").read_bytes())


@pytest.mark.filterwarnings("ignore::psistats.FallbackWarning")
def test_psicomps_keep_their_settings():
    plain, *others = stored("psicomps")
    names = ["RBF", "Linear", "GH", "RBF_GPU", "SSRBF_GPU"]
    assert [type(each) for each in others] == [getattr(ps, f"PSICOMP_{name}") for name in names]
    Z, q, _ = random_case(count=3000, points=40, columns=1)
    assert (plain.backend, plain.cache_info().max_bytes) == ("numpy", 0)
    assert "99 nodes" in plain.plan(ps.Matern32(), Z, q).method
    assert "7 nodes" in others[2].plan(ps.Matern32(), Z, q).method
    with pytest.raises(MemoryError, match="memory_limit=10000000 cannot"):
        plain.psicomputations(ps.RBF() + ps.Bias(), np.zeros((1000, 1)), q)
    # No machine lets the threads of the NumPy backend or a second GPU be seen, so these are read.
    settings = [each.__getstate__()["settings"] for each in (plain, others[0])]
    assert settings == [{"threads": 3, "memory_limit": 10**7, "device": 1}, {"threads": 2}]


def test_a_psicomp_of_version_2_keeps_its_tolerance():
    psicomp = pickle.loads((FIXTURES / "psicomp_v2.pickle").read_bytes())
    case = ps.Matern52(), [[0.0]], ps.Gaussian([[0.0]], 1.0)
    assert psicomp.plan(*case) == ps.PSICOMP(tolerance=1e-7).plan(*case) != ps.PSICOMP().plan(*case)


def test_a_psicomp_of_version_3_keeps_its_precision():
    psicomp = pickle.loads((FIXTURES / "psicomp_v3.pickle").read_bytes())
    assert "has no mixed precision" in psicomp.plan(ps.RBF(), *random_case()[:2]).precision


def test_gpy_model_goes_on_fitting():
    pytest.importorskip("GPy", "1.16", reason="the fixture was written with GPy 1.16")
    saved = stored("gpy_model")
    model = saved["model"]
    assert model.kern.psicomp.backend == "cpu"
    assert model.objective_function() == pytest.approx(saved["objective"], rel=1e-10)
    assert_close(model.gradient, saved["gradient"], 1e-8)
    model.optimize(max_iters=2)
    assert model.objective_function() < saved["objective"]


@pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
def test_kernels_and_inputs_give_what_they_gave():
    saved = stored("objects")
    assert len(saved["statistics"]) == 32
    for kern, q, values, gradients in saved["statistics"]:
        psicomp = ps.PSICOMP()
        if isinstance(kern, ps.Matern32 | ps.Matern52):  # whose default rule has to be named now
            assert_all_close(ps.psicomputations(kern, saved["Z"], q), values, 1e-3)
            patterns = 2 ** len(kern.active_dims) if isinstance(q, ps.SpikeAndSlab) else 1
            psicomp = ps.PSICOMP(nodes=1024 // patterns)
        found = psicomp.psiDerivativecomputations(kern, *saved["upstream"], saved["Z"], q)
        assert found._fields == gradients._fields
        assert_all_close(psicomp.psicomputations(kern, saved["Z"], q), values, 1e-12)
        assert_all_close(found, gradients, 1e-10)
    assert all(repr(kern) == text for kern, text in saved["reprs"])


def test_kernels_stay_editable_and_keep_their_shared_parts():
    saved = stored("objects")
    kern, Z = saved["reprs"][-1][0], saved["Z"]
    kern.parts[1].variance = 0.0
    rest = ps.Bias(0.3) * ps.Linear(0.5, 0) + ps.White(0.1)
    assert_close((kern + ps.Bias()).K(Z), rest.K(Z) + 1, 1e-15)


def test_posteriors_predict_what_they_predicted():
    for gp, q, expected in stored("objects")["predictions"]:
        found = ps.predict(gp, q, output_covariance=True, input_output_covariance=True)
        assert_all_close(found, expected, 1e-11)


def test_posteriors_of_version_2_keep_their_factors_and_means():
    for gp, q, expected in pickle.loads((FIXTURES / "posteriors_v2.pickle").read_bytes()):
        found = ps.predict(gp, q, output_covariance=True, input_output_covariance=True)
        assert_all_close(found, expected, 1e-6)  # of variances that are 1e-8 of the prior


def test_reports_still_print():
    plan, error, cache, check = stored("objects")["reports"]
    assert "numpy, because it was named" in str(plan)
    assert (error.psi2, cache.hits, bool(check)) == (0, 0, True)


@pytest.fixture
def released(monkeypatch):
    monkeypatch.setitem(backends._BUILT_IN, "released", "")
    monkeypatch.setitem(backends._started, "released", Released())
    return backends.load("released")


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize(
    "kern",
    [
        ps.RBF(1.3, [1.0, 1.5, 2.0]),
        ps.RBF(1.3, 1.5) + ps.RBF(0.6, [1.0, 2.0], [2, 0]) + ps.Linear([0.3, 0.5, 0.7]) + ps.Bias(),
        (ps.RBF(1.2, 2.0, [0]) + ps.Bias(0.5)) * ps.Linear(0.7, [1]) + ps.White(),
    ],
    ids=["lone", "sum", "product"],
)
def test_a_released_backend_computes_every_closed_form(released, kern, per_row):
    case = (kern, *random_case(per_row=per_row), np.linspace(-1, 2, 5))
    expected = evaluate(ps.PSICOMP("numpy"), *case)
    assert_all_close(evaluate(ps.PSICOMP("released"), *case), expected, 1e-12)
    assert released.calls >= 4
    assert ps.PSICOMP("released").plan(*case[:3]).backend == "released"


@pytest.mark.parametrize("per_row", [False, True])
def test_a_released_backend_serves_the_later_functions(released, per_row):
    Z, q, upstream = random_case(per_row=per_row)
    kern, other = ps.RBF(1.3, 1.5) + ps.RBF(0.6, 1.0, [2, 0]) + ps.Linear(), ps.RBF(0.7, [1, 2, 3])

    def results(name):
        cross = ps.cross_psi2(kern, Z, other, Z[:3] + 1, q, name, per_row=per_row)
        some = ps.psiDerivativecomputations(kern, *upstream, Z, q, name, wanted=["dZ", "dS"])
        return cross, ps.psi1(kern, Z, q, name), some.dZ, some.dS

    assert_all_close(results("released"), results("numpy"), 1e-12)
    assert released.calls >= 8


def test_a_released_backend_serves_prediction_and_models(released):
    from psistats.models import BayesianGPLVM

    Z, q, _ = random_case()
    Y = np.sin(q.mean)
    Y[0, 0] = np.nan
    gp = ps.Posterior.from_data(ps.RBF(), Z, np.sin(Z), 0.1)

    def results(name):
        moments = ps.predict(gp, q, input_output_covariance=True, psicomp=ps.PSICOMP(name))
        model = BayesianGPLVM(Y, 2, num_inducing=3, backend=name, seed=0)
        return moments.variance, moments.input_output_covariance, model.gradient

    assert_all_close(results("released"), results("numpy"), 1e-9)
    assert released.calls >= 8


def test_a_released_backend_registers_through_an_entry_point(tmp_path):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(
        "[psistats.backends]\nreleased = mine:Released\n"
    )
    (tmp_path / "mine.py").write_bytes((FIXTURES / "released_backend.py").read_bytes())
    script = """
import psistats as ps
report = ps.checkgrad(ps.RBF(), [[0]], ps.Gaussian([[1]], 1), "released")
print(ps.available_backends()[-1], report.backend, bool(report))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output == "released released True\n"
