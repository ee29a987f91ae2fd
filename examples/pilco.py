"""Learns to swing a pendulum up from a few seconds of experience, as PILCO does.

The motor is too weak to lift the pendulum directly. Each round fits a GP to the dynamics, predicts
the whole swing as a sequence of Gaussians, and improves the policy by the gradient of its cost.
"""

import argparse
import math

import numpy as np
import torch
from matplotlib.figure import Figure

import psistats as ps
import psistats.torch as pt
from psistats.models import SparseGPRegression

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--evaluations", type=int, default=60, help="of the cost, in each round")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--plot", default="pilco.png")
arguments = parser.parse_args()

STEPS, SECONDS, MOST_TORQUE, START_SPREAD, CENTRES = 30, 0.1, 2.5, 0.05, 12
# A step's variables. The angle is 0 when the pendulum hangs, and the torque is a sine of `push`.
ANGLE, SPEED, SINE, COSINE, PUSH, TORQUE = range(6)

torch.set_default_dtype(torch.float64)
torch.set_num_threads(1)
torch.manual_seed(arguments.seed)
rng = np.random.default_rng(arguments.seed)

# The policy is a network of RBFs on the speed, the sine and the cosine.
centres = (torch.randn(CENTRES, 4) * torch.tensor([0, 3, 0.7, 0.7])).requires_grad_()
log_widths = torch.tensor([3.0, 1.0, 1.0]).log().requires_grad_()
gains = (0.1 * torch.randn(CENTRES)).requires_grad_()


def basis():
    return ps.RBF(1.0, log_widths.exp(), active_dims=[SPEED, SINE, COSINE])


def try_out(is_random):
    """Runs the true pendulum. Returns each step's variables, and the change in the state."""
    (angle, speed), rows, changes = START_SPREAD * rng.normal(size=2), [], []
    for _ in range(STEPS):
        seen = [angle, speed, math.sin(angle), math.cos(angle)]
        with torch.no_grad():
            push = (basis().K([seen], centres.detach()) @ gains.numpy()).item()
        push = rng.uniform(-2, 2) if is_random else push
        rows.append([*seen, push, math.sin(push)])
        for _ in range(100):
            torque = MOST_TORQUE * math.sin(push) - 4.9 * math.sin(angle) - 0.01 * speed
            speed += 3 * torque * SECONDS / 100
            angle += speed * SECONDS / 100
        changes.append([angle - seen[ANGLE], speed - seen[SPEED]] + 0.01 * rng.normal(size=2))
    return np.array(rows), np.array(changes)


def fit_dynamics(rows, changes):
    """A GP for each output, with its own lengthscales."""
    kernel = ps.RBF(1.0, [10.0, 2.0, 2.0, 4.0], active_dims=[SPEED, SINE, COSINE, TORQUE])
    gps = [SparseGPRegression(rows, y, kernel, num_inducing=30, seed=0) for y in changes.T]
    for gp in gps:
        gp.optimize("lbfgsb", max_iters=150)
    return gps


def joined(mean, covariance, new_mean, new_covariance, across):
    top, bottom = torch.cat([covariance, across], 1), torch.cat([across.T, new_covariance], 1)
    return torch.cat([mean, new_mean]), torch.cat([top, bottom])


def with_sines(mean, covariance, column, phases):
    """Appends sin(x[column] + phase) for each phase."""
    angles, variance = mean[column] + torch.tensor(phases), covariance[column, column]
    decay = torch.exp(-variance)
    apart, together = torch.cos(angles[:, None] - angles), torch.cos(angles[:, None] + angles)
    among = (1 - decay) * (apart + decay * together) / 2
    across = covariance[:, column, None] * decay.sqrt() * angles.cos()
    return joined(mean, covariance, decay.sqrt() * angles.sin(), among, across)


def with_push(mean, covariance):
    """Appends the policy's output, whose moments are psi-statistics."""
    q, kern = ps.FullGaussian(mean[None], covariance), basis()
    _, psi1, psi2 = pt.psicomputations(kern, centres, q)
    push = psi1 @ gains
    times_inputs = pt.cross_psi2(ps.Linear(), torch.eye(4), kern, centres, q) @ gains
    variance = gains @ psi2 @ gains - push**2
    return joined(mean, covariance, push, variance[None], (times_inputs - mean * push)[:, None])


def imagine(gps):
    """The means and covariances of each step's variables, under the present policy."""
    mean, covariance, steps = torch.zeros(2), START_SPREAD**2 * torch.eye(2), []
    for _ in range(STEPS):
        mean, covariance = with_sines(mean, covariance, ANGLE, [0, math.pi / 2])
        mean, covariance = with_sines(*with_push(mean, covariance), PUSH, [0.0])
        steps.append((mean, covariance))
        q = ps.FullGaussian(mean[None], covariance)
        change = pt.predict(gps, q, output_covariance=True, input_output_covariance=True)
        across = change.input_output_covariance[0, :2]
        mean = mean[:2] + change.mean[0]
        covariance = covariance[:2, :2] + across + across.T + change.output_covariance[0]
    return [torch.stack(each) for each in zip(*steps, strict=True)]


def expected_cost(means, covariances):
    """0 with the tip at the top, and 1 far from it. Its expectation is a psi1 too."""
    nearness, top = ps.RBF(1.0, 0.7, active_dims=[SINE, COSINE]), [[0, 0, 0, -1, 0, 0]]
    return 1 - pt.psi1(nearness, top, ps.FullGaussian(means, covariances)).mean()


def improve_policy(gps):
    optimizer = torch.optim.LBFGS(
        [centres, log_widths, gains],
        max_iter=arguments.evaluations,
        max_eval=arguments.evaluations,
        line_search_fn="strong_wolfe",
    )

    def closure():
        optimizer.zero_grad()
        cost = expected_cost(*imagine(gps))
        cost.backward()
        return cost

    optimizer.step(closure)


trials = [try_out(is_random=True)]
for number in range(1, arguments.rounds + 1):
    gps = fit_dynamics(*map(np.concatenate, zip(*trials, strict=True)))
    improve_policy(gps)
    trials.append(try_out(is_random=False))
    with torch.no_grad():
        means, covariances = imagine(gps)
    expected, found = (
        expected_cost(means, covariances),
        expected_cost(trials[-1][0], np.zeros((6, 6))),
    )
    print(f"Round {number}: expected cost {expected:.2f}, true cost {found:.2f}", flush=True)

times, figure = SECONDS * np.arange(STEPS), Figure(figsize=(8, 4), layout="constrained")
axes, band = figure.subplots(), 2 * covariances[:, ANGLE, ANGLE].sqrt()
for number, (rows, _) in enumerate(trials):
    axes.plot(times, rows[:, ANGLE], label=f"round {number}" if number else "random torques")
axes.fill_between(
    times, means[:, ANGLE] - band, means[:, ANGLE] + band, alpha=0.3, label="predicted"
)
axes.set_yticks([-math.pi, 0, math.pi], ["upright", "hanging", "upright"])
axes.set(xlabel="seconds", ylabel="angle", ylim=(-5, 5))
figure.legend(loc="outside right center")
figure.savefig(arguments.plot, dpi=120)
degrees = math.degrees(math.acos(-trials[-1][0][-5:, COSINE].max()))
print(f"It ends within {degrees:.0f} degrees of upright. Saved the swings to {arguments.plot}")
