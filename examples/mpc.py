"""Model predictive control of a cart with a GP for its friction, under a limit on its speed.

The limit must hold with a chance of 97.7%, which is two standard deviations. SciPy's trust-constr
gets exact gradients and Jacobians, and Hessians by differences of them.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.optimize import Bounds, NonlinearConstraint, minimize
from scipy.stats import norm

import psistats as ps
import psistats.torch as pt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=15)
steps = parser.parse_args().steps
torch.set_default_dtype(torch.float64)
HORIZON, SECONDS, GOAL, LIMIT, NOISE = 4, 0.3, 2.5, 1.0, 0.02**2
rng = np.random.default_rng(0)


def true_change(speed, force):
    return SECONDS * (2 * force - np.tanh(3 * speed)) + NOISE**0.5 * rng.normal(size=speed.shape)


X = rng.uniform(-1, 1, (12, 2))  # speeds and forces
gp = ps.Posterior.from_data(ps.RBF(1.0, [0.8, 4]), X, true_change(X[:, :1], X[:, 1:]), NOISE)


def forecast(forces, position, speed):
    """The expected cost, and then the speed plus two deviations at each step."""
    mean, variance, cost, margins = torch.tensor(speed), torch.tensor(0.0), 0.0, []
    for force in forces:
        q = ps.Gaussian([[mean, force]], [variance, 0.0])
        change = pt.predict(gp, q, input_output_covariance=True)
        mean = mean + change.mean[0, 0]
        variance = variance + change.variance[0, 0] + 2 * change.input_output_covariance[0, 0, 0]
        position = position + SECONDS * mean
        cost = cost + (position - GOAL) ** 2 + 0.1 * (force**2 + mean**2 + variance)
        margins.append(mean + 2 * variance.sqrt())
    return torch.stack([cost, *margins])


def plan(start, *state):
    def values(forces):
        return forecast(torch.tensor(forces), *state).numpy()

    def gradient(forces, weights):
        given = torch.tensor(forces, requires_grad=True)
        return torch.autograd.grad(forecast(given, *state), given, torch.tensor(weights))[0].numpy()

    def jacobian(forces):
        return torch.func.jacrev(forecast)(torch.tensor(forces), *state).numpy()

    def hessian(forces, weights, step=1e-6):
        """That of the weighted sum of the values, from one gradient for each force."""
        moved = [gradient(forces + step * unit, weights) for unit in np.eye(len(forces))]
        square = (np.array(moved) - gradient(forces, weights)) / step
        return (square + square.T) / 2

    of_cost = np.eye(1 + HORIZON)[0]
    limit = NonlinearConstraint(
        lambda forces: values(forces)[1:],
        -np.inf,
        LIMIT,
        jac=lambda forces: jacobian(forces)[1:],
        hess=lambda forces, multipliers: hessian(forces, np.append(0, multipliers)),
    )
    return minimize(
        lambda forces: values(forces)[0],
        start,
        method="trust-constr",
        jac=lambda forces: gradient(forces, of_cost),
        hess=lambda forces: hessian(forces, of_cost),
        bounds=Bounds(-1, 1),
        constraints=limit,
        tol=1e-3,
    ).x


position, speed, forces, speeds = 0.0, 0.0, np.zeros(HORIZON), [0.0]
for step in range(1, steps + 1):
    forces = plan(forces, position, speed)
    x = np.array([[speed, forces[0]]])
    expected = ps.predict(gp, ps.Gaussian(x, 0.0))
    chance = norm.sf(LIMIT, speed + expected.mean.item(), expected.variance.item() ** 0.5)
    change = true_change(x[:, :1], x[:, 1:])
    gp = gp.with_data(x, change)  # It learns from every step.
    speed += change.item()
    position += SECONDS * speed
    speeds.append(speed)
    print(f"Step {step}: position {position:.2f}, chance of the limit {chance:.1%}")

plt.plot(speeds, "o-")
plt.axhline(LIMIT, color="k", linestyle="--")
plt.xlabel("step")
plt.ylabel("speed")
plt.savefig("mpc.png")
print("Wrote mpc.png")
