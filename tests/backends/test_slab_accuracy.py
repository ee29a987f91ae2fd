"""Spike-and-slab gradients against mpmath, at extreme probabilities, variances and lengthscales."""

import itertools

import mpmath
import numpy as np
import pytest

import psistats as ps
from tests.oracles import assert_all_close

RNG = np.random.default_rng(0)
Z, MEAN = RNG.normal(size=(2, 2)), RNG.normal(size=(3, 2))
VARIANCE = np.array([[1e-10, 1e6], [1, 1e-10], [1e6, 1e-3]])
PROBABILITY = np.array([[0, 1e-9], [1e-9, 1], [1, 0]])
UPSTREAM = np.zeros(3), RNG.normal(size=(3, 2)), RNG.normal(size=(2, 2))


def terms(lengths, points, mean, variance, probability):
    """Each row's entries of psi1 and psi2, times their upstream gradients, by row."""

    def expectation(n, q, zs):
        """Of exp(-a x² + b x - c), by completing the square."""
        a, b, c = (each / (2 * lengths[q] ** 2) for each in (len(zs), 2 * sum(zs), sum(zs * zs)))
        mu, s, on = mean[n, q], variance[n, q], probability[n, q]
        exponent = (b + mu / s) ** 2 / (4 * a + 2 / s) - mu**2 / (2 * s)
        return mpmath.exp(-c) * (on * mpmath.exp(exponent) / mpmath.sqrt(1 + 2 * a * s) + 1 - on)

    return np.array(
        [
            [
                weight * mpmath.fprod(expectation(n, q, points[list(at), q]) for q in range(2))
                for upstream in (UPSTREAM[1][n], UPSTREAM[2])
                for at, weight in np.ndenumerate(upstream)
            ]
            for n in range(len(mean))
        ]
    )


def exact_gradients(arrays):
    """By differences, with so many digits that they are exact in double precision."""
    step, gradients = mpmath.mpf(10) ** -40, [np.zeros(array.shape) for array in arrays]
    before = terms(*arrays)
    for array, gradient in zip(arrays, gradients, strict=True):
        for index in np.ndindex(array.shape):
            array[index] += step
            gradient[index] = np.sum(terms(*arrays) - before) / step
            array[index] -= step
    return gradients


def sizes_of_the_two_ends(arrays):
    """For each probability, the size of its row's terms where it is 0, plus that where it is 1."""
    sizes = np.zeros(PROBABILITY.shape)
    for q, end in itertools.product(range(2), (0, 1)):
        probability = arrays[-1].copy()
        probability[:, q] = end
        sizes[:, q] += np.abs(terms(*arrays[:-1], probability)).sum(axis=1).astype(float)
    return sizes


@pytest.mark.parametrize("length", [1.0, 1e3, 1e6, 1e9])
def test_only_dgamma_cancels_and_only_by_the_rounding_of_its_two_ends(length):
    lengths = np.array([length, 2 * length])
    with mpmath.workdps(120):
        given = lengths, Z, MEAN, VARIANCE, PROBABILITY
        arrays = [np.frompyfunc(mpmath.mpf, 1, 1)(array) for array in given]
        *expected, dgamma = exact_gradients(arrays)
        sizes = sizes_of_the_two_ends(arrays)
    kern, q = ps.RBF(1.0, lengths), ps.SpikeAndSlab(MEAN, VARIANCE, PROBABILITY)
    for backend in ps.available_backends():
        found = ps.psiDerivativecomputations(kern, *UPSTREAM, Z, q, backend=backend)
        assert_all_close([found.dlengthscale, found.dZ, found.dmu, found.dS], expected, 1e-13)
        assert (np.abs(found.dgamma - dgamma) <= 1e-15 * sizes).all()
