"""The gradient for a GP's own parameters, through a filter and through a deep GP's layer."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

import psistats as ps
from benchmarks.harness import check_agreement, in_spawned_process, race
from benchmarks.prediction.rollouts import all_pairs

_JITTER = 1e-6


class Filter(NamedTuple):
    """A state with D entries moves by one exact GP for each, and is seen through noise."""

    steps: int = 30
    M: int = 50
    D: int = 2

    def __str__(self) -> str:
        return f"filter, {self.steps} steps, M={self.M}, D={self.D}"

    def draw(self, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
        rng = np.random.default_rng(seed)
        Z = rng.normal(size=(self.M, self.D))
        variances, lengths = rng.uniform(1, 2, self.D), rng.uniform(1, 2, (self.D, self.D))
        parameters = [variances, lengths, Z, np.sin(Z[:, ::-1]), np.array(0.01)]
        return parameters, rng.normal(size=(self.steps, self.D)) / 2


class Layer(NamedTuple):
    """One whitened sparse GP with D outputs, at N rows with independent Gaussian entries."""

    N: int = 256
    M: int = 128
    D: int = 5
    Q: int = 5

    def __str__(self) -> str:
        return f"layer, N={self.N}, M={self.M}, D={self.D}"

    def draw(self, seed: int) -> list[np.ndarray]:
        rng, (N, M, D, Q) = np.random.default_rng(seed), self
        roots = 0.3 * np.eye(M) + 0.02 * np.tril(rng.normal(size=(D, M, M)))
        gp = [np.array(1.3), rng.uniform(1, 2, Q), rng.normal(size=(M, Q)), rng.normal(size=(M, D))]
        return [*gp, roots, rng.normal(size=(N, Q)), rng.uniform(0.01, 0.3, (N, Q))]


def _rbf(variance: Any, lengths: Any, Z: Any) -> Any:
    scaled = Z / lengths[..., None, :]
    halves = -0.5 * (scaled**2).sum(-1)
    exponents = scaled @ scaled.mT + halves[..., None] + halves[..., None, :]
    return variance[..., None, None] * exponents.exp()


def _our_dynamics(variances: Any, lengths: Any, Z: Any, targets: Any, noise: Any) -> Any:
    return [
        ps.Posterior.from_data(ps.RBF(variance, length), Z, column, noise)
        for variance, length, column in zip(variances, lengths, targets.split(1, 1), strict=True)
    ]


def _our_moments(gps: Any, mean: Any, covariance: Any) -> tuple[Any, Any]:
    import psistats.torch

    q = ps.FullGaussian(mean[None], covariance)
    found = psistats.torch.predict(gps, q, output_covariance=True)
    return found.mean[0], found.output_covariance[0]


def _textbook_dynamics(variances: Any, lengths: Any, Z: Any, targets: Any, noise: Any) -> Any:
    """All that does not depend on the state is computed once, as it is for a `Posterior`."""
    import torch

    factors = torch.linalg.cholesky(
        _rbf(variances, lengths, Z) + noise * torch.eye(len(Z), dtype=Z.dtype)
    )
    inverses = torch.cholesky_inverse(factors)
    weights = (inverses @ targets.T[:, :, None])[:, :, 0]
    a, b = torch.triu_indices(len(variances), len(variances))
    pairs = weights[a, :, None] * weights[b, None] - (a == b)[:, None, None] * inverses[a]
    return Z, variances, lengths**-2, weights, pairs.flatten(1)[:, :, None], noise


def _textbook_moments(gps: Any, mean: Any, covariance: Any) -> tuple[Any, Any]:
    means, _, between, _ = all_pairs(gps, mean, covariance, with_input=False)
    return means, between


def _correct(mean: Any, covariance: Any, seen: Any) -> tuple[Any, Any]:
    """Returns the state once it has been seen, and the observation's surprise as the loss."""
    import torch

    spread = covariance + 0.1 * torch.eye(len(mean), dtype=mean.dtype)
    inverse, miss = torch.linalg.inv(spread), seen - mean
    gain = covariance @ inverse
    return (mean + gain @ miss, 0.1 * gain), miss @ inverse @ miss + spread.logdet()


def _textbook_step(gps: Any, state: Any, seen: Any) -> tuple[Any, Any]:
    return _correct(*_textbook_moments(gps, *state), seen)


def filtering(data: Any, is_ours: bool, is_compiled: bool = False) -> Callable[[], Any]:
    import torch

    parameters = [torch.tensor(each.copy(), requires_grad=True) for each in data[0]]
    observed, function = torch.tensor(data[1]), _correct if is_ours else _textbook_step
    start = observed[0], 0.1 * torch.eye(observed.shape[1], dtype=torch.float64)
    function = _compiled(function) if is_compiled else function

    def run() -> Any:
        gps = (_our_dynamics if is_ours else _textbook_dynamics)(*parameters)
        state, total = start, 0.0
        for seen in observed:
            given = _our_moments(gps, *state) if is_ours else (gps, state)
            state, loss = function(*given, seen)
            total = total + loss
        return total.detach(), *torch.autograd.grad(total, parameters)

    return run


def _our_layer(variance: Any, lengths: Any, Z: Any, q_mu: Any, q_sqrt: Any, *rows: Any) -> Any:
    import psistats.torch

    kern = ps.RBF(variance, lengths) + ps.White(_JITTER)
    gp = ps.Posterior.from_variational(kern, Z, q_mu, q_sqrt)
    found = psistats.torch.predict(gp, ps.Gaussian(*rows))
    return found.mean, found.variance


def _textbook_layer(
    variance: Any, lengths: Any, Z: Any, q_mu: Any, q_sqrt: Any, mean: Any, spread: Any
) -> Any:
    """The exponents of all rows' psi2 are one matrix product, over one triangle of the pairs."""
    import torch

    identity = torch.eye(len(Z), dtype=Z.dtype)
    factor = torch.linalg.cholesky(_rbf(variance, lengths, Z) + _JITTER * identity)
    whitener = torch.linalg.solve_triangular(factor, identity, upper=False)
    weights, roots = whitener.T @ q_mu, whitener.T @ q_sqrt
    squares = weights.T[:, :, None] * weights.T[:, None] + roots @ roots.mT - whitener.T @ whitener

    def bumps(centres: Any, squared_lengths: Any) -> Any:
        precisions = 1 / (squared_lengths + spread)
        heights = 0.5 * ((squared_lengths * precisions).log() - mean**2 * precisions).sum(1, True)
        by_centre = torch.cat([centres**2, centres, torch.ones_like(centres[:, :1])], 1)
        return (torch.cat([-0.5 * precisions, mean * precisions, heights], 1) @ by_centre.T).exp()

    i, j = torch.triu_indices(len(Z), len(Z))
    overlaps = (2 - (i == j).double()) * torch.exp(-0.25 * (((Z[i] - Z[j]) / lengths) ** 2).sum(1))
    means = variance * bumps(Z, lengths**2) @ weights
    second = bumps((Z[i] + Z[j]) / 2, lengths**2 / 2) @ (squares[:, i, j] * overlaps).T
    return means, variance + _JITTER + variance**2 * second - means**2


def _layer_by_rows(
    variance: Any, lengths: Any, Z: Any, q_mu: Any, q_sqrt: Any, mean: Any, spread: Any
) -> Any:
    """The formulas as papers print them, with an (N, M, M) array for psi2."""
    import torch

    identity = torch.eye(len(Z), dtype=Z.dtype)
    factor = torch.linalg.cholesky(_rbf(variance, lengths, Z) + _JITTER * identity)
    whitener = torch.linalg.solve_triangular(factor, identity, upper=False)
    weights, roots = whitener.T @ q_mu, whitener.T @ q_sqrt
    squares = weights.T[:, :, None] * weights.T[:, None] + roots @ roots.mT - whitener.T @ whitener
    offsets, ratios = (mean[:, None] - Z) / lengths, (spread / lengths**2)[:, None]
    psi1 = variance * torch.exp(-0.5 * (offsets**2 / (1 + ratios) + ratios.log1p()).sum(2))
    pulled = offsets * ratios / (1 + 2 * ratios)
    own = 0.5 * (offsets * (pulled - offsets) - 0.5 * (2 * ratios).log1p()).sum(2)
    psi2 = torch.exp(pulled @ offsets.mT + own[:, :, None] + own[:, None])
    means, second = psi1 @ weights, psi2.flatten(1) @ squares.flatten(1).T
    return means, variance + _JITTER + variance**2 * second - means**2


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    return torch.compile(function, dynamic=False)


def layer(data: Any, function: Callable[..., Any], is_compiled: bool = False) -> Callable[[], Any]:
    import torch

    tensors = [torch.tensor(each, requires_grad=True) for each in data]
    function = _compiled(function) if is_compiled else function

    def run() -> Any:
        mean, variance = function(*tensors)
        total = (mean**2 / variance + variance.log()).sum()
        return total.detach(), *torch.autograd.grad(total, tensors)

    return run


def learning() -> dict[str, Any]:
    """Page faults would slow the peers' layer up to threefold, so malloc keeps what is freed."""
    return in_spawned_process(_race_all, MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_="4000000000")


def _race_all() -> dict[str, Any]:
    fields = {
        Filter(): {
            "psistats.torch": partial(filtering, is_ours=True),
            "PyTorch": partial(filtering, is_ours=False),
            "PyTorch, compiled": partial(filtering, is_ours=False, is_compiled=True),
        },
        Layer(): {
            "psistats.torch": partial(layer, function=_our_layer),
            "PyTorch": partial(layer, function=_layer_by_rows),
            "PyTorch, compiled": partial(layer, function=_layer_by_rows, is_compiled=True),
            "PyTorch, one triangle": partial(layer, function=_textbook_layer),
            "PyTorch, one triangle, compiled": partial(
                layer, function=_textbook_layer, is_compiled=True
            ),
        },
    }
    results = {}
    for workload, field in fields.items():
        check_agreement(field, workload, 1e-7)
        times: dict[str, Any] = race({name: (side, workload) for name, side in field.items()}, 6)
        for entry in times.values():
            entry["over psistats"] = entry["median"] / times["psistats.torch"]["median"]
        results[str(workload)] = times
    return results
