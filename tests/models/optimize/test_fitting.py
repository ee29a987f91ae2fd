"""Optimisation: what it finds, and how it behaves when evaluations fail or it is interrupted."""

import numpy as np
import pytest
from scipy import optimize, stats

import psistats as ps
from psistats.models import SSGPLVM, BayesianGPLVM, SparseGPRegression, load
from psistats.models.inference.objective import Objective
from psistats.models.optimize import lbfgs
from tests.models.problems import KINDS, arrays, assert_close, build


def sabotage(monkeypatch, error, when):
    """Raise ``error`` in evaluations for which ``when(number, noise)``. Lists the other bounds."""
    evaluate, bounds, calls = Objective.value_and_grad, [], []

    def failing(objective, parameters, *wanted):
        calls.append(parameters)
        if when(len(calls), parameters.noise):
            raise error
        bounds.append((found := evaluate(objective, parameters, *wanted)).value)
        return found

    monkeypatch.setattr(Objective, "value_and_grad", failing)
    return bounds


def test_lbfgs_finds_the_bottom_of_rosenbrocks_valley():
    def valley(x):
        return optimize.rosen(x), optimize.rosen_der(x)

    found = lbfgs.minimize(valley, np.full(10, -1.2), lambda: np.ones(10), 500)
    assert found.status == "Converged"
    assert_close(found.x, np.ones(10), 1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_scipy_cannot_improve_on_a_converged_fit(kind):
    model = build(kind, arrays(rows=15, points=3))
    before, run = model.log_likelihood(), model.optimize("lbfgsb", max_iters=3000)
    after = model.log_likelihood()
    assert run.status == "Converged"
    assert -run.f_opt == after > before + 10
    polished = optimize.minimize(
        model._objective_grads, run.x_opt, jac=True, method="L-BFGS-B", options={"maxiter": 30}
    )
    assert -polished.fun < after + 1e-2


def test_finds_a_curve_and_switches_off_spare_dimensions():
    rng = np.random.default_rng(1)
    t = rng.uniform(-1.5, 1.5, 80)
    Y = np.c_[t, np.sin(t), t**2 / 2, np.tanh(2 * t), np.cos(t)] + 0.03 * rng.normal(size=(80, 5))
    model = BayesianGPLVM(Y, 3, seed=0)
    model.optimize(max_iters=300)
    weak, strongest = np.sort(model.relevance())[-2:]
    assert weak < 0.1 * strongest
    assert abs(stats.spearmanr(t, model.X.mean.values[:, model.relevance().argmax()])[0]) > 0.99
    assert model.likelihood.variance[0] == pytest.approx(0.03**2, rel=0.3)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
@pytest.mark.parametrize("model_class", [BayesianGPLVM, SSGPLVM])
def test_the_units_of_y_do_not_matter(model_class, scale):
    Y = arrays(gaps=0.1)[0]
    plain, scaled = model_class(Y, 2, seed=0), model_class((Y + 100) * scale, 2, seed=0)
    for model in (plain, scaled):
        model.optimize(max_iters=10)
    assert_close(scaled.X.mean, plain.X.mean, 1e-6)
    assert_close(scaled.predict(scaled.X)[0] / scale - 100, plain.predict(plain.X)[0], 1e-6)


def test_regression_on_timestamps():
    rng = np.random.default_rng(0)
    hours = rng.uniform(0, 24, (300, 1))
    truth = 1e5 + 300 * np.sin(hours / 2)
    times = 1.7e9 + 3600 * hours
    model = SparseGPRegression(times, truth + 20 * rng.normal(size=truth.shape), seed=0)
    model.optimize(max_iters=200)
    assert np.std(model.predict(times)[0] - truth) < 6
    assert model.likelihood.variance[0] == pytest.approx(400, rel=0.25)


def test_fixing_and_constraints_hold():
    model = build("gplvm")
    model.X.mean[:, 0].fix()
    model.Z.fix()
    model.kern.lengthscale.constrain_bounded(0.8, 1.5, warning=False)
    model[".*likelihood"].fix(0.05)
    mean, Z = model.X.mean.values.copy(), model.Z.values.copy()
    assert model.checkgrad()
    model.optimize(max_iters=30)
    np.testing.assert_array_equal(model.Z, Z)
    np.testing.assert_array_equal(model.X.mean.values[:, 0], mean[:, 0])
    assert np.all(model.X.mean.values[:, 1] != mean[:, 1])
    assert np.all((model.kern.lengthscale > 0.8) & (model.kern.lengthscale < 1.5))
    assert model.likelihood.variance[0] == 0.05


def test_a_wholly_fixed_model_stays_put():
    model = build("gplvm")
    model.fix()
    before = model.param_array.copy()
    assert model.optimize().iterations == 0
    np.testing.assert_array_equal(model.param_array, before)


@pytest.mark.parametrize("name", ["scg", "org-bfgs"])
def test_other_optimisers_of_paramz(name):
    model = build("regression")
    before, run = model.log_likelihood(), model.optimize(name, max_iters=10)
    assert model.log_likelihood() == -run.f_opt > before + 1


def test_a_failed_step_is_shortened_and_the_fit_goes_on(monkeypatch):
    sound, model = build("regression"), build("regression")
    for each in sound, model:
        each.Z.fix()  # Then there is only one optimum.
    sound.optimize()
    sabotage(monkeypatch, np.linalg.LinAlgError("bad luck"), lambda number, _: number in (2, 3, 7))
    run = model.optimize()
    assert run.failures == 3
    assert "bad luck" in run.status
    assert model.log_likelihood() == pytest.approx(sound.log_likelihood(), abs=1e-2)


@pytest.mark.parametrize("name", ["lbfgsb", "scg"])
def test_a_wall_of_failures_is_not_convergence(name, monkeypatch):
    model = build("regression", noise_variance=5.0)
    model.Z.fix()
    model.kern.fix()
    sabotage(monkeypatch, np.linalg.LinAlgError("the wall"), lambda _, noise: noise < 3)
    run = model.optimize(name, max_iters=100)
    assert "converged" not in run.status.lower()
    assert "the wall" in run.status
    assert 3 <= model.likelihood.variance[0] <= 5


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_fit_leaves_the_best_so_far(error, monkeypatch, tmp_path):
    model = build("gplvm")
    seen = sabotage(monkeypatch, error, lambda number, _: number == 9)
    with pytest.raises(error):
        model.optimize(checkpoint=tmp_path / "fit.npz")
    assert model.log_likelihood() == max(seen[:8]) > seen[0]
    assert load(tmp_path / "fit.npz").log_likelihood() == model.log_likelihood()


def test_a_killed_fit_resumes_from_its_checkpoint(tmp_path):
    model, path, copies = build("regression"), tmp_path / "fit.npz", []
    first = model.log_likelihood()
    model.optimize(
        checkpoint=path, checkpoint_every=0, callback=lambda _: copies.append(path.read_bytes())
    )
    path.write_bytes(copies[3])  # what a kill after the fourth iteration would have left
    resumed = load(path)
    assert first < resumed.log_likelihood() < model.log_likelihood() - 0.1
    resumed.optimize(checkpoint=path)
    assert load(path).log_likelihood() == pytest.approx(model.log_likelihood(), abs=1e-2)


def test_a_checkpoint_that_cannot_be_written_stops_the_fit_at_once(tmp_path):
    model = build("gplvm")
    before = model.log_likelihood()
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        model.optimize(checkpoint=tmp_path / "absent" / "fit.npz")
    assert model.log_likelihood() == before


def test_spike_and_slab_recovers_the_active_dimensions():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(100, 2))
    Y = truth @ rng.normal(size=(2, 8)) + 0.1 * rng.normal(size=(100, 8))
    model = SSGPLVM(Y, 4, 6, kernel=ps.Linear(np.ones(4)), seed=0)
    model.optimize(max_iters=300)
    active = model.relevance() > 0.1 * model.relevance().max()
    assert active.sum() == 2
    found = (model.X.mean * model.X.binary_prob)[:, active]
    assert np.linalg.lstsq(found, truth, rcond=None)[1].sum() < 0.05 * np.sum(truth**2)


@pytest.mark.parametrize("name", ["lbfgsb", "scg"])
@pytest.mark.parametrize(
    ("error", "number"),
    [(ValueError("a bug"), 3), (np.linalg.LinAlgError("no first point"), 1)],
    ids=["a fault", "the first evaluation"],
)
def test_an_error_that_no_step_caused_is_raised(error, number, name, monkeypatch):
    model = build("gplvm")
    sabotage(monkeypatch, error, lambda calls, _: calls == number)
    with pytest.raises(type(error), match=str(error)):
        model.optimize(name)


def test_a_step_out_of_a_parameters_range_is_shortened():
    model = build("regression", noise_variance=0.05, Y=0.01 * arrays()[0])
    model.likelihood.variance.unconstrain_positive()
    run = model.optimize(max_iters=30)
    assert run.failures > 0
    assert "must be finite and positive" in run.status
    assert model.likelihood.variance[0] < 1e-3


@pytest.mark.parametrize("name", ["lbfgsb", "minibatch", "scg"])
def test_the_model_is_written_only_for_a_callback_and_at_the_end(name):
    model, writes = build("gplvm"), []
    model.add_observer(model, lambda *_, **__: writes.append(model.log_likelihood()), -200)
    model.optimize(name, max_iters=5)
    assert writes == [model.log_likelihood()]
    run = model.optimize(name, max_iters=5, callback=lambda _: None)
    assert len(writes) == 1 + run.iterations + 1


def test_a_callback_that_changes_the_model_is_told_that_this_is_ignored():
    with pytest.warns(UserWarning, match="ignores its callback's changes"):
        build("gplvm").optimize(max_iters=1, callback=lambda at: at.model.Z.__iadd__(1) is None)


def test_a_callback_that_fixes_a_parameter_is_told_too():
    with pytest.warns(UserWarning, match="ignores its callback's changes"):
        build("gplvm").optimize(max_iters=1, callback=lambda at: at.model.Z.fix() is None)


def test_an_objective_that_is_assigned_to_one_model_is_used():
    model, penalty = build("gplvm"), 1e4
    model.objective_function = lambda: penalty * np.sum(model.Z.values**2) - model.log_likelihood()

    def gradients():
        found = -model.gradient
        found[model._raveled_index_for(model.Z)] += 2 * penalty * model.Z.values.ravel()
        return found

    model.objective_function_gradients = gradients
    model.optimize(max_iters=30)
    assert np.abs(model.Z).max() < 0.1


@pytest.mark.parametrize("name", ["lbfgsb", "minibatch"])
def test_a_fit_starts_from_direct_writes_and_may_be_asked_for_by_its_record(name):
    model = build("gplvm")
    model.Z.fix(), model.likelihood.variance.fix()
    model.Z.values[:] = Z = model.Z.values + 0.1
    model.param_array[-1] = 0.7
    run = model.optimize(name, max_iters=2)
    assert (model.Z.values.tolist(), model.likelihood.variance[0]) == (Z.tolist(), 0.7)
    again = model.optimize(run)
    assert (again.opt_name, again.iterations) == (run.opt_name, 2)


def test_a_subclass_may_add_a_term_to_the_objective():
    class Penalised(SparseGPRegression):
        def log_likelihood(self):
            return super().log_likelihood() - 1e4 * (self.kern.variance[0] - 5) ** 2

        def parameters_changed(self):
            super().parameters_changed()
            self.kern.variance.gradient -= 2e4 * (self.kern.variance[0] - 5)

    Y, X, *_ = arrays()
    model = Penalised(X, Y, seed=0)
    assert model.checkgrad()
    assert -model.optimize(max_iters=60).f_opt == model.log_likelihood()
    assert model.kern.variance[0] == pytest.approx(5, abs=1e-2)
