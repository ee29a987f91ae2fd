"""A deep GP of two layers, trained without sampling.

With a Gaussian likelihood the bound needs only the mean and variance of the second layer's output.
The first layer's output is Gaussian, so `predict` gives them exactly.
"""

import argparse
import math

import torch
from torch import nn

import psistats as ps
import psistats.torch as pt


class Layer(nn.Module):
    """A whitened sparse GP. A hidden layer adds its input, so that it starts as the identity."""

    def __init__(self, Z, outputs, is_hidden):
        super().__init__()
        count, columns = Z.shape
        self.Z = nn.Parameter(Z.clone())
        self.log_variance = nn.Parameter(Z.new_tensor(-2.0 if is_hidden else 0.0))
        self.log_lengthscale = nn.Parameter(Z.new_full((columns,), math.log(columns) / 2))
        self.q_mu = nn.Parameter(Z.new_zeros(count, outputs))
        identity = torch.eye(count, dtype=Z.dtype).repeat(outputs, 1, 1)
        self.q_sqrt = nn.Parameter(identity * (0.1 if is_hidden else 1.0))
        self.mean = (torch.eye(columns, outputs), 0.0) if is_hidden else None

    def forward(self, q):
        kern = ps.RBF(self.log_variance.exp(), self.log_lengthscale.exp()) + ps.White(1e-6)
        gp = ps.Posterior.from_variational(
            kern, self.Z, self.q_mu, self.q_sqrt.tril(), mean=self.mean
        )
        found = pt.predict(gp, q)
        return ps.Gaussian(found.mean, found.variance)

    def divergence(self):
        squares = self.q_mu.square().sum() + self.q_sqrt.tril().square().sum() - self.q_mu.numel()
        return squares / 2 - self.q_sqrt.diagonal(0, 1, 2).abs().log().sum()


class DeepGP(nn.Module):
    def __init__(self, Z):
        super().__init__()
        self.hidden, self.last = Layer(Z, Z.shape[1], True), Layer(Z, 1, False)
        self.log_noise = nn.Parameter(Z.new_tensor(-2.0))

    def forward(self, X):
        """The mean and variance of f, each (N, 1)."""
        f = self.last(self.hidden(ps.Gaussian(X, 0.0)))
        return torch.as_tensor(f.mean), torch.as_tensor(f.variance)

    def loss(self, X, y, rows):
        """Minus the bound for each row, from a batch out of so many ``rows``."""
        mean, variance = self(X)
        misfit = ((y - mean).square() + variance).mean() / self.log_noise.exp()
        divergence = self.hidden.divergence() + self.last.divergence()
        return (misfit + self.log_noise + math.log(2 * math.pi)) / 2 + divergence / rows


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    X = torch.rand(300, 1, dtype=torch.float64) * 4 - 2
    y = X.sign() + 0.05 * torch.randn_like(X)  # A step is hard for any one stationary kernel.
    model = DeepGP(torch.linspace(-2, 2, 20, dtype=torch.float64)[:, None])
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(steps):
        optimiser.zero_grad()
        model.loss(X, y, len(X)).backward()
        optimiser.step()

    with torch.no_grad():
        grid = torch.linspace(-2, 2, 400, dtype=torch.float64)[:, None]
        mean, variance = model(grid)
        band = 2 * (variance + model.log_noise.exp()).sqrt()
    print(f"Test error {(mean - grid.sign()).abs().mean():.3f}")
    plt.fill_between(grid[:, 0], (mean - band)[:, 0], (mean + band)[:, 0], alpha=0.3)
    plt.plot(X, y, "k.", grid, mean, markersize=3)
    plt.savefig("deep_gp.png")
    print("Wrote deep_gp.png")
