"""The bound and its gradients, against GPy, a dense computation and finite differences."""

import tracemalloc

import GPy
import numpy as np
import pytest
from scipy import stats

import psistats as ps
from psistats.models import BayesianGPLVM, JitterWarning, SparseGPRegression
from psistats.program.arguments import Arguments
from psistats.program.tape import Demand
from tests.cases import Unmixed
from tests.models.dense import assert_gradient_of, plain_bound
from tests.models.problems import KINDS, arrays, assert_close, build

SHARED = ps.RBF(0.8, 1.2)
KERNELS = {
    "isotropic": ps.RBF(1.2, 0.8),
    "sum": ps.RBF(1.1, [1.0, 2.0]) + ps.Linear([0.3, 0.6]) + ps.Bias(0.4) + ps.White(0.1),
    "product": ps.RBF(1.1, 0.9, active_dims=[0]) * ps.Linear(0.7, active_dims=[1]) + ps.RBF(),
    "used twice": SHARED * ps.Bias(0.5) + SHARED,
    "matern": ps.Matern52(1.2, [1.0, 1.5]) + Unmixed(0.5, active_dims=[1]),
    "cell cycle": ps.StdPeriodic(1.2, 4.0, 0.8, 0) * ps.RBF(1.0, 2.0, 1) + ps.Linear(0.3),
}


def in_gpy(kind, kernel):
    Y, X, variance, Z, probability = arrays()
    common = {"X": X, "Y": Y, "X_variance": variance, "Z": Z + 1, "kernel": kernel}
    if kind == "regression":
        model = GPy.models.SparseGPRegression(**common)
    elif kind == "gplvm":
        model = GPy.models.BayesianGPLVM(input_dim=2, num_inducing=len(Z), **common)
    else:
        model = GPy.models.SSGPLVM(input_dim=2, Gamma=probability, **common)
    model.inference_method.const_jitter = 1e-8
    model.likelihood.variance = 0.2
    model.Z[:] = Z  # last, for GPy keeps stale gradients when only the noise changes
    return model


@pytest.mark.parametrize("backend", ps.available_backends())
@pytest.mark.parametrize("kind", KINDS)
def test_equals_gpy(kind, backend):
    ours = build(kind, jitter=1e-8, backend=backend)
    theirs = in_gpy(kind, GPy.kern.RBF(2, 1.3, [0.9, 1.4], ARD=True))
    assert_close(ours.log_likelihood(), np.asarray(theirs.log_likelihood()).item(), 1e-8)
    pairs = [(ours.Z, theirs.Z), (ours.likelihood.variance, theirs.likelihood.variance)]
    pairs += zip(ours.kern.parameters, theirs.kern.parameters, strict=True)
    if kind != "regression":
        pairs += zip(ours.X.parameters, theirs.X.parameters, strict=True)
    for mine, reference in pairs:
        assert_close(mine.gradient, reference.gradient, 1e-8)


def test_sum_of_kernels_equals_gpy():
    ours = build("gplvm", jitter=1e-8, kernel=ps.Linear([0.5, 2]) + ps.Bias(0.3) + ps.White(0.1))
    kernel = GPy.kern.Linear(2, [0.5, 2], ARD=True) + GPy.kern.Bias(2, 0.3) + GPy.kern.White(2, 0.1)
    theirs = in_gpy("gplvm", kernel)
    assert_close(ours.objective_function(), np.asarray(theirs.objective_function()).item(), 1e-8)
    assert_close(ours.gradient, theirs.gradient, 1e-8)


@pytest.mark.parametrize("kind", KINDS)
def test_missing_data_equals_a_computation_by_column(kind):
    given = arrays(rows=8, points=3, outputs=5, gaps=0.25)
    Y = given[0]
    Y[:, 3], Y[:, 4], Y[2] = Y[:, 0] + 1, np.arange(8) / 8, np.nan  # a shared pattern; an empty row
    pi = np.array([0.3, 0.6])
    model = build(kind, given, **({"pi": pi} if kind == "spike_and_slab" else {}))
    assert len(model._elbo.data.pattern_sizes) == 4
    assert_close(model.log_likelihood(), plain_bound(model, pi), 1e-10)
    assert_gradient_of(lambda model: plain_bound(model, pi), model, 1e-8)


@pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kernel(kind, name):
    model = build(kind, arrays(rows=4, points=3, outputs=2, gaps=0.2), kernel=KERNELS[name])
    assert_close(model.log_likelihood(), plain_bound(model), 1e-10)
    assert_gradient_of(type(model).log_likelihood, model, 1e-7)


@pytest.mark.filterwarnings("error::psistats.ApproximationWarning")
@pytest.mark.parametrize("kernel", [ps.RBF(1.2, 0.7), KERNELS["matern"]], ids=["rbf", "matern"])
def test_certain_inputs_at_the_inducing_points_give_the_exact_gp(kernel):
    Y, X, *_ = arrays(rows=12, gaps=0.2)
    model = SparseGPRegression(X, Y, kernel, Z=X, noise_variance=0.1, jitter=0)
    exact = 0.0
    for y in Y.T:
        seen = ~np.isnan(y)
        covariance = kernel.K(X[seen]) + 0.1 * np.eye(seen.sum())
        exact += stats.multivariate_normal(cov=covariance).logpdf(y[seen])
    assert_close(model.log_likelihood(), exact, 1e-9)
    model.Z += 0.3
    assert_gradient_of(type(model).log_likelihood, model, 1e-6, step=1e-3)


@pytest.mark.parametrize("gaps", [0, 0.2])
@pytest.mark.parametrize("kind", KINDS)
def test_streamed_equals_unstreamed(kind, gaps, monkeypatch):
    given = arrays(rows=1003, gaps=gaps)
    whole, sizes, cut = build(kind, given), [], Arguments.cut

    def counting(arguments, block):
        sizes.append(block.stop - block.start)
        return cut(arguments, block)

    monkeypatch.setattr(Demand, "default_rows", lambda demand, count: 100)
    monkeypatch.setattr(Arguments, "cut", counting)
    streamed = build(kind, given)
    assert sizes == ([100] * 10 + [3]) * 2
    assert_close(streamed.log_likelihood(), whole.log_likelihood(), 1e-12)
    assert_close(streamed.gradient, whole.gradient, 1e-11)


def test_nothing_of_size_n_by_m_is_held():
    rows, points = 20_000, 100
    given = arrays(rows=rows, points=points, outputs=2, gaps=0.1)
    tracemalloc.start()
    try:
        build("gplvm", given)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * rows * points / 2


def test_the_default_jitter_has_its_part_in_the_gradient():
    Y, X, _, Z, _ = arrays(rows=200, points=2)
    model = SparseGPRegression(X, Y, ps.Linear([1.0, 2.0]), Z, noise_variance=1.0)
    assert model.jitter == pytest.approx(1.49e-8 * 200**0.5 * np.mean(Z**2 @ [1, 2]), rel=1e-3)
    # Stretching Z stretches the jitter with it, which leaves a linear kernel's bound as it is.
    held = SparseGPRegression(
        X, Y, ps.Linear([1.0, 2.0]), Z, noise_variance=1.0, jitter=model.jitter
    )
    assert abs(np.vdot(model.Z.gradient, Z)) < 1e-3 * abs(np.vdot(held.Z.gradient, Z))


def test_added_jitter_is_reported():
    Y, X, _, Z, _ = arrays()
    with pytest.warns(JitterWarning, match="too near singular for jitter=0"):
        twice = BayesianGPLVM(Y, 2, X=X, Z=np.r_[Z, Z], jitter=0, noise_variance=0.2)
    once = BayesianGPLVM(Y, 2, X=X, Z=Z, jitter=0, noise_variance=0.2)
    assert once.added_jitter == 0 < twice.added_jitter < 1e-9
    assert_close(twice.log_likelihood(), once.log_likelihood(), 1e-3)


@pytest.mark.filterwarnings("ignore::psistats.models.JitterWarning")
@pytest.mark.parametrize(("noise", "jitter"), [(1e-4, 1e-8), (1e-4, 0.0), (1e-7, None)])
def test_rounding_never_lifts_the_bound_above_the_evidence(noise, jitter):
    X = np.linspace(0, 1, 200)[:, None]
    y, kernel = np.sin(3 * X[:, 0]), ps.RBF(1e3, 2.0)
    factor = np.linalg.cholesky(kernel.K(X) + noise * np.eye(200))
    evidence = stats.multivariate_normal(cov=stats.Covariance.from_cholesky(factor)).logpdf(y)
    model = SparseGPRegression(X, y, kernel, X[::10], noise_variance=noise, jitter=jitter)
    assert model.log_likelihood() < evidence
