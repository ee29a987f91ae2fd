"""``tol``, and the faster forms of the bound that a fit may use."""

import numpy as np
import pytest
from scipy import sparse

from psistats.models import BayesianGPLVM
from psistats.models.data import condensing
from psistats.models.inference import objective
from psistats.models.optimize import convergence
from tests.models.problems import KINDS, arrays, assert_close, build, informed


def bounds_of(model, *arguments, **options):
    bounds = []
    run = model.optimize(*arguments, callback=lambda at: bounds.append(at.bound), **options)
    return np.array(bounds), run


@pytest.mark.parametrize("optimizer", ["lbfgsb", "scg"])
def test_a_fit_ends_at_the_first_ten_iterations_that_gain_less_than_tol(optimizer):
    given, tol = arrays(rows=80, points=8, gaps=0.4), 1e-3
    whole = bounds_of(build("regression", given), optimizer, max_iters=200)[0]
    gains = (whole[10:] - whole[:-10]) / np.sum(~np.isnan(given[0]))
    bounds, run = bounds_of(build("regression", given), optimizer, max_iters=200, tol=tol)
    assert run.status.startswith("Converged")
    assert 11 < run.iterations == 11 + np.argmax(gains < tol) < len(whole)
    np.testing.assert_array_equal(bounds, whole[: run.iterations])


@pytest.mark.parametrize("kind", KINDS)
def test_a_smaller_tol_takes_longer_and_ends_higher(kind):
    loose, tight = (informed(kind).optimize(tol=tol) for tol in (0.03, 1e-4))
    assert loose.iterations < tight.iterations < 1000
    assert tight.f_opt < loose.f_opt


def test_minibatches_cool_down_once_they_have_converged():
    given = arrays(rows=1000, points=12)
    short, long = (
        build("gplvm", given).optimize("minibatch", max_iters=200, batch_size=200, tol=tol)
        for tol in (0.02, None)
    )
    assert short.status.startswith("Converged")
    assert short.iterations < long.iterations / 2 == 100
    assert (short.f_opt - long.f_opt) / given[0].size < 0.04


def test_a_dip_in_the_estimates_is_not_convergence():
    model = build("regression")
    at, count = model._evaluation().parameters, model.Y.size
    for tol, expected in (0.01, 6), (0.0, None):
        plateau = convergence.Plateau(model._elbo, tol, 2)
        reached = [plateau.is_reached(count * x, at) for x in (0, 0.1, 0.2, 0.19, 0.3, 0.29, 0.3)]
        assert (reached.index(True) if any(reached) else None) == expected


def test_spare_dimensions_have_time_to_switch_off_though_they_gain_little(monkeypatch):
    Y, X = arrays(rows=60, outputs=3000)[:2]
    X = np.c_[X, np.random.default_rng(1).normal(size=(60, 2))]

    def spare_variance():
        model = BayesianGPLVM(Y, 4, 30, X=X, X_variance=0.001, seed=0)
        model.optimize(tol=0.005)
        return model.X.variance.values[:, 2:].mean()

    assert spare_variance() > 0.8
    monkeypatch.setattr(convergence, "_FADING", np.inf)
    assert spare_variance() < 0.1


@pytest.mark.parametrize("tol", [-1, np.nan, [1, 2]])
def test_a_bad_tol_is_named(tol):
    with pytest.raises(ValueError, match="tol"):
        build("gplvm").optimize(tol=tol)


def wide(convert=np.asarray):
    Y, *rest = arrays(rows=12, outputs=100)
    Y[5], Y[7] = Y[4], 1e-6 * Y[7]
    return convert(Y), *rest


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("convert", [np.asarray, np.float32, sparse.csr_array])
@pytest.mark.parametrize("options", [{}, {"center": True, "noise_scale": np.linspace(0.5, 2, 12)}])
def test_a_factor_of_wide_outputs_gives_the_same_bound_and_gradients(kind, convert, options):
    model = build(kind, wide(), Y=wide(convert)[0], **options)
    at = model._evaluation().parameters
    faster = model._elbo.for_a_fit(at, 100, None)
    assert faster.data.Y.shape[1] < 12
    found = faster.value_and_grad(at)
    assert found.value == pytest.approx(model.log_likelihood(), rel=1e-12)
    assert_close(found.gradients.flat, model.gradient, 1e-10)


def test_a_fit_of_wide_outputs_takes_the_factor_and_leaves_a_whole_model(monkeypatch):
    calls = []
    monkeypatch.setattr(
        objective, "condensed", lambda x: calls.append(x) or condensing.condensed(x)
    )
    fast, plain = build("gplvm", wide()), build("gplvm", wide())
    fast.optimize(max_iters=8)
    plain.optimize(max_iters=8, callback=lambda _: False)
    assert len(calls) == 1
    assert_close(fast.predict(fast.X)[0], plain.predict(plain.X)[0], 1e-7)
    for other in (
        build("gplvm", wide(), per_column_noise=True),
        build("gplvm", arrays(12, 5, 100, 0.1)),
    ):
        other.optimize(max_iters=8)
    assert len(calls) == 1
