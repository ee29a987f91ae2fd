"""Fills a gap in twelve sensors that watch a swinging pendulum, and forecasts them."""

import matplotlib.pyplot as plt
import numpy as np

from psistats.models import BayesianGPLVM

rng = np.random.default_rng(0)
mixing = rng.normal(size=(2, 12))


def sensors(times):
    state = np.exp(-times / 40)[:, None] * np.c_[np.cos(times), np.sin(times)]
    return np.tanh(1.5 * state @ mixing)


times = rng.uniform(0, 30, 300)
times = times[(times < 14) | (times > 16)]
Y = sensors(times) + 0.05 * rng.normal(size=(len(times), 12))

model = BayesianGPLVM(Y, 2, 25, times=times, seed=0)
model.optimize(max_iters=300)
print("Time scales", model.dynamics.lengthscale.values.round(1))

grid = np.linspace(0, 35, 500)
mean, variance = model.predict_at(grid)
errors = (mean - sensors(grid))[(grid > 14) & (grid < 16)]
print(f"Root mean square error in the gap: {np.sqrt(np.mean(errors**2)):.3f}")

_, (left, right) = plt.subplots(1, 2, figsize=(10, 3.2), width_ratios=[1, 2], layout="constrained")
model.plot_latent(times, ax=left)
edges = mean[:, 0] + 1.96 * np.sqrt(variance[:, 0]) * [[-1], [1]]
right.fill_between(grid, *edges, alpha=0.25, label="95% interval")
right.plot(grid, mean[:, 0], label="mean")
right.plot(grid, sensors(grid)[:, 0], "k--", linewidth=0.8, label="truth")
right.plot(times, Y[:, 0], "k.", markersize=3)
right.set(xlabel="time", ylabel="first sensor")
right.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
plt.savefig("time_series.png", dpi=90)
print("Wrote time_series.png")
