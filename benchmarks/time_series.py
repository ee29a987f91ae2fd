"""The prior over time: how well it fills gaps in recorded walks, and what it costs."""

import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from psistats.errors import FitWarning
from psistats.models import BayesianGPLVM

_WALKS, _COLUMNS, _POINTS = 5, 12, 80


def _gaps(shape: tuple[int, ...], seed: int | None) -> np.ndarray:
    """In each walk, 10 whole frames and half the channels of 30 others. A seed scatters them."""
    frames, channels = masks = np.zeros((2, *shape), bool)
    rng, half = np.random.default_rng(seed), shape[2] // 2
    for walk in range(shape[0]):
        if seed is None:
            frames[walk, 30 + 15 * walk :][:10] = channels[walk, 110:140, half:] = True
        else:
            frames[walk, rng.integers(90, 135) :][:10] = True
            channels[walk, rng.integers(5, 55) :][:30, :half] = True
    return masks.reshape(2, -1, shape[2])


def _fill(walks: np.ndarray, seed: int | None) -> dict[str, Any]:
    from sklearn.impute import KNNImputer

    Y = walks.reshape(-1, walks.shape[2]).astype(float)
    Y, (frames, channels) = (Y - Y.mean(axis=0)) / Y.std(axis=0), _gaps(walks.shape, seed)
    given = np.where(frames | channels, np.nan, Y)
    sequences, times = np.divmod(steps := np.arange(len(Y)), walks.shape[1])
    # No gap touches the end of a walk, so the walks can be interpolated as one.
    linear = np.transpose([np.interp(steps, steps[~np.isnan(y)], y[~np.isnan(y)]) for y in given.T])
    peers = {"frames": (frames, linear), "channels": (channels, KNNImputer().fit_transform(given))}

    def scores(has_fixed_noise: bool = False, **options: Any) -> dict[str, float]:
        began, model = time.perf_counter(), BayesianGPLVM(given, _COLUMNS, _POINTS, **options)
        if has_fixed_noise:
            model.likelihood.fix()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FitWarning)
            model.optimize()
        found, (mean, variance) = {"seconds": time.perf_counter() - began}, model.predict(model.X)
        for name, (hidden, peer) in peers.items():
            errors = (mean - Y)[hidden]
            found[f"{name} over peer"] = np.linalg.norm(errors) / np.linalg.norm((peer - Y)[hidden])
            found[f"{name} covered"] = np.mean(errors**2 < 1.96**2 * variance[hidden])
        return found

    told = {"times": times, "sequences": sequences, "seed": 0}
    return {
        "no times": scores(seed=0),
        "defaults": scores(**told),
        "fixed noise": scores(has_fixed_noise=True, **told),
    }


def walks(data: Path) -> dict[str, Any]:
    """The defaults were chosen on the first five walks."""
    every = np.load(data / "walking.npz")["Y"]
    return {
        f"walks {first} to {first + _WALKS - 1}, {name} gaps": _fill(every[first:][:_WALKS], seed)
        for first in (0, 5, 10)
        for name, seed in (("regular", None), ("scattered", 100 + first))
    }


def _without_times(model: BayesianGPLVM, Y: np.ndarray) -> BayesianGPLVM:
    """The cost of the statistics depends on the state, so this has the same one."""
    state = {"X": model.X.mean.values, "X_variance": model.X.variance.values, "Z": model.Z.values}
    state |= {"kernel": model.kern.to_kernel(), "noise_variance": model.likelihood.variance[0]}
    return BayesianGPLVM(Y, model.X.shape[1], center=True, **state)


def long_series() -> dict[str, Any]:
    """An iteration of L-BFGS with the prior, beside one evaluation and gradient without it."""
    results, rng = {}, np.random.default_rng(0)
    for count, columns, points in (10**4, 12, 80), (10**5, 12, 80), (10**5, 3, 30):
        times = np.cumsum(rng.uniform(0.5, 1.5, count))
        X = np.sin(times[:, None] / rng.uniform(5, 30, columns))
        Y = np.tanh(X @ rng.normal(size=(columns, 43)) / 2) + 0.1 * rng.normal(size=(count, 43))
        model = BayesianGPLVM(Y, columns, points, times=times, seed=0)
        evaluations, iterations = [], []
        for _ in range(3):
            began = time.perf_counter()
            steps = model.optimize(max_iters=20).iterations
            iterations.append((time.perf_counter() - began) / steps)
            plain = _without_times(model, Y)
            for _ in range(3):
                began = time.perf_counter()
                plain.Z[0, 0] += 1e-3
                evaluations.append(time.perf_counter() - began)
        evaluation, iteration = np.median(evaluations), np.median(iterations)
        results[f"N={count}, Q={columns}, M={points}"] = {
            "plain evaluation": evaluation,
            "iteration": iteration,
            "ratio": iteration / evaluation,
        }
    return results
