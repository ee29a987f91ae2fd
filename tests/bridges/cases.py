"""Arguments for the bridges, and what the direct call gives for them."""

import numpy as np

import psistats as ps
from psistats.rows import Form
from tests.cases import random_case


def arguments(slab):
    """variance, lengthscale, Z, mean, input_variance, then any binary_prob, and weights last."""
    Z, q, _ = random_case(Form.SPIKE_AND_SLAB if slab else Form.GAUSSIAN, 4, 3, 2)
    rows = [array for array in q._rows() if array is not None]
    return [np.array(1.3), np.array([1.1, 2.0]), Z, *rows, np.array([0.5, -1.0, 2.0, 1.0])]


def direct(variance, lengthscale, Z, *rest):
    *rows, weights = rest
    q = ps.Gaussian(*rows) if len(rows) == 2 else ps.SpikeAndSlab(*rows)
    return ps.psicomputations(ps.RBF(variance, lengthscale), Z, q, "numpy", weights=weights)
