"""Gradients for a GP in JAX, against differences of NumPy's predictions, and the pytrees."""

import numpy as np
import pytest

import psistats as ps
from tests.bridges.cases import ALL

jax = pytest.importorskip("jax", reason="JAX is not installed")
pj = pytest.importorskip("psistats.jax")
jnp = jax.numpy
jax.config.update("jax_enable_x64", True)

RNG = np.random.default_rng(0)
X = RNG.normal(size=(8, 2))
PARAMETERS = {
    "variance": 1.3,
    "lengthscale": np.array([1.1, 2.0]),
    "X": X,
    "Y": np.sin(X),
    "noise": 0.05,
    "roots": 0.2 * RNG.normal(size=(2, 8, 8)),
    "A": RNG.normal(size=(2, 2)),
    "b": 0.3,
    "mean": RNG.normal(size=(3, 2)),
    "factor": 0.3 * RNG.normal(size=(3, 2, 1)),
}


def gps_of(p):
    kern = ps.RBF(p["variance"], p["lengthscale"]) + ps.Linear([p["b"], 0.1])
    exact = ps.Posterior.from_data(kern, p["X"][:5], p["Y"][:5], p["noise"], mean=(p["A"], p["b"]))
    sparse = ps.Posterior.from_variational(
        kern + ps.White(0.01), p["X"], p["Y"], p["roots"], [p["noise"], 0.2], whitened=False
    )
    return [exact.with_data(p["X"][5:], p["Y"][5:]), sparse]


def total(module, gps, q):
    return sum((each**2).sum() for each in module.predict(gps, q, **ALL))


def loss(module, p):
    return total(module, gps_of(p), ps.FullGaussian.from_cholesky(p["mean"], p["factor"]))


def test_every_argument_under_jit():
    value, found = jax.jit(jax.value_and_grad(lambda p: loss(pj, p)))(PARAMETERS)
    assert value == pytest.approx(loss(ps, PARAMETERS), rel=1e-11)
    for name, array in PARAMETERS.items():
        step = 1e-6 * RNG.normal(size=np.shape(array))
        up, down = (loss(ps, PARAMETERS | {name: array + each}) for each in (step, -step))
        assert np.vdot(found[name], step) == pytest.approx((up - down) / 2, rel=1e-5), name


def test_a_scan_closes_over_a_traced_gp_and_carries_its_inputs():
    def spread(lengthscale, module):
        gp = ps.Posterior.from_data(ps.RBF(1.0, lengthscale), X, np.sin(X), 0.01)

        def step(q, _):
            found = module.predict(gp, q, output_covariance=True)
            return ps.FullGaussian(found.mean, found.output_covariance), None

        q = ps.FullGaussian(np.ones((1, 2)), 0.1 * np.eye(2))
        if module is pj:
            return jax.lax.scan(step, q, length=2)[0].covariance.sum()
        return step(step(q, None)[0], None)[0].covariance.sum()

    found = jax.vmap(jax.grad(lambda length: spread(length, pj)))(jnp.array([1.0, 2.0]))
    expected = [(spread(x + 1e-5, ps) - spread(x - 1e-5, ps)) / 2e-5 for x in (1.0, 2.0)]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_new_gps_and_inputs_are_arguments_that_need_no_new_trace():
    traces = []

    @jax.jit
    def function(gps, q):
        traces.append(1)
        return total(pj, gps, q)

    for noise in 0.05, 1e-9:
        gps = gps_of(PARAMETERS | {"noise": noise})
        gps.append(ps.Posterior(ps.Matern52(), X, X, np.eye(8) / 50, noise))
        q = ps.Gaussian(jnp.asarray(X), noise)
        assert function(gps, q) == pytest.approx(total(ps, gps, q), rel=1e-12)
    assert len(traces) == 1


def test_a_gp_comes_out_of_jit_for_numpy_and_a_gradient_has_its_shape():
    gps, q = jax.jit(gps_of)(PARAMETERS), ps.Gaussian(X, 0.1)
    assert total(ps, gps, q) == pytest.approx(total(ps, gps_of(PARAMETERS), q), rel=1e-11)
    np.testing.assert_allclose(gps[0].woodbury_inv, gps_of(PARAMETERS)[0].woodbury_inv, 1e-9)
    gradient = jax.grad(lambda gp: pj.predict(gp, q).mean.sum())(gps[1])
    assert jax.tree.structure(gradient) == jax.tree.structure(gps[1])
    expected = ps.psi1(gps[1].kern, X, q).sum(axis=0)
    np.testing.assert_allclose(gradient.woodbury_vector[:, 0], expected, rtol=1e-12)


def test_kernels_are_pytrees_that_an_optimiser_can_step():
    class Own(ps.RBF):
        pass

    jax.tree_util.register_static(Own)  # which would raise if we had registered it
    kern = ps.RBF(1.5, [1.0, 2.0]) * ps.Bias(2.0) + ps.Linear(0.5, slice(1)) + ps.RBF(1.0, 1.0, [1])
    gradient = jax.jit(jax.grad(lambda kern: kern.K(X).sum()))(kern)
    assert gradient.parts[1].variances == pytest.approx(X[:, 0].sum() ** 2)
    stepped = jax.tree.map(lambda value, slope: value + 1e-7 * slope, kern, gradient)
    squared_norm = sum(float(np.sum(each**2)) for each in jax.tree.leaves(gradient))
    assert (stepped.K(X) - kern.K(X)).sum() == pytest.approx(1e-7 * squared_norm, rel=1e-4)
    path, _ = jax.tree_util.tree_leaves_with_path(kern)[1]
    assert jax.tree_util.keystr(path) == ".parts[0].parts[0].lengthscale"
    assert jax.tree.structure(ps.RBF(active_dims=0)) != jax.tree.structure(ps.RBF(active_dims=1))


def test_inputs_are_pytrees_under_vmap():
    q = ps.SpikeAndSlab(X, 0.1, 0.5)
    stacked = jax.tree.map(lambda array: jnp.stack([array, array / 2]), q)
    found = jax.vmap(lambda q: pj.psi1(ps.RBF(), X, q))(stacked)
    np.testing.assert_allclose(found[1], ps.psi1(ps.RBF(), X, ps.SpikeAndSlab(X / 2, 0.05, 0.25)))


def test_a_singular_covariance_is_refused_when_the_prediction_runs():
    def variance(noise):
        gp = ps.Posterior.from_data(ps.RBF(), 0 * X, X, noise)
        return pj.predict(gp, ps.Gaussian(X, 0.1)).variance

    with pytest.raises(Exception, match="Its covariance is singular, so raise the noise"):
        jax.block_until_ready(jax.jit(variance)(0.0))


def test_a_gp_of_single_precision_grows_outside_jit():
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(False):
        gp = jax.jit(lambda noise: ps.Posterior.from_data(ps.RBF(), X[:5], X[:5], noise))(0.1)
        found = pj.predict(gp.with_data(X[5:], X[5:]), ps.Gaussian(X, 0.1)).variance
    expected = ps.predict(ps.Posterior.from_data(ps.RBF(), X, X, 0.1), ps.Gaussian(X, 0.1)).variance
    np.testing.assert_allclose(found, expected, rtol=1e-4)
