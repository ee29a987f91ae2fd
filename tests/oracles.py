"""Right answers that share no formula with the package: they only integrate or differentiate."""

import functools
import itertools
import pickle

import numpy as np

from psistats.rows import Boxes, Rows


def assert_close(value, reference, tolerance, label=""):
    """Compare relative to the reference's largest entry. NaN never passes."""
    value, reference = np.asarray(value), np.asarray(reference)
    assert value.shape == reference.shape, f"{label}: {value.shape} is not {reference.shape}"
    error = np.abs(value - reference).max(initial=0)
    bound = tolerance * np.abs(reference).max(initial=0)
    assert error <= bound, f"{label}: off by {error:.3g}, allowed {bound:.3g}"


def assert_all_close(values, references, tolerance):
    for index, (value, reference) in enumerate(zip(values, references, strict=True)):
        assert_close(value, reference, tolerance, f"result {index}")


def remembered(oracle):
    """Computes each answer once, for all the backends that are held to it. Do not edit one."""
    answers = {}

    @functools.wraps(oracle)
    def recall(*arguments):
        key = pickle.dumps(arguments)
        if key not in answers:
            answers[key] = oracle(*arguments)
        return answers[key]

    return recall


_hermite = functools.cache(np.polynomial.hermite_e.hermegauss)
_legendre = functools.cache(np.polynomial.legendre.leggauss)


def grid(rows: Rows, n, degree):
    """Points (P, Q) and weights (P,) of a tensor Gauss grid over row n's distribution."""
    line, line_weights = (_legendre if isinstance(rows, Boxes) else _hermite)(degree)
    line = line * (3**0.5 if isinstance(rows, Boxes) else 1)
    line_weights = line_weights / line_weights.sum()
    mean, variance = rows.mean[n], rows.variance[n]
    axes = []
    for q in range(len(mean)):
        if variance.ndim == 2:
            axes.append((line, line_weights))
            continue
        points, weights = mean[q] + np.sqrt(variance[q]) * line, line_weights
        if rows.probability is not None:
            on = rows.probability[n, q]
            points, weights = np.append(points, 0.0), np.append(on * weights, 1 - on)
        axes.append((points, weights))
    points, weights = (
        np.stack(np.meshgrid(*each, indexing="ij"), axis=-1).reshape(-1, len(mean))
        for each in zip(*axes, strict=True)
    )
    if variance.ndim == 2:
        vectors, values, _ = np.linalg.svd(variance)
        points = mean + points @ (vectors * np.sqrt(values)).T
    return points, weights.prod(axis=1)


def average(kern, Z, points, weights):
    """psi0, psi1 and psi2 of one row, as weighted averages of ``kern.K``."""
    K = kern.K(points, Z)
    return weights @ kern.Kdiag(points), weights @ K, (K.T * weights) @ K


def integrate(kern, Z, rows: Rows, degree=40):
    """psi0, psi1 and per-row psi2 on a tensor grid."""
    by_row = [average(kern, Z, *grid(rows, n, degree)) for n in range(len(rows.mean))]
    return tuple(map(np.array, zip(*by_row, strict=True)))


def sample(rows: Rows, n, count, rng):
    """Random points from row n's distribution."""
    variance = rows.variance[n]
    covariance = variance if variance.ndim == 2 else np.diag(variance)
    points = rng.multivariate_normal(rows.mean[n], covariance, count)
    if rows.probability is not None:
        points *= rng.random(points.shape) < rows.probability[n]
    return points


def finite_differences(function, array, step=1e-4, symmetric=False):
    """The gradient of ``function()`` for ``array``, which is edited in place and put back."""
    gradient = np.zeros(array.shape)
    for index in itertools.product(*map(range, array.shape)):
        places = {index, (*index[:-2], index[-1], index[-2])} if symmetric else {index}
        before = {place: array[place] for place in places}
        for shift, weight in ((-2, 1), (-1, -8), (1, 8), (2, -1)):
            for place in places:
                array[place] = before[place] + shift * step
            gradient[index] += weight * function() / (12 * step * len(places))
        for place in places:
            array[place] = before[place]
    return gradient
