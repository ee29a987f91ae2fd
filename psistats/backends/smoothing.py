"""The marginals of Matérn processes over time, given a Gaussian site for each row, in linear time.

A site multiplies the prior by exp(shift x - precision x² / 2). A Kalman filter runs forward, and
the smoother of Bryson and Frazier runs back. Neither inverts a matrix, so times may repeat and
precisions may be 0. The NumPy code is the reference, and serves where the native one is not built.
"""

import struct
from typing import Any, NamedTuple, cast

import numpy as np

from psistats import backends
from psistats.arrays import Array, Indices
from psistats.backends import native
from psistats.system.memory import floats

_CALL = struct.Struct("18q")
_FOREVER = 700  # time scales, after which nothing is remembered
_COMPLEX_STEP = 1e-80


class Chain(NamedTuple):
    """Q independent processes at N times. The state is a process and its scaled derivatives."""

    drift: Array  # (S, S): it moves the state in a unit of time, and has only the eigenvalue -1
    stationary: Array  # (S, S): the state's covariance
    order: Indices  # (N,): the rows, by sequence and then by time
    gaps: Array  # (N,): in that order, the time since the row before, or inf at a sequence's start
    rates: Array  # (Q,): the units of time in a gap of 1
    white: Array  # (Q,): the variance that each row adds of its own


class Sites(NamedTuple):
    precisions: Array  # (N, Q)
    shifts: Array  # (N, Q)


class Smoothed(NamedTuple):
    """Each is (N, Q)."""

    mean: Array
    variance: Array
    weights: Array  # the prior's precision matrix times the mean
    spreads: Array  # each site's precision, times the variance that the rows before it predict


class Changes(NamedTuple):
    """Derivatives along one direction of the sites."""

    mean: Array  # (N, Q)
    variance: Array  # (N, Q)
    # The gradients of the sites' log evidence, each plus its own derivative: first for minus the
    # logarithms of the rates, and then for the white variances.
    slopes: Array  # (2, Q)


def smooth(chain: Chain, sites: Sites, backend: str) -> Smoothed:
    if not _is_native(backend):
        return _in_numpy(chain, sites)[0]
    found = Smoothed(*(np.empty(sites.shifts.shape) for _ in Smoothed._fields))
    _natively(chain, [*sites, None, None, *found, None])
    return found


def smooth_changes(chain: Chain, sites: Sites, direction: Sites, backend: str) -> Changes:
    if not _is_native(backend):
        moved = (
            each + 1j * _COMPLEX_STEP * step for each, step in zip(sites, direction, strict=True)
        )
        smoothed, slopes = _in_numpy(chain, Sites(*cast(Any, moved)))
        mean, variance = smoothed.mean.imag / _COMPLEX_STEP, smoothed.variance.imag / _COMPLEX_STEP
        return Changes(mean, variance, slopes.real + slopes.imag / _COMPLEX_STEP)
    shape = sites.shifts.shape
    found = Changes(np.empty(shape), np.empty(shape), np.zeros((2, shape[1])))
    _natively(chain, [*sites, *direction, found.mean, found.variance, None, None, found.slopes])
    return found


def _is_native(backend: str) -> bool:
    return backend != "numpy" and not backends.why_not("cpu")


def _natively(chain: Chain, arrays: list[Any]) -> None:
    """``arrays`` are those of ``PsiSmoothing`` that follow the chain's."""
    size, count, columns = len(chain.drift), len(chain.order), len(chain.rates)
    of_chain = size**2, size**2, count, count, columns, columns
    entries = *of_chain, *[count * columns] * 8, 2 * columns
    where = native.addresses([*chain, *arrays], list(map(floats, entries)))
    if cast(Any, backends.load("cpu")).library.psi_smooth(_CALL.pack(size, count, columns, *where)):
        raise MemoryError("backend 'cpu' could not allocate the states of the prior over time")


def _in_numpy(chain: Chain, sites: Sites) -> tuple[Smoothed, Array]:
    """Returns the slopes of `Changes` too. The sites may be complex, which gives derivatives."""
    (count, columns), size, kind = sites.shifts.shape, len(chain.drift), sites.shifts.dtype
    elapsed = chain.gaps[:, None, None, None] * chain.rates[:, None, None]
    decay, elapsed = (
        np.exp(-elapsed) * (elapsed < _FOREVER),
        np.where(elapsed < _FOREVER, elapsed, 0),
    )
    nilpotent = chain.drift + np.eye(size)
    transitions = decay * (
        np.eye(size) + elapsed * (nilpotent + elapsed / 2 * (nilpotent @ nilpotent))
    )

    # Numbers are (Q, 1, 1) and vectors (Q, S, 1). Covariances are held less the stationary one.
    mean, covariance, steps = np.zeros((columns, size, 1)), np.zeros((columns, size, size)), []
    for row, A in zip(chain.order, transitions, strict=True):
        mean, covariance = A @ mean, A @ covariance @ _transposed(A)
        precision, shift = (each[row, :, None, None] for each in sites)
        across = (covariance + chain.stationary)[:, :, :1]
        variance = across[:, :1] + chain.white[:, None, None]
        kept = 1 / (1 + precision * variance)
        innovation = kept * (shift - precision * mean[:, :1])
        steps.append((mean, covariance, across, variance, kept, precision, innovation))
        mean = mean + across * innovation
        covariance = covariance - kept * precision * across * _transposed(across)

    found, slopes = np.empty((4, count, columns), kind), np.zeros((2, columns), kind)
    gradient, curvature = np.zeros((columns, size, 1)), np.zeros((columns, size, size))
    first = np.eye(size, 1)
    for step in reversed(range(count)):
        mean, covariance, across, variance, kept, precision, innovation = steps.pop()
        pulled, gain, A = curvature @ across, kept * precision, transitions[step]
        shift, shrinkage = _transposed(across) @ gradient, _transposed(across) @ pulled
        weight, inverse = innovation - gain * shift, gain + gain**2 * shrinkage
        marginal = (
            mean[:, :1] + variance * innovation + kept * shift,
            kept * (variance - kept * shrinkage),
        )
        found[:, chain.order[step]] = np.reshape([*marginal, weight, precision * variance], (4, -1))

        gradient = gradient + weight * first
        curvature = (
            curvature
            - gain * (pulled * first.T + first * _transposed(pulled))
            + inverse * first * first.T
        )
        by_time = (gradient * _transposed(gradient) - curvature) * (chain.drift @ covariance)
        by_time = by_time.sum(axis=(1, 2)) + np.sum(gradient * (chain.drift @ mean), axis=(1, 2))
        slopes += [-elapsed[step].ravel() * by_time, (weight**2 - inverse).ravel() / 2]
        gradient, curvature = _transposed(A) @ gradient, _transposed(A) @ curvature @ A
    return Smoothed(*found), slopes


def _transposed(matrices: Array) -> Array:
    return matrices.swapaxes(1, 2)
