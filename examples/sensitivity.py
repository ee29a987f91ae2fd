"""The mean of a costly function, and which of its inputs matter, from 200 runs of it."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import qmc
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import psistats as ps


def simulator(X):
    """Ishigami's function. Its mean is 3.5, and its third input acts only through the first."""
    return np.sin(X[:, 0]) * (1 + 0.1 * X[:, 2] ** 4) + 7 * np.sin(X[:, 1]) ** 2


X = np.pi * (2 * qmc.Halton(3, seed=0).random(200) - 1)
kernel = kernels.ConstantKernel() * kernels.RBF([2.0, 2.0, 2.0], length_scale_bounds=(1, 20))
gp = GaussianProcessRegressor(kernel, alpha=1e-8, normalize_y=True).fit(X, simulator(X))

box = ps.Uniform([[-np.pi] * 3], np.pi)
mean, variance = ps.integrate(gp, box)
print(f"Mean {mean.item():.3f}, with a standard deviation of {variance.item() ** 0.5:.3f}")
first, total, _ = ps.sobol_indices(gp, box)
print("First-order indices", first[:, 0].round(2), "and total ones", total[:, 0].round(2))

names = ["x1", "x2", "x3"]
plt.bar(names, total[:, 0], label="with other inputs")
plt.bar(names, first[:, 0], label="alone")
plt.plot(names, [0.3139, 0.4424, 0], "k_", names, [0.5576, 0.4424, 0.2437], "k_", markersize=60)
plt.ylabel("share of the variance; the lines are the true values")
plt.legend()
plt.savefig("sensitivity.png")
print("Wrote sensitivity.png")
