"""A Bayesian GPLVM on scikit-learn's digits, trained with JAX's Adam."""

import argparse

import jax
import jax.numpy as jnp
from jax.example_libraries.optimizers import adam
from sklearn.datasets import load_digits

from psistats.jax import rbf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
steps = parser.parse_args().steps

jax.config.update("jax_enable_x64", True)
Y = jnp.asarray(load_digits().data) / 16
Y -= Y.mean(axis=0)
(N, D), M, Q = Y.shape, 40, 6


def bound(mean, Z, logs):
    """The collapsed bound of Titsias and Lawrence (2010), less a constant."""
    variance, lengthscale, spread, noise = map(jnp.exp, logs)
    psi0, psi1, psi2 = rbf(variance, lengthscale, Z, mean, spread)
    gaps = (Z[:, None] - Z) / lengthscale
    Kuu = variance * jnp.exp(-jnp.sum(gaps**2, -1) / 2) + 1e-6 * jnp.eye(M)
    joint, projected = Kuu + psi2 / noise, psi1.T @ Y / noise
    fit = jnp.sum(projected * jnp.linalg.solve(joint, projected)) - jnp.sum(Y**2) / noise
    unexplained = (psi0.sum() - jnp.linalg.solve(Kuu, psi2).trace()) / noise
    complexity = N * jnp.log(noise) + jnp.linalg.slogdet(joint)[1] - jnp.linalg.slogdet(Kuu)[1]
    divergence = jnp.sum(mean**2 + spread - jnp.log(spread) - 1)
    return (fit - D * (unexplained + complexity) - divergence) / 2


start, update, parameters = adam(0.03)


@jax.jit
def advance(step, state):
    loss, gradients = jax.value_and_grad(lambda each: -bound(*each))(parameters(state))
    return -loss, update(step, gradients, state)


scores = jnp.linalg.svd(Y, full_matrices=False)[0][:, :Q] * N**0.5
inducing = jax.random.permutation(jax.random.key(0), scores)[:M]
positives = [0.1, jnp.full(Q, 2.0), jnp.full((N, Q), 0.1), 0.02]
state = start((scores, inducing, [jnp.log(each) for each in positives]))
for step in range(steps + 1):
    value, state = advance(step, state)
    if step % 50 == 0 or step == steps:
        print(f"step {step:4d}  bound {value:.0f}")
