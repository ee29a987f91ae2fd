"""Forecasts a time series many steps ahead, feeding each uncertain prediction back as input."""

import argparse

import numpy as np
from matplotlib.figure import Figure

import psistats as ps

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--plot", default="forecast.png")
arguments = parser.parse_args()

LAGS, TRAINING, STEPS, NOISE = 2, 200, 60, 0.05

# A noisy oscillator: each value depends on the two before it.
rng = np.random.default_rng(3)
series = [0.5, 0.8]
for _ in range(TRAINING + STEPS - LAGS):
    series.append(2.0 * np.tanh(series[-1]) - 0.95 * series[-2] + NOISE * rng.normal())
series = np.array(series)

windows = np.lib.stride_tricks.sliding_window_view(series[:TRAINING], LAGS + 1)
kern = ps.RBF(0.3, [1.2, 5.0]) + ps.Linear()
gp = ps.Posterior.from_data(kern, windows[:, :-1], windows[:, -1:], NOISE**2)

# The state is the last LAGS values, with their joint covariance. It starts out known exactly.
mean, covariance = series[TRAINING - LAGS : TRAINING], np.zeros((LAGS, LAGS))
means, deviations, naive_deviations = [], [], []
for _ in range(STEPS):
    step = ps.predict(gp, ps.FullGaussian([mean], covariance), input_output_covariance=True)
    naive_deviations.append(np.sqrt(ps.predict(gp, ps.Gaussian([mean], 0)).variance.item()))
    means.append(step.mean.item())
    deviations.append(np.sqrt(step.variance.item()))
    across = step.input_output_covariance[0]
    mean = np.append(mean, step.mean)[1:]
    covariance = np.block([[covariance, across], [across.T, step.variance]])[1:, 1:]

future, figure = np.arange(TRAINING, TRAINING + STEPS), Figure(figsize=(9, 4), layout="constrained")
axes = figure.subplots()
for label, spread in (
    ("uncertainty fed back", deviations),
    ("inputs taken as certain", naive_deviations),
):
    low, high = means - 2 * np.array(spread), means + 2 * np.array(spread)
    axes.fill_between(future, low, high, alpha=0.35, label=f"95% band, {label}")
    covered = np.mean((low <= series[future]) & (series[future] <= high))
    print(f"With {label}, the 95% band holds {covered:.0%} of the true values")
axes.plot(future, means, label="forecast")
axes.plot(series, "k.-", linewidth=0.5, label="truth")
axes.set(xlim=(TRAINING - 25, TRAINING + STEPS), xlabel="time")
figure.legend(loc="outside lower center", ncols=4)
figure.savefig(arguments.plot, dpi=120)
print(f"Saved the forecast to {arguments.plot}")
