"""The example's deep GP beside GPyTorch's, which samples its hidden layer, at equal time.

Both have the same layers, start, batches and optimiser, and work in float64. Both are scored by the
mixture over 200 samples of the hidden layer, so only their training differs.
"""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import psistats as ps

_POINTS, _BATCH, _SAMPLES = 64, 256, 200
_SECONDS = 5, 20


def _datasets() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    from sklearn.datasets import make_friedman1

    yield "Friedman", *make_friedman1(3000, 5, noise=0.5, random_state=0)
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (3000, 2))
    yield "disc", X, (np.hypot(*X.T) < 0.7) + 0.05 * rng.normal(size=len(X))


class _Ours:
    def __init__(self, Z: Any) -> None:
        from examples.deep_gp import DeepGP

        self.model = DeepGP(Z)
        self.loss, self.parameters = self.model.loss, self.model.parameters

    def components(self, X: Any) -> tuple[Any, Any]:
        """The means and variances (samples, N) of y."""
        import torch

        hidden = self.model.hidden(ps.Gaussian(X, 0.0))
        draws = np.random.default_rng(0).normal(
            hidden.mean, hidden.variance**0.5, (_SAMPLES, *X.shape)
        )
        f = self.model.last(ps.Gaussian(draws.reshape(-1, X.shape[1]), 0.0))
        mean, variance = (torch.tensor(each).reshape(_SAMPLES, -1) for each in (f.mean, f.variance))
        return mean, variance + self.model.log_noise.exp()


class _Sampled:
    def __init__(self, Z: Any, samples: int) -> None:
        import gpytorch
        import torch
        from gpytorch.models import deep_gps

        count, columns = Z.shape

        class Layer(deep_gps.DeepGPLayer):
            def __init__(self, outputs: int | None) -> None:
                batch = torch.Size([outputs] if outputs else [])
                q_u = gpytorch.variational.CholeskyVariationalDistribution(count, batch)
                q_u.chol_variational_covar.data *= 0.1 if outputs else 1
                strategy = gpytorch.variational.VariationalStrategy(self, Z.clone(), q_u)
                strategy.variational_params_initialized.fill_(1)
                super().__init__(strategy, columns, outputs)
                rbf = gpytorch.kernels.RBFKernel(columns).initialize(lengthscale=columns**0.5)
                self.kernel = gpytorch.kernels.ScaleKernel(rbf)
                self.kernel.outputscale = math.exp(-2) if outputs else 1.0

            def forward(self, x: Any) -> Any:
                mean = (
                    x.new_zeros(x.shape[:-1]) if not self.output_dims else x.diagonal(0, -3, -1).mT
                )
                return gpytorch.distributions.MultivariateNormal(mean, self.kernel(x))

        class Model(deep_gps.DeepGP):
            def __init__(self) -> None:
                super().__init__()
                self.hidden, self.last = Layer(columns), Layer(None)
                self.likelihood = gpytorch.likelihoods.GaussianLikelihood().initialize(noise=0.135)

            def forward(self, x: Any) -> Any:
                return self.last(self.hidden(x))

        self.model, self.samples = Model().double(), samples
        self.parameters = self.model.parameters

    def loss(self, X: Any, y: Any, rows: int) -> Any:
        import gpytorch

        with gpytorch.settings.num_likelihood_samples(self.samples):
            fit = self.model.likelihood.expected_log_prob(y[:, 0], self.model(X)).mean()
        return self.model.variational_strategy.kl_divergence() / rows - fit

    def components(self, X: Any) -> tuple[Any, Any]:
        import gpytorch

        with gpytorch.settings.num_likelihood_samples(_SAMPLES):
            f = self.model(X)
            return f.mean, f.variance + self.model.likelihood.noise


def _train(side: Any, X: Any, y: Any, held: int = 500) -> Iterator[tuple[int, dict[str, float]]]:
    """Yields the scores on the last rows at each of `_SECONDS`. The rate falls tenfold in all."""
    import torch

    optimiser, spent, steps = torch.optim.Adam(side.parameters()), 0.0, 0
    for seconds in _SECONDS:
        while spent < seconds:
            began, batch = time.perf_counter(), torch.randint(len(X) - held, (_BATCH,))
            optimiser.param_groups[0]["lr"] = 0.03 * 0.1 ** (spent / _SECONDS[-1])
            optimiser.zero_grad()
            side.loss(X[batch], y[batch], len(X) - held).backward()
            optimiser.step()
            spent, steps = spent + time.perf_counter() - began, steps + 1
        with torch.no_grad():
            parts = zip(*map(side.components, X[-held:].split(50)), strict=True)
            means, variances = (torch.cat(each, 1) for each in parts)
        densities = torch.distributions.Normal(means, variances.sqrt()).log_prob(y[-held:, 0])
        yield (
            seconds,
            {
                "steps": steps,
                "error": (means.mean(0) - y[-held:, 0]).square().mean().sqrt().item(),
                "log density": densities.logsumexp(0).mean().item() - math.log(_SAMPLES),
            },
        )


def at_equal_time() -> dict[str, Any]:
    import torch

    results: dict[str, Any] = {}
    for name, *arrays in _datasets():
        X, y = (
            torch.tensor((each - each.mean(0)) / each.std(0)).reshape(3000, -1) for each in arrays
        )
        for label, samples in (
            ("psistats", 0),
            ("GPyTorch, 1 sample", 1),
            ("GPyTorch, 10 samples", 10),
        ):
            torch.manual_seed(0)
            side = _Sampled(X[:_POINTS], samples) if samples else _Ours(X[:_POINTS])
            for seconds, scores in _train(side, X, y):
                results.setdefault(f"{name}, {seconds} s", {})[label] = scores
    return results
