"""Random problems for the tests."""

import numpy as np

import psistats as ps
from psistats.rows import Form, Rows


class Unmixed(ps.Matern32):
    """With a profile of its own it has no mixture, and takes quadrature."""

    def profile(self, squared):
        return super().profile(squared)


def random_rows(form, count, columns, rng):
    mean = rng.normal(size=(count, columns))
    if form == Form.FULL_GAUSSIAN:
        root = rng.normal(size=(count, columns, columns)) * 0.25 / np.sqrt(columns)
        return Rows(mean, root @ root.swapaxes(1, 2) + 0.05 * np.eye(columns))
    variance = rng.uniform(0.05, 0.4, mean.shape)
    on = rng.uniform(0.1, 0.9, mean.shape) if form == Form.SPIKE_AND_SLAB else None
    return Rows(mean, variance, on)


def inputs_of(rows):
    """The public object that holds these very arrays."""
    if rows.form == Form.SPIKE_AND_SLAB:
        return ps.SpikeAndSlab(*rows)
    return (ps.Gaussian if rows.form == Form.GAUSSIAN else ps.FullGaussian)(*rows[:2])


def random_upstream(count, points, rng, per_row=False):
    """dL_dpsi0, dL_dpsi1 and an asymmetric dL_dpsi2."""
    second = (count, points, points) if per_row else (points, points)
    return rng.normal(size=count), rng.normal(size=(count, points)), rng.normal(size=second)


def random_case(form=Form.GAUSSIAN, count=5, points=4, columns=3, seed=0, per_row=False):
    """Z, q and the upstream gradients."""
    rng = np.random.default_rng(seed)
    q = inputs_of(random_rows(form, count, columns, rng))
    return rng.normal(size=(points, columns)), q, random_upstream(count, points, rng, per_row)


def evaluate(psicomp, kern, Z, q, upstream, weights=None):
    """The three statistics, then every gradient."""
    values = psicomp.psicomputations(kern, Z, q, np.ndim(upstream[2]) == 3, weights)
    return (*values, *psicomp.psiDerivativecomputations(kern, *upstream, Z, q, weights))
