"""The JAX operation."""

import numpy as np
import pytest

from tests.bridges.cases import arguments, direct
from tests.oracles import assert_all_close

jax = pytest.importorskip("jax", reason="JAX is not installed; .ci/run tests this bridge")
import jax.numpy as jnp  # noqa: E402
from jax.test_util import check_grads  # noqa: E402

from psistats.jax import rbf  # noqa: E402

jax.config.update("jax_enable_x64", True)
both_forms = pytest.mark.parametrize("slab", [False, True], ids=["gaussian", "spike and slab"])


def statistics(*given):
    return rbf(*given[:-1], weights=given[-1])


def loss(given):
    psi0, psi1, psi2 = statistics(*given)
    return psi0.sum() + jnp.sin(psi1).sum() + jnp.square(jnp.tril(psi2)).sum()


@both_forms
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_values_and_check_grads(slab, transform):
    assert_all_close(transform(statistics)(*arguments(slab)), direct(*arguments(slab)), 1e-13)
    check_grads(transform(statistics), arguments(slab), order=1, modes=["rev"])


def test_shared_and_plain_arguments():
    _, _, Z, mean, *_ = arguments(False)
    check_grads(lambda a, b: rbf(1, a, Z, mean, b, 0.5), (1.2, np.array([0.1, 0.3])), 1, ["rev"])


@both_forms
def test_vmap_of_grad(slab):
    given = arguments(slab)

    def by_mean(mean):
        return jax.grad(loss)([*given[:3], mean, *given[4:]])

    means = np.stack([given[3], given[3] + 0.5])
    for index, mean in enumerate(means):
        batched = [each[index] for each in jax.jit(jax.vmap(by_mean))(means)]
        assert_all_close(batched, by_mean(mean), 1e-13)


def test_float32_is_computed_in_float64():
    given = [each.astype(np.float32) for each in arguments(True)]
    results = statistics(*given)
    assert {each.dtype for each in (*results, *jax.grad(loss)(given))} == {np.dtype(np.float32)}
    assert_all_close(results, [each.astype(np.float32) for each in direct(*given)], 0)


def test_only_the_inputs_are_saved():
    given = arguments(True)
    residuals = jax.tree.leaves(jax.vjp(statistics, *given)[1])
    assert sum(np.size(each) for each in residuals) <= sum(each.size for each in given)


@pytest.mark.parametrize("outer", [jax.jacrev, jax.jacfwd])
def test_second_derivatives_raise(outer):
    variance, lengthscale, *rest = arguments(False)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        outer(jax.grad(lambda x: statistics(variance, x, *rest)[1].sum()))(lengthscale)


def test_bad_arguments_are_named():
    variance, lengthscale, Z, mean, spread, _ = arguments(False)
    with pytest.raises(ValueError, match=r"lengthscale has shape \(3,\)"):
        rbf(variance, np.ones(3), Z, mean, spread)
    with pytest.raises(Exception, match=r"variance\[0, 0\] is -"):
        jax.block_until_ready(rbf(variance, lengthscale, Z, mean, -spread))
