"""Learns the dynamics of a hidden state from noisy observations, through a Gaussian filter.

Each step predicts the next state by moment matching, and corrects it as a Kalman filter does. The
GP's points and targets are parameters, like its kernel. It is factorised once for all the steps.
"""

import argparse

import matplotlib.pyplot as plt
import torch

import psistats as ps
import psistats.torch as pt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=150)
steps = parser.parse_args().steps
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)


def kink(x):
    """The true dynamics, of Ialongo and others (2019)."""
    return 0.8 + (x + 0.2) * (1 - 5 / (1 + torch.exp(-2 * x)))


SEEN_NOISE = 0.3**2
states = [torch.randn(20, 1) / 2]  # Twenty sequences are the rows of each call.
for _ in range(30):
    states.append(kink(states[-1]) + 0.05 * torch.randn(20, 1))
observed = torch.stack(states) + SEEN_NOISE**0.5 * torch.randn(31, 20, 1)

points = torch.linspace(-3.5, 1.5, 15)[:, None].requires_grad_()
targets = torch.zeros(15, 1, requires_grad=True)
logs = torch.tensor([0.0, 0.0, -2.0], requires_grad=True)
optimiser = torch.optim.Adam([points, targets, logs], lr=0.05)


def dynamics():
    variance, lengthscale, noise = logs.exp()
    return ps.Posterior.from_data(ps.RBF(variance, lengthscale), points, targets, noise)


def surprise(gp):
    """Minus the log likelihood of an observation, on average and less a constant."""
    state, total = ps.Gaussian(observed[0], SEEN_NOISE), 0.0
    for seen in observed[1:]:
        mean, variance, _, _ = pt.predict(gp, state)
        spread, miss = variance + SEEN_NOISE, seen - mean
        total = total + (miss**2 / spread + spread.log()).mean() / 2
        state = ps.Gaussian(mean + variance / spread * miss, variance / spread * SEEN_NOISE)
    return total / (len(observed) - 1)


for _ in range(steps):
    optimiser.zero_grad()
    surprise(dynamics()).backward()
    optimiser.step()

with torch.no_grad():
    grid = torch.linspace(-3, 1, 200)[:, None]
    learnt = pt.predict(dynamics(), ps.Gaussian(grid, 0.0)).mean
print(f"Error of the learnt dynamics: {(learnt - kink(grid)).abs().mean():.3f}")
plt.plot(observed[:-1].ravel(), observed[1:].ravel(), "k.", markersize=2, label="observed pairs")
plt.plot(grid, kink(grid), "--", label="true")
plt.plot(grid, learnt, label="learnt")
plt.legend()
plt.savefig("state_space.png")
print("Wrote state_space.png")
