"""A Bayesian GPLVM on scikit-learn's digits, trained with PyTorch's Adam."""

import argparse

import torch
from sklearn.datasets import load_digits

from psistats.torch import rbf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
steps = parser.parse_args().steps

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
Y = torch.tensor(load_digits().data) / 16
Y -= Y.mean(dim=0)
(N, D), M, Q = Y.shape, 40, 6

mean = torch.linalg.svd(Y, full_matrices=False).U[:, :Q] * N**0.5
Z = mean[torch.randperm(N)[:M]]
logs = [
    torch.full(shape, start).log()
    for shape, start in (((), 0.1), ((Q,), 2.0), ((N, Q), 0.1), ((), 0.02))
]
optimiser = torch.optim.Adam([each.requires_grad_() for each in (mean, Z, *logs)], lr=0.03)


def bound():
    """The collapsed bound of Titsias and Lawrence (2010), less a constant."""
    variance, lengthscale, spread, noise = (each.exp() for each in logs)
    psi0, psi1, psi2 = rbf(variance, lengthscale, Z, mean, spread)
    gaps = (Z[:, None] - Z) / lengthscale
    Kuu = variance * torch.exp(-gaps.square().sum(-1) / 2) + 1e-6 * torch.eye(M)
    joint, projected = Kuu + psi2 / noise, psi1.T @ Y / noise
    fit = (projected * torch.linalg.solve(joint, projected)).sum() - Y.square().sum() / noise
    unexplained = (psi0.sum() - torch.linalg.solve(Kuu, psi2).trace()) / noise
    complexity = N * noise.log() + joint.logdet() - Kuu.logdet()
    divergence = (mean.square() + spread - spread.log() - 1).sum()
    return (fit - D * (unexplained + complexity) - divergence) / 2


for step in range(steps + 1):
    optimiser.zero_grad()
    loss = -bound()
    loss.backward()
    optimiser.step()
    if step % 50 == 0 or step == steps:
        print(f"step {step:4d}  bound {-loss.item():.0f}")
