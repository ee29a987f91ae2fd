"""Fitting by minibatches, and the choice of optimiser."""

import numpy as np
import pytest

import psistats as ps
from psistats.models import SSGPLVM, BayesianGPLVM, SparseGPRegression, load
from psistats.models.inference.objective import Objective
from psistats.models.inference.parameters import ALL
from psistats.models.inference.sums import RowSums
from psistats.models.optimize import schedule, svi
from tests.models.problems import KINDS, arrays, assert_close, build, informed

DATA = arrays(rows=400, points=8)
GAPPY = arrays(rows=400, points=8, gaps=0.1)
KERNELS = {
    "linear": ps.Linear([1.0, 0.5]),
    "sum": ps.RBF() + ps.Linear() + ps.Bias() + ps.White(0.01),
    "product": ps.RBF(active_dims=[0]) * ps.Linear(active_dims=[1]),
    "matern": ps.Matern52(),
    "periodic": ps.StdPeriodic(period=6.0),
}


def fit(model, passes=10, **options):
    return model.optimize("minibatch", max_iters=passes, batch_size=100, **options)


def sabotage(monkeypatch, error, steps):
    estimate, calls = Objective.estimate, []

    def failing(*arguments):
        calls.append(1)
        if len(calls) in steps:
            raise error
        return estimate(*arguments)

    monkeypatch.setattr(Objective, "estimate", failing)


@pytest.mark.parametrize("given", [DATA, GAPPY], ids=["complete", "gaps"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [build, informed])
def test_the_batches_of_a_pass_average_to_the_collapsed_bound(make, kind, given):
    # The default jitter would be lower for the collapsed bound than for the batches.
    model = make(kind, given, kernel=ps.RBF(1.3, [0.9, 1.4], [0, 1]) + ps.Linear(), jitter=1e-5)
    objective, parameters = model._elbo, model._present_parameters()
    exact, sums = objective.value_and_grad(parameters), objective.whitened_sums(parameters)
    parts = [
        objective.batch(rows).estimate(parameters.batch(rows), sums, 4, ALL)
        for rows in np.split(np.arange(400), 4)
    ]
    assert_close(np.mean([part.value for part in parts]), exact.value, 1e-9)
    for name in ("theta", "Z", "noise"):
        found = np.mean([part.gradients.by_name[name] for part in parts], axis=0)
        assert_close(found, exact.gradients.by_name[name], 1e-7)
    if kind != "regression" or make is informed:
        found = np.concatenate([part.gradients.rows.variance for part in parts])
        assert_close(found, exact.gradients.rows.variance, 1e-7)


@pytest.mark.parametrize(
    "given", [DATA, pytest.param(GAPPY, marks=pytest.mark.slow)], ids=["complete", "gaps"]
)
@pytest.mark.parametrize("kind", KINDS)
def test_it_gains_most_of_what_lbfgs_does_and_ends_at_the_exact_bound(kind, given, tmp_path):
    model, other = build(kind, given, seed=0), build(kind, given)
    first, run = model.log_likelihood(), fit(model, 100)
    other.optimize("lbfgsb", max_iters=100)
    assert model.log_likelihood() - first > 0.85 * (other.log_likelihood() - first)
    assert (run.opt_name, run.iterations, run.failures) == ("Minibatches", 100, 0)
    assert_close(run.x_opt, model.optimizer_array, 1e-12)
    model.save(tmp_path / "fit")
    assert load(tmp_path / "fit").log_likelihood() == model.log_likelihood() == -run.f_opt


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_kernel_on_both_host_backends(kind, kernel):
    given, bounds = arrays(rows=120, gaps=0.1), []
    for backend in ("numpy", "cpu"):
        model = build(kind, given, kernel=kernel, backend=backend, seed=0)
        first = model.log_likelihood()
        fit(model, 3)
        bounds.append(model.log_likelihood())
    assert bounds[0] > first + 1
    assert_close(*bounds, 1e-6)


def test_a_step_takes_the_single_pass_over_one_batch(monkeypatch):
    single_pass, sizes = RowSums.single_pass, []

    def counting(stream, upstream, drows, wanted):
        sizes.append(len(drows.mean))
        return single_pass(stream, upstream, drows, wanted)

    monkeypatch.setattr(RowSums, "single_pass", counting)
    fit(build("gplvm", DATA), 2)
    assert sizes == [100] * 8


def test_the_seed_decides_the_fit_and_outlasts_a_file(tmp_path):
    models = [build("spike_and_slab", GAPPY, seed=seed) for seed in (0, 0, 1)]
    models[1].save(tmp_path / "start")
    models[1] = load(tmp_path / "start")
    for model in models:
        fit(model, 2)
    np.testing.assert_array_equal(models[0].param_array, models[1].param_array)
    assert models[0].log_likelihood() != models[2].log_likelihood()


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_the_units_do_not_matter(scale):
    Y, X = GAPPY[:2]
    for make in (
        lambda unit: SSGPLVM(unit * Y, 2, seed=0),
        lambda unit: SparseGPRegression(X / unit, unit * Y, seed=0),
    ):
        plain, scaled = make(1.0), make(scale)
        fit(plain, 3), fit(scaled, 3)
        assert_close(scaled.predict(scaled.X)[0] / scale, plain.predict(plain.X)[0], 1e-5)


def test_fixing_and_constraints_hold():
    model = build("spike_and_slab", DATA, seed=0)
    model.X.mean[:, 0].fix()
    model.Z[:3].fix()
    model.X.variance.constrain_bounded(0.09, 0.6, warning=False)
    model.kern.lengthscale.constrain_bounded(0.85, 1.45, warning=False)
    model.likelihood.variance.fix(0.05)
    mean, Z = model.X.mean.values.copy(), model.Z.values.copy()
    fit(model, 20)
    assert np.array_equal(model.X.mean.values == mean, np.tile([True, False], (400, 1)))
    assert np.all(model.Z.values == Z, axis=1).tolist() == [True] * 3 + [False] * 5
    assert 0.09 <= model.X.variance.min() < 0.091
    assert np.all((model.kern.lengthscale >= 0.85) & (model.kern.lengthscale <= 1.45))
    assert model.likelihood.variance[0] == 0.05
    assert model.checkgrad()


def test_a_kernel_that_is_used_twice_moves_as_one():
    part = ps.RBF(1.0, 2.0)
    twice = build("regression", DATA, kernel=part * part, seed=0)
    first = twice.log_likelihood()
    fit(twice)
    assert twice.kern.size == 2
    assert twice.log_likelihood() > first + 10


def test_it_never_leaves_the_model_worse():
    model = build("gplvm", seed=0)
    model.optimize("lbfgsb")
    before = model.param_array.copy()
    assert fit(model, 3).status.startswith("Stalled")
    np.testing.assert_array_equal(model.param_array, before)


@pytest.mark.parametrize(("drift", "last_share"), [(-1e6, 0.25), (1e6, 1.0)])
def test_the_rate_halves_each_time_that_the_bound_falls(drift, last_share, monkeypatch):
    estimate, move, rates = Objective.estimate, svi._State._move_shared, []

    def drifting(*arguments):
        return estimate(*arguments)._replace(value=drift * len(rates))

    def noting(self, gradients, rate):
        rates.append(rate)
        move(self, gradients, rate)

    monkeypatch.setattr(Objective, "estimate", drifting)
    monkeypatch.setattr(svi._State, "_move_shared", noting)
    fit(build("gplvm", DATA, seed=0), 32)
    assert rates[60] == last_share * rates[0]  # after two comparisons, and before the cooling


def test_failed_steps_are_counted_and_passed_over(monkeypatch):
    model = build("gplvm", DATA, seed=0)
    first = model.log_likelihood()
    sabotage(monkeypatch, np.linalg.LinAlgError("bad luck"), (3, 9))
    run = fit(model)
    assert run.failures == 2
    assert "bad luck" in run.status
    assert model.log_likelihood() > first + 100


def test_a_fit_in_which_every_step_fails_raises(monkeypatch):
    sabotage(monkeypatch, np.linalg.LinAlgError("never"), range(1000))
    with pytest.raises(np.linalg.LinAlgError, match="never"):
        fit(build("gplvm", DATA, seed=0), 2)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError, ValueError])
def test_an_interrupted_fit_keeps_its_gains(error, monkeypatch, tmp_path):
    model = build("gplvm", DATA, seed=0)
    first = model.log_likelihood()
    sabotage(monkeypatch, error, (7,))
    with pytest.raises(error):
        fit(model, checkpoint=tmp_path / "fit")
    assert load(tmp_path / "fit").log_likelihood() == model.log_likelihood() > first + 100


def test_checkpoints_follow_the_fit_without_changing_it(tmp_path):
    watched, plain, saved = build("gplvm", DATA, seed=0), build("gplvm", DATA, seed=0), []

    def note(_):
        saved.append(load(tmp_path / "fit").log_likelihood())

    fit(watched, 3, checkpoint=tmp_path / "fit", checkpoint_every=0, callback=note)
    fit(plain, 3)
    assert saved[0] < saved[1] < saved[2] == plain.log_likelihood()


@pytest.mark.parametrize("form", ["float32", "mapped"])
def test_a_large_y_is_read_where_it_lies(form, tmp_path):
    Y = GAPPY[0].astype(np.float32)
    copied = BayesianGPLVM(Y.astype(float), 2, seed=0)
    if form == "mapped":
        np.save(tmp_path / "Y.npy", np.asfortranarray(Y, float))
        Y = np.load(tmp_path / "Y.npy", mmap_mode="r+")
    model = BayesianGPLVM(Y, 2, seed=0)
    fit(model, 2), fit(copied, 2)
    assert np.shares_memory(model.Y, Y)
    assert_close(model.param_array, copied.param_array, 1e-8)
    Y[5] = 7
    with pytest.raises(ValueError, match="Y has changed"):
        fit(model, 1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"optimizer": "minibatch", "batch_size": 0}, ValueError, "batch_size"),
        ({"optimizer": "minibatch", "gtol": 1}, TypeError, "batch_size, not gtol"),
        ({"optimizer": "lbfgsb", "batch_size": 10}, TypeError, "not batch_size"),
        ({"callback": 3}, TypeError, "callback is of type int"),
    ],
)
def test_wrong_options_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        build("gplvm").optimize(**arguments)


@pytest.mark.parametrize(
    ("least_rows", "most_polished", "options", "expected"),
    [
        (31, 120, {}, ["L-BFGS"]),
        (30, 120, {}, ["Minibatches", "L-BFGS"]),
        (30, 119, {}, ["Minibatches"]),
        (30, 119, {"gtol": 1e-3}, ["L-BFGS"]),
        (31, 120, {"batch_size": 10}, ["Minibatches"]),
    ],
)
def test_the_default_chooses_by_size(
    least_rows, most_polished, options, expected, monkeypatch, capsys
):
    monkeypatch.setattr(schedule, "_ROWS_FOR_BATCHES", least_rows)
    monkeypatch.setattr(schedule, "_MOST_POLISHED", most_polished)
    model = build("gplvm", seed=0)
    run = model.optimize(max_iters=6, messages=True, **options)
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if line in ("L-BFGS", "Minibatches")] == expected
    assert model.optimization_runs == [run]
    assert (run.iterations, run.f_opt) == (6, model.objective_function())
    assert run.funct_eval >= 6
    assert_close(run.x_opt, model.optimizer_array, 1e-12)
