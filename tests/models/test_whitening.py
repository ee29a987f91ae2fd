"""The bound where Kuu is ill conditioned, which whitens psi1 before it adds the covariances."""

import pickle
from pathlib import Path

import mpmath
import numpy as np
import pytest

import psistats as ps
from psistats.models import BayesianGPLVM, SparseGPRegression, load
from psistats.models.inference import objective
from tests.memory import traced
from tests.models.problems import KINDS, arrays, assert_close, build, informed
from tests.models.test_memory import least_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHARP = {"kernel": ps.RBF(1e3, [8.0, 12.0]), "noise_variance": 1e-3, "X_variance": 1e-5}
# The commits that saved the formats 2 and 3 computed these for the fixtures.
JITTER_2, BOUND_2 = 8.16170212e-05, -4622.20177
JITTER_3, BOUND_3 = 2.04088459e-05, -4507.50075


def is_whitened(model):
    return model._evaluation().is_whitened


@pytest.mark.parametrize("kernel", [None, ps.Matern52() + ps.Linear() + ps.White(0.1)], ids=bool)
@pytest.mark.parametrize("make", [build, informed])
@pytest.mark.parametrize("kind", [*KINDS, "certain"])
def test_both_forms_agree_where_rounding_does_not_matter(kind, make, kernel, monkeypatch):
    given, options = arrays(gaps=0.1 * (make is informed)), {"kernel": kernel} if kernel else {}
    given[0][5:, 1] = np.nan if make is informed else given[0][5:, 1]  # It lacks most rows.
    if kind == "certain":
        kind, options = "regression", {**options, "X_variance": 0.0, "infer_X": False}
    plain = make(kind, given, **options)
    monkeypatch.setattr(objective, "rounding_matters", lambda *_: True)
    whitened = make(kind, given, **options)
    assert (is_whitened(plain), is_whitened(whitened)) == (False, True)
    assert_close(whitened.log_likelihood(), plain.log_likelihood(), 1e-11)
    assert_close(whitened.gradient, plain.gradient, 1e-9)
    if kind != "regression":
        new = given[0][:6], np.ones((6, 1)) if make is informed else None
        placed = (each.infer_newX(*new, max_iters=3).mean for each in (whitened, plain))
        assert_close(*placed, 1e-7)


def exact_posterior(model, at):
    """In 60 digits: the bound of a regression in one dimension, and its variances ``at`` points."""
    with mpmath.workdps(60):
        v, length, noise = (mpmath.mpf(float(x)) for x in model.param_array[-3:])
        Z, X, y = (
            list(map(mpmath.mpf, x[:, 0].tolist())) for x in (model.Z.values, model.X.mean, model.Y)
        )
        s, offset = mpmath.mpf(model.X.variance[0, 0]) / length**2, model._elbo.data.offset[0]

        def bell(d, widening=1):
            return v * mpmath.exp(-((d / length) ** 2) / widening / 2) / mpmath.sqrt(widening)

        def psi2(a, b):
            root = mpmath.sqrt(2)
            return bell((a - b) / root) * sum(bell((2 * x - a - b) / root, 1 + 2 * s) for x in X)

        Kuu = mpmath.matrix(
            [[bell(a - b) + (a == b) * mpmath.mpf(model.jitter) for b in Z] for a in Z]
        )
        B = Kuu + mpmath.matrix([[psi2(a, b) for b in Z] for a in Z]) / noise
        c = mpmath.matrix(
            [sum(bell(x - z, 1 + s) * (t - offset) for x, t in zip(X, y, strict=True)) for z in Z]
        )
        trace = sum((Kuu**-1 * (B - Kuu))[i, i] for i in range(len(Z)))
        errors = (
            sum((t - offset) ** 2 + v for t in y) / noise - trace - (c.T * B**-1 * c)[0] / noise**2
        )
        logs = len(y) * mpmath.log(2 * mpmath.pi * noise) + mpmath.log(
            mpmath.det(B) / mpmath.det(Kuu)
        )
        columns = (mpmath.matrix([bell(mpmath.mpf(x) - z) for z in Z]) for x in at.tolist())
        return -float(errors + logs) / 2, [
            float(v - (k.T * (Kuu**-1 - B**-1) * k)[0]) for k in columns
        ]


@pytest.mark.parametrize("variance", [0.0, 1e-8])
def test_an_ill_conditioned_bound_matches_mpmath(variance):
    X = np.linspace(0, 1, 40)[:, None]
    options = {"X_variance": variance, "noise_variance": 1e-6, "jitter": 1e-7}
    model = SparseGPRegression(X, np.sin(3 * X), ps.RBF(100.0, 1.5), X[::4], **options)
    assert (is_whitened(model), model.added_jitter) == (True, 0)
    assert model.log_likelihood() == pytest.approx(exact_posterior(model, X[:0, 0])[0], abs=1e-4)


def test_a_noise_free_line_has_the_variance_that_its_parameters_imply():
    X = np.linspace(0, 1, 10)[:, None]
    model = SparseGPRegression(X, X, seed=0)
    model.optimize()
    found = model.predict(X + 0.04, include_noise=False)[1][:, 0]
    np.testing.assert_allclose(found, exact_posterior(model, X[:, 0] + 0.04)[1], rtol=0.01)


@pytest.mark.parametrize("slopes", [[2.0], [1.0, -2.0]], ids=["line", "plane"])
def test_noise_free_data_is_fitted_closely(slopes):
    X, new = np.random.default_rng(0).uniform(-1, 1, (2, 60, len(slopes)))
    model = SparseGPRegression(X, X @ slopes + 1, ps.Matern52(), seed=0)
    model.optimize()
    assert np.abs(model.predict(new)[0][:, 0] - new @ slopes - 1).max() < 2e-4


@pytest.mark.parametrize("kind", KINDS)
def test_the_lowered_jitter_has_its_part_in_every_gradient(kind):
    # The inducing points are the rows, so the jitter is all that they leave unexplained.
    Y, X, *_ = given = arrays(rows=6, gaps=0.1)
    options = {"noise_variance": [1e-3, 2e-3, 1e-2, 5e-3], "noise_scale": np.linspace(0.5, 2, 6)}
    options.update(Z=X, kernel=ps.RBF(0.3, [0.9, 1.4]), per_column_noise=True, X_variance=0.01)
    model = build(kind, (Y / 20, *given[1:]), **options)
    first, held = model.jitter, build(kind, (Y / 20, *given[1:]), jitter=model.jitter, **options)
    assert first < 0.9 * 0.3 * 1.49e-8 * 6**0.5
    by_jitter = build(kind, (Y / 20, *given[1:]), jitter=11 * first, **options).log_likelihood()
    by_jitter = (by_jitter - held.log_likelihood()) / (10 * first)
    for index in -7, -4, -1:  # the kernel's variance and two noise variances
        twin, step = model.copy(), 1e-5 * model.param_array[index]
        twin[np.array([index])] += step
        expected = by_jitter * (twin.jitter - first) / step
        assert (model.gradient - held.gradient)[index] == pytest.approx(expected, rel=1e-2)


def test_an_ill_conditioned_gradient_is_that_of_the_bound():
    model = build("gplvm", arrays(points=12, gaps=0.1), **{**SHARP, "X_variance": 1e-3})
    assert is_whitened(model)
    assert model.checkgrad(tolerance=1e-5)


def test_heavy_rows_that_a_column_lacks_leave_it_alone():
    Y, X, variance, Z, _ = arrays(rows=200, points=12, outputs=40, gaps=0.1)
    Y[:4, 0], scale = np.nan, np.r_[[1e-6] * 4, np.ones(196)]
    options = {"X_variance": variance / 100, "noise_scale": scale, "jitter": 1e-6}
    options.update(kernel=ps.RBF(1, 3.0), Z=Z, noise_variance=0.01)
    together, alone = (SparseGPRegression(X, each, **options) for each in (Y, Y[:, :1]))
    found, expected = (each.predict(X, include_noise=False)[1][:, 0] for each in (together, alone))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.slow
def test_a_memory_limit_is_held_or_else_the_plain_form_is_announced():
    given = arrays(rows=60, points=30, outputs=60, gaps=0.1)

    def limited(limit):
        return build("gplvm", given, backend=ps.PSICOMP("numpy", memory_limit=limit), **SHARP)

    with pytest.warns(ps.FallbackWarning, match="less accurate form") as caught:
        assert not is_whitened(limited(least_of(traced(lambda: limited(1))[0])))
    model = limited(limit := least_of(caught.pop(ps.FallbackWarning).message) + 200_000)
    assert is_whitened(model)
    assert traced(model.trigger_update)[1] < limit + 4 * model.param_array.nbytes


@pytest.mark.parametrize(("name", "version"), [("sharp_v2.npz", 1), ("sharp_v3.npz", 2)])
def test_a_stored_model_keeps_the_jitter_rule_that_it_was_saved_with(name, version, tmp_path):
    # Each is `BayesianGPLVM(arrays()[0], 2, 12, seed=0, **SHARP)`. Never write them again.
    jitter, bound = {1: (JITTER_2, BOUND_2), 2: (JITTER_3, BOUND_3)}[version]
    load(FIXTURES / name).save(tmp_path / name)
    for model in load(FIXTURES / name), pickle.loads(pickle.dumps(load(tmp_path / name))):
        assert (model.jitter, is_whitened(model)) == (pytest.approx(jitter), version == 2)
        # The old form's own rounding is about 10 nats here, and differs between builds of BLAS.
        # The two rules are 115 nats apart.
        assert model.log_likelihood() == pytest.approx(bound, abs=40 if version == 1 else 0.05)
    fresh = BayesianGPLVM(arrays()[0], 2, 12, seed=0, **SHARP)
    assert fresh.jitter == pytest.approx(JITTER_3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kernel", [ps.Linear(), ps.RBF(1.0, 10.0) + ps.Bias()], ids=repr)
def test_checkgrad_passes_on_data_far_smaller_than_the_kernel(kernel, seed):
    Y = arrays(rows=40, outputs=5, seed=seed)[0] / 100
    assert BayesianGPLVM(Y, 2, 8, kernel, seed=seed).checkgrad()
