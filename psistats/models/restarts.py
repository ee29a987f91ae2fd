"""Fits a model several times, from varied starts that suit its data."""

import functools
from typing import Any

import numpy as np

from psistats.arrays import Array
from psistats.covariances.base import Combination, Kernel, Sum
from psistats.covariances.kernels import Linear, Scaled, Stationary, White
from psistats.models import flat, start
from psistats.models.covariates import with_covariates
from psistats.models.objective import Point

_KERNEL_SCATTER = 0.5  # the standard deviation of the logarithm of each parameter
_WHITE_SHARE = 0.01


def fit_repeatedly(
    model: Any, count: int, robust: bool, verbose: bool, pool: Any, options: dict[str, Any]
) -> Any:
    """Leaves the model at the best run, and returns that. A ``pool`` makes the runs on copies."""
    earlier = len(model.optimization_runs)
    draws = [earlier + number if number else None for number in range(count)]
    if pool:  # it pickles a model later, by when runs are being added to this one
        copy = model.copy()
        jobs = [pool.apply_async(_fit_from, (copy, draw, options)).get for draw in draws]
    else:
        jobs = [functools.partial(_fit_from, model, draw, options) for draw in draws]
    best_run, best = None, (before := model._accepted)
    try:
        for number, job in enumerate(jobs, 1):
            try:
                run, state = job()
            except Exception:
                if not robust:
                    raise
                print(f"Warning - optimization restart {number}/{count} failed")
                continue
            model.optimization_runs.append(run)
            if best_run is None or run.f_opt < best_run.f_opt:
                best_run, best = run, state
            if verbose and model._ranks.rank == 0:
                print(f"Optimization restart {number}/{count}, f = {run.f_opt}")
    except BaseException:  # a run that is cut short leaves its own best in the model
        best = max(before, best, model._accepted, key=lambda state: state.bound.value)
        raise
    finally:
        model._return_to(best)
    return best_run


def _fit_from(model: Any, draw: int | None, options: dict[str, Any]) -> tuple[Any, Any]:
    if draw is not None:
        model._move_to(fresh_point(model, draw))
    return model._fit(**options), model._accepted


def fresh_point(model: Any, draw: int) -> Point:
    """It follows from the model's seed and ``draw``, and keeps to the constraints."""
    old, limits, ranks = model._point(), flat.limits_of(model), model._ranks
    shared = model._generator(ranks.size, draw)
    rows, lengths = model._fresh_rows(shared, model._generator(ranks.size + 1 + ranks.rank, draw))
    rows = limits.applied_to_rows(old.rows, rows)
    inputs = with_covariates(rows, model._data.known.covariates).mean
    Z = limits.applied("Z", old.Z, start.inducing_points(inputs, len(old.Z), shared, ranks))
    noise = start.noise_variance(model._data, len(old.noise) > 1, ranks)

    columns, (centre, spread) = Z.shape[1], start.moments(inputs, ranks)
    lengths = np.append(lengths, spread[len(lengths) :])
    theta = old.kernel.flatten(columns)[1]
    kernel = old.kernel.with_theta(theta)
    _rescale(kernel, model._data.mean_square, lengths, centre**2 + spread**2)
    scattered = kernel.flatten(columns)[1] * shared.lognormal(0, _KERNEL_SCATTER, len(theta))
    kernel = kernel.with_theta(limits.applied("theta", theta, scattered))
    return Point(kernel, Z, limits.applied("noise", old.noise, noise), rows)


def _rescale(kernel: Kernel, power: float, lengths: Array, squares: Array) -> None:
    """Gives it a variance of about ``power``, at inputs whose mean ``squares`` are (Q,)."""
    if isinstance(kernel, Combination):
        count = len(kernel.parts)
        share = power / count if isinstance(kernel, Sum) else power ** (1 / count)
        for part in kernel.parts:
            _rescale(part, share, lengths, squares)
    elif isinstance(kernel, Linear):
        own = squares[list(kernel.columns_of(len(squares)))]
        each = len(own) * own if np.ndim(kernel.variances) else own.sum()
        kernel.variances = power / each
    elif isinstance(kernel, Scaled):
        kernel.variance = power * (_WHITE_SHARE if isinstance(kernel, White) else 1)
        if isinstance(kernel, Stationary):
            own = lengths[list(kernel.columns_of(len(lengths)))]
            kernel.lengthscale = own if np.ndim(kernel.lengthscale) else np.median(own)
