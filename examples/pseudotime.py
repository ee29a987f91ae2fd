"""Orders simulated cells in time, through a batch effect and the cell cycle.

Each cell has a true age, of which only the day of capture is known, and a phase of the cycle, of
which two marker genes give a rough idea. Both serve as priors on the latent points.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import spearmanr

import psistats as ps
from psistats.models import BayesianGPLVM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=100)
parser.add_argument("--plot", default="pseudotime.png")
arguments = parser.parse_args()

CELLS, GENES = 400, 30
rng = np.random.default_rng(0)
day, batch = rng.integers(4, size=CELLS), rng.integers(2, size=CELLS)
age, phase = rng.normal(day, 0.6), rng.uniform(-np.pi, np.pi, CELLS)
noise = rng.uniform(0.15, 0.6, GENES) ** 2
Y = np.tanh(rng.normal(0, 1.5, GENES) * (age[:, None] - rng.uniform(0, 3, GENES)))
Y += rng.uniform(0, 0.7, GENES) * np.cos(phase[:, None] - rng.uniform(-np.pi, np.pi, GENES))
Y += np.outer(batch, rng.normal(size=GENES)) + rng.normal(0, np.sqrt(noise), Y.shape)
markers = rng.normal([np.sin(phase), np.cos(phase)], 0.5)
rough_phase = np.arctan2(*markers)

# The kernel sees the columns age, phase and batch, in that order.
kernel = (
    ps.RBF(active_dims=[0])
    + ps.StdPeriodic(0.3, period=2 * np.pi, active_dims=[1])
    + ps.Linear(active_dims=[2])
    + ps.Bias()
)
model = BayesianGPLVM(
    Y,
    input_dim=2,
    num_inducing=25,
    kernel=kernel,
    X_prior=ps.Gaussian(np.c_[day, rough_phase], [0.6**2, 0.7**2]),
    covariates=batch,
    per_column_noise=True,
    center=True,
    seed=0,
)
model.kern.stdperiodic.period.fix()
model.optimize(max_iters=arguments.iterations, messages=True)
pseudotime, found_phase = model.X.mean.values.T
found_noise = model.likelihood.variance.values


def phase_error(estimate):
    return np.median(np.abs(np.angle(np.exp(1j * (estimate - phase)))))


correlations = [spearmanr(each, age)[0] for each in (day, pseudotime)]
print("Rank correlation with age: day {:.3f}, pseudotime {:.3f}".format(*correlations))
print(f"Median error in phase: markers {phase_error(rough_phase):.2f}", end=", ")
print(f"model {phase_error(found_phase):.2f}")
print(f"Correlation of pseudotime with batch: {np.corrcoef(pseudotime, batch)[0, 1]:.2f}")

figure = Figure(figsize=(12, 4), layout="constrained")
ages, phases, noises = figure.subplots(1, 3)
ages.scatter(age, pseudotime, s=8, c=day)
ages.set(xlabel="true age", ylabel="pseudotime", title="Colour: day of capture")
phases.scatter(phase, np.angle(np.exp(1j * found_phase)), s=8, c=batch)
phases.set(xlabel="true phase", ylabel="fitted phase", title="Colour: batch")
noises.scatter(noise, found_noise, s=16)
noises.set(xlabel="true noise variance", ylabel="fitted noise variance", title="Each gene")
figure.savefig(arguments.plot, dpi=120)
print(f"Saved the picture to {arguments.plot}")
