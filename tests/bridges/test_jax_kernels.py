"""Kernels and inputs that hold JAX's tracers, under each of its transforms."""

import os
import subprocess
import sys

import numpy as np
import pytest

import psistats as ps
from tests.bridges import cases
from tests.oracles import assert_all_close

jax = pytest.importorskip("jax", reason="JAX is not installed; .ci/run tests this bridge")
import jax.numpy as jnp  # noqa: E402
from jax.test_util import check_grads  # noqa: E402

import psistats.jax as pj  # noqa: E402

jax.config.update("jax_enable_x64", True)
pytestmark = pytest.mark.filterwarnings("ignore::psistats.ApproximationWarning")


def scalar(function):
    return lambda *given: sum(jnp.sin(each).sum() for each in function(*given))


@pytest.mark.parametrize(("kernel", "form"), cases.EVERY_PAIR)
def test_statistics_and_check_grads(kernel, form):
    function, expected = (cases.everything(module, kernel, form) for module in (pj, ps))
    function = jax.jit(function)
    assert_all_close(function(*cases.arrays()), expected(*cases.arrays()), 1e-14)
    check_grads(function, cases.arrays(), 1, ["rev"], eps=1e-6)


@pytest.mark.parametrize("form", ["gaussian", "one variance", "full", "one covariance"])
def test_predict_and_check_grads(form):
    function, expected = (cases.moments(module, cases.dynamics(), form) for module in (pj, ps))
    assert_all_close(function(*cases.arrays()[5:]), expected(*cases.arrays()[5:]), 1e-13)
    check_grads(jax.jit(function), cases.arrays()[5:], 1, ["rev"])


def test_a_rollout_under_scan():
    gp = cases.dynamics()[0]

    def last(module, scan, *start):
        def step(state, _):
            found = module.predict(gp, ps.FullGaussian(*state), output_covariance=True)
            return (found.mean, found.output_covariance), None

        return scan(step, start, length=3)[0]

    def loop(step, state, length):
        return loop(step, step(state, None)[0], length - 1) if length else (state, None)

    function, given = jax.jit(lambda *start: last(pj, jax.lax.scan, *start)), cases.arrays()[5::3]
    assert_all_close(function(*given), last(ps, loop, *given), 1e-12)
    check_grads(function, given, 1, ["rev"])


@pytest.mark.parametrize("way", ["_in_buffers", "_by_copies"])
@pytest.mark.parametrize(("form", "batched"), [("one variance", (5, 6)), ("full", (3, 8))])
def test_vmap_and_jacrev_equal_loops(way, form, batched, monkeypatch):
    monkeypatch.setattr(pj, "_in_buffers", getattr(pj, way))  # the second serves other platforms
    pj._differentiable.cache_clear()
    function, given = cases.everything(pj, "product", form), cases.arrays()
    axes = [0 if index in batched else None for index in range(len(given))]
    halved = [x if axis is None else x / 2 for x, axis in zip(given, axes, strict=True)]
    stacked = [x if x is y else np.stack([x, y]) for x, y in zip(given, halved, strict=True)]
    gradient = jax.jit(jax.grad(scalar(function), range(len(given))))
    for each in function, gradient:
        expected = map(np.stack, zip(each(*given), each(*halved), strict=True))
        assert_all_close(jax.jit(jax.vmap(each, axes))(*stacked), list(expected), 1e-12)
    psi2 = jax.jit(lambda *given: function(*given)[2])
    jacobians = jax.jit(jax.jacrev(psi2, (1, 5)))(*given)
    expected = jax.grad(lambda *given: psi2(*given)[0, 2], (1, 5))(*given)
    assert_all_close([each[0, 2] for each in jacobians], expected, 1e-12)
    pj._differentiable.cache_clear()


def test_vmap_over_inputs_is_one_call_for_only_what_is_needed(monkeypatch):
    runs, Z = cases.watch_programs(monkeypatch), cases.arrays()[3]

    def total(mean):
        return jnp.sin(pj.psicomputations(ps.RBF(), Z, ps.Gaussian(mean, 0.1)).psi2).sum()

    jax.block_until_ready(jax.vmap(jax.grad(total))(jnp.ones((50, 3, 2))))
    assert runs == [(150, (True, "rows", "rows")), (150, (False, None, "rows"), {"mean"})]


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_the_results_have_the_type_of_the_arrays(transform):
    given = [jnp.asarray(each, jnp.float32) for each in cases.arrays()]
    results = transform(cases.everything(pj, "matern and linear", "full"))(*given)
    assert {each.dtype for each in results} == {np.dtype(np.float32)}


def test_what_is_not_supported_is_named():
    Z, q = cases.arrays()[3], ps.Gaussian([[0.0, 0.0]], 0.1)
    with pytest.raises(TypeError, match=r"being traced by jax.*psistats.jax"):
        jax.grad(lambda length: ps.psi1(ps.RBF(1.0, length), Z, q).sum())(1.0)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jacfwd(lambda length: pj.psi1(ps.RBF(1.0, length), Z, q))(1.0)
    with pytest.raises(TypeError, match="Z is a masked array"):
        pj.psi1(ps.RBF(), np.ma.masked_less(Z, 0), q)


_ON_ONE_CORE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, jax.experimental, numpy as np
from psistats.jax import rbf

Z, mean = np.ones((10, 2)), np.random.default_rng(0).normal(size=(1000, 2))
slope = jax.jit(jax.grad(lambda mean: rbf(1.0, 1.0, Z, mean, 0.1)[2].sum()))
for _ in range(30):
    mean = mean + 1e-3 * slope(mean)
print(np.asarray(jax.pmap(slope)(np.stack([mean] * 4))).shape)
with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
    print(np.asarray(slope(np.float64(mean) * jax.numpy.ones(2))).dtype)
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it needs Linux")
def test_no_deadlock_on_one_core_or_with_more_devices_than_cores():
    variables = {**os.environ, "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    command = [sys.executable, "-W", "error::UserWarning", "-c", _ON_ONE_CORE]
    output = subprocess.check_output(command, env=variables, text=True, timeout=200)
    assert output.splitlines() == ["(4, 1000, 2)", "float64"]
