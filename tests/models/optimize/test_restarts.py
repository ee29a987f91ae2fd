"""Restarts."""

import numpy as np
import pytest

import psistats as ps
from psistats.models import BayesianGPLVM, SparseGPRegression, load
from tests.models.problems import KINDS, arrays, assert_close, build


def values_of(model, count=3, **options):
    runs = model.optimize_restarts(count, verbose=False, **{"max_iters": 5, **options})
    return [run.f_opt for run in runs]


@pytest.mark.parametrize("kind", KINDS)
def test_they_follow_the_seed_and_keep_the_best(kind):
    model, state = build(kind, seed=0), np.random.get_state()[1].copy()
    values = values_of(model)
    assert len(set(values)) == 3
    assert model.objective_function() == min(values)
    assert values == values_of(build(kind, seed=0))
    assert values[1] != values_of(build(kind, seed=1))[1]
    assert len(set(values_of(model))) == 6
    np.testing.assert_array_equal(np.random.get_state()[1], state)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [None, ps.RBF() + ps.Linear([1.0, 1.0]) + ps.White(), ps.RBF(active_dims=[0]) * ps.RBF()],
    ids=["default", "sum", "product"],
)
def test_none_collapses_to_noise_in_any_units(kernel):
    Y, X = arrays(rows=60, outputs=8)[:2]
    Y = 1e4 * Y
    alone = Y.size / 2 * (np.log(2 * np.pi * Y.var(axis=0).mean()) + 1)
    for model in (
        BayesianGPLVM(Y, 2, kernel=kernel, seed=0),
        SparseGPRegression(1e-3 * X, Y, kernel, seed=0),
    ):
        assert max(values_of(model, 4, max_iters=40)[1:]) < alone - 100


def test_they_keep_to_the_constraints():
    model, seen = build("spike_and_slab", seed=0), []
    model.X.mean[:4].fix()
    model.Z[0].fix()
    model.kern.variance.fix()
    model.kern.lengthscale.constrain_bounded(0.89, 1.41, warning=False)

    def note(_):
        assert np.all((model.kern.lengthscale >= 0.89) & (model.kern.lengthscale <= 1.41))
        seen.append(model.param_array[model.constraints["fixed"]])

    before = model.param_array[model.constraints["fixed"]]
    assert len(set(values_of(model, optimizer="minibatch", callback=note))) == 3
    np.testing.assert_array_equal(seen, [before] * len(seen))


def test_processes_give_what_one_would(tmp_path):
    model = build("gplvm", seed=0)
    values = values_of(model, parallel=True, num_processes=2, checkpoint=tmp_path / "fit")
    assert_close(values, values_of(build("gplvm", seed=0)), 1e-9)
    assert load(tmp_path / "fit").objective_function() == model.objective_function() == min(values)


def test_robust_passes_over_a_run_that_raises(capsys):
    model, calls = build("regression", seed=0), []

    def slip(_):
        calls.append(1)
        if len(calls) == 3:
            raise RuntimeError

    runs = model.optimize_restarts(3, True, max_iters=2, callback=slip)
    assert capsys.readouterr().out.splitlines() == [
        f"Optimization restart 1/3, f = {runs[0].f_opt}",
        "Warning - optimization restart 2/3 failed",
        f"Optimization restart 3/3, f = {runs[1].f_opt}",
    ]
