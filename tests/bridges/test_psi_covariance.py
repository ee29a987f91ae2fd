"""`psi_covariance` in the frameworks."""

import importlib

import numpy as np
import pytest

import psistats as ps
from psistats.rows import Form
from tests.cases import random_rows
from tests.long_double import covariance_and_gradients
from tests.oracles import assert_close


def objective(module, upstream, weights, per_row):
    def function(length, Z, *arrays):
        kind = ps.SpikeAndSlab if len(arrays) == 3 else ps.Gaussian
        q = ps.FullGaussian(*arrays) if arrays[1].ndim == 3 else kind(*arrays)
        kern = ps.RBF(1.3, length) + ps.Linear(0.2)
        return (
            module.psi_covariance(kern, Z, q, per_row=per_row, weights=weights) * upstream
        ).sum()

    return function


def by_torch(upstream, weights, per_row, arrays):
    torch = pytest.importorskip("torch")
    module, tensors = importlib.import_module("psistats.torch"), tuple(map(torch.tensor, arrays))
    function = objective(module, torch.tensor(upstream), torch.tensor(weights), per_row)
    found, value = torch.func.grad_and_value(function, tuple(range(len(arrays))))(*tensors)
    batch = torch.func.vmap(function, (None, None, *[0] * (len(arrays) - 2)))
    assert_close(
        batch(*tensors[:2], *(torch.stack([x, x]) for x in tensors[2:])), [value] * 2, 1e-12
    )
    return value, found


def by_jax(upstream, weights, per_row, arrays):
    jax = pytest.importorskip("jax")
    jax.config.update("jax_enable_x64", True)
    function = objective(importlib.import_module("psistats.jax"), upstream, weights, per_row)
    return jax.jit(jax.value_and_grad(function, tuple(range(len(arrays)))))(*arrays)


@pytest.mark.parametrize("run", [by_torch, by_jax])
@pytest.mark.parametrize(("form", "per_row"), list(zip(Form, [False, True, False], strict=True)))
def test_values_and_gradients_at_tiny_variances(run, form, per_row):
    rng, length = np.random.default_rng(0), np.array([0.9, 1.4])
    rows, Z = random_rows(form, 3, 2, rng), rng.normal(size=(4, 2))
    rows.variance[...] *= 1e-11
    upstream, weights = rng.normal(size=(4, 4)), rng.uniform(1, 2, 3)
    value, (dlength, *others) = run(
        upstream, weights, per_row, [length, Z, *rows.arrays().values()]
    )
    kern, by_row = ps.RBF(1.3, length) + ps.Linear(0.2), weights[:, None, None] * upstream
    covariances, expected = covariance_and_gradients(kern, Z, rows, by_row, 3)
    assert_close(value, np.vdot(covariances, by_row), 1e-10)
    assert_close(dlength, expected.pop("theta")[1:3], 1e-10)
    for found, (name, gradient) in zip(others, expected.items(), strict=True):
        assert_close(found, gradient, 1e-10, name)
