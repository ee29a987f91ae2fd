"""The benchmark suite, the profiler and the tuner. A fake clock stands in for real speed."""

import functools
import json
import re
import time
import tracemalloc
from pathlib import Path

import GPy
import numpy as np
import pytest

import psistats as ps
from psistats import backends
from psistats.backends.reference import NumpyBackend
from psistats.models import BayesianGPLVM
from psistats.program import dispatch
from psistats.program.program import compile_program
from psistats.system import tracing
from tests.cases import evaluate, random_case
from tests.oracles import assert_all_close, assert_close
from tests.system.drafts import age_on_windows

FIXTURES = Path(__file__).parents[1] / "fixtures"
Y = np.random.default_rng(0).normal(size=(12, 4))


def test_suite_gives_gpys_objective_and_gradient_in_both_spaces():
    model = GPy.models.BayesianGPLVM(
        Y, 2, num_inducing=4, kernel=GPy.kern.RBF(2) + GPy.kern.Bias(2)
    )
    model.kern.bias.fix()
    suite, grads = ps.make_suite(model, save_grads=True)
    assert not isinstance(model.kern.psicomp, ps.PSICOMP)
    model.gradient[:] = 0
    model.trigger_update()
    expected = {"not_linked": (model.objective_function(), model.objective_function_gradients())}
    expected["linked"] = model._objective_grads(model.optimizer_array)
    for space, (objective, gradient) in expected.items():
        assert list(grads[space]) == ps.available_backends()
        for result in grads[space].values():
            assert result[0] == pytest.approx(np.asarray(objective).item(), rel=1e-9)
            assert_close(result[1], gradient, 1e-7)
    results = suite.run(repeats=1)
    assert len(str(results).splitlines()) == 2 + 2 * len(ps.available_backends())
    assert all(timing.gradient_error < 1e-8 for timing in results.timings)


def test_suite_takes_our_own_models():
    model = BayesianGPLVM(Y, 2, num_inducing=4, seed=0)
    suite, grads = ps.make_suite(model, ["numpy", "auto"], save_grads=True)
    assert_close(grads["not_linked"]["numpy"][1], -model.gradient, 1e-8)
    assert_close(grads["linked"]["auto"][1], model._grads(model.optimizer_array), 1e-8)
    assert [case.model._elbo.psicomp.backend for case in suite._cases] == ["numpy", "auto"] * 2
    assert model._elbo.psicomp.backend == "auto"
    with ps.profile() as profile:
        ps.make_suite(model, "numpy", run_once=False)._cases[0].evaluate()
    assert "numpy" in profile.summary()


def test_every_timed_call_computes_on_its_own_backend():
    class Backends(tracing.Listener):
        def call_ended(self, trace):
            if trace.dispatch:
                seen.append(trace.dispatch.backend.name)

    model, seen = ps.accelerate(GPy.models.BayesianGPLVM(Y, 2, num_inducing=4)), []
    name = ps.available_backends()[-1]
    suite = ps.make_suite(model, [name])
    tracing.listeners.append(Backends())
    try:
        suite.run(repeats=3)
    finally:
        tracing.listeners.clear()
    assert seen == [name] * (2 * 2 * 3) + ["numpy"] * (2 * 2)


def test_profile_reports_sites_stages_hits_and_memory():
    psicomp, (Z, q, upstream) = ps.PSICOMP(), random_case(count=2000, points=50)
    with ps.profile() as profile:
        for _ in range(3):
            psicomp.psicomputations(ps.RBF(), Z, q)
        psicomp.psiDerivativecomputations(ps.RBF(), *upstream, Z, q)
        with pytest.raises(ValueError, match="Z has shape"):
            psicomp.psicomputations(ps.RBF(), Z[0], q)
    assert (tracing.listeners, tracemalloc.is_tracing()) == ([], False)
    lines = [re.split(r"\s{2,}", line) for line in profile.summary().splitlines()[2:-1]]
    assert [line[1] for line in lines] == [
        "check",
        "cache",
        "forward",
        "check",
        "cache",
        "backward",
    ]
    assert len({line[0] for line in lines}) == 2
    assert lines[0][0].startswith("test_instruments.py:")
    assert (lines[1][2], lines[1][-1], lines[2][3]) == ("3", "2", "1")
    peak, least, *device = list(profile._tallies.values())[2].memory
    assert 8 * 2000 * 50 < least < peak < 1.2 * psicomp.plan(ps.RBF(), Z, q).peak_bytes.host
    assert device == [0, 0]


def test_profile_counts_native_memory():
    Z, q, _ = random_case(count=9, points=1000, columns=1)
    with ps.profile() as profile:
        ps.psicomputations(ps.RBF(), Z, q)
    outputs, triangle = 8 * 1000**2, 4 * 1000**2
    assert list(profile._tallies.values())[-1].memory[0] > outputs + triangle


@pytest.fixture
def machine(monkeypatch):
    """Backends with known costs on a fake clock. "auto" starts on the one called ``slow``."""
    clock, used = [0.0], []

    def add(name, cost, fault=lambda settings: 0):
        class Timed(NumpyBackend):
            def forward(self, problem, settings):
                used.append((name, settings.threads))
                clock[0] += cost(settings) * len(problem.rows.mean)
                return super().forward(problem, settings) + fault(settings)

            def alternatives(self):
                return {"threads": [1, 2, 3, 4]}

        Timed.name = name
        monkeypatch.setitem(backends._BUILT_IN, name, "")
        monkeypatch.setitem(backends._started, name, Timed())
        names.append(name)

    names = []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(backends, "available_backends", lambda: names)
    monkeypatch.setattr(dispatch, "_automatic", lambda *_: (backends.load("slow"), ""))
    add("slow", lambda settings: 0.5 if settings.threads == 4 else 1.0)
    compile_program.cache_clear()  # a program remembers what "auto" chose
    yield add, used
    compile_program.cache_clear()


def workload(psicomp):
    psicomp.psicomputations(ps.RBF(), *random_case(count=1)[:2])
    return psicomp.psicomputations(ps.RBF(), *random_case(count=50)[:2])


def test_tuner_keeps_real_gains_and_drops_the_wrong_and_the_failing(machine, tmp_path):
    def out_of_memory(settings):
        raise MemoryError("no room")

    add, used = machine
    add("wrong", lambda settings: 0.01, fault=lambda settings: 1e-6)
    add("greedy", out_of_memory)
    add("fast", lambda settings: {2: 0.2, 3: 0.19}.get(settings.threads, 0.4))
    psicomp = ps.PSICOMP(cache=False)
    result = ps.tune(workload, psicomp)
    assert result.choices == {"RBF, gaussian, N=50 M=4 Q=3": {"backend": "fast", "threads": 2}}
    assert result.predicted_saving == pytest.approx(0.8 * 100)
    for text in ("not tuned: under 10%", "disagrees with the reference", "no room", "(78%)"):
        assert text in str(result)

    result.choices.save(tmp_path / "tuning.json")
    for function in (
        result.function,
        ps.TuningChoices.load(tmp_path / "tuning.json").apply(workload),
    ):
        used.clear()
        assert_all_close(function(psicomp), workload(psicomp), 1e-15)
        assert used == [("slow", None)] * 2 + [("fast", 2)] * 2 + [("slow", None)] * 4


def test_a_tuning_file_is_replaced_with_care(tmp_path):
    path, abandoned = tmp_path / "tuning.json", tmp_path / ".tuning.json.0123abcd.tmp"
    abandoned.write_bytes(b"{")
    age_on_windows(tmp_path)
    ps.TuningChoices().save(path)
    assert list(tmp_path.iterdir()) == [path]
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        ps.TuningChoices({"a call": {"backend": "numpy"}}).save(path)
    assert ps.TuningChoices.load(path) == {}


def test_tuner_overrides_nothing_that_was_named(machine):
    add, used = machine
    add("fast", lambda settings: 0.1)
    choices = ps.tune(workload, ps.PSICOMP("slow")).choices
    assert list(choices.values()) == [{"backend": "slow", "threads": 4}]
    assert not ps.tune(workload, ps.PSICOMP("slow", threads=1)).choices
    for psicomp, expected in (
        (ps.PSICOMP("fast"), ("fast", None)),
        (ps.PSICOMP(threads=2), ("slow", 2)),
    ):
        choices.apply(workload)(psicomp)
        assert used[-1] == expected


def contractions_of(function, monkeypatch):
    """The pairwise products that a call of ``function`` takes, and its result."""
    seen, einsum = set(), np.einsum

    def recording(subscripts, *operands, **options):
        seen.add(subscripts)
        return einsum(subscripts, *operands, **options)

    with monkeypatch.context() as patch:
        patch.setattr(np, "einsum", recording)
        return seen, function()


def test_tuner_tries_orders_of_contraction(monkeypatch):
    monkeypatch.setattr("psistats.tools.tuner._LEAST_SHARE", 0)  # A busy machine upsets the share.
    Z, q, _ = random_case(count=2, points=20)
    call = functools.partial(ps.psicomputations, ps.Linear(), Z, q, "numpy")
    usual, expected = contractions_of(call, monkeypatch)
    tried, result = contractions_of(lambda: ps.tune(call), monkeypatch)
    assert tried > usual
    assert_all_close(result.function(), expected, 1e-13)


def test_version_1_order_of_contraction_is_followed(monkeypatch):
    choices, (Z, q, _) = ps.TuningChoices.load(FIXTURES / "tuning_v1.json"), random_case()
    call = functools.partial(ps.psicomputations, ps.RBF() + ps.Linear(), Z, q)
    first_step = "nq,iq->ni"  # of operands 0 and 2
    assert first_step in contractions_of(choices.apply(call), monkeypatch)[0]
    assert first_step not in contractions_of(call, monkeypatch)[0]


def test_version_1_tuning_file_opens_whole():
    choices = ps.TuningChoices.load(FIXTURES / "tuning_v1.json")
    assert choices == json.loads((FIXTURES / "tuning_v1.json").read_text())["choices"]
    case = (ps.RBF() + ps.Linear(), *random_case())
    chosen = choices.apply(ps.PSICOMP().plan)(*case[:3])
    assert (chosen.backend, chosen.backend_block_rows) == ("numpy", 2)
    assert_all_close(
        choices.apply(evaluate)(ps.PSICOMP(), *case), evaluate(ps.PSICOMP(), *case), 1e-12
    )


def test_version_2_tuning_file_chooses_a_method():
    choices = ps.TuningChoices.load(FIXTURES / "tuning_v2.json")
    assert choices == json.loads((FIXTURES / "tuning_v2.json").read_text())["choices"]
    case = ps.RBF(), *random_case(count=20, columns=2)[:2]
    assert "pair loop" in ps.PSICOMP().plan(*case).method
    assert "grid" in choices.apply(ps.PSICOMP().plan)(*case).method


def test_choice_of_a_missing_backend_is_ignored_with_a_warning():
    choices = ps.TuningChoices({"RBF, gaussian, N=5 M=4 Q=3": {"backend": "elsewhere"}})
    with pytest.warns(ps.FallbackWarning, match="'elsewhere'"):
        choices.apply(ps.psicomputations)(ps.RBF(), *random_case()[:2])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "upgrade psistats"),
        ("psistats tuning", "other", "not a psistats tuning file"),
        ('"block_rows": 2', '"block_rows": 0', "block_rows for .* is 0"),
        ('"block_rows"', '"blocks"', "unknown entry blocks"),
        ('"threads": 2', '"method": "guess"', "is not one of .'pair loop'"),
        ("[0, 2]", "[0, 9]", "not an order"),
        ("}\n", "", "Expecting"),
    ],
)
def test_damaged_tuning_file_is_refused(tmp_path, old, new, message):
    path = tmp_path / "tuning.json"
    path.write_text((FIXTURES / "tuning_v1.json").read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"cannot load .*tuning.json: .*{message}"):
        ps.TuningChoices.load(path)
