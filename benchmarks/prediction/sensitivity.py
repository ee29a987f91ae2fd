"""Sobol's indices of one GP's mean, in closed form and by SALib's sampling."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.stats import qmc

import psistats as ps

_POINTS, _SEEDS, _AT_ONCE = 300, 5, 512


def _ishigami(X: np.ndarray) -> np.ndarray:
    return np.sin(X[:, 0]) * (1 + 0.1 * X[:, 2] ** 4) + 7 * np.sin(X[:, 1]) ** 2


def _fading(X: np.ndarray) -> np.ndarray:
    """Every input matters, and interacts with the others, but each less than the one before."""
    return np.prod(1 + np.sin(X / 2) / np.arange(1, 1 + X.shape[1]), axis=1)


def _gp(function: Callable[..., Any], variance: float, lengths: Any) -> ps.Posterior:
    X = np.pi * (2 * qmc.Halton(len(lengths), seed=0).random(_POINTS) - 1)
    return ps.Posterior.from_data(ps.RBF(variance, lengths), X, function(X)[:, None], 1e-10)


def _by_salib(gp: ps.Posterior, count: int, seed: int) -> np.ndarray:
    """SALib at its quickest: no second order, hardly any bootstrap, and the mean by BLAS."""
    from SALib.analyze.sobol import analyze
    from SALib.sample.sobol import sample

    columns, Z = gp.Z.shape[1], gp.Z / gp.kern.lengthscale
    names, bounds = list(map(str, range(columns))), [[-np.pi, np.pi]] * columns
    problem = {"num_vars": columns, "names": names, "bounds": bounds}
    X = sample(problem, count, calc_second_order=False, seed=seed) / gp.kern.lengthscale
    left = np.c_[X, -0.5 * np.sum(X**2, axis=1), np.ones(len(X))]
    right = np.c_[Z, np.ones(len(Z)), -0.5 * np.sum(Z**2, axis=1)].T
    weights = gp.kern.variance * gp.woodbury_vector[:, 0]
    starts = range(0, len(X), _AT_ONCE)
    values = np.concatenate([np.exp(left[at : at + _AT_ONCE] @ right) @ weights for at in starts])
    found = analyze(problem, values, calc_second_order=False, num_resamples=2, seed=seed)
    return np.array([found["S1"], found["ST"]])


def _on_a_grid(gp: ps.Posterior) -> np.ndarray:
    """The reference for three inputs, whose weights are too large even for long double."""
    nodes, chances = np.polynomial.legendre.leggauss(48)
    points = np.pi * np.stack(np.meshgrid(nodes, nodes, nodes, indexing="ij"), -1).reshape(-1, 3)
    values = (gp.kern.K(points, gp.Z) @ gp.woodbury_vector).reshape(48, 48, 48)
    chances, pairs = chances / 2, np.outer(chances, chances) / 4
    values -= np.vdot(values @ chances, pairs)
    by_input = [np.moveaxis(values, axis, 2) for axis in range(3)]
    first = [np.tensordot(pairs, each) ** 2 @ chances for each in by_input]
    total = [np.vdot((each - each @ chances[:, None]) ** 2 @ chances, pairs) for each in by_input]
    return np.array([first, total]) / np.vdot(values**2 @ chances, pairs)


def _in_long_double(gp: ps.Posterior) -> np.ndarray:
    """The reference for many inputs: the textbook's differences of moments, in long double."""
    nodes, chances = (each.astype(np.longdouble) for each in np.polynomial.legendre.leggauss(64))
    weights, chances = gp.woodbury_vector[:, 0].astype(np.longdouble), chances / chances.sum()
    tables = np.exp(-0.5 * ((np.pi * nodes[:, None, None] - gp.Z) / gp.kern.lengthscale) ** 2).T
    seconds, means = tables * chances @ tables.swapaxes(1, 2), tables @ chances
    apart, own = means[:, :, None] * means[:, None], np.eye(len(means), dtype=bool)

    def variance(is_kept: np.ndarray) -> Any:
        moments = np.where(is_kept[:, None, None], seconds, apart).prod(axis=0)
        return weights @ moments @ weights - (weights @ means.prod(axis=0)) ** 2

    whole = variance(own.any(axis=0))
    first, total = ([variance(each) / whole for each in kept] for kept in (own, ~own))
    return np.array([first, 1 - np.array(total)], float)


def _timed(function: Callable[..., Any], expected: np.ndarray, *given: Any) -> tuple[float, float]:
    began = time.perf_counter()
    found = function(*given)
    return time.perf_counter() - began, np.abs(found - expected).max()


def sensitivity() -> dict[str, Any]:
    """Each error is the largest of any index. SALib's is the median over its seeds."""

    def ours(gp: ps.Posterior) -> np.ndarray:
        q = ps.Uniform(np.full((1, gp.Z.shape[1]), -np.pi), np.pi)
        return np.array(ps.sobol_indices(gp, q)[:2])[:, :, 0]

    results = {}
    for gp in _gp(_ishigami, 100.0, [2.5, 1.7, 5.0]), _gp(_fading, 4.0, np.linspace(4, 30, 20)):
        expected = (_on_a_grid if gp.Z.shape[1] == 3 else _in_long_double)(gp)
        median, error = np.median([_timed(ours, expected, gp) for _ in range(20)], axis=0)
        entries = {"psistats": {"median": median, "error": error}}
        for count in 2**10, 2**13, 2**16:
            times, errors = zip(
                *(_timed(_by_salib, expected, gp, count, seed) for seed in range(_SEEDS)),
                strict=True,
            )
            entries[f"SALib, {count} base samples"] = {
                "median": np.median(times),
                "error": np.median(errors),
                "over psistats": np.median(times) / median,
            }
        results[f"Q={gp.Z.shape[1]}"] = entries
    return results
