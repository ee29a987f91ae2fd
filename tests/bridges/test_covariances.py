"""A covariance made from tensors means the same whether or not its framework is tracing it."""

import importlib

import numpy as np
import pytest

import psistats as ps
from tests.bridges import cases
from tests.oracles import assert_close

MEAN, Z = np.array([[0.5, -0.25]]), np.array([[1.0, 0.5]])


class Torch:
    """Each way runs a function of a mean and a covariance, given here as NumPy arrays."""

    WAYS = "plain", "traced", "traced mean", "no_grad", "parameter"

    def __init__(self):
        self.xp = pytest.importorskip("torch")
        self.module = importlib.import_module("psistats.torch")

    def run(self, way, function, mean, covariance):
        torch = self.xp
        mean = torch.tensor(mean, requires_grad=way != "plain")
        covariance = torch.tensor(covariance, requires_grad=way in ("traced", "no_grad"))
        if way == "parameter":
            covariance = torch.nn.Parameter(covariance, requires_grad=False)
        with torch.set_grad_enabled(way.startswith("traced")):
            return function(mean, covariance).detach().numpy()


class Jax:
    WAYS = "plain", "jit", "traced mean"

    def __init__(self):
        self.jax = pytest.importorskip("jax")
        self.jax.config.update("jax_enable_x64", True)
        self.xp, self.module = self.jax.numpy, importlib.import_module("psistats.jax")

    def run(self, way, function, mean, covariance):
        mean, covariance = self.xp.asarray(mean), self.xp.asarray(covariance)
        if way == "traced mean":
            return np.asarray(self.jax.vjp(lambda mean: function(mean, covariance), mean)[0])
        return np.asarray((self.jax.jit(function) if way == "jit" else function)(mean, covariance))


@pytest.fixture(params=[Torch, Jax], ids=["torch", "jax"])
def framework(request):
    return request.param()


def same_in_every_way(framework, function, mean, covariance):
    first, *others = (framework.run(way, function, mean, covariance) for way in framework.WAYS)
    for other in others:
        np.testing.assert_array_equal(other, first, strict=True)
    return first


def psi1_of(module):
    return lambda mean, covariance: module.psi1(ps.RBF(), Z, ps.FullGaussian(mean, covariance))


def integrated_psi1(covariance):
    """The mean of the kernel on a grid, under the symmetric part without its negative rounding."""
    variances, axes = np.linalg.eigh((np.float64(covariance) + covariance.T) / 2)
    nodes, weights = np.polynomial.hermite_e.hermegauss(100)
    standard = np.stack(np.meshgrid(nodes, nodes), axis=-1)
    x = MEAN + standard * np.sqrt(np.maximum(variances, 0)) @ axes.T
    return weights @ np.exp(-np.sum((x - Z) ** 2, axis=-1) / 2) @ weights / weights.sum() ** 2


ACCEPTED = {
    "singular and a rounding off": np.float32([[1, 1.0000001], [1, 1]]),
    "the same when widened": np.float64(np.float32([[1, 1.0000001], [1, 1]])),
    "a variance that cancelled": np.float32([[1, 1e-8], [0, -1e-7]]),
    "a gradient checker's step": np.array([[1, 0.31], [0.3, 2]]),
    "the same in single precision": np.float32([[1, 0.31], [0.3, 2]]),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_nearly_symmetric_covariance_counts_by_its_symmetric_part(framework, name):
    covariance, gps = ACCEPTED[name], cases.dynamics()
    found = same_in_every_way(framework, psi1_of(framework.module), MEAN, covariance)
    is_single = (np.float32(covariance) == covariance).all()
    assert_close(found.item(), integrated_psi1(covariance), 1e-7 if is_single else 1e-13)

    def variance(*given):
        return framework.module.predict(gps, ps.FullGaussian(*given)).variance

    same_in_every_way(framework, variance, MEAN, covariance)


def test_a_list_of_tensors_and_numbers_has_the_precision_of_its_tensors(framework):
    def psi1(mean, covariance):
        return psi1_of(framework.module)(mean, [[1.0, 0.0], [0.0, covariance[1, 1]]])

    same_in_every_way(framework, psi1, MEAN, ACCEPTED["a variance that cancelled"])


def test_a_type_that_numpy_lacks_is_taken_in_every_way(framework):
    xp = framework.xp

    def psi1(mean, covariance):
        narrow = covariance.bfloat16() if xp.__name__ == "torch" else covariance.astype(xp.bfloat16)
        return psi1_of(framework.module)(mean, narrow)

    found = same_in_every_way(framework, psi1, MEAN, np.eye(2))
    assert_close(found.item(), integrated_psi1(np.eye(2)), 1e-13)


def test_a_weak_type_of_jax_never_widens_the_result():
    jax = Jax()

    def psi1(mean, _):
        q = ps.FullGaussian(mean, jax.xp.full((2, 2), 0.5))
        return jax.module.psi1(ps.RBF(), np.float32(Z), q)

    assert same_in_every_way(jax, psi1, np.float32(MEAN), np.eye(2)).dtype == np.float32


@pytest.mark.parametrize(
    ("covariance", "fault"),
    [
        (np.float32([[1, 0.4], [0.3, 1]]), "not symmetric: it is 0.1 off its transpose"),
        (np.float32([[1, 1.001], [1.001, 1]]), "not positive semi-definite"),
        (np.float32([[1, 1.02], [1, 1]]), "not positive semi-definite"),
        (np.diag([1, -1e-7]), "its variance is -1e-07"),
    ],
)
def test_a_faulty_covariance_is_refused_in_every_way(framework, covariance, fault):
    for way in framework.WAYS:
        # JAX reports what a callback raised as an error of its own, with the same words.
        with pytest.raises((ValueError, RuntimeError), match=fault):
            framework.run(way, psi1_of(framework.module), MEAN, covariance)


def test_the_numpy_functions_follow_the_same_rule_for_tensors_and_stay_strict_for_arrays():
    torch, covariance = Torch().xp, ACCEPTED["a gradient checker's step"]
    for tensor in torch.tensor(covariance), torch.nn.Parameter(torch.tensor(covariance)):
        with torch.no_grad():
            assert_close(psi1_of(ps)(MEAN, tensor).item(), integrated_psi1(covariance), 1e-13)
    with pytest.raises(ValueError, match="not symmetric"):
        ps.FullGaussian(MEAN, covariance)


def test_single_precision_rollouts_are_the_same_in_every_way(framework):
    """A linear policy makes the covariance of the state and the action singular at every step."""
    xp, X = framework.xp, np.random.default_rng(0).normal(size=(12, 3))
    gp, covariances = ps.Posterior.from_data(ps.RBF(), X, np.sin(X[:, :2]) / 4, 0.01), []

    def rollout(policy, covariance):
        mean = policy[:1, :2]
        for _ in range(3):
            q = ps.FullGaussian(mean @ policy, policy.T @ covariance @ policy)
            step = framework.module.predict(gp, q, **cases.ALL)
            cross = step.input_output_covariance[0, :2]
            mean = mean + step.mean
            covariance = covariance + step.output_covariance[0] + cross + cross.T
        return xp.concatenate([mean, covariance])

    for seed in range(10):
        policy = np.float32(np.c_[np.eye(2), np.random.default_rng(seed).normal(size=2)])
        start = np.float32([[0.3, 0.1], [0.1, 0.2]])
        covariances.append(policy.T @ start @ policy)
        first, *others = (framework.run(way, rollout, policy, start) for way in framework.WAYS)
        assert first.dtype == np.float32
        for other in others:
            assert_close(other, first, 1e-6)  # jit may reorder the rollout's own arithmetic
    assert min(np.linalg.eigvalsh(np.float64(covariances))[:, 0]) < -1e-9
