"""Fits GPy's Bayesian GPLVM to scikit-learn's digits, with psistats behind it."""

import argparse
import time

import GPy
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import psistats

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=600)
parser.add_argument("--plot", default="digits.png")
arguments = parser.parse_args()

digits = load_digits()
Y = (digits.data - digits.data.mean(axis=0)) / 16
np.random.seed(0)
model = GPy.models.BayesianGPLVM(Y, input_dim=8, num_inducing=50)
model.likelihood.variance = 0.1 * Y.var()


def seconds_per_evaluation(model, iterations, messages=False):
    began = time.perf_counter()
    run = model.optimize(max_iters=iterations, messages=messages, ipython_notebook=False)
    return (time.perf_counter() - began) / run.funct_eval


print(f"{len(Y)} digits. Timing a few evaluations of stock GPy...", flush=True)
stock = seconds_per_evaluation(model.copy(), min(10, arguments.iterations))
fast = seconds_per_evaluation(psistats.accelerate(model), arguments.iterations, messages=True)
times = f"psistats {fast * 1e3:.0f} ms, stock GPy {stock * 1e3:.0f} ms"
print(f"Per evaluation: {times} ({stock / fast:.1f}x)")

first, second = np.argsort(model.kern.lengthscale.values)[:2]
figure = Figure(figsize=(7, 6), layout="constrained")
axes = figure.subplots()
for digit in range(10):
    latent = model.X.mean.values[digits.target == digit]
    axes.scatter(latent[:, first], latent[:, second], s=8, label=str(digit))
axes.set(title="Digits in the two most relevant latent dimensions", xlabel=first, ylabel=second)
figure.legend(loc="outside right", markerscale=2)
figure.savefig(arguments.plot, dpi=120)
print(f"Saved the latent space to {arguments.plot}")
