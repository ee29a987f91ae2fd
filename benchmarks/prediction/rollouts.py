"""Thirty steps of moment matching under a linear policy, with the gradient of their cost."""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np

import psistats as ps
from benchmarks.harness import check_agreement, race
from benchmarks.prediction.moments import ALL, Step, arrays_of, gps_of, textbook

_STEPS, _SECONDS = 30, 0.1


def _advance(xp: Any, moments: Callable[..., Any], gain: Any, state: Any) -> tuple[Any, Any]:
    """The next state and its cost. The GPs take the state and one action, and give its slope."""
    mean, covariance = state
    spread = xp.concatenate([xp.eye(len(mean), dtype=mean.dtype), gain[None]])
    change, _, between, across = moments(spread @ mean, spread @ covariance @ spread.T)
    across = across[: len(mean)]
    mean = mean + _SECONDS * change
    covariance = covariance + _SECONDS * (across + across.T) + _SECONDS**2 * between
    return (mean, covariance), mean @ mean + covariance.trace()


def _through(module: Any, step: Step, mean: Any, covariance: Any) -> list[Any]:
    found = module.predict(gps_of(step), ps.FullGaussian(mean[None], covariance), **ALL)
    return [each[0] for each in found]


def all_pairs(gps: Any, mean: Any, covariance: Any, with_input: bool = True) -> tuple[Any, ...]:
    """`textbook` in PyTorch, with one triangle of outputs as a batch, for fewer operations."""
    import torch

    Z, variances, precisions, weights, inverses, noise = gps
    offsets, identity = Z - mean, torch.eye(len(mean), dtype=mean.dtype)
    widened = covariance * precisions[:, None] + identity
    tilts = offsets @ (precisions[:, :, None] * torch.linalg.inv(widened))
    terms = weights * torch.exp(-0.5 * (tilts * offsets).sum(2))
    terms = terms * (variances / torch.linalg.det(widened).sqrt())[:, None]
    means = terms.sum(1)
    crosses = covariance @ (terms[:, None] @ tilts)[:, 0].T if with_input else None
    scaled = offsets * precisions[:, None]
    logs = variances.log()[:, None] - 0.5 * (scaled * offsets).sum(2)
    a, b = torch.triu_indices(len(variances), len(variances))
    widened = covariance * (precisions[a] + precisions[b])[:, None] + identity
    shrunk = torch.linalg.inv(widened) @ covariance
    left, right = scaled[a] @ shrunk, scaled[b] @ shrunk
    down = logs[a] + 0.5 * (left * scaled[a]).sum(2)
    across = logs[b] + 0.5 * (right * scaled[b]).sum(2)
    ones = torch.ones_like(down)[:, :, None]
    psi2 = torch.exp(
        torch.cat([left, down[:, :, None], ones], 2)
        @ torch.cat([scaled[b], ones, across[:, :, None]], 2).mT
    )
    totals = (psi2.flatten(1)[:, None] @ inverses)[:, 0, 0] / torch.linalg.det(widened).sqrt()
    upper = means.new_zeros(len(means), len(means)).index_put((a, b), totals - means[a] * means[b])
    between = upper + upper.triu(1).T + torch.diag(variances + noise)
    return means, between.diagonal(), between, crosses


def _torch_as_numpy() -> Any:
    """What `textbook` needs of an array library."""
    import torch

    def array(items: Any) -> Any:
        return torch.stack([array(each) for each in items]) if type(items) is list else items

    same = {name: getattr(torch, name) for name in ["exp", "log", "sqrt", "sum", "stack", "linalg"]}
    eye = partial(torch.eye, dtype=torch.float64)
    return SimpleNamespace(array=array, eye=eye, vdot=torch.tensordot, **same)


@cache
def _torch_step(step: Step, way: str) -> Callable[..., Any]:
    import torch

    import psistats.torch

    if way == "psistats":
        return partial(_advance, torch, partial(_through, psistats.torch, step))
    gps = [torch.tensor(np.array(each)) for each in arrays_of(step)]
    if way == "by pairs":
        return partial(_advance, torch, partial(textbook, _torch_as_numpy(), gps))
    a, b = torch.triu_indices(step.D, step.D)
    pairs = gps[3][a, :, None] * gps[3][b, None] - (a == b)[:, None, None] * gps[4][a]
    gps[4] = pairs.flatten(1)[:, :, None]  # all that multiplies psi2, made once
    advance = partial(_advance, torch, partial(all_pairs, gps))
    return torch.compile(advance, dynamic=False) if way == "compiled" else advance


def in_torch(data: Any, way: str) -> Callable[[], Any]:
    import torch

    step, mean, covariance = data
    advance, gain = _torch_step(step, way), torch.tensor(mean[1:], requires_grad=True)
    start = torch.tensor(mean[:-1]), torch.tensor(covariance[1:, 1:])

    def run() -> Any:
        state, total = start, 0.0
        for _ in range(_STEPS):
            state, cost = advance(gain, state)
            total = total + cost
        return total.detach(), *torch.autograd.grad(total, gain)

    return run


@cache
def _jitted(step: Step, way: str) -> Callable[..., Any]:
    import jax

    import psistats.jax

    jax.config.update("jax_enable_x64", True)
    moments = partial(textbook, jax.numpy, jax.tree.map(jax.numpy.asarray, arrays_of(step)))
    if way == "psistats":
        moments = partial(_through, psistats.jax, step)
    elif way == "recomputed":
        moments = jax.checkpoint(moments)

    def total(gain: Any, start: Any) -> Any:
        advance = partial(_advance, jax.numpy, moments, gain)
        return jax.lax.scan(lambda state, _: advance(state), start, length=_STEPS)[1].sum()

    return jax.jit(jax.value_and_grad(total))


def in_jax(data: Any, way: str) -> Callable[[], Any]:
    import jax

    step, mean, covariance = data
    function = _jitted(step, way)
    given = jax.device_put((mean[1:], (mean[:-1], covariance[1:, 1:])))
    return lambda: jax.block_until_ready(function(*given))


def rollouts() -> dict[str, Any]:
    field = {
        "psistats.torch": partial(in_torch, way="psistats"),
        "PyTorch, pair by pair": partial(in_torch, way="by pairs"),
        "PyTorch": partial(in_torch, way="eager"),
        "PyTorch, compiled": partial(in_torch, way="compiled"),
        "psistats.jax": partial(in_jax, way="psistats"),
        "JAX": partial(in_jax, way="stored"),
        "JAX, recomputed": partial(in_jax, way="recomputed"),
    }
    results = {}
    for step in Step(100, 4), Step(300, 4):
        check_agreement(field, step, 1e-7)  # the peers' explicit inverses lose the rest
        times: dict[str, Any] = race({name: (side, step) for name, side in field.items()}, 6, 0.5)
        for name, entry in times.items():
            ours = "psistats.jax" if "jax" in name.lower() else "psistats.torch"
            entry["over psistats"] = entry["median"] / times[ours]["median"]
        results[str(step)] = times
    return results
