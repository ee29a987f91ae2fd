"""The covariance of a kernel by integration in long double, and its gradients by complex steps."""

import functools
import itertools
import math

import numpy as np

import psistats as ps
from psistats.covariances.base import Product

WIDE = np.clongdouble
HAS_LONG_DOUBLE = np.finfo(np.longdouble).eps < 1e-18


@functools.cache
def hermite(degree):
    """The Gauss-Hermite rule, polished by Newton's method."""
    x = np.polynomial.hermite_e.hermegauss(degree)[0].astype(np.longdouble)
    for _ in range(3):
        before, last = np.zeros_like(x), np.ones_like(x)
        for k in np.arange(degree, dtype=np.longdouble):
            before, last = last, (x * last - np.sqrt(k) * before) / np.sqrt(k + 1)
        x = x - last / (np.sqrt(np.longdouble(degree)) * before)
    return x, before**-2 / np.sum(before**-2)


def kernel_values(kern, theta, X, Z):
    """(P, M), with the parameters in the order of ``flatten``."""
    rest = iter(theta)

    def of_leaf(leaf):
        own = [
            np.array([next(rest) for _ in range(np.size(each))])
            for each in leaf.parameter_values().values()
        ]
        dims = list(leaf.columns_of(X.shape[1]))
        x, z = X[:, None, dims], Z[:, dims]
        if type(leaf) is ps.Linear:
            return np.sum(own[0] * x * z, axis=2)
        if type(leaf) is ps.StdPeriodic:
            sines = np.sin(4 * np.arctan(np.longdouble(1)) * (x - z) / own[1]) / own[2]
            return own[0] * np.exp(-np.sum(sines * sines, axis=2) / 2)
        if isinstance(leaf, ps.RBF):
            return own[0] * np.exp(-np.sum((x - z) * (x - z) / (own[1] * own[1]), axis=2) / 2)
        return np.full((len(X), len(Z)), own[0] * (type(leaf) is ps.Bias))

    return kern.walk(
        of_leaf, lambda whole, parts: math.prod(parts) if type(whole) is Product else sum(parts)
    )


def cholesky(matrix):
    factor = np.zeros_like(matrix)
    for q, r in zip(*np.tril_indices(len(matrix)), strict=True):
        rest = (matrix[q, r] + matrix[r, q]) / 2 - factor[q, :r] @ factor[r, :r]
        factor[q, r] = np.sqrt(rest) if q == r else rest / factor[r, r]
    return factor


def covariances(kern, degree, theta, Z, mean, variance, probability=None):
    """(N, M, M). The spike is one more node on each axis."""
    line, line_weights = hermite(degree)
    size, found = degree + (probability is not None), []
    index = np.indices((size,) * mean.shape[1]).reshape(mean.shape[1], -1).T
    nodes, weights = np.append(line, 0)[index], np.append(line_weights, 1)[index]
    for n in range(len(mean)):
        root = cholesky(variance[n]) if variance.ndim == 3 else np.diag(np.sqrt(variance[n]))
        X, chances = mean[n] + nodes @ root.T, weights
        if probability is not None:
            is_on = index < degree
            X, chances = X * is_on, weights * np.where(is_on, probability[n], 1 - probability[n])
        values, chances = kernel_values(kern, theta, X, Z), chances.prod(axis=1)
        centred = values - chances @ values
        found.append((centred.T * chances) @ centred)
    return np.array(found)


def covariance_and_gradients(kern, Z, rows, upstream, degree):
    """The rows' covariances, and by name the gradients of their inner product with ``upstream``."""
    given = {"theta": kern.flatten(Z.shape[1])[1], "Z": Z, **rows.arrays()}
    wide = {name: array.astype(WIDE) for name, array in given.items()}
    gradients = {name: np.zeros(array.shape) for name, array in given.items()}
    for name, array in wide.items():
        # The rows are independent, so one step serves all of them.
        by_row = name in rows.arrays()
        for place in itertools.product(*map(range, array.shape[by_row:])):
            at, moved = (slice(None),) * by_row + place, array.copy()
            moved[at] += 1e-60j
            change = np.sum(
                upstream * covariances(kern, degree, **{**wide, name: moved}).imag, (1, 2)
            )
            gradients[name][at] = 1e60 * (change if by_row else change.sum())
    return covariances(kern, degree, **wide).real.astype(float), gradients
